"""The Shapes page: computes holograms for a design, and compares the camera image with it."""

import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
from PyQt6.QtWidgets import QTabWidget

from holo_lab.app.hardware.live_view import LiveFrame
from holo_lab.app.holograms.assessment import are_consistent
from holo_lab.app.holograms.methods import AUTO_METHOD, IMAGE_FAMILIES, list_methods
from holo_lab.app.holograms.results import ApertureResult, ImageResult
from holo_lab.app.lab import Lab
from holo_lab.app.workspace.designs import Design, DesignBeam
from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.core.records import Roi
from holo_lab.drivers.bench import Bench
from holo_lab.models.aperture.solver import Target
from holo_lab.models.numerics.resolution import MAX_FEASIBLE_NRMSE
from holo_lab.ui.desktop.controller.display_history import HistoryEntry
from holo_lab.ui.desktop.controller.hologram_history import MAX_HOLOGRAM_COUNT, HologramHistory
from holo_lab.ui.desktop.controller.live_view import LiveViewSettings
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.pages.design.comparison import ComparisonView
from holo_lab.ui.desktop.pages.design.editor import DesignEditor
from holo_lab.ui.desktop.pages.design.hologram_controls import HologramControls
from holo_lab.ui.desktop.pages.whole_panel.depth_view import DepthView
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_column,
    create_label,
    create_row,
    set_label,
    wrap_layout,
)

_FULL_SOLVE_DELAY_S, _FEASIBILITY_CHECK_INTERVAL_S, _REPAINT_INTERVAL_S = 0.15, 0.4, 0.06
_NO_TWIN_MESSAGE = "Live mode needs a twin, and this calibration has none. Choose one of the paper's methods."


class DesignPage(Page):
    """The design editor beside the comparison of target, prediction and measurement."""

    page_id = PageId.DESIGN
    hint = "Draw in the blue window, or drop a picture. Right-click deletes a shape."
    methods: ClassVar[Sequence[str]] = (AUTO_METHOD, *list_methods(*IMAGE_FAMILIES))
    autosave_stem = "last"
    is_roi_only = False

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller)
        self.editor, self.comparison = (
            DesignEditor(self, controller, self.autosave_stem, self.is_roi_only),
            ComparisonView(),
        )
        self.canvas, self.hologram_controls = self.editor.canvas, HologramControls(self, self.editor, self.methods)
        self.solved_design: Design | None = None
        """The design from which the latest result was computed."""
        self._recent_results: deque[ImageResult] = deque(maxlen=8)
        self._calibration: ApertureCalibration | None = None
        self._frame: LiveFrame | None = None
        self._bench: Bench | None = None
        self._history = HologramHistory(controller)
        self._previous_design: Design | None = None
        """The design before the latest edit."""
        self._job_results: deque[tuple[Design, ImageResult]] = deque(maxlen=MAX_HOLOGRAM_COUNT)
        self._target_image: np.ndarray | None = None
        """The target of `solved_design`, if that has no result."""
        self._is_restoring = self._was_displayed = self._had_real_traps = self._has_requested_panel = False
        self._live_view_settings: LiveViewSettings | None = None
        self._is_edit_pending = False
        """Whether the SLM has yet to follow an edit."""
        self._needs_solve = self._was_edited = self._needs_repaint = False
        self._paint_due_s = 0.0
        self._solve_due_s: float | None = None
        """The time at which a warm-started hologram is replaced by a full solve."""
        self._full_solve_start_s = 0.0
        """Set on the device thread, so that moves during a full solve do not request another."""
        self._was_full_solve_reachable = False

        self.feasibility_label = create_label()
        # A fixed height, so that a longer message does not move the canvas during a drag.
        self.feasibility_label.setFixedHeight(3 * self.fontMetrics().lineSpacing() + 4)
        self.use_peak_button = create_button(
            "Use that peak", "Set the peak to one that this shape can reach", self._use_offered_peak
        )
        self.use_window_button = create_button(
            "Use that window", "Move the design to a window that resolves it", self._use_offered_window
        )
        self.state_label = create_label(wrap=False)
        self.state_label.setMinimumWidth(50)
        self.depth_view, self.result_tabs = DepthView(self), QTabWidget()
        self.result_tabs.setDocumentMode(True)
        self.result_tabs.addTab(wrap_layout(create_column(self.state_label, (self.comparison, 1))), "Comparison")
        self.result_tabs.addTab(self.depth_view, "x–z view")
        image_row = create_row((self.canvas, 6), (self.result_tabs, 5))
        self.set_page_layout(
            create_column(self.editor.controls, self.hologram_controls.controls, self.editor.window_controls),
            create_column(
                self.editor.toolbar,
                (image_row, 1),
                create_row((self.feasibility_label, 1), self.use_window_button, self.use_peak_button),
            ),
        )
        self.use_peak_button.hide()
        self.use_window_button.hide()
        self.editor.window_controls.setVisible(not self.is_roi_only)
        self.setAcceptDrops(True)
        controller.display_history.restored.connect(self._on_history_restored)
        self.editor.edited.connect(self._on_design_edited)
        self.hologram_controls.live_check_box.toggled.connect(
            lambda is_checked: self._on_design_edited() if is_checked else None
        )
        self.hologram_controls.latent_changed.connect(self._on_design_edited)
        self.hologram_controls.result_ready.connect(self._on_result_ready)

    def get_live_view_settings(self) -> LiveViewSettings:
        """Request the part of the sensor that the canvas shows."""
        self._live_view_settings = self.canvas.get_live_view_settings()
        return self._live_view_settings

    def refresh_state(self) -> None:
        """Follow changes of the calibration and the connection."""
        snapshot, bench = self.controller.snapshot, self.controller.bench
        geometry = snapshot.geometry
        simulated = bool(geometry and geometry.bench.simulated)
        self.editor.set_roi_size(geometry.encoder.roi_px if geometry else None, simulated)
        self._previous_design = self.editor.design
        if snapshot.calibration is not self._calibration:
            self._calibration, self._needs_solve = snapshot.calibration, True
            self._recent_results.clear()
            self._has_requested_panel = False
            self._set_result(None, None)
        if bench is not self._bench:
            self._bench = bench
            if simulated and bench and bench.is_idle and self.isVisible():  # the simulator starts with the design shown
                self._needs_solve = self._was_edited = True
        if not geometry:
            set_label(self.feasibility_label, self.controller.calibration_error_text, "warning")
        if self.controller.live_view_error or not (geometry and bench):
            self.canvas.placeholder = "" if geometry else "Calibrate first"
            if not ((result := self.hologram_controls.result) and result.measured is not None):
                self.comparison.clear_measurement()
        self.hologram_controls.refresh_state()

    def on_workspace_closing(self) -> None:
        """Autosave the design."""
        self.editor.save_working_copy(blocking=True)

    def hideEvent(self, event: object) -> None:
        # A pending solve runs when the page is next shown, and must not replace what another page has displayed.
        self._needs_solve |= self._solve_due_s is not None
        self._was_edited, self._solve_due_s = False, None

    def on_tick(self) -> None:
        """Start any pending solve, and show the latest result and frame."""
        now_s = time.monotonic()
        if self._solve_due_s and now_s >= self._solve_due_s:
            self._needs_solve = self._was_edited = True
        if self._needs_solve:
            self._request_solve()
        self._update_live_view()
        self._update_display_state()
        self.canvas.update_frame()
        if self._needs_repaint and now_s >= self._paint_due_s:
            self._needs_repaint, self._paint_due_s = False, now_s + _REPAINT_INTERVAL_S
            self._show_result()
        if (frame := self.controller.frame) and frame is not self._frame:
            self._frame = frame
            self._compare_frame(frame)

    def open_path(self, path: Path) -> None:
        """Load a dropped design or image."""
        self.editor.open_path(path)

    def _on_design_edited(self) -> None:
        """Warm-start from the last hologram during a drag, unless that has made a reachable target unreachable."""
        if self._is_restoring or self._exchange_hologram():
            return
        previous_design, design, result = self.solved_design, self.editor.design, self.hologram_controls.result
        is_drag_step = (
            self.canvas.is_dragging
            and previous_design
            and design
            and result
            and len(previous_design.shapes) == len(design.shapes)
        )
        self._needs_solve = self._was_edited = True
        self._request_solve(
            bool(is_drag_step)
            and not (
                self._is_shortfall_unconfirmed
                and time.monotonic() > self._full_solve_start_s + _FEASIBILITY_CHECK_INTERVAL_S
            )
        )

    def _exchange_hologram(self) -> bool:
        """Save a displayed hologram that a live solve cannot reproduce, and restore the current design's, if any.

        Returns whether one is being restored, as after Undo.
        """
        display, design, previous_design = self.controller.lab.display, self.editor.design, self._previous_design
        self._previous_design = design
        if design is previous_design or self.controller.running_job or not self.hologram_controls.is_live_enabled:
            return False
        if (display.f is None or self._find_job_design(display.result)) and not self._is_edit_pending:
            self._history.save_displayed(previous_design)
        self._is_edit_pending = True
        if not (hologram := self._history.find_hologram(design)):
            return False

        def on_restored(result: object) -> None:
            is_for_design = isinstance(result, ImageResult) and self._find_job_design(result) is design
            self._set_result(design, cast(ImageResult, result) if is_for_design else None)

        self._needs_solve = self._was_edited = False
        self._solve_due_s = None
        self.controller.submit_coalesced(self, hologram.restore_hologram, on_restored)
        return True

    def _find_job_design(self, result: object) -> Design | None:
        return next((design for design, job_result in self._job_results if job_result is result), None)

    def _on_history_restored(self, entry: HistoryEntry) -> None:
        """Show the design and the result of `entry`, if this page computed it."""
        self._solve_due_s, self._was_edited = None, False
        page, design = entry.source if isinstance(entry.source, tuple) else (None, None)
        if page is self and isinstance(design, Design) and isinstance(result := entry.hologram.result, ImageResult):
            self._is_restoring = True
            self.editor.commit_design(design)
            self._is_restoring, self._previous_design = False, self.editor.design
            self._on_result_ready(design, result)

    def _update_live_view(self) -> None:
        """Follow the canvas. The whole panel's twin is slow to load, and the ROI alone needs it only for the scale."""
        controller, previous_settings = self.controller, self._live_view_settings
        if (live_view_settings := self.get_live_view_settings()) != previous_settings:
            controller.set_live_view(live_view_settings)
        settings = controller.snapshot.settings
        has_scale = settings and (settings.sample.um_per_px or settings.sample.focal_length_mm)
        if self._calibration and not self._has_requested_panel and (has_scale or not self.canvas.shows_only_roi):
            self._has_requested_panel = True
            controller.submit_to_device_thread(lambda lab: lab.panel.read_snapshot(), self.canvas.set_panel)

    def _update_display_state(self) -> None:
        """State whether the comparison describes the hologram on the SLM."""
        result = self.hologram_controls.result
        is_displayed = bool(result and self._is_displayed(result))
        if is_displayed != self._was_displayed:
            self._was_displayed, self._needs_repaint = is_displayed, True
        if (has_real_traps := self.hologram_controls.has_real_traps) != self._had_real_traps:
            self._had_real_traps = has_real_traps
            self.hologram_controls.refresh_state()
        if is_displayed:
            set_label(self.state_label, "This hologram is on the SLM.", "dim")
        elif self.controller.running_job or (self._target_image is None and not result):
            set_label(self.state_label, "", "dim")
        elif has_real_traps:
            set_label(self.state_label, "Traps are on the SLM. Show replaces them.", "warning")
        else:
            set_label(self.state_label, "This target is not on the SLM. Press Show.", "warning")

    @property
    def _is_shortfall_unconfirmed(self) -> bool:
        result = self.hologram_controls.result
        return bool(self._was_full_solve_reachable and result and result.shortfall)

    def _request_solve(self, warm_start: bool = False) -> None:
        """Solve for the current design.

        The SLM changes only after an edit. With live mode off, the solve runs offline, to report feasibility.
        """
        design, calibration = self.editor.design, self._calibration
        if self.controller.running_job or not (design and calibration):
            return
        is_live = self.hologram_controls.is_live and self._was_edited
        self._needs_solve = self._was_edited = False
        self._solve_due_s = time.monotonic() + _FULL_SOLVE_DELAY_S if warm_start and is_live else None
        solve_target = self.hologram_controls.create_live_solver(is_live, warm_start)

        has_live_solver = self.hologram_controls.has_live_solver

        def compute_result(lab: Lab) -> ImageResult | None:
            if not has_live_solver:
                return None
            if (target := design.render_target(calibration.geometry.encoder.spot_px)) is None:
                if is_live:
                    lab.idle()
                return None
            if not warm_start:
                self._full_solve_start_s = time.monotonic()
            return solve_target(lab, target)

        def on_error(error: Exception) -> None:
            self._set_result(design, None)
            self.controller.show_error(error)

        self.controller.submit_coalesced(
            self, compute_result, partial(self._set_result, design, is_warm_start=warm_start and is_live), on_error
        )

    def _set_result(self, design: Design | None, result: ImageResult | None, is_warm_start: bool = False) -> None:
        self.solved_design, self._needs_repaint, self._is_edit_pending = design, True, False
        if not is_warm_start:
            self._was_full_solve_reachable = bool(result and result.reachable)
        self.hologram_controls.set_result(result)
        self._target_image = None
        if design and design.beam:
            self._request_beam_preview(design, design.beam)
        if design and result:
            self._recent_results.append(result)
            self.controller.display_history.label_hologram(result.levels, design.name, (self, design))
        elif design and self._calibration and not design.beam:
            self._request_target_image(design, self._calibration.geometry.encoder.spot_px)

    def _request_beam_preview(self, design: Design, beam: DesignBeam) -> None:
        def create_preview(lab: Lab) -> tuple[np.ndarray, Roi, dict[str, float]]:
            parameters: dict[str, Any] = lab.panel.get_beam_parameters(beam.kind, beam.parameters)
            return *lab.panel.create_beam_target(beam.kind, np.array(beam.center_xy), parameters), parameters

        def on_created(preview: tuple[np.ndarray, Roi, dict[str, float]]) -> None:
            if design is self.editor.design:
                self._target_image, window, parameters = preview
                self._needs_repaint = True
                self.canvas.set_beam_window(window)
                self.editor.beam_controls.show_parameters(parameters)

        self.controller.submit_to_device_thread(create_preview, on_created)

    def _request_target_image(self, design: Design, spot_px: float) -> None:
        def on_rendered(target: Target | None) -> None:
            if design is self.solved_design:
                self._target_image, self._needs_repaint = target.image if target else None, True

        self.controller.submit_coalesced((self, "target"), lambda lab: design.render_target(spot_px), on_rendered)

    def _on_result_ready(self, design: Design, result: ImageResult) -> None:
        self._needs_solve = self._was_edited = design is not self.editor.design
        self._solve_due_s = None
        self._job_results.append((design, result))
        if self.controller.lab.display.is_showing(result.levels):
            self._history.save_displayed(design)
        self._set_result(design, result)

    def _show_result(self) -> None:
        result, calibration = self.hologram_controls.result, self._calibration
        shortfall = result.shortfall if result and not self._is_shortfall_unconfirmed else None
        self.use_peak_button.setVisible(bool(shortfall and shortfall.is_peak_achievable))
        self.use_window_button.setVisible(bool(shortfall and shortfall.offered_window and not self.is_roi_only))
        self.comparison.set_geometry(result.window if result else self.canvas.target_window, self.canvas.um_per_unit)
        if result and calibration:
            self.comparison.show_result(result)
            if not self._is_displayed(result):
                self.comparison.clear_measurement()
            elif result.measured is not None:
                self.comparison.show_measurement(
                    result, result.measured, calibration.geometry.readout, may_clip=isinstance(result, ApertureResult)
                )
            # A warm start may miss a target that a full solve meets, so its shortfall is shown only once confirmed.
            verdict = "" if self._is_shortfall_unconfirmed else result.verdict
            if (
                shortfall
                and result.method == "fast"
                and self.hologram_controls.method_combo.currentText() == AUTO_METHOD
            ):
                verdict += " This preview uses only the aperture; Show also considers the whole SLM."
            elif result.method == "free" and not self._find_job_design(result):
                verdict += " This is a quick preview; Show computes the best hologram."
            if (efficiency := getattr(result, "efficiency", None)) is not None:
                verdict += f" {efficiency:.0%} of the light is in the window."
            set_label(self.feasibility_label, verdict, "good" if result.is_good else "warning", verdict)
        elif calibration:
            self.comparison.show_target(self._target_image)
            set_label(self.feasibility_label, "" if calibration.twin else _NO_TWIN_MESSAGE, "warning")
        else:
            self.comparison.show_target(None)

    def _is_displayed(self, result: ImageResult) -> bool:
        """Return whether `result` is on the SLM, or was until a later edit replaced it."""
        bench, is_outdated = self.controller.bench, self.solved_design is not self.editor.design
        return bool(
            bench
            and (
                self.controller.lab.display.is_showing(result.levels)
                or (is_outdated and self.hologram_controls.is_live)
            )
        )

    def _compare_frame(self, frame: LiveFrame) -> None:
        geometry, result = self.controller.snapshot.geometry, self.hologram_controls.result
        if not (self.controller.bench and geometry and isinstance(result, ApertureResult)):
            return
        readout = geometry.readout
        if frame.exposure_s not in (None, readout.exposure_s) or (image := frame.convert_to_counts(readout)) is None:
            return
        if self.controller.running_job or result.measured is not None:
            return
        if not self._is_displayed(result):
            self.comparison.clear_measurement()
        elif frame_result := next(
            (recent for recent in self._recent_results if recent.levels is frame.displayed_levels), None
        ):
            self.comparison.show_measurement(frame_result, image, readout)
            if frame_result is result and result.is_good:
                self._show_live_verdict(result)
        elif frame.displayed_levels is None:
            self.comparison.clear_measurement(image)

    def _show_live_verdict(self, result: ImageResult) -> None:
        """Withdraw the twin's verdict on `result` while the live frames contradict it."""
        predicted, measured = result.predicted_nrmse or 0.0, self.comparison.measured_nrmse or 0.0
        if measured <= max(predicted, MAX_FEASIBLE_NRMSE) or are_consistent(predicted, measured):
            set_label(self.feasibility_label, result.verdict, "good", result.verdict)
        else:
            text = f"The camera shows an NRMSE of {measured:.2f}, against {predicted:.2f} predicted by the twin."
            set_label(self.feasibility_label, text, "warning", text)

    def _use_offered_peak(self) -> None:
        if (result := self.hologram_controls.result) and result.shortfall:
            self.editor.set_peak(round(result.shortfall.offered_peak))

    def _use_offered_window(self) -> None:
        if (result := self.hologram_controls.result) and result.shortfall:
            self.editor.set_window(result.shortfall.offered_window)
