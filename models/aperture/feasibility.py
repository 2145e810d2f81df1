"""Whether the aperture can produce a target, and if not, which limit it exceeds and by how much."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from holo_lab.core.records import Roi
from holo_lab.models.aperture.encoding import GRID_SPAN_FRACTION, compute_grid_offsets_px
from holo_lab.models.aperture.solver import ApertureSolver
from holo_lab.models.numerics.metrics import compute_nrmse, fit_brightness_scale
from holo_lab.models.numerics.resolution import FWHM_PER_LOBE, TargetCriterion, compute_sensor_fwhm

_MAX_OUTSIDE_FRACTION = 0.1


class InfeasibilityCause(StrEnum):
    """Why a target is infeasible. The values are those in `result.json`."""

    TOO_BRIGHT = "light"
    TOO_DIM = "dim"
    TOO_FINE = "detail"
    OUT_OF_AREA = "area"
    UNREACHABLE_SHAPE = "shape"
    METHOD_ERROR = "method"
    MODEL_ERROR = "model"


BRIGHTNESS_CAUSES = frozenset({InfeasibilityCause.TOO_BRIGHT, InfeasibilityCause.TOO_DIM})
SHAPE_CAUSES = frozenset(
    {InfeasibilityCause.TOO_FINE, InfeasibilityCause.OUT_OF_AREA, InfeasibilityCause.UNREACHABLE_SHAPE}
)


@dataclass(frozen=True)
class InfeasibilityReport:
    """The diagnosis of an infeasible target. The field names are the keys of `shortfall` in `result.json`.

    Attributes:
        causes: The limits that the target exceeds.
        message: The description for a user.
        light_wanted: The target's brightness divided by the brightness at which its shape is achievable.
        offered_peak: The achievable brightness, as the peak in counts.
        offered_nrmse: The NRMSE at the achievable brightness.
        too_fine: The fraction of the target's norm that is outside the passband.
        is_peak_achievable: Whether the target is met at `offered_peak`, in the twin.
        offered_method: A method that meets the target in the twin, if one was found.
        offered_window: The window in which it does so, if that is not the requested one.
        offered_method_peak: The peak in counts at which it does so, if that is not the requested one.
    """

    causes: tuple[str, ...]
    message: str
    light_wanted: float
    offered_peak: float
    offered_nrmse: float
    too_fine: float
    is_peak_achievable: bool = False
    offered_method: str | None = None
    offered_window: Roi | None = None
    offered_method_peak: float | None = None


def create_criterion(solver: ApertureSolver, target: np.ndarray, shape_only: bool) -> TargetCriterion:
    """Return the criterion for `target`, (roi_px, roi_px) in counts, at the aperture's diffraction limit."""
    encoder, camera = solver.encoder, solver.twin.camera
    fwhm_cycles_xy = np.full(2, FWHM_PER_LOBE / encoder.aperture.width)
    fwhm_xy = compute_sensor_fwhm(encoder.px_per_cycle, fwhm_cycles_xy, camera.blur_px)
    return TargetCriterion(target, fwhm_xy, camera.compute_noise_energy(target), shape_only)


def create_miss_report(
    cause: InfeasibilityCause, subject: str, criterion: TargetCriterion, image: np.ndarray
) -> InfeasibilityReport:
    """Report that `image`, in counts, misses a target for a `cause` other than a limit of the optics.

    `subject` is the start of the message, and names the image.
    """
    target, scale = criterion.target, fit_brightness_scale(image, criterion.target)
    return InfeasibilityReport(
        causes=(cause,),
        message=f"{subject} misses it by an NRMSE of {compute_nrmse(image, target):.2f}.",
        light_wanted=1 / scale,
        offered_peak=float(target.max() * scale),
        offered_nrmse=float(compute_nrmse(image, target * scale)),
        too_fine=criterion.out_of_band_fraction,
    )


def diagnose_infeasibility(solver: ApertureSolver, target: np.ndarray, best_shape: np.ndarray) -> InfeasibilityReport:
    """Diagnose `target`, given `best_shape`, the image that best matches it at any brightness. Both are in counts.

    The message offers a peak only if `best_shape` meets the target at that peak.
    """
    encoder, scale = solver.encoder, fit_brightness_scale(best_shape, target)
    scaled_target = target * scale
    scaled_nrmse = float(compute_nrmse(best_shape, scaled_target))
    criterion = create_criterion(solver, scaled_target, shape_only=False)
    is_shape_met = criterion.is_met_by(best_shape)
    brightness_text = "it requires {} times the light that the aperture delivers to this shape"
    causes: dict[InfeasibilityCause, str] = {}
    if scale < 0.93:
        causes[InfeasibilityCause.TOO_BRIGHT] = brightness_text.format(f"{1 / scale:.1f}")
    if not is_shape_met:
        distance_px = np.abs(np.arange(encoder.roi_px) - (encoder.roi_px - 1) / 2)
        is_outside = distance_px > GRID_SPAN_FRACTION / 2 * encoder.roi_px + encoder.spot_px / 2
        outside_fraction = float(np.sum(target[is_outside | is_outside[:, None]] ** 2) / np.sum(target**2))
        if outside_fraction > _MAX_OUTSIDE_FRACTION:
            causes[InfeasibilityCause.OUT_OF_AREA] = (
                f"{outside_fraction:.0%} of it lies outside the central two thirds of the ROI, which the grid spans"
            )
        if criterion.is_too_fine:
            causes[InfeasibilityCause.TOO_FINE] = (
                f"it has finer detail than the aperture resolves: the minimum feature width is "
                f"{criterion.fwhm_xy.max():.0f} px, and the shape error is {scaled_nrmse:.0%}"
            )
        elif outside_fraction <= _MAX_OUTSIDE_FRACTION:
            spacing_px = np.diff(compute_grid_offsets_px(encoder.grid, encoder.roi_px))[0]
            causes[InfeasibilityCause.UNREACHABLE_SHAPE] = (
                f"the aperture's {encoder.grid}x{encoder.grid} spots, {criterion.fwhm_xy.mean():.1f} px wide and "
                f"{spacing_px:.1f} px apart, form this shape with an error of {scaled_nrmse:.0%}"
            )
    if not causes and scale > 1:
        causes[InfeasibilityCause.TOO_DIM] = (
            f"it is {scale:.1f} times dimmer than this shape can be, as a phase hologram cannot absorb light"
        )
    elif not causes:
        causes[InfeasibilityCause.TOO_BRIGHT] = brightness_text.format(f"{1 / scale:.2f}")
    peak_counts = float(scaled_target.max())
    message = f"Out of reach: {'; and '.join(causes.values())}."
    if is_shape_met:
        message += (
            f" The same shape is achievable with a peak of {peak_counts:.0f} counts, at an NRMSE of {scaled_nrmse:.2f}."
        )
    return InfeasibilityReport(
        causes=tuple(causes),
        message=message,
        light_wanted=1 / scale,
        offered_peak=peak_counts,
        offered_nrmse=scaled_nrmse,
        is_peak_achievable=is_shape_met,
        too_fine=criterion.out_of_band_fraction,
    )
