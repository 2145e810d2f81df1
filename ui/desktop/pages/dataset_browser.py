"""The data sets of a workspace: their list, pairs and drift logs, with export, import and merge."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PyQt6.QtCore import Qt
from PyQt6.QtWidgets import QSlider, QWidget

from holo_lab.app.lab import Lab
from holo_lab.app.snapshot import DatasetSummary
from holo_lab.app.workspace.datasets import DriftEntry, PairBatch
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job, Progress
from holo_lab.ui.desktop.controller.notifications import create_calibration_notification
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.curve_plot import CurvePlot
from holo_lab.ui.desktop.widgets.factories import (
    create_column,
    create_menu_button,
    create_row,
    set_tooltip,
)
from holo_lab.ui.desktop.widgets.formatting import format_byte_count
from holo_lab.ui.desktop.widgets.image_view import ImageView
from holo_lab.ui.desktop.widgets.text_table import TextTable

_TICKS_PER_FRAME = 8


class DatasetBrowser(QWidget):
    """A part of `page` that shows the selected data set, or the one that is being acquired."""

    def __init__(self, page: Page) -> None:
        super().__init__()
        self._controller = page.controller
        self._open_dataset: DatasetSummary | None = None
        self._pair_ids = np.zeros(0, int)
        self._is_reading = False
        self._acquiring_name: str | None = None
        """The name of the data set that is being acquired."""
        self._stage, self._tick_count = "", 0
        self.table = TextTable(
            ["Data set", "Pairs", "State", "Size", "Created"],
            "Ctrl-click several to merge",
            multi_select=True,
            placeholder="No data set yet",
        )
        self.export_button = page.create_job_button(
            "Export…", "Write the selected set as .npz or HDF5", self._export_selected
        )
        entries: list[tuple[str, Callable[[], object]]] = [
            ("Merge the selected sets…", self._merge_selected),
            ("Fit the twin to the selected set", self._fit_twin),
            ("Import the paper's text folders…", partial(self._import_text_files, False)),
            ("Import them, with imaginary parts in inFourierIm…", partial(self._import_text_files, True)),
        ]
        self.more_button = page.disable_during_jobs(create_menu_button("More", entries))
        self.f_view = ImageView("f-matrix", "Brightness is amplitude, and hue is phase", "Choose a data set")
        self.frame_view = ImageView("Frame", "In camera counts above the dark level", "Choose a data set")
        self.slider = set_tooltip(QSlider(Qt.Orientation.Horizontal), "Step through the pairs")
        self.drift_plot = CurvePlot("pairs", "drift (px)", placeholder="The drift during a data set appears here")
        self.power_plot = CurvePlot(
            "pairs", "power (%)", legend=False, placeholder="The laser's power during a data set appears here"
        )
        self.frame_view.value_unit, self.frame_view.length_unit = "counts", "px"
        pair = create_column((create_row(self.f_view, self.frame_view), 1), self.slider)
        table_column = create_column((self.table, 1), create_row(self.export_button, self.more_button, None))
        self.setLayout(
            create_column(
                (create_row((table_column, 1), (pair, 1)), 1), (create_row(self.drift_plot, self.power_plot), 1)
            )
        )
        self.table.itemSelectionChanged.connect(self._open_selected)
        self.slider.valueChanged.connect(self._read_pair)

    def refresh_state(self) -> None:
        """List the data sets. The one just acquired, or else the newest, is selected by default."""
        datasets, acquired_name = self._controller.snapshot.datasets, self._acquiring_name
        self._acquiring_name, self.f_view.placeholder = None, self.frame_view.placeholder
        self.table.set_rows(
            [
                dataset.name,
                f"{dataset.pair_count:,}",
                _describe_state(dataset),
                format_byte_count(dataset.size_bytes),
                dataset.header.created[:10],
            ]
            for dataset in reversed(datasets)
        )
        if datasets and (acquired_name or not self.table.selected_keys):
            self.table.select_keys(acquired_name or datasets[-1].name)
        self.export_button.setEnabled(bool(datasets))

    def track_acquisition(self, name: str) -> None:
        """Show the data set `name` while it is acquired."""
        self._acquiring_name, self._stage, self._open_dataset = name, "", None

    def plot_progress(self, progress: Progress) -> None:
        """Plot the `x_px`, `y_px` and `power` of `progress`. A new stage clears the plots."""
        values = progress.values
        if progress.stage != self._stage:
            self._stage = progress.stage
            self._clear_plots("minutes of preheating" if "minutes" in values else "pairs")
        x = values.get("minutes", progress.done)
        self.drift_plot.add_point("x", x, values["x_px"])
        self.drift_plot.add_point("y", x, values["y_px"])
        self.power_plot.add_point("power", x, 100 * values["power"])

    def on_tick(self) -> None:
        """Show the latest frame of a running acquisition."""
        frame, self._tick_count = self._controller.frame, self._tick_count + 1
        if self._acquiring_name and self._controller.running_job and frame and self._tick_count % _TICKS_PER_FRAME == 0:
            self.frame_view.show_image(frame.raw, caption="as it is taken")
            self.f_view.placeholder = "Acquiring…"
            self.f_view.show_image(None)

    def _clear_plots(self, x_label: str) -> None:
        self.drift_plot.clear_curves(x_label)
        self.power_plot.clear_curves(x_label)

    def _list_selected(self) -> list[DatasetSummary]:
        return [dataset for dataset in self._controller.snapshot.datasets if dataset.name in self.table.selected_keys]

    def _require_selected_name(self) -> str:
        if len(selected := self._list_selected()) != 1:
            raise InputError("Choose one data set in the list first.")
        return selected[0].name

    def _open_selected(self) -> None:
        if (
            (selected := self._list_selected())
            and selected[0] is not self._open_dataset
            and not (self._acquiring_name and self._controller.running_job)
        ):
            self._open_dataset, self._pair_ids = selected[0], np.zeros(0, int)
            self._controller.submit_to_thread_pool(
                partial(_read_index, self._controller.lab.workspace, selected[0].name),
                partial(self._on_index_read, selected[0]),
            )

    def _on_index_read(self, dataset: DatasetSummary, contents: tuple[np.ndarray, list[DriftEntry]]) -> None:
        if dataset is not self._open_dataset:
            return
        self._pair_ids, drift_log = contents
        self._clear_plots("pairs")
        pair_ids = [entry.next_id for entry in drift_log]
        self.drift_plot.set_curve("x", pair_ids, [entry.x_px for entry in drift_log])
        self.drift_plot.set_curve("y", pair_ids, [entry.y_px for entry in drift_log])
        self.power_plot.set_curve("power", pair_ids, [100 * entry.power for entry in drift_log])
        self.slider.setMaximum(max(len(self._pair_ids) - 1, 0))
        self.f_view.show_image(None)
        self.frame_view.show_image(None)
        self._read_pair()

    def _read_pair(self) -> None:
        """Read one pair at a time, so that dragging the slider builds no backlog."""
        dataset, index = self._open_dataset, self.slider.value()
        if dataset and index < len(self._pair_ids) and not self._is_reading:
            self._is_reading = True
            read_pair = partial(_load_pair, self._controller.lab.workspace, dataset.name, int(self._pair_ids[index]))
            self._controller.submit_to_thread_pool(
                read_pair, partial(self._show_pair, dataset, index), self._on_read_error
            )

    def _show_pair(self, dataset: DatasetSummary, index: int, pair: PairBatch) -> None:
        self._is_reading = False
        self.f_view.show_complex(pair.f[0], f"pair {index + 1:,} of {dataset.pair_count:,}")
        self.frame_view.show_image(pair.image[0], caption=f"peak {pair.image.max():.0f} counts")
        if dataset is not self._open_dataset or index != self.slider.value():
            self._read_pair()

    def _on_read_error(self, error: Exception) -> None:
        self._is_reading = False
        self._controller.show_error(error)

    def _create_dataset(self, title: str, name: str, run_job: Callable[[Lab, Job], int]) -> None:
        def on_success(pair_count: int) -> None:
            self.table.select_keys(name)
            self._controller.show_message(f'"{name}" has {pair_count:,} pairs.')

        self._controller.start_job(title, run_job, on_success)

    def _export_selected(self) -> None:
        name, controller = self._require_selected_name(), self._controller

        def start_export(path: Path) -> None:
            controller.start_job(
                "Exporting",
                lambda lab, job: lab.export(name, path, job),
                lambda pair_count: controller.show_message(f"Wrote {pair_count:,} pairs to {path}."),
            )

        initial_path = controller.lab.workspace.results / f"{name}.npz"
        dialogs.choose_output_file(
            self, "Export the data set", initial_path, "NumPy or HDF5 (*.npz *.h5 *.hdf5)", start_export
        )

    def _merge_selected(self) -> None:
        if len(sources := self.table.selected_keys) < 2:
            raise InputError("Ctrl-click two or more data sets in the list first.")

        def start_merge(name: str) -> None:
            self._create_dataset("Merging", name, lambda lab, job: lab.merge(name, sources, job))

        dialogs.request_text(self, "Name the merged data set:", "merged", start_merge)

    def _import_text_files(self, imaginary: bool) -> None:
        def start_import(directory: Path, name: str) -> None:
            self._create_dataset("Importing", name, lambda lab, job: lab.import_data(name, directory, imaginary, job))

        def request_name(directory: Path) -> None:
            dialogs.request_text(self, "Name the imported data set:", directory.name, partial(start_import, directory))

        dialogs.choose_directory(self, "Choose the folder that holds inFourier and out", Path.home(), request_name)

    def _fit_twin(self) -> None:
        name, controller = self._require_selected_name(), self._controller
        controller.start_job(
            "Fitting the twin",
            lambda lab, job: lab.fit_from_data(name, job),
            lambda calibration: controller.post_notification(create_calibration_notification(calibration)),
        )


def _describe_state(dataset: DatasetSummary) -> str:
    if dataset.header.sampling is None:
        return "merged" if dataset.header.geometry else "imported"
    return "unfinished" if dataset.unfinished else "complete"


def _read_index(workspace: Workspace, name: str) -> tuple[np.ndarray, list[DriftEntry]]:
    with workspace.open_dataset(name) as dataset:
        return dataset.read_index()[0], dataset.read_drift_log()


def _load_pair(workspace: Workspace, name: str, pair_id: int) -> PairBatch:
    with workspace.open_dataset(name) as dataset:
        return dataset.read_batch([pair_id])
