"""Conversion of the windows and gray levels that a user passes in Python."""

from collections.abc import Sequence

import numpy as np

from holo_lab.app.holograms.results import ImageResult
from holo_lab.core.errors import InputError
from holo_lab.core.idle_pattern import get_level_dtype
from holo_lab.core.records import Roi

WindowLike = Sequence[int] | np.ndarray | ImageResult


def convert_to_window(window: WindowLike) -> Roi:
    """Return (x, y, width, height) in px, or the window of a result, as a `Roi`."""
    if isinstance(window, ImageResult):
        return window.window
    values = np.array(window, dtype=object)
    if values.shape != (4,) or not all(_is_whole_number(value) for value in values):
        raise InputError(f"window is {window!r}. Give four whole numbers: x, y, width and height, in px.")
    return Roi(*map(int, values))


def convert_to_levels(levels: np.ndarray, panel_bits: int) -> np.ndarray:
    """Return an array of whole gray levels, (rows, columns), in the dtype of a panel with `panel_bits`."""
    levels, max_level = np.asarray(levels), 2**panel_bits - 1
    if levels.dtype.kind not in "iuf" or not ((levels >= 0) & (levels <= max_level) & (levels == levels.round())).all():
        raise InputError(
            f"The hologram, a {levels.dtype} array, must hold whole gray levels from 0 to {max_level}. "
            "To show a phase in radians, use lab.panel.pattern(file=phase_rad)."
        )
    return levels.astype(get_level_dtype(panel_bits))


def _is_whole_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and float(value).is_integer()
