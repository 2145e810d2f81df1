"""Switches emission off when a limit is exceeded or the readings are lost."""

import threading
import time
from collections.abc import Callable

from holo_lab.core.errors import HoloLabError
from holo_lab.core.logs import get_device_logger

POLL_INTERVAL_S = 0.25
READING_TIMEOUT_S = 3.0

_logger = get_device_logger("laser")


class Watchdog:
    """Runs from `start_polling` to `stop_polling`, in real time: it never advances a simulator's clock.

    `find_violation` reads the laser and describes an exceeded limit, or returns None. It has its own thread, so that
    a call that hangs also counts as lost readings. `switch_off` receives the reason, and is retried until it returns.
    """

    def __init__(self, find_violation: Callable[[], str | None], switch_off: Callable[[str], object]) -> None:
        self._find_violation, self._switch_off = find_violation, switch_off
        self._stopped, self._polled = threading.Event(), threading.Event()
        self._violation: str | None = None
        self._last_error = "The driver did not return."

    def start_polling(self) -> None:
        """Start the polling and supervising threads."""
        for target in (self._poll_laser, self._supervise_readings):
            threading.Thread(target=target, name="laser watchdog", daemon=True).start()

    def stop_polling(self) -> None:
        """Signal both threads to end, without waiting for them."""
        self._stopped.set()
        self._polled.set()

    def _poll_laser(self) -> None:
        while self._violation is None and not self._stopped.wait(POLL_INTERVAL_S):
            try:
                self._violation = self._find_violation()
            except HoloLabError as error:
                self._last_error = error.message
            else:
                self._polled.set()

    def _supervise_readings(self) -> None:
        while self._polled.wait(READING_TIMEOUT_S):
            self._polled.clear()
            if self._violation or self._stopped.is_set():
                break
        self._violation = self._violation or f"No reading for {READING_TIMEOUT_S:g} s. {self._last_error}"
        if self._stopped.is_set():
            return
        reason, last_failure = f"Laser safety shutdown: {self._violation}", None
        _logger.error(reason)
        while not self._stopped.is_set():
            try:
                self._switch_off(reason)
                return
            except HoloLabError as error:
                if str(error) != last_failure:
                    _logger.error(last_failure := str(error))
                time.sleep(POLL_INTERVAL_S)
