"""Which `flatness_file` and `two_pi_level` a calibration or a data set is valid for."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from holo_lab.app.workspace.paths import Workspace
from holo_lab.calibration.common.records import BenchGeometry
from holo_lab.core.errors import InputError, StorageError
from holo_lab.core.logs import suppress_and_log
from holo_lab.core.records import SlmCorrectionIdentity
from holo_lab.core.settings import SlmSettings
from holo_lab.core.storage import load_record, save_record
from holo_lab.drivers.flatness_file import FlatnessReading

_ADOPTED_DIRECTORY = "format-1-slm-correction"
_logger = logging.getLogger(__name__)


def read_correction_identity(workspace: Workspace, section: SlmSettings) -> SlmCorrectionIdentity:
    """Return the identity of the correction that `section` specifies, as a new calibration would read it."""
    digest = None
    if section.flatness_file is not None:
        path = workspace.root / Path(section.flatness_file).expanduser()
        try:
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
        except OSError as error:
            raise InputError(f"Cannot read the flatness_file {path}: {error.strerror}. Check bench.toml.") from error
    return SlmCorrectionIdentity(
        two_pi_level=section.two_pi_level, flatness_sha256=digest, flatness_reading=FlatnessReading.DETECTED_WRAP
    )


def resolve_correction(
    workspace: Workspace, geometry: BenchGeometry, current: SlmCorrectionIdentity
) -> SlmCorrectionIdentity:
    """Return the correction with which `geometry` was measured.

    Format 1 does not record it, so all format 1 data of `workspace` adopt the `current` one of the first call.
    """
    if geometry.slm_correction:
        return geometry.slm_correction
    directory = workspace.root / _ADOPTED_DIRECTORY
    if directory.exists():
        return load_record(SlmCorrectionIdentity, directory)
    adopted = replace(current, flatness_reading=FlatnessReading.FULL_RANGE)
    _logger.info("Format 1 calibrations and data sets adopt %s", adopted)
    with suppress_and_log(_logger, "storing the adopted SLM correction", StorageError):
        save_record(directory, adopted)
    return adopted


def describe_correction_mismatch(stored: SlmCorrectionIdentity, current: SlmCorrectionIdentity) -> str | None:
    """Return which keys of bench.toml differ between `stored` and `current`, or None."""
    differences = []
    if stored.two_pi_level != current.two_pi_level:
        before, now = (
            f"two_pi_level = {level}" if level else "no two_pi_level"
            for level in (stored.two_pi_level, current.two_pi_level)
        )
        differences.append(f"it was made with {before}, and bench.toml now has {now}")
    if stored.flatness_sha256 != current.flatness_sha256:
        before = "a" if stored.flatness_sha256 else "no"
        now = "none" if not current.flatness_sha256 else "one with other contents" if stored.flatness_sha256 else "one"
        differences.append(f"it was made with {before} flatness_file, and bench.toml now has {now}")
    return "; ".join(differences) or None
