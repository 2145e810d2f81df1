"""The inverse problem: the loss between an f-matrix's intensity and a target, and its gradient."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from holo_lab.models.aperture.encoding import HologramEncoder, compute_grid_offsets_px
from holo_lab.models.aperture.grids import ImageGrid, PupilGrid
from holo_lab.models.aperture.propagation import AperturePropagator
from holo_lab.models.aperture.twin import ApertureTwin
from holo_lab.models.devices.camera import CameraModel
from holo_lab.models.numerics.transforms import ArrayOrTensor, apply_separable_transform

BRIGHTNESS_WEIGHT = 0.02
"""For a `shape_only` target, 10% more intensity offsets 0.002 of squared NRMSE."""
_MODE_REGULARIZATION = 0.15


@dataclass(frozen=True)
class WeightedTarget:
    """Targets on the image grid, as stacks (nodes, n or 1, nodes).

    Attributes:
        intensity: In full scales of a linear camera, at the calibration's power.
        weight: Normalized so that the loss is a squared NRMSE in camera counts.
        shape_only: Whether the brightness is free.
    """

    intensity: ArrayOrTensor
    weight: ArrayOrTensor
    shape_only: bool = False


def create_weighted_target(
    camera: CameraModel, image_grid: ImageGrid, targets: np.ndarray, relative_power: float, shape_only: bool
) -> WeightedTarget:
    """Invert the camera model for `targets` (n, roi_px, roi_px) in counts, at `relative_power`."""
    gain = image_grid.downsample_pixels(camera.gain_map)
    counts = image_grid.downsample_pixels((targets - camera.background) / camera.gain_map)
    extrapolation = np.maximum(counts - camera.counts[-1], 0) / camera.slope[-1]
    intensity = np.interp(counts, camera.counts, camera.intensity) + extrapolation
    # The slope of a non-linear response near black does not represent the errors there, so it is taken higher up.
    slope_intensity = np.maximum(intensity, 0.15 * intensity.max(axis=(1, 2), keepdims=True))
    slope = np.interp(slope_intensity, camera.intensity, camera.slope)
    weight = image_grid.area_px * (slope * gain * relative_power) ** 2
    intensity /= relative_power
    weight /= (weight * intensity**2).sum(axis=(1, 2), keepdims=True) + 1e-12
    intensity, weight = (np.ascontiguousarray(array.transpose(1, 0, 2), np.float32) for array in (intensity, weight))
    return WeightedTarget(intensity, weight, shape_only)


class ModeBasis:
    """Preconditioned coordinates for f-matrices.

    The grid is finer than the diffraction limit, so adjacent elements are nearly degenerate and a descent on f itself
    converges slowly. A point is a real vector: the real and imaginary parts of (mode_count, mode_count) mode weights.
    """

    def __init__(self, encoder: HologramEncoder) -> None:
        offsets = compute_grid_offsets_px(encoder.grid, encoder.roi_px)
        eigenvalues, vectors = np.linalg.eigh(np.sinc(np.subtract.outer(offsets, offsets) / encoder.spot_px))
        is_retained = eigenvalues > (_MODE_REGULARIZATION / 60) ** 2
        scale = np.sqrt(eigenvalues[is_retained] + _MODE_REGULARIZATION**2)
        self.basis = (vectors[:, is_retained] / scale).astype(np.float32)
        self._inverse = np.linalg.pinv(self.basis)
        self.mode_count = int(is_retained.sum())

    def to_f_matrices(self, points: np.ndarray) -> np.ndarray:
        """Return the f-matrices (n, grid, grid) of `points` (n, size), each scaled to a largest modulus of 1."""
        f = self.basis @ self._view_as_weights(points) @ self.basis.T
        return f / np.abs(f).max(axis=(1, 2), keepdims=True)

    def to_weight_stack(self, points: np.ndarray) -> np.ndarray:
        """Return `points` (n, size) as a stack (mode_count, n, mode_count) of complex mode weights."""
        return np.ascontiguousarray(self._view_as_weights(points).transpose(1, 0, 2))

    def to_points(self, f: np.ndarray) -> np.ndarray:
        """Return the unit points (n, size) of the f-matrices `f` (n, grid, grid)."""
        points = (self._inverse @ f @ self._inverse.T).astype(np.complex64).reshape(len(f), -1).view(np.float32)
        return points / np.linalg.norm(points, axis=1, keepdims=True)

    def _view_as_weights(self, points: np.ndarray) -> np.ndarray:
        return points.view(np.complex64).reshape(-1, self.mode_count, self.mode_count)


@dataclass(frozen=True)
class InverseProblem:
    """Eq. 1 and the twin's propagator on one pupil grid, in numpy or torch. `weights` are stacks of mode weights."""

    propagator: AperturePropagator
    waves_y: ArrayOrTensor
    waves_x: ArrayOrTensor

    @classmethod
    def from_twin(
        cls, twin: ApertureTwin, encoder: HologramEncoder, modes: ModeBasis, image_grid: ImageGrid, alias_period: float
    ) -> Self:
        """Return the problem on the pupil grid whose aliases are `alias_period` ROI widths apart."""
        pupil_grid = PupilGrid.from_encoder(encoder, alias_period)
        along_v, along_u = pupil_grid.compute_plane_waves(compute_grid_offsets_px(encoder.grid, encoder.roi_px))
        propagator = twin.create_propagator(encoder, pupil_grid, image_grid)
        return cls(propagator, along_v @ modes.basis, (along_u @ modes.basis).T.copy())

    def convert_arrays(self, convert: Callable[[np.ndarray], ArrayOrTensor]) -> Self:
        """Return a copy with `convert` applied to every array."""
        arrays = {name: convert(array) for name, array in vars(self.propagator).items() if array is not None}
        return type(self)(replace(self.propagator, **arrays), convert(self.waves_y), convert(self.waves_x))

    def compute_intensity(self, weights: ArrayOrTensor) -> ArrayOrTensor:
        """Return the intensities (nodes, n, nodes)."""
        return self._run_forward(weights)[-1]

    def compute_loss_and_gradient(
        self, weights: ArrayOrTensor, target: WeightedTarget
    ) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Return the losses (n,), and their gradients (real + i·imaginary) in the shape of `weights`."""
        phasor, inverse_modulus, far_field, intensity = self._run_forward(weights)
        if target.shape_only:
            overlap = abs(_sum_matrices(target.weight * target.intensity * intensity)) + 1e-9
            energy = _sum_matrices(target.weight * intensity**2) + 1e-12
            # A small exponent approximates the logarithm, for which numpy and torch have no common method.
            reward = overlap**0.01
            loss = 1 - overlap**2 / energy - 100 * BRIGHTNESS_WEIGHT * (reward - 1)
            target_factor = 2 * overlap / energy + BRIGHTNESS_WEIGHT * reward / overlap
            intensity_gradient = target.weight * (
                (2 * (overlap / energy) ** 2)[:, None] * intensity - target_factor[:, None] * target.intensity
            )
        else:
            residual = intensity - target.intensity
            weighted_residual = target.weight * residual
            loss, intensity_gradient = _sum_matrices(weighted_residual * residual), 2 * weighted_residual
        phase_gradient = (self.propagator.apply_adjoint(far_field, intensity_gradient) * phasor.conj()).imag
        field_gradient = phasor * (phase_gradient * inverse_modulus)
        return loss, 1j * apply_separable_transform(self.waves_y.conj().T, field_gradient, self.waves_x.conj().T)

    def compute_phasor(self, weights: ArrayOrTensor) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Return exp(i·Eq. 1) on the pupil grid, and the reciprocal modulus of the sum of waves."""
        field = apply_separable_transform(self.waves_y, weights, self.waves_x)
        # The small constant keeps the gradient finite at a vortex.
        inverse_modulus = 1 / (abs(field) + 1e-4)
        return field * inverse_modulus, inverse_modulus

    def _run_forward(self, weights: ArrayOrTensor) -> tuple[ArrayOrTensor, ...]:
        phasor, inverse_modulus = self.compute_phasor(weights)
        far_field = self.propagator.compute_far_field(phasor)
        return phasor, inverse_modulus, far_field, self.propagator.compute_blurred_intensity(far_field)


def _sum_matrices(stack: ArrayOrTensor) -> ArrayOrTensor:
    return stack.sum(0).sum(-1)
