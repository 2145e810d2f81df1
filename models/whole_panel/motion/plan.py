"""A motion of traps as a sequence of setpoints, before any hologram is computed."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from holo_lab.core.errors import InputError
from holo_lab.models.devices.slm_dynamics import SlmDynamics
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.motion.mover import TrapMover
from holo_lab.models.whole_panel.motion.paths import TrapPaths, TrapScale, check_equal_counts
from holo_lab.models.whole_panel.motion.step_size import DipLimit, HologramChange, compute_wave_coordinates
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.state import TrapState


def compute_straight_step_count(panel: SlmForwardModel, start: Spots, end: Spots, limit: DipLimit) -> float:
    """Return the fractional number of steps that straight paths from `start` to `end` need."""
    check_equal_counts(start, end)
    if (start.charge != end.charge).any():
        raise InputError("A trap's charge cannot change during a move. Give the start and the end the same charges.")
    twin = panel.twin
    phases = twin.compute_focus_coefficients(end.xy, end.z) - twin.compute_focus_coefficients(start.xy, start.z)
    displacement = compute_wave_coordinates(twin, phases)
    return limit.compute_step_count(HologramChange.from_waves(displacement, start.weight**0.5, end.weight**0.5))


class MotionPlan:
    """Moves all `traps` along `paths` at constant speed.

    Attributes:
        traps: The traps at the start.
        paths: The paths of the traps that keep their contents, which come first in every setpoint.
        trap_indices: The index in `traps.requested` of each of those.
    """

    def __init__(self, panel: SlmForwardModel, traps: TrapState, paths: TrapPaths) -> None:
        self.panel, self.traps, self.paths = panel, traps, paths
        self.trap_indices = np.arange(len(paths.start))

    @classmethod
    def create_straight(cls, panel: SlmForwardModel, traps: TrapState, end: Spots) -> "MotionPlan":
        """Plan straight paths from `traps` to `end`, paired by order."""
        check_equal_counts(traps.requested, end)
        return cls(panel, traps, TrapPaths(traps.requested, end, TrapScale.from_twin(panel.twin)))

    def compute_step_count(self, limit: DipLimit) -> float:
        """Return the fractional number of steps that keeps the depths within `limit`."""
        return compute_straight_step_count(self.panel, self.paths.start, self.paths.end, limit)

    def create_schedule(self, limit: DipLimit) -> Callable[[float], TrapState]:
        """Return the map from the elapsed fraction of the planned duration to the setpoint."""
        return lambda progress: replace(self.traps, requested=self.paths.get_spots(progress))

    def create_mover(self, dynamics: SlmDynamics, offset_steps: ArrayOrTensor | None) -> TrapMover:
        """Return a mover at the start, which takes the setpoints. The arguments are those of `TrapMover`."""
        waypoints = tuple(
            self.paths.get_spots(fraction).shift_positions(-self.traps.offset_xy) for fraction in (0.5, 1)
        )
        return TrapMover(self.panel, dynamics, self.traps, None, waypoints, offset_steps)
