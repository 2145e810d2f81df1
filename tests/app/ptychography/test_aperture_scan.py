import numpy as np
import pytest
from scipy import ndimage

from holo_lab.app.ptychography.aperture_scan import ScanPlan
from holo_lab.core.errors import InputError, JobCancelledError, OpticalSignalError
from holo_lab.core.jobs import Job
from holo_lab.core.storage import load_record
from holo_lab.drivers.simulated.sample_arm import SimulatedSampleArm
from tests.support import ptychograms


def create_cancelling_job(frame_index):
    job = Job(lambda progress: progress.stage == "scanning" and progress.done == frame_index and job.cancel())
    return job


def test_scan_resumes_and_recovers_the_sample_with_the_correct_phase_sign(
    service, run_fp_command, tmp_path, monkeypatch
):
    with pytest.raises(JobCancelledError):
        service.acquire("cells", 5, pixel_um=2, job=create_cancelling_job(14))
    assert "11 of its 25" in service.open("cells").notes[0]
    with pytest.raises(InputError, match="5 steps"):
        service.acquire("cells", 7)
    with monkeypatch.context() as patch, pytest.raises(OpticalSignalError, match="blocked"):
        patch.setattr("holo_lab.drivers.simulated.sample_arm._ELECTRONS_PER_S", 0)
        service.acquire("cells")
    assert service.open("cells").frames.count == 11
    assert run_fp_command("acquire", "cells") == {"simulated": True, "frames": 25}
    report = run_fp_command("reconstruct", "cells", "--out", tmp_path / "out")
    assert report["simulated"] and report["residual"] < 0.05 and not report["warnings"]

    sample, arm = np.load(tmp_path / "out" / "object.npy"), SimulatedSampleArm()
    roi = load_record(ScanPlan, tmp_path / "lab" / "ptychography" / "scans" / "cells").arm.readout.roi
    assert report["pixel_um"] * len(sample) == pytest.approx(2 * roi.width)
    sensor_px = np.indices(sample.shape) * roi.width / len(sample) + np.array([roi.y, roi.x])[:, None, None] - roi.width
    inner = (slice(len(sample) // 6, -len(sample) // 6),) * 2
    truths = (  # the grating steers the image to within half a pixel
        ndimage.map_coordinates(
            arm.sample, arm.sensor_to_sample_px(sensor_px + np.reshape(shift, (2, 1, 1)) / 2 - 0.5)
        )[inner]
        for shift in np.ndindex(3, 3)
    )
    truth = max(truths, key=lambda truth: ptychograms.compute_amplitude_psnr_db(sample[inner], truth))
    assert (
        ptychograms.compute_amplitude_psnr_db(sample[inner], truth) > 26
        and ptychograms.compute_phase_error_rad(sample[inner], truth) < 0.15
    )


@pytest.mark.parametrize("frame_count", [1, 12, 38])
def test_beam_blocked_during_arm_calibration_raises_and_stores_nothing(service, monkeypatch, frame_count):
    countdown = iter(range(frame_count, -100, -1))

    def block_beam(progress):
        if progress.stage == "measuring the arm" and next(countdown) == 1:
            monkeypatch.setattr("holo_lab.drivers.simulated.sample_arm._ELECTRONS_PER_S", 0)

    with pytest.raises(OpticalSignalError, match="blocked"):
        service.acquire("cells", 3, job=Job(block_beam))
    assert not service.scans()


def test_holography_bench_is_rejected_and_its_panel_left_idle(service, empty_lab, tmp_path):
    (tmp_path / "lab" / "bench.toml").write_text(
        '[slm]\ndriver = "tests.plugins.third_party_drivers:ThirdPartySlm"\nsettle_ms = 0\n'
        '[camera]\ndriver = "tests.plugins.third_party_drivers:ThirdPartyCamera"\nexposure_ms = 0.1'
    )
    with pytest.raises(OpticalSignalError, match="Fourier plane"):
        service.acquire("a")
    assert empty_lab.session.bench.is_idle and not service.scans()


@pytest.mark.parametrize(
    "arguments", [["../up"], ["a", "--steps", 4], ["a", "--overlap", 100], ["a", "--pixel-um", "nan"]]
)
def test_invalid_settings_store_nothing(service, run_fp_command, arguments):
    assert "cannot" in run_fp_command("acquire", *arguments, status=1) and not service.scans()
