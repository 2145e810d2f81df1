"""The 16-bit formulas of `PixelKernels.render_switching`, for int16 arrays or scalars.

A vector instruction takes twice as many int16 values as float32 values, and phases wrap by overflow. A hologram's phase
has `CYCLE` units per 2π. The liquid crystal's has a quarter of that, which leaves room for sums and differences. The
casts keep numba from widening to 64 bits.
"""

from typing import Any

import numpy as np

from holo_lab.models.devices.slm_response import PHASE_STEP_COUNT

CYCLE = 2**16
UNITS_PER_STEP = CYCLE // PHASE_STEP_COUNT
MAX_CRYSTAL_PHASE = CYCLE // 8 - 1
"""Just below π, from the centre of the stroke."""
MAX_SUM_LENGTH = 16
"""The number of values of `compute_sine` that may be summed in 16 bits."""
_HALF_CYCLE, _QUARTER_CYCLE, _MAX_INT16, _ZERO = np.array([-CYCLE // 2, CYCLE // 4, 2**15 - 1, 0], np.int16)
_TINY, _EIGHTH, _QUARTER = np.array([1e-30, CYCLE / 8, CYCLE / 4], np.float32)
_A5, _A3, _A1 = (np.array([0.079331, -0.288679, 0.995354]) * CYCLE / (2 * np.pi)).astype(np.float32)
"""A minimax fit of arctan(t) for |t| ≤ 1, to 7e-4 rad: a ninth of a phase step."""
_SINE_AMPLITUDE, _SINE_BIAS = np.array([1137.8, -0.64], np.float32)
"""The amplitude of `compute_sine`, and its mean from rounding down."""
_SINE_LINEAR_COEFFICIENT = np.int16(14108)
"""With a parabola p of height 1, the sine is 0.775·p + 0.225·p·|p| to 0.1%. This is 4096 × 0.775 / 0.225."""


def convert_to_factors(fractions: list[float]) -> np.ndarray:
    """Return the int16 factors with which `multiply_high` multiplies by `fractions`, which are within ±0.5."""
    return np.array([min(round(fraction * 2**16), 2**15 - 1) for fraction in fractions], np.int16)


def multiply_high(a: Any, b: Any) -> Any:
    """Return `a` · `b` / 2¹⁶, rounded down."""
    return np.int16(np.int32(np.int32(a) * np.int32(b)) >> 16)


def split_phase(real: Any, imaginary: Any) -> tuple[Any, Any]:
    """Return the diagonal of the quadrant of the float32 `real` + i·`imaginary`, and the tangent of the rest."""
    x, y = np.abs(real) + _TINY, np.abs(imaginary)
    diagonal = np.copysign(_QUARTER - np.copysign(_EIGHTH, real), imaginary)
    return np.int16(np.int32(diagonal)), (y - x) / (y + x) * np.copysign(np.float32(1), real * imaginary)


def compute_arctangent(tangent: Any) -> Any:
    """Return the phase whose float32 `tangent` is within ±1."""
    square = tangent * tangent
    return np.int16(np.int32(((_A5 * square + _A3) * square + _A1) * tangent))


def convert_to_step(phase: Any) -> Any:
    """Return the index of a hologram's `phase` in a table of `PHASE_STEP_COUNT` entries."""
    return np.uint16(phase) // np.uint16(UNITS_PER_STEP)


def compute_crystal_target(phase: Any, max_phase: Any) -> Any:
    """Return the liquid crystal's settled phase for a hologram's `phase`, within a stroke of ±`max_phase`."""
    return np.minimum(np.maximum(np.int16(np.int16(phase + _HALF_CYCLE) >> 2), np.int16(-max_phase)), max_phase)


def relax_crystal_phase(phase: Any, target: Any, rise_factor: Any, fall_factor: Any) -> Any:
    """Return `phase` after its distance from `target` has decayed. The factors are for half of each decay."""
    residual = np.int16(2 * np.int16(phase - target))
    above, below = np.maximum(residual, _ZERO), np.maximum(np.int16(-residual), _ZERO)
    return np.int16(target + multiply_high(above, fall_factor) - multiply_high(below, rise_factor))


def couple_crystal_phase(centre: Any, near_sum: Any, far_sum: Any, loss: Any, near: Any, far: Any) -> Any:
    """Apply crosstalk along one axis. `near` and `far` are the factors at distances 1 and 2, and `loss` their sum."""
    gain = multiply_high(np.int16(near_sum), near) + multiply_high(np.int16(far_sum), far)
    return np.int16(centre + gain - multiply_high(np.int16(centre + centre), loss))


def compute_relative_phase(crystal_phase: Any, reference: Any) -> Any:
    """Return `crystal_phase` less `reference`, in a hologram's units."""
    return np.int16(4 * crystal_phase + _HALF_CYCLE - reference)


def compute_sine(phase: Any) -> Any:
    """Return `_SINE_AMPLITUDE` times the sine of `phase`."""
    parabola = multiply_high(phase, np.int16(_MAX_INT16 - np.abs(phase)))
    return multiply_high(parabola, np.int16(np.abs(parabola) + _SINE_LINEAR_COEFFICIENT))


def compute_cosine(phase: Any) -> Any:
    """Return `_SINE_AMPLITUDE` times the cosine of `phase`."""
    return compute_sine(np.int16(phase + _QUARTER_CYCLE))


def scale_sine_sum(total: Any, count: int, amplitude: Any) -> Any:
    """Convert the float32 `total` of `count` values of `compute_sine` to a sum of sines of this `amplitude`."""
    return (total - _SINE_BIAS * np.float32(count)) * (amplitude * (np.float32(1) / _SINE_AMPLITUDE))
