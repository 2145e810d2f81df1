"""The append-only store of calibrations. The newest valid one for the bench is the current one.

One directory holds a calibration's aperture and whole-panel records, so one rename stores both.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from holo_lab.app.workspace.builtin_calibration import (
    BUILTIN_CALIBRATION_DIRECTORY,
    load_builtin_calibration,
    load_builtin_panel_calibration,
)
from holo_lab.app.workspace.paths import Workspace
from holo_lab.app.workspace.slm_correction import describe_correction_mismatch, resolve_correction
from holo_lab.calibration.common.records import ApertureCalibration, BenchGeometry, CalibrationFrames
from holo_lab.calibration.whole_panel.records import PanelCalibration
from holo_lab.core.errors import InputError, Remedy
from holo_lab.core.record_store import RecordStore, get_next_record_directory
from holo_lab.core.records import BenchIdentity, SlmCorrectionIdentity
from holo_lab.core.settings import BenchSettings
from holo_lab.core.storage import load_from_zip, serialize_to_zip
from holo_lab.drivers.options import require_camera

FRAMES_FILE, PLOT_FILE, PANEL_FILE = "frames.zip", "findings.png", "whole-panel.zip"
_FORMAT_1_PANEL_DIRECTORY = "whole-panel"


class CalibrationMismatchError(InputError):
    """The workspace has calibrations, but the bench or its settings have changed since."""


def get_calibration_directory(workspace: Workspace, name: str) -> Path:
    """Return the directory of the calibration called `name`, which may be the built-in one."""
    if name == BUILTIN_CALIBRATION_DIRECTORY.name:
        return BUILTIN_CALIBRATION_DIRECTORY
    return workspace.calibrations / name


def get_frame_cache_directory(workspace: Workspace) -> Path:
    """Return the directory of the frames from which an interrupted calibration resumes."""
    return workspace.calibrations / "unfinished"


def get_panel_frame_cache_directory(workspace: Workspace) -> Path:
    """Return that of its second half. It is inside the first half's, whose invalidation also invalidates it."""
    return get_frame_cache_directory(workspace) / "whole-panel"


def save_calibration(
    workspace: Workspace,
    frames: CalibrationFrames,
    render_png: Callable[[ApertureCalibration], bytes],
    panel_calibration: PanelCalibration | None,
) -> ApertureCalibration:
    """Store `frames.calibration`, and return it with its new name.

    Its frames, its plot from `render_png` and its `panel_calibration`, if it has one, are stored with it.
    """
    name = get_next_record_directory(workspace.calibrations).name  # the plot shows it
    calibration = replace(frames.calibration, name=name)
    files = {FRAMES_FILE: serialize_to_zip(frames), PLOT_FILE: render_png(calibration)}
    return _add_calibration(workspace, calibration, panel_calibration, files)


def save_panel_calibration(
    workspace: Workspace, calibration: ApertureCalibration, panel_calibration: PanelCalibration
) -> PanelCalibration:
    """Store a copy of `calibration` with a new `panel_calibration`, and return the latter with its new name."""
    return replace(panel_calibration, name=_copy_calibration(workspace, calibration, panel_calibration).name)


def load_panel_calibration(workspace: Workspace, calibration: ApertureCalibration) -> PanelCalibration | None:
    """Return the whole-panel part of `calibration`, or None if it covers only the aperture."""
    directory = get_calibration_directory(workspace, calibration.name)
    if (directory / PANEL_FILE).exists():
        return replace(load_from_zip(PanelCalibration, directory / PANEL_FILE), name=calibration.name)
    for record in RecordStore(PanelCalibration, workspace.root / _FORMAT_1_PANEL_DIRECTORY).iter_newest_first():
        if record.is_extension_of(calibration):
            return record
    return load_builtin_panel_calibration() if directory == BUILTIN_CALIBRATION_DIRECTORY else None


def list_calibrations(workspace: Workspace) -> list[ApertureCalibration]:
    """Return the readable calibrations, oldest first."""
    return _get_store(workspace).load_all()[0]


def find_source_calibration(workspace: Workspace, geometry: BenchGeometry) -> ApertureCalibration | None:
    """Return the newest calibration that shares the measured ROI, aperture and phase response of `geometry`."""
    for calibration in [*reversed(list_calibrations(workspace)), load_builtin_calibration()]:
        stored = calibration.geometry
        if (
            (stored.bench, stored.readout.roi) == (geometry.bench, geometry.readout.roi)
            and stored.encoder.aperture == geometry.encoder.aperture
            and np.array_equal(stored.encoder.level_of_phase, geometry.encoder.level_of_phase)
        ):
            return calibration
    return None


def list_calibration_errors(workspace: Workspace) -> list[str]:
    """Return an error message for each unreadable calibration."""
    return list(map(str, _get_store(workspace).load_all()[1]))


def restore_calibration(workspace: Workspace, name: str) -> ApertureCalibration:
    """Make a copy of the calibration `name` the newest one, and return it. Leading zeros of `name` are optional."""
    store, padded_name = _get_store(workspace), name.zfill(4)
    if padded_name not in store.list_names():
        raise InputError(f'There is no calibration "{name}".', Remedy.LIST_CALIBRATIONS)
    calibration = replace(store.load_record(padded_name), in_use=True)
    return _copy_calibration(workspace, calibration, load_panel_calibration(workspace, calibration))


def load_current_calibration(
    workspace: Workspace, settings: BenchSettings, bench: BenchIdentity | None, correction: SlmCorrectionIdentity
) -> ApertureCalibration:
    """Return the newest calibration that is in use and matches the bench.

    Args:
        workspace: The workspace to search.
        settings: The contents of `bench.toml`.
        bench: The identity of the open devices, or None to compare with `settings` only.
        correction: The correction that `settings` specifies.

    Raises:
        InputError: No calibration matches.
        StorageError: A newer calibration is unreadable. Falling back would silently change the meaning of targets.
    """
    require_camera(settings)
    newest_mismatch = None
    for calibration in _get_store(workspace).iter_newest_first():
        mismatch = describe_bench_mismatch(calibration.geometry, settings, bench)
        if not mismatch:
            stored_correction = resolve_correction(workspace, calibration.geometry, correction)
            calibration = replace(calibration, geometry=replace(calibration.geometry, slm_correction=stored_correction))
            mismatch = describe_correction_mismatch(stored_correction, correction)
        if calibration.in_use and not mismatch:
            return calibration
        newest_mismatch = newest_mismatch or mismatch
    if settings == BenchSettings(hologram=settings.hologram, calibration=settings.calibration, sample=settings.sample):
        builtin = load_builtin_calibration()
        if not describe_bench_mismatch(builtin.geometry, settings, None):
            return builtin
    if newest_mismatch:
        raise CalibrationMismatchError(
            f"The last calibration does not fit this bench: {newest_mismatch}.", Remedy.CALIBRATE
        )
    raise InputError("This bench has not been calibrated.", Remedy.CALIBRATE)


def find_previous_geometry(workspace: Workspace, bench: BenchIdentity) -> BenchGeometry | None:
    """Return the geometry of the newest readable calibration of `bench` that was put in use, whatever its sizes."""
    geometries = (calibration.geometry for calibration in list_calibrations(workspace)[::-1] if calibration.in_use)
    return next((geometry for geometry in geometries if geometry.bench == bench), None)


def describe_bench_mismatch(
    geometry: BenchGeometry, settings: BenchSettings, bench: BenchIdentity | None
) -> str | None:
    """Return how `settings` and `bench`, if known, differ from those at the measurement of `geometry`, or None."""
    calibrated_bench, encoder, hologram = geometry.bench, geometry.encoder, settings.hologram
    configured = settings.slm.driver, settings.camera.driver, settings.wavelength_nm
    calibrated = calibrated_bench.slm_driver, calibrated_bench.camera_driver, calibrated_bench.wavelength_nm
    if bench not in (None, calibrated_bench) or configured != calibrated:
        current_bench = bench or "{} SLM, {} camera, {:g} nm".format(*configured)
        return f"it was made on {calibrated_bench}, and this is {current_bench}"
    for key, calibrated_value, configured_value in (
        ("aperture_px", encoder.aperture.width, hologram.aperture_px),
        ("grid", encoder.grid, hologram.grid),
        ("roi_px", encoder.roi_px, hologram.roi_px),
        ("roi_xy", geometry.readout.roi[:2], hologram.roi_xy),
    ):
        if configured_value not in (None, calibrated_value):
            return f"it was made with {key} = {calibrated_value}, and bench.toml now has {configured_value}"
    return None


def _copy_calibration(
    workspace: Workspace, calibration: ApertureCalibration, panel_calibration: PanelCalibration | None
) -> ApertureCalibration:
    directory = get_calibration_directory(workspace, calibration.name)
    paths = [directory / file_name for file_name in (FRAMES_FILE, PLOT_FILE)]
    files = {path.name: path.read_bytes() for path in paths if path.exists()}
    return _add_calibration(workspace, calibration, panel_calibration, files)


def _add_calibration(
    workspace: Workspace,
    calibration: ApertureCalibration,
    panel_calibration: PanelCalibration | None,
    files: dict[str, bytes],
) -> ApertureCalibration:
    if panel_calibration:
        files = files | {PANEL_FILE: serialize_to_zip(panel_calibration)}
    return _get_store(workspace).add_record(calibration, files)


def _get_store(workspace: Workspace) -> RecordStore[ApertureCalibration]:
    return RecordStore(ApertureCalibration, workspace.calibrations)
