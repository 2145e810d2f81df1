"""The order in which the SLM, the camera and the laser are opened and closed, on every route to emission."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from holo_lab.app.hardware.display import show_screen_name
from holo_lab.app.hardware.doctor import diagnose_bench
from holo_lab.app.hardware.driver_check import check_configured_driver
from holo_lab.app.lab import Lab
from holo_lab.core.errors import DeviceError, InputError
from holo_lab.ui.cli import main as cli
from tests.support.recording_drivers import BENCH_TOML, EVENTS, FAILURES, IDLE_LEVELS, LASER_STATE


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.setenv("PROGRAMDATA", str(tmp_path))  # private device locks
    (tmp_path / "bench.toml").write_text(BENCH_TOML)
    EVENTS.clear()
    LASER_STATE.emitting, LASER_STATE.current_percent = False, 12.0
    with Lab(tmp_path) as lab:
        yield lab
        FAILURES.clear()


def run_cli(lab, *arguments):
    return cli.main(["--workspace", str(lab.workspace.root), *arguments])


def test_the_idle_pattern_is_shown_before_the_camera_opens(lab):
    assert lab.session.bench
    assert EVENTS[:3] == ["slm.open", "slm.idle", "camera.open"]


def test_emission_opens_the_slm_first_and_needs_no_camera(lab):
    FAILURES.add("camera.open")
    lab.session.laser.on(12)
    assert EVENTS[:2] == ["slm.open", "slm.idle"] and LASER_STATE.emitting
    with pytest.raises(DeviceError, match="camera"):
        _ = lab.session.bench
    assert not diagnose_bench(lab.session).ok
    FAILURES.clear()
    with show_screen_name(lab.session):
        assert "slm.close" not in EVENTS
    lab.close()
    assert EVENTS.count("slm.open") == EVENTS.count("slm.close") == 1
    assert EVENTS.index("laser.off") < EVENTS.index("slm.close")


def test_emission_keeps_the_users_hologram(lab):
    lab.session.bench.show_levels(IDLE_LEVELS + 1)
    lab.session.laser.on(12)
    assert [event for event in EVENTS if event.startswith("slm")][-1] == "slm.hologram"


def test_emission_after_a_failed_show_restores_the_idle_pattern(lab):
    FAILURES.add("slm.hologram")
    with pytest.raises(DeviceError):
        lab.session.bench.show_levels(IDLE_LEVELS + 1)
    EVENTS.clear()
    lab.session.laser.on(12)
    assert EVENTS[0] == "slm.idle"


def test_a_panel_fault_refuses_emission_and_still_reaches_the_job(lab):
    bench = lab.session.bench
    FAILURES.add("slm.check")
    with pytest.raises(DeviceError, match="covered"):
        lab.session.laser.on(12)
    assert "laser.on" not in EVENTS
    with pytest.raises(DeviceError, match="covered"):
        bench.check_panel()


@pytest.mark.parametrize("failure", ["slm.open", "slm.idle"])
@pytest.mark.parametrize("command", ["laser on --current 36", "--laser-on devices"])
def test_no_command_starts_emission_without_the_slm(lab, capsys, failure, command):
    FAILURES.add(failure)
    assert run_cli(lab, *command.split()) == 1
    assert "the SLM cannot show the idle pattern" in capsys.readouterr().err
    assert not {"laser.on", "laser.set_current"} & set(EVENTS)


def test_only_a_rise_of_current_needs_the_slm(lab):
    FAILURES.add("slm.open")
    LASER_STATE.emitting = True
    assert run_cli(lab, "laser", "set", "--current", "20") == 1
    assert LASER_STATE.current_percent == 12
    for command in ("laser status", "laser set --current 11", "laser off"):
        assert run_cli(lab, *command.split()) == 0
    assert (LASER_STATE.emitting, LASER_STATE.current_percent) == (False, 11)


def test_the_current_cannot_rise_during_the_spot_search(lab):
    LASER_STATE.emitting = True
    with lab.session.reduce_laser_current(), pytest.raises(InputError, match="low_current_percent"):
        lab.session.laser.set_current(30)
    assert LASER_STATE.current_percent <= 12


@pytest.mark.parametrize("run_check", [diagnose_bench, lambda session: check_configured_driver(session, "slm")])
def test_diagnostics_show_the_idle_pattern_each_time_they_open_the_slm(lab, run_check):
    FAILURES.add("camera.open")
    run_check(lab.session)
    assert [EVENTS[index + 1] for index, event in enumerate(EVENTS) if event == "slm.open"] == ["slm.idle"] * 2
    assert "laser.on" not in EVENTS


def test_close_keeps_the_idle_pattern_the_handles_and_the_locks_until_off_is_confirmed(lab):
    lab.session.bench.show_levels(IDLE_LEVELS + 1)
    lab.session.laser.on(12)
    FAILURES.add("laser.off")
    EVENTS.clear()
    with pytest.raises(DeviceError, match="MAY STILL BE ON"):
        lab.close()
    assert EVENTS == ["slm.idle"]
    with Lab(lab.workspace.root) as second_lab:
        for use_device in (lambda: second_lab.session.bench, second_lab.session.connect_laser):
            with pytest.raises(DeviceError, match="in use"):
                use_device()
        FAILURES.clear()
        lab.close()
        assert EVENTS[1:] == ["laser.off", "laser.close", "camera.close", "slm.close"]
        assert second_lab.session.bench and second_lab.session.connect_laser()


def test_a_laser_driver_that_fails_to_close_does_not_keep_the_bench_open(lab):
    lab.session.laser.on(12)
    FAILURES.add("laser.close")
    with pytest.raises(DeviceError):
        lab.close()
    assert EVENTS[-2:] == ["laser.off", "slm.close"] and lab.session.connected_laser is None


def test_off_is_retried_at_exit_after_a_failed_close(lab):
    script = """
import atexit, contextlib, sys
from tests.support.recording_drivers import EVENTS, FAILURES
atexit.register(lambda: print(*EVENTS[-2:]))
from holo_lab import Lab
with contextlib.suppress(Exception), Lab(sys.argv[1]) as lab:
    lab.session.laser.on(10)
    FAILURES.add("laser.off")
FAILURES.clear()
"""
    output = subprocess.check_output([sys.executable, "-c", script, lab.workspace.root], text=True, timeout=120)
    assert output.split()[-1] == "laser.off" and "slm.close" not in output


def test_a_command_in_a_terminal_keeps_the_slm_open_until_off_is_confirmed(lab, monkeypatch):
    messages = []

    def record_message(message):
        messages.append(message)
        assert ("slm.close" in EVENTS) == (not LASER_STATE.emitting)
        FAILURES.clear()

    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr(cli, "_print_to_stderr", record_message)
    FAILURES.add("laser.off")
    assert run_cli(lab, "--laser-on", "identify", "--seconds", "0") == 0
    assert "MAY STILL BE ON" in messages[0] and messages[1] == "The laser is off."
