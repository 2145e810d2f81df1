"""Frames of any window at any exposure, converted to linear intensity.

Whole-panel holograms are far brighter or dimmer than aperture holograms, and need the camera's full exposure range.
"""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np
import scipy

from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.core.records import Roi
from holo_lab.models.devices.camera import CameraModel
from holo_lab.models.devices.pixel_response import PixelResponse

MAX_BRACKET_RATIO = 216.0
"""The longest exposure of a bracketed frame over its shortest."""
_MAX_BRACKET_STEP = 6.0
"""The ratio of consecutive exposures. Both must expose some pixels well, from which their gains are matched."""
_EXPOSURE_ERROR = 0.003
"""The relative error of the ratio of two exposures."""
_BLACK_LEVEL_ERROR_COUNTS = 0.1
_CLIPPED_BLACK_ERROR = 0.008
"""The signal that a clipped black level may hide, as a fraction of full scale."""
_MIN_CLIPPED_FRACTION = 0.1
"""The black level counts as clipped if this fraction of a frame's pixels reads zero."""
_AMBIENT_QUANTILE = 0.02
"""The darkest pixels of a frame hold ambient light only."""
_MAX_AMBIENT_FILL = 0.8
"""It leaves room for the ambient light's noise."""
_MAX_ATTEMPT_COUNT, _MAX_RETAKE_EXPOSURE_RATIO = 5, 0.7
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class IntensityFrame:
    """One linearised frame. The arrays have the shape of `window`."""

    window: Roi
    exposure_s: float
    intensity: np.ndarray
    """In full scales per second at the calibration's laser power. It includes a constant from ambient light."""
    variance: np.ndarray
    bias: np.ndarray
    """The plausible size of the error that neighbouring pixels share, as from the black level. It does not average."""
    is_saturated: np.ndarray


def intensity_to_counts(model: CameraModel | None, full_scale: float, intensity: np.ndarray) -> np.ndarray:
    """Convert `intensity`, in full scales of a linear camera, to counts above the dark level.

    With no `model` the response is linear, and reaches `full_scale` counts at an intensity of 1.
    """
    if model is None:
        return intensity * full_scale
    return (model.apply_response(intensity) - model.counts[0]).astype(np.float32)


def counts_to_intensity(model: CameraModel | None, full_scale: float, counts: np.ndarray) -> np.ndarray:
    """Invert `intensity_to_counts`. It is linear for `counts` within the dark noise, so that noise averages to zero."""
    if model is None:
        return counts / full_scale
    table, linear_limit = model.counts - model.counts[0], 3 * np.sqrt(model.dark_variance) + 0.002 * full_scale
    slope = np.interp(linear_limit, table, model.intensity) / linear_limit
    intensity = model.invert_response(counts + model.counts[0])
    return np.where(counts < linear_limit, counts * slope, intensity).astype(np.float32)


class LinearizedCamera:
    """The camera of `instrument`, with its response `model` inverted. With None it is taken as linear.

    Frames include the uneven response of the pixels, whose statistics are `pixel_response`. None means an even one.
    """

    def __init__(
        self, instrument: DriftCompensatedBench, model: CameraModel | None, pixel_response: PixelResponse | None = None
    ) -> None:
        self.pixel_response = pixel_response or PixelResponse()
        self.instrument, self.bench, self._model = instrument, instrument.bench, model
        self.sensor_shape, self.blur_px = self.bench.identity.sensor_shape, model.blur_px if model else 0.0
        self._is_black_clipped = False
        self.ambient_intensity = 0.0
        """As in `IntensityFrame.intensity`, from the last frame whose exposure was long enough to show it."""

    def compute_exposure(self, peak_intensity: float, fill: float) -> float:
        """Return the exposure in seconds at which `peak_intensity` takes `fill` of the range above ambient light."""
        readout = self.instrument.readout
        intensity = max(peak_intensity, 1e-12) + fill * self.ambient_intensity / _MAX_AMBIENT_FILL
        exposure_s = fill * self._linearize_counts(np.array(readout.full_scale)) / intensity
        return self._limit_exposure(float(exposure_s / self.instrument.relative_power))

    def capture_frame(self, levels: np.ndarray, window: Roi, exposure_s: float) -> IntensityFrame:
        """Show the grey `levels`, and capture `window` for `exposure_s`, a result of `compute_exposure`.

        A frame that unexpected ambient light saturates is retaken with a shorter exposure.
        """
        self.bench.show_levels(levels)
        readout = self.instrument.readout
        full_scale = float(self._linearize_counts(np.array(readout.full_scale))) / self.instrument.relative_power
        full_scale *= _MAX_AMBIENT_FILL
        signal_rate = 1 / exposure_s - self.ambient_intensity / full_scale
        for _ in range(_MAX_ATTEMPT_COUNT):
            frame = self.linearize_frame(self.bench.capture_frame(window, exposure_s), window, exposure_s)
            if exposure_s < 2 * readout.exposure_s:  # the dark level has the ambient light of that exposure
                break
            self.ambient_intensity = max(float(np.quantile(frame.intensity[::3, ::3], _AMBIENT_QUANTILE)), 0.0)
            ambient_rate = self.ambient_intensity / full_scale * (3 if frame.is_saturated.mean() > 0.5 else 1)
            exposure_s = self._limit_exposure(1 / (max(signal_rate, 1e-6) + ambient_rate))
            if not frame.is_saturated.any() or exposure_s > _MAX_RETAKE_EXPOSURE_RATIO * frame.exposure_s:
                break
            _logger.info("Ambient light saturates a frame at an exposure of %.3g s", frame.exposure_s)
        return frame

    def capture_bracketed_frame(
        self, levels: np.ndarray, window: Roi, exposure_s: float, exposure_ratio: float
    ) -> IntensityFrame:
        """Like `capture_frame`, with the dim pixels from further exposures up to `exposure_ratio` times as long."""
        frame, exposure_ratio = self.capture_frame(levels, window, exposure_s), min(exposure_ratio, MAX_BRACKET_RATIO)
        step_count = math.ceil(math.log(exposure_ratio, _MAX_BRACKET_STEP) - 1e-6)
        previous_s, gain_variance = exposure_s, 0.0
        for ratio in np.geomspace(1, exposure_ratio, step_count + 1)[1:]:
            longer_s = self._limit_exposure(exposure_s * ratio)
            if longer_s > 1.5 * previous_s:
                longer = self.linearize_frame(self.bench.capture_frame(window, longer_s), window, longer_s)
                frame, gain_variance = self._merge_exposures(frame, longer, gain_variance)
                previous_s = longer_s
        return frame

    def linearize_frame(self, raw: np.ndarray, window: Roi, exposure_s: float) -> IntensityFrame:
        """Convert the frame `raw` of `window`, which was exposed for `exposure_s`."""
        readout = replace(self.instrument.readout, roi=window)
        counts = readout.convert_to_counts(raw)
        shot_variance = self._model.shot_variance if self._model else 0.0
        noise_counts = np.sqrt(readout.dark_noise_counts**2 + 1 / 12 + shot_variance * np.maximum(counts, 0))
        intensity, scale = self._linearize_counts(counts), np.float32(exposure_s * self.instrument.relative_power)
        # A non-linear response is least certain near black, where it is inverted as if it were linear.
        black_counts = _BLACK_LEVEL_ERROR_COUNTS + abs(self._model.gamma - 1 if self._model else 0)
        self._is_black_clipped |= bool(np.mean(raw <= 0) > _MIN_CLIPPED_FRACTION)
        if self._is_black_clipped:
            black_counts += _CLIPPED_BLACK_ERROR * readout.full_scale
        return IntensityFrame(
            window=window,
            exposure_s=exposure_s,
            intensity=intensity / scale,
            variance=((intensity - self._linearize_counts(counts - noise_counts)) / scale) ** 2,
            bias=np.broadcast_to(np.float32(self._linearize_counts(np.array(black_counts)) / scale), raw.shape),
            is_saturated=counts >= readout.full_scale - 0.01,
        )

    def compute_bounding_window(self, xy: np.ndarray, margin_px: float) -> Roi:
        """Return the bounding box of the positions `xy` (n, 2) with a margin of `margin_px`, clipped to the sensor."""
        low = np.clip(np.floor(xy.min(axis=0) - margin_px), 0, np.array(self.sensor_shape[::-1]) - 1).astype(int)
        high = np.clip(np.ceil(xy.max(axis=0) + margin_px) + 1, low + 1, self.sensor_shape[::-1]).astype(int)
        return Roi(*low.tolist(), *(high - low).tolist())

    def _limit_exposure(self, exposure_s: float) -> float:
        return self.bench.round_exposure(min(exposure_s, max(1.0, self.instrument.readout.exposure_s)))

    def _merge_exposures(
        self, frame: IntensityFrame, longer: IntensityFrame, gain_variance: float
    ) -> tuple[IntensityFrame, float]:
        """Return `frame` with the pixels that `longer` does not saturate, and the variance of their relative gain.

        `gain_variance` is that of the dim pixels of `frame`. The laser's power differs between the two exposures.
        """
        full_scale = self._linearize_counts(np.array(self.instrument.readout.full_scale))
        limit = float(0.95 * full_scale / (longer.exposure_s * self.instrument.relative_power))
        is_dark = longer.intensity <= np.median(longer.intensity)
        if np.median(longer.intensity) > limit / 2:  # ambient light leaves too little range
            return frame, gain_variance
        offset, longer_offset = (each.intensity[is_dark].mean() for each in (frame, longer))
        signal, longer_signal = frame.intensity - offset, longer.intensity - longer_offset
        # Pixels are selected by both frames alike, so that neither noise nor pointing jitter biases their sums.
        is_bright = np.maximum(signal, longer_signal) > limit - longer_offset
        is_shared = ~is_bright & (signal + longer_signal > 0.6 * (limit - longer_offset))
        is_usable, reference = ~scipy.ndimage.binary_dilation(is_bright), self.instrument.geometry.reference
        log_gain, variance = 0.0, 2 * reference.power_noise**2 + _EXPOSURE_ERROR**2
        if is_shared.any() and (total := signal[is_shared].sum()) > 0:
            log_ratio = np.log(total / max(longer_signal[is_shared].sum(), 1e-30))
            jitter_variance = reference.jitter_px**2 * np.sum(np.square(np.gradient(signal)), axis=0)
            noise = (frame.variance + longer.variance + jitter_variance)[is_shared].sum()
            noise += frame.bias[is_shared].sum() ** 2
            variance = max(variance, log_ratio**2 / 4 - noise / total**2)
            weight = variance / (variance + noise / total**2)
            log_gain, variance = weight * log_ratio, (1 - weight) * variance
        gain, gain_variance = np.float32(np.exp(log_gain)), gain_variance + float(variance)
        longer_bias = np.hypot(longer.bias, gain_variance**0.5 * longer_signal)
        merged = replace(
            frame,
            intensity=np.where(is_usable, gain * longer_signal, signal) + longer_offset,
            variance=np.where(is_usable, longer.variance, frame.variance),
            bias=np.where(is_usable, longer_bias, frame.bias),
        )
        return merged, gain_variance

    def _linearize_counts(self, counts: np.ndarray) -> np.ndarray:
        return counts_to_intensity(self._model, self.instrument.readout.full_scale, counts)
