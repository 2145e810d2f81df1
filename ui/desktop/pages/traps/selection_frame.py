"""The frame around selected traps, and the transformations that its handles apply."""

from collections.abc import Callable

import numpy as np
from PyQt6.QtCore import QPointF, QRectF, Qt
from PyQt6.QtGui import QPainter, QPen

from holo_lab.ui.desktop.pages.design.canvas import HIT_RADIUS_PX
from holo_lab.ui.desktop.pages.whole_panel.sensor_view import SELECTION_COLOR

PointTransform = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps the (n, 2) points at the start of a drag and the pointer's (x, y) to the new points, in sensor pixels."""

_MARGIN_PX, _ROTATION_HANDLE_OFFSET_PX, _HANDLE_RADIUS_PX = 16, 18, 4
_MIN_SCALE_FACTOR = 0.05


def create_translation(start_xy: np.ndarray) -> PointTransform:
    """Return the transformation by which points follow a pointer that was pressed at `start_xy`."""
    return lambda xy, pointer_xy: xy + (pointer_xy - start_xy).round(2)


class SelectionFrame:
    """The bounding box of the (n, 2) points `xy`, at `scale` widget pixels per sensor pixel.

    Attributes:
        centre_xy: The points' centroid, about which they are scaled and rotated.
        corners_xy: The (4, 2) handles that scale.
        rotation_handle_xy: The handle that rotates.
    """

    def __init__(self, xy: np.ndarray, scale: float) -> None:
        self._scale, self.centre_xy = scale, xy.mean(axis=0)
        (left, top), (right, bottom) = xy.min(axis=0) - _MARGIN_PX / scale, xy.max(axis=0) + _MARGIN_PX / scale
        self.corners_xy = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
        self.rotation_handle_xy = np.array([(left + right) / 2, top - _ROTATION_HANDLE_OFFSET_PX / scale])

    def find_handle_transform(self, start_xy: np.ndarray) -> PointTransform | None:
        """Return the transformation for a drag from `start_xy`, or None if there is no handle."""
        distances = np.hypot(*(np.vstack([self.rotation_handle_xy, self.corners_xy]) - start_xy).T) * self._scale
        if distances.min() > HIT_RADIUS_PX:
            return None
        centre, is_rotation = complex(*self.centre_xy), distances.argmin() == 0

        def transform_points(xy: np.ndarray, pointer_xy: np.ndarray) -> np.ndarray:
            ratio = (complex(*pointer_xy) - centre) / (complex(*start_xy) - centre)
            factor = np.exp(1j * np.angle(ratio)) if is_rotation else max(ratio.real, _MIN_SCALE_FACTOR)
            points = centre + factor * (xy @ np.array([1, 1j]) - centre)
            return np.column_stack([points.real, points.imag])

        return transform_points

    def paint_frame(self, painter: QPainter, map_to_widget: Callable[[np.ndarray], QPointF]) -> None:
        """Paint the box and its handles."""
        corners, handle = list(map(map_to_widget, self.corners_xy)), map_to_widget(self.rotation_handle_xy)
        painter.setPen(QPen(SELECTION_COLOR, 1, Qt.PenStyle.DashLine))
        painter.drawRect(QRectF(corners[0], corners[2]))
        painter.drawLine(handle, (corners[0] + corners[1]) / 2)
        offset = QPointF(_HANDLE_RADIUS_PX, _HANDLE_RADIUS_PX)
        for corner in corners:
            painter.fillRect(QRectF(corner - offset, corner + offset), SELECTION_COLOR)
        painter.setPen(QPen(SELECTION_COLOR, 2))
        painter.drawEllipse(handle, _HANDLE_RADIUS_PX + 1, _HANDLE_RADIUS_PX + 1)
