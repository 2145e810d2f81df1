"""A disk cache of a calibration's frames, from which an interrupted calibration resumes."""

import hashlib
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import safetensors.numpy

from holo_lab.calibration.common.stability_check import BenchChangedError
from holo_lab.core.errors import OpticalSignalError
from holo_lab.core.jobs import Job
from holo_lab.core.records import Roi
from holo_lab.core.storage import write_atomically
from holo_lab.drivers.bench import Bench

_MAX_RELATIVE_CHANGE = 0.1
_logger = logging.getLogger(__name__)
T = TypeVar("T")


class StaleFrameCacheError(Exception):
    """The cached frames are damaged, or no longer describe the bench."""


class _CachedFrame(NamedTuple):
    levels: np.ndarray
    window: Roi
    exposure_s: float
    raw: np.ndarray


class ResumableCapture:
    """Captures frames through `bench`, or replays them from `cache_directory`.

    A calibration's next request depends only on its earlier frames. A repeated run therefore makes the same requests
    in the same order, and the cache answers them until it is exhausted.

    Attributes:
        stage: The stage name in progress reports. None if the procedure reports its own progress.
        frame_count: The number of camera frames so far, replayed ones included.
        has_replayed: Whether the cache has answered any request.
    """

    def __init__(self, bench: Bench, job: Job, cache_directory: Path | None = None) -> None:
        self.bench, self.job, self._cache_directory = bench, job, cache_directory
        self.stage: str | None = "calibrating"
        self.frame_count, self.has_replayed = 0, False
        self._entry_count = 0
        settings = bench.settings
        conditions = bench.identity, settings.hologram, settings.slm.flatness_file, settings.slm.two_pi_level
        self._request_hash = hashlib.sha256(repr(conditions).encode())
        self._verification_frame: _CachedFrame | None = None
        """The replayed frame with the most signal, which is captured again before the first new frame."""

    def capture_frame(self, levels: np.ndarray, window: Roi, exposure_s: float) -> np.ndarray:
        """Return a raw frame of `window` for the hologram `levels`. Raises `StaleFrameCacheError`."""
        request = levels.tobytes() + repr((window, exposure_s)).encode()
        raw, is_replayed = self._load_or_measure(request, lambda: self._capture_uncached(levels, window, exposure_s))
        candidate = self._verification_frame
        if is_replayed and (candidate is None or candidate.window != window or raw.std() > candidate.raw.std()):
            self._verification_frame = _CachedFrame(levels=levels, window=window, exposure_s=exposure_s, raw=raw)
        return raw

    def capture_transition(
        self, before: np.ndarray, after: np.ndarray, window: Roi, exposure_s: float, delay_s: float
    ) -> np.ndarray:
        """Return the frame of `Bench.capture_transition`. Raises `StaleFrameCacheError`."""
        request = before.tobytes() + after.tobytes() + repr((window, exposure_s, delay_s)).encode()
        return self._load_or_measure(
            request, lambda: self.bench.capture_transition(before, after, window, exposure_s, delay_s)
        )[0]

    def measure_scalar(self, name: str, measure: Callable[[], float]) -> float:
        """Return the result of `measure`, cached under `name`, for a step whose frames depend on timing."""
        return float(self._load_or_measure(name.encode(), lambda: np.array([measure()]))[0][0])

    def delete_cache(self) -> None:
        """Remove the cache directory."""
        if self._cache_directory:
            shutil.rmtree(self._cache_directory, ignore_errors=True)

    def _capture_uncached(self, levels: np.ndarray, window: Roi, exposure_s: float) -> np.ndarray:
        self.bench.show_levels(levels)
        return self.bench.capture_frame(window, exposure_s)

    def _load_or_measure(self, request: bytes, measure: Callable[[], np.ndarray]) -> tuple[np.ndarray, bool]:
        if self.stage:
            self.job.publish_progress(self.stage, frames=self.frame_count)
        self.job.run_checkpoint()
        self._request_hash.update(request)
        self._entry_count += 1
        file_name = f"{self._entry_count:04d}-{self._request_hash.hexdigest()[:16]}.safetensors"
        path = self._cache_directory and self._cache_directory / file_name
        is_cached = bool(path and path.exists())
        if path and is_cached:
            self.has_replayed = True
            try:
                entry = safetensors.numpy.load(path.read_bytes())
            except safetensors.SafetensorError as error:
                raise StaleFrameCacheError(f"{path} is damaged") from error
        else:
            self.verify_cache()
            initial_frame_count = self.bench.frame_count
            entry = {"value": measure()}
            entry["frames"] = np.array([self.bench.frame_count - initial_frame_count])
            if path:
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(safetensors.numpy.save(entry))
        self.frame_count += int(entry["frames"][0])
        return entry["value"], is_cached

    def verify_cache(self) -> None:
        """Capture one replayed frame again, if any is unverified. Raises `StaleFrameCacheError` if it differs."""
        cached, self._verification_frame = self._verification_frame, None
        if cached is None:
            return
        current = self._capture_uncached(cached.levels, cached.window, cached.exposure_s).astype(np.float32)
        self.frame_count += 1
        difference = current - cached.raw
        excess_variance = np.mean(difference**2) - np.var(np.diff(difference)) / 2
        limit = _MAX_RELATIVE_CHANGE**2 * max(cached.raw.var(), current.var())
        if excess_variance > limit:
            raise StaleFrameCacheError(
                f"a repeated frame differs by {excess_variance:.3g} counts² beyond noise; the limit is {limit:.3g}"
            )


class ResumableBench:
    """A proxy of `capture.bench` whose frames go through `capture`, for a procedure that takes a `Bench`."""

    measure_image = Bench.measure_image

    def __init__(self, capture: ResumableCapture) -> None:
        self._capture = capture
        self.capture_transition = capture.capture_transition
        self.levels = np.empty(0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._capture.bench, name)

    @property
    def frame_count(self) -> int:
        """The number of frames of `capture`, replayed ones included."""
        return self._capture.frame_count

    def show_levels(self, levels: np.ndarray) -> None:
        """Set the hologram of the next frame. It reaches the SLM only if that frame is not cached."""
        self.levels = levels

    def capture_frame(self, window: Roi, exposure_s: float) -> np.ndarray:
        """Return a raw frame of `window` for the last `show_levels`."""
        return self._capture.capture_frame(self.levels, window, exposure_s)


def run_resumably(bench: Bench, job: Job, cache_directory: Path, procedure: Callable[[ResumableCapture], T]) -> T:
    """Return the result of `procedure`, which resumes from the frames in `cache_directory` if they are still valid.

    The caller removes `cache_directory` once it has stored the result.
    """
    while True:
        capture = ResumableCapture(bench, job, cache_directory)
        try:
            result = procedure(capture)
            capture.verify_cache()
            return result
        except StaleFrameCacheError as error:
            _logger.warning("Retaking the frames of the interrupted calibration: %s", error)
            capture.delete_cache()
        except OpticalSignalError as error:
            _logger.warning("The calibration failed while %s: %s", job.progress.stage, error.message)
            if capture.frame_count or capture.has_replayed:  # replaying these frames would raise the same error
                capture.delete_cache()
            # A change that preceded the interruption passes `verify_cache`, so it says nothing about the bench now.
            if not (capture.has_replayed and isinstance(error, BenchChangedError)):
                raise
