# ruff: noqa: F401, F811 (fixtures are imported)
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from holo_lab.app.hardware import laser_watchdog
from holo_lab.core.errors import DeviceError
from tests.support.fake_ipg import ipg, wait_until
from tests.support.fake_laser import FakeDiodeLaser, create_control, create_ipg_control


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(laser_watchdog, "POLL_INTERVAL_S", 0.02)
    monkeypatch.setattr(laser_watchdog, "READING_TIMEOUT_S", 1.0)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [({"max_power_w": 1}, "1.6 W, above max_power_w = 1"), ({"max_current_percent": 20}, "24%, above max_current")],
)
def test_an_exceeded_limit_switches_off_and_gives_the_reason(ipg, create_ipg_control, caplog, limits, expected):
    laser = create_ipg_control(**limits)
    laser.on(12)
    ipg.current = 24
    wait_until(lambda: not laser.enabled_by_this_process)
    assert not ipg.emitting
    assert expected in laser.shutdown_reason and expected in caplog.text
    assert laser.on(12).emitting and laser.shutdown_reason is None


def test_lost_readings_retry_off_until_the_port_is_back(ipg, create_ipg_control, caplog):
    laser = create_ipg_control(max_power_w=1)
    laser.on(12)
    ipg.disconnect_port()
    wait_until(lambda: "MAY STILL BE ON" in caplog.text)
    assert "No reading for 1 s" in laser.shutdown_reason and ipg.emitting
    ipg.connect_port()
    wait_until(lambda: not laser.enabled_by_this_process)
    assert not ipg.emitting


@pytest.mark.parametrize("reading", [None, float("nan")])
def test_a_status_without_power_counts_as_a_lost_reading(reading):
    diode = FakeDiodeLaser(watts_per_percent=0.01)
    with closing(create_control(diode, max_power_w=1, max_current_percent=50)) as laser:
        laser.on(20)
        diode.slope = reading
        with pytest.raises(DeviceError, match="stopped reporting its power"):
            laser.set_current(40)
        assert diode.current == 20
        wait_until(lambda: not diode.on)
        assert "stopped reporting its power" in laser.shutdown_reason


def test_a_driver_that_hangs_is_reported_and_switched_off_when_it_returns():
    diode, released = FakeDiodeLaser(watts_per_percent=0.01), threading.Event()
    with closing(create_control(diode, max_power_w=1)) as laser:
        laser.on(20)
        diode.status = lambda: released.wait(30) and FakeDiodeLaser.status(diode)
        wait_until(lambda: laser.shutdown_reason)
        released.set()
        wait_until(lambda: not diode.on)


def test_a_brief_loss_of_readings_leaves_emission_on(ipg, create_ipg_control):
    laser = create_ipg_control(max_power_w=1)
    laser.on(12)
    ipg.faults["ROP"] = ["refuse"] * 2
    time.sleep(1.3)
    assert not ipg.faults["ROP"] and ipg.emitting and laser.shutdown_reason is None


def test_emission_that_others_started_is_not_supervised(ipg, create_ipg_control):
    laser = create_ipg_control(max_power_w=1)
    laser.on(12)
    laser.off()
    wait_until(lambda: all(thread.name != "laser watchdog" for thread in threading.enumerate()))
    ipg.emitting, ipg.current = True, 50
    time.sleep(0.2)
    assert ipg.emitting and laser.shutdown_reason is None


def test_a_shutdown_ends_a_ramp_with_its_reason(ipg, create_ipg_control):
    laser = create_ipg_control(SimpleNamespace(now=lambda: 0, sleep=time.sleep), max_power_w=3, max_current_percent=20)
    with ThreadPoolExecutor() as pool:
        ramp = pool.submit(laser.on, 15)
        wait_until(lambda: ipg.emitting)
        ipg.current = 25
        with pytest.raises(DeviceError, match="safety shutdown"):
            ramp.result()
    assert not ipg.emitting


SCRIPT = """
import sys, time
from tests.support.fake_laser import FakeDiodeLaser, create_control
laser = create_control(diode := FakeDiodeLaser(watts_per_percent=0.01), max_power_w=1)
laser.on(20)
diode.slope = 0.1
while diode.on:
    time.sleep(0.01)
"""


def test_the_reason_reaches_stderr_without_logging_configuration(pytestconfig):
    command = [sys.executable, "-c", SCRIPT]
    script = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=pytestconfig.rootpath, check=True)
    assert "2 W, above max_power_w = 1" in script.stderr
