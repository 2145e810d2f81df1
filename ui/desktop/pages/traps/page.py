"""The Traps page."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from PyQt6.QtWidgets import QSplitter, QTabWidget

from holo_lab.app.config.external_drivers import is_fully_simulated
from holo_lab.app.holograms.methods import MethodFamily, list_methods
from holo_lab.app.holograms.request import MAX_CORRECTION_COUNT
from holo_lab.app.lab import Lab
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.ui.desktop.controller.display_history import HistoryEntry
from holo_lab.ui.desktop.controller.export import export_to_new_directory
from holo_lab.ui.desktop.controller.hologram_history import HologramHistory
from holo_lab.ui.desktop.controller.live_view import LiveViewSettings
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.traps.canvas import TrapCanvas
from holo_lab.ui.desktop.pages.traps.editor import TrapEditor
from holo_lab.ui.desktop.pages.traps.live_traps import LiveTrapController, TrapSetpoint
from holo_lab.ui.desktop.pages.traps.map_view import TrapMapPanel
from holo_lab.ui.desktop.pages.traps.rearrangement_tool import RearrangementTool
from holo_lab.ui.desktop.pages.traps.remote_tool import RemoteTool
from holo_lab.ui.desktop.pages.traps.saved_arrays import SavedArrayPanel
from holo_lab.ui.desktop.pages.traps.table import TrapTablePanel
from holo_lab.ui.desktop.pages.traps.tools import ArrayTool, BalanceTool, MoveTool, SampleTool
from holo_lab.ui.desktop.pages.whole_panel.base import WholePanelPage
from holo_lab.ui.desktop.pages.whole_panel.depth_view import DepthView
from holo_lab.ui.desktop.widgets.advanced_section import AdvancedSection
from holo_lab.ui.desktop.widgets.curve_plot import CurvePlot
from holo_lab.ui.desktop.widgets.factories import (
    create_check_box,
    create_column,
    create_combo_box,
    create_double_spin_box,
    create_form,
    create_group_box,
    create_label,
    create_row,
    create_spin_box,
    create_text_view,
    set_fixed_step,
    set_label,
    wrap_layout,
)

if TYPE_CHECKING:
    from holo_lab.app.whole_panel.spot_result import SpotResult

_GLIDE_CAMERA_TIME_FRACTION = 0.3
"""The device thread's time fraction for frames. Gliding traps lag behind the mouse anyway, so it is high."""
_VIEW_WIDTH_CHARS = 52
_MEASURE_TOOLTIP = "Measure each trap's power, waists and position on the camera. The traps are not corrected."


class TrapsPage(WholePanelPage):
    """The trap editor, its live mode and its tools."""

    page_id = PageId.TRAPS
    hint = "Click to place a trap, and drag it. Shift-drag moves them all. Right-click deletes."

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller, canvas := TrapCanvas(controller))
        self.editor = TrapEditor(self, canvas)
        self.live_controller = LiveTrapController(controller, self._show_result, self.editor.amend_spots)
        self.result: SpotResult | None = None
        self._history = HologramHistory(controller)
        self._calibration_roi: object = None
        self._painted_traps: object = None
        self._has_real_traps = True
        self._described_result: object = None
        self.live_check_box = create_check_box(
            "Live: the SLM follows the marks", "The other traps keep their phases and their balancing", True
        )
        self.glide_check_box = create_check_box(
            "Glide, so that no trap dims", "Small steps keep particles trapped. Untick to jump.", True
        )
        self.dump_check_box = create_check_box(
            "Dump at",
            "A spot takes the spare light, so that the other traps keep their depths in an edit or a rearrangement",
        )
        self.dump_boxes = [
            set_fixed_step(create_double_spin_box(0, -1e6, 1e6, f"The dump's {name}, in sensor px", decimals=1), 1)
            for name in "xy"
        ]
        for box in self.dump_boxes:
            box.setEnabled(False)
            self.dump_check_box.toggled.connect(box.setEnabled)
        self.offline_check_box = create_check_box(
            "Offline: touch no device", "Holograms are computed and predicted, and not shown"
        )
        self.method_combo = create_combo_box(list_methods(MethodFamily.SPOTS), "wgs is uniform; gratings is fastest")
        self.seed_box = create_spin_box(0, 0, 2**31 - 1, "The same seed gives the same hologram")
        self.correction_count_box = create_spin_box(
            2,
            0,
            MAX_CORRECTION_COUNT,
            "The number of camera feedback iterations of Refine, one frame each",
            special_value_text="only measure",
        )
        self.make_button = self.create_job_button(
            "Show", "Solve for the marks from scratch, show and measure (Ctrl+Return)", self._start_make_job, True
        )
        self.refine_button = self.create_job_button(
            "Refine", "Equalize the traps by camera feedback, keeping their phases (Ctrl+R)", self._start_refine_job
        )
        self.export_button = self.create_job_button(
            "Export…", "Write hologram.png and each trap's power (Ctrl+E)", self._export_result
        )
        for keys, button in (
            ("Ctrl+Return", self.make_button),
            ("Ctrl+R", self.refine_button),
            ("Ctrl+E", self.export_button),
        ):
            self.add_shortcut(keys, button.click)

        self.array_tool, self.move_tool, self.balance_tool = ArrayTool(self), MoveTool(self), BalanceTool(self)
        self.sample_tool, self.remote_tool = SampleTool(self), RemoteTool(self)
        self.rearrangement_tool, self.saved_arrays = RearrangementTool(self), SavedArrayPanel(self)
        self.tool_tabs, self.view_tabs = QTabWidget(), QTabWidget()
        for tool in (self.array_tool, self.move_tool, self.rearrangement_tool, self.balance_tool, self.sample_tool):
            self.tool_tabs.addTab(self.disable_during_jobs(tool), tool.title)
        self.state_label = create_label(wrap=False)
        self.state_label.setMinimumWidth(50)
        self.power_plot = CurvePlot("trap", "power (%)", placeholder="Each trap's power appears here")
        self.report_view = create_text_view()
        self.table_panel = TrapTablePanel(self.editor, controller)
        self.map_panel = TrapMapPanel(canvas, self.create_job_button("Measure", _MEASURE_TOOLTIP, self._measure_traps))
        self.depth_view = DepthView(self)
        self.depth_view.setContentsMargins(6, 6, 6, 6)
        summary_layout = create_column(self.editor.selection_group, (self.power_plot, 1), (self.report_view, 1))
        summary_layout.setContentsMargins(6, 6, 6, 6)
        self.view_tabs.addTab(wrap_layout(summary_layout), "Summary")
        self.view_tabs.addTab(self.table_panel, self.table_panel.title)
        self.view_tabs.addTab(self.map_panel, self.map_panel.title)
        self.view_tabs.addTab(self.depth_view, "x–z")
        self.view_tabs.addTab(self.remote_tool, self.remote_tool.title)
        for tabs in (self.tool_tabs, self.view_tabs):
            tabs.setUsesScrollButtons(False)
        view_splitter = QSplitter()
        view_splitter.addWidget(wrap_layout(create_column((canvas, 1), self.state_label)))
        view_splitter.addWidget(self.view_tabs)
        view_splitter.setChildrenCollapsible(False)
        view_splitter.setStretchFactor(0, 1)
        view_splitter.setSizes([500, _VIEW_WIDTH_CHARS * self.fontMetrics().averageCharWidth()])
        solver_form = create_form(
            ("Method", self.method_combo), ("Seed", self.seed_box), ("Corrections", self.correction_count_box)
        )
        buttons = create_row(self.make_button, self.refine_button, self.export_button)
        self.set_page_layout(
            create_column(
                create_group_box(
                    "Hologram",
                    self.live_check_box,
                    self.glide_check_box,
                    create_row(self.dump_check_box, *self.dump_boxes),
                    buttons,
                    AdvancedSection(solver_form, self.offline_check_box),
                ),
                self.disable_during_jobs(self.saved_arrays),
                self.tool_tabs,
            ),
            create_column(
                self.banner,
                self.editor.toolbar,
                (view_splitter, 1),
            ),
        )
        self.setAcceptDrops(True)
        for signal in (self.dump_check_box.toggled, *(box.valueChanged for box in self.dump_boxes)):
            signal.connect(self.rearrangement_tool.reset_preview)
        self.editor.edited.connect(self._update_setpoint)
        self.editor.state_restored.connect(self._restore_hologram)
        self.editor.saved_traps_opened.connect(self._show_saved_traps)
        controller.display_history.restored.connect(self._on_history_restored)
        self.live_check_box.toggled.connect(self._update_setpoint)
        self.offline_check_box.toggled.connect(self._on_offline_toggled)
        self.glide_check_box.toggled.connect(self._on_glide_toggled)
        controller.submit_to_device_thread(lambda lab: lab.panel.prepare_renderer(wait=False), lambda _: None)

    def get_live_view_settings(self) -> LiveViewSettings:
        """Request the visible part of the sensor, with more camera time while gliding is enabled."""
        settings = super().get_live_view_settings()
        return (
            replace(settings, time_fraction=_GLIDE_CAMERA_TIME_FRACTION)
            if self.glide_check_box.isChecked()
            else settings
        )

    def on_panel_loaded(self) -> None:
        """Restore the autosaved markers, and centre the array tool on a new ROI."""
        geometry = self.controller.snapshot.geometry
        if self.panel:
            self.editor.load_working_copy(self.sync_from_panel)  # The guide's first spot becomes the first marker.
        if geometry and geometry.readout.roi != self._calibration_roi:
            self._calibration_roi = geometry.readout.roi
            for box, value in zip(self.array_tool.center_boxes, geometry.readout.roi.centre_xy, strict=True):
                box.setValue(value)

    def refresh_state(self) -> None:
        """Follow changes of the bench's settings."""
        super().refresh_state()
        self.sample_tool.load_settings()
        self.saved_arrays.reload_names()
        settings = self.controller.snapshot.settings
        if settings and (has_real_traps := not is_fully_simulated(settings)) != self._has_real_traps:
            self._has_real_traps = has_real_traps  # simulated traps hold no particles, and gliding is slow
            self.glide_check_box.setChecked(has_real_traps)
        self.refine_button.setEnabled(not self.offline_check_box.isChecked())

    def on_workspace_closing(self) -> None:
        """Autosave the markers."""
        self.editor.save_working_copy(blocking=True)

    def open_path(self, path: Path) -> None:
        """Load a dropped table of spots."""
        self.editor.open_path(path)

    def on_tick(self) -> None:
        """Update the frame, the markers during remote control, and the status line."""
        super().on_tick()
        traps, spots, setpoint = self.controller.lab.display.traps, self.editor.spots, self.live_controller.setpoint
        if self.remote_tool.is_running and traps:
            self.editor.canvas.set_spots(spots := traps.requested)
        self._update_report()
        if traps is not self._painted_traps:
            self._painted_traps = traps
            self.canvas.update()
        if not spots:
            text, role = "Click the image, place an array, or drop a CSV here.", "dim"
        elif traps and traps.requested is spots:
            text, role = f"On the SLM: {len(spots):,} trap{'s' * (len(spots) > 1)}.", "good"
        elif setpoint and setpoint.glide and traps and len(traps.requested) == len(spots):
            remaining_px = np.hypot(*(traps.requested.xy - spots.xy).T).max()
            text, role = f"Gliding, with {remaining_px:.0f} px to go. Untick Glide to jump.", ""
        elif setpoint or self.controller.running_job:
            text, role = "Working…", "dim"
        elif (saved := self.editor.saved_traps) and saved.requested is spots:
            text, role = "Press Show to restore these traps with their balancing.", "warning"
        else:
            text, role = f"The SLM does not show these marks. Press Show{', or Move' * bool(traps)}.", "warning"
        set_label(self.state_label, text, role)

    def start_solve_job(
        self, title: str, solve: Callable[[Lab, Job], "SpotResult"], on_finished: Callable[[], object] = lambda: None
    ) -> None:
        """Run `solve` as a job named `title`, show its result, and call `on_finished`."""

        def on_solved(result: "SpotResult") -> None:
            if result.traps.requested is not self.editor.spots or self.controller.lab.display.is_showing(result.levels):
                self.editor.record_displayed_spots(result.traps.requested)
            self._show_result(result)
            on_finished()

        if self.controller.lab.display.traps:
            self._history.save_displayed(self.editor.state)
        self.controller.start_job(
            title, solve, on_solved, requires_bench=not self.offline_check_box.isChecked(), allows_recording=True
        )

    def get_dump_xy(self) -> tuple[float, float] | None:
        """Return the position for the spare light, in sensor pixels, if the user has given one."""
        x, y = (box.value() for box in self.dump_boxes)
        return (x, y) if self.dump_check_box.isChecked() else None

    def require_traps(self) -> TrapState:
        """Return the traps that produce the markers. Raises `InputError` if they have not been solved."""
        spots = self.editor.require_spots()
        candidates = [self.controller.lab.display.traps, self.result.traps if self.result else None]
        for traps in reversed(candidates) if self.offline_check_box.isChecked() else candidates:
            if traps and traps.requested is spots:
                return traps
        raise InputError("These marks have no hologram yet. Press Show first.")

    def sync_from_panel(self) -> None:
        """Move the markers to the displayed traps."""
        if traps := self.controller.lab.display.traps:
            if not (traps.requested is self.editor.spots is self.editor.state.spots):
                self.editor.record_displayed_spots(traps.requested)
            self._show_result(cast("SpotResult | None", self.controller.lab.display.result))

    def redisplay_traps(self) -> None:
        """Display the traps again with the current sample aberration. A motion in progress applies it by itself."""
        self.result = None
        if (traps := self.controller.lab.display.traps) and not (
            self.live_controller.setpoint or self.offline_check_box.isChecked()
        ):
            self.live_controller.set_setpoint(
                TrapSetpoint(spots=traps.requested, method=self.method_combo.currentText(), glide=True, is_final=True)
            )

    def _update_setpoint(self) -> None:
        self._update_report()
        if (
            self.live_check_box.isChecked()
            and not self.offline_check_box.isChecked()
            and (self.editor.spots or self.controller.lab.display.traps)
        ):
            is_final = not self.editor.canvas.is_dragging
            self.live_controller.set_setpoint(
                TrapSetpoint(
                    spots=self.editor.spots,
                    method=self.method_combo.currentText(),
                    glide=self.glide_check_box.isChecked(),
                    is_final=is_final,
                    dump_xy=self.get_dump_xy(),
                )
            )
        else:
            self.live_controller.cancel_motion()

    def _restore_hologram(self) -> None:
        """Display the hologram that was up in the editor's state, or else follow the markers as after an edit."""
        hologram = self._history.find_hologram(self.editor.state)
        if (
            not (hologram and hologram.traps)
            or self.offline_check_box.isChecked()
            or (self.live_check_box.isChecked() and hologram.traps.requested is not self.editor.spots)
        ):
            self._update_setpoint()
            return
        self.live_controller.set_setpoint(
            TrapSetpoint(
                spots=hologram.traps.requested,
                method=self.method_combo.currentText(),
                glide=self.glide_check_box.isChecked(),
                is_final=True,
                hologram=hologram,
            )
        )

    def _on_history_restored(self, entry: HistoryEntry) -> None:
        if entry.hologram.traps:
            self.sync_from_panel()
            self._show_result(cast("SpotResult | None", entry.hologram.result))

    def _show_saved_traps(self) -> None:
        self._update_report()
        if self.live_check_box.isChecked() and not self.offline_check_box.isChecked() and self.controller.bench:
            self._start_make_job()

    def _on_offline_toggled(self, offline: bool) -> None:
        self.live_controller.cancel_motion()
        self.live_check_box.setEnabled(not offline)
        self.refine_button.setEnabled(not (offline or self.controller.running_job))

    def _on_glide_toggled(self, glide: bool) -> None:
        self.update_live_view()
        if setpoint := self.live_controller.setpoint:
            self.live_controller.set_setpoint(replace(setpoint, glide=glide))

    def _start_make_job(self, feedback: int = 0) -> None:
        spots, method, seed = self.editor.require_spots(), self.method_combo.currentText(), self.seed_box.value()
        offline, saved = self.offline_check_box.isChecked(), self.editor.saved_traps

        def restore_traps(lab: Lab, job: Job) -> "SpotResult":
            assert saved
            try:
                return lab.panel.restore_array(saved, feedback=feedback, offline=offline, job=job)
            except InputError:  # they do not fit this bench, so the next Show must solve
                self.editor.saved_traps = None
                raise

        if saved and saved.requested is spots:
            self.start_solve_job("Restoring the traps", restore_traps)
            return
        self.start_solve_job(
            "Computing the hologram",
            lambda lab, job: lab.spots(spots, method=method, feedback=feedback, offline=offline, seed=seed, job=job),
        )

    def _start_refine_job(self) -> None:
        traps, feedback = self.controller.lab.display.traps, self.correction_count_box.value()
        if traps and traps.requested is self.editor.spots:
            self.start_solve_job(
                "Refining", lambda lab, job: lab.panel.retouch(feedback=feedback, measure=True, job=job)
            )
        else:
            self._start_make_job(feedback)

    def _measure_traps(self) -> None:
        if self.offline_check_box.isChecked():
            raise InputError("Measuring the traps needs the camera. Untick Offline, under Advanced.")
        self.start_solve_job("Measuring the traps", lambda lab, job: lab.panel.measure_traps(job))

    def _export_result(self) -> None:
        export_to_new_directory(self.controller, "traps", partial(_write_result, self._get_result_for_export()))

    def _get_result_for_export(self) -> "SpotResult | None":
        """Return the markers' result, or None if they are displayed but have no result yet."""
        traps = self.require_traps()
        return self.result if self.result and self.result.traps.requested is traps.requested else None

    def _show_result(self, result: "SpotResult | None") -> None:
        self.result = result
        if (traps := self.controller.lab.display.traps) and traps.requested is self.editor.state.spots:
            self._history.save_displayed(self.editor.state)
        if (traps := result.traps if result else traps) and traps.requested is self.editor.spots:
            self.editor.set_solved_traps(traps)
        self._update_report()

    def _find_current_result(self) -> "SpotResult | None":
        """Return the result of the markers, unless another hologram has replaced it on the SLM."""
        content = self.controller.lab.display.get_content()
        result = cast("SpotResult | None", content.result) if content.traps else None
        if self.offline_check_box.isChecked():
            result = self.result
        return result if result and result.traps.requested is self.editor.spots else None

    def _update_report(self) -> None:
        result = self._find_current_result()
        if result is self._described_result:
            return
        self._described_result = result
        self.report_view.setPlainText(_format_report(result) if result else "")
        diagnostics = result.diagnostics if result else None
        self.table_panel.set_diagnostics(diagnostics)
        self.map_panel.set_diagnostics(diagnostics)
        self.power_plot.clear_curves()
        curves = {"predicted": result.predicted_power, "measured": result.measured_power} if result else {}
        for name, power in curves.items():
            if result and power is not None and np.isfinite(power).sum() > 1:
                relative_power = power / result.traps.requested.weight
                self.power_plot.set_curve(
                    name, np.arange(len(power)) + 1, 100 * relative_power / np.nanmean(relative_power)
                )


def _write_result(result: "SpotResult | None", lab: Lab, output_directory: Path, job: Job) -> None:
    lab.save(result or lab.panel.retouch(job=job), output_directory)


def _format_report(result: "SpotResult") -> str:
    spreads = {"measured": result.measured_spread, "predicted": result.predicted_spread}
    spreads_text = ", ".join(f"{value:.2%} {name}" for name, value in spreads.items() if value is not None)
    lines = [
        f"Spread: {spreads_text or 'unknown'}",
        f"{np.nansum(result.predicted_power):.0%} of the light is in the traps",
    ]
    if result.predicted_centre_spread is not None:
        lines.insert(1, f"Spread at the centres: {result.predicted_centre_spread:.1%} predicted")
    if ghost := result.ghost:
        lines.append(f"Brightest ghost: {ghost.strength:.1%} at ({ghost.x:.0f},\u00a0{ghost.y:.0f})")
    return "\n".join([*result.notes, *lines] if not result.reachable else [*lines, *result.notes])
