"""The measurement sequence: show a hologram, wait for the SLM to settle, capture a frame."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import numpy as np

from holo_lab.core.errors import DeviceError, HoloLabError, InputError, Remedy
from holo_lab.core.idle_pattern import create_idle_levels, get_level_dtype
from holo_lab.core.logs import get_device_logger, suppress_and_log
from holo_lab.core.records import BenchIdentity, Readout, Roi
from holo_lab.core.settings import BenchSettings
from holo_lab.drivers.protocols import Camera, Clock, Slm, WallClock

DEFAULT_SETTLE_S = 0.4
"""The settle time until it has been measured. It exceeds that of common liquid-crystal SLMs."""
_EXPOSURE_TOLERANCE = 1.02
"""The factor by which a rounded exposure may exceed the requested one."""


@contextmanager
def translate_device_errors(device: str) -> Iterator[None]:
    """Convert any exception from a driver into a `DeviceError` that names `device`."""
    try:
        yield
    except HoloLabError:
        raise
    except Exception as error:
        get_device_logger(device).warning("The driver raised %s: %s", type(error).__name__, error)
        raise DeviceError(
            f"The {device} failed ({type(error).__name__}: {error}). Check its connection and its section of "
            f"bench.toml.",
            Remedy.RUN_DOCTOR,
        ) from error


def check_slm(slm: Slm) -> None:
    """Raise `DeviceError` if the driver's optional `check` reports that the last levels are no longer displayed."""
    if check := getattr(slm, "check", None):
        with translate_device_errors("SLM"):
            check()


class Bench:
    """An open SLM and camera.

    One thread drives it. Other threads may read `levels` and `latest_frame`, and call `ensure_pattern_shown`.
    `show_levels` returns immediately and `capture_frame` waits only for the remaining settle time, so computation
    between the two costs no bench time.
    """

    def __init__(self, slm: Slm, camera: Camera, settings: BenchSettings) -> None:
        self.slm, self.camera, self.settings = slm, camera, settings
        self.clock: Clock = getattr(slm, "clock", None) or WallClock()
        with translate_device_errors("SLM"):
            panel_shape, panel_bits = (int(slm.shape[0]), int(slm.shape[1])), int(slm.bit_depth)
        with translate_device_errors("camera"):
            sensor_shape, sensor_bits = (
                (int(camera.sensor_shape[0]), int(camera.sensor_shape[1])),
                int(camera.bit_depth),
            )
            default_range_s = 1e-6, max(1.0, 100 * settings.camera.exposure_ms / 1e3)
            self.exposure_range_s: tuple[float, float] = getattr(camera, "exposure_range_s", default_range_s)
        self.identity = BenchIdentity(
            slm_driver=settings.slm.driver,
            camera_driver=settings.camera.driver,
            panel_shape=panel_shape,
            panel_bits=panel_bits,
            sensor_shape=sensor_shape,
            sensor_bits=sensor_bits,
            wavelength_nm=settings.wavelength_nm,
        )
        self.settle_s = DEFAULT_SETTLE_S if settings.slm.settle_ms is None else settings.slm.settle_ms / 1e3
        self.exposure_step_s = 0.0
        """The measured exposure step of a camera that does not report its exposure. 0 means none."""
        self.frame_count = 0
        self.busy_s = 0.0
        """Wall time spent in the drivers, and waiting for the panel."""
        self.levels: np.ndarray | None = None
        """The gray levels that the SLM displays."""
        self.is_idle = True
        """Whether the SLM displays the idle pattern. If not, a user may depend on the displayed hologram."""
        self.is_armed = False
        """Whether hardware triggers may have replaced `levels` with the holograms of `upload_sequence`."""
        self.latest_frame: tuple[np.ndarray, Roi] | None = None
        """The newest raw frame and its window, for a live view to poll."""
        self.frame_observer: Callable[[np.ndarray, Roi, float], None] | None = None
        """Called with every raw frame, its window and its exposure in seconds: the applied one, if it is reported."""
        self.has_camera_noise = True
        """False for a noise-free camera, whose consecutive frames may be identical."""
        self.shown_at_s = self.clock.now()
        self._latest_levels: np.ndarray | None = None
        self._window: Roi | None = None
        self._exposure_s: float | None = None
        self._slm_lock = threading.RLock()
        self._last_show_succeeded = False
        self._unreported_fault: DeviceError | None = None

    def show_levels(self, levels: np.ndarray) -> None:
        """Display `levels`, unsigned integers of the SLM's (rows, columns), without waiting for settling."""
        self._check_levels(levels)
        with self._slm_lock:
            self._last_show_succeeded = self.is_armed = False
            with self._access_device("SLM"):
                self.slm.show(levels)
            self.levels, self.shown_at_s, self.is_idle = levels, self.clock.now(), False
            self._last_show_succeeded = True

    @property
    def refresh_hz(self) -> float | None:
        """The display's refresh rate, if the SLM's driver reports one."""
        with translate_device_errors("SLM"):
            refresh_hz = float(getattr(self.slm, "refresh_hz", None) or 0)
        return refresh_hz if 0 < refresh_hz < np.inf else None

    def upload_sequence(self, holograms: Sequence[np.ndarray]) -> None:
        """Store `holograms` in the SLM, where each hardware trigger displays the next, until `show_levels`."""
        if not all(hasattr(self.slm, name) for name in ("upload_sequence", "get_sequence_position")):
            raise InputError(
                f'The SLM driver "{self.settings.slm.driver}" cannot store a sequence for a hardware trigger. '
                "Play it at a rate instead."
            )
        for levels in holograms:
            self._check_levels(levels)
        with self._slm_lock, self._access_device("SLM"):
            cast(Any, self.slm).upload_sequence(holograms)
            self.is_armed = True

    def get_sequence_position(self) -> int:
        """Return the number of uploaded holograms that triggers have displayed."""
        with self._slm_lock, self._access_device("SLM"):
            return int(cast(Any, self.slm).get_sequence_position())

    def _check_levels(self, levels: np.ndarray) -> None:
        shape, bit_depth = self.identity.panel_shape, self.identity.panel_bits
        if (
            levels.shape != shape
            or levels.dtype != get_level_dtype(bit_depth)
            or (bit_depth % 8 and levels.max() >= 2**bit_depth)
        ):
            raise InputError(
                f"The panel takes {shape[0]} rows of {shape[1]} levels of {bit_depth} bits, but the hologram is "
                f"{levels.dtype} of shape {levels.shape}. Compute a hologram for this bench."
            )

    def show_idle_pattern(self) -> None:
        """Display the idle pattern, which spreads the beam so that it has no focus."""
        with self._slm_lock:
            self.show_levels(create_idle_levels(self.identity.panel_shape, self.identity.panel_bits).copy())
            self.is_idle = True

    def ensure_pattern_shown(self) -> None:
        """Raise unless the SLM displays `levels`. After a failed `show_levels`, display the idle pattern first."""
        with self._slm_lock:
            if not self._last_show_succeeded:
                self.show_idle_pattern()
            try:
                check_slm(self.slm)
            except DeviceError as error:  # a driver may report a fault only once, and a running job must see it too
                self._unreported_fault = error
                raise

    @contextmanager
    def show_idle_on_exit(self) -> Iterator[None]:
        """Display the idle pattern when the context exits, also after an exception."""
        try:
            yield
        except BaseException:
            with suppress_and_log(get_device_logger("SLM"), "showing the idle pattern after a failed job", DeviceError):
                self.show_idle_pattern()
            raise
        self.show_idle_pattern()

    def capture_frame(self, window: Roi, exposure_s: float, delay_s: float | None = None) -> np.ndarray:
        """Return a raw frame of shape `window.shape`.

        Args:
            window: The sensor region in pixels.
            exposure_s: The exposure time.
            delay_s: The minimum time from the last `show_levels` to the exposure. The default is `settle_s`.
        """
        with self._access_device("camera"):
            if window != self._window:
                self._window = None
                self.camera.set_roi(*map(int, window))
                self._window = window
            self._set_exposure(exposure_s)
            wait_s = self.shown_at_s + (self.settle_s if delay_s is None else delay_s) - self.clock.now()
            if wait_s > 0:
                self.clock.sleep(wait_s)
            raw = self._grab_frame()
            if delay_s is None and self._is_duplicate_frame(raw):
                get_device_logger("camera").warning("The frame equals that of the previous hologram; capturing again.")
                raw = self._grab_frame()
        if raw.shape != window.shape or raw.dtype.kind not in "uif":
            raise DeviceError(
                f"The camera returned a frame of shape {raw.shape} for a window of shape {window.shape}. Its driver "
                f"must return one gray value for each pixel of the last set_roi."
            )
        self.check_panel()
        self.latest_frame, self._latest_levels = (raw, window), self.levels
        if self.frame_observer:
            self.frame_observer(raw, window, self._query_exposure(exposure_s) if self.reports_exposure else exposure_s)
        return raw

    @property
    def reports_exposure(self) -> bool:
        """Whether the camera's optional `get_exposure` returns a value."""
        with translate_device_errors("camera"):
            return getattr(self.camera, "get_exposure", lambda: None)() is not None

    def round_exposure(self, exposure_s: float) -> float:
        """Return the longest exposure up to `exposure_s` that the camera applies as requested, or else its shortest.

        Use it wherever brightness is computed from an exposure. It captures no frame.
        """
        min_s, max_s = self.exposure_range_s
        exposure_s = float(min(max(exposure_s, min_s), max_s))
        limit_s = min(_EXPOSURE_TOLERANCE * exposure_s, max_s * (1 + 1e-6))
        if not self.reports_exposure:
            if not (step_s := self.exposure_step_s):
                return exposure_s
            step_count = min(round(exposure_s / step_s), math.floor(limit_s / step_s))
            return float(max(max(step_count, math.ceil(min_s / step_s - 0.2), 1) * step_s, min_s))
        for factor in (1, 0.98, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.25):  # a camera may round up
            if (applied_s := self._query_exposure(max(factor * exposure_s, min_s))) <= limit_s:
                break
        # In floating point, a camera that rounds down or up can take an exact multiple for the adjacent one.
        for candidate_s in (applied_s, applied_s * (1 + 1e-6), applied_s * (1 - 1e-6)):
            if math.isclose(self._query_exposure(candidate_s), applied_s, rel_tol=1e-4):
                return candidate_s
        return applied_s

    def _query_exposure(self, exposure_s: float) -> float:
        """Set `exposure_s`, and return the seconds that the camera reports."""
        with self._access_device("camera"):
            self._set_exposure(exposure_s)
            applied_s = float(self.camera.get_exposure())  # type: ignore[attr-defined]
        if not 0 < applied_s < 2 * exposure_s + 0.05:
            raise DeviceError(
                f"The camera reports an exposure of {applied_s:g} s after a request for {exposure_s:g} s. Its "
                "driver's get_exposure must return seconds, and automatic exposure must be off."
            )
        return applied_s

    def _set_exposure(self, exposure_s: float) -> None:
        if exposure_s != self._exposure_s:
            self._exposure_s = None
            self.camera.set_exposure(float(exposure_s))
            self._exposure_s = exposure_s

    def capture_transition(
        self, before: np.ndarray, after: np.ndarray, window: Roi, exposure_s: float, delay_s: float
    ) -> np.ndarray:
        """Let the SLM settle on the levels `before`, show `after`, and return a raw frame taken `delay_s` later."""
        self.show_levels(before)
        with self._access_device("SLM"):
            self.clock.sleep(self.settle_s)
        self.show_levels(after)
        return self.capture_frame(window, exposure_s, delay_s)

    def _grab_frame(self) -> np.ndarray:
        raw = np.array(self.camera.grab())  # a copy: drivers may reuse their buffer
        self.frame_count += 1
        return raw

    def _is_duplicate_frame(self, raw: np.ndarray) -> bool:
        """Return whether `raw` duplicates the frame of the previous hologram."""
        must_differ = self.has_camera_noise and self.levels is not self._latest_levels
        return bool(must_differ and self.latest_frame and np.array_equal(raw, self.latest_frame[0]) and np.ptp(raw))

    def check_panel(self) -> None:
        """Raise `DeviceError` if the SLM's driver reports that `levels` is no longer displayed."""
        with self._slm_lock:
            fault, self._unreported_fault = self._unreported_fault, None
            if fault:
                raise fault
            check_slm(self.slm)

    def measure_image(self, levels: np.ndarray, readout: Readout) -> np.ndarray:
        """Display `levels` and return the settled image of `readout.roi`, in counts above the dark level."""
        self.show_levels(levels)
        return readout.convert_to_counts(self.capture_frame(readout.roi, readout.exposure_s))

    @contextmanager
    def _access_device(self, device: str) -> Iterator[None]:
        start_s = time.perf_counter()
        with translate_device_errors(device):
            yield
        self.busy_s += time.perf_counter() - start_s

    def close(self) -> None:
        """Close the camera, then the SLM, even if closing the camera fails."""
        with ExitStack() as stack:
            for name, device in (("SLM", self.slm), ("camera", self.camera)):
                stack.callback(translate_device_errors(name)(device.close))
