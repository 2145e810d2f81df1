"""The errors of a main lobe's predicted power that follow from the hologram alone, on any bench.

The factors are maximum-likelihood fits to the light of random arrays on many simulated benches.
"""

import numpy as np

from holo_lab.models.whole_panel.traps.layout import compute_lobe_radius_px, find_merged_spots
from holo_lab.models.whole_panel.traps.wgs import SpotSolution, SpotSolver

_FAINT_POWER_RATIO = 0.2
"""A spot with less than this fraction of the brightest one's power is faint."""
_STRAY_LIGHT_ERROR_FRACTION = 0.14
"""The twin's error of a lobe's power, over its predicted fraction of other spots' light."""
_OTHER_PLANE_ERROR_FRACTION = 0.14
"""The same for spots in several planes, whatever the size of their lobes."""
_MAX_STRAY_LIGHT_FRACTION = 0.065
"""Beyond this, the error of a spot that is not faint grows no further."""
_FAINT_BOUNDARY_FRACTION = 0.3
"""The part of the stray light in a faint spot's lobe that depends on where the lobe is taken to be."""
_LOBE_RADIUS_ERROR = 0.035
"""The relative uncertainty of where a main lobe ends."""
_CENTRING_ERROR_FACTOR = 4.0
"""The gain in power, per squared offset in radii, if a close array's lobe is centred on its centroid instead."""
_SAMPLING_ERROR = 0.0018
"""The relative error of a sum over the pixels of a lobe."""
_REFERENCE_RADIUS_PX, _MAX_PIXEL_FACTOR = 4.0, 2.0
"""The errors of sampling and of stray light are for lobes of this radius, and fall with its square."""


def find_faint_spots(power: np.ndarray) -> np.ndarray:
    """Return which spots have far less `power` (n,) than the brightest. NaN is not faint."""
    return power < _FAINT_POWER_RATIO * np.max(power, initial=0, where=np.isfinite(power))


def predict_lobe_errors(solver: SpotSolver, solution: SpotSolution) -> np.ndarray:
    """Return the relative error (n,) of each power that a frame shows: from other spots' light, and from sampling."""
    (stray_light, is_faint), pixel_factor = _compute_stray_light(solver, solution), _compute_pixel_factor(solver)
    stray_light = np.minimum(stray_light, np.where(is_faint, np.inf, _MAX_STRAY_LIGHT_FRACTION))
    fraction = _OTHER_PLANE_ERROR_FRACTION if np.ptp(solver.spots.z) else _STRAY_LIGHT_ERROR_FRACTION * pixel_factor
    return np.hypot(fraction * stray_light, _SAMPLING_ERROR * pixel_factor * (solver.panel.twin.blur_px > 0))


def predict_boundary_errors(solver: SpotSolver, solution: SpotSolution) -> np.ndarray:
    """Return the relative change (n,) of each power if its lobe is taken to end a little differently."""
    psf, lobes = solver.panel.psf, solver.predict_lobes(solution)
    stray_light, is_faint = _compute_stray_light(solver, solution)
    changes = [_LOBE_RADIUS_ERROR * lobes.radius_exponent, lobes.blur_change]
    if compute_lobe_radius_px(psf, solver.spots) < 0.9 * psf.radius_px:
        is_fixed = ~find_merged_spots(psf, solver.spots) & ~lobes.shift_xy.any(axis=1)
        changes.append(_CENTRING_ERROR_FACTOR * np.sum(lobes.centroid_xy**2, axis=1) * is_fixed)
    variance = sum((change - np.average(change, weights=lobes.power + 1e-30)) ** 2 for change in changes)
    variance += (_FAINT_BOUNDARY_FRACTION * _compute_pixel_factor(solver) * stray_light * is_faint) ** 2
    return np.sqrt(variance)


def _compute_pixel_factor(solver: SpotSolver) -> float:
    return min((_REFERENCE_RADIUS_PX / solver.panel.psf.radius_px) ** 2, _MAX_PIXEL_FACTOR)


def _compute_stray_light(solver: SpotSolver, solution: SpotSolution) -> tuple[np.ndarray, np.ndarray]:
    """Return the fraction (n,) of other spots' light in each lobe beyond the median one, and which spots are faint."""
    power = solver.predict_lobes(solution).power
    log_lobe_ratio = np.log(power / solution.power)
    return np.abs(log_lobe_ratio - np.median(log_lobe_ratio)), find_faint_spots(power)
