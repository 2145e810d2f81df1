"""Runs the aperture's calibration again on the frames of a diagnostics archive."""

import io
import zipfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import TypeAdapter

from holo_lab.app.diagnostics.archive import INDEX_FILE, ArchiveIndex, get_member_names
from holo_lab.app.diagnostics.recording import RecordedFrame, compute_hologram_id
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.calibration.common.records import CalibrationFrames
from holo_lab.core.errors import InputError, StorageError
from holo_lab.core.jobs import Job
from holo_lab.core.storage import RECORD_FILE, load_from_zip
from holo_lab.drivers.bench import Bench

_EXPOSURE_STEP_S = 5e-5
"""A request within this of a recorded exposure is taken to have been rounded to it by the camera."""
_MIN_EQUAL_PIXEL_FRACTION = 0.98
"""Another computer's arithmetic may round some levels of a hologram differently."""


class ReplayedDevices:
    """The SLM, the camera and the clock of a bench whose frames are those of `archive`, in their order."""

    def __init__(self, archive: zipfile.ZipFile, index: ArchiveIndex) -> None:
        self._archive, self._frames, self._run = archive, index.frames, index.run
        identity = index.run.identity
        self.shape, self.sensor_shape = identity.panel_shape, identity.sensor_shape
        self.bit_depth, self.exposure_range_s, self.clock = identity.sensor_bits, index.run.exposure_range_s, self
        self._levels, self._window, self._exposure_s = np.empty(0), (0, 0, 0, 0), 0.0
        self._next_index, self._time_s = 0, 0.0

    def now(self) -> float:
        """Return the virtual time in seconds."""
        return self._time_s

    def sleep(self, seconds: float) -> None:
        """Advance the virtual time."""
        self._time_s += seconds

    def show(self, levels: np.ndarray) -> None:
        """Select the hologram of the next frame."""
        self._levels = levels

    def set_roi(self, x: int, y: int, width: int, height: int) -> None:
        """Select the window of the next frame."""
        self._window = x, y, width, height

    def set_exposure(self, seconds: float) -> None:
        """Select the exposure that `get_exposure` reports."""
        nearest_s = min((frame.exposure_s for frame in self._frames), key=lambda s: abs(s - seconds), default=seconds)
        self._exposure_s = nearest_s if abs(nearest_s - seconds) < _EXPOSURE_STEP_S else seconds

    def get_exposure(self) -> float | None:
        """Return the exposure in seconds, or None if the recorded camera did not report it."""
        return (self._exposure_s or self.exposure_range_s[0]) if self._run.reports_exposure else None

    def grab(self) -> np.ndarray:
        """Return the next recorded frame of the selected window and hologram."""
        hologram_id = compute_hologram_id(self._levels)
        for index, frame in enumerate(self._frames[self._next_index :], self._next_index):
            if frame.window == self._window and (
                frame.hologram_id == hologram_id or (index == self._next_index and self._has_similar_hologram(frame))
            ):
                self._next_index = index + 1
                self.sleep(frame.exposure_s)
                return self._read_image(get_member_names(frame)[0])
        raise InputError(
            f"After {self._next_index} of the archive's {len(self._frames)} frames, the calibration requests one that "
            f"was not recorded. The recorded run's outcome was: {self._run.outcome}"
        )

    def close(self) -> None:
        """There is nothing to release."""

    def _has_similar_hologram(self, frame: RecordedFrame) -> bool:
        return bool(np.mean(self._read_image(get_member_names(frame)[1]) == self._levels) > _MIN_EQUAL_PIXEL_FRACTION)

    def _read_image(self, name: str) -> np.ndarray:
        try:
            return np.array(Image.open(io.BytesIO(self._archive.read(name)), formats=["PNG"]))
        except (OSError, KeyError, zipfile.BadZipFile) as error:
            raise StorageError(f"Cannot read {name} in {self._archive.filename} ({error}).") from error


def load_calibration_frames(path: Path, job: Job) -> CalibrationFrames:
    """Return the frames in `path`, an exported frames file or a diagnostics archive.

    If the archive's calibration did not complete, it is run again on the recorded frames, and may raise its error.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if RECORD_FILE not in names and INDEX_FILE in names:
                if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                    raise zipfile.BadZipFile("it is compressed")
                return _replay_calibration(archive, _read_index(archive), job)
    except (OSError, zipfile.BadZipFile) as error:
        raise StorageError(f"Cannot read {path} ({error}). Give the file as holo-lab wrote it.") from error
    return load_from_zip(CalibrationFrames, path)


def _read_index(archive: zipfile.ZipFile) -> ArchiveIndex:
    try:
        return TypeAdapter(ArchiveIndex).validate_json(archive.read(INDEX_FILE))
    except ValueError as error:
        raise zipfile.BadZipFile(f"{INDEX_FILE} is damaged") from error


def _replay_calibration(archive: zipfile.ZipFile, index: ArchiveIndex, job: Job) -> CalibrationFrames:
    from holo_lab.calibration.aperture.procedure import calibrate_aperture  # imports torch

    devices = ReplayedDevices(archive, index)
    bench = Bench(devices, devices, index.run.settings)
    bench.identity = index.run.identity  # the SLM's bit depth differs from the camera's
    bench.has_camera_noise = False  # a repeated frame has been retaken already
    bench.show_idle_pattern()
    return calibrate_aperture(ResumableCapture(bench, job), nullcontext)
