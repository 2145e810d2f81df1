"""The training loop, for the hologram networks and the noisy square."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from holo_lab.core.errors import HoloLabError, InputError
from holo_lab.core.jobs import Job
from holo_lab.core.storage import Array, stored_record
from holo_lab.models.gladrow2019.trainer import GenerativeTrainer

VALIDATION_FRACTION = 0.05
_VALIDATION_SAMPLE_COUNT = 5
"""Validation scores the best of this many samples, because that is how a model is used."""
_REPORT_INTERVAL_STEPS = 10
_MAX_LOSS_RATIO = 10
"""Training has diverged if an epoch's mean loss exceeds the first step's loss by this factor."""
_logger = logging.getLogger(__name__)

ErrorFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps sampled x and true x, each (n, ...), to n errors."""


class TrainingDivergedError(HoloLabError):
    """The loss became non-finite, or grew beyond its limit."""


@dataclass(frozen=True)
class TrainingExamples:
    """Examples `x` and `y`, each (n, ...) and possibly a memory map, with their training and validation indices."""

    x: np.ndarray
    y: np.ndarray
    training_indices: np.ndarray
    validation_indices: np.ndarray

    def iter_batches(
        self, indices: np.ndarray, batch_size: int, device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the examples at `indices` as float32 batches (x, y) of about `batch_size` on `device`."""
        for batch_indices in np.array_split(indices, _count_batches(len(indices), batch_size)):
            x, y = (torch.from_numpy(array[batch_indices]).to(device).float() for array in (self.x, self.y))
            yield x, y


@stored_record("Checkpoint")
@dataclass(frozen=True)
class TrainingCheckpoint:
    """The state after `epochs` epochs and `seconds` of training, from which a run resumes with identical results."""

    epochs: int = 0
    seconds: float = 0.0
    first_loss: float | None = None
    curves: dict[str, list[float]] = field(default_factory=dict)
    """For each epoch: the mean of each term of the loss, then `validation_loss` and `validation_error`."""
    state: dict[str, Array] = field(default_factory=dict)


def split_by_pattern(pattern: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and validation indices for the pattern ids `pattern` (n,). No pattern is in both.

    The split has a fixed seed, so that all models of one data set are scored on the same pairs.
    """
    patterns = np.random.default_rng(0).permutation(np.unique(pattern))
    is_validation = np.isin(pattern, patterns[: math.ceil(VALIDATION_FRACTION * len(patterns))])
    if np.count_nonzero(~is_validation) < 2:
        raise InputError(
            f"The data set has {len(pattern)} pairs, too few for a validation pattern and 2 training pairs. "
            "Acquire more patterns."
        )
    return np.flatnonzero(~is_validation), np.flatnonzero(is_validation)


@contextmanager
def use_random_seed(*seed: int) -> Iterator[None]:
    """Seed torch with the integers `seed` within the block, and restore its random state afterwards."""
    with (
        torch.random.fork_rng(devices=range(torch.cuda.device_count())),
        torch.backends.cudnn.flags(enabled=True, deterministic=True),
    ):
        torch.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        yield


def train_epochs(
    trainer: GenerativeTrainer,
    examples: TrainingExamples,
    compute_error: ErrorFunction,
    job: Job,
    stage: str,
    start: TrainingCheckpoint | None = None,
) -> Iterator[TrainingCheckpoint]:
    """Train, and yield a checkpoint after each epoch.

    Args:
        trainer: The networks and their hyperparameters.
        examples: The training and validation data.
        compute_error: The validation error measure.
        job: Receives progress, and can cancel.
        stage: The name of the stage in progress reports.
        start: The checkpoint to resume from, if any.

    Raises:
        TrainingDivergedError: The loss became non-finite, or exceeded its limit.
    """
    settings, device = trainer.settings, trainer.device
    step_count = _count_batches(len(examples.training_indices), settings.batch_size)
    if start:
        trainer.restore_state(start.state)
    start = start or TrainingCheckpoint()
    curves, first_loss, seconds = start.curves, start.first_loss, start.seconds

    def iter_shuffled_batches() -> Iterator[tuple[Tensor, Tensor]]:
        indices = examples.training_indices[torch.randperm(len(examples.training_indices)).numpy()]
        return examples.iter_batches(indices, settings.batch_size, device)

    for epoch in range(start.epochs, settings.epochs):
        start_s = time.perf_counter()
        with use_random_seed(settings.seed, 1, epoch):
            trainer.train()
            if epoch == 0 and trainer.forward_network is not None:
                for step, (x, y) in enumerate(iter_shuffled_batches()):
                    losses = trainer.train_forward_network(x, y)
                    if step % _REPORT_INTERVAL_STEPS == 0:
                        job.report_progress("pretraining the forward network", step, step_count, **losses)
            totals: dict[str, float] = {}
            validation_values = {name: curve[-1] for name, curve in curves.items() if name.startswith("validation")}
            for step, (x, y) in enumerate(iter_shuffled_batches()):
                losses = trainer.train_batch(x, y)
                if not math.isfinite(sum(losses.values())):
                    raise _create_divergence_error(epoch, losses["loss"], first_loss)
                first_loss = first_loss or losses["loss"]
                totals = {name: totals.get(name, 0.0) + value for name, value in losses.items()}
                if step % _REPORT_INTERVAL_STEPS == 0:
                    job.report_progress(
                        stage,
                        epoch * step_count + step,
                        settings.epochs * step_count,
                        loss=losses["loss"],
                        **validation_values,
                    )
        means = {name: total / step_count for name, total in totals.items()} | _compute_validation_metrics(
            trainer, examples, compute_error
        )
        if not math.isfinite(sum(means.values())) or means["loss"] > _MAX_LOSS_RATIO * (first_loss or math.inf):
            raise _create_divergence_error(epoch, means["loss"], first_loss)
        curves = {name: [*curves.get(name, []), value] for name, value in means.items()}
        seconds += time.perf_counter() - start_s
        yield TrainingCheckpoint(
            epochs=epoch + 1, seconds=seconds, first_loss=first_loss, curves=curves, state=trainer.export_state()
        )


def _count_batches(example_count: int, batch_size: int) -> int:
    """The remainder is distributed over the batches, so that batch normalization never gets a batch of one."""
    return max(1, example_count // batch_size)


@torch.no_grad()
def _compute_validation_metrics(
    trainer: GenerativeTrainer, examples: TrainingExamples, compute_error: ErrorFunction
) -> dict[str, float]:
    trainer.eval()
    loss = error = 0.0
    with use_random_seed(0):
        for x, y in examples.iter_batches(examples.validation_indices, 200, trainer.device):
            loss += trainer.compute_loss(x, y) * len(x)
            samples = (
                trainer.sample_outputs(y, _VALIDATION_SAMPLE_COUNT)
                .unflatten(0, (_VALIDATION_SAMPLE_COUNT, -1))
                .cpu()
                .numpy()
            )
            error += float(np.min([compute_error(sample, x.cpu().numpy()) for sample in samples], axis=0).sum())
    return {
        "validation_loss": loss / len(examples.validation_indices),
        "validation_error": error / len(examples.validation_indices),
    }


def _create_divergence_error(epoch: int, loss: float, first_loss: float | None) -> TrainingDivergedError:
    limit = _MAX_LOSS_RATIO * (first_loss or math.inf)
    _logger.warning("Training diverged in epoch %d: loss %g, limit %g", epoch + 1, loss, limit)
    return TrainingDivergedError(
        f"Training diverged in epoch {epoch + 1}: the loss is {loss:.3g}; it must be below {limit:.3g}, and all its "
        "terms finite. No model was saved, and earlier models are unchanged. "
        "Try a lower learning rate, or another seed."
    )
