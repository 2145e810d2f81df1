"""From a target in any window of the sensor to a phase for every pixel: `free`, and its two baselines."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from holo_lab.app.holograms.assessment import assess_result
from holo_lab.app.holograms.pipeline import TargetSource
from holo_lab.app.holograms.request import HologramRequest
from holo_lab.app.holograms.results import ImageResult
from holo_lab.app.io.targets import read_targets
from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.calibration.whole_panel.linearized_camera import (
    LinearizedCamera,
    counts_to_intensity,
    intensity_to_counts,
)
from holo_lab.calibration.whole_panel.shape_feedback import correct_shape
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.records import Readout, Roi
from holo_lab.models.aperture.feasibility import (
    BRIGHTNESS_CAUSES,
    InfeasibilityCause,
    InfeasibilityReport,
    create_miss_report,
)
from holo_lab.models.aperture.solver import Target
from holo_lab.models.numerics.metrics import compute_intensity_error, compute_nrmse, fit_brightness_scale
from holo_lab.models.numerics.resolution import MAX_FEASIBLE_NRMSE, TargetCriterion
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.shaping.baselines import solve_by_projection
from holo_lab.models.whole_panel.shaping.propagator import WindowPropagator, compute_spot_fwhm
from holo_lab.models.whole_panel.shaping.solver import BeamShapingSolver, ShapingState
from holo_lab.models.whole_panel.twin import NYQUIST_CYCLES

_MIN_WINDOW_PX = 8
_MAX_ATTENUATION = 30
_NRMSE_PER_LOBE_OF_POSITION_ERROR = 0.5
_MIN_MODEL_NRMSE = 0.01
"""Fine errors of the beam and the wavefront change a shape by about this much, and move no spot."""
MAX_BLOCKED_FRACTION = 0.01
"""Of a target's power, outside the usable field."""
_SATURATED_NOTE = "The camera was saturated, so nothing is measured. Allow feedback, which adjusts the exposure."
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, repr=False)
class BeamShapingResult(ImageResult):
    """The result of a beam shaping method. Its images are in counts at the calibration's exposure.

    Attributes:
        efficiency: The predicted fraction of the modulated beam that is in the window.
    """

    efficiency: float

    def to_metrics_dict(self) -> dict[str, Any]:
        """Return the metrics under their JSON keys."""
        return super().to_metrics_dict() | {"window": self.window, "efficiency": self.efficiency}


def validate_window(context: WholePanelContext, window: Roi) -> None:
    """Raise `InputError` unless `window` is on the sensor, within the panel's reach, and large enough."""
    shape, twin = context.sensor_shape or (0, 0), context.panel.twin
    if not window.is_within(shape) or min(window.shape) < _MIN_WINDOW_PX:
        raise InputError(
            f"The window {tuple(window)} must lie on the sensor of {shape[1]}x{shape[0]} px, and be at least "
            f"{_MIN_WINDOW_PX} px on each side. Give x, y, width and height."
        )
    corners_xy = window.centre_xy + np.array([[-1, -1], [1, -1], [-1, 1], [1, 1]]) * window[2:] / 2
    frequencies = twin.field.sensor_xy_to_frequency(corners_xy)
    if np.abs(frequencies).max() >= NYQUIST_CYCLES:
        x, y = twin.field.zero_order_xy
        raise InputError(
            f"The window {tuple(window)} is beyond the panel's reach. "
            f"Move it towards the zero order at ({x:.0f}, {y:.0f})."
        )


def contains_zero_order(panel: SlmForwardModel, window: Roi) -> bool:
    """Return whether the zero order's main lobe overlaps `window`, and no stop blocks it."""
    field = panel.twin.field
    is_near = (np.abs(field.zero_order_xy - window.centre_xy) < np.array(window[2:]) / 2 + panel.psf.radius_px).all()
    return bool(is_near and field.contains_points(field.zero_order_xy))


def read_window_targets(source: TargetSource, window: Roi, request: HologramRequest) -> tuple[int, Iterator[Target]]:
    """Validate every target in `source`, and return (target count, targets in the shape of `window`).

    Each is scaled to fill the window with its aspect ratio kept.
    """
    targets = read_targets(source, window.width, request.brightness, request.shape_only, request.invert)
    shape = np.array(targets.images.shape[1:])
    targets = replace(targets, roi_px=max(1, round(shape.max() * np.min(window.shape / shape))))
    for _ in targets:  # iteration validates each target
        pass

    def crop_to_window(target: Target) -> Target:
        padded = np.pad(target.image, [(size, size) for size in window.shape])
        top, left = (size + (targets.roi_px - size) // 2 for size in window.shape)
        return replace(target, image=padded[top : top + window.height, left : left + window.width])

    return len(targets), map(crop_to_window, targets)


def describe_shape_error(shape_error: float) -> str:
    """Return the message for a target that the twin's `shape_error` puts out of reach."""
    return (
        f"The twin meets the target, but it missed a held-out shape by an NRMSE of {shape_error:.2f} when it was "
        "calibrated. Add feedback, or calibrate again."
    )


def _diagnose_model_error(
    criterion: TargetCriterion, predicted: np.ndarray, shape_error: float
) -> InfeasibilityReport | None:
    """Return a report if `predicted`, in counts, misses the target once the twin's `shape_error` is added."""
    if not shape_error or np.hypot(criterion.compute_resolved_nrmse(predicted), shape_error) <= MAX_FEASIBLE_NRMSE:
        return None
    report = create_miss_report(InfeasibilityCause.MODEL_ERROR, "The twin", criterion, predicted)
    return replace(report, message=describe_shape_error(shape_error))


@dataclass(frozen=True, kw_only=True)
class _Solution:
    """A hologram before any feedback. The arrays are intensities, and `max_scale` × the target is the brightest."""

    state: ShapingState
    steps: ArrayOrTensor
    target_intensity: np.ndarray
    grid_target: np.ndarray
    intensity: np.ndarray
    max_scale: float


class BeamShaper:
    """Computes holograms for targets in one `window`, at the drift and power that `bench` has now.

    With no `bench`, nothing is measured.
    """

    def __init__(
        self, context: WholePanelContext, readout: Readout, window: Roi, bench: DriftCompensatedBench | None, job: Job
    ) -> None:
        self._context, self._window, self._bench, self._job = context, window, bench, job
        self._full_scale = readout.full_scale
        panel = SlmForwardModel(context.panel.twin.apply_drift(bench.drift_xy)) if bench else context.panel
        self._propagator = WindowPropagator(panel, window, context.blur_px)
        self._solver = BeamShapingSolver(self._propagator, job.run_checkpoint)
        self._fwhm_xy = compute_spot_fwhm(panel.twin, context.blur_px)
        usable_field = panel.twin.field.usable_field
        self._usable_mask = usable_field.compute_window_mask(window) if usable_field else np.ones(window.shape, bool)
        self._followed_state: ShapingState | None = None
        self._exposure_s = readout.exposure_s * (bench.relative_power if bench else 1.0)

    def compute_hologram(self, target: Target, request: HologramRequest) -> BeamShapingResult:
        """Return the result for `target`, whose image has the window's shape."""
        propagator, solver, context, method = self._propagator, self._solver, self._context, request.method.name
        solution = self._solve_target(target, method, request.seed, request.nudge)
        state, steps, grid_target = solution.state, solution.steps, solution.grid_target
        target_intensity, expected_intensity = solution.target_intensity, solution.intensity

        def refine_hologram(error: np.ndarray) -> ArrayOrTensor:
            nonlocal state
            state = solver.refine_state(grid_target, state, error)
            return state.steps

        measurement, measured, relative_noise_energy, notes = None, None, 0.0, context.notes
        is_blocked = self._compute_blocked_fraction(target.image) > MAX_BLOCKED_FRACTION
        if not (is_blocked or self._usable_mask.all()):
            notes += (f"The window {tuple(self._window)} extends outside the usable field, where the target is dark.",)
        if self._bench and request.measure and not is_blocked:
            camera = LinearizedCamera(self._bench, context.camera, context.pixel_response)
            measurement = correct_shape(
                camera,
                propagator,
                steps,
                target_intensity,
                target.shape_only,
                request.feedback,
                refine_hologram,
                self._job,
            )
            if not measurement:
                _logger.warning(_SATURATED_NOTE)
                notes += (_SATURATED_NOTE,)
        if measurement:
            steps, expected_intensity = measurement.steps, measurement.expected_intensity
            measured = self._convert_to_counts(measurement.intensity)
            relative_noise_energy = measurement.noise_energy / float(np.sum(target_intensity**2))
        target_counts, predicted = target.image, self._convert_to_counts(expected_intensity * self._usable_mask)
        if target.shape_only:
            scale = fit_brightness_scale(measurement.intensity if measurement else solution.intensity, target_intensity)
            target_counts = self._convert_to_counts(target_intensity * scale)
        criterion = self._create_criterion(target_counts, target.shape_only)
        shortfall = self._diagnose_shortfall(solution, criterion, predicted, request)
        noise_energy = relative_noise_energy * float(np.sum(target_counts**2))
        # Feedback measures the twin's error, and `predicted` then includes it.
        record = None if measurement and request.feedback else context.panel_calibration
        shape_error = (record and record.shape_error) or 0.0
        error_energy = noise_energy + self._estimate_bench_error_energy(predicted, target.shape_only, shape_error)
        noise_energy += self._estimate_bench_error_energy(predicted, target.shape_only, 0.0)
        if not (shortfall or (measured is not None and criterion.is_met_by(measured, noise_energy))):
            shortfall = _diagnose_model_error(criterion, predicted, shape_error)
        # A shape's scale follows the measurement, whose brightness is no part of the predicted error.
        expected_target = Target(target_counts, target.shape_only).match_brightness(predicted)
        predicted_nrmse = float(
            np.sqrt(compute_nrmse(predicted, expected_target) ** 2 + error_energy / np.sum(target_counts**2))
        )
        result = BeamShapingResult(
            method=method,
            levels=context.encode_levels(steps),
            panel_bits=context.panel.bits,
            window=self._window,
            target=target_counts,
            predicted=predicted,
            measured=measured,
            reachable=shortfall is None,
            shortfall=shortfall,
            predicted_nrmse=predicted_nrmse if context.panel_calibration else None,
            measured_nrmse=None if measured is None else float(compute_nrmse(measured, target_counts)),
            measured_e_i=None
            if measured is None
            else float(compute_intensity_error(measured, target_counts, self._full_scale)),
            efficiency=float(solution.intensity[self._usable_mask].sum() / propagator.panel.psf.total_power),
            notes=notes,
        )
        return assess_result(result, criterion, noise_energy)

    def _solve_target(self, target: Target, method: str, seed: int, nudge: bool = False) -> _Solution:
        propagator, solver = self._propagator, self._solver
        # The solver works on intensity, whereas counts include the camera's gamma.
        counts = target.image / target.image.max() * 0.6 * self._full_scale if target.shape_only else target.image
        target_intensity = counts_to_intensity(self._context.camera, self._full_scale, counts) / self._exposure_s
        grid_target = propagator.resample_from_window(target_intensity)
        if grid_target.max() <= 0:
            raise InputError("The target has no bright part as wide as a spot. Enlarge its features.")
        if nudge:
            state = self._followed_state = solver.follow_target(grid_target, self._followed_state)
            intensity = solver.predict_intensity(state)
            scale = fit_brightness_scale(intensity, target_intensity)
            return _Solution(
                state=state,
                steps=state.steps,
                target_intensity=target_intensity * scale,
                grid_target=grid_target * scale,
                intensity=intensity,
                max_scale=1.0,
            )
        state, max_scale = solver.solve_brightest(grid_target)
        if target.shape_only:
            target_intensity, grid_target, max_scale = target_intensity * max_scale, grid_target * max_scale, 1.0
        if method == "free":
            state = solver.solve_target(grid_target, state, max_scale)
            steps = state.steps
        else:
            steps = solve_by_projection(propagator, grid_target, method, seed, self._job.run_checkpoint)
        return _Solution(
            state=state,
            steps=steps,
            target_intensity=target_intensity,
            grid_target=grid_target,
            intensity=propagator.predict_intensity(steps),
            max_scale=max_scale,
        )

    def _estimate_bench_error_energy(self, predicted: np.ndarray, shape_only: bool, shape_error: float) -> float:
        """Return the expected sum of squared differences between `predicted` and a frame without pixel noise.

        `shape_error` is the twin's NRMSE on a held-out shape, which includes the jitter.
        """
        context = self._context
        record, twin = context.panel_calibration, context.calibration and context.calibration.twin
        jitter_px, power_noise = (twin.jitter_px, twin.power_noise) if twin else (0.0, 0.0)
        # The held-out spots' displacement, in diffraction limits, is a measure of the twin's remaining phase error.
        position_error_px = (record and record.position_error_px) or 0.0
        relative_variance = (_NRMSE_PER_LOBE_OF_POSITION_ERROR * position_error_px / context.panel.psf.lobe_px) ** 2
        relative_variance = max(relative_variance, _MIN_MODEL_NRMSE**2)
        # Jitter and power noise enter twice: in the frame that measured the drift, and in this one.
        gradient_energy = sum(np.sum(np.diff(predicted, axis=axis) ** 2) for axis in (0, 1))
        energy = np.sum(predicted**2)
        error_energy = max(relative_variance * energy + 2 * jitter_px**2 * gradient_energy, shape_error**2 * energy)
        if not shape_only:
            error_energy += (2 * power_noise**2 + ((record and record.power_error) or 0.0) ** 2) * energy
        return float(error_energy)

    def _create_criterion(self, target_counts: np.ndarray, shape_only: bool) -> TargetCriterion:
        camera = self._context.camera
        noise_energy = camera.compute_noise_energy(target_counts) if camera else 0.0
        return TargetCriterion(target_counts, self._fwhm_xy, noise_energy, shape_only)

    def _compute_blocked_fraction(self, image: np.ndarray) -> float:
        """Return the fraction of the power of `image` that is outside the usable field."""
        return float(image[~self._usable_mask].sum() / np.abs(image).sum())

    def _convert_to_counts(self, intensity: np.ndarray) -> np.ndarray:
        return intensity_to_counts(self._context.camera, self._full_scale, intensity * self._exposure_s)

    def _diagnose_shortfall(
        self, solution: _Solution, criterion: TargetCriterion, predicted: np.ndarray, request: HologramRequest
    ) -> InfeasibilityReport | None:
        """Return why the image `predicted`, in counts, misses the target of `criterion`, or None if it meets it."""
        window, panel, max_scale, target = self._window, self._propagator.panel, solution.max_scale, criterion.target
        causes, method = {}, request.method.name
        nrmse, peak_scale = float(compute_nrmse(predicted, target)), min(max_scale, 1.0)
        if (blocked_fraction := self._compute_blocked_fraction(target)) > MAX_BLOCKED_FRACTION:
            causes[InfeasibilityCause.OUT_OF_AREA] = (
                f"the window {tuple(window)} puts {blocked_fraction:.0%} of its light outside the usable field"
            )
        elif contains_zero_order(panel, window):
            x, y = panel.twin.field.zero_order_xy
            causes[InfeasibilityCause.OUT_OF_AREA] = f"the zero order, at ({x:.0f}, {y:.0f}), lies in the window"
        if blocked_fraction <= MAX_BLOCKED_FRACTION and not criterion.is_met_by(predicted):
            if max_scale < 0.85:
                causes[InfeasibilityCause.TOO_BRIGHT] = (
                    f"it needs {1 / max_scale:.1f} times the light that the panel gives this shape"
                )
            if criterion.is_too_fine:
                causes[InfeasibilityCause.TOO_FINE] = (
                    f"its NRMSE is {nrmse:.0%}, and no line or gap can be narrower than {self._fwhm_xy.max():.1f} px"
                )
            elif (method != "free" or request.nudge) and not causes:
                subject = f"The target is not met: this hologram of {method}"
                return create_miss_report(InfeasibilityCause.METHOD_ERROR, subject, criterion, predicted)
            elif max_scale > _MAX_ATTENUATION:
                peak_scale = max_scale / 4
                causes[InfeasibilityCause.TOO_DIM] = (
                    f"its NRMSE is {nrmse:.0%}, as the beam cannot be attenuated {max_scale:.0f} times so precisely"
                )
            elif not causes:
                causes[InfeasibilityCause.UNREACHABLE_SHAPE] = (
                    f"the best hologram found has an NRMSE of {nrmse:.0%}, with spots of {self._fwhm_xy.max():.1f} px"
                )
        if not causes:
            return None
        offered = self._convert_to_counts(solution.target_intensity * peak_scale) if peak_scale != 1 else target
        message = f"Out of reach: {'; and '.join(causes.values())}."
        offered_nrmse = float(compute_nrmse(predicted, target * fit_brightness_scale(predicted, target)))
        is_peak_achievable = False
        if causes.keys() <= BRIGHTNESS_CAUSES and method == "free":
            image = self._convert_to_counts(self._solve_target(Target(offered), method, request.seed).intensity)
            offered_nrmse = float(compute_nrmse(image, offered))
            if is_peak_achievable := self._create_criterion(offered, shape_only=False).is_met_by(image):
                message += f" The same shape is achievable with a peak of {offered.max():.4g} counts."
        return InfeasibilityReport(
            causes=tuple(causes),
            message=message,
            light_wanted=1 / max_scale,
            offered_peak=float(offered.max()),
            offered_nrmse=offered_nrmse,
            is_peak_achievable=is_peak_achievable,
            too_fine=criterion.out_of_band_fraction,
        )
