import json

import numpy as np
import pytest

from holo_lab import Lab
from holo_lab.calibration.aperture.procedure import VALIDATION_STAGE
from holo_lab.core.errors import InputError, OpticalSignalError, StorageError
from holo_lab.core.jobs import Job
from tests.support.benches import compute_true_image, compute_twin_error, get_simulation, write_small_bench


def test_calibration_recovers_simulated_parameters(small_lab):
    calibration, simulation = small_lab.calibration, get_simulation(small_lab)
    encoder, readout = calibration.geometry.encoder, calibration.geometry.readout
    assert calibration.frame_count <= 150
    scale = np.abs(simulation.pointing.px_per_cycle).max()
    np.testing.assert_allclose(encoder.px_per_cycle, simulation.pointing.px_per_cycle, atol=0.01 * scale)
    np.testing.assert_allclose(encoder.aperture.centre_xy, simulation.panel.beam_centre_xy, atol=12)
    np.testing.assert_allclose(calibration.response.phase_rad, simulation.panel.response_rad, atol=0.35)
    assert readout.dark_counts == pytest.approx(255 * simulation.sensor.dark, abs=1)
    hot_pixels = np.argwhere(simulation.sensor.hot_per_s * readout.exposure_s > 0.05)[:, ::-1].tolist()
    assert sum(xy in readout.hot_pixel_xy.tolist() for xy in hot_pixels) >= 0.8 * len(hot_pixels) > 0
    spot = compute_true_image(small_lab, encoder.encode_spot(np.zeros(2)))
    assert 0.65 < spot.max() / readout.full_scale < 0.85
    assert compute_twin_error(small_lab) < 0.04


def test_builtin_calibration_matches_default_bench(ready_lab):
    assert ready_lab.calibration.name == "ready"
    assert compute_twin_error(ready_lab) < 0.03


def test_calibration_has_short_repr_and_plot(ready_lab):
    calibration = ready_lab.calibration
    text = repr(calibration)
    assert len(text) < 400 and "'ready'" in text and "twin accepted" in text
    titles = [axes.get_title() for axes in calibration.plot().axes]
    assert {"Beam in the aperture", "Wavefront (rad)", "Phase response (π rad)"} <= set(titles)


def test_overexposure_error_recommends_lower_power(small_lab):
    get_simulation(small_lab).transmission = 1e6
    with pytest.raises(OpticalSignalError, match="Lower the laser power"):
        small_lab.calibrate()


def test_unstable_bench_rejects_twin_and_retains_usable_geometry(tmp_path):
    with Lab(write_small_bench(tmp_path)) as lab:
        simulation, rng = get_simulation(lab), np.random.default_rng(0)

        def vary_power(progress):
            is_validating = progress.stage == VALIDATION_STAGE
            simulation.transmission = float(np.exp(rng.uniform(-0.9, 0.1))) if is_validating else 1.0

        calibration = lab.calibrate(Job(vary_power), whole_panel=False)
        assert calibration.twin is None
        assert "power changes" in calibration.validation.rejection_reason
        target = np.exp(-np.sum((np.indices((48, 48)) - 24) ** 2, axis=0) / 30)
        with pytest.raises(InputError, match="refused"):
            lab.propose(target, method="twin")
        (result,) = lab.propose(target, shape_only=True)
        assert result.method == "expert"
        assert result.measured_nrmse < 0.6
        assert result.predicted_nrmse is None


def test_refresh_corrects_drift_and_aberration_within_24_frames(small_lab):
    simulation = get_simulation(small_lab)
    simulation.clock.sleep(3 * 86_400)
    x = np.linspace(-1, 1, simulation.options.panel_shape[1])
    simulation.panel.illumination[:] *= np.exp(5j * (x - x[round(simulation.panel.beam_centre_xy[0])]) ** 2)
    # The simulator applies the new illumination only to pixels that change.
    small_lab.session.bench.show_levels(np.full(simulation.options.panel_shape, 255, np.uint8))
    small_lab.grab()
    stale_error = compute_twin_error(small_lab)
    assert small_lab.refresh().frame_count <= 24
    assert compute_twin_error(small_lab) < min(0.04, stale_error / 2)


def test_exported_frames_are_refitted_without_bench(small_lab, tmp_path):
    small_lab.export_frames(tmp_path / "frames.zip")
    with Lab(write_small_bench(tmp_path / "elsewhere")) as lab:
        assert lab.fit_from_frames(tmp_path / "frames.zip").twin
        assert lab.session.connected_bench is None
        assert compute_twin_error(lab) < 0.04


def test_twin_is_fitted_from_dataset_and_earlier_calibration_is_restored(small_lab):
    small_lab.acquire("pairs", 35)
    assert small_lab.fit_from_data("pairs").name == small_lab.calibration.name == "0002"
    assert compute_twin_error(small_lab) < 0.05
    first = small_lab.calibrations()[0]
    assert small_lab.restore_calibration("1").created == small_lab.calibration.created == first.created


def test_newer_format_raises_instead_of_loading_older_calibration(small_lab):
    small_lab.restore_calibration("1")
    record = small_lab.workspace.calibrations / "0002" / "record.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    with pytest.raises(StorageError, match="newer holo-lab"):
        _ = small_lab.calibration
