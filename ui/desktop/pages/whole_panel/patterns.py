"""The Phase patterns tab."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PyQt6.QtCore import QSignalBlocker

from holo_lab.app.lab import Lab
from holo_lab.core.jobs import Job
from holo_lab.models.whole_panel.spots import MAX_CHARGE
from holo_lab.models.whole_panel.twin import NYQUIST_CYCLES
from holo_lab.ui.desktop.controller.export import export_to_new_directory
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.whole_panel.base import WholePanelPage
from holo_lab.ui.desktop.pages.whole_panel.depth_view import DepthView
from holo_lab.ui.desktop.pages.whole_panel.sensor_view import SensorView
from holo_lab.ui.desktop.pages.whole_panel.zernike_editor import ZernikeEditor
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_check_box,
    create_column,
    create_double_spin_box,
    create_form,
    create_group_box,
    create_label,
    create_row,
    create_spin_box,
    set_fixed_step,
)
from holo_lab.ui.desktop.widgets.image_view import ImageView

PHASE_FILE_FILTER = "Phase (*.png *.bmp *.tif *.tiff *.npy *.csv);;All files (*)"


class PatternsPage(WholePanelPage):
    """Displays the sum of a blaze, a lens, a vortex, an axicon, Zernike terms and a phase file."""

    page_id = PageId.PATTERNS
    hint = "A sum of phase patterns, for alignment. No calibration is needed."
    needs_calibration = False

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller, SensorView(controller, zero_order_may_clip=False))
        self._phase_path: Path | None = None
        self._last_pattern_levels: np.ndarray | None = None
        self._has_default_blaze = False
        tooltips = (f"The grating along {name}, in cycles per panel pixel" for name in "xy")
        self.blaze_boxes = [
            set_fixed_step(create_double_spin_box(0.05, -NYQUIST_CYCLES, NYQUIST_CYCLES, tooltip, decimals=4), 0.002)
            for tooltip in tooltips
        ]
        self.lens_box = set_fixed_step(
            create_double_spin_box(0, -1000, 1000, "In waves at the edge of the panel's inscribed circle", "λ"), 0.25
        )
        self.vortex_box = create_spin_box(0, -MAX_CHARGE, MAX_CHARGE, "The topological charge of a vortex")
        self.axicon_box = set_fixed_step(
            create_double_spin_box(0, -1000, 1000, "A cone, in waves at the edge of the inscribed circle", "λ"), 1
        )
        self.center_boxes = [
            set_fixed_step(
                create_double_spin_box(
                    0, 0, 20_000, f"The {axis} of the lens, vortex and axicon, in SLM pixels", decimals=1
                ),
                1,
            )
            for axis in "xy"
        ]
        self.center_check_box = create_check_box("Centre on the measured beam", "Untick to type a centre", True)
        self.zernike_editor, self.file_label = ZernikeEditor(), create_label("No file", "dim")
        self.choose_button = create_button(
            "Choose…", "An image whose levels span 2π, or radians in a .npy file", self._choose_phase_file
        )
        self.remove_button = create_button(
            "Remove", "Remove the file's phase from the sum", lambda: self.open_path(None)
        )
        self.corrected_check_box = create_check_box(
            "Correct the measured wavefront", "This also adds the sample's offsets", True
        )
        self.show_button = self.create_job_button(
            "Show", "Display the pattern, and update it after each change", self._start_show_job, True
        )
        self.idle_button = self.create_job_button(
            "Idle", "Show the idle pattern, which focuses the beam nowhere", self._show_idle_pattern
        )
        self.export_button = self.create_job_button(
            "Export…", "Write hologram.png, the exact grey levels", self._export_pattern
        )
        self.hologram_view = ImageView("Hologram", "The SLM's grey levels", "Press Show")
        self.depth_view = DepthView(self, self.canvas.get_visible_window)
        form = create_form(
            ("Blaze x, y", create_row(*self.blaze_boxes)),
            ("Lens", self.lens_box),
            ("Vortex", self.vortex_box),
            ("Axicon", self.axicon_box),
            ("Centre x, y", create_row(*self.center_boxes)),
        )
        self.set_page_layout(
            create_column(
                create_group_box(
                    "Pattern",
                    form,
                    self.center_check_box,
                    self.corrected_check_box,
                    create_row(self.show_button, self.idle_button, self.export_button),
                ),
                create_group_box("Zernike terms", self.zernike_editor),
                create_group_box(
                    "Phase from a file", self.file_label, create_row(self.choose_button, self.remove_button)
                ),
            ),
            create_row(
                (create_column(create_row(None, self.canvas.controls), (self.canvas, 1)), 2),
                (create_column((self.hologram_view, 1), (self.depth_view, 1)), 1),
            ),
        )
        self.setAcceptDrops(True)
        for box in (*self.blaze_boxes, *self.center_boxes, self.lens_box, self.axicon_box):
            box.valueChanged.connect(self._on_parameters_changed)
        self.vortex_box.valueChanged.connect(self._on_parameters_changed)
        self.corrected_check_box.toggled.connect(self._on_parameters_changed)
        self.zernike_editor.edited.connect(self._on_parameters_changed)
        self.center_check_box.toggled.connect(self._update_center)
        self.center_check_box.toggled.connect(self._on_parameters_changed)

    def on_panel_loaded(self) -> None:
        """Initialize the blaze to the carrier that steers the beam to the ROI, and the center to the beam's."""
        self._update_center()
        if (
            (geometry := self.controller.snapshot.geometry)
            and not self._has_default_blaze
            and self._last_pattern_levels is None
        ):
            self._has_default_blaze = True
            for box, cycles in zip(self.blaze_boxes, geometry.encoder.carrier_xy, strict=True):
                box.setValue(cycles)

    def on_tick(self) -> None:
        """Show the latest frame, and remove the preview once another hologram has replaced the pattern."""
        super().on_tick()
        if self.hologram_view.image and not self.controller.lab.display.is_showing(self._last_pattern_levels):
            self.hologram_view.show_image(None)

    def open_path(self, path: Path | None) -> None:
        """Add the phase file at `path` to the pattern. None removes it."""
        self._phase_path = path
        self.file_label.setText(path.name if path else "No file")
        self._on_parameters_changed()

    def _update_center(self) -> None:
        def show_center(center_xy: tuple[float, float]) -> None:
            for box, value in zip(self.center_boxes, center_xy, strict=True):
                with QSignalBlocker(box):
                    box.setValue(value)

        is_automatic = self.center_check_box.isChecked()
        for box in self.center_boxes:
            box.setEnabled(not is_automatic)
        if is_automatic and (self.panel or self.controller.bench):
            self.controller.submit_to_device_thread(lambda lab: lab.panel.get_beam_centre_xy(), show_center)

    def _get_components(self) -> dict[str, Any]:
        return {
            "blaze_xy": tuple(box.value() for box in self.blaze_boxes),
            "lens_waves": self.lens_box.value(),
            "vortex": self.vortex_box.value(),
            "axicon_waves": self.axicon_box.value(),
            "centre_xy": None if self.center_check_box.isChecked() else tuple(box.value() for box in self.center_boxes),
            "zernike_rad": self.zernike_editor.terms_rad,
            "file": self._phase_path,
            "corrected": self.corrected_check_box.isChecked(),
        }

    def _choose_phase_file(self) -> None:
        dialogs.choose_input_file(self, "Choose a phase", Path.home(), PHASE_FILE_FILTER, self.open_path)

    def _display_pattern(self, components: dict[str, Any], lab: Lab, job: Job | None = None) -> np.ndarray | None:
        """Display the pattern, on the device thread. Without a `job`, only this page's own pattern is replaced."""
        if not (job or lab.display.is_showing(self._last_pattern_levels)):
            return None
        self._last_pattern_levels = lab.panel.pattern(**components)
        return self._last_pattern_levels

    def _start_show_job(self) -> None:
        self.controller.start_job(
            "Showing", partial(self._display_pattern, self._get_components()), self._show_preview, requires_bench=True
        )

    def _on_parameters_changed(self) -> None:
        if self._last_pattern_levels is not None:
            self.controller.submit_coalesced(
                self, partial(self._display_pattern, self._get_components()), self._show_preview
            )

    def _show_preview(self, levels: np.ndarray | None) -> None:
        if levels is not None and (bench := self.controller.bench):
            self.hologram_view.show_levels(levels, bench.identity.panel_bits)
        else:
            self.hologram_view.show_image(None)

    def _show_idle_pattern(self) -> None:
        if self.controller.bench:
            self.controller.start_job("Showing the idle pattern", lambda lab, job: lab.idle(), self._show_preview)

    def _export_pattern(self) -> None:
        components = self._get_components()
        export_to_new_directory(
            self.controller,
            "pattern",
            lambda lab, output_directory, job: lab.panel.pattern(output_directory, offline=True, **components),
        )
