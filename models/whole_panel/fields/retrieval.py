"""Phase retrieval: the field of a hologram, from frames taken with known aberrations added on the SLM.

The unknown is a complex error of the pupil field, added to the twin's. Each frame has a free gain and background.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.models.numerics.lbfgs import BatchedObjective, minimize_lbfgs_batched
from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.numerics.transforms import ArrayOrTensor, compute_intensity
from holo_lab.models.whole_panel.fields.propagator import FieldPropagator, add_phase
from holo_lab.models.whole_panel.fields.solver import create_pupil_lattice
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.shaping.transforms import GaussianBlur

_DIVERSITY_TERMS = np.array([(0, 0, 0), (1, 1, 0), (-1, -1, 0), (1, -1, 0), (0, 0, 2)])
"""The coefficients of (x², y², xy): none, two defocuses and two astigmatisms."""
_DIVERSITY_RAD = 0.5
"""The phase of x² at the rms width of the target's pupil field."""
_INTENSITY_FLOOR = 0.02
"""Of the peak. Residuals are weighted by 1 / (intensity + this), as for shot noise and read noise."""
_REGULARIZATION = 2e-3
_NOISE_THRESHOLD = 0.7
"""In standard deviations of a frame's dark noise: the intensity below which the fit adds no light to the twin's.

An intensity cannot be negative, so fitting the noise would add light to every dark point of the window.
"""
_DARK_QUANTILE = 0.25
_STEP_COUNT = 60
_ORIGIN = 0.03
"""The norm of the optimiser's initial point, by which it scales its steps, for a field of norm 1."""


@dataclass(frozen=True)
class RetrievedField:
    """The `field` on the propagator's grid, and the NRMSE of the frames that the fit leaves unexplained."""

    field: np.ndarray
    residual_nrmse: float


class PhaseRetrieval:
    """Retrieves fields near `target`, which is on the grid of `propagator`. The first frame has no aberration."""

    def __init__(self, propagator: FieldPropagator, target: np.ndarray) -> None:
        self._propagator, twin = propagator, propagator.panel.twin
        lattice, beam = create_pupil_lattice(propagator)
        y_px, x_px = lattice.y.positions, lattice.x.positions
        self._transform = propagator.create_plane_transform(y_px, x_px)
        power = compute_intensity(self._transform.apply_adjoint(target)) * (beam > 0.02 * beam.max())
        profiles = (x_px, power.sum(axis=0)), (y_px, power.sum(axis=1))
        self._centre_xy = [np.average(axis, weights=profile) for axis, profile in profiles]
        width_xy = np.sqrt([np.cov(axis, aweights=profile, ddof=0) for axis, profile in profiles])
        # The aberrations must not deflect the edge of the beam by more than the lattice can represent.
        max_cycles_xy = 1 / np.array([lattice.x.spacing_px, lattice.y.spacing_px]) - propagator.half_bandwidth_xy
        min_width_xy = np.sqrt(_DIVERSITY_RAD * np.array(twin.shape[::-1]) / (2 * np.pi * max_cycles_xy))
        self._width_xy = np.maximum(width_xy, min_width_xy)
        prior = np.sqrt(np.maximum(beam, 0) / beam.max())
        self._screens = (compute_phasor(self._compute_diversity(y_px, x_px)) * prior).astype(np.complex64)
        grid = propagator.grid
        self._norm = float(
            np.sqrt((grid.y[1] - grid.y[0]) * (grid.x[1] - grid.x[0]) * lattice.y.spacing_px * lattice.x.spacing_px)
        )
        self._blur = GaussianBlur(grid, float(np.hypot(propagator.blur_px, grid.antialiasing_sigma_px)))

    def create_holograms(self, steps: ArrayOrTensor) -> list[ArrayOrTensor]:
        """Return the holograms to measure: `steps`, and `steps` plus each aberration."""
        panel = self._propagator.panel
        phases_rad = self._compute_diversity(*map(compute_pixel_positions, panel.twin.shape))
        return [steps, *(add_phase(panel, steps, phase_rad) for phase_rad in phases_rad[1:])]

    def retrieve_field(
        self, predicted: np.ndarray, images: np.ndarray, is_valid: np.ndarray, check_cancelled: Callable[[], None]
    ) -> RetrievedField:
        """Fit the field of the first hologram. The arrays have the shape (frames, rows, columns) on the grid.

        Args:
            predicted: The twin's fields.
            images: The measured intensities, blurred by the grid's `antialiasing_sigma_px`.
            is_valid: Where `images` is usable.
            check_cancelled: Called at every evaluation of the objective.
        """
        norm = np.float32(np.linalg.norm(predicted[0]))
        predicted, images = predicted / norm, (images / norm**2).astype(np.float32)
        objective, initial = self.build_objective(predicted, images, is_valid, check_cancelled)
        variables, _ = minimize_lbfgs_batched(objective, initial, _STEP_COUNT)
        fields = self._compute_fields(predicted, variables - initial)
        residual, gains = self._fit_frames(fields, images, is_valid.astype(np.float32))
        residual_nrmse = np.linalg.norm(residual * is_valid) / np.linalg.norm(images * is_valid)
        # The gains leave the scale free. It is set to the twin's, so that the difference is an error of shape alone.
        overlap = np.vdot(fields[0], predicted[0])
        field = fields[0] * (norm * overlap / max(abs(overlap), 1e-12) / np.linalg.norm(fields[0]))
        return RetrievedField(field, float(residual_nrmse) if (gains > 0).all() else 1.0)

    def build_objective(
        self, predicted: np.ndarray, images: np.ndarray, is_valid: np.ndarray, check_cancelled: Callable[[], None]
    ) -> tuple[BatchedObjective, np.ndarray]:
        """Return the least-squares objective with its gradient, and the point (1, n) that stands for no error."""
        peaks = (images * is_valid).max(axis=(1, 2), keepdims=True)
        weight = is_valid / (np.maximum(images, 0) + _INTENSITY_FLOOR * peaks)
        weight = (weight / np.sum(weight * images**2)).astype(np.float32)
        noise = self._estimate_dark_noise(predicted, images, is_valid, weight)
        penalty_weight = 2 * _NOISE_THRESHOLD * noise * weight
        size = 2 * self._screens[0].size
        initial = np.full((1, size), _ORIGIN / np.sqrt(size), np.float32)

        def evaluate_objective(variables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            check_cancelled()
            error = (variables - initial).astype(np.float32)
            fields = self._compute_fields(predicted, error)
            residual, gains = self._fit_frames(fields, images, weight)
            change = fields - predicted
            field_gradient = 4 * fields * self._blur.apply_blur(residual * weight * gains) + 2 * penalty_weight * change
            gradient = self._norm * (self._transform.apply_adjoint(field_gradient) * self._screens.conj()).sum(axis=0)
            loss = np.sum(weight * residual**2, dtype=float) + _REGULARIZATION * np.sum(error**2, dtype=float)
            loss += np.sum(penalty_weight * compute_intensity(change), dtype=float)
            return np.array([loss]), gradient.view(np.float32).reshape(1, -1) + 2 * _REGULARIZATION * error

        return evaluate_objective, initial

    def _estimate_dark_noise(
        self, predicted: np.ndarray, images: np.ndarray, is_valid: np.ndarray, weight: np.ndarray
    ) -> np.ndarray:
        """Return the standard deviation (frames, 1, 1) of `images` about the twin, where that is darkest."""
        residuals, noise = self._fit_frames(predicted, images, weight)[0], []
        for field, residual, mask in zip(predicted, residuals, is_valid, strict=True):
            modulus = np.abs(field[mask])
            dark = residual[mask][modulus <= np.quantile(modulus, _DARK_QUANTILE)]
            noise.append(np.median(np.abs(dark - np.median(dark))) / scipy.special.ndtri(0.75))
        return np.array(noise, np.float32)[:, None, None]

    def _compute_diversity(self, y_px: np.ndarray, x_px: np.ndarray) -> np.ndarray:
        """Return the added phases (frames, y, x) in radians."""
        x = ((x_px - self._centre_xy[0]) / self._width_xy[0]).astype(np.float32)
        y = ((y_px - self._centre_xy[1]) / self._width_xy[1]).astype(np.float32)[:, None]
        return np.array([a * x**2 + b * y**2 + c * x * y for a, b, c in (_DIVERSITY_RAD * _DIVERSITY_TERMS).tolist()])

    def _compute_fields(self, predicted: np.ndarray, error: np.ndarray) -> np.ndarray:
        pupil_error = error.astype(np.float32).view(np.complex64).reshape(self._screens.shape[1:])
        return predicted + self._transform.apply_forward(self._screens * pupil_error) * self._norm

    def _fit_frames(self, fields: np.ndarray, images: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the model minus `images` with the best gain and background of each frame, and the gains."""

        def compute_mean(values: np.ndarray) -> np.ndarray:
            return np.sum(weight * values, axis=(1, 2), keepdims=True) / np.sum(weight, axis=(1, 2), keepdims=True)

        model = self._blur.apply_blur(compute_intensity(fields))
        model, images = model - compute_mean(model), images - compute_mean(images)
        gains = compute_mean(model * images) / compute_mean(model * model)
        return gains * model - images, gains
