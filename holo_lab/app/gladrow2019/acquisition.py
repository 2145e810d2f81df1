"""Acquisition as in Fig. 4. Pairs are acquired in blocks, and a reference measurement validates each block."""

import logging
import sys
import time
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

import numpy as np

from holo_lab.app.context import LabContext
from holo_lab.app.workspace.datasets import Dataset, DatasetHeader, DriftEntry, Pair
from holo_lab.app.workspace.frame_log import frame_log_exists
from holo_lab.app.workspace.slm_correction import describe_correction_mismatch, resolve_correction
from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.calibration.common.preheat import wait_for_warm_up
from holo_lab.calibration.common.records import BenchGeometry
from holo_lab.calibration.common.registration import RegistrationResult
from holo_lab.core.errors import BeamBlockedError, InputError, JobCancelledError, OpticalSignalError, Remedy
from holo_lab.core.idle_pattern import get_level_dtype
from holo_lab.core.jobs import Job
from holo_lab.core.records import BenchIdentity
from holo_lab.core.storage import get_timestamp
from holo_lab.models.aperture.sampling import PHASE_SAMPLE_COUNT, PatternSampler

MAX_PATTERN_COUNT = 10_000_000
BLOCK_PAIR_COUNT = 64
MAX_DRIFT_PX = 0.3
_COMMIT_INTERVAL_PAIRS = 16
_MAX_JUMP_FRACTION = 0.2
"""In ROI widths. The cause of a larger shift within seconds has probably changed more than the position."""
_MAX_RETRY_COUNT = 6
_logger = logging.getLogger(__name__)


class _FrameFault(StrEnum):
    """Why a frame is invalid. The values are stored with skipped ids."""

    SATURATED = "saturated"
    DARK = "dark"
    REPEATED = "repeated by the camera"


@dataclass(frozen=True)
class AcquisitionResult:
    """The outcome of an acquisition. The field names are the keys of `--json` output.

    Attributes:
        name: The name of the data set.
        pairs: The number of pairs in the data set.
        skipped: The number of f-matrices whose frame was invalid twice although the reference was valid.
        frames: The number of frames captured in this run.
        reference_frames: How many of those were reference measurements.
    """

    name: str
    pairs: int
    skipped: int
    frames: int
    reference_frames: int


def acquire_dataset(
    context: LabContext,
    name: str,
    pattern_count: int,
    seed: int | None,
    threshold: float | None,
    preheat: bool,
    job: Job,
) -> AcquisitionResult:
    """Acquire, resume or extend a data set.

    Args:
        context: The workspace and its bench.
        name: The name of the data set.
        pattern_count: The total number of amplitude patterns, each of which gives `PHASE_SAMPLE_COUNT` pairs.
        seed: The sampler's seed. None means the data set's, or 0 for a new one.
        threshold: The paper's C. None means the data set's, or the default for a new one.
        preheat: Whether to wait first until the reference is stable.
        job: Receives progress, and can pause and cancel.
    """
    if not 1 <= pattern_count <= MAX_PATTERN_COUNT:
        raise InputError(f"patterns must be from 1 to {MAX_PATTERN_COUNT:,}, not {pattern_count}.")
    path = context.workspace.get_dataset_path(name)
    if not frame_log_exists(path):
        geometry = context.connect_calibrated_bench().geometry
        grid, dtype = geometry.encoder.grid, get_level_dtype(geometry.bench.sensor_bits).str
        sampler = PatternSampler(
            grid, PatternSampler.create_default(grid).threshold if threshold is None else threshold, seed or 0
        )
        header = DatasetHeader(
            created=get_timestamp(),
            grid=grid,
            readout=geometry.readout,
            raw_dtype=dtype,
            geometry=geometry,
            sampling=sampler,
            pattern_count=pattern_count,
        )
        Dataset.create_log(path, header).close()
    with Dataset(path) as dataset:
        geometry, sampler = _validate_resume(dataset, context.session.bench.identity, seed, threshold)
        correction = resolve_correction(context.workspace, geometry, context.session.slm_correction)
        if mismatch := describe_correction_mismatch(correction, context.session.slm_correction):
            raise InputError(f'"{name}" cannot be extended: {mismatch}. Restore the setting, or choose another name.')
        acquisition = _PairAcquisition(DriftCompensatedBench(context.session.bench, geometry), dataset, sampler, job)
        with context.session.override_flatness_reading(correction):
            result = acquisition.acquire_pairs(pattern_count, preheat)
    Dataset(path).close()  # opening updates the index cache
    return result


def _validate_resume(
    dataset: Dataset, bench: BenchIdentity, seed: int | None, threshold: float | None
) -> tuple[BenchGeometry, PatternSampler]:
    """Return the data set's geometry and sampler. Raises `InputError` if the bench or the request differs from them."""
    geometry, sampler = dataset.header.geometry, dataset.header.sampling
    if geometry is None or sampler is None:
        raise InputError(f'"{dataset.name}" was imported or merged, and cannot be extended. Choose another name.')
    if geometry.bench != bench:
        raise InputError(
            f'"{dataset.name}" was acquired on {geometry.bench}, and this is {bench}. Choose another name.'
        )
    if seed not in (None, sampler.seed) or threshold not in (None, sampler.threshold):
        raise InputError(
            f'"{dataset.name}" was started with seed {sampler.seed} and threshold {sampler.threshold:g}. '
            "Use the same values to resume it, or choose another name."
        )
    return geometry, sampler


class _PairAcquisition:
    """The state of one acquisition run."""

    def __init__(
        self, compensated_bench: DriftCompensatedBench, dataset: Dataset, sampler: PatternSampler, job: Job
    ) -> None:
        self._compensated_bench, self._bench, self._dataset, self._job = (
            compensated_bench,
            compensated_bench.bench,
            dataset,
            job,
        )
        self._sample_pattern = lru_cache(maxsize=2)(sampler.sample_pattern)
        self._next_id = self._first_unvalidated_id = dataset.next_id
        self._end_id = 0
        self._drift_xy_per_pair = np.zeros(2)
        self._retry_count = self._pair_frame_count = 0
        self._retry_pair_id: int | None = None
        self._previous_raw = np.zeros(0)

    def acquire_pairs(self, pattern_count: int, preheat: bool) -> AcquisitionResult:
        """Acquire blocks until the data set has `pattern_count` patterns."""
        dataset, initial_frame_count = self._dataset, self._bench.frame_count
        self._end_id = pattern_count * PHASE_SAMPLE_COUNT
        if pattern_count > dataset.header.pattern_count:
            dataset.set_pattern_count(pattern_count)
        try:
            with self._bench.show_idle_on_exit():
                self._compensated_bench.acquire_reference()
                self._validate_interrupted_block()
                self._log_drift(None)
                for registration in wait_for_warm_up(self._compensated_bench, self._job) if preheat else ():
                    self._log_drift(registration)
                while self._next_id < self._end_id:
                    try:
                        self._acquire_block()
                    except (JobCancelledError, KeyboardInterrupt):
                        self._validate_block()
                        raise
                    self._validate_block()
                    if self._job.paused:
                        self._bench.show_idle_pattern()
                        self._job.run_checkpoint()
                        self._compensated_bench.acquire_reference()
                        self._log_drift(None)
        finally:
            dataset.commit_writes()
        frames = self._bench.frame_count - initial_frame_count
        return AcquisitionResult(
            name=dataset.name,
            pairs=len(dataset),
            skipped=dataset.skipped_count,
            frames=frames,
            reference_frames=frames - self._pair_frame_count,
        )

    def _get_f(self, pair_id: int) -> np.ndarray:
        return self._sample_pattern(pair_id // PHASE_SAMPLE_COUNT)[pair_id % PHASE_SAMPLE_COUNT]

    def _acquire_block(self) -> None:
        """Acquire one block, or stop at a pause or an invalid frame. Storage overlaps with the panel's settling."""
        compensated_bench, readout = self._compensated_bench, self._compensated_bench.readout
        start, start_xy = self._next_id, compensated_bench.drift_xy
        stop = min(start + BLOCK_PAIR_COUNT, self._end_id)
        self._bench.show_levels(compensated_bench.encode_gray_levels(self._get_f(start)))
        for pair_id in range(start, stop):
            if (pair_id + 1 - start) % _COMMIT_INTERVAL_PAIRS == 0:
                self._dataset.commit_writes()
                compensated_bench.set_drift(start_xy + self._drift_xy_per_pair * (pair_id + 1 - start))
            next_levels = compensated_bench.encode_gray_levels(self._get_f(pair_id + 1)) if pair_id + 1 < stop else None
            raw = self._bench.capture_frame(readout.roi, readout.exposure_s)
            self._pair_frame_count += 1
            if next_levels is not None:
                self._bench.show_levels(next_levels)
            fault = self._detect_fault(raw)
            if fault and self._retry_pair_id != pair_id:
                _logger.warning("Retaking pair %d: the frame is %s", pair_id, fault)
                self._retry_pair_id = pair_id
                return
            if fault:
                _logger.warning("Skipping pair %d: the frame is %s again", pair_id, fault)
                self._dataset.skip_pair(pair_id, fault)
            else:
                self._dataset.add_pair(
                    Pair(
                        id=pair_id,
                        pattern=pair_id // PHASE_SAMPLE_COUNT,
                        f=self._get_f(pair_id),
                        raw=raw,
                        power=compensated_bench.relative_power,
                    )
                )
            self._next_id = pair_id + 1
            if self._job.paused:
                return
            x_px, y_px = compensated_bench.drift_xy.tolist()
            self._job.publish_progress(
                "acquiring", self._next_id, self._end_id, x_px=x_px, y_px=y_px, power=compensated_bench.relative_power
            )
            self._job.raise_if_cancelled()

    def _detect_fault(self, raw: np.ndarray) -> _FrameFault | None:
        readout = self._compensated_bench.readout
        is_repeated, self._previous_raw = np.array_equal(raw, self._previous_raw), raw
        image = readout.convert_to_counts(raw)
        if readout.is_saturated(image):
            return _FrameFault.SATURATED
        if self._compensated_bench.is_dark(image):
            return _FrameFault.DARK
        return _FrameFault.REPEATED if is_repeated and self._bench.has_camera_noise else None

    def _validate_interrupted_block(self) -> None:
        """Confirm the pairs after an earlier run's last reference, or delete them if the bench has changed since."""
        compensated_bench, last = self._compensated_bench, self._dataset.last_drift_entry
        if last is None or last.next_id >= self._next_id:
            return
        change = RegistrationResult(
            shift_xy=compensated_bench.drift_xy - (last.x_px, last.y_px),
            power_ratio=compensated_bench.relative_power / last.power,
            residual_nrmse=0.0,
        )
        if self._is_significant_change(change, change.power_ratio):
            self._end_id, self._first_unvalidated_id = max(self._end_id, self._next_id), last.next_id
            self._discard_block(change, change.power_ratio)
        else:
            self._log_drift(change)

    def _is_significant_change(self, registration: RegistrationResult, power_ratio: float) -> bool:
        bench = self._compensated_bench
        return bench.is_significant_shift(registration, MAX_DRIFT_PX) or bench.is_power_step(power_ratio)

    def _discard_block(self, registration: RegistrationResult, power_ratio: float) -> None:
        _logger.warning(
            "Retaking %d pairs from id %d: shift %.2f px, power ratio %.3f",
            self._next_id - self._first_unvalidated_id,
            self._first_unvalidated_id,
            np.hypot(*registration.shift_xy),
            power_ratio,
        )
        self._dataset.delete_pairs_from(self._first_unvalidated_id)
        self._next_id, self._retry_pair_id = self._first_unvalidated_id, None

    def _validate_block(self) -> None:
        """Measure the reference. If its position or power has changed, delete the block so that it is retaken."""
        compensated_bench, block_pair_count = self._compensated_bench, self._next_id - self._first_unvalidated_id
        power = compensated_bench.relative_power
        try:
            registration = compensated_bench.measure_reference()
            shift_px, max_shift_px = (
                np.hypot(*registration.shift_xy),
                _MAX_JUMP_FRACTION * compensated_bench.readout.roi.width,
            )
            if shift_px > max_shift_px:
                raise OpticalSignalError(
                    f"The reference pattern jumped by {shift_px:.0f} px; the limit during a run is "
                    f"{max_shift_px:.0f} px. Check the bench's alignment.",
                    Remedy.RESUME_JOB,
                )
        except BeamBlockedError:  # each frame was checked for signal; the next run confirms or retakes the block
            raise
        except OpticalSignalError as error:
            _logger.warning(
                "Deleting %d unvalidated pairs from id %d: %s", block_pair_count, self._first_unvalidated_id, error
            )
            self._dataset.delete_pairs_from(self._first_unvalidated_id)
            raise
        power_ratio = registration.power_ratio / power
        if self._is_significant_change(registration, power_ratio):
            self._discard_block(registration, power_ratio)
            self._retry_count += 1
            if self._retry_count > _MAX_RETRY_COUNT:
                raise OpticalSignalError(
                    f"The beam position or power changed too quickly in {self._retry_count} consecutive "
                    "blocks: last by "
                    f"{shift_px:.2f} px (limit {MAX_DRIFT_PX} px) and {power_ratio - 1:+.0%}. "
                    "Shield the bench from air currents, or let it warm up.",
                    Remedy.PREHEAT_AND_RESUME,
                )
            # One failed block indicates a step, and consecutive ones a high drift rate.
            learning_rate = 1.0 if self._retry_count > 1 else 0.0
        else:
            self._first_unvalidated_id, self._retry_count = self._next_id, 0
            learning_rate = 0.4 if compensated_bench.geometry.reference.jitter_px < 0.1 else 0.05
        if block_pair_count >= BLOCK_PAIR_COUNT // 2:
            self._drift_xy_per_pair += learning_rate * registration.shift_xy / block_pair_count
        self._log_drift(registration)

    def _log_drift(self, registration: RegistrationResult | None) -> None:
        x_px, y_px = self._compensated_bench.drift_xy.tolist()
        error_px = max(float(np.hypot(*registration.shift_xy)), sys.float_info.min) if registration else 0.0
        self._dataset.log_drift(
            DriftEntry(
                next_id=self._next_id,
                unix_s=time.time(),
                x_px=x_px,
                y_px=y_px,
                power=self._compensated_bench.relative_power,
                error_px=error_px,
            )
        )
        self._dataset.commit_writes()
