"""Coarse sampling lattices over the SLM. A band-limited field needs far fewer samples than the SLM has pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.array_backend import ArrayBackend

OVERSAMPLING = 1.6
"""The factor over a field's Nyquist rate at which the interpolation error is 0.1%."""
_KERNEL_RADIUS = 5
_BLOCK_SIZES_YX = (32, 96)


def compute_pixel_positions(size: int) -> np.ndarray:
    """Return the coordinates of `size` pixels, relative to their centre."""
    return np.arange(size) - (size - 1) / 2


@dataclass(frozen=True)
class LatticeAxis:
    """Equally spaced points along an SLM axis of `size` pixels, padded at both ends for the interpolation kernel."""

    size: int
    spacing_px: float

    @cached_property
    def positions(self) -> np.ndarray:
        """The points' coordinates in SLM pixels, relative to the SLM's centre."""
        if self.spacing_px == 1:
            return compute_pixel_positions(self.size)
        point_count = int(np.ceil(self.size / self.spacing_px)) + 2 * _KERNEL_RADIUS - 1
        return compute_pixel_positions(point_count) * self.spacing_px

    def build_interpolation_matrix(self, positions: np.ndarray | None = None) -> np.ndarray:
        """Return the windowed-sinc matrix (positions, points). `positions` defaults to those of the SLM's pixels."""
        positions = compute_pixel_positions(self.size) if positions is None else positions
        index = (positions - self.positions[0]) / self.spacing_px
        neighbours = np.floor(index).astype(int)[:, None] + np.arange(1 - _KERNEL_RADIUS, _KERNEL_RADIUS + 1)
        distance = neighbours - index[:, None]
        taps = np.sinc(distance) * np.exp(5.6 * (np.sqrt(np.maximum(1 - (distance / _KERNEL_RADIUS) ** 2, 0)) - 1))
        matrix = np.zeros((len(positions), len(self.positions)), np.float32)
        in_range = (neighbours >= 0) & (neighbours < len(self.positions))
        matrix[np.nonzero(in_range)[0], neighbours[in_range]] = (taps / taps.sum(axis=1, keepdims=True))[in_range]
        return matrix

    def build_resampling_matrix(self, other: "LatticeAxis") -> np.ndarray:
        """Return the interpolation matrix to `other`, whose points outside the SLM take the value at its edge."""
        return self.build_interpolation_matrix(np.clip(other.positions, -self.size / 2, self.size / 2))

    def build_fourier_matrix(self, cycles: np.ndarray) -> np.ndarray:
        """Return the Fourier matrix (frequencies, points) for the frequencies `cycles`, in cycles per pixel."""
        return compute_phasor(-2 * np.pi * np.outer(cycles, self.positions))


class BandedMatrix:
    """A banded matrix, stored and multiplied as dense blocks of `block_size` along its longer side."""

    def __init__(self, matrix: np.ndarray, backend: ArrayBackend, block_size: int = _BLOCK_SIZES_YX[0]) -> None:
        self._xp, self._row_count, self._blocks = backend.xp, len(matrix), []
        block_height = max(8, block_size * len(matrix) // max(matrix.shape))
        if backend.xp is not np:  # on a GPU, one dense product is faster than many kernel launches
            block_height = len(matrix)
        is_nonzero = np.ascontiguousarray(matrix != 0)
        for start in range(0, len(matrix), block_height):
            rows = slice(start, start + block_height)
            nonzero = np.flatnonzero(is_nonzero[rows].any(axis=0))
            columns = slice(nonzero[0], nonzero[-1] + 1) if nonzero.size else slice(0, 1)
            self._blocks.append((rows, columns, backend.to_device(matrix[rows, columns])))

    def __matmul__(self, values: ArrayOrTensor) -> ArrayOrTensor:
        result = self._xp.empty((self._row_count, values.shape[1]), dtype=values.dtype, device=values.device)
        for rows, columns, block in self._blocks:
            self._xp.matmul(block, values[columns], out=result[rows])
        return result

    def apply_along_x(self, values: ArrayOrTensor) -> ArrayOrTensor:
        """Return `values` times the matrix's transpose."""
        result = self._xp.empty((len(values), self._row_count), dtype=values.dtype, device=values.device)
        for rows, columns, block in self._blocks:
            self._xp.matmul(values[:, columns], block.T, out=result[:, rows])
        return result


class PanelLattice:
    """A lattice with a point every `spacing_yx` pixels over an SLM of this `shape`.

    With `stride_yx` above 1, `upsample_values` and `downsample_pixels` use only the pixels that `pixel_slices` selects.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        spacing_yx: Sequence[float],
        backend: ArrayBackend,
        stride_yx: Sequence[int] = (1, 1),
    ) -> None:
        self.pixel_slices = tuple(slice(stride // 2, None, stride) for stride in stride_yx)
        self.y, self.x = (LatticeAxis(size, spacing) for size, spacing in zip(shape, spacing_yx, strict=True))
        self._backend = backend

    @staticmethod
    def select_spacing(
        shape: tuple[int, int], bandwidth_xy: np.ndarray, octave_divisions: int = 4
    ) -> tuple[float, float]:
        """Return the (y, x) spacing in pixels that samples `bandwidth_xy` cycles per pixel without aliasing.

        Spacings are rounded down to fractions of an octave, so that cached lattices are reused.
        """
        max_spacing = np.minimum(1 / bandwidth_xy[::-1], np.array(shape) / 16)
        y, x = 2 ** (np.floor(octave_divisions * np.log2(np.maximum(max_spacing, 1))) / octave_divisions)
        return float(y), float(x)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of points along (y, x)."""
        return len(self.y.positions), len(self.x.positions)

    def upsample_values(self, values: ArrayOrTensor) -> ArrayOrTensor:
        """Interpolate real `values` from the lattice points to the SLM's pixels."""
        along_y, along_x = self._upsampling_matrices
        return along_y @ along_x.apply_along_x(values)

    def downsample_pixels(self, pixels: ArrayOrTensor) -> ArrayOrTensor:
        """Apply the transpose of `upsample_values` to real `pixels`: each point gets its neighbours' weighted sum."""
        along_y, along_x = self._downsampling_matrices
        return along_x.apply_along_x(along_y @ pixels)

    @cached_property
    def _upsampling_matrices(self) -> list[BandedMatrix]:
        matrices = self._build_interpolation_matrices()
        return [BandedMatrix(m, self._backend, size) for m, size in zip(matrices, _BLOCK_SIZES_YX, strict=True)]

    @cached_property
    def _downsampling_matrices(self) -> list[BandedMatrix]:
        matrices = self._build_interpolation_matrices()
        return [BandedMatrix(m.T, self._backend, size) for m, size in zip(matrices, _BLOCK_SIZES_YX, strict=True)]

    def _build_interpolation_matrices(self) -> list[np.ndarray]:
        return [
            axis.build_interpolation_matrix(compute_pixel_positions(axis.size)[pixels])
            for axis, pixels in zip((self.y, self.x), self.pixel_slices, strict=True)
        ]
