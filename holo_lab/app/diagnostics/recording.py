"""Records every frame of the latest calibration in the workspace, whatever its outcome."""

import io
import json
import logging
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import imagecodecs
import numpy as np
from pydantic import TypeAdapter, ValidationError

from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import HoloLabError
from holo_lab.core.jobs import Job
from holo_lab.core.logs import suppress_and_log
from holo_lab.core.records import BenchIdentity, Roi
from holo_lab.core.settings import BenchSettings
from holo_lab.core.storage import get_timestamp
from holo_lab.drivers.bench import Bench

_logger = logging.getLogger(__name__)
_RUN_FILE, _INDEX_FILE = "run.json", "frames.jsonl"
COMPLETED = "completed"


@dataclass(frozen=True)
class RecordedFrame:
    """The conditions of the frame `index`. `hologram_id` is equal for frames of equal holograms."""

    index: int
    stage: str
    window: tuple[int, int, int, int]
    exposure_s: float
    hologram_id: str


@dataclass(frozen=True)
class RecordedRun:
    """A calibration's conditions and outcome. `settings` has no driver options."""

    started: str
    includes_aperture: bool
    identity: BenchIdentity
    settings: BenchSettings
    exposure_range_s: tuple[float, float]
    reports_exposure: bool
    outcome: str = "unfinished"
    """`COMPLETED`, or the error. It stays "unfinished" if the process was killed."""


def compute_hologram_id(levels: np.ndarray) -> str:
    """Return a checksum of `levels`."""
    return f"{zlib.crc32(np.ascontiguousarray(levels).data):08x}"


class Recording:
    """The recorded calibration of `workspace`. Arrays are stored with Zstandard, which takes milliseconds."""

    def __init__(self, workspace: Workspace) -> None:
        self.directory = workspace.root / "last-calibration"

    def load_run(self) -> RecordedRun | None:
        """Return the run, or None if none is readable."""
        if (path := self.directory / _RUN_FILE).exists():
            with suppress_and_log(_logger, f"reading {_RUN_FILE}", OSError, ValidationError):
                return TypeAdapter(RecordedRun).validate_json(path.read_bytes())
        return None

    def save_run(self, run: RecordedRun) -> None:
        """Store `run`."""
        self.directory.mkdir(exist_ok=True)
        (self.directory / _RUN_FILE).write_bytes(TypeAdapter(RecordedRun).dump_json(run, by_alias=True))

    def list_frames(self) -> list[RecordedFrame]:
        """Return the frames in order, without any whose line is damaged."""
        path, frames, adapter = self.directory / _INDEX_FILE, [], TypeAdapter(RecordedFrame)
        for line in path.read_bytes().split(b"\n") if path.exists() else []:
            with suppress_and_log(_logger, f"reading {_INDEX_FILE}", ValidationError):
                frames += [adapter.validate_json(line)] if line else []
        return frames

    def append_frame(self, frame: RecordedFrame, raw: np.ndarray, levels: np.ndarray) -> None:
        """Store `frame`, its `raw` pixels, and the `levels` that the SLM displayed."""
        for name, array in ((f"frame-{frame.index}", raw), (f"hologram-{frame.hologram_id}", levels)):
            if array is raw or not (self.directory / f"{name}.npy.zst").exists():
                np.save(file := io.BytesIO(), array)
                (self.directory / f"{name}.npy.zst").write_bytes(imagecodecs.zstd_encode(file.getvalue(), level=1))
        with (self.directory / _INDEX_FILE).open("a", encoding="ascii") as index_file:
            index_file.write(f"\n{json.dumps(asdict(frame))}")

    def load_arrays(self, frame: RecordedFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the raw pixels and the levels of `frame`. Raises `OSError`, `ValueError` or `RuntimeError`."""
        raw, levels = (
            np.load(io.BytesIO(imagecodecs.zstd_decode((self.directory / f"{name}.npy.zst").read_bytes())))
            for name in (f"frame-{frame.index}", f"hologram-{frame.hologram_id}")
        )
        return raw, levels


@contextmanager
def record_calibration(
    workspace: Workspace, bench: Bench, job: Job, cache_directory: Path | None, includes_aperture: bool
) -> Iterator[None]:
    """Record the frames that `bench` captures in the context. A failure to write them never stops the calibration.

    They replace the previous recording, unless this run resumes that one from the frame cache `cache_directory`.
    """
    if bench.frame_observer:  # an enclosing context records
        yield
        return
    recording, settings = Recording(workspace), bench.settings
    run = RecordedRun(
        started=get_timestamp(),
        includes_aperture=includes_aperture,
        identity=bench.identity,
        settings=replace(
            settings,
            slm=replace(settings.slm, options={}, flatness_file=None),
            camera=replace(settings.camera, options={}),
            laser=None,
        ),
        exposure_range_s=(float(bench.exposure_range_s[0]), float(bench.exposure_range_s[1])),
        reports_exposure=bench.reports_exposure,
    )
    next_index = 0

    def store_frame(raw: np.ndarray, window: Roi, exposure_s: float) -> None:
        nonlocal next_index
        assert bench.levels is not None
        x, y, width, height = map(int, window)
        hologram_id = compute_hologram_id(bench.levels)
        frame = RecordedFrame(next_index, job.progress.stage, (x, y, width, height), float(exposure_s), hologram_id)
        next_index += 1
        try:
            recording.append_frame(frame, raw, bench.levels)
        except OSError as error:
            _logger.warning("Stopped recording the calibration's frames: %s", error)
            bench.frame_observer = None

    with suppress_and_log(_logger, "starting to record the calibration", OSError):
        previous_run = recording.load_run()
        if previous_run and previous_run.outcome != COMPLETED and cache_directory and cache_directory.exists():
            next_index = max((frame.index + 1 for frame in recording.list_frames()), default=0)
        else:
            shutil.rmtree(recording.directory, ignore_errors=True)
        recording.save_run(run)
        bench.frame_observer = store_frame
    outcome = COMPLETED
    try:
        yield
    except BaseException as error:
        text = error.message if isinstance(error, HoloLabError) else error
        outcome = f"{type(error).__name__} while {job.progress.stage}: {text}"
        raise
    finally:
        bench.frame_observer = None
        with suppress_and_log(_logger, "recording the calibration's outcome", OSError):
            recording.save_run(replace(run, outcome=outcome))
