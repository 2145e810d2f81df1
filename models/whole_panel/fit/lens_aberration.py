"""The modes of the lens's aberration, and its refinement from wide speckle.

Probe spots leave errors of a few hundredths of a radian. That costs no peak intensity, but moves percents of power
between spots whose lobes touch.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from holo_lab.models.whole_panel.fit.regression import TERM_DEGREES
from holo_lab.models.whole_panel.fit.wide_speckle import WideSpeckle
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.twin import MONOMIAL_COUNT, WholePanelTwin

_MODE_MONOMIALS = (
    *([(0, 0, 1)], [(0, 1, 1)], [(1, 0, 1)]),
    *([(2, 0, 1), (0, 2, 1)], [(2, 0, 1), (0, 2, -1)], [(1, 1, 1)]),
    *([(3, 0, 1)], [(2, 1, 1)], [(1, 2, 1)], [(0, 3, 1)], [(4, 0, 1), (2, 2, 2), (0, 4, 1)]),
)
"""Each as (power of y, power of x, factor): piston, tilts, defocus, astigmatisms, the cubics, and spherical."""
_PRIOR_RAD = np.array([0.05, 0.03, 0.02, 0.01])
"""The prior standard deviation of a mode's correction, by its degree over the field."""
_POINTS_PER_READING = 20
"""This many grid points count as one reading, since their residuals are correlated."""
_STRIDE = 2


def compute_aberration_modes(twin: WholePanelTwin) -> np.ndarray:
    """Return phase polynomials (modes, MONOMIAL_COUNT, MONOMIAL_COUNT) of 1 rad rms: two tilts, and then the others.

    They are orthogonal over the beam, so that no higher mode shifts a spot's centroid or its mean phase.
    """
    basis = np.zeros((len(_MODE_MONOMIALS), MONOMIAL_COUNT, MONOMIAL_COUNT))
    for coefficients, monomials in zip(basis, _MODE_MONOMIALS, strict=True):
        for y_power, x_power, factor in monomials:
            coefficients[y_power, x_power] = factor
    stride = max(min(twin.shape) // 100, 1)
    beam = twin.beam[::stride, ::stride]
    values = twin.evaluate_polynomial(basis, *(compute_pixel_positions(size)[::stride] for size in twin.shape))
    weighted = (values * (beam / np.linalg.norm(beam))).reshape(len(basis), -1).astype(float)
    return np.tensordot(np.linalg.inv(np.linalg.cholesky(weighted @ weighted.T)), basis, 1)[1:]


def refine_lens_aberration(speckle: WideSpeckle, twin: WholePanelTwin, on_step: Callable[[], None]) -> WholePanelTwin:
    """Return `twin` after one Gauss–Newton step of its aberration over the field. `on_step` is called for each mode."""
    modes, fields = compute_aberration_modes(twin), speckle.predict_fields(twin)
    pupils, is_used = speckle.transform_to_pupils(fields), len(_PRIOR_RAD) > TERM_DEGREES

    def select_points(stack: np.ndarray) -> np.ndarray:
        return stack[:, ::_STRIDE, ::_STRIDE].reshape(len(stack), -1)

    def compute_derivative(mode: np.ndarray) -> np.ndarray:
        on_step()
        change = speckle.transform_to_fields(pupils * speckle.evaluate_polynomial(mode))
        return select_points(speckle.apply_blur(2 * (fields * change.conj()).imag))

    derivatives = np.array([compute_derivative(mode) for mode in modes])
    residual, weight = map(select_points, speckle.compute_residuals(fields))
    terms = twin.field.evaluate_basis(speckle.sensor_xy[::_STRIDE, ::_STRIDE].reshape(-1, 2))[:, is_used]
    variance = np.sum(weight * residual**2) / max(np.sum(weight > 0), 1) * _POINTS_PER_READING / _STRIDE**2 + 1e-12
    gradient = np.einsum("mfp,fp->mp", derivatives, weight * residual) @ terms
    mode_products = np.einsum("mfp,nfp->mnp", derivatives * weight, derivatives)
    hessian = np.tensordot(mode_products, terms[:, :, None] * terms[:, None], 1).swapaxes(1, 2)
    prior = np.tile(_PRIOR_RAD[TERM_DEGREES[is_used]], len(modes))
    normal = hessian.reshape(len(prior), -1) + np.diag(variance / prior**2)
    update = np.linalg.solve(normal, gradient.ravel()).reshape(gradient.shape)
    aberration_rad = twin.field.aberration_rad.copy()
    aberration_rad[is_used] += np.tensordot(update[2:].T, modes[2:], 1)  # spots measure the tilts, as distortion
    return replace(twin, field=replace(twin.field, aberration_rad=aberration_rad))
