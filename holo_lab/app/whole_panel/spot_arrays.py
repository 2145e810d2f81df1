"""Holograms of spot arrays, with optional camera feedback, and balancing from values measured at the traps."""

from dataclasses import replace

import numpy as np

from holo_lab.app.holograms.request import HologramRequest
from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.app.whole_panel.spot_assessment import (
    SpotAssessment,
    discard_stale_errors,
    exclude_undetectable_spots,
    predict_power_errors,
)
from holo_lab.app.whole_panel.spot_result import SpotResult
from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.calibration.whole_panel.linearized_camera import LinearizedCamera
from holo_lab.calibration.whole_panel.spot_feedback import SpotFeedbackResult, SpotMeasurement, correct_spots
from holo_lab.core.errors import InputError
from holo_lab.core.idle_pattern import create_idle_levels
from holo_lab.core.jobs import Job
from holo_lab.models.whole_panel.spots import Spots, compute_spread
from holo_lab.models.whole_panel.traps.layout import SpotLayout, compute_layout, describe_spots
from holo_lab.models.whole_panel.traps.refinement import compute_power_tolerance, refine_traps, solve_traps
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.wgs import SpotSolution, SpotSolver


def compute_spot_hologram(
    context: WholePanelContext,
    spots: Spots,
    request: HologramRequest,
    drift_xy: np.ndarray,
    bench: DriftCompensatedBench | None,
    job: Job,
) -> SpotResult:
    """Return the hologram of `spots`, compensated for `drift_xy` in px, and measured if there is a `bench`."""
    panel = context.panel
    # Refocusing moves every trap in depth, so it is only for new traps, which are empty.
    layout = compute_layout(panel, spots, context.sensor_shape, context.blur_px, may_refocus=bench is not None)
    traps = TrapState.from_spots(spots, layout.is_reachable, drift_xy)
    if not layout.is_reachable.any():
        return SpotResult(
            traps=traps,
            levels=create_idle_levels(panel.twin.shape, panel.bits).copy(),
            panel_bits=panel.bits,
            predicted_power=np.full(len(spots), np.nan),
            predicted_spread=None,
            efficiency=0.0,
            ghost=None,
            reachable=False,
            notes=layout.problems,
        )
    job.report_progress("solving")
    if request.method.name == "gratings":
        traps, solver = replace(traps, is_equalized=False), SpotSolver.from_traps(panel, traps, job.run_checkpoint)
        solution = solver.superpose_gratings(request.seed)
    else:
        traps, solver, solution = solve_traps(panel, traps, request.seed, job.run_checkpoint)
    return _measure_solution(context, layout, traps, solver, solution, bench, request.feedback, job, is_new=True)


def retouch_traps(
    context: WholePanelContext, traps: TrapState, bench: DriftCompensatedBench | None, feedback: int, job: Job
) -> SpotResult:
    """Equalise existing `traps` with their phases fixed, with up to `feedback` corrections if there is a `bench`."""
    layout = compute_layout(context.panel, traps.requested, context.sensor_shape, context.blur_px)
    layout = replace(layout, is_measurable=layout.is_measurable & traps.is_reachable)
    traps, solver, solution = refine_traps(context.panel, traps, job.run_checkpoint)
    return _measure_solution(context, layout, traps, solver, solution, bench, feedback, job)


def render_traps(
    context: WholePanelContext,
    traps: TrapState,
    bench: DriftCompensatedBench | None,
    feedback: int,
    job: Job,
    has_moved: bool = False,
) -> SpotResult:
    """Return the hologram of `traps` as they are, with up to `feedback` corrections if there is a `bench`.

    If the array `has_moved` as a whole, its ghosts interfere differently, so the powers are equalised again.
    """
    layout = compute_layout(context.panel, traps.requested, context.sensor_shape, context.blur_px)
    layout = replace(layout, is_measurable=layout.is_measurable & traps.is_reachable)
    solver = SpotSolver.from_traps(context.panel, traps, job.run_checkpoint)
    if has_moved and traps.is_equalized:
        solution = solver.equalize_powers(traps.amplitudes, traps.target_power, compute_power_tolerance(solver) / 2)
    else:
        solution = solver.render_solution(traps.amplitudes)
    return _measure_solution(context, layout, traps, solver, solution, bench, feedback, job)


def compute_balance_correction(
    spots: Spots, is_reachable: np.ndarray, values: np.ndarray, exponent: float, gain: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (the log power to subtract, the log power's error, whether there is a value), each of shape (n,).

    `is_reachable` (n,) masks `spots`. The other arguments are those of `balance_traps`.
    """
    if not 0.1 <= abs(exponent) <= 10:
        raise InputError(f"exponent is {exponent}. Give an exponent of 0.1 to 10, with either sign.")
    if not 0 < gain <= 1:
        raise InputError(f"gain is {gain}. Give a gain above 0 and up to 1.")
    if not is_reachable.any():
        raise InputError("The result has no traps. Make spots within the panel's reach first.")
    if values.shape != (len(spots),):
        raise InputError(f"There are {len(spots)} traps, and {values.size} values. Give one each, in order.")
    has_value = is_reachable & ~np.isnan(values)
    if has_value.sum() < 2:
        raise InputError("Fewer than two traps have a value, so there is nothing to balance.")
    values = values * np.sign(np.median(values[has_value]))  # light shifts are often all negative
    if (is_invalid := has_value & ~((values > 0) & np.isfinite(values))).any():
        raise InputError(
            "Values must be finite, nonzero and of one sign, unlike those of "
            f"{describe_spots(spots, is_invalid)}. Give nan for a trap that was not measured."
        )
    log_error = np.zeros(len(values))
    log_error[has_value] = np.log(values[has_value]) / exponent - np.log(spots.weight[has_value])
    log_error[has_value] -= log_error[has_value].mean()
    return gain * np.clip(log_error, -0.7, 0.7), log_error, has_value


def balance_traps(
    context: WholePanelContext, traps: TrapState, values: np.ndarray, exponent: float, gain: float, job: Job
) -> SpotResult:
    """Correct the fraction `gain` of the non-uniformity in `values` (n,), with the phases of `traps` fixed.

    Each value is proportional to its trap's power raised to `exponent`. NaN leaves a trap unchanged.
    """
    correction, log_error, has_value = compute_balance_correction(
        traps.requested, traps.is_reachable, values, exponent, gain
    )
    traps = discard_stale_errors(context, traps)
    remaining_error = np.where(has_value, (1 - gain) * log_error[has_value].std(), np.nan)[traps.is_reachable]
    traps = replace(
        traps,
        log_balance=np.clip(traps.log_balance - correction[traps.is_reachable], -1.5, 1.5),
        measured_error=remaining_error,
        is_equalized=True,
    )
    solver = SpotSolver.from_traps(context.panel, traps, job.run_checkpoint)
    solution = solver.equalize_powers(traps.amplitudes, traps.target_power, 0.001)
    traps = traps.with_amplitudes(solution.amplitudes)
    layout = compute_layout(context.panel, traps.requested, context.sensor_shape, context.blur_px)
    result = SpotAssessment(context, layout, traps, solver, solution).create_result(None)
    input_spread = compute_spread(np.exp(log_error[has_value]), np.ones(1))
    return replace(result, notes=(f"The given values had a spread of {input_spread:.2%} in power.", *result.notes))


def _measure_solution(
    context: WholePanelContext,
    layout: SpotLayout,
    traps: TrapState,
    solver: SpotSolver,
    solution: SpotSolution,
    bench: DriftCompensatedBench | None,
    feedback: int,
    job: Job,
    is_new: bool = False,
) -> SpotResult:
    traps = discard_stale_errors(context, traps.with_amplitudes(solution.amplitudes))
    solution = replace(solution, lobes=solver.predict_lobes(solution))
    if bench and layout.is_measurable.any():
        layout = exclude_undetectable_spots(context, layout, traps, solver, solution)
    if bench is None or not layout.is_measurable.any():
        return SpotAssessment(context, layout, traps, solver, solution).create_result(None)

    is_measured = layout.is_measurable[traps.is_reachable]
    twin_errors = predict_power_errors(context, solver, solution)
    camera = LinearizedCamera(bench, context.camera, context.pixel_response)
    peak_fraction = 0.7 if context.panel_calibration else 0.45

    def run_feedback(traps: TrapState, correction_count: int) -> SpotFeedbackResult:
        # The camera's setpoints are the balanced weights.
        unbalanced = replace(traps, requested=traps.balanced_spots, log_balance=np.zeros(len(is_measured)))
        return correct_spots(
            camera, solver, unbalanced, solution, layout, twin_errors, correction_count, peak_fraction, job, is_new
        )

    if traps.log_balance.any() and not traps.has_feedback:
        traps = _adopt_camera_setpoints(traps, solution, is_measured, run_feedback(traps, 0).measurement)
    corrected = run_feedback(traps, feedback)
    traps = replace(corrected.traps, requested=traps.requested, log_balance=traps.log_balance)
    if corrected.uncertainty is not None:
        measured_error = traps.measured_error.copy()
        measured_error[is_measured] = corrected.uncertainty
        traps = replace(traps, measured_error=measured_error, has_feedback=True, is_equalized=True)
    assessment = SpotAssessment(context, layout, traps, corrected.solver, corrected.solution)
    return assessment.create_result(corrected)


def _adopt_camera_setpoints(
    traps: TrapState, solution: SpotSolution, is_measured: np.ndarray, measurement: SpotMeasurement
) -> TrapState:
    """Make the powers in a frame of balanced `traps` the setpoints of feedback, without changing the hologram.

    Balancing has already corrected the twin's error, which feedback would otherwise correct a second time.
    """
    is_valid = ~measurement.is_saturated & (measurement.power > 10 * measurement.noise)
    if not is_valid.any():
        return traps
    rows, change = np.flatnonzero(is_measured)[is_valid], np.zeros(len(is_measured))
    change[rows] = np.log(measurement.power[is_valid] / solution.power[rows]) - traps.log_power_bias[rows]
    change[rows] -= change[rows].mean()
    return replace(
        traps, log_power_bias=traps.log_power_bias + change, log_balance=traps.log_balance + change, has_feedback=True
    )
