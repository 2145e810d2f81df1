"""The paper's four methods as samplers of f-matrices. Only the networks import torch."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from holo_lab.app.workspace.model_store import GLADROW_MODEL_KINDS, ModelInfo, get_best_model, load_weights
from holo_lab.app.workspace.paths import Workspace
from holo_lab.calibration.common.records import BenchGeometry
from holo_lab.core.errors import InputError, StorageError
from holo_lab.core.worker.process import WorkerModule

if TYPE_CHECKING:
    from holo_lab.models.gladrow2019 import generator
else:
    generator = WorkerModule("holo_lab.models.gladrow2019.generator")

GLADROW_METHODS = (*GLADROW_MODEL_KINDS, "expert")
_MAX_USEFUL_SCORE = 0.9
"""A dark frame has a validation error of 1, for every kind of model."""

HologramSampler = Callable[[np.ndarray, int, int], np.ndarray]
"""Maps `(target, count, seed)` to f (count, grid, grid), for a target (roi_px, roi_px) in counts."""

SamplerProvider = Callable[[str], HologramSampler]
"""Maps a method's name to its sampler, or raises `InputError` if that method is unavailable."""


def describe_useless_model(info: ModelInfo) -> str | None:
    """Return a warning if the validation error of the model `info` is about that of a dark frame, or worse."""
    if info.score < _MAX_USEFUL_SCORE:
        return None
    return (
        f"The {info.kind} model {info.name} is {'little' if info.score < 1 else 'no'} better than a dark frame: "
        f"its validation error is {info.score:.2f}, and a dark frame's is 1."
    )


def load_sampler(workspace: Workspace, method: str, geometry: BenchGeometry) -> HologramSampler:
    """Return the sampler for `method`: the expert system, or the best network of that kind for `geometry`."""
    if method == "expert":
        from holo_lab.models.gladrow2019.expert_system import sample_expert_system

        return partial(sample_expert_system, grid=geometry.encoder.grid)
    if method not in GLADROW_MODEL_KINDS:
        raise InputError(f'"{method}" is not one of the paper\'s methods. Choose from {", ".join(GLADROW_METHODS)}.')
    return load_generator(workspace, get_best_model(workspace, method, geometry), geometry)


def load_generator(workspace: Workspace, info: ModelInfo, geometry: BenchGeometry) -> "generator.HologramGenerator":
    """Return the trained network `info`, which is a `HologramSampler` too."""
    grid, method = geometry.encoder.grid, info.kind
    weights = load_weights(workspace, info)
    try:
        return generator.HologramGenerator(
            weights, grid, int(info.settings["latent"]), method == "cgan", geometry.readout.full_scale
        )
    except (KeyError, ValueError, RuntimeError) as error:
        raise StorageError(
            f"{workspace.models / info.name} does not hold this version's {method} network. "
            "Delete the directory, and train again."
        ) from error
