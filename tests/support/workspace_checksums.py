"""Checksums of every kind of stored data in a workspace of tests/workspaces, read through the product."""

import numpy as np

from holo_lab.app.holograms.result_files import load_traps
from holo_lab.app.workspace.calibration_store import FRAMES_FILE, get_calibration_directory
from holo_lab.app.workspace.designs import load_design
from holo_lab.app.workspace.model_store import load_weights
from holo_lab.calibration.common.records import CalibrationFrames
from holo_lab.core.storage import load_from_zip, load_record
from holo_lab.models.aperture.prediction import ImagePredictor
from holo_lab.models.gladrow2019.training_loop import TrainingCheckpoint


def compute_checksums(lab):
    workspace, calibration = lab.workspace, lab.calibration
    with workspace.open_dataset("pairs") as dataset:
        batch, reference_count = dataset.read_batch(dataset.read_index()[0]), len(dataset.read_drift_log())
    frames = load_from_zip(CalibrationFrames, get_calibration_directory(workspace, calibration.name) / FRAMES_FILE)
    checksums = {
        "prediction": ImagePredictor(calibration.twin, calibration.geometry.encoder)(batch.f[0]).sum(),
        "levels": calibration.geometry.encoder.encode_gray_levels(batch.f[0]).mean(),
        "calibration frames": sum(frame_set.images.sum() for frame_set in frames.fitted),
        "whole-panel frames": lab.panel.get_calibration_metrics()["frames"],
        "f": np.abs(batch.f).sum(),
        "images": batch.image.sum(),
        "references": reference_count,
        "traps": load_traps(workspace.results / "spots" / "000").requested.xy.sum(),
        "scan": lab.fp.open("scan").frames.mean_intensities.sum(),
        "design": np.sum([shape.points for shape in load_design(workspace.root / "design.holodesign", 28).shapes]),
    }
    checkpoint = load_record(TrainingCheckpoint, workspace.models / "unfinished" / "cgan-000000000000" / "0001")
    checksums |= {
        "network": np.abs(lab.fp.reconstruct("scan", method="ptychnet").sample).sum(),
        "checkpoint state": sum(np.abs(array).sum() for array in checkpoint.state.values()),
        "checkpoint keys": len(checkpoint.state),
    }
    for name in lab.panel.list_arrays():
        checksums[f"array {name}"] = load_traps(lab.panel.get_array_directory(name)).requested.xy.sum()
    for info in lab.models():
        checksums[info.kind] = sum(np.abs(array).sum() for array in load_weights(workspace, info).values())
    return {name: float(value) for name, value in checksums.items()}
