from types import SimpleNamespace

import numpy as np
import pytest

from holo_lab.calibration.geometry.settle_time import measure_settle_time
from holo_lab.core.errors import OpticalSignalError


def create_mock_bench(tau_s, jitter_px, rng):
    """Mock a transition between two spots. The first two frames are identical, as they can be by chance."""
    y, x = np.mgrid[:40, :40]
    shifts, power_errors = iter([np.zeros(2)] * 2), iter([0, 0])

    def capture_frame(window, exposure_s, delay_s):
        remaining, (dx, dy) = np.exp(-delay_s / tau_s), next(shifts, jitter_px * rng.standard_normal(2))
        new, old = (np.exp(-((x - centre_x - dx) ** 2 + (y - 20 - dy) ** 2) / 30) for centre_x in (14, 28))
        return (
            200
            * (1 + next(power_errors, jitter_px / 10 * rng.standard_normal()))
            * ((1 - remaining) * new + remaining * old)
        )

    return SimpleNamespace(
        capture_frame=capture_frame, show_levels=lambda levels: None, clock=SimpleNamespace(sleep=lambda s: None)
    )


@pytest.mark.parametrize("seed", range(20))
def test_jitter_does_not_inflate_settle_time(seed):
    assert (
        0.08
        < measure_settle_time(create_mock_bench(0.025, 0.3, np.random.default_rng(seed)), None, None, None, 0.0)
        < 0.4
    )


def test_slm_slower_than_longest_delay_raises():
    with pytest.raises(OpticalSignalError, match="still changing"):
        measure_settle_time(create_mock_bench(0.5, 0.0, np.random.default_rng(0)), None, None, None, 0.0)
