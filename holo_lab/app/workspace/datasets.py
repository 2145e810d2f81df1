"""Data sets: frame logs of (f-matrix, frame) pairs, with their skipped ids and drift measurements."""

import logging
import sqlite3
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from holo_lab.app.workspace.append_log import JournalEntry
from holo_lab.app.workspace.frame_log import DatasetHeader, FrameLog, FrameRecord

__all__ = ["Dataset", "DatasetHeader", "DriftEntry", "Pair", "PairBatch"]

_logger = logging.getLogger(__name__)
_INTEGER_ROW, _DRIFT_ROW = struct.Struct("<q"), struct.Struct("<q5d")


class Pair(NamedTuple):
    """An f-matrix and the raw frame that it produced.

    Attributes:
        id: The index in the acquisition sequence.
        pattern: An id that pairs with the same amplitude pattern have in common.
        f: (grid, grid) complex.
        raw: (rows, columns) camera values.
        power: The laser power relative to the calibration's, at the last reference measurement.
    """

    id: int
    pattern: int
    f: np.ndarray
    raw: np.ndarray
    power: float = 1.0


@dataclass(frozen=True)
class PairBatch:
    """The fields of n pairs, stacked. `image` (n, rows, columns) is in counts above dark, with hot pixels repaired."""

    f: np.ndarray
    image: np.ndarray
    pattern: np.ndarray
    power: np.ndarray


@dataclass(frozen=True)
class DriftEntry:
    """One reference measurement. The field names are the column names of an export's `drift` table.

    Attributes:
        next_id: The id of the first pair after the measurement.
        unix_s: The time of the measurement.
        x_px: The drift in x since the calibration. The hologram is steered in the opposite direction.
        y_px: The drift in y.
        power: The laser power relative to the calibration's.
        error_px: The displacement of the reference pattern before this correction. It is 0 for a measurement that
            starts a run, and so confirms no earlier pair.
    """

    next_id: int
    unix_s: float
    x_px: float
    y_px: float
    power: float
    error_px: float


class Dataset(FrameLog):
    """A frame log whose parameters are f-matrices, whose groups are patterns and whose gain is the laser power."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._update_pattern_count()

    @property
    def next_id(self) -> int:
        """The id at which acquisition resumes, after all stored and skipped ids."""
        last_skipped_id = self._get_last_integer("skipped")
        return max(super().next_id, 0 if last_skipped_id is None else last_skipped_id + 1)

    @property
    def skipped_count(self) -> int:
        """The number of f-matrices that produced no valid frame."""
        return len(self._cache.tables["skipped"]) // _INTEGER_ROW.size

    @property
    def last_drift_entry(self) -> DriftEntry | None:
        """The newest reference measurement. No reference has confirmed the pairs from its `next_id` on."""
        row = self._cache.tables["drift"][-_DRIFT_ROW.size :]
        return DriftEntry(*_DRIFT_ROW.unpack(row)) if row else None

    def iter_pairs(self, ids: Iterable[int]) -> Iterator[Pair]:
        """Yield the pairs with these `ids`. Raises `KeyError` for an id that has no pair."""
        grid = self.header.grid
        for frame in self.iter_frames(ids):
            f = frame.parameters.reshape(grid, grid)
            yield Pair(id=frame.id, pattern=frame.group, f=f, raw=frame.raw, power=frame.gain)

    def read_batch(self, ids: Sequence[int] | np.ndarray) -> PairBatch:
        """Return the pairs with these `ids`, of which there must be at least one, with frames converted to counts."""
        _, pattern, f, raw, power = (np.array(column) for column in zip(*self.iter_pairs(ids), strict=True))
        image = self.header.readout.convert_to_counts(raw)
        return PairBatch(f=f, image=image, pattern=pattern, power=power.astype(np.float32))

    def read_drift_log(self) -> list[DriftEntry]:
        """Return the reference measurements, oldest first."""
        return [DriftEntry(*row) for row in _DRIFT_ROW.iter_unpack(self._cache.tables["drift"])]

    def compute_confirmed_mask(self, ids: np.ndarray) -> np.ndarray:
        """Return whether a later reference measurement has confirmed the position and power of each of `ids` (n,)."""
        entries = self.read_drift_log()
        is_confirmation = np.array([*(entry.error_px > 0 for entry in entries), False])
        return is_confirmation[np.searchsorted([entry.next_id for entry in entries], ids, side="right")]

    def read_usable_index(self) -> tuple[np.ndarray, np.ndarray]:
        """Like `read_index`, without the pairs of an interrupted run that no reference has confirmed.

        A data set with no confirmed pair, such as an imported one, is used whole.
        """
        ids, patterns = self.read_index()
        is_confirmed = self.compute_confirmed_mask(ids)
        if is_confirmed.all() or not is_confirmed.any():
            return ids, patterns
        _logger.warning('Ignoring %d unconfirmed pairs of "%s"', np.count_nonzero(~is_confirmed), self.name)
        return ids[is_confirmed], patterns[is_confirmed]

    def add_pair(self, pair: Pair) -> None:
        """Append `pair`, whose id must be at least `next_id`."""
        frame = FrameRecord(id=pair.id, raw=pair.raw, parameters=pair.f.ravel(), gain=pair.power, group=pair.pattern)
        self.add_frame(frame)

    def skip_pair(self, pair_id: int, reason: str) -> None:
        """Record that `pair_id` produced no valid frame, and the `reason`."""
        self._append_entry(["skip", pair_id, reason])

    def log_drift(self, entry: DriftEntry) -> None:
        """Append a reference measurement."""
        self._append_entry(["drift", int(entry.next_id), *map(float, astuple(entry)[1:])])

    def delete_pairs_from(self, first_id: int) -> None:
        """Delete the pairs and skipped ids whose id is at least `first_id`."""
        self._append_entry(["delete", first_id])

    def set_pattern_count(self, pattern_count: int) -> None:
        """Change the header's number of requested patterns."""
        self._append_entry(["patterns", int(pattern_count)])

    def _apply_entry(self, entry: JournalEntry) -> None:
        tables = self._cache.tables
        match entry:
            case ["skip", pair_id, _]:
                tables["skipped"] += _INTEGER_ROW.pack(pair_id)
            case ["drift", *values]:
                tables["drift"] += _DRIFT_ROW.pack(*values)
            case ["patterns", pattern_count]:
                tables["patterns"] += _INTEGER_ROW.pack(pattern_count)
                self._update_pattern_count()
            case ["delete", first_id]:
                super()._apply_entry(entry)
                kept_count = int(np.frombuffer(tables["skipped"], "<i8").searchsorted(first_id))
                self._cache.truncate_table("skipped", kept_count * _INTEGER_ROW.size)
            case _:
                super()._apply_entry(entry)

    def _get_last_integer(self, table_name: str) -> int | None:
        row = self._cache.tables[table_name][-_INTEGER_ROW.size :]
        return _INTEGER_ROW.unpack(row)[0] if row else None

    def _update_pattern_count(self) -> None:
        if (pattern_count := self._get_last_integer("patterns")) is not None:
            self.header = replace(self.header, pattern_count=pattern_count)

    def _load_sqlite(self, database: sqlite3.Connection) -> None:
        super()._load_sqlite(database)
        for (pair_id,) in database.execute("SELECT id FROM skipped ORDER BY id"):
            self._apply_entry(["skip", pair_id, ""])
        for row in database.execute("SELECT * FROM drift ORDER BY rowid"):
            self._apply_entry(["drift", *row])
