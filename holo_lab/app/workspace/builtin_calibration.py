"""The calibration that ships with the default simulated bench. scripts/make_ready_calibration.py regenerates it.

The whole-panel twin's beam and wavefront are band-limited, so only their lowest cosine coefficients are shipped.
"""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.calibration.whole_panel.records import PanelCalibration
from holo_lab.core.storage import load_from_zip, load_record, save_record, serialize_to_zip

BUILTIN_CALIBRATION_DIRECTORY = Path(__file__).parent / "ready"
_COEFFICIENTS_FILE = "whole-panel-dct.zip"
_COEFFICIENT_SHAPE = (168, 224)
"""It reaches 0.14 cycles per pixel, which includes the fringes of the simulated beam."""


def is_builtin_calibration(calibration: ApertureCalibration) -> bool:
    """Return whether `calibration` is the one that ships with the simulated bench."""
    return calibration.name == BUILTIN_CALIBRATION_DIRECTORY.name


def load_builtin_calibration() -> ApertureCalibration:
    """Return the aperture part of the built-in calibration."""
    calibration = load_record(ApertureCalibration, BUILTIN_CALIBRATION_DIRECTORY)
    return replace(calibration, name=BUILTIN_CALIBRATION_DIRECTORY.name)


def load_builtin_panel_calibration() -> PanelCalibration:
    """Return the whole-panel part of the built-in calibration."""
    from scipy.fft import idctn

    record = load_from_zip(PanelCalibration, BUILTIN_CALIBRATION_DIRECTORY / _COEFFICIENTS_FILE)
    record = _transform_maps(record, lambda array: idctn(array, s=record.mapping.panel_shape, norm="ortho"))
    twin = replace(record.twin, beam=np.abs(record.twin.beam))
    return replace(record, twin=twin, name=BUILTIN_CALIBRATION_DIRECTORY.name)


def save_builtin_calibration(calibration: ApertureCalibration, panel_calibration: PanelCalibration) -> None:
    """Replace the built-in calibration."""
    from scipy.fft import dctn

    row_count, column_count = _COEFFICIENT_SHAPE
    record = _transform_maps(panel_calibration, lambda array: dctn(array, norm="ortho")[:row_count, :column_count])
    shutil.rmtree(BUILTIN_CALIBRATION_DIRECTORY, ignore_errors=True)
    save_record(BUILTIN_CALIBRATION_DIRECTORY, calibration, {_COEFFICIENTS_FILE: serialize_to_zip(record)})


def _transform_maps(record: PanelCalibration, transform: Callable[[np.ndarray], np.ndarray]) -> PanelCalibration:
    twin = record.twin
    return replace(record, twin=replace(twin, beam=transform(twin.beam), wavefront_rad=transform(twin.wavefront_rad)))
