"""The ptychography jobs that use no device. They run in the worker process, on a service of their own."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from holo_lab.app.context import LabContext
from holo_lab.app.ptychography.service import PtychographyService
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.worker.process import run_in_worker

if TYPE_CHECKING:
    from holo_lab.models.ptychography.result import ReconstructionResult


@run_in_worker
def reconstruct_sample(workspace: Workspace, *args: Any) -> ReconstructionResult:
    """Call `Lab.fp.reconstruct` with `args`. A data set's `frames` must be shared by reference."""
    return PtychographyService(LabContext(workspace)).reconstruct(*args)


@run_in_worker
def train_network(workspace: Workspace, *args: Any) -> None:
    """Call `Lab.fp.train` with `args`. A data set's `frames` must be shared by reference."""
    PtychographyService(LabContext(workspace)).train(*args)


@run_in_worker
def run_experiment(workspace: Workspace, *args: Any) -> tuple[str, Path]:
    """Call `Lab.fp.experiment` with `args`, and return its table as text, and its output directory."""
    from holo_lab.app.ptychography.experiment_report import format_experiment_report  # imports torch and matplotlib

    experiment = PtychographyService(LabContext(workspace)).experiment(*args)
    return format_experiment_report(experiment), experiment.output_directory
