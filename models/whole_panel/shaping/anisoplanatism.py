"""The part of the lens's aberration that varies within a window.

With a phase error Δ(k, x) at the frequency k and the SLM position x, the far field is Σ pupil(x) · exp(iΔ − 2πi k·x).
A truncated SVD writes exp(iΔ) − 1 as Σ weight(k) · screen(x), so each term costs one transform of a coarse pupil.
"""

from functools import cached_property

import numpy as np
import scipy

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.whole_panel.frequency_grid import SpatialFrequencyGrid
from holo_lab.models.whole_panel.shaping.transforms import FourierTransform

_FREQUENCY_NODE_COUNT, _PUPIL_NODE_COUNT = 9, 17
_TOLERANCE = 0.01
"""The rms relative error of the field that the truncation may cause."""
_PUPIL_MARGIN = 1.1
"""The factor on the coarse pupil's extent, and on its sampling rate."""


class AnisoplanaticCorrection:
    """Converts far fields on `grid` from the aberration at its centre to the aberration at each of its points.

    Attributes:
        term_count: The rank of the decomposition. It is 0 where the variation is negligible.
    """

    def __init__(self, grid: SpatialFrequencyGrid) -> None:
        self._grid, twin = grid, grid.twin
        field, to_frequency = twin.field, twin.field.sensor_xy_to_frequency
        frequency_y, frequency_x = (np.linspace(axis[0], axis[-1], _FREQUENCY_NODE_COUNT) for axis in (grid.y, grid.x))
        offsets_xy = np.stack(np.meshgrid(frequency_x, frequency_y), axis=-1).reshape(-1, 2)
        coefficients = field.compute_aberration(field.frequency_to_sensor_xy(to_frequency(grid.centre_xy) + offsets_xy))
        unit = np.linspace(-0.5, 0.5, _PUPIL_NODE_COUNT)
        phase_rad = twin.evaluate_polynomial(
            coefficients - field.compute_aberration(grid.centre_xy), *(unit * size for size in twin.shape)
        ).reshape(len(offsets_xy), -1)
        power = twin.beam[np.ix_(*(np.rint((unit + 0.5) * (size - 1)).astype(int) for size in twin.shape))] ** 2
        area = np.gradient(np.r_[unit[0], unit, unit[-1]])[1:-1]
        power = (power * np.outer(area, area)).ravel()
        power /= power.sum()
        change = compute_phasor(phase_rad - (phase_rad @ power)[:, None]) - 1  # a focused spot defines zero phase
        weighted = change * np.sqrt(power)
        energies, vectors = np.linalg.eigh(weighted @ weighted.conj().T)
        weights = vectors[:, np.cumsum(energies) > _TOLERANCE**2 * len(offsets_xy)].T.astype(np.complex64)
        self.term_count = len(weights)
        self._weights = weights.reshape(-1, _FREQUENCY_NODE_COUNT, _FREQUENCY_NODE_COUNT)
        self._screens = (weights.conj() @ change).reshape(-1, _PUPIL_NODE_COUNT, _PUPIL_NODE_COUNT)

    def correct_field(self, far_field: np.ndarray, slm_centre_xy: np.ndarray) -> np.ndarray:
        """Return the corrected `far_field` (rows, columns), of a transform whose SLM is at `slm_centre_xy`."""
        if not self.term_count:
            return far_field
        grid, (y_px, x_px) = self._grid, self._positions_yx
        transform = FourierTransform(grid, y_px + slm_centre_xy[1], x_px + slm_centre_xy[0])
        cell_area = np.prod([axis[1] - axis[0] for axis in (grid.y, grid.x, y_px, x_px)])
        pupil, corrected = transform.apply_adjoint(far_field) * np.float32(cell_area), far_field.copy()
        grid_y, grid_x, pupil_y, pupil_x = self._interpolation_matrices
        for weight, screen in zip(self._weights, self._screens, strict=True):
            corrected += transform.apply_forward(pupil_y @ screen @ pupil_x.T * pupil) * (grid_y @ weight @ grid_x.T)
        return corrected

    @cached_property
    def _positions_yx(self) -> list[np.ndarray]:
        return [
            np.linspace(-0.5, 0.5, int(_PUPIL_MARGIN**2 * size * np.ptp(axis)) + 2) * _PUPIL_MARGIN * size
            for axis, size in zip((self._grid.y, self._grid.x), self._grid.twin.shape, strict=True)
        ]

    @cached_property
    def _interpolation_matrices(self) -> list[np.ndarray]:
        """From the nodes to the grid's rows and columns, and to those of the coarse pupil."""
        grid = self._grid
        frequency_axes = [(_FREQUENCY_NODE_COUNT, axis / np.ptp(axis)) for axis in (grid.y, grid.x)]
        pupil_axes = [
            (_PUPIL_NODE_COUNT, axis / size) for axis, size in zip(self._positions_yx, grid.twin.shape, strict=True)
        ]
        return [
            scipy.interpolate.make_interp_spline(np.linspace(-0.5, 0.5, count), np.eye(count))(
                unit.clip(-0.5, 0.5)
            ).astype(np.complex64)
            for count, unit in (*frequency_axes, *pupil_axes)
        ]
