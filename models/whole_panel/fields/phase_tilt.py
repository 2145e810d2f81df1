"""The tilt of a field's phase that no frame determines.

A focused spot has a flat phase about the centroid of the beam on the SLM. An error δ in the twin's centroid multiplies
the field by exp(2πi k·δ), which changes no intensity, and lowers the fidelity with the square of the field's extent.
"""

import numpy as np

from holo_lab.models.whole_panel.fields.propagator import FieldPropagator, compute_fidelity

_CENTROID_ERROR_FRACTION = 0.005
"""The allowance for the error of a calibrated beam's centroid along each axis, over the beam's rms width."""


def compute_tilted_fidelities(propagator: FieldPropagator, field: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the fidelities (3, 3) of `field` to `target`, both on the grid, for centroid errors within the allowance.

    Rows are the errors (−, 0, +) along y, and columns those along x.
    """
    grid, mask = propagator.grid, propagator.window_mask
    errors_x, errors_y = np.outer(_CENTROID_ERROR_FRACTION * propagator.panel.twin.beam_moments[1], (-1, 0, 1))
    along_y, along_x = np.exp(2j * np.pi * np.outer(errors_y, grid.y)), np.exp(2j * np.pi * np.outer(errors_x, grid.x))
    return np.array(
        [[compute_fidelity((field * y[:, None] * x)[mask], target[mask]) for x in along_x] for y in along_y]
    )
