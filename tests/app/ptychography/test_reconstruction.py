import io
import threading
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from scipy import signal

from holo_lab import Job
from holo_lab.app.ptychography import photographs
from holo_lab.app.ptychography.dataset import PtychographyDataset
from holo_lab.app.ptychography.methods import create_method
from holo_lab.core.errors import InputError, JobCancelledError
from holo_lab.models.ptychography import tiling
from holo_lab.models.ptychography.forward_model import MicroscopeModel
from holo_lab.models.ptychography.frame_stack import FrameStack
from holo_lab.models.ptychography.geometry import LedArrayPose, ScanGeometry
from holo_lab.models.ptychography.led_check import check_led_geometry
from holo_lab.models.ptychography.led_order import argsort_led_cells
from holo_lab.models.ptychography.metrics import score_reconstruction
from holo_lab.models.ptychography.mosaic import TileMosaic, remove_wavefront
from holo_lab.models.ptychography.reconstruction import reconstruct_sample
from holo_lab.models.ptychography.solvers.automatic import AutomaticSolver
from holo_lab.models.ptychography.solvers.boundary_models import has_periodic_edges
from holo_lab.models.ptychography.solvers.stray_light import compute_stray_patterns, estimate_stray_light
from holo_lab.models.ptychography.synthetic_objects import create_paper_scan, resize_image
from tests.support import ptychograms


def test_command_recovers_an_unknown_pupil_and_array_pose(run_fp_command, tmp_path):
    nominal, pose = ptychograms.create_led_array(7), LedArrayPose(6e-4, -9e-4, 0.035, 1.04)
    frames, truth = ptychograms.simulate_noisy_frames(
        nominal.apply_pose(pose), pupil=ptychograms.create_aberrated_pupil(), gain_log_std=0.1, background=1e-3
    )
    report = run_fp_command(
        "reconstruct",
        ptychograms.write_ptylab_file(tmp_path / "a.hdf5", 900 * frames, nominal),
        "--out",
        tmp_path / "out",
    )
    sample, pupil = (np.load(tmp_path / "out" / f"{name}.npy") for name in ("object", "pupil"))
    assert report["residual"] < 0.03 and report["led_check"] == "confirmed" and not report["warnings"]
    assert (
        pupil.shape == (64, 64)
        and ptychograms.compute_pupil_correlation(pupil, nominal, ptychograms.create_aberrated_pupil()) > 0.98
    )
    assert (
        ptychograms.compute_amplitude_psnr_db(sample, truth) > 35
        and ptychograms.compute_phase_error_rad(sample, truth) < 0.15
    )
    assert np.abs(sample).mean() == pytest.approx(30 * np.abs(truth).mean(), rel=0.1)
    assert report["offset_mm"] == pytest.approx([-0.9, 0.6], abs=0.1)
    assert (report["rotation_deg"], report["height_mm"]) == pytest.approx((2, 93.6), abs=0.7)
    assert report["residual"] < report["holdout_residual"] < 0.05 and report["holdout_unexplained"] < 0.1
    assert report["resolution_um"] == pytest.approx(0.532 / (0.1 + 12 / 93.6), rel=0.1)
    with tifffile.TiffFile(tmp_path / "out" / "phase.tif") as tiff:
        assert tiff.pages[0].get_resolution()[0] == pytest.approx(len(sample) / 64 / 1.625, rel=1e-5)
        np.testing.assert_array_equal(tiff.asarray(), np.angle(sample))


@pytest.mark.skipif(not ptychograms.BLOOD_SMEAR.exists(), reason="the blood smear is not in ../shared/data")
def test_blood_smear_is_fitted_within_20_iterations(service):
    class StopReconstruction(Exception):
        pass

    def stop_after_20_iterations(progress):
        if progress.completed_count == 20:
            raise StopReconstruction(progress.build_partial_result())

    with pytest.raises(StopReconstruction) as raised:
        service.reconstruct(ptychograms.BLOOD_SMEAR / "green.hdf5", watch=stop_after_20_iterations)
    (result,) = raised.value.args
    assert result.residual < 0.08 and result.led_check.status == "confirmed"
    assert result.warnings == ("The reconstruction was stopped before it finished.",)


@pytest.fixture(scope="module")
def raster_dataset():
    scan = ptychograms.create_led_array(7).apply_pose(LedArrayPose(3e-4, 1e-4))
    return scan, np.sqrt(ptychograms.simulate_noisy_frames(scan, pupil=ptychograms.create_aberrated_pupil(0.5))[0])


@pytest.mark.parametrize("order_error", ["swapped", "mirrored", "spiral", "serpentine"])
def test_wrong_led_order_is_detected_and_corrected(raster_dataset, order_error):
    scan, measured = raster_dataset
    positions, cells = scan.positions_m, np.indices((7, 7)).reshape(2, -1).T - 3
    wrong_positions = {"swapped": positions[:, ::-1], "mirrored": positions * [1, -1]}.get(order_error)
    nominal = replace(
        scan,
        positions_m=positions[argsort_led_cells(cells, order_error)] if wrong_positions is None else wrong_positions,
    )
    check = check_led_geometry(nominal, measured)
    assert check.status == "corrected" and "sign" in check.message
    assert min(np.abs(check.fitted_scan.window_centres - sign * scan.window_centres).max() for sign in (1, -1)) < 0.03
    uncorrected = check_led_geometry(nominal, measured, correct=False)
    assert uncorrected.status == "doubtful" and uncorrected.nominal_scan is nominal


def test_shuffled_frames_are_reported_as_doubtful(raster_dataset):
    scan, measured = raster_dataset
    assert check_led_geometry(scan, np.random.default_rng(0).permutation(measured)).status == "doubtful"


def test_missing_na_is_measured(raster_dataset):
    scan, measured = raster_dataset
    assert check_led_geometry(replace(scan, na=None), measured).nominal_scan.na == pytest.approx(0.1, rel=0.04)
    with pytest.raises(InputError, match="--na"):
        check_led_geometry(replace(scan, na=None), np.ones_like(measured))


def test_multiplexed_frames_are_reconstructed():
    scan = ptychograms.multiplex_dark_field(ptychograms.create_led_array(7))
    frames, truth = ptychograms.simulate_noisy_frames(scan, 32)
    result = reconstruct_sample(FrameStack(frames), scan)
    assert result.led_check.status == "confirmed" and ptychograms.compute_amplitude_psnr_db(result.sample, truth) > 35


def test_low_overlap_warns_and_the_prior_outperforms_projections():
    scan = ScanGeometry.from_apertures(0.9 * (np.indices((3, 3)).reshape(2, -1).T - 1.0), 0.5)
    truth = ptychograms.create_specimen(128, phase_rad=5)
    frames = FrameStack(ptychograms.simulate_frames(truth, scan))
    automatic_result, projection_result = (
        reconstruct_sample(frames, scan, create_method(name, {})) for name in ("auto", "ap")
    )
    assert "too low" in automatic_result.warnings[0] and "too low" in projection_result.warnings[0]
    assert (
        ptychograms.compute_amplitude_psnr_db(automatic_result.sample, truth)
        > ptychograms.compute_amplitude_psnr_db(projection_result.sample, truth) + 3
    )


@pytest.fixture(scope="module")
def test_photographs():
    return photographs.load_test_photographs(None, Job())


def simulate_photographs(images, scan, size_px):
    """Return the frames of an object with `images` as its intensity and its phase, and that truth."""
    truth = np.stack([resize_image(image, size_px) for image in images])
    return FrameStack(ptychograms.simulate_frames(np.sqrt(truth[0]) * np.exp(2j * np.pi * truth[1]), scan)), truth


@pytest.mark.parametrize(
    ("scan", "first_index"),
    [
        (create_paper_scan(0), 0),
        (create_paper_scan(15), 0),
        (ScanGeometry.from_apertures(0.52 * (np.indices((5, 5)).reshape(2, -1).T - 2.0), 0.4), 4),
    ],
    ids=["0%", "15%", "23%"],
)
def test_bundled_network_improves_any_sparse_scan_in_any_order(test_photographs, monkeypatch, scan, first_index):
    scan = replace(scan, positions_m=np.random.default_rng(0).permutation(scan.positions_m))
    frames, truth = simulate_photographs(test_photographs[first_index:][:2], scan, 256)
    smooth_fits, fit_with_strong_prior = [], AutomaticSolver._fit_with_strong_prior

    def record_smooth_fit(*args):
        smooth_fits.append(fit_with_strong_prior(*args))
        return smooth_fits[-1]

    monkeypatch.setattr(AutomaticSolver, "_fit_with_strong_prior", record_smooth_fit)
    result = reconstruct_sample(frames, scan, is_scan_exact=first_index == 0)
    scores, smooth_scores = (score_reconstruction(sample, truth) for sample in (result.sample, smooth_fits[0].sample))
    assert scores.phase_db > smooth_scores.phase_db + 0.5 and scores.amplitude_db > 24
    assert "too low" in result.warnings[0]


@pytest.mark.parametrize(("overlap", "pair"), [(65, (5, 0)), (65, (0, 1)), (40, (2, 3))])
def test_steep_phase_is_recovered_with_the_nominal_microscope(test_photographs, overlap, pair):
    scan = create_paper_scan(overlap)
    frames, truth = simulate_photographs([test_photographs[index] for index in pair], scan, 128)
    result = reconstruct_sample(frames, scan, is_scan_exact=pair != (0, 1))  # one LED check is enough
    assert result.residual < 0.01 and score_reconstruction(result.sample, truth).phase_db > 38


def test_periodic_edges_are_detected_even_if_the_sample_has_a_step_there():
    sample = ptychograms.create_specimen(192) * np.outer(
        *[np.linspace(0.3, 1, 192) * np.exp(np.linspace(0, 3j, 192))] * 2
    )
    measured = np.sqrt(ptychograms.simulate_frames(sample, create_paper_scan(40)))
    assert has_periodic_edges(measured) and not has_periodic_edges(measured[:, 8:40, 8:40])


def test_size_of_the_leds_is_measured(run_fp_command, tmp_path):
    scan = ptychograms.create_led_array(5, 5e-3)
    frames, truth = ptychograms.simulate_incoherent_frames(scan, 48, led_width_m=2e-3, photons=1e5)
    path = ptychograms.write_ptylab_file(tmp_path / "a.hdf5", frames, scan)
    report = run_fp_command("reconstruct", path, "--out", tmp_path / "out")
    assert report["led_rms_mm"] == pytest.approx(2 / 12**0.5, rel=0.6)
    assert ptychograms.compute_amplitude_psnr_db(np.load(tmp_path / "out" / "object.npy"), truth) > 40


@pytest.mark.parametrize("name", ["ap", "wirtinger"])
def test_classical_methods_converge(name):
    scan, truth = ptychograms.create_led_array(5), ptychograms.create_specimen(64)
    result = reconstruct_sample(
        FrameStack(ptychograms.simulate_frames(truth, scan, 2)), scan, create_method(name, {}, 100)
    )
    assert result.residual < 0.02 and ptychograms.compute_phase_error_rad(result.sample, truth) < 0.15


def test_result_has_a_short_repr_and_a_plot():
    scan = ptychograms.create_led_array(5)
    dataset = PtychographyDataset(
        FrameStack(ptychograms.simulate_frames(ptychograms.create_specimen(64), scan, 2)), scan
    )
    result = reconstruct_sample(dataset.frames, scan, create_method("ap", {}, 3))
    assert f"{result.residual:.4f}" in repr(result) and max(len(repr(result)), len(repr(dataset))) < 400
    figure = result.plot()
    figure.savefig(io.BytesIO())
    images = {axes.get_title(): axes.images[0].get_array() for axes in figure.axes if axes.images}
    np.testing.assert_array_equal(images["Object phase (rad)"], np.angle(result.sample))
    np.testing.assert_array_equal(images["Pupil amplitude"], np.abs(result.pupil))


def test_saturated_noise_frames_give_warnings():
    scan = ptychograms.create_led_array(5)
    frames = np.minimum(np.random.default_rng(0).exponential(size=(25, 32, 32)), 2)
    warnings = " ".join(reconstruct_sample(FrameStack(frames), scan, create_method("ap", {}, 3)).warnings)
    assert "saturated" in warnings and "does not explain" in warnings


@pytest.mark.parametrize("is_curved", [False, True])
def test_wide_field_is_tiled_without_seams_or_illumination_curvature(monkeypatch, is_curved):
    monkeypatch.setattr(tiling, "_MAX_UNTILED_PX", 64)
    monkeypatch.setattr(tiling, "_MAX_TILE_PX", 64)
    scan, truth = ptychograms.create_led_array(5, 3.5e-3), ptychograms.create_specimen(2 * 160)
    y, x = np.indices(truth.shape) / 2 - np.array([80, 80])[:, None, None]
    frames = ptychograms.simulate_frames(
        truth * np.exp(5e-4j * np.pi * is_curved * (y**2 + x**2)), scan, 2, ptychograms.create_aberrated_pupil(0.5)
    )
    result, truth = reconstruct_sample(FrameStack(frames[:, 48:112, 10:150]), scan), truth[96:224, 20:300]
    assert result.tile_count == 3 and result.sample.shape == truth.shape and result.pupil.shape == (64, 140)
    assert ptychograms.compute_amplitude_psnr_db(result.sample, truth) > 32
    error = result.sample * truth.conj()
    profile_rad = np.unwrap(np.angle(error[32:96, 8:-8].sum(axis=0)))
    assert np.ptp(signal.detrend(profile_rad)) < 0.8  # of the wave's 7 rad


def test_stray_light_through_the_sample_adds_no_detail():
    frames, scan, amplitude = ptychograms.simulate_bar_target(64, stray_light=0.15)
    estimate = np.abs(reconstruct_sample(FrameStack(frames), scan).sample)
    assert estimate.max() < 1.5 * np.median(estimate)
    assert np.corrcoef(estimate.ravel(), amplitude.ravel())[0, 1] > 0.9


def test_constant_glare_is_not_taken_for_light_through_the_sample():
    frames, scan, _ = ptychograms.simulate_bar_target(96)
    measured = np.sqrt(frames + 0.05).astype(np.float32)
    microscope = replace(
        MicroscopeModel.create_ideal(scan, 96),
        stray_patterns=compute_stray_patterns(scan, measured),
        stray_light=np.zeros((36, 4)),
    )
    background, stray_light = (
        values[scan.off_axis_radii > 1.2] for values in estimate_stray_light(microscope, measured)
    )
    assert background.min() > 0.048 and stray_light.max() < 0.003


def test_cancelling_a_tiled_run_gives_a_partial_result_and_stops_its_threads(monkeypatch):
    monkeypatch.setattr(tiling, "_MAX_UNTILED_PX", 40)
    monkeypatch.setattr(tiling, "_MAX_TILE_PX", 40)
    scan, thread_count, results = ptychograms.create_led_array(5), threading.active_count(), []
    frames = ptychograms.simulate_frames(ptychograms.create_specimen(256), scan, 2)[:, :40]

    def cancel_at_first_tile(progress):
        if progress.stage == "tiles":
            results.append(progress.build_partial_result())
            raise JobCancelledError("Cancelled.")

    with pytest.raises(JobCancelledError):
        reconstruct_sample(FrameStack(frames), scan, create_method("ap", {}, 20), cancel_at_first_tile)
    assert results[0].sample.shape == (80, 256) and threading.active_count() == thread_count


def test_tiles_with_different_smooth_phase_errors_join_without_a_step():
    tiles, rng = tiling.Tiling.from_frame_shape((420, 420)), np.random.default_rng(0)
    truth, mosaic = ptychograms.create_specimen(420), TileMosaic(tiles, 1)
    y, x = np.indices((tiles.tile_px,) * 2) * 2 / tiles.tile_px - 1
    for top, left in tiles.corners:
        error_rad = np.tensordot(rng.normal(0, [9, 2, 2, 0.4, 0.4, 0.4]), [x**0, x, y, x * y, x**2, y**2], 1)
        mosaic.add_tile((top, left), truth[top:, left:][: len(x), : len(x)] * np.exp(1j * error_rad))
    ratio = mosaic.blend_tiles() / truth
    assert np.abs(np.abs(ratio) - 1).max() < 0.01
    for lines in (ratio, ratio.T):  # a second difference over an overlap's width is a step, and not a tilt
        assert np.abs(np.angle(lines[20:] * lines[:-20] * lines[10:-10].conj() ** 2)).max() < 0.1


def test_tiles_with_different_brightness_join_without_a_step():
    tiles = tiling.Tiling.from_frame_shape((180, 340))
    mosaic = TileMosaic(tiles, 1)
    for amplitude, corner in zip((1, 1.1), tiles.corners, strict=True):
        mosaic.add_tile(corner, np.full((tiles.tile_px,) * 2, amplitude))
    amplitude = np.abs(mosaic.blend_tiles())
    assert np.abs(amplitude[:, 20:] - amplitude[:, :-20]).max() < 0.03 and 1 < amplitude.mean() < 1.1


def test_tilt_and_curvature_of_the_wavefront_are_removed():
    y, x = np.indices((200, 300)) / 2 - np.array([50, 75])[:, None, None]
    sample = np.exp(2j * np.pi * (0.01 * y - 0.02 * x + 1e-4 * (y**2 + x**2)))
    assert remove_wavefront(sample, 2) == pytest.approx([0.01, -0.02], abs=3e-4)
    assert ptychograms.compute_phase_error_rad(sample, np.ones_like(sample)) < 0.03


@pytest.mark.parametrize("shape", [(300, 181), (257, 257), (40, 500), (2048, 2048), (100, 101)])
def test_tile_weights_sum_to_one_over_any_field(shape):
    tiles = tiling.Tiling.from_frame_shape(shape)
    mosaic = TileMosaic(tiles, 1)
    for phase_rad, corner in enumerate(tiles.corners):
        mosaic.add_tile(corner, np.full((tiles.tile_px,) * 2, np.exp(1j * phase_rad)))
    sample = mosaic.blend_tiles()
    assert sample.shape == shape and np.abs(sample * sample[0, 0].conj() - 1).max() < 1e-4
