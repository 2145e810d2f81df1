"""Ground truth for moving traps: the simulator's intensity at each trap's centre, while the liquid crystal switches."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from benchmarks.whole_panel_truth import compute_window
from holo_lab.drivers.simulated.state import SimulationState


def compute_mean_time_constant_s(simulation: SimulationState) -> float:
    """Return τ, the mean of the true rise and fall times."""
    return (simulation.panel.rise_s + simulation.panel.fall_s) / 2


def compute_waist_px(simulation: SimulationState) -> float:
    """Return the true 1/e² intensity radius of an unaberrated spot, as the mean over both axes."""
    amplitude, waists_cycles = np.abs(simulation.panel.illumination), []
    for profile in (amplitude.sum(axis=0), amplitude.sum(axis=1)):
        spectrum = np.abs(np.fft.rfft(profile, 2**17))
        waists_cycles.append(np.argmax(spectrum < spectrum[0] / np.e) / 2**17)
    return float(np.mean(waists_cycles) * np.sqrt(abs(np.linalg.det(simulation.pointing.px_per_cycle))))


def measure_depth_ratios(
    simulation: SimulationState,
    holograms: Sequence[np.ndarray],
    trajectory_xy: np.ndarray,
    rate_hz: float,
    samples_per_step: int = 3,
) -> np.ndarray:
    """Play `holograms`, the first of them settled, and return each trap's depth over its first: (samples, traps).

    `trajectory_xy` (holograms, traps, 2) holds the intended positions. A trap's centre is the brightest point on the
    part of its path that the liquid crystal may still show.
    """
    window, clock, panel = compute_window(simulation, trajectory_xy.reshape(-1, 2)), simulation.clock, simulation.panel
    period_s, tau_s, last_index = 1 / rate_hz, compute_mean_time_constant_s(simulation), len(holograms) - 1
    lag_count = int(np.ceil((panel.latency_s + 2 * tau_s) * rate_hz))

    def measure_depths(index: int) -> np.ndarray:
        indices = np.linspace(max(index - lag_count, 0), min(index, last_index), 24).clip(0, last_index)
        low, fraction = indices.astype(int), (indices % 1)[:, None, None]
        xy = (1 - fraction) * trajectory_xy[low] + fraction * trajectory_xy[np.minimum(low + 1, last_index)]
        image = simulation.compute_power_fractions(window)
        return ndimage.map_coordinates(image, (xy - window[:2]).transpose(2, 0, 1)[::-1], mode="nearest").max(axis=0)

    simulation.show_levels(holograms[0])
    clock.sleep(1.0)
    depths = [measure_depths(0)]
    for index in range(1, len(holograms) + lag_count):
        if index <= last_index:
            simulation.show_levels(holograms[index])
        for _ in range(samples_per_step):
            clock.sleep(period_s / samples_per_step)
            depths.append(measure_depths(index))
    return np.array(depths) / depths[0]
