"""The figures and the verdict of a spot hologram: from the twin, and from a frame if there is one."""

import logging
import zlib
from dataclasses import replace

import numpy as np

from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.app.whole_panel.spot_result import SpotResult
from holo_lab.calibration.whole_panel.linearized_camera import MAX_BRACKET_RATIO
from holo_lab.calibration.whole_panel.spot_feedback import SpotFeedbackResult
from holo_lab.models.whole_panel.photometry import estimate_background, fit_waists
from holo_lab.models.whole_panel.spots import compute_spread
from holo_lab.models.whole_panel.traps.error_estimation import ErrorEstimate
from holo_lab.models.whole_panel.traps.ghosts import find_brightest_ghost
from holo_lab.models.whole_panel.traps.layout import (
    SpotLayout,
    count_coincident_spots,
    describe_spots,
)
from holo_lab.models.whole_panel.traps.lobe_errors import (
    find_faint_spots,
    predict_boundary_errors,
    predict_lobe_errors,
)
from holo_lab.models.whole_panel.traps.lobes import find_displaceable_spots
from holo_lab.models.whole_panel.traps.plane_interference import has_several_planes, predict_centre_power
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.uncertainty import PowerErrorModel, TwinErrors, estimate_spread
from holo_lab.models.whole_panel.traps.wgs import SpotSolution, SpotSolver

_MAX_POWER_RATIO = 1.5
"""A power that differs from the expected one by more than this factor is reported."""
_MAX_RELATIVE_NOISE = 0.05
"""A spot whose reading has more noise than this counts as not measured."""
_MAX_POWER_ERROR = 0.02
"""A faint spot whose predicted power has a larger relative error is reported."""
_MAX_LOBE_RATIO, _MAX_RADIUS_EXPONENT = 2.2, 0.7
"""Beyond these, a faint spot is buried: its lobe's power over its own, and its `radius_exponent` if it is displaced."""
_MAX_OFFSET_RADII = 0.5
"""A spot that is further from its position, in radii of the main lobe, is reported."""
_MAX_CENTRE_SPREAD = 0.03
"""A larger spread of the centre intensities of spots in several planes gets a note."""
_TOO_FAINT_MESSAGE = "Too faint for the camera beside the brightest spot, so not measured"
_logger = logging.getLogger(__name__)


def exclude_undetectable_spots(
    context: WholePanelContext, layout: SpotLayout, traps: TrapState, solver: SpotSolver, solution: SpotSolution
) -> SpotLayout:
    """Mark as not measurable the spots that are buried, or lost in the dark noise even at the longest exposure."""
    assert context.calibration is not None
    psf, readout = context.panel.psf, context.calibration.geometry.readout
    power = np.where(layout.is_measurable, traps.expand_to_requested(solution.power), np.nan)
    peak_intensity = np.nanmax(power * layout.relative_peak) * psf.peak_intensity
    counts = 0.7 * readout.full_scale * power * psf.total_power * psf.main_lobe_fraction / peak_intensity
    noise_counts = np.sqrt((readout.dark_noise_counts**2 + 1 / 12) * np.pi) * layout.radius_px
    is_lost = find_faint_spots(power) & (noise_counts > _MAX_RELATIVE_NOISE * MAX_BRACKET_RATIO * counts)
    layout = replace(layout, is_measurable=layout.is_measurable & ~_find_buried_spots(traps, solver, solution))
    if not is_lost.any():
        return layout
    note = f"{_TOO_FAINT_MESSAGE}: {describe_spots(traps.requested, is_lost)}."
    return replace(layout, is_measurable=layout.is_measurable & ~is_lost, notes=(*layout.notes, note))


def compute_measurement_key(context: WholePanelContext, traps: TrapState) -> int:
    """Return the `measurement_key` of `traps` at their present positions, for the twin of `context`."""
    created = context.panel_calibration.created if context.panel_calibration else ""
    return zlib.crc32(created.encode() + np.column_stack([traps.requested.xy, traps.requested.z]).tobytes())


def discard_stale_errors(context: WholePanelContext, traps: TrapState) -> TrapState:
    """Return `traps` without their `measured_error` if they have moved or the bench was calibrated since."""
    if (key := compute_measurement_key(context, traps)) == traps.measurement_key:
        return traps
    return replace(traps, measured_error=np.full(len(traps.amplitudes), np.nan), measurement_key=key)


def predict_power_errors(context: WholePanelContext, solver: SpotSolver, solution: SpotSolution) -> TwinErrors:
    """Return the twin's errors for each spot of `solution`."""
    panel, record, power = context.panel, context.panel_calibration, solver.predict_lobes(solution).power
    if record and record.power_error is not None:
        model = record.error_model or PowerErrorModel.from_power_error(record.power_error)
        errors = model.predict_errors(panel, solver.spots, power)
    else:  # efficiency against angle is unmeasured: use the effect of a small crosstalk error
        perturbed_twin = replace(panel.twin, crosstalk=panel.twin.crosstalk + np.array([0.03, 0]))
        field = panel.compute_field(solution.steps, solver.reference_phase, panel.lobe_weight, perturbed_twin)
        error = np.full(len(power), np.log(solver.compute_power(field) / solution.power).std())
        errors = TwinErrors(error, 0 * error, 0 * error)
    hologram_error = np.hypot(errors.hologram, predict_lobe_errors(solver, solution))
    return replace(errors, hologram=hologram_error, boundary=predict_boundary_errors(solver, solution))


class SpotAssessment:
    """The twin's prediction for `solution`, the hologram of `traps`. Arrays have one entry per requested spot."""

    def __init__(
        self,
        context: WholePanelContext,
        layout: SpotLayout,
        traps: TrapState,
        solver: SpotSolver,
        solution: SpotSolution,
    ) -> None:
        self._context, self._layout, self._traps, self._solver = context, layout, traps, solver
        lobes = solver.predict_lobes(solution)
        solution = replace(solution, lobes=lobes)
        self._solution, self._spots = solution, traps.requested
        power = lobes.power * np.exp(traps.log_power_bias - traps.log_lobe_ratio)
        errors = predict_power_errors(context, solver, solution)
        self._is_corrected = np.isfinite(traps.expand_to_requested(traps.measured_error))
        error = np.where(np.isfinite(traps.measured_error), traps.measured_error, errors.measurable)
        self._measurable_error = traps.expand_to_requested(error)
        # Values measured at the traps do not depend on a lobe's boundary.
        is_balanced = np.isfinite(traps.measured_error) & (not traps.has_feedback)
        self._boundary_error = traps.expand_to_requested(np.where(is_balanced, 0, errors.boundary))
        self._error = np.hypot(self._measurable_error, self._boundary_error)
        self._camera_power = np.where(layout.is_blocked, np.nan, traps.expand_to_requested(power))
        self._relative_power = self._camera_power / traps.balanced_spots.weight
        self._is_counted = np.isfinite(self._camera_power) & ~layout.is_on_zero_order

    def create_result(self, feedback: SpotFeedbackResult | None) -> SpotResult:
        """Return the result, with the frame of `feedback` if there is one."""
        context, layout, traps, is_counted = self._context, self._layout, self._traps, self._is_counted
        power = self._relative_power * self._spots.weight
        result = SpotResult(
            traps=traps,
            levels=context.encode_levels(self._solution.steps),
            panel_bits=context.panel.bits,
            predicted_power=power,
            predicted_spread=(
                estimate_spread(self._relative_power[is_counted], self._error[is_counted]) if is_counted.any() else None
            ),
            efficiency=float(np.nansum(power / count_coincident_spots(context.panel.psf, self._spots))),
            ghost=find_brightest_ghost(self._solver, self._solution, layout.extent_px[traps.is_reachable]),
            reachable=not layout.problems,
            notes=(*layout.problems, *layout.notes),
        )
        if feedback:
            result = self._add_measurement(result, feedback)
        is_buried = is_counted & _find_buried_spots(traps, self._solver, self._solution)
        if is_buried.any():
            cause = "Buried in the side lobes of brighter spots, so the spread cannot be predicted"
            result = self._add_problem(replace(result, predicted_spread=None), cause, is_buried)
        is_displaced = traps.expand_to_requested(self._solver.predict_lobes(self._solution).is_displaced) > 0
        cause = "Displaced by over half a main lobe's radius by the side lobes of brighter spots"
        result = self._add_problem(result, cause, is_counted & is_displaced & ~is_buried)
        is_uncertain = is_counted & ~is_buried & find_faint_spots(power) & (self._error > _MAX_POWER_ERROR)
        if result.measured_power is not None:
            is_uncertain &= np.isnan(result.measured_power) | (self._boundary_error > _MAX_POWER_ERROR)
        if is_uncertain.any():
            cause = f"So faint that stray light makes the power uncertain by {self._error[is_uncertain].max():.0%}"
            result = self._add_note(result, cause, is_uncertain)
        if traps.is_equalized:
            result = self._flag_outliers(result, self._relative_power, "Too close or too unequal to get their weights")
        result = self._add_centre_spread(result)
        return replace(result, notes=(*result.notes, *context.notes))

    def _add_centre_spread(self, result: SpotResult) -> SpotResult:
        traps, is_counted = self._traps, self._is_counted & (self._spots.charge == 0)
        if not has_several_planes(self._solver.spots) or is_counted.sum() < 2:
            return result
        power = predict_centre_power(self._solver, self._solution) * np.exp(traps.log_power_bias - traps.log_lobe_ratio)
        power = np.where(is_counted, traps.expand_to_requested(power) / self._spots.weight, np.nan)
        deviation = np.abs(power / np.nanmean(power) - 1)
        spread = float(np.sqrt(np.nanmean(deviation**2)))
        result = replace(result, predicted_centre_spread=spread)
        if spread <= _MAX_CENTRE_SPREAD or not traps.is_equalized:
            return result
        cause = f"The other planes' light spreads the centre intensities by {spread:.1%}, most of all at"
        advice = " Separate the planes further, or balance with values measured at the traps."
        return self._add_note(result, cause, deviation > 0.8 * np.nanmax(deviation), advice)

    def _add_measurement(self, result: SpotResult, feedback: SpotFeedbackResult) -> SpotResult:
        layout, measurement, psf, count = self._layout, feedback.measurement, self._context.panel.psf, len(self._spots)
        reading, noise, xy = np.full(count, np.nan), np.full(count, np.nan), np.full((count, 2), np.nan)
        is_measurable, is_saturated = layout.is_measurable, np.zeros(count, bool)
        reading[is_measurable], noise[is_measurable] = measurement.power, measurement.noise
        xy[is_measurable], is_saturated[is_measurable] = measurement.xy, measurement.is_saturated
        gain = np.nanmedian(reading / self._camera_power)
        is_noisy = (noise > 2 * _MAX_RELATIVE_NOISE * gain * self._camera_power) & find_faint_spots(self._camera_power)
        power = np.where(is_saturated | is_noisy, np.nan, reading)
        xy[is_noisy] = np.nan
        error_xy = np.where((layout.is_focused & ~is_saturated)[:, None], xy - layout.centroid_xy, np.nan)
        offsets_px, waist_xy = np.hypot(*error_xy.T), np.full((count, 2), np.nan)
        for z_waves, frame in feedback.frames.items():
            if not (has_waist := np.isfinite(offsets_px) & (layout.plane_z == z_waves)).any():
                continue
            radius_px = float(layout.radius_px[has_waist].max())
            intensity = frame.intensity - estimate_background(frame.intensity)
            waist_xy[has_waist] = fit_waists(
                intensity, xy[has_waist] - frame.window[:2], radius_px, self._context.blur_px
            )
        unresolved_variance = self._boundary_error**2
        unresolved_variance[is_measurable] += feedback.estimate.camera_variance
        spread = None if is_saturated.any() else compute_spread(power, self._traps.balanced_spots.weight)
        if spread:  # the noise in the frame's spread already covers as much unresolved error
            noise_variance = (noise / np.maximum(power, noise)) ** 2
            excess_variance = np.mean((unresolved_variance - noise_variance)[np.isfinite(power)])
            spread = float(np.sqrt(spread**2 + max(excess_variance, 0)))
        result = replace(
            result,
            measured_power=power / measurement.power.mean(),
            measured_xy=xy,
            measured_error_xy=error_xy,
            measured_waist_xy=waist_xy,
            measured_spread=spread,
            measured_offset_px=float(np.nanmax(offsets_px)) if np.isfinite(offsets_px).any() else None,
        )
        result = self._add_note(result, _TOO_FAINT_MESSAGE, is_noisy)
        if is_saturated.any():
            advice = " Lower the laser power, or allow feedback, which adjusts the exposure."
            result = self._add_note(result, "The camera is saturated, so the spread is unknown", is_saturated, advice)
        if np.isnan(power).all() or gain <= 0:
            return result
        power_ratio = np.maximum(power / (gain * self._camera_power), 0.01)
        relative_noise = noise / (gain * self._camera_power * power_ratio)
        result = self._compare_spreads(result, feedback.estimate, np.log(power_ratio), relative_noise)
        total_ratio = gain / (psf.total_power * psf.main_lobe_fraction)
        if self._context.panel_calibration and not 0.5 < total_ratio < 2:
            note = (
                f"The spots have {total_ratio:.0%} of the predicted power, so the efficiency is not confirmed. "
                "Unless the laser's power has changed, calibrate again."
            )
            _logger.warning(note)
            result = replace(result, notes=(*result.notes, note))
        max_offset_px = max(_MAX_OFFSET_RADII * psf.radius_px, 1)
        cause = f"Over {max_offset_px:.1f} px from the requested position on the camera"
        result = self._add_problem(result, cause, offsets_px > max_offset_px)
        return self._flag_outliers(
            result, power_ratio, "Far dimmer or brighter on the camera than expected, as behind a stop"
        )

    def _compare_spreads(
        self, result: SpotResult, estimate: ErrorEstimate, log_ratio: np.ndarray, noise: np.ndarray
    ) -> SpotResult:
        """Update the expected spread with `estimate`, and comment if the last frame's `log_ratio` disagrees."""
        prior, measured, is_counted = result.predicted_spread, result.measured_spread, self._is_counted
        assert prior is not None
        is_measured, is_corrected = self._layout.is_measurable, self._is_corrected.any()
        relative_power, error = self._relative_power.copy(), self._measurable_error * estimate.twin_scale
        relative_power[is_measured] *= np.exp(estimate.light)
        error[is_measured] = np.sqrt(estimate.light_variance)
        expected = estimate_spread(relative_power[is_counted], np.hypot(error, self._boundary_error)[is_counted])
        result, rms_noise = replace(result, predicted_spread=expected), float(np.sqrt(np.nanmean(noise**2)))
        if measured is None:
            return result
        if measured > 2 * np.hypot(prior, rms_noise) + 0.005:
            advice = "Check the bench's stability" if is_corrected else "Use feedback"
            cause = f"The measured spread is far above the {prior:.2%} expected before the frame, most of all at"
            deviation = np.abs(log_ratio)
            return self._add_note(result, cause, deviation > 0.8 * np.nanmax(deviation), f" {advice}.")
        if measured > max(1.5 * expected, expected + 0.005):
            note = f"The measured spread includes {rms_noise:.2%} of camera noise."
            return replace(result, notes=(*result.notes, note))
        if measured < min(expected / 1.5, expected - 0.005) and self._layout.is_measurable.all():
            note = "The measured spread is lower than expected. It omits errors that the camera cannot resolve."
            return replace(result, notes=(*result.notes, note))
        return result

    def _flag_outliers(self, result: SpotResult, power_ratio: np.ndarray, cause: str) -> SpotResult:
        """`power_ratio` (n,) should be equal for all spots. It is NaN where it is unknown."""
        if np.isnan(power_ratio).all():
            return result
        median = np.nanmedian(power_ratio)
        is_outlier = (power_ratio > median * _MAX_POWER_RATIO) | (power_ratio < median / _MAX_POWER_RATIO)
        return self._add_problem(result, cause, is_outlier)

    def _add_problem(self, result: SpotResult, cause: str, is_affected: np.ndarray) -> SpotResult:
        if not is_affected.any():
            return result
        *notes, problem = self._add_note(result, cause, is_affected).notes
        return replace(result, reachable=False, notes=(problem, *notes))

    def _add_note(self, result: SpotResult, cause: str, is_affected: np.ndarray, advice: str = "") -> SpotResult:
        if not is_affected.any():
            return result
        _logger.warning(note := f"{cause}: {describe_spots(self._spots, is_affected)}.{advice}")
        return replace(result, notes=(*result.notes, note))


def _find_buried_spots(traps: TrapState, solver: SpotSolver, solution: SpotSolution) -> np.ndarray:
    """Return which requested spots have no main lobe of their own: it is mostly stray light, or joins a side lobe."""
    lobes = solver.predict_lobes(solution)
    is_outshone = find_displaceable_spots(solver.spots.weight) & (lobes.power > _MAX_LOBE_RATIO * solution.power)
    # Power that grows with the disc's radius is at its rim, and belongs to a side lobe.
    is_merging = lobes.is_displaced & (lobes.radius_exponent > _MAX_RADIUS_EXPONENT)
    return traps.expand_to_requested(is_outshone | is_merging) > 0
