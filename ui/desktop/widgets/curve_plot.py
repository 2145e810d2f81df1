"""Curves that grow while a job runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyqtgraph as pg
from PyQt6.QtCore import QEvent, QSize, Qt, QTimer
from PyQt6.QtGui import QPaintEvent, QShowEvent

from holo_lab.ui.desktop.widgets.factories import paint_placeholder
from holo_lab.ui.desktop.widgets.theme import get_theme_colors

_MAX_POINT_COUNT, _MAX_MARKER_COUNT = 600, 25
_APPEND_DELAY_MS, _REDRAW_DELAY_MS = 200, 20


@dataclass
class _DecimatedCurve:
    """Keeps every n-th point, with n doubling, so that a run of days costs no more than one of minutes."""

    points: list[tuple[float, float]] = field(default_factory=list)
    input_count: int = 0
    stride: int = 1

    def add_point(self, x: float, y: float) -> None:
        if self.input_count % self.stride == 0:
            self.points.append((x, y))
        self.input_count += 1
        if len(self.points) > _MAX_POINT_COUNT:
            self.points, self.stride = self.points[::2], 2 * self.stride


class _SparseAxis(pg.AxisItem):
    def logTickStrings(self, values: list[float], scale: float, spacing: float) -> list[str]:
        """Label only some ticks of each decade, so that the labels do not overlap."""
        decades = abs(self.range[1] - self.range[0])
        digits = "1" if decades > 2 else "125" if decades > 0.7 else "123456789"
        return [f"{10.0**value:.6g}" * (f"{10.0**value:.2e}"[0] in digits) for value in values]


class CurvePlot(pg.PlotWidget):
    """Named curves, with `placeholder` instead of the axes while there are none.

    Changes are drawn after a delay, and only while visible, because pyqtgraph's items are slow to create.
    """

    def __init__(
        self, x_label: str, y_label: str, log_scale: bool = False, legend: bool = True, placeholder: str = ""
    ) -> None:
        super().__init__(background=None, enableMenu=False, axisItems={"left": _SparseAxis("left")})
        self.plotItem.ctrlMenu.setParent(self, Qt.WindowType.Popup)  # Unused, but must be deleted with the plot.
        self.curves: dict[str, _DecimatedCurve] = {}
        self._items: dict[str, pg.PlotDataItem] = {}
        self._placeholder, self._labels = placeholder, {"bottom": x_label, "left": y_label}
        self._appearance: object = None
        self._legend = self.plotItem.addLegend(offset=None, colCount=5, verSpacing=-6) if legend else None
        if self._legend:
            self._legend.setParentItem(self.plotItem)
            self._legend.anchor((1, 0), (1, 0))  # Above the curves.
        self.plotItem.setLogMode(y=log_scale)
        self.plotItem.layout.setContentsMargins(2, 8 + legend * (self.fontMetrics().height() + 4), 10, 2)
        self.plotItem.setVisible(not placeholder)
        self.setMinimumSize(120, 100)
        self._redraw_timer = QTimer(self)
        self._redraw_timer.setSingleShot(True)
        self._redraw_timer.timeout.connect(self._redraw_curves)

    def sizeHint(self) -> QSize:
        return QSize(240, 160)

    def add_point(self, name: str, x: float, y: float) -> None:
        """Append a point to the curve `name`, which is created if necessary."""
        self.curves.setdefault(name, _DecimatedCurve()).add_point(x, y)
        self._schedule_redraw(_APPEND_DELAY_MS)

    def set_curve(self, name: str, x: Sequence[float] | np.ndarray, y: Sequence[float] | np.ndarray) -> None:
        """Replace the curve `name`. A long one is decimated."""
        stride = 1 + len(x) // (4 * _MAX_POINT_COUNT)
        self.curves[name] = _DecimatedCurve(list(zip(x[::stride], y[::stride], strict=True)))
        self._schedule_redraw(_REDRAW_DELAY_MS)

    def clear_curves(self, x_label: str | None = None) -> None:
        """Remove every curve, and relabel the x axis if `x_label` is given."""
        self.curves.clear()
        self._labels["bottom"] = x_label or self._labels["bottom"]
        self.plotItem.enableAutoRange()
        self._schedule_redraw(_REDRAW_DELAY_MS)

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if self._placeholder and not self._items:
            paint_placeholder(self.viewport(), self._placeholder)

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        self._schedule_redraw(_REDRAW_DELAY_MS)

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange and "_redraw_timer" in vars(self):
            self._schedule_redraw(_REDRAW_DELAY_MS)

    def _schedule_redraw(self, delay_ms: int) -> None:
        if self.isVisible() and not self._redraw_timer.isActive():
            self._redraw_timer.start(delay_ms)

    def _redraw_curves(self) -> None:
        """Update the items. At most one is created in each call, to keep the event loop responsive."""
        colors = get_theme_colors(self)
        if (appearance := (colors, *self._labels.values())) != self._appearance:
            self._appearance = appearance
            self.setBackground(colors.base)
            for side, text in self._labels.items():
                axis = self.plotItem.getAxis(side)
                axis.autoSIPrefix = False
                axis.setPen(colors.line)
                axis.setTextPen(colors.dim)
                axis.setLabel(text or None, color=colors.dim)
            if self._legend:
                self._legend.setLabelTextColor(colors.text)
            self._remove_items()
        if list(self._items) != list(self.curves)[: len(self._items)]:
            self._remove_items()
        if (index := len(self._items)) < len(self.curves):
            name, color = list(self.curves)[index], colors.curves[index % len(colors.curves)]
            style = {"pen": color, "symbolPen": color, "symbolBrush": color, "symbolSize": 5}
            self._items[name] = self.plotItem.plot(name=name, antialias=True, connect="finite", **style)
            self._schedule_redraw(_REDRAW_DELAY_MS)
        for name, item in self._items.items():
            points = np.array(self.curves[name].points, float).reshape(-1, 2)
            item.setData(*points.T, symbol="o" if len(points) <= _MAX_MARKER_COUNT else None)
        self.plotItem.setVisible(bool(self._items or not self._placeholder))
        self.viewport().update()

    def _remove_items(self) -> None:
        for item in self._items.values():
            self.plotItem.removeItem(item)
        self._items.clear()
