"""Creation of the initial, commented `bench.toml`."""

from dataclasses import replace
from pathlib import Path

from holo_lab.app.config.bench_file import read_bench_file, write_bench_file, write_bench_text
from holo_lab.app.config.editing import read_bench_text
from holo_lab.app.hardware.discovery import DeviceInventory
from holo_lab.core.errors import InputError
from holo_lab.core.settings import BenchSettings, SlmSettings


def create_bench_config(path: Path, devices: DeviceInventory | None = None) -> BenchSettings:
    """Create the bench file at `path`, which must not exist, and return its settings.

    It names the likely SLM and the only camera if `devices` has both, and otherwise the simulated bench.
    """
    if path.exists():
        raise InputError(f"{path} exists already, and was not changed. Edit it, or rename it to create a new one.")
    write_bench_text(path, read_bench_text(path))
    settings = read_bench_file(path)
    if devices and len(devices.cameras) == 1 and (screens := [s for s in devices.screens if s.likely_slm]):
        settings = replace(
            settings,
            slm=SlmSettings("screen", options={"screen": screens[0].name}),
            camera=replace(settings.camera, driver="genicam", options={"serial": devices.cameras[0].serial}),
        )
        write_bench_file(path, settings)
    return settings
