"""The panel's size and bit depth, for offline work on a bench that has no calibration to record them."""

import logging
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import InputError, StorageError
from holo_lab.core.logs import suppress_and_log
from holo_lab.core.settings import BenchSettings
from holo_lab.core.storage import load_from_zip, serialize_to_zip, stored_record, write_atomically
from holo_lab.drivers.loading import get_device_id, open_bench, resolve_driver_class
from holo_lab.drivers.options import is_simulated

_logger = logging.getLogger(__name__)


@stored_record("PanelFormat")
@dataclass(frozen=True)
class PanelFormat:
    """The `shape` (rows, columns) and the `bits` of the SLM that `device_id` identifies."""

    device_id: str
    shape: tuple[int, int]
    bits: int


def save_panel_format(workspace: Workspace, settings: BenchSettings, shape: tuple[int, int], bits: int) -> None:
    """Remember the format of the real SLM of `settings`, which is open. A failure is only logged."""
    record = PanelFormat(get_device_id("SLM", settings.slm, workspace.root), shape, bits)
    with suppress_and_log(_logger, "storing the panel's format", StorageError):
        if _load_stored_format(workspace) != record:
            with write_atomically(_get_path(workspace)) as temporary_path:
                temporary_path.write_bytes(serialize_to_zip(record))


def read_panel_format(workspace: Workspace, settings: BenchSettings) -> PanelFormat:
    """Return the format that the SLM had when it was last open, or that its driver's class declares.

    No real device is opened. Raises `InputError` if neither is known.
    """
    if is_simulated(settings.slm):
        with closing(open_bench(settings, workspace.root)) as bench:
            return PanelFormat(settings.slm.driver, bench.identity.panel_shape, bench.identity.panel_bits)
    device_id, stored = get_device_id("SLM", settings.slm, workspace.root), _load_stored_format(workspace)
    if stored and stored.device_id == device_id:
        return stored
    driver = resolve_driver_class("SLM", settings.slm.driver, workspace.root)
    match getattr(driver, "shape", None), getattr(driver, "bit_depth", None):
        case (int(row_count), int(column_count)), int(bits) if not settings.slm.options:
            return PanelFormat(device_id, (row_count, column_count), bits)
    raise InputError(
        "The panel's size is unknown until the SLM has been opened once. Run this once with the SLM, not offline."
    )


def _load_stored_format(workspace: Workspace) -> PanelFormat | None:
    if _get_path(workspace).exists():
        with suppress_and_log(_logger, "reading the panel's format", StorageError):
            return load_from_zip(PanelFormat, _get_path(workspace))
    return None


def _get_path(workspace: Workspace) -> Path:
    return workspace.root / "panel-format.zip"
