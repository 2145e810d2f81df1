"""The Calibrate page."""

from collections.abc import Callable
from pathlib import Path

from holo_lab.app.lab import Lab
from holo_lab.app.workspace.builtin_calibration import is_builtin_calibration
from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.ui.desktop.controller.notifications import create_calibration_notification
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.pages.calibration_view import CalibrationView
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.factories import (
    create_column,
    create_group_box,
    create_label,
    create_menu_button,
    create_row,
)
from holo_lab.ui.desktop.widgets.formatting import format_timestamp
from holo_lab.ui.desktop.widgets.stage_list import StageList
from holo_lab.ui.desktop.widgets.text_table import TextTable


class CalibratePage(Page):
    """Calibrates the bench, and compares and restores earlier calibrations."""

    page_id = PageId.CALIBRATE
    hint = "Fits the twin, a model of this bench, to camera frames. The laser must be on, and the beam unblocked."

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller)
        self.start_button = self.create_job_button(
            "Calibrate",
            "The last good calibration stays if this fails",
            lambda: self._calibrate_bench(whole_panel=True),
            True,
        )
        self.refresh_button = self.create_job_button(
            "Quick refresh", "Update the twin from about 20 frames", self._refresh_twin
        )
        self.more_button = self.disable_during_jobs(
            create_menu_button(
                "More",
                [
                    ("Calibrate only the aperture", lambda: self._calibrate_bench(whole_panel=False)),
                    ("Fit to a file of frames…", self._fit_frames_file),
                    ("Export the newest frames…", self._export_frames),
                ],
            )
        )
        self.stage_list = StageList()
        self.history_table = TextTable(["Name", "Created", "State"], multi_select=True, placeholder="None yet")
        self.history_table.setFixedHeight(9 * self.fontMetrics().height())
        self.history_table.setMinimumWidth(45 * self.fontMetrics().averageCharWidth())
        self.restore_button = self.create_job_button(
            "Restore", "Put the selected calibration back in use, as a copy", self._restore_selected
        )
        self.primary_view, self.comparison_view = CalibrationView(controller), CalibrationView(controller)
        self.warning_label = create_label(role="warning")
        self.set_page_layout(
            create_column(
                create_group_box(
                    "Calibration", self.start_button, create_row(self.refresh_button, self.more_button), self.stage_list
                ),
                create_group_box(
                    "History",
                    self.history_table,
                    create_label("Ctrl-click two to compare them.", "dim"),
                    self.restore_button,
                ),
            ),
            create_column(self.warning_label, (self.primary_view, 100), (self.comparison_view, 100), None),
        )
        self.history_table.itemSelectionChanged.connect(self._show_selection)

    def refresh_state(self) -> None:
        """List the calibrations, and mark an unfinished stage as failed."""
        snapshot = self.controller.snapshot
        self.warning_label.setText(self.controller.calibration_error_text)
        self.warning_label.setVisible(bool(snapshot.error))
        self.history_table.set_rows(
            [
                calibration.name,
                "built in" if is_builtin_calibration(calibration) else format_timestamp(calibration.created),
                ", ".join(filter(None, ["in use" * self._is_in_use(calibration), "no twin" * (not calibration.twin)])),
            ]
            for calibration in reversed(self._list_calibrations())
        )
        self.refresh_button.setEnabled(bool(snapshot.calibration))
        self.stage_list.finish_stages(succeeded=False)
        self._show_selection()

    def _is_in_use(self, calibration: ApertureCalibration) -> bool:
        current = self.controller.snapshot.calibration
        return bool(current and current.name == calibration.name)

    def _list_calibrations(self) -> list[ApertureCalibration]:
        stored, current = self.controller.snapshot.calibrations, self.controller.snapshot.calibration
        return [current, *stored] if current and is_builtin_calibration(current) else list(stored)

    def _list_selected(self) -> list[ApertureCalibration]:
        return [
            calibration
            for calibration in reversed(self._list_calibrations())
            if calibration.name in self.history_table.selected_keys
        ]

    def _show_selection(self) -> None:
        first, second, *_ = *self._list_selected(), None, None
        for view, calibration in (
            (self.primary_view, first or self.controller.snapshot.calibration),
            (self.comparison_view, second),
        ):
            view.show_calibration(calibration)
            view.update_layout(single_row=bool(second))
        self.restore_button.setEnabled(
            bool(first and not second and not self._is_in_use(first) and not self.controller.running_job)
        )

    def _start_calibration_job(
        self, title: str, run_job: Callable[[Lab, Job], ApertureCalibration], requires_bench: bool = True
    ) -> None:
        self.stage_list.reset_stages()
        self.controller.start_job(
            title, run_job, self._on_calibrated, on_progress=self.stage_list.update_stage, requires_bench=requires_bench
        )

    def _calibrate_bench(self, whole_panel: bool) -> None:
        self._start_calibration_job("Calibrating", lambda lab, job: lab.calibrate(job, whole_panel))

    def _refresh_twin(self) -> None:
        self._start_calibration_job("Refreshing the twin", lambda lab, job: lab.refresh(job))

    def _fit_frames_file(self) -> None:
        def start_fit(path: Path) -> None:
            self._start_calibration_job(
                "Fitting the twin", lambda lab, job: lab.fit_from_frames(path, job), requires_bench=False
            )

        dialogs.choose_input_file(self, "Choose exported frames", Path.home(), "Frames (*.zip)", start_fit)

    def _export_frames(self) -> None:
        def start_export(path: Path) -> None:
            self.controller.start_job(
                "Exporting",
                lambda lab, job: lab.export_frames(path),
                lambda _: self.controller.show_message(f"Wrote {path}."),
            )

        dialogs.choose_output_file(
            self,
            "Export the frames",
            self.controller.lab.workspace.results / "frames.zip",
            "Frames (*.zip)",
            start_export,
        )

    def _restore_selected(self) -> None:
        name = self._list_selected()[0].name

        def on_success(restored: ApertureCalibration) -> None:
            self.history_table.select_keys(restored.name)
            if self._is_in_use(restored):
                self.controller.show_message(f"Calibration {name} is back in use, as {restored.name}.")
            else:
                self.controller.show_error(
                    InputError(f"Calibration {name} does not fit the settings on the Bench page.")
                )

        self.controller.start_job("Restoring", lambda lab, job: lab.restore_calibration(name), on_success)

    def _on_calibrated(self, calibration: ApertureCalibration) -> None:
        self.stage_list.finish_stages(succeeded=bool(calibration.twin))
        self.controller.post_notification(create_calibration_notification(calibration))
        self.history_table.select_keys(calibration.name)
