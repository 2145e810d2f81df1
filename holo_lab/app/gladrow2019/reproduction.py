"""The whole paper as one job. Completed steps are skipped, so repeating the call resumes it."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from holo_lab.app.context import LabContext
from holo_lab.app.gladrow2019.acquisition import acquire_dataset
from holo_lab.app.gladrow2019.evaluation import validate_counts
from holo_lab.app.gladrow2019.report import create_report_writer, evaluate_and_report
from holo_lab.app.gladrow2019.samplers import SamplerProvider
from holo_lab.app.gladrow2019.scores import Evaluation
from holo_lab.app.workspace.model_store import GLADROW_MODEL_KINDS, find_model, list_models
from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.worker.process import WorkerModule
from holo_lab.models.gladrow2019.settings import GenerativeTrainingSettings

if TYPE_CHECKING:
    from holo_lab.app.gladrow2019 import training
else:
    training = WorkerModule("holo_lab.app.gladrow2019.training")

DATASET_NAME = "paper"
_logger = logging.getLogger(__name__)


def reproduce_paper(
    context: LabContext,
    get_sampler: SamplerProvider,
    calibrate: Callable[[Job], ApertureCalibration],
    train_fast: Callable[[Job], object],
    output_directory: str | Path | None = None,
    pattern_count: int = 50_000,
    epochs: int = GenerativeTrainingSettings.epochs,
    target_count: int = 500,
    job: Job | None = None,
) -> tuple[Evaluation, Path]:
    """Calibrate the aperture if necessary, acquire a data set, train every model and evaluate.

    Args:
        context: The workspace and its bench.
        get_sampler: Provides each method's sampler.
        calibrate: Calibrates the aperture.
        train_fast: Trains and stores the `fast` generator.
        output_directory: The report's directory. None means a new one among the workspace's results.
        pattern_count: The number of amplitude patterns to acquire.
        epochs: The number of epochs for each of the paper's networks.
        target_count: The number of targets in each evaluation set.
        job: Receives progress, and can cancel.

    Returns:
        The evaluation, and the path of `report.html`.
    """
    workspace, job = context.workspace, job or Job()
    settings = asdict(GenerativeTrainingSettings(epochs=epochs))
    report_directory = create_report_writer(workspace, output_directory).directory
    validate_counts(target_count)
    try:
        calibration = context.calibration
    except InputError as error:
        _logger.info("Calibrating first: %s", error.message)
        calibration = calibrate(job)
    pair_count = acquire_dataset(
        context, DATASET_NAME, pattern_count, seed=None, threshold=None, preheat=False, job=job
    ).pairs
    for kind in GLADROW_MODEL_KINDS:
        completed_runs = [(info.data, info.frames, info.settings) for info in list_models(workspace, kind)]
        if (DATASET_NAME, pair_count, settings) not in completed_runs:
            training.train_model(workspace, kind, DATASET_NAME, job, **settings)
    if calibration.twin and not find_model(workspace, "fast", calibration.geometry, calibration.name):
        train_fast(job)
    return evaluate_and_report(context, get_sampler, report_directory, target_count, job=job)
