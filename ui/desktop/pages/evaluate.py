"""The Evaluate page."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from holo_lab.app.gladrow2019.acquisition import MAX_PATTERN_COUNT
from holo_lab.app.gladrow2019.report import format_table_cells
from holo_lab.app.gladrow2019.samplers import GLADROW_METHODS
from holo_lab.app.lab import Lab
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.models.aperture.sampling import PHASE_SAMPLE_COUNT
from holo_lab.models.gladrow2019.settings import GenerativeTrainingSettings
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.advanced_section import AdvancedSection
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_check_box,
    create_column,
    create_form,
    create_group_box,
    create_label,
    create_row,
    create_seed_box,
    create_spin_box,
)
from holo_lab.ui.desktop.widgets.text_table import TextTable

if TYPE_CHECKING:
    from holo_lab.app.gladrow2019.scores import Evaluation

_TABLE_TOOLTIP = "The mean error of the best draw, with its standard error. The report explains each column."
_EvaluationSummary = tuple[list[list[str]], dict[str, str], Path]
"""The score table with its header row, the reason for each skipped method, and the path of the report."""


class EvaluatePage(Page):
    """Runs the paper's evaluation, and opens its reports."""

    page_id = PageId.EVALUATE
    hint = "Measure every method on this bench, as in Table 1 of Gladrow 2019."

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller)
        self.target_count_box = create_spin_box(
            500, 2, 5000, "How many targets in each of the two sets: measured ones and synthetic ones"
        )
        self.sample_count_box = create_spin_box(5, 1, 50, "Holograms that are measured for each target")
        self.seed_box = create_seed_box("The same seed gives the same targets and draws")
        self.method_check_boxes = {
            name: create_check_box(name, "", True) for name in ("twin", "fast", *GLADROW_METHODS)
        }
        self.start_button = self.create_job_button(
            "Evaluate", "Measure, and write a report", self._start_evaluation, primary=True
        )
        self.pattern_count_box = create_spin_box(
            50_000, 1, MAX_PATTERN_COUNT, "For repeating the paper: patterns of three frames each"
        )
        self.epoch_count_box = create_spin_box(
            GenerativeTrainingSettings.epochs, 1, 10_000, "For repeating the paper: passes over the data"
        )
        self.reproduce_button = self.create_job_button(
            "Repeat the whole paper…", "Calibrate if need be, acquire, train and evaluate", self._confirm_reproduction
        )
        self.noisy_square_button = self.create_job_button(
            "Noisy square (Fig. 3)", "Invert y = x² + noise; needs no bench", self._start_noisy_square
        )
        self.score_table = TextTable([""], _TABLE_TOOLTIP, placeholder="Each method's errors appear here")
        self.score_table.setHeaderHidden(True)
        self.skipped_label = create_label(role="dim")
        self.report_table = TextTable(["Reports"], "Double-click one to open it", placeholder="No report yet")
        self.open_button = create_button(
            "Open the report", "In the web browser: the selected one, or the newest", self._open_report
        )
        self.report_table.itemDoubleClicked.connect(self._open_report)
        settings = create_form(("Targets", self.target_count_box))
        advanced_section = AdvancedSection(
            *self.method_check_boxes.values(), create_form(("Draws", self.sample_count_box), ("Seed", self.seed_box))
        )
        self.set_page_layout(
            create_column(
                create_group_box("Evaluation", settings, self.start_button, advanced_section),
                create_group_box(
                    "More of the paper",
                    create_form(("Patterns", self.pattern_count_box), ("Epochs", self.epoch_count_box)),
                    self.reproduce_button,
                    self.noisy_square_button,
                ),
            ),
            create_column(
                (self.score_table, 3), self.skipped_label, (self.report_table, 1), create_row(self.open_button, None)
            ),
        )

    def refresh_state(self) -> None:
        """List the reports, and enable the methods that are calibrated or trained."""
        snapshot = self.controller.snapshot
        self.report_table.set_rows([path.parent.name] for path in reversed(snapshot.reports))
        self.open_button.setEnabled(bool(snapshot.reports))
        available = {"expert", *(info.kind for info in snapshot.models if info.name in snapshot.models_in_use)}
        available |= {"twin", "fast"} if snapshot.calibration and snapshot.calibration.twin else set()
        for name, box in self.method_check_boxes.items():
            if box.isEnabled() != (name in available):
                box.setChecked(name in available)
            box.setEnabled(name in available)
            box.setText(
                name if name in available else f"{name} (not {'trained' if name in GLADROW_METHODS else 'calibrated'})"
            )

    def _start_evaluation(self) -> None:
        methods = [name for name, box in self.method_check_boxes.items() if box.isChecked()]
        if not methods:
            raise InputError("No method is ticked. Tick at least one.")
        parameters = self.target_count_box.value(), self.sample_count_box.value(), self.seed_box.value()

        def run_job(lab: Lab, job: Job) -> _EvaluationSummary:
            return _summarize_evaluation(*lab.evaluate_and_report(None, *parameters, methods, job))

        self.controller.start_job("Evaluating", run_job, self._show_summary, requires_bench=True, pausable=True)

    def _confirm_reproduction(self) -> None:
        pattern_count, epoch_count, target_count = (
            self.pattern_count_box.value(),
            self.epoch_count_box.value(),
            self.target_count_box.value(),
        )

        def run_job(lab: Lab, job: Job) -> _EvaluationSummary:
            return _summarize_evaluation(*lab.reproduce(None, pattern_count, epoch_count, target_count, job))

        dialogs.request_confirmation(
            self,
            f"This takes {PHASE_SAMPLE_COUNT * pattern_count:,} frames, trains every model and evaluates them. "
            "At the paper's size that is over four hours on a real bench. After a stop, the same button resumes.",
            "Start",
            lambda: self.controller.start_job(
                "Repeating the paper", run_job, self._show_summary, requires_bench=True, pausable=True
            ),
        )

    def _start_noisy_square(self) -> None:
        def run_job(lab: Lab, job: Job) -> Path:
            return lab.run_noisy_square(job=job)[1]

        def on_success(path: Path) -> None:
            self.controller.show_message(f"Wrote {path}.", ("Open the figure", partial(dialogs.open_with_system, path)))

        self.controller.start_job("Noisy square", run_job, on_success, allows_recording=True)

    def _show_summary(self, summary: _EvaluationSummary) -> None:
        (header, *rows), skipped_methods, report = summary
        self.score_table.setHeaderLabels(header)
        self.score_table.setHeaderHidden(False)
        self.score_table.set_rows(rows)
        self.skipped_label.setText(
            "\n".join(f"Not evaluated: {name}. {reason}" for name, reason in skipped_methods.items())
        )
        self.report_table.select_keys(report.parent.name)
        self.controller.show_message(f"Wrote {report}.", ("Open the report", partial(dialogs.open_with_system, report)))

    def _open_report(self) -> None:
        reports = self.controller.snapshot.reports
        dialogs.open_with_system(
            next((path for path in reports if path.parent.name in self.report_table.selected_keys), reports[-1])
        )


def _summarize_evaluation(evaluation: "Evaluation", report: Path) -> _EvaluationSummary:
    return format_table_cells(evaluation), dict(evaluation.skipped_methods), report
