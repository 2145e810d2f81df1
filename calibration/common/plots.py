"""Plots of what a calibration measured, as data for any front end and as a matplotlib figure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class CalibrationPlot:
    """One image or curve.

    Attributes:
        values: A 2-D image, in which NaN marks unilluminated pixels, or a 1-D curve over the grey levels.
        signed: Whether the colour scale is symmetric about zero.
        unit: The unit of `values`; empty for relative values.
        outlines: Polylines (n, 2) of (x, y) to draw over an image, by their label.
        size_xy: The width and height that an image spans, if its axes have a unit such as sensor pixels.
    """

    title: str
    values: np.ndarray
    signed: bool = False
    unit: str = ""
    outlines: Mapping[str, Sequence[np.ndarray]] = field(default_factory=dict)
    size_xy: tuple[int, int] | None = None


def create_figure(title: str, plots: Sequence[CalibrationPlot]) -> "Figure":
    """Return a figure with `plots` in one row."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.2 * max(len(plots), 4), 3.3), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    for axes, plot in zip(figure.subplots(1, len(plots), squeeze=False)[0], plots, strict=True):
        axes.set_title(f"{plot.title} ({plot.unit})" if plot.unit else plot.title)
        if plot.values.ndim == 1:
            axes.plot(plot.values)
            axes.set_xlabel("grey level")
        elif plot.size_xy:
            width, height = plot.size_xy
            axes.imshow(plot.values, "gray", vmin=-0.3, vmax=1.1, extent=(-0.5, width - 0.5, height - 0.5, -0.5))
            for index, (label, polylines) in enumerate(plot.outlines.items()):
                for line_index, xy in enumerate(polylines):
                    axes.plot(*xy.T, f"C{index}", label=None if line_index else label)
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=2, frameon=False)
        else:
            limit = np.nanmax(np.abs(plot.values))
            colour_map = "RdBu_r" if plot.signed else "inferno"
            figure.colorbar(axes.imshow(plot.values, colour_map, vmin=-limit * plot.signed, vmax=limit), shrink=0.8)
            axes.set_axis_off()
    return figure
