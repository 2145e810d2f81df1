"""Polynomial bases in two variables."""

import numpy as np
from numpy.polynomial import legendre


def evaluate_legendre_basis(unit_xy: np.ndarray, degree: int) -> np.ndarray:
    """Return the Legendre products (..., (degree + 1)²) at points `unit_xy` (..., 2) within ±1.

    The terms are in [degree in y, degree in x] order. Those whose total degree exceeds `degree` are zero.
    """
    is_included = np.add.outer(np.arange(degree + 1), np.arange(degree + 1)).ravel() <= degree
    return legendre.legvander2d(unit_xy[..., 1], unit_xy[..., 0], [degree, degree]) * is_included
