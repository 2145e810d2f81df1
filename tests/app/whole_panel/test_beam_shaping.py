"""`free` and its baselines, checked against the simulator's noise-free intensity."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from holo_lab import Job
from holo_lab.app.workspace.calibration_store import save_panel_calibration
from holo_lab.calibration.whole_panel.linearized_camera import LinearizedCamera
from holo_lab.calibration.whole_panel.shape_probe import measure_shape_error
from holo_lab.core.errors import InputError
from holo_lab.core.records import Roi
from holo_lab.models.aperture.sampling import sample_gaussian_mixtures
from holo_lab.models.aperture.solver import Target
from holo_lab.models.devices.usable_field import UsableField
from holo_lab.models.numerics.metrics import compute_nrmse
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from tests.support.benches import compute_true_image, get_simulation
from tests.support.whole_panel_scenes import compute_beam_fraction, create_spot_array

SQUARE = np.pad(np.ones((32, 32)), 8)


def measure_ripple(whole_panel_lab, result):
    plateau = compute_beam_fraction(whole_panel_lab, result.levels, result.window)[12:36, 12:36]
    return plateau.std() / plateau.mean()


def test_targets_in_counts_are_met_and_metrics_match_simulation(whole_panel_lab):
    targets = sample_gaussian_mixtures(2, 48, 100, np.random.default_rng(3))
    for result in whole_panel_lab.propose(targets, method="free", feedback=2):
        assert result.reachable and result.frames == 3 and result.notes == ()
        assert compute_nrmse(compute_true_image(whole_panel_lab, result.levels), result.target) < 0.04
        assert result.predicted_nrmse == pytest.approx(result.measured_nrmse, abs=0.02)
        assert result.efficiency == pytest.approx(
            compute_beam_fraction(whole_panel_lab, result.levels, result.window).sum(), rel=0.15
        )


def test_target_below_two_percent_efficiency_is_met_without_feedback(whole_panel_lab):
    (result,) = whole_panel_lab.propose(sample_gaussian_mixtures(2, 48, 20, np.random.default_rng(3))[1], method="free")
    assert (
        result.efficiency < 0.02
        and compute_nrmse(compute_true_image(whole_panel_lab, result.levels), result.target) < 0.10
    )


def test_aberration_is_corrected_and_predicted_across_a_wide_window(whole_panel_lab):
    window, (y, x) = Roi(5, 3, 240, 100), np.mgrid[:100, :240]
    dots = sum(np.exp(-((x - column) ** 2 + (y - row) ** 2) / 36) for column in (24, 120, 216) for row in (20, 80))
    (result,) = whole_panel_lab.propose(dots, method="free", shape_only=True, window=window, offline=True)
    image = compute_beam_fraction(whole_panel_lab, result.levels, window)
    # With the aberration of the window's centre everywhere, this error is 0.08.
    assert Target(result.predicted, shape_only=True).compute_nrmse(image) < 0.05
    assert Target(dots, shape_only=True).compute_nrmse(image) < 1.2 * result.predicted_nrmse


def test_flat_top_has_less_ripple_than_baselines(whole_panel_lab):
    def measure_method_ripple(method, feedback=0):
        return measure_ripple(
            whole_panel_lab, whole_panel_lab.propose(SQUARE, method=method, feedback=feedback, shape_only=True)[0]
        )

    free, mraf, gs = measure_method_ripple("free", 3), measure_method_ripple("mraf"), measure_method_ripple("gs")
    assert free < 0.025 and 1.5 * free < mraf < gs / 2


def test_target_keeps_orientation_in_any_window(whole_panel_lab):
    y, x = np.mgrid[:30, :60]
    target = 150 * np.exp(-((x - 15) ** 2 + (y - 10) ** 2) / 40) + 60 * np.exp(-((x - 45) ** 2 + (y - 19) ** 2) / 40)
    window = Roi(*np.rint(create_spot_array(whole_panel_lab).xy[0]).astype(int).tolist(), 60, 30)
    (result,) = whole_panel_lab.propose(target, method="free", window=window, feedback=1)
    image = get_simulation(whole_panel_lab).compute_noise_free_image(
        result.levels, window, whole_panel_lab.calibration.geometry.readout.exposure_s
    )
    assert compute_nrmse(image, target) < 0.06


@pytest.mark.parametrize(
    ("target", "cause"), [(SQUARE * 1e5, "light"), (np.indices((48, 48)).sum(axis=0) % 2 * 50.0, "detail")]
)
def test_infeasible_target_returns_hologram_and_cause(whole_panel_lab, target, cause):
    (result,) = whole_panel_lab.propose(target, method="free", offline=True)
    assert not result.reachable and cause in result.shortfall.causes and result.levels.shape == (192, 256)


@pytest.mark.parametrize("feedback", [0, 2])
def test_zero_order_in_window_is_reported_without_raising(whole_panel_lab, feedback):
    window = Roi.from_centre(whole_panel_lab.panel.get_context().panel.twin.field.zero_order_xy, 90, (256, 320))
    (result,) = whole_panel_lab.propose(SQUARE * 8, method="free", window=window, feedback=feedback)
    assert not result.reachable and "zero order" in result.shortfall.message


def test_held_out_shapes_measure_the_error_of_a_poor_twin_and_results_report_it(whole_panel_lab):
    lab, record = whole_panel_lab, whole_panel_lab.panel.get_context().panel_calibration
    assert 0 < record.shape_error < 0.05
    ripple_rad = 0.2 * np.add.outer(np.sin(np.arange(192) / 9), np.sin(np.arange(256) / 11))
    twin = replace(record.twin, wavefront_rad=record.twin.wavefront_rad + ripple_rad.astype(np.float32))
    with lab.open_compensated_bench() as bench:
        camera = LinearizedCamera(bench, lab.calibration.twin.camera)
        shape_error = measure_shape_error(camera, twin.apply_drift(bench.drift_xy), Job())
    save_panel_calibration(lab.workspace, lab.calibration, replace(record, twin=twin, shape_error=shape_error))
    target = ndimage.gaussian_filter(SQUARE, 2)
    (result,) = lab.propose(target, method="free", shape_only=True, window=(50, 40, 48, 48), offline=True)
    nrmse = Target(target, shape_only=True).compute_nrmse(compute_beam_fraction(lab, result.levels, result.window))
    assert nrmse > 0.17 and 1 / 1.5 < result.predicted_nrmse / nrmse < 1.5
    for unmeasured in (result, lab.beam("lg", (75, 65), l=1, offline=True)):
        assert not unmeasured.reachable and unmeasured.shortfall.causes == ("model",)


def test_model_error_adds_note(whole_panel_lab):
    window = Roi.from_centre(create_spot_array(whole_panel_lab).xy[4], 48, (256, 320))
    get_simulation(whole_panel_lab).sensor.gain_map[window.y : window.y + 24, window.slices[1]] = 0.3
    (result,) = whole_panel_lab.propose(SQUARE, method="free", window=window, shape_only=True)
    assert "off the twin's" in result.notes[0] and result.measured_nrmse > 0.4


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [({"window": (300, 0, 48, 48)}, "lie on the sensor"), ({"window": (0, 0, 4, 48)}, "at least 8"),
     ({"method": "gs", "feedback": 1}, "no feedback")],
)  # fmt: skip
def test_invalid_request_is_rejected_before_devices_open(whole_panel_lab, options, message_pattern):
    with pytest.raises(InputError, match=message_pattern):
        whole_panel_lab.propose(SQUARE, **{"method": "free"} | options)
    assert whole_panel_lab.session.connected_bench is None


@pytest.mark.parametrize(("blocked_columns", "reachable"), [(48, False), (24, False), (4, True)])
def test_window_outside_the_usable_field_is_named(whole_panel_lab, monkeypatch, blocked_columns, reachable):
    lab, context = whole_panel_lab, whole_panel_lab.panel.get_context()
    window, twin = lab.calibration.geometry.readout.roi, context.panel.twin
    mask = np.ones(context.sensor_shape, bool)
    mask[window.slices[0], window.x : window.x + blocked_columns] = False
    field = replace(twin.field, usable_field=UsableField.from_mask(mask, 1))
    context = replace(context, panel=SlmForwardModel(replace(twin, field=field)))
    monkeypatch.setattr(lab.panel, "get_context", lambda offline=False: context)
    (result,) = lab.propose(SQUARE, method="free", shape_only=True)
    assert result.reachable is reachable and "outside the usable field" in result.verdict
    assert reachable or field.usable_field.contains_window(result.shortfall.offered_window)
