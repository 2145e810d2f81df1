"""A reconstruction as files, as JSON values and as text."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from holo_lab.app.io.hdf5 import create_hdf5
from holo_lab.app.io.result_writer import ResultKind, read_json_object
from holo_lab.app.ptychography.dataset import PtychographyDataset, write_geometry
from holo_lab.models.ptychography.geometry import LedArrayPose
from holo_lab.models.ptychography.result import ReconstructionResult

RECONSTRUCTION_FILES = ("object.npy", "pupil.npy", "amplitude.tif", "phase.tif", "result.hdf5", "report.json")


def _list_unmanifested_files(directory: Path) -> tuple[str, ...]:
    is_reconstruction = {"residual", "led_check"} <= read_json_object(directory / "report.json").keys()
    return RECONSTRUCTION_FILES if is_reconstruction else ()


RECONSTRUCTION_RESULT = ResultKind("reconstruction", _list_unmanifested_files)


def summarize_reconstruction(result: ReconstructionResult, dataset: PtychographyDataset) -> dict[str, Any]:
    """Return the content of report.json for `result`, which was reconstructed from `dataset`."""
    pose, holdout, scan, blur = result.pose, result.holdout, result.microscope.scan, result.microscope.blur
    return {
        "residual": result.residual,
        "holdout_residual": holdout.residual if holdout else None,
        "holdout_unexplained": holdout.unexplained_fraction if holdout else None,
        "resolution_um": holdout.resolution_m * 1e6 if holdout and dataset.has_pixel_size else None,
        "method": result.method,
        "simulated": dataset.simulated,
        "overlap": result.overlap,
        "shape": list(result.sample.shape),
        "pixel_um": result.pixel_m * 1e6 if dataset.has_pixel_size else None,
        "tiles": result.tile_count,
        "na": scan.na if dataset.has_pixel_size else None,
        "led_check": result.led_check.status.value,
        "led_message": result.led_check.message,
        "offset_mm": [pose.column_m * 1e3, pose.row_m * 1e3],
        "rotation_deg": float(np.degrees(pose.rotation_rad)),
        "height_mm": scan.height_m * 1e3,
        "led_rms_mm": blur.led_rms * scan.metres_per_cycle * 1e3,
        "bandwidth_rms_nm": blur.bandwidth_rms * scan.wavelength_m * 1e9,
        "pixel_width": blur.pixel_width,
        "warnings": [*dataset.notes, *result.warnings],
    }


def format_reconstruction(result: ReconstructionResult, dataset: PtychographyDataset) -> str:
    """Return a summary of `result` for the user, with one line for each warning."""
    values = summarize_reconstruction(result, dataset)
    pixel_size = f"of {values['pixel_um']:.3g} µm" if dataset.has_pixel_size else "of unknown size"
    lines = [
        f"Residual {result.residual:.4f} by {result.method}, at an overlap of {result.overlap:.0%}.",
        f"The object has {result.sample.shape[1]} x {result.sample.shape[0]} pixels {pixel_size}.",
    ]
    if holdout := result.holdout:
        period = f"{holdout.resolution_m / result.pixel_m:.1f} pixels"
        lines.append(
            f"{holdout.frame_count} frames left out of the fit have a residual of {holdout.residual:.4f}, with "
            f"{1 - holdout.unexplained_fraction:.0%} of their contrast predicted. The finest period resolved is about "
            + (f"{values['resolution_um']:.2g} µm." if dataset.has_pixel_size else f"{period}.")
        )
    if not dataset.is_aperture_scan and result.led_check.message not in values["warnings"]:
        lines.append(result.led_check.message)
    if not dataset.is_aperture_scan and not np.allclose(result.pose, LedArrayPose()):
        x_mm, y_mm = values["offset_mm"]
        lines.append(
            f"The LED array is offset by {x_mm:+.2f} mm in x and {y_mm:+.2f} mm in y from its stated position, "
            f"rotated by {values['rotation_deg']:+.2f} degrees, at a height of {values['height_mm']:.2f} mm."
        )
    lines += [f"Warning: {warning}" for warning in values["warnings"]]
    return "[simulated] " * dataset.simulated + "\n".join(lines)


def write_reconstruction(result: ReconstructionResult, dataset: PtychographyDataset, directory: Path) -> None:
    """Write `RECONSTRUCTION_FILES` into `directory`, a `ResultWriter`'s staging directory."""
    np.save(directory / "object.npy", result.sample)
    np.save(directory / "pupil.npy", result.pupil)
    resolution = (1e-6 / result.pixel_m if dataset.has_pixel_size else 1.0,) * 2
    metadata = {"unit": "um" if dataset.has_pixel_size else "pixel", "Info": "simulated" * dataset.simulated}
    for name, component in (("amplitude.tif", np.abs), ("phase.tif", np.angle)):
        tifffile.imwrite(
            directory / name, component(result.sample), imagej=True, resolution=resolution, metadata=metadata
        )
    microscope = result.microscope
    with create_hdf5(directory / "result.hdf5") as file:
        file.update(object=result.sample, probe=result.pupil, dxo=result.pixel_m, residual=result.residual)
        file.update(brightness=microscope.gain, background=microscope.background)
        write_geometry(file, dataset, microscope.scan)
    (directory / "report.json").write_text(json.dumps(summarize_reconstruction(result, dataset), indent=1))
