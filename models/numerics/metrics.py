"""Error metrics. Images are (..., height, width), in counts above the dark level."""

import numpy as np


def compute_nrmse(image: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return ‖image − target‖ / ‖target‖ for each image. It is 1 for a dark frame."""
    return np.linalg.norm(image - target, axis=(-2, -1)) / np.linalg.norm(target, axis=(-2, -1))


def compute_intensity_error(image: np.ndarray, target: np.ndarray, full_scale: float) -> np.ndarray:
    """Return E_I = ‖image − target‖² / Σ target of Gladrow 2019, with counts divided by `full_scale`."""
    return ((image - target) ** 2).sum(axis=(-2, -1)) / target.sum(axis=(-2, -1)) / full_scale


def fit_brightness_scale(image: np.ndarray, shape: np.ndarray) -> float:
    """Return the factor on the target `shape` that minimizes the NRMSE of `image`, or 1 if they do not overlap."""
    overlap = float(np.vdot(image, shape))
    return float(np.vdot(image, image)) / overlap if overlap > 0 else 1.0
