"""The operators of a window, against their dense definitions, on both sides of the size at which they use FFTs."""

import numpy as np
import pytest

from holo_lab.core.records import Roi
from holo_lab.models.whole_panel.array_backend import ArrayBackend
from holo_lab.models.whole_panel.fit.initial_twin import create_nominal_twin
from holo_lab.models.whole_panel.frequency_grid import SpatialFrequencyGrid
from holo_lab.models.whole_panel.lattice import PanelLattice, compute_pixel_positions
from holo_lab.models.whole_panel.shaping.transforms import FourierTransform, GaussianBlur, LatticeResampler
from holo_lab.models.whole_panel.twin import FieldOfViewModel

SHAPE = 420, 500
FIELD = FieldOfViewModel.create_ideal(np.zeros(2), np.zeros(2), 1000 * np.eye(2), Roi(-500, -500, 1000, 1000))
TWIN = create_nominal_twin(SHAPE, 8, FIELD)
HALF_BANDWIDTHS_XY = [(0.02, 0.03), (0.3, 0.02), (0.02, 0.3), (0.2, 0.25)]


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("half_bandwidth_xy", HALF_BANDWIDTHS_XY)
def test_fourier_transform_and_adjoint_match_the_direct_sum(half_bandwidth_xy):
    grid, rng = (
        SpatialFrequencyGrid.from_centre(TWIN, np.zeros(2), np.array(half_bandwidth_xy)),
        np.random.default_rng(0),
    )
    y_px, x_px = (1.19 * compute_pixel_positions(size) + 17.3 for size in SHAPE)
    factor_y, factor_x = (np.exp(6j * rng.random(size)) for size in SHAPE)
    left = np.exp(-2j * np.pi * np.outer(grid.y, y_px)) * factor_y
    right = (np.exp(-2j * np.pi * np.outer(grid.x, x_px)) * factor_x).T
    transform = FourierTransform(grid, y_px, x_px, factors_yx=(factor_y, factor_x))
    field, far_field = (np.exp(6j * rng.random((2, *shape))).astype(np.complex64) for shape in (SHAPE, grid.shape))
    assert compute_relative_error(transform.apply_forward(field), left @ field @ right) < 1e-5
    expected = left.conj().T @ far_field @ right.conj().T
    assert compute_relative_error(transform.apply_adjoint(far_field), expected) < 1e-5


@pytest.mark.parametrize("half_bandwidth_xy", HALF_BANDWIDTHS_XY)
def test_blur_widens_a_gaussian_in_quadrature_and_is_self_adjoint(half_bandwidth_xy):
    grid = SpatialFrequencyGrid.from_centre(TWIN, np.zeros(2), np.array(half_bandwidth_xy))
    squared_radius, apply_blur = np.sum(grid.compute_sensor_xy() ** 2, axis=-1), GaussianBlur(grid, 1.5).apply_blur
    narrow, wide = (np.exp(-squared_radius / (2 * variance)) / variance for variance in (4, 4 + 1.5**2))
    assert compute_relative_error(apply_blur(narrow.astype(np.float32)), wide) < 1e-3
    first, second = np.random.default_rng(0).random((2, *grid.shape))
    assert np.vdot(apply_blur(first), second) == pytest.approx(np.vdot(first, apply_blur(second)), rel=1e-6)


@pytest.mark.parametrize("spacing_px", [1.0, 8.0])
def test_resampler_interpolates_a_wave_and_has_its_transpose_as_adjoint(spacing_px):
    source, destination = (PanelLattice(SHAPE, (factor * spacing_px,) * 2, ArrayBackend()) for factor in (1.7, 1))
    resampler = LatticeResampler(source, destination, ArrayBackend())
    coarse, fine = (
        np.cos(np.add.outer(0.02 * lattice.y.positions, 0.03 * lattice.x.positions), dtype=np.float32)
        for lattice in (source, destination)
    )
    assert compute_relative_error(resampler.apply_forward(coarse)[5:-5, 5:-5], fine[5:-5, 5:-5]) < 0.005
    expected = np.vdot(resampler.apply_forward(coarse), fine)
    assert np.vdot(coarse, resampler.apply_adjoint(fine)) == pytest.approx(expected, rel=1e-3)
