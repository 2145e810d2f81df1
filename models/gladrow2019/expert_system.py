"""The expert system of section 3.1: one element of f for each bright region of the target."""

import numpy as np
from scipy import ndimage

from holo_lab.models.aperture.encoding import compute_grid_offsets_px

REGION_THRESHOLD_FRACTION = 0.5
_SMOOTHING_FRACTION = 0.01
"""The Gaussian's σ in ROI widths. Without smoothing, noise at a region's edge creates spurious regions."""


def compute_expert_amplitudes(target: np.ndarray, grid: int) -> np.ndarray:
    """Return |f| (grid, grid) for a square `target`: each region's peak, at the element nearest to its centroid.

    The affine map from pixels to grid indices is that of the calibration, which fits it to isolated spots.
    """
    size = len(target)
    image = ndimage.gaussian_filter(np.asarray(target, float), _SMOOTHING_FRACTION * size)
    amplitudes = np.zeros((grid, grid))
    if image.max() <= 0:
        return amplitudes
    regions, count = ndimage.label(image >= REGION_THRESHOLD_FRACTION * image.max())
    labels = np.arange(1, count + 1)
    offsets = np.array(ndimage.center_of_mass(image, regions, labels)) - (size - 1) / 2
    nearest = np.abs(offsets[..., None] - compute_grid_offsets_px(grid, size)).argmin(axis=-1)
    np.maximum.at(amplitudes, tuple(nearest.T), ndimage.maximum(image, regions, labels) / image.max())
    return amplitudes


def sample_expert_system(target: np.ndarray, count: int, seed: int, grid: int) -> np.ndarray:
    """Return (count, grid, grid) f-matrices with the amplitudes for `target` and random phases from `seed`."""
    phases = np.random.default_rng(seed).random((count, grid, grid))
    return (compute_expert_amplitudes(target, grid) * np.exp(2j * np.pi * phases)).astype(np.complex64)
