"""An append-only store of records, in directories numbered `0001`, `0002` and so on."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from holo_lab.core.errors import StorageError
from holo_lab.core.storage import load_record, save_record

T = TypeVar("T")
_NUMBER_PATTERN = re.compile("[0-9]+")
_logger = logging.getLogger(__name__)


def list_record_directories(parent: Path) -> list[Path]:
    """Return the numbered directories in `parent`, oldest first."""
    try:
        with os.scandir(parent) as entries:  # Every live hologram calls this, and `glob` takes several times as long.
            names = [entry.name for entry in entries if _NUMBER_PATTERN.fullmatch(entry.name) and entry.is_dir()]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    return [parent / name for name in sorted(names, key=int)]


def get_next_record_directory(parent: Path) -> Path:
    """Return the path of the next numbered directory in `parent`, without creating it."""
    return parent / f"{max((int(path.name) for path in list_record_directories(parent)), default=0) + 1:04d}"


@dataclass(frozen=True)
class RecordStore(Generic[T]):
    """The records of one type in `directory`. A record's `name` field, if it has one, is its directory's name."""

    record_type: type[T]
    directory: Path

    def list_names(self) -> list[str]:
        """Return the names of all records, oldest first, without reading them."""
        return [path.name for path in list_record_directories(self.directory)]

    def add_record(self, record: T, files: Mapping[str, bytes] | None = None) -> T:
        """Store `record` atomically with further `files`, by file name, and return it with its new name."""
        directory = get_next_record_directory(self.directory)
        record = _assign_name(record, directory.name)
        save_record(directory, record, files)
        return record

    def load_record(self, name: str) -> T:
        """Return the record called `name`. Raises `StorageError` if it cannot be read."""
        return _assign_name(load_record(self.record_type, self.directory / name), name)

    def iter_newest_first(self) -> Iterator[T]:
        """Load the records lazily, newest first. Raises `StorageError` at one that cannot be read."""
        return map(self.load_record, reversed(self.list_names()))

    def load_all(self) -> tuple[list[T], list[StorageError]]:
        """Return the readable records, oldest first, and an error for each unreadable one."""
        records, load_errors = [], []
        for name in self.list_names():
            try:
                records.append(self.load_record(name))
            except StorageError as error:
                _logger.warning("Skipped an unreadable record: %s", error)
                load_errors.append(error)
        return records, load_errors


def _assign_name(record: Any, name: str) -> Any:
    return replace(record, name=name) if "name" in record.__dataclass_fields__ else record
