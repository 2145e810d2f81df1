import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from holo_lab import Lab
from holo_lab.calibration.common.registration import register_images
from holo_lab.core.errors import BeamBlockedError, DeviceError, InputError, JobCancelledError, OpticalSignalError
from holo_lab.core.jobs import Job
from holo_lab.models.aperture.prediction import ImagePredictor
from tests.support.benches import assert_pairs_match_simulation, get_simulation, write_small_bench
from tests.support.synthetic_data import read_all_pairs


def create_job_with_action(pair_count, action):
    pending_actions = [action]
    return Job(
        lambda progress: (
            progress.stage == "acquiring"
            and progress.done == pair_count
            and pending_actions
            and pending_actions.pop()()
        )
    )


def test_cancelled_acquisition_resumes_with_the_same_pairs(small_lab):
    job = create_job_with_action(100, lambda: job.cancel())
    with pytest.raises(JobCancelledError):
        small_lab.acquire("set", 60, seed=5, job=job)
    assert len(read_all_pairs(small_lab.workspace, "set").f) == 100
    with pytest.raises(InputError, match="seed 5"):
        small_lab.acquire("set", 60, seed=6)
    assert small_lab.acquire("set", 60).pairs == 180
    assert assert_pairs_match_simulation(small_lab, "set", seed=5) == 180


KILLED_ACQUISITION_SCRIPT = """
import os, signal, sys
from holo_lab import Lab
from holo_lab.core.jobs import Job
job = Job(lambda progress: progress.done == int(sys.argv[2]) and os.kill(os.getpid(), signal.SIGKILL))
Lab(sys.argv[1]).acquire("set", 80, job=job)
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_kill_loses_no_more_than_32_frames(small_lab):
    for acquired_count in (47, 128, 190):
        process = subprocess.run(
            [sys.executable, "-c", KILLED_ACQUISITION_SCRIPT, small_lab.workspace.root, str(acquired_count)]
        )
        assert process.returncode == -signal.SIGKILL
        assert acquired_count - 32 <= len(read_all_pairs(small_lab.workspace, "set").f) <= acquired_count
    assert small_lab.acquire("set", 80).pairs == 240
    assert assert_pairs_match_simulation(small_lab, "set") == 240


def test_pause_shows_the_idle_pattern_and_keeps_all_pairs(small_lab):
    bench, job = small_lab.session.bench, create_job_with_action(20, lambda: job.pause())
    with ThreadPoolExecutor() as pool:
        future = pool.submit(small_lab.acquire, "set", 20, job=job)
        while not (future.done() or (job.paused and bench.is_idle)):
            time.sleep(0.01)
        assert 20 <= len(read_all_pairs(small_lab.workspace, "set").f) <= 21
        job.resume()
        assert future.result().pairs == 60
    assert assert_pairs_match_simulation(small_lab, "set") == 60


@pytest.mark.parametrize(
    ("change", "error", "expected_text"),
    [
        ({"transmission": 0.0}, BeamBlockedError, "blocked"),
        ({"transmission": 8.0}, OpticalSignalError, "saturated"),
        ({"pointing_offset_xy": np.array([14.0, 3.0])}, OpticalSignalError, "jumped"),
    ],
)
def test_fault_stops_acquisition_and_stores_no_invalid_pair(small_lab, change, error, expected_text):
    simulation = get_simulation(small_lab)
    with pytest.raises(error, match=expected_text):
        small_lab.acquire("set", 60, job=create_job_with_action(90, lambda: vars(simulation).update(change)))
    assert 64 <= assert_pairs_match_simulation(small_lab, "set") <= 91
    simulation.transmission = 1.0
    assert small_lab.acquire("set", 60).pairs == 180
    assert assert_pairs_match_simulation(small_lab, "set") == 180


def test_small_shift_is_compensated_and_its_block_is_retaken(small_lab, caplog):
    simulation = get_simulation(small_lab)
    small_lab.acquire(
        "set",
        60,
        job=create_job_with_action(90, lambda: vars(simulation).update(pointing_offset_xy=np.array([2.0, -3.0]))),
    )
    assert "Retaking 64 pairs from id 64" in caplog.text
    assert assert_pairs_match_simulation(small_lab, "set") == 180


def test_three_days_of_drift_are_compensated_with_under_two_percent_reference_frames(small_lab):
    simulation, calibration = get_simulation(small_lab), small_lab.calibration
    result = small_lab.acquire("set", 700, job=Job(lambda _: simulation.clock.sleep(3 * 86_400 / 2100)))
    assert np.hypot(*simulation.shift_xy) > 3
    assert result.reference_frames < 0.02 * result.frames
    batch, encoder = read_all_pairs(small_lab.workspace, "set"), calibration.geometry.encoder
    predict = ImagePredictor(calibration.twin, encoder)
    shifts = [
        register_images(batch.image[i], predict(batch.f[i]), encoder.spot_px).shift_xy for i in range(0, 2100, 21)
    ]
    assert np.hypot(*np.transpose(shifts)).max() < 0.3
    with small_lab.workspace.open_dataset("set") as dataset:
        last = dataset.read_drift_log()[-1]
    np.testing.assert_allclose([last.x_px, last.y_px], simulation.shift_xy, atol=0.2)
    assert 0.03 < np.ptp(batch.power) < 0.12


def test_dataset_is_extended_after_a_week_of_drift(small_lab):
    small_lab.acquire("set", 10)
    small_lab.close()
    with Lab(write_small_bench(small_lab.workspace.root, "age_days = 7")) as lab:
        assert np.hypot(*get_simulation(lab).shift_xy) > 7
        lab.acquire("set", 20)
        assert assert_pairs_match_simulation(lab, "set") == 60


def test_preheating_ends_when_the_spot_is_stable(small_lab):
    write_small_bench(small_lab.workspace.root, "cold = true")
    simulation = get_simulation(small_lab)
    small_lab.acquire("set", 2, preheat=True)
    assert 600 < simulation.clock.now() < 3600
    now_xy = simulation.shift_xy
    simulation.clock.sleep(300)
    assert np.hypot(*(simulation.shift_xy - now_xy)) < 0.15


@pytest.mark.parametrize(("shift_px", "retaken_count"), [(5.0, 30), (0.0, 0)])
def test_unconfirmed_pairs_are_marked_in_an_export_and_checked_on_resume(small_lab, tmp_path, shift_px, retaken_count):
    simulation, camera = get_simulation(small_lab), small_lab.session.bench.camera

    def inject_faults(progress):
        if progress.done == 70:
            simulation.pointing_offset_xy = simulation.pointing_offset_xy + np.array([shift_px, 0])
        elif progress.done == 94:
            camera.grab = None

    with pytest.raises(DeviceError):
        small_lab.acquire("set", 40, job=Job(inject_faults))
    small_lab.export("set", path := tmp_path / "set.npz")
    assert np.load(path)["confirmed"].tolist() == [True] * 64 + [False] * 30
    with small_lab.workspace.open_dataset("set") as dataset:
        assert dataset.read_usable_index()[0].tolist() == list(range(64))
    del camera.grab
    result = small_lab.acquire("set", 40)
    assert result.frames - result.reference_frames == 26 + retaken_count
    small_lab.export("set", path)
    assert np.load(path)["confirmed"].all() and assert_pairs_match_simulation(small_lab, "set") == 120
