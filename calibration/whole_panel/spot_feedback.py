"""Camera feedback for spots: measure them, and correct their weights and positions at fixed phases."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from holo_lab.calibration.common.drift_compensation import BEAM_BLOCKED_MESSAGE
from holo_lab.calibration.whole_panel.linearized_camera import IntensityFrame, LinearizedCamera
from holo_lab.calibration.whole_panel.spot_measurement import (
    SEARCH_RADII,
    SpotMeasurement,
    compute_log_ratio,
    fit_smooth_offsets,
    measure_spots,
    merge_measurements,
)
from holo_lab.core.errors import BeamBlockedError
from holo_lab.core.jobs import Job
from holo_lab.models.devices.pixel_response import find_shadowed_spots
from holo_lab.models.whole_panel.fields.propagator import compute_refocus_phase, refocus_hologram
from holo_lab.models.whole_panel.ghost_images import add_ghost_power
from holo_lab.models.whole_panel.photometry import estimate_background
from holo_lab.models.whole_panel.traps.error_estimation import (
    ErrorEstimate,
    ErrorVariances,
    ReadingAverage,
    estimate_errors,
    predict_photometry_errors,
    subtract_robust_mean,
)
from holo_lab.models.whole_panel.traps.layout import SpotLayout, compute_lobe_radius_px, find_merged_spots
from holo_lab.models.whole_panel.traps.lobes import find_displaceable_spots
from holo_lab.models.whole_panel.traps.refinement import cancel_centroid_offsets, equalize_lobes
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.uncertainty import TwinErrors, estimate_spread
from holo_lab.models.whole_panel.traps.wgs import UNIFORMITY_TOLERANCE, SpotSolution, SpotSolver

logger = logging.getLogger(__name__)

_MAX_RESPONSE_SHIFT_PX = 0.3
"""Readings of an uneven camera do not hold for spots that move further."""
_MAX_RESPONSE_ERRORS = (0.0035, 0.0025)
"""The rms error at which references end: while they replace corrections, and once they are extra frames."""
_NEGLIGIBLE_ERROR_RATIO = 0.4
"""They also end at this fraction of the error that is left in the light."""
_MAX_REFERENCE_COUNT = 15
_REFERENCE_FILL = 0.65
"""The fraction of saturation for a reference, whose close spots can interfere to higher peaks than predicted."""
_MAX_CENTROID_ERROR_PX = 0.15
"""A larger displacement by other spots' light is corrected. The solver's own estimate of it is of first order."""
_MIN_BRACKETED_RATIO = 5.0
"""Longer exposures are added if the brightest peak is over this many times the faintest."""
_MIN_RESPONSE_ERROR = 0.001
"""No camera is more even than this over a spot."""
_LINEARITY_ERROR = 0.004
"""The error of the calibrated response's exponent."""
_CORRECTION_ERROR_FRACTION = 0.1
"""A correction changes the twin's error by this fraction of its size."""
_JITTER_MARGIN = 1.8
"""Jitter moves all spots at once, so a frame's noise is often far above its rms, and would pass for the twin's."""
_SATURATED_NOISE = 0.1
"""The relative error of the reading of a saturated spot."""


@dataclass(frozen=True)
class SpotFeedbackResult:
    """One hologram of a feedback loop, with its measurement. Arrays are of the measurable spots only."""

    traps: TrapState
    solver: SpotSolver
    solution: SpotSolution
    frames: dict[float, IntensityFrame]
    """By the layout's `plane_z`."""
    measurement: SpotMeasurement
    """Powers are divided by the camera's estimated error, whose uncertainty is part of the noise."""
    estimate: ErrorEstimate
    """From all frames so far. Its `light` is the error that `traps.log_power_bias` does not yet contain."""
    uncertainty: np.ndarray | None
    """The error of `traps.log_power_bias` before this frame. None before the first correction."""
    spread: float
    """What `estimate` implies for the light. It is infinite if a spot was saturated."""


class _SpotPhotometer:
    """Measures holograms of the measurable spots of `layout`, of which `solution` is one."""

    def __init__(
        self, camera: LinearizedCamera, traps: TrapState, solution: SpotSolution, layout: SpotLayout, job: Job
    ) -> None:
        self._camera, self._job, self.is_measured = camera, job, layout.is_measurable[traps.is_reachable]
        per_spot = layout.centroid_xy, layout.radius_px, layout.is_focused, layout.plane_z, layout.relative_peak
        self.xy, self.radius_px, self.is_focused, self._plane_z, peak = (v[layout.is_measurable] for v in per_spot)
        self.is_faint = find_displaceable_spots(traps.requested.weight[traps.is_reachable])[self.is_measured]
        self.has_planes, self.peak_power = bool(np.ptp(self._plane_z)), solution.power[self.is_measured] * peak

    def measure_hologram(
        self, solver: SpotSolver, solution: SpotSolution, exposure_s: float
    ) -> tuple[dict[float, IntensityFrame], SpotMeasurement]:
        """Capture one frame for each plane, and return the frames with the photometry of all spots."""
        camera, panel, plane_z = self._camera, solver.panel, self._plane_z
        window = camera.compute_bounding_window(self.xy, self.radius_px.max() + SEARCH_RADII * panel.psf.radius_px)
        plane_steps = {z: refocus_hologram(panel, solution.steps, z) for z in np.unique(plane_z).tolist()}
        frames, readings, background = {}, [], None
        shift_xy = solver.predict_lobes(solution).shift_xy[self.is_measured] * self.radius_px[:, None]
        for z_waves, steps in plane_steps.items():
            self._job.run_checkpoint()
            peak_ratio = self.peak_power.max() / self.peak_power[plane_z == z_waves].min()
            exposure_ratio = peak_ratio / 2 if peak_ratio > _MIN_BRACKETED_RATIO else 1.0
            frames[z_waves] = camera.capture_bracketed_frame(
                panel.encode_levels(steps), window, exposure_s, exposure_ratio
            )
        if self.has_planes:
            background = min(estimate_background(frame.intensity) for frame in frames.values())
        for z_waves, steps in plane_steps.items():
            in_plane = plane_z == z_waves
            xy, radius_px, is_focused = self.xy[in_plane], self.radius_px[in_plane], self.is_focused[in_plane]
            reading = measure_spots(frames[z_waves], xy, radius_px, is_focused, background, shift_xy[in_plane])
            if z_waves:  # the lens moves the phase wraps, and so changes the loss to crosstalk
                lens_rad = panel.backend.to_device(compute_refocus_phase(panel, z_waves))
                field = panel.compute_field(steps, solver.reference_phase + lens_rad, panel.lobe_weight)
                ratio = (solution.power / solver.compute_power(field))[self.is_measured][in_plane]
                reading = replace(reading, power=reading.power * ratio, noise=reading.noise * ratio)
            readings.append(reading)
        return frames, merge_measurements(readings, np.argsort(np.argsort(plane_z, kind="stable")))

    def predict_readings(self, solver: SpotSolver, solution: SpotSolution) -> np.ndarray:
        """Return the power in each trap's disc, which allows for blur and so holds more stray light than its lobe."""
        lobes, radius_ratio = solver.predict_lobes(solution), np.ones(len(self.is_measured))
        lobe_radius_px = compute_lobe_radius_px(solver.panel.psf, solver.spots)
        radius_ratio[self.is_measured] = np.where(self.is_focused, self.radius_px / lobe_radius_px, 1)
        return lobes.predict_readings(radius_ratio)

    def predict_centroid_errors(self, solver: SpotSolver, solution: SpotSolution) -> np.ndarray:
        """Return the irregular displacements (traps, 2) of separate spots, in cycles per pixel, or zeros if small."""
        panel, is_used = solver.panel, self.is_focused & ~self.is_faint
        errors_xy, rows = np.zeros((len(self.is_measured), 2)), np.flatnonzero(self.is_measured)[is_used]
        is_separate = compute_lobe_radius_px(panel.psf, solver.spots) >= panel.psf.radius_px
        if rows.size and is_separate and not np.ptp(solver.spots.z):
            centroid_xy = solver.predict_lobes(solution).centroid_xy[rows] * panel.psf.radius_px
            errors_xy[rows] = centroid_xy - fit_smooth_offsets(self.xy[is_used], centroid_xy)
        is_large = np.abs(errors_xy).max() > _MAX_CENTROID_ERROR_PX
        return is_large * errors_xy @ np.linalg.inv(panel.twin.field.px_per_cycle).T

    def compute_offset_update(self, solver: SpotSolver, measured_xy: np.ndarray, is_first: bool) -> np.ndarray:
        """Return the position errors (traps, 2) to correct, or zeros if the pointing's jitter explains them."""
        update_xy, is_used = np.zeros((len(self.is_measured), 2)), self.is_focused & ~self.is_faint
        if is_used.any():
            errors_xy = fit_smooth_offsets(self.xy[is_used], (measured_xy - self.xy)[is_used])
            update_xy += errors_xy.mean(axis=0)
            # A relative shift changes how spots interfere, so it is applied only after the first frame, if significant,
            # and if it merges no spots.
            min_shift_px = (0.25 if self.has_planes else 0.04) * solver.panel.twin.lobe_px
            # An uneven response displaces the centroids, by about its rms times the spots' radius.
            min_shift_px += 2 * self._camera.pixel_response.camera_rms * self.radius_px[is_used].max()
            if is_first and np.abs(errors_xy - errors_xy.mean(axis=0)).max() > min_shift_px:
                relative_xy, psf = update_xy.copy(), solver.panel.psf
                relative_xy[np.flatnonzero(self.is_measured)[is_used]] = errors_xy
                shifted = solver.spots.shift_positions(-relative_xy)
                if np.array_equal(find_merged_spots(psf, shifted), find_merged_spots(psf, solver.spots)):
                    update_xy = relative_xy
        jitter_px = self._camera.instrument.geometry.reference.jitter_px
        return update_xy * (np.abs(update_xy).max() > max(0.08, 3 * jitter_px))


class _ErrorTracker:
    """Accumulates the readings of the spots that are `is_measured`, and estimates their errors."""

    def __init__(
        self, camera: LinearizedCamera, twin_errors: TwinErrors, traps: TrapState, photometer: _SpotPhotometer
    ) -> None:
        self._response, is_measured = camera.pixel_response, photometer.is_measured
        self._hologram_error, self._common_error = twin_errors.hologram[is_measured], twin_errors.common[is_measured]
        # A faint spot's reading depends on its disc's boundary, which feedback must not copy into the light.
        self._boundary_error = twin_errors.boundary[is_measured] * photometer.is_faint
        self._measured_error = traps.measured_error[is_measured] * (1 if traps.has_feedback else np.nan)
        jitter_px = _JITTER_MARGIN * camera.instrument.geometry.reference.jitter_px
        self._jitter_noise = self._response.compute_jitter_noise(jitter_px, photometer.radius_px)
        self.discard_readings()

    def discard_readings(self) -> None:
        """Forget all readings, because the spots have moved on an uneven camera."""
        self._average: ReadingAverage | None = None
        self.references = np.zeros((0, len(self._hologram_error)))

    def add_reading(self, measurement: SpotMeasurement, predicted: np.ndarray) -> None:
        """Add a `measurement` of the hologram that is being corrected, whose `predicted` powers may have any scale."""
        predicted = predicted * measurement.power.sum() / predicted.sum()
        power = np.maximum(measurement.power, 0.05 * predicted)
        self._noise = np.hypot(measurement.noise / np.sqrt(power * predicted), self._jitter_noise)
        is_lost = measurement.is_saturated & (measurement.is_saturated.mean() > 0.2)
        reading = ReadingAverage.from_frame(
            np.where(is_lost, np.nan, np.log(power / predicted)),
            np.hypot(self._noise, _SATURATED_NOISE * measurement.is_saturated),
        )
        self._last_log_ratio = reading.log_ratio
        self._average = self._average.combine_readings(reading) if self._average else reading
        # What all spots have in common is a gain, which does not matter.
        profiles = np.array([measurement.bias / predicted, _LINEARITY_ERROR * np.log(predicted)])
        self._photometry_profiles = profiles - np.average(profiles, axis=1, weights=predicted, keepdims=True)
        photometry = np.sum(self._photometry_profiles**2, axis=0)
        response = max(self._response.camera_rms, _MIN_RESPONSE_ERROR) ** 2 + self._boundary_error**2
        # Earlier feedback has used what the camera's own error allows. Using it again would copy it into the light.
        is_corrected = np.isfinite(self._measured_error)
        new_fraction = self._noise**2 / (self._noise**2 + response + photometry)
        self._hidden_variance = np.nan_to_num(self._measured_error**2 * (1 - new_fraction))
        self._prior = ErrorVariances(
            hologram=np.where(is_corrected, self._measured_error**2 * new_fraction, self._hologram_error**2) + 1e-8,
            common=np.where(is_corrected, 0, self._common_error**2),
            response=response,
            photometry=photometry,
        )

    def add_reference(self, log_ratio: np.ndarray) -> None:
        """Add log(measured / predicted power) of a hologram of the same spots with other phases."""
        self.references = np.vstack([self.references, log_ratio])

    def add_correction(self, log_change: np.ndarray) -> None:
        """Lower the weight of the readings so far, since the hologram's powers are changed by `log_change`."""
        assert self._average is not None
        variance = _CORRECTION_ERROR_FRACTION**2 * (log_change**2 + log_change.var())
        self._average = replace(self._average, variance=self._average.variance + variance)

    def has_shadowed_spot(self) -> bool:
        """Return whether one of enough spots reads far dimmer than the twin's error explains, as under dust."""
        assert self._average is not None
        prior, deviation = self._prior, subtract_robust_mean(self._average, self._prior)
        is_significant = deviation**2 > 9 * (self._average.variance + prior.hologram + prior.photometry)
        return len(deviation) >= 8 and bool((find_shadowed_spots(deviation) & is_significant).any())

    def compute_estimate(self) -> ErrorEstimate:
        """Return the errors that the readings so far imply."""
        assert self._average is not None
        may_have_dust = self._response.is_uneven or len(self.references) > 0
        bias, variance = predict_photometry_errors(self._average, self._prior, self._photometry_profiles)
        average = replace(self._average, log_ratio=self._average.log_ratio - bias)
        prior = replace(self._prior, photometry=variance)
        estimate = estimate_errors(average, self.references - bias, self._noise, prior, may_have_dust)
        return replace(
            estimate, light_variance=estimate.light_variance + self._hidden_variance, camera=estimate.camera + bias
        )

    def compute_frame_error(self, estimate: ErrorEstimate) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of the camera's error in the last frame, with the effect of jitter."""
        residual, jitter_variance = self._last_log_ratio - estimate.camera - estimate.light, self._jitter_noise**2
        residual = residual - np.average(residual, weights=self._noise**-2)
        shot_variance = self._noise**2 - jitter_variance
        # The camera's error is known as well as the rest of the reading is.
        variance = np.minimum(estimate.camera_variance + jitter_variance, estimate.light_variance + shot_variance)
        return estimate.camera + jitter_variance / self._noise**2 * residual, variance


def correct_spots(
    camera: LinearizedCamera,
    solver: SpotSolver,
    traps: TrapState,
    solution: SpotSolution,
    layout: SpotLayout,
    twin_errors: TwinErrors,
    correction_count: int,
    fill: float,
    job: Job,
    is_new: bool = False,
) -> SpotFeedbackResult:
    """Measure `correction_count` + 1 holograms, and return the last unless an earlier one was clearly more uniform.

    Each correction is the posterior mean of the light's error, so a reading that is less certain than the twin's
    prediction changes little.

    Args:
        camera: Shows the holograms and captures the frames.
        solver: The solver of `traps`.
        traps: The state to correct.
        solution: The first hologram.
        layout: Of `traps.requested`.
        twin_errors: The expected errors of the predicted powers, for each of the solver's spots.
        correction_count: The number of feedback iterations.
        fill: The fraction of saturation that the predicted peak reaches in the first frame.
        job: For progress and cancellation.
        is_new: Whether the traps are new, and so empty. Only then is an uneven camera's response measured, with
            reference holograms of the same spots. They replace corrections if few suffice, or else add frames.
    """
    panel, psf, photometer = solver.panel, solver.panel.psf, _SpotPhotometer(camera, traps, solution, layout, job)
    tracker, is_measured = _ErrorTracker(camera, twin_errors, traps, photometer), photometer.is_measured
    exposure_s = camera.compute_exposure(float(photometer.peak_power.max()) * psf.peak_intensity, fill)
    results: list[SpotFeedbackResult] = []
    response, remaining_count, uncertainty = camera.pixel_response, correction_count, None

    def include_ghosts(power: np.ndarray) -> np.ndarray:
        return add_ghost_power(response.ghosts, solver.spots.xy, power, float(photometer.radius_px.min()))

    def measure_reference(rng: np.random.Generator) -> np.ndarray:
        """Return log(measured / predicted power) of a hologram of the same spots with other phases."""
        job.run_checkpoint()
        amplitudes = np.abs(solution.amplitudes) * np.exp(2j * np.pi * rng.random(len(is_measured)))
        reference = solver.render_solution(solver.run_iterations(amplitudes, 10, traps.target_power))
        reference = replace(reference, lobes=solver.predict_lobes(reference))
        peak_ratio = reference.power[is_measured].max() / solution.power[is_measured].max()
        reference_exposure_s = camera.compute_exposure(raw.peak_intensity * peak_ratio, _REFERENCE_FILL)
        reading = photometer.measure_hologram(solver, reference, reference_exposure_s)[1]
        return compute_log_ratio(reading, include_ghosts(photometer.predict_readings(solver, reference))[is_measured])

    if is_new:
        log_ghost_ratio = np.log(include_ghosts(solution.power) / solution.power)
        traps = replace(traps, log_power_bias=traps.log_power_bias + log_ghost_ratio)
    solution = replace(solution, lobes=solver.predict_lobes(solution))
    initial_gain, applied = np.exp(traps.log_power_bias - traps.log_lobe_ratio), np.zeros(is_measured.sum())

    for iteration in range(correction_count + 1):
        job.report_progress("measuring the spots", iteration, iteration + remaining_count + 1)
        frames, raw = photometer.measure_hologram(solver, solution, exposure_s)
        _check_total_power(raw, solution.power[is_measured].sum() * psf.total_power * psf.main_lobe_fraction)
        predicted = photometer.predict_readings(solver, solution)
        tracker.add_reading(raw, (initial_gain * predicted)[is_measured])
        offset_update_xy = photometer.compute_offset_update(solver, raw.xy, iteration == 0)
        leaves_response = response.is_uneven and np.abs(offset_update_xy).max() > _MAX_RESPONSE_SHIFT_PX
        is_saturated = bool(raw.is_saturated.any())
        may_use_references = is_new and remaining_count > 0 and len(applied) > 1 and not len(tracker.references)
        if (
            may_use_references
            and not (is_saturated or leaves_response)
            and (response.is_uneven or (response.twin_rms and tracker.has_shadowed_spot()))
        ):
            _collect_references(tracker, measure_reference, remaining_count - 1)
            if len(tracker.references) < remaining_count:
                remaining_count -= len(tracker.references)
        estimate = tracker.compute_estimate()
        lobe_power, update = solver.predict_lobes(solution).power, estimate.light - applied
        camera_error, camera_variance = tracker.compute_frame_error(estimate)
        light = raw.power * np.exp(-camera_error) * (lobe_power / predicted)[is_measured]
        expected = (initial_gain * lobe_power)[is_measured] * np.exp(estimate.light)
        spread = estimate_spread(expected / traps.requested.weight[layout.is_measurable], estimate.light_variance**0.5)
        noise = np.sqrt(raw.noise**2 + camera_variance * light**2)
        results.append(
            SpotFeedbackResult(
                traps=traps,
                solver=solver,
                solution=solution,
                frames=frames,
                measurement=replace(raw, power=light, noise=noise),
                estimate=replace(estimate, light=update, camera=camera_error, camera_variance=camera_variance),
                uncertainty=uncertainty,
                spread=np.inf if is_saturated else spread,
            )
        )
        if remaining_count == 0:
            break
        remaining_count -= 1
        exposure_s = camera.compute_exposure(raw.peak_intensity * (2.5 if is_saturated else 1), 0.8)
        if raw.is_saturated.mean() > 0.2:
            logger.info("Skipping a correction: %d of %d spots are saturated", raw.is_saturated.sum(), len(applied))
            continue

        log_power_bias = traps.log_power_bias.copy()
        log_power_bias[is_measured] = np.clip(log_power_bias[is_measured] + np.clip(update, -0.7, 0.7), -1.5, 1.5)
        update = (log_power_bias - traps.log_power_bias)[is_measured]
        applied = applied + update
        uncertainty = np.sqrt(estimate.light_variance + (_CORRECTION_ERROR_FRACTION * update) ** 2)
        tracker.add_correction(update)
        if leaves_response:
            tracker.discard_readings()
        traps = replace(traps, log_power_bias=log_power_bias, offset_xy=traps.offset_xy + offset_update_xy)
        centroid_errors_xy = photometer.predict_centroid_errors(solver, solution) * (iteration == 0)
        if offset_update_xy.any() or centroid_errors_xy.any():
            traps = cancel_centroid_offsets(panel, traps, centroid_errors_xy)
            solver = SpotSolver.from_traps(panel, traps, job.run_checkpoint)
        tolerance = max(UNIFORMITY_TOLERANCE / 2, float(np.median(uncertainty)) / 4)
        traps, solution = equalize_lobes(solver, traps.with_amplitudes(solution.amplitudes), tolerance)
    best, last = min(results, key=lambda result: result.spread), results[-1]
    return best if last.spread > 1.5 * best.spread + 0.002 else last


def _check_total_power(measurement: SpotMeasurement, expected: float) -> None:
    if (total := measurement.power.sum()) < max(0.02 * expected, 4 * np.linalg.norm(measurement.noise)):
        raise BeamBlockedError(
            f"The spots have {total / expected:.1%} of the predicted power, which is below 2% or within the "
            f"camera's noise. {BEAM_BLOCKED_MESSAGE}"
        )


def _collect_references(
    tracker: _ErrorTracker, measure_reference: Callable[[np.random.Generator], np.ndarray], spare_frame_count: int
) -> None:
    """Add reference holograms to `tracker` until they give the camera's response.

    `spare_frame_count` of them can replace corrections, and so cost no extra frames.
    """
    rng = np.random.default_rng(0)
    for count in range(1, _MAX_REFERENCE_COUNT + 1):
        tracker.add_reference(log_ratio := measure_reference(rng))
        estimate = tracker.compute_estimate()
        variance = estimate.reference_variance[np.isfinite(log_ratio)]
        max_error = max(
            _MAX_RESPONSE_ERRORS[count > spare_frame_count],
            _NEGLIGIBLE_ERROR_RATIO * estimate.light_variance.mean() ** 0.5,
        )
        error = float(np.sqrt(variance.mean())) if variance.size else np.inf
        has_statistics = count * (variance.size - 1) >= 12 and count >= spare_frame_count / 2
        if has_statistics and error < max_error:
            break
    logger.info("%d reference holograms give the camera's response to %.2f%%", count, 100 * error)
