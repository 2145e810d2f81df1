"""The calibration job: the aperture, then the whole panel, stored as one at the end."""

import logging
import shutil
from dataclasses import replace

from holo_lab.app.aperture.calibration_report import render_calibration_png
from holo_lab.app.context import LabContext
from holo_lab.app.diagnostics.recording import record_calibration
from holo_lab.app.whole_panel.calibration import measure_panel_calibration, recalibrate_whole_panel
from holo_lab.app.workspace.calibration_store import (
    find_previous_geometry,
    get_frame_cache_directory,
    get_panel_frame_cache_directory,
    load_panel_calibration,
    save_calibration,
)
from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.calibration.common.frame_cache import ResumableCapture, run_resumably
from holo_lab.calibration.common.records import ApertureCalibration, CalibrationFrames
from holo_lab.calibration.whole_panel.records import PanelCalibration
from holo_lab.core.errors import BeamBlockedError, InputError, OpticalSignalError, StorageError
from holo_lab.core.jobs import Job
from holo_lab.core.logs import suppress_and_log
from holo_lab.drivers.bench import DEFAULT_SETTLE_S
from holo_lab.drivers.options import require_camera

_logger = logging.getLogger(__name__)


def calibrate_bench(context: LabContext, job: Job, whole_panel: bool) -> ApertureCalibration:
    """Calibrate the aperture and, with `whole_panel`, every pixel. An interrupted run resumes from its frames.

    Nothing is stored before the end, so the last calibration stays in use after any interruption. It also stays in
    use if it is still valid and the new twin is rejected.
    """
    workspace, panel_calibration = context.workspace, None
    require_camera(context.session.settings)
    bench, cache_directory = context.session.bench, get_frame_cache_directory(workspace)
    with bench.show_idle_on_exit(), record_calibration(workspace, bench, job, cache_directory, includes_aperture=True):
        frames = _measure_aperture(context, job)
        in_use = frames.calibration.twin is not None or not _is_current_twin_valid(context)
        if whole_panel and in_use:
            panel_calibration = _measure_new_panel(context, frames.calibration, job)
        elif whole_panel and not load_panel_calibration(workspace, context.calibration):
            with suppress_and_log(_logger, "extending the previous calibration", OpticalSignalError):
                recalibrate_whole_panel(context, job)
    frames = replace(frames, calibration=replace(frames.calibration, in_use=in_use))
    calibration = save_calibration(workspace, frames, render_calibration_png, panel_calibration)
    shutil.rmtree(cache_directory, ignore_errors=True)
    context.session.update_flatness_reading()
    return calibration


def _measure_aperture(context: LabContext, job: Job) -> CalibrationFrames:
    from holo_lab.calibration.aperture.procedure import calibrate_aperture  # imports scipy

    session, bench = context.session, context.session.bench
    previous = find_previous_geometry(context.workspace, bench.identity)

    def run_procedure(capture: ResumableCapture) -> CalibrationFrames:
        if bench.settings.slm.settle_ms is None:
            bench.settle_s = DEFAULT_SETTLE_S
        return calibrate_aperture(capture, session.reduce_laser_current, previous)

    with session.override_flatness_reading(session.slm_correction):
        frames = run_resumably(bench, job, get_frame_cache_directory(context.workspace), run_procedure)
    geometry = replace(frames.calibration.geometry, slm_correction=session.slm_correction)
    return replace(frames, calibration=replace(frames.calibration, geometry=geometry))


def _measure_new_panel(context: LabContext, calibration: ApertureCalibration, job: Job) -> PanelCalibration | None:
    """Return None if this fails after a rejected twin, whose rejection reason then names the likely cause."""
    cache_directory = get_panel_frame_cache_directory(context.workspace)
    try:
        with context.session.override_flatness_reading(context.session.slm_correction):
            return measure_panel_calibration(context.session.bench, calibration, None, cache_directory, job)
    except OpticalSignalError as error:
        if calibration.twin is None and not isinstance(error, BeamBlockedError):
            return None
        error.message += " The aperture's frames are kept for the next calibration, with or without the whole panel."
        raise


def _is_current_twin_valid(context: LabContext) -> bool:
    with suppress_and_log(_logger, "verifying the previous calibration", InputError, OpticalSignalError, StorageError):
        current = context.connect_calibrated_bench()
        DriftCompensatedBench(context.session.bench, current.geometry).acquire_reference()
        return current.twin is not None
    return False
