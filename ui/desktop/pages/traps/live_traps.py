"""Live mode for traps: the displayed traps follow the markers, in small steps or in one jump."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from holo_lab.app.lab import Lab
from holo_lab.app.whole_panel.arrays.differences import SpotDifference, compute_spot_difference
from holo_lab.app.whole_panel.motion.trajectory import DEFAULT_RATE_HZ
from holo_lab.app.workspace.trap_lists import can_move_to, convert_spots_to_table
from holo_lab.core.jobs import Job
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.ui.desktop.controller.hologram_history import HologramSnapshot
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController

if TYPE_CHECKING:
    from holo_lab.app.whole_panel.spot_result import SpotResult

_MAX_SPOT_COUNT_WITHOUT_JOB = 100
"""A solve for more spots runs as a job, so that it can be cancelled."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TrapSetpoint:
    """The requested `spots` (None for the idle pattern), the solver `method`, and whether to `glide` in steps."""

    spots: Spots | None
    method: str
    glide: bool
    is_final: bool
    """False while a marker is being dragged."""
    hologram: HologramSnapshot | None = None
    """An earlier hologram of `spots`, to display instead of a new solution."""
    dump_xy: tuple[float, float] | None = None
    """The position of the spot that makes up for the light of added, removed and reweighted traps."""


class LiveTrapController:
    """Moves the displayed traps towards a setpoint. Any job stops the motion at its current step.

    Args:
        controller: Runs the steps on the device thread.
        on_result: Receives each result, or None after the traps have been removed.
        on_spots_amended: Receives a setpoint's spots and the displayed ones, if a dump has changed the list.
    """

    def __init__(
        self,
        controller: WorkspaceController,
        on_result: Callable[["SpotResult | None"], object],
        on_spots_amended: Callable[[Spots, Spots], object],
    ) -> None:
        self._controller, self._on_result, self._on_spots_amended = controller, on_result, on_spots_amended
        self.setpoint: TrapSetpoint | None = None
        """None after it has been reached or cancelled."""
        self._started_setpoint: TrapSetpoint | None = None
        self._last_step_s = -float("inf")
        controller.state_changed.connect(lambda: self.cancel_motion() if controller.running_job else None)

    def set_setpoint(self, setpoint: TrapSetpoint) -> None:
        """Start moving towards `setpoint`, replacing any earlier one."""
        self.setpoint = setpoint
        self._submit_next_step()

    def cancel_motion(self) -> None:
        """Leave the traps at their current positions."""
        self.setpoint = None

    def _submit_next_step(self) -> None:
        setpoint, controller = self.setpoint, self._controller
        if setpoint is None or controller.running_job or not controller.bench:
            self.cancel_motion()
        elif (
            setpoint.hologram
            or len(setpoint.spots or ()) <= _MAX_SPOT_COUNT_WITHOUT_JOB
            or self._can_step_to(setpoint, controller.lab)
        ):
            controller.submit_coalesced(
                self,
                partial(self._advance_traps, setpoint),
                partial(self._on_step_finished, setpoint),
                self._on_step_failed,
            )
        elif setpoint.is_final:
            controller.start_job(
                "Computing the hologram",
                partial(self._advance_traps, setpoint),
                partial(self._publish_result, setpoint),
                allows_recording=True,
            )

    def _find_edit(self, setpoint: TrapSetpoint, lab: Lab) -> SpotDifference | None:
        """Return the edit that reaches `setpoint` with the other traps held, unless a motion step does that."""
        traps = lab.display.traps
        if not (traps and traps.is_equalized and setpoint.spots) or setpoint.hologram:
            return None
        can_step = self._can_step_to(setpoint, lab)
        if can_step and not setpoint.dump_xy:
            return None
        difference = compute_spot_difference(traps.requested, setpoint.spots)
        if not (difference and np.delete(traps.is_reachable, difference.remove).any()):
            return None
        return None if can_step and (difference.add or not difference.weights) else difference

    def _apply_edit(self, setpoint: TrapSetpoint, edit: SpotDifference, lab: Lab, job: Job | None) -> "SpotResult":
        result = lab.panel.edit_array(
            add=edit.add, remove=edit.remove, weights=edit.weights, dump=setpoint.dump_xy, job=job
        )
        edited_table = convert_spots_to_table(result.traps.requested)
        if setpoint.spots and np.array_equal(edited_table, convert_spots_to_table(setpoint.spots)):
            # The page compares lists by identity.
            result = replace(result, traps=replace(result.traps, requested=setpoint.spots))
            lab.display.register_result(result)
        return result

    def _publish_result(self, setpoint: TrapSetpoint, result: "SpotResult | None") -> None:
        if result and setpoint.spots and setpoint.dump_xy and result.traps.requested is not setpoint.spots:
            self._on_spots_amended(setpoint.spots, result.traps.requested)
        self._on_result(result)

    def _can_step_to(self, setpoint: TrapSetpoint, lab: Lab) -> bool:
        traps = lab.display.traps
        return bool(
            traps
            and setpoint.spots
            and traps.requested is not setpoint.spots
            and traps.is_reachable.all()
            and can_move_to(traps.requested, setpoint.spots)
        )

    def _advance_traps(self, setpoint: TrapSetpoint, lab: Lab, job: Job | None = None) -> "SpotResult | None":
        """Take one step, on the device thread. Return the result of a solve, or None for a motion step."""
        panel, display, bench = lab.panel, lab.display, lab.session.connected_bench
        if bench is None or not (job or setpoint is self.setpoint):
            return None
        was_started, self._started_setpoint = self._started_setpoint is setpoint, setpoint
        if was_started and not display.traps:  # another page has replaced the hologram
            return None
        if setpoint.spots is None:
            lab.idle()
        elif setpoint.hologram and not (setpoint.glide and self._can_step_to(setpoint, lab)):
            return cast("SpotResult | None", setpoint.hologram.restore_hologram(lab))
        elif edit := self._find_edit(setpoint, lab):
            # A dump adds a marker, which would end the drag.
            return self._apply_edit(setpoint, edit, lab, job) if setpoint.is_final or not setpoint.dump_xy else None
        elif self._can_step_to(setpoint, lab):
            spots = setpoint.spots
            if setpoint.glide:
                period_s = 1 / DEFAULT_RATE_HZ
                bench.clock.sleep(min(max(self._last_step_s + period_s - bench.clock.now(), 0), period_s))
                self._last_step_s = bench.clock.now()
                latest = self.setpoint  # The marker may have been dragged further during the wait.
                if latest and not (latest.is_final or setpoint.is_final) and self._can_step_to(latest, lab):
                    spots = latest.spots or spots
            panel.drag(spots, DEFAULT_RATE_HZ if setpoint.glide else None)
        elif not (display.traps and display.traps.requested is setpoint.spots):
            if display.is_idle:
                panel.check_drift()
            return panel.spots(setpoint.spots, method=setpoint.method, measure=False, job=job)
        elif setpoint.is_final and display.traps.is_reachable.any():
            return panel.retouch(job=job)
        return None

    def _on_step_finished(self, setpoint: TrapSetpoint, result: "SpotResult | None") -> None:
        traps = self._controller.lab.display.traps
        is_restored = bool(setpoint.hologram and traps is setpoint.hologram.traps)
        if result or is_restored or not setpoint.spots:
            self._publish_result(setpoint, result)
        if setpoint is not self.setpoint:
            return
        if (
            result
            or is_restored
            or not (traps and traps.is_reachable.any())
            or (not setpoint.is_final and (traps.requested is setpoint.spots or self._is_edit_deferred(setpoint)))
        ):
            self.cancel_motion()
        else:
            self._submit_next_step()

    def _is_edit_deferred(self, setpoint: TrapSetpoint) -> bool:
        return bool(setpoint.dump_xy and self._find_edit(setpoint, self._controller.lab))

    def _on_step_failed(self, error: Exception) -> None:
        self.cancel_motion()
        self._controller.show_error(error)
