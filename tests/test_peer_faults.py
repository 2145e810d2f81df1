"""Four ways in which other software has shown a bad result as good, or has lost a good one."""

import numpy as np
import pytest

from holo_lab import Job
from holo_lab.core.errors import InputError, JobCancelledError, OpticalSignalError
from holo_lab.core.records import Roi
from tests.support.benches import compute_twin_error, get_simulation


def run_feedback_with_fault(lab, inject_fault):
    """Return the result, and the true spread of power at the requested positions."""
    simulation, bench = get_simulation(lab), lab.session.bench
    xy = lab.calibration.geometry.readout.roi.centre_xy + 14 * (np.indices((3, 3)).reshape(2, -1).T - 1)
    xy, grab, frames = np.rint(xy), bench.camera.grab, []

    def grab_with_fault():
        frames.append(None)
        if len(frames) == 3:
            inject_fault(simulation)
        return grab()

    bench.camera.grab = grab_with_fault
    result = lab.spots(xy, feedback=4)
    image = simulation.compute_noise_free_image(result.levels, Roi.from_shape(bench.identity.sensor_shape), 1e-5)
    power = np.array([image[y - 4 : y + 5, x - 4 : x + 5].sum() for x, y in xy.astype(int)])
    return result, power.std() / power.mean()


@pytest.mark.parametrize(
    ("inject_fault", "cause"),
    [
        pytest.param(lambda simulation: setattr(simulation, "transmission", 8.0), "saturated", id="saturated 8 times"),
        pytest.param(
            lambda simulation: setattr(simulation, "pointing_offset_xy", np.array([4.8, -6.4])),
            "jump",
            id="drifted by 8 px",
        ),
    ],
)
def test_a_fault_never_makes_the_reported_spread_too_low(small_lab, inject_fault, cause):
    try:
        result, true_spread = run_feedback_with_fault(small_lab, inject_fault)
    except OpticalSignalError as error:
        assert cause in str(error)
    else:
        assert true_spread < result.measured_spread + 0.02


def test_a_blocked_beam_is_named_and_the_last_calibration_stays(small_lab):
    get_simulation(small_lab).transmission = 0
    with pytest.raises(OpticalSignalError, match="blocked"):
        small_lab.calibrate(whole_panel=False)
    assert small_lab.calibration.name == "0001"
    assert small_lab.session.bench.is_idle


def test_an_interrupted_calibration_resumes_from_its_frames_in_the_configured_roi(small_lab):
    x, y = (corner + 5 for corner in small_lab.calibration.geometry.readout.roi[:2])
    bench_file = small_lab.workspace.bench_file
    bench_file.write_text(bench_file.read_text() + f"roi_xy = [{x}, {y}]\n")
    with pytest.raises(InputError, match="roi_xy"):
        _ = small_lab.calibration
    job = Job(lambda progress: progress.values.get("frames", 0) >= 60 and job.cancel())
    with pytest.raises(JobCancelledError):
        small_lab.calibrate(job)
    small_lab.close()
    calibration = small_lab.calibrate(whole_panel=False)
    assert small_lab.session.bench.frame_count <= calibration.frame_count - 58
    assert calibration.geometry.readout.roi == (x, y, 48, 48)
    assert compute_twin_error(small_lab) < 0.04
