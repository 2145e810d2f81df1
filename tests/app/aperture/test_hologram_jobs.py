import numpy as np
import pytest

from holo_lab.core.errors import BeamBlockedError, InputError, OpticalSignalError
from holo_lab.core.jobs import Job
from holo_lab.models.aperture.prediction import ImagePredictor
from holo_lab.models.aperture.shapes import rasterize_path
from holo_lab.models.aperture.solver import Target
from holo_lab.models.numerics.metrics import compute_nrmse
from tests.support.benches import compute_true_image, get_simulation, measure_targets


def render_spots(*positions_xy, sigma_px=6.7):
    return sum(rasterize_path([xy], sigma_px, 100) for xy in positions_xy)


def create_fault_job(lab, frame_number, **changes):
    """Return a job that applies `changes` to the simulation before frame `frame_number` after the drift check."""
    bench, job = lab.session.bench, Job()
    lab.get_compensated_bench()
    lab.show_f(np.eye(8))
    first_frame = bench.frame_count + 1
    job.run_checkpoint = lambda: (
        bench.frame_count >= first_frame + frame_number - 1 and vars(get_simulation(lab)).update(changes)
    )
    return job


def test_twin_reaches_noise_floor_in_one_frame_per_target(ready_lab):
    targets, noise_floor = np.array(measure_targets(ready_lab, 8)), ready_lab.calibration.validation.noise_floor_nrmse
    initial_frame_count = ready_lab.session.bench.frame_count
    results = ready_lab.propose(targets)
    assert ready_lab.session.bench.frame_count - initial_frame_count <= 3 + len(targets)
    assert np.mean([p.measured_nrmse for p in results]) < 1.3 * noise_floor
    assert all(p.reachable and abs(p.predicted_nrmse - p.measured_nrmse) < 0.03 for p in results)
    assert ready_lab.session.bench.levels is results[-1].levels
    assert compute_nrmse(compute_true_image(ready_lab, results[0].levels), targets[0]) < 1.2 * noise_floor
    aperture = ready_lab.calibration.geometry.encoder.aperture
    changed = results[0].levels != results[1].levels
    assert changed.sum() == changed[aperture.slices].sum() > 0


def test_offline_opens_no_device_and_gives_different_solutions(ready_lab):
    target = render_spots((30, 30), (70, 35), (50, 70))
    (result,) = ready_lab.propose(target, offline=True, shape_only=True, solutions=3)
    assert ready_lab.session.connected_bench is None
    assert (result.frames, result.measured_nrmse, len(result.alternatives)) == (0, None, 2)
    for f in result.alternatives:
        assert abs(np.vdot(f, result.f)) < 0.95 * np.linalg.norm(f) * np.linalg.norm(result.f)
        image = compute_true_image(ready_lab, ready_lab.calibration.geometry.encoder.encode_gray_levels(f))
        assert Target(target, shape_only=True).compute_nrmse(image) < 0.3


def test_excess_brightness_is_reported_and_offered_peak_is_feasible(ready_lab):
    shape = measure_targets(ready_lab, 1)[0]
    (result,) = ready_lab.propose(2.5 * shape, method="twin")
    assert result.reachable is False
    assert result.shortfall.causes == ("light",)
    assert result.shortfall.light_wanted == pytest.approx(2.5, rel=0.1)
    assert ready_lab.propose(shape, method="twin", brightness=result.shortfall.offered_peak)[0].reachable


def test_unresolvable_detail_is_reported(ready_lab):
    (result,) = ready_lab.propose(render_spots((45, 50), (55, 50), sigma_px=1.5), method="twin", shape_only=True)
    assert result.shortfall.causes == ("detail",)
    assert result.measured_nrmse > 0.5


def test_feedback_corrects_unmodelled_gain(ready_lab):
    targets, simulation = np.array(measure_targets(ready_lab, 4)), get_simulation(ready_lab)
    roi = ready_lab.calibration.geometry.readout.roi
    simulation.sensor.gain_map[roi.slices] *= np.linspace(0.7, 1.3, 100)
    uncorrected, corrected = (ready_lab.propose(targets, method="twin", feedback=k) for k in (0, 3))
    assert all(p.frames <= 4 for p in corrected)
    assert np.mean([p.measured_nrmse for p in corrected]) < 0.9 * np.mean([p.measured_nrmse for p in uncorrected])


@pytest.mark.parametrize(("transmission", "error"), [(0.0, BeamBlockedError), (8.0, OpticalSignalError)])
def test_fault_during_feedback_raises_and_saves_nothing(ready_lab, tmp_path, transmission, error):
    target = measure_targets(ready_lab, 1)[0]
    with pytest.raises(error, match=r"blocked|saturated"):
        ready_lab.propose(
            target, tmp_path / "out", feedback=3, job=create_fault_job(ready_lab, 2, transmission=transmission)
        )
    assert not (tmp_path / "out").exists()


def test_pointing_jump_during_feedback_is_corrected(ready_lab):
    target = measure_targets(ready_lab, 1)[0]
    (result,) = ready_lab.propose(
        target, feedback=3, job=create_fault_job(ready_lab, 2, pointing_offset_xy=np.array([8.0, 0.0]))
    )
    assert get_simulation(ready_lab).pointing_offset_xy[0] == 8
    assert compute_nrmse(compute_true_image(ready_lab, result.levels), target) < result.measured_nrmse < 0.13


def test_live_mode_shows_no_reference_pattern(ready_lab, monkeypatch):
    bench, target = ready_lab.session.bench, Target(render_spots((35, 40), (65, 60)), shape_only=True)
    ready_lab.live(target)
    frames, shown_levels = bench.frame_count, []
    monkeypatch.setattr(
        bench.slm, "show", lambda levels, show=bench.slm.show: (shown_levels.append(levels), show(levels))
    )
    result = ready_lab.live(target)
    assert bench.frame_count == frames
    get_simulation(ready_lab).pointing_offset_xy = np.array([0.0, 2.0])
    ready_lab.update_drift()
    assert ready_lab.drift[1] == pytest.approx(2, abs=0.3)
    assert len(shown_levels) == 1 and shown_levels[0] is result.levels


def test_live_hologram_is_displayed_with_its_f_matrix_before_its_prediction(small_lab, monkeypatch):
    contents, predict_image = [], ImagePredictor.__call__
    target = Target(rasterize_path([(20, 24)], 3.3, 48), shape_only=True)
    small_lab.live(target)
    monkeypatch.setattr(
        ImagePredictor,
        "__call__",
        lambda *args: contents.append(small_lab.display.get_content()) or predict_image(*args),
    )
    result = small_lab.live(target, nudge=True)
    assert contents[0].levels is result.levels and contents[0].f is result.f


def test_live_mode_follows_a_change_of_calibration(small_lab):
    target = Target(rasterize_path([(20, 24)], 3.3, 48), shape_only=True)
    small_lab.live(target)
    small_lab.restore_calibration("1")
    small_lab.live(target)
    assert small_lab.get_compensated_bench().geometry is small_lab.calibration.geometry
    assert small_lab.display.result.calibration_name == "0002"


def test_fast_trains_through_the_twin_with_no_frame(ready_lab):
    untrained, trained = (ready_lab.train("fast", steps=steps) for steps in (1, 150))
    assert ready_lab.session.connected_bench is None
    assert trained.score < 0.7 * untrained.score
    results = ready_lab.propose(np.array(measure_targets(ready_lab, 6)), method="fast")
    assert np.mean([p.measured_nrmse for p in results]) < 1.6 * ready_lab.calibration.validation.noise_floor_nrmse


def test_invalid_request_is_rejected_before_devices_open(ready_lab):
    valid_target = render_spots((50, 50))
    for target, options, message_pattern in [
        (np.array([valid_target, 0 * valid_target]), {}, "Target 1"),
        (valid_target, {"method": "magic"}, "no method"),
        (valid_target, {"method": "cvae"}, "train"),
        (valid_target, {"feedback": 1, "offline": True}, "offline"),
    ]:
        with pytest.raises(InputError, match=message_pattern):
            ready_lab.propose(target, **options)
    assert ready_lab.session.connected_bench is None


def test_live_accepts_an_array_of_any_size_and_rejects_a_stack(small_lab):
    image = np.pad(np.full((8, 8), 40.0), 44)
    result = small_lab.live(image)
    assert result.target.shape == (48, 48) and small_lab.display.levels is result.levels
    for invalid, message in (([image, image], "stack of 2"), (image * np.nan, "NaN"), (None, "real numbers")):
        with pytest.raises(InputError, match=message):
            small_lab.live(invalid)
    with pytest.raises(InputError, match="all black"):
        small_lab.live(Target(np.zeros((48, 48))))
    assert small_lab.display.levels is result.levels
