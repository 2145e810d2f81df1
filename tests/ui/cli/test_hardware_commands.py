# ruff: noqa: F401, F811 (fixtures are imported)
import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from holo_lab.ui.cli.main import main
from tests.support.fake_ipg import ipg, wait_until
from tests.support.gentl_producers import VIKY, needs_producers
from tests.support.xserver import SLM, xserver

SMALL_BENCH_TOML = "[camera]\ndriver = 'simulated'\n[camera.options]\nsensor_shape = [256, 320]\n"


@pytest.fixture
def run_cli(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("GENICAM_GENTL64_PATH", raising=False)

    def run_cli(*arguments):
        exit_status = main(["--workspace", str(tmp_path), "--json", *arguments])
        stdout, stderr = capsys.readouterr()
        return exit_status, json.loads(stdout or "{}"), stderr

    return run_cli


@contextmanager
def start_holding_command(workspace, *arguments):
    command = [sys.executable, "-m", "holo_lab", "--workspace", workspace, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Holding" in line for line in process.stderr)
            yield process
        finally:
            process.kill()


@needs_producers
def test_devices_init_and_doctor_on_a_screen_and_a_real_producer(run_cli, tmp_path, xserver):
    exit_status, inventory, _ = run_cli("devices", "--producer", VIKY)
    assert exit_status == 0
    assert [screen["name"] for screen in inventory["screens"] if screen["likely_slm"]] == [SLM]
    assert [camera["serial"] for camera in inventory["cameras"]] == ["0", "1", "2"]
    assert run_cli("init")[0] == 0
    assert run_cli("init")[0] == 1

    camera = f"[camera]\ndriver = 'genicam'\n[camera.options]\nserial = 1\nproducer = '{VIKY}'"
    (tmp_path / "bench.toml").write_text(f"[slm]\ndriver = 'screen'\n{camera}")
    exit_status, report, message = run_cli("doctor")
    # This producer's frames are a synthetic animation, independent of the panel.
    assert (exit_status, report["ok"], report["simulated"]) == (1, False, False)
    assert report["frame_rate_hz"] > 0 and "saturated even at the shortest exposure" in message
    assert Image.open(tmp_path / "idle-wallpaper.png").size == xserver.slm_size


def test_show_displays_a_file_and_a_second_process_gets_the_lock_owner(run_cli, tmp_path, xserver):
    (tmp_path / "bench.toml").write_text(f"{SMALL_BENCH_TOML}[slm]\ndriver = 'screen'")
    levels = np.random.default_rng(0).integers(0, 256, (600, 800), np.uint8)
    Image.fromarray(levels).save(tmp_path / "hologram.png")
    with start_holding_command(tmp_path, "show", tmp_path / "hologram.png") as process:
        exit_status, _, message = run_cli("identify", "--seconds", "0")
        assert exit_status == 1 and f"process {process.pid}" in message and "show" in message
        wait_until(lambda: np.all(xserver.read_slm_pixels() == levels[..., None]))
        process.send_signal(signal.SIGTERM)
        process.wait(30)
    assert run_cli("identify", "--seconds", "0")[1]["screen"] == SLM


def test_laser_on_lasts_as_long_as_the_command(tmp_path, ipg):
    (tmp_path / "bench.toml").write_text(ipg.format_section())
    with start_holding_command(tmp_path, "laser", "on", "--current", "12") as process:
        assert (ipg.emitting, ipg.current) == (True, 12)
        process.send_signal(signal.SIGTERM)
        process.wait(30)
    assert not ipg.emitting


def test_laser_status_set_and_off(run_cli, tmp_path, ipg):
    (tmp_path / "bench.toml").write_text(ipg.format_section())
    ipg.emitting = True
    status = run_cli("laser")[1]
    assert (status["power_w"], status["simulated"]) == (1.2, False)
    assert run_cli("laser", "set")[0] == 1
    assert run_cli("laser", "set", "--current", "15")[1]["current_percent"] == 15
    assert ipg.emitting
    assert run_cli("laser", "off")[1]["emitting"] is ipg.emitting is False


@pytest.mark.parametrize(("job", "exit_status"), [(["identify", "--seconds", "0"], 0), (["show", "missing.png"], 1)])
def test_laser_on_option_ends_emission_after_success_and_after_an_error(run_cli, tmp_path, ipg, job, exit_status):
    (tmp_path / "bench.toml").write_text(SMALL_BENCH_TOML + ipg.format_section())
    ipg.current = 12
    assert run_cli("--laser-on", *job)[0] == exit_status
    assert (ipg.peak_w, ipg.emitting) == (0.4, False)


def test_a_broken_bench_file_does_not_hide_the_devices(run_cli, tmp_path):
    (tmp_path / "bench.toml").write_text("[slm]\ndrivr = 'screen'")
    assert run_cli("devices")[0] == 0
    assert 'Did you mean "driver"' in run_cli("doctor")[1]["findings"][0]["text"]


def test_check_driver_opens_only_the_named_plugin(run_cli, tmp_path):
    assert "Name the driver" in run_cli("check-driver", "slm")[2]
    for log, exit_status in (("log.npy", 0), ("no/such/folder", 1)):
        slm = f"[slm]\ndriver = 'tests.plugins.minimal_drivers:NpyFileSlm'\n[slm.options]\nlog = '{tmp_path / log}'"
        (tmp_path / "bench.toml").write_text(f"[camera]\ndriver = 'not:Installed'\n{slm}")
        result = run_cli("check-driver", "slm")
        assert (result[0], result[1]["ok"], len(result[1]["rules"])) == (exit_status, not exit_status, 4)


def test_verbose_prints_the_log_for_one_command(run_cli, tmp_path, ipg):
    (tmp_path / "bench.toml").write_text(ipg.format_section())
    assert "holo_lab.device.laser" in run_cli("laser", "off", "--verbose")[2]
    assert "holo_lab.device.laser" not in run_cli("laser", "off")[2]
