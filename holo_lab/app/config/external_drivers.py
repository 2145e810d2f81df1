"""The external code that connecting a bench would execute. A bench file may come from an untrusted source."""

from holo_lab.core.records import NO_CAMERA_DRIVER, SIMULATED_DRIVER
from holo_lab.core.settings import BenchSettings
from holo_lab.drivers.loading import DeviceSettings
from holo_lab.drivers.options import is_simulated

_INTERNAL_DRIVERS = (SIMULATED_DRIVER, NO_CAMERA_DRIVER, "screen", "genicam", "ipg")


def is_fully_simulated(settings: BenchSettings) -> bool:
    """Return whether `settings` names no real device."""
    return all(is_simulated(section) for section in _list_device_sections(settings))


def list_external_drivers(settings: BenchSettings, laser_only: bool = False) -> frozenset[str]:
    """Return the plug-ins and libraries that `settings` names, which would run with the user's permissions.

    With `laser_only`, return only those that connecting the laser would run.
    """
    if laser_only and settings.laser and not is_simulated(settings.laser):  # a simulated laser opens the bench
        settings = BenchSettings(laser=settings.laser)
    external_drivers = {
        f"{section.driver} {section.options or ''}".strip()
        for section in _list_device_sections(settings)
        if section.driver not in _INTERNAL_DRIVERS
    }
    if settings.camera.driver == "genicam" and "producer" in settings.camera.options:
        external_drivers.add(str(settings.camera.options["producer"]))
    return frozenset(external_drivers)


def _list_device_sections(settings: BenchSettings) -> list[DeviceSettings]:
    return [section for section in (settings.slm, settings.camera, settings.laser) if section]
