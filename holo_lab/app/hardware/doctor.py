"""Bench diagnostics: opens each device, measures the bench's behaviour, and reports remedies."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import StrEnum

from PIL import Image

from holo_lab.app.config.host_checks import describe_unused_gpu, is_on_network_share
from holo_lab.app.hardware.session import Session
from holo_lab.app.hardware.speckle_probe import (
    FRAMES_PER_PATTERN,
    MIN_TIMING_CONTRAST,
    MIN_VISIBLE_CONTRAST,
    SpeckleResponse,
    find_unsaturated_exposure,
    get_configured_exposure,
    measure_speckle_response,
)
from holo_lab.app.hardware.video_probe import MAX_SHIFT_DECORRELATION, VideoProbe
from holo_lab.calibration.geometry.settle_time import measure_settle_time
from holo_lab.core.errors import HoloLabError, JobCancelledError
from holo_lab.core.idle_pattern import create_idle_levels
from holo_lab.core.jobs import Job
from holo_lab.core.records import NO_CAMERA_DRIVER, Roi
from holo_lab.core.settings import PAPER_ROI_PX
from holo_lab.core.storage import write_atomically
from holo_lab.drivers.bench import DEFAULT_SETTLE_S, Bench
from holo_lab.drivers.correction import CorrectedSlm
from holo_lab.drivers.loading import build_driver, open_slm
from holo_lab.drivers.options import is_simulated

_logger = logging.getLogger(__name__)

_MIN_TWO_PI_FRACTION = 0.95
"""Of the top level. Phase steps of the remaining 0.05 waves at the wraps cost under 1% of the light."""
_TIMED_FRAME_COUNT = 10
_MAX_TIMING_EXPOSURE_S = 0.05
"""The longest exposure that resolves the settling."""


class DiagnosticLevel(StrEnum):
    """The outcome of one check. The values are printed, and are part of the JSON output."""

    OK = "ok"
    WARNING = "warn"
    FAILURE = "FAIL"


@dataclass(frozen=True)
class DiagnosticResult:
    """The outcome of one check, with its measurement or remedy in `text`."""

    level: DiagnosticLevel
    subject: str
    text: str

    def __str__(self) -> str:
        return f"{self.level:<5} {self.subject}: {self.text}"


@dataclass
class DiagnosticReport:
    """The results of all checks. A quantity that could not be measured is None."""

    findings: list[DiagnosticResult] = field(default_factory=list)
    frame_rate_hz: float | None = None
    settle_s: float | None = None
    stale_frames: int | None = None
    saturated_fraction: float | None = None

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return all(finding.level is not DiagnosticLevel.FAILURE for finding in self.findings)

    @property
    def summary(self) -> str:
        """The verdict in one sentence."""
        if not self.ok:
            return "The bench is not ready."
        return "The bench is ready to calibrate." if self.frame_rate_hz else "The SLM is ready. There is no camera."

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))

    def add_result(self, level: DiagnosticLevel, subject: str, text: str) -> None:
        """Append a result, unless one with the same `text` exists."""
        if all(text != finding.text for finding in self.findings):
            self.findings.append(result := DiagnosticResult(level, subject, text))
            _logger.info("%s", result)

    @contextmanager
    def record_failure(self, subject: str) -> Iterator[None]:
        """Record a `HoloLabError` from the context as a failure of `subject`. Cancellation propagates."""
        try:
            yield
        except JobCancelledError:
            raise
        except HoloLabError as error:
            self.add_result(DiagnosticLevel.FAILURE, subject, error.message)


def diagnose_bench(session: Session, job: Job | None = None) -> DiagnosticReport:
    """Run all checks, and report faults without raising. The laser is only read, and the SLM is left idle."""
    job, report = job or Job(), DiagnosticReport()
    job.report_progress("opening the devices")
    with report.record_failure("bench file"):
        session.settings  # noqa: B018 (reading it is the test)
    if not report.ok:
        return report
    _check_computer(session, report)
    bench = _open_bench(session, report)
    _check_laser(session, report)
    if bench and bench.identity.camera_driver != NO_CAMERA_DRIVER:
        with report.record_failure("bench"), bench.show_idle_on_exit():
            bench.show_idle_pattern()
            exposure_s = get_configured_exposure(bench)
            _check_frame_rate(bench, job, report, exposure_s)
            exposure_s = _check_saturation(bench, job, report, exposure_s)
            _check_response(bench, job, report, exposure_s)
    return report


def _check_computer(session: Session, report: DiagnosticReport) -> None:
    if text := describe_unused_gpu():
        report.add_result(DiagnosticLevel.WARNING, "GPU", text)
    if is_on_network_share(session.workspace.root):
        report.add_result(
            DiagnosticLevel.WARNING,
            "workspace",
            f"{session.workspace.root} is on a network share. A stalled share stalls acquisition, and locks do not "
            "reach other computers. Work on a local disk, and copy the results.",
        )


def _open_bench(session: Session, report: DiagnosticReport) -> Bench | None:
    settings = session.settings
    try:
        bench = session.bench
    except HoloLabError as error:
        # Open each device separately, so that one fault does not hide another.
        for device, section in (("SLM", settings.slm), ("camera", settings.camera)):
            if not is_simulated(section):
                with report.record_failure(device), ExitStack() as stack:
                    if device == "camera":
                        session.lock_device(stack, device, section)
                        build_driver(device, section.driver, section.options, session.workspace.root).close()
                    elif session.slm_settings is None:  # otherwise it is open, and protects the panel from the beam
                        session.lock_device(stack, device, section)
                        open_slm(settings, session.workspace.root).close()
                    report.add_result(DiagnosticLevel.OK, device, f'The {device} driver "{section.driver}" opens.')
        report.add_result(DiagnosticLevel.FAILURE, "bench", error.message)
        return None
    report.add_result(DiagnosticLevel.OK, "bench", f"{bench.identity}.")
    for device, driver in (("SLM", bench.slm), ("camera", bench.camera)):
        for note in getattr(driver, "notes", ()):
            report.add_result(DiagnosticLevel.WARNING, device, note)
    if settings.slm.driver == "screen":
        wallpaper = session.workspace.root / "idle-wallpaper.png"
        with report.record_failure("SLM"), write_atomically(wallpaper) as temporary:
            Image.fromarray(create_idle_levels(bench.identity.panel_shape, 8)).save(temporary)
            report.add_result(
                DiagnosticLevel.WARNING,
                "SLM",
                "While holo-lab is closed, the panel shows the desktop, and a plain one focuses the whole beam. "
                f"If you have not yet, make {wallpaper} that screen's background, unscaled.",
            )
    return bench


def _check_laser(session: Session, report: DiagnosticReport) -> None:
    with report.record_failure("laser"):
        if (laser := session.laser) is None:
            report.add_result(
                DiagnosticLevel.OK,
                "laser",
                "Not under holo-lab's control. Reduce its power manually for the first calibration.",
            )
            return
        status = laser.status()
        report.add_result(
            DiagnosticLevel.OK if status.emitting and not status.flags else DiagnosticLevel.WARNING,
            "laser",
            f"{status}.",
        )
        if (minimum := getattr(laser, "min_current_percent", 0.0)) > laser.settings.low_current_percent:
            report.add_result(
                DiagnosticLevel.WARNING,
                "laser",
                f"Its minimum current is {minimum:g}%, so emission and the first calibration start there, not at "
                f"low_current_percent = {laser.settings.low_current_percent:g}.",
            )
        limit_w = laser.settings.max_power_w
        if limit_w is None and laser.settings.max_current_percent is None:
            report.add_result(
                DiagnosticLevel.WARNING, "laser", "It cannot be turned on or up until max_power_w is set under [laser]."
            )
        elif limit_w and (status.power_w or 0) > limit_w:
            report.add_result(
                DiagnosticLevel.FAILURE,
                "laser",
                f"Its power is {status.power_w:.3g} W, above max_power_w = {limit_w:g}. Reduce the current.",
            )


def _check_frame_rate(bench: Bench, job: Job, report: DiagnosticReport, exposure_s: float) -> None:
    sensor = bench.identity.sensor_shape
    window = Roi.from_centre(Roi.from_shape(sensor).centre_xy, bench.settings.hologram.roi_px or PAPER_ROI_PX, sensor)
    bench.capture_frame(window, exposure_s)
    start_s = bench.clock.now()
    for index in range(_TIMED_FRAME_COUNT):
        job.report_progress("timing frames", index, _TIMED_FRAME_COUNT)
        bench.capture_frame(window, exposure_s)
    frame_s = max((bench.clock.now() - start_s) / _TIMED_FRAME_COUNT, 1e-9)
    report.frame_rate_hz = 1 / frame_s
    text = f"{1 / frame_s:.1f} frames a second of {window.width}x{window.height} px at {exposure_s * 1e3:g} ms."
    if frame_s > exposure_s + 0.05:
        report.add_result(
            DiagnosticLevel.WARNING,
            "frame rate",
            f"{text} That is slow: check the camera's link, trigger and frame-rate limit.",
        )
    else:
        report.add_result(DiagnosticLevel.OK, "frame rate", text)


def _check_saturation(bench: Bench, job: Job, report: DiagnosticReport, exposure_s: float) -> float:
    """Report the saturation at `exposure_s`, and return an exposure in seconds that does not saturate the sensor."""
    job.report_progress("checking saturation")

    def record_first_fraction(fraction: float) -> None:
        if report.saturated_fraction is None:
            report.saturated_fraction = fraction

    usable_s = find_unsaturated_exposure(bench, record_first_fraction)
    text = f"{report.saturated_fraction:.3%} of the sensor at {exposure_s * 1e3:g} ms, with the idle pattern."
    if usable_s < exposure_s:
        report.add_result(
            DiagnosticLevel.WARNING, "saturation", f"{text} Set exposure_ms = {usable_s * 1e3:.3g}, or lower the power."
        )
    else:
        report.add_result(DiagnosticLevel.OK, "saturation", text)
    return usable_s


def _check_response(bench: Bench, job: Job, report: DiagnosticReport, exposure_s: float) -> None:
    response = measure_speckle_response(bench, job, exposure_s)
    if response.contrast < MIN_VISIBLE_CONTRAST and _responds_to_gray_encoding(bench, job, exposure_s):
        report.add_result(
            DiagnosticLevel.FAILURE,
            "colour channel",
            "The panel follows grey patterns, but not the colour channels of its profile. Until that is corrected, "
            'it is flat and focuses the beam. Set profile = "grey" under [slm.options], and remove any `bits`.',
        )
        return
    if response.contrast < MIN_VISIBLE_CONTRAST:
        report.add_result(
            DiagnosticLevel.FAILURE,
            "light",
            "The camera's frames do not follow the panel. Check that the laser is on and not blocked, that its "
            "polarisation suits the SLM, that the SLM is the screen in use (identify the screens to confirm), and "
            "that the "
            f"camera's driver does not queue {FRAMES_PER_PATTERN - 1} frames or more.",
        )
        return
    report.add_result(DiagnosticLevel.OK, "light", "The camera sees the panel's patterns.")
    report.stale_frames = response.stale_frames
    if response.stale_frames:
        report.add_result(
            DiagnosticLevel.FAILURE,
            "staleness",
            f"After a new hologram, {response.stale_frames} frame(s) still show the old one. The driver's grab() must "
            "trigger the camera, or discard its queue. For a GenICam camera, try trigger = false.",
        )
        return
    report.add_result(DiagnosticLevel.OK, "staleness", "The first frame after a new hologram shows it.")
    _check_settle_time(bench, job, report, response)
    job.report_progress("checking the video signal")
    probe = VideoProbe(bench, job, response, max(report.settle_s or DEFAULT_SETTLE_S, bench.settle_s))
    _check_scaling(probe, report)
    _check_levels(probe, report)
    if isinstance(bench.slm, CorrectedSlm) and bench.slm.assumes_full_range:
        _check_flatness_wrap(probe, report)


def _check_flatness_wrap(probe: VideoProbe, report: DiagnosticReport) -> None:
    """Report whether the top level is one wave, as a flatness file without `two_pi_level` takes it to be."""
    level, text = DiagnosticLevel.OK, "It wraps at the top level, as this panel needs."
    if (sweep := probe.measure_level_sweep()) is None or sweep.jump_levels:
        level, text = DiagnosticLevel.WARNING, "The frames do not show which grey level is one wave."
    elif sweep.two_pi_level < _MIN_TWO_PI_FRACTION * sweep.levels[-1]:
        level = DiagnosticLevel.WARNING
        text = f"It wraps at {sweep.levels[-1]}, but one wave is about {sweep.two_pi_level} grey levels."
    advice = " Set two_pi_level under [slm] in bench.toml to the maker's value." * (level is DiagnosticLevel.WARNING)
    report.add_result(level, "flatness file", text + advice)


def _responds_to_gray_encoding(bench: Bench, job: Job, exposure_s: float) -> bool:
    if (use_gray_encoding := getattr(bench.slm, "use_gray_encoding", None)) is None:
        return False
    with use_gray_encoding():
        return measure_speckle_response(bench, job, exposure_s).contrast >= MIN_VISIBLE_CONTRAST


def _check_scaling(probe: VideoProbe, report: DiagnosticReport) -> None:
    if (decorrelation := probe.measure_shift_decorrelation()) is None:
        report.add_result(DiagnosticLevel.WARNING, "scaling", "The speckle is too weak to detect a resampled image.")
    elif decorrelation > MAX_SHIFT_DECORRELATION:
        report.add_result(
            DiagnosticLevel.FAILURE,
            "scaling",
            f"A shift of the pattern by one pixel changes the speckle by {decorrelation:.1%} (the limit is "
            f"{MAX_SHIFT_DECORRELATION:.0%}), so the image is resampled on its way to the panel. Set the screen to the "
            "panel's native resolution, and turn off scaling and overscan in the graphics driver.",
        )
    else:
        report.add_result(
            DiagnosticLevel.OK,
            "scaling",
            "The light shows no resampling. Smooth scaling by a few percent is not detected.",
        )


def _check_levels(probe: VideoProbe, report: DiagnosticReport) -> None:
    if (response := probe.measure_level_response()) is None:
        report.add_result(
            DiagnosticLevel.WARNING, "grey levels", "The speckle is too weak to check the levels' encoding."
        )
    elif bits := response.misordered_bits:
        report.add_result(
            DiagnosticLevel.FAILURE,
            "grey levels",
            f"Bit {bits[0]} of a level changes the phase more than bit {bits[1]}, so the panel expects another bit "
            "packing. Correct `profile` or `bits` under [slm.options].",
        )
    elif (sweep := probe.measure_level_sweep()) and (levels := sweep.jump_levels):
        report.add_result(
            DiagnosticLevel.FAILURE,
            "grey levels",
            f"The phase jumps between the levels {levels[0]} and {levels[1]}, so the panel expects another bit "
            "packing. Correct `profile` or `bits` under [slm.options].",
        )
    elif response.is_clipped or response.is_compressed:
        symptom = "Levels below 16 and above 235 are clipped" if response.is_clipped else "Adjacent levels are merged"
        report.add_result(
            DiagnosticLevel.WARNING,
            "grey levels",
            f"{symptom}, as with limited range. In the graphics driver, set that screen to RGB with full range "
            "(0-255), and remove its colour profile.",
        )
    else:
        text = "The light shows no wrong bit order or clipping"
        ending = ", and no merged levels." if response.resolves_single_levels else ". Single levels are not resolved."
        report.add_result(DiagnosticLevel.OK, "grey levels", text + ending)


def _check_settle_time(bench: Bench, job: Job, report: DiagnosticReport, response: SpeckleResponse) -> None:
    if response.contrast < MIN_TIMING_CONTRAST or response.exposure_s > _MAX_TIMING_EXPOSURE_S:
        report.add_result(
            DiagnosticLevel.WARNING,
            "settle time",
            "The speckle is too weak to measure the settle time. Calibration measures it.",
        )
        return
    job.report_progress("timing the panel")
    with report.record_failure("settle time"):
        report.settle_s = measure_settle_time(
            bench, response.first_levels, response.second_levels, response.window, response.exposure_s
        )
        configured_ms, measured_ms = bench.settings.slm.settle_ms, report.settle_s * 1e3
        text = f"{measured_ms:.0f} ms, with a margin."
        if configured_ms is not None and configured_ms < 0.7 * measured_ms:
            report.add_result(
                DiagnosticLevel.WARNING,
                "settle time",
                f"{text} settle_ms = {configured_ms:g} is less: raise it, or remove it.",
            )
        else:
            report.add_result(DiagnosticLevel.OK, "settle time", text)
