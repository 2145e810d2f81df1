"""Laser control: emission starts only on request, stays within the limits, is confirmed, and ends at exit."""

import atexit
import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from holo_lab.app.hardware.device_lock import EmissionMarker
from holo_lab.app.hardware.laser_power import PowerMeter, SteadyReading
from holo_lab.app.hardware.laser_watchdog import Watchdog
from holo_lab.core.errors import DeviceError, HoloLabError, InputError, JobCancelledError
from holo_lab.core.logs import get_device_logger, suppress_and_log
from holo_lab.core.settings import LaserSettings
from holo_lab.drivers.bench import translate_device_errors
from holo_lab.drivers.protocols import Clock, Laser, LaserStatus, WallClock

_logger = get_device_logger("laser")
_STEP_PERCENT = 2.0
_PROBE_STEP_PERCENT = 0.2
_CURRENT_RESOLUTION_PERCENT = 0.1
_POLL_INTERVAL_S = 0.1
_START_TIMEOUT_S = 10.0
_MAX_OFF_ATTEMPT_COUNT = 3

_enabled_lasers: set["LaserControl"] = set()
"""The lasers whose emission this process has started."""


class LaserControl:
    """Thread-safe control of a laser driver. The lock is held for one exchange at a time, so `off` never waits long."""

    def __init__(
        self,
        driver: Laser,
        settings: LaserSettings,
        clock: Clock | None = None,
        *,
        protect_panel: Callable[[], None],
        emission_marker: EmissionMarker | None = None,
    ) -> None:
        """`protect_panel` runs, without the lock, before emission starts or rises. If it raises, neither happens."""
        self._protect_panel, self.emission_marker = protect_panel, emission_marker
        self.shutdown_reason: str | None = None
        """Why the watchdog switched emission off. The next start of emission clears it."""
        self.driver, self.settings, self._clock = driver, settings, clock or WallClock()
        self._lock = threading.RLock()
        self._request = object()
        """The token of the latest request. A ramp ends when its token is replaced."""
        self._closed = False
        self._watchdog: Watchdog | None = None
        self.min_current_percent: float = getattr(driver, "min_current_percent", None) or 0.0
        self.low_current_percent = max(settings.low_current_percent, self.min_current_percent)
        """The configured low current, or the laser's minimum if that is higher."""
        window_s = getattr(driver, "power_averaging_s", None)
        self._meter = PowerMeter(self._clock, settings.max_power_w, window_s) if settings.max_power_w else None
        self._lowest_metered_percent = math.inf
        """The lowest current at which the laser has reported its power. Above it, no reading is a lost reading."""

    @property
    def enabled_by_this_process(self) -> bool:
        """Whether this object started emission, and emission off has not been confirmed since."""
        return self in _enabled_lasers

    def status(self) -> LaserStatus:
        """Read the laser's status."""
        with self._access_driver() as driver:
            status = _read_status(driver)
            if self.emission_marker and not (status.emitting or status.starting or self.enabled_by_this_process):
                self.emission_marker.remove_files()
            return status

    def on(self, current_percent: float | None = None) -> LaserStatus:
        """Start emission at the low current, and ramp to `current_percent`, by default the laser's set point.

        Return the final status. If the ramp fails, the previous emission state and current are restored.
        """
        self._request = request = object()
        initial_status = self.status()
        if initial_status.emitting and current_percent is None:
            return initial_status
        target_percent = initial_status.current_percent if current_percent is None else current_percent
        self._check_current(
            target_percent, is_rising=not initial_status.emitting or target_percent > initial_status.current_percent
        )
        if initial_status.emitting:
            return self._change_current(initial_status, target_percent, request)
        self._protect_panel()
        try:
            with self._access_driver(request) as driver:
                _write_current(driver, min(target_percent, self.low_current_percent))
            with self._access_driver(request) as driver:
                self._start_supervision()  # before the command: its reply may be lost
                _logger.info("Starting emission.")
                driver.set_emission(True)
            self._wait_for_emission(request)
            return self._ramp_current(target_percent, request, risen_from_w=0.0)
        except BaseException:
            if self.enabled_by_this_process:
                self.off()
            # Restore the set point. Otherwise repeating the request would succeed, at a different power.
            with suppress_and_log(_logger, "restoring the current", DeviceError), self._access_driver() as driver:
                if not _read_status(driver).emitting:
                    _write_current(driver, initial_status.current_percent)
            raise

    def off(self) -> LaserStatus:
        """End emission, regardless of who started it, and cancel any ramp. Raise unless the status confirms it."""
        self._request = object()
        error_message = "It still reports emission."
        for _ in range(_MAX_OFF_ATTEMPT_COUNT):
            try:
                with self._access_driver() as driver:
                    driver.set_emission(False)
                    if not (status := _read_status(driver)).emitting:
                        self._stop_supervision()
                        if self.emission_marker:
                            self.emission_marker.remove_files()
                        _logger.info("Emission is off.")
                        return status
            except DeviceError as error:
                error_message = error.message
            _logger.warning("Emission off is not confirmed. %s", error_message)
            self._clock.sleep(_POLL_INTERVAL_S)
        raise DeviceError(f"THE LASER MAY STILL BE ON: turn it off with its key. {error_message}")

    def set_current(self, percent: float) -> LaserStatus:
        """Set the current in percent, ramping if it rises during emission. This never starts emission."""
        self._request = request = object()
        initial_status = self.status()
        self._check_current(percent, is_rising=percent > initial_status.current_percent)
        return self._change_current(initial_status, percent, request)

    @contextmanager
    def reduce_current(self, show_safe_pattern: Callable[[], None]) -> Iterator[None]:
        """Limit the current to `low_current_percent` while the context is active.

        On exit, call `show_safe_pattern` and restore the current, unless that call raises or a newer request was made.
        """
        initial_status, low_percent = self.status(), self.low_current_percent
        if not initial_status.emitting or initial_status.current_percent <= low_percent:
            yield
            return
        self._request = request = object()
        try:
            self._step_current(low_percent, request)
            yield
        finally:
            if self._request is request:
                show_safe_pattern()
                self._protect_panel()
                self._step_current(initial_status.current_percent, request)

    def close(self) -> None:
        """End this object's emission and close the driver. While off is unconfirmed, raise and stay open."""
        self._request = object()
        with self._lock:
            if self._closed:
                return
            if self.enabled_by_this_process:
                self.off()
            self._closed = True
            with translate_device_errors("laser"):
                self.driver.close()

    def _start_supervision(self) -> None:
        self._stop_supervision()
        self.shutdown_reason = None
        _enabled_lasers.add(self)
        if self.emission_marker:
            self.emission_marker.create_file()
        self._watchdog = Watchdog(self._find_violation, self._shut_down_emission)
        self._watchdog.start_polling()

    def _stop_supervision(self) -> None:
        _enabled_lasers.discard(self)
        if self._watchdog:
            self._watchdog.stop_polling()

    def _shut_down_emission(self, reason: str) -> None:
        self.shutdown_reason = reason
        self.off()

    def _find_violation(self) -> str | None:
        status, limit_percent = self.status(), self.settings.max_current_percent
        if not status.emitting:
            return None
        if self._exceeds_power_limit(status.power_w):
            return f"The power was {status.power_w:.4g} W, above max_power_w = {self.settings.max_power_w:g}."
        if limit_percent is not None and status.current_percent > limit_percent + _CURRENT_RESOLUTION_PERCENT:
            return f"The current was {status.current_percent:g}%, above max_current_percent = {limit_percent:g}."
        self._require_power_reading(status)
        return None

    def _require_power_reading(self, status: LaserStatus) -> None:
        if self._meter is None or status.starting or not status.emitting:
            return
        if status.power_w is not None:
            self._lowest_metered_percent = min(self._lowest_metered_percent, status.current_percent)
        elif status.current_percent >= self._lowest_metered_percent:
            raise DeviceError("The laser stopped reporting its power, so max_power_w cannot be enforced.")

    def _exceeds_power_limit(self, power_w: float | None) -> bool:
        limit_w = self.settings.max_power_w
        return power_w is not None and limit_w is not None and power_w > limit_w * (1 + 1e-9)

    @contextmanager
    def _access_driver(self, request: object = None) -> Iterator[Laser]:
        with self._lock, translate_device_errors("laser"):
            if self._closed:
                raise DeviceError("The laser has been disconnected. Connect it again.")
            if request is not None and request is not self._request:
                if self.shutdown_reason:
                    raise DeviceError(self.shutdown_reason)
                raise JobCancelledError("A newer request to the laser superseded this one.")
            yield self.driver

    def _check_current(self, percent: float, is_rising: bool) -> None:
        max_percent = self.settings.max_current_percent
        if not 0 <= percent <= 100:
            raise InputError(f"The laser's current cannot be {percent:g}%. Give a percentage from 0 to 100.")
        if 0 < percent < self.min_current_percent:
            raise InputError(f"{percent:g}% is below the laser's minimum current of {self.min_current_percent:g}%.")
        if is_rising and max_percent is None and self.settings.max_power_w is None:
            raise InputError("The laser has no limit. Set max_power_w under [laser] in bench.toml first.")
        if is_rising and max_percent is not None and percent > max_percent:
            raise InputError(
                f"{percent:g}% is above max_current_percent = {max_percent:g} in bench.toml. Request less."
            )

    def _wait_for_emission(self, request: object) -> None:
        deadline = self._clock.now() + _START_TIMEOUT_S
        while not (status := self._poll_status(request)).emitting or status.starting:
            if self._clock.now() > deadline:
                raise DeviceError(
                    f"The laser did not start to emit within {_START_TIMEOUT_S:g} s "
                    f"({', '.join(status.flags) or 'no status flags'}). Check its key, its interlock and its power "
                    f"supply."
                )

    def _change_current(self, initial_status: LaserStatus, target_percent: float, request: object) -> LaserStatus:
        if not initial_status.emitting or target_percent <= initial_status.current_percent:
            return self._step_current(target_percent, request)
        self._protect_panel()
        try:
            return self._ramp_current(target_percent, request, risen_from_w=None)
        except (InputError, DeviceError):
            self._step_current(initial_status.current_percent, request)
            raise

    def _ramp_current(self, target_percent: float, request: object, risen_from_w: float | None) -> LaserStatus:
        """The current is set in percent and the limit is in watts, so go up in steps, predicting one step ahead.

        The slope is unknown until a step has been measured wholly above the lasing threshold. So steps start small
        there and double, and no slope is extrapolated over more than twice the step that measured it.
        """
        reading = self._read_steady_power(request, risen_from_w)
        current, watts_per_percent, next_step = reading.status.current_percent, 0.0, _PROBE_STEP_PERCENT
        while current < target_percent:
            power_w = reading.status.power_w or 0.0
            is_metered = bool(self._meter and power_w)
            next_current = min(round(current + (next_step if is_metered else _STEP_PERCENT), 6), target_percent)
            step = next_current - current
            watts_per_percent = max(watts_per_percent, power_w / max(current, 1.0))
            self._check_power(power_w + reading.uncertainty_w + watts_per_percent * step, next_current)
            with self._access_driver(request) as driver:
                _write_current(driver, current := next_current)
            reading = self._read_steady_power(request, power_w)
            watts_per_percent = ((reading.status.power_w or 0.0) + reading.uncertainty_w - power_w) / step
            next_step = min(2 * step, _STEP_PERCENT) if is_metered else _PROBE_STEP_PERCENT
        return reading.status

    def _read_steady_power(self, request: object, risen_from_w: float | None) -> SteadyReading:
        def poll_status() -> LaserStatus:
            status = self._poll_status(request)
            if not status.emitting:
                raise DeviceError(f"The laser stopped emitting ({', '.join(status.flags)}). Check its front panel.")
            self._require_power_reading(status)
            self._check_power(status.power_w, status.current_percent)
            return status

        return self._meter.wait_until_steady(poll_status, risen_from_w) if self._meter else SteadyReading(poll_status())

    def _check_power(self, power_w: float | None, percent: float) -> None:
        limit_w = self.settings.max_power_w
        if power_w is None and self.settings.max_current_percent is None:
            raise InputError("This laser does not report its power. Set max_current_percent under [laser] instead.")
        if self._exceeds_power_limit(power_w):
            _logger.warning("Refused %g%% current: %.3g W exceeds max_power_w = %g.", percent, power_w, limit_w)
            raise InputError(
                f"At {percent:g}% the laser would give about {power_w:.3g} W, above max_power_w = {limit_w:g} "
                "in bench.toml. Request less current."
            )

    def _step_current(self, percent: float, request: object) -> LaserStatus:
        with self._access_driver(request) as driver:
            _write_current(driver, percent)
        return self._poll_status(request)

    def _poll_status(self, request: object) -> LaserStatus:
        self._clock.sleep(_POLL_INTERVAL_S)
        with self._access_driver(request) as driver:
            return _read_status(driver)


def _write_current(driver: Laser, percent: float) -> None:
    _logger.info("Setting the current to %g%%.", percent)
    driver.set_current(percent)


def _read_status(driver: Laser) -> LaserStatus:
    """Convert the driver's status, which may be any object with these attributes. A NaN power becomes None."""
    reported = driver.status()
    status = LaserStatus(
        **{name: getattr(reported, name) for name in LaserStatus.__annotations__ if hasattr(reported, name)}
    )
    return replace(status, power_w=None) if math.isnan(status.power_w or 0.0) else status


@atexit.register
def _disable_all_lasers() -> None:
    for laser in list(_enabled_lasers):
        try:
            laser.off()
        except HoloLabError as error:
            _logger.error("%s", error)


def _handle_termination_signal(signal_number: int, _frame: object) -> None:
    try:
        _disable_all_lasers()
    finally:
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)


def install_signal_handlers() -> None:
    """Make terminating signals switch off this process's lasers first. Existing handlers are kept."""
    if threading.current_thread() is threading.main_thread():
        for name in ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK"):
            signal_number = getattr(signal, name, None)
            if signal_number and signal.getsignal(signal_number) == signal.SIG_DFL:
                signal.signal(signal_number, _handle_termination_signal)
