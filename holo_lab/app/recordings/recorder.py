"""Capturing frames into a recording."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Self

import numpy as np

from holo_lab.app.hardware.live_view import LiveFrame, capture_live_frame
from holo_lab.app.recordings.writers import WRITER_TYPES, FrameInfo, RecordingWriter
from holo_lab.core.errors import InputError, StorageError
from holo_lab.core.jobs import Job
from holo_lab.core.records import Roi
from holo_lab.drivers.bench import Bench

MIN_FREE_BYTES = 256 * 2**20
"""A recording stops at this much free space, so that its file can still be closed."""


class CameraRecorder:
    """Writes raw frames to `path`, each with its time and its hologram. Create it with `Lab.record`.

    The files are created with the first frame. What has been recorded is kept after an error or a cancellation.

    Attributes:
        bench: The source of the frames.
        path: The file of frames, whose suffix names the format.
        frame_count: The number of frames so far.
        hologram_count: The number of holograms so far. One that stays up is stored once.
    """

    def __init__(self, bench: Bench, path: Path, window: Roi, exposure_s: float) -> None:
        if path.suffix.lower() not in WRITER_TYPES:
            raise InputError(f"Cannot record to {path}. Give a file name that ends in {', '.join(WRITER_TYPES)}.")
        if not 0 < exposure_s < np.inf:
            raise InputError(f"The exposure is {exposure_s} s. Give a finite time above 0.")
        self.bench, self.path, self._window, self._exposure_s = bench, path, window, exposure_s
        self._writer_type = WRITER_TYPES[path.suffix.lower()]
        self._check_paths_unused()
        self.frame_count = self.hologram_count = 0
        self._start_time, self._start_s = datetime.now().astimezone(), time.perf_counter()
        self._exit_stack, self._is_closed = ExitStack(), False
        self._writer: RecordingWriter | None = None
        self._stored_levels: np.ndarray | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def elapsed_s(self) -> float:
        """The time since the start of the recording."""
        return time.perf_counter() - self._start_s

    def record_frame(self, wait_until_settled: bool = True, *, is_playing: bool = False) -> LiveFrame:
        """Capture and store one frame of what the SLM shows, and return it.

        Args:
            wait_until_settled: False captures at once, except in a simulator's virtual time.
            is_playing: Capture at once in virtual time too, because the next step of a sequence is due.
        """
        if self._is_closed:
            raise InputError(f"The recording {self.path} is closed. Start another.")
        bench, window, exposure_s = self.bench, self._window, self._exposure_s
        levels = None if bench.is_armed else bench.levels
        if wait_until_settled and not is_playing:
            frame = LiveFrame(bench.capture_frame(window, exposure_s), window, exposure_s, levels)
        else:
            frame = capture_live_frame(bench, window, exposure_s, is_playing)
        time_s, is_settled = self.elapsed_s, levels is not None and frame.displayed_levels is levels
        with self._translate_os_errors():
            writer = self._writer or self._open_writer()
            self._check_free_space()
            if levels is not None and (self._stored_levels is None or not np.array_equal(levels, self._stored_levels)):
                writer.append_hologram(levels)
                self._stored_levels, self.hologram_count = levels.copy(), self.hologram_count + 1
            hologram_index = -1 if levels is None else self.hologram_count - 1
            writer.append_frame(frame.raw, FrameInfo(time_s, hologram_index, is_settled))
        self.frame_count += 1
        return frame

    def record_frames(self, frame_count: int, job: Job | None = None) -> None:
        """Record `frame_count` frames as fast as the camera delivers them. `job` reports progress, and can cancel."""
        if frame_count < 1:
            raise InputError(f"The frame count is {frame_count}. Give 1 or more.")
        job = job or Job()
        for index in range(frame_count):
            job.report_progress("recording", index, frame_count)
            self.record_frame()

    def format_summary(self) -> str:
        """Return one sentence with the counts and the path."""
        holograms = f"{self.hologram_count:,} hologram{'s' * (self.hologram_count != 1)}"
        frames = f"{self.frame_count:,} frame{'s' * (self.frame_count != 1)}"
        return f"Recorded {frames} of {holograms} to {self.path}." if self.frame_count else "No frame was recorded."

    def close(self) -> None:
        """Close the files."""
        self._is_closed = True
        with self._translate_os_errors():
            self._exit_stack.close()

    def _open_writer(self) -> RecordingWriter:
        self._check_paths_unused()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._check_free_space()
        metadata = {
            "started": self._start_time.isoformat(timespec="milliseconds"),
            "simulated": self.bench.identity.simulated,
            "bench": str(self.bench.identity),
            "window": list(map(int, self._window)),
            "exposure_s": float(self._exposure_s),
        }
        self._writer = self._writer_type(self.path, metadata, self._exit_stack)
        return self._writer

    def _check_paths_unused(self) -> None:
        for path in self._writer_type.list_paths(self.path):
            if path.exists():
                raise InputError(f"{path} exists, and a recording replaces no file. Choose another name.")

    def _check_free_space(self) -> None:
        if (free_bytes := shutil.disk_usage(self.path.parent).free) < MIN_FREE_BYTES:
            raise StorageError(
                f"Only {free_bytes // 2**20} MiB are free for {self.path}, below {MIN_FREE_BYTES // 2**20} MiB. "
                f"The recording ends after {self.frame_count:,} frames."
            )

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Cannot write {self.path}: {error.strerror or error}. Check the free space and the permissions."
            ) from error
