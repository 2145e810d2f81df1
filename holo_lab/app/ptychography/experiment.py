"""The experiment of Boominathan 2018, with the default method added to the paper's."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from holo_lab.app.ptychography.methods import create_method, validate_method
from holo_lab.app.ptychography.network_store import TrainedNetworkStore
from holo_lab.app.ptychography.options import (
    DEFAULT_ITERATIONS,
    METHODS,
    NETWORK_KINDS,
    NetworkTrainingSettings,
    validate_range,
)
from holo_lab.core.jobs import Job
from holo_lab.models.ptychography.forward_model import to_spectrum
from holo_lab.models.ptychography.frame_stack import FrameStack
from holo_lab.models.ptychography.learned.networks import PtychNet, to_complex_sample
from holo_lab.models.ptychography.metrics import ReconstructionScores, align_to_truth, score_reconstruction
from holo_lab.models.ptychography.reconstruction import reconstruct_sample
from holo_lab.models.ptychography.solvers.boundary_models import PeriodicMicroscope
from holo_lab.models.ptychography.synthetic_objects import FRAME_PX, OBJECT_PX, create_paper_scan, resize_image


@dataclass(frozen=True, kw_only=True)
class MethodTrialResult:
    """One method at one overlap. `scores` and `cpu_s` are means over the objects."""

    scores: ReconstructionScores
    cpu_s: float
    example: np.ndarray
    """(2, size, size) the first object's reconstructed intensity and phase / 2π."""


@dataclass(frozen=True, kw_only=True, repr=False)
class PtychographyExperiment:
    """The results of `run_experiment`."""

    output_directory: Path
    trials: dict[int, dict[str, MethodTrialResult]]
    """By overlap in percent, then by method."""
    truth: np.ndarray
    """(2, size, size) the first object's intensity and phase / 2π."""
    object_count: int
    photograph_count: int
    training: NetworkTrainingSettings
    training_cpu_s: dict[int, dict[str, float]]
    """By overlap in percent, then by kind of network."""
    prior_iteration_count: int

    def __repr__(self) -> str:
        return (
            f"PtychographyExperiment(overlaps={list(self.trials)}, object_count={self.object_count}, "
            f"output_directory={str(self.output_directory)!r})"
        )


def create_test_objects(photographs: list[np.ndarray]) -> list[np.ndarray]:
    """Return (2, size, size) pairs of intensity and phase. Every photograph is used once before any is reused."""
    images, count = [resize_image(photograph, OBJECT_PX) for photograph in photographs], len(photographs)
    return [np.stack([images[i], images[(i + 1) % count]]) for first in (0, 1) for i in range(first, count, 2)]


def run_experiment(
    *,
    store: TrainedNetworkStore,
    overlaps_percent: Sequence[int],
    training_photographs: list[np.ndarray],
    test_photographs: list[np.ndarray],
    object_count: int,
    training: NetworkTrainingSettings,
    prior_iteration_count: int | None,
    output_directory: Path,
    job: Job,
) -> PtychographyExperiment:
    """Score every method at each overlap on `object_count` simulated objects.

    Networks that `store` lacks are trained and added to it. `prior_iteration_count` applies to DIP and cDIP.
    `output_directory` is only recorded in the result.
    """
    validate_method("cdip", prior_iteration_count)
    validate_range("number of objects", object_count, 1, len(test_photographs))
    scans = {overlap: create_paper_scan(overlap) for overlap in sorted(overlaps_percent)}
    truths = create_test_objects(test_photographs)[:object_count]
    spectra = [to_spectrum(to_complex_sample(truth)) for truth in truths]
    trials: dict[int, dict[str, MethodTrialResult]] = {}
    training_cpu_s = {}
    for overlap, scan in scans.items():
        microscope = PeriodicMicroscope.create_ideal(scan, FRAME_PX)
        networks = {
            kind: store.load_or_train(kind, microscope, training_photographs, training, job) for kind in NETWORK_KINDS
        }
        training_cpu_s[overlap], trials[overlap] = {kind: network.cpu_s for kind, network in networks.items()}, {}
        stacks = [FrameStack(microscope.predict_amplitudes(spectrum) ** 2) for spectrum in spectra]
        for name in METHODS:
            method = create_method(name, networks, prior_iteration_count if "dip" in name else None, training.width)
            start_s, samples = time.process_time(), []
            for index, frames in enumerate(stacks):
                job.report_progress(f"{name} at {overlap}%", index, object_count)
                result = reconstruct_sample(frames, scan, method, lambda _: job.run_checkpoint(), is_scan_exact=True)
                samples.append(result.sample)
            cpu_s = (time.process_time() - start_s) / object_count
            border_px = PtychNet.BORDER_PX if name == "ptychnet" else 0
            scores = [score_reconstruction(*pair, border_px) for pair in zip(samples, truths, strict=True)]
            trials[overlap][name] = MethodTrialResult(
                scores=ReconstructionScores(*np.mean(scores, axis=0).tolist()),
                cpu_s=cpu_s,
                example=align_to_truth(samples[0], truths[0]),
            )
    return PtychographyExperiment(
        output_directory=output_directory,
        trials=trials,
        truth=truths[0],
        object_count=object_count,
        photograph_count=len(training_photographs),
        training=training,
        training_cpu_s=training_cpu_s,
        prior_iteration_count=prior_iteration_count or DEFAULT_ITERATIONS["cdip"],
    )
