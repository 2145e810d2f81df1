"""Split a large field into square tiles, estimate the illumination's curvature across them, and order them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from holo_lab.models.ptychography.disc_detection import PupilDiscs
from holo_lab.models.ptychography.forward_model import MicroscopeModel
from holo_lab.models.ptychography.frame_stack import FrameStack
from holo_lab.models.ptychography.geometry import ScanGeometry

_MAX_UNTILED_PX, _MAX_TILE_PX, _TILE_OVERLAP_PX = 256, 180, 20
TileCorner = tuple[int, int]
"""The (row, column) of a tile's first pixel in a frame."""


@dataclass(frozen=True)
class Tiling:
    """Overlapping square tiles that cover a frame, at every combination of `first_rows` and `first_columns`."""

    tile_px: int
    first_rows: list[int]
    first_columns: list[int]

    @classmethod
    def from_frame_shape(cls, shape: tuple[int, int]) -> "Tiling":
        """Return the fewest tiles that cover a frame of `shape`, each as small as that number allows."""
        tile_px = min(shape) if max(shape) <= _MAX_UNTILED_PX else min(*shape, _MAX_TILE_PX)
        overlap_px = min(_TILE_OVERLAP_PX, tile_px // 3)
        counts = 1 - (tile_px - np.array(shape)) // (tile_px - overlap_px)
        tile_px = int(np.ceil((np.array(shape) - overlap_px) / counts).max()) + overlap_px
        rows, columns = (np.linspace(0, shape[axis] - tile_px, counts[axis]).round().astype(int) for axis in (0, 1))
        return cls(tile_px, rows.tolist(), columns.tolist())

    @property
    def corners(self) -> list[TileCorner]:
        """Every tile, in raster order."""
        return list(product(self.first_rows, self.first_columns))

    def select_highest_contrast_tile(self, frames: FrameStack) -> TileCorner:
        """Return the tile to calibrate on: high in contrast, since an empty one constrains nothing, and central."""
        image, centre = frames.read_image(int(np.argmax(frames.mean_intensities))), np.mean(self.corners, axis=0)

        def score_tile(corner: TileCorner) -> float:
            tile = image[corner[0] : corner[0] + self.tile_px, corner[1] : corner[1] + self.tile_px]
            return float(np.abs(np.diff(tile)).mean() / (1 + np.hypot(*(corner - centre)) / (4 * self.tile_px)))

        return max(self.corners, key=score_tile)

    def iter_tiles_outwards(self, first: TileCorner) -> Iterator[tuple[TileCorner, TileCorner]]:
        """Yield (tile, nearest earlier tile) for each tile but `first`, by increasing distance from it."""
        visited = [first]
        for corner in sorted(self.corners, key=lambda corner: np.hypot(*np.subtract(corner, first)))[1:]:
            yield corner, visited[int(np.argmin(np.hypot(*np.subtract(visited, corner).T)))]
            visited.append(corner)

    def estimate_curvature(self, frames: FrameStack, scan: ScanGeometry, executor: Executor) -> float:
        """Return the shift of the windows, in cycles per pixel, per pixel of distance across the field.

        A nearby LED emits a spherical wave, which reaches each tile at a different angle. Collimated light gives 0.
        """
        if scan.is_multiplexed:
            return 0.0

        def measure_offset(corner: TileCorner) -> np.ndarray | None:
            discs = PupilDiscs.from_amplitudes(
                frames.read_amplitudes(corner, self.tile_px), scan.pupil_radius, exact=True
            )
            if not discs.is_significant(discs.score_scan(fitted := discs.fit_pose(scan))):
                return None
            return (fitted.window_centres - scan.window_centres)[discs.frame_indices].mean(axis=0)

        rows, columns = (
            sorted({*starts[:: max(1, len(starts) // 2)], starts[-1]})
            for starts in (self.first_rows, self.first_columns)
        )
        corners = list(product(rows, columns))
        measurements = zip(corners, executor.map(measure_offset, corners), strict=True)
        offsets = {corner: offset for corner, offset in measurements if offset is not None}
        if len(offsets) < 2:
            return 0.0
        curvature = fit_curvature(list(offsets), list(offsets.values()))
        return curvature if self.is_curvature_significant(curvature) else 0.0

    def is_curvature_significant(self, curvature: float) -> bool:
        """Return whether `curvature` shifts the windows across the field by half a pixel of a tile's spectrum."""
        return bool(abs(curvature) * np.ptp(self.corners, axis=0).max() * self.tile_px > 0.5)


def compute_quadratic_phase(microscope: MicroscopeModel, curvature: float, tilt: ArrayLike = (0, 0)) -> np.ndarray:
    """Return the illumination's phase in radians (object_px, object_px), relative to the model's plane waves.

    `curvature` is as from `Tiling.estimate_curvature`, and `tilt` (2,) is in cycles per pixel.
    """
    half_px = microscope.grid_px / 2
    axis = np.arange(microscope.object_px) / microscope.upsampling - microscope.frame_px / 2
    axis = (axis + half_px) % microscope.grid_px - half_px
    return np.add.outer(*(np.pi * (2 * np.reshape(tilt, (2, 1)) - curvature * axis) * axis).astype(np.float32))


def fit_curvature(corners: Sequence[TileCorner], offsets: Sequence[np.ndarray]) -> float:
    """Return the least-squares slope of the window `offsets`, in cycles per pixel, against the tiles' `corners`."""
    positions = np.array(corners) - np.mean(corners, axis=0)
    return float(np.vdot(positions, offsets) / np.vdot(positions, positions))
