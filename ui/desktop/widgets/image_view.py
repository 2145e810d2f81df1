"""The zoomable image view that every page uses. It paints directly, since several follow the mouse at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PyQt6.QtCore import QEvent, QLineF, QPointF, QRectF, QSize, QSizeF, Qt, pyqtSignal
from PyQt6.QtGui import (
    QColor,
    QFont,
    QImage,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QPolygonF,
    QResizeEvent,
    QTransform,
    QWheelEvent,
)
from PyQt6.QtWidgets import QSizePolicy, QWidget

from holo_lab.core.records import Roi
from holo_lab.models.devices.usable_field import UsableField
from holo_lab.ui.desktop.widgets import colormaps, image_legends
from holo_lab.ui.desktop.widgets.camera_rendering import DisplayLevels, render_frame
from holo_lab.ui.desktop.widgets.factories import set_tooltip
from holo_lab.ui.desktop.widgets.image_legends import ColorScale
from holo_lab.ui.desktop.widgets.theme import get_theme_colors

_BACKGROUND_COLOR, _OUTSIDE_COLOR, _PLACEHOLDER_COLOR = QColor(8, 8, 10), QColor(40, 42, 46), QColor("#9aa0aa")
_MIN_SPAN_PX = 24
_DRAG_THRESHOLD_PX = 3
"""A press followed by less motion than this, in widget pixels, is a click: it selects, and moves nothing."""
_USABLE_FIELD_COLOR = QColor("#ffb454")
_SPAN_RATIO_PER_WHEEL_STEP, _WHEEL_STEP = 0.8, 120


class _ViewGeometry(NamedTuple):
    """The mapping from image to widget coordinates, origin + scale · xy, for the widget's state in `key`."""

    key: tuple[object, ...]
    viewport: QRectF
    scale: float
    origin_x: float
    origin_y: float


class ImageView(QWidget):
    """A title, an image that keeps its aspect ratio, a color bar, and a caption that reads out the hovered pixel.

    Image coordinates are (x, y), with pixel centers at integers. `extent` is their range, and the image may cover only
    a part of it. The wheel zooms. The middle button pans, as does the left one with Ctrl or if `on_mouse_press`
    declines it. A subclass edits through the `on_mouse_*` methods and draws in `paint_overlay`.

    Args:
        title: Bold text above the image.
        tooltip: Plain text.
        placeholder: Text that is shown while there is no image.
        fill_widget: Use the whole widget as the viewport, rather than the largest rectangle of the extent's shape.
    """

    view_changed = pyqtSignal()
    """The visible window has changed."""

    def __init__(self, title: str = "", tooltip: str = "", placeholder: str = "", *, fill_widget: bool = False) -> None:
        super().__init__()
        self.title, self.caption, self.placeholder = title, "", placeholder
        self.values: np.ndarray | None = None
        self.image: QImage | None = None
        self.extent: Roi | None = None
        self.pointer_xy: np.ndarray | None = None
        """The mouse position in image coordinates."""
        self.color_scale: ColorScale | None = None
        self.value_unit = ""
        self.length_unit = ""
        """The unit of the scale bar. Without one there is none."""
        self.units_per_pixel = 1.0
        """The size of an image pixel in `length_unit`, for the scale bar and the read-out of a resampled image."""
        self.um_per_unit: float | None = None
        self.origin_xy = (0, 0)
        """The offset that the read-out adds to image coordinates."""
        self.axis_labels = ("", "")
        """The names of the horizontal and the vertical axis, which point right and down."""
        self._fill_widget = fill_widget
        self._image_window: Roi | None = None
        self._center_xy, self._span_xy = np.zeros(2), np.ones(2)
        self._geometry: _ViewGeometry | None = None
        self._visible_window: tuple[_ViewGeometry, Roi] | None = None
        self._line_height = self.fontMetrics().height() + 2
        self._pan_anchor_xy: np.ndarray | None = None
        self._click_position: QPointF | None = None
        """The position of the mouse press, until it has become a drag."""
        self._usable_field: UsableField | None = None
        self._usable_field_outlines: list[QPolygonF] = []
        set_tooltip(self, tooltip).setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.setMinimumSize(90, 110)
        self.setMouseTracking(True)

    def show_image(
        self, values: np.ndarray | None, signed: bool = False, caption: str = "", max_value: float | None = None
    ) -> None:
        """Show real (rows, columns) `values` up to `max_value`, which defaults to their maximum. None clears."""
        if values is None:
            self.color_scale = None
            self._set_image(None, None, None, caption)
            return
        max_value = max_value or float(np.nanmax(np.abs(values) if signed else values))
        rgb = colormaps.map_real_to_rgb(values, max_value, signed)
        colormap = colormaps.DIVERGING_COLORMAP if signed else colormaps.INTENSITY_COLORMAP
        self.color_scale = ColorScale(colormap, -max_value if signed else 0, max_value, self.value_unit)
        self._show_array(values, colormaps.convert_rgb_to_qimage(rgb), caption)

    def show_complex(self, values: np.ndarray, caption: str = "", max_value: float | None = None) -> None:
        """Show complex (rows, columns) `values`: amplitude up to `max_value` as brightness, and phase as hue."""
        rgb = colormaps.map_complex_to_rgb(values, max_value)
        self.color_scale = ColorScale(colormaps.PHASE_COLORMAP, -np.pi, np.pi, "rad")
        self._show_array(values, colormaps.convert_rgb_to_qimage(rgb), caption)

    def show_levels(self, levels: np.ndarray, bit_depth: int, caption: str = "") -> None:
        """Show the (rows, columns) gray `levels` of an SLM with `bit_depth` bits."""
        self.color_scale, self.length_unit = ColorScale(colormaps.GRAY_COLORMAP, 0, 2**bit_depth - 1), "SLM px"
        self._show_array(levels, colormaps.convert_levels_to_qimage(levels, bit_depth), caption)

    def show_raw_frame(self, raw: np.ndarray, window: Roi, levels: DisplayLevels) -> None:
        """Show the camera counts `raw` at `window`, at the resolution of the current zoom. The extent is unchanged."""
        block_size = max(1, round(1 / (self.scale * self.devicePixelRatioF())))
        unit = "counts, logarithmic" if levels.log_scale else "counts"
        black_counts, white_counts = round(levels.black_counts), round(levels.white_counts)
        self.color_scale = ColorScale(colormaps.INTENSITY_COLORMAP, black_counts, white_counts, unit)
        self._set_image(raw, render_frame(raw, levels, block_size), window, self.caption)

    def set_extent(self, extent: Roi | None) -> None:
        """Set the range of image coordinates. A different range resets the zoom."""
        if extent != self.extent:
            self.extent = extent
            self.fit_view()
            self.update()

    def fit_view(self) -> None:
        """Show the whole extent."""
        if self.extent:
            self.set_view(self.extent.centre_xy, self.extent[2:])

    def set_view(self, center_xy: ArrayLike, span_xy: ArrayLike) -> None:
        """Show at least `span_xy` image pixels around `center_xy`, as far as the extent allows."""
        if not self.extent:
            return
        size_xy = np.array(self.extent[2:], float)
        if self._fill_widget:
            self._span_xy = np.clip(span_xy, _MIN_SPAN_PX, max(1.5 * size_xy.max(), _MIN_SPAN_PX))
            max_offset_xy = size_xy / 2
        else:
            min_fraction = min(_MIN_SPAN_PX / size_xy.max(), 1)
            self._span_xy = size_xy * np.clip(np.max(span_xy / size_xy), min_fraction, 1)
            max_offset_xy = (size_xy - self._span_xy) / 2
        middle_xy = self.extent.centre_xy
        self._center_xy = np.clip(center_xy, middle_xy - max_offset_xy, middle_xy + max_offset_xy)
        self._geometry = None
        self.view_changed.emit()
        self.update()

    @property
    def scale(self) -> float:
        """Widget pixels per image pixel."""
        return self._get_geometry().scale

    def get_viewport_rect(self) -> QRectF:
        """Return the part of the widget in which the image is painted."""
        return QRectF(self._get_geometry().viewport)

    def _get_geometry(self) -> _ViewGeometry:
        """One paint maps dozens of points, and painting competes with the solver for the interpreter lock."""
        key = self.width(), self.height(), self._line_height, bool(self.title), self.extent
        if self._geometry is None or self._geometry.key != key:
            viewport = self._compute_viewport_rect()
            scale = float(min(viewport.width() / self._span_xy[0], viewport.height() / self._span_xy[1]))
            origin_x, origin_y = (viewport.center().x(), viewport.center().y()) - scale * self._center_xy
            self._geometry = _ViewGeometry(key, viewport, scale, float(origin_x), float(origin_y))
        return self._geometry

    def _compute_viewport_rect(self) -> QRectF:
        line_height = self._line_height
        available = QRectF(self.rect()).adjusted(0, line_height * bool(self.title), 0, -2 * line_height)
        if self._fill_widget:
            return available
        shape = QSizeF(*self.extent[2:]) if self.extent else QSizeF(1, 1)
        size = shape.scaled(available.size(), Qt.AspectRatioMode.KeepAspectRatio)
        return QRectF(QPointF(round(available.center().x() - size.width() / 2), available.top()), size)

    def get_visible_window(self) -> Roi | None:
        """Return the visible part of the extent with a margin of one pixel, at least 2 x 2 pixels."""
        if not self.extent:
            return None
        geometry = self._get_geometry()
        if not (self._visible_window and self._visible_window[0] is geometry):  # A live view reads it at every tick.
            self._visible_window = geometry, self._compute_visible_window(geometry, self.extent)
        return self._visible_window[1]

    def _compute_visible_window(self, geometry: _ViewGeometry, extent: Roi) -> Roi:
        half_span_xy = np.array([geometry.viewport.width(), geometry.viewport.height()]) / geometry.scale / 2 + 1
        start_xy = np.array(extent[:2])
        stop_xy = start_xy + extent[2:]
        low_xy = np.clip(np.floor(self._center_xy - half_span_xy), start_xy, stop_xy - 2).astype(int)
        high_xy = np.clip(np.ceil(self._center_xy + half_span_xy), low_xy + 2, stop_xy).astype(int)
        return Roi(*low_xy.tolist(), *(high_xy - low_xy).tolist())

    def map_points_to_widget(self, image_xy: ArrayLike) -> np.ndarray:
        """Convert (..., 2) image coordinates to widget coordinates."""
        geometry = self._get_geometry()
        return np.asarray(image_xy) * geometry.scale + (geometry.origin_x, geometry.origin_y)

    def map_to_widget(self, image_xy: ArrayLike) -> QPointF:
        """Convert one (x, y) in image coordinates to a widget position."""
        geometry, (x, y) = self._get_geometry(), np.asarray(image_xy).tolist()
        return QPointF(geometry.origin_x + x * geometry.scale, geometry.origin_y + y * geometry.scale)

    def map_roi_to_widget(self, window: Roi) -> QRectF:
        """Return the widget rectangle that the pixels of `window` cover."""
        size = QSizeF(window.width, window.height) * self.scale
        return QRectF(self.map_to_widget((window.x - 0.5, window.y - 0.5)), size)

    def map_from_widget(self, position: QPointF) -> np.ndarray:
        """Convert a widget `position` to (x, y) in image coordinates."""
        offset = (position - self.get_viewport_rect().center()) / self.scale
        return self._center_xy + np.array([offset.x(), offset.y()])

    def on_mouse_press(self, event: QMouseEvent, image_xy: np.ndarray) -> bool:
        """Handle a press at `image_xy`. Return False to let it pan the view."""
        return False

    def on_mouse_move(self, event: QMouseEvent, image_xy: np.ndarray) -> None:
        """Handle a move to `image_xy` that does not pan, with or without a button."""

    def on_mouse_release(self) -> None:
        """Handle the release of a button."""

    def request_repaint(self) -> None:
        """Schedule the repaint that follows a mouse move."""
        self.update()

    def paint_overlay(self, painter: QPainter) -> None:
        """Paint over the image, in widget coordinates, clipped to the viewport. Called only with an extent."""

    def paint_usable_field(self, painter: QPainter, usable_field: UsableField | None) -> None:
        """Outline `usable_field`, in a view whose image coordinates are sensor pixels."""
        if usable_field is not self._usable_field:
            self._usable_field = usable_field
            outlines = usable_field.compute_outlines() if usable_field and usable_field.area_fraction < 1 else []
            self._usable_field_outlines = [QPolygonF([QPointF(x, y) for x, y in outline]) for outline in outlines]
        if self._usable_field_outlines:
            origin = self.map_to_widget((0, 0))
            transform = QTransform(self.scale, 0, 0, self.scale, origin.x(), origin.y())
            painter.setPen(_USABLE_FIELD_COLOR)
            for outline in self._usable_field_outlines:
                painter.drawPolyline(transform.map(outline))

    def get_caption(self) -> str:
        """Return the text under the image. Called at every repaint."""
        if self.pointer_xy is None or self.values is None or not (window := self._image_window):
            return self.caption
        x, y = np.rint(self.pointer_xy).astype(int)
        if not Roi(x - window.x, y - window.y, 1, 1).is_within(self.values.shape):
            return self.caption
        value = self.values[y - window.y, x - window.x]
        if np.iscomplexobj(value):
            text = f"{abs(value):.3g}, {np.angle(value):.2f} rad"
        else:
            text = f"{image_legends.format_value(value)} {self.value_unit}".strip()
        x, y = np.rint((np.array([x, y]) + 0.5) * self.units_per_pixel - 0.5).astype(int) + self.origin_xy
        return f"x {x}, y {y}: {text}"

    def get_scale_bar(self) -> tuple[float, str] | None:
        """Return the scale bar's width in widget pixels and its label, or None if there is no scale bar."""
        if not (self.length_unit and self.extent and (self.image or self._fill_widget)):
            return None
        width = self.get_viewport_rect().width()
        return image_legends.compute_scale_bar(
            width, self.scale / self.units_per_pixel, self.length_unit, self.um_per_unit
        )

    def sizeHint(self) -> QSize:
        return QSize(160, 190)

    def mousePressEvent(self, event: QMouseEvent | None) -> None:
        if event and self.extent and self.get_viewport_rect().contains(event.position()):
            image_xy = self.map_from_widget(event.position())
            self._click_position = event.position()
            has_control = event.modifiers() & Qt.KeyboardModifier.ControlModifier
            if has_control or event.button() == Qt.MouseButton.MiddleButton or not self.on_mouse_press(event, image_xy):
                self._pan_anchor_xy = image_xy

    def mouseMoveEvent(self, event: QMouseEvent | None) -> None:
        if event and self.extent:
            click_position = self._click_position
            if click_position is not None and QLineF(click_position, event.position()).length() < _DRAG_THRESHOLD_PX:
                return
            self._click_position = None
            self.pointer_xy = image_xy = self.map_from_widget(event.position())
            if self._pan_anchor_xy is None:
                self.on_mouse_move(event, image_xy)
            else:
                self.set_view(self._center_xy + self._pan_anchor_xy - image_xy, self._span_xy)
            self.request_repaint()

    def mouseReleaseEvent(self, event: QMouseEvent | None) -> None:
        self._pan_anchor_xy = self._click_position = None
        self.on_mouse_release()

    def leaveEvent(self, event: QEvent | None) -> None:
        self.pointer_xy = None
        self.update()

    def wheelEvent(self, event: QWheelEvent | None) -> None:
        if event and self.extent:
            anchor_xy, center_xy, previous_scale = self.map_from_widget(event.position()), self._center_xy, self.scale
            step_count = event.angleDelta().y() / _WHEEL_STEP
            self.set_view(center_xy, self._span_xy * _SPAN_RATIO_PER_WHEEL_STEP**step_count)
            self.set_view(anchor_xy + (center_xy - anchor_xy) * previous_scale / self.scale, self._span_xy)

    def resizeEvent(self, event: QResizeEvent | None) -> None:
        self.view_changed.emit()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        with QPainter(self) as painter:
            viewport = self.get_viewport_rect()
            painter.save()
            painter.setClipRect(viewport)
            self._paint_image(painter, viewport)
            if self.extent:
                self.paint_overlay(painter)
            painter.restore()
            self._paint_image_labels(painter, viewport)
            painter.setPen(QColor(get_theme_colors(self).dim))
            if self.color_scale:
                rect = QRectF(0, viewport.bottom(), self.width(), self._line_height)
                image_legends.paint_color_bar(painter, rect, self.color_scale, self._text_alignment)
            self._paint_text_line(painter, self.get_caption(), viewport.bottom() + self._line_height)
            if self.title:
                bold_font = QFont(self.font())
                bold_font.setBold(True)
                painter.setFont(bold_font)
                painter.setPen(self.palette().windowText().color())
                self._paint_text_line(painter, self.title, 0)

    def changeEvent(self, event: QEvent | None) -> None:
        if event and event.type() == QEvent.Type.FontChange:
            self._line_height = self.fontMetrics().height() + 2
        super().changeEvent(event)

    @property
    def _text_alignment(self) -> Qt.AlignmentFlag:
        return Qt.AlignmentFlag.AlignLeft if self._fill_widget else Qt.AlignmentFlag.AlignHCenter

    def _paint_image_labels(self, painter: QPainter, viewport: QRectF) -> None:
        if scale_bar := self.get_scale_bar():
            image_legends.paint_scale_bar(painter, viewport, *scale_bar)
        if self.image and any(self.axis_labels):
            rect, (x_label, y_label) = viewport.adjusted(4, 2, -4, -2), self.axis_labels
            image_legends.paint_image_label(painter, rect, f"{x_label} →\n{y_label} ↓", Qt.AlignmentFlag.AlignTop)

    def _paint_image(self, painter: QPainter, viewport: QRectF) -> None:
        if self._fill_widget and self.extent:
            painter.fillRect(viewport, _OUTSIDE_COLOR)
            painter.fillRect(self.map_roi_to_widget(self.extent), _BACKGROUND_COLOR)
        elif not self.image:
            painter.fillRect(viewport, _BACKGROUND_COLOR)
        if self.image and self._image_window:
            target = self.map_roi_to_widget(self._image_window)
            # Below 2x, nearest-neighbor scaling gives visibly uneven pixels. A viewport that fills the widget is too
            # large to interpolate at the camera's frame rate.
            is_small = target.width() * self.devicePixelRatioF() < 2 * self.image.width()
            painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform, is_small and not self._fill_widget)
            painter.drawImage(target, self.image)
        else:
            painter.setPen(_PLACEHOLDER_COLOR)
            flags = Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap
            painter.drawText(viewport.adjusted(8, 0, -8, 0), flags, self.placeholder)

    def _paint_text_line(self, painter: QPainter, text: str, top: float) -> None:
        text = painter.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, self.width())
        rect = QRectF(0, top, self.width(), self._line_height)
        painter.drawText(rect, self._text_alignment | Qt.AlignmentFlag.AlignVCenter, text)

    def _show_array(self, values: np.ndarray, image: QImage, caption: str) -> None:
        self.set_extent(Roi(0, 0, image.width(), image.height()))
        self._set_image(values, image, self.extent, caption)

    def _set_image(self, values: np.ndarray | None, image: QImage | None, window: Roi | None, caption: str) -> None:
        self.values, self.image, self._image_window, self.caption = values, image, window, caption
        self.update()
