"""An append-only log of JSON entries with binary payloads, which can be copied while it is written.

No byte is ever overwritten and no file is renamed or removed, so a copy holds a prefix of each file, whatever its speed
and file order. The reader returns the longest prefix of the entries whose payloads are complete.
"""

import json
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

JOURNAL_FILE = "journal.log"
_TAIL_BYTES = 4096

JournalEntry = list[Any]
PayloadAddress = tuple[int, int]
"""The id of a payload file, and a byte offset in it."""


class LogPosition(NamedTuple):
    """The end of a commit, with what is needed to verify that a log contains the same entries up to there.

    Attributes:
        offset: The number of journal bytes up to there.
        entry_count: The number of entries up to there.
        tail_checksum: The CRC-32 of the last of those bytes, which include a random writer id.
        payload_sizes: The (id, minimum size in bytes) of each payload file.
    """

    offset: int
    entry_count: int
    tail_checksum: int
    payload_sizes: list[tuple[int, int]]


class AppendLog:
    """The log in `directory`. Exhaust `read_entries` before appending to an existing log.

    A journal line is one commit: a CRC-32, then `[index of the first entry, payload file id, its size, entries]`.
    Each writer has its own payload file, so a commit that a copy left without its payloads never becomes valid later.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._committed_count = self._read_offset = 0
        self._read_payload_sizes: dict[int, int] = {}
        self._pending: list[JournalEntry] = []
        self._writer_id = uuid.uuid4().int >> 80
        self._writer: BinaryIO | None = None
        self._reader: tuple[int, BinaryIO] | None = None

    def get_position(self) -> LogPosition:
        """Return the position that `read_entries` has reached. Call it before appending."""
        offset, payload_sizes = self._read_offset, list(self._read_payload_sizes.items())
        return LogPosition(offset, self._committed_count, self._compute_tail_checksum(offset), payload_sizes)

    def try_seek(self, position: LogPosition) -> bool:
        """Make `read_entries` start at `position`, if this log reaches it, and return whether it does."""
        if self._compute_tail_checksum(position.offset) != position.tail_checksum or any(
            size > self._get_payload_size(file_id) for file_id, size in position.payload_sizes
        ):
            return False
        self._read_offset, self._committed_count = position.offset, position.entry_count
        self._read_payload_sizes = dict(position.payload_sizes)
        return True

    def read_entries(self) -> Iterator[JournalEntry]:
        """Yield the committed entries. Raises `ValueError` if the journal is corrupt before its last commit."""
        get_payload_size = cache(self._get_payload_size)
        is_incomplete = False
        with (self._directory / JOURNAL_FILE).open("rb") as journal:
            offset = journal.seek(self._read_offset)
            for line in journal:
                offset += len(line)
                checksum, _, text = line.rstrip().partition(b" ")
                if checksum != _compute_checksum(text):  # an interrupted write
                    continue
                first_index, file_id, payload_size, entries = json.loads(text)
                if first_index > self._committed_count:
                    if not is_incomplete:
                        raise ValueError(f"{JOURNAL_FILE} lacks entries {self._committed_count} to {first_index - 1}")
                    continue
                is_incomplete = payload_size > get_payload_size(file_id)
                if not is_incomplete:
                    # A commit that was interrupted and retried repeats entries.
                    new_entries = entries[self._committed_count - first_index :]
                    self._committed_count += len(new_entries)
                    self._read_offset, self._read_payload_sizes[file_id] = offset, payload_size
                    yield from new_entries

    def read_payload(self, address: PayloadAddress, byte_count: int) -> bytes:
        """Return `byte_count` bytes from `address`."""
        file_id, offset = address
        if self._reader is None or self._reader[0] != file_id:
            self._close_reader()
            self._reader = file_id, self._get_payload_path(file_id).open("rb")
        self._reader[1].seek(offset)
        return self._reader[1].read(byte_count)

    def append_payload(self, payload: bytes) -> PayloadAddress:
        """Write `payload`, and return the address for the entry that refers to it."""
        if self._writer is None:
            self._writer = self._get_payload_path(self._writer_id).open("ab")
        offset = self._writer.seek(0, os.SEEK_END)
        self._writer.write(payload)
        self._writer.flush()
        return self._writer_id, offset

    def append_entry(self, entry: JournalEntry) -> None:
        """Queue `entry`, a list of JSON values, for the next commit."""
        self._pending.append(entry)

    def commit_entries(self) -> None:
        """Make the appended entries durable, payloads first. It is safe to retry after any exception."""
        if not self._pending:
            return
        payload_size = 0
        if self._writer is not None:
            os.fsync(self._writer.fileno())
            payload_size = os.fstat(self._writer.fileno()).st_size
        record = [self._committed_count, self._writer_id, payload_size, self._pending]
        text = json.dumps(record, separators=(",", ":")).encode()
        with (self._directory / JOURNAL_FILE).open("ab") as journal:
            # The leading newline terminates a line that an interrupted write left incomplete.
            journal.write(b"\n%b %b" % (_compute_checksum(text), text))
            journal.flush()
            os.fsync(journal.fileno())
        self._committed_count, self._pending = self._committed_count + len(self._pending), []

    def close(self) -> None:
        """Discard the entries that are not committed."""
        self._close_reader()
        if self._writer is not None:
            with suppress(OSError):  # only the rest of a payload whose write already raised can be buffered
                self._writer.close()

    def _compute_tail_checksum(self, offset: int) -> int:
        if not offset:  # a format 1 log has no journal
            return 0
        with (self._directory / JOURNAL_FILE).open("rb") as journal:
            start = journal.seek(max(offset - _TAIL_BYTES, 0))
            tail = journal.read(offset - start)
        return zlib.crc32(tail) if len(tail) == offset - start else -1

    def _close_reader(self) -> None:
        if self._reader is not None:
            self._reader[1].close()
            self._reader = None

    def _get_payload_path(self, file_id: int) -> Path:
        return self._directory / f"{file_id:012x}.bin"

    def _get_payload_size(self, file_id: int) -> int:
        try:
            return self._get_payload_path(file_id).stat().st_size
        except FileNotFoundError:
            return 0


def _compute_checksum(text: bytes) -> bytes:
    return b"%08x" % zlib.crc32(text)
