"""Ground truth for the whole-panel benchmarks: the simulator's noise-free intensity and its true parameters."""

import numpy as np
from scipy import ndimage

from holo_lab.core.records import Roi
from holo_lab.drivers.simulated.state import SimulationState


def compute_pupil(simulation: SimulationState, sensor_xy: np.ndarray) -> np.ndarray:
    """Return the true complex field on the SLM, including the lens's aberration at `sensor_xy`."""
    panel, shape = simulation.panel, simulation.options.panel_shape
    phase = (panel.stroke_map - 1) * panel.response_rad[len(panel.response_rad) // 2]
    if simulation.lens:
        y, x = ((np.arange(size) - (size - 1) / 2) / (min(shape) / 2) for size in shape)
        points = (x + 1j * y[:, None]).ravel()
        phase = phase + simulation.lens.compute_aberration(
            sensor_xy[None], points, simulation.pointing.px_per_cycle
        ).reshape(shape)
    field = panel.illumination * np.exp(1j * phase)
    return field if panel.response_rad[-1] > 0 else field.conj()


def compute_strehl_ratio(field: np.ndarray) -> float:
    """Return the peak of the far field of `field`, at any position, over the peak with a flat wavefront."""
    block = max(1, min(field.shape) // 64)
    rows, columns = (size // block for size in field.shape)
    field = field[: rows * block, : columns * block]
    coarse = field.reshape(rows, block, columns, block).sum(axis=(1, 3)).astype(np.complex64)
    return float((np.abs(np.fft.fft2(coarse, (1024, 1024))).max() / np.abs(field).sum()) ** 2)


def compute_frequencies(simulation: SimulationState, xy: np.ndarray) -> np.ndarray:
    """Return the true gratings (n, 2), in cycles per pixel, that steer to the sensor positions `xy`."""
    undistorted_xy = np.column_stack(simulation.lens.remove_distortion(*xy.T)) if simulation.lens else xy
    return (undistorted_xy - simulation.pointing.zero_order_xy - simulation.shift_xy) @ np.linalg.inv(
        simulation.pointing.px_per_cycle
    ).T


def compute_lobe_radius_px(simulation: SimulationState) -> float:
    """Return a main lobe's radius: 1.2 diffraction limits, or three rms spot widths if the beam is narrow."""
    profile = np.sum(np.abs(simulation.panel.illumination) ** 2, axis=0)
    width_px = np.sqrt(np.cov(np.arange(len(profile)), aweights=profile, ddof=0))
    radius_cycles = max(1.2 / min(simulation.options.panel_shape), 3 / (4 * np.pi * width_px))
    return float(radius_cycles * np.sqrt(abs(np.linalg.det(simulation.pointing.px_per_cycle))))


def compute_window(simulation: SimulationState, xy: np.ndarray) -> Roi:
    """Return the bounding box of spots at `xy` (n, 2), clipped to the sensor."""
    low = np.maximum(xy.min(axis=0) - 2.5 * compute_lobe_radius_px(simulation), 0).astype(int)
    high = np.minimum(
        xy.max(axis=0) + 2.5 * compute_lobe_radius_px(simulation), simulation.options.sensor_shape[::-1]
    ).astype(int)
    return Roi(*low.tolist(), *(high - low).tolist())


def integrate_lobes(
    simulation: SimulationState,
    intensity: np.ndarray,
    xy: np.ndarray,
    max_radius_px: float = np.inf,
    is_resolved: np.ndarray | bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the main-lobe power and the centroid error in pixels of spots at `xy` (n, 2) in `intensity`.

    The disc follows the centroid only where `is_resolved`.
    """
    radius = min(compute_lobe_radius_px(simulation), max_radius_px)
    y, x = np.mgrid[-radius:radius:25j, -radius:radius:25j]
    x, y = x[np.hypot(x, y) <= radius], y[np.hypot(x, y) <= radius]
    spline, centroid_xy = ndimage.spline_filter(intensity), xy.copy()
    for _ in range(8):
        values = ndimage.map_coordinates(spline, [centroid_xy[:, 1:] + y, centroid_xy[:, :1] + x], prefilter=False)
        step_xy = np.clip(np.column_stack([values @ x, values @ y]) / values.sum(axis=1, keepdims=True), -1, 1)
        centroid_xy += step_xy * np.reshape(is_resolved, (-1, 1))
    return values.sum(axis=1) * (radius / 12) ** 2, np.hypot(*(centroid_xy - xy).T)


def evaluate_spots(simulation: SimulationState, levels: np.ndarray, xy: np.ndarray) -> tuple[float, float, float]:
    """Show `levels`, and return the spread, the maximum position error and the efficiency of spots at `xy`."""
    window = compute_window(simulation, xy)
    simulation.show_levels(levels)
    simulation.clock.sleep(1.0)
    power, error_px = integrate_lobes(simulation, simulation.compute_power_fractions(window), xy - window[:2])
    return float(power.std() / power.mean()), float(error_px.max()), float(power.sum())
