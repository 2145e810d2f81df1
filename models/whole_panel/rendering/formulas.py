"""Per-pixel formulas that accept float32 arrays or scalars.

The numpy and the numba kernels both evaluate these, with the same IEEE operations in the same order. Their results are
therefore bit-identical, and a hologram does not depend on whether compilation had finished. Augmented assignments
spare numpy a temporary array.
"""

from typing import Any

import numpy as np

from holo_lab.models.devices.slm_response import PHASE_STEP_COUNT

STEPS_PER_RAD = np.float32(PHASE_STEP_COUNT / (2 * np.pi))
POSITIVE_OFFSET = np.float32(1024 * PHASE_STEP_COUNT)
"""A multiple of 2π, in steps, that makes every phase positive, so that integer truncation rounds down."""
STEP_MASK = np.int32(PHASE_STEP_COUNT - 1)
_TINY, _CYCLES_PER_RAD = np.array([1e-30, 1 / (2 * np.pi)], np.float32)
_QUARTER_PI, _HALF_PI = np.array([np.pi / 4, np.pi / 2], np.float32)
_ARCTANGENT = tuple(np.array([0.0208351, -0.0851330, 0.1801410, -0.3302995, 0.9998660], np.float32))
"""arctan(t) for |t| ≤ 1, to 2e-5: Abramowitz and Stegun 4.4.47."""
_SINE = tuple(np.array([32.7681517, -74.4706022, 81.365437, -41.3311193, 6.283054], np.float32))
_COSINE = tuple(np.array([45.6197651, -82.3902437, 64.6713664, -19.7309392, 0.999959], np.float32))
"""Least-squares fits of sin(2πt) and cos(2πt) for |t| ≤ 1/2, to 5e-5."""


def evaluate_polynomial(x: Any, coefficients: tuple[Any, ...]) -> Any:
    """Return the polynomial with these `coefficients`, highest first."""
    value = coefficients[0] * x
    value += coefficients[1]
    for coefficient in coefficients[2:]:
        value *= x
        value += coefficient
    return value


def compute_unwrapped_steps(real: Any, imaginary: Any, reference_rad: Any) -> Any:
    """Return arg(`real` + i·`imaginary`) + `reference_rad` in steps, plus `POSITIVE_OFFSET`."""
    x, y = np.abs(real), np.abs(imaginary)
    x += _TINY
    tangent = x - y
    x += y
    tangent /= x  # of the angle from the quadrant's diagonal
    angle = evaluate_polynomial(tangent * tangent, _ARCTANGENT)
    angle *= tangent
    angle += _QUARTER_PI
    angle = np.copysign(_HALF_PI - np.copysign(angle, real), imaginary)
    angle += reference_rad
    angle *= STEPS_PER_RAD
    angle += POSITIVE_OFFSET
    return angle


def compute_cos_sin(phase_rad: Any) -> tuple[Any, Any]:
    """Return the cosine and the sine of `phase_rad`."""
    cycles = phase_rad * _CYCLES_PER_RAD
    cycles -= np.rint(cycles)
    square = cycles * cycles
    cycles *= evaluate_polynomial(square, _SINE)
    return evaluate_polynomial(square, _COSINE), cycles


def couple_neighbours(centre: Any, near_sum: Any, far_sum: Any, weights: Any) -> Any:
    """Apply crosstalk along one axis. `weights` are those of the pixel, and of its neighbours at distances 1 and 2.

    Arrays `near_sum` and `far_sum` are overwritten.
    """
    near_sum *= weights[1]
    far_sum *= weights[2]
    near_sum += centre * weights[0]
    near_sum += far_sum
    return near_sum


def compute_normalization(real: Any, imaginary: Any, amplitude: Any) -> Any:
    """Return the factor that gives `real` + i·`imaginary` the modulus `amplitude`."""
    return amplitude / np.sqrt(real * real + imaginary * imaginary + _TINY)
