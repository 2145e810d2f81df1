"""Calibrate a sample arm, in which the SLM is in the sample's Fourier plane and the camera in its image plane.

A phase-only panel cannot block light, so an aperture is a disc of blazed grating, which steers its image of the sample
away from the zero-order image. By the shift theorem, the image shift that a grating causes also gives the spatial
frequency at each panel pixel. Vectors are (row, column).
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage, signal

from holo_lab.calibration.common.auto_exposure import SATURATED, ExposurePolicy, run_auto_exposure
from holo_lab.calibration.common.detection import detect_clipping_level, estimate_background_level, remove_hot_pixels
from holo_lab.calibration.common.stability_check import ReferenceFrame
from holo_lab.core.errors import BeamBlockedError, OpticalSignalError
from holo_lab.core.idle_pattern import get_level_dtype
from holo_lab.core.jobs import Job
from holo_lab.core.records import BenchIdentity, Readout, Roi
from holo_lab.core.storage import Array, stored_record
from holo_lab.drivers.bench import Bench

_MAX_EXPOSURE_RATIO = 64
"""The longest exposure of a dark-field frame, relative to the bright field's."""
_EXPOSURE_POLICY = ExposurePolicy(
    target_fraction=0.65,
    min_fraction=0.3,
    max_fraction=math.inf,
    saturation_divisor=3,
    max_step_factor=65,
    retry_limit_fraction=1 / 3,
)
_MAX_CARRIER_CYCLES_PER_PX = 0.26
_SETUP_HINT = "The camera must image the sample through a field stop, with the SLM in the Fourier plane between them."
_logger = logging.getLogger(__name__)

_MeasureImage = Callable[[np.ndarray, Roi], np.ndarray]
"""Shows grey levels, and returns a window of the sensor in counts above the dark level."""


@stored_record(levels_per_period="turn_levels")
@dataclass(frozen=True, kw_only=True, repr=False)
class SampleArmCalibration:
    """What is needed to show an aperture on the panel, and to interpret its frames."""

    bench: BenchIdentity
    levels_per_period: float
    """The number of grey levels for a phase of 2π."""
    carrier: Array
    """(2,) the grating's frequency, in cycles per panel pixel."""
    centre_px: Array
    """(2,) the position of the unscattered light on the panel."""
    frequency_per_px: Array
    """(2, 2) from a displacement in panel pixels to a frequency in cycles per camera pixel."""
    readout: Readout
    dark: Array
    dark_per_exposure: Array
    """At t times the readout's exposure, a dark frame is dark + t · dark_per_exposure, in counts."""

    def __repr__(self) -> str:
        return (
            f"SampleArmCalibration(levels_per_period={self.levels_per_period:.1f}, "
            f"centre_px={self.centre_px.round(1).tolist()}, roi={self.readout.roi})"
        )

    @property
    def frequency_scale(self) -> float:
        """The mean scale of `frequency_per_px`."""
        return float(np.sqrt(abs(np.linalg.det(self.frequency_per_px))))

    @property
    def max_radius_px(self) -> float:
        """The distance from `centre_px` to the nearest edge of the panel."""
        return float(min(*self.centre_px, *(np.subtract(self.bench.panel_shape, 1) - self.centre_px)))

    def render_aperture(self, offset_px: np.ndarray, radius_px: float) -> np.ndarray:
        """Return the panel's grey levels for an aperture of `radius_px` at `offset_px` (2,) from `centre_px`."""
        (rows, columns), (row, column) = np.indices(self.bench.panel_shape, sparse=True), self.centre_px + offset_px
        mask = np.hypot(rows - row, columns - column) <= radius_px
        return _render_grating(self.bench, self.carrier, self.levels_per_period) * mask

    def correct_frame(self, raw: np.ndarray, exposure_ratio: float) -> np.ndarray:
        """Convert `raw`, taken at `exposure_ratio` times the readout's exposure, to counts at that of the readout."""
        return (raw - self.dark) / exposure_ratio - self.dark_per_exposure


def capture_auto_exposed(
    bench: Bench, levels: np.ndarray, readout: Readout, exposure_s: float
) -> tuple[np.ndarray, float]:
    """Show `levels`, and return an unsaturated raw frame and its exposure in seconds, starting from `exposure_s`."""

    def measure_level(exposure_s: float) -> tuple[np.ndarray, float]:
        raw = bench.capture_frame(readout.roi, exposure_s)
        image, limit = remove_hot_pixels(raw), readout.saturation_counts
        peak, dark = image.max(), estimate_background_level(image)
        if peak >= 0.97 * limit or (peak > 2 * dark + 30 and detect_clipping_level(raw, limit)):
            _logger.info("Retaking a frame that saturated at %.3g ms.", exposure_s * 1e3)
            return raw, SATURATED
        return raw, max((peak - dark) / (limit - dark), 0.01)

    bench.show_levels(levels)
    min_s, max_s = bench.exposure_range_s
    range_s = min_s, min(max_s, _MAX_EXPOSURE_RATIO * readout.exposure_s)
    result = run_auto_exposure(measure_level, exposure_s, range_s, _EXPOSURE_POLICY, bench.round_exposure)
    if result.is_saturated:
        raise OpticalSignalError(
            f"The camera saturates at its shortest exposure, {result.exposure_s * 1e3:.3g} ms. "
            "Lower the power, or add a filter."
        )
    return result.frame, result.exposure_s


def locate_sample_image(bench: Bench, job: Job) -> Roi:
    """Return the square window of the sensor that contains the sample's zero-order image."""
    job.report_progress("finding the image")
    image = ndimage.uniform_filter(_subtract_background(_capture_full_sensor(bench)[0]), 5)
    mask = image > 0.06 * np.percentile(image[image > 0.06 * image.max()], 90)
    low, high = np.argwhere(mask).min(axis=0), np.argwhere(mask).max(axis=0)
    bright_pixel_count = np.count_nonzero(image[mask] > 0.1 * image.max())
    if (high - low).min() < 32 or bright_pixel_count < 0.2 * np.prod(high - low):
        raise OpticalSignalError(
            f"With a flat panel the camera records a spot or stray light, and no image of a sample. {_SETUP_HINT}"
        )
    return Roi.from_centre((low + high)[::-1] / 2, round(1.1 * (high - low).max()), mask.shape)


def calibrate_sample_arm(bench: Bench, field: Roi, job: Job) -> SampleArmCalibration:
    """Calibrate the arm whose zero-order image is in `field`.

    Every frame of a scan depends on the result, so this raises if the bench changed during the measurement.
    """
    raw, readout = _capture_full_sensor(bench)
    reference = ReferenceFrame(
        levels=_render_flat_phase(bench.identity), window=field, exposure_s=readout.exposure_s, raw=raw[field.slices]
    )
    with reference.diagnose_on_error(bench):
        calibration = _measure_sample_arm(bench, field, raw, readout, job)
    reference.verify_unchanged(bench)
    return calibration


def _render_grating(identity: BenchIdentity, cycles_per_px: np.ndarray, levels_per_period: float) -> np.ndarray:
    rows, columns = np.indices(identity.panel_shape, sparse=True)
    levels = np.rint((rows * cycles_per_px[0] + columns * cycles_per_px[1] + 1e-6) % 1 * levels_per_period)
    return np.minimum(levels, 2**identity.panel_bits - 1).astype(get_level_dtype(identity.panel_bits))


def _render_flat_phase(identity: BenchIdentity) -> np.ndarray:
    return np.zeros(identity.panel_shape, get_level_dtype(identity.panel_bits))


def _subtract_background(raw: np.ndarray) -> np.ndarray:
    image = remove_hot_pixels(raw)
    return image - estimate_background_level(image)


def _capture_full_sensor(bench: Bench) -> tuple[np.ndarray, Readout]:
    """Capture the sensor under a flat panel. The exposure starts low, in case the light is focused."""
    initial_s, max_counts = bench.settings.camera.exposure_ms / 1e3, 2.0**bench.identity.sensor_bits - 1
    readout = Readout(
        roi=Roi.from_shape(bench.identity.sensor_shape),
        exposure_s=initial_s,
        dark_counts=0,
        dark_noise_counts=0,
        saturation_counts=max_counts,
        hot_pixel_xy=np.zeros((0, 2), np.int32),
    )
    raw, exposure_s = capture_auto_exposed(bench, _render_flat_phase(bench.identity), readout, initial_s / 10)
    if (peak_counts := ndimage.uniform_filter(_subtract_background(raw), 5).max()) < 0.02 * max_counts:
        raise BeamBlockedError(
            f"The camera receives no light (peak {peak_counts:.0f} counts, minimum {0.02 * max_counts:.0f}). "
            f"Check that the beam is on, and not blocked. {_SETUP_HINT}"
        )
    return raw, replace(readout, exposure_s=exposure_s)


def _measure_sample_arm(bench: Bench, field: Roi, raw: np.ndarray, readout: Readout, job: Job) -> SampleArmCalibration:
    """`raw` and `readout` are from `_capture_full_sensor`."""
    identity, dark_counts = bench.identity, estimate_background_level(raw)
    zero_order = _subtract_background(raw)[field.slices]

    def measure_image(levels: np.ndarray, window: Roi) -> np.ndarray:
        job.report_progress("measuring the arm")
        bench.show_levels(levels)
        return remove_hot_pixels(bench.capture_frame(window, readout.exposure_s)) - dark_counts

    levels_per_period = _measure_levels_per_period(measure_image, identity, field, zero_order.sum())
    shift_matrix = _measure_shift_matrix(measure_image, identity, field, zero_order, levels_per_period)
    roi, carrier = _select_steered_window(field, shift_matrix, identity)
    centre_px = _measure_beam_centre(measure_image, _render_grating(identity, carrier, levels_per_period), roi)
    max_ratio = min(_MAX_EXPOSURE_RATIO, bench.exposure_range_s[1] / readout.exposure_s)
    bench.show_levels(_render_flat_phase(identity))
    short_dark, long_dark = (
        np.mean([bench.capture_frame(roi, ratio * readout.exposure_s) for _ in range(4)], axis=0)
        for ratio in (1, max_ratio)
    )
    dark_per_exposure = ((long_dark - short_dark) / max(max_ratio - 1, 1)).astype(np.float32)
    calibration = SampleArmCalibration(
        bench=identity,
        levels_per_period=levels_per_period,
        carrier=carrier,
        centre_px=centre_px,
        frequency_per_px=-np.linalg.inv(shift_matrix).T,
        readout=replace(readout, roi=roi, dark_counts=float(np.median(short_dark))),
        dark=(short_dark - dark_per_exposure).astype(np.float32),
        dark_per_exposure=dark_per_exposure,
    )
    if calibration.max_radius_px < (min_distance_px := 0.15 * min(identity.panel_shape)):
        raise OpticalSignalError(
            f"The unscattered light is {calibration.max_radius_px:.0f} px from the panel's edge; the minimum is "
            f"{min_distance_px:.0f} px. Align it to the panel's centre."
        )
    return calibration


def _measure_levels_per_period(
    measure_image: _MeasureImage, identity: BenchIdentity, field: Roi, flat_power: float
) -> float:
    """A binary grating extinguishes the zero order at a depth of π."""
    stripes = (np.indices(identity.panel_shape)[1] // 3 % 2).astype(get_level_dtype(identity.panel_bits))
    level_count = 2**identity.panel_bits
    depths, powers = np.arange(13) * level_count // 16, [flat_power]
    while len(powers) < len(depths) and (
        len(powers) < 3 or powers[-1] < max(powers[-2], 0) or powers[-2] > flat_power / 2
    ):
        powers.append(measure_image(stripes * int(depths[len(powers)]), field).sum())
    if min(powers) > 0.6 * flat_power:
        raise OpticalSignalError(
            f"Gratings do not move the image: {min(powers) / flat_power:.0%} of the power stays in the zero order, and "
            f"the limit is 60%. Check the SLM's polarisation and its screen. {_SETUP_HINT}"
        )
    curvature, slope, _ = np.polyfit(depths[: len(powers)][-3:], powers[-3:], 2)
    estimate = -slope / curvature if curvature > 0 else level_count
    return float(np.clip(estimate, 2 * depths[len(powers) - 3], level_count))


def _measure_shift_matrix(
    measure_image: _MeasureImage, identity: BenchIdentity, field: Roi, zero_order: np.ndarray, levels_per_period: float
) -> np.ndarray:
    """Return the (2, 2) map from a grating's cycles per panel pixel to the image's shift in camera pixels."""
    shift_matrix, sensor = np.zeros((2, 2)), Roi.from_shape(identity.sensor_shape)
    for axis, direction in enumerate(np.eye(2)):
        for cycles_per_px in 2.0 ** np.arange(-7, -1):
            image = measure_image(_render_grating(identity, direction * cycles_per_px, levels_per_period), sensor)
            shift_px = _estimate_image_shift(image, zero_order, field)
            if np.hypot(*shift_px) > field.width / 8:
                break
        shift_matrix[:, axis] = shift_px / cycles_per_px
    if (anisotropy := np.linalg.cond(shift_matrix)) > 1.3:
        raise OpticalSignalError(
            f"Gratings do not move the image equally along both axes (ratio {anisotropy:.2g}, limit 1.3). {_SETUP_HINT}"
        )
    return shift_matrix


def _measure_beam_centre(measure_image: _MeasureImage, grating: np.ndarray, roi: Roi) -> np.ndarray:
    """Return the panel position (2,) of the knife edges that pass half of the power into `roi`."""

    def measure_power(mask: np.ndarray) -> float:
        return measure_image(grating * mask, roi).sum()

    total_power, centre_px = measure_image(grating, roi).sum(), np.zeros(2)
    for axis, size_px in enumerate(grating.shape):
        position = np.expand_dims(np.arange(size_px), 1 - axis)
        low, high = 0.0, float(size_px)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if measure_power(position < middle) < total_power / 2 else (low, middle)
        # The edge scatters light out of the window, and each pixel of error tilts the reconstructed phase. The
        # difference between the two sides is not biased by that loss.
        before, after = (
            measure_power(position < edge) - measure_power(position >= edge) for edge in (low - 1, low + 1)
        )
        centre_px[axis] = low - 0.5 + np.clip((before + after) / (before - after - 1e-9), -3, 3)
    return centre_px


def _estimate_image_shift(image: np.ndarray, zero_order: np.ndarray, field: Roi) -> np.ndarray:
    """Return the shift (2,) in pixels of the full-sensor `image`, relative to `zero_order` in `field`."""
    filtered = ndimage.gaussian_laplace(image, 2), ndimage.gaussian_laplace(zero_order, 2)
    correlation = signal.correlate(*filtered, method="fft")
    peak = np.array(np.unravel_index(np.argmax(correlation[1:-1, 1:-1]), np.subtract(correlation.shape, 2))) + 1
    before, after = (correlation[tuple(peak[:, None] + sign * np.eye(2, dtype=int))] for sign in (-1, 1))
    subpixel = (before - after) / (2 * (before + after - 2 * correlation[tuple(peak)]) - 1e-9)
    return peak + subpixel - np.subtract(zero_order.shape, 1) - (field.y, field.x)


def _select_steered_window(field: Roi, shift_matrix: np.ndarray, identity: BenchIdentity) -> tuple[Roi, np.ndarray]:
    """Return a window beside `field`, and the carrier that steers to it. Diagonal ones have the least stray light."""
    for direction in ((1, 1), (1, -1), (-1, 1), (-1, -1), (0, 1), (0, -1), (1, 0), (-1, 0)):
        dy, dx = np.multiply(direction, field.width if all(direction) else round(1.2 * field.width)).tolist()
        roi, carrier = field._replace(x=field.x + dx, y=field.y + dy), np.linalg.solve(shift_matrix, (dy, dx))
        if roi.is_within(identity.sensor_shape) and np.abs(carrier).max() <= _MAX_CARRIER_CYCLES_PER_PX:
            return roi, carrier
    raise OpticalSignalError(
        f"The sample's image is {field.width} pixels wide, and no grating separates it from the zero order within the "
        "sensor. Close the field stop to a third of the sensor or less."
    )
