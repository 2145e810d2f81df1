import numpy as np
import pytest

from holo_lab.models.aperture.encoding import compute_grid_offsets_px
from holo_lab.models.gladrow2019.expert_system import compute_expert_amplitudes, sample_expert_system


def render_spots(peaks, grid=8, size=100):
    y, x = np.indices((size, size)) - (size - 1) / 2
    offsets_px = compute_grid_offsets_px(grid, size)
    width = size / 14
    return sum(
        peak * np.exp(-((y - offsets_px[i]) ** 2 + (x - offsets_px[j]) ** 2) / width**2)
        for (i, j), peak in peaks.items()
    )


@pytest.mark.parametrize(("grid", "size"), [(8, 100), (6, 48), (12, 200)])
def test_each_spot_above_half_the_peak_sets_its_element(grid, size):
    noise = np.random.default_rng(0).normal(0, 5, (size, size))
    amplitudes = compute_expert_amplitudes(
        render_spots({(0, 4): 200, (5, 1): 150, (5, 5): 60}, grid, size) + noise, grid
    )
    assert np.argwhere(amplitudes).tolist() == [[0, 4], [5, 1]]
    assert amplitudes[5, 1] / amplitudes[0, 4] == pytest.approx(0.75, abs=0.05)


def test_samples_differ_only_in_phase_and_are_reproducible():
    target = render_spots({(1, 1): 100, (6, 5): 90})
    samples = sample_expert_system(target, 5, 1, 8)
    assert np.allclose(np.abs(samples), np.abs(samples[0]))
    assert len(set(samples[:, 1, 1])) == 5
    assert np.array_equal(samples, sample_expert_system(target, 5, 1, 8))


def test_spot_outside_the_grid_maps_to_the_nearest_element_and_a_dark_target_to_none():
    target = np.zeros((100, 100))
    assert not compute_expert_amplitudes(target, 8).any()
    target[:3, -3:] = 1
    assert np.argwhere(compute_expert_amplitudes(target, 8)).tolist() == [[0, 7]]
