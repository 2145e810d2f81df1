"""Aperture scans on the bench. Each is a directory with a `ScanPlan` and a log of raw frames."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import signal

from holo_lab.app.hardware.session import Session
from holo_lab.app.ptychography.dataset import PtychographyDataset
from holo_lab.app.ptychography.options import DEFAULT_SCAN_OVERLAP_PERCENT, DEFAULT_SCAN_STEPS, validate_range
from holo_lab.app.workspace.frame_log import FRAME_LOG_SUFFIX, FrameLog, FrameRecord, frame_log_exists
from holo_lab.calibration.ptychography.sample_arm import (
    SampleArmCalibration,
    calibrate_sample_arm,
    capture_auto_exposed,
    locate_sample_image,
)
from holo_lab.core.errors import InputError, OpticalSignalError, Remedy
from holo_lab.core.idle_pattern import get_level_dtype
from holo_lab.core.jobs import Job
from holo_lab.core.storage import load_record, save_record, stored_record
from holo_lab.drivers.bench import Bench
from holo_lab.drivers.options import is_simulated
from holo_lab.drivers.simulated.sample_arm import SimulatedSampleArm
from holo_lab.models.numerics.metrics import compute_nrmse
from holo_lab.models.ptychography.frame_stack import FrameStack
from holo_lab.models.ptychography.geometry import ScanGeometry, compute_step_for_overlap
from holo_lab.models.ptychography.led_order import argsort_led_cells

_FRAME_LOG_NAME = f"frames{FRAME_LOG_SUFFIX}"
_FRAMES_PER_COMMIT = 10
_MAX_REFERENCE_NRMSE = 0.15
_APERTURE_RADIUS_CYCLES = 0.22
"""In cycles per pixel of the downsampled frames. An intensity's bandwidth is twice this, just below Nyquist."""
_logger = logging.getLogger(__name__)


@stored_record("Plan", step_count="steps")
@dataclass(frozen=True, kw_only=True)
class ScanPlan:
    """The calibration and the settings of a scan, which stay fixed when it is resumed."""

    arm: SampleArmCalibration
    step_count: int
    """Aperture positions along each axis."""
    overlap_percent: float
    pixel_um: float | None
    """The size of a camera pixel at the sample, if known."""

    @property
    def _pitch_radii(self) -> float:
        return 2 * compute_step_for_overlap(self.overlap_percent / 100)

    @property
    def radius_px(self) -> float:
        """The aperture's radius in panel pixels: the largest that the panel and the camera's sampling allow."""
        panel_limit_px = self.arm.max_radius_px / (1 + self._pitch_radii * (self.step_count // 2))
        return min(panel_limit_px, _APERTURE_RADIUS_CYCLES / self.arm.frequency_scale)

    @property
    def offsets_px(self) -> np.ndarray:
        """(frames, 2) from the spectrum's centre. They form a spiral, so an incomplete scan is a smaller scan."""
        cells = np.indices((self.step_count, self.step_count)).reshape(2, -1).T - self.step_count // 2
        return cells[argsort_led_cells(cells, "spiral")] * self._pitch_radii * self.radius_px


def acquire_scan(
    session: Session,
    directory: Path,
    step_count: int | None,
    overlap_percent: float | None,
    pixel_um: float | None,
    job: Job,
) -> None:
    """Acquire the scan in `directory`, or resume it.

    The settings are those of `ScanPlan`. None selects the stored value, or the default for a new scan.
    """
    if step_count is not None and step_count not in range(3, 32, 2):
        raise InputError(f"A scan cannot have {step_count} steps a side. Choose an odd number from 3 to 31.")
    if overlap_percent is not None:
        validate_range("overlap in percent", overlap_percent, 0, 90)
    if pixel_um is not None:
        validate_range("pixel size in µm", pixel_um, 0.01, 1000)
    uses_simulator = is_simulated(session.settings.camera)
    bench = _create_simulated_bench(session) if uses_simulator else session.bench
    with bench.show_idle_on_exit():
        if not directory.exists():
            with nullcontext() if uses_simulator else session.reduce_laser_current():
                field = locate_sample_image(bench, job)
            plan = ScanPlan(
                arm=calibrate_sample_arm(bench, field, job),
                step_count=step_count or DEFAULT_SCAN_STEPS,
                overlap_percent=DEFAULT_SCAN_OVERLAP_PERCENT if overlap_percent is None else overlap_percent,
                pixel_um=pixel_um,
            )
            save_record(directory, plan)
        plan = load_record(ScanPlan, directory)
        settings = (step_count, plan.step_count), (overlap_percent, plan.overlap_percent), (pixel_um, plan.pixel_um)
        if plan.arm.bench != bench.identity or any(requested not in (None, stored) for requested, stored in settings):
            raise InputError(
                f'The scan "{directory.name}" was started with {plan.step_count} steps, an overlap of '
                f"{plan.overlap_percent:g}% and a pixel size of {plan.pixel_um}, on the {plan.arm.bench}. "
                "Use the same settings, or choose another name."
            )
        raw_dtype = get_level_dtype(bench.identity.sensor_bits).str
        with FrameLog.open_or_create(directory / _FRAME_LOG_NAME, plan.arm.readout, raw_dtype) as log:
            _capture_frames(bench, plan, log, job)


def _create_simulated_bench(session: Session) -> Bench:
    if (laser := session.connected_laser) and not laser.status().emitting:
        raise OpticalSignalError("The laser is off.", Remedy.ENABLE_LASER)
    arm = SimulatedSampleArm()
    return Bench(arm, arm, session.settings)


def _capture_frames(bench: Bench, plan: ScanPlan, log: FrameLog, job: Job) -> None:
    """Capture the remaining frames. Each block is committed only once the central frame is verified unchanged."""
    arm, offsets_px, exposure_s = plan.arm, plan.offsets_px, plan.arm.readout.exposure_s
    for index in range(log.next_id, len(offsets_px)):
        job.report_progress("scanning", index, len(offsets_px))
        levels = arm.render_aperture(offsets_px[index], plan.radius_px)
        raw, exposure_s = capture_auto_exposed(bench, levels, arm.readout, exposure_s)
        position = np.array([offsets_px[index] @ [1j, 1]])
        log.add_frame(FrameRecord(id=index, raw=raw, parameters=position, gain=exposure_s / arm.readout.exposure_s))
        if index % _FRAMES_PER_COMMIT == 0 or index == len(offsets_px) - 1:
            _verify_central_frame(bench, plan, next(log.iter_frames([0])))
            log.commit_writes()


def _verify_central_frame(bench: Bench, plan: ScanPlan, reference: FrameRecord) -> None:
    """Raise `OpticalSignalError` if the sample or the illumination has changed since `reference` was captured."""
    arm = plan.arm
    bench.show_levels(arm.render_aperture(plan.offsets_px[0], plan.radius_px))
    raw = bench.capture_frame(arm.readout.roi, reference.gain * arm.readout.exposure_s)
    expected, measured = (_preprocess_frame(plan, frame, reference.gain) for frame in (reference.raw, raw))
    power_ratio = measured.sum() / expected.sum()
    if not 0.5 < power_ratio < 2:
        difference = f"relative power {power_ratio:.0%}, valid from 50% to 200%"
    elif (nrmse := compute_nrmse(measured / power_ratio, expected)) > _MAX_REFERENCE_NRMSE:
        difference = f"NRMSE {nrmse:.2f}, limit {_MAX_REFERENCE_NRMSE}"
    else:
        return
    _logger.warning("Discarded the scan's uncommitted frames: the central frame has changed (%s).", difference)
    raise OpticalSignalError(
        f"The central frame has changed since the scan started ({difference}). If the sample has moved, start a scan "
        "with another name. If the beam is blocked, clear it.",
        Remedy.RESUME_JOB,
    )


def _preprocess_frame(plan: ScanPlan, raw: np.ndarray, exposure_ratio: float) -> np.ndarray:
    """Correct a raw frame and downsample it. Beyond twice the aperture's radius, its spectrum holds only noise."""
    image = plan.arm.correct_frame(raw, exposure_ratio)
    half_size = int(np.ceil(len(image) * plan.radius_px * plan.arm.frequency_scale / _APERTURE_RADIUS_CYCLES / 2))
    size = min(len(image), max(16, 2 * half_size))
    return signal.resample(signal.resample(image, size, axis=0), size, axis=1)


def _read_frames(directory: Path, plan: ScanPlan, spool_directory: Path | None) -> FrameStack:
    if frame_log_exists(path := directory / _FRAME_LOG_NAME):
        with FrameLog(path) as log:
            if len(log):
                records = log.iter_frames(log.read_index()[0])
                return FrameStack(
                    (_preprocess_frame(plan, frame.raw, frame.gain) for frame in records), spool_directory
                )
    raise InputError(f'The scan "{directory.name}" has no frames yet. Use its name to resume it.', Remedy.ACQUIRE_SCAN)


def read_scan(directory: Path, spool_directory: Path | None = None) -> PtychographyDataset:
    """Return the committed frames of the scan in `directory`. `spool_directory` is as for `FrameStack`."""
    plan = load_record(ScanPlan, directory)
    arm, frames = plan.arm, _read_frames(directory, plan, spool_directory)
    binning, wavelength_m = arm.readout.roi.width / frames.shape[0], arm.bench.wavelength_nm / 1e9
    centres, radius = plan.offsets_px[: frames.count] @ arm.frequency_per_px.T, plan.radius_px * arm.frequency_scale
    pixel_m = (plan.pixel_um or 0) / 1e6
    # A smaller pixel would imply a diffraction angle beyond 90 degrees.
    has_pixel_size = bool(pixel_m > (np.hypot(*centres.T).max() + radius) * wavelength_m)
    pixel_m = pixel_m if has_pixel_size else 10 * wavelength_m
    notes = []
    if frames.count < plan.step_count**2:
        notes.append(f"The scan has {frames.count} of its {plan.step_count**2} frames. Acquire it again to resume.")
    if plan.pixel_um and not has_pixel_size:
        notes.append(f"A pixel size of {plan.pixel_um} µm is too small for these apertures, and is ignored.")
    return PtychographyDataset(
        frames=frames,
        scan=ScanGeometry.from_apertures(centres * binning, radius * binning, wavelength_m, pixel_m * binning),
        notes=tuple(notes),
        simulated=arm.bench.simulated,
        has_pixel_size=has_pixel_size,
        is_aperture_scan=True,
    )
