"""Photometry of spots: their powers, with noise and systematic error, and their centroids."""

from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.calibration.whole_panel.linearized_camera import IntensityFrame
from holo_lab.models.numerics.polynomials import evaluate_legendre_basis
from holo_lab.models.whole_panel.photometry import (
    estimate_background,
    find_centroids,
    find_common_offset,
    integrate_discs,
)

SEARCH_RADII = 5


@dataclass(frozen=True)
class SpotMeasurement:
    """The photometry of one frame. Every array has one entry per spot."""

    power: np.ndarray
    """The intensity summed over the main lobe."""
    noise: np.ndarray
    """The standard deviation of `power`."""
    bias: np.ndarray
    """The plausible size of the systematic error of `power`, from the frame's `bias`."""
    xy: np.ndarray
    is_saturated: np.ndarray
    peak_intensity: float


def measure_spots(
    frame: IntensityFrame,
    xy: np.ndarray,
    radius_px: np.ndarray,
    is_focused: np.ndarray,
    shared_background: float | None = None,
    shift_xy: np.ndarray | None = None,
) -> SpotMeasurement:
    """Integrate spots near the sensor positions `xy` (n, 2) over discs of `radius_px`.

    Centroids are measured only where `is_focused`. The other spots get the offset that all have in common.
    A frame that is one of several planes has a `shared_background`. The light of the other planes would bias its own
    estimate, and displaces single centroids, so its discs follow only their mean. `shift_xy` (n, 2) is the
    displacement that side lobes are predicted to give faint spots. Their centroids are unreliable, and move no disc.
    """
    background = estimate_background(frame.intensity) if shared_background is None else shared_background
    intensity, disc_xy = frame.intensity - background, xy - frame.window[:2]
    centroid_xy = disc_xy.copy()
    if is_focused.any():
        radius = float(np.median(radius_px[is_focused]))
        gap_px = np.median(scipy.spatial.KDTree(disc_xy).query(disc_xy, 2)[0][:, 1])
        max_offset_px = min(SEARCH_RADII * radius, 0.45 * gap_px)
        disc_xy = disc_xy + find_common_offset(intensity, disc_xy[is_focused], radius, max_offset_px)
        centroid_xy = disc_xy.copy()
        centroid_xy[is_focused] = find_centroids(intensity, disc_xy[is_focused], radius_px[is_focused])
        is_displaced = is_focused & (False if shift_xy is None else shift_xy.any(axis=1))
        if (is_fitted := is_focused & ~is_displaced).any():
            offsets_xy = fit_smooth_offsets(disc_xy[is_fitted], (centroid_xy - disc_xy)[is_fitted])
            disc_xy[is_fitted] += offsets_xy if shared_background is None else offsets_xy.mean(axis=0)
            disc_xy[is_displaced] += offsets_xy.mean(axis=0)
        if shift_xy is not None:
            disc_xy[is_displaced] += shift_xy[is_displaced]
    images = np.stack([intensity, frame.variance, frame.bias, frame.is_saturated])
    power, variance, bias, saturated_area = integrate_discs(images, disc_xy, radius_px)
    nearest_xy = np.clip(np.rint(disc_xy).astype(int), 0, np.array(intensity.shape[::-1]) - 1)
    peak = max(
        intensity[max(y - r, 0) : y + r + 1, max(x - r, 0) : x + r + 1].max()
        for (x, y), r in zip(nearest_xy, radius_px.astype(int), strict=True)
    )
    return SpotMeasurement(
        power=power,
        noise=np.sqrt(variance),
        bias=bias,
        xy=centroid_xy + frame.window[:2],
        is_saturated=saturated_area > 0.5,
        peak_intensity=float(peak),
    )


def merge_measurements(measurements: list[SpotMeasurement], order: np.ndarray) -> SpotMeasurement:
    """Concatenate `measurements`, and select their spots by the indices `order`."""
    arrays = {
        name: np.concatenate([getattr(measurement, name) for measurement in measurements])[order]
        for name in ("power", "noise", "bias", "xy", "is_saturated")
    }
    return SpotMeasurement(**arrays, peak_intensity=max(measurement.peak_intensity for measurement in measurements))


def fit_smooth_offsets(xy: np.ndarray, offsets_xy: np.ndarray) -> np.ndarray:
    """Return a robust polynomial fit to `offsets_xy` (n, 2) at `xy`. Its degree, at most 3, grows with n."""
    degree = int(np.searchsorted([6, 16, 40], len(xy), side="right"))
    terms = evaluate_legendre_basis((xy - xy.mean(axis=0)) / (np.ptp(xy, axis=0).max() / 2 + 1), degree)
    weight = np.ones((len(xy), 1))
    for _ in range(4):
        fitted_xy = terms @ np.linalg.lstsq(terms * weight, offsets_xy * weight, rcond=1e-3)[0]
        residual_px = np.hypot(*(offsets_xy - fitted_xy).T)[:, None]
        weight = 1 / np.hypot(1, residual_px / (2 * np.median(residual_px) + 0.02))
    return fitted_xy


def compute_log_ratio(measurement: SpotMeasurement, predicted: np.ndarray) -> np.ndarray:
    """Return log(measured / `predicted` power), (n,). It is NaN for a spot that is saturated or within the noise."""
    is_valid = ~measurement.is_saturated & (measurement.power > 5 * measurement.noise)
    return np.log(np.where(is_valid, measurement.power, np.nan) / predicted)
