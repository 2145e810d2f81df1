"""Phase retrieval of the beam on every pixel, from the speckle of known random phase screens.

Blurred speckle depends on ray directions only, so a polynomial fit to it converges across tens of radians. Unblurred
speckle then gives the amplitude and the high-order phase.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy
import torch

from holo_lab.core.records import Roi
from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.numerics.polynomials import evaluate_legendre_basis
from holo_lab.models.numerics.torch_backend import minimize_lbfgs_torch
from holo_lab.models.numerics.transforms import apply_separable_transform, compute_intensity
from holo_lab.models.whole_panel.fit.regression import to_tensor
from holo_lab.models.whole_panel.frequency_grid import SpatialFrequencyGrid, compute_cell_centres, sample_image
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.twin import WholePanelTwin
from holo_lab.models.whole_panel.zernike import fit_phase

_MAX_DEGREE = 6
_TERM_DEGREES = np.add.outer(np.arange(_MAX_DEGREE + 1), np.arange(_MAX_DEGREE + 1)).ravel()
_IS_FITTED_TERM = (_TERM_DEGREES > 0) & (_TERM_DEGREES <= _MAX_DEGREE)
_FITTED_DEGREES = _TERM_DEGREES[_IS_FITTED_TERM]
_SCREEN_RMS_RAD = 2.6
_SCREEN_WAVE_COUNT = 60
_COARSE_STAGES = ((3.0, 15), (1.5, 20), (0.7, 25))
"""(blur in diffraction limits, optimiser steps), run while the residual is above `_COARSE_STAGE_RESIDUAL`."""
_COARSE_STAGE_RESIDUAL = 0.25
_MODE_THRESHOLD = 2.5
"""The power over the noise's, below which a cosine mode is set to zero."""


@dataclass(frozen=True)
class RandomPhaseScreen:
    """A smooth random phase that scatters the beam by `spread_cycles` cycles per pixel rms along each axis."""

    spread_cycles: float
    seed: int

    def compute_phase(self, y_px: np.ndarray, x_px: np.ndarray) -> np.ndarray:
        """Return the phase in radians on the grid `y_px` × `x_px` of SLM positions."""
        rng = np.random.default_rng([self.seed, 77])
        cycles = rng.standard_normal((2, _SCREEN_WAVE_COUNT)) * self.spread_cycles / _SCREEN_RMS_RAD
        along_y = compute_phasor(2 * np.pi * (np.outer(y_px, cycles[0]) + rng.random(_SCREEN_WAVE_COUNT)))
        along_x = compute_phasor(2 * np.pi * np.outer(cycles[1], x_px))
        return (along_y @ along_x).real * (_SCREEN_RMS_RAD / (_SCREEN_WAVE_COUNT / 2) ** 0.5)


class SpecklePupilFit:
    """An incremental fit of the pupil: a cosine series, times the phasor of the initial wavefront plus a polynomial.

    Args:
        initial: The twin to start from.
        half_bandwidth: How far from the origin speckle is used, in cycles per pixel.
        blur_px: The camera's Gaussian blur.
        on_step: Called at each optimiser step.
    """

    def __init__(
        self, initial: WholePanelTwin, half_bandwidth: float, blur_px: float, on_step: Callable[[], None]
    ) -> None:
        self._initial, self._on_step, shape = initial, on_step, initial.shape
        self.grid = SpatialFrequencyGrid.from_centre(initial, initial.field.origin_xy, np.full(2, half_bandwidth))
        self.sensor_xy = self.grid.compute_sensor_xy()
        counts = [min(size, max(32, round(2.8 * half_bandwidth * size))) for size in shape]
        self._y, self._x = (compute_cell_centres(size, count) for size, count in zip(shape, counts, strict=True))
        self._blur_px = float(np.hypot(self.grid.antialiasing_sigma_px, blur_px))
        self._fourier = [to_tensor(matrix) for matrix in self.grid.build_fourier_matrices(self._y, self._x)]
        unit_xy = np.stack(np.meshgrid(2 * self._x / shape[1], 2 * self._y / shape[0]), axis=-1)
        self._terms = evaluate_legendre_basis(unit_xy, _MAX_DEGREE)[..., _IS_FITTED_TERM]
        self._mode_counts = [
            int(np.clip(1.6 * half_bandwidth * size, 8, count)) for size, count in zip(shape, counts, strict=True)
        ]
        self._cosines = self._build_cosine_matrices(self._y, self._x)
        indices = np.meshgrid(self._y + (shape[0] - 1) / 2, self._x + (shape[1] - 1) / 2, indexing="ij")
        beam = scipy.ndimage.map_coordinates(initial.beam, indices, order=1)
        self._modes = self._project_onto_cosines(beam / np.sqrt(np.mean(beam**2)))
        self._polynomial = np.zeros(len(_FITTED_DEGREES))
        self._efficiency_slopes = to_tensor(np.zeros(2))
        self._screens: list[np.ndarray] = []
        self._intensities: list[np.ndarray] = []
        self._masks: list[np.ndarray] = []
        self.relative_residual = np.inf
        """The fraction of the speckle's contrast that the fit does not explain."""
        self.strehl_ratio = 0.0
        """That of the correction before the last `fit_frames`, as judged by that fit. Near 1, it has converged."""

    def compute_correction(self) -> np.ndarray:
        """Return the current smooth part of the wavefront on every SLM pixel, in radians."""
        coefficients = np.zeros(len(_IS_FITTED_TERM))
        coefficients[_IS_FITTED_TERM] = self._polynomial
        y, x = (
            np.polynomial.legendre.legvander(2 * compute_pixel_positions(size) / size, _MAX_DEGREE)
            for size in self._initial.shape
        )
        return self._initial.wavefront_rad + (y @ coefficients.reshape(_MAX_DEGREE + 1, -1) @ x.T).astype(np.float32)

    def add_frame(self, screen: RandomPhaseScreen, intensity: np.ndarray, is_valid: np.ndarray, window: Roi) -> None:
        """Add the `intensity` and the mask `is_valid` of `window`.

        The SLM must have shown `screen` minus `compute_correction()`, on the grating that steers to the grid's centre.
        """
        sigma_px = self.grid.antialiasing_sigma_px
        self._screens.append(compute_phasor(screen.compute_phase(self._y, self._x) - self._terms @ self._polynomial))
        self._intensities.append(
            sample_image(scipy.ndimage.gaussian_filter(intensity, sigma_px), window, self.sensor_xy)
        )
        eroded = scipy.ndimage.minimum_filter(is_valid, 2 * int(sigma_px) + 3, mode="constant")
        self._masks.append(sample_image(eroded.astype(np.float32), window, self.sensor_xy, 0))

    def fit_frames(self) -> None:
        """Update the pupil from all frames so far."""
        intensity, mask = (np.stack(frames, axis=1) for frames in (self._intensities, self._masks))
        intensity = intensity / np.average(intensity, weights=mask)
        data = to_tensor(np.stack(self._screens, axis=1)), to_tensor(intensity * mask), to_tensor(mask)
        previous = self._polynomial
        if self.relative_residual > _COARSE_STAGE_RESIDUAL:
            for blur_lobes, step_count in _COARSE_STAGES:
                self._run_stage(data, blur_lobes * self._initial.lobe_px, step_count, 4)
        for max_order in (12, max(self._mode_counts)):
            self._run_stage(data, 0.0, 50, max_order)
            self._refit_polynomial()
        pupil = self._evaluate_cosine_series() * compute_phasor(self._terms @ (self._polynomial - previous))
        pupil *= np.abs(pupil)  # down-weights dark regions, whose phase is noise
        self.strehl_ratio = float(np.abs(np.fft.fft2(pupil, (256, 256))).max() / np.abs(pupil).sum()) ** 2

    def build_twin(self) -> WholePanelTwin:
        """Return the initial twin with the fitted beam and wavefront. The beam's total power is unchanged."""
        along_y, along_x = self._build_cosine_matrices(*map(compute_pixel_positions, self._initial.shape))
        field = along_y @ self._denoise_modes() @ along_x
        beam = np.abs(field)
        # The offset pulls the phase to zero in dark regions, where it is noise.
        high_order_rad = np.angle(field + 0.03 * beam.max()).astype(np.float32)
        return self._initial.replace_pupil(beam, self.compute_correction() + high_order_rad)

    def _run_stage(
        self, data: tuple[torch.Tensor, torch.Tensor, torch.Tensor], blur_px: float, step_count: int, max_order: int
    ) -> None:
        """Optimise the polynomial and the cosines up to `max_order`, with model and data blurred by `blur_px`."""
        screens, intensity, mask = data
        frame_count = intensity.shape[1]
        camera_blur = [to_tensor(matrix) for matrix in self.grid.build_blur_matrices(self._blur_px)]
        stage_blur = [to_tensor(matrix) for matrix in self.grid.build_blur_matrices(blur_px)]

        def compute_amplitude(stack: torch.Tensor) -> torch.Tensor:
            blurred = apply_separable_transform(stage_blur[0], stack, stage_blur[1]) if blur_px else stack
            return torch.sqrt(blurred.clamp(min=-0.05) + 0.1)

        order = np.hypot(*np.indices(self._mode_counts))
        mode_scale, initial_modes = to_tensor((order <= max_order) / (1 + order / 6)), to_tensor(self._modes)
        roughness_weight = to_tensor(2e-2 * (order / max(self._mode_counts)) ** 2)
        along_y, along_x = map(to_tensor, self._cosines)
        blur_scale = 1 + blur_px / self._initial.lobe_px
        terms = to_tensor(self._terms * blur_scale * 2 / np.sqrt(_FITTED_DEGREES))
        phase = to_tensor(self._terms @ self._polynomial)
        grid_y, grid_x = (to_tensor(axis / axis[-1]) for axis in (self.grid.y, self.grid.x))
        pupil_y, pupil_x = (to_tensor(positions / self._initial.radius_px) for positions in (self._y, self._x))
        mode_update = to_tensor(np.zeros((*self._mode_counts, 2)))
        polynomial_update = to_tensor(np.zeros(terms.shape[-1]))
        pointing, background = to_tensor(np.zeros((2, frame_count, 1))), to_tensor(np.zeros((frame_count, 1)))
        measured, frame_power = compute_amplitude(intensity), intensity.sum(dim=(0, 2), keepdim=True)
        slopes = self._efficiency_slopes

        def compute_modes() -> torch.Tensor:
            return initial_modes + torch.view_as_complex(mode_update) * mode_scale

        def compute_residuals() -> torch.Tensor:
            pupil = along_y @ compute_modes() @ along_x
            pupil = pupil * torch.exp(1j * (phase + terms @ polynomial_update))
            field = screens * pupil[:, None]
            if not blur_px:
                tilt = 4 * (pointing - pointing.mean(dim=1, keepdim=True))
                field = field * torch.exp(1j * tilt[0] * pupil_y[:, None, None]) * torch.exp(1j * tilt[1] * pupil_x)
            predicted = compute_intensity(apply_separable_transform(self._fourier[0], field, self._fourier[1]))
            predicted = apply_separable_transform(camera_blur[0], predicted, camera_blur[1])
            predicted = predicted * (mask * torch.exp(slopes[0] * grid_y[:, None, None] + slopes[1] * grid_x))
            predicted = predicted * (frame_power / predicted.sum(dim=(0, 2), keepdim=True))
            return compute_amplitude(predicted + background * (mask - predicted)) - measured

        def compute_loss() -> torch.Tensor:
            roughness = (roughness_weight * compute_intensity(compute_modes())).sum()
            data_loss = torch.nn.functional.huber_loss(compute_residuals(), torch.zeros_like(intensity), delta=0.25)
            return 10 * (data_loss + roughness)

        parameters = [mode_update, polynomial_update, slopes, background, pointing]
        minimize_lbfgs_torch(compute_loss, parameters, step_count, self._on_step)
        contrast = ((measured - measured[mask > 0].mean()) * mask).norm()
        self.relative_residual = float(compute_residuals().norm() / contrast)
        self._modes = compute_modes().cpu().numpy()
        self._modes /= np.linalg.norm(self._modes)
        update = polynomial_update.cpu().numpy() * blur_scale * 2 / np.sqrt(_FITTED_DEGREES)
        self._polynomial = self._polynomial + update

    def _denoise_modes(self) -> np.ndarray:
        """Return the cosine series without the modes that do not stand out from the fit's noise.

        The noise is taken as the median power of the upper half of the band. If that is real structure instead,
        `fit_beam_fringes` restores it.
        """
        power, order = np.abs(self._modes) ** 2, np.hypot(*np.ix_(*(np.arange(n) / n for n in self._mode_counts)))
        noise = np.median(power[(order > 0.45) & (order < 0.9)]) / np.log(2)
        threshold = _MODE_THRESHOLD * noise
        return self._modes * (1 - threshold / np.maximum(scipy.ndimage.gaussian_filter(power, 0.8), threshold + 1e-30))

    def _refit_polynomial(self) -> None:
        """Transfer the smooth part of the cosine series' phase to the polynomial."""
        field = self._evaluate_cosine_series()
        update = fit_phase(field, self._terms, 30 / _FITTED_DEGREES**2.0, 0.02)
        field = field * compute_phasor(-self._terms @ update)
        self._polynomial = self._polynomial + update
        self._modes = self._project_onto_cosines(field * np.exp(-1j * np.angle(np.sum(field * np.abs(field)))))

    def _build_cosine_matrices(self, y_px: np.ndarray, x_px: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        along_y, along_x = (
            np.cos(np.pi * np.outer(positions / size + 0.5, np.arange(count))) * np.where(np.arange(count), 2**0.5, 1)
            for positions, size, count in zip((y_px, x_px), self._initial.shape, self._mode_counts, strict=True)
        )
        return along_y.astype(np.complex64), along_x.T.astype(np.complex64)

    def _evaluate_cosine_series(self) -> np.ndarray:
        return self._cosines[0] @ self._modes @ self._cosines[1]

    def _project_onto_cosines(self, field: np.ndarray) -> np.ndarray:
        return self._cosines[0].T @ field @ self._cosines[1].T / field.size
