"""Previewing and playing a rearrangement, for an occupancy that is clicked or random."""

from collections.abc import Callable

import numpy as np
from PyQt6.QtCore import QPointF, QPropertyAnimation, QRectF, Qt
from PyQt6.QtGui import QColor, QPainter, QPen, QPolygonF
from PyQt6.QtWidgets import QSlider

from holo_lab.app.lab import Lab
from holo_lab.app.whole_panel.motion.rearrangement import DEFAULT_REARRANGEMENT_RATE_HZ, RearrangementResult
from holo_lab.app.workspace.trap_lists import select_central_spots
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.models.whole_panel.motion.step_size import DEFAULT_MAX_DIP
from holo_lab.models.whole_panel.spots import MAX_SPOT_COUNT, Spots
from holo_lab.ui.desktop.pages.traps.tools import TrapTool, TrapToolHost
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_double_spin_box,
    create_form,
    create_label,
    create_row,
    create_spin_box,
    set_label,
    set_tooltip,
)

_ATOM_COLOR, _SITE_COLOR = QColor("#3ddc84"), QColor("#ffd54f")
_ANIMATION_DURATION_MS, _MAX_PATH_POINT_COUNT = 2000, 24
_INSTRUCTIONS = "Click traps to load atoms (green). The sites to fill (yellow) are central, or in a box that you drag."


class RearrangementTool(TrapTool):
    """While this tab is visible, a click on a marker toggles its atom, and the markers cannot be edited."""

    title = "Rearrange"

    def __init__(self, page: TrapToolHost) -> None:
        super().__init__(page)
        self._canvas = page.editor.canvas
        self._spots: Spots | None = None
        self.is_occupied, self.site_indices = np.zeros(0, bool), np.zeros(0, int)
        self.preview: RearrangementResult | None = None
        self.loading_box = create_spin_box(55, 0, 100, "The probability that a trap holds an atom", "%")
        self.random_button = create_button("Random", "Load the traps at random", self._load_random_atoms)
        self.site_count_box = create_spin_box(
            0, 0, MAX_SPOT_COUNT, "The number of central sites, if no trap is selected", "", "one for each atom"
        )
        self.rate_box = create_double_spin_box(
            DEFAULT_REARRANGEMENT_RATE_HZ, 0.01, 10_000, "Holograms per second", "Hz", 1
        )
        self.max_dip_box = create_spin_box(
            round(100 * DEFAULT_MAX_DIP), 1, 50, "The largest change of an atom's trap depth", "%"
        )
        self.preview_button = create_button(
            "Preview", "Compute the paths and the figures. The SLM does not change.", self._start_preview_job
        )
        self.play_button = create_button("Play on the SLM", "Rearrange the traps on the SLM", self._start_play_job)
        self.step_slider = set_tooltip(QSlider(Qt.Orientation.Horizontal), "The step of the preview")
        self._animation = QPropertyAnimation(self.step_slider, b"value", self)
        self._animation.setDuration(_ANIMATION_DURATION_MS)
        self.summary_label = create_label(role="dim")
        self.set_contents(
            create_form(
                ("Loading", create_row(self.loading_box, self.random_button)),
                ("Sites", self.site_count_box),
                ("Rate, max. dip", create_row(self.rate_box, self.max_dip_box)),
            ),
            create_row(self.preview_button, self.play_button),
            self.step_slider,
            self.summary_label,
        )
        self.step_slider.valueChanged.connect(self._canvas.update)
        self.step_slider.sliderPressed.connect(self._animation.stop)
        self._canvas.selection_changed.connect(self.reset_preview)
        for box in (self.site_count_box, self.rate_box, self.max_dip_box):
            box.valueChanged.connect(self.reset_preview)

    def showEvent(self, event: object) -> None:
        self._canvas.overlay = self
        self.reset_preview()

    def hideEvent(self, event: object) -> None:
        self._canvas.overlay = None
        self._canvas.update()

    def reset_preview(self) -> None:
        """Discard the preview, since an input has changed. Other trap positions also discard the atoms."""
        if self._canvas.overlay is not self:
            return
        spots, previous_spots = self._canvas.spots, self._spots
        if not (spots and previous_spots and np.array_equal(spots.xy, previous_spots.xy)):
            self.is_occupied = np.zeros(len(spots or ()), bool)
        self._spots, self.site_indices = spots, self._canvas.selected_indices
        site_count = self.site_count_box.value() or int(self.is_occupied.sum())
        if spots and site_count and not self.site_indices.size:
            self.site_indices = select_central_spots(spots, min(site_count, len(spots)))
        self._show_preview(None)

    def on_marker_clicked(self, index: int) -> None:
        """Toggle the atom in the trap at `index`."""
        self.is_occupied[index] = not self.is_occupied[index]
        self.reset_preview()

    def paint_markers(self, painter: QPainter, radius: float) -> None:
        """Paint the target sites, the paths, and the atoms at the slider's step."""
        if not self._spots:
            return
        map_points, atom_xy = self._canvas.map_points_to_widget, self._spots.xy[self.is_occupied]
        painter.setPen(QPen(_SITE_COLOR, 1))
        for x, y in map_points(self._spots.xy[self.site_indices]) - radius - 2:
            painter.drawRect(QRectF(x, y, 2 * radius + 4, 2 * radius + 4))
        painter.setPen(QPen(_ATOM_COLOR, 1))
        if self.preview:
            trajectory, step = self.preview.trajectory, self.step_slider.value()
            steps = np.linspace(0, len(trajectory) - 1, _MAX_PATH_POINT_COUNT).round().astype(int)
            for path_xy in map_points(trajectory[steps]).swapaxes(0, 1):
                painter.drawPolyline(QPolygonF([QPointF(x, y) for x, y in path_xy]))
            atom_xy = trajectory[step] if step else atom_xy
        painter.setBrush(_ATOM_COLOR)
        for x, y in map_points(atom_xy):
            painter.drawEllipse(QPointF(x, y), 0.7 * radius, 0.7 * radius)

    def _load_random_atoms(self) -> None:
        trap_count = len(self._editor.require_spots())
        self.is_occupied = np.random.default_rng().random(trap_count) < self.loading_box.value() / 100
        self.reset_preview()

    def _create_job_function(self, offline: bool) -> Callable[[Lab, Job], RearrangementResult]:
        traps = self._page.require_traps()
        if not self.is_occupied.any():
            raise InputError("No trap holds an atom. Click some traps, or press Random.")
        occupancy, target = self.is_occupied.copy(), traps.requested[self.site_indices]
        rate_hz, max_dip, dump_xy = self.rate_box.value(), self.max_dip_box.value() / 100, self._page.get_dump_xy()
        array = traps if offline else None
        return lambda lab, job: lab.panel.rearrange(
            array,
            occupancy,
            target,
            rate_hz=rate_hz,
            max_dip=max_dip,
            dump=dump_xy,
            live=False,
            offline=offline,
            job=job,
        )

    def _start_preview_job(self) -> None:
        self._controller.start_job(
            "Planning the rearrangement", self._create_job_function(True), self._show_preview, allows_recording=True
        )

    def _start_play_job(self) -> None:
        def on_played(result: RearrangementResult) -> None:
            self._page.sync_from_panel()
            set_label(self.summary_label, " ".join([result.summary(), *self.list_recording_notes(result.playback)]), "")

        if (
            self._page.offline_check_box.isChecked()
            or self._page.require_traps() is not self._controller.lab.panel.traps
        ):
            raise InputError("The SLM does not show these traps. Press Show first, with Offline unticked.")
        self._controller.start_job(
            "Rearranging",
            self._create_job_function(False),
            on_played,
            allows_recording=True,
            step_rate_hz=self.rate_box.value(),
        )

    def _show_preview(self, preview: RearrangementResult | None) -> None:
        self._animation.stop()
        self.preview = preview
        self.step_slider.setRange(0, preview.steps if preview else 0)
        self.step_slider.setEnabled(bool(preview))
        counts = f"{self.is_occupied.sum():,} atoms, {len(self.site_indices):,} sites."
        set_label(self.summary_label, *((preview.summary(), "") if preview else (f"{counts} {_INSTRUCTIONS}", "dim")))
        if preview:
            self._animation.setStartValue(0)
            self._animation.setEndValue(preview.steps)
            self._animation.start()
        self._canvas.update()
