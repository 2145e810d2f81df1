"""The experiment's table, its figures, and a check of each of the paper's claims."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from holo_lab.app.io.result_writer import ResultKind, read_json_object
from holo_lab.app.ptychography.experiment import MethodTrialResult, PtychographyExperiment

_LOW_OVERLAPS, _HIGH_OVERLAPS = (0, 15), (40, 65)
_FIGURES = {
    "figure-2": (_LOW_OVERLAPS, ("ap", "ptychnet", "cgan-fp", "auto")),
    "figure-3": ((40,), ("cgan-fp", "dip", "cdip", "cdip-cgan", "auto")),
    "figure-4": (_HIGH_OVERLAPS, ("ap", "ptychnet", "cdip-cgan", "auto")),
}


class _PaperClaim(NamedTuple):
    """At each of `overlaps`, `method` has a higher value of each of `metrics` than all `baselines`."""

    text: str
    overlaps: tuple[int, ...]
    method: str
    metrics: tuple[str, ...]
    baselines: tuple[str, ...] = ()
    """If empty, all of the paper's other methods."""


_CLAIMS = (
    _PaperClaim(text="cGAN-FP has the best phase", overlaps=_LOW_OVERLAPS, method="cgan-fp", metrics=("phase_db",)),
    _PaperClaim(
        text="cDIP from cGAN-FP's weights is best",
        overlaps=_HIGH_OVERLAPS,
        method="cdip-cgan",
        metrics=("intensity_db", "phase_db"),
    ),
    _PaperClaim(
        text="DIP leaks more phase into amplitude than cDIP and cGAN-FP",
        overlaps=_HIGH_OVERLAPS,
        method="dip",
        metrics=("leak",),
        baselines=("cdip", "cdip-cgan", "cgan-fp"),
    ),
    _PaperClaim(
        text="cDIP strays from cGAN-FP's start",
        overlaps=_LOW_OVERLAPS,
        method="cgan-fp",
        metrics=("intensity_db", "phase_db"),
        baselines=("cdip-cgan",),
    ),
)


class ClaimCheck(NamedTuple):
    """Whether a claim is reproduced at one overlap in percent. The field names are JSON keys."""

    claim: str
    overlap: int
    repeats: bool
    evidence: str


def _compare_with_baselines(claim: _PaperClaim, trials: dict[str, MethodTrialResult], metric: str) -> tuple[bool, str]:
    method, values = claim.method, {name: getattr(trial.scores, metric) for name, trial in trials.items()}
    best = max(claim.baselines or sorted(values.keys() - {method, "auto"}), key=lambda name: values[name])
    return values[method] > values[best], f"{metric}: {method} {values[method]:.2f}, {best} {values[best]:.2f}"


def check_paper_claims(experiment: PtychographyExperiment) -> Iterator[ClaimCheck]:
    """Yield a check of each claim at each applicable overlap. Only the paper's own methods are compared."""
    for claim in _CLAIMS:
        for overlap in sorted(experiment.trials.keys() & claim.overlaps):
            comparisons = [_compare_with_baselines(claim, experiment.trials[overlap], name) for name in claim.metrics]
            outcomes, evidence = zip(*comparisons, strict=True)
            yield ClaimCheck(claim=claim.text, overlap=overlap, repeats=all(outcomes), evidence="; ".join(evidence))


def summarize_experiment(experiment: PtychographyExperiment) -> dict[str, Any]:
    """Return the content of results.json."""
    return {
        "simulated": True,
        "folder": str(experiment.output_directory),
        "results": [
            {"overlap": overlap, "method": name, **trial.scores._asdict(), "cpu_s": trial.cpu_s}
            for overlap, trials in experiment.trials.items()
            for name, trial in trials.items()
        ],
        "findings": [check._asdict() for check in check_paper_claims(experiment)],
        "training": asdict(experiment.training) | {"cpu_s": experiment.training_cpu_s},
    }


def format_experiment_report(experiment: PtychographyExperiment) -> str:
    """Return the content of report.md."""
    training = experiment.training
    lines = [
        f"Simulated, no noise. Means over {experiment.object_count} objects, whose photographs were kept out of "
        "training.",
        f"Networks of width {training.width} were trained on {training.steps} objects, generated from "
        f"{experiment.photograph_count} photographs and from textures. "
        f"DIP and cDIP ran {experiment.prior_iteration_count} iterations.",
        "",
        "| overlap | method | intensity dB | SSIM | amplitude dB | phase dB | SSIM | leak | CPU s | training CPU s |",
        "|---" * 10 + "|",
    ]
    for overlap, trials in experiment.trials.items():
        for name, trial in trials.items():
            scores = "{:.1f} | {:.2f} | {:.1f} | {:.1f} | {:.2f} | {:.2f}".format(*trial.scores)
            training_time = f"{seconds:.0f}" if (seconds := experiment.training_cpu_s[overlap].get(name)) else ""
            lines.append(f"| {overlap}% | {name} | {scores} | {trial.cpu_s:.1f} | {training_time} |")
    lines += ["", "| the paper's finding | overlap | repeats | evidence |", "|---" * 4 + "|"]
    for check in check_paper_claims(experiment):
        lines.append(f"| {check.claim} | {check.overlap}% | {'yes' if check.repeats else 'no'} | {check.evidence} |")
    return "\n".join(lines)


def _plot_image_grid(experiment: PtychographyExperiment, overlaps: list[int], methods: tuple[str, ...]) -> Figure:
    figure = Figure((2.4 * (len(methods) + 1), 5.2 * len(overlaps)), layout="constrained")
    figure.suptitle("Simulated. PSNR / SSIM are means over all objects.")
    rows = iter(figure.subplots(2 * len(overlaps), len(methods) + 1))
    for overlap in overlaps:
        for channel, quantity in enumerate(("intensity", "phase")):
            row = next(rows)
            row[0].set(title="truth", ylabel=f"{quantity}, {overlap}% overlap")
            trials = [experiment.trials[overlap][method] for method in methods]
            for axes, method, trial in zip(row[1:], methods, trials, strict=True):
                psnr_db, ssim = (getattr(trial.scores, f"{quantity}_{metric}") for metric in ("db", "ssim"))
                axes.set_title(f"{method}: {psnr_db:.1f} dB / {ssim:.2f}", fontsize=10)
            for axes, images in zip(row, [experiment.truth, *(trial.example for trial in trials)], strict=True):
                axes.imshow(images[channel], cmap="gray", vmin=0, vmax=1)
                axes.set(xticks=[], yticks=[])
    return figure


def _select_figures(overlaps: Iterable[int]) -> dict[str, tuple[list[int], tuple[str, ...]]]:
    """Return the overlaps and the methods of each figure that can be drawn, by file name."""
    available = set(overlaps)
    return {
        f"{name}.png": (selected, methods)
        for name, (required, methods) in _FIGURES.items()
        if (selected := sorted(available.intersection(required)))
    }


def list_report_files(overlaps: Iterable[int]) -> list[str]:
    """Return the names of the files in the report of an experiment at `overlaps`, in percent."""
    return ["report.md", "results.json", *_select_figures(overlaps)]


def _list_unmanifested_files(directory: Path) -> list[str]:
    values = read_json_object(directory / "results.json")
    if not {"simulated", "results", "findings", "training"} <= values.keys():
        return []
    return list_report_files(row["overlap"] for row in values["results"])


EXPERIMENT_RESULT = ResultKind("experiment", _list_unmanifested_files)


def write_experiment_report(experiment: PtychographyExperiment, directory: Path) -> None:
    """Write the report's files into `directory`, a `ResultWriter`'s staging directory."""
    (directory / "report.md").write_text(format_experiment_report(experiment) + "\n", "utf-8")
    (directory / "results.json").write_text(json.dumps(summarize_experiment(experiment), indent=1) + "\n", "utf-8")
    for name, (overlaps, methods) in _select_figures(experiment.trials).items():
        _plot_image_grid(experiment, overlaps, methods).savefig(directory / name)
