# ruff: noqa: F401, F811 (fixtures are imported)
"""`laser off` while another program holds the exclusive serial port."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from holo_lab.app.hardware import laser_requests
from holo_lab.app.lab import Lab
from holo_lab.core.errors import DeviceError, JobCancelledError
from holo_lab.drivers.ipg import IpgLaser
from holo_lab.ui.cli.main import main
from tests.support.fake_ipg import ipg, wait_until

BLOCKED_SCRIPT = """
import sys, threading
from holo_lab import Lab
Lab(sys.argv[1]).session.laser.on(10)
print("Holding", file=sys.stderr, flush=True)
threading.Event().wait()
"""


@pytest.fixture
def workspace(tmp_path, ipg):
    camera = "[camera]\ndriver = 'simulated'\n[camera.options]\nsensor_shape = [64, 64]\npanel_shape = [48, 64]\n"
    (tmp_path / "bench.toml").write_text(camera + ipg.format_section())
    return tmp_path


@contextmanager
def start_holder(*arguments):
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Holding" in line for line in process.stderr)
            yield process
        finally:
            process.kill()


def start_laser_on_command(workspace):
    return start_holder("-m", "holo_lab", "--workspace", workspace, "laser", "on", "--current", "12")


def test_the_off_command_ends_the_on_command(workspace, ipg, capsys):
    with start_laser_on_command(workspace) as holder:
        with pytest.raises(DeviceError, match="cannot be reached"):
            IpgLaser(str(ipg.port))
        assert main(["--workspace", str(workspace), "laser", "off"]) == 0
        assert not ipg.emitting and "emission off" in capsys.readouterr().out
        assert holder.wait(30) == 0
        assert "at the request of another program" in holder.stderr.read()


def test_the_on_command_ends_with_the_watchdogs_reason(workspace, ipg):
    with start_laser_on_command(workspace) as holder:
        ipg.current = 60
        assert holder.wait(30) == 1
        assert not ipg.emitting and "max_power_w" in holder.stderr.read()


def test_a_holder_whose_main_thread_is_blocked_switches_off_and_can_only_switch_off(workspace, ipg):
    with start_holder("-c", BLOCKED_SCRIPT, workspace) as holder, Lab(workspace) as lab:
        assert ipg.emitting
        assert lab.session.laser.off().emitting is ipg.emitting is False
        for change_laser in (lab.session.laser.on, lab.session.laser.set_current):
            with pytest.raises(DeviceError, match=f"in use by process {holder.pid} "):
                change_laser(12)
        assert (ipg.emitting, ipg.current, lab.session.connected_bench) == (False, 10, None)


def test_a_stopped_holder_is_named_promptly_and_switches_off_when_it_resumes(workspace, ipg):
    with start_holder("-c", BLOCKED_SCRIPT, workspace) as holder, Lab(workspace) as lab:
        holder.send_signal(signal.SIGSTOP)
        start_s = time.monotonic()
        with pytest.raises(DeviceError, match=f"with its key. It is held by process {holder.pid} "):
            lab.session.laser.off()
        assert ipg.emitting and time.monotonic() - start_s < 8
        holder.send_signal(signal.SIGCONT)
        wait_until(lambda: not ipg.emitting)


def test_the_client_switches_off_itself_if_the_holder_dies_and_the_request_expires(workspace, ipg):
    with start_holder("-c", BLOCKED_SCRIPT, workspace) as holder, Lab(workspace) as lab:
        holder.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(lab.session.laser.off)
            time.sleep(0.3)
            holder.kill()
            assert future.result(30).emitting is ipg.emitting is False
        ipg.emitting = True
        time.sleep(0.3)
        assert lab.session.laser.status().emitting


def test_a_request_cancels_the_holders_ramp(workspace, ipg):
    with Lab(workspace) as holder, Lab(workspace) as client, ThreadPoolExecutor(1) as pool:
        future = pool.submit(holder.session.laser.on, 36)
        wait_until(lambda: ipg.emitting and ipg.current > 10)
        assert not client.session.laser.off().emitting
        with pytest.raises(JobCancelledError):
            future.result(30)
        assert not ipg.emitting and ipg.peak_w < 2.8


def test_a_laser_that_refuses_the_holder_is_an_error_for_the_client(workspace, ipg, monkeypatch):
    monkeypatch.setattr(laser_requests, "RESPONSE_TIMEOUT_S", 2.0)
    with Lab(workspace) as holder, Lab(workspace) as client:
        holder.session.laser.on(10)
        ipg.faults["EMOFF"] = ["refuse"] * 1000
        with pytest.raises(DeviceError, match=r"MAY STILL BE ON.*refused EMOFF"):
            client.session.laser.off()
        ipg.faults.clear()
