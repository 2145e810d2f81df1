"""The color bar and the scale bar of an image view."""

import math
from dataclasses import dataclass

from PyQt6.QtCore import QRectF, Qt
from PyQt6.QtGui import QColor, QPainter

from holo_lab.ui.desktop.widgets.colormaps import get_gradient_image

_MAX_COLOR_BAR_WIDTH_PX = 180
_MAX_SCALE_BAR_FRACTION = 0.25
_BACKDROP_COLOR = QColor(0, 0, 0, 140)


@dataclass(frozen=True)
class ColorScale:
    """The values, in `unit`, at the two ends of `colormap`."""

    colormap: str
    low: float
    high: float
    unit: str = ""


def format_value(value: float) -> str:
    """Format `value` with three significant digits, and without an exponent up to a million."""
    return f"{value:.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"


def paint_color_bar(painter: QPainter, rect: QRectF, color_scale: ColorScale, alignment: Qt.AlignmentFlag) -> None:
    """Paint the gradient between its two limits, in one line of text that is left-aligned or centered in `rect`."""
    low_text, high_text = f"{format_value(color_scale.low)} ", f" {format_value(color_scale.high)} {color_scale.unit}"
    low_width, high_width = map(painter.fontMetrics().horizontalAdvance, (low_text, high_text))
    free_width = rect.width() - low_width - high_width
    bar_width = min(max(free_width, 8), _MAX_COLOR_BAR_WIDTH_PX)
    left = rect.left() + low_width + (alignment == Qt.AlignmentFlag.AlignHCenter) * (free_width - bar_width) / 2
    bar = QRectF(round(left), round(rect.center().y() - 4), round(bar_width), 8)
    painter.drawImage(bar, get_gradient_image(color_scale.colormap))
    for text, x, width in ((low_text, left - low_width, low_width), (high_text, bar.right(), high_width)):
        painter.drawText(QRectF(x, rect.top(), width + 2, rect.height()), Qt.AlignmentFlag.AlignVCenter, text)


def compute_scale_bar(viewport_width: float, scale: float, unit: str, um_per_unit: float | None) -> tuple[float, str]:
    """Return the bar's width in widget pixels and its label, at `scale` widget pixels per `unit`."""
    max_length = max(_MAX_SCALE_BAR_FRACTION * viewport_width / scale, 1)
    decade = 10 ** math.floor(math.log10(max_length))
    length = max(factor * decade for factor in (1, 2, 5) if factor * decade <= max_length)
    return length * scale, f"{length} {unit}" + (f" = {format_value(length * um_per_unit)} µm" if um_per_unit else "")


def paint_scale_bar(painter: QPainter, viewport: QRectF, bar_width: float, label: str) -> None:
    """Paint a bar of `bar_width` widget pixels under its `label`, in the bottom left corner of `viewport`."""
    bar = QRectF(viewport.left() + 6, viewport.bottom() - 8, bar_width, 3)
    painter.fillRect(bar.adjusted(-1, -1, 1, 1), _BACKDROP_COLOR)
    painter.fillRect(bar, Qt.GlobalColor.white)
    paint_image_label(
        painter, QRectF(bar.left(), 0, viewport.width(), bar.top() - 1), label, Qt.AlignmentFlag.AlignBottom
    )


def paint_image_label(painter: QPainter, rect: QRectF, text: str, alignment: Qt.AlignmentFlag) -> None:
    """Paint white `text` on a dark backdrop, with `alignment` in `rect`."""
    painter.fillRect(painter.boundingRect(rect, alignment, text), _BACKDROP_COLOR)
    painter.setPen(Qt.GlobalColor.white)
    painter.drawText(rect, alignment, text)
