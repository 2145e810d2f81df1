"""The Whole panel tab of Set up."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from holo_lab.app.lab import Lab
from holo_lab.app.whole_panel.calibration_report import WholePanelReport, create_whole_panel_report
from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.calibration.whole_panel.records import PanelCalibration
from holo_lab.core.errors import HoloLabError
from holo_lab.core.jobs import Job
from holo_lab.ui.desktop.controller.notifications import create_calibration_notification, format_error_for_gui
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.pages.calibration_view import show_report_image
from holo_lab.ui.desktop.pages.whole_panel.patterns import PHASE_FILE_FILTER
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.factories import (
    create_check_box,
    create_column,
    create_group_box,
    create_label,
    create_row,
    create_text_view,
    set_role,
)
from holo_lab.ui.desktop.widgets.formatting import format_timestamp
from holo_lab.ui.desktop.widgets.image_view import ImageView
from holo_lab.ui.desktop.widgets.stage_list import StageList
from holo_lab.ui.desktop.widgets.text_table import TextTable


class WavefrontPage(Page):
    """Runs the whole-panel calibration, shows its report, and imports and exports corrections."""

    page_id = PageId.WAVEFRONT
    hint = "Extends the twin to every lit pixel and the whole sensor, for traps and shapes."

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller)
        self.report: WholePanelReport | None = None
        self.start_button = self.create_job_button(
            "Calibrate the whole panel",
            "It displays probe patterns, which replace any traps",
            self._start_calibration_job,
            True,
        )
        self.stage_list = StageList()
        self.export_button = self.create_job_button(
            "Export the wavefront…", "The correction, as an image whose levels span 2π", self._choose_export_path
        )
        self.import_wavefront_button = self.create_job_button(
            "Import a wavefront…", "In the form that Export writes", self._choose_wavefront_file
        )
        self.import_lut_button = self.create_job_button(
            "Import a look-up table…", "The panel's phase response, as text", self._choose_lut_file
        )
        self.verify_check_box = create_check_box(
            "Keep an import only if it is better", "Test spots are measured on the camera", True
        )
        self.validation_label, self.notes_view = create_label(), create_text_view()
        self.metrics_table = TextTable(["Quantity", "Value", "Limit"])
        self.image_views = [ImageView(), ImageView(), ImageView()]
        self.zernike_table = TextTable(
            ["Zernike term", "rad rms"], "Over the lit part of the inscribed circle, largest first, from 0.005"
        )
        self.set_page_layout(
            create_column(
                create_group_box("Calibration", self.start_button, self.stage_list),
                create_group_box(
                    "A lab's own files",
                    self.export_button,
                    self.import_wavefront_button,
                    self.import_lut_button,
                    self.verify_check_box,
                ),
            ),
            create_column(
                self.validation_label,
                (create_row(*self.image_views), 1),
                (create_row((self.metrics_table, 5), (self.zernike_table, 3), (self.notes_view, 3)), 1),
            ),
        )

    def refresh_state(self) -> None:
        """Reload the report on the device thread, if this page is visible."""
        self.stage_list.finish_stages(succeeded=False)
        if self.isVisible():
            self.controller.submit_to_device_thread(
                lambda lab: create_whole_panel_report(lab.panel), self._show_report, self._on_report_error
            )

    def showEvent(self, event: object) -> None:
        if not self.controller.running_job:
            self.refresh_state()

    def _show_report(self, report: WholePanelReport) -> None:
        self.report = report
        if report.created:
            self.validation_label.setText(f"The whole panel is calibrated: {format_timestamp(report.created)}.")
        else:
            self.validation_label.setText("Only the aperture is calibrated. These values are extrapolated from it.")
        set_role(self.validation_label, "good" if report.created else "warning")
        self.metrics_table.set_rows(report.rows)
        self.notes_view.setPlainText("\n".join(report.notes))
        sorted_terms = sorted(report.zernike_rad.items(), key=lambda term: -abs(term[1]))
        self.zernike_table.set_rows(
            [name, f"{coefficient_rad:+.2f}"] for name, coefficient_rad in sorted_terms if abs(coefficient_rad) >= 0.005
        )
        geometry = self.controller.snapshot.geometry
        panel_span = (geometry.bench.panel_shape[1], "SLM px") if geometry else (1, "")
        spans = panel_span, panel_span, (geometry.bench.sensor_shape[1], "px") if geometry else (1, "")
        for view, plot, span in zip(self.image_views, report.plots, spans, strict=True):
            show_report_image(view, plot, *span)

    def _on_report_error(self, error: Exception) -> None:
        if not isinstance(error, HoloLabError):
            self.controller.show_error(error)
        self.report = None
        uncalibrated_text = "Nothing is calibrated yet. The button calibrates the aperture first."
        self.validation_label.setText(
            format_error_for_gui(error) if self.controller.snapshot.calibration else uncalibrated_text
        )
        set_role(self.validation_label, "warning")
        self.notes_view.clear()
        self.metrics_table.set_rows([])
        self.zernike_table.set_rows([])
        for view in self.image_views:
            view.show_image(None)

    def _start_calibration_job(self) -> None:
        current_calibration = self.controller.snapshot.calibration

        def run_calibration(lab: Lab, job: Job) -> ApertureCalibration | None:
            if current_calibration:
                lab.panel.calibrate(job)
                return None
            return lab.calibrate(job, whole_panel=True)

        def on_finished(new_calibration: ApertureCalibration | None) -> None:
            self.stage_list.finish_stages(succeeded := not new_calibration or bool(new_calibration.twin))
            if new_calibration and not succeeded:
                self.controller.post_notification(create_calibration_notification(new_calibration))
            else:
                self.controller.show_message(
                    "The whole panel is calibrated.",
                    ("Go to Traps", partial(self.controller.page_requested.emit, PageId.TRAPS)),
                )

        self.stage_list.reset_stages()
        self.controller.start_job(
            "Calibrating the whole panel",
            run_calibration,
            on_finished,
            on_progress=self.stage_list.update_stage,
            requires_bench=True,
        )

    def _choose_export_path(self) -> None:
        controller = self.controller

        def start_export_job(path: Path) -> None:
            controller.start_job(
                "Exporting",
                lambda lab, job: lab.panel.export_wavefront(path),
                lambda _: controller.show_message(f"Wrote {path}."),
            )

        dialogs.choose_output_file(
            self,
            "Export the wavefront",
            controller.lab.workspace.results / "wavefront.png",
            PHASE_FILE_FILTER,
            start_export_job,
        )

    def _choose_wavefront_file(self) -> None:
        self._choose_import_file(
            "Choose a wavefront correction", PHASE_FILE_FILTER, self.controller.lab.panel.import_wavefront
        )

    def _choose_lut_file(self) -> None:
        self._choose_import_file("Choose a look-up table", "All files (*)", self.controller.lab.panel.import_lut)

    def _choose_import_file(
        self, title: str, file_filter: str, import_file: Callable[[Path, bool], PanelCalibration]
    ) -> None:
        def start_import_job(path: Path) -> None:
            verify = self.verify_check_box.isChecked()
            self.controller.start_job(
                "Importing",
                lambda lab, job: import_file(path, not verify),
                lambda record: self.controller.show_message(" ".join(record.notes)),
                requires_bench=verify,
            )

        dialogs.choose_input_file(self, title, Path.home(), file_filter, start_import_job)
