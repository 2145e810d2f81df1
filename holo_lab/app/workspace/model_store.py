"""The append-only store of trained models of every kind. Reading it does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from holo_lab.app.workspace.datasets import DatasetHeader
from holo_lab.app.workspace.paths import Workspace
from holo_lab.calibration.common.records import BenchGeometry
from holo_lab.core.errors import InputError, Remedy, StorageError
from holo_lab.core.record_store import RecordStore
from holo_lab.core.records import BenchIdentity
from holo_lab.core.storage import RECORD_FILE, get_timestamp, load_record, stored_record

WEIGHTS_FILE = "weights.safetensors"
GLADROW_MODEL_KINDS = ("cvae", "cgan", "cvae-forward")
MODEL_KINDS = (*GLADROW_MODEL_KINDS, "fast")


@stored_record()
@dataclass(frozen=True)
class ModelCompatibility:
    """The properties that determine what an f-matrix means. Recalibration does not change them.

    `bench` and `aperture_px` are None for imported data.
    """

    bench: BenchIdentity | None
    aperture_px: int | None
    grid: int
    roi_px: int

    @classmethod
    def from_geometry(cls, geometry: BenchGeometry) -> "ModelCompatibility":
        """Return the properties of the bench on which `geometry` was measured."""
        encoder = geometry.encoder
        return cls(bench=geometry.bench, aperture_px=encoder.aperture.width, grid=encoder.grid, roi_px=encoder.roi_px)

    @classmethod
    def from_dataset_header(cls, header: DatasetHeader) -> "ModelCompatibility":
        """Return the properties of the data set with this `header`."""
        if header.geometry:
            return cls.from_geometry(header.geometry)
        return cls(bench=None, aperture_px=None, grid=header.grid, roi_px=header.readout.roi.width)

    def __str__(self) -> str:
        sizes = f"{self.grid}x{self.grid} grid, {self.roi_px} px ROI"
        if self.bench is None:
            return f"an unknown bench (imported data), {sizes}"
        return f"{self.bench}, {self.aperture_px} px aperture, {sizes}"


@stored_record("ModelInfo")
@dataclass(frozen=True)
class ModelInfo:
    """A model's metadata. The field names are also the keys of `--json` output.

    Attributes:
        kind: One of `MODEL_KINDS`.
        scope: The benches on which the model can be used.
        score: The validation error; lower is better. It is comparable only within one kind.
        calibration: For `fast`, the name of the calibration whose twin it was trained through.
        data: The name of the training data set.
        frames: The number of camera frames that it was trained on.
        seconds: The training time.
        settings: The training settings, by name.
        curves: Each loss term's value in each epoch.
        created: The creation time in ISO 8601 format.
        name: Its directory in the store, such as "0003". The store assigns it.
    """

    kind: str
    scope: ModelCompatibility
    score: float
    calibration: str | None = None
    data: str | None = None
    frames: int = 0
    seconds: float = 0.0
    settings: dict[str, int | float | str] = field(default_factory=dict)
    curves: dict[str, list[float]] = field(default_factory=dict)
    created: str = field(default_factory=get_timestamp)
    name: str = ""


def save_model(workspace: Workspace, info: ModelInfo, weights: Mapping[str, np.ndarray]) -> ModelInfo:
    """Store `info` and `weights` as a new model, and return `info` with its name. Rejects non-finite values."""
    if not (np.isfinite(info.score) and all(np.isfinite(array).all() for array in weights.values())):
        raise InputError(
            f"The {info.kind} model has diverged: its score or weights are not finite. "
            "It was not stored. Train it again with another seed."
        )
    arrays = {key: np.asarray(array, order="C") for key, array in weights.items()}
    files = {WEIGHTS_FILE: safetensors.numpy.save(arrays)}
    return _get_store(workspace).add_record(replace(info, score=float(info.score)), files)


def list_models(workspace: Workspace, kind: str | None = None) -> list[ModelInfo]:
    """Return the readable models of `kind`, or of all kinds, oldest first."""
    models = _get_store(workspace).load_all()[0]
    return [info for info in models if kind in (None, info.kind)]


def list_model_errors(workspace: Workspace) -> list[str]:
    """Return an error message for each unreadable model."""
    return list(map(str, _get_store(workspace).load_all()[1]))


def find_model(
    workspace: Workspace, kind: str, geometry: BenchGeometry, calibration: str | None = None
) -> ModelInfo | None:
    """Return the lowest-scoring model of `kind` that is compatible with `geometry`, or None.

    If `calibration` is given, only models trained on the calibration of that name are considered.
    """
    compatibility = ModelCompatibility.from_geometry(geometry)
    candidates = [
        info
        for info in list_models(workspace, kind)
        if info.scope == compatibility and calibration in (None, info.calibration)
    ]
    return min(reversed(candidates), key=lambda info: info.score, default=None)


def get_best_model(workspace: Workspace, kind: str, geometry: BenchGeometry) -> ModelInfo:
    """Return the result of `find_model`, or raise `InputError` with the reason why there is none."""
    if info := find_model(workspace, kind, geometry):
        return info
    if incompatible := list_models(workspace, kind):
        raise InputError(
            f"The {kind} model {incompatible[-1].name} was trained for {incompatible[-1].scope}; "
            f"this is {ModelCompatibility.from_geometry(geometry)}. This bench needs its own {kind} model.",
            Remedy.TRAIN_MODEL,
        )
    sentences = [*list_model_errors(workspace)[-1:], f"This workspace has no {kind} model."]
    raise InputError(" ".join(sentences), Remedy.TRAIN_MODEL)


def load_weights(workspace: Workspace, info: ModelInfo) -> dict[str, np.ndarray]:
    """Return the weights of the model `info`, by stored key."""
    return _read_weights(workspace.models / info.name)


def import_model(workspace: Workspace, directory: str | Path) -> ModelInfo:
    """Copy the model in `directory` into `workspace`, unless it is there already, and return its info."""
    directory = Path(directory).expanduser()
    if not (directory / RECORD_FILE).is_file():
        raise InputError(
            f"{directory} is not a model: it has no {RECORD_FILE}. "
            "Choose a numbered directory in another workspace's models directory."
        )
    info = load_record(ModelInfo, directory)
    for existing in list_models(workspace, info.kind):
        if replace(existing, name=info.name) == info:
            return existing
    return save_model(workspace, info, _read_weights(directory))


def _get_store(workspace: Workspace) -> RecordStore[ModelInfo]:
    return RecordStore(ModelInfo, workspace.models)


def _read_weights(directory: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load((directory / WEIGHTS_FILE).read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise StorageError(f"Cannot read the weights in {directory}. Restore the directory, or delete it.") from error
