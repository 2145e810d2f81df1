"""The driver protocols. A plug-in is a plain class with these members; it need not import them."""

import time
from dataclasses import dataclass
from typing import Protocol

import numpy as np


class Slm(Protocol):
    """An SLM of `shape` (rows, columns), with levels from 0 to 2**bit_depth - 1.

    Optional members: `check()`, which raises if the last levels are no longer displayed; `clock`, a `Clock`;
    `refresh_hz`, the display's refresh rate; and together, `upload_sequence(holograms)`, after which each hardware
    trigger displays the next one until `show` is called, and `get_sequence_position()`, the number displayed so far.
    """

    shape: tuple[int, int]
    bit_depth: int

    def show(self, levels: np.ndarray) -> None:
        """Display `levels`, unsigned integers of `shape`, without waiting for the liquid crystal to settle."""

    def close(self) -> None:
        """Release the device."""


class Camera(Protocol):
    """A monochrome camera of `sensor_shape` (rows, columns), with counts from 0 to 2**bit_depth - 1.

    Optional members: `exposure_range_s`, a (minimum, maximum) pair; `get_exposure()`, the seconds that the camera
    applied after the last `set_exposure`, or None if unknown; `set_gain(decibels)`; `notes`, for `doctor`.
    """

    sensor_shape: tuple[int, int]
    bit_depth: int

    def set_roi(self, x: int, y: int, width: int, height: int) -> None:
        """Select the sensor region of subsequent frames, in pixels."""

    def set_exposure(self, seconds: float) -> None:
        """Set the exposure time of subsequent frames."""

    def grab(self) -> np.ndarray:
        """Return a frame of shape (height, width) whose exposure started after this call began."""

    def close(self) -> None:
        """Release the device."""


@dataclass(frozen=True)
class LaserStatus:
    """One reading of a laser. A quantity that the laser does not report is None."""

    emitting: bool
    current_percent: float
    power_w: float | None = None
    temperature_c: float | None = None
    flags: tuple[str, ...] = ()
    starting: bool = False
    """Whether emission is requested but not yet established. `emitting` is True meanwhile."""

    def __str__(self) -> str:
        parts = ["emission ON" if self.emitting else "emission off", f"current {self.current_percent:g}%"]
        if self.power_w is not None:
            parts.append(f"{self.power_w:.3g} W")
        if self.temperature_c is not None:
            parts.append(f"{self.temperature_c:.1f} °C")
        return ", ".join([*parts, *self.flags])


class Laser(Protocol):
    """Neither the constructor nor `close` may change the emission.

    Optional: `power_averaging_s`, the window over which `power_w` is averaged. Without it, ramps measure the lag.
    """

    def status(self) -> LaserStatus:
        """Return an object with the attributes of `LaserStatus`. Those with defaults are optional."""

    def set_current(self, percent: float) -> None:
        """Set the diode current in percent, without changing emission."""

    def set_emission(self, on: bool) -> None:
        """Switch emission on or off."""

    def close(self) -> None:
        """Release the device."""


class Clock(Protocol):
    """A time source, which the simulator replaces with virtual time."""

    def now(self) -> float:
        """Return monotonic time in seconds, from an arbitrary origin."""

    def sleep(self, seconds: float) -> None:
        """Block for `seconds`."""


class WallClock:
    """The real-time `Clock`."""

    def now(self) -> float:
        """Return monotonic time in seconds."""
        return time.perf_counter()

    def sleep(self, seconds: float) -> None:
        """Block for `seconds`."""
        time.sleep(seconds)
