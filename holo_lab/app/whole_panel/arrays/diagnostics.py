"""Each trap's power, waists and position error, as a table and as maps on the array."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from holo_lab.app.holograms.plots import plot_trap_maps
from holo_lab.core.errors import InputError
from holo_lab.core.storage import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True, repr=False)
class TrapDiagnostics:
    """One row for each of n traps. What the camera has not measured is NaN.

    Attributes:
        xy: The requested positions, (n, 2), in sensor px.
        predicted_power: The expected power over the trap's weight, divided by the mean, (n,).
        power: The same on the camera. After balancing, the weight includes the balance.
        waist_xy: The 1/e² intensity radii along the sensor's x and y, (n, 2), in px, net of the camera's blur.
        error_xy: The measured position less the requested one, (n, 2), in px.
    """

    xy: np.ndarray
    predicted_power: np.ndarray
    power: np.ndarray
    waist_xy: np.ndarray
    error_xy: np.ndarray

    def __repr__(self) -> str:
        return self.format_table()

    def get_columns(self) -> dict[str, np.ndarray]:
        """Return the table's columns (n,) by name. `pandas.DataFrame` accepts them."""
        return {
            "index": np.arange(len(self.xy)),
            "x": self.xy[:, 0],
            "y": self.xy[:, 1],
            "predicted_power": self.predicted_power,
            "power": self.power,
            "waist_x": self.waist_xy[:, 0],
            "waist_y": self.waist_xy[:, 1],
            "error_x": self.error_xy[:, 0],
            "error_y": self.error_xy[:, 1],
        }

    def to_rows(self) -> list[dict[str, float | None]]:
        """Return a dictionary for each trap, as in JSON: None stands for NaN."""
        columns = self.get_columns()
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [{name: None if np.isnan(v) else v for name, v in zip(columns, row, strict=True)} for row in rows]

    def format_table(self) -> str:
        """Return the table as aligned text."""
        columns = {
            name: [name, *("-" if np.isnan(v) else f"{v:.{_get_decimal_count(name)}f}" for v in column)]
            for name, column in self.get_columns().items()
        }
        padded = [[cell.rjust(max(map(len, cells))) for cell in cells] for cells in columns.values()]
        return "\n".join(map("  ".join, zip(*padded, strict=True)))

    def plot(self) -> "Figure":
        """Return a matplotlib figure of the power, the waists and the position error at each trap's position."""
        is_measured = np.isfinite(self.power).any()
        maps = (
            {"measured power / mean": self.power} if is_measured else {"predicted power / mean": self.predicted_power}
        )
        if is_measured:
            maps |= {"waist along x (px)": self.waist_xy[:, 0], "waist along y (px)": self.waist_xy[:, 1]}
        return plot_trap_maps(self.xy, maps, self.error_xy if is_measured else None)

    def save_map(self, path: str | Path) -> None:
        """Write `plot` to `path`, in the format that its suffix names: PNG, PDF or SVG."""
        path = Path(path).expanduser()
        if path.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise InputError(f"Cannot write a map to {path}. Give a file name that ends in .png, .pdf or .svg.")
        with write_atomically(path) as temporary_path:
            self.plot().savefig(temporary_path, dpi=130)


def _get_decimal_count(column_name: str) -> int:
    return 0 if column_name == "index" else 4 if column_name.endswith("power") else 2
