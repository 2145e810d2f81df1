from dataclasses import replace

import numpy as np
import pytest

from holo_lab.models.gladrow2019.noisy_square import DEFAULT_NOISE_STD, NOISY_SQUARE_SETTINGS, invert_square

SHORT_SETTINGS = replace(NOISY_SQUARE_SETTINGS, epochs=8)


@pytest.mark.parametrize("forward_loss", [False, True])
@pytest.mark.parametrize("adversarial", [False, True])
def test_both_branches_are_recovered(adversarial, forward_loss):
    result = invert_square(DEFAULT_NOISE_STD, adversarial, forward_loss, SHORT_SETTINGS)
    is_separated = result.y > 0.3
    for sign in (1, -1):
        assert np.mean(np.abs(result.x - sign * np.sqrt(result.y))[is_separated] < 0.25) > 0.15


def test_forward_loss_lowers_the_error_under_noise():
    baseline, with_forward_loss = (
        invert_square(0.3, False, forward_loss, SHORT_SETTINGS) for forward_loss in (False, True)
    )
    assert with_forward_loss.error < 0.7 * baseline.error
