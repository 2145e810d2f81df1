import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from holo_lab.models.numerics import phase


@given(st.integers(1, 300), st.integers(1, 300), st.integers(-20, 20), st.integers(0, 999))
def test_polynomial_matches_arctan2_including_axes(rows, columns, exponent, seed):
    rng = np.random.default_rng(seed)
    y, x = (rng.normal(size=(2, rows, columns)) * 10.0**exponent).astype(np.float32)
    y[rng.random(y.shape) < 0.1], x[rng.random(x.shape) < 0.1] = 0, 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(phase, "_HAS_VECTORIZED_ARCTAN2", False)
        assert np.abs(phase.compute_phase(y, x) - np.arctan2(y, x)).max() < 2e-5
