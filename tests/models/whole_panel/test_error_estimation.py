"""The separation of the light's error from the camera's, on readings that are drawn from known terms."""

import numpy as np
import pytest

from holo_lab.models.whole_panel.traps.error_estimation import ErrorVariances, ReadingAverage, estimate_errors
from holo_lab.models.whole_panel.traps.uncertainty import estimate_spread

SPOT_COUNT = 400
ONES = np.ones(SPOT_COUNT)
NO_REFERENCES = np.zeros((0, SPOT_COUNT))


def create_prior(hologram, response=0.0, photometry=0.0):
    return ErrorVariances(hologram**2 * ONES, 0 * ONES, response**2 * ONES, photometry**2 * ONES)


@pytest.mark.parametrize("actual_error", [0.003, 0.01, 0.1])
def test_frame_corrects_wrong_error_model_and_removes_noise(actual_error):
    light, noise = np.random.default_rng(0).standard_normal((2, SPOT_COUNT)) * [[actual_error], [0.005]]
    average = ReadingAverage.from_frame(light + noise + 3, 0.005 * ONES)
    estimate = estimate_errors(average, NO_REFERENCES, 0.005 * ONES, create_prior(0.01), False)
    assert estimate_spread(ONES, 0.01 * ONES) == pytest.approx(0.01, rel=0.01)
    spread = estimate_spread(np.exp(estimate.light), np.sqrt(estimate.light_variance))
    assert spread == pytest.approx(actual_error, rel=0.25)


@pytest.mark.parametrize("reference_count", [0, 2, 12])
def test_correction_lowers_the_error_by_as_much_as_it_claims(reference_count):
    rng = np.random.default_rng(1)
    response, twin = 0.03 * rng.standard_normal(SPOT_COUNT), 0.01 * rng.standard_normal((13, SPOT_COUNT))
    readings = response + twin + 0.003 * rng.standard_normal(twin.shape) + rng.standard_normal((13, 1))
    average, references = ReadingAverage.from_frame(readings[0], 0.003 * ONES), readings[1 : 1 + reference_count]
    estimate = estimate_errors(average, references, 0.003 * ONES, create_prior(0.01, 0.03), True)
    residual = np.std(twin[0] - estimate.light)
    assert residual < twin[0].std() and residual == pytest.approx(np.sqrt(estimate.light_variance.mean()), rel=0.2)


def test_uncertain_reading_changes_neither_its_spot_nor_the_others():
    is_faint = np.arange(SPOT_COUNT) < 100
    light = 0.01 * np.random.default_rng(2).standard_normal(SPOT_COUNT)
    average = ReadingAverage.from_frame(light - 0.2 * is_faint, 0.002 * ONES)
    estimate = estimate_errors(average, NO_REFERENCES, 0.002 * ONES, create_prior(0.01, 0, 0.2 * is_faint), False)
    assert np.abs(estimate.light[is_faint]).max() < 0.002 and np.std((estimate.light - light)[~is_faint]) < 0.002


def test_average_follows_a_change_beyond_the_noise():
    rng, noise = np.random.default_rng(3), 0.003 * ONES
    first, second = (
        ReadingAverage.from_frame(noise * rng.standard_normal(SPOT_COUNT) + gain, noise) for gain in (0, 1)
    )
    assert first.combine_readings(second).log_ratio.std() == pytest.approx(0.003 / 2**0.5, rel=0.1)
    changed = ReadingAverage.from_frame(0.05 * rng.standard_normal(SPOT_COUNT), noise)
    assert np.std(first.combine_readings(changed).log_ratio - changed.log_ratio) < 0.001
