"""A cache of the tables that replaying a frame log's journal produces, so that a large log opens quickly.

The cache is a chain of segments, each of which holds the tables' changes since its parent. Like the log's own files,
a segment is never overwritten, renamed or removed, so it can be copied at any moment. One that is truncated, or is
ahead of the log beside it, is ignored.
"""

import json
import logging
import uuid
import zlib
from collections import defaultdict
from pathlib import Path

from holo_lab.app.workspace.append_log import AppendLog, LogPosition
from holo_lab.core.logs import suppress_and_log

_logger = logging.getLogger(__name__)


class IndexCache:
    """Tables of packed rows, and their segments in `directory`, which descend from `root_id`.

    Attributes:
        tables: The tables by name. Extend them in place, and shorten them with `truncate_table`.
    """

    def __init__(self, directory: Path, root_id: str) -> None:
        self._directory, self._parent_id = directory, root_id
        self.tables: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._cached_sizes: defaultdict[str, int] = defaultdict(int)

    def truncate_table(self, name: str, byte_count: int) -> None:
        """Keep only the first `byte_count` bytes of the table `name`."""
        del self.tables[name][byte_count:]
        self._cached_sizes[name] = min(self._cached_sizes[name], byte_count)

    def load_segments(self, log: AppendLog) -> bool:
        """Fill `tables` from the segments that match `log`, move `log` past them, and return whether any does."""
        root_id = self._parent_id
        while any(self._load_segment(path, log) for path in sorted(self._directory.glob(f"{self._parent_id}-*"))):
            pass
        return self._parent_id != root_id

    def save_segment(self, position: LogPosition) -> None:
        """Store the changes since the loaded segments, as the tables' state at `position`. Errors are logged."""
        sizes = {name: (self._cached_sizes[name], len(table)) for name, table in self.tables.items()}
        parts = [json.dumps([position, sizes]).encode(), b"\n"]
        body = b"".join([*parts, *(table[sizes[name][0] :] for name, table in self.tables.items())])
        path = self._directory / f"{self._parent_id}-{uuid.uuid4().hex[:12]}"
        with suppress_and_log(_logger, f"writing the index cache {path}", OSError):
            self._directory.mkdir(exist_ok=True)
            try:
                with path.open("xb") as file:
                    file.writelines([b"%08x" % zlib.crc32(body), body])
            except OSError:
                path.unlink(missing_ok=True)  # a full disk must not stay full
                raise

    def _load_segment(self, path: Path, log: AppendLog) -> bool:
        with suppress_and_log(_logger, f"reading the index cache {path}", OSError, ValueError):
            with path.open("rb") as file:
                checksum, header = int(file.read(8), 16), file.readline()
                position, sizes = json.loads(header)
                actual_checksum, changes = zlib.crc32(header), {}
                for name, (start, stop) in sizes.items():
                    changes[name] = bytearray(stop - start)
                    file.readinto(changes[name])
                    actual_checksum = zlib.crc32(changes[name], actual_checksum)
            if actual_checksum != checksum:
                raise ValueError("its checksum is wrong")
            if log.try_seek(LogPosition(*position)):
                for name, (start, stop) in sizes.items():
                    if start:
                        self.tables[name][start:] = changes[name]
                    else:
                        self.tables[name] = changes[name]
                    self._cached_sizes[name] = stop
                self._parent_id = path.name.rpartition("-")[2]
                return True
        return False
