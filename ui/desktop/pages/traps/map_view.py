"""The map of each trap's power, waists and position error on the array."""

from typing import TYPE_CHECKING

import numpy as np
from PyQt6.QtCore import QLineF, QPointF
from PyQt6.QtGui import QColor, QMouseEvent, QPainter, QPen
from PyQt6.QtWidgets import QPushButton, QWidget

from holo_lab.core.records import Roi
from holo_lab.ui.desktop.pages.traps.canvas import TrapCanvas
from holo_lab.ui.desktop.pages.whole_panel.sensor_view import GUIDE_COLOR, SELECTION_COLOR
from holo_lab.ui.desktop.widgets import colormaps
from holo_lab.ui.desktop.widgets.factories import create_column, create_combo_box, create_row
from holo_lab.ui.desktop.widgets.image_legends import ColorScale
from holo_lab.ui.desktop.widgets.image_view import ImageView

if TYPE_CHECKING:
    from holo_lab.app.whole_panel.arrays.diagnostics import TrapDiagnostics

_COLORMAP = "viridis"
_POWER, _WAIST_X, _WAIST_Y, _POSITION_ERROR = "Power", "Waist along x", "Waist along y", "Position error"
_MAX_DISK_RADIUS_PX, _PITCH_SAMPLE_COUNT = 16, 50


class TrapMapView(ImageView):
    """A colored disk at each trap. A click selects that trap on `canvas`."""

    def __init__(self, canvas: TrapCanvas) -> None:
        super().__init__(fill_widget=True)
        self._canvas, self._pitch_px = canvas, 1.0
        self.trap_xy, self.trap_values = np.zeros((0, 2)), np.zeros(0)
        self._error_xy: np.ndarray | None = None
        self.length_unit = "px"
        canvas.selection_changed.connect(self.update)

    def clear_map(self, placeholder: str) -> None:
        """Show only the text `placeholder`."""
        self.trap_xy, self.trap_values = np.zeros((0, 2)), np.zeros(0)
        self.placeholder, self.caption, self.color_scale = placeholder, "", None
        self.set_extent(None)
        self.update()

    def show_map(self, xy: np.ndarray, values: np.ndarray, unit: str, error_xy: np.ndarray | None = None) -> None:
        """Color the traps at (n, 2) `xy` by (n,) `values`, of which some are finite. `error_xy` adds directions."""
        self.trap_xy, self.trap_values, self.value_unit, self._error_xy = xy, values, unit, error_xy
        distances = np.linalg.norm(xy[:, None] - xy[:: 1 + len(xy) // _PITCH_SAMPLE_COUNT], axis=2)
        self._pitch_px = max(float(np.median(np.partition(distances, 1, axis=0)[1])), 1) if len(xy) > 1 else 20
        mean = round(float(np.nanmean(values)), 6)  # deviations from the mean average to a rounding error
        self.placeholder = ""
        self.caption = (f"Mean {mean:.3g}, s.d." if mean else "S.d.") + f" {np.nanstd(values):.2g} {unit}"
        self.color_scale = ColorScale(_COLORMAP, float(np.nanmin(values)), float(np.nanmax(values)), unit)
        low_xy, high_xy = np.rint([xy.min(axis=0) - self._pitch_px, xy.max(axis=0) + self._pitch_px]).astype(int)
        self.set_extent(Roi(*low_xy.tolist(), *(high_xy - low_xy + 1).tolist()))
        self.update()

    def paint_overlay(self, painter: QPainter) -> None:
        """Draw the disks. A trap without a value is hollow."""
        if not (scale := self.color_scale):
            return
        widget_xy = self.map_points_to_widget(self.trap_xy)
        radius = float(np.clip(0.42 * self._pitch_px * self.scale, 1.5, _MAX_DISK_RADIUS_PX))
        fractions = np.nan_to_num((self.trap_values - scale.low) / (scale.high - scale.low or 1))
        colors = colormaps.get_color_table(_COLORMAP)[np.rint(255 * fractions).astype(int)].tolist()
        selected_indices = set(self._canvas.selected_indices.tolist())
        painter.setRenderHint(QPainter.RenderHint.Antialiasing, radius > 4)
        for index, ((x, y), rgb, value) in enumerate(zip(widget_xy, colors, self.trap_values, strict=True)):
            color = QColor(0, 0, 0, 0) if np.isnan(value) else QColor(*rgb)
            outline_pen = QPen(GUIDE_COLOR if np.isnan(value) else color, 1)
            painter.setPen(QPen(SELECTION_COLOR, 2) if index in selected_indices else outline_pen)
            painter.setBrush(color)
            painter.drawEllipse(QPointF(x, y), radius, radius)
        if self._error_xy is not None and scale.high:
            painter.setPen(QPen(SELECTION_COLOR, 1.5))
            end_xy = widget_xy + self._error_xy / scale.high * 2 * radius
            for index in np.flatnonzero(np.isfinite(self.trap_values)).tolist():
                painter.drawLine(QLineF(*widget_xy[index], *end_xy[index]))

    def get_caption(self) -> str:
        """Return the value of the trap under the pointer, or else the statistics."""
        if self.pointer_xy is None or (index := self._hit_test(self.pointer_xy)) is None:
            return self.caption
        value = self.trap_values[index]
        return f"Trap {index + 1}: " + ("not measured" if np.isnan(value) else f"{value:.4g} {self.value_unit}")

    def on_mouse_press(self, event: QMouseEvent, image_xy: np.ndarray) -> bool:
        """Select the trap at `image_xy`, if there is one."""
        if (index := self._hit_test(image_xy)) is not None and index < len(self._canvas.spots or ()):
            self._canvas.select_spots([index])
        return index is not None

    def _hit_test(self, image_xy: np.ndarray) -> int | None:
        distance_px = np.hypot(*(self.trap_xy - image_xy).T)
        return int(distance_px.argmin()) if distance_px.min(initial=np.inf) < self._pitch_px / 2 else None


class TrapMapPanel(QWidget):
    """The map, with the choice of its quantity and the page's `measure_button`."""

    title = "Map"

    def __init__(self, canvas: TrapCanvas, measure_button: QPushButton) -> None:
        super().__init__()
        self._diagnostics: TrapDiagnostics | None = None
        self.view, self.measure_button = TrapMapView(canvas), measure_button
        self.quantity_combo = create_combo_box(
            (_POWER, _WAIST_X, _WAIST_Y, _POSITION_ERROR),
            "Power is over the weight and the mean. A waist is the 1/e² radius. Lines point along the errors.",
        )
        layout = create_column(create_row((self.quantity_combo, 1), measure_button), (self.view, 1))
        layout.setContentsMargins(6, 6, 6, 6)
        self.setLayout(layout)
        self.quantity_combo.currentIndexChanged.connect(self._update_map)
        self._update_map()

    def set_diagnostics(self, diagnostics: "TrapDiagnostics | None") -> None:
        """Show `diagnostics`, or clear the map."""
        self._diagnostics = diagnostics
        if self.isVisible():
            self._update_map()

    def showEvent(self, event: object) -> None:
        self._update_map()

    def _update_map(self) -> None:
        if not (diagnostics := self._diagnostics):
            self.view.clear_map("The map appears here while the SLM shows the marks.")
            return
        quantity, is_measured = self.quantity_combo.currentText(), np.isfinite(diagnostics.power).any()
        power = diagnostics.power if is_measured else diagnostics.predicted_power
        values, unit = {
            _POWER: (100 * (power - 1), "% from the mean" + ", predicted" * (not is_measured)),
            _WAIST_X: (diagnostics.waist_xy[:, 0], "px"),
            _WAIST_Y: (diagnostics.waist_xy[:, 1], "px"),
            _POSITION_ERROR: (np.hypot(*diagnostics.error_xy.T), "px"),
        }[quantity]
        if np.isfinite(values).any():
            error_xy = diagnostics.error_xy if quantity == _POSITION_ERROR else None
            self.view.show_map(diagnostics.xy, values, unit, error_xy)
        else:
            self.view.clear_map("This has not been measured. Press Measure.")
