"""Checks the driver contract for one section of a workspace's bench file."""

from contextlib import ExitStack

from holo_lab.app.hardware.session import Session
from holo_lab.core.errors import InputError
from holo_lab.drivers.bench import translate_device_errors
from holo_lab.drivers.contract import CheckResult, check_driver
from holo_lab.drivers.loading import build_driver, build_slm
from holo_lab.drivers.options import is_simulated


def check_configured_driver(session: Session, name: str) -> list[CheckResult]:
    """Check the driver of the section `name` ("slm", "camera" or "laser"). No other device is opened."""
    device, section = name.replace("slm", "SLM"), getattr(session.settings, name)
    if section is None or is_simulated(section):
        raise InputError(f'Name the driver to check under [{name}] in bench.toml, as driver = "package.module:Class".')
    with ExitStack() as stack, translate_device_errors(device):
        session.lock_device(stack, device, section)
        if device == "SLM":
            return check_driver(
                device, lambda: build_slm(section, session.settings.wavelength_nm, session.workspace.root)
            )
        return check_driver(
            device, lambda: build_driver(device, section.driver, section.options, session.workspace.root)
        )
