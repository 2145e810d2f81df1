"""The search for a window in which `free` meets a target. A window is offered only after a solve through the twin."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from holo_lab.app.holograms.methods import METHODS
from holo_lab.app.holograms.pipeline import TargetSource
from holo_lab.app.holograms.request import HologramRequest
from holo_lab.app.whole_panel.beam_shaping import BeamShaper, contains_zero_order, read_window_targets, validate_window
from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.records import Readout, Roi
from holo_lab.models.aperture.feasibility import InfeasibilityReport
from holo_lab.models.aperture.solver import Target
from holo_lab.models.numerics.resolution import TargetCriterion
from holo_lab.models.whole_panel.shaping.propagator import compute_spot_fwhm

_WINDOW_SCALES = (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12)
_MAX_SOLVE_COUNT = 3
_POSITIONS_PER_AXIS = 16


def add_shape_remedy(
    shortfall: InfeasibilityReport,
    context: WholePanelContext,
    readout: Readout,
    source: TargetSource,
    index: int,
    request: HologramRequest,
    window: Roi,
    job: Job,
) -> InfeasibilityReport:
    """Return `shortfall` with the smallest window found in which `free` meets the target. No device is used.

    Args:
        shortfall: The report of the failed `request` for `window`. It is returned unchanged if no window is found.
        context: The twin.
        readout: The calibration's readout.
        source: The targets, which are read again for each window size.
        index: The target's index in `source`.
        request: The failed request.
        window: The failed request's window.
        job: For cancellation.
    """
    free_request = replace(request, method=METHODS["free"], solutions=1, feedback=0, offline=True)
    candidates = (
        (candidate, target)
        for candidate, target in _iter_resolving_windows(context, source, index, request, window)
        if candidate != window or request.method.name != "free"
    )
    for candidate, target in islice(candidates, _MAX_SOLVE_COUNT):
        shaper, peak_text = BeamShaper(context, readout, candidate, None, job), ""
        remaining = shaper.compute_hologram(target, free_request).shortfall
        if remaining and not remaining.is_peak_achievable:
            continue
        if remaining:
            peak_text = f", with a peak of {remaining.offered_peak:.3g} counts"
        subject = "The method free" if context.panel_calibration else "With the whole panel calibrated, the method free"
        location = "" if candidate == window else f" in a window of {candidate.width}x{candidate.height} px"
        example = "" if candidate == window else f", such as {tuple(candidate)}"
        return replace(
            shortfall,
            message=f"{shortfall.message} {subject} meets it{location}{example}{peak_text}.",
            offered_method="free",
            offered_window=None if candidate == window else candidate,
            offered_method_peak=remaining.offered_peak if remaining else None,
        )
    return shortfall


def _iter_resolving_windows(
    context: WholePanelContext, source: TargetSource, index: int, request: HologramRequest, window: Roi
) -> Iterator[tuple[Roi, Target]]:
    """Yield (window, target) for the usable enlargements of `window` that resolve the target, smallest first."""
    fwhm_xy = compute_spot_fwhm(context.panel.twin, context.blur_px)
    for scale in _WINDOW_SCALES:
        if (candidate := _find_usable_window(context, window, scale)) is None:
            return
        target = next(islice(read_window_targets(source, candidate, request)[1], index, None))
        noise_energy = context.camera.compute_noise_energy(target.image) if context.camera else 0.0
        if not TargetCriterion(target.image, fwhm_xy, 0.0 if target.shape_only else noise_energy, True).is_too_fine:
            yield candidate, target


def _find_usable_window(context: WholePanelContext, window: Roi, scale: float) -> Roi | None:
    """Return the valid window of `scale` times the size that is nearest to `window`, and clear of the zero order."""
    size_xy = np.rint(np.array(window[2:]) * scale).astype(int)
    max_corner_xy = np.array((context.sensor_shape or (0, 0))[::-1]) - size_xy
    if (max_corner_xy < 0).any():
        return None
    centred_xy = np.clip(np.array(window[:2]) - (size_xy - window[2:]) // 2, 0, max_corner_xy)
    axes = (
        np.append(np.linspace(0, limit, _POSITIONS_PER_AXIS).astype(int), centred)
        for limit, centred in zip(max_corner_xy, centred_xy, strict=True)
    )
    corners_xy = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    panel, usable_field = context.panel, context.panel.twin.field.usable_field
    for corner_xy in corners_xy[np.argsort(np.hypot(*(corners_xy - centred_xy).T), kind="stable")]:
        candidate = Roi(*corner_xy.tolist(), *size_xy.tolist())
        margin_px = round(panel.psf.zero_order_radius_px) if candidate != window else 0
        padded = Roi(*(corner_xy - margin_px).tolist(), *(size_xy + 2 * margin_px).tolist())
        if contains_zero_order(panel, padded) or (usable_field and not usable_field.contains_window(candidate)):
            continue
        try:
            validate_window(context, candidate)
        except InputError:
            continue
        return candidate
    return None
