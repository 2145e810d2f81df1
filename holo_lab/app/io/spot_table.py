"""Spot lists in text tables: the names and units of their columns."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from holo_lab.app.io.tables import open_npy
from holo_lab.core.errors import InputError
from holo_lab.core.tables import read_table, split_title
from holo_lab.models.whole_panel.spots import MAX_SPOT_COUNT, Spots

_COLUMN_DEFAULTS = {"x": None, "y": None, "z": 0.0, "weight": 1.0, "charge": 0.0}
_COLUMN_ALIASES = {"weights": "weight", "w": "weight", "power": "weight", "depth": "z", "vortex": "charge"}
_UNIT_ALIASES = {"pixel": "px", "pixels": "px", "μm": "um", "microns": "um"}
_ALLOWED_UNITS = {"x": ("px", "um"), "y": ("px", "um"), "z": ("waves", "um"), "weight": (), "charge": ()}
_MAX_LINE_COUNT = MAX_SPOT_COUNT + 20_000
"""It leaves a margin for comments and for rows with a weight of 0."""


@dataclass(frozen=True)
class SpotTable:
    """Spots in the units of their file. A unit is "um", "px", "waves", or "" if the header has none."""

    spots: Spots
    lateral_unit: str
    depth_unit: str
    notes: tuple[str, ...]


def read_spot_table(path: Path) -> SpotTable:
    """Read the table at `path`, whose header names x and y, and optionally z, weight and charge.

    A file of exactly two columns of numbers needs no header. A .npy file has the shape (n, 2).
    """
    if path.suffix.lower() == ".npy":
        xy = open_npy(path)
        if xy.shape[-1:] != (2,) or xy.ndim > 2:
            raise InputError(f"{path} has shape {xy.shape}. Give (n, 2) for x and y, or a CSV that names its columns.")
        return SpotTable(spots=_create_spots(path, xy), lateral_unit="", depth_unit="", notes=())
    table = read_table(path, ("x", "y"), _MAX_LINE_COUNT)
    if not table.titles:
        if table.captions or not table.rows or any(len(row.cells) != 2 for row in table.rows):
            raise InputError(f"{path} has no header that names the columns x and y. Start it with a line such as x,y.")
        table = replace(table, titles=["x", "y"])
    indices, units, notes = _identify_columns(path, table.titles)
    if not table.rows:
        raise InputError(f"{path} has no spots below its header. Give one on each line.")
    values = table.parse_columns(indices, _COLUMN_DEFAULTS)
    if not (is_enabled := values[:, 3] != 0).any():
        raise InputError(f"{path}: every weight is 0. Give at least one spot a weight above 0.")
    if not is_enabled.all():
        notes.append(
            f"{np.sum(~is_enabled)} rows have a weight of 0. They are omitted, also from the spots' numbering."
        )
    if table.summary_rows:
        line_numbers = ", ".join(str(row.line_number) for row in table.summary_rows)
        notes.append(f"Rows of statistics are omitted, on lines: {line_numbers}.")
    spots = _create_spots(path, values[is_enabled, :2], *values[is_enabled, 2:].T)
    return SpotTable(
        spots=spots, lateral_unit=units["x"] or units["y"], depth_unit=units.get("z", ""), notes=tuple(notes)
    )


def _create_spots(path: Path, xy: np.ndarray, *other_columns: np.ndarray) -> Spots:
    try:
        return Spots.at(xy, *other_columns)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _identify_columns(path: Path, titles: list[str]) -> tuple[dict[str, int], dict[str, str], list[str]]:
    """Return each known column's index and unit by name, and notes about the other columns."""
    indices: dict[str, int] = {}
    units, ignored = {}, []
    names = {split_title(title)[0] for title in titles}
    has_size = bool(names & {"w", "width"} and names & {"h", "height"})
    for index, title in enumerate(titles):
        name, *words = split_title(title)
        if (has_size and name in ("w", "height")) or (name == "w" and "weight" in names):
            name = "size"
        name = _COLUMN_ALIASES.get(name, name)
        unit = " ".join(word for word in words if word not in ("in", "pos", "position"))
        unit = _UNIT_ALIASES.get(unit, unit)
        if name not in _COLUMN_DEFAULTS:
            if matches := get_close_matches(name, ["weight", "charge"], 1, 0.75):
                raise InputError(
                    f'{path}: the column "{title}" is unknown. Name it {matches[0]}, or a dissimilar name.'
                )
            ignored += [f'"{title}"'] if title else []
            continue
        if name in indices:
            raise InputError(f'{path}: "{titles[indices[name]]}" and "{title}" both give {name}. Keep one of them.')
        if unit and unit not in _ALLOWED_UNITS[name]:
            raise InputError(
                f'{path}: the unit of "{title}" is unknown. x and y are in px or um, z is in waves or um, and '
                "weight and charge have none."
            )
        indices[name], units[name] = index, unit
    if (units["x"] == "um") != (units["y"] == "um"):
        raise InputError(f"{path}: only one of x and y is in µm. Give both in one unit.")
    return indices, units, [f"Unused columns: {', '.join(ignored)}."] if ignored else []
