"""Placing, selecting and dragging traps on the live image."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike
from PyQt6.QtCore import QLineF, QPointF, QRectF, Qt, pyqtSignal
from PyQt6.QtGui import QKeyEvent, QMouseEvent, QPainter, QPen, QPolygonF

from holo_lab.app.workspace import trap_lists
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.design.canvas import DELETE_KEYS, HIT_RADIUS_PX, get_arrow_key_offset
from holo_lab.ui.desktop.pages.traps.selection_frame import PointTransform, SelectionFrame, create_translation
from holo_lab.ui.desktop.pages.whole_panel.sensor_view import GUIDE_COLOR, MARKER_COLOR, SELECTION_COLOR, SensorView

MAX_RING_COUNT = 300
"""More visible markers are drawn as dots, without numbers."""
_MAX_LARGE_RING_COUNT, _MAX_DOT_COUNT = 50, 3000
_MIN_LABEL_FONT_PX = 9


class CanvasOverlay(Protocol):
    """A tool that takes the clicks on the markers instead of the editor, and draws over them."""

    def on_marker_clicked(self, index: int) -> None:
        """Handle a click on the marker at `index`."""

    def paint_markers(self, painter: QPainter, radius: float) -> None:
        """Paint over the markers, whose `radius` is in widget pixels."""


@dataclass(frozen=True, kw_only=True)
class _MarkerDrag:
    committed_spots: Spots | None
    """The list before the mouse press, which may have added a spot."""
    start_spots: Spots
    indices: np.ndarray
    transform: PointTransform


class TrapCanvas(SensorView):
    """A sensor view with a marker at each requested position. A line joins it to the trap's displayed position."""

    edited = pyqtSignal()
    """Emitted at every mouse move of a drag, and on release."""
    committed = pyqtSignal(object, object)
    selection_changed = pyqtSignal()
    """Emitted also when `spots` has been replaced."""

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller)
        self.spots: Spots | None = None
        self.selected_indices = np.zeros(0, int)
        self.is_selecting = False
        """Whether a drag on the background selects traps, instead of adding one."""
        self.overlay: CanvasOverlay | None = None
        self._drag: _MarkerDrag | None = None
        self._rubber_band_xy: np.ndarray | None = None
        """Two opposite corners, (2, 2), in sensor pixels."""

    @property
    def is_dragging(self) -> bool:
        """Whether markers are being dragged."""
        return self._drag is not None

    @property
    def selected_index(self) -> int | None:
        """The index of the selected spot, if exactly one is selected."""
        return int(self.selected_indices[0]) if self.selected_indices.size == 1 else None

    def set_spots(self, spots: Spots | None) -> None:
        """Show `spots` and cancel any drag. The selection is kept if their number is unchanged."""
        if spots is not self.spots:
            is_resized = len(spots or ()) != len(self.spots or ())
            self.spots, self._drag = spots, None
            self.select_spots([] if is_resized else self.selected_indices)

    def select_spots(self, indices: ArrayLike) -> None:
        """Select exactly the spots at `indices`."""
        self.selected_indices = np.unique(np.asarray(indices, int))
        self.selection_changed.emit()
        self.update()

    def commit_table(self, table: np.ndarray) -> None:
        """Commit the spots of the (n, 5) `table`, unless a drag or a job is in progress."""
        if not (self._drag or self._controller.running_job):
            self.committed.emit(self.spots, trap_lists.convert_table_to_spots(table))

    def delete_selected_spots(self) -> None:
        """Commit the list without the selected spots."""
        if self.selected_indices.size:
            self.commit_table(np.delete(trap_lists.convert_spots_to_table(self.spots), self.selected_indices, axis=0))

    def zoom_to_spots(self) -> None:
        """Fit the view to the markers."""
        if self.spots and self.panel:
            min_xy, max_xy = self.spots.xy.min(axis=0), self.spots.xy.max(axis=0)
            self.set_view((min_xy + max_xy) / 2, 1.15 * (max_xy - min_xy) + 16 * self.panel.spot_radius_px)

    def get_selection_frame(self) -> SelectionFrame | None:
        """Return the frame whose handles scale and rotate the selection. A single spot has none."""
        if not self.spots or self.selected_indices.size < 2 or self.overlay:
            return None
        return SelectionFrame(self.spots.xy[self.selected_indices], self.scale)

    def on_mouse_press(self, event: QMouseEvent, image_xy: np.ndarray) -> bool:
        """Select, delete (right button) or add a spot, and start a drag. With Shift, all spots are dragged."""
        if self._drag or self._controller.running_job or not self.panel:
            return bool(self._drag)
        spots, index, frame = self.spots, self._hit_test(image_xy), self.get_selection_frame()
        is_left_button = event.button() == Qt.MouseButton.LeftButton
        if self.overlay and index is not None:
            self.overlay.on_marker_clicked(index)
        elif frame and is_left_button and (transform := frame.find_handle_transform(image_xy)):
            self._start_drag(spots, self.selected_indices, transform)
        elif spots and is_left_button and not self.overlay and event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self._start_drag(spots, np.arange(len(spots)), create_translation(image_xy))
        elif index is not None:
            self.select_spots(self.selected_indices if index in self.selected_indices else [index])
            if is_left_button:
                self._start_drag(spots, self.selected_indices, create_translation(image_xy))
            else:
                self.delete_selected_spots()
        elif not is_left_button:
            self.select_spots([])
        elif self.is_selecting or self.overlay:
            self._rubber_band_xy = np.array([image_xy, image_xy])
            self.select_spots([])
        else:
            row = (*image_xy.round(2), 0, trap_lists.get_default_weight(spots), 0)
            self.spots = trap_lists.replace_spot(spots, len(spots or ()), row)
            self.select_spots([len(spots or ())])
            self._start_drag(spots, self.selected_indices, create_translation(image_xy))
            self.edited.emit()
        self.update()
        return True

    def on_mouse_move(self, event: QMouseEvent, image_xy: np.ndarray) -> None:
        """Move the dragged spots, extend the rubber band, or update the cursor."""
        if drag := self._drag:
            xy = drag.start_spots.xy.copy()
            xy[drag.indices] = drag.transform(xy[drag.indices], image_xy)
            self.spots = replace(drag.start_spots, xy=xy)
            self.edited.emit()
        elif (corners_xy := self._rubber_band_xy) is not None:
            corners_xy[1] = image_xy
            xy = self.spots.xy if self.spots else np.zeros((0, 2))
            self.select_spots(np.flatnonzero(((xy >= corners_xy.min(0)) & (xy <= corners_xy.max(0))).all(axis=1)))
        else:
            frame = self.get_selection_frame()
            can_drag = self._hit_test(image_xy) is not None or (frame and frame.find_handle_transform(image_xy))
            self.setCursor(Qt.CursorShape.OpenHandCursor if can_drag else Qt.CursorShape.CrossCursor)

    def on_mouse_release(self) -> None:
        """Commit the drag."""
        drag, self._drag, self._rubber_band_xy = self._drag, None, None
        self.update()
        if drag and self.spots is not drag.committed_spots:
            self.committed.emit(drag.committed_spots, self.spots)
            self.selection_changed.emit()
            self.edited.emit()

    def keyPressEvent(self, event: QKeyEvent | None) -> None:
        if event and event.key() in DELETE_KEYS:
            self.delete_selected_spots()
        elif event and event.key() == Qt.Key.Key_Escape:
            self.select_spots([])
        elif event and self.selected_indices.size and (offset_xy := get_arrow_key_offset(event)) is not None:
            table = trap_lists.convert_spots_to_table(self.spots)
            table[self.selected_indices, :2] += offset_xy
            self.commit_table(table)
        else:
            super().keyPressEvent(event)

    def paint_overlay(self, painter: QPainter) -> None:
        """Draw the markers, with less detail as more of them are visible."""
        super().paint_overlay(painter)
        if self._rubber_band_xy is not None:
            painter.setPen(QPen(SELECTION_COLOR, 1, Qt.PenStyle.DashLine))
            painter.drawRect(QRectF(*map(self.map_to_widget, self._rubber_band_xy)).normalized())
        if not (self.spots and self.panel):
            return
        marker_xy, traps = self.map_points_to_widget(self.spots.xy), self._controller.lab.display.traps
        visible_indices = self._find_visible_indices(marker_xy)
        has_large_rings = len(visible_indices) <= _MAX_LARGE_RING_COUNT
        radius = max(self.panel.spot_radius_px * self.scale, 7 if has_large_rings else 4)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing, has_large_rings)
        if traps and len(traps.requested) == len(marker_xy):
            trap_xy = self.map_points_to_widget(traps.requested.xy)
            painter.setPen(QPen(GUIDE_COLOR, 1))
            for index in np.flatnonzero(np.hypot(*(trap_xy - marker_xy).T) > radius)[:MAX_RING_COUNT]:
                painter.drawLine(QLineF(*trap_xy[index], *marker_xy[index]))
        selected_indices = np.intersect1d(self.selected_indices, visible_indices)
        for pen, indices in ((QPen(MARKER_COLOR, 1), visible_indices), (QPen(SELECTION_COLOR, 2), selected_indices)):
            painter.setPen(pen)
            _paint_rings(painter, marker_xy[indices], radius)
        self._paint_numbers(painter, marker_xy, radius)
        if frame := self.get_selection_frame():
            frame.paint_frame(painter, self.map_to_widget)
        if self.overlay:
            self.overlay.paint_markers(painter, radius)

    def list_numbered_indices(self) -> np.ndarray:
        """Return the indices of the markers that are drawn with their number: the visible ones, if there is room."""
        if not self.spots:
            return np.zeros(0, int)
        marker_xy = self.map_points_to_widget(self.spots.xy)
        indices = self._find_visible_indices(marker_xy)
        if len(indices) <= _MAX_LARGE_RING_COUNT:
            return indices
        if len(indices) <= MAX_RING_COUNT:
            distances = np.abs(marker_xy[indices, None] - marker_xy[indices[::8]]).max(axis=2)
            if np.median(np.partition(distances, 1, axis=0)[1]) >= 2 * _MIN_LABEL_FONT_PX:
                return indices
        return indices[:0]

    def _paint_numbers(self, painter: QPainter, marker_xy: np.ndarray, radius: float) -> None:
        indices, font = self.list_numbered_indices(), painter.font()
        painter.save()
        if len(indices) > _MAX_LARGE_RING_COUNT:
            font.setPixelSize(max(round(0.65 * self.fontMetrics().height()), _MIN_LABEL_FONT_PX))
            painter.setFont(font)
        painter.setPen(MARKER_COLOR)
        for index in indices:
            painter.drawText(QPointF(*marker_xy[index]) + QPointF(0.8 * radius + 1, -0.8 * radius), str(index + 1))
        painter.restore()

    def _find_visible_indices(self, marker_xy: np.ndarray) -> np.ndarray:
        return np.flatnonzero(((marker_xy > -20) & (marker_xy < (self.width() + 20, self.height() + 20))).all(axis=1))

    def _start_drag(self, committed_spots: Spots | None, indices: np.ndarray, transform: PointTransform) -> None:
        assert self.spots
        self._drag = _MarkerDrag(
            committed_spots=committed_spots, start_spots=self.spots, indices=indices, transform=transform
        )

    def _hit_test(self, image_xy: np.ndarray) -> int | None:
        if not (self.spots and self.panel):
            return None
        distance_px = np.hypot(*(self.spots.xy - image_xy).T)
        is_hit = distance_px.min() < max(HIT_RADIUS_PX / self.scale, self.panel.spot_radius_px)
        return int(distance_px.argmin()) if is_hit else None


def _paint_rings(painter: QPainter, widget_xy: np.ndarray, radius: float) -> None:
    if len(widget_xy) > MAX_RING_COUNT:
        painter.drawPoints(QPolygonF([QPointF(x, y) for x, y in widget_xy[:: 1 + len(widget_xy) // _MAX_DOT_COUNT]]))
        return
    for x, y in widget_xy:
        painter.drawEllipse(QPointF(x, y), radius, radius)
