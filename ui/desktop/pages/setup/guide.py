"""The set-up guide: from choosing the devices to the first spot."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from PyQt6.QtWidgets import QWIDGETSIZE_MAX, QListWidget

from holo_lab.app.config.editing import save_settings
from holo_lab.app.hardware.discovery import DeviceInventory, list_devices
from holo_lab.app.lab import Lab
from holo_lab.core.errors import HoloLabError, JobCancelledError
from holo_lab.core.jobs import Job
from holo_lab.core.settings import BenchSettings
from holo_lab.ui.desktop.controller.laser_commands import confirm_laser_on
from holo_lab.ui.desktop.controller.notifications import format_error_for_gui
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.setup.bench_form import BenchForm
from holo_lab.ui.desktop.pages.setup.bench_jobs import start_bench_file_job
from holo_lab.ui.desktop.pages.setup.guide_steps import GUIDE_STEPS, StepOutcome
from holo_lab.ui.desktop.pages.whole_panel.base import WholePanelPage
from holo_lab.ui.desktop.pages.whole_panel.sensor_view import SensorView
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_column,
    create_label,
    create_row,
    create_text_view,
    set_label,
    set_role,
    wrap_layout,
)

_FIRST_STEP_WITH_LIGHT = 2
_WRAPPED_LINE_COUNT = 3
"""The room for long findings to wrap. The camera view gets the rest of the page, and more text scrolls."""


class GuidePage(WholePanelPage):
    """A list of steps, with the selected one's instructions, findings and camera view. Only a button runs a step."""

    page_id = PageId.GUIDE
    hint = "Five steps, from the cables to the first spot."
    needs_calibration = False

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller, SensorView(controller))
        self.outcomes: dict[int, StepOutcome] = {}
        """By step index."""
        self._loaded_settings: BenchSettings | None = None
        self._inventory_text: str | None = None
        self._running_index: int | None = None
        self.step_list = QListWidget()
        self.step_list.addItems(step.title for step in GUIDE_STEPS)
        self.step_list.setSpacing(4)
        self.step_list.setFixedHeight(len(GUIDE_STEPS) * (self.step_list.sizeHintForRow(0) + 8) + 8)
        self.step_list.setCurrentRow(0)
        self.instructions_label, self.status_label = create_label(), create_label()
        self.form, self.findings_view = BenchForm(devices_only=True), create_text_view()
        self.form.load_settings(BenchSettings())
        self.run_button = self.create_job_button("", "Run this step", self._request_step, True)
        self.next_button = create_button("Next", "", self._select_next_step)
        self.search_button = create_button("Find devices", "None is opened", self._find_devices)
        self.laser_button = self.create_job_button("Turn the laser on…", "Asks first", self._request_laser_on)
        self._camera_view = wrap_layout(create_column(create_row(None, self.canvas.controls), (self.canvas, 1)))
        self.set_page_layout(
            create_column(
                self.step_list,
                create_row(self.run_button, self.next_button),
                self.instructions_label,
                self.search_button,
                self.laser_button,
            ),
            create_column(self.form, self.status_label, (self.findings_view, 1), (self._camera_view, 1)),
        )
        self.step_list.currentRowChanged.connect(self._update_widgets)
        self._update_widgets()

    def refresh_state(self) -> None:
        """Follow bench.toml. Other devices make the outcomes so far invalid."""
        super().refresh_state()
        self._running_index = None
        settings, previous = self.controller.snapshot.settings, self._loaded_settings
        if settings and settings != previous:
            self._loaded_settings = settings
            self.form.load_settings(settings)
            if previous and (settings.slm, settings.camera) != (previous.slm, previous.camera):
                self.outcomes.clear()
        self._update_widgets()

    def showEvent(self, event: object) -> None:
        super().showEvent(event)
        if self._inventory_text is None:
            self._find_devices()

    def _find_devices(self) -> None:
        def on_found(devices: DeviceInventory) -> None:
            self._inventory_text = str(devices)
            self.form.set_devices(devices)
            self._update_widgets()

        self._inventory_text = "Searching for devices…"
        self.controller.submit_to_thread_pool(partial(list_devices, None), on_found)
        self._update_widgets()

    def _request_laser_on(self) -> None:
        self.controller.start_connect_job(partial(confirm_laser_on, self.controller, None))

    def _select_next_step(self) -> None:
        if (index := self.step_list.currentRow() + 1) == 1 and self.run_button.isEnabled():
            self._apply_form(partial(self.step_list.setCurrentRow, index))
        elif index < len(GUIDE_STEPS):
            self.step_list.setCurrentRow(index)
        else:
            self.controller.page_requested.emit(PageId.TRAPS)

    def _request_step(self) -> None:
        start_step = partial(self._start_step, self.step_list.currentRow())
        if self.step_list.currentRow() and self._has_unapplied_edits():
            self.step_list.setCurrentRow(0)
            self._set_outcome(0, StepOutcome(False, "", advice="Its changes are not applied yet. Press Apply."))
        elif self.controller.lab.display.traps:
            text = "There are traps on the SLM. This step may take them down, and they drop whatever they hold."
            dialogs.request_confirmation(self, text, "Run the step", start_step)
        else:
            start_step()

    def _start_step(self, index: int) -> None:
        step, controller = GUIDE_STEPS[index], self.controller
        self._set_outcome(index, None)
        if not (run := step.run):
            self._apply_form(lambda: None)
            return

        def run_step(lab: Lab, job: Job) -> StepOutcome:
            try:
                return run(lab, job)
            except JobCancelledError:
                raise
            except HoloLabError as error:
                return StepOutcome(False, format_error_for_gui(error))

        def on_finished(outcome: StepOutcome) -> None:
            self._set_outcome(index, outcome)
            if controller.lab.display.traps and (geometry := controller.snapshot.geometry):
                self.canvas.set_view(geometry.readout.roi.centre_xy, geometry.readout.roi[2:])
            if outcome.question:
                dialogs.request_yes_or_no(
                    self,
                    outcome.question,
                    lambda answer: self._set_outcome(index, replace(outcome, succeeded=answer, question="")),
                )

        def start_job() -> None:
            if not controller.running_job:
                self._running_index = index
            controller.start_job(step.title, run_step, on_finished)
            self._update_widgets()

        controller.confirm_external_drivers(start_job)

    def _has_unapplied_edits(self) -> bool:
        try:
            return self._loaded_settings not in (None, self.form.get_settings())
        except HoloLabError:
            return True

    def _apply_form(self, on_applied: Callable[[], object]) -> None:
        try:
            settings = self.form.get_settings()
        except HoloLabError as error:
            self._set_outcome(0, StepOutcome(False, format_error_for_gui(error)))
            return
        text = f"SLM: {self.form.slm_combo.currentText()}. Camera: {self.form.camera_combo.currentText()}."

        def on_saved() -> None:
            self._set_outcome(0, StepOutcome(True, text))
            on_applied()

        if settings == self.controller.snapshot.settings:
            on_saved()
        else:  # It stays disconnected, because an unidentified screen may be the user's monitor.
            start_bench_file_job(self.controller, partial(save_settings, settings=settings), on_saved)

    def _set_outcome(self, index: int, outcome: StepOutcome | None) -> None:
        self.outcomes.pop(index, None)
        if outcome:
            self.outcomes[index] = outcome
        self._update_widgets()

    def _update_widgets(self) -> None:
        for index, step in enumerate(GUIDE_STEPS):
            outcome, item = self.outcomes.get(index), self.step_list.item(index)
            assert item
            item.setText(
                f"{index + 1}. {step.title}  "
                + ("" if not outcome or outcome.question else "✓" if outcome.succeeded else "✗")
            )
        index, settings = self.step_list.currentRow(), self.controller.snapshot.settings
        step, outcome = GUIDE_STEPS[index], self.outcomes.get(index)
        self.instructions_label.setText(step.instructions)
        self.run_button.setText(step.button_text)
        self.run_button.setEnabled(bool(settings) and not self.controller.running_job)
        self.next_button.setText("Next" if index + 1 < len(GUIDE_STEPS) else "Go to Traps")
        is_done = bool(outcome and outcome.succeeded)
        set_role(self.run_button, "" if is_done else "primary")
        set_role(self.next_button, "primary" if is_done else "")
        for widget in (self.form, self.search_button):
            widget.setHidden(index != 0)
        self._camera_view.setHidden(index < _FIRST_STEP_WITH_LIGHT)
        has_laser = (settings and settings.laser) or self.controller.lab.session.connected_laser
        self.laser_button.setHidden(index < _FIRST_STEP_WITH_LIGHT or not has_laser)
        if not settings:
            set_label(self.status_label, self.controller.calibration_error_text, "error")
        elif index == self._running_index:
            set_label(self.status_label, f"Step {index + 1} is running…", "")
        elif outcome and outcome.question:
            set_label(self.status_label, f"Step {index + 1} waits for your answer.", "")
        elif not outcome:
            set_label(self.status_label, f"Step {index + 1} has no result yet.", "dim")
        elif outcome.succeeded:
            set_label(self.status_label, f"Step {index + 1} is done.", "good")
        else:
            set_label(
                self.status_label, f"Step {index + 1} is not done. {outcome.advice or step.failure_advice}", "error"
            )
        paragraphs = outcome.findings if outcome else "", self._inventory_text if index == 0 else ""
        self.findings_view.setPlainText("\n\n".join(filter(None, paragraphs)))
        text_height = (self.findings_view.blockCount() + _WRAPPED_LINE_COUNT) * self.fontMetrics().lineSpacing()
        self.findings_view.setMaximumHeight(QWIDGETSIZE_MAX if self._camera_view.isHidden() else text_height)
