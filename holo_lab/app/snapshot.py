"""Immutable summaries of a workspace, for front ends. Reading them opens no device."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from holo_lab.app.config.editing import read_bench_text
from holo_lab.app.context import LabContext
from holo_lab.app.workspace.calibration_store import list_calibration_errors, list_calibrations
from holo_lab.app.workspace.datasets import DatasetHeader
from holo_lab.app.workspace.model_store import MODEL_KINDS, ModelInfo, find_model, list_model_errors, list_models
from holo_lab.app.workspace.paths import Workspace
from holo_lab.calibration.common.records import ApertureCalibration, BenchGeometry
from holo_lab.core.errors import HoloLabError
from holo_lab.core.idle_pattern import get_level_dtype
from holo_lab.core.logs import suppress_and_log
from holo_lab.core.settings import BenchSettings
from holo_lab.models.aperture.sampling import PHASE_SAMPLE_COUNT

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DatasetSummary:
    """A data set's header and size. `next_id` is the id of the first pair that is still to acquire or to confirm."""

    name: str
    header: DatasetHeader
    pair_count: int
    next_id: int
    size_bytes: int

    @property
    def unfinished(self) -> bool:
        """Whether its acquisition can be resumed."""
        return self.header.sampling is not None and self.next_id < self.header.pattern_count * PHASE_SAMPLE_COUNT


@dataclass(frozen=True, kw_only=True)
class WorkspaceSnapshot:
    """The content of a workspace at one moment.

    Attributes:
        error: Why `settings` or `calibration` is None.
        load_errors: A message for each calibration, model and data set that cannot be read.
        models_in_use: The names of the models that the methods would load.
        reports: The paths of the evaluation reports.
        bench_text: The text of bench.toml.
    """

    settings: BenchSettings | None = None
    calibration: ApertureCalibration | None = None
    error: HoloLabError | None = None
    calibrations: tuple[ApertureCalibration, ...] = ()
    datasets: tuple[DatasetSummary, ...] = ()
    load_errors: tuple[str, ...] = ()
    models: tuple[ModelInfo, ...] = ()
    models_in_use: frozenset[str] = frozenset()
    reports: tuple[Path, ...] = ()
    bench_text: str = ""

    @property
    def geometry(self) -> BenchGeometry | None:
        """The current calibration's geometry, if there is one."""
        return self.calibration.geometry if self.calibration else None


def read_workspace_snapshot(context: LabContext) -> WorkspaceSnapshot:
    """Return what the workspace holds. What cannot be read is reported in the snapshot, not raised."""
    workspace, settings, calibration, setup_error = context.workspace, None, None, None
    try:
        settings = context.session.settings
        calibration = context.calibration
    except HoloLabError as error:
        setup_error = error
    datasets, load_errors = [], [*list_calibration_errors(workspace), *list_model_errors(workspace)]
    for name in workspace.list_dataset_names():
        try:
            datasets.append(_read_dataset_summary(workspace, name))
        except HoloLabError as error:
            load_errors.append(str(error))
    reports: list[Path] = []
    with suppress_and_log(_logger, "listing the reports", OSError):
        reports = sorted(workspace.results.glob("*/report.html"))
    return WorkspaceSnapshot(
        settings=settings,
        calibration=calibration,
        error=setup_error,
        calibrations=tuple(list_calibrations(workspace)),
        datasets=tuple(datasets),
        load_errors=tuple(load_errors),
        models=tuple(list_models(workspace)),
        models_in_use=_find_models_in_use(context, calibration) if calibration else frozenset(),
        reports=tuple(reports),
        bench_text=read_bench_text(workspace.bench_file),
    )


def estimate_acquisition_cost(geometry: BenchGeometry, pair_count: int, frame_s: float) -> tuple[float, int]:
    """Return the approximate (seconds, bytes) of `pair_count` pairs, if a frame of the ROI takes `frame_s`."""
    settle_s = 0.0 if geometry.bench.simulated else geometry.settle_s
    pixel_bytes = np.dtype(get_level_dtype(geometry.bench.sensor_bits)).itemsize
    pair_bytes = geometry.encoder.roi_px**2 * pixel_bytes + 8 * geometry.encoder.grid**2
    return pair_count * (settle_s + frame_s), round(1.03 * pair_count * pair_bytes)


def _find_models_in_use(context: LabContext, calibration: ApertureCalibration) -> frozenset[str]:
    names, workspace, selected_models = set(), context.workspace, context.get_selected_models()
    for kind in MODEL_KINDS:
        preferred = find_model(workspace, kind, calibration.geometry, calibration.name) if kind == "fast" else None
        if info := selected_models.get(kind) or preferred or find_model(workspace, kind, calibration.geometry):
            names.add(info.name)
    return frozenset(names)


def _read_dataset_summary(workspace: Workspace, name: str) -> DatasetSummary:
    with workspace.open_dataset(name) as dataset:
        return DatasetSummary(
            name=name,
            header=dataset.header,
            pair_count=len(dataset),
            next_id=(dataset.last_drift_entry or dataset).next_id,
            size_bytes=dataset.size_bytes,
        )
