"""Cameras whose exposure is quantized."""

import math

import numpy as np
import pytest

from holo_lab.calibration.common.exposure import find_exposure
from holo_lab.calibration.common.exposure_step import estimate_exposure_step, measure_exposure_step
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.core.errors import DeviceError
from holo_lab.core.jobs import Job
from holo_lab.core.settings import BenchSettings
from holo_lab.drivers.bench import Bench
from holo_lab.drivers.simulated.devices import SimulatedCamera, SimulatedSlm
from holo_lab.drivers.simulated.effects import quantize_exposure
from tests.drivers.test_simulated import create_grating, create_small_simulation, get_spot_window


def create_bench(**options):
    simulation = create_small_simulation(**options)
    return Bench(SimulatedSlm(simulation), SimulatedCamera(simulation), BenchSettings()), simulation


@pytest.mark.parametrize("reports_exposure", [True, False])
@pytest.mark.parametrize(("seed", "step_us"), [(0, 35), (1, 20), (2, 35)])  # rounded down, to the nearest, and up
def test_rounded_exposures_are_applied_and_auto_exposure_converges(seed, step_us, reports_exposure):
    bench, simulation = create_bench(
        seed=seed, exposure_step_us=step_us, reports_exposure=reports_exposure, power_scale=3
    )
    capture, cycles_xy = ResumableCapture(bench, Job()), np.array([0.08, 0.05])
    levels, window = create_grating(simulation, cycles_xy), get_spot_window(simulation, cycles_xy)
    full_scale_s = 255e-6 / simulation.compute_noise_free_image(levels, window, 1e-6).max()
    bench.exposure_step_s = measure_exposure_step(capture, levels, window, full_scale_s, 255)
    assert (capture.frame_count == 0) == reports_exposure
    for requested_s in np.geomspace(1e-5, 1e-2, 40):
        exposure_s = bench.round_exposure(requested_s)
        assert quantize_exposure(exposure_s, simulation.options) == pytest.approx(exposure_s, rel=0.04)
        assert requested_s - 1.1e-6 * step_us < exposure_s <= 1.03 * max(requested_s, 1.02e-6 * step_us)
        assert bench.round_exposure(exposure_s) == pytest.approx(exposure_s)
    exposure_s, _ = find_exposure(capture, levels, window, full_scale_s / 3, 255, 0.75, tolerance=0.01)
    assert 0.7 * full_scale_s - 1e-6 * step_us < exposure_s < 0.85 * full_scale_s


@pytest.mark.parametrize("gamma", [0.7, 1.0])
def test_continuous_exposure_is_recognized_in_a_few_frames(gamma):
    rng, requests_s = np.random.default_rng(0), []

    def measure_signal(exposure_s):
        requests_s.append(exposure_s)
        return exposure_s**gamma * rng.normal(1, 0.005)

    assert estimate_exposure_step(measure_signal, 4e-5, 4e-4) == 0 and len(requests_s) <= 5


@pytest.mark.parametrize(
    "measure_signal", [lambda s: 100.0, lambda s: None, lambda s: 0.0, lambda s: 2 + math.sin(1e6 * s)]
)
def test_signal_that_does_not_follow_the_exposure_gives_no_step(measure_signal):
    assert estimate_exposure_step(measure_signal, 4e-5, 4e-4) == 0


def test_exposure_reported_in_other_units_is_rejected():
    bench, _ = create_bench()
    bench.camera.get_exposure = lambda: 2.0
    with pytest.raises(DeviceError, match=r"2 s after a request for 0\.002 s"):
        bench.round_exposure(0.002)
