"""Frames of speckle that covers a wide field, and their residuals against any twin.

Each of its thousands of grains interferes with stray copies of the others, so small errors of the beam and the lens
show in the residual's correlations, whatever the camera's pixel response.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.core.records import Roi
from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.fit.regression import compute_robust_weights
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.frequency_grid import SpatialFrequencyGrid, sample_image
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.twin import WholePanelTwin

_MAX_HALF_BANDWIDTH_CYCLES, _MAX_HALF_BANDWIDTH_LOBES = 0.15, 80
_LENS_NODE_COUNT = 4
"""The lens's aberration is interpolated between this many nodes along each axis."""
_NOISE_WINDOW_LOBES = 8
"""The residual's variance is estimated over squares of this side."""


@dataclass(frozen=True)
class _SpeckleFrame:
    """The hologram `steps`, and the measured `intensity` over the efficiency's envelope, on the frequency grid."""

    steps: ArrayOrTensor
    intensity: np.ndarray
    is_valid: np.ndarray


class WideSpeckle:
    """Speckle on a frequency grid near the field's origin. Stacks have the shape (frames, rows, columns) of `grid`.

    Attributes:
        panel: The forward model from which the holograms are computed.
        sensor_xy: The sensor position of each grid point, (rows, columns, 2).
        padded_shape: The grid's shape with padding, so that offsets do not alias.
        cell_cycles: The grid's spacing (y, x), in cycles per pixel.
        pupil_yx: The SLM positions of the padded grid's inverse transform.
    """

    def __init__(self, panel: SlmForwardModel) -> None:
        self.panel, twin = panel, panel.twin
        half_bandwidth = min(_MAX_HALF_BANDWIDTH_CYCLES, _MAX_HALF_BANDWIDTH_LOBES / twin.beam.size**0.5)
        extent, half_size_xy = twin.field.extent, half_bandwidth * np.linalg.norm(twin.field.px_per_cycle, axis=1)
        margin_xy = np.maximum(np.array(extent[2:]) / 2 - half_size_xy, 0)
        centre_xy = np.clip(twin.field.origin_xy, extent.centre_xy - margin_xy, extent.centre_xy + margin_xy)
        self.grid = grid = SpatialFrequencyGrid.from_centre(twin, centre_xy, np.full(2, half_bandwidth))
        self.sensor_xy = grid.compute_sensor_xy()
        self.padded_shape = tuple(scipy.fft.next_fast_len(2 * size) for size in grid.shape)
        self.cell_cycles = np.array([axis[1] - axis[0] for axis in (grid.y, grid.x)])
        self.pupil_yx = [scipy.fft.fftfreq(*pair) for pair in zip(self.padded_shape, self.cell_cycles, strict=True)]
        self._envelope = twin.field.compute_envelope(self.sensor_xy).astype(np.float32)
        self._fourier = grid.build_fourier_matrices(*map(compute_pixel_positions, twin.shape))
        self._blur = grid.build_blur_matrices(float(np.hypot(grid.antialiasing_sigma_px, twin.blur_px)))
        self._reference_phase = panel.compute_reference_phase(twin.compute_focus_coefficients(centre_xy))
        self._frames: list[_SpeckleFrame] = []

    @property
    def is_valid(self) -> np.ndarray:
        """The stack of the points that were measured. It is empty if no frame has any."""
        return np.array([frame.is_valid for frame in self._frames], bool)

    def predict_peak_intensity(self, is_lit: np.ndarray) -> float:
        """Return about the 99th percentile of the intensity of speckle on the grid points that are `is_lit`."""
        return 3.5 * self.panel.psf.total_power / (is_lit.sum() * self.grid.cell_area_px)

    def create_hologram(self, is_lit: np.ndarray, rng: np.random.Generator) -> ArrayOrTensor:
        """Return the steps of speckle on the grid points that are `is_lit`."""
        spectrum = compute_phasor(2 * np.pi * rng.random(is_lit.shape)) * is_lit
        phase = np.angle(self._fourier[0].conj().T @ spectrum @ self._fourier[1].conj().T)
        return self.panel.quantize_phase(self._reference_phase + self.panel.backend.to_device(phase))

    def add_frame(self, steps: ArrayOrTensor, intensity: np.ndarray, is_valid: np.ndarray, window: Roi) -> None:
        """Add the `intensity` and the mask `is_valid` of `window`, captured with the hologram `steps`."""
        sigma_px = self.grid.antialiasing_sigma_px
        eroded = scipy.ndimage.minimum_filter(is_valid, 2 * int(sigma_px) + 3, mode="constant")
        is_sampled = sample_image(eroded.astype(np.float32), window, self.sensor_xy, 0) > 0
        is_sampled[[0, -1]] = is_sampled[:, [0, -1]] = False
        if is_sampled.any():
            sampled = sample_image(scipy.ndimage.gaussian_filter(intensity, sigma_px), window, self.sensor_xy)
            self._frames.append(_SpeckleFrame(steps, sampled / self._envelope, is_sampled))

    def predict_fields(self, twin: WholePanelTwin) -> np.ndarray:
        """Return the stack of the far fields of `twin`, each with a mean intensity of about 1 over its valid points."""
        panel, backend, fields = self.panel, self.panel.backend, []
        reference_phase = self._reference_phase + backend.to_device(panel.twin.wavefront_rad - twin.wavefront_rad)
        for frame in self._frames:
            parts = panel.compute_field(frame.steps, reference_phase, backend.to_device(twin.beam), twin)
            real, imaginary = map(backend.to_numpy, parts)
            field = self._fourier[0] @ (real + 1j * imaginary) @ self._fourier[1]
            fields.append(field / np.sqrt(np.mean(np.abs(field[frame.is_valid]) ** 2)))
        return self._apply_lens_aberration(np.array(fields), twin)

    def transform_to_pupils(self, fields: np.ndarray) -> np.ndarray:
        """Return the fields at `pupil_yx` that give the far `fields`."""
        return scipy.fft.ifft2(fields, self.padded_shape)

    def transform_to_fields(self, pupils: np.ndarray) -> np.ndarray:
        """Invert `transform_to_pupils`."""
        row_count, column_count = self.grid.shape
        return scipy.fft.fft(scipy.fft.fft(pupils)[..., :column_count], axis=-2)[..., :row_count, :]

    def evaluate_polynomial(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the phase polynomial with `coefficients` at `pupil_yx`. It is constant beyond the SLM's edges."""
        twin = self.panel.twin
        y_px, x_px = (np.clip(axis, -size / 2, size / 2) for axis, size in zip(self.pupil_yx, twin.shape, strict=True))
        return twin.evaluate_polynomial(coefficients, y_px, x_px)

    def apply_blur(self, stack: np.ndarray) -> np.ndarray:
        """Return `stack` as the camera blurs it. The operator is its own adjoint."""
        return self._blur[0] @ stack @ self._blur[1]

    def compute_residuals(self, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the stacks of the measured less the blurred intensity of `fields`, and of its relative precision.

        A gain error that all frames have at a grid point is the camera's response, and is excluded.
        """
        predicted, residual, weight = np.stack(list(map(self._regress_frame, self._frames, fields)), axis=1)
        score, precision = weight * predicted * residual, weight * predicted**2
        pair_sums = [np.sum(values.sum(axis=0) ** 2 - np.sum(values**2, axis=0)) for values in (score, precision)]
        gain_variance = max(pair_sums[0], 0) / (pair_sums[1] + 1e-30)
        noise_variance = np.sum(weight * residual**2) / (2 * self.is_valid.sum()) + 1e-30
        gain = gain_variance * score.sum(axis=0) / (gain_variance * precision.sum(axis=0) + noise_variance)
        residual -= gain * predicted
        # Light that the twin omits, such as the zero order's side lobes, raises the variance locally.
        size = np.rint(self.grid.convert_to_cells(_NOISE_WINDOW_LOBES * self.panel.twin.lobe_px)).astype(int) | 1
        squared_sum, count = (
            scipy.ndimage.uniform_filter(values.sum(axis=0, dtype=np.float32), size)
            for values in (weight * residual**2, self.is_valid)
        )
        variance = squared_sum / np.maximum(count, 1e-3)
        return residual, weight / np.maximum(variance / (np.median(variance[count > count.max() / 4]) + 1e-30), 1)

    def _regress_frame(self, frame: _SpeckleFrame, field: np.ndarray) -> np.ndarray:
        """Return the predicted intensity of `field`, the residual and its weight, stacked as (3, rows, columns).

        The frame's background, pointing, blur and smooth gain are fitted by regression, and excluded.
        """
        predicted, is_valid = self.apply_blur(np.abs(field) ** 2), frame.is_valid
        y, x = np.ix_(*((axis / axis[-1]).astype(np.float32) for axis in (self.grid.y, self.grid.x)))
        terms = [predicted * monomial for monomial in (1, x, y, x * x, x * y, y * y)]
        terms += [*np.gradient(predicted), scipy.ndimage.laplace(predicted), 1 / self._envelope]
        design, measured = np.array([term[is_valid] for term in terms]), frame.intensity[is_valid]
        weight = prior_weight = compute_shot_noise_weight(design[0])
        for _ in range(2):
            coefficients = np.linalg.lstsq(design * weight @ design.T, design @ (weight * measured))[0]
            residual = measured - coefficients @ design
            weight = prior_weight * compute_robust_weights(residual * np.sqrt(prior_weight) / 2)
        result = np.zeros((3, *predicted.shape), np.float32)
        if coefficients[0] > 0:
            result[:, is_valid] = design[0], residual / coefficients[0], weight
        return result

    def _apply_lens_aberration(self, fields: np.ndarray, twin: WholePanelTwin) -> np.ndarray:
        """Return the far `fields` with the aberration of `twin`, less the part that the reference phase has."""
        if not twin.field.aberration_rad.any():
            return fields
        pupils, result = self.transform_to_pupils(fields), np.zeros_like(fields)
        unit_nodes = (np.polynomial.chebyshev.chebpts1(_LENS_NODE_COUNT) + 1) / 2
        rows, columns = (np.rint(unit_nodes * (size - 1)).astype(int) for size in self.grid.shape)
        weights_y, weights_x = (
            scipy.interpolate.barycentric_interpolate(nodes, np.eye(len(nodes)), np.arange(size)).T.astype(np.float32)
            for nodes, size in zip((rows, columns), self.grid.shape, strict=True)
        )
        reference_rad = self.panel.twin.field.compute_aberration(self.grid.centre_xy)
        for i, j in np.ndindex(len(rows), len(columns)):
            change_rad = twin.field.compute_aberration(self.sensor_xy[rows[i], columns[j]]) - reference_rad
            local = self.transform_to_fields(pupils * compute_phasor(self.evaluate_polynomial(change_rad)))
            result += local * np.outer(weights_y[i], weights_x[j])
        return result


def compute_shot_noise_weight(intensity: np.ndarray) -> np.ndarray:
    """Return the relative inverse variance of a reading of `intensity`, whose mean is 1."""
    return 1 / (np.maximum(intensity, 0) + 0.5)
