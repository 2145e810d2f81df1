"""The TOML file that describes how a stack of frames was acquired."""

import re
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, FiniteFloat, TypeAdapter, ValidationError

from holo_lab.core.errors import InputError
from holo_lab.core.settings import PositiveFloat
from holo_lab.core.tables import read_table
from holo_lab.core.text_files import read_text_file
from holo_lab.drivers.options import format_suggestion
from holo_lab.models.ptychography.geometry import LedArrayPose, ScanGeometry
from holo_lab.models.ptychography.led_order import LED_AXES, argsort_led_cells

_LedCount = Annotated[int, Field(ge=1, le=256)]
_CASE_INSENSITIVE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


@dataclass(frozen=True, kw_only=True)
class GeometryFileSettings:
    """The keys of a geometry file. Pairs are (x, y), with x along a frame's columns."""

    wavelength_nm: PositiveFloat
    pixel_um: PositiveFloat
    height_mm: PositiveFloat
    magnification: PositiveFloat = 1.0
    na: Annotated[float, Field(gt=0, le=1.7)] | None = None
    leds: _LedCount | tuple[_LedCount, _LedCount] | None = None
    pitch_mm: PositiveFloat | None = None
    order: Annotated[Literal["raster", "serpentine", "spiral"], _CASE_INSENSITIVE] = "raster"
    positions: str | None = None
    led_axes: str = "+x+y"
    offset_mm: tuple[FiniteFloat, FiniteFloat] = (0.0, 0.0)
    rotation_deg: FiniteFloat = 0.0
    slide_mm: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    slide_index: Annotated[FiniteFloat, Field(ge=1)] = 1.52
    values: Annotated[Literal["intensity", "amplitude"], _CASE_INSENSITIVE] = "intensity"
    dark_counts: FiniteFloat = 0.0
    channel: Annotated[Literal["red", "green", "blue"], _CASE_INSENSITIVE] | None = None
    variable: str | None = None


def read_geometry(path: Path, defaults: dict[str, Any]) -> tuple[GeometryFileSettings, ScanGeometry]:
    """Read the geometry file `path`. Its keys override `defaults`, which come from the file of frames."""
    try:
        table = tomllib.loads(read_text_file(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"Cannot read the geometry {path} ({error}). Give lines such as na = 0.1") from error
    values = {key.lower(): value for key, value in table.items()}
    if len(values) < len(table):
        raise InputError(f"{path} has one key twice, in different letter case. Remove one.")
    valid_keys = [field.name for field in fields(GeometryFileSettings)]
    for key in values.keys() - valid_keys:
        raise InputError(f'{path}: there is no key "{key}". {format_suggestion(key, valid_keys)}')
    try:
        settings = TypeAdapter(GeometryFileSettings).validate_python(defaults | values)
    except ValidationError as error:
        detail = error.errors()[0]
        reason = "is missing. Add it" if detail["type"] == "missing" else f"cannot be used. {detail['msg']}"
        raise InputError(f"{path}: {detail['loc'][0]} {reason}.") from error
    return settings, _create_scan(settings, path)


def _create_scan(settings: GeometryFileSettings, path: Path) -> ScanGeometry:
    positions_mm, source_frame_index = _get_led_positions(settings, path)
    if (led_axes := re.sub(r"[\s,]", "", settings.led_axes.lower().replace("−", "-"))) not in LED_AXES:
        raise InputError(f'{path}: led_axes cannot be "{settings.led_axes}". Choose from {", ".join(LED_AXES)}.')
    scan = ScanGeometry(
        positions_m=positions_mm @ LED_AXES[led_axes] / 1e3,
        height_m=settings.height_mm / 1e3,
        wavelength_m=settings.wavelength_nm / 1e9,
        pixel_m=settings.pixel_um / settings.magnification / 1e6,
        na=settings.na,
        source_frame_index=source_frame_index,
    )
    x_mm, y_mm = settings.offset_mm
    pose = LedArrayPose(row_m=y_mm / 1e3, column_m=x_mm / 1e3, rotation_rad=np.radians(settings.rotation_deg))
    return scan.apply_pose(pose).refract_through_slide(settings.slide_mm / 1e3, settings.slide_index)


def _read_led_table(path: Path) -> np.ndarray:
    """Return the columns x, y and optionally frame. A header may list them in another order."""
    table = read_table(path)
    matrix = table.parse_matrix()
    if matrix.shape[1] not in (2, 3) or not np.isfinite(matrix).all():
        raise InputError(f"{path} must have the finite columns x and y in mm, and may have a third: the frame.")
    valid_titles = ["x", "y", "frame"]
    expected_titles = valid_titles[: matrix.shape[1]]
    lines = (re.findall(r"[^\W\d_]+", line.casefold()) for line in table.annotations)
    header = [[], *(words for words in lines if {"x", "y"} <= set(words))][-1]
    titles = [word for word in header if word in valid_titles] or expected_titles
    if sorted(titles) != sorted(expected_titles) or {"m", "cm", "um", "μm", "inch"} & set(header):
        raise InputError(f"{path} has the titles {' '.join(header)}. Give x and y in mm, and at most one more: frame.")
    return matrix[:, [titles.index(title) for title in expected_titles]]


def _get_led_positions(settings: GeometryFileSettings, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return each LED's (row, column) position in mm, and its frame index."""
    if settings.positions and not settings.leds:
        table = _read_led_table(path.parent / settings.positions)
        frame_indices = np.unique(table[:, 2], return_inverse=True)[1] if table.shape[1] == 3 else np.arange(len(table))
        order = np.argsort(frame_indices, kind="stable")
        return table[order, 1::-1], frame_indices[order]
    if settings.positions or not (settings.leds and settings.pitch_mm):
        raise InputError(f"{path} must have either leds and pitch_mm, or a file of positions. Give one of the two.")
    counts = np.broadcast_to(settings.leds, 2)[::-1]
    cells = np.indices(tuple(counts)).reshape(2, -1).T - (counts - 1) // 2
    centred_cells = cells[argsort_led_cells(cells, settings.order)] - (counts - 1) % 2 / 2
    return centred_cells * settings.pitch_mm, np.arange(len(cells))
