"""All-or-nothing replacement of several files in a directory, with a rollback journal.

New files are staged in a hidden subdirectory. A commit writes the journal, renames the old files out, renames the new
files in, and deletes the journal. While the journal exists, the commit can be rolled back, also by another process.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from holo_lab.core.errors import StorageError


def compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class FileTransaction:
    """A context manager. Only one transaction with a given `name` can be open on `directory`."""

    def __init__(self, directory: Path, name: str) -> None:
        self._directory = directory
        self._work_directory = directory / f".holo-lab-{name}.transaction"
        self.staging_directory = self._work_directory / "new"
        self.journal_path = self._work_directory / "journal.json"
        self._backup_directory = self._work_directory / "old"
        self._lock = FileLock(self._work_directory / "lock", timeout=0, thread_local=False)
        self._created_directories: list[Path] = []

    def __enter__(self) -> Self:
        ancestors = (self._directory, *self._directory.parents)
        self._created_directories = list(takewhile(lambda path: not path.exists(), ancestors))
        self._work_directory.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise StorageError(
                f"Another job is writing a result in {self._directory}. Wait for it, or choose another directory."
            ) from error
        try:
            self._roll_back()
            self.staging_directory.mkdir()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._roll_back()
        finally:
            self._lock.release()
        with suppress(OSError):
            Path(self._lock.lock_file).unlink(missing_ok=True)
        _remove_empty_directories([self._work_directory, *self._created_directories])

    def commit_files(self, new_digests: Mapping[Path, str], old_paths: Sequence[Path]) -> None:
        """Remove `old_paths`, then move in the staged files that `new_digests` lists. Paths are relative."""
        pending_journal = self.staging_directory / ".journal"
        pending_journal.write_text(json.dumps({path.as_posix(): digest for path, digest in new_digests.items()}))
        for path in (*(self.staging_directory / path for path in new_digests), pending_journal):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        pending_journal.replace(self.journal_path)
        for path in old_paths:
            _move_file(self._directory / path, self._backup_directory / path)
        for path in new_digests:
            _move_file(self.staging_directory / path, self._directory / path)
        self.journal_path.unlink()
        self._remove_empty_parents(old_paths)

    def _roll_back(self) -> None:
        """Undo an unfinished commit, if any, and discard the staged files. It is safe to interrupt and repeat."""
        if self.journal_path.exists():
            new_digests = {Path(name): digest for name, digest in json.loads(self.journal_path.read_bytes()).items()}
            for path, digest in reversed(new_digests.items()):
                staged, committed = self.staging_directory / path, self._directory / path
                if not staged.exists() and committed.is_file() and compute_digest(committed) == digest:
                    _move_file(committed, staged)
            for backup in list(self._backup_directory.rglob("*")):
                original = self._directory / backup.relative_to(self._backup_directory)
                if backup.is_file() and not original.exists():
                    _move_file(backup, original)
            self.journal_path.unlink()
            self._remove_empty_parents(new_digests)
        for directory in (self.staging_directory, self._backup_directory):
            with suppress(FileNotFoundError):
                shutil.rmtree(directory)

    def _remove_empty_parents(self, paths: Iterable[Path]) -> None:
        _remove_empty_directories({self._directory / path.parent for path in paths} - {self._directory})


def recover_transaction(directory: Path, name: str) -> None:
    """Roll back the commit of a process that was killed, if there is one."""
    if (transaction := FileTransaction(directory, name)).journal_path.exists():
        with transaction:
            pass


def _move_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)


def _remove_empty_directories(directories: Iterable[Path]) -> None:
    for directory in directories:
        with suppress(OSError):
            directory.rmdir()
