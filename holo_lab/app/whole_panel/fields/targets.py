"""Complex targets from arrays, files and standard beams."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from holo_lab.app.holograms.pipeline import TargetSource
from holo_lab.app.holograms.results import ImageResult
from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.app.whole_panel.fields.result import FieldResult
from holo_lab.core.errors import InputError, Remedy
from holo_lab.core.records import Roi
from holo_lab.models.whole_panel.fields.beams import StandardBeam
from holo_lab.models.whole_panel.shaping.propagator import compute_spot_fwhm
from holo_lab.models.whole_panel.spots import Spots

_WAIST_PER_FWHM = 0.8493
_MIN_WINDOW_PX = 8
_MAX_BEAM_COUNT = 1000


def get_target_source(target: TargetSource | ImageResult) -> TargetSource:
    """Return `target`, or the target of a result: its field if it has one."""
    if isinstance(target, FieldResult):
        return target.target_field
    return target.target if isinstance(target, ImageResult) else target


def fit_field_to_window(field: np.ndarray, window: Roi) -> np.ndarray:
    """Scale `field` to fill `window` with its aspect ratio kept, and centre it on zeros."""
    if field.shape == window.shape:
        return field
    height, width = np.maximum(1, np.rint(np.min(np.divide(window.shape, field.shape)) * np.array(field.shape)))
    real, imaginary = (
        np.asarray(Image.fromarray(part.copy()).resize((int(width), int(height)), Image.Resampling.BICUBIC))
        for part in (field.real, field.imag)
    )
    padding = [(extra // 2, extra - extra // 2) for extra in np.subtract(window.shape, real.shape)]
    return np.pad(real + 1j * imaginary, padding)


def create_beam(
    context: WholePanelContext, kind: str, parameters: Mapping[str, float | None], um: bool
) -> StandardBeam:
    """Return the beam `kind` with its lengths in px. With `um`, those in `parameters` are in µm."""
    if um and context.um_per_px is None:
        raise InputError("Lengths in µm need the sample's scale.", Remedy.SET_SAMPLE_SCALE)
    spot_waist_px = _WAIST_PER_FWHM * float(compute_spot_fwhm(context.panel.twin, 0.0).max())
    return StandardBeam.from_parameters(kind, parameters, spot_waist_px, 1 / (context.um_per_px or 1) if um else 1.0)


def compute_beam_window(context: WholePanelContext, beam: StandardBeam, centres: Spots) -> Roi:
    """Return the smallest window that holds a copy of `beam` at each of `centres`."""
    if len(centres) > _MAX_BEAM_COUNT:
        raise InputError(f"There are {len(centres)} centres. Give at most {_MAX_BEAM_COUNT}.")
    if centres.z.any() or centres.charge.any():
        raise InputError("A beam's centres have a z or a charge. Give only x, y and weight, and the winding as l.")
    half_size_xy = np.maximum(beam.half_size_xy + context.panel.psf.lobe_px / 2, _MIN_WINDOW_PX / 2)
    low, high = np.floor(centres.xy.min(axis=0) - half_size_xy), np.ceil(centres.xy.max(axis=0) + half_size_xy)
    return Roi(*low.astype(int).tolist(), *(high - low + 1).astype(int).tolist())
