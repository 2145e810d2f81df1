"""The Ptychography page."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PyQt6.QtCore import Qt
from PyQt6.QtWidgets import QSlider

from holo_lab.app.lab import Lab
from holo_lab.app.ptychography.options import (
    DEFAULT_ITERATIONS,
    DEFAULT_SCAN_OVERLAP_PERCENT,
    DEFAULT_SCAN_STEPS,
    METHODS,
)
from holo_lab.core.errors import JobCancelledError
from holo_lab.core.jobs import Job, Progress
from holo_lab.core.worker.channel import share_by_reference
from holo_lab.ui.desktop.controller import ptychography_jobs
from holo_lab.ui.desktop.controller.export import notify_directory_written
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.advanced_section import AdvancedSection
from holo_lab.ui.desktop.widgets.curve_plot import CurvePlot
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_check_box,
    create_column,
    create_combo_box,
    create_double_spin_box,
    create_form,
    create_group_box,
    create_label,
    create_line_edit,
    create_row,
    create_spin_box,
    set_tooltip,
)
from holo_lab.ui.desktop.widgets.image_view import ImageView

if TYPE_CHECKING:
    from holo_lab.app.ptychography.dataset import PtychographyDataset
    from holo_lab.models.ptychography.reconstruction import ReconstructionProgress
    from holo_lab.models.ptychography.result import ReconstructionResult

_FRAME_FILE_FILTER = "Frames (*.hdf5 *.h5 *.tif *.tiff *.mat *.npy);;All files (*)"
_COVERAGE_SIZE_PX, _MAX_PREVIEW_SIZE_PX, _PREVIEW_INTERVAL_S = 160, 1024, 0.25


class PtychographyPage(Page):
    """Opens or acquires frames, reconstructs them with a live preview, and saves the result."""

    page_id = PageId.PTYCHOGRAPHY
    hint = "A sharp amplitude and phase image from many blurred ones."

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller)
        self.dataset: PtychographyDataset | None = None
        self.result: ReconstructionResult | None = None
        self._coverage = np.zeros(0)
        self._has_unsaved_result = False
        self._source_path: Path | None = None
        self._geometry_path: Path | None = None
        self._pending_preview: tuple[np.ndarray, np.ndarray] | None = None
        """The (sample, pupil) that the device thread has computed for the next tick."""
        self.open_file_button = self.create_job_button(
            "Open a file…", "HDF5, or a stack beside its geometry.toml", self._choose_file
        )
        self.open_directory_button = self.create_job_button(
            "Open a folder…", "Frames, and a geometry.toml", self._choose_directory
        )
        self.geometry_button = create_button(
            "Geometry…", "A file that says how these frames were taken", self._choose_geometry
        )
        self.convert_button = create_button(
            "Convert…", "Write these frames as HDF5 in PtyLab's layout", self._convert_frames
        )
        self.na_box = create_double_spin_box(0, 0, 1.7, "The objective's, in place of the file's", "", 3, "as stated")
        self.name_edit = self.disable_during_jobs(
            create_line_edit("scan-1", "A finished scan of this name is opened; an unfinished one is resumed")
        )
        self.step_count_box = create_spin_box(
            DEFAULT_SCAN_STEPS, 3, 31, "Aperture positions along each side, an odd number"
        )
        self.step_count_box.setSingleStep(2)
        self.overlap_box = create_spin_box(
            DEFAULT_SCAN_OVERLAP_PERCENT, 0, 90, "Of neighbouring apertures, by area", "%"
        )
        self.pixel_size_box = create_double_spin_box(
            0, 0, 1000, "A camera pixel at the sample; it only labels the result", "µm", 3, "unknown"
        )
        self.acquire_button = self.create_job_button("Acquire", "Scan an aperture over the SLM", self._acquire_scan)
        self.method_combo = create_combo_box(METHODS, "; ".join(f"{name}: {text}" for name, text in METHODS.items()))
        self.iteration_count_box = create_spin_box(
            0, 0, 10**6, f"For {', '.join(DEFAULT_ITERATIONS)}", special_value_text="default"
        )
        self.keep_order_check_box = create_check_box(
            "Keep the stated LED order", "A wrong one is then reported, but not corrected"
        )
        self.start_button = create_button(
            "Reconstruct", "The geometry is checked first", self._start_reconstruction, "primary"
        )
        self.stop_button = create_button("Stop", "Stop, and keep the current estimate", controller.cancel_job)
        self.save_button = create_button(
            "Save…", "As .npy, TIFF and HDF5, into a folder", self._choose_output_directory
        )
        self.description_label, self.summary_label = create_label(role="dim"), create_label()
        self.frame_view = ImageView("Frame", "As the camera saw it", "Open frames, or acquire them")
        self.coverage_view = ImageView(
            "Spectrum coverage", "How many frames see each frequency; the black circle bounds this frame's"
        )
        self.frame_slider = set_tooltip(QSlider(Qt.Orientation.Horizontal), "Which frame is shown")
        self.amplitude_view, self.phase_view = (
            ImageView("Amplitude", placeholder="Press Reconstruct"),
            ImageView("Phase", "About its mean"),
        )
        self.pupil_view = ImageView("Pupil", "Amplitude as brightness, and phase as hue")
        self.phase_view.value_unit, self.frame_view.value_unit = "rad", "counts"
        self.coverage_view.value_unit = "frames"
        self.pupil_view.axis_labels = self.coverage_view.axis_labels = "kx", "ky"
        self.residual_plot = CurvePlot(
            "iteration", "residual", log_scale=True, legend=False, placeholder="The residual appears here"
        )
        scan = create_form(
            ("Name", self.name_edit),
            ("Steps", self.step_count_box),
            ("Overlap", self.overlap_box),
            ("Pixel size", self.pixel_size_box),
        )
        file_controls = (
            create_row(self.open_file_button, self.open_directory_button),
            create_row(self.geometry_button, self.convert_button),
            create_form(("NA", self.na_box)),
        )
        advanced_section = AdvancedSection(
            create_form(("Method", self.method_combo), ("Iterations", self.iteration_count_box)),
            self.keep_order_check_box,
        )
        self.set_page_layout(
            create_column(
                create_group_box("Frames", *file_controls, self.description_label),
                create_group_box("Frames from an aperture scan", scan, self.acquire_button),
                create_group_box(
                    "Result",
                    create_row(self.start_button, self.stop_button, self.save_button),
                    advanced_section,
                    self.summary_label,
                ),
            ),
            create_column(
                (
                    create_row(
                        (create_column((self.frame_view, 1), self.frame_slider), 1),
                        (self.coverage_view, 1),
                        (self.residual_plot, 1),
                    ),
                    2,
                ),
                (create_row((self.amplitude_view, 1), (self.phase_view, 1), (self.pupil_view, 1)), 3),
            ),
        )
        self.frame_slider.valueChanged.connect(self._show_frame)
        self.na_box.valueChanged.connect(self._open_source)
        self.method_combo.currentTextChanged.connect(self._update_enabled_state)
        self.setAcceptDrops(True)
        controller.state_changed.connect(self._update_enabled_state)
        self._update_enabled_state()

    def get_live_view_settings(self) -> None:
        """Stop the live view, which this page does not use."""

    def on_tick(self) -> None:
        """Show the latest preview of a running reconstruction."""
        preview, self._pending_preview = self._pending_preview, None
        if preview:
            self._show_estimate(*preview)

    def _update_enabled_state(self) -> None:
        running_job = self.controller.running_job
        self.start_button.setEnabled(bool(self.dataset and not running_job))
        self.convert_button.setEnabled(self.start_button.isEnabled())
        for widget in (self.geometry_button, self.na_box):
            widget.setEnabled(bool(self._source_path and not running_job))
        self.iteration_count_box.setEnabled(self.method_combo.currentText() in DEFAULT_ITERATIONS)
        self.save_button.setEnabled(bool(self.result and not running_job))
        self.stop_button.setEnabled(self.controller.is_running_job_of(self))
        self.frame_slider.setEnabled(bool(self.dataset and not running_job))  # A job reads the same frames.

    def _confirm_discard(self, on_confirmed: Callable[[], object]) -> None:
        if self._has_unsaved_result:
            dialogs.request_confirmation(
                self, "The result that is shown has not been saved.", "Discard it", on_confirmed
            )
        else:
            on_confirmed()

    def _choose_file(self) -> None:
        dialogs.choose_input_file(
            self, "Open frames", self.controller.lab.workspace.root, _FRAME_FILE_FILTER, self.open_path
        )

    def _choose_directory(self) -> None:
        dialogs.choose_directory(self, "Open a folder of frames", self.controller.lab.workspace.root, self.open_path)

    def open_path(self, path: Path) -> None:
        """Open the frames in the file or directory `path`."""
        self._reset_source()
        self._source_path = path
        self._open_source()

    def _reset_source(self) -> None:
        self._source_path = self._geometry_path = None
        self.na_box.setValue(0)

    def _choose_geometry(self) -> None:
        def set_geometry(path: Path) -> None:
            self._geometry_path = path
            self._open_source()

        dialogs.choose_input_file(
            self, "Open a geometry", self._source_path or Path.home(), "Geometry (*.toml)", set_geometry
        )

    def _open_source(self) -> None:
        if source := self._source_path:
            geometry, na = self._geometry_path, self.na_box.value() or None
            self._load_dataset("Opening frames", lambda lab, job: lab.fp.open(source, geometry, na))

    def _convert_frames(self) -> None:
        dataset, initial_path = self.dataset, self.controller.lab.workspace.results / "frames.hdf5"
        assert dataset

        def start_writing(path: Path) -> None:
            self.controller.start_job(
                "Converting",
                lambda lab, job: lab.fp.convert(dataset, path),
                lambda _: notify_directory_written(self.controller, path.parent),
            )

        dialogs.choose_output_file(self, "Write the frames as HDF5", initial_path, "HDF5 (*.hdf5 *.h5)", start_writing)

    def _acquire_scan(self) -> None:
        self._reset_source()
        name = self.name_edit.text().strip()
        parameters = self.step_count_box.value(), self.overlap_box.value(), self.pixel_size_box.value() or None
        steps, overlap, pixel_um = (None, None, None) if name in self.controller.lab.fp.scans() else parameters
        self._load_dataset(
            "Scanning", lambda lab, job: lab.fp.acquire(name, steps, overlap, pixel_um, job), requires_bench=True
        )

    def _load_dataset(
        self, title: str, source: Callable[[Lab, Job], PtychographyDataset], requires_bench: bool = False
    ) -> None:
        def run_job(lab: Lab, job: Job) -> tuple[PtychographyDataset, np.ndarray]:
            dataset = source(lab, job)
            share_by_reference(dataset.frames)  # The worker process reads them tile by tile.
            return dataset, dataset.scan.count_covering_windows(_COVERAGE_SIZE_PX) if dataset.scan.na else np.zeros(0)

        self._confirm_discard(
            lambda: self.controller.start_job(
                title,
                run_job,
                self._on_dataset_loaded,
                requires_bench=requires_bench,
                pausable=requires_bench,
                owner=self if requires_bench else None,
            )
        )

    def _on_dataset_loaded(self, loaded: tuple[PtychographyDataset, np.ndarray]) -> None:
        self.dataset, self._coverage = loaded
        frames, scan = self.dataset.frames, self.dataset.scan
        overlap = f"They overlap by {scan.overlap:.0%}." if scan.na else "The NA will be measured."
        description = f"{frames.count} frames of {frames.shape[1]} x {frames.shape[0]} pixels. {overlap}"
        self.description_label.setText(
            " ".join(["Simulated."] * self.dataset.simulated + [description, *self.dataset.notes])
        )
        self._clear_result()
        self.frame_slider.setRange(0, frames.count - 1)
        self.frame_slider.setValue(int(np.argmax(frames.mean_intensities)))
        self._show_frame()

    def _clear_result(self) -> None:
        self.result, self._pending_preview, self._has_unsaved_result = None, None, False
        self.summary_label.clear()
        self.residual_plot.clear_curves()
        for view in (self.amplitude_view, self.phase_view, self.pupil_view):
            view.show_image(None)
        self._update_enabled_state()

    def _show_frame(self) -> None:
        assert self.dataset
        frames, scan, index = self.dataset.frames, self.dataset.scan, self.frame_slider.value()
        caption = f"{index + 1} of {frames.count}, mean {frames.mean_intensities[index]:.3g}"
        self.frame_view.show_image(_downsample_image(frames.read_image(index)), caption=caption)
        self._set_image_scale(self.frame_view)
        if scan.na:
            is_covered = (
                scan.select_frames(np.array([index])).count_covering_windows(_COVERAGE_SIZE_PX, scan.upsampling) > 0
            )
            is_outline = np.hypot(*np.gradient(is_covered.astype(float))) > 0
            self.coverage_view.show_image(np.where(is_outline, np.nan, self._coverage), caption="circle: this frame")
        else:
            self.coverage_view.show_image(None)

    def _start_reconstruction(self) -> None:
        dataset, method = self.dataset, self.method_combo.currentText()
        iterations, keep_order = (
            self.iteration_count_box.value() if method in DEFAULT_ITERATIONS else 0,
            self.keep_order_check_box.isChecked(),
        )
        assert dataset
        last_step: ReconstructionProgress | None = None
        last_preview_s, iteration = 0.0, 0

        def on_step(step: ReconstructionProgress) -> None:
            nonlocal last_step, last_preview_s
            last_step = step
            if time.monotonic() > last_preview_s + _PREVIEW_INTERVAL_S:
                sample, pupil = step.get_preview()
                self._pending_preview, last_preview_s = (_downsample_image(sample), pupil), time.monotonic()

        def run_job(lab: Lab, job: Job) -> ReconstructionResult:
            try:
                return ptychography_jobs.reconstruct_sample(
                    lab.workspace, dataset, None, method, iterations or None, keep_order, on_step, job
                )
            except JobCancelledError:
                if last_step is None:
                    raise
                return last_step.build_partial_result()

        def plot_residual(progress: Progress) -> None:
            nonlocal iteration
            if "residual" in progress.values:
                self.residual_plot.add_point("residual", iteration := iteration + 1, progress.values["residual"])

        def start_job() -> None:
            self.setFocus()  # Otherwise the focus jumps from the disabled button to a box far below.
            self._clear_result()
            self.controller.start_job(
                "Reconstructing",
                run_job,
                self._on_reconstructed,
                on_progress=plot_residual,
                allows_recording=True,
                pausable=True,
                owner=self,
            )

        self._confirm_discard(start_job)

    def _on_reconstructed(self, result: ReconstructionResult) -> None:
        from holo_lab.app.ptychography.result_files import format_reconstruction  # Defers scipy and h5py.

        assert self.dataset
        self.result, self._pending_preview, self._has_unsaved_result = result, None, True
        self.summary_label.setText(format_reconstruction(result, self.dataset))
        self._show_estimate(_downsample_image(result.sample), _downsample_image(result.pupil))
        self._update_enabled_state()
        self.controller.show_message(
            " ".join([f"Reconstructed, with a residual of {result.residual:.3f}.", *result.warnings])
        )

    def _show_estimate(self, sample: np.ndarray, pupil: np.ndarray) -> None:
        amplitude, phase = np.abs(sample), np.angle(sample * sample.sum().conj())
        max_phase_rad = float(np.percentile(np.abs(phase[amplitude >= amplitude.mean() / 4][::7]), 99))
        self.amplitude_view.show_image(amplitude, max_value=float(np.percentile(amplitude.ravel()[::7], 99.5)))
        self.phase_view.show_image(phase, signed=True, max_value=max_phase_rad)
        self._set_image_scale(self.amplitude_view)
        self._set_image_scale(self.phase_view)
        self.pupil_view.show_complex(pupil, "hue: phase; brightness: amplitude")

    def _set_image_scale(self, view: ImageView) -> None:
        """Set the scale bar of a `view` whose image spans the field of one frame."""
        view.length_unit, view.um_per_unit = "px", None
        if self.dataset and self.dataset.has_pixel_size and view.extent:
            view.um_per_unit = 1e6 * self.dataset.scan.pixel_m * self.dataset.frames.shape[1] / view.extent.width

    def _choose_output_directory(self) -> None:
        dialogs.choose_directory(
            self, "Choose a folder for the result", self.controller.lab.workspace.results, self._save_result
        )

    def _save_result(self, directory: Path) -> None:
        result, dataset = self.result, self.dataset

        def on_success(_: object) -> None:
            self._has_unsaved_result = False
            notify_directory_written(self.controller, directory)

        def start_writing() -> None:
            if result and dataset:
                self.controller.start_job(
                    "Saving", lambda lab, job: lab.fp.save(result, dataset, directory), on_success
                )

        if (directory / "object.npy").exists():
            dialogs.request_confirmation(self, f"{directory} holds a result already.", "Replace it", start_writing)
        else:
            start_writing()


def _downsample_image(image: np.ndarray) -> np.ndarray:
    stride = -(-max(image.shape) // _MAX_PREVIEW_SIZE_PX)
    return image[::stride, ::stride].copy()
