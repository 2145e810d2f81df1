import csv
import re

import numpy as np
import pytest

from holo_lab.core.errors import InputError, JobCancelledError, OpticalSignalError, StorageError
from holo_lab.core.jobs import Job
from holo_lab.models.aperture.sampling import PatternSampler
from holo_lab.models.numerics.metrics import compute_nrmse
from tests.support.benches import compute_true_image, get_simulation


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_reported_errors_match_the_simulated_images(small_lab):
    evaluation = small_lab.evaluate(targets=14, methods=["expert"])
    test, synthetic = evaluation.sets
    encoder = small_lab.calibration.geometry.encoder
    for targets in evaluation.sets:
        for target, trial in zip(targets.images, targets.trials["expert"], strict=True):
            true_images = np.array([compute_true_image(small_lab, encoder.encode_gray_levels(f)) for f in trial.f])
            assert trial.nrmse == pytest.approx(compute_nrmse(true_images, target), abs=0.05)
        assert [trial.image is not None for trial in targets.trials["expert"]] == [False] * 2 + [True] * 12
    expert, repeat, _ = evaluation.rows
    assert repeat.nrmse < 0.2 < expert.nrmse <= expert.worst_nrmse
    assert repeat.e_f_percent == pytest.approx(0, abs=1e-6)
    assert synthetic.f is None and evaluation.frames >= 14 * (1 + 5 + 1 + 5)
    training_patterns = {
        np.abs(PatternSampler.create_default(8).sample_pattern(index)[0]).tobytes() for index in range(100)
    }
    assert not training_patterns & {np.abs(f).tobytes() for f in test.f}
    assert small_lab.session.bench.is_idle


def test_hologram_is_invariant_to_gain_and_power_to_global_phase(small_lab):
    invariances = small_lab.evaluate(targets=2, draws=1, methods=["expert"]).invariances
    (spot, dimmer), (two, phase_shifted), _ = invariances.pairs
    assert np.mean(spot.levels != dimmer.levels) < 0.01 < np.mean(two.levels != phase_shifted.levels)
    assert compute_nrmse(dimmer.image, spot.image) < 0.15
    assert np.abs(invariances.power - 1).max() < 0.15


def test_report_is_self_contained_and_its_table_matches_the_samples(small_lab, tmp_path):
    small_lab.acquire("few", 4)
    small_lab.train("cvae", epochs=1)
    evaluation, report = small_lab.evaluate_and_report(tmp_path / "out", targets=3, draws=2)
    assert list(evaluation.skipped_methods) == ["cgan", "cvae-forward"]
    table, sample_rows = read_csv(report.with_name("table.csv")), read_csv(report.with_name("draws.csv"))
    assert {row["method"] for row in table} == {"cvae", "expert", "twin", "fast", "repeat"}
    for row in table:
        row_samples = [
            sample for sample in sample_rows if (sample["method"], sample["set"]) == (row["method"], row["set"])
        ]
        best = [min(float(sample["nrmse"]) for sample in row_samples if sample["target"] == number) for number in "123"]
        assert float(row["nrmse"]) == pytest.approx(np.mean(best), rel=1e-5)
        assert float(row["nrmse_se"]) == pytest.approx(np.std(best, ddof=1) / 3**0.5, rel=1e-3)
        assert int(row["learning_frames"]) == small_lab.calibration.frame_count + 12 * (row["method"] == "cvae")
        assert row["simulated"] == "True"
    page = report.read_text("utf-8")
    sources = re.findall(r'(?:src|href)="(.{22})', page)
    assert sources == ["data:image/png;base64,"] * (1 + 2 * (1 + 4) + 1)
    assert "a simulated bench" in page and "no cgan model" in page


@pytest.mark.parametrize(
    "invalid_options",
    [{"targets": 1}, {"targets": 10**9}, {"draws": 0}, {"seed": -1}, {"methods": ["free"]}, {"methods": ["cgan"]}],
)
def test_invalid_request_is_rejected_before_the_bench_opens(small_lab, invalid_options):
    with pytest.raises(InputError):
        small_lab.evaluate_and_report(**invalid_options)
    assert small_lab.session.connected_bench is None and not small_lab.workspace.results.exists()


def test_unwritable_directory_is_rejected_before_the_bench_opens(small_lab):
    with pytest.raises(StorageError, match="Cannot write"):
        small_lab.evaluate_and_report(small_lab.workspace.bench_file / "out")
    assert small_lab.session.connected_bench is None


@pytest.mark.parametrize("error", [JobCancelledError, OpticalSignalError])
def test_cancellation_or_blocked_beam_writes_no_report(small_lab, error):
    def inject_fault(progress):
        if progress.stage == "evaluating on synthetic targets" and progress.done == 2:
            job.cancel() if error is JobCancelledError else setattr(get_simulation(small_lab), "transmission", 0.0)

    job = Job(inject_fault)
    with pytest.raises(error):
        small_lab.evaluate_and_report(targets=3, draws=1, methods=["expert"], job=job)
    assert small_lab.session.bench.is_idle and not small_lab.workspace.results.exists()


def test_dark_frame_is_retaken(small_lab, monkeypatch):
    bench, simulation = small_lab.session.bench, get_simulation(small_lab)
    capture_frame = simulation.capture_frame

    def capture_with_dropouts(*args):
        simulation.transmission = float(bench.frame_count not in (33, 40))
        return capture_frame(*args)

    monkeypatch.setattr(simulation, "capture_frame", capture_with_dropouts)
    test = small_lab.evaluate(targets=5, draws=1, methods=["expert"]).sets[0]
    assert max(trial.nrmse[0] for trial in test.trials["repeat"]) < 0.3
