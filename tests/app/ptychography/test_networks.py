import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from holo_lab.app.ptychography import experiment, photographs
from holo_lab.app.ptychography.options import METHODS, NetworkTrainingSettings
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.models.ptychography.learned.networks import UNet, to_complex_sample
from holo_lab.models.ptychography.metrics import score_reconstruction
from holo_lab.models.ptychography.synthetic_objects import generate_texture
from tests.support import ptychograms


@pytest.fixture
def ptylab_path(tmp_path):
    scan = ptychograms.create_led_array(3, 6e-3)
    return ptychograms.write_ptylab_file(
        tmp_path / "a.hdf5", ptychograms.simulate_frames(ptychograms.create_specimen(48), scan, 2), scan
    )


@pytest.mark.parametrize("kind", ["cgan-fp", "ptychnet"])
def test_trained_network_matches_only_its_geometry(service, run_fp_command, ptylab_path, tmp_path, kind):
    message = run_fp_command("reconstruct", ptylab_path, "--out", tmp_path / "out", "--method", kind, status=1)
    assert f"no {kind} network" in message and "holo-lab fp train" in message
    network = service.train(kind, ptylab_path, training=NetworkTrainingSettings(120, 8))
    assert run_fp_command("train", kind, "--like", ptylab_path, "--steps", 120, "--width", 8)["cpu_s"] == network.cpu_s
    sample = np.abs(service.reconstruct(ptylab_path, method=kind).sample)
    assert np.corrcoef(sample.ravel(), np.abs(ptychograms.create_specimen(48)).ravel())[0, 1] > 0.4
    other_path = ptychograms.write_ptylab_file(
        tmp_path / "b.hdf5", np.ones((9, 24, 24)), ptychograms.create_led_array(3)
    )
    with pytest.raises(InputError, match="geometry"):
        service.reconstruct(other_path, method=kind)


def test_format_1_ptychnet_gives_the_released_result(service, empty_lab):
    format_1 = Path(__file__).parents[2] / "workspaces" / "format-1"
    shutil.copytree(format_1 / "ptychography", empty_lab.workspace.root / "ptychography")
    result = service.reconstruct("scan", method="ptychnet")
    assert (np.abs(result.sample).sum(), result.residual) == pytest.approx((1220486, 0.48649), rel=1e-3)


def test_unet_keeps_its_format_1_weight_keys():
    layers = {key.rpartition(".")[0] for key in UNet(9, 16, 4).state_dict()}
    blocks = {f"{block}.{index}" for block in ("down.1", "down.2", "up.0", "up.1") for index in (0, 1)}
    assert layers == {"down.0.0", *blocks, "last"}


@pytest.mark.parametrize("method", ["dip", "cdip"])
def test_deep_image_prior_reduces_the_residual(service, ptylab_path, method):
    residuals = []
    service.reconstruct(
        ptylab_path, method=method, iterations=80, watch=lambda progress: residuals.append(progress.residual)
    )
    assert residuals[-1] < 0.4 * residuals[0]


def test_duplicate_of_a_test_photograph_is_excluded_from_training(tmp_path):
    test_photographs = photographs.load_test_photographs(None, Job())
    Image.fromarray(test_photographs[1].astype(np.uint8)).resize((300, 200)).save(tmp_path / "holiday.JPG")
    Image.fromarray((255 * generate_texture(64, np.random.default_rng(0))).astype(np.uint8)).save(
        tmp_path / "other.png"
    )
    counts = [
        len(photographs.load_training_photographs(directory, test_photographs, Job())) for directory in (None, tmp_path)
    ]
    assert counts == [9, 10]


def test_scores_ignore_scale_and_global_phase_and_detect_crosstalk():
    rng = np.random.default_rng(0)
    truth = np.stack([0.1 + 0.9 * generate_texture(64, rng), generate_texture(64, rng)])
    assert min(score_reconstruction(3j * to_complex_sample(truth), truth)[:4:3]) > 60
    noisy = score_reconstruction(
        to_complex_sample(truth) * np.exp(0.02 * np.pi * (1 + 1j) * rng.choice((-1, 1), (64, 64))), truth
    )
    assert noisy.phase_db == pytest.approx(40, abs=0.3) and noisy.leak < 0.1
    leaking = to_complex_sample(truth) * (1 + 0.5 * (truth[1] - ndimage.gaussian_filter(truth[1], 2)))
    assert score_reconstruction(leaking, truth).leak > 0.7


def test_experiment_command_writes_its_report(run_fp_command, tmp_path, monkeypatch):
    monkeypatch.setattr(experiment, "FRAME_PX", 16)
    monkeypatch.setattr(experiment, "OBJECT_PX", 64)
    options = "--overlap", 0, "--overlap", 40, "--objects", 1, "--steps", 2, "--width", 4, "--iterations", 2
    report = run_fp_command("experiment", "--out", tmp_path / "out", *options)
    assert [row["method"] for row in report["results"]] == 2 * list(METHODS) and len(report["findings"]) == 4
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {f"figure-{n}.png" for n in (2, 3, 4)}
    assert "kept out of training" in (tmp_path / "out" / "report.md").read_text()
    assert "multiple of 4" in run_fp_command("experiment", "--width", 7, status=1)
