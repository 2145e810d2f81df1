"""A minimal plug-in laser, and factories of `LaserControl` on a virtual clock."""

from types import SimpleNamespace

import pytest

from holo_lab.app.hardware.laser import LaserControl
from holo_lab.core.settings import LaserSettings
from holo_lab.drivers.ipg import IpgLaser
from holo_lab.drivers.simulated.state import VirtualClock


def create_control(driver, clock=None, protect_panel=lambda: None, **limits):
    return LaserControl(driver, LaserSettings("laser", **limits), clock or VirtualClock(), protect_panel=protect_panel)


@pytest.fixture
def create_ipg_control(ipg):
    """A factory of `LaserControl` objects for the `ipg` fixture, which are closed after the test."""
    controls = []

    def create_and_register(clock=None, protect_panel=lambda: None, **limits):
        controls.append(create_control(IpgLaser(str(ipg.port)), clock, protect_panel, **limits))
        return controls[-1]

    yield create_and_register
    for laser in controls:
        laser.close()


class FakeDiodeLaser:
    """A plug-in that imports nothing from holo-lab."""

    def __init__(self, threshold=0, watts_per_percent=None):
        self.threshold, self.slope, self.current, self.on, self.peak_w = threshold, watts_per_percent, 90.0, False, 0

    def status(self):
        power_w = self.slope and self.on * self.slope * max(self.current - self.threshold, 0)
        self.peak_w = max(self.peak_w, power_w or 0)
        return SimpleNamespace(emitting=self.on, current_percent=self.current, power_w=power_w)

    def set_current(self, percent):
        self.current = percent

    def set_emission(self, on):
        self.on = on

    def close(self):
        pass
