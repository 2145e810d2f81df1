"""The Camera page."""

import time
from collections import deque
from functools import partial

import numpy as np

from holo_lab.app.hardware.live_view import get_saturation_level, save_snapshot
from holo_lab.core.errors import InputError
from holo_lab.ui.desktop.controller.live_view import LiveViewSettings
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.pages.design.f_matrix_editor import FMatrixEditor
from holo_lab.ui.desktop.pages.recording_panel import RecordingPanel
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_check_box,
    create_column,
    create_combo_box,
    create_double_spin_box,
    create_form,
    create_group_box,
    create_label,
    create_row,
    wrap_layout,
)
from holo_lab.ui.desktop.widgets.frame_inspector import FrameInspector
from holo_lab.ui.desktop.widgets.image_view import ImageView

_FRAME_PERIOD_S = 1 / 40
_HOLOGRAM_INTERVAL_S = 0.1


class CameraPage(Page):
    """The live frame, beside the displayed hologram and its editable f-matrix."""

    page_id = PageId.CAMERA
    hint = "The live frame, in the camera's own counts, and what is on the SLM."

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller)
        self._frame_times_s: deque[float] = deque(maxlen=30)
        self._hologram_due_s = 0.0
        self._painted_levels: np.ndarray | None = None
        self._is_edit_pending = False
        self._pending_f: np.ndarray | None = None
        self.inspector = FrameInspector()
        self.live_check_box = create_check_box("Live", "Untick to freeze the frame", True)
        self.frame_rate_label = create_label(role="dim", wrap=False)
        self.area_combo = create_combo_box(
            ("ROI", "Whole sensor"), "Before a calibration there is no ROI, so the whole sensor is shown"
        )
        self.exposure_box = create_double_spin_box(
            0, 0, 10_000, "For this view only, in ms. Jobs use the calibration's.", "ms", 3, "as calibrated"
        )
        self.snapshot_button = create_button(
            "Snapshot", "Save this frame as a TIFF among the results (Ctrl+S)", self._save_snapshot
        )
        self.fit_button = create_button("Fit", "Undo any zoom (F)", self.inspector.fit_view)
        self.recording_panel = RecordingPanel(controller, self._get_selected_settings)
        self.hologram_view = ImageView(
            "Hologram", "The SLM's grey levels. For an f-matrix, only the aperture is shown.", "Not connected"
        )
        self.f_editor = self.disable_during_jobs(FMatrixEditor())
        self.clear_button = self.create_job_button(
            "Clear", "Set every cell to 0, which shows the idle pattern", self.f_editor.clear_matrix
        )
        side_panel = wrap_layout(
            create_column(
                (self.hologram_view, 1),
                (self.f_editor, 1),
                create_form(
                    ("Amplitude", self.disable_during_jobs(self.f_editor.amplitude_box)),
                    ("Phase", self.disable_during_jobs(self.f_editor.phase_box)),
                ),
                self.clear_button,
            )
        )
        side_panel.setMaximumWidth(16 * self.fontMetrics().height())
        self.set_page_layout(
            create_column(
                create_group_box(
                    "Camera",
                    create_row(self.live_check_box, None, self.frame_rate_label),
                    create_form(("Area", self.area_combo), ("Exposure", self.exposure_box)),
                    create_row(self.snapshot_button, self.fit_button),
                ),
                create_group_box(
                    "Display",
                    self.inspector.auto_levels_check_box,
                    self.inspector.log_scale_check_box,
                    self.inspector.profile_check_box,
                ),
                self.recording_panel,
            ),
            create_row((self.inspector, 3), (side_panel, 1)),
        )
        self.add_shortcut("Ctrl+S", self.snapshot_button.click)
        self.add_shortcut("F", self.fit_button.click)
        for signal in (
            self.live_check_box.toggled,
            self.area_combo.currentIndexChanged,
            self.exposure_box.valueChanged,
        ):
            signal.connect(lambda: controller.set_live_view(self.get_live_view_settings()))
        self.f_editor.edited.connect(self._on_f_edited)

    def get_live_view_settings(self) -> LiveViewSettings:
        """Return the selected area and exposure, or the default while the frame is frozen."""
        return self._get_selected_settings() if self.live_check_box.isChecked() else LiveViewSettings()

    def _get_selected_settings(self) -> LiveViewSettings:
        return LiveViewSettings(
            period_s=_FRAME_PERIOD_S,
            whole_sensor=self.area_combo.currentIndex() == 1,
            exposure_s=self.exposure_box.value() / 1e3 or None,
        )

    def refresh_state(self) -> None:
        """Size the editor to the calibration's grid, and clear the views if there are no frames."""
        geometry = self.controller.snapshot.geometry
        self.inspector.image_view.usable_field = geometry.usable_field if geometry else None
        settings = self.controller.snapshot.settings
        self.inspector.image_view.um_per_unit = settings.sample.um_per_px if settings else None
        if geometry is None:
            self.f_editor.show_f(None)
        elif self.f_editor.f is None or len(self.f_editor.f) != geometry.encoder.grid:
            self.f_editor.show_f(np.zeros((geometry.encoder.grid,) * 2))
        if self.controller.live_view_error:
            self.inspector.clear_frame("There are no frames.")
        if not self.controller.bench:
            self.inspector.clear_frame("Not connected.")
            self.hologram_view.show_image(None)
            self.frame_rate_label.clear()

    def on_tick(self) -> None:
        """Show a new frame at once, and the hologram at a lower rate."""
        bench, frame, geometry = self.controller.bench, self.controller.frame, self.controller.snapshot.geometry
        for widget in (self.area_combo, self.exposure_box):
            widget.setEnabled(not self.controller.live_view.recorder)
        if not bench:
            return
        now_s, readout = time.monotonic(), geometry.readout if geometry else None
        if frame and frame is not self.inspector.frame and self.live_check_box.isChecked():
            saturation_counts = get_saturation_level(bench.identity, readout)
            roi = readout.roi if readout else None
            self.inspector.show_frame(frame, bench.identity.sensor_bits, saturation_counts, roi)
            self._frame_times_s.append(now_s)
        if now_s >= self._hologram_due_s:
            self._hologram_due_s = now_s + _HOLOGRAM_INTERVAL_S
            self._update_frame_rate(now_s)
            if not self._is_edit_pending:
                self._update_hologram(bench.identity.panel_bits)

    def _update_frame_rate(self, now_s: float) -> None:
        times_s = [time_s for time_s in self._frame_times_s if time_s > now_s - 2]
        text = f"{(len(times_s) - 1) / (times_s[-1] - times_s[0]):.0f} frames/s" if len(times_s) > 2 else ""
        self.frame_rate_label.setText(text)

    def _update_hologram(self, bit_depth: int) -> None:
        """Show the displayed hologram, and load its f-matrix into the editor: zeros if it has none."""
        display, geometry = self.controller.lab.display, self.controller.snapshot.geometry
        levels, f = display.levels, display.f
        if levels is None:
            return
        has_only_aperture = display.is_idle or f is not None
        caption = "idle pattern" if display.is_idle else "the aperture" if has_only_aperture else "whole panel"
        if levels is not self._painted_levels or caption != self.hologram_view.caption:
            self._painted_levels = levels
            visible_levels = levels[geometry.encoder.aperture.slices] if geometry and has_only_aperture else levels
            self.hologram_view.show_levels(visible_levels, bit_depth, caption)
        if self.f_editor.f is not None:
            f = np.zeros_like(self.f_editor.f) if f is None else f
            if not np.allclose(f / max(np.abs(f).max(), 1), self.f_editor.f):
                self.f_editor.show_f(f)

    def _on_f_edited(self, f: np.ndarray) -> None:
        if not self.controller.bench:
            raise InputError("The bench is not connected. Press Connect first.")
        if self.controller.lab.display.traps:  # A click that selects a cell also switches it on.
            text = "There are traps on the SLM. Replace them with this f-matrix? They drop whatever they hold."
            dialogs.request_confirmation(self, text, "Replace the traps", partial(self._display_f, f))
        else:
            self._display_f(f)

    def _display_f(self, f: np.ndarray) -> None:
        def on_success(_: object) -> None:
            self._is_edit_pending = f is not self._pending_f

        def on_error(error: Exception) -> None:
            self._is_edit_pending = False
            self.controller.show_error(error)

        self._is_edit_pending, self._pending_f = True, f
        self.controller.submit_coalesced(self, lambda lab: lab.show_f(f), on_success, on_error)

    def _save_snapshot(self) -> None:
        bench, frame = self.controller.bench, self.inspector.frame
        if not (bench and frame):
            raise InputError("There is no frame to save. Connect the bench first.")
        self.controller.submit_to_thread_pool(
            partial(save_snapshot, self.controller.lab.workspace, frame, bench.identity),
            lambda path: self.controller.show_message(
                f"Saved {path}.", ("Open the folder", partial(dialogs.open_with_system, path.parent))
            ),
        )
