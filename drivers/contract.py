"""Checks of the driver contract, which a lab can run on its own plug-ins.

They need no beam. They display only patterns that spread the beam, and never change a laser's emission.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from holo_lab.core.idle_pattern import create_idle_levels
from holo_lab.core.logs import get_device_logger, suppress_and_log
from holo_lab.core.records import Roi
from holo_lab.drivers.protocols import Camera, Clock, Laser, Slm, WallClock


@dataclass(frozen=True)
class CheckResult:
    """The result of checking one rule of the contract."""

    rule: str
    breach: str | None
    """A description of the violation, or None if the rule holds."""

    def __str__(self) -> str:
        return f"FAIL  {self.rule} But: {self.breach}" if self.breach else f"ok    {self.rule}"


class ContractViolation(Exception):
    """A driver violates a rule of the contract."""


def _require_condition(condition: Any, message: str) -> None:
    if not condition:
        raise ContractViolation(message)


def _require_sizes(shape: Any, bit_depth: Any) -> None:
    _require_condition(
        len(shape) == 2 and all(isinstance(side, Integral) and int(side) > 0 for side in shape), f"it is {shape!r}."
    )
    _require_condition(isinstance(bit_depth, Integral) and 1 <= int(bit_depth) <= 16, f"bit_depth is {bit_depth!r}.")


def _check_slm_size(slm: Slm, clock: Clock) -> None:
    """`shape` is (rows, columns), and `bit_depth` is from 1 to 16."""
    _require_sizes(slm.shape, slm.bit_depth)


def _check_slm_show(slm: Slm, clock: Clock) -> None:
    """`show` repeatedly accepts a whole panel of arbitrary levels, and does not modify its argument."""
    idle_levels = create_idle_levels((slm.shape[0], slm.shape[1]), slm.bit_depth)
    noise = np.random.default_rng(0).integers(0, 2**slm.bit_depth, idle_levels.shape, idle_levels.dtype)
    for levels in (noise, noise, np.asfortranarray(noise[::-1]), idle_levels):
        argument = levels.copy(order="K")
        slm.show(argument)
        _require_condition(np.array_equal(argument, levels), "it changed the array.")
        getattr(slm, "check", lambda: None)()


def _check_slm_timing(slm: Any, clock: Clock) -> None:
    """An optional `refresh_hz` is positive. An optional `upload_sequence` resets `get_sequence_position` to 0."""
    refresh_hz = getattr(slm, "refresh_hz", None)
    is_valid = refresh_hz is None or (isinstance(refresh_hz, Real) and float(refresh_hz) > 0)
    _require_condition(is_valid, f"refresh_hz is {refresh_hz!r}.")
    has_sequence = hasattr(slm, "upload_sequence")
    _require_condition(has_sequence == hasattr(slm, "get_sequence_position"), "it has only one of the two methods.")
    if has_sequence:
        idle_levels = create_idle_levels((slm.shape[0], slm.shape[1]), slm.bit_depth)
        slm.upload_sequence([idle_levels.copy(), idle_levels.copy()])
        position = slm.get_sequence_position()
        slm.show(idle_levels.copy())
        _require_condition(position == 0, f"the position is {position!r} before any trigger.")


def _check_camera_size(camera: Camera, clock: Clock) -> None:
    """`sensor_shape` is (rows, columns), and `bit_depth` is from 1 to 16."""
    _require_sizes(camera.sensor_shape, camera.bit_depth)


def _check_camera_windows(camera: Camera, clock: Clock) -> None:
    """`grab` returns exactly the last `set_roi` as (height, width), regardless of the camera's increments."""
    rows, columns = camera.sensor_shape
    camera.set_exposure(_clip_exposure(camera, 0.001))
    corner = Roi(columns - 17, rows - 11, 17, 11)
    for roi in (
        Roi(3, 5, columns // 2 | 1, rows // 3 | 1),
        corner,
        Roi(0, 0, 16, 16),
        corner,
        Roi(0, 0, columns, rows),
    ):
        camera.set_roi(*roi)
        shape = np.shape(camera.grab())
        _require_condition(shape == roi.shape, f"set_roi{tuple(roi)} gave a frame of shape {shape}.")


def _check_camera_counts(camera: Camera, clock: Clock) -> None:
    """A frame contains integer counts from 0 to 2**bit_depth - 1."""
    camera.set_exposure(_clip_exposure(camera, 0.05))
    frame = np.asarray(camera.grab())
    _require_condition(np.array_equal(frame, np.round(frame)), f"it holds fractions, as {frame.dtype}.")
    _require_condition(
        0 <= frame.min() <= frame.max() < 2**camera.bit_depth, f"it holds {frame.min()} to {frame.max()}."
    )


def _check_camera_timing(camera: Camera, clock: Clock) -> None:
    """A frame is exposed after `grab` began, so `grab` lasts at least as long as the exposure."""
    exposure_s = _clip_exposure(camera, 0.1)
    camera.set_roi(0, 0, 16, 16)
    camera.set_exposure(exposure_s)
    for pause_s in (2.5 * exposure_s, 1.5 * exposure_s, 0.0):
        clock.sleep(pause_s)  # a free-running camera fills its queue meanwhile
        start_s = clock.now()
        camera.grab()
        elapsed_s = clock.now() - start_s
        _require_condition(
            elapsed_s > 0.9 * exposure_s, f"a {exposure_s * 1e3:g} ms frame came in {elapsed_s * 1e3:.1f} ms."
        )


def _check_camera_exposure(camera: Camera, clock: Clock) -> None:
    """The optional `get_exposure` returns the applied exposure in seconds, which is near the requested one."""
    for seconds in (0.002, 0.02):
        requested_s = _clip_exposure(camera, seconds)
        camera.set_exposure(requested_s)
        applied_s = getattr(camera, "get_exposure", lambda: None)()
        _require_condition(
            applied_s is None or (isinstance(applied_s, Real) and 0.5 < float(applied_s) / requested_s < 2),
            f"it returned {applied_s!r} after set_exposure({requested_s:g}).",
        )


def _clip_exposure(camera: Camera, seconds: float) -> float:
    return float(np.clip(seconds, *getattr(camera, "exposure_range_s", (0, 1))))


def _check_laser_status(laser: Laser, clock: Clock) -> None:
    """`status()` has `emitting`, and `current_percent` from 0 to 100."""
    status = laser.status()
    _require_condition(status.emitting in (True, False), f"emitting is {status.emitting!r}.")
    percent = status.current_percent
    _require_condition(isinstance(percent, Real) and 0 <= percent <= 100, f"current_percent is {percent!r}.")


def _check_laser_current(laser: Laser, clock: Clock) -> None:
    """`set_current` is reflected in the status and does not change emission. The current is lowered, then restored."""
    before = laser.status()
    lower_percent = min(
        max(before.current_percent - 1, getattr(laser, "min_current_percent", None) or 0), before.current_percent
    )
    try:
        laser.set_current(lower_percent)
        after = laser.status()
    finally:
        laser.set_current(before.current_percent)
    _require_condition(
        abs(after.current_percent - lower_percent) < 0.2,
        f"{lower_percent:g}% was read back as {after.current_percent:g}%.",
    )
    _require_condition(after.emitting == before.emitting, "emission changed.")


_RULES: dict[str, list[Callable[[Any, Clock], None]]] = {
    "SLM": [_check_slm_size, _check_slm_show, _check_slm_timing],
    "camera": [
        _check_camera_size,
        _check_camera_windows,
        _check_camera_counts,
        _check_camera_timing,
        _check_camera_exposure,
    ],
    "laser": [_check_laser_status, _check_laser_current],
}


def check_driver(device: str, open_driver: Callable[[], Any], clock: Clock | None = None) -> list[CheckResult]:
    """Check a driver against every rule of the contract, and return one result for each rule.

    Args:
        device: "SLM", "camera" or "laser".
        open_driver: Returns a new open driver. It is called twice.
        clock: The time source. The default is the driver's `clock`, or else real time.
    """
    with closing(open_driver()) as driver:
        _try_show_idle_pattern(device, driver)
        clock = clock or getattr(driver, "clock", None) or WallClock()
        results = [_run_check(rule, driver, clock) for rule in _RULES[device]]
        emitting = driver.status().emitting if device == "laser" and not results[0].breach else None

    def check_reopening() -> None:
        """After `close`, the device opens again; neither step changes a laser's emission."""
        with closing(open_driver()) as reopened_driver:
            _try_show_idle_pattern(device, reopened_driver)
            _require_condition(emitting is None or reopened_driver.status().emitting == emitting, "emission changed.")

    return [*results, _run_check(check_reopening)]


def _try_show_idle_pattern(device: str, driver: Any) -> None:
    if device == "SLM":
        with suppress_and_log(get_device_logger("SLM"), "showing the idle pattern", Exception):  # a rule reports it
            driver.show(create_idle_levels((driver.shape[0], driver.shape[1]), driver.bit_depth).copy())


def _run_check(rule: Callable[..., None], *arguments: Any) -> CheckResult:
    violation = None
    try:
        rule(*arguments)
    except ContractViolation as error:
        violation = str(error)
    except Exception as error:
        violation = f"it raised {type(error).__name__}: {error}"
    return CheckResult(str(rule.__doc__), violation)
