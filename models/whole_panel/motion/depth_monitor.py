"""The twin's prediction of each trap's depth during a sequence of holograms, from the phase of every pixel."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from holo_lab.models.devices.slm_dynamics import SlmDynamics
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.motion.moving_waves import MovingWaves
from holo_lab.models.whole_panel.motion.switching_renderer import SwitchingRenderer
from holo_lab.models.whole_panel.rendering.switching import NodeHologram, SwitchingInterval
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.wave_frame import WaveFrame

_LAG_TIME_CONSTANTS = 0.8
"""A trap follows sooner than a pixel does, because pixels that wrap cross the target phase early: 1 − Si(2π)/2π."""


@dataclass(frozen=True)
class TrapOptics:
    """The twin's description of some spots: polynomials (n, 5, 5) in radians, charges, and diffraction efficiencies."""

    phases: np.ndarray
    charges: np.ndarray
    envelope: np.ndarray

    @classmethod
    def from_spots(cls, panel: SlmForwardModel, spots: Spots) -> "TrapOptics":
        """Evaluate the twin of `panel` at `spots`."""
        phases, envelope = panel.twin.compute_focus_and_envelope(spots.xy, spots.z)
        return cls(phases, spots.charge, envelope)

    def __getitem__(self, index: np.ndarray | slice) -> "TrapOptics":
        return TrapOptics(self.phases[index], self.charges[index], self.envelope[index])


class DepthSample(NamedTuple):
    """The traps' `depth` at one instant, its `ratio` to their target depths, and the grey `levels` if requested."""

    depth: np.ndarray
    ratio: np.ndarray
    levels: np.ndarray | None


def follow_setpoint(
    dynamics: SlmDynamics, value: np.ndarray, setpoint: np.ndarray, *elapsed_s: float
) -> list[np.ndarray]:
    """Return `value` after it has followed `setpoint` for each of `elapsed_s`, as the light follows a hologram."""
    residual, time_constant_s = value - setpoint, _LAG_TIME_CONSTANTS * dynamics.mean_s
    return [setpoint + residual * np.exp(-time_s / time_constant_s) for time_s in elapsed_s]


class DepthMonitor:
    """Follows the liquid crystal from the settled `hologram`, and the intensity at the centres of `traps`.

    A depth is that intensity over the peak of a spot with the whole beam. `power` is from `compute_nominal_power`.
    Arrays are replaced and never modified, so a shallow copy is a checkpoint.

    Attributes:
        initial_depth: Each trap's depth at the start.
        depth_per_power: The factor from each trap's nominal power to its target depth.
    """

    def __init__(
        self,
        renderer: SwitchingRenderer,
        dynamics: SlmDynamics,
        hologram: NodeHologram,
        traps: TrapOptics,
        power: np.ndarray,
    ) -> None:
        settled, waves = renderer.render_hologram(hologram), MovingWaves(renderer.frame, traps.phases, traps.charges)
        self._dynamics, self._phases, self._power = dynamics, traps.phases, power
        self._crystal_phase = settled.crystal_phase
        self.initial_depth = compute_depths(waves, renderer.compute_lattice_field(settled), traps)
        self.depth_per_power = self.initial_depth / power

    def simulate_interval(
        self,
        renderer: SwitchingRenderer,
        hologram: NodeHologram,
        traps: TrapOptics,
        power: np.ndarray,
        times_s: tuple[float, float],
        needs_levels: bool = False,
    ) -> DepthSample:
        """Display `hologram` until the second of `times_s`, and return the depths at the first.

        The traps' positions and targets lag as the light does.
        """
        interval = SwitchingInterval(self._crystal_phase, self._dynamics.compute_decays(np.array(times_s)))
        result = renderer.render_hologram(hologram, interval, needs_levels)
        phases, self._phases = follow_setpoint(self._dynamics, self._phases, traps.phases, *times_s)
        power, self._power = follow_setpoint(self._dynamics, self._power, power, *times_s)
        self._crystal_phase, waves = result.crystal_phase, MovingWaves(renderer.frame, phases, traps.charges)
        depth = compute_depths(waves, renderer.compute_lattice_field(result), traps)
        return DepthSample(depth, depth / (self.depth_per_power * power), result.levels)

    def predict_settling(
        self, renderer: SwitchingRenderer, hologram: NodeHologram, traps: TrapOptics, power: np.ndarray, period_s: float
    ) -> list[np.ndarray]:
        """Return the depth ratios after the last hologram's period, when its loss may still grow, and once settled."""
        monitor, interval_s = copy(self), self._dynamics.mean_s / 2
        intervals_s = [*[interval_s] * int(max(2.5 - period_s / interval_s, 0)), np.inf]
        return [monitor.simulate_interval(renderer, hologram, traps, power, (t, t)).ratio for t in intervals_s]


def compute_depths(waves: MovingWaves, field: ArrayOrTensor, traps: TrapOptics) -> np.ndarray:
    """Return the intensity of the lattice's `field` in each of the `waves` of `traps`."""
    return np.abs(waves.compute_overlaps(field)) ** 2 * traps.envelope


def compute_nominal_power(traps: TrapState, held_count: int) -> np.ndarray:
    """Return what the first `held_count` depths are proportional to. Without spare traps they share the beam."""
    total = 1.0 if held_count < len(traps.amplitudes) else traps.requested.weight[traps.is_reachable].sum()
    return traps.target_power[:held_count] / total


def predict_sequence_dip(
    panel: SlmForwardModel,
    dynamics: SlmDynamics,
    holograms: Iterable[tuple[np.ndarray, TrapState]],
    held_count: int,
    period_s: float,
    offset_steps: ArrayOrTensor | None = None,
) -> float:
    """Return the dip of the first `held_count` traps, if `holograms` follow each other at intervals of `period_s`.

    Each is (grey levels, traps), and the liquid crystal has settled on the first. `offset_steps` is as in
    `SwitchingRenderer`.
    """
    monitor, min_ratio, times_s = None, 1.0, (dynamics.compute_step_response(period_s).worst_time_s, period_s)
    for levels, traps in holograms:
        optics = TrapOptics.from_spots(panel, traps.compensated_spots)[:held_count]
        power = compute_nominal_power(traps, held_count)
        if monitor is None:
            renderer = SwitchingRenderer(WaveFrame(panel, optics.phases, optics.charges), offset_steps)
            monitor = DepthMonitor(renderer, dynamics, hologram := renderer.convert_levels(levels), optics, power)
            continue
        if not np.array_equal(np.unique(optics.charges), renderer.frame.charges):
            return 1.0
        if not MovingWaves(renderer.frame, optics.phases, optics.charges).fits_frame:
            renderer = SwitchingRenderer(WaveFrame(panel, optics.phases, optics.charges), offset_steps)
        hologram = renderer.convert_levels(levels)
        min_ratio = min(min_ratio, monitor.simulate_interval(renderer, hologram, optics, power, times_s).ratio.min())
    if monitor:
        min_ratio = min(min_ratio, np.min(monitor.predict_settling(renderer, hologram, optics, power, period_s)))
    return 1 - float(min_ratio)
