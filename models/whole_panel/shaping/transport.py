"""The smooth phase whose rays map the beam onto a target: optimal transport, by Sinkhorn's iteration.

It is an initial estimate without phase vortices, which gradient descent could not remove.
"""

import numpy as np
import scipy

from holo_lab.models.whole_panel.frequency_grid import SpatialFrequencyGrid, compute_cell_centres

_CELL_COUNT = 40
_ITERATION_COUNT = 150
_ENTROPY_WEIGHT = 0.02
_MAX_COARSE_LOBES = 70
"""A target that is more diffraction limits across gets more cells and less entropy, which blurs the mapping."""
_MAX_REFINEMENT = 3.3
"""A higher factor would let the kernels' products overflow double precision."""


def compute_transport_phase(
    grid: SpatialFrequencyGrid, target: np.ndarray, y_px: np.ndarray, x_px: np.ndarray
) -> np.ndarray:
    """Return the phase in radians at the SLM positions `y_px` × `x_px`, for a `target` intensity on `grid`."""
    twin = grid.twin
    support = target > 0.02 * target.max()
    rows, columns = (np.flatnonzero(support.any(axis=axis)) for axis in (1, 0))
    lobe_count = max(np.ptp(grid.y[rows]), np.ptp(grid.x[columns])) * max(twin.shape)
    refinement = float(np.clip((lobe_count / _MAX_COARSE_LOBES) ** 1.5, 1, _MAX_REFINEMENT))
    cell_count, entropy_weight = round(_CELL_COUNT * refinement), _ENTROPY_WEIGHT / refinement
    stride = 1 + max(np.ptp(rows), np.ptp(columns)) // (2 * cell_count)
    box = np.s_[rows[0] : rows[-1] + 1 : stride], np.s_[columns[0] : columns[-1] + 1 : stride]
    target_mass = scipy.ndimage.uniform_filter(target * support, 2 * (stride // 2) + 1)[box].clip(0).astype(float)
    cycles = grid.y[box[0]], grid.x[box[1]]
    centres = [(axis[0] + axis[-1]) / 2 for axis in cycles]
    half_bandwidth, half_size_px = max(np.ptp(axis) / 2 for axis in cycles) + 1e-9, max(twin.shape) / 2

    def build_kernels(positions_yx: tuple[np.ndarray, np.ndarray]) -> list[np.ndarray]:
        return [
            np.exp(np.outer(positions / half_size_px, (axis - centre) / half_bandwidth) / entropy_weight)
            for positions, axis, centre in zip(positions_yx, cycles, centres, strict=True)
        ]

    cells = compute_cell_centres(twin.shape[0], cell_count), compute_cell_centres(twin.shape[1], cell_count)
    indices = ((positions + size / 2).astype(int) for positions, size in zip(cells, twin.shape, strict=True))
    beam_mass = twin.beam[np.ix_(*indices)] ** 2.0
    (along_y, along_x), scaling = build_kernels(cells), target_mass
    for _ in range(_ITERATION_COUNT):
        scaling = target_mass / (along_y.T @ (beam_mass / (along_y @ scaling @ along_x.T)) @ along_x)
        scaling /= scaling.max()
    along_y, along_x = build_kernels((y_px, x_px))
    potential = entropy_weight * half_bandwidth * half_size_px * np.log(along_y @ scaling @ along_x.T)
    return 2 * np.pi * (potential + np.add.outer(centres[0] * y_px, centres[1] * x_px))
