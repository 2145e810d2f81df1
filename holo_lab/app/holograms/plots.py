"""Figures of hologram results. matplotlib is imported on first use."""

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from holo_lab.core.records import Roi
from holo_lab.core.worker.process import run_in_worker

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_LABELLED_TRAP_COUNT = 120


@run_in_worker
def render_plot_png(result: Any) -> bytes:
    """Return the figure of `result.plot()` as the contents of a PNG file."""
    result.plot().savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def plot_images(title: str, levels: np.ndarray, window: Roi, images: Mapping[str, np.ndarray]) -> "Figure":
    """Return a figure of gray `levels` beside `images`, which are in counts and cover `window`, on one scale."""
    figure, all_axes = _create_figure(title, levels, len(images))
    extent = compute_extent(window)
    peak_counts = max(float(image.max()) for image in images.values())
    for axes, (name, image) in zip(all_axes, images.items(), strict=True):
        artist = axes.imshow(image, cmap="inferno", vmin=0, vmax=peak_counts, extent=extent)
        axes.set(title=name, xlabel="sensor x (px)")
    figure.colorbar(artist, ax=all_axes, label="counts")
    return figure


def plot_fields(title: str, levels: np.ndarray, window: Roi, fields: Mapping[str, np.ndarray]) -> "Figure":
    """Return a figure of gray `levels` beside complex `fields`, with the phase as hue and the modulus as value."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    figure, all_axes = _create_figure(title, levels, len(fields))
    colours = ScalarMappable(Normalize(-np.pi, np.pi), "hsv")
    for axes, (name, field) in zip(all_axes, fields.items(), strict=True):
        rgb = colours.to_rgba(np.angle(field))[..., :3] * np.minimum(np.abs(field), 1)[..., None]
        axes.imshow(rgb, extent=compute_extent(window))
        axes.set(title=name, xlabel="sensor x (px)")
    figure.colorbar(colours, ax=all_axes, label="phase (rad)")
    return figure


def compute_extent(window: Roi) -> tuple[float, float, float, float]:
    """Return matplotlib's (left, right, bottom, top) for an image of `window`."""
    return window.x - 0.5, window.x + window.width - 0.5, window.y + window.height - 0.5, window.y - 0.5


def plot_spots(title: str, levels: np.ndarray, xy: np.ndarray, powers: Mapping[str, np.ndarray]) -> "Figure":
    """Return a figure of gray `levels`, the spot positions `xy` (n, 2) in px, and named relative `powers` (n,)."""
    figure, (position_axes, power_axes) = _create_figure(title, levels, 2)
    position_axes.scatter(*xy.T, s=12)
    position_axes.set(title="positions", xlabel="sensor x (px)", ylabel="sensor y (px)", aspect="equal")
    position_axes.invert_yaxis()
    for name, power in powers.items():
        power_axes.plot(np.arange(1, len(power) + 1), power, ".", label=name)
    power_axes.set(title="powers", xlabel="spot", ylabel="power / mean")
    power_axes.legend()
    return figure


def plot_trap_maps(xy: np.ndarray, maps: Mapping[str, np.ndarray], error_xy: np.ndarray | None) -> "Figure":
    """Return a figure with a marker at each of `xy` (n, 2) for each of the named `maps` (n,).

    A last map has the position errors `error_xy` (n, 2) as arrows. All lengths are in px, and NaN is drawn grey.
    """
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    if error_xy is not None:
        maps = {**maps, "position error (px)": np.hypot(*error_xy.T)}
    side_count = int(np.ceil(np.sqrt(len(maps))))
    figure = Figure((5 * side_count, 4.2 * side_count), layout="constrained")
    colormap, marker_area = colormaps["viridis"].with_extremes(bad="0.8"), float(np.clip(9000 / len(xy), 4, 200))
    margin_px = 0.12 * np.ptp(xy, axis=0).max() + 2
    (low_x, low_y), (high_x, high_y) = xy.min(axis=0) - margin_px, xy.max(axis=0) + margin_px
    for number, (title, values) in enumerate(maps.items(), 1):
        axes = figure.add_subplot(side_count, side_count, number)
        markers = axes.scatter(xy[:, 0], xy[:, 1], marker_area, values, cmap=colormap, plotnonfinite=True)
        figure.colorbar(markers, ax=axes)
        axes.set(title=title, xlabel="sensor x (px)", ylabel="sensor y (px)")
        axes.set(xlim=(low_x, high_x), ylim=(high_y, low_y), aspect="equal")
        if number == 1 and len(xy) <= _MAX_LABELLED_TRAP_COUNT:
            for index, (x, y) in enumerate(xy):
                offset = marker_area**0.5 / 2.5
                axes.annotate(str(index), (x, y), (offset, offset), textcoords="offset points", fontsize=7)
    if error_xy is not None and (is_known := np.isfinite(error_xy).all(axis=1)).any():
        axes.quiver(*xy[is_known].T, *error_xy[is_known].T, angles="xy", color="tab:red", width=0.005)
    return figure


def _create_figure(title: str, levels: np.ndarray, axes_count: int) -> tuple["Figure", list[Any]]:
    """Return a figure that shows `levels`, and `axes_count` empty axes to its right."""
    from matplotlib.figure import Figure

    figure = Figure((3.4 * (axes_count + 1), 3.4), layout="constrained")
    figure.suptitle(title)
    hologram_axes, *other_axes = figure.subplots(1, axes_count + 1, squeeze=False)[0]
    hologram_axes.imshow(levels, cmap="gray")
    hologram_axes.set(title="hologram", xlabel="panel x (px)")
    return figure, other_axes
