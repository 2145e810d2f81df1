"""The directory of a hologram result, for every method."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from holo_lab.app.hardware.session import Session
from holo_lab.app.holograms.results import HologramResult
from holo_lab.app.io.result_writer import ResultKind, ResultWriter, format_step_name, read_json_object, recover_result
from holo_lab.app.workspace.array_store import get_array_directory, list_array_names
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.storage import load_from_zip
from holo_lab.drivers.options import is_simulated
from holo_lab.models.whole_panel.traps.state import TrapState

HOLOGRAM_FILES = ("hologram.png", "result.json")
TRAPS_FILE, POWERS_FILE = "traps.zip", "powers.csv"
TRAJECTORY_FILE = "trajectory.npy"
SPOT_FILES = (*HOLOGRAM_FILES, TRAPS_FILE, POWERS_FILE)


def list_image_result_files(has_f: bool, is_measured: bool, alternative_count: int = 0) -> list[str]:
    """Return the names of the files that an `ImageResult` may have."""
    optional = {"f.npy": has_f, "measured.npy": is_measured, "alternatives.npy": alternative_count > 0}
    return [
        *HOLOGRAM_FILES,
        "target.npy",
        "predicted.npy",
        *(name for name, is_present in optional.items() if is_present),
        *map(_format_hologram_name, range(1, alternative_count + 1)),
    ]


def _list_unmanifested_files(directory: Path) -> list[str]:
    """Infer from the keys of `result.json` which files were written with it."""
    metrics = read_json_object(directory / "result.json")
    if not isinstance(metrics.get("simulated"), bool):
        return []
    if {"spots", "predicted_spread"} <= metrics.keys():
        return list(SPOT_FILES)
    if not {"method", "peak_counts"} <= metrics.keys():
        return list(HOLOGRAM_FILES) if metrics.keys() <= {"simulated", "rate_hz"} else []
    alternative_count = 0
    with suppress(OSError, ValueError, TypeError):  # most results have no alternatives
        alternative_count = len(np.lib.format.open_memmap(directory / "alternatives.npy", "r"))
    names = list_image_result_files("roi" in metrics, bool(metrics.get("frames")), alternative_count)
    if "roi" in metrics and metrics.get("predicted_nrmse") is None:
        names.remove("predicted.npy")
    return names


HOLOGRAM_RESULT = ResultKind("hologram", _list_unmanifested_files, (TRAJECTORY_FILE,))


def save_result(session: Session, result: HologramResult, directory: str | Path) -> None:
    """Write `result` into `directory`, replacing an earlier hologram result there."""
    with ResultWriter(directory, HOLOGRAM_RESULT, ()).open_transaction() as staging_directory:
        write_result_files(session, result, staging_directory)


def write_result_files(session: Session, result: HologramResult, staging_directory: Path) -> None:
    """Write all files of `result` into a `ResultWriter`'s staging directory."""
    for name, content in result.get_data_files().items():
        if isinstance(content, bytes):
            (staging_directory / name).write_bytes(content)
        else:
            np.save(staging_directory / name, content)
    metadata = result.get_provenance() | result.to_metrics_dict()
    write_hologram_files(session, result.encode_holograms(), result.panel_bits, metadata, staging_directory)


def write_hologram_files(
    session: Session,
    holograms: Sequence[np.ndarray],
    panel_bits: int,
    metadata: Mapping[str, Any],
    staging_directory: Path,
) -> None:
    """Write `metadata` as `result.json`, and `holograms` as PNG files of the levels that the SLM's driver receives."""
    simulated = is_simulated(session.settings.camera)
    png_info = PngInfo()
    png_info.add_text("Comment", "holo-lab, simulated bench" if simulated else "holo-lab")
    for index, levels in enumerate(holograms):
        image = Image.fromarray(session.apply_slm_correction(levels, panel_bits))
        image.save(staging_directory / _format_hologram_name(index), pnginfo=png_info, compress_level=1)
    text = json.dumps({"simulated": simulated, **metadata}, indent=1)
    (staging_directory / "result.json").write_text(text, "utf-8")


def find_spot_result(workspace: Workspace, source: str | Path) -> Path | None:
    """Return the directory of the spot result at the path `source`, or else of the stored array of that name."""
    if (directory := Path(source).expanduser()).is_dir():
        recover_result(directory, HOLOGRAM_RESULT)
        if any((path / TRAPS_FILE).is_file() for path in (directory, directory / format_step_name(0))):
            return directory
    if isinstance(source, str) and source in list_array_names(workspace):
        return get_array_directory(workspace, source)
    return None


def read_result_metrics(directory: Path) -> dict[str, Any]:
    """Return the `result.json` of `directory` or of its subdirectory `000`, or an empty dictionary."""
    first_step = directory / format_step_name(0)
    return read_json_object(directory / "result.json") or read_json_object(first_step / "result.json")


def load_traps(directory: Path) -> TrapState:
    """Return the traps of the spot result in `directory`, or in its subdirectory `000`."""
    recover_result(directory, HOLOGRAM_RESULT)
    first_step = directory / format_step_name(0)
    return load_from_zip(TrapState, (first_step if first_step.is_dir() else directory) / TRAPS_FILE)


def _format_hologram_name(index: int) -> str:
    return f"hologram-{index}.png" if index else "hologram.png"
