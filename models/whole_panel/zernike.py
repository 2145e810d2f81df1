"""Zernike polynomials, and least-squares fits of polynomials to a wrapped phase."""

from collections.abc import Mapping
from math import comb, isqrt

import numpy as np

from holo_lab.core.errors import InputError
from holo_lab.models.whole_panel.lattice import compute_pixel_positions

ZERNIKE_NAMES = (
    *("piston", "tilt_x", "tilt_y", "defocus", "astigmatism_45", "astigmatism_0", "coma_y", "coma_x", "trefoil_y"),
    *("trefoil_x", "spherical", *(f"z{noll}" for noll in range(12, 67))),
)
"""In Noll's order. Every term can also be named by its index, such as z4 for defocus."""
_FITTED_TERM_COUNT = 28
_MAX_COEFFICIENT_RAD = 1000


def get_noll_index(name: str) -> int:
    """Return the Noll index of the term `name`, such as "defocus", "z4" or "4"."""
    indices = {key: noll for noll, term in enumerate(ZERNIKE_NAMES, 1) for key in (term, f"z{noll}", str(noll))}
    if (key := name.strip().lower().replace("-", "_")) not in indices:
        raise InputError(
            f'There is no Zernike term "{name}". Use {", ".join(ZERNIKE_NAMES[1:11])}, '
            f"or a Noll index from z1 to z{len(ZERNIKE_NAMES)}."
        )
    return indices[key]


def evaluate_zernike(noll: int, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Evaluate the polynomial with index `noll` at `x`, `y`. Its rms over the unit circle is 1."""
    n = (isqrt(8 * noll - 7) - 1) // 2
    index_in_order = noll - n * (n + 1) // 2
    m = 2 * ((index_in_order + 1) // 2) - 1 if n % 2 else 2 * (index_in_order // 2)
    degree, squared_radius, azimuthal = (n - m) // 2, x**2 + y**2, (x + 1j * y) ** m
    coefficients = [(-1) ** k * comb(n - k, k) * comb(n - 2 * k, degree - k) for k in range(degree + 1)]
    radial = np.polyval(coefficients, squared_radius)
    return np.sqrt((n + 1) * (2 if m else 1)) * radial * (azimuthal.imag if m and noll % 2 else azimuthal.real)


def compute_unit_axes(shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return x (columns,) and y (rows, 1) for an SLM of this `shape`, in radii of its inscribed circle."""
    y_px, x_px = map(compute_pixel_positions, shape)
    return x_px * 2 / min(shape), y_px[:, None] * 2 / min(shape)


def compute_zernike_surface(terms_rad: Mapping[str, float], shape: tuple[int, int]) -> np.ndarray:
    """Sum the terms `terms_rad` (name to radians rms) on an SLM of this `shape`, extrapolated into its corners."""
    surface = np.zeros(shape, np.float32)
    for name, coefficient in terms_rad.items():
        if not abs(coefficient) <= _MAX_COEFFICIENT_RAD:
            raise InputError(
                f"The Zernike term {name} is {coefficient} rad. Give a number within ±{_MAX_COEFFICIENT_RAD}."
            )
        surface += coefficient * evaluate_zernike(get_noll_index(name), *compute_unit_axes(shape))
    return surface


def fit_zernike_terms(beam: np.ndarray, wavefront_rad: np.ndarray) -> dict[str, float]:
    """Fit terms up to sixth order to `wavefront_rad` over the inscribed circle, weighted by the amplitude `beam`.

    Returns each term's coefficient in radians rms, by name.
    """
    stride = max(1, min(beam.shape) // 150)
    x, y = compute_unit_axes((beam.shape[0], beam.shape[1]))
    x, y = x[::stride], y[::stride]
    pupil = (beam * np.exp(1j * wavefront_rad))[::stride, ::stride] * (x**2 + y**2 <= 1)
    terms = np.stack([evaluate_zernike(noll, x, y) for noll in range(2, _FITTED_TERM_COUNT + 1)], axis=-1)
    coefficients = fit_phase(pupil, terms, np.full(_FITTED_TERM_COUNT - 1, 3.0), 0.001)
    return dict(zip(ZERNIKE_NAMES[1:], coefficients.tolist(), strict=False))


def fit_phase(pupil: np.ndarray, terms: np.ndarray, prior_rad: np.ndarray, noise_rad: float) -> np.ndarray:
    """Fit coefficients (n,) to the phase of a complex `pupil`, without unwrapping: slopes first, then the residual.

    Args:
        pupil: The complex field, shape (rows, columns).
        terms: The basis, shape (rows, columns, n).
        prior_rad: The prior standard deviation of each coefficient.
        noise_rad: The standard error of the pupil's mean phase.
    """

    def update_estimate(
        design: np.ndarray, values: np.ndarray, weight: np.ndarray, noise: float, initial: np.ndarray
    ) -> np.ndarray:
        weighted, ridge = design.T * (weight / weight.sum()), (noise / prior_rad) ** 2
        return initial + np.linalg.solve(weighted @ design + np.diag(ridge), weighted @ values - ridge * initial)

    term_count = len(prior_rad)
    shears = np.concatenate([(pupil[1:] * pupil[:-1].conj()).ravel(), (pupil[:, 1:] * pupil[:, :-1].conj()).ravel()])
    slopes = np.concatenate([np.diff(terms, axis=axis).reshape(-1, term_count) for axis in (0, 1)])
    estimate = update_estimate(
        slopes, np.angle(shears), np.abs(shears), 4 * noise_rad / len(pupil), np.zeros(term_count)
    )
    weight, design = np.abs(pupil.ravel()) ** 2, terms.reshape(-1, term_count)
    design = design - np.average(design, axis=0, weights=weight)
    for _ in range(2):
        residual = pupil.ravel() * np.exp(-1j * (design @ estimate))
        estimate = update_estimate(design, np.angle(residual * residual.sum().conj()), weight, noise_rad, estimate)
    return estimate
