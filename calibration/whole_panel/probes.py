"""Probe spots for calibration: their arrangements, and their detection while the twin is still inaccurate."""

from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.calibration.common.drift_compensation import BEAM_BLOCKED_MESSAGE
from holo_lab.calibration.whole_panel.linearized_camera import IntensityFrame, LinearizedCamera
from holo_lab.core.errors import BeamBlockedError
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.frequency_grid import sample_image
from holo_lab.models.whole_panel.photometry import build_disc_mask, estimate_background, find_centroids
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.layout import compute_layout
from holo_lab.models.whole_panel.traps.wgs import SpotSolution, SpotSolver

_MAX_PROBE_CYCLES = 0.42
_STOP_MARGIN_LOBES = 3.5
"""It covers the main lobe, the penumbra and the uncertainty of the measured edge."""


@dataclass(frozen=True)
class ProbeMeasurement:
    """The measured centroid, in sensor pixels, and the peak of each probe."""

    xy: np.ndarray
    peak_intensity: np.ndarray
    relative_peak: np.ndarray
    """Measured / predicted peak intensity."""

    @property
    def is_detected(self) -> np.ndarray:
        """False for a probe that is vignetted or behind a stop."""
        return self.relative_peak > 0.1 * np.quantile(self.relative_peak, 0.8)


def select_measurable_probes(panel: SlmForwardModel, xy: np.ndarray, sensor_shape: tuple[int, int]) -> Spots:
    """Return spots at the measurable `xy` (n, 2) that are clear of stops and the zero order, or one at the origin."""
    field = panel.twin.field
    is_usable = compute_layout(panel, Spots.at(xy), sensor_shape).is_measurable
    is_usable &= np.abs(field.sensor_xy_to_frequency(xy)).max(axis=1) < _MAX_PROBE_CYCLES
    is_usable &= ~panel.is_on_zero_order(xy, 2.5) & _is_clear_of_stops(panel, xy)
    return Spots.at(xy[is_usable] if is_usable.any() else field.origin_xy)


def _is_clear_of_stops(panel: SlmForwardModel, xy: np.ndarray) -> np.ndarray:
    return panel.twin.field.contains_points(xy, _STOP_MARGIN_LOBES * panel.psf.lobe_px)


def create_jittered_grid(
    panel: SlmForwardModel, max_count: int, min_pitch_lobes: float, rng: np.random.Generator
) -> np.ndarray:
    """Return up to about `max_count` positions (n, 2) over the whole field, jittered so that ghosts miss them."""
    extent, lobe_px = panel.twin.field.extent, panel.psf.lobe_px
    size_xy = np.maximum(np.array(extent[2:]) - 8 * lobe_px, 1)
    pitch_px = max(np.sqrt(size_xy.prod() / max_count), min_pitch_lobes * lobe_px)
    x, y = (np.linspace(-size / 2, size / 2, max(2, round(size / pitch_px))) for size in size_xy)
    xy = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
    xy += rng.uniform(-0.2, 0.2, xy.shape) * pitch_px
    return extent.centre_xy + size_xy / 2 - np.abs(size_xy - np.abs(xy + size_xy / 2))  # reflected at the edges


def create_cluster(panel: SlmForwardModel, unit_xy: np.ndarray, max_side_count: int, pitch_lobes: float) -> np.ndarray:
    """Return a square array's positions (n, 2). `unit_xy` of 0 centres it in the field, and ±1 puts it in a corner.

    An array that a stop would cover is moved towards the field's origin.
    """
    extent, pitch_px = panel.twin.field.extent, pitch_lobes * panel.psf.lobe_px
    side_count = int(np.clip(0.7 * min(extent[2:]) / pitch_px, 3, max_side_count))
    margin_xy = np.maximum(np.array(extent[2:]) - (side_count + 1) * pitch_px, 0) / 2
    centres_xy = np.linspace(extent.centre_xy + unit_xy * margin_xy, panel.twin.field.origin_xy, 12)
    arrays = [Spots.square(side_count, side_count, pitch_px, centre_xy).xy for centre_xy in centres_xy]
    return max(arrays, key=lambda xy: _is_clear_of_stops(panel, xy).sum())


def create_harmonic_grid(panel: SlmForwardModel, side_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a random subset (n, 2) of a grid through the zero order, with about `side_count` points across the field.

    Every higher diffraction order falls on the grid, so the spots' powers are sensitive to the phase response.
    """
    field, lobe_px = panel.twin.field, panel.psf.lobe_px
    pitch_cycles = max(max(field.extent[2:]) / side_count / lobe_px, 7) * lobe_px / panel.twin.mean_px_per_cycle
    side_count += int(np.hypot(*field.carrier_xy) / pitch_cycles)  # the zero order may be outside the field
    cycles = Spots.square(2 * side_count + 1, 2 * side_count + 1, pitch_cycles, (0, 0), 25).xy
    return field.frequency_to_sensor_xy(cycles[rng.random(len(cycles)) < 0.85])


def capture_probe_frame(
    camera: LinearizedCamera, solver: SpotSolver, solution: SpotSolution, fill: float, margin_px: float
) -> IntensityFrame:
    """Show `solution`, and capture its spots with `margin_px` around them, exposed to `fill` of saturation."""
    panel, window = solver.panel, camera.compute_bounding_window(solver.spots.xy, margin_px)
    exposure_s = camera.compute_exposure(solution.power.max() * panel.psf.peak_intensity, fill)
    return camera.capture_frame(panel.encode_levels(solution.steps), window, exposure_s)


def measure_probe_spots(camera: LinearizedCamera, panel: SlmForwardModel, spots: Spots) -> ProbeMeasurement:
    """Show `spots` as a sum of gratings, and measure the brightest peak near each of them."""
    solver, psf = SpotSolver(panel, spots), panel.psf
    solution = solver.superpose_gratings()
    search_radius_px = min(
        0.4 * np.median(scipy.spatial.KDTree(spots.xy).query(spots.xy, 2)[0][:, 1]), 20 * psf.radius_px
    )
    frame = capture_probe_frame(camera, solver, solution, 0.5, search_radius_px + psf.radius_px)
    intensity, corner_xy = frame.intensity - estimate_background(frame.intensity), np.array(frame.window[:2])
    zero_order_xy = panel.twin.field.zero_order_xy - corner_xy
    box, mask = build_disc_mask(intensity.shape, zero_order_xy, 1.5 * psf.zero_order_radius_px)
    intensity[box.slices] *= 1 - mask
    smoothed = scipy.ndimage.gaussian_filter(intensity, max(psf.radius_px / 6, 0.7))
    maxima_xy, maxima = [], []
    for nominal_xy in spots.xy - corner_xy:
        box, mask = build_disc_mask(intensity.shape, nominal_xy, search_radius_px)
        row, column = np.unravel_index((smoothed[box.slices] * mask).argmax(), box.shape)
        maxima_xy.append((box.x + column, box.y + row))
        maxima.append(smoothed[box.y + row, box.x + column])
    snr, thresholds = np.quantile(maxima, 0.8) / np.sqrt(np.median(frame.variance)), camera.bench.settings.calibration
    if snr < thresholds.min_peak_snr:
        raise BeamBlockedError(
            f"The probe spots peak at {snr:.1f} times the camera's noise, and "
            f"{thresholds.format_limit('min_peak_snr')}. {BEAM_BLOCKED_MESSAGE}"
        )
    xy = find_centroids(intensity, np.array(maxima_xy), np.full(len(spots), psf.radius_px + 1)) + corner_xy
    peak = np.maximum(maxima, sample_image(smoothed, frame.window, xy))  # the peak may lie between pixels
    return ProbeMeasurement(xy=xy, peak_intensity=peak, relative_peak=peak / (solution.power * psf.peak_intensity))
