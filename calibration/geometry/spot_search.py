"""The initial map from gratings to sensor positions, measured with weak probe spots on an uncalibrated bench."""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from holo_lab.calibration.common.auto_exposure import SATURATED, ExposurePolicy, run_auto_exposure
from holo_lab.calibration.common.detection import DetectedSpot, estimate_background_level, find_brightest_spot
from holo_lab.calibration.common.exposure import create_overexposure_error
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.calibration.common.stability_check import ReferenceFrame
from holo_lab.calibration.geometry.field_map import measure_field_map
from holo_lab.core.errors import OpticalSignalError, Remedy
from holo_lab.core.idle_pattern import create_idle_levels
from holo_lab.core.records import Roi

_PROBE_DEPTH, _LONG_STROKE_DEPTH = 0.6, 0.35
"""The fraction of the grey range that a probe's sawtooth spans. Its first order is the strongest for any stroke from
1.5π to 4.5π, or with the second value up to 8π."""
_BASELINE_CYCLES_XY, _FALLBACK_BASELINE_CYCLES_XY = np.array([[0.171, 0.0], [0.105, 0.0]])
"""Gratings whose orders all land on the idle pattern's line. The first hides in that line's bright segment, but may
cancel a part of it, which then looks like a spot in every other frame."""
_BASELINE_POLICY = ExposurePolicy(
    target_fraction=0.25,
    min_fraction=0.1,
    max_fraction=math.inf,
    saturation_divisor=20,
    max_step_factor=20,
    retry_limit_fraction=0.5,
    max_frame_count=9,
)
_INNER_CANDIDATE_COUNT = 4
"""The number of candidate gratings that are adjacent to the zero order."""
_LOW_ORDERS, _ALL_ORDERS = (-1, 2, 3), (-1, 2, 3, -2, 4, 5, -3)
_PROBE_FRACTION = 0.25
"""The fraction of the camera's range at which a probe would peak under a uniform beam, at the longest exposure."""
_MAX_PROBE_CYCLES = 0.45
_MIN_CLEARANCE_WIDTHS = 2.0
_MAX_MOVE_COUNT = 6
_MAX_REJECTION_COUNT = 4
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SpotDetection:
    """A probe's first order on the sensor.

    Attributes:
        cycles_xy: The probe's grating, in cycles per panel pixel.
        px_per_cycle: (2, 2) sensor displacement (x, y) per change of the grating (x, y).
    """

    cycles_xy: np.ndarray
    spot: DetectedSpot
    px_per_cycle: np.ndarray

    def compute_grating_cycles(self, sensor_xy: np.ndarray) -> np.ndarray:
        """Return the gratings (..., 2) whose first orders land at `sensor_xy` (..., 2)."""
        return self.cycles_xy + (sensor_xy - self.spot.xy) @ np.linalg.inv(self.px_per_cycle).T


class SpotSearch:
    """A search with probes of half the width of an aperture of `aperture_px`, which peak at a sixteenth of its spot.

    The constructor measures `usable_field` and captures `baseline`.

    Attributes:
        usable_field: Where light lands. None if the diffusers gave no signal.
        panel_shape: The SLM's (rows, columns).
        patch_px: The side of a probe's grating.
        depth: The fraction of the grey range that a probe spans.
        exposure_s: The current exposure, which decreases whenever a probe saturates.
        baseline: A raw frame at `exposure_s` with all static signal, and no probe outside the idle pattern's line.
        reference_frame: The frame of the last detected probe.
    """

    reference_frame: ReferenceFrame

    def __init__(self, capture: ResumableCapture, aperture_px: int) -> None:
        self._capture, bench = capture, capture.bench
        self._identity, self._range_s = bench.identity, bench.exposure_range_s
        self._thresholds = bench.settings.calibration
        self._sensor = Roi.from_shape(bench.identity.sensor_shape)
        self._max_counts = 2.0**bench.identity.sensor_bits - 1
        self.panel_shape = panel_shape = bench.identity.panel_shape
        self.patch_px = max(aperture_px // 2, min(aperture_px, 64))
        self._patch = Roi.from_centre(Roi.from_shape(panel_shape).centre_xy, self.patch_px, panel_shape)
        capture.stage = "measuring the usable field"
        field_map = measure_field_map(capture)
        capture.stage = "searching for the first order"
        self.usable_field = field_map.usable_field if field_map else None
        self.exposure_s = float(np.clip(bench.settings.camera.exposure_ms / 1e3, *self._range_s))
        max_exposure_s = max(self._thresholds.max_search_exposure_ms / 1e3, self.exposure_s)
        if field_map:  # behind a stop, a longer exposure would make a probe's side lobes look like probes
            probe_rate = field_map.estimate_probe_rate(self.patch_px, panel_shape)
            self.exposure_s = max_exposure_s = min(max_exposure_s, _PROBE_FRACTION * self._max_counts / probe_rate)
        self.depth, self._baseline_cycles_xy = _PROBE_DEPTH, _BASELINE_CYCLES_XY
        self.baseline = self._capture_baseline(max_exposure_s)

    def find_first_order(self) -> SpotDetection:
        """Try gratings until a first order is detected and follows the grating. Raises `OpticalSignalError`."""
        rejections: list[str] = []
        higher_order_count = 0
        for index, cycles_xy in enumerate(self._list_candidate_gratings()):
            if len(rejections) == _MAX_REJECTION_COUNT or (index == _INNER_CANDIDATE_COUNT and not self.usable_field):
                break
            frame = self._capture_probe(cycles_xy)
            spot = self._find_spot(frame)
            if not spot or spot.touches_edge:
                continue
            orders = _LOW_ORDERS if index < _INNER_CANDIDATE_COUNT else _ALL_ORDERS
            detection = self._follow_spot(cycles_xy, frame, spot, orders)
            if detection and self._is_higher_order(detection):
                frame = self._capture_probe(detection.cycles_xy)
                detection = self._follow_spot(detection.cycles_xy, frame, detection.spot, _ALL_ORDERS)
            rejection = detection and self._check_scales(detection.px_per_cycle)
            # The centroid of a static spot scatters between frames, which can give any implausible scales.
            is_static = rejection or (detection and np.abs(detection.px_per_cycle).max() < self.patch_px / 4)
            if is_static and self._baseline_cycles_xy is _BASELINE_CYCLES_XY:
                _logger.info("The spot at %s does not follow the probe; retaking the baseline", spot.xy)
                self._baseline_cycles_xy = _FALLBACK_BASELINE_CYCLES_XY
                self.baseline = self._capture_probe(self._baseline_cycles_xy)
            elif detection and rejection:
                _logger.warning("Rejected the probe %s: %s", detection.cycles_xy, rejection)
                rejections.append(rejection)
            elif detection and not self._is_higher_order(detection):
                return detection
            elif detection and (higher_order_count := higher_order_count + 1) == 2:
                _logger.info("A higher order is the strongest; reducing the depth to %g", _LONG_STROKE_DEPTH)
                self.depth = _LONG_STROKE_DEPTH
                self.baseline = self._capture_probe(self._baseline_cycles_xy)
        if rejections:
            raise OpticalSignalError(
                f"The probe spots do not move as they would in a Fourier plane: {rejections[-1]}. "
                "Check the lenses between the SLM and the camera, and that the display is not scaled."
            )
        if self.usable_field:
            raise OpticalSignalError(
                f"Light from the SLM reaches {self.usable_field.area_fraction:.1%} of the sensor, but no probe spot "
                "was found there. Open the iris, move the camera into the lens's focus, and centre the beam on the "
                f"SLM. For the probes' cycles per pixel, {self._thresholds.format_limit('max_search_cycles')}."
            )
        raise OpticalSignalError(
            "No light from the SLM reaches the camera: no signal in its frames follows the probe patterns. "
            "Check that the laser is on, that the beam is not blocked, and that the SLM displays the patterns.",
            Remedy.RUN_DOCTOR,
        )

    def detect_spot(self, cycles_xy: np.ndarray, frame: np.ndarray | None = None) -> DetectedSpot | None:
        """Return the spot of the grating `cycles_xy`, or None, reducing the exposure until it is not saturated.

        `frame` is a raw frame of this grating at the current exposure, if one has been captured already.
        """

        def measure_level(exposure_s: float) -> tuple[tuple[np.ndarray, DetectedSpot | None], float]:
            raw = frame
            if exposure_s != self.exposure_s:
                self.exposure_s, raw = exposure_s, None
                self.baseline = self._capture_probe(self._baseline_cycles_xy)
            if raw is None:
                raw = self._capture_probe(cycles_xy)
            detected = self._find_spot(raw)
            return (raw, detected), SATURATED if detected and detected.is_saturated else 0.0

        result = run_auto_exposure(measure_level, self.exposure_s, self._range_s, ExposurePolicy.reduce_only(8))
        if result.is_saturated:
            raise create_overexposure_error(result.exposure_s)
        raw, spot = result.frame
        if spot is None or spot.touches_edge:
            return None
        window = Roi.from_centre(spot.xy, round(4 * spot.width_px) + 24, raw.shape)
        self.reference_frame = ReferenceFrame(
            levels=self._encode_probe(cycles_xy), window=window, exposure_s=self.exposure_s, raw=raw[window.slices]
        )
        return spot

    def _capture_probe(self, cycles_xy: np.ndarray) -> np.ndarray:
        return self._capture.capture_frame(self._encode_probe(cycles_xy), self._sensor, self.exposure_s)

    def _encode_probe(self, cycles_xy: np.ndarray) -> np.ndarray:
        bits = self._identity.panel_bits
        levels = create_idle_levels(self._identity.panel_shape, bits).copy()
        y, x = np.ogrid[: self._patch.height, : self._patch.width]
        levels[self._patch.slices] = (cycles_xy[0] * x + cycles_xy[1] * y) % 1 * self.depth * 2**bits
        return levels

    def _capture_baseline(self, max_exposure_s: float) -> np.ndarray:
        """Set an exposure at which only small features such as the zero order saturate, and return its frame."""

        def measure_level(exposure_s: float) -> tuple[np.ndarray, float]:
            self.exposure_s = exposure_s
            frame = self._capture_probe(_BASELINE_CYCLES_XY)
            high_counts = float(np.quantile(frame[::2, ::2], 0.995))
            if high_counts > 0.5 * self._max_counts:
                return frame, SATURATED
            # The second term keeps ambient light below 40% of the range.
            return frame, max(high_counts - estimate_background_level(frame), 0.625 * high_counts) / self._max_counts

        min_s, max_s = self._range_s
        range_s = min_s, float(np.clip(max_exposure_s, min_s, max_s))
        result = run_auto_exposure(measure_level, self.exposure_s, range_s, _BASELINE_POLICY)
        if result.is_saturated and np.mean(result.frame >= self._max_counts) > 0.005:
            raise create_overexposure_error(result.exposure_s)
        return result.frame

    def _list_candidate_gratings(self) -> list[np.ndarray]:
        """Return gratings around the zero order, then further out, then between those for a narrow sensor."""
        spacing = max(0.07, 6 / self._patch.width)

        def create_lattice(step: float, radius: float) -> list[np.ndarray]:
            # The unequal offsets prevent a probe's higher orders from coinciding.
            points = [step * np.array([x + 0.53, y + 0.47]) for y in range(-7, 7) for x in range(-7, 7)]
            return sorted((k for k in points if np.hypot(*k) < radius), key=lambda k: np.hypot(*k))

        coarse = create_lattice(spacing, max(self._thresholds.max_search_cycles, spacing))
        fine, count = create_lattice(spacing / 2, 2.2 * spacing), _INNER_CANDIDATE_COUNT
        return coarse[:count] + fine[:count] + coarse[count:] + fine[count:]

    def _follow_spot(
        self, cycles_xy: np.ndarray, frame: np.ndarray, spot: DetectedSpot, orders: tuple[int, ...]
    ) -> SpotDetection | None:
        """Return the detection that `spot`, which may be one of the `orders` of `cycles_xy` in `frame`, leads to."""
        first_order_xy = self._resolve_order(cycles_xy, frame, spot, orders)
        first_order = self.detect_spot(first_order_xy, frame if first_order_xy is cycles_xy else None)
        return self._measure_jacobian(*self._move_into_field(first_order_xy, first_order)) if first_order else None

    def _resolve_order(
        self, cycles_xy: np.ndarray, frame: np.ndarray, spot: DetectedSpot, orders: tuple[int, ...]
    ) -> np.ndarray:
        """Return the grating whose first order is `spot`.

        If `spot` is order m of `cycles_xy`, then m times that grating produces a brighter spot at the same position.
        """
        region = Roi.from_centre(spot.xy, round(2 * spot.width_px) + 3, frame.shape).slices
        baseline_sum = self.baseline[region].sum(dtype=float)
        while True:
            best_signal = frame[region].sum(dtype=float) - baseline_sum
            for order in orders:
                aliased_xy = order * cycles_xy - np.rint(order * cycles_xy)
                if np.abs(aliased_xy).max() < _MAX_PROBE_CYCLES:
                    frame = self._capture_probe(aliased_xy)
                    if frame[region].sum(dtype=float) - baseline_sum > 1.1 * abs(best_signal):
                        cycles_xy, orders = aliased_xy, _ALL_ORDERS
                        break
            else:
                return cycles_xy

    def _find_spot(self, frame: np.ndarray) -> DetectedSpot | None:
        """Return the brightest spot in the raw `frame` that `baseline` lacks, or None."""
        spot = find_brightest_spot(frame, self._max_counts, self.baseline)
        if spot is None or spot.is_saturated:
            return spot
        region = Roi.from_centre(spot.xy, round(6 * spot.width_px), frame.shape)
        signal = frame[region.slices].astype(np.float32) - self.baseline[region.slices]
        if signal.sum() < 2.7 * spot.peak_counts * spot.width_px**2:  # the factor is 1.5 for a focused spot
            return spot
        # `spot` is one fringe of a defocused spot that interferes with the idle pattern's light.
        smoothed = ndimage.gaussian_filter(frame.astype(np.float32) - self.baseline, 0.6 * spot.width_px)
        whole_spot = find_brightest_spot(smoothed, self._max_counts)
        return replace(whole_spot, is_saturated=False) if whole_spot else spot

    def _compute_clearance(self, spot: DetectedSpot) -> float:
        """Return the distance from `spot` to the nearest stop, in spot widths."""
        return float(self.usable_field.compute_clearance(spot.xy)) / spot.width_px if self.usable_field else np.inf

    def _move_into_field(self, cycles_xy: np.ndarray, spot: DetectedSpot) -> tuple[np.ndarray, DetectedSpot]:
        """Step a probe away from a stop, which may hide all of it but a side lobe. Return its grating and its spot."""

        def compute_merit(candidate: DetectedSpot) -> float:
            clearance = np.clip(self._compute_clearance(candidate), 0.1, _MIN_CLEARANCE_WIDTHS)
            return float(candidate.peak_counts / self.exposure_s * clearance)

        steps, merit = [sign * axis * 2 / self.patch_px for sign in (1, -1) for axis in np.eye(2)], compute_merit(spot)
        for _ in range(_MAX_MOVE_COUNT):
            if self._compute_clearance(spot) > _MIN_CLEARANCE_WIDTHS:
                break
            for index, step in enumerate(steps):
                if (moved := self.detect_spot(cycles_xy + step)) and compute_merit(moved) > 1.2 * merit:
                    cycles_xy, spot, merit = cycles_xy + step, moved, compute_merit(moved)
                    steps.insert(0, steps.pop(index))
                    break
            else:
                break
        return cycles_xy, spot

    def _measure_jacobian(self, cycles_xy: np.ndarray, spot: DetectedSpot) -> SpotDetection | None:
        """Step the grating of `spot` along each of the panel's axes, and measure the displacement."""
        columns, exposure_s = [], self.exposure_s
        for axis in np.eye(2) * np.sign(cycles_xy):
            for step in np.array([2.0, -1.2, 0.7, -0.5]) / self.patch_px:
                displaced = self.detect_spot(cycles_xy + step * axis)
                if self.exposure_s != exposure_s:  # a far brighter order has entered the sensor: `spot` was its ghost
                    return self._measure_jacobian(cycles_xy + step * axis, displaced) if displaced else None
                is_similar = displaced and 0.5 < displaced.peak_counts / spot.peak_counts < 2
                if displaced and is_similar and self._compute_clearance(displaced) > 0.8:
                    columns.append((displaced.xy - spot.xy) / (step * axis.sum()))
                    break
            else:
                return None
        return SpotDetection(cycles_xy, spot, np.column_stack(columns))

    def _is_higher_order(self, detection: SpotDetection) -> bool:
        """Return whether the spot moves too far for its width: order m moves m times as far as the first."""
        diffraction_limit_px = np.sqrt(abs(np.linalg.det(detection.px_per_cycle))) / self.patch_px
        return bool(diffraction_limit_px > 2 * detection.spot.width_px)

    def _check_scales(self, px_per_cycle: np.ndarray) -> str | None:
        """Return the reason why `px_per_cycle` (2, 2) is implausible, or None."""
        (max_scale, min_scale), limits = np.linalg.svd(px_per_cycle, compute_uv=False), self._thresholds
        if min_scale < limits.min_px_per_cycle:
            return f"they move by {min_scale:.3g} px per cycle, and {limits.format_limit('min_px_per_cycle')}"
        if (ratio := max_scale / min_scale) > limits.max_anisotropy:
            return f"the ratio of their two scales is {ratio:.1f}, and {limits.format_limit('max_anisotropy')}"
        return None
