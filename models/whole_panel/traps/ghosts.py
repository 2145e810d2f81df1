"""Detection of ghost traps: unwanted diffraction orders of a spot hologram."""

from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.lattice import LatticeAxis
from holo_lab.models.whole_panel.traps.wgs import SpotSolution, SpotSolver

_SAMPLES_PER_RADIUS = 4
_CENTROID_ITERATION_COUNT = 6


@dataclass(frozen=True)
class GhostTrap:
    """An unwanted spot at (`x`, `y`), in sensor pixels."""

    x: float
    y: float
    strength: float
    """The predicted power in its main lobe, over the mean power of the requested spots."""


def find_brightest_ghost(solver: SpotSolver, solution: SpotSolution, radius_px: np.ndarray) -> GhostTrap:
    """Search the SLM's whole first Nyquist zone at z = 0, on the sensor or not, for the brightest ghost of `solution`.

    The zero order and the spots of `solver`, whose radii are `radius_px`, are excluded.
    """
    panel, twin = solver.panel, solver.panel.twin
    mean_xy = solver.spots.xy.mean(axis=0)
    reference_phase = panel.compute_reference_phase(twin.compute_focus_coefficients(mean_xy))
    parts = panel.compute_field(solution.steps, reference_phase, panel.beam)
    field = np.empty(twin.shape, np.complex64)
    field.real, field.imag = map(panel.backend.to_numpy, parts)
    size_xy, carrier_xy = np.array(twin.shape[::-1]), twin.field.sensor_xy_to_frequency(mean_xy)
    lobe_mode = panel.backend.to_numpy(panel.lobe_weight / (panel.beam + 1e-20))
    spectrum = scipy.fft.fftshift(np.abs(scipy.fft.fft2(field * lobe_mode, overwrite_x=True)))
    for axis, size in enumerate(size_xy):
        cycles = (scipy.fft.fftshift(scipy.fft.fftfreq(size)) + carrier_xy[axis] + 0.5) % 1 - 0.5
        spectrum *= np.expand_dims(np.sinc(cycles).astype(np.float32), axis)
    spectrum *= spectrum
    # 2×2 sums reduce the scalloping loss of a ghost that lies between frequency bins.
    spectrum = spectrum[:-1] + spectrum[1:]
    spectrum = spectrum[:, :-1] + spectrum[:, 1:]
    centre_bin_xy = size_xy // 2 - 0.5

    excluded_cycles = twin.field.sensor_xy_to_frequency(np.vstack([solver.spots.xy, twin.field.zero_order_xy]))
    radii_px = np.append(radius_px + panel.psf.radius_px, 1.5 * panel.psf.zero_order_radius_px)
    bins_per_px = size_xy.max() / twin.mean_px_per_cycle
    excluded_bins = ((excluded_cycles - carrier_xy) * size_xy + centre_bin_xy) % size_xy
    _zero_discs(spectrum, excluded_bins, radii_px * bins_per_px + 0.5)

    peak_xy = (np.array(np.unravel_index(spectrum.argmax(), spectrum.shape))[::-1] - centre_bin_xy) / size_xy
    cycles_xy, power = _integrate_lobe(panel, field, peak_xy)
    xy = twin.field.frequency_to_sensor_xy((cycles_xy + carrier_xy + 0.5) % 1 - 0.5)
    strength = power * twin.field.compute_envelope(xy) / solution.power.mean()
    return GhostTrap(x=float(xy[0]), y=float(xy[1]), strength=float(strength))


def _integrate_lobe(panel: SlmForwardModel, field: np.ndarray, cycles_xy: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the centroid, in cycles per pixel, and the power of the lobe near `cycles_xy` in the far field of `field`.

    An ideal spot with the whole beam has a power of 1. A ghost is often aberrated, so its peak would understate it.
    """
    twin, psf = panel.twin, panel.psf
    half_width_xy = psf.radius_px * np.linalg.norm(np.linalg.inv(twin.field.px_per_cycle), axis=1)
    steps = np.arange(-2 * _SAMPLES_PER_RADIUS, 2 * _SAMPLES_PER_RADIUS + 1) / _SAMPLES_PER_RADIUS
    cycles_x, cycles_y = cycles_xy[:, None] + np.outer(half_width_xy, steps)
    along_y = LatticeAxis(twin.shape[0], 1).build_fourier_matrix(cycles_y)
    along_x = LatticeAxis(twin.shape[1], 1).build_fourier_matrix(cycles_x)
    intensity = np.abs(along_y @ field @ along_x.T).ravel() ** 2 + 1e-30
    sample_xy = np.stack(np.meshgrid(cycles_x, cycles_y), axis=-1).reshape(-1, 2)
    for _ in range(_CENTROID_ITERATION_COUNT):
        distance = np.hypot(*twin.field.px_per_cycle @ (sample_xy - cycles_xy).T) / psf.radius_px
        lobe = intensity * np.clip((1 - distance) * _SAMPLES_PER_RADIUS + 0.5, 0, 1)
        cycles_xy = lobe @ sample_xy / lobe.sum()
    cell_area_px = half_width_xy.prod() * (twin.mean_px_per_cycle / _SAMPLES_PER_RADIUS) ** 2
    return cycles_xy, float(lobe.sum() * cell_area_px / (psf.total_power * psf.main_lobe_fraction))


def _zero_discs(image: np.ndarray, xy: np.ndarray, radii: np.ndarray) -> None:
    """Set discs of `image` to 0 in place, with a scanline fill that is vectorised over the discs."""
    row_count, column_count = image.shape
    max_offset = int(min(radii.max(), row_count)) + 1
    edges = np.zeros((row_count, column_count + 1), np.int16)
    for offset in range(-max_offset, max_offset + 1):
        row = np.rint(xy[:, 1]).astype(int) + offset
        squared_half_chord = radii**2 - (row - xy[:, 1]) ** 2
        intersects = (squared_half_chord > 0) & (row >= 0) & (row < row_count)
        for side in (-1, 1):
            edge_x = xy[intersects, 0] + side * np.sqrt(squared_half_chord[intersects])
            np.add.at(edges, (row[intersects], np.clip(np.ceil(edge_x), 0, column_count).astype(int)), -side)
    rows = np.flatnonzero(edges.any(axis=1))
    image[rows] *= np.cumsum(edges[rows, :-1], axis=1, dtype=np.int16) == 0
