"""Running and plotting the paper's Fig. 3."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from holo_lab.app.gladrow2019.report import get_output_directory
from holo_lab.app.io.result_writer import ResultKind, ResultWriter
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.jobs import Job
from holo_lab.core.worker.channel import share_by_reference
from holo_lab.models.gladrow2019.noisy_square import DEFAULT_NOISE_STD, SquareInversionResult, reproduce_figure_3

_FIGURE_FILE = "noisy-square.png"


def _list_unmanifested_files(directory: Path) -> list[str]:
    path = directory / _FIGURE_FILE
    return [_FIGURE_FILE] if path.is_file() and b"Software\0Matplotlib" in path.read_bytes() else []


NOISY_SQUARE_RESULT = ResultKind("noisy-square", _list_unmanifested_files)


def run_noisy_square(
    workspace: Workspace, output_directory: str | Path | None = None, job: Job | None = None
) -> tuple[list[SquareInversionResult], Path]:
    """Train the models of Fig. 3, write the figure to `output_directory`, and return the results and its path."""
    writer = ResultWriter(
        get_output_directory(workspace, output_directory, "noisy-square"), NOISY_SQUARE_RESULT, [_FIGURE_FILE]
    )
    inversions = reproduce_figure_3(job=job)
    with writer.open_transaction() as staging_directory:
        plot_inversions(inversions).savefig(staging_directory / _FIGURE_FILE)
    return list(map(share_by_reference, inversions)), writer.directory / _FIGURE_FILE


def plot_inversions(inversions: list[SquareInversionResult]) -> Figure:
    """Plot each model's solutions at the default noise, and the cVAEs' errors against the noise."""
    figure = Figure((13, 7), layout="constrained")
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=(2, 1))[0]
    panels, x = left.subplots(2, 2, sharex=True, sharey=True), np.linspace(-1, 1, 101)
    for inversion in inversions:
        if inversion.noise == DEFAULT_NOISE_STD:
            axes = panels[int(inversion.forward_loss), int(inversion.adversarial)]
            axes.plot(x**2, x, color="black", linewidth=1)
            left.colorbar(axes.scatter(inversion.y, inversion.x, s=4, c=inversion.z, cmap="coolwarm"), label="z")
            axes.set(title=f"{inversion.name}, σ = {DEFAULT_NOISE_STD}", xlabel="target y", ylabel="solution x")
    axes = right.subplots()
    for name in dict.fromkeys(inversion.name for inversion in inversions if not inversion.adversarial):
        noise, error = np.array(
            [(inversion.noise, inversion.error) for inversion in inversions if inversion.name == name]
        ).T
        axes.plot(noise, error, marker="o", label=name)
    axes.set(xlabel="noise σ", ylabel="E_y, the mean of (y − x²)²", ylim=(0, None))
    axes.legend()
    return figure
