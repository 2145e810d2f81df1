"""Closed-loop motion of traps through the twin: each step holds their depths, and predicts what switching leaves.

A step estimates the settled depths on a subset of the pixels and corrects the amplitudes, with an allowance for the
expected switching loss. It then simulates every pixel, which gives the prediction, and corrects later estimates.
"""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from holo_lab.models.devices.slm_dynamics import SlmDynamics
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.motion.depth_control import DepthController, TrapRoles
from holo_lab.models.whole_panel.motion.depth_monitor import (
    DepthMonitor,
    TrapOptics,
    compute_depths,
    compute_nominal_power,
    follow_setpoint,
)
from holo_lab.models.whole_panel.motion.moving_waves import MovingWaves
from holo_lab.models.whole_panel.motion.step_size import HologramChange, compute_wave_coordinates
from holo_lab.models.whole_panel.motion.switching_renderer import SwitchingRenderer
from holo_lab.models.whole_panel.rendering.switching import NodeHologram
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.vacancies import add_vacancies
from holo_lab.models.whole_panel.traps.wave_frame import CYCLES_PER_CHARGE, WaveFrame
from holo_lab.models.whole_panel.traps.waves import add_tilt

_FEEDBACK_GAIN = 0.5
_WRAP_ALLOWANCE, _BLUR_ALLOWANCE = 0.85, 0.5
"""The fractions of the modelled losses that are compensated in advance. Feedback corrects the rest."""
_WRAP_DELAY_TIME_CONSTANTS, _BLUR_DELAY_TIME_CONSTANTS = 0.5, 1.2
"""The losses outlast the light's own lag, so their allowances are delayed by this."""
_MAX_ALLOWANCE = 0.5
_MIN_SPARE_CHANGE_RAD = 0.02
_SPARE_CYCLES_PER_CHARGE = 1.0
"""The spare light's vortex needs no accurate core, so it gets less bandwidth than a trap's."""
_MIN_PIXELS_PER_TRAP = 2000
"""With fewer, crosstalk changes the depths from step to step, so the estimate too must simulate every pixel."""
_MAX_COUPLED_TRAP_COUNT, _MAX_ROUND_COUNT, _ROUND_TOLERANCE = 25, 3, 0.02
"""The depths of so few traps are strongly coupled, so a step repeats its correction while they are this far off."""
_VACANCY_FADE_FRACTION = 0.5
"""The waves on vacancies fade by this fraction of each step's change, as the ghosts that they cancel move away."""
_PHASE_SAMPLE_SIDE_COUNT = 40


@dataclass(frozen=True)
class MotionStep:
    """The grey `levels`, and the held traps' predicted depths over their targets while those are shown."""

    levels: np.ndarray
    ratios: np.ndarray
    """(times, traps): the extremes."""
    settled_loss: float
    """The loss that all traps share because the hologram is less efficient, and which no slower motion avoids."""
    stalled_rise: float
    """The largest relative gain of depth if playback stalls here, so that the allowance for switching is not used."""

    @cached_property
    def dip(self) -> float:
        """The largest relative loss of depth."""
        return max(1 - float(self.ratios.min()), 0.0)

    @cached_property
    def rise(self) -> float:
        """The largest relative gain."""
        return max(float(self.ratios.max()) - 1, 0.0)

    @property
    def depth_change(self) -> float:
        """The larger of `dip` and `rise`."""
        return max(self.dip, self.rise)


class TrapMover:
    """Moves `traps` step by step. A `copy.copy` of it is independent, and shares its large arrays.

    Args:
        panel: The forward model.
        dynamics: The liquid crystal's time constants.
        traps: The state at the start.
        roles: By default every trap is held.
        waypoints: Positions that the held traps will visit, so that one frame serves for all steps.
        offset_steps: As in `SwitchingRenderer`.
    """

    def __init__(
        self,
        panel: SlmForwardModel,
        dynamics: SlmDynamics,
        traps: TrapState,
        roles: TrapRoles | None = None,
        waypoints: tuple[Spots, ...] = (),
        offset_steps: ArrayOrTensor | None = None,
    ) -> None:
        self.traps, self.panel, self._dynamics = traps, panel, dynamics
        self._roles = roles = roles or TrapRoles(held_count=len(traps.amplitudes))
        self._held, self._controller = slice(roles.held_count), DepthController(roles)
        self._offset_steps, optics = offset_steps, TrapOptics.from_spots(panel, traps.compensated_spots)
        self._vacancy_optics = (sites := traps.compensated_vacancies) and TrapOptics.from_spots(panel, sites)
        self._renderer = self._create_renderer([optics, *(TrapOptics.from_spots(panel, spots) for spots in waypoints)])
        self._coordinates = compute_wave_coordinates(panel.twin, optics.phases)
        waves, power = self._create_waves(optics, traps), compute_nominal_power(traps, roles.held_count)
        hologram = self._create_hologram(waves, traps.amplitudes)
        self._monitor = DepthMonitor(self._renderer, dynamics, hologram, optics[self._held], power)
        self._lagged_estimate = np.abs(self._estimate_fields(waves, self._previous_sum[1], optics)[self._held]) ** 2
        self._model_ratio = self._monitor.initial_depth / self._lagged_estimate
        """Each trap's depth in the per-pixel model over its estimate, net of the allowance for switching."""
        self._extra_spare_change_rad = 0.0
        self._phase_change_rad, self._squared_wave_change = 0.0, np.zeros(roles.held_count)

    def __copy__(self) -> "TrapMover":
        mover = object.__new__(type(self))
        mover.__dict__ = self.__dict__ | {"_controller": copy(self._controller), "_monitor": copy(self._monitor)}
        return mover

    def offset_targets(self, log_factors: np.ndarray) -> None:
        """Aim at depths that are higher by `log_factors` in the next step. Feedback then withdraws the offset."""
        if not self._roles.has_dump:  # no light can raise or lower all traps
            log_factors = log_factors - log_factors.mean()
        self._model_ratio = self._model_ratio * np.exp(-log_factors)
        self._extra_spare_change_rad = abs(float(log_factors.mean()))

    def step_to(
        self, setpoint: TrapState, period_s: float, final_tolerance: float | None = None, phase_change_rad: float = 0.0
    ) -> MotionStep:
        """Compute the hologram of `setpoint`, which follows the previous one after `period_s`.

        Args:
            setpoint: The next positions, weights and corrections. It may omit the fading traps, which ends them.
            period_s: The time for which each hologram is displayed.
            final_tolerance: For the last step: the largest relative change of a depth with which to even the powers.
            phase_change_rad: How far adapting phases may turn, besides a fraction of the step's own size.
        """
        held, controller, monitor = self._held, self._controller, self._monitor
        optics = TrapOptics.from_spots(self.panel, setpoint.compensated_spots)
        amplitudes, change = self._predict_amplitudes(setpoint, optics)
        setpoint = self._fade_vacancies(setpoint, change)
        waves, power = self._create_waves(optics, setpoint), compute_nominal_power(setpoint, self._roles.held_count)
        controller.extrapolate_corrections(amplitudes)
        wave_sum = waves.superpose_waves(amplitudes)
        max_loss, min_loss, transmission = self._predict_switching(wave_sum, change, period_s)
        target, ripple = monitor.depth_per_power * power, max_loss - min_loss
        aim = target * (1 - ripple / 2) / (self._model_ratio * transmission)
        max_change_rad = max(change.field_rad, _MIN_SPARE_CHANGE_RAD) + self._extra_spare_change_rad
        self._extra_spare_change_rad = 0.0
        for round_index in range(_MAX_ROUND_COUNT if len(aim) <= _MAX_COUPLED_TRAP_COUNT else 1):
            fields = self._estimate_fields(
                waves, waves.superpose_waves(amplitudes) if round_index else wave_sum, optics
            )
            estimate = np.abs(fields) ** 2
            remaining = controller.correct_depths(amplitudes, estimate[held] / aim, max_change_rad)
            if np.abs(estimate[held] / (aim * remaining) - 1).max() < _ROUND_TOLERANCE:
                break
        aim *= remaining
        controller.adapt_phases(amplitudes, fields[held], change.field_rad, phase_change_rad)
        if final_tolerance is not None:
            self._even_powers(waves, optics, amplitudes, setpoint.target_power[held], target, final_tolerance)
        hologram = self._create_hologram(waves, amplitudes)

        times_s = self._dynamics.compute_step_response(period_s).worst_time_s, period_s
        depth, ratio, levels = monitor.simulate_interval(self._renderer, hologram, optics[held], power, times_s, True)
        expected, self._lagged_estimate = follow_setpoint(
            self._dynamics, self._lagged_estimate, aim * transmission, *times_s
        )
        gain = _FEEDBACK_GAIN * (1 - np.exp(-period_s / self._dynamics.mean_s))
        self._model_ratio = self._model_ratio * np.clip(depth / (expected * self._model_ratio), 0.7, 1.4) ** gain
        ratios = [ratio, ratio * (1 - min_loss) / (1 - max_loss)]
        if final_tolerance is not None:
            ratios += monitor.predict_settling(self._renderer, hologram, optics[held], power, period_s)
        self.traps = setpoint.with_amplitudes(amplitudes)
        if self._roles.has_dump:  # with its actual power as its weight, a later solve keeps the depths
            if final_tolerance is not None:
                estimate = compute_depths(waves, self._renderer.compute_lobe_field(hologram), optics)
            dump_weight = max(estimate[-1] / estimate[held].mean(), 1e-3) * power.mean()
            weight = np.append(setpoint.requested.weight[:-1], dump_weight)
            self.traps = replace(self.traps, requested=replace(setpoint.requested, weight=weight))
        assert levels is not None
        return MotionStep(
            levels,
            np.array(ratios),
            settled_loss=max(1 - float(np.mean(aim * self._model_ratio / target)), 0.0),
            stalled_rise=max(float(ratio.max()) / (1 - max_loss) - 1, 0.0),
        )

    def _create_renderer(self, groups: list[TrapOptics]) -> SwitchingRenderer:
        covered = [*groups, self._vacancy_optics] if self._vacancy_optics else groups
        phases, charges = np.concatenate([g.phases for g in covered]), np.concatenate([g.charges for g in covered])
        cycles_per_charge = np.full(len(charges), CYCLES_PER_CHARGE)
        if self._roles.has_dump:
            cycles_per_charge[len(groups[0].charges) - 1] = _SPARE_CYCLES_PER_CHARGE
        octave_divisions = 8 if len(groups) > 1 else 4  # with known waypoints, the lattice needs no reserve
        frame = WaveFrame(self.panel, phases, charges, False, cycles_per_charge, octave_divisions)
        return SwitchingRenderer(frame, self._offset_steps)

    def _create_waves(self, optics: TrapOptics, traps: TrapState) -> MovingWaves:
        """Return the tilted waves, in a new frame if they have left the current one."""
        phases, charges = add_tilt(self.panel.twin, optics.phases, traps.tilt_xy), optics.charges
        if traps.vacancies and (vacant := self._vacancy_optics):
            phases, charges = np.concatenate([phases, vacant.phases]), np.append(charges, vacant.charges)
        waves = MovingWaves(self._renderer.frame, phases, charges)
        if not waves.fits_frame:
            self._renderer = self._create_renderer([optics])
            waves = MovingWaves(self._renderer.frame, phases, charges)
        return add_vacancies(waves, traps.vacancy_amplitudes) if traps.vacancies else waves

    def _fade_vacancies(self, setpoint: TrapState, change: HologramChange) -> TrapState:
        """Return `setpoint` with what is left of the present vacancies after a step of the size `change`."""
        vacancies, amplitudes = self.traps.vacancies, self.traps.vacancy_amplitudes
        if not (vacancies or setpoint.vacancies):
            return setpoint
        factor = max(1 - _VACANCY_FADE_FRACTION * change.field_rad / (np.linalg.norm(amplitudes) + 1e-9), 0)
        return replace(setpoint, vacancies=vacancies, vacancy_amplitudes=amplitudes).scale_vacancies(factor)

    def _predict_amplitudes(self, setpoint: TrapState, optics: TrapOptics) -> tuple[np.ndarray, HologramChange]:
        """Scale the amplitudes to the powers of `setpoint`, and return them with the size of that step."""
        held, previous = self._held, self.traps.amplitudes.astype(complex)
        rows = np.append(np.arange(len(optics.charges) - 1), len(previous) - 1)
        amplitudes = np.zeros_like(previous)
        amplitudes[rows] = previous[rows] * np.sqrt(setpoint.target_power / self.traps.target_power[rows])
        if not self._roles.adapts_phases:
            amplitudes[held] = np.abs(amplitudes[held]) * np.exp(1j * np.angle(setpoint.amplitudes[held]))
        if self._roles.has_dump:
            released_power = np.sum((np.abs(previous) ** 2 - np.abs(amplitudes) ** 2)[held.stop : -1])
            amplitudes[-1] = np.sqrt(abs(previous[-1]) ** 2 + max(released_power, 0))
        coordinates, displacement = compute_wave_coordinates(self.panel.twin, optics.phases), 0 * self._coordinates
        displacement[rows], self._coordinates = coordinates - self._coordinates[rows], coordinates
        return amplitudes[rows], HologramChange.from_waves(displacement, previous, amplitudes)

    def _predict_switching(
        self, wave_sum: ArrayOrTensor, change: HologramChange, period_s: float
    ) -> tuple[float, float, np.ndarray]:
        """Return the largest and smallest shared loss within the period, and each held trap's least transmission."""
        (frame, previous_sum), phase_change_rad = self._previous_sum, change.field_rad
        if frame is self._renderer.frame:
            sample = tuple(slice(None, None, size // _PHASE_SAMPLE_SIDE_COUNT + 1) for size in frame.lattice.shape)
            weight, angle = frame.weight[sample], self.panel.xp.angle(wave_sum[sample] * previous_sum[sample].conj())
            phase_change_rad = float((abs(angle) * weight).sum() / weight.sum())
        delays_s = self._dynamics.mean_s * np.array([_WRAP_DELAY_TIME_CONSTANTS, _BLUR_DELAY_TIME_CONSTANTS])
        wrap_gain, blur_gain = 1 - np.exp(-period_s / delays_s)
        self._phase_change_rad += wrap_gain * (phase_change_rad - self._phase_change_rad)
        squared_change = change.relative_wave_rad[self._held] ** 2
        self._squared_wave_change = squared_change + (1 - blur_gain) * (self._squared_wave_change - squared_change)
        response = self._dynamics.compute_step_response(period_s)
        max_loss = min(_WRAP_ALLOWANCE * response.max_loss_per_rad * self._phase_change_rad, _MAX_ALLOWANCE)
        blur = np.minimum(_BLUR_ALLOWANCE * response.blur_per_rad2 * self._squared_wave_change, _MAX_ALLOWANCE)
        min_loss = max_loss * response.min_loss_per_rad / response.max_loss_per_rad
        return max_loss, min_loss, (1 - max_loss) * np.exp(-blur)

    def _estimate_fields(self, waves: MovingWaves, wave_sum: ArrayOrTensor, optics: TrapOptics) -> np.ndarray:
        panel, renderer = self.panel, self._renderer
        if self._roles.held_count * _MIN_PIXELS_PER_TRAP < panel.twin.beam.size:
            field = panel.estimate_field(waves.lattice, wave_sum)
        else:
            field = renderer.compute_lattice_field(renderer.render_hologram(renderer.create_hologram(wave_sum)))
        return waves.compute_overlaps(field) * np.sqrt(optics.envelope)

    def _even_powers(
        self,
        waves: MovingWaves,
        optics: TrapOptics,
        amplitudes: np.ndarray,
        lobe_target: np.ndarray,
        depth_target: np.ndarray,
        tolerance: float,
    ) -> None:
        """Bring the settled main lobes towards `lobe_target`, while the depths stay within `tolerance` of theirs."""
        held, renderer = optics[self._held], self._renderer
        held_waves = MovingWaves(renderer.frame, held.phases, held.charges)
        for index in range(2):
            hologram = self._create_hologram(waves, amplitudes)
            depth = compute_depths(held_waves, renderer.compute_lattice_field(renderer.render_hologram(hologram)), held)
            if index == 0:
                lobe_power = compute_depths(held_waves, renderer.compute_lobe_field(hologram), held)
                change = np.log(lobe_target * depth / (lobe_power * depth_target))
                depth_target = depth_target * np.exp(np.clip(change - change.mean(), -tolerance, tolerance))
            self._controller.correct_depths(amplitudes, depth / depth_target, tolerance)

    def _create_hologram(self, waves: MovingWaves, amplitudes: np.ndarray) -> NodeHologram:
        self._previous_sum = waves.frame, waves.superpose_waves(amplitudes)
        return self._renderer.create_hologram(self._previous_sum[1])
