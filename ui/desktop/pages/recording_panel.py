"""The Camera page's controls for recording the live view."""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from PyQt6.QtWidgets import QWidget

from holo_lab.app.lab import Lab
from holo_lab.core.jobs import Job
from holo_lab.ui.desktop.controller.live_view import LiveViewSettings
from holo_lab.ui.desktop.controller.notifications import Notification, NotificationLevel, format_error_for_gui
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_column,
    create_combo_box,
    create_double_spin_box,
    create_form,
    create_group_box,
    create_label,
)

if TYPE_CHECKING:
    from holo_lab.app.recordings.recorder import CameraRecorder

_SUFFIXES = {"HDF5": ".h5", "TIFF": ".tif"}


class RecordingPanel(QWidget):
    """Starts and stops a recording, which goes on behind other pages.

    Args:
        controller: Its live view captures the frames.
        get_view_settings: Returns the area and the exposure to record.
    """

    def __init__(self, controller: WorkspaceController, get_view_settings: Callable[[], LiveViewSettings]) -> None:
        super().__init__()
        self._controller, self._get_view_settings = controller, get_view_settings
        self.format_combo = create_combo_box(_SUFFIXES, "HDF5 is one file. TIFF is frames, holograms and a table")
        self.rate_box = create_double_spin_box(20, 0.01, 1000, "The camera may be slower", "frames/s")
        self.duration_box = create_double_spin_box(
            60, 0, 1e6, "The recording ends by itself after this time", "s", 1, "until stopped"
        )
        self.record_button = create_button(
            "Record", "Store the frames among the results, each with its time and its hologram", self._toggle_recording
        )
        self.state_label = create_label(role="error")
        form = create_form(("Format", self.format_combo), ("Rate", self.rate_box), ("Duration", self.duration_box))
        self.setLayout(create_column(create_group_box("Recording", form, self.record_button, self.state_label)))
        controller.ticked.connect(self._poll_recorder)
        controller.state_changed.connect(self._update_widgets)
        self._update_widgets()

    def _toggle_recording(self) -> None:
        if self._controller.live_view.recorder:
            self._stop_recording()
            return
        controller, settings, period_s = self._controller, self._get_view_settings(), 1 / self.rate_box.value()
        name = f"{datetime.now():%Y%m%d-%H%M%S-%f}{_SUFFIXES[self.format_combo.currentText()]}"
        geometry = controller.snapshot.geometry
        window = geometry.readout.roi if geometry and not settings.whole_sensor else None

        def create_recorder(lab: Lab, job: Job) -> "CameraRecorder":
            return lab.record(lab.workspace.results / "recordings" / name, window, settings.exposure_s)

        def on_created(recorder: "CameraRecorder") -> None:
            controller.set_recorder(recorder, period_s)
            self._update_widgets()
            controller.show_message(f"Recording to {recorder.path}.", ("Stop recording", self._stop_recording))

        controller.start_job("Starting the recording", create_recorder, on_created, requires_bench=True)

    def _stop_recording(self) -> None:
        controller = self._controller
        recorder, error = controller.live_view.recorder, controller.live_view.recording_error
        if not recorder:
            return

        def on_closed(_: None) -> None:
            text = f"{format_error_for_gui(error)} {recorder.format_summary()}".strip()
            level = NotificationLevel.ERROR if error else NotificationLevel.INFO
            action = "Open the directory", partial(dialogs.open_with_system, recorder.path.parent)
            controller.post_notification(Notification(text, level, action if recorder.frame_count else None))

        controller.set_recorder(None)
        controller.submit_to_device_thread(lambda lab: recorder.close(), on_closed)
        self._update_widgets()

    def _poll_recorder(self) -> None:
        controller = self._controller
        if not (recorder := controller.live_view.recorder):
            return
        self.state_label.setText(f"● {recorder.frame_count:,} frames in {recorder.elapsed_s:.0f} s")
        has_ended = 0 < self.duration_box.value() <= recorder.elapsed_s
        if has_ended or controller.live_view.recording_error or recorder.bench is not controller.bench:
            self._stop_recording()

    def _update_widgets(self) -> None:
        is_recording = bool(self._controller.live_view.recorder)
        self.record_button.setText("Stop recording" if is_recording else "Record")
        self.record_button.setEnabled(is_recording or not self._controller.running_job)
        self.state_label.setVisible(is_recording)
        for widget in (self.format_combo, self.rate_box, self.duration_box):
            widget.setEnabled(not is_recording)
