"""A sequence of raw camera frames on disk, which can be copied or killed at any moment.

A frame log is a directory with an `AppendLog`. A format 1 log is one SQLite file, which is never modified: a directory
beside it holds whatever is added.
"""

import hashlib
import sqlite3
import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from holo_lab.app.workspace.append_log import JOURNAL_FILE, AppendLog, JournalEntry
from holo_lab.app.workspace.index_cache import IndexCache
from holo_lab.calibration.common.records import BenchGeometry
from holo_lab.core.errors import StorageError
from holo_lab.core.records import Readout
from holo_lab.core.storage import decode_record, get_timestamp, load_record, save_record, stored_record
from holo_lab.models.aperture.sampling import PatternSampler

FRAME_LOG_SUFFIX = ".pairs"
_SQLITE_SUFFIX = ".sqlite"
_INDEX_CACHE_SUFFIX = ".index"
_MIN_SEGMENT_ENTRY_COUNT = 10_000
"""Replaying this many journal entries takes about 20 ms."""
_SQLITE_FILE_ID, _SQLITE_HEADER_BYTES = -1, 100
_EXTENSION_MARKER_FILE = "extends-sqlite"
_INDEX_ROW = struct.Struct("<qqdqq")
"""Frame id, group, gain, payload file id, payload offset."""


@stored_record("DataHeader", pattern_count="patterns")
@dataclass(frozen=True)
class DatasetHeader:
    """The layout of a frame log, and the conditions of its acquisition.

    Attributes:
        created: The creation time in ISO 8601 format.
        grid: Each frame has `grid`² complex parameters.
        readout: The ROI, exposure and dark level of the raw frames.
        raw_dtype: The NumPy type string of the raw frames.
        geometry: The bench geometry. It is None for imported data and for scans.
        sampling: The pattern sampler. It is None for imported and merged data and for scans.
        pattern_count: The number of amplitude patterns requested.
    """

    created: str
    grid: int
    readout: Readout
    raw_dtype: str
    geometry: BenchGeometry | None = None
    sampling: PatternSampler | None = None
    pattern_count: int = 0


class FrameRecord(NamedTuple):
    """One stored frame.

    Attributes:
        id: The index in the acquisition sequence.
        raw: (rows, columns) camera values.
        parameters: (grid²,) complex values that describe the displayed hologram.
        gain: The factor by which the frame is brighter than at the readout's exposure and the calibration's power.
        group: A number that related frames have in common.
    """

    id: int
    raw: np.ndarray
    parameters: np.ndarray
    gain: float = 1.0
    group: int = 0


def frame_log_exists(path: Path) -> bool:
    """Return whether there is a frame log of either format at `path`, which ends in `FRAME_LOG_SUFFIX`."""
    return path.exists() or path.with_suffix(_SQLITE_SUFFIX).exists()


def list_frame_logs(directory: Path) -> list[str]:
    """Return the names of the frame logs in `directory`, by ascending modification time."""
    modified_s = {path.stem: path.stat().st_mtime for path in directory.glob(f"[!.]*{_SQLITE_SUFFIX}")}
    for path in directory.glob(f"[!.]*{FRAME_LOG_SUFFIX}"):
        journal = path / JOURNAL_FILE
        modified_s[path.stem] = (journal if journal.exists() else path).stat().st_mtime
    return sorted(modified_s, key=modified_s.__getitem__)


class FrameLog:
    """The log at `path` as it was when opened, plus this object's writes, which are durable after `commit_writes`.

    Only the thread that opened it may use it.
    """

    header: DatasetHeader

    def __init__(self, path: Path) -> None:
        if not frame_log_exists(path):
            raise StorageError(f"There is no data set {path}. Check the name.")
        self._directory, self._sqlite_path, self.name = path, path.with_suffix(_SQLITE_SUFFIX), path.stem
        self.path = path if path.exists() else self._sqlite_path
        self._append_log = AppendLog(path)
        self._database: sqlite3.Connection | None = None
        try:
            with self._translate_errors():
                self._load_index()
        except BaseException:
            self.close()
            raise

    @classmethod
    def create_log(cls, path: Path, header: DatasetHeader) -> Self:
        """Create an empty log at `path` and open it. Raises `StorageError` if one exists."""
        if frame_log_exists(path):
            raise StorageError(f'There is a data set "{path.stem}" already. Choose another name.')
        save_record(path, header, {JOURNAL_FILE: b""})
        return cls(path)

    @classmethod
    def open_or_create(cls, path: Path, readout: Readout, raw_dtype: str) -> Self:
        """Open the log at `path`, or create one for frames of `readout` and `raw_dtype` with one parameter each."""
        if frame_log_exists(path):
            return cls(path)
        return cls.create_log(
            path, DatasetHeader(created=get_timestamp(), grid=1, readout=readout, raw_dtype=raw_dtype)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._index) // _INDEX_ROW.size

    def close(self) -> None:
        """Close the files, and discard uncommitted writes."""
        self._append_log.close()
        if self._database is not None:
            self._database.close()

    @property
    def next_id(self) -> int:
        """The id at which acquisition resumes."""
        return self._get_row(len(self) - 1)[0] + 1 if self._index else 0

    @property
    def size_bytes(self) -> int:
        """The total size of the log's files."""
        paths = [*self._directory.glob("*"), *([self._sqlite_path] if self._database else [])]
        return sum(path.stat().st_size for path in paths)

    def read_index(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids of all frames in ascending order, and their groups, each of shape (n,)."""
        rows = np.frombuffer(self._index, "<i8").reshape(-1, _INDEX_ROW.size // 8)
        return rows[:, 0].copy(), rows[:, 1].copy()

    def iter_frames(self, ids: Iterable[int]) -> Iterator[FrameRecord]:
        """Yield the frames with these `ids`. Raises `KeyError` for an id that has no frame."""
        raw_dtype, shape = np.dtype(self.header.raw_dtype), self.header.readout.roi.shape
        parameter_bytes = 8 * self.header.grid**2
        payload_bytes = parameter_bytes + raw_dtype.itemsize * shape[0] * shape[1]
        for frame_id in map(int, ids):
            row_index = self._find_row(frame_id)
            if row_index == len(self) or (row := self._get_row(row_index))[0] != frame_id:
                raise KeyError(f'The data set "{self.name}" has no frame with id {frame_id}.')
            _, group, gain, file_id, offset = row
            with self._translate_errors():
                if self._database and file_id == _SQLITE_FILE_ID:
                    query = "SELECT f, raw FROM frames WHERE id = ?"
                    payload = b"".join(self._database.execute(query, (frame_id,)).fetchone() or ())
                else:
                    payload = self._append_log.read_payload((file_id, offset), payload_bytes)
                parameters = np.frombuffer(payload[:parameter_bytes], "<c8")
                raw = np.frombuffer(payload, raw_dtype, offset=parameter_bytes).reshape(shape)
            yield FrameRecord(id=frame_id, raw=raw, parameters=parameters, gain=gain, group=group)

    def add_frame(self, frame: FrameRecord) -> None:
        """Append `frame`, whose id must be at least `next_id`."""
        if frame.id < self.next_id:
            raise ValueError(f"frame.id must be at least next_id ({self.next_id}), not {frame.id}.")
        payload = frame.parameters.astype("<c8").tobytes() + frame.raw.astype(self.header.raw_dtype).tobytes()
        self._ensure_directory()
        with self._translate_errors():
            address = self._append_log.append_payload(payload)
        self._append_entry(["pair", int(frame.id), int(frame.group), float(frame.gain), *address])

    def commit_writes(self) -> None:
        """Make all writes so far durable."""
        with self._translate_errors():
            self._append_log.commit_entries()

    @property
    def _index(self) -> bytearray:
        return self._cache.tables["index"]

    def _get_row(self, row_index: int) -> tuple[int, int, float, int, int]:
        return _INDEX_ROW.unpack_from(self._index, row_index * _INDEX_ROW.size)

    def _find_row(self, frame_id: int) -> int:
        """Return the index of the first row whose id is at least `frame_id`."""
        return bisect_left(range(len(self)), frame_id, key=lambda row_index: self._get_row(row_index)[0])

    def _ensure_directory(self) -> None:
        """Create the directory that extends a format 1 log, if it does not exist."""
        if self.path != self._directory:
            save_record(self._directory, self.header, {JOURNAL_FILE: b"", _EXTENSION_MARKER_FILE: b""})
            self.path = self._directory

    def _append_entry(self, entry: JournalEntry) -> None:
        self._ensure_directory()
        self._append_log.append_entry(entry)
        self._apply_entry(entry)

    def _apply_entry(self, entry: JournalEntry) -> None:
        """Update the tables of `_cache`. A subclass extends this with its own entry types."""
        match entry:
            case ["pair", *row]:
                self._index.extend(_INDEX_ROW.pack(*row))
            case ["delete", first_id]:
                self._cache.truncate_table("index", self._find_row(first_id) * _INDEX_ROW.size)
            case _:
                raise StorageError(
                    f"{self.path} was written by a newer holo-lab (journal entry {entry[0]!r}). "
                    "Update holo-lab to open it."
                )

    def _load_index(self) -> None:
        has_directory = self.path == self._directory
        if not has_directory or (self._directory / _EXTENSION_MARKER_FILE).exists():
            if not self._sqlite_path.is_file():  # sqlite3.connect would create it
                raise StorageError(
                    f"{self.path} extends {self._sqlite_path}, which is missing. Restore it from a backup."
                )
            self._database = sqlite3.connect(self._sqlite_path, timeout=60)
        if has_directory:
            self.header = load_record(DatasetHeader, self._directory)
        elif self._database:
            query = "SELECT (SELECT record FROM header), (SELECT arrays FROM header)"
            text, arrays = self._database.execute(query).fetchone()
            self.header = decode_record(DatasetHeader, text, arrays, self._sqlite_path)
        self._cache = IndexCache(self._directory.with_suffix(_INDEX_CACHE_SUFFIX), self._compute_root_id())
        entry_count = 0
        if not self._cache.load_segments(self._append_log) and self._database:
            self._load_sqlite(self._database)
            entry_count = len(self)
        for entry in self._append_log.read_entries() if has_directory else ():
            self._apply_entry(entry)
            entry_count += 1
        if entry_count >= _MIN_SEGMENT_ENTRY_COUNT:
            self._cache.save_segment(self._append_log.get_position())

    def _compute_root_id(self) -> str:
        """Return an id of what precedes the journal. An SQLite file's header has its size and its change counter."""
        digest = hashlib.sha256(self.header.created.encode())
        if self._database:
            with self._sqlite_path.open("rb") as file:
                digest.update(file.read(_SQLITE_HEADER_BYTES))
        return digest.hexdigest()[:12]

    def _load_sqlite(self, database: sqlite3.Connection) -> None:
        """Read the index of a format 1 log. A subclass extends this with its own tables."""
        for row in database.execute("SELECT id, pattern, power FROM pairs ORDER BY id"):
            self._index.extend(_INDEX_ROW.pack(*row, _SQLITE_FILE_ID, 0))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, struct.error, sqlite3.Error) as error:
            raise StorageError(
                f"Cannot use the data set {self.path}: {error}. "
                "Check the free space, or restore it from a backup if it is damaged."
            ) from error
