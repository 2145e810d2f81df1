"""The counterparts of the paper's figures. They do not use pyplot, so any thread can create them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from holo_lab.app.gladrow2019.scores import EXAMPLE_COUNT, EvaluationTrial, Invariances, TargetSet
from holo_lab.app.workspace.model_store import ModelInfo
from holo_lab.core.storage import write_atomically
from holo_lab.models.gladrow2019.encoding import normalize_f
from holo_lab.models.numerics.metrics import compute_nrmse

_INTENSITY_COLORMAP, _BEST_COLOR, _WORST_COLOR = "inferno", "#c0392b", "#bbbbbb"


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to `path` atomically, in the format of its suffix."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path)


def plot_loss_curves(models: Sequence[ModelInfo]) -> Figure:
    """Plot the loss terms and the validation error of each of `models` against the epoch."""
    figure = Figure((4.5 * len(models), 5.5), layout="constrained")
    for info, (losses, error) in zip(models, figure.subplots(2, len(models), squeeze=False).T, strict=True):
        for name, curve in info.curves.items():
            axes = error if name == "validation_error" else losses
            axes.plot(range(1, len(curve) + 1), curve, marker=".", label=name.replace("_", " "))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        simulated = ", simulated" if info.scope.bench and info.scope.bench.simulated else ""
        losses.set(title=f"{info.kind} (model {info.name}{simulated})", yscale="log", ylabel="loss")
        losses.legend(fontsize="x-small", ncols=2)
        error.set(xlabel="epoch", ylabel="validation error")
    return figure


def plot_invariances(invariances: Invariances) -> Figure:
    """Plot the measured `invariances` as in Fig. 2."""
    figure = Figure((12, 8), layout="constrained")
    examples, sweep = figure.subfigures(2, 1, squeeze=False, height_ratios=(3, 1))[:, 0]
    columns = iter(examples.subplots(3, 2 * len(invariances.pairs)).T)
    for first, second in invariances.pairs:
        for frame in (first, second):
            f, hologram, image = next(columns)
            _show_image(f, _convert_f_to_rgb(frame.f)).set(title=frame.label, ylabel="f")
            _show_image(hologram, frame.levels, cmap="gray").set(ylabel="hologram")
            _show_image(image, frame.image, cmap=_INTENSITY_COLORMAP, vmin=0, vmax=first.image.max()).set(
                ylabel="camera"
            )
        image.set_xlabel(f"change: NRMSE {compute_nrmse(second.image, first.image):.2f}")
    axes = sweep.subplots()
    axes.plot(invariances.phase_rad, 100 * (invariances.power - 1), marker="o", color=_BEST_COLOR)
    axes.set(xlabel="global phase of one spot (rad)", ylabel="change in power (%)")
    return figure


def plot_errors(target_set: TargetSet) -> Figure:
    """Plot each target's lowest and highest error, and a histogram of the lowest, as in Figs. 5 and 10."""
    measures = {"E_I (%)": "intensity_error"} | ({} if target_set.f is None else {"E_f (%)": "f_error"})
    figure = Figure((12, 1.7 * len(target_set.trials) + 0.5), layout="constrained")
    panels = figure.subplots(
        len(target_set.trials), 2 * len(measures), sharex="col", squeeze=False, width_ratios=(2, 1) * len(measures)
    )
    for column, (label, measure) in enumerate(measures.items()):
        error_ranges = [
            100 * np.array([np.sort(getattr(trial, measure))[[0, -1]] for trial in trials]).T
            for trials in target_set.trials.values()
        ]
        max_error = max(float(np.max(error_ranges)), 1e-6)
        bins = np.geomspace(max_error / 2000, max_error, 50)
        for method, (lowest, highest), row in zip(target_set.trials, error_ranges, panels, strict=True):
            bars, histogram = row[2 * column : 2 * column + 2]
            bars.stairs(highest, fill=True, color=_WORST_COLOR)
            bars.stairs(lowest, fill=True, color=_BEST_COLOR)
            bars.set(ylabel=f"{method}\n{label}", ylim=(bins[0], max_error), yscale="log")
            histogram.stairs(*np.histogram(lowest.clip(bins[0], max_error), bins), fill=True, color=_BEST_COLOR)
            histogram.set(ylabel="targets", xscale="log")
        bars.set_xlabel("target")
        histogram.set_xlabel(label)
    return figure


def plot_examples(target_set: TargetSet, trials: list[EvaluationTrial]) -> Figure:
    """Plot the last targets with their `trials`, as in Figs. 6–9 and 11–14. Each column has one color scale."""
    example_indices = range(len(trials))[-EXAMPLE_COUNT:]
    labels = ["target", "result", "f drawn", *([] if target_set.f is None else ["f true"])]
    figure = Figure((12, len(labels) + 0.3))
    axes = figure.add_axes((0.06, 0, 0.94, len(labels) / (len(labels) + 0.3)))
    for column, index in enumerate(example_indices):
        target, trial = target_set.images[index], trials[index]
        assert trial.image is not None
        peak = max(target.max(), trial.image.max())
        tiles = [colormaps[_INTENSITY_COLORMAP](image / peak) for image in (target, trial.image)]
        tiles += [
            _convert_f_to_rgb(normalize_f(f))
            for f in [trial.best_f, *([] if target_set.f is None else [target_set.f[index]])]
        ]
        for row, tile in enumerate(tiles):
            axes.imshow(tile, extent=(column - 0.48, column + 0.48, row + 0.48, row - 0.48), interpolation="nearest")
    axes.set(xlim=(-0.5, EXAMPLE_COUNT - 0.5), ylim=(len(labels) - 0.5, -0.5), frame_on=False)
    axes.set_xticks(
        range(len(example_indices)), [f"{index + 1}: {trials[index].nrmse.min():.2f}" for index in example_indices]
    )
    axes.set_yticks(range(len(labels)), labels)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    return figure


def _convert_f_to_rgb(f: np.ndarray) -> np.ndarray:
    """Map phase to hue, and amplitude in [0, 1] to brightness."""
    return hsv_to_rgb(np.stack([np.angle(f) / (2 * np.pi) % 1, np.full(f.shape, 0.7), np.abs(f).clip(0, 1)], axis=-1))


def _show_image(axes: Axes, values: np.ndarray, **style: Any) -> Axes:
    axes.imshow(values, **style)
    axes.set(xticks=[], yticks=[])
    return axes
