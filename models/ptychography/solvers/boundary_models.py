"""Forward models of a periodic field, with three treatments of subpixel shifts.

They apply to frames that correlate across opposite edges. With a strong phase and moderate overlap, only the
matching model gives a sharp result, so the one with the lowest misfit is selected.
"""

from collections.abc import Iterator
from dataclasses import fields
from functools import cached_property
from itertools import islice

import numpy as np
from scipy import fft

from holo_lab.models.ptychography.forward_model import MicroscopeModel
from holo_lab.models.ptychography.geometry import ScanGeometry
from holo_lab.models.ptychography.solvers.classical import iter_alternating_projections
from holo_lab.models.ptychography.solvers.loss import compute_residual

_MAX_SMALL_PROBLEM_SIZE = 12e6
"""Sources times object pixels. Above it, trying every model costs more than the reconstruction."""
_MIN_EDGE_CORRELATION_RATIO = 0.4
_PRUNE_RATIO = 1.5
"""A candidate gets no further passes while its residual exceeds the lowest by this factor."""


class PeriodicMicroscope(MicroscopeModel):
    """A periodic sample: its spectrum is discrete, and a clear pupil passes or blocks each frequency entirely."""

    @cached_property
    def shifted_pupils(self) -> np.ndarray:
        """(sources, width, width) a binary disc around each window's exact centre."""
        y, x = (np.arange(len(self.pupil)) - len(self.pupil) // 2 - self.subpixel_offsets[..., None]).swapaxes(0, 1)
        radius_px = self.scan.pupil_radius * self.grid_px
        return (np.hypot(y[:, :, None], x[:, None]) <= radius_px + 1e-6).astype(np.complex64)


class RoundedShiftMicroscope(MicroscopeModel):
    """Every window is centred on the nearest integer pixel."""

    @cached_property
    def subpixel_offsets(self) -> np.ndarray:
        """(sources, 2) zeros."""
        return np.zeros_like(self.scan.positions_m)


class TiltedWaveMicroscope(RoundedShiftMicroscope):
    """A sample that ends at the field's edges, times a tilted wave: its spectrum is resampled for each window."""

    @cached_property
    def _resampling_matrices(self) -> tuple[np.ndarray, np.ndarray]:
        """A (width, object_px) matrix for each distinct shift along an axis, and each source's two matrix indices."""
        shifts, indices = np.unique(np.round(self.scan.window_centres * self.grid_px, 4), return_inverse=True)
        width, size = len(self.pupil), self.object_px
        kernels = fft.ifft(np.exp(-2j * np.pi * np.outer(shifts, np.arange(size) / size))).astype(np.complex64)
        lags = (np.arange(size) - size // 2) - (np.arange(width) - width // 2)[:, None]
        return np.ascontiguousarray(kernels[:, lags % size]), indices.reshape(-1, 2)

    def extract_windows(self, spectrum: np.ndarray, sources: slice) -> np.ndarray:
        """Return the windows (sources, width, width) of `spectrum`, resampled at their exact centres."""
        matrices, indices = self._resampling_matrices
        strips = {row: matrices[row] @ spectrum for row in set(indices[sources, 0])}
        return np.array([strips[row] @ matrices[column].T for row, column in indices[sources]])

    def add_windows(self, spectrum: np.ndarray, windows: np.ndarray, sources: slice) -> None:
        """Apply the adjoint of `extract_windows` to `windows`, and add the result to `spectrum` in place."""
        matrices, indices = self._resampling_matrices
        rows, columns = indices[sources].T
        for row in set(rows):
            strip = sum(windows[index].conj() @ matrices[columns[index]] for index in np.flatnonzero(rows == row))
            spectrum += (matrices[row].T @ strip).conj()


def has_periodic_edges(measured: np.ndarray) -> bool:
    """Return whether opposite edges of the frames `measured` correlate about as well as adjacent rows or columns do."""
    for edges in (measured[:, [-2, -1, 0, 1]], measured[:, :, [-2, -1, 0, 1]].swapaxes(1, 2)):
        lines = edges - edges.mean(axis=2, keepdims=True)
        lines /= np.linalg.norm(lines, axis=2, keepdims=True) + 1e-12
        before, across, after = np.vecdot(lines[:, 1:], lines[:, :-1]).mean(axis=0)
        if across < _MIN_EDGE_CORRELATION_RATIO * max(0.1, (before + after) / 2):
            return False
    return True


def is_small_problem(microscope: MicroscopeModel) -> bool:
    """Return whether trying every boundary model is cheap."""
    return microscope.scan.source_count * (microscope.frame_px * microscope.upsampling) ** 2 <= _MAX_SMALL_PROBLEM_SIZE


def select_boundary_model(scan: ScanGeometry, measured: np.ndarray, upsampling: int) -> tuple[MicroscopeModel, float]:
    """Return the ideal microscope that best fits the amplitudes `measured`, and its residual.

    Each candidate is scored after a few passes of alternating projections.
    """

    def run_passes(pass_count: int, candidate: MicroscopeModel, spectra: Iterator[np.ndarray]) -> float:
        *_, spectrum = islice(spectra, pass_count)
        return compute_residual(candidate.predict_amplitudes(spectrum), measured)

    frame_px = measured.shape[-1]
    candidates = [periodic := PeriodicMicroscope.create_ideal(scan, frame_px, False, upsampling)]
    is_small = is_small_problem(periodic)
    if is_small and np.abs(periodic.subpixel_offsets).max() > 0.01:
        model_types = RoundedShiftMicroscope, TiltedWaveMicroscope
        candidates += [model_type.create_ideal(scan, frame_px, False, upsampling) for model_type in model_types]
    candidates.append(MicroscopeModel.create_ideal(scan, frame_px, True, upsampling))
    # From a flat initial phase, a steep phase leaves vortices, whose error masks the differences between candidates.
    probe_pass_count, margin_penalty = (8, 1.5) if is_small else (2, 1.15)
    use_ray_optics = min(
        (False, True),
        key=lambda flag: run_passes(probe_pass_count, periodic, iter_alternating_projections(periodic, measured, flag)),
    )
    runs = [iter_alternating_projections(candidate, measured, use_ray_optics) for candidate in candidates]
    # The margin's extra unknowns lower any residual, increasingly so with more passes.
    penalty_factors, residuals = np.array([1] * (len(candidates) - 1) + [margin_penalty]), np.zeros(len(candidates))
    for pass_count in (5, 7, 13) if is_small else (4,):
        scores = residuals * penalty_factors
        for index in np.flatnonzero(scores <= _PRUNE_RATIO * scores.min()):
            residuals[index] = run_passes(pass_count, candidates[index], runs[index])
    best = int(np.argmin(residuals * penalty_factors))
    return candidates[best], float(residuals[best])


def to_adjustable_microscope(microscope: MicroscopeModel) -> MicroscopeModel:
    """Return the closest model whose pupil and pose can be fitted."""
    if type(microscope) is MicroscopeModel:
        return microscope
    return MicroscopeModel(**{field.name: getattr(microscope, field.name) for field in fields(microscope)})
