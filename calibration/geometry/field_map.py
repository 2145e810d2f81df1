"""Measurement of the usable field, from the speckle of diffusers that spread the beam over all deflection angles.

Every diffraction order of a diffuser is a smooth halo, so the measurement needs no phase response, no geometry, and no
zero order. Its peak intensity is below that of a probe spot. A stop appears as a shadow in the halo.
"""

import logging
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from holo_lab.calibration.common.auto_exposure import SATURATED, ExposurePolicy, run_auto_exposure
from holo_lab.calibration.common.detection import compute_block_means
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.core.idle_pattern import create_idle_levels, get_level_dtype
from holo_lab.core.records import Roi
from holo_lab.models.devices.usable_field import UsableField
from holo_lab.models.numerics.polynomials import evaluate_legendre_basis

_SPREAD_CYCLES = 0.22
"""A diffuser's rms deflection along each axis, in cycles per panel pixel."""
_CORRELATION_PX = 2.0
_DEPTH = 0.85
"""The fraction of the grey range in use. It is the idle pattern's, which has a weak zero order at common strokes."""
_CELLS_PER_SIDE = 160
_FRAME_COUNTS = (4, 8)
"""Without a stop, and with one, whose edge needs more averaging."""
_SMOOTHING_CELLS = 0.7 * np.sqrt(2) ** np.arange(9)
_MAX_RELATIVE_NOISE = 0.14
_EDGE_TRANSMISSION, _SHADOW_TRANSMISSION = 0.5, 0.3
"""A stop is a connected region below the first value that falls below the second, which speckle alone does not."""
_POLICY = ExposurePolicy(
    target_fraction=0.33,
    min_fraction=0.18,
    max_fraction=np.inf,
    saturation_divisor=8,
    retry_limit_fraction=0.7,
    max_frame_count=5,
)
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FieldMap:
    """The result of `measure_field_map`.

    Attributes:
        counts_per_s: The diffusers' typical signal inside `usable_field`.
    """

    usable_field: UsableField
    counts_per_s: float

    def estimate_probe_rate(self, patch_px: int, panel_shape: tuple[int, int]) -> float:
        """Return the peak, in counts per second, of a square grating of side `patch_px` under a uniform beam."""
        return self.counts_per_s * 2 * np.pi * _SPREAD_CYCLES**2 * patch_px**4 / (panel_shape[0] * panel_shape[1])


def create_diffuser_levels(shape: tuple[int, int], bit_depth: int, seed: int) -> np.ndarray:
    """Return the grey levels, of `shape` (rows, columns), of a smooth random phase with a Gaussian far field."""
    noise = np.random.default_rng([seed, 12]).standard_normal(shape, np.float32)
    cycles = ndimage.gaussian_filter(noise, _CORRELATION_PX, mode="wrap")
    cycles *= _SPREAD_CYCLES / np.diff(cycles).std()
    return ((cycles - np.floor(cycles)) * np.float32(_DEPTH * 2**bit_depth)).astype(get_level_dtype(bit_depth))


def measure_field_map(capture: ResumableCapture) -> FieldMap | None:
    """Measure where light lands on the sensor, in about eight frames. None if the diffusers give no signal."""
    bench = capture.bench
    identity, sensor = bench.identity, Roi.from_shape(bench.identity.sensor_shape)
    cell_px = max(2, round(np.sqrt(sensor.width * sensor.height) / _CELLS_PER_SIDE))

    def capture_cells(levels: np.ndarray, exposure_s: float) -> np.ndarray:
        return compute_block_means(capture.capture_frame(levels, sensor, exposure_s), cell_px)

    def capture_diffuser(seed: int, exposure_s: float) -> np.ndarray:
        return capture_cells(create_diffuser_levels(identity.panel_shape, identity.panel_bits, seed), exposure_s)

    def measure_level(exposure_s: float) -> tuple[np.ndarray, float]:
        cells = capture_diffuser(0, exposure_s)
        fraction = float(np.quantile(cells, 0.99)) / 2**identity.sensor_bits
        return cells, SATURATED if fraction > 0.55 else fraction

    min_s, max_s = bench.exposure_range_s
    range_s = min_s, max(min_s, min(max_s, bench.settings.calibration.max_search_exposure_ms / 1e3))
    result = run_auto_exposure(measure_level, 10 * bench.settings.camera.exposure_ms / 1e3, range_s, _POLICY)
    idle_levels = (create_idle_levels(identity.panel_shape, identity.panel_bits, axis) for axis in (0, 1))
    idle_frames = np.array([capture_cells(levels, result.exposure_s) for levels in idle_levels])
    frames = [result.frame]
    for frame_count in _FRAME_COUNTS:
        frames += [capture_diffuser(seed, result.exposure_s) for seed in range(len(frames), frame_count)]
        segmentation = segment_field(np.array(frames), idle_frames)
        if segmentation is None:
            _logger.warning("The diffusers give no signal above the noise at an exposure of %.3g s", result.exposure_s)
            return None
        is_lit, level_counts = segmentation
        if is_lit.all():
            break
    _logger.info("Light reaches %.1f%% of the sensor", 100 * is_lit.mean())
    return FieldMap(UsableField.from_mask(is_lit, cell_px), level_counts / result.exposure_s)


def segment_field(frames: np.ndarray, idle_frames: np.ndarray) -> tuple[np.ndarray, float] | None:
    """Return the mask of the cells that light reaches, and their typical signal. None if that is mostly noise.

    Args:
        frames: (n, rows, columns) cell means of an even number of diffusers.
        idle_frames: (2, rows, columns) cell means of the idle pattern along each axis.
    """
    baseline, baseline_noise, is_on_line = _combine_idle_frames(idle_frames)
    signal, noise = frames.mean(axis=0) - baseline, (frames[::2] - frames[1::2]).mean(axis=0) / 2 + baseline_noise
    for sigma in _SMOOTHING_CELLS:  # the least smoothing that suppresses the speckle and the camera's noise
        smoothed, deviation = (ndimage.gaussian_filter(image, sigma) for image in (signal, noise))
        level = _compute_typical_level(smoothed)
        is_bright = smoothed > level / 2
        if level > 0 and 1.48 * np.median(np.abs(deviation[is_bright]) / smoothed[is_bright]) < _MAX_RELATIVE_NOISE:
            break
    else:
        return None
    envelope = _fit_envelope(smoothed, level)
    is_dim = envelope <= np.quantile(envelope, 0.1)
    # A cell is undetermined under static light such as the zero order, and where the halo is below the noise.
    is_known = baseline - np.quantile(baseline, 0.25) < np.where(is_on_line, 0.3, 2) * level
    is_known &= envelope > 4.5 * deviation[is_dim].std()
    weight = ndimage.gaussian_filter(is_known.astype(float), sigma)
    transmission = ndimage.gaussian_filter(np.clip(signal / envelope, -2, 3) * is_known, sigma) / (weight + 1e-9)
    nearest = ndimage.distance_transform_edt(~is_known, return_distances=False, return_indices=True)
    transmission = transmission[tuple(nearest)]
    is_shadow = ndimage.binary_propagation(transmission < _SHADOW_TRANSMISSION, mask=transmission < _EDGE_TRANSMISSION)
    # Where the envelope is extrapolated far into a shadow, scattered light can exceed it. It is never bright.
    is_lit = ndimage.binary_propagation(~is_shadow & is_known & (smoothed > 0.2 * level), mask=~is_shadow)
    return (is_lit, level) if is_lit.any() else None


def _combine_idle_frames(idle_frames: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the static signal, a sample of its noise, and the mask of the line that each frame has of its own."""
    difference = idle_frames[0] - idle_frames[1]
    smoothed = np.abs(ndimage.gaussian_filter(difference, 2))
    is_on_line = smoothed > 11 * np.quantile(smoothed, 0.2)  # about three standard deviations of the noise
    baseline = np.where(is_on_line, idle_frames.min(axis=0), idle_frames.mean(axis=0))
    return baseline, difference * ~is_on_line / 2, is_on_line


def _compute_typical_level(image: np.ndarray) -> float:
    """Return the median of `image` weighted by itself, which does not depend on the area of the dark regions."""
    values = np.sort(np.maximum(image, 0), axis=None)
    cumulative = np.cumsum(values)
    return float(values[np.searchsorted(cumulative, cumulative[-1] / 2)])


def _fit_envelope(smoothed: np.ndarray, level: float) -> np.ndarray:
    """Return the halo without stops: a Gaussian, fitted to the cells of `smoothed` that are near it."""
    cell_xy = np.moveaxis(np.indices(smoothed.shape), 0, -1)
    bright_xy = cell_xy[smoothed >= level]
    terms = evaluate_legendre_basis((cell_xy - bright_xy.mean(axis=0)) / (2 * bright_xy.std(axis=0) + 1), 2)
    log_signal, envelope = np.log(np.maximum(smoothed / level, 1e-6)), np.full(smoothed.shape, level)
    for _ in range(4):
        is_inlier = (smoothed > 0.6 * envelope) & (smoothed < 3 * envelope) & (smoothed > 0.03 * level)
        # Dim cells have little weight: on a wide sensor they include the halo's aliases.
        design = terms[is_inlier]
        weighted = design.T * np.minimum(envelope[is_inlier] / level, 1) ** 4
        normal = weighted @ design + 1e-3 * (weighted[0].sum() + 1) * np.eye(terms.shape[-1])
        envelope = level * np.exp(np.clip(terms @ np.linalg.solve(normal, weighted @ log_signal[is_inlier]), -12, 3))
    return envelope
