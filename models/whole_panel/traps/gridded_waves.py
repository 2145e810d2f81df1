"""The waves of many spots by a non-uniform FFT, whose run time hardly depends on the spot count.

Each wave, with its aberration, is a small patch of coefficients on an oversampled grid of spatial frequencies. The
patches are fitted by least squares at Chebyshev nodes, and form one sparse matrix.
"""

from functools import lru_cache
from math import prod
from typing import Self

import numpy as np
import scipy
from numpy.polynomial import chebyshev

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.lattice import LatticeAxis
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.wave_frame import WaveFrame
from holo_lab.models.whole_panel.traps.waves import add_tilt
from holo_lab.models.whole_panel.twin import MONOMIAL_COUNT, WholePanelTwin

_MIN_SPOT_COUNT = 200
"""For fewer spots, `WaveBasis` is as fast."""
_GRID_OVERSAMPLING = 1.35
_PLANE_WAVE_TAP_COUNT = 7
"""The side of a plane wave's patch. Its error is then below 0.1%."""
_MAX_TAP_COUNT = 24
_APODIZATION_BETA = 11.0


class _GridAxis:
    """The frequency grid for one lattice `axis`, and the fit of patches of `tap_count` coefficients along it."""

    def __init__(self, axis: LatticeAxis, tap_count: int) -> None:
        self.point_count, self._tap_count = len(axis.positions), tap_count
        self.size = scipy.fft.next_fast_len(
            int(np.ceil(_GRID_OVERSAMPLING * self.point_count)), real=True
        )  # factors up to 5
        self._period_px, self._origin_px = self.size * axis.spacing_px, axis.positions[0]
        self.nodes = chebyshev.chebpts1(int(1.25 * tap_count) + 2) * axis.positions[-1]
        self.scaling = self._compute_scaling(axis.positions).astype(np.float32)
        """The factor by which each lattice point of the inverse FFT is multiplied."""
        basis = np.exp(2j * np.pi * np.outer(self.nodes - self._origin_px, np.arange(tap_count)) / self._period_px)
        self.fit_matrix = np.linalg.pinv(basis * self._compute_scaling(self.nodes)[:, None], 1e-5).astype(np.complex64)

    def locate_patches(self, cycles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the grid indices (taps, spots) of patches at `cycles`, and the first taps' phases (nodes, spots)."""
        first_index = np.rint(cycles * self._period_px - (self._tap_count - 1) / 2)
        phase_rad = np.outer(2 * np.pi * (self.nodes - self._origin_px) / self._period_px, first_index)
        return (
            first_index.astype(np.int32) + np.arange(self._tap_count, dtype=np.int32)[:, None]
        ) % self.size, phase_rad

    def _compute_scaling(self, positions: np.ndarray) -> np.ndarray:
        """Return the reciprocal of a Kaiser–Bessel kernel's transform."""
        root = np.sqrt(_APODIZATION_BETA**2 - (np.pi * (_PLANE_WAVE_TAP_COUNT - 1) * positions / self._period_px) ** 2)
        return root / np.sinh(root) * np.sinh(_APODIZATION_BETA) / _APODIZATION_BETA


_get_grid_axis = lru_cache(8)(_GridAxis)


@lru_cache(4)
def _compute_scaling_image(along_y: _GridAxis, along_x: _GridAxis) -> np.ndarray:
    """It is complex, because a product of mixed types is several times slower."""
    return np.outer(along_y.scaling, along_x.scaling).astype(np.complex64)


class GriddedWaveBasis:
    """A `SpotWaveBasis` for many spots with no charge and little defocus, on the CPU. Create it with `from_spots`."""

    def __init__(
        self, frame: WaveFrame, phases: np.ndarray, tilt_xy: np.ndarray | None, tap_counts_yx: list[int]
    ) -> None:
        self.frame, self.lattice, self.weight = frame, frame.lattice, frame.weight
        self.reference_coefficients = frame.reference_coefficients
        self.cost = prod(self.lattice.shape) * (len(phases) + 30)
        """That of `WaveBasis`, so that both get the same iteration counts."""
        self._y, self._x = map(_get_grid_axis, (self.lattice.y, self.lattice.x), tap_counts_yx)
        self._scaling = _compute_scaling_image(self._y, self._x)
        twin, phases = frame.panel.twin, phases - self.reference_coefficients
        self._patches = self._tilted_patches = self._fit_patches(twin, phases)
        if tilt_xy is not None and tilt_xy.any():
            self._tilted_patches = self._fit_patches(twin, add_tilt(twin, phases, tilt_xy))

    @classmethod
    def from_spots(
        cls, panel: SlmForwardModel, spots: Spots, tilt_xy: np.ndarray | None, is_coarse: bool = False
    ) -> Self | None:
        """Return the basis, or None if it does not suit `spots`. The arguments are those of `SpotWaveBasis`."""
        if len(spots) < _MIN_SPOT_COUNT or spots.charge.any() or panel.xp is not np:
            return None
        twin, phases = panel.twin, panel.twin.compute_focus_coefficients(spots.xy, spots.z)
        if is_coarse:
            phases += twin.field.compute_aberration(spots.xy)
        return cls.from_frame(WaveFrame(panel, phases, spots.charge, is_coarse), phases, tilt_xy)

    @classmethod
    def from_frame(cls, frame: WaveFrame, phases: np.ndarray, tilt_xy: np.ndarray | None = None) -> Self | None:
        """Return the basis of uncharged waves with the polynomials `phases`, or None if it does not suit them."""
        if len(phases) < _MIN_SPOT_COUNT or frame.panel.xp is not np:
            return None
        twin, relative_phases, tap_counts_yx = frame.panel.twin, phases - frame.reference_coefficients, []
        for axis, cycles in zip(
            (frame.lattice.y, frame.lattice.x), _compute_local_frequencies(twin, relative_phases), strict=True
        ):
            chirp_taps = np.ptp(cycles, axis=0).max() * _GRID_OVERSAMPLING * 2 * axis.positions[-1]
            tap_counts_yx.append(_PLANE_WAVE_TAP_COUNT + int(np.ceil(chirp_taps - 0.01)))
        return cls(frame, phases, tilt_xy, tap_counts_yx) if max(tap_counts_yx) <= _MAX_TAP_COUNT else None

    def superpose_waves(self, amplitudes: np.ndarray) -> np.ndarray:
        """Return the sum on the lattice of the waves with these complex `amplitudes` (spots,)."""
        grid = (self._tilted_patches.T @ amplitudes.astype(np.complex64)).reshape(self._y.size, self._x.size)
        grid = scipy.fft.ifft(grid, axis=0, norm="forward", overwrite_x=True)[: self._y.point_count]
        return scipy.fft.ifft(grid, norm="forward", overwrite_x=True)[:, : self._x.point_count] * self._scaling

    def compute_overlaps(self, field: np.ndarray) -> np.ndarray:
        """Return the inner product (spots,) of each untilted wave with a `field` on the lattice."""
        return self._compute_row_overlaps(self._transform_rows(field.conj() * self._scaling)).astype(complex)

    def compute_mode_overlaps(self, field: np.ndarray, modes_y: np.ndarray, modes_x: np.ndarray) -> np.ndarray:
        """Return `compute_overlaps` (spots, y modes, x modes) of `field` times each product of real modes."""
        conjugate = field.conj() * self._scaling
        row_transforms = (self._transform_rows(conjugate * mode) for mode in modes_x.T)
        overlaps = [[self._compute_row_overlaps(rows * mode[:, None]) for mode in modes_y.T] for rows in row_transforms]
        return np.transpose(overlaps)

    def _transform_rows(self, conjugate: np.ndarray) -> np.ndarray:
        return scipy.fft.ifft(conjugate, self._x.size, norm="forward")

    def _compute_row_overlaps(self, rows: np.ndarray) -> np.ndarray:
        return (self._patches @ scipy.fft.ifft(rows, self._y.size, axis=0, norm="forward").ravel()).conj()

    def _fit_patches(self, twin: WholePanelTwin, phases: np.ndarray) -> "scipy.sparse.csr_array":
        """Return the sparse (spots, grid points) coefficients of the waves with the polynomials `phases`."""
        (rows, phase_y), (columns, phase_x) = (
            axis.locate_patches((cycles.min(axis=0) + cycles.max(axis=0)) / 2)
            for axis, cycles in zip((self._y, self._x), _compute_local_frequencies(twin, phases), strict=True)
        )
        # The large linear terms cancel in double precision. Spots are the last axis, so that inner loops are long.
        monomials_y, monomials_x = map(twin.evaluate_monomials, (self._y.nodes, self._x.nodes))
        phase_y = _wrap_phase(monomials_y @ phases[:, :, 0].T - phase_y)
        phase_x = _wrap_phase(monomials_x[:, 1:] @ phases[:, 0, 1:].T - phase_x)
        mixed = phases[:, 1:, 1:].reshape(len(phases), -1).T.astype(np.float32)
        if mixed.any():
            phase_rad = np.kron(monomials_y[:, 1:], monomials_x[:, 1:]).astype(np.float32) @ mixed
            phase_rad = phase_rad.reshape(len(phase_y), *phase_x.shape) + phase_y[:, None] + phase_x
            patches = self._y.fit_matrix @ (self._x.fit_matrix @ compute_phasor(phase_rad)).reshape(len(phase_y), -1)
        else:
            patches = (self._y.fit_matrix @ compute_phasor(phase_y))[:, None] * (
                self._x.fit_matrix @ compute_phasor(phase_x)
            )
        indices = (rows[:, None] * self._x.size + columns).reshape(-1, len(phases))
        row_starts = np.arange(len(phases) + 1, dtype=np.int32) * len(indices)
        shape = len(phases), self._y.size * self._x.size
        return scipy.sparse.csr_array((patches.reshape(indices.shape).T.ravel(), indices.T.ravel(), row_starts), shape)


def _wrap_phase(phase_rad: np.ndarray) -> np.ndarray:
    """Return `phase_rad` within ±π, in single precision."""
    return (phase_rad - 2 * np.pi * np.rint(phase_rad / (2 * np.pi))).astype(np.float32)


def _compute_local_frequencies(twin: WholePanelTwin, phases: np.ndarray) -> np.ndarray:
    """Return the waves' frequencies (2, 9, spots) along y and along x at 9 points of the SLM, in cycles per pixel."""
    matrix = _compute_frequency_matrix(twin.shape, twin.radius_px)
    return (matrix @ phases.reshape(len(phases), -1).T).reshape(2, -1, len(phases))


@lru_cache(4)
def _compute_frequency_matrix(shape: tuple[int, int], radius_px: float) -> np.ndarray:
    y, x = (np.vander(np.array([-0.5, 0, 0.5]) * size / radius_px, MONOMIAL_COUNT, increasing=True) for size in shape)
    derivative = np.diag(np.arange(1, MONOMIAL_COUNT), 1) / (2 * np.pi * radius_px)
    return np.vstack([np.kron(y @ derivative, x), np.kron(y, x @ derivative)])
