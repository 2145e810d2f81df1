"""Training one of the paper's networks on a data set, with checkpoints."""

import hashlib
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import torch

from holo_lab.app.workspace.dataset_exchange import read_batches
from holo_lab.app.workspace.datasets import Dataset
from holo_lab.app.workspace.model_store import GLADROW_MODEL_KINDS, ModelCompatibility, ModelInfo, save_model
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import InputError, StorageError
from holo_lab.core.jobs import Job
from holo_lab.core.logs import suppress_and_log
from holo_lab.core.record_store import RecordStore
from holo_lab.models.gladrow2019.encoding import compute_pattern_error, encode_f, encode_image, get_image_side_px
from holo_lab.models.gladrow2019.networks import HologramNetworkFactory, decode_f
from holo_lab.models.gladrow2019.settings import GenerativeTrainingSettings
from holo_lab.models.gladrow2019.trainer import GenerativeTrainer
from holo_lab.models.gladrow2019.training_loop import (
    TrainingCheckpoint,
    TrainingDivergedError,
    TrainingExamples,
    split_by_pattern,
    train_epochs,
    use_random_seed,
)
from holo_lab.models.numerics.torch_backend import select_torch_device

_logger = logging.getLogger(__name__)


def train_model(
    workspace: Workspace, kind: str, dataset_name: str | None = None, job: Job | None = None, **settings: Any
) -> ModelInfo:
    """Train a network, store it and return its info. Repeating an interrupted call resumes it.

    Args:
        workspace: Holds the data set and receives the model.
        kind: One of `GLADROW_MODEL_KINDS`.
        dataset_name: The training data. None means the most recently modified data set.
        job: Receives progress, and can cancel.
        **settings: Fields of `GenerativeTrainingSettings`. An omitted or None value means the paper's.
    """
    job, training_settings = job or Job(), _parse_settings(kind, settings)
    with workspace.open_dataset(dataset_name) as dataset, _open_examples(dataset, job) as examples:
        compatibility, pair_count = ModelCompatibility.from_dataset_header(dataset.header), len(dataset)
        run_id = _compute_run_id(training_settings, dataset)
        checkpoints = RecordStore(TrainingCheckpoint, workspace.models / "unfinished" / f"{kind}-{run_id}")
        with use_random_seed(training_settings.seed):
            trainer = GenerativeTrainer(
                HologramNetworkFactory(compatibility.grid),
                training_settings,
                select_torch_device(),
                adversarial=kind == "cgan",
                forward_loss=kind == "cvae-forward",
            )
        start = _load_newest_checkpoint(checkpoints)
        checkpoint = start or TrainingCheckpoint()
        try:
            for checkpoint in train_epochs(
                trainer, examples, _compute_validation_error, job, f"training {kind}", start
            ):
                _replace_checkpoint(checkpoints, checkpoint)
        except TrainingDivergedError:
            shutil.rmtree(checkpoints.directory, ignore_errors=True)
            raise
    info = ModelInfo(
        kind=kind,
        scope=compatibility,
        score=checkpoint.curves["validation_error"][-1],
        data=dataset.name,
        frames=pair_count,
        seconds=checkpoint.seconds,
        settings=asdict(training_settings),
        curves=checkpoint.curves,
    )
    weights = {
        key.removeprefix("decoder."): array for key, array in checkpoint.state.items() if key.startswith("decoder.")
    }
    info = save_model(workspace, info, weights)
    shutil.rmtree(checkpoints.directory, ignore_errors=True)
    return info


def _parse_settings(kind: str, values: dict[str, Any]) -> GenerativeTrainingSettings:
    if kind not in GLADROW_MODEL_KINDS:
        raise InputError(f'"{kind}" is not trained on a data set. Choose from {", ".join(GLADROW_MODEL_KINDS)}.')
    values = {name: value for name, value in values.items() if value is not None}
    valid_names = [setting.name for setting in fields(GenerativeTrainingSettings)]
    if unknown_names := sorted(values.keys() - valid_names):
        raise InputError(f'{kind} has no setting "{unknown_names[0]}". Its settings are {", ".join(valid_names)}.')
    return GenerativeTrainingSettings(**values)


@contextmanager
def _open_examples(dataset: Dataset, job: Job) -> Iterator[TrainingExamples]:
    """Encode the usable pairs once, into a memory-mapped temporary file of 2.4 kB for each pair at the default grid."""
    ids, pattern = dataset.read_usable_index()
    training_indices, validation_indices = split_by_pattern(pattern)
    grid, full_scale = dataset.header.grid, dataset.header.readout.full_scale
    side = get_image_side_px(grid)
    row_dtype = np.dtype([("x", "f2", (3, grid, grid)), ("y", "f2", (1, side, side))])
    try:
        with tempfile.TemporaryFile(dir=dataset.path.parent, prefix=".") as file:
            for batch in read_batches(dataset, ids, job, "reading frames"):
                rows = np.empty(len(batch.f), row_dtype)
                rows["x"] = encode_f(batch.f)
                rows["y"] = encode_image(batch.image, full_scale, grid) / batch.power[:, None, None, None]
                file.write(rows.tobytes())
            file.flush()
            mapped = np.asarray(np.memmap(file, row_dtype, "r"))
            yield TrainingExamples(
                x=mapped["x"], y=mapped["y"], training_indices=training_indices, validation_indices=validation_indices
            )
    except OSError as error:
        raise StorageError(
            f"Cannot write {len(ids) * row_dtype.itemsize / 1e6:.0f} MB of working data in {dataset.path.parent}: "
            f"{error.strerror}. Check the free space and the directory's permissions."
        ) from error


def _compute_validation_error(x_hat: np.ndarray, x: np.ndarray) -> np.ndarray:
    return compute_pattern_error(decode_f(torch.from_numpy(x_hat)), x[:, 1] + 1j * x[:, 2])


def _compute_run_id(settings: GenerativeTrainingSettings, dataset: Dataset) -> str:
    """Hash what a checkpoint is valid for. The hashed text is part of the stored format: it names directories."""
    values = ", ".join(f"{key}={value!r}" for key, value in asdict(settings).items())
    identity = f"(Settings({values}), {dataset.name!r}, {dataset.header.created!r}, {len(dataset)})"
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def _load_newest_checkpoint(checkpoints: RecordStore[TrainingCheckpoint]) -> TrainingCheckpoint | None:
    """Unreadable checkpoints are skipped: restarting is slower, but gives the same model."""
    for name in reversed(checkpoints.list_names()):
        with suppress_and_log(_logger, "loading a training checkpoint", StorageError):
            return checkpoints.load_record(name)
    return None


def _replace_checkpoint(checkpoints: RecordStore[TrainingCheckpoint], checkpoint: TrainingCheckpoint) -> None:
    older_names = checkpoints.list_names()
    checkpoints.add_record(checkpoint)
    for name in older_names:
        shutil.rmtree(checkpoints.directory / name, ignore_errors=True)
