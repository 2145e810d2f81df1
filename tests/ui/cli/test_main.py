"""The documented commands, run as an external program would run them, with third-party drivers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from holo_lab.ui.cli.main import main
from tests.calibration.aperture.test_third_party_benches import BENCH_TEMPLATE

PLUGIN_DIRECTORY = Path(__file__).parents[2] / "plugins"


def test_an_empty_workspace_is_calibrated_and_yields_accurate_holograms(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(PLUGIN_DIRECTORY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOLO_LAB_WORKSPACE", "lab")
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/bench.toml").write_text(BENCH_TEMPLATE.format(slm="", camera=""))

    def run_cli(command_line):
        assert main([*command_line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    calibration = run_cli("calibrate --no-whole-panel")
    assert calibration["roi"][2:] == [40, 40] and calibration["exposure_s"] > 0 and calibration["frames"] <= 150
    assert calibration["simulated"] is False
    assert run_cli("acquire first --patterns 40 --seed 3")["pairs"] == run_cli("export first first.npz")["pairs"] == 120
    data = np.load("first.npz")
    assert (data["f"].shape, data["image"].shape) == ((120, 8, 8), (120, 40, 40))
    np.save("targets.npy", data["image"][::50])
    run_cli("train cvae --data first --epochs 1")
    errors = {}
    for method, frames in {"twin": 1, "fast": 1, "expert": 5, "cvae": 5}.items():
        results = run_cli(f"propose targets.npy --out {method} --method {method}")["results"]
        assert [result["frames"] for result in results] == [frames] * 3
        assert {"reachable", "predicted_nrmse", "measured_nrmse", "seconds"} <= results[0].keys()
        errors[method] = np.mean([result["measured_nrmse"] for result in results])
    assert max(errors["twin"], errors["fast"]) < min(errors["expert"], errors["cvae"]) / 3
    true_counts = (
        sys.modules["third_party_drivers"].PANEL["camera"].compute_counts(np.array(Image.open("twin/002/hologram.png")))
    )
    assert np.linalg.norm(true_counts - data["image"][100]) < 0.06 * np.linalg.norm(true_counts)


def test_a_result_of_the_default_bench_is_labelled_simulated(tmp_path, capsys):
    Image.fromarray(np.pad(np.full((8, 30), 255, np.uint8), ((28, 28), (17, 17)))).save(tmp_path / "bar.png")
    assert main(["propose", str(tmp_path / "bar.png"), "--out", str(tmp_path / "out")]) == 0
    assert capsys.readouterr().out.startswith("[simulated]")
    assert json.loads((tmp_path / "out/000/result.json").read_text())["simulated"] is True
    with Image.open(tmp_path / "out/000/hologram.png") as hologram:
        assert (hologram.size, hologram.mode) == ((800, 600), "L")


def test_an_error_is_one_message(tmp_path, capsys):
    assert main(["--workspace", str(tmp_path), "propose", "absent.png", "--out", str(tmp_path / "out")]) == 1
    assert capsys.readouterr() == ("", "holo-lab: There is no file absent.png. Check the name.\n")


def test_with_no_display_the_headless_command_is_named():
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    }
    process = subprocess.run([sys.executable, "-m", "holo_lab"], env=environment, capture_output=True, text=True)
    assert process.returncode == 1
    assert "no display" in process.stderr and "holo-lab propose" in process.stderr


def test_help_and_propose_import_no_unneeded_libraries(tmp_path):
    np.save(tmp_path / "spot.npy", np.eye(100))
    script = f"""
import sys
from holo_lab.ui.cli.main import build_parser, main
build_parser()
assert not {{"numpy", "torch", "PyQt6"}} & sys.modules.keys()
assert main(["propose", {str(tmp_path / "spot.npy")!r}, "--out", {str(tmp_path / "out")!r}]) == 0
assert not {{"torch", "PyQt6", "matplotlib"}} & sys.modules.keys()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_an_unencodable_character_does_not_fail_the_command(tmp_path):
    command = [sys.executable, "-m", "holo_lab", "init", "--workspace", str(tmp_path / "Łódź π")]
    process = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert (process.returncode, b"\\u03c0" in process.stdout) == (0, True), process.stderr
