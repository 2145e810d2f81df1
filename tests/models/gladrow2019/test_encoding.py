import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from holo_lab.models.aperture.sampling import PatternSampler
from holo_lab.models.gladrow2019.encoding import (
    compute_f_error,
    compute_pattern_error,
    encode_f,
    encode_image,
    get_image_side_px,
    normalize_f,
)
from holo_lab.models.gladrow2019.networks import decode_f


@given(st.integers(2, 12), st.integers(0, 999), st.floats(0.01, 100), st.floats(0, 7))
def test_encoding_and_errors_are_invariant_to_gain_and_global_phase(grid, index, gain, phase):
    f = PatternSampler.create_default(grid).sample_pattern(index)
    scaled_f = f * gain * np.exp(1j * phase)
    assert np.allclose(encode_f(scaled_f), encode_f(f), atol=1e-5)
    assert np.allclose(compute_pattern_error(scaled_f, f), 0, atol=1e-5)
    assert np.allclose(compute_f_error(scaled_f[:1], f[0]), 0, atol=1e-5)
    assert np.allclose(decode_f(torch.from_numpy(encode_f(f))), normalize_f(f), atol=0.005)


@given(st.integers(2, 32), st.integers(16, 200))
def test_encoded_image_preserves_mean_intensity(grid, size):
    image = np.random.default_rng(size).uniform(0, 200, (1, size, size))
    encoded = encode_image(image, 200, grid)
    assert encoded.shape == (1, 1, get_image_side_px(grid), get_image_side_px(grid))
    assert encoded.mean() == pytest.approx(image.mean() / 200, rel=1e-4)


def test_pattern_error_includes_only_the_phase_between_neighbors():
    adjacent, distant = np.zeros((2, 2, 8, 8), complex)
    adjacent[:, 1, 1], adjacent[:, 1, 2] = 1, [1, -1]
    distant[:, 1, 1], distant[:, 6, 6] = 1, [1, -1]
    assert compute_pattern_error(adjacent[:1], adjacent[1:]) > 1
    assert compute_pattern_error(distant[:1], distant[1:]) == 0


def test_zero_f_matrix_has_a_defined_encoding_and_error():
    empty = np.zeros((1, 4, 4), complex)
    assert not encode_f(empty).any()
    assert (compute_pattern_error(empty + 1, empty), compute_pattern_error(empty, empty + 1)) == (0, 1)


def test_f_error_is_the_squared_distance_over_the_summed_amplitudes():
    assert compute_f_error(np.array([[[1, 0], [0, 0]]]), np.array([[1, 0.5j], [0, 0]])) == pytest.approx(0.25 / 1.5)
