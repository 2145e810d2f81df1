"""The maps between a lattice and the cells of pixels on which `PixelKernels.render_switching` works."""

import numpy as np

from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.array_backend import ArrayBackend
from holo_lab.models.whole_panel.lattice import BandedMatrix, LatticeAxis, PanelLattice
from holo_lab.models.whole_panel.rendering.fixed_point import MAX_SUM_LENGTH

_MIN_CELLS_PER_SPACING = 2
"""Linear interpolation across such cells gives the outermost traps a ghost of about 0.1% of their power."""
_BLOCK_SIZES_YX = (24, 56)


class CellGrid:
    """Cells of a fraction of the spacing of `lattice`. `rendering.switching` describes the arrays.

    Attributes:
        cell_shape: A cell's height and width in pixels.
        centre_weight: The per-pixel argument of that name, at the centre of each cell.
    """

    def __init__(self, lattice: PanelLattice, backend: ArrayBackend, centre_weight: ArrayOrTensor) -> None:
        axes, self._xp = (lattice.y, lattice.x), backend.xp
        height, width = (int(np.clip(axis.spacing_px / _MIN_CELLS_PER_SPACING, 1, MAX_SUM_LENGTH)) for axis in axes)
        self.cell_shape = height, 2 ** (width.bit_length() - 1)
        self._to_nodes, self._from_sums, self._centres = [], [], []
        for axis, size, block_size in zip(axes, self.cell_shape, _BLOCK_SIZES_YX, strict=True):
            nodes, variance = np.arange(0, axis.size + size, size), (size**2 - 1) / 12  # of a sum over a cell
            self._to_nodes.append(BandedMatrix(_build_sharpened_matrix(axis, nodes, 2 * variance), backend, block_size))
            centres = nodes[:-1] + (size - 1) / 2
            self._from_sums.append(
                BandedMatrix(_build_sharpened_matrix(axis, centres, variance).T, backend, block_size)
            )
            self._centres.append(np.minimum(centres.astype(int), axis.size - 1))
        self.centre_weight = self.sample_cells(centre_weight)

    def sample_cells(self, image: ArrayOrTensor) -> ArrayOrTensor:
        """Return the pixel of `image` at the centre of each cell."""
        return image[self._centres[0][:, None], self._centres[1]]

    def interpolate_to_nodes(self, field: ArrayOrTensor) -> ArrayOrTensor:
        """Return the nodes between which bilinear interpolation gives the lattice's complex `field`."""
        along_y, along_x = self._to_nodes
        parts = along_x.apply_along_x(self._xp.stack([field.real, field.imag], 1).reshape(-1, field.shape[1]))
        return (along_y @ parts.reshape(len(field), -1)).reshape(-1, 2, parts.shape[1])

    def filter_cell_sums(self, sums: ArrayOrTensor) -> ArrayOrTensor:
        """Return the field that `PanelLattice.downsample_pixels` gives for the pixels which have these `sums`."""
        along_y, along_x = self._from_sums
        parts = along_x.apply_along_x((along_y @ sums.reshape(len(sums), -1)).reshape(-1, sums.shape[2]))
        field = self._xp.empty(parts[::2].shape, dtype=self._xp.complex64, device=parts.device)
        field.real[:], field.imag[:] = parts[::2], parts[1::2]
        return field


def _build_sharpened_matrix(axis: LatticeAxis, pixels: np.ndarray, blur_variance: float) -> np.ndarray:
    """Return the interpolation to the indices `pixels`, sharpened so as to cancel a blur of `blur_variance` px²."""
    positions = pixels - (axis.size - 1) / 2
    before, centre, after = (
        axis.build_interpolation_matrix(np.clip(positions + shift, *axis.positions[[0, -1]])) for shift in (-1, 0, 1)
    )
    return centre - np.float32(blur_variance / 2) * (before - 2 * centre + after)
