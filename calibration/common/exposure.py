"""Calibration of the camera: its saturation level, the exposure, the dark level and the hot pixels."""

import numpy as np
from scipy import ndimage

from holo_lab.calibration.common.auto_exposure import SATURATED, ExposurePolicy, run_auto_exposure
from holo_lab.calibration.common.detection import (
    NEIGHBOUR_FOOTPRINT,
    detect_clipping_level,
    estimate_background_level,
    remove_hot_pixels,
)
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.core.errors import OpticalSignalError
from holo_lab.core.records import Readout, Roi
from holo_lab.models.aperture.encoding import HologramEncoder


def create_overexposure_error(exposure_s: float) -> OpticalSignalError:
    """Return the error for a camera that saturates at `exposure_s`, the shortest exposure that was tried."""
    return OpticalSignalError(
        f"The camera saturates even at an exposure of {exposure_s * 1e3:.3g} ms. "
        "Lower the laser power, or put a neutral-density filter before the camera, and calibrate again."
    )


def measure_saturation_level(
    capture: ResumableCapture, levels: np.ndarray, window: Roi, full_scale_exposure_s: float
) -> float:
    """Return the raw value at which the camera saturates, from one deliberately overexposed frame.

    `full_scale_exposure_s` is the exposure at which the hologram `levels` just fills the camera's range in `window`.
    """
    max_counts = 2.0**capture.bench.identity.sensor_bits - 1
    exposure_s = float(np.clip(8 * full_scale_exposure_s, *capture.bench.exposure_range_s))
    frame = capture.capture_frame(levels, window, exposure_s)
    low, high = np.quantile(frame, [0.001, 0.999])
    if low > 0.3 * max_counts and high - low <= 0.06 * max_counts:  # ambient light has saturated every pixel
        return float(low)
    return detect_clipping_level(frame, max_counts) or max_counts


def find_exposure(
    capture: ResumableCapture,
    levels: np.ndarray,
    window: Roi,
    exposure_s: float,
    saturation_level: float,
    target_fraction: float,
    tolerance: float,
) -> tuple[float, np.ndarray]:
    """Return the exposure in seconds that puts a spot's peak at `target_fraction` of the range, and its raw frame.

    Args:
        capture: The source of frames.
        levels: The hologram's grey levels.
        window: The sensor region to meter.
        exposure_s: The initial exposure.
        saturation_level: The raw value at which the camera saturates.
        target_fraction: The peak's setpoint, from 0 (background) to 1 (`saturation_level`).
        tolerance: The peak is accepted within a factor of 1 + `tolerance` of the setpoint.

    Raises:
        OpticalSignalError: The spot is too bright or too dark at every exposure, or does not follow the exposure.
    """

    def measure_level(seconds: float) -> tuple[np.ndarray, float]:
        frame = capture.capture_frame(levels, window, seconds)
        return frame, _compute_peak_fraction(frame, saturation_level)

    policy = ExposurePolicy(
        target_fraction=target_fraction,
        min_fraction=target_fraction / (1 + tolerance),
        max_fraction=target_fraction * (1 + tolerance),
        retry_limit_fraction=0.85,  # else a gamma above 1 makes the loop alternate between saturated and dim
        fit_gamma=True,
        max_frame_count=10,
    )
    bench = capture.bench
    result = run_auto_exposure(measure_level, exposure_s, bench.exposure_range_s, policy, bench.round_exposure)
    if result.is_saturated:
        raise create_overexposure_error(result.exposure_s)
    measured = f"{result.fraction:.1%} of the camera's range at {result.exposure_s * 1e3:.3g} ms"
    if result.fraction < target_fraction / 8:
        raise OpticalSignalError(
            f"The probe spot is too dark: it peaks at {measured}, and the minimum is {target_fraction / 8:.1%}. "
            "Check that the laser is on and the beam is not blocked, or raise the power or the camera's gain."
        )
    if not result.has_converged:
        raise OpticalSignalError(
            f"The probe spot's brightness does not follow the exposure: after {policy.max_frame_count} frames it "
            f"peaks at {measured}, and the setpoint is {target_fraction:.0%}. Turn the camera's automatic exposure "
            "and gain off, and check that the laser power is stable."
        )
    return result.exposure_s, result.frame


def _compute_peak_fraction(frame: np.ndarray, saturation_level: float) -> float:
    background, filtered = estimate_background_level(frame), remove_hot_pixels(frame)
    if filtered.max() >= saturation_level:
        return SATURATED
    core_area_px = np.count_nonzero(filtered > (filtered.max() + background) / 2)
    if core_area_px > 12:
        peak = ndimage.gaussian_filter(filtered, np.sqrt(core_area_px) / 12).max()
    else:  # hot-pixel removal truncates a spot of a few pixels, so its peak is read from the raw frame
        row, column = np.unravel_index(filtered.argmax(), filtered.shape)
        peak = float(frame[Roi.from_centre(np.array([column, row]), 3, frame.shape).slices].max())
    return max((peak - background) / max(saturation_level - background, 1), 1e-3)


def measure_readout(
    capture: ResumableCapture, encoder: HologramEncoder, roi: Roi, exposure_s: float, saturation_level: float
) -> Readout:
    """Measure the dark level in `roi` and the sensor's hot pixels, from two frames of the idle pattern.

    The dark level includes ambient light, so it holds only for `exposure_s`.
    """
    sensor = Roi.from_shape(capture.bench.identity.sensor_shape)
    first, second = (
        capture.capture_frame(encoder.embed_in_panel(), sensor, exposure_s).astype(np.float32) for _ in range(2)
    )
    noise = float(np.std((first - second)[roi.slices]) / np.sqrt(2))
    mean = (first + second) / 2
    neighbour_level = ndimage.rank_filter(mean, -2, footprint=NEIGHBOUR_FOOTPRINT, mode="mirror")
    stray = np.maximum(neighbour_level - estimate_background_level(mean), 0)
    is_hot = (mean - neighbour_level > 3 * max(noise, 0.5) + stray) & (np.minimum(first, second) > neighbour_level)
    repaired = np.where(is_hot, neighbour_level, mean)[roi.slices]
    block_means = [block.mean() for rows in np.array_split(repaired, 5) for block in np.array_split(rows, 5, axis=1)]
    return Readout(
        roi=roi,
        exposure_s=exposure_s,
        dark_counts=float(np.median(block_means)),
        dark_noise_counts=noise,
        saturation_counts=saturation_level,
        hot_pixel_xy=np.argwhere(is_hot)[:, ::-1].astype(np.int32),
        exposure_step_s=capture.bench.exposure_step_s,
    )
