"""Reading complex fields: a complex array, or an amplitude with a phase image."""

from pathlib import Path

import numpy as np

from holo_lab.app.io.tables import open_npy
from holo_lab.app.io.targets import read_targets
from holo_lab.core.errors import InputError
from holo_lab.core.images import check_pixel_count, convert_to_luminance, read_image_stack
from holo_lab.models.aperture.solver import Target

FieldSource = str | Path | np.ndarray


def is_complex_source(source: object) -> bool:
    """Return whether `source` is a complex array, or a .npy file of one."""
    if isinstance(source, str | Path):
        path = Path(source).expanduser()
        return path.suffix.lower() == ".npy" and path.is_file() and np.iscomplexobj(open_npy(path, allow_complex=True))
    return isinstance(source, np.ndarray) and np.iscomplexobj(source)


def read_fields(source: FieldSource | Target, phase: FieldSource | None) -> np.ndarray:
    """Return the fields (n, rows, columns) of a complex `source`, or of an amplitude `source` and its `phase`.

    `phase` is an array or a .npy file in radians, or an image whose full range is one wave.
    """
    name = str(source) if isinstance(source, str | Path) else "The target"
    if is_complex_source(source):
        if phase is not None:
            raise InputError(f"{name} is complex, so it has a phase already. Omit phase, or give a real amplitude.")
        fields = open_npy(Path(source).expanduser(), allow_complex=True) if isinstance(source, str | Path) else source
        assert isinstance(fields, np.ndarray)
        if fields.ndim not in (2, 3) or fields.size == 0:
            raise InputError(f"{name} has the shape {fields.shape}. Give (height, width), or (n, height, width).")
        check_pixel_count(name, fields.shape[-2:])
        fields = np.asarray(fields).reshape(-1, *fields.shape[-2:])
    else:
        assert phase is not None
        amplitudes, phase_rad = np.asarray(read_targets(source, 1).images, float), _read_phase(phase)
        if phase_rad.shape not in (amplitudes.shape, amplitudes.shape[1:]):
            raise InputError(
                f"The phase has the shape {phase_rad.shape}, and the amplitude {amplitudes.shape[1:]}. Make them equal."
            )
        fields = amplitudes * np.exp(1j * phase_rad)
    peaks = np.abs(fields).max(axis=(1, 2), keepdims=True)
    if not np.isfinite(peaks).all():
        raise InputError(f"{name} has NaN or infinite values. Replace them, with 0 for dark.")
    if not peaks.all():
        raise InputError(f"{name} has a field that is zero everywhere. Give it a bright part.")
    return (fields / peaks).astype(np.complex64)


def _read_phase(source: FieldSource) -> np.ndarray:
    if isinstance(source, str | Path):
        path = Path(source).expanduser()
        if not path.is_file():
            raise InputError(f"There is no file {path}. Check the name.")
        if path.suffix.lower() != ".npy":
            page = np.atleast_3d(read_image_stack(path)[0])
            level_count = 2 if page.dtype.kind == "b" else np.iinfo(page.dtype).max + 1 if page.dtype.kind == "u" else 0
            return convert_to_luminance(page) * (2 * np.pi / level_count if level_count else 1.0)
        source = open_npy(path)
    phase_rad = np.asarray(source)
    if phase_rad.dtype.kind not in "iuf" or not np.isfinite(phase_rad).all():
        raise InputError(f"The phase is a {phase_rad.dtype} array. Give finite real numbers, in radians.")
    return phase_rad
