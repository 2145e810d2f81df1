"""The starting point for intensity targets in several planes."""

import numpy as np

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.whole_panel.fields.propagator import FieldPropagator
from holo_lab.models.whole_panel.shaping.transport import compute_transport_phase


def superpose_plane_pupils(
    propagator: FieldPropagator,
    intensities: np.ndarray,
    depths_waves: tuple[float, ...],
    positions_yx: tuple[np.ndarray, np.ndarray],
) -> np.ndarray:
    """Return the mean of the smooth phasors that each map the beam onto one of `intensities` (planes, rows, columns).

    The result is sampled at the SLM positions `positions_yx`.
    """
    squared_radius = np.add.outer(*(axis**2 for axis in positions_yx)) / propagator.panel.twin.radius_px**2
    phases_rad = [
        compute_transport_phase(propagator.grid, intensity, *positions_yx) + 2 * np.pi * z_waves * squared_radius
        for intensity, z_waves in zip(intensities, depths_waves, strict=True)
    ]
    return compute_phasor(np.array(phases_rad) % (2 * np.pi)).mean(axis=0)
