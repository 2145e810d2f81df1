"""Incoherent blur: the LEDs' size and bandwidth, and the area of a camera pixel."""

from dataclasses import dataclass, field, replace

import numpy as np

from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.ptychography.geometry import ScanGeometry

QUADRATURE_NODES = np.array([[3, 1, 5**0.5], [-1, 3, -(5**0.5)], [-3, -1, 5**0.5], [1, -3, -(5**0.5)]]) / 5**0.5
"""(4, 3) the row, column and wavenumber offsets of the point sources that represent an extended LED. The three
columns have zero mean and unit variance, and are uncorrelated."""
_MAX_WIDTHS = np.array([0.1, 0.1, 2.0])
_EXTENDED_RADII = 0.75, 1.2
"""LEDs in this range of pupil radii are extended. Further in, the effect is small; further out, frames are dark."""
_MIN_WIDTH_PX = 0.5


@dataclass(frozen=True, kw_only=True)
class IncoherentBlur:
    """Three widths over which a frame averages the intensity. Their signs have no effect."""

    led_rms: float = 0.0
    """The standard deviation of a window's centre along each axis due to the LED's size, in cycles per pixel."""
    bandwidth_rms: float = 0.0
    """The standard deviation of the wavenumber, relative to its mean."""
    pixel_width: float = 0.0
    """The width of a pixel's sensitive area, in pixels."""
    extended_frame_indices: tuple[int, ...] = field(default=(), repr=False)
    """The frames of the dataset to which `led_rms` and `bandwidth_rms` apply. Each costs as much as four others."""

    @classmethod
    def create_trial(cls, scan: ScanGeometry, grid_px: int) -> "IncoherentBlur":
        """Return widths from which to start a fit on a grid of `grid_px`. At zero, their gradients would vanish."""
        indices = tuple(np.flatnonzero(np.digitize(scan.off_axis_radii, _EXTENDED_RADII) == 1).tolist())
        blur = cls(led_rms=0.8 / grid_px, bandwidth_rms=0.015, pixel_width=0.7, extended_frame_indices=indices)
        return blur if indices else cls(pixel_width=blur.pixel_width)

    def drop_negligible_terms(self, pupil_radius: float, grid_px: int) -> "IncoherentBlur":
        """Return a copy without the terms that cost time and have no effect. `pupil_radius` is in cycles per pixel."""
        led_px, bandwidth_px = np.abs([self.led_rms, pupil_radius * self.bandwidth_rms]) * grid_px
        blur = self.with_widths(
            np.abs(self.widths) * (np.array([led_px, bandwidth_px, abs(self.pixel_width)]) > _MIN_WIDTH_PX)
        )
        return blur if blur.led_rms or blur.bandwidth_rms else replace(blur, extended_frame_indices=())

    @property
    def widths(self) -> np.ndarray:
        """(3,) `led_rms`, `bandwidth_rms` and `pixel_width`."""
        return np.array([self.led_rms, self.bandwidth_rms, self.pixel_width])

    def with_widths(self, widths: np.ndarray) -> "IncoherentBlur":
        """Return a copy with other `widths` (3,), limited to the range in which the model is valid."""
        led_rms, bandwidth_rms, pixel_width = np.clip(widths, -_MAX_WIDTHS, _MAX_WIDTHS).tolist()
        return replace(self, led_rms=led_rms, bandwidth_rms=bandwidth_rms, pixel_width=pixel_width)

    def average_over_pixel(self, images: ArrayOrTensor) -> ArrayOrTensor:
        """Return `images` (n, rows, columns), averaged over a pixel's area to second order. It is self-adjoint."""
        return images + self.pixel_width**2 / 24 * compute_laplacian(images) if self.pixel_width else images

    def differentiate_pixel_width(self, gradient: ArrayOrTensor, averaged: ArrayOrTensor) -> ArrayOrTensor:
        """Return the derivative of a loss by `pixel_width`, from its `gradient` at the `averaged` images."""
        laplacian = compute_laplacian(averaged)
        laplacian -= self.pixel_width**2 / 24 * compute_laplacian(laplacian)  # undoes the averaging, to first order
        return self.pixel_width / 12 * (gradient * laplacian).sum()


def compute_laplacian(images: ArrayOrTensor) -> ArrayOrTensor:
    """Return the five-point Laplacian of each of `images` (n, rows, columns), with reflecting edges."""
    flat, column_count = images.reshape(len(images), -1), images.shape[-1]  # long rows are faster
    laplacian = 0 * flat
    for lag in (1, column_count):
        steps = flat[:, lag:] - flat[:, :-lag]
        if lag == 1:
            steps[:, column_count - 1 :: column_count] = 0
        laplacian[:, :-lag] += steps
        laplacian[:, lag:] -= steps
    return laplacian.reshape(images.shape)
