"""The true complex field of a simulated bench, by a direct Fourier sum over its panel."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import ndimage, optimize

from benchmarks.whole_panel_truth import compute_frequencies, compute_lobe_radius_px
from holo_lab.core.records import Roi
from holo_lab.drivers.simulated.state import SimulationState
from holo_lab.models.whole_panel.spots import Spots


def sum_plane_waves(pupil: np.ndarray, beam: np.ndarray, cycles_xy: np.ndarray) -> np.ndarray:
    """Return the far field of `pupil` at `cycles_xy` (..., 2), with its phase about the centroid of `beam`'s power."""
    power, matrices = np.abs(beam) ** 2, []
    for axis in (0, 1):
        positions = np.arange(pupil.shape[1 - axis], dtype=float)
        positions -= np.average(positions, weights=power.sum(axis=axis))
        phase_rad = (-2 * np.pi * np.outer(cycles_xy[..., axis], positions)).astype(np.float32)
        matrices.append(np.cos(phase_rad) + 1j * np.sin(phase_rad))
    field = np.sum((matrices[1] @ pupil.astype(np.complex64)) * matrices[0], axis=1)
    return field.reshape(cycles_xy.shape[:-1])


def compute_true_pupil(simulation: SimulationState, levels: np.ndarray) -> np.ndarray:
    """Show `levels`, and return the settled field that leaves the panel."""
    simulation.show_levels(levels)
    simulation.clock.sleep(1.0)
    simulation.compute_power_fractions(Roi(0, 0, 8, 8))  # updates the field
    return simulation._field


def sum_lobe_powers(
    pupil: np.ndarray,
    spots: Spots,
    radius_px: float,
    convert_to_cycles: Callable[[np.ndarray], np.ndarray],
    pixel_width: float,
) -> np.ndarray:
    """Return the relative power within `radius_px` of each of `spots`, in its own plane.

    `convert_to_cycles` maps sensor positions (n, 2) to frequencies, and `pixel_width` is in units of the pitch.
    """
    y, x = ((np.arange(size) - (size - 1) / 2) / (min(pupil.shape) / 2) for size in pupil.shape)
    offsets_xy = np.mgrid[-1:1:11j, -1:1:11j].reshape(2, -1).T * radius_px
    coverage = np.clip((1 - np.hypot(*offsets_xy.T) / radius_px) * 5 + 0.5, 0, 1)
    offsets_xy, coverage, power = offsets_xy[coverage > 0], coverage[coverage > 0], np.zeros(len(spots))
    for z_waves in np.unique(spots.z):
        lens = np.outer(*(np.exp(-2j * np.pi * z_waves * axis**2) for axis in (y, x)))
        sensor_xy = spots.xy[spots.z == z_waves, None] + offsets_xy
        cycles_xy = convert_to_cycles(sensor_xy.reshape(-1, 2)).reshape(sensor_xy.shape)
        field = sum_plane_waves(pupil * lens, pupil, cycles_xy)
        power[spots.z == z_waves] = np.abs(field * np.sinc(pixel_width * cycles_xy).prod(axis=-1)) ** 2 @ coverage
    return power


def compute_true_trap_powers(
    simulation: SimulationState, levels: np.ndarray, spots: Spots, radius_px: float | None = None
) -> np.ndarray:
    """Show `levels`, and return the relative power in each trap's main lobe or `radius_px`, in its own plane."""
    pupil, radius_px = compute_true_pupil(simulation, levels), radius_px or compute_lobe_radius_px(simulation)
    return sum_lobe_powers(pupil, spots, radius_px, partial(compute_frequencies, simulation), 0.97)


def compute_ring_ratio(image: np.ndarray) -> float:
    """Return the brightest over the dimmest radial maximum of a ring of 3 to 20 px radius."""
    y, x = ndimage.center_of_mass(image * (image > 0.2 * image.max()))
    offsets = np.outer(np.exp(1j * np.linspace(0, 2 * np.pi, 72)), np.linspace(3, 20, 60))
    peaks = ndimage.map_coordinates(image, [y + offsets.imag, x + offsets.real]).max(axis=1)
    return float(peaks.max() / peaks.min())


def compute_true_field(simulation: SimulationState, levels: np.ndarray, window: Roi, stride: int = 1) -> np.ndarray:
    """Show `levels`, and return the field on every `stride`-th pixel of `window`. The lens must have no errors."""
    y, x = np.mgrid[window.slices][:, ::stride, ::stride]
    cycles_xy = compute_frequencies(simulation, np.column_stack([x.ravel(), y.ravel()])).reshape(*x.shape, 2)
    return sum_plane_waves(compute_true_pupil(simulation, levels), simulation.panel.illumination, cycles_xy)


def compute_overlap(field: np.ndarray, target: np.ndarray) -> float:
    """Return the fidelity of `field` to `target`."""
    field, target = field.astype(complex), target.astype(complex)
    return float(abs(np.vdot(target, field)) ** 2 / (np.vdot(target, target) * np.vdot(field, field)).real)


def compute_best_tilt_overlap(field: np.ndarray, target: np.ndarray) -> float:
    """Return the fidelity of `field` to `target`, both (rows, columns), with the best linear phase added."""
    positions = np.array(np.meshgrid(*(np.linspace(-1, 1, size) for size in field.shape), indexing="ij"))
    fit = optimize.minimize(
        lambda tilt_rad: -compute_overlap(field * np.exp(1j * np.tensordot(tilt_rad, positions, 1)), target), [0, 0]
    )
    return float(-fit.fun)
