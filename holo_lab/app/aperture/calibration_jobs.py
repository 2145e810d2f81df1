"""The jobs that update the aperture's twin. Each runs a procedure and stores its result as a new calibration."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from holo_lab.app.aperture.calibration_report import render_calibration_png
from holo_lab.app.context import LabContext
from holo_lab.app.diagnostics.recording import record_calibration
from holo_lab.app.diagnostics.replay import load_calibration_frames
from holo_lab.app.workspace.calibration_store import (
    FRAMES_FILE,
    find_source_calibration,
    get_calibration_directory,
    load_panel_calibration,
    save_calibration,
)
from holo_lab.app.workspace.paths import Workspace
from holo_lab.calibration.aperture import procedure
from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.calibration.common.records import ApertureCalibration, CalibrationFrames
from holo_lab.core.errors import InputError, Remedy, StorageError
from holo_lab.core.jobs import Job
from holo_lab.core.storage import write_atomically
from holo_lab.models.aperture.frame_set import FrameSet
from holo_lab.models.aperture.sampling import PHASE_SAMPLE_COUNT

_MIN_PAIR_COUNT, _MAX_PAIR_COUNT = 45, 300
_HOLD_OUT_PERIOD = 6


def refresh_calibration(context: LabContext, job: Job) -> ApertureCalibration:
    """Update the current calibration's twin from about 20 frames. Its whole-panel part is kept."""
    session, previous = context.session, context.connect_calibrated_bench()
    if previous.twin is None:
        raise InputError("There is no twin to refresh, as the last one was refused.", Remedy.CALIBRATE)
    with (
        session.bench.show_idle_on_exit(),
        record_calibration(context.workspace, session.bench, job, None, includes_aperture=False),
    ):
        compensated_bench = DriftCompensatedBench(session.bench, previous.geometry)
        frames = procedure.refresh_calibration(compensated_bench, previous, previous.twin, job)
    return save_calibration(
        context.workspace, frames, render_calibration_png, load_panel_calibration(context.workspace, previous)
    )


def fit_from_frames(context: LabContext, path: Path, job: Job) -> ApertureCalibration:
    """Fit a twin to the exported frames or diagnostics at `path`. A rejected twin is stored, but not put in use."""
    stored = load_calibration_frames(path, job)
    original = stored.calibration
    frames = procedure.refit_calibration(
        original.geometry, stored.fitted, stored.held_out, stored.repeats, context.session.settings.calibration, job
    )
    calibration = replace(frames.calibration, response=original.response, beam_centre_xy=original.beam_centre_xy)
    return _save_refit(context, replace(frames, calibration=calibration))


def fit_from_data(context: LabContext, name: str, job: Job) -> ApertureCalibration:
    """Fit a twin to the newest pairs of the data set `name`. A rejected twin is stored, but not put in use."""
    with context.workspace.open_dataset(name) as dataset:
        geometry, (pair_ids, pattern_indices) = dataset.header.geometry, dataset.read_usable_index()
        if geometry is None:
            raise InputError(f'"{name}" was imported, so its holograms are unknown. Use an acquired data set.')
        if len(pair_ids) < _MIN_PAIR_COUNT:
            raise InputError(f'"{name}" has {len(pair_ids)} pairs, and a twin needs {_MIN_PAIR_COUNT}. Acquire more.')
        # Pairs of different amplitude patterns are more informative than the phase samples of one pattern.
        stride = PHASE_SAMPLE_COUNT if len(pair_ids) >= PHASE_SAMPLE_COUNT * _MAX_PAIR_COUNT else 1
        pairs = list(dataset.iter_pairs(pair_ids[::-stride][:_MAX_PAIR_COUNT]))
        is_held_out = pattern_indices[::-stride][:_MAX_PAIR_COUNT] % _HOLD_OUT_PERIOD == 0
    frame_set = FrameSet(
        encoder=geometry.encoder,
        readout=geometry.readout,
        f=np.array([pair.f for pair in pairs]),
        raw=np.array([pair.raw for pair in pairs]),
    )
    if is_held_out.all() or not is_held_out.any():
        is_held_out = np.arange(len(frame_set)) % _HOLD_OUT_PERIOD == 0
    frames = procedure.refit_calibration(
        geometry, [frame_set[~is_held_out]], frame_set[is_held_out], None, context.session.settings.calibration, job
    )
    return _save_refit(context, frames)


def export_frames(workspace: Workspace, calibration: ApertureCalibration, path: Path) -> None:
    """Copy the frames of `calibration` to the zip file `path`."""
    source_path = get_calibration_directory(workspace, calibration.name) / FRAMES_FILE
    if not source_path.exists():
        raise StorageError(f"Calibration {calibration.name} has no frames stored with it.", Remedy.CALIBRATE)
    with write_atomically(path) as temporary_path:
        shutil.copyfile(source_path, temporary_path)


def _save_refit(context: LabContext, frames: CalibrationFrames) -> ApertureCalibration:
    """Store a twin that was fitted to earlier frames, with the whole-panel part of the calibration that took them."""
    workspace, calibration = context.workspace, frames.calibration
    source = find_source_calibration(workspace, calibration.geometry)
    panel_calibration = load_panel_calibration(workspace, source) if source else None
    frames = replace(frames, calibration=replace(calibration, in_use=calibration.twin is not None))
    return save_calibration(workspace, frames, render_calibration_png, panel_calibration)
