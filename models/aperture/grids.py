"""The two small grids on which the twin computes: one over the aperture, and one over the ROI."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # its submodules load on first use, and loading a calibration uses none

from holo_lab.models.aperture.encoding import HologramEncoder

_AREA_OVERSAMPLING = 6


@dataclass(frozen=True)
class PupilGrid:
    """Points over the aperture, aligned with the camera's axes rather than the panel's.

    Eq. 1 and the lens are then both separable, whatever the camera's rotation.

    Attributes:
        u: Coordinates in cycles per camera pixel: a point at (u, v) adds exp(−2πi (u x + v y)) to the field at the
            camera offset (x, y).
        v: As `u`.
        panel_xy: (len(v), len(u), 2) positions in panel pixels from the aperture's centre.
        area_fraction: (len(v), len(u)) fraction of the aperture's area that each point represents.
    """

    u: np.ndarray
    v: np.ndarray
    panel_xy: np.ndarray
    area_fraction: np.ndarray

    @classmethod
    def from_encoder(cls, encoder: HologramEncoder, alias_period: float) -> Self:
        """Return the grid whose aliases are `alias_period` ROI widths apart, but no finer than the panel's pixels."""
        panel_to_grid, half_px = np.linalg.inv(encoder.px_per_cycle).T, encoder.aperture.width / 2
        extent = half_px * np.abs(panel_to_grid).sum(axis=1)
        period_px = min(
            alias_period * max(encoder.roi_px, 4 * encoder.spot_px), encoder.spot_px * encoder.aperture.width
        )
        counts = np.ceil(2 * extent * period_px - 1e-3).astype(int)

        def compute_points(oversampling: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            u, v = (((np.arange(n) + 0.5) * 2 / n - 1) * e for n, e in zip(counts * oversampling, extent, strict=True))
            return u, v, np.stack(np.meshgrid(u, v), axis=-1) @ encoder.px_per_cycle

        step_px = 2 * half_px / (counts.min() * _AREA_OVERSAMPLING)
        coverage = np.clip((half_px - np.abs(compute_points(_AREA_OVERSAMPLING)[2])) / step_px + 0.5, 0, 1).prod(-1)
        area = coverage.reshape(counts[1], _AREA_OVERSAMPLING, counts[0], _AREA_OVERSAMPLING).sum(axis=(1, 3))
        u, v, panel_xy = compute_points(1)
        return cls(u=u, v=v, panel_xy=panel_xy, area_fraction=area / area.sum())

    def compute_plane_waves(self, offsets_px: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the waves along v (len(v), n) and along u (len(u), n) that focus at the camera offsets (n,)."""
        along_v, along_u = (np.exp(2j * np.pi * np.outer(axis, offsets_px)) for axis in (self.v, self.u))
        return along_v.astype(np.complex64), along_u.astype(np.complex64)


@dataclass(frozen=True)
class ImageGrid:
    """Nodes over the ROI. The aperture band-limits an image, so a few nodes per spot width represent it fully.

    Attributes:
        offsets_px: (n,) positions of the nodes from the ROI's centre, on either axis.
        upsampling_matrix: (roi_px, n) spline interpolation to the pixels.
        downsampling_matrix: (n, roi_px) pseudo-inverse of `upsampling_matrix`.
    """

    offsets_px: np.ndarray
    upsampling_matrix: np.ndarray
    downsampling_matrix: np.ndarray

    @classmethod
    def from_roi(cls, roi_px: int, node_count: int) -> Self:
        """Return the grid with `node_count` nodes along each side of `roi_px` pixels."""
        pixels = np.arange(roi_px) - (roi_px - 1) / 2
        offsets = np.linspace(pixels[0], pixels[-1], node_count)
        upsampling = scipy.interpolate.make_interp_spline(offsets, np.eye(node_count), k=5)(pixels)
        return cls(offsets, upsampling.astype(np.float32), np.linalg.pinv(upsampling).astype(np.float32))

    @staticmethod
    def compute_node_count(encoder: HologramEncoder, nodes_per_spot: float) -> int:
        """Return the number of nodes along one side. It is `roi_px` where downsampling would save little."""
        node_count = max(12, int(np.ceil(nodes_per_spot * encoder.roi_px / encoder.finest_spot_px)) + 1)
        return node_count if node_count < 0.6 * encoder.roi_px else encoder.roi_px

    @property
    def spacing_px(self) -> float:
        """The distance between adjacent nodes."""
        return float(self.offsets_px[1] - self.offsets_px[0])

    @property
    def area_px(self) -> np.ndarray:
        """(n, n) number of pixels that each node represents."""
        width_px = np.abs(self.upsampling_matrix.sum(axis=0))
        return np.outer(width_px, width_px)

    def downsample_pixels(self, images: np.ndarray) -> np.ndarray:
        """Return the least-squares node values (..., n, n) of `images` (..., roi_px, roi_px)."""
        return self.downsampling_matrix @ images @ self.downsampling_matrix.T

    def upsample_values(self, values: np.ndarray) -> np.ndarray:
        """Return the images (..., roi_px, roi_px) that interpolate the node `values` (..., n, n)."""
        return self.upsampling_matrix @ values @ self.upsampling_matrix.T

    def compute_blur_basis(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (C, d) such that Cᵀ diag(exp(−d σ²)) C is a Gaussian blur of σ pixels along one axis."""
        node_count = len(self.offsets_px)
        decay = (np.pi * np.arange(node_count) / (node_count * self.spacing_px)) ** 2 / 2
        return scipy.fft.dct(np.eye(node_count, dtype=np.float32), norm="ortho", axis=0), decay.astype(np.float32)
