"""The design editor: its canvas, tools, undo stack and files."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from PyQt6.QtCore import QObject, QSignalBlocker, QTimer, pyqtSignal
from PyQt6.QtWidgets import QButtonGroup, QPushButton

from holo_lab.app.workspace import designs
from holo_lab.app.workspace.designs import DESIGN_SUFFIX, MIN_SHAPE_WIDTH, Design, DesignBeam
from holo_lab.core.errors import HoloLabError, InputError
from holo_lab.core.records import Roi
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.pages.design.beam_controls import BeamControls
from holo_lab.ui.desktop.pages.design.canvas import CanvasTool, DesignCanvas
from holo_lab.ui.desktop.pages.design.undo_stack import ValueUndoStack
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_check_box,
    create_column,
    create_double_spin_box,
    create_form,
    create_group_box,
    create_row,
    create_spin_box,
    wrap_layout,
)

TARGET_FILE_FILTER = "Targets (*.png *.tif *.tiff *.jpg *.jpeg *.bmp *.npy *.txt *.csv *.tsv *.dat);;All files (*)"
_DESIGN_FILE_FILTER = f"Designs (*{DESIGN_SUFFIX})"
_TOOLS: tuple[tuple[CanvasTool, str, str], ...] = (
    ("spot", "S", "Click to add a spot, or drag any shape. Shift-click adds one on top of another"),
    ("line", "L", "Drag from one end to the other"),
    ("ring", "R", "Drag from the centre outwards"),
    ("disc", "D", "A round flat top. Drag from the centre outwards"),
    ("box", "X", "A rectangular flat top. Drag from corner to corner"),
    ("brush", "B", "Draw freehand"),
    ("move", "M", "Drag shapes without adding any. Arrow keys move the selection by 1 px, or 0.1 px with Shift"),
    ("window", "W", "Drag the window to move it, or drag outside it to draw a new one"),
)
"""Each tool with its shortcut and its tooltip."""
AUTOSAVE_DELAY_MS = 2000


class DesignEditor(QObject):
    """Owns the current design, the widgets that edit it, and its autosave file.

    Args:
        page: The page that has the shortcuts.
        controller: The open workspace.
        autosave_stem: The name of the autosave file.
        is_roi_only: Whether designs are confined to the ROI.
    """

    edited = pyqtSignal()

    def __init__(self, page: Page, controller: WorkspaceController, autosave_stem: str, is_roi_only: bool) -> None:
        super().__init__(page)
        self._page, self._controller = page, controller
        self.canvas, self._undo_stack = DesignCanvas(controller), ValueUndoStack(page, self.set_design)
        self._path = designs.get_designs_directory(controller.lab.workspace) / f"design{DESIGN_SUFFIX}"
        self._is_roi_only = is_roi_only
        self._autosave_path = designs.get_autosave_path(controller.lab.workspace, autosave_stem)
        self._autosaved_design: Design | None = None
        self._autosave_timer = QTimer(self)
        self._autosave_timer.setSingleShot(True)
        self._autosave_timer.timeout.connect(self.save_working_copy)

        self.tool_buttons: dict[str, QPushButton] = {}
        button_group = QButtonGroup(self)
        for tool, key, tooltip in _TOOLS:
            if is_roi_only and tool == "window":
                continue
            self.tool_buttons[tool.title()] = button = create_button(
                tool.title(), f"{tooltip} ({key})", partial(self.canvas.set_tool, tool)
            )
            button.setCheckable(True)
            button.setChecked(tool == self.canvas.tool)
            button.setProperty("role", "tool")
            button_group.addButton(button)
            page.add_shortcut(key, button.click)
        self.undo_button, self.redo_button = self._undo_stack.undo_button, self._undo_stack.redo_button
        self.clear_button = create_button("Clear", "Remove all shapes; Undo restores them", self._clear_design, "tool")
        self.toolbar = create_row(
            *self.tool_buttons.values(), None, self.undo_button, self.redo_button, self.clear_button
        )

        self.weight_box = create_spin_box(100, 1, 100, "The selected shape's relative brightness, in percent", "%")
        self.width_box = create_double_spin_box(
            1, MIN_SHAPE_WIDTH, 10, "The selected shape's line width, in widths of the aperture's spot", "× spot", 1
        )
        self.peak_box = create_double_spin_box(
            0, 0, 1e6, "The target's peak, in camera counts. 0 requests the highest possible.", "counts", 0, "maximum"
        )
        self.window_boxes = [
            create_spin_box(0, 0, 20_000, f"The window's {name}, in sensor px") for name in Roi._fields
        ]
        self.roi_button = create_button(
            "Use the ROI",
            "The aperture's methods, which are the quickest, work only there",
            partial(self.set_window, None),
        )
        self.window_controls = create_group_box(
            "Window",
            create_form(
                ("x, y", create_row(*self.window_boxes[:2])),
                ("Size", create_row(*self.window_boxes[2:])),
                ("Exposure", self.canvas.exposure_box),
            ),
            create_row(self.roi_button, self.canvas.whole_sensor_button),
        )
        self.image_button = create_button(
            "Picture…", "Use an image file as the target. A file can also be dropped on this page", self._choose_image
        )
        self.invert_check_box = create_check_box(
            "Invert the picture", "Put the light in its dark parts. A picture with a light background starts inverted."
        )
        self.invert_check_box.clicked.connect(lambda: self._invert_image())
        self.open_button = create_button("Open…", "Open a saved design (Ctrl+O)", self._choose_design)
        self.save_button = create_button("Save…", "Save this design (Ctrl+S)", self._choose_save_path)
        self.beam_controls = BeamControls()
        self._style_widget = wrap_layout(
            create_column(
                create_form(("Peak", self.peak_box), ("Weight, width", create_row(self.weight_box, self.width_box)))
            )
        )
        self.controls = create_group_box(
            "Target",
            create_row(self.image_button, self.open_button, self.save_button),
            self.invert_check_box,
            self.beam_controls,
            self._style_widget,
        )
        self.beam_controls.setVisible(not is_roi_only)
        self.beam_controls.edited.connect(self._set_beam)
        page.add_shortcut("Ctrl+O", self.open_button.click)
        page.add_shortcut("Ctrl+S", self.save_button.click)
        page.add_shortcut("F", self.canvas.fit_window)
        for box in self.window_boxes:
            box.valueChanged.connect(lambda: self.set_window(Roi(*(box.value() for box in self.window_boxes))))
        self.canvas.edited.connect(lambda _: self.edited.emit())
        self.canvas.committed.connect(self._undo_stack.push_change)
        self.canvas.selection_changed.connect(self._update_controls)
        self.weight_box.valueChanged.connect(self._apply_shape_style)
        self.width_box.valueChanged.connect(self._apply_shape_style)
        self.peak_box.valueChanged.connect(self.set_peak)
        self._update_controls()

    @property
    def design(self) -> Design | None:
        """The current design. None until the bench has a calibration."""
        return self.canvas.design

    def set_roi_size(self, roi_px: int | None, simulated: bool) -> None:
        """Resize the design to the calibration's `roi_px`, which is None without a calibration.

        The first design is the autosaved one. Without that it is empty, or an example if the bench is `simulated`.
        """
        design = self.design
        if roi_px is None:
            self.save_working_copy()
            design = None
        elif design:
            design = design.resize_to(roi_px)
        else:
            design = Design.create_example(roi_px) if simulated else Design(roi_px)
            if self._autosave_path.exists():
                try:
                    design = designs.load_design(self._autosave_path, roi_px)
                except HoloLabError as error:
                    self._controller.show_error(error)
            self._autosaved_design = design
        if design is not self.design:
            self._undo_stack.clear()
        self.canvas.set_design(design)

    def set_design(self, design: Design) -> None:
        """Make `design` current without adding an undo step, and schedule an autosave."""
        is_changed = design is not self.design
        self.canvas.set_design(design)
        self._autosave_timer.start(AUTOSAVE_DELAY_MS)
        if is_changed:
            self.edited.emit()

    def set_peak(self, counts: float) -> None:
        """Set the target's peak in camera `counts`. 0 requests the highest possible."""
        if self.design:
            self.commit_design(replace(self.design, peak_counts=counts or None))

    def set_window(self, window: Roi | None) -> None:
        """Move the design to `window` of the sensor. None is the ROI."""
        if design := self.design:
            self.commit_design(
                self.canvas.create_windowed_design(design, window) if window else design.with_window(None)
            )

    def open_path(self, path: Path) -> None:
        """Load a design or an image from `path`. It replaces the shapes, which Undo restores."""
        if not self.design:
            return
        roi_px = self.design.roi_px
        if path.suffix.lower() == DESIGN_SUFFIX:
            self._path = path
            self._controller.submit_to_thread_pool(partial(designs.load_design, path, roi_px), self.commit_design)
        else:
            self._controller.submit_to_thread_pool(
                partial(Design(roi_px, window=self.design.window).with_image, path), self._commit_image
            )

    def save_working_copy(self, blocking: bool = False) -> None:
        """Write the autosave file if the design has changed: on this thread if `blocking`, else in the background."""
        self._autosave_timer.stop()
        if self.design and (self.design is not self._autosaved_design or (blocking and self._undo_stack.count())):
            self._autosaved_design = self.design
            write_design = partial(designs.save_design, self._autosave_path, self.design)
            if blocking:
                write_design()
            else:
                self._controller.submit_to_thread_pool(write_design)

    def commit_design(self, design: Design) -> None:
        """Make `design` current, as one undo step."""
        if self._is_roi_only and design.is_field:
            raise InputError("The paper's networks make only intensities. Open this target on the Shapes page.")
        if self._is_roi_only and design.window:
            design = design.with_window(None)
        if self.design:
            self._undo_stack.push_change(self.design, design.resize_to(self.design.roi_px))

    def _commit_image(self, design: Design) -> None:
        self.commit_design(design)
        if design.is_inverted:
            text = f"{design.name} is dark on light, so its dark parts get the light. Untick Invert to reverse that."
            self._controller.show_message(text)
        elif design.has_light_background:
            text = f"{design.name} is dark on a light background. Invert it to put the light in its dark parts."
            self._controller.show_message(text, ("Invert", self._invert_image))

    def _invert_image(self) -> None:
        if self.design:
            self.invert_check_box.setChecked(self.design.is_inverted)  # A uniform picture raises, and changes nothing.
            self.commit_design(self.design.with_inverted_image())

    def _set_beam(self, beam: DesignBeam | None) -> None:
        if self.design:
            self.commit_design(replace(self.design, beam=beam))

    def _clear_design(self) -> None:
        if self.design:
            self.commit_design(Design(self.design.roi_px, window=self.design.window))

    def _apply_shape_style(self) -> None:
        if shape := self.canvas.selected_shape:
            self.canvas.replace_selected_shape(
                replace(shape, weight=self.weight_box.value() / 100, width=self.width_box.value())
            )

    def _update_controls(self) -> None:
        design, shape = self.design, self.canvas.selected_shape
        for widget in (self.controls, self.window_controls, self.clear_button):
            widget.setEnabled(bool(design))
        beam, is_field = design.beam if design else None, bool(design and design.is_field)
        for button in self.tool_buttons.values():
            button.setEnabled(bool(design) and not is_field)
        self._style_widget.setVisible(not is_field)
        self.invert_check_box.setVisible(bool(design and design.image is not None and not is_field))
        self.invert_check_box.setChecked(bool(design and design.is_inverted))
        self.beam_controls.show_beam(beam, self.canvas.target_window)
        with QSignalBlocker(self.weight_box), QSignalBlocker(self.width_box), QSignalBlocker(self.peak_box):
            self.peak_box.setValue((design.peak_counts or 0) if design else 0)
            self.weight_box.setValue(round(100 * shape.weight) if shape else 100)
            self.width_box.setValue(shape.width if shape else 1)
        self.weight_box.setEnabled(bool(shape))
        self.width_box.setEnabled(bool(shape and shape.kind not in ("disc", "box")))
        self.roi_button.setEnabled(bool(design and design.window and not beam))
        for box, value in zip(self.window_boxes, self.canvas.target_window or (0, 0, 0, 0), strict=True):
            box.setEnabled(not beam)
            with QSignalBlocker(box):
                box.setValue(value)

    def _choose_image(self) -> None:
        dialogs.choose_input_file(self._page, "Choose a target", Path.home(), TARGET_FILE_FILTER, self.open_path)

    def _choose_design(self) -> None:
        dialogs.choose_input_file(self._page, "Open a design", self._path.parent, _DESIGN_FILE_FILTER, self.open_path)

    def _choose_save_path(self) -> None:
        def write_design(path: Path) -> None:
            if design := self.design:
                self._path = path if path.suffix.lower() == DESIGN_SUFFIX else path.with_name(path.name + DESIGN_SUFFIX)
                message = f"Saved {self._path}."
                self._controller.submit_to_thread_pool(
                    partial(designs.save_design, self._path, design), lambda _: self._controller.show_message(message)
                )

        dialogs.choose_output_file(self._page, "Save the design", self._path, _DESIGN_FILE_FILTER, write_design)
