"""Rendering of raw camera frames with one table lookup for each displayed pixel."""

from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np
from PyQt6.QtGui import QImage

from holo_lab.ui.desktop.widgets.colormaps import INTENSITY_COLORMAP, SATURATED_RGB, get_color_table


@dataclass(frozen=True, kw_only=True)
class DisplayLevels:
    """The counts at the two ends of the colormap. Pixels from `saturation_counts` upwards are drawn cyan."""

    black_counts: float
    white_counts: float
    saturation_counts: int
    log_scale: bool = False


def render_frame(raw: np.ndarray, levels: DisplayLevels, block_size: int = 1) -> QImage:
    """Color the (rows, columns) counts in `raw`.

    Each square of `block_size` pixels is reduced to its maximum, so that no spot falls between the screen's pixels.
    """
    block_size = min(block_size, *raw.shape)
    row_count, column_count = (size // block_size * block_size for size in raw.shape)
    raw = reduce(np.maximum, (raw[start:row_count:block_size] for start in range(block_size)))
    raw = reduce(np.maximum, (raw[:, start:column_count:block_size] for start in range(block_size)))
    counts = raw if raw.dtype.kind in "ui" else np.nan_to_num(raw).astype(int)
    pixels = _build_lookup_table(levels).take(counts, mode="clip")
    return QImage(pixels.tobytes(), pixels.shape[1], pixels.shape[0], QImage.Format.Format_RGB32).copy()


@lru_cache(2)
def _build_lookup_table(levels: DisplayLevels) -> np.ndarray:
    """Return the 0xAARRGGBB color of each count up to `saturation_counts`."""
    span = max(levels.white_counts - levels.black_counts, 1)
    signal = np.clip(np.arange(levels.saturation_counts) - levels.black_counts, 0, span)
    fraction = np.log1p(signal) / np.log1p(span) if levels.log_scale else signal / span
    colors = get_color_table(INTENSITY_COLORMAP)[(255 * fraction).astype(int)]
    rgb = np.vstack([colors, SATURATED_RGB]).astype(np.uint32)
    return 0xFF000000 | rgb[:, 0] << 16 | rgb[:, 1] << 8 | rgb[:, 2]
