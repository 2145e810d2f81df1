"""Field-dependent aberration and distortion, by phase diversity on probe spots."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import scipy
import torch

from holo_lab.core.records import Roi
from holo_lab.models.numerics.torch_backend import minimize_lbfgs_torch
from holo_lab.models.numerics.transforms import apply_separable_transform, compute_intensity
from holo_lab.models.whole_panel.fit.lens_aberration import compute_aberration_modes
from holo_lab.models.whole_panel.fit.regression import fit_field_polynomial, to_tensor
from holo_lab.models.whole_panel.frequency_grid import SpatialFrequencyGrid, compute_cell_centres, sample_image
from holo_lab.models.whole_panel.twin import FieldOfViewModel, WholePanelTwin

PATCH_LOBES = 5.5
"""The half-width of the image patch around each probe, in diffraction limits."""
_CELLS_PER_LOBE = 4.4
_DIVERSITY = ((2, 1.0), (2, -1.0), (3, 1.0), (4, -1.0), (3, -0.7))
"""(mode, radians rms). An in-focus image alone does not determine the sign of an even aberration."""


class FieldAberrationFit:
    """A fit of the lens's aberration for `twin`, whose spots have a resolution limit of `lobe_px` sensor pixels."""

    def __init__(self, twin: WholePanelTwin, lobe_px: float) -> None:
        self._twin, self._patch_lobes = twin, PATCH_LOBES * lobe_px / twin.lobe_px
        cell_count = round(_CELLS_PER_LOBE * self._patch_lobes)
        self._y, self._x = cells = [compute_cell_centres(size, min(cell_count, size)) for size in twin.shape]
        smoothed = scipy.ndimage.uniform_filter(twin.beam, [size // cell_count + 1 for size in twin.shape])
        indices = ((positions + size / 2).astype(int) for positions, size in zip(cells, twin.shape, strict=True))
        self._beam = smoothed[np.ix_(*indices)]
        self._beam /= np.linalg.norm(self._beam)
        self._modes = compute_aberration_modes(twin)
        self.diversity = np.array([rms_rad * self._modes[mode] for mode, rms_rad in _DIVERSITY])
        """The phase polynomial to add to the probes' hologram for each frame."""

    def fit_frames(
        self,
        xy: np.ndarray,
        frames: Sequence[tuple[np.ndarray, np.ndarray]],
        window: Roi,
        blur_px: float,
        on_step: Callable[[], None],
    ) -> FieldOfViewModel:
        """Return the twin's field model with the fitted aberration and distortion.

        Args:
            xy: The probes' nominal sensor positions, shape (probes, 2).
            frames: The (intensity, validity mask) of `window` for each entry of `diversity`.
            window: The part of the sensor that the frames cover.
            blur_px: The camera's Gaussian blur.
            on_step: Called at each optimiser step.
        """
        twin, field = self._twin, self._twin.field
        grid = SpatialFrequencyGrid.from_centre(twin, xy[0], self._patch_lobes / np.array(twin.shape[::-1]))
        sensor_xy = np.stack([replace(grid, centre_xy=centre).compute_sensor_xy() for centre in xy], axis=1)
        sigma_px = grid.antialiasing_sigma_px
        patches = [
            sample_image(scipy.ndimage.gaussian_filter(image, sigma_px), window, sensor_xy) for image, _ in frames
        ]
        masks = [
            sample_image(scipy.ndimage.minimum_filter(is_valid, 3, mode="constant") * 1.0, window, sensor_xy, 0)
            for _, is_valid in frames
        ]
        weight = to_tensor(np.concatenate(masks, axis=1))

        def normalize_patches(stack: torch.Tensor) -> torch.Tensor:
            """Remove each patch's own background and brightness."""
            area = weight.sum(dim=(0, 2), keepdim=True) + 1e-6
            stack = (stack - (stack * weight).sum(dim=(0, 2), keepdim=True) / area) * weight
            return stack / ((stack**2).sum(dim=(0, 2), keepdim=True) + 1e-12).sqrt()

        measured = normalize_patches(to_tensor(np.concatenate(patches, axis=1)) * weight)
        fourier = [to_tensor(matrix) for matrix in grid.build_fourier_matrices(self._y, self._x)]
        blur = [to_tensor(matrix) for matrix in grid.build_blur_matrices(float(np.hypot(sigma_px, blur_px)))]
        modes, beam = to_tensor(self._evaluate_on_cells(self._modes)), to_tensor(self._beam)
        diversity = to_tensor(self._evaluate_on_cells(self.diversity))
        coefficients = to_tensor(np.zeros((len(xy), len(modes))))

        def compute_patch_errors() -> torch.Tensor:
            phase = (diversity[:, None] + torch.tensordot(coefficients, modes, 1)).flatten(0, 1).transpose(0, 1)
            pupil = torch.complex(phase.cos(), phase.sin()) * beam[:, None]
            intensity = compute_intensity(apply_separable_transform(fourier[0], pupil, fourier[1]))
            predicted = apply_separable_transform(blur[0], intensity, blur[1])
            return ((normalize_patches(predicted) - measured) ** 2).sum(dim=(0, 2))

        minimize_lbfgs_torch(
            lambda: compute_patch_errors().sum() + 0.003 * (coefficients**2).sum(), [coefficients], 60, on_step
        )
        probe_errors = compute_patch_errors().reshape(len(frames), -1).mean(dim=0).cpu().numpy()
        is_inlier = probe_errors <= 3 * np.median(probe_errors)
        fitted, xy = coefficients.cpu().numpy()[is_inlier], xy[is_inlier]
        terms, mode_groups = field.evaluate_basis(xy), np.split(np.arange(2, len(modes)), [3, 7])
        series = np.concatenate([fit_field_polynomial(terms, fitted[:, group], 3) for group in mode_groups], axis=1)
        tilt = np.tensordot(fitted[:, :2], self._modes[:2], 1)
        shift_xy = np.column_stack([tilt[:, 0, 1], tilt[:, 1, 0]]) / (2 * np.pi * twin.radius_px) @ field.px_per_cycle.T
        return replace(
            fit_distortion(field, xy, xy + shift_xy), aberration_rad=np.tensordot(series, self._modes[2:], 1)
        )

    def _evaluate_on_cells(self, coefficients: np.ndarray) -> np.ndarray:
        return self._twin.evaluate_polynomial(coefficients, self._y, self._x)


def fit_distortion(field: FieldOfViewModel, requested_xy: np.ndarray, measured_xy: np.ndarray) -> FieldOfViewModel:
    """Refit the distortion of `field`, given that spots at `requested_xy` (n, 2) appeared at `measured_xy`."""
    offsets_xy = requested_xy + field.evaluate_basis(requested_xy) @ field.distortion - measured_xy
    return replace(field, distortion=fit_field_polynomial(field.evaluate_basis(measured_xy), offsets_xy))
