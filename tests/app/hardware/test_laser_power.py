"""Ramps on a laser whose power reading lags its true power."""

from contextlib import closing
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from holo_lab.core.errors import DeviceError, InputError
from holo_lab.drivers.simulated.devices import SimulatedLaser
from holo_lab.drivers.simulated.state import VirtualClock
from tests.support.fake_laser import create_control


class AveragingLaser:
    """A plug-in that gives 0.1 W per percent above `threshold_percent`, and filters its reading over `window_s`."""

    def __init__(self, averaging, window_s, phase=0.0, threshold_percent=8.0, noise_w=0.0):
        self.averaging, self.window_s, self.phase = averaging, window_s, phase
        self.threshold_percent, self.noise_w = threshold_percent, noise_w
        self.clock = VirtualClock()
        self.current, self.emitting, self.power_w, self.peak_w, self.changes = 0.0, False, 0.0, 0.0, []

    def status(self):
        now_s = self.clock.now()
        if self.averaging in ("block", "held"):
            now_s -= (now_s + self.phase * self.window_s) % self.window_s
        times_s, changes_w = np.reshape(self.changes, (-1, 2)).T
        ages = np.maximum(now_s - times_s, 0) / self.window_s
        weights = {"exponential": 1 - np.exp(-ages), "held": ages > 0}.get(self.averaging, np.minimum(ages, 1))
        noise_w = self.noise_w and np.random.default_rng(round(1000 * now_s)).normal(0, self.noise_w)
        reading_w = round(max(float(weights @ changes_w) + noise_w, 0), 3)
        return SimpleNamespace(emitting=self.emitting, current_percent=self.current, power_w=reading_w)

    def set_current(self, percent):
        self.current = percent
        self.set_emission(self.emitting)

    def set_emission(self, on):
        power_w = on * 0.1 * max(self.current - self.threshold_percent, 0)
        self.changes.append((self.clock.now(), power_w - self.power_w))
        self.emitting, self.power_w, self.peak_w = on, power_w, max(self.peak_w, power_w)

    def close(self):
        pass


def check_ramps(driver, limit_w):
    """A request below `limit_w` is met. One above it is refused, from off and from just below the limit."""
    allowed_percent = driver.threshold_percent + 10 * limit_w - 1
    with closing(create_control(driver, driver.clock, max_power_w=limit_w)) as laser:
        with pytest.raises(InputError, match="above max_power_w"):
            laser.on(60)
        assert not driver.emitting
        assert laser.on(allowed_percent).power_w == pytest.approx(limit_w - 0.1, abs=0.03)
        with pytest.raises(InputError, match="above max_power_w"):
            laser.set_current(allowed_percent + 1.2)
        assert (driver.emitting, driver.current) == (True, allowed_percent)
    assert driver.peak_w <= limit_w + 1e-9


@pytest.mark.parametrize("threshold_percent", [8, 13.5])
@pytest.mark.parametrize(
    ("averaging", "window_s"),
    [*product(["moving", "exponential", "block", "held"], [0.2, 1, 5]), ("moving", 10), ("block", 3)],
)
def test_true_power_stays_within_the_limit_with_an_undeclared_window(averaging, window_s, threshold_percent):
    for phase, limit_w in ((0.0, 1.0), (0.35, 0.93), (0.6, 1.5), (0.9, 2.07)):
        check_ramps(AveragingLaser(averaging, window_s, phase, threshold_percent), limit_w)


@pytest.mark.parametrize("averaging", ["moving", "block", "held"])
def test_true_power_stays_within_the_limit_with_a_long_declared_window(averaging):
    driver = AveragingLaser(averaging, 30, phase=0.7)
    driver.power_averaging_s = 30
    check_ramps(driver, 1.0)


@pytest.mark.parametrize("window_s", [0.01, 1, 5])
def test_noise_neither_stops_a_ramp_nor_hides_the_lag(window_s):
    check_ramps(AveragingLaser("moving", window_s, noise_w=0.005), 1.0)


def test_a_reading_that_never_settles_ends_with_emission_off():
    driver = AveragingLaser("moving", 200)
    with pytest.raises(DeviceError, match="not steady after 120 s"):
        create_control(driver, driver.clock, max_power_w=0.3).on(11)
    assert not driver.emitting


@pytest.mark.parametrize(("noise_w", "maximum_duration_s"), [(0, 8), (0.005, 20)])
def test_a_laser_without_lag_ramps_quickly_once_its_response_is_measured(noise_w, maximum_duration_s):
    driver = AveragingLaser("moving", 0.01, noise_w=noise_w)
    with closing(create_control(driver, driver.clock, max_power_w=3)) as laser:
        laser.on(36)
    assert driver.clock.now() < maximum_duration_s


def test_the_simulated_laser_needs_one_reading_per_step():
    simulation = SimpleNamespace(emitting=False, current_percent=0.0, clock=VirtualClock())
    with closing(create_control(SimulatedLaser(simulation), simulation.clock, max_power_w=5)) as laser:
        assert laser.on(30).current_percent == 30
    assert simulation.clock.now() < 2
