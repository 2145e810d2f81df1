"""Join reconstructed tiles into one object.

Frames determine a tile's phase only up to a constant, and its slow variation only weakly. One least-squares problem
therefore gives every tile the smooth phase correction that makes it agree with its neighbours, and another does the
same for the amplitude.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre
from scipy import sparse
from scipy.sparse.linalg import spsolve

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.ptychography.tiling import TileCorner, Tiling

_DEGREE = 4
"""Of a tile's correction, along each axis."""
_TERM_COUNT = (_DEGREE + 1) ** 2
_PHASE_RIDGE_WEIGHTS = 1e-7 + 1e-3 * np.add.outer(*[np.arange(_DEGREE + 1)] * 2).ravel() ** 4.0
_AMPLITUDE_RIDGE_WEIGHTS = 1 + 100 * _PHASE_RIDGE_WEIGHTS
"""The frames measure the amplitude directly, so its corrections must not accumulate across the field."""
_CELL_PX = 5
"""Overlaps are compared in square cells of this many frame pixels."""


class _Overlap(NamedTuple):
    tile_indices: tuple[int, int]
    products: np.ndarray
    """(rows, columns) each cell's mean of the first tile times the conjugate of the second."""
    log_ratios: np.ndarray
    """(rows, columns) the logarithm of the ratio of the two tiles' RMS amplitudes in each cell."""
    terms: np.ndarray
    """(rows, columns, 2 · terms) the derivative of the phase of `products` by both tiles' coefficients."""


class _Equations(NamedTuple):
    """For each cell of an overlap: mismatch + terms · (both tiles' coefficients) = 0, with a weight."""

    tile_indices: tuple[int, int]
    mismatches: np.ndarray
    weights: np.ndarray
    terms: np.ndarray

    @classmethod
    def from_phasors(cls, tile_indices: tuple[int, int], phasors: np.ndarray, terms: np.ndarray) -> "_Equations":
        return cls(tile_indices, np.angle(phasors), np.abs(phasors), terms)


class TileMosaic:
    """Collects the tiles of `tiling`, each with `upsampling` object pixels per frame pixel.

    Attributes:
        preview: The tiles so far at the frames' resolution, without alignment or blending.
    """

    def __init__(self, tiling: Tiling, upsampling: int) -> None:
        self._tiling, self._upsampling = tiling, upsampling
        self._tiles: dict[TileCorner, np.ndarray] = {}
        axes = tiling.first_rows, tiling.first_columns
        self._weights = [self._compute_blend_weights(starts) for starts in axes]
        self._terms = legendre.legvander(np.linspace(-1, 1, tiling.tile_px * upsampling), _DEGREE)
        self.preview = np.zeros([starts[-1] + tiling.tile_px for starts in axes], np.complex64)

    def _compute_blend_weights(self, starts: list[int]) -> dict[int, np.ndarray]:
        size, scale = self._tiling.tile_px * self._upsampling, self._upsampling
        taper = np.minimum(np.arange(1, size + 1), np.arange(size, 0, -1)) ** 3.0
        total = np.zeros(starts[-1] * scale + size)
        for start in starts:
            total[start * scale :][:size] += taper
        return {start: (taper / total[start * scale :][:size]).astype(np.float32) for start in starts}

    def add_tile(self, corner: TileCorner, tile: np.ndarray) -> None:
        """Store the complex `tile` at `corner`."""
        self._tiles[corner] = tile.astype(np.complex64, copy=False)
        (top, left), coarse = corner, tile[:: self._upsampling, :: self._upsampling]
        self.preview[top : top + len(coarse), left : left + len(coarse)] = coarse * np.sign(coarse.sum()).conj()

    def blend_tiles(self, map_function: Callable[..., Iterable[Any]] = map) -> np.ndarray:
        """Return the complex object. Where no tile has been added, it is zero. `map_function` may be an executor's."""
        corners, scale, terms = sorted(self._tiles), self._upsampling, self._terms.astype(np.float32)
        sample = np.zeros(np.multiply(self.preview.shape, scale), np.complex64)

        def correct_tile(corner: TileCorner, coefficients: np.ndarray) -> np.ndarray:
            phase_rad, log_gain = terms @ coefficients.reshape(2, _DEGREE + 1, -1).astype(np.float32) @ terms.T
            weights = np.outer(*(weights[start] for weights, start in zip(self._weights, corner, strict=True)))
            tile = compute_phasor(phase_rad)
            tile *= self._tiles[corner]
            tile *= weights * np.exp(log_gain)
            return tile

        tiles = map_function(correct_tile, corners, self._solve_corrections(corners, map_function))
        for (top, left), tile in zip(corners, tiles, strict=True):
            sample[top * scale :, left * scale :][: len(tile), : len(tile)] += tile
        return sample

    def _measure_overlap(self, corners: list[TileCorner], first: TileCorner, second: TileCorner) -> _Overlap:
        size, offsets = len(self._terms), np.subtract(second, first) * self._upsampling
        cell_px = min(_CELL_PX * self._upsampling, size - offsets.max())
        counts = (size - offsets) // cell_px
        regions, terms = [], []
        for corner, starts, sign in ((first, offsets, 1), (second, (0, 0), -1)):
            rows, columns = (slice(start, start + n * cell_px) for start, n in zip(starts, counts, strict=True))
            regions.append(self._tiles[corner][rows, columns])
            y_terms, x_terms = (self._terms[axis][cell_px // 2 :: cell_px] for axis in (rows, columns))
            terms.append(sign * np.einsum("yi,xj->yxij", y_terms, x_terms).reshape(*counts, -1))
        products, first_power, second_power = (
            values.reshape(counts[0], cell_px, -1).mean(axis=1).reshape(*counts, cell_px).mean(axis=2)
            for values in (regions[0] * regions[1].conj(), *(np.abs(region) ** 2 for region in regions))
        )
        log_ratios = np.log((first_power + 1e-30) / (second_power + 1e-30)) / 2
        # A tile is least accurate at its edge.
        products *= np.outer(
            *(np.hanning(n + 2)[1:-1] if shift else np.ones(n) for n, shift in zip(counts, offsets, strict=True))
        )
        return _Overlap(
            (corners.index(first), corners.index(second)), products, log_ratios, np.concatenate(terms, axis=-1)
        )

    def _solve_corrections(self, corners: list[TileCorner], map_function: Callable[..., Iterable[Any]]) -> np.ndarray:
        """Return (tiles, 2, terms): the Legendre coefficients to add to each tile's phase and to its log amplitude."""
        rows, columns = self._tiling.first_rows, self._tiling.first_columns
        pairs = [((row, a), (row, b)) for row, (a, b) in product(rows, pairwise(columns))]
        pairs += [((a, column), (b, column)) for column, (a, b) in product(columns, pairwise(rows))]
        pairs = [pair for pair in pairs if set(pair) <= self._tiles.keys()]
        overlaps = list(map_function(lambda pair: self._measure_overlap(corners, *pair), pairs))
        coefficients = np.zeros((len(corners), _TERM_COUNT))
        scale = float(np.mean([np.abs(overlap.products).mean() for overlap in overlaps] or 0))
        if not scale:
            return np.zeros((len(corners), 2, _TERM_COUNT))

        def compute_mismatch(overlap: _Overlap) -> np.ndarray:
            phase_rad = overlap.terms @ coefficients[list(overlap.tile_indices)].ravel()
            return overlap.products * np.exp(1j * phase_rad) / scale

        # Phases are wrapped, so their differences between cells are matched first, and then the constants.
        equations = []
        for overlap, axis in product(overlaps, (0, 1)):
            cells = np.moveaxis(compute_mismatch(overlap), axis, 0)
            terms = np.diff(np.moveaxis(overlap.terms, axis, 0), axis=0)
            equations.append(_Equations.from_phasors(overlap.tile_indices, 10 * cells[1:] * cells[:-1].conj(), terms))
        coefficients += _solve_equations(equations, coefficients, _PHASE_RIDGE_WEIGHTS)
        coefficients[:, 0] = _synchronize_phases(
            [overlap.tile_indices for overlap in overlaps], [compute_mismatch(o).sum() for o in overlaps], len(corners)
        )
        equations = [_Equations.from_phasors(o.tile_indices, compute_mismatch(o), o.terms) for o in overlaps]
        coefficients += _solve_equations(equations, coefficients, _PHASE_RIDGE_WEIGHTS)
        equations = [_Equations(o.tile_indices, o.log_ratios, np.abs(o.products) / scale, o.terms) for o in overlaps]
        return np.stack([coefficients, _solve_equations(equations, 0 * coefficients, _AMPLITUDE_RIDGE_WEIGHTS)], axis=1)


def remove_wavefront(sample: np.ndarray, upsampling: int) -> np.ndarray:
    """Remove in place the tilt and the curvature that best fit the phase of `sample`.

    The frames cannot distinguish them from an offset of the LED array and from the spherical wave of a near LED.
    Return the tilt (2,) in cycles per frame pixel.
    """
    coarse = sample[::upsampling, ::upsampling]
    rows, columns = np.array(coarse.shape) // _CELL_PX
    cells = coarse[: rows * _CELL_PX, : columns * _CELL_PX].reshape(rows, _CELL_PX, columns, _CELL_PX).mean(axis=(1, 3))
    covariance, variance, means = 0.0, 1e-30, []
    for lines in (cells, cells.T):
        steps = lines[1:] * lines[:-1].conj()
        weights = np.minimum(np.abs(steps), np.median(np.abs(steps))) + 1e-30
        slopes, positions = np.angle(steps) / _CELL_PX, _CELL_PX * np.arange(1, len(lines))[:, None] - 0.5
        means.append([np.sum(weights * values) / weights.sum() for values in (positions, slopes)])
        covariance += np.sum(weights * (positions - means[-1][0]) * slopes)
        variance += np.sum(weights * (positions - means[-1][0]) ** 2)
    for axis, (centre_px, slope) in enumerate(means):
        offsets = np.arange(sample.shape[axis]) / upsampling - centre_px
        sample *= np.expand_dims(compute_phasor(-offsets * (slope + covariance / variance * offsets / 2)), 1 - axis)
    return np.array(means)[:, 1] / (2 * np.pi)


def _synchronize_phases(pairs: list[tuple[int, int]], products: list[complex], tile_count: int) -> np.ndarray:
    """Return (tiles,) the constants in radians that best cancel the phase of each pair's product."""
    matrix = sparse.coo_array((np.conj(products), tuple(np.transpose(pairs))), (tile_count,) * 2)
    matrix = matrix + matrix.conj().T
    degrees = abs(matrix).sum(axis=1)
    system = sparse.diags_array(degrees + 1e-6 * degrees.max()) - matrix
    return np.angle(spsolve(system.tocsc(), (np.arange(tile_count) == degrees.argmax()).astype(complex)))


def _solve_equations(equations: list[_Equations], coefficients: np.ndarray, ridge_weights: np.ndarray) -> np.ndarray:
    """Return the least-squares change of `coefficients` (tiles, terms), with a penalty of `ridge_weights` (terms,)."""
    ridge_weights = np.tile(ridge_weights, len(coefficients))
    right_side, blocks, indices = -ridge_weights * coefficients.ravel(), [], []
    right_side[::_TERM_COUNT] = 0  # any constant is as likely as another
    for tile_indices, mismatches, weights, terms in equations:
        design = terms.reshape(-1, 2 * _TERM_COUNT)
        weighted = design.T * weights.ravel()
        indices.append((np.array(tile_indices)[:, None] * _TERM_COUNT + np.arange(_TERM_COUNT)).ravel())
        right_side[indices[-1]] -= weighted @ mismatches.ravel()
        blocks.append(weighted @ design)
    rows, columns = np.broadcast_arrays(np.array(indices)[:, :, None], np.array(indices)[:, None])
    matrix = sparse.coo_array((np.ravel(blocks), (rows.ravel(), columns.ravel())), (coefficients.size,) * 2)
    return spsolve((matrix + sparse.diags_array(ridge_weights)).tocsc(), right_side).reshape(coefficients.shape)
