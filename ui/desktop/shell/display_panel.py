"""The foot of the navigation column: what the SLM shows, and the history of earlier holograms."""

import time

import numpy as np
from PyQt6.QtCore import QPointF, QSize, Qt
from PyQt6.QtGui import QColor, QIcon, QImage, QPainter, QPixmap
from PyQt6.QtWidgets import QFrame, QLabel, QListWidget, QListWidgetItem

from holo_lab.app.holograms.results import ImageResult
from holo_lab.ui.desktop.controller.display_history import HistoryEntry
from holo_lab.ui.desktop.controller.hologram_history import HologramSnapshot
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.widgets import colormaps
from holo_lab.ui.desktop.widgets.factories import create_column, create_label, create_row, set_label, set_tooltip
from holo_lab.ui.desktop.widgets.formatting import format_duration

_UPDATE_INTERVAL_S = 0.25
_THUMBNAIL_PX = 128
_MAX_PAINTED_TRAP_COUNT = 2000


class DisplayPanel(QFrame):
    """The thumbnails, name and age of the displayed hologram, above a list in which a click restores an earlier one."""

    def __init__(self, controller: WorkspaceController, width_px: int) -> None:
        super().__init__()
        self._controller, self._history = controller, controller.display_history
        self._update_due_s = 0.0
        self._painted_levels: object = False
        self._icons: dict[HologramSnapshot, QIcon] = {}
        self._listed_entries: list[HistoryEntry] = []
        self.hologram_thumbnail = set_tooltip(QLabel(), "The grey levels on the SLM")
        self.light_thumbnail = set_tooltip(QLabel(), "The light that this hologram makes")
        for thumbnail in (self.hologram_thumbnail, self.light_thumbnail):
            thumbnail.setFixedSize((width_px - 22) // 2, (width_px - 22) // 2)
            thumbnail.setScaledContents(True)
        self.name_label, self.age_label = create_label(wrap=False), create_label(role="dim", wrap=False)
        self.history_list = set_tooltip(QListWidget(), "Click a hologram to show it again, with its traps and figures")
        self.history_list.setProperty("role", "history")
        self.history_list.setSelectionMode(QListWidget.SelectionMode.NoSelection)
        self.history_list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.history_list.setIconSize(QSize(2 * self.fontMetrics().height(), 2 * self.fontMetrics().height()))
        self.history_list.setMinimumHeight(40)
        layout = create_column(
            create_label("On the SLM", "strong", wrap=False),
            create_row(self.hologram_thumbnail, self.light_thumbnail),
            self.name_label,
            self.age_label,
            create_label("History", "strong", wrap=False),
            (self.history_list, 1),
        )
        layout.setContentsMargins(8, 8, 8, 4)
        layout.setSpacing(4)
        self.setLayout(layout)
        self.setFixedWidth(width_px)
        self.setProperty("role", "display")
        self.history_list.itemClicked.connect(self._restore_item)
        self._history.entries_changed.connect(self._list_entries)
        controller.state_changed.connect(self._update_widgets)
        controller.ticked.connect(self._on_tick)

    def _restore_item(self, item: QListWidgetItem) -> None:
        self._controller.restore_hologram(self._listed_entries[self.history_list.row(item)])

    def _on_tick(self) -> None:
        if time.monotonic() >= self._update_due_s:
            self._update_widgets()

    def _list_entries(self) -> None:
        entries = self._listed_entries = list(self._history.entries)
        self._icons = {
            entry.hologram: self._icons.get(entry.hologram)
            or QIcon(self._render_light(entry.hologram) or self._render_levels(entry.hologram.levels))
            for entry in entries
        }
        while self.history_list.count() > len(entries):
            self.history_list.takeItem(0)
        self.history_list.addItems([""] * (len(entries) - self.history_list.count()))
        for row, entry in enumerate(entries):
            if item := self.history_list.item(row):
                item.setIcon(self._icons[entry.hologram])
        self._painted_levels = False
        self._update_widgets()

    def _update_widgets(self) -> None:
        now_s, current, levels = time.monotonic(), self._history.current_entry, self._controller.lab.display.levels
        self._update_due_s = now_s + _UPDATE_INTERVAL_S
        levels = current.hologram.levels if current else levels
        if levels is not self._painted_levels:
            self._painted_levels = levels
            self.hologram_thumbnail.setPixmap(self._render_levels(levels))
            self.light_thumbnail.setPixmap((current and self._render_light(current.hologram)) or QPixmap())
        name = current.name if current else "Not connected" if levels is None else "Idle pattern"
        set_label(self.name_label, name, "" if current else "dim", name)
        self.age_label.setText(f"for {format_duration(now_s - current.display_time_s)}" if current else "")
        for row, entry in enumerate(self._listed_entries):
            if item := self.history_list.item(row):
                age = "on the SLM" if entry is current else f"{format_duration(now_s - entry.display_time_s)} ago"
                item.setText(f"{entry.name}\n{age}")

    def _render_levels(self, levels: np.ndarray | None) -> QPixmap:
        if levels is None or not (bench := self._controller.bench):
            return _fit_thumbnail(None)
        stride = max(levels.shape) // _THUMBNAIL_PX | 1  # Odd, so that a grating of period 2 does not vanish.
        return _fit_thumbnail(colormaps.convert_levels_to_qimage(levels[::stride, ::stride], bench.identity.panel_bits))

    @staticmethod
    def _render_light(hologram: HologramSnapshot) -> QPixmap | None:
        """Return the positions of the traps, or the result's image. None if the light is unknown."""
        if hologram.traps:
            return _render_traps(hologram.traps.requested.xy)
        if not isinstance(result := hologram.result, ImageResult):
            return None
        image = next(image for image in (result.measured, result.predicted, result.target) if image is not None)
        return _fit_thumbnail(colormaps.convert_rgb_to_qimage(colormaps.map_real_to_rgb(image, float(image.max()))))


def _fit_thumbnail(image: QImage | None) -> QPixmap:
    """Return a black square with `image` centered in it."""
    pixmap = QPixmap(_THUMBNAIL_PX, _THUMBNAIL_PX)
    pixmap.fill(QColor("black"))
    if image:
        scaled = image.scaled(
            pixmap.size(), Qt.AspectRatioMode.KeepAspectRatio, Qt.TransformationMode.SmoothTransformation
        )
        with QPainter(pixmap) as painter:
            painter.drawImage((_THUMBNAIL_PX - scaled.width()) // 2, (_THUMBNAIL_PX - scaled.height()) // 2, scaled)
    return pixmap


def _render_traps(xy: np.ndarray) -> QPixmap:
    pixmap, center_xy = _fit_thumbnail(None), (xy.min(axis=0) + xy.max(axis=0)) / 2
    positions_xy = _THUMBNAIL_PX * (0.5 + 0.75 * (xy - center_xy) / max(np.ptp(xy, axis=0).max(), 1))
    radius = float(np.clip(0.2 * _THUMBNAIL_PX / np.sqrt(len(xy)), 1, 7))
    with QPainter(pixmap) as painter:
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(QColor("#fbb41a"))
        for x, y in positions_xy[:: 1 + len(xy) // _MAX_PAINTED_TRAP_COUNT]:
            painter.drawEllipse(QPointF(x, y), radius, radius)
    return pixmap
