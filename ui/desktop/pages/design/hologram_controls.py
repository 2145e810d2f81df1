"""A design's jobs: showing, refining, stepping through alternatives, and loading and exporting holograms."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PyQt6.QtCore import QObject, QSignalBlocker, Qt, pyqtSignal
from PyQt6.QtWidgets import QSlider

from holo_lab.app.config.external_drivers import is_fully_simulated
from holo_lab.app.holograms.methods import AUTO_METHOD, METHODS, MethodFamily
from holo_lab.app.holograms.request import MAX_CORRECTION_COUNT, MAX_SOLUTION_COUNT
from holo_lab.app.holograms.results import ApertureResult, ImageResult
from holo_lab.app.lab import Lab
from holo_lab.app.workspace.designs import Design
from holo_lab.app.workspace.model_store import GLADROW_MODEL_KINDS
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.records import Roi
from holo_lab.models.aperture.solver import Target
from holo_lab.ui.desktop.controller.export import (
    export_to_new_directory,
    get_unique_directory,
    notify_directory_written,
)
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.pages.design.editor import TARGET_FILE_FILTER, DesignEditor
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.advanced_section import AdvancedSection
from holo_lab.ui.desktop.widgets.factories import (
    create_check_box,
    create_combo_box,
    create_form,
    create_group_box,
    create_label,
    create_menu_button,
    create_row,
    create_spin_box,
    set_tooltip,
)

_METHODS_TOOLTIP = (
    "auto is twin where the aperture can make the target, and otherwise free, which uses every pixel. fast is a quick "
    "twin, and gs and mraf are baselines for free. The others are the paper's; its networks must be trained first."
)
_MAX_LIVE_PIXEL_COUNT = 256**2
"""A live solve cannot be cancelled, so a larger window waits for Show."""
_LATENT_STEPS_PER_SEED, _LATENT_SEED_COUNT = 50, 4


class HologramControls(QObject):
    """The "Hologram" group box, and the jobs that its buttons start.

    Args:
        page: The page that has the shortcuts.
        editor: The source of the target.
        methods: The names to choose from. Unless they include `auto`, the choice is not under "Advanced".
    """

    result_ready = pyqtSignal(Design, ImageResult)
    latent_changed = pyqtSignal()

    def __init__(self, page: Page, editor: DesignEditor, methods: Sequence[str]) -> None:
        super().__init__(page)
        self._page, self._controller, self._editor = page, page.controller, editor
        self.result: ImageResult | None = None
        """The latest result, from a job or from live mode."""
        self._alternatives_source: tuple[Design, ImageResult] | None = None
        """The design and the result whose alternatives the arrow buttons step through."""
        self._alternative_index = 0

        self.live_check_box = create_check_box(
            "", "A quick hologram for every edit. Beams and large windows wait for Show", True
        )
        self.offline_check_box = create_check_box(
            "Offline: touch no device", "Holograms are computed and predicted, and not shown"
        )
        self.method_combo = create_combo_box(methods, _METHODS_TOOLTIP)
        self.latent_slider = set_tooltip(
            QSlider(Qt.Orientation.Horizontal), "Varies the generator's latent vector, starting from that of the seed"
        )
        self.latent_slider.setMaximum(_LATENT_STEPS_PER_SEED * _LATENT_SEED_COUNT)
        self.solution_count_box = create_spin_box(
            5,
            1,
            MAX_SOLUTION_COUNT,
            "The number of distinct solutions that twin searches for. The paper's methods sample five.",
        )
        self.seed_box = create_spin_box(0, 0, 2**31 - 1, "The same seed gives the same holograms")
        self.correction_count_box = create_spin_box(
            3, 1, MAX_CORRECTION_COUNT, "The number of camera feedback iterations of Refine, one frame each"
        )
        self.propose_button = page.create_job_button(
            "Show",
            "Compute the hologram, show it on the SLM and measure it (Ctrl+Return)",
            self._start_propose_job,
            True,
        )
        self.refine_button = page.create_job_button(
            "Refine", "Show, then correct by camera feedback (Ctrl+R)", self._start_refine_job
        )
        self.previous_button = page.create_job_button(
            "◀", "The previous hologram for this target", partial(self._step_through_alternatives, -1)
        )
        self.next_button = page.create_job_button(
            "▶", "Another hologram for this target", partial(self._step_through_alternatives, 1)
        )
        for button in (self.previous_button, self.next_button):
            button.setFixedWidth(40)
        self.solution_label = create_label(role="dim", wrap=False)
        self.export_button = page.create_job_button(
            "Export…", "Write hologram.png, the exact grey levels (Ctrl+E)", self._export_result
        )
        self.more_button = page.disable_during_jobs(
            create_menu_button(
                "More",
                [
                    ("Show a saved hologram…", self._choose_saved_hologram),
                    ("Holograms for a stack…", partial(self._choose_target_stack, False)),
                    ("Refined holograms for a stack…", partial(self._choose_target_stack, True)),
                    ("Holograms for a stack's shapes alone…", partial(self._choose_target_stack, False, True)),
                    ("Show the idle pattern", self._show_idle_pattern),
                ],
            )
        )
        self._method_form = create_form(("Method", self.method_combo), ("Latent vector", self.latent_slider))
        self._form = create_form(
            ("Solutions", self.solution_count_box), ("Seed", self.seed_box), ("Corrections", self.correction_count_box)
        )
        method_items = [self._method_form, create_row((self.solution_label, 1), self.previous_button, self.next_button)]
        is_advanced = AUTO_METHOD in methods
        self.controls = create_group_box(
            "Hologram",
            self.live_check_box,
            *method_items * (not is_advanced),
            create_row(self.propose_button, self.refine_button),
            create_row(self.export_button, self.more_button),
            AdvancedSection(*method_items * is_advanced, self._form, self.offline_check_box),
        )
        for keys, button in (
            ("Ctrl+Return", self.propose_button),
            ("Ctrl+R", self.refine_button),
            ("Ctrl+E", self.export_button),
        ):
            page.add_shortcut(keys, button.click)
        self.offline_check_box.toggled.connect(self.refresh_state)
        self.method_combo.currentTextChanged.connect(self._update_method_controls)
        self.latent_slider.valueChanged.connect(self.latent_changed)
        editor.canvas.selection_changed.connect(self.refresh_state)
        self._update_method_controls()
        self.set_result(None)

    @property
    def is_live(self) -> bool:
        """Whether edits are displayed on the SLM immediately."""
        return self.is_live_enabled and self.has_live_solver

    @property
    def has_live_solver(self) -> bool:
        """Whether the design and the method have a solver that can follow the mouse."""
        design, method = self._editor.design, self.method_combo.currentText()
        if not design or design.is_field:
            return False
        if not self.uses_whole_panel:
            return True
        is_small = design.window_shape[0] * design.window_shape[1] <= _MAX_LIVE_PIXEL_COUNT
        return is_small and method in (AUTO_METHOD, "free") and not design.peak_counts

    @property
    def uses_whole_panel(self) -> bool:
        """Whether the design's window or the method rules out the aperture."""
        design, method = self._editor.design, METHODS.get(self.method_combo.currentText())
        return bool((design and design.window) or (method and method.family is not MethodFamily.APERTURE))

    @property
    def is_live_enabled(self) -> bool:
        """Whether the settings allow an edit or Undo to change the SLM."""
        is_requested = self.live_check_box.isChecked() and not self.offline_check_box.isChecked()
        return bool(self._controller.bench and is_requested and not self.has_real_traps)

    @property
    def has_real_traps(self) -> bool:
        """Whether a real bench shows traps. They may hold particles, so only Show replaces them."""
        settings = self._controller.snapshot.settings
        return bool(self._controller.lab.display.traps and settings and not is_fully_simulated(settings))

    @property
    def live_method(self) -> str:
        """The method that follows the edits: the selected one if it is a sampler, otherwise `fast`."""
        method = METHODS.get(self.method_combo.currentText())
        return method.name if method and method.is_sampler else "fast"

    def create_live_solver(self, is_live: bool, warm_start: bool) -> Callable[[Lab, Target], ImageResult | None]:
        """Return a function for the device thread that runs `live_method`, offline unless `is_live`.

        It returns None if that method needs a twin and there is none, and for an offline solve of the whole panel.
        """
        method, seed = self.live_method, self.seed_box.value()
        position = seed + self.latent_slider.value() / _LATENT_STEPS_PER_SEED

        uses_whole_panel, window = self.uses_whole_panel, self._editor.canvas.target_window
        calibration = self._controller.snapshot.calibration

        def solve_target(lab: Lab, target: Target) -> ImageResult | None:
            if uses_whole_panel:
                return lab.panel.draw(target, window) if is_live else None
            if method == "fast" and not (calibration and calibration.twin):
                return None
            latent = lab.interpolate_latent(method, position) if method in GLADROW_MODEL_KINDS else None
            return lab.live(
                target, warm_start and is_live, method=method, latent=latent, seed=seed, offline=not is_live
            )

        return solve_target

    def refresh_state(self) -> None:
        """Enable the buttons that the calibration and the job state allow."""
        is_ready, is_online = (
            bool(self._controller.snapshot.geometry and not self._controller.running_job),
            not self.offline_check_box.isChecked(),
        )
        is_field = bool(self._editor.design and self._editor.design.is_field)
        for widget in (self.propose_button, self.export_button):
            widget.setEnabled(is_ready)
        for widget in (self.next_button, self.previous_button):
            widget.setEnabled(is_ready and not is_field)
        for box in (self.method_combo, self.seed_box):
            box.setEnabled(not is_field)
        method = None if is_field else METHODS.get(self.method_combo.currentText())
        self.refine_button.setEnabled(is_ready and is_online and (not method or method.supports_feedback))
        self.propose_button.setText("Show" if is_online else "Compute")
        obstacle = "while traps are up" if self.has_real_traps else "" if self.has_live_solver else "for this target"
        self.live_check_box.setEnabled(is_online and not obstacle)
        self.live_check_box.setText(f"Live: not {obstacle}" if obstacle else "Live: the SLM follows each edit")

    def set_result(self, result: ImageResult | None) -> None:
        """Store a `result` that has no alternatives to step through."""
        self.result, self._alternatives_source = result, None
        self.solution_label.setText("Other solutions")

    def _update_method_controls(self) -> None:
        method = self.method_combo.currentText()
        self.refresh_state()
        self.solution_count_box.setEnabled(method == "twin")
        self._form.setRowVisible(self.solution_count_box, method not in GLADROW_MODEL_KINDS)
        self._method_form.setRowVisible(self.latent_slider, method in GLADROW_MODEL_KINDS)

    def _publish_result(self, design: Design, source: ImageResult, index: int, result: ImageResult) -> None:
        self.result_ready.emit(design, result)
        self.result, self._alternatives_source, self._alternative_index = result, (design, source), index
        alternative_count = len(source.alternatives) if isinstance(source, ApertureResult) else 0
        self.solution_label.setText(f"Solution {index + 1} of {1 + alternative_count}")

    def _require_target(self) -> tuple[Design, Target]:
        design, geometry = self._editor.design, self._controller.snapshot.geometry
        if not (design and geometry and (target := design.render_target(geometry.encoder.spot_px))):
            raise InputError("The design is empty. Click the image to add a spot, or choose a picture.")
        return design, target

    def _get_request_options(self, use_feedback: bool) -> dict[str, Any]:
        method, window = self.method_combo.currentText(), self._editor.design and self._editor.design.window
        return {
            "method": "free" if window and method == AUTO_METHOD else method,
            "window": window,
            "solutions": self.solution_count_box.value() if self.solution_count_box.isEnabled() else 1,
            "seed": self.seed_box.value(),
            "offline": self.offline_check_box.isChecked(),
            "feedback": self.correction_count_box.value() if use_feedback else 0,
        }

    def _start_propose_job(self, use_feedback: bool = False) -> None:
        design, options = self._editor.design, self._get_request_options(use_feedback)
        if design and design.is_field:
            self._start_field_job(design, options)
            return
        design, target = self._require_target()
        if design.image is not None and not design.shapes:  # The search for a larger window needs its full resolution.
            target = Target(design.image * np.float32(design.peak_counts or 1), target.shape_only)

        def on_finished(results: list[ImageResult]) -> None:
            (result,) = results
            self._publish_result(design, result, 0, result)
            if (window := _get_offered_window(design, result, options["method"])) and design is self._editor.design:
                with QSignalBlocker(self._editor):  # Live mode would show a worse hologram meanwhile.
                    self._editor.set_window(window)
                self._start_propose_job(use_feedback)
                return
            text = f"Computed in {result.seconds:.2f} s by the method {result.method}."
            if result.measured_nrmse is not None:
                frames_text = f"{result.frames} frame{'s' * (result.frames != 1)}"
                text += f" NRMSE on the camera: {result.measured_nrmse:.3f}, after {frames_text}."
            self._controller.show_message(text)

        self._controller.start_job(
            "Refining" if use_feedback else "Computing the hologram",
            lambda lab, job: lab.propose(target, job=job, **options),
            on_finished,
            requires_bench=not options["offline"],
            allows_recording=True,
        )

    def _start_field_job(self, design: Design, options: dict[str, Any]) -> None:
        window, shared_options = (
            self._editor.canvas.target_window,
            {name: options[name] for name in ("feedback", "offline")},
        )

        def compute_result(lab: Lab, job: Job) -> ImageResult:
            if beam := design.beam:
                arguments: dict[str, Any] = {**shared_options, **beam.parameters}
                return lab.beam(beam.kind, np.array(beam.center_xy), job=job, **arguments)
            assert design.image is not None
            return lab.propose(design.image, window=window, job=job, **shared_options)[0]

        self._controller.start_job(
            "Refining" if options["feedback"] else "Computing the hologram",
            compute_result,
            lambda result: self._publish_result(design, result, 0, result),
            requires_bench=not options["offline"],
            allows_recording=True,
        )

    def _start_refine_job(self) -> None:
        self._start_propose_job(use_feedback=True)

    def _step_through_alternatives(self, offset: int) -> None:
        """Show the alternative at `offset` from the current one. Past the last one, propose with a new seed."""
        (design, target), index, offline = (
            self._require_target(),
            max(self._alternative_index + offset, 0),
            self.offline_check_box.isChecked(),
        )
        source = (
            self._alternatives_source[1]
            if self._alternatives_source and self._alternatives_source[0] is design
            else None
        )
        if not isinstance(source, ApertureResult) or index > len(source.alternatives):
            self.seed_box.setValue(self.seed_box.value() + bool(source))
            self._start_propose_job()
            return
        self._controller.start_job(
            "Showing a solution",
            lambda lab, job: lab.show_alternative(source, target, index, offline),
            partial(self._publish_result, design, source, index),
            requires_bench=not offline,
        )

    def _export_result(self) -> None:
        if not (result := self.result):
            raise InputError("There is no hologram to export yet. Draw something, and press Show.")
        export_to_new_directory(
            self._controller, "hologram", lambda lab, output_directory, job: lab.save(result, output_directory)
        )

    def _choose_target_stack(self, use_feedback: bool, shape_only: bool = False) -> None:
        def start_stack_job(path: Path) -> None:
            options = self._get_request_options(use_feedback)
            options |= {"shape_only": True} if shape_only else {"brightness": self._editor.peak_box.value() or None}
            output_directory = get_unique_directory(self._controller.lab.workspace.results, path.stem)

            def write_stack(lab: Lab, job: Job) -> None:
                deque(lab.proposals(path, output_directory, job=job, **options), maxlen=0)

            self._controller.start_job(
                "Computing the hologram",
                write_stack,
                lambda _: notify_directory_written(self._controller, output_directory),
                requires_bench=not options["offline"],
            )

        dialogs.choose_input_file(
            self._page, "Choose a stack of targets", Path.home(), TARGET_FILE_FILTER, start_stack_job
        )

    def _choose_saved_hologram(self) -> None:
        controller = self._controller

        def start_show_job(path: Path) -> None:
            message = f"The SLM shows {path}."
            controller.start_job(
                "Showing",
                lambda lab, job: lab.show(path),
                lambda _: controller.show_message(message),
                requires_bench=True,
            )

        file_filter = "Holograms (*.png *.bmp *.tif *.tiff)"
        dialogs.choose_input_file(
            self._page, "Choose a hologram", controller.lab.workspace.results, file_filter, start_show_job
        )

    def _show_idle_pattern(self) -> None:
        self.live_check_box.setChecked(False)
        if self._controller.bench:
            self._controller.start_job("Showing the idle pattern", lambda lab, job: lab.idle())


def _get_offered_window(design: Design, result: ImageResult, method: str) -> Roi | None:
    """Return a larger window for a picture that the ROI cannot resolve, unless the user chose a window or a method."""
    is_automatic = method == AUTO_METHOD and not design.window and design.image is not None and result.method == "free"
    return result.shortfall.offered_window if is_automatic and result.shortfall else None
