"""The x–z view of the hologram on the SLM."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from PyQt6.QtWidgets import QWidget

from holo_lab.core.records import Roi
from holo_lab.ui.desktop.controller.export import export_to_new_directory
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_check_box,
    create_column,
    create_label,
    create_row,
)
from holo_lab.ui.desktop.widgets.image_legends import format_value
from holo_lab.ui.desktop.widgets.image_view import ImageView

if TYPE_CHECKING:
    from holo_lab.app.whole_panel.fields.z_stack import ZStack

_ASPECT_RATIO = 0.75


class XzImageView(ImageView):
    """A section or a projection of a z-stack. Each plane is repeated over several rows."""

    def __init__(self) -> None:
        super().__init__("", "The light at each depth", "The x–z view: press Predict or Measure")
        self.axis_labels, self.value_unit, self.length_unit = ("x", "z"), "counts", "px"
        self._row_labels: list[str] = []

    def show_stack(self, stack: "ZStack", y: int | None) -> None:
        """Show the sensor row `y` of `stack`, or for None the maximum of all rows. Measured images take precedence."""
        section = stack.get_xz_view(y, measured=stack.measured is not None)
        z, unit = (stack.z_waves, "waves") if stack.z_um is None else (stack.z_um, "µm")
        repeat_count = max(1, round(_ASPECT_RATIO * section.shape[1] / len(section)))
        self._row_labels = [f"{depth:.3g} {unit}" for depth in np.repeat(z, repeat_count)]
        self.origin_xy, self.um_per_unit = (stack.window.x, 0), stack.um_per_px
        caption = f"{'predicted' if stack.measured is None else 'measured'}; z from {z[0]:.3g} to {z[-1]:.3g} {unit}"
        self.show_image(np.repeat(section, repeat_count, axis=0), caption=caption)

    def get_caption(self) -> str:
        """Return the position, the depth and the counts under the pointer."""
        if self.pointer_xy is None or self.values is None:
            return self.caption
        x, row = map(round, self.pointer_xy)
        if not Roi(x, row, 1, 1).is_within(self.values.shape):
            return self.caption
        return f"x {x + self.origin_xy[0]}, z {self._row_labels[row]}: {format_value(self.values[row, x])} counts"


class DepthView(QWidget):
    """Predicts or measures a z-stack, which is discarded as soon as another hologram is on the SLM.

    Args:
        page: The page that contains it.
        get_window: Returns the sensor window to image, or None for that of the hologram's result or traps.
    """

    def __init__(self, page: Page, get_window: Callable[[], Roi | None] = lambda: None) -> None:
        super().__init__()
        self._controller, self._get_window = page.controller, get_window
        self.stack: ZStack | None = None
        self._levels: np.ndarray | None = None
        self.image_view, self.notes_label = XzImageView(), create_label(role="warning")
        self.predict_button = page.create_job_button(
            "Predict", "Propagate the hologram on the SLM through the twin", partial(self._start_job, False)
        )
        self.measure_button = page.create_job_button(
            "Measure", "Add defocus on the SLM, and capture a frame of each plane", self._request_measurement
        )
        self.export_button = create_button("Export…", "Write the z-stack as TIFF", self._export_stack)
        self.export_button.setEnabled(False)
        self.projection_check_box = create_check_box("Maximum along y", "Otherwise, the central row of the window")
        self.projection_check_box.toggled.connect(self._show_stack)
        buttons = create_row(self.predict_button, self.measure_button, self.export_button)
        self.setLayout(create_column(buttons, self.projection_check_box, (self.image_view, 1), self.notes_label))
        self._controller.ticked.connect(self._discard_stale_stack)

    def _request_measurement(self) -> None:
        if self._controller.lab.display.traps:
            text = "Measuring moves the traps through each depth. They may drop whatever they hold."
            dialogs.request_confirmation(self, text, "Measure", partial(self._start_job, True))
        else:
            self._start_job(True)

    def _start_job(self, measure: bool) -> None:
        window = self._get_window()
        self._controller.start_job(
            "Measuring the x–z view" if measure else "Predicting the x–z view",
            lambda lab, job: lab.panel.z_stack(window=window, measure=measure, job=job),
            self._set_stack,
            requires_bench=True,
        )

    def _set_stack(self, stack: "ZStack | None") -> None:
        self.stack, self._levels = stack, self._controller.lab.display.levels
        self.export_button.setEnabled(bool(stack))
        self.notes_label.setText(" ".join(stack.notes) if stack else "")
        if stack and self._controller.lab.display.traps:  # The central row of an array may hold no trap.
            self.projection_check_box.setChecked(True)
        self._show_stack()

    def _show_stack(self) -> None:
        if stack := self.stack:
            central_y = stack.window.y + stack.window.height // 2
            self.image_view.show_stack(stack, None if self.projection_check_box.isChecked() else central_y)
        else:
            self.image_view.show_image(None)

    def _discard_stale_stack(self) -> None:
        if self.stack and not self._controller.lab.display.is_showing(self._levels):
            self._set_stack(None)

    def _export_stack(self) -> None:
        if stack := self.stack:
            export_to_new_directory(
                self._controller, "z-stack", lambda lab, directory, job: lab.panel.save_z_stack(stack, directory)
            )
