"""The file formats of a recording. Each frame goes to disk at once, so memory does not grow."""

import csv
import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import tifffile

from holo_lab.app.io.hdf5 import create_hdf5

_SCALAR_CHUNK_LENGTH = 1024


class FrameInfo(NamedTuple):
    """What is stored with each frame."""

    time_s: float
    """From the start of the recording to the frame's arrival."""
    hologram_index: int
    """The index of the last hologram that was sent to the SLM, or -1 while hardware triggers advance it."""
    is_settled: bool
    """False if the liquid crystal may still have been switching."""


class RecordingWriter(Protocol):
    """An open recording. The `ExitStack` with which it was created closes it."""

    def append_hologram(self, levels: np.ndarray) -> None:
        """Store the gray `levels` (rows, columns) under the next index."""

    def append_frame(self, raw: np.ndarray, info: FrameInfo) -> None:
        """Store the camera counts `raw` (rows, columns)."""


class Hdf5RecordingWriter:
    """One file with the data sets `frames`, `holograms` and the fields of `FrameInfo`, and `metadata` as attributes."""

    def __init__(self, path: Path, metadata: Mapping[str, Any], exit_stack: ExitStack) -> None:
        self._file = exit_stack.enter_context(create_hdf5(path))
        self._file.attrs.update(metadata)

    @staticmethod
    def list_paths(path: Path) -> tuple[Path, ...]:
        """Return the files of the recording `path`."""
        return (path,)

    def append_hologram(self, levels: np.ndarray) -> None:
        """Store the gray `levels` (rows, columns) under the next index."""
        self._append_value("holograms", levels)

    def append_frame(self, raw: np.ndarray, info: FrameInfo) -> None:
        """Store the camera counts `raw` (rows, columns), and flush the file, so that it survives a crash."""
        for name, value in {"frames": raw, **info._asdict()}.items():
            self._append_value(name, np.asarray(value))
        self._file.flush()
        self._file.check_writes()

    def _append_value(self, name: str, value: np.ndarray) -> None:
        if name not in self._file:
            chunks = (1, *value.shape) if value.ndim else (_SCALAR_CHUNK_LENGTH,)
            self._file.create_dataset(
                name, (0, *value.shape), value.dtype, maxshape=(None, *value.shape), chunks=chunks
            )
        dataset = self._file[name]
        dataset.resize(len(dataset) + 1, axis=0)
        dataset[-1] = value


class TiffRecordingWriter:
    """A BigTIFF of frames with `metadata` in the first page's description, one of holograms, and a CSV of frames."""

    def __init__(self, path: Path, metadata: Mapping[str, Any], exit_stack: ExitStack) -> None:
        *tiff_paths, table_path = self.list_paths(path)
        self._frame_file, self._hologram_file = (
            exit_stack.enter_context(tifffile.TiffWriter(tiff_path, bigtiff=True)) for tiff_path in tiff_paths
        )
        self._table = csv.writer(exit_stack.enter_context(table_path.open("w", 1, "ascii", newline="")))
        self._table.writerow(FrameInfo._fields)
        self._description: str | None = json.dumps(metadata)

    @staticmethod
    def list_paths(path: Path) -> tuple[Path, ...]:
        """Return the files of the recording `path`: the frames, the holograms and the table."""
        return path, path.with_suffix(f".holograms{path.suffix}"), path.with_suffix(".frames.csv")

    def append_hologram(self, levels: np.ndarray) -> None:
        """Store the gray `levels` (rows, columns) under the next index."""
        self._hologram_file.write(levels, metadata=None)

    def append_frame(self, raw: np.ndarray, info: FrameInfo) -> None:
        """Store the camera counts `raw` (rows, columns)."""
        self._frame_file.write(raw, description=self._description, metadata=None)
        self._description = None
        self._table.writerow([f"{info.time_s:.6f}", info.hologram_index, int(info.is_settled)])


WRITER_TYPES: dict[str, type[Hdf5RecordingWriter | TiffRecordingWriter]] = {
    ".h5": Hdf5RecordingWriter,
    ".hdf5": Hdf5RecordingWriter,
    ".tif": TiffRecordingWriter,
    ".tiff": TiffRecordingWriter,
}
