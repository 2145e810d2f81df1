"""Conversion between complex images and their phases, in single precision."""

import numpy as np
from numpy.lib.introspect import opt_func_info

_HAS_VECTORIZED_ARCTAN2 = any(
    "baseline" not in loop["current"] for loop in opt_func_info("^arctan2$").get("arctan2", {}).values()
)
"""True only with AVX-512. Otherwise numpy's arctan2 takes longer than all other steps of encoding a hologram."""
_ARCTAN_COEFFICIENTS = (0.0208351, -0.0851330, 0.1801410, -0.3302995, 0.9998660)
"""arctan(t) / t as a polynomial in t², for |t| ≤ 1: Abramowitz and Stegun 4.4.47."""
_BLOCK_PIXEL_COUNT = 2**15
"""A block of this size fits in the processor's cache."""


def compute_phase(imaginary: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Return arctan2 of two float32 images (rows, columns), in radians, to within 2e-5."""
    if _HAS_VECTORIZED_ARCTAN2:
        return np.arctan2(imaginary, real)
    result, block_height = np.empty(real.shape, np.float32), max(1, _BLOCK_PIXEL_COUNT // real.shape[1])
    for first_row in range(0, len(real), block_height):
        rows = slice(first_row, first_row + block_height)
        x, y = np.abs(real[rows]), np.abs(imaginary[rows])
        x += 1e-37
        tangent = (x - y) / (x + y)  # of the angle from the quadrant's diagonal
        tangent_squared, angle = tangent * tangent, np.full_like(x, _ARCTAN_COEFFICIENTS[0])
        for coefficient in _ARCTAN_COEFFICIENTS[1:]:
            angle *= tangent_squared
            angle += coefficient
        angle *= tangent
        angle += np.pi / 4
        np.copysign(np.pi / 2 - np.copysign(angle, real[rows]), imaginary[rows], out=result[rows])
    return result


def compute_phasor(phase_rad: np.ndarray) -> np.ndarray:
    """Return exp(i·`phase_rad`) as complex64, many times faster than a complex exponential."""
    phase_rad = phase_rad.astype(np.float32, copy=False)
    result = np.empty(phase_rad.shape, np.complex64)
    result.real, result.imag = np.cos(phase_rad), np.sin(phase_rad)
    return result
