"""Drawing and dragging shapes on the live image."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from PyQt6.QtCore import QPointF, QRectF, Qt, pyqtSignal
from PyQt6.QtGui import QColor, QKeyEvent, QMouseEvent, QPainter, QPainterPath, QPen, QPolygonF

from holo_lab.app.whole_panel.snapshot import WholePanelSnapshot
from holo_lab.app.workspace.designs import MAX_POINT_COUNT, MIN_WINDOW_PX, Design, DesignShape, ShapeKind
from holo_lab.core.records import Roi
from holo_lab.models.aperture.encoding import GRID_SPAN_FRACTION
from holo_lab.ui.desktop.controller.live_view import LiveViewSettings
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.whole_panel.sensor_view import GUIDE_COLOR, SensorView

HIT_RADIUS_PX = 12
DELETE_KEYS = (Qt.Key.Key_Delete, Qt.Key.Key_Backspace)
_BRUSH_STEP_FRACTION = 0.03
"""The minimum distance between the points of a brush stroke, as a fraction of the window's shorter side."""
_VIEW_SPAN_RATIO, _BEAM_SPAN_RATIO, _WINDOW_TOOL_SPAN_RATIO = 1.04, 1.6, 3.0
"""The size of the view over that of the window. The window tool needs room around it."""
_TWO_POINT_KINDS = ("line", "ring", "disc", "box")
CanvasTool = ShapeKind | Literal["move", "window"]
_SHAPE_COLOR, _SELECTION_COLOR, _GUIDE_COLOR = QColor("#59c8ff"), QColor("white"), QColor(255, 255, 255, 70)
_SHADOW_COLOR = QColor(0, 0, 0, 150)
_ARROW_KEY_DIRECTIONS: dict[int, tuple[int, int]] = {
    Qt.Key.Key_Left: (-1, 0),
    Qt.Key.Key_Right: (1, 0),
    Qt.Key.Key_Up: (0, -1),
    Qt.Key.Key_Down: (0, 1),
}


def get_arrow_key_offset(event: QKeyEvent) -> np.ndarray | None:
    """Return the (x, y) offset of an arrow key in pixels (0.1 px with Shift), or None for any other key."""
    step_px = 0.1 if event.modifiers() & Qt.KeyboardModifier.ShiftModifier else 1.0
    return step_px * np.array(_ARROW_KEY_DIRECTIONS[event.key()]) if event.key() in _ARROW_KEY_DIRECTIONS else None


@dataclass(frozen=True, kw_only=True)
class _ShapeDrag:
    initial_design: Design
    initial_shape: DesignShape
    start_xy: np.ndarray
    point_index: int | None
    """The dragged point of the shape, or None if the whole shape is dragged."""
    is_new: bool = False


@dataclass(frozen=True, kw_only=True)
class _WindowDrag:
    initial_design: Design
    start_xy: np.ndarray
    initial_window: Roi | None
    """The window that is being moved, or None while a new one is drawn."""


class DesignCanvas(SensorView):
    """The live image, on which a design's shapes and its window are drawn and dragged. The view follows the window.

    Image coordinates are sensor pixels, whereas a shape's points are relative to the window's corner.
    """

    edited = pyqtSignal(Design)
    """Emitted at every mouse move of a shape's drag, and at the end of a window's."""
    committed = pyqtSignal(Design, Design)
    """Emitted with the designs before and after one complete gesture."""
    selection_changed = pyqtSignal()

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller)
        self.design: Design | None = None
        self.tool: CanvasTool = "spot"
        self.selected_index: int | None = None
        self._drag: _ShapeDrag | _WindowDrag | None = None
        self._followed_window: Roi | None = None
        self._beam_window: Roi | None = None

    @property
    def roi(self) -> Roi | None:
        """The calibration's ROI."""
        geometry = self._controller.snapshot.geometry
        return geometry.readout.roi if geometry else None

    @property
    def target_window(self) -> Roi | None:
        """The design's rectangle on the sensor."""
        if not self.design:
            return None
        return (self._beam_window if self.design.beam else self.design.window) or self.roi

    def set_beam_window(self, window: Roi) -> None:
        """Set the rectangle that the design's beam fills."""
        self._beam_window = window
        self.selection_changed.emit()
        if not self._drag:
            self.set_design(self.design)

    @property
    def selected_shape(self) -> DesignShape | None:
        """The selected shape, if any."""
        return None if self.design is None or self.selected_index is None else self.design.shapes[self.selected_index]

    @property
    def is_dragging(self) -> bool:
        """Whether a mouse drag is in progress."""
        return self._drag is not None

    def set_design(self, design: Design | None) -> None:
        """Show `design` and cancel any drag. The selection is kept if the number of shapes is unchanged."""
        if design is not self.design:
            if not (design and self.design and len(design.shapes) == len(self.design.shapes)):
                self.selected_index = None
            self.design, self._drag = design, None
            self.selection_changed.emit()
        geometry = self._controller.snapshot.geometry
        self.set_extent(Roi.from_shape(geometry.bench.sensor_shape) if geometry and design else None)
        if self.target_window != self._followed_window:
            self.fit_window()
        self.update()

    def set_tool(self, tool: CanvasTool) -> None:
        """Select what the left button does. The view widens for the window tool."""
        needs_fit, self.tool = (tool == "window") != (self.tool == "window"), tool
        if needs_fit:
            self.fit_window()

    def fit_window(self) -> None:
        """Zoom to `target_window`."""
        self._followed_window = window = self.target_window
        if window:
            span_ratio = _WINDOW_TOOL_SPAN_RATIO if self.tool == "window" else _VIEW_SPAN_RATIO
            span_ratio = _BEAM_SPAN_RATIO if self.design and self.design.beam else span_ratio
            self.set_view(window.centre_xy, span_ratio * np.array(window[2:]))

    def set_panel(self, panel: WholePanelSnapshot | None) -> None:
        """Take the zero order and the scale from `panel`. The extent is always the calibration's sensor."""
        self.panel, self.um_per_unit = panel, panel.um_per_px if panel else None
        self.update()

    @property
    def shows_only_roi(self) -> bool:
        """Whether the window is the ROI, and the view is not zoomed out or panned away from it."""
        if not (self.design and not self.design.window and not self.design.beam and (roi := self.roi)):
            return False
        viewport, area = self.get_viewport_rect(), self.map_roi_to_widget(roi)
        return area.contains(viewport.center()) and min(viewport.width(), viewport.height()) < 1.2 * area.width()

    def get_live_view_settings(self) -> LiveViewSettings:
        """Use the calibration's readout for the aperture's holograms, so that frames compare with their targets."""
        settings, display = super().get_live_view_settings(), self._controller.lab.display
        if self.exposure_box.value() or not (display.is_idle or display.f is not None):
            return settings
        return replace(settings, exposure_s=None, window=None if self.shows_only_roi else settings.window)

    def get_metered_window(self) -> Roi | None:
        """Return `target_window`."""
        return self.target_window

    def create_windowed_design(self, design: Design, window: Roi) -> Design:
        """Return `design` in `window`, which is moved and shrunk as far as necessary to lie on the sensor."""
        assert self.extent
        size_xy = np.clip(window[2:], MIN_WINDOW_PX, self.extent[2:])
        window = Roi(*np.clip(window[:2], 0, self.extent[2:] - size_xy).tolist(), *size_xy.tolist())
        return design.with_window(None if window == self.roi else window)

    def replace_selected_shape(self, shape: DesignShape | None) -> None:
        """Commit `shape` as the replacement of the selected shape. None deletes it."""
        if self.design and self.selected_index is not None and not self._drag:
            self.committed.emit(self.design, self.design.with_shape(self.selected_index, shape))

    def on_mouse_press(self, event: QMouseEvent, image_xy: np.ndarray) -> bool:
        """Select, delete (right button) or create a shape, and start dragging it."""
        design = self.design
        if not (design and (window := self.target_window)) or self._drag:
            return bool(self._drag)
        is_right_button = event.button() == Qt.MouseButton.RightButton
        is_inside = self.map_roi_to_widget(window).contains(event.position())
        if design.is_field and (is_right_button or (design.beam and not is_inside)):
            return False
        if (self.tool == "window" or design.is_field) and not is_right_button:
            initial_window = window if is_inside else None
            self._drag = _WindowDrag(initial_design=design, start_xy=image_xy, initial_window=initial_window)
            return True
        if not is_inside:
            return False
        window_xy = self._map_to_window(image_xy)
        self.selected_index, point_index = (
            self._hit_test(window_xy) if is_right_button or self._can_select(event) else (None, None)
        )
        if is_right_button:
            self.replace_selected_shape(None)
        elif self.selected_shape:
            self._drag = _ShapeDrag(
                initial_design=design, initial_shape=self.selected_shape, start_xy=window_xy, point_index=point_index
            )
        elif self.tool != "move" and self.tool != "window":
            has_two_points = self.tool in _TWO_POINT_KINDS
            shape = DesignShape(self.tool, ((float(window_xy[0]), float(window_xy[1])),) * (2 if has_two_points else 1))
            self.design = design.with_shape(len(design.shapes), shape)
            self.selected_index = len(design.shapes)
            self._drag = _ShapeDrag(
                initial_design=design,
                initial_shape=shape,
                start_xy=window_xy,
                point_index=1 if has_two_points else None,
                is_new=True,
            )
            self.edited.emit(self.design)
        self.selection_changed.emit()
        self.update()
        return True

    def on_mouse_move(self, event: QMouseEvent, image_xy: np.ndarray) -> None:
        """Move the dragged shape or point, extend a brush stroke, or update the cursor."""
        if not self.design:
            return
        window_xy, drag, shape = self._map_to_window(image_xy), self._drag, self.selected_shape
        if isinstance(drag, _WindowDrag):
            self._drag_window(drag, image_xy)
            return
        if not (drag and shape and self.selected_index is not None):
            is_over_shape = self._can_select(event) and self._hit_test(window_xy)[0] is not None
            self.setCursor(Qt.CursorShape.OpenHandCursor if is_over_shape else Qt.CursorShape.CrossCursor)
            return
        points, new_point = list(shape.points), (float(window_xy[0]), float(window_xy[1]))
        if drag.is_new and shape.kind == "brush":
            if (
                np.hypot(*(window_xy - points[-1])) < _BRUSH_STEP_FRACTION * min(self.design.window_shape)
                or len(points) == MAX_POINT_COUNT
            ):
                return
            shape = replace(shape, points=(*points, new_point))
        elif drag.point_index is None:
            shape = drag.initial_shape.translate_by(window_xy - drag.start_xy)
        else:
            points[drag.point_index] = new_point
            shape = replace(shape, points=tuple(points))
        self.design = self.design.with_shape(self.selected_index, shape)
        self.edited.emit(self.design)

    def on_mouse_release(self) -> None:
        """Commit the drag."""
        drag, self._drag = self._drag, None
        if drag and self.design is not drag.initial_design:
            if isinstance(drag, _WindowDrag):  # Each window needs a solver of its own, so only the last is solved.
                self.edited.emit(self.design)
            self.committed.emit(drag.initial_design, self.design)

    def keyPressEvent(self, event: QKeyEvent | None) -> None:
        if event and self.selected_shape and event.key() in DELETE_KEYS:
            self.replace_selected_shape(None)
        elif event and self.selected_shape and (offset_xy := get_arrow_key_offset(event)) is not None:
            self.replace_selected_shape(self.selected_shape.translate_by(offset_xy))
        else:
            super().keyPressEvent(event)

    def paint_overlay(self, painter: QPainter) -> None:
        """Draw the window, in the ROI the area that the f-matrix covers, and the outline of each shape."""
        super().paint_overlay(painter)
        if not (self.design and (window := self.target_window)):
            return
        area = self.map_roi_to_widget(window)
        painter.setPen(QPen(_SHAPE_COLOR, 1))
        painter.drawRect(area)
        if beam := self.design.beam:
            center = self.map_to_widget(beam.center_xy)
            for offset in (QPointF(6, 0), QPointF(0, 6)):
                painter.drawLine(center - offset, center + offset)
        if self.design.is_field:
            return
        if not self.design.window:
            margin = area.width() * (1 - GRID_SPAN_FRACTION) / 2
            painter.setPen(QPen(_GUIDE_COLOR, 1, Qt.PenStyle.DashLine))
            painter.drawRect(grid_area := area.adjusted(margin, margin, -margin, -margin))
            painter.setPen(GUIDE_COLOR)
            painter.drawText(grid_area.topLeft() - QPointF(0, 4), "range of the live preview")
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        origin, scale = self.map_to_widget(window[:2]), self.scale
        for index, shape in enumerate(self.design.shapes):
            outline, positions = QPainterPath(), [origin + QPointF(x, y) * scale for x, y in shape.points]
            if shape.kind == "box":
                outline.addRect(QRectF(positions[0], positions[-1]))
            elif shape.kind in ("ring", "disc"):
                radius = float(np.hypot(*np.subtract(shape.points[-1], shape.points[0]))) * scale
                outline.addEllipse(positions[0], radius, radius)
            else:
                outline.addPolygon(QPolygonF(positions))
            for position in positions if shape.kind != "brush" or len(positions) == 1 else ():
                radius = 8.0 if len(positions) == 1 else 4.0
                outline.addEllipse(position, radius, radius)
            painter.strokePath(outline, QPen(_SHADOW_COLOR, 3.6))
            painter.strokePath(outline, QPen(_SELECTION_COLOR if index == self.selected_index else _SHAPE_COLOR, 1.6))

    def _drag_window(self, drag: _WindowDrag, image_xy: np.ndarray) -> None:
        if beam := drag.initial_design.beam:
            x, y = np.round(beam.center_xy + image_xy - drag.start_xy, 1).tolist()
            self.design = replace(drag.initial_design, beam=replace(beam, center_xy=(x, y)))
            self.selection_changed.emit()
            return
        if drag.initial_window:
            corner_xy, size_xy = drag.initial_window[:2] + image_xy - drag.start_xy, np.array(drag.initial_window[2:])
        else:
            corner_xy, size_xy = np.minimum(image_xy, drag.start_xy) + 0.5, np.abs(image_xy - drag.start_xy)
        if size_xy.min() >= MIN_WINDOW_PX:
            window = Roi(*np.rint([*corner_xy, *size_xy]).astype(int).tolist())
            self.design = self.create_windowed_design(drag.initial_design, window)
            self.selection_changed.emit()

    def _map_to_window(self, image_xy: np.ndarray) -> np.ndarray:
        """Return the nearest point of the window, relative to its corner."""
        window = self.target_window
        assert window
        return np.clip(image_xy - window[:2], 0, np.subtract(window[2:], 1))

    def _can_select(self, event: QMouseEvent) -> bool:
        return self.tool != "brush" and not event.modifiers() & Qt.KeyboardModifier.ShiftModifier

    def _hit_test(self, window_xy: np.ndarray) -> tuple[int | None, int | None]:
        """Return the index of the topmost shape at `window_xy`, and that of its handle there. Either may be None."""
        assert self.design
        hit_radius_px = HIT_RADIUS_PX / self.scale
        for index, shape in reversed(list(enumerate(self.design.shapes))):
            is_hit = np.hypot(*(np.array(shape.points) - window_xy).T) < hit_radius_px
            if shape.kind in _TWO_POINT_KINDS and is_hit.any():
                point_index = int(np.flatnonzero(is_hit)[-1])
                return index, None if shape.kind in ("ring", "disc") and point_index == 0 else point_index
            path_xy = shape.path_xy
            samples_xy = np.linspace(path_xy[:-1], path_xy[1:], 50 if shape.kind in ("line", "box") else 8).reshape(
                -1, 2
            )
            if is_hit.any() or (np.hypot(*(samples_xy - window_xy).T) < hit_radius_px).any():
                return index, None
        return None, None
