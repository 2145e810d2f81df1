"""Every JSON key of a released format still maps to a field, including keys that the stored workspaces leave null."""

import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from holo_lab.app.ptychography.aperture_scan import ScanPlan
from holo_lab.app.ptychography.network_store import TrainedNetwork
from holo_lab.app.workspace.datasets import DatasetHeader
from holo_lab.app.workspace.designs import Design
from holo_lab.app.workspace.model_store import ModelInfo
from holo_lab.calibration.common.records import ApertureCalibration, CalibrationFrames
from holo_lab.calibration.whole_panel.records import PanelCalibration
from holo_lab.models.gladrow2019.training_loop import TrainingCheckpoint
from holo_lab.models.whole_panel.traps.state import TrapState

RECORD_TYPES = [
    ApertureCalibration,
    TrainingCheckpoint,
    DatasetHeader,
    Design,
    CalibrationFrames,
    ModelInfo,
    TrainedNetwork,
    PanelCalibration,
    ScanPlan,
    TrapState,
]
FORMAT_1_KEYS = json.loads((Path(__file__).parent / "workspaces" / "format-1-keys.json").read_text())


def iter_nested_records(annotation):
    if is_dataclass(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from iter_nested_records(argument)


def iter_key_paths(record_type):
    config, annotations = record_type.__pydantic_config__, get_type_hints(record_type)
    assert config["extra"] == "forbid"
    for field in fields(record_type):
        yield (key := config["alias_generator"](field.name))
        for nested_type in iter_nested_records(annotations[field.name]):
            yield from (f"{key}.{path}" for path in iter_key_paths(nested_type))


@pytest.mark.parametrize("kind", FORMAT_1_KEYS)
def test_every_format_1_key_maps_to_a_field(kind):
    (record_type,) = (record_type for record_type in RECORD_TYPES if kind == record_type.STORED_KIND)
    assert set(FORMAT_1_KEYS[kind]) <= set(iter_key_paths(record_type))
