"""Conversion of real and complex arrays to colors and to Qt images."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PyQt6.QtGui import QImage

INTENSITY_COLORMAP, DIVERGING_COLORMAP = "inferno", "CET-D4"
GRAY_COLORMAP, PHASE_COLORMAP = "gray", "phase"
SATURATED_RGB = (0, 255, 255)
_NAN_GRAY_LEVEL = 70


@cache
def get_color_table(name: str) -> np.ndarray:
    """Return the (256, 3) RGB table of the pyqtgraph colormap `name`."""
    spec = find_spec("pyqtgraph")  # Importing it would delay the first image by 0.2 s.
    assert spec and spec.origin
    path = Path(spec.origin).parent / "colors" / "maps" / f"{name}.csv"
    return np.rint(255 * np.loadtxt(path, delimiter=",", comments=";", encoding="utf-8")).astype(np.uint8)


@cache
def get_gradient_image(name: str) -> QImage:
    """Return the colormap `name` as an image of one row. `PHASE_COLORMAP` spans -π to π."""
    if name == PHASE_COLORMAP:
        return convert_rgb_to_qimage(map_complex_to_rgb(np.exp(1j * np.linspace(-np.pi, np.pi, 256))[None]))
    if name == GRAY_COLORMAP:
        return convert_levels_to_qimage(np.arange(256)[None], 8)
    return convert_rgb_to_qimage(get_color_table(name)[None])


def map_real_to_rgb(values: np.ndarray, max_value: float, signed: bool = False) -> np.ndarray:
    """Color `values` from 0 (from -`max_value` if `signed`) to `max_value`, as (..., 3). NaN is drawn as 0."""
    fraction = np.where(np.isnan(values), 0, values) / (max_value or 1)
    index = (127.5 * (fraction + 1) if signed else 255 * fraction).clip(0, 255).astype(np.uint8)
    return get_color_table(DIVERGING_COLORMAP if signed else INTENSITY_COLORMAP).take(index, axis=0)


def map_complex_to_rgb(values: np.ndarray, max_value: float | None = None) -> np.ndarray:
    """Color amplitude up to `max_value` as brightness and phase as hue, as (..., 3). NaN is drawn gray."""
    is_nan, values = np.isnan(values)[..., None], np.nan_to_num(values)
    amplitude = np.abs(values)
    sector = (np.angle(values)[..., None] * 3 / np.pi + (5, 3, 1)) % 6
    hue = 1 - 0.75 * np.clip(np.minimum(sector, 4 - sector), 0, 1)
    rgb = 255 * hue * np.clip(amplitude / (max_value or amplitude.max() or 1), 0, 1)[..., None]
    return np.where(is_nan, _NAN_GRAY_LEVEL, rgb).astype(np.uint8)


def convert_rgb_to_qimage(rgb: np.ndarray) -> QImage:
    """Copy a (rows, columns, 3) array to an image in the screen's format, which scales fastest."""
    rgb = np.ascontiguousarray(rgb, np.uint8)
    image = QImage(rgb.tobytes(), rgb.shape[1], rgb.shape[0], rgb.strides[0], QImage.Format.Format_RGB888)
    return image.convertToFormat(QImage.Format.Format_RGB32)


def convert_levels_to_qimage(levels: np.ndarray, bit_depth: int) -> QImage:
    """Copy the top 8 bits of (rows, columns) gray `levels` to a grayscale image."""
    gray = np.ascontiguousarray(levels >> max(bit_depth - 8, 0), np.uint8)
    return QImage(gray.tobytes(), gray.shape[1], gray.shape[0], gray.strides[0], QImage.Format.Format_Grayscale8).copy()
