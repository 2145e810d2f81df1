"""The changed region between two holograms. It is often a small aperture, and drivers update only that."""

import numpy as np


def find_changed_box(old: np.ndarray, new: np.ndarray) -> tuple[slice, slice] | None:
    """Return the (row, column) slices of the smallest box that contains every difference, or None if equal."""
    differs = old != new
    rows = np.flatnonzero(differs.any(axis=1))
    if not rows.size:
        return None
    columns = np.flatnonzero(differs[rows[0] : rows[-1] + 1].any(axis=0))
    return slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)
