"""Writes the diagnostics archive."""

import io
import logging
import platform
import re
import zipfile
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import TypeAdapter

from holo_lab.app.config.editing import read_bench_text
from holo_lab.app.diagnostics.contact_sheet import render_contact_sheet, render_tile, select_frames
from holo_lab.app.diagnostics.recording import COMPLETED, RecordedFrame, RecordedRun, Recording
from holo_lab.app.diagnostics.redaction import Redactor
from holo_lab.app.hardware.session import Session
from holo_lab.app.workspace.calibration_store import FRAMES_FILE, get_calibration_directory, list_calibrations
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import HoloLabError, InputError
from holo_lab.core.jobs import Job
from holo_lab.core.logs import LOG_FILE, suppress_and_log
from holo_lab.core.storage import ARRAYS_FILE, RECORD_FILE, write_atomically
from holo_lab.drivers.bench import translate_device_errors
from holo_lab.drivers.loading import build_driver

_logger = logging.getLogger(__name__)
INDEX_FILE = "last-calibration.json"


@dataclass(frozen=True)
class ArchiveIndex:
    """The content of `INDEX_FILE`."""

    run: RecordedRun
    frames: list[RecordedFrame]


def get_member_names(frame: RecordedFrame) -> tuple[str, str]:
    """Return the archive's names of the raw pixels and the hologram of `frame`."""
    return f"frames/{frame.index:05d}.png", f"holograms/{frame.hologram_id}.png"


def write_diagnostics(session: Session, path: Path, job: Job, open_camera: bool) -> int:
    """Write the archive to `path`, and return its number of frames. A part that is unreadable is left out and logged.

    With `open_camera`, a closed GenICam camera is opened to read its node map. No other device is opened.
    Members are not compressed, as `load_from_zip` requires.
    """
    if path.suffix.lower() != ".zip":
        raise InputError(f"The diagnostics are a zip archive, so {path.name} must end in .zip.")
    workspace, secrets = session.workspace, []
    if workspace.token_file.exists():
        with suppress_and_log(_logger, "reading the token", OSError):
            secrets = workspace.token_file.read_text("utf-8-sig", "replace").split()
    redactor, recording = Redactor(secrets), Recording(workspace)
    run = recording.load_run()
    job.report_progress("collecting diagnostics")
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        frame_count = 0
        if run:
            run = replace(run, outcome=redactor.redact_text(run.outcome))
            frame_count = _add_recording(archive, recording, run, job)
        if run is None or run.outcome == COMPLETED or not run.includes_aperture:
            _add_fitted_frames(archive, workspace)
        texts = {"versions.txt": _describe_versions(), "camera-features.txt": _describe_camera(session, open_camera)}
        if workspace.bench_file.exists():
            with suppress_and_log(_logger, "reading the bench file", HoloLabError):
                texts["bench.toml"] = read_bench_text(workspace.bench_file)
        for log_path in workspace.root.glob(f"{LOG_FILE}*"):
            with suppress_and_log(_logger, "reading the log", OSError):
                texts[log_path.name] = log_path.read_text("utf-8", "replace")
        for name, text in texts.items():
            archive.writestr(name, redactor.redact_text(text))
    return frame_count


def _add_recording(archive: zipfile.ZipFile, recording: Recording, run: RecordedRun, job: Job) -> int:
    frames, stored_frames, tiles = recording.list_frames(), [], []
    drawn_indices = select_frames(frames)
    for done_count, frame in enumerate(frames):
        job.report_progress("collecting frames", done_count, len(frames))
        try:
            raw, levels = recording.load_arrays(frame)
        except (OSError, ValueError, EOFError, RuntimeError) as error:
            _logger.warning("Left out the unreadable frame %d: %s", frame.index, error)
            continue
        for name, array in zip(get_member_names(frame), (raw, levels), strict=True):
            if name not in archive.NameToInfo:
                pixels = array if array.dtype == np.uint8 else np.rint(np.clip(array, 0, 65535.0)).astype(np.uint16)
                archive.writestr(name, _encode_png(Image.fromarray(pixels)))
        stored_frames.append(frame)
        if frame.index in drawn_indices:
            tiles.append(render_tile(frame, raw, levels, run.identity.panel_bits))
    index = ArchiveIndex(run, stored_frames)
    archive.writestr(INDEX_FILE, TypeAdapter(ArchiveIndex).dump_json(index, indent=1, by_alias=True))
    if tiles:
        title = f"{len(tiles)} of {len(stored_frames)} frames, {run.started}: {run.outcome}"
        archive.writestr("contact-sheet.png", _encode_png(render_contact_sheet(tiles, title)))
    return len(stored_frames)


def _encode_png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _add_fitted_frames(archive: zipfile.ZipFile, workspace: Workspace) -> None:
    """Add the members of the newest calibration's frames file, so that the archive is also such a file."""
    members = {}
    with suppress_and_log(_logger, "reading the fitted frames", HoloLabError, OSError, KeyError, zipfile.BadZipFile):
        if calibrations := list_calibrations(workspace):
            with zipfile.ZipFile(get_calibration_directory(workspace, calibrations[-1].name) / FRAMES_FILE) as source:
                members = {name: source.read(name) for name in (RECORD_FILE, ARRAYS_FILE)}
    for name, content in members.items():
        archive.writestr(name, content)


def _describe_versions() -> str:
    packages = {f"{re.sub('[-_.]+', '-', str(item.name)).lower()} {item.version}" for item in metadata.distributions()}
    system = f"Python {platform.python_version()} on {platform.platform()}"
    return "\n".join([f"holo-lab {metadata.version('holo-lab')}", system, "", *sorted(packages), ""])


def _describe_camera(session: Session, open_camera: bool) -> str:
    """Return the camera's features, one on each line."""
    try:
        with ExitStack() as stack, translate_device_errors("camera"):
            camera, section = session.connected_bench and session.connected_bench.camera, session.settings.camera
            if camera is None and open_camera and section.driver == "genicam":
                session.lock_device(stack, "camera", section)
                camera = stack.enter_context(closing(build_driver("camera", section.driver, section.options)))
            if (read_features := getattr(camera, "read_features", None)) is None:
                return f'The camera "{section.driver}" is not connected, or has no node map.\n'
            return "".join(f"{name} = {value!r}\n" for name, value in read_features().items())
    except HoloLabError as error:
        return f"The node map could not be read: {error.message}\n"
