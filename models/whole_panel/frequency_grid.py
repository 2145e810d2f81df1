"""A grid of spatial frequencies along the SLM's axes. On it the Fourier transform is separable at any camera angle."""

from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.core.records import Roi
from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.whole_panel.twin import WholePanelTwin

_SAMPLES_PER_LOBE = 2.4


@dataclass(frozen=True)
class SpatialFrequencyGrid:
    """Far-field sample points around one sensor position."""

    twin: WholePanelTwin
    centre_xy: np.ndarray
    """The grid's centre, in sensor pixels."""
    y: np.ndarray
    x: np.ndarray
    """`y` and `x` are in cycles per pixel, relative to the grating that steers to `centre_xy`."""

    @classmethod
    def from_centre(
        cls, twin: WholePanelTwin, centre_xy: np.ndarray, half_bandwidth_xy: np.ndarray
    ) -> "SpatialFrequencyGrid":
        """Create a grid that extends `half_bandwidth_xy` cycles per pixel to each side of `centre_xy`."""
        counts = np.ceil(half_bandwidth_xy[::-1] * twin.shape * _SAMPLES_PER_LOBE).astype(int)
        y, x = (np.arange(-n, n + 1) / (size * _SAMPLES_PER_LOBE) for n, size in zip(counts, twin.shape, strict=True))
        return cls(twin=twin, centre_xy=centre_xy, y=y, x=x)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of points along (y, x)."""
        return len(self.y), len(self.x)

    @property
    def cell_area_px(self) -> float:
        """The area of one grid cell, in sensor pixels."""
        return self.twin.lobe_px**2 * min(self.twin.shape) / max(self.twin.shape) / _SAMPLES_PER_LOBE**2

    @property
    def antialiasing_sigma_px(self) -> float:
        """The Gaussian blur that a frame needs before it is sampled on the grid, in sensor pixels."""
        return max(0.4 * self.cell_area_px**0.5, 0.5)

    def compute_sensor_xy(self) -> np.ndarray:
        """Return the sensor position of each grid point, shape (rows, columns, 2)."""
        field = self.twin.field
        offsets_xy = np.stack(np.meshgrid(self.x, self.y), axis=-1)
        return field.frequency_to_sensor_xy(field.sensor_xy_to_frequency(self.centre_xy) + offsets_xy)

    def build_fourier_matrices(self, y_px: np.ndarray, x_px: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (left, right) such that left @ field @ right is the far field of a field sampled at `y_px`, `x_px`."""
        return compute_phasor(-2 * np.pi * np.outer(self.y, y_px)), compute_phasor(-2 * np.pi * np.outer(x_px, self.x))

    def build_blur_matrices(self, sigma_px: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the symmetric (left, right) matrices of a Gaussian blur of `sigma_px` sensor pixels."""
        left, right = (
            apply_cosine_blur(np.eye(size, dtype=np.float32), sigma, -2, size)
            for size, sigma in zip(self.shape, self.convert_to_cells(sigma_px), strict=True)
        )
        return left, right

    def convert_to_cells(self, length_px: float) -> np.ndarray:
        """Return a length on the sensor in grid cells, along (y, x)."""
        cycles_xy = length_px * np.linalg.norm(np.linalg.inv(self.twin.field.px_per_cycle), axis=1)
        return cycles_xy[::-1] / (self.y[1] - self.y[0], self.x[1] - self.x[0])

    def compute_window_indices(self, window: Roi) -> np.ndarray:
        """Return the fractional grid indices (row or column, height, width) of the pixels of `window`."""
        to_frequency, (y, x) = self.twin.field.sensor_xy_to_frequency, np.mgrid[window.slices]
        cycles = to_frequency(np.stack([x, y], axis=-1)) - to_frequency(self.centre_xy)
        indices = [(cycles[..., i] - axis[0]) / (axis[1] - axis[0]) for i, axis in ((1, self.y), (0, self.x))]
        return np.array(indices, np.float32)


def apply_cosine_blur(values: np.ndarray, sigma: float, axis: int, length: int) -> np.ndarray:
    """Blur `values` along `axis` by a Gaussian of `sigma` samples, with a cosine transform zero-padded to `length`."""
    spectrum = np.moveaxis(scipy.fft.dct(values, n=length, axis=axis, norm="ortho"), axis, -1)
    spectrum *= np.exp(-0.5 * (np.pi * np.arange(length) / length * sigma) ** 2).astype(np.float32)
    blurred = scipy.fft.idct(spectrum, norm="ortho", overwrite_x=True)
    return np.moveaxis(blurred[..., : values.shape[axis]], -1, axis)


def sample_image(image: np.ndarray, window: Roi, sensor_xy: np.ndarray, order: int = 3) -> np.ndarray:
    """Interpolate an `image` of `window` at `sensor_xy` (..., 2) with a spline of this `order`; 0 outside it."""
    return scipy.ndimage.map_coordinates(
        image, [sensor_xy[..., 1] - window.y, sensor_xy[..., 0] - window.x], order=order
    )


def compute_cell_centres(size_px: int, count: int) -> np.ndarray:
    """Return the centres of `count` equal cells along an SLM axis of `size_px`, relative to its centre."""
    return ((np.arange(count) + 0.5) / count - 0.5) * size_px
