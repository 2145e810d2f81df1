"""The trap list editor: its canvas, the selected trap's parameters, the undo stack and files."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PyQt6.QtCore import QObject, QSignalBlocker, QTimer, pyqtSignal
from PyQt6.QtWidgets import QDoubleSpinBox, QGridLayout

from holo_lab.app.lab import Lab
from holo_lab.app.workspace import trap_lists
from holo_lab.app.workspace.designs import get_designs_directory
from holo_lab.core.errors import InputError
from holo_lab.models.whole_panel.spots import MAX_CHARGE, Spots
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.pages.design.editor import AUTOSAVE_DELAY_MS
from holo_lab.ui.desktop.pages.design.undo_stack import ValueUndoStack
from holo_lab.ui.desktop.pages.traps.canvas import TrapCanvas
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_double_spin_box,
    create_group_box,
    create_label,
    create_row,
    set_fixed_step,
    wrap_layout,
)

TABLE_FILE_FILTER = "Tables (*.csv *.tsv *.txt *.dat *.npy);;All files (*)"
SpotsWithWarnings = tuple[Spots, tuple[str, ...]]


def read_spot_list(path: Path, lab: Lab) -> SpotsWithWarnings:
    """Read a table of spots, with the reader's warnings. No device is opened."""
    return lab.panel.read_spots(path, offline=lab.session.connected_bench is None)


def _read_saved_list(path: Path, lab: Lab) -> tuple[SpotsWithWarnings, TrapState | None]:
    loaded = read_spot_list(path, lab)
    return loaded, trap_lists.load_saved_traps(path, loaded[0])


@dataclass(eq=False)
class TrapListState:
    """One state of the undo stack. Two states have the same `spots` if only their holograms differ."""

    spots: Spots | None


class TrapEditor(QObject):
    """Owns the list of requested spots, the widgets that edit it, and its autosave file."""

    edited = pyqtSignal()
    state_restored = pyqtSignal()
    """Emitted by Undo and Redo, instead of `edited`."""
    saved_traps_opened = pyqtSignal()
    """Emitted instead of `edited` when an opened list has its phases, feedback and balancing with it."""

    def __init__(self, page: Page, canvas: TrapCanvas) -> None:
        super().__init__(page)
        self._page, self._controller, self.canvas = page, page.controller, canvas
        self._undo_stack = ValueUndoStack(page, self._set_state)
        self.state = TrapListState(None)
        self._path = get_designs_directory(page.controller.lab.workspace) / "traps.csv"
        self._autosaved_spots: Spots | None = None
        self._autosaved_traps: TrapState | None = None
        self._solved_traps: TrapState | None = None
        self.saved_traps: TrapState | None = None
        """Traps from a file, which Show restores instead of solving."""
        self._has_loaded_autosave = False
        self._autosave_timer = QTimer(self)
        self._autosave_timer.setSingleShot(True)
        self._autosave_timer.timeout.connect(self.save_working_copy)

        self.open_button = create_button(
            "Open…",
            "A CSV with columns x and y, and optionally z, weight and charge (Ctrl+O)",
            self._choose_spot_file,
            "tool",
        )
        self.save_button = create_button(
            "Save…", "Save the traps as a CSV, with their phases and balancing (Ctrl+S)", self._choose_save_path, "tool"
        )
        self.clear_button = create_button(
            "Clear", "Remove all traps; Undo restores them", partial(self.edit_spots, None), "tool"
        )
        self.undo_button, self.redo_button = self._undo_stack.undo_button, self._undo_stack.redo_button
        self.fit_button = create_button("Fit", "Zoom to the traps (F)", canvas.zoom_to_spots, "tool")
        self.select_button = create_button(
            "Select",
            "Drag a box around traps; then drag one to move them, a corner to scale, or the circle to rotate (M)",
            lambda: setattr(canvas, "is_selecting", self.select_button.isChecked()),
            "tool",
        )
        self.select_button.setCheckable(True)
        page.add_shortcut("M", self.select_button.click)
        edit_buttons = page.disable_during_jobs(
            wrap_layout(
                create_row(self.open_button, self.save_button, self.undo_button, self.redo_button, self.clear_button)
            )
        )
        self.toolbar = create_row(edit_buttons, self.select_button, None, self.fit_button, canvas.controls)
        for keys, button in (("Ctrl+O", self.open_button), ("Ctrl+S", self.save_button), ("F", self.fit_button)):
            page.add_shortcut(keys, button.click)

        self.boxes: dict[str, QDoubleSpinBox] = {
            "x": set_fixed_step(create_double_spin_box(0, -1e6, 1e6, "The column on the sensor, in px", "px"), 1),
            "y": set_fixed_step(create_double_spin_box(0, -1e6, 1e6, "The row on the sensor, in px", "px"), 1),
            "z": set_fixed_step(
                create_double_spin_box(0, -1e4, 1e4, "Defocus, in waves at the edge of the panel's circle", "λ"), 0.1
            ),
            "Weight": create_double_spin_box(1, 0.001, 1e6, "The trap's relative power", decimals=3),
            "Charge": set_fixed_step(
                create_double_spin_box(0, -MAX_CHARGE, MAX_CHARGE, "The topological charge; 0 is a plain spot", "", 0),
                1,
            ),
        }
        grid = QGridLayout()
        for index, (name, box) in enumerate(self.boxes.items()):
            grid.addWidget(create_label(name, wrap=False), index % 3, index // 3 * 2)
            grid.addWidget(box, index % 3, index // 3 * 2 + 1)
            box.valueChanged.connect(partial(self._set_selected_value, index))
        self.selection_group = create_group_box("", grid)
        canvas.edited.connect(self.edited)
        canvas.committed.connect(lambda _, spots: self._push_state(spots))
        canvas.selection_changed.connect(self._update_controls)
        page.controller.state_changed.connect(self._update_controls)
        self._update_controls()

    @property
    def spots(self) -> Spots | None:
        """The requested spots, or None if there are none."""
        return self.canvas.spots

    def require_spots(self) -> Spots:
        """Return `spots`. Raises `InputError` if there are none."""
        if not self.spots:
            raise InputError("There are no traps yet. Click the image, place an array, or open a CSV.")
        return self.spots

    def edit_spots(self, spots: Spots | None) -> None:
        """Replace the list, as one undo step."""
        if spots is not self.spots:
            self._push_state(spots)

    def record_displayed_spots(self, spots: Spots) -> None:
        """Set the markers to `spots` that are already displayed. This adds an undo step, but does not emit `edited`."""
        self.canvas.set_spots(spots)
        self._push_state(spots)

    def amend_spots(self, spots: Spots, amended_spots: Spots) -> None:
        """If the markers are still `spots`, replace them within the same undo step. `edited` is not emitted."""
        if self.spots is spots and self.state.spots is spots:
            self.state.spots = amended_spots
            self.canvas.set_spots(amended_spots)

    def set_solved_traps(self, traps: TrapState) -> None:
        """Autosave `traps`, which produce the markers, so that they outlast a restart with their balancing."""
        self._solved_traps, self.saved_traps = traps, None
        self._autosave_timer.start(AUTOSAVE_DELAY_MS)

    def open_path(self, path: Path) -> None:
        """Replace the list with the table at `path`, and keep the traps that were saved with it in `saved_traps`."""

        def on_loaded(loaded: tuple[SpotsWithWarnings, TrapState | None]) -> None:
            (spots, warnings), self.saved_traps = loaded
            if self.saved_traps:
                self.record_displayed_spots(self.saved_traps.requested)
                self.saved_traps_opened.emit()
            else:
                self.edit_spots(spots)
            self.canvas.zoom_to_spots()
            self._controller.show_message(" ".join([f"Read {len(spots):,} traps from {path}.", *warnings]))

        self._controller.start_job("Reading the traps", lambda lab, job: _read_saved_list(path, lab), on_loaded)

    def load_working_copy(self, on_missing: Callable[[], object]) -> None:
        """Once: restore the autosaved markers, which are not sent to the panel, or call `on_missing` if none exist."""

        def on_loaded(loaded: tuple[SpotsWithWarnings, TrapState | None]) -> None:
            (spots, _), traps = loaded
            if not self._undo_stack.count():
                self.saved_traps = self._solved_traps = self._autosaved_traps = traps
                self._autosaved_spots = spots = traps.requested if traps else spots
                self.state = TrapListState(spots)
                self.canvas.set_spots(spots)

        if self._has_loaded_autosave:
            return
        self._has_loaded_autosave = True
        if (path := trap_lists.get_spots_autosave_path(self._controller.lab.workspace)).exists():
            self._controller.submit_to_device_thread(partial(_read_saved_list, path), on_loaded)
        elif not self._undo_stack.count():
            on_missing()

    def save_working_copy(self, blocking: bool = False) -> None:
        """Write the autosave file if the list has changed: on this thread if `blocking`, else in the background."""
        self._autosave_timer.stop()
        spots, traps = self.spots, self._solved_traps
        has_changed = spots is not self._autosaved_spots or traps is not self._autosaved_traps
        if has_changed or (blocking and self._undo_stack.count()):
            self._autosaved_spots, self._autosaved_traps = spots, traps
            write_spots = partial(trap_lists.autosave_spots, self._controller.lab.workspace, spots, traps)
            if blocking:
                write_spots()
            else:
                self._controller.submit_to_thread_pool(write_spots)

    def _push_state(self, spots: Spots | None) -> None:
        previous_state, self.state = self.state, TrapListState(spots)
        self._undo_stack.push_change(previous_state, self.state)

    def _set_state(self, state: TrapListState) -> None:
        is_restored, is_changed = state is not self.state, state.spots is not self.spots
        self.state = state
        self.canvas.set_spots(state.spots)
        self._autosave_timer.start(AUTOSAVE_DELAY_MS)
        if is_restored:
            self.state_restored.emit()
        elif is_changed:
            self.edited.emit()

    def _set_selected_value(self, column: int, value: float) -> None:
        """Set only the changed `column`, because the other spin boxes hold rounded values."""
        table, indices = trap_lists.convert_spots_to_table(self.spots), self.canvas.selected_indices
        if indices.size:
            if column < 2:  # x and y give the centroid, so the selection moves as a whole
                table[indices, column] = table[indices, column] - table[indices, column].mean() + value
            else:
                table[indices, column] = value
            self.canvas.commit_table(table)

    def _update_controls(self) -> None:
        indices, table = self.canvas.selected_indices, trap_lists.convert_spots_to_table(self.spots)
        self.selection_group.setEnabled(bool(indices.size) and not self._controller.running_job)
        if indices.size:
            name = f"Trap {indices[0] + 1}" if indices.size == 1 else f"{indices.size:,} traps"
            title, values = f"{name} of {len(table):,}", table[indices].mean(axis=0)
        else:
            title, values = "No trap is selected", np.array([0, 0, 0, 1, 0])
        self.selection_group.setTitle(title)
        for box, value in zip(self.boxes.values(), values, strict=True):
            with QSignalBlocker(box):
                box.setValue(value)

    def _choose_spot_file(self) -> None:
        dialogs.choose_input_file(
            self._page, "Open a list of traps", self._path.parent, TABLE_FILE_FILTER, self.open_path
        )

    def _choose_save_path(self) -> None:
        spots, controller = self.require_spots(), self._controller

        def write_spots(path: Path) -> None:
            self._path = path
            controller.submit_to_thread_pool(
                partial(trap_lists.save_spots, path, self.spots or spots, controller.lab.display.traps),
                lambda _: controller.show_message(f"Saved {path}."),
            )

        dialogs.choose_output_file(self._page, "Save the traps", self._path, "CSV (*.csv)", write_spots)
