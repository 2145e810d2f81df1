"""The controller of one open workspace: its `Lab`, the running job and the latest frame."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from PyQt6.QtCore import QObject, Qt, pyqtSignal
from PyQt6.QtWidgets import QWidget

from holo_lab.app.config.external_drivers import list_external_drivers
from holo_lab.app.hardware.live_view import LiveFrame
from holo_lab.app.lab import Lab
from holo_lab.app.snapshot import WorkspaceSnapshot
from holo_lab.core.errors import DeviceError, HoloLabError, JobCancelledError
from holo_lab.core.jobs import Job, Progress
from holo_lab.drivers.bench import Bench
from holo_lab.ui.desktop.controller.device_thread import DeviceThread
from holo_lab.ui.desktop.controller.display_history import DisplayHistory, HistoryEntry
from holo_lab.ui.desktop.controller.live_view import (
    RECORDING_TIME_FRACTION,
    LiveViewPoller,
    LiveViewSettings,
    RecordingJob,
)
from holo_lab.ui.desktop.controller.notifications import (
    Notification,
    NotificationAction,
    NotificationLevel,
    format_error_for_gui,
)
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.view_updates import ViewUpdateScheduler
from holo_lab.ui.desktop.widgets import dialogs

if TYPE_CHECKING:
    from holo_lab.app.recordings.recorder import CameraRecorder

T = TypeVar("T")
TICK_INTERVAL_MS = 15
_logger = logging.getLogger(__name__)


def connect_devices(lab: Lab, job: Job) -> None:
    """Open the SLM, the camera and the laser's link, on the device thread. Emission is not changed."""
    job.report_progress("connecting")
    _ = lab.session.bench, lab.session.connect_laser()


@dataclass(kw_only=True, eq=False)
class RunningJob:
    """The GUI's record of a job. `title` is only for display; `owner` identifies who started it."""

    title: str
    owner: object
    pausable: bool
    on_progress: Callable[[Progress], None] | None
    progress_updates: deque[Progress] = field(default_factory=lambda: deque(maxlen=200))
    start_time_s: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.job = Job(self.progress_updates.append)


class WorkspaceController(QObject):
    """Used from the GUI thread. Submitted functions run on other threads, and their callbacks on the GUI thread.

    `on_success` receives the function's result. `on_error` receives its exception, and defaults to `show_error`.
    """

    state_changed = pyqtSignal()
    """`running_job`, `snapshot`, `bench` or `live_view_error` may have changed."""
    ticked = pyqtSignal()
    notification_posted = pyqtSignal(Notification)
    workspace_requested = pyqtSignal()
    page_requested = pyqtSignal(PageId)
    _callback_posted = pyqtSignal(object)

    def __init__(self, workspace: str | Path | None, main_window: QWidget) -> None:
        self.lab = Lab(workspace)
        super().__init__(main_window)
        self.main_window = main_window
        self.snapshot = WorkspaceSnapshot()
        self.running_job: RunningJob | None = None
        self.live_view = LiveViewPoller(
            self.lab, lambda error: self._callback_posted.emit(partial(self._on_live_view_error_changed, error))
        )
        self.drift: tuple[float, float, float] | None = None
        """The latest (x in px, y in px, relative power) since the calibration."""
        self.is_laser_emitting = False
        """The latest reading of the status bar's laser indicator."""
        self.laser_off_count = 0
        """The number of laser-off requests so far."""
        self._page_period_s: float | None = None
        self._approved_drivers, self._is_closed = frozenset[str](), False
        self._callback_posted.connect(self._run_callback, Qt.ConnectionType.QueuedConnection)
        self._device_thread = DeviceThread(lambda: self.live_view.poll_frame(self.snapshot.geometry))
        self._thread_pool = ThreadPoolExecutor(2, "holo-lab pool")
        self._urgent_pool = ThreadPoolExecutor(1, "holo-lab urgent")
        self.display_history = DisplayHistory(self, self)
        self.ticked.connect(self._poll_display)
        self.state_changed.connect(lambda: self.display_history.set_job_running(bool(self.running_job)))
        self.view_updates = ViewUpdateScheduler(self, self._on_tick, TICK_INTERVAL_MS)

    @property
    def bench(self) -> Bench | None:
        """The connected bench. The GUI thread may read only its `identity`, `levels` and `is_idle`."""
        return self.lab.session.connected_bench

    @property
    def hologram_validity_key(self) -> object:
        """A value that changes with the connection and the calibration, which makes earlier holograms invalid."""
        return self.bench, self.snapshot.calibration and self.snapshot.calibration.name

    @property
    def frame(self) -> LiveFrame | None:
        """The latest frame, from the live view or from a job."""
        return self.live_view.frame

    @property
    def live_view_error(self) -> Exception | None:
        """The error that has stopped the live view."""
        return self.live_view.error

    @property
    def calibration_error_text(self) -> str:
        """Why the snapshot lacks the bench settings or the calibration; empty if it has both."""
        return format_error_for_gui(self.snapshot.error)

    def start_job(
        self,
        title: str,
        function: Callable[[Lab, Job], T],
        on_success: Callable[[T], object] | None = None,
        *,
        on_progress: Callable[[Progress], None] | None = None,
        requires_bench: bool = False,
        pausable: bool = False,
        owner: object = None,
        allows_recording: bool = False,
        step_rate_hz: float | None = None,
    ) -> None:
        """Run `function` on the device thread and then refresh `snapshot`. A second concurrent job is refused.

        Args:
            title: The name in the job bar and in the log.
            function: The blocking work.
            on_success: Receives the result.
            on_progress: Receives the progress reports.
            requires_bench: Connect the devices first, once the user has approved any external drivers.
            pausable: Offer the Pause button.
            owner: The object for which `is_running_job_of` is true.
            allows_recording: A recording continues at the job's checkpoints, with its own window and exposure.
            step_rate_hz: With `allows_recording`: the rate at which the job plays holograms.
        """

        def connect_and_run(lab: Lab, job: Job) -> T:
            connect_devices(lab, job)
            return function(lab, job)

        running_job = RunningJob(title=title, owner=owner, pausable=pausable, on_progress=on_progress)
        if allows_recording:
            running_job.job = RecordingJob(running_job.progress_updates.append, self.live_view, step_rate_hz)
        start = partial(self._submit_job, running_job, connect_and_run if requires_bench else function, on_success)
        if requires_bench:
            self.confirm_external_drivers(start)
        else:
            start()

    def is_running_job_of(self, owner: object) -> bool:
        """Return whether a job is running that was started with this `owner`."""
        return self.running_job is not None and self.running_job.owner is owner

    def cancel_job(self) -> None:
        """Request the cancellation of the running job, if there is one."""
        if self.running_job:
            self.running_job.job.cancel()

    def reload_snapshot(self, title: str) -> None:
        """Read the workspace again, as a job named `title`."""
        self.start_job(title, lambda lab, job: None)

    def start_connect_job(self, on_success: Callable[[], object] = lambda: None) -> None:
        """Connect the devices that are not connected yet."""
        self.start_job("Connecting", lambda lab, job: None, lambda _: on_success(), requires_bench=True)

    def submit_coalesced(
        self,
        coalesce_key: object,
        function: Callable[[Lab], T],
        on_success: Callable[[T], object],
        on_error: Callable[[Exception], object] | None = None,
    ) -> None:
        """Run a short `function` on the device thread, unless a job is running.

        A pending call with the same `coalesce_key` is dropped, so that no backlog builds up during a drag.
        `view_updates` defers the views until the call has finished.
        """
        call_id = object()

        def run_call() -> None:
            self._call_with_callbacks(partial(function, self.lab), on_success, on_error or self.show_error)
            self._callback_posted.emit(partial(self.view_updates.resume_updates, call_id))

        if not self.running_job:
            self.view_updates.defer_updates(call_id)
            self._device_thread.submit_call(run_call, coalesce_key)

    def submit_to_device_thread(
        self,
        function: Callable[[Lab], T],
        on_success: Callable[[T], object],
        on_error: Callable[[Exception], object] | None = None,
    ) -> None:
        """Run a short `function` that needs the `Lab`, after any running job."""
        self._device_thread.submit_call(
            partial(self._call_with_callbacks, partial(function, self.lab), on_success, on_error or self.show_error)
        )

    def submit_to_thread_pool(
        self,
        function: Callable[[], T],
        on_success: Callable[[T], object] | None = None,
        on_error: Callable[[Exception], object] | None = None,
        urgent: bool = False,
    ) -> None:
        """Run a `function` that uses neither SLM nor camera, even during a job. `urgent` has its own thread."""
        if not self._is_closed:
            (self._urgent_pool if urgent else self._thread_pool).submit(
                self._call_with_callbacks, function, on_success, on_error or self.show_error
            )

    def confirm_external_drivers(self, on_confirmed: Callable[[], object], laser_only: bool = False) -> None:
        """Call `on_confirmed` once the user has approved the external driver code that bench.toml names, if any."""
        try:
            drivers = list_external_drivers(self.lab.session.settings, laser_only) - self._approved_drivers
        except HoloLabError as error:
            self.show_error(error)
            return
        if not drivers:
            on_confirmed()
            return

        def approve_drivers() -> None:
            self._approved_drivers |= drivers
            self.confirm_external_drivers(on_confirmed, laser_only)

        dialogs.request_confirmation(
            self.main_window,
            "This workspace's bench.toml names driver code that is not part of holo-lab:\n\n"
            + "\n".join(name[:200] for name in sorted(drivers))
            + "\n\nIt can do anything that you can do on this computer. Run it only if you trust where it came from.",
            "Run the drivers",
            approve_drivers,
        )

    def connect_bench(self) -> None:
        """Connect the devices, or reconnect them if the live view has failed."""
        if self.live_view_error:
            self.disconnect_bench(self.connect_bench)
        else:
            self.start_connect_job()

    def disconnect_bench(self, on_success: Callable[[], object] = lambda: None) -> None:
        """Close the devices, as a job."""
        self.start_job("Disconnecting", lambda lab, job: lab.close(), lambda _: on_success())

    def restore_hologram(self, entry: HistoryEntry) -> None:
        """Show the hologram of `entry` again, as a job, and then emit `display_history.restored`."""
        history = self.display_history

        def on_restored(_: object) -> None:
            if history.current_entry:
                history.restored.emit(history.current_entry)

        if entry is not history.current_entry:
            self.start_job("Restoring a hologram", lambda lab, job: entry.hologram.restore_hologram(lab), on_restored)

    def set_live_view(self, settings: LiveViewSettings | None) -> None:
        """Apply `settings` to the live view. None stops polling the camera."""
        self.live_view.settings = settings or self.live_view.settings
        self._page_period_s = settings.period_s if settings else None
        self._update_poll_period()

    def set_recorder(self, recorder: "CameraRecorder | None", period_s: float | None = None) -> None:
        """Let `recorder` capture the live view every `period_s`, on any page. None ends that, and closes no file."""
        self.live_view.recorder, self.live_view.recording_error = recorder, None
        self.live_view.recording_period_s = period_s
        self._update_poll_period()

    def _update_poll_period(self) -> None:
        if self.live_view.recording_period_s:
            self._device_thread.set_poll_period(self.live_view.recording_period_s, RECORDING_TIME_FRACTION)
        else:
            self._device_thread.set_poll_period(self._page_period_s, self.live_view.settings.time_fraction)

    def post_notification(self, notification: Notification) -> None:
        """Show `notification` in the message bar and in the window's log."""
        self.notification_posted.emit(notification)

    def show_message(self, text: str, action: NotificationAction | None = None) -> None:
        """Post an informational `text`, with a button for `action`."""
        self.post_notification(Notification(text, action=action))

    def show_error(self, error: BaseException) -> None:
        """Post `error`."""
        notification = Notification.from_error(error)
        if notification.details:
            _logger.warning("Unexpected error in the desktop app", exc_info=error)
        else:
            _logger.warning("Shown in the desktop app: %s", notification.text)
        self.post_notification(notification)

    def close(self) -> None:
        """Cancel any job, join the threads and close the devices."""
        if self._is_closed:
            return
        self._is_closed = True
        self.view_updates.stop_timer()
        self.cancel_job()
        self._device_thread.stop_thread()
        self._urgent_pool.shutdown()
        try:
            with self.live_view.recorder or nullcontext():
                self.lab.close()
        finally:
            self._thread_pool.shutdown()

    def _submit_job(
        self, running_job: RunningJob, function: Callable[[Lab, Job], T], on_success: Callable[[T], object] | None
    ) -> None:
        if self.running_job:
            self.post_notification(
                Notification(
                    f"{self.running_job.title} is still running. Wait for it, or stop it.", NotificationLevel.WARNING
                )
            )
            return
        self.running_job = running_job
        self._device_thread.submit_call(partial(self._run_job, running_job, function, on_success))
        self.state_changed.emit()

    def _run_job(
        self, running_job: RunningJob, function: Callable[[Lab, Job], T], on_success: Callable[[T], object] | None
    ) -> None:
        result: Any = None
        error, snapshot = None, self.snapshot
        try:
            try:
                result = function(self.lab, running_job.job)
            finally:
                snapshot = self.lab.read_snapshot()
        except (Exception, SystemExit) as job_error:  # A plug-in may call sys.exit.
            error = job_error
        self._callback_posted.emit(
            partial(self._on_job_finished, running_job, snapshot, error, on_success and partial(on_success, result))
        )

    def _on_job_finished(
        self,
        running_job: RunningJob,
        snapshot: WorkspaceSnapshot,
        error: BaseException | None,
        on_success: Callable[[], object] | None,
    ) -> None:
        self._dispatch_progress()
        if snapshot.calibration is not self.snapshot.calibration:
            self.drift = None
        self.running_job, self.snapshot = None, snapshot
        if not self.bench:
            self.drift = None
            self.live_view.reset_state()
        self.state_changed.emit()
        if isinstance(error, JobCancelledError):
            self.show_message(f"{running_job.title} was stopped. Its stored data is kept.")
        elif error:
            self.show_error(error)
        elif on_success:
            on_success()

    def _call_with_callbacks(
        self,
        function: Callable[[], T],
        on_success: Callable[[T], object] | None,
        on_error: Callable[[Exception], object],
    ) -> None:
        try:
            result = function()
        except Exception as error:
            self._callback_posted.emit(partial(on_error, error))
        else:
            if on_success:
                self._callback_posted.emit(partial(on_success, result))

    def _run_callback(self, call: Callable[[], object]) -> None:
        if not self._is_closed:
            call()

    def _on_live_view_error_changed(self, error: Exception | None) -> None:
        self.state_changed.emit()
        if error is None:
            self.show_message("The devices respond again.")
        elif isinstance(error, DeviceError):
            self.post_notification(Notification.from_error(error, ("Connect again", self.connect_bench)))
        else:
            self.show_error(error)

    def _on_tick(self) -> None:
        latest_frame = self.bench.latest_frame if self.running_job and self.bench else None
        if latest_frame and not self.live_view_error and not (self.frame and self.frame.raw is latest_frame[0]):
            self.live_view.frame = LiveFrame(*latest_frame)
        if not self.running_job:
            self.drift = self.lab.context.cached_drift or self.drift
        self._dispatch_progress()
        self.ticked.emit()

    def _poll_display(self) -> None:
        """Update the history, unless a live call has shown a hologram whose result, and so its name, is still due."""
        content = self.lab.display.get_content()
        if content.result or content.traps or not self.view_updates.is_call_pending:
            self.display_history.poll_display()

    def _dispatch_progress(self) -> None:
        running_job = self.running_job
        while running_job and running_job.progress_updates:
            update = running_job.progress_updates.popleft()
            if "x_px" in update.values:
                self.drift = update.values["x_px"], update.values["y_px"], update.values["power"]
            if running_job.on_progress:
                running_job.on_progress(update)
