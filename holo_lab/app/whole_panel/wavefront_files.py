"""Import and export of wavefronts, phase images and look-up tables."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from holo_lab.app.io.tables import open_npy, read_text_matrix
from holo_lab.core.errors import InputError
from holo_lab.core.storage import write_atomically
from holo_lab.core.tables import TEXT_SUFFIXES, read_table
from holo_lab.drivers.flatness_file import (
    FlatnessReading,
    convert_to_level_map,
    is_santec_table,
    match_panel_width,
    read_level_map,
)
from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.whole_panel.fit.initial_twin import invert_lookup_table
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.twin import WholePanelTwin

_IMAGE_SUFFIXES = (".png", ".bmp", ".tif", ".tiff")
_MIN_LEVEL_SPAN = 40
"""A table whose values span this much holds grey levels, since no SLM has a stroke of so many radians."""


def write_correction(twin: WholePanelTwin, path: Path) -> None:
    """Write the phase that flattens the twin's wavefront: in radians as .npy, or as an image with 256 levels per 2π."""
    suffix = path.suffix.lower()
    if suffix not in (".npy", *_IMAGE_SUFFIXES):
        raise InputError(f"Cannot write a wavefront as {path.name}. End the name with .npy, .png, .bmp or .tif.")
    correction_rad = -_split_tilt(twin.beam, twin.wavefront_rad)[0]
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if suffix == ".npy":
            np.save(file, correction_rad)
        else:
            levels = (np.rint(correction_rad * (128 / np.pi)) % 256).astype(np.uint8)
            Image.fromarray(levels).save(file, Image.registered_extensions()[suffix])


def read_phase(
    source: str | Path | np.ndarray, shape: tuple[int, int], reading: FlatnessReading = FlatnessReading.DETECTED_WRAP
) -> np.ndarray:
    """Return a phase of the panel's `shape`, in radians.

    Args:
        source: An array in radians; a .npy or text file in radians or in integer gray levels; or an image.
        shape: The panel's (rows, columns).
        reading: Which gray level is one wave.
    """
    path = Path(source).expanduser() if isinstance(source, str | Path) else None
    phase_rad = match_panel_width(_read_phase_file(path, reading), shape) if path else _convert_to_real_array(source)
    if phase_rad.shape != shape or not (np.abs(phase_rad) < 1e4).all():
        raise InputError(
            f"{path or 'The array'} has shape {phase_rad.shape}, and must hold one finite phase for each pixel of "
            f"the panel's {shape[0]} rows and {shape[1]} columns."
        )
    return np.array(phase_rad, np.float32)


def apply_correction(twin: WholePanelTwin, correction_rad: np.ndarray) -> WholePanelTwin:
    """Return `twin` with the wavefront that `correction_rad` flattens. Its tilt is unchanged, so spots do not move."""
    wavefront_rad = _split_tilt(twin.beam, -correction_rad)[0] + _split_tilt(twin.beam, twin.wavefront_rad)[1]
    return replace(twin, wavefront_rad=wavefront_rad)


def apply_lookup_table(twin: WholePanelTwin, source: str | Path | np.ndarray) -> WholePanelTwin:
    """Return `twin` with the phase response of a table, given as a text file or an array.

    The last column holds either the grey levels of equal steps of 2π, or the phases in radians of grey levels.
    """
    path = Path(source).expanduser() if isinstance(source, str | Path) else None
    table = read_text_matrix(path) if path else np.atleast_2d(_convert_to_real_array(source))
    name, level_count = path or "The array", len(twin.phase_rad)
    table = table.T if len(table) <= 2 else table
    has_table_shape = table.ndim == 2 and table.shape[1] in (1, 2) and len(table) >= 4
    if not has_table_shape or not np.isfinite(table).all() or np.ptp(table[:, -1]) == 0:
        raise InputError(f"{name} is no look-up table. Give one or two columns of numbers, in four rows or more.")
    if table.shape[1] == 2 and (np.diff(table[:, 0]) <= 0).any():
        raise InputError(f"{name}: the first column must increase from row to row. Sort it.")
    values = table[:, -1]
    holds_levels = np.ptp(values) >= _MIN_LEVEL_SPAN
    values = values[::-1] if holds_levels and values[-1] < values[0] else values
    offsets = np.abs(values - values[0])
    monotonic = np.maximum.accumulate(offsets)
    if holds_levels and values.max() >= level_count:
        raise InputError(
            f"{name} has values up to {values.max():g}, but the SLM's grey levels are 0 to {level_count - 1}. "
            "A table of drive voltages belongs in the SLM's controller: load it with the maker's software, "
            "then calibrate."
        )
    if np.max(monotonic - offsets) > 0.05 * monotonic[-1]:
        raise InputError(f"{name}: the last column must be monotonic (run one way). Unwrap it, or cut it to 2π.")
    if holds_levels:
        if values.min() < 0:
            raise InputError(
                f"{name} has grey levels from {values.min():g} to {values.max():g}; "
                f"the SLM's range is 0 to {level_count - 1}."
            )
        phase_rad = invert_lookup_table(np.rint(values[0] + monotonic), level_count.bit_length() - 1)
        return replace(twin, phase_rad=phase_rad)
    levels = table[:, 0] if table.shape[1] == 2 else np.linspace(0, level_count - 1, len(table))
    if not (np.pi < monotonic[-1] < 30 and levels[0] >= 0 and level_count / 8 < levels[-1] < level_count):
        raise InputError(
            f"{name} spans a phase of {monotonic[-1]:.3g} over levels {levels[0]:g} to {levels[-1]:g}. "
            f"Give the phase in radians, for grey levels within 0 to {level_count - 1}."
        )
    phase_rad = np.interp(np.arange(level_count), levels, monotonic) + 1e-4 * np.linspace(0, 1, level_count)
    return replace(twin, phase_rad=phase_rad.astype(np.float32))


def _read_phase_file(path: Path, reading: FlatnessReading) -> np.ndarray:
    if path.suffix.lower() in (".npy", *TEXT_SUFFIXES):
        table = read_table(path) if path.suffix.lower() in TEXT_SUFFIXES else None
        matrix = table.parse_matrix() if table else np.array(open_npy(path), float).squeeze()
        has_levels = matrix.ndim == 2 and (matrix == np.rint(matrix)).all() and matrix.max(initial=0) >= _MIN_LEVEL_SPAN
        if not (has_levels or (table and is_santec_table(table))):
            return matrix
        level_map = convert_to_level_map(matrix, path, table)
    else:
        level_map = read_level_map(path)
    return level_map.levels * (2 * np.pi / level_map.get_wave_level(reading, level_map.level_count))


def _convert_to_real_array(source: object) -> np.ndarray:
    array = np.asarray(source)
    if array.dtype.kind not in "uif":
        raise InputError(f"The array has the type {array.dtype}, and must hold real numbers.")
    return array.astype(float)


def _split_tilt(beam: np.ndarray, phase_rad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `phase_rad` without its beam-weighted mean slope, and the plane of that slope."""
    field = beam * compute_phasor(phase_rad)
    slope_y, slope_x = np.angle([np.vdot(field[:-1], field[1:]), np.vdot(field[:, :-1], field[:, 1:])])
    y, x = map(compute_pixel_positions, beam.shape)
    tilt_rad = np.add.outer(slope_y * y, slope_x * x).astype(np.float32)
    return phase_rad - tilt_rad, tilt_rad
