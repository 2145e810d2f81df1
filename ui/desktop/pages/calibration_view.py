"""The view of one aperture calibration."""

from functools import partial

import numpy as np
from PyQt6.QtCore import Qt
from PyQt6.QtWidgets import QGridLayout, QWidget

from holo_lab.app.aperture.calibration_report import list_calibration_rows
from holo_lab.app.workspace.builtin_calibration import is_builtin_calibration
from holo_lab.calibration.common.plots import CalibrationPlot
from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.core.settings import CalibrationThresholds
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.widgets.curve_plot import CurvePlot
from holo_lab.ui.desktop.widgets.factories import (
    create_column,
    create_label,
    create_row,
    set_label,
    wrap_layout,
)
from holo_lab.ui.desktop.widgets.image_view import ImageView
from holo_lab.ui.desktop.widgets.text_table import TextTable

_MAX_IMAGE_COUNT = 4


def show_report_image(view: ImageView, plot: CalibrationPlot, width: int, length_unit: str) -> None:
    """Show the 2-D `plot`, which spans `width` of `length_unit`, in `view`."""
    view.length_unit, view.units_per_pixel = length_unit, width / plot.values.shape[1]
    view.title, view.value_unit = plot.title, plot.unit
    view.show_image(plot.values, plot.signed)


class CalibrationView(QWidget):
    """A calibration's validation result, metrics and plots."""

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__()
        self._controller = controller
        self.heading_label, self.validation_label = create_label(role="strong", wrap=False), create_label()
        self.metrics_table = TextTable(
            ["Quantity", "Value", "Limit"], "A twin is rejected if a value exceeds its limit"
        )
        self.image_views = [ImageView() for _ in range(_MAX_IMAGE_COUNT)]
        self.response_plot = CurvePlot("grey level", "phase (π rad)", legend=False, placeholder="Not measured")
        title = create_label("Phase response", "strong", wrap=False)
        title.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._response_panel = wrap_layout(create_column(title, (self.response_plot, 1)))
        for widget in (self.metrics_table, self._response_panel):
            widget.setFixedWidth(62 * self.fontMetrics().averageCharWidth())
        self._grid = QGridLayout()
        for index, view in enumerate(self.image_views):
            self._grid.addWidget(view, *divmod(index, 2))
        side_column = create_column((self.metrics_table, 3), (self._response_panel, 2))
        self.setLayout(
            create_column(
                create_row(self.heading_label, (self.validation_label, 1)),
                (create_row((self._grid, 1), side_column), 1),
            )
        )
        self._calibration: ApertureCalibration | None = None
        self.update_layout(single_row=False)
        self.hide()

    def update_layout(self, single_row: bool) -> None:
        """Use two rows of images; or only a `single_row` and the table, so that two calibrations fit on the page."""
        self._single_row = single_row
        self._response_panel.setVisible(not single_row)
        for index, view in enumerate(self.image_views):
            view.setVisible(view.values is not None and not (single_row and index >= 2))

    def show_calibration(self, calibration: ApertureCalibration | None) -> None:
        """Show `calibration` once its plots are computed. None hides the view."""
        self.setVisible(bool(calibration))
        if calibration is None or calibration is self._calibration:
            return
        self._calibration, settings = calibration, self._controller.snapshot.settings
        thresholds = settings.calibration if settings else CalibrationThresholds()
        self._controller.submit_to_thread_pool(
            lambda: (list_calibration_rows(calibration, thresholds), calibration.create_plots()),
            partial(self._show_report, calibration),
        )

    def _show_report(
        self, calibration: ApertureCalibration, report: tuple[list[tuple[str, str, str]], list[CalibrationPlot]]
    ) -> None:
        if calibration is not self._calibration:
            return
        rows, plots = report
        self.metrics_table.set_rows(rows)
        self.heading_label.setText(
            "Built-in calibration:" if is_builtin_calibration(calibration) else f"Calibration {calibration.name}:"
        )
        prefix, role = ("Good. ", "good") if calibration.twin else ("", "error")
        set_label(self.validation_label, prefix + calibration.status_text, role)
        images = [plot for plot in plots if plot.values.ndim == 2]
        for view in self.image_views[len(images) :]:
            view.show_image(None)
        for view, plot in zip(self.image_views, images, strict=False):
            encoder, is_camera_image = calibration.geometry.encoder, plot.unit == "counts"
            show_report_image(
                view, plot, *((encoder.roi_px, "px") if is_camera_image else (encoder.aperture.width, "SLM px"))
            )
        self.update_layout(self._single_row)
        self.response_plot.clear_curves()
        for plot in plots:
            if plot.values.ndim == 1:
                self.response_plot.set_curve(plot.title, np.arange(len(plot.values)), plot.values)
