"""The bar that shows the running job."""

import time

from PyQt6.QtWidgets import QProgressBar, QWidget

from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.widgets.factories import create_button, create_label, create_row, set_role
from holo_lab.ui.desktop.widgets.formatting import format_duration

_UPDATE_INTERVAL_S = 0.1


class JobBar(QWidget):
    """The job's title, stage, progress and remaining time, with Pause and Stop. Otherwise, the workspace's path."""

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__()
        self._controller, self._update_due_s = controller, 0.0
        self._stage_start: tuple[object, float, int] = (None, 0.0, 0)
        """The current stage, and the time and progress at its start, from which the remaining time is estimated."""
        self.title_label, self.time_label = create_label(wrap=False), create_label(role="dim", wrap=False)
        self.stage_label = create_label(role="dim", wrap=False)
        for label in (self.title_label, self.stage_label):
            label.setMinimumWidth(50)
        self.progress_bar = QProgressBar()
        self.progress_bar.setFixedWidth(240)
        self.pause_button = create_button("Pause", "Pause or resume the job", self._toggle_pause)
        self.stop_button = create_button(
            "Stop", "Cancel the job; its stored data is kept (Ctrl+.)", controller.cancel_job
        )
        layout = create_row(
            self.title_label,
            (self.stage_label, 1),
            self.time_label,
            self.progress_bar,
            self.pause_button,
            self.stop_button,
        )
        layout.setContentsMargins(12, 2, 12, 4)
        self.setLayout(layout)
        self.setFixedHeight(self.sizeHint().height())
        controller.state_changed.connect(self._update_widgets)
        controller.ticked.connect(self._on_tick)

    def _toggle_pause(self) -> None:
        if running_job := self._controller.running_job:
            (running_job.job.resume if running_job.job.paused else running_job.job.pause)()
            self._update_widgets()

    def _on_tick(self) -> None:
        if self._controller.running_job and time.monotonic() >= self._update_due_s:
            self._update_due_s = time.monotonic() + _UPDATE_INTERVAL_S
            self._update_widgets()

    def _update_widgets(self) -> None:
        running_job = self._controller.running_job
        for widget in (self.time_label, self.progress_bar, self.stop_button):
            widget.setVisible(bool(running_job))
        self.pause_button.setVisible(bool(running_job and running_job.pausable))
        set_role(self.title_label, "" if running_job else "dim")
        if not running_job:
            self.title_label.setText(f"Workspace: {self._controller.lab.workspace.root}")
            self.stage_label.clear()
            return
        job, progress = running_job.job, running_job.job.progress
        stage = "stopping" if job.cancelled else "paused" if job.paused else progress.stage
        count = f", {progress.done:,} of {progress.total:,}" if progress.total else ""
        self.title_label.setText(running_job.title)
        self.stage_label.setText(stage + count)
        self.pause_button.setText("Resume" if job.paused else "Pause")
        self.progress_bar.setMaximum(1000 if progress.total else 0)
        self.progress_bar.setValue(1000 * progress.done // max(progress.total, 1))

        now_s, key = time.monotonic(), (id(running_job), stage)
        if self._stage_start[0] != key:
            self._stage_start = key, now_s, progress.done
        _, start_s, initial_count = self._stage_start
        if progress.total and progress.done > initial_count and now_s > start_s + 1:
            remaining_s = (progress.total - progress.done) * (now_s - start_s) / (progress.done - initial_count)
            self.time_label.setText(f"{format_duration(remaining_s)} left")
        else:
            self.time_label.setText(format_duration(now_s - running_job.start_time_s))
