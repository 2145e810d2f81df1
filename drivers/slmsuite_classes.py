"""What the adapters must know about slmsuite's device classes, one entry for each class."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

SLM_EXTRA, CAMERA_EXTRA = 'Run: pip install "slmsuite[slms]"', 'Run: pip install "slmsuite[cameras]"'


@dataclass(frozen=True)
class ClassProfile:
    """The behaviour of one class and its subclasses. The defaults are safe for an unknown class."""

    sdk_variable: str | None = None
    """The module's variable that is None if the SDK failed to load."""
    install_instruction: str = "Install the manufacturer's SDK."
    unsupported_reason: str | None = None
    """Why the class cannot be built from `bench.toml`."""
    saves_wavelength: bool = False
    """Whether the constructor stores `wav_um` in the device."""
    exposes_on_request: Callable[[Any], bool] = lambda camera: False
    """Whether `get_image` starts the exposure, so that `flush` would only waste frames."""
    read_exposure_step_us: Callable[[Any], float] = lambda camera: 0.0
    """Returns the exposure's step where the read-back may hide it, otherwise 0."""
    needs_full_width: bool = False
    """Whether the class mirrors a window's x, so that only the full width selects known columns."""


def _read_basler_step_us(camera: Any) -> float:
    if not camera._exposure_time_has_abs:
        return 0.0
    return float(camera.cam.ExposureTimeRaw.GetInc() * camera.cam.ExposureTimeBaseAbs.GetValue())


def _create_triggered_profile(sdk_variable: str | None, install_instruction: str, **fields: Any) -> ClassProfile:
    return ClassProfile(sdk_variable, install_instruction, exposes_on_request=lambda camera: True, **fields)


_PROFILES = {
    "Hamamatsu": ClassProfile("Lcoslib", "Put hpkSLMdaLV.dll and hpkSLMda.dll in the current directory."),
    "Holoeye": ClassProfile("HEDS", "Install HOLOEYE's SLM Display SDK 4.0."),
    "PLM": ClassProfile("yaml", SLM_EXTRA),
    "Santec": ClassProfile(
        "slm_funcs", "Put SLMFunc.dll and FTD3XX.dll in the current directory.", saves_wavelength=True
    ),
    "ScreenMirrored": ClassProfile("pyglet", SLM_EXTRA),
    "SegmentedSLM": ClassProfile(unsupported_reason="it needs an open SLM object"),
    "Template": ClassProfile(unsupported_reason="it drives no device"),
    "AlliedVision": _create_triggered_profile("vimba_system", "Install Vimba X and its vmbpy package."),
    "Basler": _create_triggered_profile("pylon", CAMERA_EXTRA, read_exposure_step_us=_read_basler_step_us),
    "FLIR": ClassProfile(
        "PySpin",
        "Install Spinnaker and its PySpin package.",
        exposes_on_request=lambda camera: getattr(camera, "_trigger_is_software", False),
    ),
    "ImagingSource": _create_triggered_profile("tis", "Install The Imaging Source's tisgrabber."),
    "Instrumental": _create_triggered_profile("instrument", CAMERA_EXTRA),
    "MindVision": _create_triggered_profile("_mvsdk", "Install MindVision's mvsdk."),
    "MMCore": _create_triggered_profile("pymmcore", CAMERA_EXTRA),
    "PyLabLib": _create_triggered_profile(None, CAMERA_EXTRA, unsupported_reason="it needs an open pylablib camera"),
    "SimulatedCamera": _create_triggered_profile(None, ""),
    "ThorCam": ClassProfile("TLCameraSDK", "Install ThorCam's thorlabs_tsi_sdk package.", needs_full_width=True),
}


def find_class_profile(device_class: type) -> tuple[ClassProfile, str]:
    """Return the profile of the nearest known base of `device_class`, and the name of that base's module."""
    for base in device_class.__mro__:
        if base.__module__.startswith("slmsuite.") and base.__name__ in _PROFILES:
            return _PROFILES[base.__name__], base.__module__
    return ClassProfile(), device_class.__module__
