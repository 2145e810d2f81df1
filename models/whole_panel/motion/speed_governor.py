"""Enforcement of `max_dip`: each step is predicted before it is shown, and computed again if it exceeds the bound."""

import logging
from collections.abc import Callable
from copy import copy

import numpy as np

from holo_lab.models.whole_panel.motion.mover import MotionStep, TrapMover
from holo_lab.models.whole_panel.motion.step_size import DipLimit
from holo_lab.models.whole_panel.traps.state import TrapState

_TARGET_FRACTION, _RETRY_FRACTION = 0.82, 0.9
"""The parts of the bound above which later steps slow down, and above which the step itself is computed again. The
rest is for the twin's error."""
_OFFSET_FRACTION, _MAX_OFFSET_GAIN = 0.6, 2.0
"""A repeated step aims at cancelling each trap's error beyond this part of the bound."""
_SWITCHING_RESERVE = 1.5
"""A falling efficiency cannot be undone, so the speed falls sooner: by up to this multiple of the loss to switching."""
_MAX_RECOVERY = 0.1
"""The relative increase of the speed per time constant."""
_FINAL_TOLERANCE_FRACTION = 0.4
"""The part of `max_dip` by which the last step may change a depth, to even the powers."""
_PHASE_LOSS_FRACTION = 0.5
"""The part of `max_dip` that the switching loss of adapting phases may take during a pause."""
_SLOWEST_ATTEMPT_COUNT = 3
_PAUSE_TIME_CONSTANTS, _PAUSE_STEP_COUNT = 6, 8
"""All pauses together last this long, plus this many steps."""
_logger = logging.getLogger(__name__)


class SpeedGovernor:
    """Takes the steps of `mover` at a speed, relative to the planned one, that keeps the depths within a bound.

    A step that exceeds it at `min_speed` is replaced by a pause, if `may_pause`, in which transients decay and the
    phases adapt. If that does not help, speed is not the cause: the step is returned as it is, and the bound rises.
    With a `min_speed` of 1, no step is repeated.

    Attributes:
        mover: The mover after the last step.
        retry_count: The number of steps that were discarded, which changes the speed abruptly.
        has_raised_bound: Whether a step has exceeded `max_dip` at the lowest speed.
    """

    def __init__(self, mover: TrapMover, min_speed: float = 1 / 6, may_pause: bool = True) -> None:
        self.mover, self.retry_count, self.has_raised_bound = mover, 0, False
        self._min_speed, self._may_pause = min_speed, may_pause
        self._speed, self._bound, self._paused_s, self._settled_loss = 1.0, 0.0, 0.0, 0.0

    def compute_step(
        self, get_setpoint: Callable[[float], tuple[TrapState, bool]], limit: DipLimit
    ) -> tuple[MotionStep, float]:
        """Return the next step, and the speed at which it was taken.

        `get_setpoint` maps a speed to the step's setpoint, and to whether that ends the motion.
        """
        period_s, mean_s, bound = 1 / limit.rate_hz, limit.dynamics.mean_s, max(self._bound, limit.max_dip)
        responsiveness = 1 - np.exp(-period_s / mean_s)  # the part of a change that one step shows
        tolerance, offset, slowest_count = _FINAL_TOLERANCE_FRACTION * limit.max_dip, None, 0
        while True:
            speed, (setpoint, is_final) = self._speed, get_setpoint(self._speed)
            mover, step = self._try_step(setpoint, limit, tolerance if is_final else None, offset)
            slowest_count += speed <= self._min_speed
            threshold = _RETRY_FRACTION * bound if offset is None else bound
            if step.depth_change <= threshold or self._min_speed == 1:
                break
            offset = _update_offset(offset, step, limit, bound)
            if slowest_count == _SLOWEST_ATTEMPT_COUNT:
                break
            factor = 0.55 if step.depth_change > bound else 1 - 0.4 * responsiveness
            self._speed, tolerance = max(speed * factor, self._min_speed), tolerance / 2
            self.retry_count += 1
        if step.depth_change <= bound:
            reserve = min(step.settled_loss, _SWITCHING_RESERVE * (step.depth_change - step.settled_loss))
            log_ratio = np.log(_TARGET_FRACTION * bound / max(step.depth_change + max(reserve, 0), 1e-6))
            factor = np.exp(responsiveness * min(2 * log_ratio, _MAX_RECOVERY))
            self._speed = float(min(max(speed * factor, self._min_speed), 1))
        elif self._may_pause and self._paused_s < _PAUSE_TIME_CONSTANTS * mean_s + _PAUSE_STEP_COUNT * period_s:
            self._paused_s, speed = self._paused_s + period_s, 0.0
            mover, step = self._try_step(get_setpoint(speed)[0], limit, None, offset)
        else:
            _logger.info("The depths change by %.3f at the lowest speed, above %.3f.", step.depth_change, bound)
            self._bound, self.has_raised_bound = step.depth_change + limit.max_dip / 2, True
            self._speed = max(self._min_speed, 0.5)
        self.mover, self._settled_loss = mover, step.settled_loss
        return step, speed

    def _try_step(
        self, setpoint: TrapState, limit: DipLimit, tolerance: float | None, offset: np.ndarray | None
    ) -> tuple[TrapMover, MotionStep]:
        """Step a copy of the mover. To regain efficiency, its phases may use the loss that a lower speed has freed."""
        mover, period_s = copy(self.mover), 1 / limit.rate_hz
        if offset is not None:
            mover.offset_targets(offset)
        phase_loss = (1 - self._speed) * min(_PHASE_LOSS_FRACTION * limit.max_dip, self._settled_loss)
        phase_change_rad = phase_loss / limit.dynamics.compute_step_response(period_s).max_loss_per_rad
        return mover, mover.step_to(setpoint, period_s, tolerance, phase_change_rad)


def _update_offset(offset: np.ndarray | None, step: MotionStep, limit: DipLimit, bound: float) -> np.ndarray:
    """Return the argument of `TrapMover.offset_targets` for the next attempt, after `offset` has given `step`."""
    sample_s, margin = limit.dynamics.compute_step_response(1 / limit.rate_hz).worst_time_s, _OFFSET_FRACTION * bound
    gain = 1 / max(1 - np.exp(-sample_s / limit.dynamics.mean_s), 1 / _MAX_OFFSET_GAIN)
    excess = step.ratios - np.clip(step.ratios, 1 - margin, 1 + margin)
    worst_excess = excess.min(axis=0, initial=0) + excess.max(axis=0, initial=0)
    return np.clip((0 if offset is None else offset) - gain * worst_excess, -bound, bound)
