"""The Acquire page."""

import shutil

import numpy as np
from PyQt6.QtGui import QShowEvent

from holo_lab.app.gladrow2019.acquisition import MAX_PATTERN_COUNT, AcquisitionResult
from holo_lab.app.snapshot import DatasetSummary, estimate_acquisition_cost
from holo_lab.core.errors import HoloLabError
from holo_lab.core.jobs import Progress
from holo_lab.models.aperture.sampling import PHASE_SAMPLE_COUNT, PatternSampler
from holo_lab.ui.desktop.controller.notifications import format_error_for_gui
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.pages.dataset_browser import DatasetBrowser
from holo_lab.ui.desktop.widgets.advanced_section import AdvancedSection
from holo_lab.ui.desktop.widgets.factories import (
    create_check_box,
    create_column,
    create_double_spin_box,
    create_form,
    create_group_box,
    create_label,
    create_line_edit,
    create_seed_box,
    create_spin_box,
    set_fixed_step,
    set_label,
)
from holo_lab.ui.desktop.widgets.formatting import format_byte_count, format_duration
from holo_lab.ui.desktop.widgets.image_view import ImageView

_PREVIEW_PATTERN_COUNT = 2


class AcquirePage(Page):
    """Acquires, resumes and extends data sets."""

    page_id = PageId.ACQUIRE
    hint = "Random f-matrices and their frames, as in Fig. 4 of Gladrow 2019, for training the paper's networks."

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller)
        self._grid = 0
        self.name_edit = create_line_edit(
            "data", "A new name starts a data set; an existing one is resumed or extended"
        )
        self.pattern_count_box = create_spin_box(
            1000, 1, MAX_PATTERN_COUNT, "Amplitude patterns, three frames each. The paper has 50,000."
        )
        self.threshold_box = create_double_spin_box(
            0, 0, 1, "The paper's C: an element is kept where a uniform draw passes it", "", 4
        )
        set_fixed_step(self.threshold_box, 0.01)
        self.seed_box = create_seed_box("The same seed gives the same f-matrices")
        self.preheat_check_box = create_check_box("Preheat", "First wait until the spot has held still for 5 minutes")
        self.estimate_label = create_label()
        self.start_button = self.create_job_button(
            "Acquire", "Pause and Stop are at the bottom of the window", self._start_acquisition, True
        )
        self.preview_view = ImageView(tooltip="The first two patterns, each with its three phase draws. Hue is phase.")
        self.preview_view.setFixedHeight(11 * self.fontMetrics().height())
        self.browser = DatasetBrowser(self)
        settings = create_form(
            ("Name", self.name_edit),
            ("Patterns", self.pattern_count_box),
        )
        self.set_page_layout(
            create_column(
                create_group_box(
                    "Sampling",
                    settings,
                    self.preheat_check_box,
                    self.estimate_label,
                    self.start_button,
                    AdvancedSection(create_form(("Threshold", self.threshold_box), ("Seed", self.seed_box))),
                ),
                create_group_box("Preview", self.preview_view),
            ),
            self.browser,
        )
        self.name_edit.textChanged.connect(self._on_name_changed)
        for box in (self.pattern_count_box, self.threshold_box, self.seed_box):
            box.valueChanged.connect(self._update_plan)
        self.browser.table.itemClicked.connect(lambda item: self.name_edit.setText(item.text(0)))

    def refresh_state(self) -> None:
        """Follow the calibration's grid and the stored data sets."""
        geometry = self.controller.snapshot.geometry
        if geometry and geometry.encoder.grid != self._grid:
            self._grid = geometry.encoder.grid
            self.threshold_box.setValue(PatternSampler.create_default(self._grid).threshold)
        self.browser.refresh_state()
        self._on_name_changed()

    def on_tick(self) -> None:
        """Show the frames of a running acquisition."""
        self.browser.on_tick()

    def showEvent(self, event: QShowEvent | None) -> None:
        self._update_plan()

    def resume_acquisition(self, name: str) -> None:
        """Continue the unfinished data set `name`."""
        self.name_edit.setText(name)
        self._on_name_changed()
        self._start_acquisition()

    def _find_dataset(self) -> DatasetSummary | None:
        return next(
            (dataset for dataset in self.controller.snapshot.datasets if dataset.name == self.name_edit.text().strip()),
            None,
        )

    def _on_name_changed(self) -> None:
        """An existing data set continues with its original sampling parameters."""
        dataset = self._find_dataset()
        if dataset and (sampler := dataset.header.sampling):
            self.threshold_box.setValue(sampler.threshold)
            self.seed_box.setValue(min(sampler.seed, self.seed_box.maximum()))
            self.pattern_count_box.setValue(dataset.header.pattern_count)
        self.threshold_box.setEnabled(not dataset)
        self.seed_box.setEnabled(not dataset)
        self._update_plan()

    def _update_plan(self) -> None:
        dataset = self._find_dataset()
        self.start_button.setText("Acquire" if not dataset else "Resume" if dataset.unfinished else "Extend")
        try:
            sampler = PatternSampler(self._grid or 8, self.threshold_box.value(), self.seed_box.value())
        except HoloLabError as error:
            self._set_estimate(format_error_for_gui(error), "error")
            return
        self._show_preview(sampler)
        self._show_cost(dataset)

    def _show_preview(self, sampler: PatternSampler) -> None:
        f = np.array([sampler.sample_pattern(index) for index in range(_PREVIEW_PATTERN_COUNT)])
        f /= np.abs(f).max(axis=(2, 3), keepdims=True)  # A common gain does not change the hologram.
        tiles = np.pad(f, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan).transpose(0, 2, 1, 3)
        mean_element_count = sampler.grid**2 * (1 - sampler.threshold)
        self.preview_view.show_complex(
            tiles.reshape(len(f) * (sampler.grid + 1), -1)[:-1, :-1], f"{mean_element_count:.1f} elements on average", 1
        )

    def _show_cost(self, dataset: DatasetSummary | None) -> None:
        geometry = self.controller.snapshot.geometry
        pair_count = self.pattern_count_box.value() * PHASE_SAMPLE_COUNT - (dataset.next_id if dataset else 0)
        if not geometry:
            self._set_estimate("Calibrate first.", "warning")
        elif pair_count <= 0:
            self._set_estimate("This set is complete. Ask for more patterns, or give a new name.", "dim")
        else:
            duration_s, byte_count = estimate_acquisition_cost(
                geometry, pair_count, self.controller.live_view.frame_time_s or geometry.readout.exposure_s
            )
            free_byte_count = shutil.disk_usage(self.controller.lab.workspace.root).free
            text = f"{pair_count:,} {'more ' * bool(dataset)}pairs: about {format_duration(duration_s)}"
            text += f", and {format_byte_count(byte_count)}"
            self._set_estimate(
                f"{text} of the {format_byte_count(free_byte_count)} that are free.",
                "dim" if byte_count < free_byte_count else "error",
            )

    def _set_estimate(self, text: str, role: str) -> None:
        set_label(self.estimate_label, text, role)

    def _start_acquisition(self) -> None:
        name, pattern_count, preheat = (
            self.name_edit.text().strip(),
            self.pattern_count_box.value(),
            self.preheat_check_box.isChecked(),
        )
        seed, threshold = (None, None) if self._find_dataset() else (self.seed_box.value(), self.threshold_box.value())

        def on_success(result: AcquisitionResult) -> None:
            skipped = f" {result.skipped:,} gave no usable frame, and were left out." * bool(result.skipped)
            self.controller.show_message(f'"{result.name}" has {result.pairs:,} pairs.{skipped}')

        self.browser.track_acquisition(name)
        self.controller.start_job(
            f'Acquiring "{name}"',
            lambda lab, job: lab.acquire(name, pattern_count, seed, threshold, preheat, job),
            on_success,
            on_progress=self._plot_progress,
            requires_bench=True,
            pausable=True,
        )

    def _plot_progress(self, progress: Progress) -> None:
        if "x_px" in progress.values:
            self.browser.plot_progress(progress)
