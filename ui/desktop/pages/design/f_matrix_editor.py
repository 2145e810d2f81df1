"""Displaying and editing an f-matrix."""

import numpy as np
from PyQt6.QtCore import QPointF, QRectF, QSignalBlocker, Qt, pyqtSignal
from PyQt6.QtGui import QColor, QMouseEvent, QPainter, QPen

from holo_lab.core.records import Roi
from holo_lab.ui.desktop.widgets.factories import create_double_spin_box, set_fixed_step
from holo_lab.ui.desktop.widgets.image_view import ImageView

_TOOLTIP = (
    "Brightness is amplitude, and hue is phase. Click a cell to switch it on, and right-click to zero it. "
    "Drag up and down for its amplitude, and sideways for its phase."
)
_FULL_RANGE_DRAG_PX = 120


class FMatrixEditor(ImageView):
    """An image of a complex f-matrix whose cells are edited with the mouse or with two spin boxes."""

    edited = pyqtSignal(np.ndarray)

    def __init__(self) -> None:
        super().__init__("f-matrix", _TOOLTIP, "Calibrate first")
        self.f: np.ndarray | None = None
        self.selected_cell = (0, 0)
        self._drag_start: tuple[QPointF, float, float] | None = None
        self.amplitude_box = create_double_spin_box(0, 0, 1, "The selected cell's amplitude, from 0 to 1")
        self.phase_box = create_double_spin_box(0, -180, 180, "The selected cell's phase, in degrees", "°", 0)
        self.phase_box.setWrapping(True)
        for box, step in ((self.amplitude_box, 0.05), (self.phase_box, 10)):
            set_fixed_step(box, step).valueChanged.connect(
                lambda: self._set_selected_cell(self.amplitude_box.value(), self.phase_box.value())
            )

    def show_f(self, f: np.ndarray | None) -> None:
        """Show the complex (grid, grid) matrix `f`, or nothing for None.

        Amplitudes are scaled down to at most 1, which does not change the hologram.
        """
        self.f = f if f is None else (f / max(np.abs(f).max(), 1)).astype(np.complex64)
        if self.f is None:
            self.show_image(None)
            return
        self.selected_cell = row, column = (
            min(self.selected_cell[0], len(self.f) - 1),
            min(self.selected_cell[1], len(self.f) - 1),
        )
        self.show_complex(self.f, f"row {row}, column {column}", max_value=1)
        with QSignalBlocker(self.amplitude_box), QSignalBlocker(self.phase_box):
            self.amplitude_box.setValue(abs(self.f[self.selected_cell]))
            self.phase_box.setValue(np.angle(self.f[self.selected_cell], deg=True))

    def clear_matrix(self) -> None:
        """Set every cell to zero, and emit `edited`."""
        if self.f is not None:
            self.show_f(np.zeros_like(self.f))
            self.edited.emit(self.f)

    def get_cell_rect(self, row: int, column: int) -> QRectF:
        """Return a cell's rectangle in widget coordinates."""
        return self.map_roi_to_widget(Roi(column, row, 1, 1))

    def on_mouse_press(self, event: QMouseEvent, image_xy: np.ndarray) -> bool:
        """Select a cell. The right button zeroes it, and the left one starts a drag."""
        if self.f is None:
            return False
        column, row = np.clip(np.rint(image_xy), 0, len(self.f) - 1)
        self.selected_cell = int(row), int(column)
        self.show_f(self.f)
        if event.button() == Qt.MouseButton.RightButton:
            self._set_selected_cell(0, 0)
            return True
        if not self.amplitude_box.value():
            self._set_selected_cell(1, 0)
        self._drag_start = event.position(), self.amplitude_box.value(), self.phase_box.value()
        return True

    def on_mouse_move(self, event: QMouseEvent, image_xy: np.ndarray) -> None:
        """Map the drag's vertical distance to amplitude, and its horizontal distance to phase."""
        if self._drag_start:
            start_position, amplitude, phase_deg = self._drag_start
            drag_fraction = (event.position() - start_position) / _FULL_RANGE_DRAG_PX
            self._set_selected_cell(
                float(np.clip(amplitude - drag_fraction.y(), 0, 1)), phase_deg + 180 * drag_fraction.x()
            )

    def on_mouse_release(self) -> None:
        """End the drag."""
        self._drag_start = None

    def paint_overlay(self, painter: QPainter) -> None:
        """Draw the grid and the selection."""
        if self.f is None:
            return
        area = self.map_roi_to_widget(Roi.from_shape(self.f.shape))
        painter.setPen(QColor(128, 128, 128, 90))
        for index in range(1, len(self.f)):
            corner = self.get_cell_rect(index, index).topLeft()
            painter.drawLine(QPointF(corner.x(), area.top()), QPointF(corner.x(), area.bottom()))
            painter.drawLine(QPointF(area.left(), corner.y()), QPointF(area.right(), corner.y()))
        painter.setPen(QPen(QColor("white"), 2))
        painter.drawRect(self.get_cell_rect(*self.selected_cell).adjusted(1, 1, -1, -1))

    def _set_selected_cell(self, amplitude: float, phase_deg: float) -> None:
        if self.f is not None:
            f = self.f.copy()
            f[self.selected_cell] = amplitude * np.exp(1j * np.radians(phase_deg))
            self.show_f(f)
            self.edited.emit(self.f)
