"""The paper at full size on the simulated bench, and the NRMSE ratios: `python -m benchmarks.paper WORKSPACE`.

The run resumes, and reuses the workspace's data and models. With `--rate`, it only times the cVAE's training.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from holo_lab import Lab
from holo_lab.app.gladrow2019.report import format_table_cells
from holo_lab.app.gladrow2019.samplers import GLADROW_METHODS
from holo_lab.app.gladrow2019.scores import Evaluation
from holo_lab.models.numerics.metrics import compute_nrmse
from holo_lab.ui.cli.progress import create_progress_job

MAX_NRMSE_RATIOS = {"twin": 1 / 4, "fast": 1 / 3}
"""The limit of each method's NRMSE, as a fraction of that of the paper's best model."""


def compute_noise_free_errors(lab: Lab, evaluation: Evaluation) -> dict[str, np.ndarray]:
    """Return each method's NRMSE on each test target, with both image and target free of noise.

    The paper's methods use the best of five measured samples. `twin` and `fast` use one sample and no frame.
    """
    test, readout = evaluation.sets[0], lab.calibration.geometry.readout
    simulation = lab.session.bench.camera.simulation
    errors: dict[str, list[float]] = {method: [] for method in (*GLADROW_METHODS, *MAX_NRMSE_RATIOS)}
    with lab.open_compensated_bench() as compensated_bench:
        samplers = {method: lab.get_sampler(method) for method in MAX_NRMSE_RATIOS}

        def render_image(f: np.ndarray) -> np.ndarray:
            return simulation.compute_noise_free_image(
                compensated_bench.encode_gray_levels(f), readout.roi, readout.exposure_s
            )

        for index, (target, f) in enumerate(zip(test.images, test.f, strict=True)):
            if index % 8 == 0:
                compensated_bench.measure_reference()
            true_image = render_image(f)
            for method, values in errors.items():
                sampled_f = (
                    samplers[method](target, 1, index)[0]
                    if method in MAX_NRMSE_RATIOS
                    else test.trials[method][index].best_f
                )
                values.append(float(compute_nrmse(render_image(sampled_f), true_image)))
    return {method: np.array(values) for method, values in errors.items()}


def print_nrmse_ratios(lab: Lab, evaluation: Evaluation) -> None:
    """Print each method's noise-free NRMSE, and its ratio to the best of the paper's methods."""
    errors = compute_noise_free_errors(lab, evaluation)
    frames = {row.method: row.learning_frames for row in evaluation.rows}
    best = min(GLADROW_METHODS, key=lambda method: errors[method].mean())
    print("\nNoise-free NRMSE on the test targets (simulated):")
    for method, values in errors.items():
        line = f"{method:<13}{values.mean():.4f} ± {values.std(ddof=1) / np.sqrt(len(values)):.4f}"
        line += f"  from {frames[method]:>6} frames"
        if method in MAX_NRMSE_RATIOS:
            ratio = values.mean() / errors[best].mean()
            limit = MAX_NRMSE_RATIOS[method]
            line += f"  {ratio:.3f} of {best}; goal {limit:.3f} {'met' if ratio <= limit else 'MISSED'}"
        print(line)


def print_training_rate() -> None:
    """Print the cVAE's training throughput for one and two threads."""
    with tempfile.TemporaryDirectory() as directory, Lab(directory) as lab:
        lab.acquire("rate", 2000)
        for threads in (1, 2):
            torch.set_num_threads(threads)
            info = lab.train("cvae", epochs=15)
            print(f"cVAE, {threads} thread(s): {15 * info.frames / info.seconds:.0f} pairs a second, with validation")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, nargs="?")
    parser.add_argument("--patterns", type=int, default=50_000)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--targets", type=int, default=500)
    parser.add_argument("--rate", action="store_true")
    args = parser.parse_args()
    if args.rate:
        return print_training_rate()
    if args.workspace is None:
        parser.error("name a workspace; the run keeps 2 GB there")
    with Lab(args.workspace) as lab:
        if not lab.simulated:
            parser.error("noise-free errors need the simulated bench; on a real one, run `holo-lab reproduce`")
        with create_progress_job() as job:
            evaluation, report = lab.reproduce(None, args.patterns, args.epochs, args.targets, job)
        print(*("| " + " | ".join(row) + " |" for row in format_table_cells(evaluation)), f"Report: {report}", sep="\n")
        print_nrmse_ratios(lab, evaluation)


if __name__ == "__main__":
    main()
