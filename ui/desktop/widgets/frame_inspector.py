"""A live camera frame with display levels, a histogram, pixel values and a line profile."""

import time

import numpy as np
import pyqtgraph as pg
from PyQt6.QtCore import Qt, pyqtSignal
from PyQt6.QtGui import QColor, QMouseEvent, QPainter
from PyQt6.QtWidgets import QWidget

from holo_lab.app.hardware.live_view import LiveFrame
from holo_lab.core.records import Roi
from holo_lab.models.devices.usable_field import UsableField
from holo_lab.ui.desktop.widgets.camera_rendering import DisplayLevels
from holo_lab.ui.desktop.widgets.curve_plot import CurvePlot
from holo_lab.ui.desktop.widgets.factories import create_check_box, create_column, create_row, set_tooltip
from holo_lab.ui.desktop.widgets.image_view import ImageView

_STATISTICS_INTERVAL_S = 0.25
_HISTOGRAM_SAMPLE_COUNT, _HISTOGRAM_BIN_COUNT = 20_000, 128
_MAX_PROFILE_POINT_COUNT, _HANDLE_RADIUS_PX = 2000, 6
_ROI_COLOR = QColor("#7ee081")


class ProfileImageView(ImageView):
    """A frame in sensor coordinates, with the outline of the ROI and a draggable profile line."""

    line_changed = pyqtSignal()

    def __init__(self) -> None:
        super().__init__(fill_widget=True)
        self.frame: LiveFrame | None = None
        self.saturation_counts = 255
        self.roi: Roi | None = None
        self.usable_field: UsableField | None = None
        self.line_xy: np.ndarray | None = None
        """The (2, 2) ends of the profile line, or None while it is hidden."""
        self._dragged_end_index: int | None = None
        self.length_unit = "px"
        self.setMinimumSize(200, 180)

    def get_caption(self) -> str:
        """Return the value of the pixel under the mouse, or else a usage hint."""
        if not self.frame:
            return self.caption
        if self.pointer_xy is not None:
            x, y = map(round, self.pointer_xy)
            if (pixel := self.frame.crop_raw(Roi(x, y, 1, 1))) is not None:
                counts = pixel.item()
                return f"x {x}, y {y}: {counts:g} counts{', saturated' * (counts >= self.saturation_counts)}"
        return "Scroll to zoom, and drag to pan. Saturated pixels are cyan."

    def on_mouse_press(self, event: QMouseEvent, image_xy: np.ndarray) -> bool:
        """Start to drag an end of the profile line, if one is under the mouse."""
        if self.line_xy is not None:
            distances_px = np.hypot(*(self.line_xy - image_xy).T) * self.scale
            if distances_px.min() < 2 * _HANDLE_RADIUS_PX:
                self._dragged_end_index = int(distances_px.argmin())
        return self._dragged_end_index is not None

    def on_mouse_move(self, event: QMouseEvent, image_xy: np.ndarray) -> None:
        """Move the dragged end."""
        if self.line_xy is not None and self._dragged_end_index is not None:
            self.line_xy[self._dragged_end_index] = image_xy
            self.line_changed.emit()

    def on_mouse_release(self) -> None:
        """End the drag."""
        self._dragged_end_index = None

    def paint_overlay(self, painter: QPainter) -> None:
        """Paint the usable field, the ROI unless the frame equals it, and the profile line."""
        if self.frame:
            self.paint_usable_field(painter, self.usable_field)
        if self.frame and self.roi and self.roi != self.frame.window:
            painter.setPen(_ROI_COLOR)
            painter.drawRect(self.map_roi_to_widget(self.roi))
        if self.frame and self.line_xy is not None:
            start, end = map(self.map_to_widget, self.line_xy)
            painter.setPen(Qt.GlobalColor.white)
            painter.drawLine(start, end)
            for position in (start, end):
                painter.drawEllipse(position, _HANDLE_RADIUS_PX, _HANDLE_RADIUS_PX)


class FrameInspector(QWidget):
    """The frame above its histogram and line profile. The owner adds the three check boxes to a layout."""

    def __init__(self) -> None:
        super().__init__()
        self._max_counts = 255
        self._statistics_due_s = 0.0
        self._is_setting_levels = False
        self.image_view = ProfileImageView()
        self.auto_levels_check_box = create_check_box(
            "Automatic levels", "Or drag the two edges in the histogram", True
        )
        self.log_scale_check_box = create_check_box("Logarithmic", "Shows faint light beside bright light")
        self.profile_check_box = create_check_box("Line profile", "Drag the line's ends on the image")
        self.histogram_plot = CurvePlot("counts", "pixels", log_scale=True, legend=False)
        set_tooltip(self.histogram_plot, "Drag the edges to set the levels").setMouseEnabled(False, False)
        self.levels_region = pg.LinearRegionItem((0, 255), brush=(90, 140, 220, 40), pen=pg.mkPen("#e3a63b", width=2))
        self.histogram_plot.addItem(self.levels_region, ignoreBounds=True)
        self.profile_plot = CurvePlot("px along the line", "counts", legend=False)
        for plot in (self.histogram_plot, self.profile_plot):
            plot.setFixedHeight(8 * self.fontMetrics().height())
        self.setLayout(create_column((self.image_view, 1), create_row(self.histogram_plot, self.profile_plot)))

        self.levels_region.sigRegionChanged.connect(self._on_levels_changed)
        self.profile_check_box.toggled.connect(self._reset_profile_line)
        self.image_view.line_changed.connect(self._update_profile)
        self.image_view.view_changed.connect(self._render_frame)
        for check_box in (self.auto_levels_check_box, self.log_scale_check_box):
            check_box.toggled.connect(self._on_display_option_changed)
        self._reset_profile_line()

    @property
    def frame(self) -> LiveFrame | None:
        """The displayed frame."""
        return self.image_view.frame

    def show_frame(self, frame: LiveFrame, bit_depth: int, saturation_counts: int, roi: Roi | None) -> None:
        """Show `frame`, with pixels from `saturation_counts` upwards in cyan and an outline around `roi`."""
        view = self.image_view
        view.frame, view.saturation_counts, view.roi = frame, saturation_counts, roi
        self._max_counts = 2**bit_depth - 1
        if frame.window != view.extent:
            self._statistics_due_s = 0.0
            view.set_extent(frame.window)
            self._reset_profile_line()
        if time.monotonic() >= self._statistics_due_s:
            self._statistics_due_s = time.monotonic() + _STATISTICS_INTERVAL_S
            self._update_histogram(frame)
            self._update_profile()
        self._render_frame()

    def clear_frame(self, reason: str) -> None:
        """Remove the frame, and show `reason` as the caption."""
        self.image_view.frame = None
        self.image_view.show_image(None, caption=reason)
        self.image_view.set_extent(None)

    def fit_view(self) -> None:
        """Reset the zoom."""
        self.image_view.fit_view()

    def _render_frame(self) -> None:
        if frame := self.frame:
            black_counts, white_counts = self.levels_region.getRegion()
            levels = DisplayLevels(
                black_counts=black_counts,
                white_counts=white_counts,
                saturation_counts=self.image_view.saturation_counts,
                log_scale=self.log_scale_check_box.isChecked(),
            )
            self.image_view.show_raw_frame(frame.raw, frame.window, levels)

    def _on_display_option_changed(self) -> None:
        self._statistics_due_s = 0.0
        self._render_frame()

    def _on_levels_changed(self) -> None:
        if not self._is_setting_levels:
            self.auto_levels_check_box.setChecked(False)
            self._render_frame()

    def _update_histogram(self, frame: LiveFrame) -> None:
        stride = max(1, int(np.sqrt(frame.raw.size / _HISTOGRAM_SAMPLE_COUNT)))
        sample = frame.raw[::stride, ::stride]
        frequencies, edges = np.histogram(sample, _HISTOGRAM_BIN_COUNT, (-0.5, self._max_counts + 0.5))
        self.histogram_plot.set_curve("pixels", (edges[1:] + edges[:-1]) / 2, np.maximum(frequencies * stride**2, 0.7))
        if self.auto_levels_check_box.isChecked():
            black_counts = float(np.percentile(sample, 5))
            white_counts = max(float(frame.raw.max()), black_counts + 0.03 * self._max_counts)
            self._is_setting_levels = True
            self.levels_region.setRegion((black_counts, white_counts))
            self._is_setting_levels = False

    def _reset_profile_line(self) -> None:
        is_enabled, view = self.profile_check_box.isChecked(), self.image_view
        self.profile_plot.setVisible(is_enabled)
        view.line_xy = None
        if is_enabled and self.frame:
            x, y, width, height = self.frame.window
            view.line_xy = np.array([(x + fraction * width, y + height // 2) for fraction in (0.1, 0.9)])
        view.update()
        self._update_profile()

    def _update_profile(self) -> None:
        frame, line_xy = self.frame, self.image_view.line_xy
        if not frame or line_xy is None:
            return
        length_px = float(np.hypot(*(line_xy[1] - line_xy[0])))
        point_count = min(int(length_px) + 2, _MAX_PROFILE_POINT_COUNT)
        x, y = np.rint(np.linspace(line_xy[0], line_xy[1], point_count) - frame.window[:2]).astype(int).T
        is_inside = (x >= 0) & (x < frame.raw.shape[1]) & (y >= 0) & (y < frame.raw.shape[0])
        distances_px = np.linspace(0, length_px, point_count)
        self.profile_plot.set_curve("profile", distances_px[is_inside], frame.raw[y[is_inside], x[is_inside]])
