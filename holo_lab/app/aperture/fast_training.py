"""The job that trains the `fast` generator through the twin and stores it."""

import time
from typing import TYPE_CHECKING, Any

from holo_lab.app.aperture.service import ApertureHologramService
from holo_lab.app.workspace.model_store import ModelCompatibility, ModelInfo, save_model
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.worker.process import WorkerModule

if TYPE_CHECKING:
    from holo_lab.models.aperture import generator_training
else:
    generator_training = WorkerModule("holo_lab.models.aperture.generator_training")


def train_fast_generator(
    workspace: Workspace,
    service: ApertureHologramService,
    dataset_name: str | None,
    job: Job,
    settings: dict[str, Any],
) -> ModelInfo:
    """Train `fast` for the calibration of `service`, and store it in `workspace`.

    Raises:
        InputError: `dataset_name` is given, or `settings` has a value other than None for any key but `seed` and
            `steps`.
    """
    settings = {name: value for name, value in {"data": dataset_name, **settings}.items() if value is not None}
    seed, step_count = settings.pop("seed", 0), settings.pop("steps", None)
    if settings:
        raise InputError(
            f"`fast` trains through the twin, and takes only a seed and steps. Leave out {', '.join(settings)}."
        )
    if seed < 0:
        raise InputError(f"The seed is {seed}. It must be an integer from 0 up.")
    if step_count is not None and step_count < 1:
        raise InputError(f"steps is {step_count}. Training needs at least one step.")
    calibration, start_s = service.calibration, time.perf_counter()
    generator = generator_training.train_generator(
        service.solver, calibration.geometry.readout.full_scale, job, seed, step_count
    )
    info = ModelInfo(
        kind="fast",
        scope=ModelCompatibility.from_geometry(calibration.geometry),
        score=generator.nrmse,
        calibration=calibration.name,
        frames=calibration.frame_count,
        seconds=time.perf_counter() - start_s,
        settings={"seed": seed, "steps": generator.step_count},
    )
    return save_model(workspace, info, generator.weights)
