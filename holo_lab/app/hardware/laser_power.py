"""Steady power readings from a laser that may average its reading over a window of unknown length."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from holo_lab.core.errors import DeviceError
from holo_lab.drivers.protocols import Clock, LaserStatus

_UPDATE_INTERVAL_S = 5.2
"""The longest interval between updates of the reading that is allowed for when the driver declares no window."""
_FIRST_WAIT_S = 2.0
_NEGLIGIBLE_LAG_S = 0.25
_TIMEOUT_S = 120.0
_DRIFT_PER_CHANGE = 0.03
_DRIFT_PER_LIMIT = 0.001
_RESOLUTION_PER_LIMIT = 0.01
_NOISE_RANGE_PER_DIFFERENCE = 8
_MINIMUM_SAMPLE_COUNT = 3


@dataclass(frozen=True)
class SteadyReading:
    """A laser status whose power reading has settled."""

    status: LaserStatus
    uncertainty_w: float = 0.0
    """The range of the readings in the second half of the wait. It bounds the noise and the remaining lag."""


class PowerMeter:
    """Waits for steady readings, with tolerances relative to `limit_w`.

    `window_s` is the averaging window that the driver declares. If it is None, step responses determine the wait.
    """

    def __init__(self, clock: Clock, limit_w: float, window_s: float | None) -> None:
        self._clock, self._limit_w, self._window_s = clock, limit_w, window_s
        self._lag_s: float | None = None
        """The longest settling time of a step response so far."""

    def wait_until_steady(self, poll_status: Callable[[], LaserStatus], risen_from_w: float | None) -> SteadyReading:
        """Call `poll_status`, which sleeps between readings, until the drift is small against the total change.

        The test has no time scale, so it holds for a window of any length. `risen_from_w` is the reading before the
        current rose, or None if it did not rise.
        """
        start_s, times_s, powers_w = self._clock.now(), [], []
        while (status := poll_status()).power_w is not None:
            times_s.append(elapsed_s := self._clock.now() - start_s)
            powers_w.append(status.power_w)
            if self._window_s is not None:
                if elapsed_s >= 2 * self._window_s:  # a block average is complete only at its second update
                    break
            elif (uncertainty_w := self._assess_response(times_s, np.array(powers_w), risen_from_w)) is not None:
                return SteadyReading(status, uncertainty_w)
            elif elapsed_s > _TIMEOUT_S:
                raise DeviceError(
                    f"The laser's power reading was not steady after {_TIMEOUT_S:g} s at {status.current_percent:g}% "
                    f"current (last reading: {status.power_w:.3g} W). Shorten its averaging window, or let it warm up."
                )
        return SteadyReading(status)

    def _assess_response(self, times_s: list[float], powers_w: np.ndarray, risen_from_w: float | None) -> float | None:
        """If the readings are steady, record their lag and return their uncertainty in watts. Otherwise None."""
        if len(powers_w) < _MINIMUM_SAMPLE_COUNT:
            return None
        change_w = abs(powers_w[-1] - (powers_w[0] if risen_from_w is None else risen_from_w))
        recent_w = powers_w[len(powers_w) // 2 :]
        earlier_w, later_w = np.array_split(recent_w, 2)
        if abs(later_w.mean() - earlier_w.mean()) > max(_DRIFT_PER_CHANGE * change_w, _DRIFT_PER_LIMIT * self._limit_w):
            return None
        uncertainty_w, resolution_w = float(np.ptp(recent_w)), _RESOLUTION_PER_LIMIT * self._limit_w
        has_jump = uncertainty_w > max(resolution_w, _NOISE_RANGE_PER_DIFFERENCE * np.abs(np.diff(recent_w)).mean())
        if has_jump and times_s[-1] < 4 * _UPDATE_INTERVAL_S:  # at either end of `recent_w`, it barely moves the means
            return None
        tolerance_w = max(_DRIFT_PER_CHANGE * change_w, 2 * uncertainty_w, resolution_w)
        unsettled = np.flatnonzero(np.abs(powers_w - powers_w[-1]) > tolerance_w)
        lag_s, known_lag_s = times_s[unsettled[-1]] if unsettled.size else 0.0, self._lag_s or 0.0
        minimum_wait_s = _FIRST_WAIT_S if self._lag_s is None else 2.5 * known_lag_s
        if lag_s > known_lag_s + _NEGLIGIBLE_LAG_S or (risen_from_w is not None and change_w == 0):
            minimum_wait_s = max(minimum_wait_s, lag_s + _UPDATE_INTERVAL_S)  # an update may still be due
        if times_s[-1] < min(minimum_wait_s, _TIMEOUT_S / 2):
            return None
        if risen_from_w is not None and change_w > resolution_w:
            self._lag_s = max(lag_s, known_lag_s)
        return uncertainty_w
