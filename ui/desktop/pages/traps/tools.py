"""The Traps page's tabs: arrays, moving, balancing, and the sample's offsets."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from PyQt6.QtWidgets import QCheckBox, QPlainTextEdit, QWidget

from holo_lab.app.config.editing import save_sample_zernike_terms
from holo_lab.app.lab import Lab
from holo_lab.app.whole_panel.motion.trajectory import DEFAULT_RATE_HZ
from holo_lab.app.workspace import trap_lists
from holo_lab.core.errors import HoloLabError, InputError
from holo_lab.core.jobs import Job
from holo_lab.models.whole_panel.spots import MAX_SPOT_COUNT, Spots
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.ui.desktop.controller.export import export_to_new_directory
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.traps.editor import TABLE_FILE_FILTER, TrapEditor, read_spot_list
from holo_lab.ui.desktop.pages.whole_panel.zernike_editor import ZernikeEditor
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.factories import (
    LayoutItem,
    create_button,
    create_check_box,
    create_column,
    create_combo_box,
    create_double_spin_box,
    create_form,
    create_label,
    create_menu_button,
    create_row,
    create_spin_box,
    set_fixed_step,
    set_tooltip,
)

if TYPE_CHECKING:
    from holo_lab.app.whole_panel.motion.playback import PlaybackResult
    from holo_lab.app.whole_panel.spot_result import SpotResult

_logger = logging.getLogger(__name__)


class TrapToolHost(Protocol):
    """The members of the Traps page that its tools use."""

    controller: WorkspaceController
    editor: TrapEditor
    offline_check_box: QCheckBox
    result: "SpotResult | None"

    def start_solve_job(
        self, title: str, solve: Callable[[Lab, Job], "SpotResult"], on_finished: Callable[[], object]
    ) -> None:
        """Run `solve` as a job, show its result, and call `on_finished`."""

    def get_dump_xy(self) -> tuple[float, float] | None:
        """Return the position for the spare light, in sensor pixels, if the user has given one."""

    def require_traps(self) -> TrapState:
        """Return the traps that produce the markers. Raises `InputError` if they have not been solved."""

    def sync_from_panel(self) -> None:
        """Move the markers to the displayed traps."""

    def redisplay_traps(self) -> None:
        """Display the traps again, with the current sample aberration."""


class TrapTool(QWidget):
    """The base class of the tabs beside the trap canvas."""

    title = ""

    def __init__(self, page: TrapToolHost) -> None:
        super().__init__()
        self._page, self._controller, self._editor = page, page.controller, page.editor

    def set_contents(self, *items: LayoutItem) -> None:
        """Lay out `items` in a column, from the top."""
        layout = create_column(*items, None)
        layout.setContentsMargins(9, 9, 9, 6)
        self.setLayout(layout)

    def list_recording_notes(self, playback: "PlaybackResult | None") -> list[str]:
        """Return a remedy if `playback` had late steps during a recording."""
        is_affected = playback and playback.late and self._controller.live_view.recorder
        return (
            ["A recorded frame delays a step if it outlasts one: shorten its exposure, or its area."]
            if is_affected
            else []
        )


class ArrayTool(TrapTool):
    """Replaces the markers with a square, hexagonal or ring array."""

    title = "Array"

    def __init__(self, page: TrapToolHost) -> None:
        super().__init__(page)
        self.kind_combo = create_combo_box(("square", "hexagonal", "ring"), "The arrangement")
        self.column_count_box, self.row_count_box = (
            create_spin_box(5, 1, MAX_SPOT_COUNT, f"The number of {name}") for name in ("columns", "rows")
        )
        self.trap_count_box = create_spin_box(12, 1, MAX_SPOT_COUNT, "The number of traps")
        self.pitch_box = create_double_spin_box(25, 0.01, 1e5, "The distance between neighbours, in sensor px", "px")
        self.radius_box = create_double_spin_box(50, 0.01, 1e5, "The ring's radius, in sensor px", "px")
        self.angle_box = set_fixed_step(
            create_double_spin_box(0, -360, 360, "The array's rotation, in degrees", "°", 1), 5
        )
        self.center_boxes = [
            set_fixed_step(create_double_spin_box(0, -1e6, 1e6, f"The centre's {name}, in sensor px", decimals=1), 1)
            for name in "xy"
        ]
        self.create_array_button = create_button(
            "Place the array", "Replace the marks with the array; Undo restores them", self._create_array
        )
        self._size_row = create_row(self.column_count_box, self.row_count_box)
        self._form = create_form(
            ("Kind", self.kind_combo),
            ("Columns, rows", self._size_row),
            ("Traps", self.trap_count_box),
            ("Pitch", self.pitch_box),
            ("Radius", self.radius_box),
            ("Centre x, y", create_row(*self.center_boxes)),
            ("Angle", self.angle_box),
        )
        self.set_contents(self._form, self.create_array_button)
        self.kind_combo.currentTextChanged.connect(self._update_visible_rows)
        self._update_visible_rows()

    def _update_visible_rows(self) -> None:
        is_ring = self.kind_combo.currentText() == "ring"
        self._form.setRowVisible(self._size_row, not is_ring)
        for box in (self.trap_count_box, self.radius_box, self.pitch_box):
            self._form.setRowVisible(box, is_ring != (box is self.pitch_box))

    def _create_array(self) -> None:
        kind, placement = (
            self.kind_combo.currentText(),
            ([box.value() for box in self.center_boxes], self.angle_box.value()),
        )
        if kind == "ring":
            spots = Spots.ring(self.trap_count_box.value(), self.radius_box.value(), *placement)
        else:
            create_grid = Spots.square if kind == "square" else Spots.hexagonal
            spots = create_grid(
                self.column_count_box.value(), self.row_count_box.value(), self.pitch_box.value(), *placement
            )
        self._editor.edit_spots(spots)
        self._editor.canvas.zoom_to_spots()


class MoveTool(TrapTool):
    """Moves the displayed traps along a trajectory, or exports its steps."""

    title = "Move"

    def __init__(self, page: TrapToolHost) -> None:
        super().__init__(page)
        self.rate_box = create_double_spin_box(DEFAULT_RATE_HZ, 0.01, 10_000, "Holograms per second", "Hz")
        self.step_count_box = create_spin_box(
            0, 0, 100_000, "The number of holograms in the trajectory", special_value_text="fewest that dim no trap"
        )
        self.match_check_box = create_check_box(
            "Pair by distance", "Otherwise traps and destinations are paired by index"
        )
        self.stream_check_box = create_check_box(
            "Compute while playing", "Starts at once and needs no memory, but may run late"
        )
        self.move_button = create_button(
            "To the marks", "Move the traps on the SLM to the marks", self._move_to_markers
        )
        entries = [
            ("To the positions in a CSV…", self._choose_destination_file),
            ("Export the steps to the marks…", self._export_steps),
        ]
        self.more_button = create_menu_button("More", entries)
        self.set_contents(
            create_label("Untick Live, and drag the marks to the destinations.", "dim"),
            create_form(("Rate", self.rate_box), ("Steps", self.step_count_box)),
            self.match_check_box,
            self.stream_check_box,
            create_row(self.move_button, self.more_button),
        )

    def _move_to_markers(self) -> None:
        self._start_move_job(self._editor.require_spots())

    def _choose_destination_file(self) -> None:
        def start_read_job(path: Path) -> None:
            self._controller.start_job(
                "Reading the destinations", lambda lab, job: read_spot_list(path, lab)[0], self._start_move_job
            )

        dialogs.choose_input_file(self, "Choose the destinations", Path.home(), TABLE_FILE_FILTER, start_read_job)

    def _get_trajectory_options(self) -> tuple[float, int | None, bool]:
        """Return `rate_hz`, the step count (None for automatic), and whether to pair by distance."""
        return self.rate_box.value(), self.step_count_box.value() or None, self.match_check_box.isChecked()

    def _start_move_job(self, destination: Spots) -> None:
        options, is_streamed = self._get_trajectory_options(), self.stream_check_box.isChecked()

        def play_trajectory(lab: Lab, job: Job) -> tuple["PlaybackResult", tuple[str, ...]]:
            trajectory = lab.panel.plan_trajectory(destination, *options)
            return lab.panel.play_steps(
                trajectory.iter_steps() if is_streamed else trajectory.precompute_steps(job), options[0], job
            ), trajectory.notes

        def on_finished(playback_and_notes: tuple["PlaybackResult", tuple[str, ...]]) -> None:
            self._page.sync_from_panel()
            playback, notes = playback_and_notes
            self._controller.show_message(" ".join([playback.summary(), *notes, *self.list_recording_notes(playback)]))

        self._controller.start_job(
            "Moving the traps", play_trajectory, on_finished, allows_recording=True, step_rate_hz=options[0]
        )

    def _export_steps(self) -> None:
        destination, options, result = self._editor.require_spots(), self._get_trajectory_options(), self._page.result

        def write_steps(lab: Lab, output_directory: Path, job: Job) -> None:
            start = None if lab.display.traps else result
            steps = lab.panel.plan_trajectory(destination, *options, start).precompute_steps(job)
            initial_levels = start.levels if start else lab.display.levels
            assert initial_levels is not None
            lab.panel.save_steps([initial_levels, *(step.levels for step in steps)], output_directory, options[0], job)

        export_to_new_directory(self._controller, "path", write_steps)


class BalanceTool(TrapTool):
    """Adjusts the traps' powers to equalize a quantity measured at each trap."""

    title = "Balance"

    def __init__(self, page: TrapToolHost) -> None:
        super().__init__(page)
        self.values_edit = set_tooltip(
            QPlainTextEdit(), "A stiffness, a light shift, or any other number. nan skips a trap."
        )
        self.values_edit.setPlaceholderText("Paste a number that you measured at each trap, in the traps' order.")
        self.values_edit.setFixedHeight(5 * self.fontMetrics().height())
        self.exponent_box = set_fixed_step(
            create_double_spin_box(
                1, -10, 10, "The values are proportional to power to this exponent: 0.5 for a trap frequency"
            ),
            0.5,
        )
        self.gain_box = set_fixed_step(
            create_double_spin_box(0.8, 0.01, 1, "The fraction of the error that one iteration corrects"), 0.1
        )
        self.balance_button = create_button(
            "Balance",
            "Equalize the values. The trap phases are kept, and no frame is captured.",
            self._balance_typed_values,
        )
        entries: list[tuple[str, Callable[[], object]]] = [
            ("Numbers from a file…", partial(self._choose_values_file, None)),
            ("For exported traps…", self._choose_result_directory),
        ]
        self.more_button = create_menu_button("More", entries)
        self.set_contents(
            self.values_edit,
            create_form(("Exponent", self.exponent_box), ("Gain", self.gain_box)),
            create_row(self.balance_button, self.more_button),
        )

    def _balance_typed_values(self) -> None:
        if not (text := self.values_edit.toPlainText().strip()):
            raise InputError("Type or paste one number for each trap first.")
        self._start_balance_job(lambda lab: trap_lists.save_typed_values(lab.workspace, text), None)

    def _choose_values_file(self, result_directory: Path | None) -> None:
        def on_selected(path: Path) -> None:
            self._start_balance_job(lambda lab: path, result_directory)

        dialogs.choose_input_file(self, "Choose the measured numbers", Path.home(), TABLE_FILE_FILTER, on_selected)

    def _choose_result_directory(self) -> None:
        results = self._controller.lab.workspace.results
        dialogs.choose_directory(self, "Choose the directory of the exported traps", results, self._choose_values_file)

    def _start_balance_job(self, get_values_path: Callable[[Lab], Path], result_directory: Path | None) -> None:
        exponent, gain, offline = (
            self.exponent_box.value(),
            self.gain_box.value(),
            self._page.offline_check_box.isChecked(),
        )
        self._page.start_solve_job(
            "Balancing",
            lambda lab, job: lab.panel.balance(
                get_values_path(lab), result_directory, exponent=exponent, gain=gain, offline=offline, job=job
            ),
            self.values_edit.clear,  # applying the same values again would correct twice
        )


class SampleTool(TrapTool):
    """Edits the sample's Zernike terms, and stores them in bench.toml."""

    title = "Sample"

    def __init__(self, page: TrapToolHost) -> None:
        super().__init__(page)
        self._stored_terms_rad: object = None
        self.zernike_editor = ZernikeEditor()
        description = "Zernike offsets for traps in another arm. They are omitted while the camera measures."
        self.set_contents(
            create_label(description, "dim"), self.zernike_editor, create_label("They are kept in bench.toml.", "dim")
        )
        self.zernike_editor.edited.connect(self._apply_terms)

    def load_settings(self) -> None:
        """Show the terms from bench.toml.

        A connected bench keeps the settings with which it was opened, so they reflect edits only after it has been
        closed.
        """
        settings = self._controller.snapshot.settings
        if settings and (settings.sample.zernike_rad != self._stored_terms_rad or not self._controller.bench):
            self._stored_terms_rad, self._controller.lab.panel.sample_zernike_rad = settings.sample.zernike_rad, None
            try:
                self.zernike_editor.load_terms(settings.sample.zernike_rad)
            except HoloLabError as error:  # reported to the user when a hologram is requested
                _logger.warning("Cannot show [sample] zernike_rad: %s", error)
                self.zernike_editor.load_terms({})

    def _apply_terms(self) -> None:
        terms_rad = self._controller.lab.panel.sample_zernike_rad = self.zernike_editor.terms_rad

        def save_terms(lab: Lab) -> None:
            if terms_rad is self.zernike_editor.terms_rad:
                save_sample_zernike_terms(lab.workspace.bench_file, terms_rad)

        self._controller.submit_to_device_thread(save_terms, lambda _: self._page.redisplay_traps())
