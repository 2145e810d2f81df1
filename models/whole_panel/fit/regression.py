"""Robust regression and tensor conversion for the whole-panel fits."""

from typing import TYPE_CHECKING

import numpy as np

from holo_lab.models.whole_panel.array_backend import to_single_precision
from holo_lab.models.whole_panel.twin import FIELD_DEGREE

if TYPE_CHECKING:
    import torch

TERM_DEGREES = np.add.outer(np.arange(FIELD_DEGREE + 1), np.arange(FIELD_DEGREE + 1)).ravel()
"""The total degree of each term of `FieldOfViewModel.evaluate_basis`."""


def to_tensor(array: np.ndarray) -> "torch.Tensor":
    """Copy `array` to the torch device, in single precision."""
    import torch  # deferred: the other functions also serve fits that need no torch

    from holo_lab.models.numerics.torch_backend import select_torch_device

    return torch.tensor(to_single_precision(array), device=select_torch_device())


def compute_robust_weights(residuals: np.ndarray) -> np.ndarray:
    """Return Cauchy weights for `residuals`, with a scale of three times their median magnitude."""
    return 1 / (1 + (residuals / (3 * np.median(np.abs(residuals)) + 1e-9)) ** 2)


def fit_field_polynomial(terms: np.ndarray, values: np.ndarray, max_degree: int = FIELD_DEGREE) -> np.ndarray:
    """Fit coefficients (terms, k) to `values` (positions, k) on the basis `terms` (positions, terms).

    The degree, up to `max_degree`, is chosen by leave-one-out cross-validation.
    """
    best, best_score = np.zeros((terms.shape[1], values.shape[1])), np.inf
    for degree in range(max_degree + 1):
        is_used = degree >= TERM_DEGREES
        if degree and is_used.sum() > 0.6 * len(values):
            break
        design, weight = terms[:, is_used], np.ones(len(values))
        for _ in range(5):
            inverse = np.linalg.solve(design.T * weight @ design + 1e-4 * np.eye(is_used.sum()), design.T * weight)
            residuals = np.linalg.norm(values - design @ inverse @ values, axis=1)
            residuals /= np.maximum(1 - np.vecdot(design, inverse.T), 0.02)
            weight = compute_robust_weights(residuals)
        if (score := np.mean(np.minimum(residuals, np.quantile(residuals, 0.9)) ** 2)) < 0.9 * best_score:
            best[is_used], best_score = inverse @ values, score
    return best
