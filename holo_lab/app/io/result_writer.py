"""Transactional replacement of a result in a directory that may also hold the user's files.

A manifest in each result directory lists the files that holo-lab wrote, with their SHA-256 digests. Only a file that
still has its listed digest is ever replaced or removed.
"""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from holo_lab.core.errors import InputError, StorageError
from holo_lab.core.file_transaction import FileTransaction, compute_digest, recover_transaction

T = TypeVar("T")


@dataclass(frozen=True)
class ResultKind:
    """Results of different kinds can share a directory."""

    name: str
    list_unmanifested_files: Callable[[Path], Iterable[str]]
    """The file names of a result of this kind that has no manifest, as earlier versions wrote it."""
    sequence_file_names: tuple[str, ...] = ()
    """Files that describe a whole sequence. They lie beside its steps, and are replaced with them."""

    @property
    def manifest_name(self) -> str:
        return f".holo-lab-{self.name}.json"


def format_step_name(index: int) -> str:
    return f"{index:03d}"


def read_json_object(path: Path) -> dict[str, Any]:
    """Return an empty dictionary if `path` is missing or does not hold a JSON object."""
    with suppress(OSError, ValueError):
        if isinstance(document := json.loads(path.read_bytes()), dict):
            return document
    return {}


def recover_result(directory: Path, kind: ResultKind) -> None:
    """Roll back a replacement that a killed process left unfinished, in `directory` or in the sequence above it."""
    with _translate_os_errors(directory):
        for root in (directory, directory.resolve().parent):
            recover_transaction(root, kind.name)


class ResultWriter:
    """Writes one result into `directory`. Construct it before the job starts: it raises if the result cannot be saved.

    Args:
        directory: The output directory. It need not exist.
        kind: The kind of result to write, and to replace.
        file_names: The files that the job may write.
        input_paths: The job's inputs, which must not be replaced or removed. Values that are not paths are ignored.
    """

    def __init__(
        self, directory: str | Path, kind: ResultKind, file_names: Iterable[str], input_paths: Iterable[object] = ()
    ) -> None:
        self.directory, self._kind = Path(directory).expanduser(), kind
        self._input_paths = [Path(path).expanduser() for path in input_paths if isinstance(path, str | Path)]
        file_names = tuple(file_names)
        recover_result(self.directory, kind)
        with _translate_os_errors(self.directory):
            output_directories = self._list_output_directories()
            for path in (self.directory, *output_directories):
                nearest = next(parent for parent in (path, *path.absolute().parents) if parent.exists())
                tempfile.TemporaryFile(dir=nearest).close()
            old_paths = self._list_old_files(output_directories)
            self._check_conflicts([path / name for path in output_directories for name in file_names], old_paths)
        self._has_old_result = bool(old_paths)

    def open_transaction(self) -> AbstractContextManager[Path]:
        """A context manager that yields an empty staging directory, whose content then replaces the old result."""
        return self._replace_files(self._list_old_files)

    @contextmanager
    def _replace_files(self, list_old_files: Callable[[list[Path]], list[Path]]) -> Iterator[Path]:
        with _translate_os_errors(self.directory), FileTransaction(self.directory, self._kind.name) as transaction:
            staging = transaction.staging_directory
            yield staging
            digests: dict[Path, str] = {}
            for parent in sorted({path.parent for path in staging.rglob("*") if path.is_file()}):
                files = {path.name: compute_digest(path) for path in sorted(parent.iterdir()) if path.is_file()}
                manifest = parent / self._kind.manifest_name
                manifest.write_text(json.dumps({"is_step": parent != staging, "sha256": files}, indent=1), "utf-8")
                files[manifest.name] = compute_digest(manifest)
                digests |= {parent.relative_to(staging) / name: digest for name, digest in files.items()}
            new_paths = [self.directory / path for path in digests]
            old_paths = list_old_files(sorted({path.parent for path in new_paths}))
            self._check_conflicts(new_paths, old_paths)
            transaction.commit_files(
                {path: digests[path] for path in sorted(digests, key=_get_commit_order)},
                sorted((path.relative_to(self.directory) for path in old_paths), key=_get_commit_order, reverse=True),
            )

    def _list_output_directories(self) -> list[Path]:
        return [self.directory]

    def _list_old_files(self, output_directories: list[Path]) -> list[Path]:
        """The files to replace or remove when a new result is written into `output_directories`."""
        return [path for directory in output_directories for path in self._list_owned_files(directory)]

    def _list_owned_files(self, directory: Path) -> list[Path]:
        if not directory.is_dir():
            return []
        paths = [path for path in directory.iterdir() if path.is_file() and not path.is_symlink()]
        manifest = directory / self._kind.manifest_name
        if isinstance(digests := read_json_object(manifest).get("sha256"), dict):
            return [manifest, *(p for p in paths if p.name in digests and compute_digest(p) == digests[p.name])]
        names = {manifest.name, *self._kind.list_unmanifested_files(directory)}
        return [path for path in paths if path.name in names]

    def _check_conflicts(self, new_paths: list[Path], old_paths: list[Path]) -> None:
        for input_path in filter(Path.exists, self._input_paths):
            if any(input_path.samefile(path) for path in old_paths):
                raise InputError(
                    f"The input {input_path} belongs to the result in {self.directory}, which would be replaced. "
                    "Choose another output directory, or use a copy of the input."
                )
        for path in sorted(set(new_paths) - set(old_paths)):
            if path.exists() or path.is_symlink():
                raise InputError(
                    f"{path} would be overwritten, but holo-lab did not write it, or it has been modified since. "
                    "Move it, or choose another output directory."
                )


class SequenceWriter(ResultWriter):
    """Writes a result whose steps are the subdirectories `000`, `001` and so on, and removes an old one's extra steps.

    `step_count` is None if it is not known yet. The other arguments are those of `ResultWriter`.
    """

    def __init__(
        self,
        directory: str | Path,
        kind: ResultKind,
        file_names: Iterable[str],
        input_paths: Iterable[object] = (),
        step_count: int | None = None,
    ) -> None:
        self._step_count = step_count
        super().__init__(directory, kind, file_names, input_paths)

    def write_each(self, results: Iterable[T], write_step: Callable[[T, Path], None]) -> Iterator[T]:
        """Write and yield `step_count` independent results.

        An old result is replaced only once the last new one exists. With no old result to protect, each step is
        committed on its own, so that an interrupted job keeps those that it finished.
        """
        if not self._has_old_result:
            for index, result in enumerate(results):
                with self._replace_files(super()._list_old_files) as staging:
                    write_step(result, create_step_directory(staging, index))
                yield result
            return
        with self.open_transaction() as staging:
            for index, result in enumerate(results):
                write_step(result, create_step_directory(staging, index))
                if index + 1 != self._step_count:
                    yield result
        yield result

    def _list_step_directories(self) -> list[Path]:
        numbered = (path for path in self.directory.glob("[0-9]*") if path.name.isdecimal())
        return sorted(path for path in numbered if path.name == format_step_name(int(path.name)))

    def _list_output_directories(self) -> list[Path]:
        if self._step_count is None:
            return [path for path in self._list_step_directories() if path.is_dir()]
        return [path for path in self._list_step_directories() if int(path.name) < self._step_count]

    def _list_old_files(self, output_directories: list[Path]) -> list[Path]:
        old_steps = filter(self._is_old_step, self._list_step_directories())
        root_names = read_json_object(self.directory / self._kind.manifest_name).get("sha256")
        has_sequence_files = isinstance(root_names, dict) and root_names.keys() <= set(self._kind.sequence_file_names)
        roots = [self.directory] if has_sequence_files else []
        return super()._list_old_files(sorted({*output_directories, *old_steps, *roots}))

    def _is_old_step(self, directory: Path) -> bool:
        """False for a separate result in a directory that happens to have a numeric name, such as `2024`."""
        if directory.is_symlink():
            return False
        if manifest := read_json_object(directory / self._kind.manifest_name):
            return bool(manifest.get("is_step"))
        return directory.name.startswith("0") or directory.with_name(format_step_name(int(directory.name) - 1)).is_dir()


def create_step_directory(staging_directory: Path, index: int) -> Path:
    (directory := staging_directory / format_step_name(index)).mkdir()
    return directory


def _get_commit_order(path: Path) -> tuple[bool, Path]:
    """JSON files are moved in last and out first, so that one is never beside an incomplete result."""
    return path.suffix == ".json", path


@contextmanager
def _translate_os_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write in {directory}: {error.strerror or error}. "
            "Check the free space and the permissions, or choose another output directory."
        ) from error
