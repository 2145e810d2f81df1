"""Resolves the driver names in `bench.toml` and opens the devices. `device` is "SLM", "camera" or "laser"."""

import json
from contextlib import ExitStack
from dataclasses import replace
from inspect import getattr_static
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pydantic import ValidationError

from holo_lab.core.errors import InputError
from holo_lab.core.idle_pattern import create_idle_levels
from holo_lab.core.logs import get_device_logger
from holo_lab.core.records import NO_CAMERA_DRIVER, SIMULATED_DRIVER
from holo_lab.core.settings import BenchSettings, CameraSettings, LaserSettings, SlmSettings
from holo_lab.drivers.bench import Bench, translate_device_errors
from holo_lab.drivers.correction import wrap_with_correction
from holo_lab.drivers.no_camera import NoCamera
from holo_lab.drivers.options import format_suggestion, is_simulated, validate_options
from holo_lab.drivers.plugins import resolve_plugin
from holo_lab.drivers.protocols import Camera, Laser, Slm

DeviceSettings = SlmSettings | CameraSettings | LaserSettings

BUILT_IN_DRIVERS = {
    "SLM": {
        "screen": "holo_lab.drivers.screen.slm:ScreenSlm",
        "slmsuite": "holo_lab.drivers.slmsuite_adapter:SlmsuiteSlm",
    },
    "camera": {
        "genicam": "holo_lab.drivers.genicam.camera:GenicamCamera",
        "slmsuite": "holo_lab.drivers.slmsuite_adapter:SlmsuiteCamera",
        NO_CAMERA_DRIVER: "holo_lab.drivers.no_camera:NoCamera",
    },
    "laser": {"ipg": "holo_lab.drivers.ipg:IpgLaser"},
}
_PROTOCOLS: dict[str, type] = {"SLM": Slm, "camera": Camera, "laser": Laser}


def resolve_driver_class(device: str, name: str, directory: Path = Path()) -> Any:
    """Return the class of a built-in driver, or of a plug-in "package.module:Class", which may be in `directory`."""
    target = BUILT_IN_DRIVERS[device].get(name, name)
    if ":" not in target:
        hint = format_suggestion(name, [SIMULATED_DRIVER, *BUILT_IN_DRIVERS[device]])
        raise InputError(
            f'bench.toml: there is no {device} driver "{name}". {hint} A plug-in is named "package.module:Class".'
        )
    try:
        driver = resolve_name(target) if target != name else resolve_plugin(target, directory)
    except Exception as error:  # the import executes plug-in and vendor code
        raise InputError(
            f'bench.toml: cannot import the {device} driver "{name}" ({type(error).__name__}: {error}). '
            "Check the spelling, and install it or put its file in the workspace."
        ) from error
    # Checked before anything is called, so that a bench file cannot run what is not a driver.
    methods = [member for member in vars(_PROTOCOLS[device]) if not member.startswith("_")]
    missing = [method for method in methods if not hasattr(driver, method)]
    if not isinstance(driver, type) or (missing and not hasattr(driver, "__getattr__")):
        raise InputError(f'bench.toml: "{name}" is no {device} driver. Name a class that has {", ".join(missing)}.')
    return driver


def build_driver(device: str, name: str, options: dict[str, Any], directory: Path = Path()) -> Any:
    """Validate `options`, and return the open driver `name` for `device`. Plug-ins may be in `directory`."""
    driver, table = resolve_driver_class(device, name, directory), f"{device.lower()}.options"
    validate_options(driver, options, table)
    with translate_device_errors(device):
        try:
            instance = driver(**options)
        except ValidationError as error:
            first_error = error.errors()[0]
            raise InputError(
                f"bench.toml: under [{table}], {first_error['loc'][0]} cannot be {first_error['input']!r}. "
                f"{first_error['msg']}."
            ) from error
        if missing := [member for member in _PROTOCOLS[device].__annotations__ if not hasattr(instance, member)]:
            instance.close()
            raise InputError(f'The {device} driver "{name}" has no {" or ".join(missing)}. Set it in its constructor.')
    get_device_logger(device).info('Opened the driver "%s".', name)
    return instance


def get_device_id(device: str, section: DeviceSettings, directory: Path = Path()) -> str:
    """Return an identifier that is equal for all sections that name the same hardware. No device is opened."""
    id_function = getattr_static(resolve_driver_class(device, section.driver, directory), "device_id", None)
    with translate_device_errors(device):
        hardware_id = id_function(section.options) if isinstance(id_function, staticmethod) else section.options
    return f"{section.driver} {json.dumps(hardware_id, sort_keys=True, default=str)}"


def build_slm(section: SlmSettings, wavelength_nm: float, directory: Path = Path()) -> Any:
    """Return the open driver of `section`. slmsuite's SLMs also receive `wavelength_nm`."""
    wavelength_option = {"wavelength_nm": wavelength_nm} if section.driver == "slmsuite" else {}
    return build_driver("SLM", section.driver, section.options | wavelength_option, directory)


def open_slm(settings: BenchSettings, directory: Path = Path()) -> Slm:
    """Open a real SLM's driver and show the idle pattern at once, because many panels start flat."""
    with ExitStack() as cleanup:
        slm = build_slm(settings.slm, settings.wavelength_nm, directory)
        cleanup.callback(translate_device_errors("SLM")(slm.close))
        with translate_device_errors("SLM"):
            levels = create_idle_levels((int(slm.shape[0]), int(slm.shape[1])), int(slm.bit_depth))
            wrap_with_correction(slm, settings.slm, directory).show(levels.copy())
        cleanup.pop_all()
    return slm


def open_bench(settings: BenchSettings, directory: Path = Path(), slm: Slm | None = None) -> Bench:
    """Open the SLM, then the camera, and return a bench that displays the idle pattern.

    Args:
        settings: The content of `bench.toml`.
        directory: The base of relative paths, and a search path for plug-ins.
        slm: The result of `open_slm`, if that has been called. It stays open if this function raises.
    """
    validate_driver_pairing(settings, directory)
    with ExitStack() as cleanup:
        if slm is None and not is_simulated(settings.slm):
            slm = open_slm(settings, directory)
            cleanup.callback(slm.close)
        if is_simulated(settings.camera):
            slm, camera = _open_simulated_devices(settings, slm)
        elif settings.camera.driver == NO_CAMERA_DRIVER:
            if slm is None:
                slm, _ = _open_simulated_devices(replace(settings, camera=CameraSettings(SIMULATED_DRIVER)), None)
            camera = NoCamera()
        else:
            # slmsuite's simulated camera takes the SLM as an argument.
            slm_option = {"slm": slm} if settings.camera.driver == "slmsuite" else {}
            camera = build_driver("camera", settings.camera.driver, settings.camera.options | slm_option, directory)
            cleanup.callback(camera.close)
        assert slm is not None  # guaranteed by validate_driver_pairing
        bench = Bench(wrap_with_correction(slm, settings.slm, directory), camera, settings)
        bench.show_idle_pattern()
        cleanup.pop_all()
    return bench


def validate_driver_pairing(settings: BenchSettings, directory: Path) -> None:
    """Raise `InputError` if `settings` combines the simulated SLM with a real camera."""
    if is_simulated(settings.slm) and settings.camera.driver not in (SIMULATED_DRIVER, NO_CAMERA_DRIVER):
        resolve_driver_class("camera", settings.camera.driver, directory)  # a misspelt name is the likelier mistake
        raise InputError("bench.toml: a real camera cannot see the simulated SLM. Name a driver under [slm].")


def _open_simulated_devices(settings: BenchSettings, mirror: Slm | None) -> tuple[Slm, Camera]:
    from holo_lab.drivers.simulated.devices import create_simulated_devices  # deferred: it imports scipy
    from holo_lab.drivers.simulated.parameters import SimulationOptions

    validate_options(SimulationOptions, settings.camera.options, "camera.options")
    if mirror is None:
        validate_options(SimulationOptions, settings.slm.options, "slm.options")
    return create_simulated_devices(settings, mirror)
