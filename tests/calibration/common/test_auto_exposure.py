from dataclasses import replace

import pytest

from holo_lab.calibration.common.auto_exposure import SATURATED, ExposurePolicy, run_auto_exposure, scale_exposure

POLICY = ExposurePolicy(target_fraction=0.5, min_fraction=0.48, max_fraction=0.52, fit_gamma=True, max_frame_count=10)
RANGE_S = (1e-5, 1.0)


def create_meter(full_scale_s, exposures_s, gamma=1.0):
    """Return the metering function of a camera that saturates at `full_scale_s`. Its frames are their exposures."""

    def measure_level(exposure_s):
        exposures_s.append(exposure_s)
        return exposure_s, SATURATED if exposure_s >= full_scale_s else (exposure_s / full_scale_s) ** gamma

    return measure_level


@pytest.mark.parametrize("gamma", [0.5, 1.0, 1.5])
@pytest.mark.parametrize("initial_s", [1e-5, 0.004, 1.0])
def test_loop_converges_to_closed_form_exposure(gamma, initial_s):
    result = run_auto_exposure(create_meter(0.01, [], gamma), initial_s, RANGE_S, POLICY)
    assert result.has_converged and not result.is_saturated
    assert result.frame == result.exposure_s == pytest.approx(0.01 * 0.5 ** (1 / gamma), rel=0.09)


@pytest.mark.parametrize(("full_scale_s", "expected_s", "is_saturated"), [(1e-6, 1e-5, True), (100, 1.0, False)])
def test_loop_stops_at_range_limit_without_repeating_frame(full_scale_s, expected_s, is_saturated):
    exposures_s = []
    result = run_auto_exposure(create_meter(full_scale_s, exposures_s), 0.001, RANGE_S, POLICY)
    assert (result.exposure_s, result.is_saturated, result.has_converged) == (
        expected_s,
        is_saturated,
        not is_saturated,
    )
    assert len(set(exposures_s)) == len(exposures_s)


def test_retry_limit_bounds_exposures_after_saturation():
    exposures_s = []
    policy = replace(POLICY, saturation_divisor=20, retry_limit_fraction=0.25)
    result = run_auto_exposure(create_meter(0.01, exposures_s), 0.012, RANGE_S, policy)
    assert max(exposures_s[1:]) == result.exposure_s == pytest.approx(0.003)


def test_level_independent_of_exposure_does_not_converge():
    result = run_auto_exposure(lambda exposure_s: (None, 0.45), 1e-4, RANGE_S, POLICY)
    assert not result.has_converged and not result.is_saturated


@pytest.mark.parametrize(("fraction", "expected_s"), [(SATURATED, 0.25), (0.5, 1), (0.25, 2), (0, 30), (-0.1, 30)])
def test_single_step_respects_band_and_step_limits(fraction, expected_s):
    assert scale_exposure(1.0, fraction, POLICY) == pytest.approx(expected_s)
