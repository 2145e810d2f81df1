"""Writing HDF5 files. The HDF5 library crashes the interpreter after a failed write, so errors bypass it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py


class _DeferredErrorFile(io.FileIO):
    """Reports every write as successful, stores the first error, and discards all later writes."""

    error: BaseException | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        byte_count = len(remaining)
        try:
            while remaining and self.error is None:
                remaining = remaining[super().write(remaining) :]
        except BaseException as error:  # KeyboardInterrupt must not reach HDF5 either
            self.error = error
        return byte_count

    def truncate(self, size: int | None = None) -> int:
        try:
            if self.error is None:
                return super().truncate(size)
        except BaseException as error:
            self.error = error
        return size or 0


class Hdf5Writer(h5py.File):
    """An `h5py.File` whose write errors are deferred. Create it with `create_hdf5`."""

    def __init__(self, stream: _DeferredErrorFile) -> None:
        super().__init__(stream, "w")
        self._stream = stream

    def check_writes(self) -> None:
        """Raise the first write error, if any. A long loop calls this to stop early."""
        if self._stream.error is not None:
            raise self._stream.error


@contextmanager
def create_hdf5(path: Path) -> Iterator[Hdf5Writer]:
    """Yield a new HDF5 file at `path`. A failed write raises `OSError`, at the latest when the block exits."""
    with _DeferredErrorFile(path, "w+") as stream:
        file = Hdf5Writer(stream)
        try:
            with file:
                yield file
        finally:
            file.check_writes()
