"""Common errors in a list of LEDs: a different order, or a different orientation."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial import KDTree

# Each also represents its rotation by 180 degrees, which gives the same frames from the conjugate object.
ORIENTATIONS = {
    "": np.eye(2),
    "mirrored": np.diag([1.0, -1.0]),
    "with rows and columns swapped": np.array([[0.0, 1.0], [1.0, 0.0]]),
    "rotated by 90 degrees": np.array([[0.0, 1.0], [-1.0, 0.0]]),
}
LED_ORDERS = ("raster", "serpentine", "spiral")
LED_AXES = {
    f"{x_sign}{x_name}{y_sign}{y_name}": np.array(
        [np.eye(2)["yx".index(name)] * float(f"{sign}1") for sign, name in ((y_sign, y_name), (x_sign, x_name))]
    )
    for x_name, y_name in ("xy", "yx")
    for x_sign in "+-"
    for y_sign in "+-"
}
"""The eight orientations, as matrices for `positions @ matrix`. A key names the directions in the frames of the
array's x axis and of its y axis."""


def find_led_axes(stated: np.ndarray, actual: np.ndarray) -> list[str]:
    """Return the two keys of `LED_AXES` that turn the positions `stated` (n, 2) into ±`actual`, or none."""
    stated, actual = (positions - positions.mean(axis=0) for positions in (stated, actual))
    errors = {key: min(np.abs(stated @ m - sign * actual).max() for sign in (1, -1)) for key, m in LED_AXES.items()}
    return [key for key, error in errors.items() if error < 0.05 * np.ptp(stated)]


def argsort_led_cells(cells: np.ndarray, order: str) -> np.ndarray:
    """Return the permutation that sorts `cells` into `order`.

    Args:
        cells: (n, 2) integer (row, column) offsets from the central LED.
        order: One of `LED_ORDERS`. Rows run along +column. The spiral goes +column, +row, −column, −column, −row, ...
    """
    row, column = cells.T
    if order == "spiral":
        ring = np.maximum(np.abs(row), np.abs(column))
        return np.lexsort(((np.arctan2(row, column) + np.pi / 4 - 1e-6) % (2 * np.pi), ring))
    is_reversed = (row - row.min()) % 2 * (order == "serpentine")
    return np.lexsort((np.where(is_reversed, -column, column), row))


def iter_alternative_orders(positions: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (description, positions) for each other order and orientation of `positions` (n, 2)."""
    for name, matrix in list(ORIENTATIONS.items())[1:]:
        yield f"in the stated order, {name}", positions @ matrix
    cells = _fit_grid_cells(positions)
    if cells is not None:
        for order in LED_ORDERS:
            for name, matrix in ORIENTATIONS.items():
                yield f"in {order} order {name}".strip(), positions[argsort_led_cells(cells @ matrix, order)]


def _fit_grid_cells(positions: np.ndarray) -> np.ndarray | None:
    """Return each LED's integer coordinates on a square grid, or None if the LEDs are not on one."""
    points = positions @ [1j, 1]
    steps = points[KDTree(positions).query(positions, 2)[1][:, 1]] - points
    step = np.median(np.abs(steps)) * np.exp(0.25j * np.angle(np.sum(steps**4)))
    if not abs(step):
        return None
    coordinates = (points - points[np.argmin(np.abs(points - points.mean()))]) / step
    cells = np.rint(coordinates)
    return np.stack([cells.imag, cells.real], axis=1) if np.abs(coordinates - cells).max() < 0.35 else None
