"""Eq. 1 of Gladrow 2019, and the encoding of an f-matrix as the grey levels of one bench's SLM."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.polynomial import legendre

from holo_lab.core.idle_pattern import create_idle_levels
from holo_lab.core.records import Roi
from holo_lab.core.storage import Array, stored_record
from holo_lab.models.devices.slm_response import PHASE_STEP_COUNT
from holo_lab.models.numerics.phase import compute_phase

GRID_SPAN_FRACTION = 2 / 3
"""The fraction of the ROI's width that the spots of the f-matrix span."""


def compute_plane_waves(cycles_per_px: np.ndarray, size_px: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors along y (size_px, n) and along x (n, size_px) of waves with (x, y) frequencies (n, 2)."""
    position = np.arange(size_px) - (size_px - 1) / 2
    along_x, along_y = np.exp(2j * np.pi * cycles_per_px.T[:, :, None] * position).astype(np.complex64)
    return along_y.T.copy(), along_x


def compute_superposition_phase(f: np.ndarray, waves: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Eq. 1: return the phase in radians (size_px, size_px) of the sum of `waves`, weighted by `f` (grid, grid)."""
    weights = f.ravel()
    indices = np.flatnonzero(weights)
    normalized = (weights[indices] / np.abs(weights).max()).astype(np.complex64)
    field = (waves[0][:, indices] * normalized) @ waves[1][indices]
    return compute_phase(field.imag, field.real)


def compute_grid_offsets_px(grid: int, roi_px: int) -> np.ndarray:
    """Return the camera offsets (grid,) from the ROI's centre of the f-matrix's rows, or of its columns."""
    return np.linspace(-0.5, 0.5, grid) * GRID_SPAN_FRACTION * roi_px


@stored_record()
@dataclass(frozen=True)
class HologramEncoder:
    """Encodes f-matrices as grey levels. f[i, j] is the spot in row i and column j of a grid on the camera's axes.

    Attributes:
        aperture: The square of the panel that holds the hologram.
        grid: The side of the f-matrix.
        carrier_xy: The grating, in cycles per panel pixel, whose first order lands at the ROI's centre.
        px_per_cycle: (2, 2) camera displacement (x, y) per change of the grating (x, y): scale, rotation and mirroring.
        level_of_phase: (PHASE_STEP_COUNT,) grey level of each step of 2π.
        correction_rad: Legendre coefficients [degree in y, degree in x] of the aberration correction over the aperture.
        idle_axis: The axis of the idle pattern outside the aperture.
    """

    panel_shape: tuple[int, int]
    panel_bits: int
    aperture: Roi
    grid: int
    roi_px: int
    carrier_xy: Array
    px_per_cycle: Array
    level_of_phase: Array
    correction_rad: Array
    idle_axis: int = 1

    @property
    def spot_px(self) -> float:
        """The diffraction limit on the camera: a spot's displacement by one cycle across the aperture."""
        return float(np.sqrt(abs(np.linalg.det(self.px_per_cycle))) / self.aperture.width)

    @property
    def finest_spot_px(self) -> float:
        """`spot_px`, or about the diffraction limit along the finer axis if the two scales differ markedly."""
        min_scale = np.linalg.svd(self.px_per_cycle, compute_uv=False)[-1]
        return float(min(self.spot_px, 1.25 * min_scale / self.aperture.width))

    def compute_grating_cycles(self, offset_xy: np.ndarray) -> np.ndarray:
        """Return the gratings (..., 2) whose spots land at the camera offsets (..., 2) from the ROI's centre."""
        return self.carrier_xy + offset_xy @ np.linalg.inv(self.px_per_cycle).T

    @cached_property
    def grid_cycles(self) -> np.ndarray:
        """The spatial frequencies (grid², 2) of Eq. 1, in cycles per panel pixel."""
        offsets = compute_grid_offsets_px(self.grid, self.roi_px)
        return self.compute_grating_cycles(np.stack(np.meshgrid(offsets, offsets), axis=-1).reshape(-1, 2))

    def shift_carrier(self, shift_xy: np.ndarray) -> Self:
        """Return the encoder whose images are displaced by `shift_xy` camera pixels."""
        return replace(self, carrier_xy=self.compute_grating_cycles(shift_xy))

    def encode_gray_levels(self, f: np.ndarray) -> np.ndarray:
        """Return the whole panel's grey levels for `f` (grid, grid), or the idle pattern if `f` is all zero."""
        return self._encode_superposition(f, self._grid_waves) if f.any() else self.embed_in_panel()

    def encode_spot(self, offset_xy: np.ndarray) -> np.ndarray:
        """Return the whole panel's grey levels for one spot at `offset_xy` camera pixels from the ROI's centre."""
        waves = compute_plane_waves(self.compute_grating_cycles(offset_xy)[None], self.aperture.width)
        return self._encode_superposition(np.ones(1), waves)

    def embed_in_panel(self, aperture_levels: np.ndarray | None = None) -> np.ndarray:
        """Return the idle pattern of the whole panel, with `aperture_levels`, if given, in the aperture."""
        levels = create_idle_levels(self.panel_shape, self.panel_bits, self.idle_axis).copy()
        if aperture_levels is not None:
            levels[self.aperture.slices] = aperture_levels
        return levels

    def quantize_phase(self, phase_rad: np.ndarray) -> np.ndarray:
        """Return the nearest grey level to each element of `phase_rad`."""
        steps = np.rint(phase_rad * np.float32(PHASE_STEP_COUNT / (2 * np.pi))).astype(np.int32)
        return self.level_of_phase.take(steps & (PHASE_STEP_COUNT - 1))

    @cached_property
    def aperture_correction_rad(self) -> np.ndarray:
        """`correction_rad`, evaluated at each pixel of the aperture."""
        position = (np.arange(self.aperture.width) + 0.5) * 2 / self.aperture.width - 1
        return legendre.leggrid2d(position, position, self.correction_rad).astype(np.float32)

    @cached_property
    def _grid_waves(self) -> tuple[np.ndarray, np.ndarray]:
        return compute_plane_waves(self.grid_cycles, self.aperture.width)

    def _encode_superposition(self, f: np.ndarray, waves: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        phase_rad = compute_superposition_phase(f, waves) + self.aperture_correction_rad
        return self.embed_in_panel(self.quantize_phase(phase_rad))
