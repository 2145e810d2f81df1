"""Detects, from the light, changes to the levels between the computer and the panel, which no read-back shows.

Every probe is a diffuser, so none focuses the beam, and none needs a calibration.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product

import numpy as np

from holo_lab.app.hardware.speckle_probe import SpeckleResponse, create_diffuser_levels
from holo_lab.core.jobs import Job
from holo_lab.core.records import Roi
from holo_lab.drivers.bench import Bench
from holo_lab.drivers.correction import CorrectedSlm

MAX_SHIFT_DECORRELATION = 0.01
"""Above this, a shift changes the speckle more than the beam's profile and wavefront can explain."""
_WINDOW_PX = 192
_MAX_EXPOSURE_S = 0.25
_TEST_BLOCK_FRACTION = 0.05
_BLOCK_PX = 16
_SWEEP_LEVEL_COUNT = 18
_MAX_SWEEP_ERROR = 0.25
"""The rms distance of the sweep's phasors from their circle, over its radius."""
_MAX_STEP_RAD, _MAX_REVERSE_STEP_RAD = 1.5, 0.7
_CLIPPED_AND_ADJACENT_LEVELS = ((1, 15, 29), (250, 236, 222))
"""At each end of 8 bits: two levels that limited range (16-235) clips, and one beyond."""
_CONSECUTIVE_LEVEL_COUNT = 9
"""Compression of 256 levels to 220 merges at least one pair among this many."""
_REPEAT_COUNT = 3
_NOISE_MARGIN = 3.0
_NOISE_VARIANCE_ERROR = 0.05


@dataclass(frozen=True)
class LevelSweep:
    """The unwrapped `phase_rad` of increasing `levels` over the whole range. It starts at 0, and mostly rises."""

    levels: np.ndarray
    phase_rad: np.ndarray

    @property
    def jump_levels(self) -> tuple[int, int] | None:
        """Two consecutive `levels` between which the phase jumps or reverses, if there are any."""
        steps = np.diff(self.phase_rad)
        is_jump = (steps < -_MAX_REVERSE_STEP_RAD) | (steps > max(_MAX_STEP_RAD, 3 * np.median(steps)))
        index = int(is_jump.argmax())
        return (int(self.levels[index]), int(self.levels[index + 1])) if is_jump.any() else None

    @property
    def two_pi_level(self) -> int:
        """The level whose phase is one wave from that of level 0, or the top level if none is."""
        return round(np.interp(2 * np.pi, np.maximum.accumulate(self.phase_rad), self.levels))


@dataclass(frozen=True)
class LevelResponse:
    """How the phase follows the grey level."""

    misordered_bits: tuple[int, int] | None
    """A lower bit and a higher bit, of which the lower changes the phase more."""
    is_clipped: bool
    is_compressed: bool
    resolves_single_levels: bool
    """Whether a step of 1/256 of the range exceeds the noise. Otherwise `is_compressed` is False in any case."""


class _PhasorBasis:
    """The `frames` (n, rows, columns) of a diffuser whose test blocks take each of `levels`, at `exposure_s`.

    Those blocks interfere with the rest, so each frame is A + B cos(phase) + C sin(phase) on the pixels `is_used`. Its
    coordinates in the plane of B and C are the blocks' phasor, up to an offset, a scale, a rotation and a reflection.
    """

    def __init__(self, levels: np.ndarray, frames: np.ndarray, is_used: np.ndarray, exposure_s: float) -> None:
        self.levels, self.frames, self.exposure_s, self._is_used = levels, frames, exposure_s, is_used
        mean_frame = frames.mean(axis=0)
        # These absorb changes of the power, the dark level and the pointing.
        nuisances = np.column_stack(
            [image[is_used] for image in (mean_frame, np.ones_like(mean_frame), *np.gradient(mean_frame))]
        )
        changes = (frames - mean_frame)[:, is_used].T
        changes -= nuisances @ np.linalg.lstsq(nuisances, changes)[0]
        plane = changes @ np.linalg.eigh(changes.T @ changes)[1][:, -2:]
        plane /= np.linalg.norm(plane, axis=0) + 1e-12
        self._projection = np.linalg.pinv(np.column_stack([plane, nuisances]))[:3]

    def project_frame(self, frame: np.ndarray) -> complex:
        """Return the coordinates of `frame` (rows, columns)."""
        x, y, power = self._projection @ frame[self._is_used]
        return complex(x, y) / max(power, 0.1)


class VideoProbe:
    """Measures the speckle around the window of `response`, with the SLM's flatness correction bypassed."""

    def __init__(self, bench: Bench, job: Job, response: SpeckleResponse, settle_s: float) -> None:
        self._bench, self._job, self._response, self._settle_s = bench, job, response, settle_s
        sensor_shape = bench.identity.sensor_shape
        self._window = Roi.from_centre(response.window.centre_xy, min(_WINDOW_PX, *sensor_shape), sensor_shape)

    def measure_shift_decorrelation(self) -> float | None:
        """Return the change of the speckle when a pattern of one-pixel lines is shifted, or None if it is too dim.

        0 is no change, and 1 is that of an unrelated pattern. Resampling blends each line by its position, whereas
        crosstalk is the same everywhere. The wavefront's share grows with the square of the shift, and is subtracted,
        as is a margin for noise. The result is the larger of the two axes'.
        """
        results = [self._measure_axis_decorrelation(axis) for axis in (0, 1)]
        return max((result for result in results if result is not None), default=None)

    def _measure_axis_decorrelation(self, axis: int) -> float | None:
        def create_lines(seed: int) -> np.ndarray:
            noise = create_diffuser_levels(self._bench, 1, seed)
            return noise.take(np.arange(noise.shape[1 - axis]) // _BLOCK_PX, 1 - axis)

        exposure_s = self._select_exposure(levels := create_lines(2))
        patterns = [np.roll(levels, shift_px, axis) for shift_px in range(3)] * _REPEAT_COUNT + [create_lines(3)]
        frames = np.array([self._capture_frame(pattern, exposure_s) for pattern in patterns])
        is_used = self._select_pixels(frames)

        def compute_variances(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> list[float]:
            """Return the variance of each pair's difference, without the share of the pointing's jitter."""
            variances = []
            for first, second in pairs:
                gradients = np.column_stack([image[is_used] for image in np.gradient(first)])
                difference = (second - first)[is_used]
                variances.append(float(np.var(difference - gradients @ np.linalg.lstsq(gradients, difference)[0])))
            return variances

        # The SLM's flicker differs between frames. The closest pair of frames has the least of it.
        groups = [frames[shift_px:-1:3] for shift_px in range(3)]
        repeats = compute_variances(pair for group in groups for pair in combinations(group, 2))
        noise = min(repeats)
        one_px, two_px, unrelated = (
            min(compute_variances(product(groups[0], group))) - noise for group in (*groups[1:], frames[-1:])
        )
        if unrelated <= (_NOISE_MARGIN - 1) * noise:
            return None
        margin = _NOISE_VARIANCE_ERROR * noise + np.median(repeats) - noise
        return float((one_px - two_px / 4 - margin) / unrelated)

    def measure_level_sweep(self) -> LevelSweep | None:
        """Return the phase over the range of levels, or None if the speckle is too weak to follow it."""
        if (basis := self._phasor_basis) is None:
            return None
        points = np.array([basis.project_frame(frame) for frame in basis.frames])
        design = np.column_stack([2 * points.real, 2 * points.imag, np.ones(len(points))])
        phasors = points - complex(*np.linalg.lstsq(design, np.abs(points) ** 2)[0][:2])  # about their circle's centre
        steps = np.angle(phasors[1:] * phasors[:-1].conj())
        is_noise = np.mean(steps * np.median(steps) > 0) < 0.7
        if is_noise or np.abs(phasors).std() > _MAX_SWEEP_ERROR * np.abs(phasors).mean():
            return None
        return LevelSweep(basis.levels, np.r_[0, np.cumsum(steps * np.sign(np.median(steps)))])

    def measure_level_response(self) -> LevelResponse | None:
        """Compare the phase steps of single bits and of adjacent levels. Return None if they are too weak."""
        if (basis := self._phasor_basis) is None:
            return None
        bit_depth = self._bench.identity.panel_bits

        def measure_point(level: int) -> complex:
            return basis.project_frame(self._capture_test_level(level, basis.exposure_s))

        base_level = 3 * 2**bit_depth // 8
        base_points, bit_steps = [measure_point(base_level)], []
        for bit in range(bit_depth - 2):  # the top two bits may change the phase by more than half a wave
            bit_steps.append(abs(measure_point(base_level ^ 1 << bit) - base_points[-1]))
            base_points.append(measure_point(base_level))
        noise = float(np.sqrt(np.mean(np.abs(np.diff(base_points)) ** 2)))
        if max(bit_steps, default=0.0) <= _NOISE_MARGIN * noise:
            return None
        misordered_pairs = [
            (low, high)
            for high in range(len(bit_steps))
            for low in range(high)
            if bit_steps[low] > 1.5 * bit_steps[high] + _NOISE_MARGIN * noise
        ]
        if misordered_pairs or bit_depth != 8:
            return LevelResponse(next(iter(misordered_pairs), None), False, False, resolves_single_levels=False)

        def measure_steps(levels: range | tuple[int, ...]) -> np.ndarray:
            return np.abs(np.diff([measure_point(level) for level in levels]))

        end_steps = (measure_steps(levels) for levels in _CLIPPED_AND_ADJACENT_LEVELS)
        is_clipped = all(outer + noise < 0.2 * inner for outer, inner in end_steps)
        is_resolved = bool(bit_steps[3] / 8 > 2 * _NOISE_MARGIN * noise)
        is_compressed = False
        if is_resolved:
            steps = measure_steps(range(base_level, base_level + _CONSECUTIVE_LEVEL_COUNT))
            is_compressed = bool(steps.min() < 0.35 * np.median(steps))
        return LevelResponse(None, is_clipped, is_compressed, resolves_single_levels=is_resolved)

    @cached_property
    def _phasor_basis(self) -> _PhasorBasis | None:
        """None if most of the window is saturated."""
        exposure_s = self._select_exposure(self._test_pattern[0])
        levels = np.rint(np.linspace(0, 2**self._bench.identity.panel_bits - 1, _SWEEP_LEVEL_COUNT)).astype(int)
        frames = np.array([self._capture_test_level(level, exposure_s) for level in levels])
        is_used = self._select_pixels(frames)
        return _PhasorBasis(levels, frames, is_used, exposure_s) if is_used.mean() >= 0.5 else None

    @cached_property
    def _test_pattern(self) -> tuple[np.ndarray, np.ndarray]:
        """A diffuser, and the mask of its test blocks."""
        diffuser, selector = (create_diffuser_levels(self._bench, _BLOCK_PX, seed) for seed in (4, 5))
        return diffuser, selector <= np.quantile(selector[::_BLOCK_PX, ::_BLOCK_PX], _TEST_BLOCK_FRACTION)

    def _capture_test_level(self, level: int, exposure_s: float) -> np.ndarray:
        diffuser, is_test_block = self._test_pattern
        return self._capture_frame(np.where(is_test_block, diffuser.dtype.type(level), diffuser), exposure_s)

    def _capture_frame(self, levels: np.ndarray, exposure_s: float) -> np.ndarray:
        self._job.run_checkpoint()
        if isinstance(self._bench.slm, CorrectedSlm):
            self._bench.slm.passthrough_levels = levels
        self._bench.show_levels(levels)
        return self._bench.capture_frame(self._window, exposure_s, self._settle_s).astype(np.float64)

    def _select_exposure(self, levels: np.ndarray) -> float:
        """Return the exposure in seconds at which the speckle of `levels` spans about half of the camera's range."""
        dark, bright = np.percentile(self._capture_frame(levels, self._response.exposure_s), (1, 98))
        exposure_s = self._response.exposure_s * 0.5 * 2**self._bench.identity.sensor_bits / max(bright - dark, 1.0)
        return float(np.clip(min(exposure_s, _MAX_EXPOSURE_S), *self._bench.exposure_range_s))

    def _select_pixels(self, frames: np.ndarray) -> np.ndarray:
        """Return the mask of the pixels of `frames` (n, rows, columns) without saturation or the zero order."""
        peak = frames.max(axis=0)
        return peak <= min(np.percentile(peak, 97), 0.9 * 2**self._bench.identity.sensor_bits)
