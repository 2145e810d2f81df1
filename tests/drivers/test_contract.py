"""The simulated devices satisfy the contract, and typical plug-in defects violate it."""

import numpy as np
import pytest

from holo_lab.drivers.contract import check_driver
from holo_lab.drivers.simulated.devices import SimulatedCamera, SimulatedLaser, SimulatedSlm
from holo_lab.drivers.simulated.parameters import SimulationOptions
from holo_lab.drivers.simulated.state import SimulationState


class TransposingCamera(SimulatedCamera):
    def grab(self):
        return super().grab().T


class RoundingCamera(SimulatedCamera):
    def set_roi(self, x, y, width, height):
        super().set_roi(x, y, width // 4 * 4, height)


class MsbAlignedCamera(SimulatedCamera):
    def grab(self):
        return super().grab().astype(np.uint16) << 8


class QueueingCamera(SimulatedCamera):
    def grab(self):
        return np.zeros(self._window.shape, np.uint8)


class MillisecondCamera(SimulatedCamera):
    def __init__(self, simulation):
        super().__init__(simulation)
        get_seconds = self.get_exposure
        self.get_exposure = lambda: 1e3 * get_seconds()


class MutatingSlm(SimulatedSlm):
    def show(self, levels):
        levels //= 2


class UnreleasedSlm(SimulatedSlm):
    def __init__(self, simulation):
        assert not hasattr(simulation, "is_open"), "busy"
        simulation.is_open = True
        super().__init__(simulation)


class OffAtCloseLaser(SimulatedLaser):
    def close(self):
        self.set_emission(False)


@pytest.mark.parametrize(
    ("device", "driver", "expected_violation"),
    [
        ("SLM", SimulatedSlm, None),
        ("camera", SimulatedCamera, None),
        ("laser", SimulatedLaser, None),
        ("camera", TransposingCamera, "gave a frame of shape"),
        ("camera", RoundingCamera, "gave a frame of shape"),
        ("camera", MsbAlignedCamera, "it holds"),
        ("camera", QueueingCamera, "100 ms frame came in 0.0 ms"),
        ("camera", MillisecondCamera, "returned 2.0 after set_exposure(0.002)"),
        ("SLM", MutatingSlm, "changed the array"),
        ("SLM", UnreleasedSlm, "raised AssertionError: busy"),
        ("laser", OffAtCloseLaser, "emission changed"),
    ],
)
def test_each_driver_violates_only_the_expected_rule(device, driver, expected_violation):
    simulation = SimulationState(SimulationOptions(panel_shape=(48, 64), sensor_shape=(60, 80)))
    violations = [
        result.breach for result in check_driver(device, lambda: driver(simulation), simulation.clock) if result.breach
    ]
    assert [expected_violation in text for text in violations] == [True] * bool(expected_violation)
