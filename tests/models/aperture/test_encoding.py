import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from holo_lab.models.aperture.encoding import compute_plane_waves, compute_superposition_phase
from holo_lab.models.aperture.sampling import PatternSampler, sample_gaussian_mixtures
from holo_lab.models.numerics.metrics import compute_intensity_error, compute_nrmse


@given(st.integers(2, 16), st.integers(8, 60), st.floats(1e-6, 1e6), st.floats(-7, 7), st.integers(0, 999))
def test_phase_is_invariant_to_gain_and_shifts_with_global_phase(grid, aperture_px, gain, phase_rad, seed):
    waves = compute_plane_waves(np.random.default_rng(seed).uniform(-0.2, 0.2, (grid**2, 2)), aperture_px)
    f = PatternSampler.create_default(grid, seed).sample_pattern(0)[0]
    change = np.exp(
        1j
        * (
            compute_superposition_phase(f * gain * np.exp(1j * phase_rad), waves)
            - compute_superposition_phase(f, waves)
            - phase_rad
        )
    )
    assert abs(change.mean() - 1) < 1e-3


def test_single_element_gives_blazed_grating():
    phase = compute_superposition_phase(
        np.array([0, 2j]), compute_plane_waves(np.array([[0.3, 0.3], [0.125, -0.25]]), 16)
    )
    far_field = np.abs(np.fft.fft2(np.exp(1j * phase))) / 16**2
    assert far_field[-4, 2] == pytest.approx(1, abs=1e-5)


def test_sampler_averages_four_elements_and_resamples_only_phases():
    patterns = np.array([PatternSampler.create_default(8, 3).sample_pattern(index) for index in range(1500)])
    element_counts = np.count_nonzero(patterns[:, 0], axis=(1, 2))
    assert element_counts.min() >= 1
    assert element_counts.mean() == pytest.approx(4, abs=0.2)
    np.testing.assert_allclose(np.abs(patterns[:, 1]), np.abs(patterns[:, 2]), atol=1e-6)
    assert not np.allclose(patterns[:, 1], patterns[:, 2])
    np.testing.assert_array_equal(patterns[7], PatternSampler.create_default(8, 3).sample_pattern(7))


def test_error_metrics_of_dark_frame():
    target = sample_gaussian_mixtures(1, 100, 255, np.random.default_rng(0))[0]
    assert compute_nrmse(0 * target, target) == pytest.approx(1)
    assert compute_intensity_error(np.zeros((4, 4)), np.full((4, 4), 51.0), 255) == pytest.approx(0.2)
