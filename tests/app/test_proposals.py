"""The method `auto`, the verdicts, and the remedies that they offer, checked against the simulator's true image."""

import json

import numpy as np
import pytest
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy import ndimage

from benchmarks.image_reports import iter_comparisons
from holo_lab.ui.cli.main import main
from tests.support.benches import compute_true_image, get_simulation, measure_targets

SQUARE = np.pad(np.ones((32, 32)), 8)
BARS = np.pad(np.tile([1.0, 1, 0, 0], (28, 7)), 10)


def draw_letters(text):
    image, path = Image.new("L", (300, 300)), font_manager.findfont("DejaVu Sans:bold")
    ImageDraw.Draw(image).text((150, 150), text, 255, ImageFont.truetype(path, 120), "mm")
    return image


def test_dark_letters_on_white_are_legible_on_a_new_workspace(ready_lab, tmp_path):
    ImageOps.invert(letters := draw_letters("SLM")).save(tmp_path / "letters.png")
    arguments = ["propose", tmp_path / "letters.png", "--invert", "--out", tmp_path / "out"]
    assert main([*map(str, arguments), "--workspace", str(ready_lab.workspace.root)]) == 0
    metrics = json.loads((tmp_path / "out/000/result.json").read_text())
    assert (metrics["method"], metrics["reachable"]) == ("free", True)
    assert metrics["resolved_nrmse"] < 0.15 < metrics["measured_nrmse"]
    image = compute_true_image(ready_lab, np.array(Image.open(tmp_path / "out/000/hologram.png")))
    expected = ndimage.gaussian_filter(np.array(letters.resize(image.shape), float), 2)
    assert np.corrcoef(image.ravel(), expected.ravel())[0, 1] > 0.95


def test_auto_uses_twin_for_recorded_frames_and_one_method_for_a_stack(whole_panel_lab):
    lab, frames = whole_panel_lab, measure_targets(whole_panel_lab, 3)

    def list_methods(targets, **options):
        return [result.method for result in lab.propose(np.array(targets), offline=True, **options)]

    assert list_methods(frames) == ["twin"] * 3
    assert list_methods([frames[0], 30 * SQUARE]) == ["free"] * 2
    assert list_methods([30 * SQUARE], solutions=2) == ["twin"]
    roi = lab.calibration.geometry.readout.roi
    assert list_methods(frames[:1], window=roi) == ["twin"]
    assert list_methods(frames[:1], window=roi._replace(x=roi.x + 1)) == ["free"]


def test_auto_uses_twin_without_a_whole_panel_calibration(small_lab):
    (result,) = small_lab.propose(BARS, shape_only=True, offline=True)
    assert (result.method, result.reachable) == ("twin", False)


def test_the_offered_window_resolves_a_target_that_is_too_fine(whole_panel_lab):
    (result,) = whole_panel_lab.propose(BARS, shape_only=True, offline=True)
    window = result.shortfall.offered_window
    assert result.shortfall.causes == ("detail",) and f"{window.width}x{window.height} px" in result.verdict
    assert whole_panel_lab.propose(BARS, shape_only=True, window=window)[0].is_good


def test_twin_offers_free_and_no_peak_for_a_shape_that_the_aperture_cannot_form(whole_panel_lab):
    target = 60 * np.pad(np.ones((12, 40)), ((2, 34), (4, 4)))
    (result,) = whole_panel_lab.propose(target, method="twin", offline=True)
    assert result.shortfall.offered_method == "free" and not result.shortfall.is_peak_achievable
    assert "aperture_px" not in result.verdict and "same shape" not in result.verdict
    offer = {"window": result.shortfall.offered_window, "brightness": result.shortfall.offered_method_peak}
    assert whole_panel_lab.propose(target, method="free", **offer)[0].reachable


def test_a_flat_top_is_reachable_and_reports_its_true_ripple(whole_panel_lab):
    for method in ("free", "mraf"):
        (result,) = whole_panel_lab.propose(SQUARE, method=method, shape_only=True)
        exposure_s = whole_panel_lab.calibration.geometry.readout.exposure_s / 4
        image = get_simulation(whole_panel_lab).compute_noise_free_image(result.levels, result.window, exposure_s)
        ripple = image[14:34, 14:34].std() / image[14:34, 14:34].mean()
        assert result.measured_ripple == pytest.approx(ripple, rel=0.4) and "Ripple" in result.summary()
        assert result.reachable or method == "mraf"


@pytest.mark.parametrize("method", ["twin", "free"])
def test_a_measurement_far_from_its_prediction_is_not_reachable(whole_panel_lab, method):
    lab = whole_panel_lab
    (result,) = lab.propose(measure_targets(lab, 1)[0], method=method)
    assert result.is_good
    gain_map = get_simulation(lab).sensor.gain_map[result.window.slices]
    gain_map *= 1 + 0.3 * (np.indices(gain_map.shape).sum(axis=0) % 2 * 2 - 1)
    (result,) = lab.propose(result, method=method)
    assert result.shortfall.causes == ("model",) and "off the twin's" in result.notes[0] and not result.reachable


def test_reported_figures_match_the_simulator_on_random_requests(whole_panel_lab):
    comparisons = list(iter_comparisons(whole_panel_lab, 15, seed=0))
    assert not [str(comparison) for comparison in comparisons if comparison.list_errors()]
    assert {comparison.result.reachable for comparison in comparisons} == {True, False}
