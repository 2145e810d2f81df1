"""Tests whether the camera's frames follow the SLM, without a calibration and without focusing the beam.

Two random patterns produce uncorrelated speckle fields, which distinguish a stale frame from a new one at any camera
position.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from holo_lab.calibration.common.auto_exposure import SATURATED, ExposurePolicy, run_auto_exposure
from holo_lab.core.errors import OpticalSignalError
from holo_lab.core.idle_pattern import get_level_dtype
from holo_lab.core.jobs import Job
from holo_lab.core.records import Roi
from holo_lab.drivers.bench import Bench

FRAMES_PER_PATTERN = 8
"""The number of frames for each pattern. A queue up to two frames shorter than this is detected."""
_MIN_SETTLE_S = 1.0
_DIFFUSER_DEPTH = 0.92
"""The fraction of the level range. It leaves a weak zero order if one wave is between 80% and 100% of the range."""
_BIN_PX, _WINDOW_BINS = 4, 24
_PROBE_SETTINGS = ((16, 1), (28, 4), (8, 30), (3, 100))
"""(block size in SLM pixels, multiple of the configured exposure). None concentrates the beam as much as the idle
pattern.
"""
MIN_TIMING_CONTRAST, MIN_VISIBLE_CONTRAST = 8.0, 2.0
_MAX_SATURATED_FRACTION = 0.005
"""The saturated fraction of the sensor that the zero order and hot pixels can account for."""


@dataclass(frozen=True)
class SpeckleResponse:
    """The camera's response to switching the SLM from `first_levels` to `second_levels`."""

    first_levels: np.ndarray
    second_levels: np.ndarray
    window: Roi
    """The sensor region in which the two speckle fields differ most."""
    exposure_s: float
    contrast: float
    """The ratio of their difference in `window` to that between two frames of one pattern."""
    stale_frames: int


def compute_saturated_fraction(bench: Bench, frame: np.ndarray) -> float:
    """Return the fraction of the raw `frame`'s pixels that are at the camera's full scale."""
    return float(np.mean(frame >= 0.995 * (2**bench.identity.sensor_bits - 1)))


def get_configured_exposure(bench: Bench) -> float:
    """Return `exposure_ms` of bench.toml in seconds, within the camera's range."""
    return float(np.clip(bench.settings.camera.exposure_ms / 1e3, *bench.exposure_range_s))


def find_unsaturated_exposure(bench: Bench, on_measured: Callable[[float], None] = lambda fraction: None) -> float:
    """Return an exposure in seconds, at most the configured one, at which the present hologram does not saturate.

    `on_measured` receives the sensor's saturated fraction at each exposure that is tried.
    """

    def measure_saturation(seconds: float) -> tuple[float, float]:
        # Use the last of three frames, in case the camera delivers stale ones.
        frames = [bench.capture_frame(Roi.from_shape(bench.identity.sensor_shape), seconds) for _ in range(3)]
        on_measured(fraction := compute_saturated_fraction(bench, frames[-1]))
        return fraction, SATURATED if fraction > _MAX_SATURATED_FRACTION else 0.0

    range_s = max(bench.exposure_range_s[0], 1e-6), get_configured_exposure(bench)
    result = run_auto_exposure(measure_saturation, range_s[1], range_s, ExposurePolicy.reduce_only(10))
    if result.is_saturated:
        raise OpticalSignalError(
            f"{result.frame:.1%} of the sensor is saturated even at the shortest exposure. Lower the laser power or "
            "the camera's gain, or put a neutral-density filter before the camera."
        )
    return result.exposure_s


def measure_speckle_response(bench: Bench, job: Job, exposure_s: float) -> SpeckleResponse:
    """Return the first response above `MIN_TIMING_CONTRAST`, or else the best. Exposures start at `exposure_s`."""
    responses = []
    for index, (block_px, factor) in enumerate(_PROBE_SETTINGS):
        job.report_progress("looking for light", index, len(_PROBE_SETTINGS))
        max_exposure_s = min(bench.exposure_range_s[1], max(0.5, exposure_s))
        responses.append(_measure_response(bench, job, block_px, min(exposure_s * factor, max_exposure_s)))
        if responses[-1].contrast > MIN_TIMING_CONTRAST:
            break
    return max(responses, key=lambda response: response.contrast)


def _measure_response(bench: Bench, job: Job, block_px: int, exposure_s: float) -> SpeckleResponse:
    sensor = Roi.from_shape(bench.identity.sensor_shape)
    first_levels, second_levels = (create_diffuser_levels(bench, block_px, seed) for seed in (0, 1))

    def capture_series(levels: np.ndarray) -> np.ndarray:
        bench.show_levels(levels)
        frames = []
        for _ in range(FRAMES_PER_PATTERN):
            job.run_checkpoint()
            frames.append(
                _sum_blocks(bench.capture_frame(sensor, exposure_s, max(_MIN_SETTLE_S, bench.settle_s)), _BIN_PX)
            )
        return np.array(frames)

    old_frame, new_frames = capture_series(first_levels)[-1], capture_series(second_levels)
    side = min(_WINDOW_BINS, *old_frame.shape)

    def compute_tile_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the Euclidean distance in each tile of the sensor."""
        return np.sqrt(_sum_blocks((first - second) ** 2, side))

    # Floor the noise: some tile has low noise by chance, and a noise-free camera still quantizes.
    noise = compute_tile_distances(new_frames[-1], new_frames[-2])
    contrast = compute_tile_distances(new_frames[-1], old_frame) / np.maximum(
        noise, max(np.median(noise), 0.1 * side * _BIN_PX)
    )
    tile = np.unravel_index(contrast.argmax(), contrast.shape)
    stale_count = sum(
        bool(compute_tile_distances(frame, old_frame)[tile] < compute_tile_distances(frame, new_frames[-1])[tile])
        for frame in new_frames
    )
    size = side * _BIN_PX
    window = Roi(int(tile[1]) * size, int(tile[0]) * size, size, size)
    return SpeckleResponse(
        first_levels=first_levels,
        second_levels=second_levels,
        window=window,
        exposure_s=exposure_s,
        contrast=float(contrast[tile]),
        stale_frames=stale_count,
    )


def create_diffuser_levels(bench: Bench, block_px: int, seed: int) -> np.ndarray:
    """Return a whole panel of square blocks of `block_px` pixels, each with a random level."""
    (rows, columns), bits = bench.identity.panel_shape, bench.identity.panel_bits
    blocks = (
        np.random.default_rng(seed).random((rows // block_px + 1, columns // block_px + 1)) * _DIFFUSER_DEPTH * 2**bits
    )
    return blocks.astype(get_level_dtype(bits)).repeat(block_px, 0).repeat(block_px, 1)[:rows, :columns].copy()


def _sum_blocks(image: np.ndarray, size: int) -> np.ndarray:
    rows, columns = (side // size for side in image.shape)
    return image[: rows * size, : columns * size].reshape(rows, size, columns, size).sum(axis=(1, 3), dtype=float)
