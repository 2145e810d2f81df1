"""Measurement of the beam's position on the panel, from two frames.

A lens phase over the whole panel projects a blurred image of the beam onto the camera. The opposite lens inverts that
image but not the aberration's contribution to it, so the two frames together separate the beam from the wavefront.
"""

import numpy as np
from scipy import ndimage
from scipy.optimize import least_squares

from holo_lab.calibration.common.detection import remove_hot_pixels
from holo_lab.calibration.common.exposure import find_exposure
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.calibration.geometry.focus import DefocusEstimate
from holo_lab.core.records import Roi
from holo_lab.models.aperture.encoding import HologramEncoder
from holo_lab.models.devices.usable_field import UsableField

_SAMPLE_COUNT = 96
_PANEL_IMAGE_FRACTION = 0.75
"""The fraction of the window's width that the panel's image spans. The rest is a margin for aberration."""


def measure_beam(
    capture: ResumableCapture,
    encoder: HologramEncoder,
    defocus: DefocusEstimate,
    roi: Roi,
    usable_field: UsableField | None,
    spot_exposure_s: float,
    saturation_level: float,
) -> tuple[np.ndarray, float]:
    """Return the beam's centre (x, y) and its mean 1/e² radius, in panel pixels.

    The beam's image stays inside `usable_field`. `spot_exposure_s` suits one spot of the aperture in `roi`.
    """
    sensor_shape, size_xy = capture.bench.identity.sensor_shape, np.array(encoder.panel_shape[::-1])
    margin_xy = np.minimum(roi.centre_xy, np.array(sensor_shape[::-1]) - 1 - roi.centre_xy)
    max_cycles = min(*margin_xy / np.abs(encoder.px_per_cycle).sum(axis=1), 0.55 * np.abs(encoder.carrier_xy).max())
    if usable_field:
        max_cycles = min(max_cycles, float(usable_field.compute_half_width(roi.centre_xy, encoder.px_per_cycle)))
    half_size_xy = np.minimum(max_cycles * np.abs(encoder.px_per_cycle).sum(axis=1), margin_xy)
    low_xy, high_xy = np.floor(roi.centre_xy - half_size_xy), np.ceil(roi.centre_xy + half_size_xy) + 1
    window = Roi(*low_xy.astype(int).tolist(), *(high_xy - low_xy).astype(int).tolist())
    cycles = np.linspace(-max_cycles, max_cycles, _SAMPLE_COUNT)
    window_xy = np.stack(np.meshgrid(cycles, cycles), axis=-1) @ encoder.px_per_cycle.T + roi.centre_xy - window[:2]

    x, y = (np.arange(size) - (size - 1) / 2 for size in size_xy)
    curvature_xy = _PANEL_IMAGE_FRACTION * max_cycles / size_xy
    exposure_s = spot_exposure_s * encoder.aperture.width**4 * 4 * curvature_xy.prod()
    images = []
    for sign in (1, -1):
        along_x, along_y = (
            carrier * position + sign * curvature * position**2
            for carrier, curvature, position in zip(encoder.carrier_xy, curvature_xy, (x, y), strict=True)
        )
        phase_rad = 2 * np.pi * np.add.outer(along_y, along_x) + defocus.compute_correction_rad(x, y)
        levels = encoder.quantize_phase(phase_rad)
        _, frame = find_exposure(
            capture, levels, window, exposure_s / 2, saturation_level, target_fraction=0.3, tolerance=2
        )
        smoothed = ndimage.gaussian_filter(remove_hot_pixels(frame), half_size_xy[::-1] / _SAMPLE_COUNT)
        images.append(
            ndimage.map_coordinates(smoothed, [window_xy[..., 1], window_xy[..., 0]], order=1, mode="nearest")
        )
    profiles = np.array(images).mean(axis=1), np.array(images).mean(axis=2)
    axes = zip(profiles, (x, y), curvature_xy, strict=True)
    centre_xy, radius_xy = np.transpose([_fit_beam_profile(*axis, cycles) for axis in axes])
    return centre_xy + (size_xy - 1) / 2, float(np.sqrt(radius_xy.prod()))


def _fit_beam_profile(profiles: np.ndarray, position: np.ndarray, curvature: float, cycles: np.ndarray) -> np.ndarray:
    """Return (centre, radius) of the aberrated Gaussian beam that fits the two lenses' profiles (2, len(cycles))."""
    profiles = (profiles - profiles.mean(axis=1, keepdims=True)) / profiles.std(axis=1, keepdims=True)
    half_width_px = position[-1]
    unit_position, lens_rad = position / half_width_px, 2 * np.pi * curvature * position**2
    fourier_matrix = np.exp(-2j * np.pi * np.outer(position, cycles))

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        centre, width, *aberration = parameters
        wavefront = lens_rad[-1] * unit_position * np.polyval(aberration, unit_position)
        field = np.exp(-(((unit_position - centre) / width) ** 2) + 1j * (wavefront + np.array([lens_rad, -lens_rad])))
        model = np.abs(field @ fourier_matrix) ** 2
        model -= model.mean(axis=1, keepdims=True)
        # Smoothing removes the Fresnel fringes, whose positions the model cannot predict.
        residuals = ndimage.gaussian_filter1d(model / model.std(axis=1, keepdims=True) - profiles, 3)
        return np.append(residuals, [0.1 * centre, 2 * aberration[0]])

    bounds = ([-1, 0.05, -1, -2, -1], [1, 10, 1, 2, 1])
    fits = [
        least_squares(compute_residuals, [0, 0.6, 0, defocus, 0], bounds=bounds, max_nfev=40)
        for defocus in (-0.6, 0, 0.6)
    ]
    return min(fits, key=lambda fit: fit.cost).x[:2] * half_width_px
