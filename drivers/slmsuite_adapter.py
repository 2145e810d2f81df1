"""Adapters from slmsuite's SLM and camera classes to the driver protocols. Requires `holo-lab[slmsuite]`.

`device` is "module:Class" within slmsuite's SLM or camera package, such as "santec:Santec", a fully qualified class
name, or an instance. The other options are passed to the class.
"""

import inspect
import math
import sys
from pkgutil import resolve_name
from typing import Any

import numpy as np

from holo_lab.core.errors import InputError
from holo_lab.core.idle_pattern import create_idle_levels
from holo_lab.core.logs import get_device_logger, suppress_and_log
from holo_lab.core.records import Roi
from holo_lab.drivers.options import validate_options
from holo_lab.drivers.slmsuite_classes import find_class_profile

_logger = get_device_logger("camera")
_PROBED_EXPOSURES_S = (1e-6, 2.0)
_BISECTION_STEP_COUNT = 10


def _resolve_device_class(package: str, base: str, device: str) -> Any:
    package = f"slmsuite.hardware.{package}"
    try:
        base_class = resolve_name(f"{package}.{base}")
    except ImportError as error:
        raise InputError(f'slmsuite cannot be loaded ({error}). Run: pip install "holo-lab[slmsuite]"') from error
    try:
        device_class = resolve_name(device if "." in device.partition(":")[0] else f"{package}.{device}")
    except (ImportError, AttributeError, ValueError) as error:
        missing_name = getattr(error, "name", None) or ""
        if isinstance(error, ImportError) and missing_name.rpartition(".")[2] not in device.partition(":")[0].split(
            "."
        ):
            raise InputError(f'"{device}" cannot be imported ({error}). Install that package.') from error
        device_class = None
    if not (isinstance(device_class, type) and issubclass(device_class, base_class)):
        raise InputError(
            f'bench.toml: "{device}" is no {base_class.__name__} class of slmsuite. Give `device` as "module:Class", '
            f"with a module of {package}."
        )
    profile, module_name = find_class_profile(device_class)
    if profile.unsupported_reason and device_class.__module__ == module_name:
        raise InputError(
            f'bench.toml: "{device}" cannot be used, because {profile.unsupported_reason}. Name a subclass of your '
            "own whose constructor opens the device."
        )
    if profile.sdk_variable and getattr(sys.modules[module_name], profile.sdk_variable, True) is None:
        raise InputError(f'The SDK of slmsuite\'s "{device}" is not installed. {profile.install_instruction}')
    return device_class


def _create_device(device_class: type, options: dict[str, Any], table: str) -> Any:
    validate_options(device_class, options, table)
    try:
        return device_class(**options)
    except ImportError as error:
        instruction = find_class_profile(device_class)[0].install_instruction
        raise InputError(f"slmsuite's {device_class.__name__} lacks a package ({error}). {instruction}") from error


def _create_guarded_class(slm_class: Any, switch_to_usb: bool) -> type:
    """Return a subclass whose constructor shows no flat phase, and leaves a Hamamatsu head in its mode."""

    class GuardedSlm(slm_class):
        def set_phase(self, phase: Any, *arguments: Any, **options: Any) -> Any:
            if getattr(getattr(self, "sdk_mode", None), "name", None) == "HDMI" and self.bitdepth > 8:
                raise InputError(
                    f"slmsuite sends 16-bit words to a {self.bitdepth}-bit HDMI Meadowlark, which expects RGB. In "
                    'bench.toml, set driver = "screen" with profile = "meadowlark-10bit".'
                )
            if phase is None:
                phase = create_idle_levels(tuple(self.shape), int(self.bitdepth)).astype(self.dtype)
            return super().set_phase(phase, *arguments, **options)

        def _Mode_Select(self, board_id: int, mode: int) -> None:
            if not switch_to_usb:
                raise InputError(
                    "The Hamamatsu head is in DVI mode, and slmsuite would switch it to USB mode and reboot it. In "
                    'bench.toml, set driver = "screen" with profile = "hamamatsu", or else switch_to_usb = true '
                    "under [slm.options]."
                )
            super()._Mode_Select(board_id, mode)

        def __del__(self) -> None:
            """Do not close again: by now, another object may have opened the same device number."""

    GuardedSlm.__name__ = slm_class.__name__
    return GuardedSlm


def _add_wavelength(slm_class: type, options: dict[str, Any], wavelength_nm: float | None) -> dict[str, Any]:
    if "wav_um" in options:
        if wavelength_nm is not None and not math.isclose(options["wav_um"] * 1e3, wavelength_nm, abs_tol=0.5):
            raise InputError(
                f"bench.toml: wav_um = {options['wav_um']} contradicts wavelength_nm = {wavelength_nm:g}. Remove "
                "wav_um, and give wav_design_um if the SLM's phase table is for another wavelength."
            )
        return options
    if wavelength_nm is None:
        if find_class_profile(slm_class)[0].saves_wavelength:
            raise InputError(f"{slm_class.__name__} stores its wavelength in the device. Give wavelength_nm.")
        return options
    parameters = inspect.signature(slm_class).parameters
    if "wav_um" not in parameters and all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
        return options
    wav_um = wavelength_nm / 1e3
    # Santec's class truncates 1000 * wav_um to whole nanometres.
    return options | {"wav_um": math.nextafter(wav_um, math.inf) if 1e3 * wav_um < wavelength_nm else wav_um}


class SlmsuiteSlm:
    """The `slmsuite` SLM driver. It implements `protocols.Slm`.

    Args:
        device: The class's name, or an instance.
        wavelength_nm: The bench's wavelength, which the class receives as `wav_um`.
        switch_to_usb: Whether a Hamamatsu head in DVI mode may be switched to USB mode and rebooted.
    """

    def __init__(
        self, device: Any, wavelength_nm: float | None = None, switch_to_usb: bool = False, **options: Any
    ) -> None:
        if isinstance(device, str):
            slm_class = _resolve_device_class("slms", "slm:SLM", device)
            options = _add_wavelength(slm_class, options, wavelength_nm)
            device = _create_device(_create_guarded_class(slm_class, switch_to_usb), options, "slm.options")
        self.device = device
        self.shape, self.bit_depth = tuple(device.shape), int(device.bitdepth)

    def show(self, levels: np.ndarray) -> None:
        """Display `levels`, of shape (rows, columns)."""
        # Integer levels bypass slmsuite's corrections. `Bench` waits for the settle time.
        self.device.set_phase(levels.astype(self.device.dtype), settle=False)

    def close(self) -> None:
        """Close the slmsuite device."""
        self.device.close()


class SlmsuiteCamera:
    """The `slmsuite` camera driver. It implements `protocols.Camera`.

    Args:
        device: The class's name, or an instance.
        slm: The SLM that a simulated camera images.
        flush: Whether to discard queued frames before each frame. The default depends on the class.
    """

    def __init__(self, device: Any, slm: Any = None, flush: bool | None = None, **options: Any) -> None:
        if isinstance(device, str):
            camera_class = _resolve_device_class("cameras", "camera:Camera", device)
            if slm is not None and "slm" in inspect.signature(camera_class).parameters:
                options = options | {"slm": getattr(slm, "device", slm)}
            device = _create_device(camera_class, options, "camera.options")
        self.device, self._profile = device, find_class_profile(type(device))[0]
        self._needs_flush = not self._profile.exposes_on_request(device) if flush is None else flush
        self._exposure_step_s = 0.0
        with suppress_and_log(_logger, "reading the exposure's step", Exception):  # each SDK has its own exceptions
            self._exposure_step_s = self._profile.read_exposure_step_us(device) / 1e6
        try:
            device.set_woi(None)
            self.sensor_shape, self.bit_depth = tuple(device.shape), int(device.bitdepth)
            minimum_s, maximum_s = device.exposure_bounds_s or self._probe_exposure_range()
        except BaseException:
            self.close()
            raise
        self.exposure_range_s = float(minimum_s), float(maximum_s)
        self._crop = Roi.from_shape(self.sensor_shape)

    def set_roi(self, x: int, y: int, width: int, height: int) -> None:
        """Select the sensor region in pixels. Frames are cropped to it from a larger hardware window."""
        if not Roi(x, y, width, height).is_within(self.sensor_shape):
            raise InputError(
                f"The window {[x, y, width, height]} does not lie on the sensor of shape {self.sensor_shape}. Choose "
                f"another."
            )
        # slmsuite does not report the window increments, so request a coarse window, or else the full sensor.
        left, top = x // 32 * 32, y // 32 * 32
        right = min(-(-(x + width) // 32) * 32, self.sensor_shape[1])
        bottom = min(-(-(y + height) // 32) * 32, self.sensor_shape[0])
        if self._profile.needs_full_width:
            left, right = 0, self.sensor_shape[1]
        with suppress_and_log(_logger, "setting a hardware window", Exception):
            if self._set_window((left, right - left, top, bottom - top), Roi(x, y, width, height)):
                return
        self._set_window(None, Roi(x, y, width, height))

    def set_exposure(self, seconds: float) -> None:
        """Set the exposure time, clipped to `exposure_range_s`."""
        seconds, step_s = float(np.clip(seconds, *self.exposure_range_s)), self._exposure_step_s
        if step_s:
            step_count = min(round(seconds / step_s), math.floor(self.exposure_range_s[1] / step_s))
            seconds = max(step_count, math.ceil(self.exposure_range_s[0] / step_s - 0.1)) * step_s * (1 + 1e-12)
        self.device.set_exposure(seconds)

    def get_exposure(self) -> float:
        """Return the exposure time in seconds that the camera reports."""
        return float(self.device.get_exposure())

    def grab(self) -> np.ndarray:
        """Return a new frame of shape (height, width)."""
        if self._needs_flush:
            self.device.flush()
        return np.asarray(self.device.get_image(hdr=False, averaging=False))[self._crop.slices]

    def close(self) -> None:
        """Close the slmsuite device."""
        self.device.close()

    def _set_window(self, requested_window: tuple[int, int, int, int] | None, roi: Roi) -> bool:
        """Request slmsuite's (x, width, y, height), and return whether the resulting window contains `roi`."""
        x, width, y, height = map(int, self.device.set_woi(requested_window))
        self._crop = roi._replace(x=roi.x - x, y=roi.y - y)
        return self._crop.is_within((height, width))

    def _probe_exposure_range(self) -> tuple[float, float]:
        """Find the limits within `_PROBED_EXPOSURES_S` from the values that the SDK clamps or rejects."""
        initial_s = self.get_exposure()
        minimum_s, maximum_s = (self._find_exposure_limit(initial_s, seconds) for seconds in _PROBED_EXPOSURES_S)
        self._try_exposure(initial_s)
        return minimum_s, maximum_s

    def _find_exposure_limit(self, accepted_s: float, extreme_s: float) -> float:
        if self._try_exposure(extreme_s):
            applied_s = self.get_exposure()
            return applied_s if applied_s > 0 else extreme_s
        for _ in range(_BISECTION_STEP_COUNT):
            middle_s = math.sqrt(accepted_s * extreme_s)
            accepted_s, extreme_s = (middle_s, extreme_s) if self._try_exposure(middle_s) else (accepted_s, middle_s)
        return accepted_s

    def _try_exposure(self, seconds: float) -> bool:
        try:
            self.device.set_exposure(seconds)
        except Exception:  # a rejection is the expected result, and its type depends on the SDK
            return False
        return True
