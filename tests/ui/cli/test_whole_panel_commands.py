"""The whole-panel commands, run as an external program would run them."""

import json
import re
import signal
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from holo_lab import Spots
from holo_lab.models.aperture.sampling import sample_gaussian_mixtures
from holo_lab.models.numerics.metrics import compute_nrmse
from holo_lab.ui.cli.main import main
from tests.calibration.aperture.test_third_party_benches import BENCH_TEMPLATE


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_cli(command_line, workspace):
        assert main([*command_line.split(), "--json", "--workspace", str(workspace)]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run_cli


def test_the_commands_on_a_third_party_bench_with_strong_aberrations(run_cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "plugins")
    optics = "turned = true, stroke = -2.3, astigmatism = 10, defocus = 8"
    (tmp_path / "bench.toml").write_text(BENCH_TEMPLATE.format(slm="bit_depth = 10", camera=optics))

    def compute_true_counts(directory, roi, exposure_s):
        camera = sys.modules["third_party_drivers"].PANEL["camera"]
        camera.roi, camera.exposure_s = roi, exposure_s
        return camera.compute_counts(np.array(Image.open(f"{directory}/hologram.png")))

    calibration = run_cli("calibrate", tmp_path)
    assert calibration["frames"] > calibration["whole_panel"]["frames"] > 0 and calibration["simulated"] is False

    spots = Spots.square(3, 3, 22, (195.4, 45.7))
    np.savetxt("spots.csv", spots.xy, delimiter=",", header="x,y", comments="")
    (result,) = run_cli("spots spots.csv --out spots --feedback 2", tmp_path)["results"]
    assert result["reachable"] and result["frames"] == 3 and result["seconds"] > 0
    y, x = np.mgrid[:200, :240]
    lobes = compute_true_counts("spots/000", (0, 0, 240, 200), 1.0) * [
        np.hypot(x - spot_x, y - spot_y) < 6 for spot_x, spot_y in spots.xy
    ]
    power = lobes.sum(axis=(1, 2))
    assert max(power.std() / power.mean(), result["predicted_spread"], result["measured_spread"]) < 0.01
    assert np.abs(np.array([(lobes * axis).sum(axis=(1, 2)) / power for axis in (x, y)]).T - spots.xy).max() < 0.3

    np.save("targets.npy", targets := sample_gaussian_mixtures(2, 40, 2000, np.random.default_rng(1)))
    results = run_cli("propose targets.npy --out free --method free --feedback 2", tmp_path)["results"]
    assert len(results) == 2 and {"reachable", "predicted_nrmse", "seconds", "efficiency"} <= results[1].keys()
    assert results[1]["frames"] == 3 and results[1]["measured_nrmse"] < 0.1
    assert (
        compute_nrmse(compute_true_counts("free/001", calibration["roi"], calibration["exposure_s"]), targets[1]) < 0.1
    )


def test_arrays_balancing_paths_patterns_and_the_wavefront(run_cli, whole_panel_lab):
    root = whole_panel_lab.workspace.root
    for array, count in {"--square 3x2": 6, "--hexagonal 2x2": 4, "--ring 3": 3}.items():
        (result,) = run_cli(f"spots {array} --pitch 20 --centre 60 60 --out traps --no-camera", root)["results"]
        assert (result["spots"], result["frames"], result["measured_spread"]) == (count, 0, None)
    Path("values.txt").write_text("stiffness\n1.0\n1.2\n0.9\n")
    run_cli("balance traps values.txt --out balanced", root)
    powers = np.genfromtxt("balanced/000/powers.csv", delimiter=",", names=True)
    assert len(powers) == 3 and not np.array_equal(
        *(Image.open(f"{d}/000/hologram.png") for d in ("traps", "balanced"))
    )

    Path("from.csv").write_text("x,y\n50,50\n80,50\n")
    Path("to.csv").write_text("x,y\n50,51\n80,50\n")
    assert run_cli("move from.csv to.csv --live", root)["late"] == []
    steps = run_cli("move from.csv to.csv --offline --out path", root)["steps"]
    assert len(list(Path("path").glob("*/hologram.png"))) == steps + 1

    run_cli("pattern --blaze 0.1 0 --zernike coma_x=0.5 --offline --out pattern", root)
    assert "defocus" in run_cli("wavefront --export flat.png", root)["zernike_rad"]
    assert Image.open("pattern/hologram.png").size == Image.open("flat.png").size == (256, 192)


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [("spots absent.csv --out x", "absent.csv"), ("spots --ring 4 --out x", "--pitch"), ("pattern", "at least one"),
     ("balance absent absent.txt --out x", "absent")],
)  # fmt: skip
def test_an_input_error_is_one_message(run_cli, whole_panel_lab, capsys, command_line, expected_text):
    assert main([*command_line.split(), "--workspace", str(whole_panel_lab.workspace.root)]) == 1
    out, error = capsys.readouterr()
    assert out == "" and expected_text in error and error.count("\n") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without unwinding it")
def test_serve_responds_until_sigterm(whole_panel_lab):
    command = [sys.executable, "-m", "holo_lab", "serve", "--port", "0", "--workspace", whole_panel_lab.workspace.root]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(
                match[1] for command_line in process.stderr if (match := re.search(r"127\.0\.0\.1:(\d+)", command_line))
            )
            connection, token = (
                HTTPConnection("127.0.0.1", int(port)),
                (whole_panel_lab.workspace.root / "remote-token").read_text(),
            )
            connection.request("GET", "/status", headers={"Authorization": f"Bearer {token}"})
            assert json.load(connection.getresponse())["drift"][2] == pytest.approx(1, abs=0.1)
            connection.close()
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
