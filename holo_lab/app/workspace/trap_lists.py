"""Editing and saving lists of spots. None represents the empty list."""

from pathlib import Path

import numpy as np

from holo_lab.app.workspace.designs import get_designs_directory
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import InputError
from holo_lab.core.storage import load_from_zip, serialize_to_zip, write_atomically
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.state import TrapState

_CSV_HEADER = "x,y,z_waves,weight,charge"


def convert_spots_to_table(spots: Spots | None) -> np.ndarray:
    """Return (n, 5): the x, y, z, weight and charge of each spot."""
    return np.column_stack([spots.xy, spots.z, spots.weight, spots.charge]) if spots else np.zeros((0, 5))


def replace_spot(spots: Spots | None, index: int, row: tuple[float, ...] | None) -> Spots | None:
    """Return `spots` with the table row at `index` replaced, appended if past the end, or removed if `row` is None."""
    table = convert_spots_to_table(spots)
    return convert_table_to_spots(np.vstack([table[:index], *([row] if row else []), table[index + 1 :]]))


def convert_table_to_spots(table: np.ndarray) -> Spots | None:
    """Return the validated spots of an (n, 5) `table`."""
    return Spots.at(table[:, :2], *table[:, 2:].T) if len(table) else None


def paste_values(spots: Spots | None, row: int, column: int, values: np.ndarray) -> Spots | None:
    """Return `spots` with the (rows, columns) `values` written to their table from `row` and `column` on.

    Rows past the end become new spots, which need x and y.
    """
    table, (row_count, column_count) = convert_spots_to_table(spots), values.shape
    if column + column_count > table.shape[1]:
        raise InputError(
            f"Cannot paste {column_count} columns at column {column + 1}: only x, y, z, weight and charge can be set."
        )
    if (new_row_count := row + row_count - len(table)) > 0:
        if column > 0 or column_count < 2:
            raise InputError(
                f"Cannot paste {row_count} rows at trap {row + 1} of {len(table)}: new traps need the columns x and y."
            )
        table = np.vstack([table, np.tile((0, 0, 0, get_default_weight(spots), 0), (new_row_count, 1))])
    table[row : row + row_count, column : column + column_count] = values
    return convert_table_to_spots(table)


def get_default_weight(spots: Spots | None) -> float:
    """Return the weight for a spot that is added to `spots`."""
    return float(np.median(spots.weight)) if spots else 1.0


def select_central_spots(spots: Spots, count: int) -> np.ndarray:
    """Return the ascending indices of the `count` spots that fit in the smallest square near the centroid."""
    if not 1 <= count <= len(spots):
        raise InputError(f"Cannot select {count:,} sites from {len(spots):,} traps. Give 1 to {len(spots):,}.")
    nearest_xy = spots.xy[np.argsort(np.hypot(*(spots.xy - spots.xy.mean(axis=0)).T), kind="stable")[:9]]
    centres_xy = (nearest_xy[:, None] + nearest_xy).reshape(-1, 1, 2) / 2
    distances = np.abs(spots.xy - centres_xy).max(axis=2).round(6)
    best_distances = distances[np.sort(distances, axis=1)[:, count - 1].argmin()]
    return np.sort(np.argsort(best_distances, kind="stable")[:count])


def can_move_to(start: Spots, end: Spots) -> bool:
    """Return whether a trajectory from `start` to `end` exists: their counts and charges must be equal."""
    return np.array_equal(start.charge, end.charge)


def get_spots_autosave_path(workspace: Workspace) -> Path:
    """Return the path that keeps the current spots between runs of the application."""
    return get_designs_directory(workspace) / "last-traps.csv"


def save_spots(path: Path, spots: Spots, traps: TrapState | None = None) -> None:
    """Write `spots` to `path` as CSV, atomically. If `traps` produce them, those are written to a file beside it."""
    if traps and traps.requested is spots:
        with write_atomically(_get_traps_path(path)) as temporary_path:
            temporary_path.write_bytes(serialize_to_zip(traps))
    with write_atomically(path) as temporary_path:
        np.savetxt(temporary_path, convert_spots_to_table(spots), "%.10g", ",", header=_CSV_HEADER, comments="")


def load_saved_traps(path: Path, spots: Spots) -> TrapState | None:
    """Return the traps that `save_spots` wrote beside `path`, unless the `spots` in that file have since changed."""
    if not _get_traps_path(path).is_file():
        return None
    traps = load_from_zip(TrapState, _get_traps_path(path))
    saved, listed = map(convert_spots_to_table, (traps.requested, spots))
    return traps if saved.shape == listed.shape and np.allclose(saved, listed, 1e-8, 0) else None


def autosave_spots(workspace: Workspace, spots: Spots | None, traps: TrapState | None = None) -> None:
    """Write `spots`, and any `traps` that produce them, to the autosave files. None deletes those files."""
    path = get_spots_autosave_path(workspace)
    if not (traps and traps.requested is spots):
        _get_traps_path(path).unlink(missing_ok=True)
    if spots:
        save_spots(path, spots, traps)
    else:
        path.unlink(missing_ok=True)


def save_typed_values(workspace: Workspace, text: str) -> Path:
    """Write typed or pasted numbers to a file and return its path, so that the table reader can parse them."""
    with write_atomically(path := get_designs_directory(workspace) / "typed-values.txt") as temporary_path:
        temporary_path.write_text(text, "utf-8")
    return path


def _get_traps_path(list_path: Path) -> Path:
    return list_path.with_suffix(".traps.zip")
