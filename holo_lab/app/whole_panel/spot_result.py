"""The result of a spot method."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from holo_lab.app.holograms.plots import plot_spots
from holo_lab.app.holograms.result_files import POWERS_FILE, TRAPS_FILE
from holo_lab.app.holograms.results import HologramResult, format_estimates
from holo_lab.app.whole_panel.arrays.diagnostics import TrapDiagnostics
from holo_lab.core.storage import serialize_to_zip
from holo_lab.models.whole_panel.traps.ghosts import GhostTrap
from holo_lab.models.whole_panel.traps.state import TrapState

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True, repr=False)
class SpotResult(HologramResult):
    """A hologram of n spots. Arrays are in the order of the request.

    Attributes:
        traps: The spots with their phases, from which they can be moved or balanced.
        predicted_power: Each spot's fraction of the modulated beam, (n,). NaN for one that is omitted or blocked.
        predicted_spread: The spread to expect of the light: from the twin, its error, and the last frame if any.
        efficiency: The predicted fraction of the modulated beam that is in the spots.
        ghost: The brightest unintended spot.
        notes: Warnings for the user.
        predicted_centre_spread: The twin's spread of the intensity at the centres of spots in several planes, without
            vortices. None for spots in one plane.
        measured_power: Each spot's power divided by the mean, (n,). NaN for one that the camera cannot measure.
        measured_xy: The centroids, (n, 2), in sensor px.
        measured_error_xy: The centroids less their expected positions, (n, 2), in px.
        measured_waist_xy: The 1/e² intensity radii along x and y, (n, 2), in px.
        measured_spread: The spread on the camera, including its noise.
        measured_offset_px: The largest distance of a spot from its requested position.
    """

    traps: TrapState
    predicted_power: np.ndarray
    predicted_spread: float | None
    efficiency: float
    ghost: GhostTrap | None
    notes: tuple[str, ...]
    predicted_centre_spread: float | None = None
    measured_power: np.ndarray | None = None
    measured_xy: np.ndarray | None = None
    measured_error_xy: np.ndarray | None = None
    measured_waist_xy: np.ndarray | None = None
    measured_spread: float | None = None
    measured_offset_px: float | None = None

    @property
    def diagnostics(self) -> TrapDiagnostics:
        """Each trap's power, waists and position error, as a table or a map."""
        spots, unknown = self.traps.requested, np.full((len(self.predicted_power), 2), np.nan)
        power = unknown[:, 0] if self.measured_power is None else self.measured_power
        return TrapDiagnostics(
            xy=spots.xy,
            predicted_power=_divide_by_mean(self.predicted_power / spots.weight),
            power=_divide_by_mean(power / self.traps.balanced_spots.weight),
            waist_xy=unknown if self.measured_waist_xy is None else self.measured_waist_xy,
            error_xy=unknown if self.measured_error_xy is None else self.measured_error_xy,
        )

    def summary(self) -> str:
        """Return the spread, the efficiency, the ghost and any warnings, as a few lines of text."""
        spreads = format_estimates(self.predicted_spread, self.measured_spread, ".2%")
        lines = [
            f"{len(self.traps.requested)} spots  spread {spreads}  efficiency {self.efficiency:.0%}  "
            f"frames {self.frames}  {self.seconds:.2f} s"
        ]
        if self.predicted_centre_spread is not None:
            lines.append(f"The centre intensities have a predicted spread of {self.predicted_centre_spread:.1%}.")
        if self.measured_offset_px is not None:
            lines.append(f"The measured spots are within {self.measured_offset_px:.2f} px of their positions.")
        if ghost := self.ghost:
            lines.append(
                f"Brightest ghost: at ({ghost.x:.0f}, {ghost.y:.0f}), with {ghost.strength:.1%} of a spot's power."
            )
        return "\n".join([*lines, *self.notes])

    def plot(self) -> "Figure":
        """Return a matplotlib figure of the hologram, and of the spots' positions and powers."""
        mean_power = np.nanmean(self.predicted_power) if self.efficiency else 1.0
        powers = {"predicted": self.predicted_power / mean_power}
        if self.measured_power is not None:
            powers["measured"] = self.measured_power
        return plot_spots(self.summary().splitlines()[0], self.levels, self.traps.requested.xy, powers)

    def to_metrics_dict(self) -> dict[str, Any]:
        """Return the metrics under their JSON keys."""
        return super().to_metrics_dict() | {
            "predicted_spread": self.predicted_spread,
            "predicted_centre_spread": self.predicted_centre_spread,
            "measured_spread": self.measured_spread,
            "measured_offset_px": self.measured_offset_px,
            "notes": self.notes,
            "spots": len(self.traps.requested),
            "efficiency": self.efficiency,
            "ghost": self.ghost and asdict(self.ghost),
        }

    def to_csv(self) -> str:
        """Return a CSV table with a row for each spot. Unknown values are empty."""
        spots, unknown = self.traps.requested, np.full(len(self.predicted_power), np.nan)
        power = unknown if self.measured_power is None else self.measured_power
        xy = (unknown, unknown) if self.measured_xy is None else self.measured_xy.T
        columns = self.diagnostics.get_columns()
        names = "index", "waist_x", "waist_y", "error_x", "error_y"
        rows = np.column_stack(
            [
                spots.xy,
                spots.z,
                spots.weight,
                spots.charge,
                self.predicted_power,
                power,
                *xy,
                *(columns[name] for name in names),
            ]
        )
        header = "x,y,z_waves,weight,charge,predicted_share,measured_power,measured_x,measured_y," + ",".join(names)
        lines = (",".join("" if np.isnan(value) else f"{value:.7g}" for value in row) for row in rows)
        return "\n".join([header, *lines, ""])

    def get_traps(self) -> TrapState:
        """Return `traps`."""
        return self.traps

    def get_data_files(self) -> dict[str, np.ndarray | bytes]:
        """Return the traps and the table of powers, by file name."""
        return {TRAPS_FILE: serialize_to_zip(self.traps), POWERS_FILE: self.to_csv().encode()}


def _divide_by_mean(values: np.ndarray) -> np.ndarray:
    return values / np.nanmean(values) if np.isfinite(values).any() else values
