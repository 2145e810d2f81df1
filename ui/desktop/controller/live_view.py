"""The part of the live view that runs on the device thread: frames, and periodic drift measurements."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from holo_lab.app.hardware.live_view import LiveFrame, capture_live_frame
from holo_lab.app.lab import Lab
from holo_lab.calibration.common.records import BenchGeometry
from holo_lab.core.errors import HoloLabError, OpticalSignalError
from holo_lab.core.jobs import Job, Progress
from holo_lab.core.records import NO_CAMERA_DRIVER, Roi
from holo_lab.drivers.bench import Bench

if TYPE_CHECKING:
    from holo_lab.app.recordings.recorder import CameraRecorder

RETRY_INTERVAL_S, DRIFT_INTERVAL_S, MIN_STATIC_TIME_S = 2.0, 20.0, 2.0
_PAUSE_POLL_INTERVAL_S = 0.01
RECORDING_TIME_FRACTION = 0.5
"""The device thread's time fraction for recorded frames during a drag or a job."""
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LiveViewSettings:
    """The frames that a page needs. The default only monitors the devices and saturation."""

    period_s: float = 1.0
    whole_sensor: bool = False
    exposure_s: float | None = None
    window: Roi | None = None
    """The sensor window to read instead of the ROI."""
    time_fraction: float = 0.04
    """During a drag, the fraction of the time for frames that are slow enough to delay a hologram."""

    @property
    def uses_calibrated_readout(self) -> bool:
        """Whether frames have the calibration's ROI and exposure."""
        return not (self.whole_sensor or self.exposure_s or self.window)


class LiveViewPoller:
    """Holds the latest frame. `on_error_changed` gets the error when frames stop, and None when they resume."""

    def __init__(self, lab: Lab, on_error_changed: Callable[[Exception | None], None]) -> None:
        self._lab, self._on_error_changed = lab, on_error_changed
        self.settings = LiveViewSettings()
        self.frame: LiveFrame | None = None
        self.frame_time_s: float | None = None
        """The time that the camera takes for one frame of the ROI."""
        self.error: Exception | None = None
        """The error that has stopped the frames."""
        self.drift_error: OpticalSignalError | None = None
        """The error that prevented a drift measurement on the displayed hologram."""
        self.recorder: CameraRecorder | None = None
        """While it is set, it captures the frames, with its own window and exposure."""
        self.recording_period_s: float | None = None
        self.recording_error: HoloLabError | None = None
        """The error that has ended the recording."""
        self._retry_due_s = self._drift_due_s = self._recording_due_s = self._recording_duration_s = 0.0
        self._levels: object = None

    def reset_state(self) -> None:
        """Discard the frame and the errors, after a disconnection."""
        self.frame = self.error = self.drift_error = None

    def poll_frame(self, geometry: BenchGeometry | None) -> None:
        """Capture one frame, and measure the drift if that is due.

        After an error it retries without disconnecting: the cause may be a desktop notification over the hologram,
        and a disconnection would drop the traps.
        """
        bench = self._lab.session.connected_bench
        if not bench or (self.error and time.monotonic() < self._retry_due_s):
            return
        try:
            if not self._record_frame(bench):
                self._capture_frame(bench, geometry)
                self._update_drift(bench)
        except Exception as error:
            previous_error, self.error, self.frame = self.error, error, None
            self._retry_due_s = time.monotonic() + RETRY_INTERVAL_S
            if not previous_error:
                _logger.warning("The live view stopped; retrying every %g s: %s", RETRY_INTERVAL_S, error)
                self._on_error_changed(error)
        else:
            if self.error:
                self.error = None
                _logger.info("The live view resumed")
                self._on_error_changed(None)

    def record_due_frame(self, step_period_s: float | None = None) -> None:
        """Capture the recording's next frame if it is due, from within a job.

        Args:
            step_period_s: The time from the last hologram to the next. A frame that would end later is postponed.
        """
        bench = self._lab.session.connected_bench
        if not (bench and self.recorder) or time.monotonic() < self._recording_due_s:
            return
        # The factor allows for the variation of a frame's duration.
        if (
            step_period_s is None
            or bench.clock.now() + 2 * self._recording_duration_s < bench.shown_at_s + step_period_s
        ):
            self._record_frame(bench, is_playing=True)

    def _record_frame(self, bench: Bench, is_playing: bool = False) -> bool:
        """Return whether a recorder has captured the frame."""
        if not (recorder := self.recorder) or recorder.bench is not bench or self.recording_error:
            return False
        start_s = time.monotonic()
        try:
            self.frame = recorder.record_frame(wait_until_settled=False, is_playing=is_playing)
        except HoloLabError as error:
            _logger.warning("The recording stopped: %s", error)
            self.recording_error = error
            return False
        self._recording_duration_s, period_s = time.monotonic() - start_s, self.recording_period_s or 0.0
        # A frame that had to wait for a checkpoint shortens the next interval, which keeps the mean rate.
        self._recording_due_s = max(
            min(self._recording_due_s, start_s) + period_s,
            start_s + max(period_s / 2, self._recording_duration_s / RECORDING_TIME_FRACTION),
        )
        return True

    def _capture_frame(self, bench: Bench, geometry: BenchGeometry | None) -> None:
        if bench.identity.camera_driver == NO_CAMERA_DRIVER:
            bench.check_panel()
            return
        settings, start_s = self.settings, time.perf_counter()
        roi = geometry.readout.roi if geometry and geometry.bench == bench.identity else None
        default_exposure_s = geometry.readout.exposure_s if geometry else bench.settings.camera.exposure_ms / 1e3
        window = settings.window if settings.window and settings.window.is_within(bench.identity.sensor_shape) else roi
        self.frame = capture_live_frame(
            bench, None if settings.whole_sensor else window, settings.exposure_s or default_exposure_s
        )
        if roi and settings.uses_calibrated_readout:
            duration_s = time.perf_counter() - start_s
            self.frame_time_s = duration_s if self.frame_time_s is None else min(duration_s, 1.1 * self.frame_time_s)

    def _update_drift(self, bench: Bench) -> None:
        """Measure only once the hologram is static, and only if the camera's settings need not change."""
        now_s = time.monotonic()
        if bench.levels is not self._levels:
            self._levels, self.drift_error = bench.levels, None
            self._drift_due_s = max(self._drift_due_s, now_s + MIN_STATIC_TIME_S)
        if now_s >= self._drift_due_s and self.settings.uses_calibrated_readout:
            try:
                self._lab.update_drift()
                self.drift_error, self._drift_due_s = None, now_s + DRIFT_INTERVAL_S
            except OpticalSignalError as error:
                if not self.drift_error:
                    _logger.warning("The drift measurement failed: %s", error)
                self.drift_error, self._drift_due_s = error, now_s + RETRY_INTERVAL_S


class RecordingJob(Job):
    """A job at whose checkpoints a recording captures frames. No measurement may rely on the time between two.

    Playback has a checkpoint just after each hologram, where a frame has the most time before the next.

    Args:
        on_progress: As for `Job`.
        poller: Holds the recorder, if there is one.
        step_rate_hz: The rate at which the job plays holograms, if it does.
    """

    def __init__(
        self, on_progress: Callable[[Progress], None], poller: LiveViewPoller, step_rate_hz: float | None
    ) -> None:
        super().__init__(on_progress)
        self._poller, self._step_rate_hz = poller, step_rate_hz

    def run_checkpoint(self) -> None:
        """Capture a due frame, also repeatedly during a pause."""
        self._poller.record_due_frame()
        while self.paused:
            time.sleep(_PAUSE_POLL_INTERVAL_S)
            self._poller.record_due_frame()
        super().run_checkpoint()

    def raise_if_cancelled(self) -> None:
        """Also capture a due frame if it ends before the next step, since slow playback calls this while it waits."""
        super().raise_if_cancelled()
        if self._step_rate_hz:
            self._poller.record_due_frame(1 / self._step_rate_hz)
