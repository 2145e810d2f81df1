"""The Networks tab of the Ptychography page."""

from pathlib import Path
from typing import TYPE_CHECKING

from PyQt6.QtWidgets import QPushButton, QTextEdit

from holo_lab.app.lab import Lab
from holo_lab.app.ptychography.options import NETWORK_KINDS, PAPER_OVERLAPS_PERCENT, NetworkTrainingSettings
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job, Progress
from holo_lab.ui.desktop.controller import ptychography_jobs
from holo_lab.ui.desktop.controller.export import notify_directory_written
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.pages.ptychography import PtychographyPage
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.advanced_section import AdvancedSection
from holo_lab.ui.desktop.widgets.curve_plot import CurvePlot
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_check_box,
    create_column,
    create_combo_box,
    create_form,
    create_group_box,
    create_label,
    create_row,
    create_seed_box,
    create_spin_box,
)

if TYPE_CHECKING:
    from holo_lab.app.ptychography.dataset import PtychographyDataset

_OPEN_FRAMES_TEXT = "of the open frames"
_BUILTIN_IMAGES_TEXT = "built in…"


class NetworksPage(Page):
    """Trains the networks of Boominathan 2018, and runs that paper's experiment."""

    page_id = PageId.NETWORKS
    hint = "The networks of Boominathan 2018 learn from simulated objects, for one geometry. No bench is needed."

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller)
        self._image_directories: dict[QPushButton, Path] = {}
        self.step_count_box = create_spin_box(
            NetworkTrainingSettings.steps, 1, 10**7, "Objects that each network learns from"
        )
        self.channel_count_box = create_spin_box(
            NetworkTrainingSettings.width, 4, 128, "Channels of the first layer, a multiple of 4. The paper has 64."
        )
        self.channel_count_box.setSingleStep(4)
        self.seed_box = create_seed_box("The same seed gives the same network", NetworkTrainingSettings.seed)
        self.training_images_button = self._create_directory_button(
            "A folder of photographs to train on, beside the built-in ones"
        )
        self.kind_combo = create_combo_box(NETWORK_KINDS, "Which network to train")
        self._geometries = {_OPEN_FRAMES_TEXT: None} | {
            f"paper, {percent}% overlap": percent for percent in PAPER_OVERLAPS_PERCENT
        }
        self.geometry_combo = create_combo_box(
            self._geometries, "A network serves only the geometry that it was trained for"
        )
        self.train_button = self.create_job_button(
            "Train", "Its method can then be chosen on the Reconstruct tab, under Advanced", self._start_training, True
        )
        self.overlap_check_boxes = {
            percent: create_check_box(f"{percent}%", "An overlap of the paper's", True)
            for percent in PAPER_OVERLAPS_PERCENT
        }
        self.object_count_box = create_spin_box(3, 1, 1000, "How many objects each method is tested on")
        self.iteration_count_box = create_spin_box(
            0, 0, 1_000_000, "Of DIP and cDIP", special_value_text="as in the paper"
        )
        self.test_images_button = self._create_directory_button(
            "A folder of photographs to test on, in place of the built-in ones"
        )
        self.experiment_button = self.create_job_button(
            "Run the experiment", "Stored networks are reused", self._start_experiment
        )
        self.loss_plot = CurvePlot("step", "mean squared error", True, placeholder="The training loss appears here")
        self.report_view = QTextEdit()
        self.report_view.setReadOnly(True)
        self.report_view.setPlaceholderText("The experiment's tables appear here.")
        self._is_geometry_chosen = False
        self.geometry_combo.activated.connect(self._on_geometry_chosen)
        training = create_form(
            ("Steps", self.step_count_box),
            ("Channels", self.channel_count_box),
            ("Photographs", self.training_images_button),
        )
        testing = create_form(
            ("Objects", self.object_count_box),
            ("Iterations", self.iteration_count_box),
            ("Photographs", self.test_images_button),
        )
        self.set_page_layout(
            create_column(
                create_group_box("Training", training, AdvancedSection(create_form(("Seed", self.seed_box)))),
                create_group_box(
                    "One network",
                    create_form(("Kind", self.kind_combo), ("Geometry", self.geometry_combo)),
                    self.train_button,
                ),
                create_group_box(
                    "The paper's experiment",
                    create_label("Overlap of adjacent frames' spectra"),
                    create_row(*self.overlap_check_boxes.values()),
                    testing,
                    self.experiment_button,
                ),
            ),
            create_column((self.loss_plot, 1), (self.report_view, 2)),
        )

    def showEvent(self, event: object) -> None:
        if not self._is_geometry_chosen:
            self.geometry_combo.setCurrentIndex(0 if self._get_open_dataset() else self.geometry_combo.count() - 1)

    def _on_geometry_chosen(self) -> None:
        self._is_geometry_chosen = True

    def _get_open_dataset(self) -> "PtychographyDataset | None":
        frames_page = self.controller.main_window.findChild(PtychographyPage)
        return frames_page.dataset if frames_page else None

    def _plot_progress(self, progress: Progress) -> None:
        """Plot the loss of the network in training. The experiment trains several in turn."""
        if "l2" in progress.values:
            if progress.done == 1 or progress.stage not in self.loss_plot.curves:
                self.loss_plot.clear_curves()
            self.loss_plot.add_point(progress.stage, progress.done, progress.values["l2"])

    def _create_directory_button(self, tooltip: str) -> QPushButton:
        def set_directory(directory: Path) -> None:
            self._image_directories[button] = directory
            button.setText(directory.name[:20].replace("&", "&&"))

        def choose_directory() -> None:
            """Reset first, so that cancelling the dialog selects the built-in images."""
            self._image_directories.pop(button, None)
            button.setText(_BUILTIN_IMAGES_TEXT)
            dialogs.choose_directory(self, "Choose a folder of photographs", Path.home(), set_directory)

        button = create_button(_BUILTIN_IMAGES_TEXT, tooltip, choose_directory)
        return button

    def _get_training_settings(self) -> NetworkTrainingSettings:
        return NetworkTrainingSettings(
            self.step_count_box.value(), self.channel_count_box.value(), self.seed_box.value()
        )

    def _start_training(self) -> None:
        kind, training, training_images = (
            self.kind_combo.currentText(),
            self._get_training_settings(),
            self._image_directories.get(self.training_images_button),
        )
        overlap = self._geometries[self.geometry_combo.currentText()]
        if (geometry_source := self._get_open_dataset() if overlap is None else overlap) is None:
            raise InputError("No frames are open. Open some on the Reconstruct tab, or choose a geometry of the paper.")
        next_step = (
            "Choose it as the method on the Reconstruct tab, under Advanced."
            if overlap is None
            else f"The experiment uses it at {overlap}% overlap."
        )
        message = f"{kind} was trained on {training.steps:,} simulated objects. {next_step}"
        self.controller.start_job(
            f"Training {kind}",
            lambda lab, job: ptychography_jobs.train_network(
                lab.workspace, kind, geometry_source, training_images, training, job
            ),
            lambda _: self.controller.show_message(message),
            on_progress=self._plot_progress,
            pausable=True,
            allows_recording=True,
        )

    def _start_experiment(self) -> None:
        if not (overlaps := [percent for percent, box in self.overlap_check_boxes.items() if box.isChecked()]):
            raise InputError("No overlap is ticked. Tick at least one.")
        training_images, test_images = (
            self._image_directories.get(self.training_images_button),
            self._image_directories.get(self.test_images_button),
        )
        object_count, training, iterations = (
            self.object_count_box.value(),
            self._get_training_settings(),
            self.iteration_count_box.value() or None,
        )

        def run_job(lab: Lab, job: Job) -> tuple[str, Path]:
            return ptychography_jobs.run_experiment(
                lab.workspace, None, overlaps, training_images, test_images, object_count, training, iterations, job
            )

        def on_success(report: tuple[str, Path]) -> None:
            self.report_view.setMarkdown(report[0])
            notify_directory_written(self.controller, report[1])

        self.controller.start_job(
            "Running the experiment",
            run_job,
            on_success,
            on_progress=self._plot_progress,
            pausable=True,
            allows_recording=True,
        )
