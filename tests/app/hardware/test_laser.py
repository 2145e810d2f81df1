# ruff: noqa: F401, F811 (fixtures are imported)
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from holo_lab.core.errors import DeviceError, InputError, JobCancelledError
from tests.support.fake_ipg import ipg, wait_until
from tests.support.fake_laser import FakeDiodeLaser, create_control, create_ipg_control


def test_emission_is_confirmed_and_ends_on_close(ipg, create_ipg_control):
    laser = create_ipg_control(max_power_w=3)
    assert not ipg.emitting
    status = laser.on(31)
    assert (status.emitting, status.starting, status.current_percent, status.power_w) == (True, False, 31, 2.3)
    laser.close()
    assert not ipg.emitting


def test_close_keeps_emission_that_was_started_externally(ipg, create_ipg_control):
    ipg.emitting = True
    laser = create_ipg_control(max_power_w=3)
    laser.on()
    laser.set_current(24)
    laser.close()
    assert ipg.emitting


def test_current_can_only_fall_without_a_limit(ipg, create_ipg_control):
    laser = create_ipg_control()
    for request in (laser.on, lambda: laser.set_current(21)):
        with pytest.raises(InputError, match="max_power_w"):
            request()
    assert "EMON" not in ipg.received_commands
    assert laser.set_current(15).current_percent == 15


def test_high_set_point_never_exceeds_the_limit(ipg, create_ipg_control):
    ipg.current = 95
    with pytest.raises(InputError, match="above max_power_w = 2"):
        create_ipg_control(max_power_w=2).on()
    assert (ipg.emitting, ipg.current) == (False, 95)
    assert ipg.peak_w <= 2


def test_refused_rise_restores_the_current(ipg, create_ipg_control):
    laser = create_ipg_control(max_power_w=2)
    laser.on(15)
    with pytest.raises(InputError, match="above max_power_w"):
        laser.set_current(80)
    assert (ipg.emitting, ipg.current) == (True, 15)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.floats(0, 30), st.floats(0.01, 1), st.floats(0, 100), st.floats(12, 100))
def test_power_never_exceeds_the_limit(threshold, slope, target_percent, limit_percent):
    diode, limit_w = FakeDiodeLaser(threshold, slope), slope * limit_percent
    laser = create_control(diode, max_power_w=limit_w)
    try:
        assert laser.on(target_percent).current_percent == pytest.approx(target_percent)
    except InputError:
        assert not diode.on
        assert slope * (target_percent - threshold) > limit_w
    laser.close()
    assert diode.peak_w <= limit_w * (1 + 1e-6)


def test_a_laser_that_reports_no_power_needs_a_limit_on_its_current():
    diode = FakeDiodeLaser()
    with pytest.raises(InputError, match="does not report its power"):
        create_control(diode, max_power_w=1).on(20)
    assert not diode.on
    laser = create_control(diode, max_current_percent=30)
    assert laser.on(30).emitting
    with pytest.raises(InputError, match="max_current_percent = 30"):
        laser.set_current(31)
    laser.close()


@pytest.mark.parametrize("percent", [-1, 101, float("nan")])
def test_a_current_out_of_range_is_never_sent(ipg, create_ipg_control, percent):
    with pytest.raises(InputError, match="from 0 to 100"):
        create_ipg_control(max_power_w=3).on(percent)
    assert "SDC" not in ipg.received_commands


@pytest.mark.parametrize(("faults", "message"), [(["ignore"], "did not start"), (["garble"] * 3, "answered EMON")])
def test_unconfirmed_start_ends_with_emission_off(ipg, create_ipg_control, faults, message):
    ipg.faults["EMON"] = faults
    with pytest.raises(DeviceError, match=message):
        create_ipg_control(max_power_w=3).on()
    assert not ipg.emitting
    assert ipg.received_commands.count("EMOFF") == 1


def test_off_from_another_thread_ends_a_start(ipg, create_ipg_control):
    ipg.start_up_polls = 10**6
    laser = create_ipg_control(clock=SimpleNamespace(now=lambda: 0, sleep=lambda _: time.sleep(0.001)), max_power_w=3)
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(laser.on)
        wait_until(lambda: ipg.emitting)
        assert not laser.off().emitting
        with pytest.raises(JobCancelledError):
            starting.result()
    assert (ipg.emitting, ipg.received_commands.count("EMON")) == (False, 1)


def test_off_is_retried_and_close_raises_until_it_is_confirmed(ipg, create_ipg_control):
    laser = create_ipg_control(max_power_w=3)
    laser.on()
    ipg.faults["EMOFF"] = ["ignore"]
    assert not laser.off().emitting
    laser.on()
    ipg.disconnect_port()
    with pytest.raises(DeviceError, match="MAY STILL BE ON"):
        laser.close()
    assert laser.enabled_by_this_process and ipg.emitting
    ipg.connect_port()
    laser.close()
    assert not laser.enabled_by_this_process and not ipg.emitting


def test_the_panel_is_protected_before_each_start_and_rise_without_the_device_lock(ipg, create_ipg_control):
    observed = []
    with ThreadPoolExecutor() as pool:
        laser = create_ipg_control(
            protect_panel=lambda: observed.append(pool.submit(laser.status).result(5)), max_power_w=3
        )
        laser.set_current(22)
        laser.on(14)
        laser.set_current(12)
        laser.set_current(16)
        with laser.reduce_current(lambda: None):
            pass
        laser.off()
    assert [(status.emitting, status.current_percent) for status in observed] == [(False, 22), (True, 12), (True, 10)]


@pytest.mark.parametrize("emitting", [False, True])
def test_an_unprotected_panel_refuses_a_start_and_a_rise_but_not_off(ipg, create_ipg_control, emitting):
    ipg.emitting = emitting
    laser = create_ipg_control(protect_panel=lambda: 1 / 0, max_power_w=3)
    with pytest.raises(ZeroDivisionError):
        laser.on(30)
    assert not {"EMON", "SDC"} & set(ipg.received_commands)
    assert not laser.off().emitting


def test_off_while_the_panel_is_being_protected_cancels_the_start(ipg, create_ipg_control):
    laser = create_ipg_control(protect_panel=lambda: laser.off(), max_power_w=3)
    with pytest.raises(JobCancelledError):
        laser.on(30)
    assert "EMON" not in ipg.received_commands


def test_reduce_current_restores_only_with_a_safe_panel_and_no_newer_request(ipg, create_ipg_control):
    ipg.emitting, currents_at_make_safe = True, []
    laser = create_ipg_control()
    with pytest.raises(ZeroDivisionError), laser.reduce_current(lambda: currents_at_make_safe.append(ipg.current)):
        _ = 1 / 0
    assert (currents_at_make_safe, ipg.current) == ([10], 20)
    with pytest.raises(ZeroDivisionError), laser.reduce_current(lambda: 1 / 0):
        pass
    assert ipg.current == 10
    ipg.current = 20
    with laser.reduce_current(lambda: None):
        laser.off()
    assert (ipg.emitting, ipg.current) == (False, 10)


SCRIPT = """
import sys, threading, time
from holo_lab import Lab
lab = Lab(sys.argv[1])
worker = threading.Thread(target=lambda: lab.session.laser.on(10))
worker.start(), worker.join()
print(lab.session.laser.status().emitting, flush=True)
exec(sys.argv[2])
"""


@pytest.mark.parametrize("ending", ["pass", "1 / 0", "SIGINT", "SIGTERM", "SIGHUP"])
def test_emission_ends_when_a_script_exits_without_close(ipg, tmp_path, ending):
    (tmp_path / "bench.toml").write_text(ipg.format_section())
    command = [sys.executable, "-c", SCRIPT, tmp_path, "time.sleep(60)" if "SIG" in ending else ending]

    def reset_signal_handlers():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=reset_signal_handlers) as script:
        assert script.stdout.readline() == "True\n"
        if "SIG" in ending:
            script.send_signal(getattr(signal, ending))
        script.wait(30)
    assert not ipg.emitting
