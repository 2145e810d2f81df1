"""The reader for makers' phase maps: images and tables of gray levels that wrap after one wave."""

import logging
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from pathlib import Path

import numpy as np

from holo_lab.core.errors import InputError
from holo_lab.core.images import read_gray_levels
from holo_lab.core.tables import TEXT_SUFFIXES, ParsedTable, read_table

_logger = logging.getLogger(__name__)
_PADDING_COLUMN_COUNT = 8
"""Hamamatsu's video signal is this much wider than its panel. Flatness files have either width."""
_SANTEC_CORNER_LABEL, _SANTEC_LEVEL_COUNT = "Y/X", 1024
_MIN_WRAP_LEVEL = 64
_MIN_JUMP_COUNT = 8


class FlatnessReading(StrEnum):
    """Which gray level of a flatness file is one wave. A calibration is valid only for its own reading."""

    FULL_RANGE = "full_range"
    """The file's number of levels, such as 256. Format 1 calibrations were made with this reading."""
    DETECTED_WRAP = "detected_wrap"
    """The level at which the map wraps to 0, such as 208. The full range if it does not wrap."""


@dataclass(frozen=True, kw_only=True)
class LevelMap:
    """A phase map in gray levels."""

    levels: np.ndarray
    """Unsigned integers of shape (rows, columns)."""
    level_count: int
    """The number of levels of the file's format."""
    wrap_level: int | None
    """The level at which the map wraps to 0, if it does."""

    def get_wave_level(self, reading: FlatnessReading, level_count: int) -> int:
        """Return the level that is one wave, where the full range is `level_count`."""
        if reading == FlatnessReading.DETECTED_WRAP and self.wrap_level and self.wrap_level < 0.98 * level_count:
            return self.wrap_level
        return level_count


def read_level_map(path: Path) -> LevelMap:
    """Read an image, or a text table of integer levels. The result is cached until the file changes."""
    status = path.stat() if path.is_file() else None
    return _read_cached_level_map(path.absolute(), status and (status.st_mtime_ns, status.st_size))


def convert_to_level_map(matrix: np.ndarray, path: Path, table: ParsedTable | None = None) -> LevelMap:
    """Return the integer `matrix` (rows, columns) as levels. It is from the file `path`, or from its `table`."""
    if not ((matrix == np.rint(matrix)) & (matrix >= 0) & (matrix < 2**16)).all():
        raise InputError(f"{path} must hold integer grey levels from 0 to 65535. Give the maker's file unchanged.")
    levels = matrix.astype(np.uint16)
    wrap_level = detect_wrap_level(levels)
    if table and is_santec_table(table) and levels.max() < _SANTEC_LEVEL_COUNT:
        return LevelMap(levels=levels, level_count=_SANTEC_LEVEL_COUNT, wrap_level=wrap_level)
    if wrap_level is None:
        raise InputError(
            f"{path} holds integers up to {levels.max()} that never wrap, so the level of one wave is unknown. "
            "Give the maker's file with its Y/X labels, or an image."
        )
    level_count = next(count for count in (2**8, 2**10, 2**12, 2**16) if count >= wrap_level)
    return LevelMap(levels=levels, level_count=level_count, wrap_level=wrap_level)


def is_santec_table(table: ParsedTable) -> bool:
    """Return whether `table` has the labels of Santec's wavefront files, which hold 10-bit levels."""
    return bool(table.rows) and table.rows[0].cells[0].upper() == _SANTEC_CORNER_LABEL


def detect_wrap_level(levels: np.ndarray) -> int | None:
    """Return the level at which the smooth map `levels` (rows, columns) wraps to 0, or None if it does not wrap."""
    levels = levels[:, levels.any(axis=0)].astype(np.int32)  # the edge of zero padding is not a wrap
    if levels.size == 0 or (wrap_level := int(levels.max()) + 1) < _MIN_WRAP_LEVEL:
        return None
    steps = np.abs(np.concatenate([np.diff(levels, axis=axis).ravel() for axis in (0, 1)]))
    jump_count = np.count_nonzero(steps > 0.85 * wrap_level)
    intermediate_count = np.count_nonzero(steps > 0.15 * wrap_level) - jump_count
    # Neither is the edge of a mask, outside which the level is 0.
    is_masked = np.count_nonzero(levels == 0) > np.count_nonzero((levels > 0) & (levels < 0.1 * wrap_level))
    if is_masked or jump_count < max(_MIN_JUMP_COUNT, int(intermediate_count)):
        return None
    return wrap_level


def match_panel_width(values: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return `values` (rows, columns) cropped or zero-padded to `shape`, if only Hamamatsu's padding differs."""
    if values.ndim != 2 or abs(values.shape[1] - shape[1]) != _PADDING_COLUMN_COUNT or len(values) != shape[0]:
        return values
    return np.pad(values, ((0, 0), (0, _PADDING_COLUMN_COUNT)))[:, : shape[1]]


@lru_cache(maxsize=2)
def _read_cached_level_map(path: Path, version: object) -> LevelMap:
    if path.suffix.lower() in TEXT_SUFFIXES:
        table = read_table(path)
        level_map = convert_to_level_map(table.parse_matrix(), path, table)
    else:
        levels = read_gray_levels(path)
        level_map = LevelMap(levels=levels, level_count=256**levels.itemsize, wrap_level=detect_wrap_level(levels))
    _logger.info("%s has %d levels, and wraps at level %s.", path, level_map.level_count, level_map.wrap_level)
    return level_map
