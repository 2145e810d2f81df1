"""The single thread that drives the `Lab`: submitted calls in order, and live view polls between them."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

_DRAG_IDLE_S = 0.06
"""A drag counts as ended after this long without a coalesced call."""
_MIN_DRAG_POLL_INTERVAL_S = 0.08
_MAX_FAST_POLL_S = 0.018
"""A longer poll delays the next hologram, so such polls get only `time_fraction` of the time during a drag."""


class _QueuedCall(NamedTuple):
    function: Callable[[], None]
    coalesce_key: object = None


class DeviceThread:
    """A call queue and its thread. `poll_frame` captures one live frame. Neither it nor any call may raise."""

    def __init__(self, poll_frame: Callable[[], None]) -> None:
        self._poll_frame = poll_frame
        self._calls: deque[_QueuedCall] = deque()
        self._condition = threading.Condition()
        self._poll_period_s: float | None = None
        self._last_poll_s = self._last_coalesced_call_s = 0.0
        self._poll_durations_s, self._time_fraction = deque([0.0], maxlen=2), 1.0
        self._is_shutting_down = False
        self._thread = threading.Thread(target=self._process_calls, name="holo-lab devices", daemon=True)
        self._thread.start()

    def submit_call(self, function: Callable[[], None], coalesce_key: object = None) -> None:
        """Queue `function`. It replaces the last queued call if that has the same `coalesce_key`, other than None."""
        with self._condition:
            if coalesce_key is not None and self._calls and self._calls[-1].coalesce_key == coalesce_key:
                self._calls.pop()
            self._calls.append(_QueuedCall(function, coalesce_key))
            self._condition.notify()

    def set_poll_period(self, period_s: float | None, time_fraction: float) -> None:
        """Poll every `period_s`, or never if it is None. During a drag, slow polls get `time_fraction` of the time."""
        with self._condition:
            self._poll_period_s, self._time_fraction = period_s, time_fraction
            self._condition.notify()

    def stop_thread(self) -> None:
        """Run the queued calls, then join the thread."""
        with self._condition:
            self._is_shutting_down = True
            self._condition.notify()
        self._thread.join()

    def _process_calls(self) -> None:
        while call := self._wait_for_call():
            call.function()
            if call.coalesce_key is not None:
                self._last_coalesced_call_s = time.monotonic()

    def _wait_for_call(self) -> _QueuedCall | None:
        with self._condition:
            while not self._is_shutting_down:
                delay_s = self._compute_poll_delay()
                if delay_s is not None and delay_s <= 0:
                    return _QueuedCall(self._run_timed_poll)
                if self._calls:
                    break
                self._condition.wait(delay_s)
                if self._calls:  # A call that finds the thread idle never waits for a poll.
                    break
            return self._calls.popleft() if self._calls else None

    def _compute_poll_delay(self) -> float | None:
        """Return the seconds until the next poll, or None if polling is off or a queued call must run first."""
        if self._poll_period_s is None:
            return None
        if self._calls and (self._calls[0].coalesce_key is None or self._last_coalesced_call_s < self._last_poll_s):
            return None
        duration_s = min(self._poll_durations_s)  # One delayed poll must not freeze the view.
        is_slow = duration_s > _MAX_FAST_POLL_S
        drag_interval_s = duration_s / self._time_fraction if is_slow else _MIN_DRAG_POLL_INTERVAL_S
        earliest_s = self._last_poll_s + max(drag_interval_s, self._poll_period_s)
        # During a drag, a poll starts only right after a call, when the next mouse move is furthest away.
        if not self._calls and earliest_s > self._last_coalesced_call_s:
            earliest_s = self._last_coalesced_call_s + _DRAG_IDLE_S
        return max(self._last_poll_s + self._poll_period_s, earliest_s) - time.monotonic()

    def _run_timed_poll(self) -> None:
        self._last_poll_s = time.monotonic()
        self._poll_frame()
        self._poll_durations_s.append(time.monotonic() - self._last_poll_s)
