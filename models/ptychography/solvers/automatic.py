"""The default solver, for one square field. It has no settings, and chooses by overlap and misfit."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.ptychography.blur import IncoherentBlur
from holo_lab.models.ptychography.forward_model import MicroscopeModel, crop_or_pad_centred, to_spectrum
from holo_lab.models.ptychography.geometry import BRIGHT_FIELD_MAX_RADII, LedArrayPose, ScanGeometry
from holo_lab.models.ptychography.solvers.boundary_models import (
    PeriodicMicroscope,
    has_periodic_edges,
    select_boundary_model,
    to_adjustable_microscope,
)
from holo_lab.models.ptychography.solvers.holdout import HoldoutScore, select_holdout_frames
from holo_lab.models.ptychography.solvers.initialization import initialize_from_ray_optics
from holo_lab.models.ptychography.solvers.joint_fit import ObjectFit
from holo_lab.models.ptychography.solvers.loss import fit_gain_and_background, sum_squares_per_frame
from holo_lab.models.ptychography.solvers.object_fitter import (
    MIN_PRIOR_STRENGTH,
    SIGNIFICANT_LOSS_RATIO,
    TV_SMOOTHING,
    ObjectFitter,
    estimate_redundancy,
    predict_frames,
    transfer_optics,
)
from holo_lab.models.ptychography.solvers.parameters import FreeParameters, compute_typical_gain
from holo_lab.models.ptychography.solvers.stray_light import compute_stray_patterns, estimate_stray_light
from holo_lab.models.ptychography.solvers.total_variation import TotalVariationPrior
from holo_lab.models.ptychography.tiling import compute_quadratic_phase

_logger = logging.getLogger(__name__)
MIN_CALIBRATION_OVERLAP = 0.3
"""Below this overlap the object has more unknowns than the frames have measurements, so no calibration is possible."""
NO_FREE_PARAMETERS = FreeParameters()
LOW_ORDER_PARAMETERS = FreeParameters(phase_order=4, pose=True, gain=True)
_POLYNOMIAL_PARAMETERS = FreeParameters(phase_order=8, amplitude_order=4, pose=True, gain=True, background=True)
_DETECTOR_PARAMETERS = FreeParameters(gain=True, background=True, has_fitted_optics=True)
_NEGLIGIBLE_RESIDUAL = 0.01
"""Below this residual, neither calibration nor another initial estimate improves a fit."""
_TILE_PIXEL_BUDGET = 2e7
"""Iterations times the pixels in all frames of a tile."""
_HOLDOUT_STRIDE = 10
_MAX_CONVERGED_FRACTION = 0.2
"""If more of the left-out frames' contrast is unexplained, the fit may be in a local minimum."""
_MIN_REDUNDANT_OVERLAP = 0.55
"""From this overlap, local minima are rare and have a high error."""
_DISPLACED_LED_LOSS_RATIO, _BLUR_LOSS_RATIO = 0.92, 0.96
_NETWORK_MISFIT_RATIOS = 1.5, 2.4
"""Between these ratios of the network's residual to that of total variation, its weight falls from 1 to 0."""
_CALIBRATION_RADII = 2.0
"""The optics are calibrated on the frames within this many pupil radii of the axis."""
_ABANDON_LOSS_RATIO = 1.6
"""A candidate is abandoned if its squared error exceeds the best fit's by this factor."""

_get_total_error, _get_unexplained_fraction = attrgetter("total_error"), attrgetter("unexplained_fraction")


class FieldSolution(NamedTuple):
    """The outcome of `AutomaticSolver.solve_field`."""

    fit: ObjectFit
    is_calibrated: bool
    """Whether the frames needed a calibrated microscope instead of the nominal one."""
    holdout: HoldoutScore | None
    """None if the overlap is too low to predict a frame from the others."""


@dataclass(frozen=True)
class AutomaticSolver(ObjectFitter):
    """Fits the object, and calibrates the microscope where the frames require it."""

    estimate_object: Callable[[MicroscopeModel, np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
    """The network for low overlaps. It maps a spectrum that fits the frames to an amplitude and an unwrapped phase."""

    def solve_field(self, nominal: ScanGeometry, fitted: ScanGeometry, is_tile: bool = False) -> FieldSolution:
        """Fit all but a few frames, score the prediction of those, and then fit all frames.

        Args:
            nominal: The stated LED positions.
            fitted: The positions from the LED check, which initialize the calibration.
            is_tile: Whether the field is part of a larger one, and therefore not periodic.
        """
        frame_px, upsampling = self.measured.shape[-1], nominal.upsampling
        is_periodic = not is_tile and has_periodic_edges(self.measured)
        ideal = MicroscopeModel.create_ideal(fitted, frame_px, True, upsampling)
        if fitted.overlap < MIN_CALIBRATION_OVERLAP:
            microscope = PeriodicMicroscope.create_ideal(fitted, frame_px, False, upsampling) if is_periodic else ideal
            return FieldSolution(self.solve_with_priors(microscope), False, None)
        holdout = select_holdout_frames(fitted, _HOLDOUT_STRIDE)
        training = np.setdiff1d(ideal.frame_indices, holdout)
        nominal_model, nominal_fit = MicroscopeModel.create_ideal(nominal, frame_px, True), None
        if is_periodic:
            nominal_model, _ = select_boundary_model(nominal, self.measured, upsampling)
            nominal_fit = self.fit_nominal_microscope(nominal_model)
            if nominal_fit.get_residual(self.measured) <= _NEGLIGIBLE_RESIDUAL:
                return FieldSolution(
                    self._finish_nominal_fit(nominal_fit), False, self._score_optics(nominal_model, holdout)
                )
        fit = self.fit_bright_field(ideal.select_frames(training))
        if is_periodic:
            periodic = MicroscopeModel.create_ideal(fitted, frame_px, False, upsampling)
            periodic_fit = self.fit_bright_field(periodic.select_frames(training))
            if periodic_fit.total_error < 1.2 * fit.total_error:
                fit, ideal = periodic_fit, periodic
        is_nominal_adequate = is_periodic or self._is_nominal_adequate(fit, nominal_model)
        fit, free = self.calibrate_microscope(fit, ideal, holdout)
        score = self.score_left_out_frames(fit, ideal, holdout)
        calibrated = FieldSolution(self._finish_calibrated_fit(fit, ideal, free), True, score)
        is_redundant = fitted.overlap >= _MIN_REDUNDANT_OVERLAP
        is_converged = score.unexplained_fraction <= _MAX_CONVERGED_FRACTION * (1.5 if is_redundant else 1)
        if is_converged and not is_nominal_adequate:
            return calibrated
        error_limit = _ABANDON_LOSS_RATIO * calibrated.fit.total_error if is_converged or is_redundant else np.inf
        nominal_fit = nominal_fit or self.fit_nominal_microscope(nominal_model, error_limit)
        if nominal_fit.total_error > error_limit:
            return calibrated
        fit, is_calibrated = self._recalibrate_if_needed(nominal_fit)
        is_error_lower = fit.total_error < (1 if is_calibrated else 1.1) * calibrated.fit.total_error
        if is_converged:
            return FieldSolution(fit, is_calibrated, score) if is_error_lower else calibrated
        # At a low overlap a wrong fit can have the lower error, so left-out frames decide as well.
        other_score = self._score_optics(fit.microscope, holdout)
        if is_error_lower or other_score.unexplained_fraction < SIGNIFICANT_LOSS_RATIO * score.unexplained_fraction:
            return FieldSolution(fit, is_calibrated, min(score, other_score, key=_get_unexplained_fraction))
        return calibrated

    def _recalibrate_if_needed(self, nominal_fit: ObjectFit) -> tuple[ObjectFit, bool]:
        """Return the finished fit, and whether its optics are free. Unneeded free parameters only add variance."""
        adjustable = replace(nominal_fit, microscope=to_adjustable_microscope(nominal_fit.microscope))
        if adjustable.microscope.grid_px > adjustable.microscope.frame_px:
            adjustable = _move_tilt_to_pose(adjustable)
        recalibrated = self.run_iterations("calibrating", adjustable, _POLYNOMIAL_PARAMETERS, 25)
        if nominal_fit.total_error < _ABANDON_LOSS_RATIO * recalibrated.total_error:
            nominal_fit = self._finish_nominal_fit(nominal_fit)
            if nominal_fit.total_error < 1.1 * recalibrated.total_error:
                return nominal_fit, False
        return self.run_to_convergence(recalibrated, _POLYNOMIAL_PARAMETERS), True

    def _score_optics(self, microscope: MicroscopeModel, holdout: np.ndarray) -> HoldoutScore:
        """Fit a new object without the frames `holdout`, with the optics of `microscope`, and score its prediction."""
        training = microscope.select_frames(np.setdiff1d(microscope.frame_indices, holdout))
        score = self.score_left_out_frames(self._fit_by_projections(training, 20), microscope, holdout)
        if score.unexplained_fraction <= _MAX_CONVERGED_FRACTION:
            return score
        return self.score_left_out_frames(self.fit_nominal_microscope(training), microscope, holdout)

    def solve_adjacent_tile(
        self, microscope: MicroscopeModel, free: FreeParameters, expected_residual: float
    ) -> ObjectFit:
        """Fit a tile to about `expected_residual`, starting from a neighbouring tile's `microscope`.

        The optics in `free` are fitted to the bright-field frames, which are few and determine the low-order phase.
        """
        if microscope.scan.overlap < MIN_CALIBRATION_OVERLAP:
            return self.solve_with_priors(microscope)
        if microscope.stray_light.any():
            microscope = replace(microscope, stray_patterns=compute_stray_patterns(microscope.scan, self.measured))
            background, stray_light = estimate_stray_light(microscope, self.measured)
            background = np.where(stray_light.any(axis=1), background, microscope.background)
            microscope = microscope.with_detector(microscope.gain, background, stray_light)
        # The phase's lowest frequencies converge last, so a tile whose iterations are cheap gets more of them.
        extra_count = min(40, int(_TILE_PIXEL_BUDGET // self.measured.size))
        bright_count, full_count, extra_count = (10, 4, extra_count) if extra_count >= 10 else (6, 3, 0)
        inner = _select_inner_frames(microscope, BRIGHT_FIELD_MAX_RADII)
        measured = self.get_measured(inner)
        spectrum = self.create_initial_spectrum(inner)
        fit = self.project_frames(inner, spectrum, np.argsort(inner.scan.off_axis_radii), (0.7, 0.5))
        fit = self.run_iterations("tile", fit, replace(free, background=False), bright_count)
        microscope = transfer_optics(fit.microscope, microscope)
        spectrum = crop_or_pad_centred(fit.spectrum, microscope.object_px)
        fit = self.project_frames(
            microscope, spectrum, np.argsort(microscope.scan.off_axis_radii)[len(measured) :], (0.5,)
        )
        fit = self.run_iterations(
            "tile", fit, FreeParameters(background=free.background, has_fitted_optics=free.includes_optics), full_count
        )
        if extra_count:
            fit = self.run_iterations("tile", fit, free, extra_count)
        if fit.get_residual(self.measured) > 1.5 * expected_residual:
            fit = self.run_to_convergence(fit, free)
        return fit

    def calibrate_microscope(
        self, fit: ObjectFit, full_model: MicroscopeModel, holdout: np.ndarray
    ) -> tuple[ObjectFit, FreeParameters]:
        """Extend a bright-field `fit` to all frames but `holdout`. Return it and the parameters that it needs.

        Frames are added from the axis outwards, so that each ring starts from a nearly calibrated model.
        """
        microscope = full_model.select_frames(np.setdiff1d(full_model.frame_indices, holdout))
        free = replace(_POLYNOMIAL_PARAMETERS, background=False)
        displaced_fit = self.run_iterations("bright field", fit, replace(free, led_positions=True), 15)
        fit = self.run_iterations("bright field", fit, free, 15)
        # Any model gains from moving an LED on the pupil's edge, so the median frame decides.
        if np.median(displaced_fit.frame_errors / (fit.frame_errors + 1e-20)) < _DISPLACED_LED_LOSS_RATIO:
            fit, free = displaced_fit, replace(free, led_positions=True)
        free = replace(free, background=True)
        fit = self.run_iterations("dark field", self.add_frames(fit, microscope, _CALIBRATION_RADII), free, 15)
        fit = self._fit_blur(fit, full_model, holdout, free)
        per_pixel_fit = self.run_iterations("calibrating", fit, replace(free, pupil_pixels=True), 10)
        if per_pixel_fit.total_error < SIGNIFICANT_LOSS_RATIO * fit.total_error:
            fit, free = per_pixel_fit, replace(free, pupil_pixels=True)
        if (extended := self.add_frames(fit, microscope, np.inf)) is not fit:
            fit = self.run_iterations("dark field", extended, _DETECTOR_PARAMETERS, 4)
        return fit, free

    def _fit_blur(
        self, fit: ObjectFit, full_model: MicroscopeModel, holdout: np.ndarray, free: FreeParameters
    ) -> ObjectFit:
        """Return `fit` with incoherent blur if that predicts the left-out frames better, and else unchanged."""
        scan, grid_px = transfer_optics(fit.microscope, full_model).scan, fit.microscope.grid_px
        holdout = holdout[scan.off_axis_radii[holdout] <= _CALIBRATION_RADII]
        if not len(holdout):
            return fit
        trial = replace(fit, microscope=replace(fit.microscope, blur=IncoherentBlur.create_trial(scan, grid_px)))
        trial = self.run_iterations("calibrating", trial, replace(free, blur=True), 10)
        blur = trial.microscope.blur.drop_negligible_terms(scan.pupil_radius, grid_px)
        trial, measured = replace(trial, microscope=replace(trial.microscope, blur=blur)), self.measured[holdout]
        errors, trial_errors = (
            sum_squares_per_frame(fit_gain_and_background(predict_frames(f, full_model, holdout), measured) - measured)
            for f in (fit, trial)
        )
        ratio = float(np.exp(np.mean(np.log((trial_errors + 1e-20) / (errors + 1e-20)))))
        _logger.info("%s changes the squared error of left-out frames by a factor of %.2f.", blur, ratio)
        return trial if ratio < _BLUR_LOSS_RATIO else fit

    def fit_bright_field(
        self, microscope: MicroscopeModel, free: FreeParameters = LOW_ORDER_PARAMETERS, iteration_count: int = 25
    ) -> ObjectFit:
        """Fit the bright-field frames alone."""
        inner = _select_inner_frames(microscope, BRIGHT_FIELD_MAX_RADII)
        spectrum, radii = self.create_initial_spectrum(inner), inner.scan.off_axis_radii
        fit = self.project_frames(inner, spectrum, np.argsort(radii)[: np.count_nonzero(radii < 0.9)], (0.5,))
        return self.run_iterations("bright field", fit, free, iteration_count, prior_strength=0.005)

    def add_frames(self, fit: ObjectFit, full_model: MicroscopeModel, max_radii: float) -> ObjectFit:
        """Return `fit`, extended to the frames of `full_model` within `max_radii` pupil radii of the axis."""
        previous, extended = fit.microscope, _select_inner_frames(full_model, max_radii)
        measured, is_fitted = self.get_measured(extended), np.isin(extended.frame_indices, previous.frame_indices)
        if is_fitted.all():
            return fit
        patterns = compute_stray_patterns(previous.scan, self.get_measured(previous))
        stray_light = np.zeros((len(measured), len(patterns)), np.float32)
        microscope = replace(transfer_optics(previous, extended), stray_patterns=patterns, stray_light=stray_light)
        spectrum, radii = crop_or_pad_centred(fit.spectrum, extended.object_px), microscope.scan.off_axis_radii
        order = np.array([index for index in np.argsort(radii) if not is_fitted[index]])
        background, stray_light = estimate_stray_light(microscope, measured)
        is_bright, previous_radii = radii <= BRIGHT_FIELD_MAX_RADII, previous.scan.off_axis_radii
        gain = np.where(is_bright, *compute_typical_gain(previous)[[previous_radii.argmin(), previous_radii.argmax()]])
        background[is_bright] = np.median(previous.background[previous_radii <= np.median(previous_radii)])
        nearest = np.sort([index for index in order[~is_bright[order]][:8] if radii[index] < 1.5])
        if len(nearest) and not previous.stray_light.any():  # the dark field may have a different exposure
            predicted = np.mean(microscope.select_frames(nearest).predict_amplitudes(spectrum) ** 2, axis=(1, 2))
            scattered = np.mean(measured[nearest] ** 2, axis=(1, 2)) - (background + stray_light.mean(axis=1))[nearest]
            gain[~is_bright] = np.clip(np.median(scattered / (predicted + 1e-12)), 1e-3, 1e3)
        gain[is_fitted], background[is_fitted] = previous.gain, previous.background
        if previous.stray_light.any():
            stray_light[is_fitted] = previous.stray_light
        microscope = microscope.with_detector(gain, background, stray_light)
        return self.project_frames(microscope, spectrum, order, (0.5,))

    def _is_nominal_adequate(self, bright_fit: ObjectFit, nominal_model: MicroscopeModel) -> bool:
        """Return whether `nominal_model` explains the frames of `bright_fit` nearly as well as its free optics do."""
        inner = nominal_model.select_frames(bright_fit.microscope.frame_indices)
        fit = self.fit_bright_field(replace(inner, upsampling=bright_fit.microscope.upsampling), NO_FREE_PARAMETERS, 12)
        return len(fit.frame_errors) == len(bright_fit.frame_errors) and fit.total_error < 1.2 * bright_fit.total_error

    def _finish_calibrated_fit(self, fit: ObjectFit, microscope: MicroscopeModel, free: FreeParameters) -> ObjectFit:
        """Extend `fit` to all frames of `microscope`.

        The outer frames are most of the cost, so they refine the optics only while the misfit is still falling.
        """
        previous_residual = fit.get_residual(self.measured)
        fit = self.run_iterations("finishing", self.add_frames(fit, microscope, np.inf), _DETECTOR_PARAMETERS, 8)
        has_many_outer_frames = np.mean(fit.microscope.scan.off_axis_radii > 2) > 0.5
        if has_many_outer_frames and 0.85 * previous_residual < fit.get_residual(self.measured):
            return fit
        return self.run_to_convergence(fit, free)

    def _finish_nominal_fit(self, fit: ObjectFit) -> ObjectFit:
        for strength in (0.02, 0.004, 0.001):  # the first is strong enough to annihilate pairs of vortices
            fit = self._run_nominal_stage(fit, strength, 40)
        if fit.get_residual(self.measured) <= _NEGLIGIBLE_RESIDUAL:
            return self._run_nominal_stage(fit, MIN_PRIOR_STRENGTH, 40)
        return self.run_to_convergence(fit, NO_FREE_PARAMETERS)

    def fit_nominal_microscope(self, microscope: MicroscopeModel, error_limit: float = np.inf) -> ObjectFit:
        """Fit the object alone under a prior of decreasing strength. Return early above `error_limit`."""
        fit = self._fit_by_projections(microscope, 60)
        if fit.total_error > error_limit:
            return fit
        fit = self._run_nominal_stage(fit, 0.003, 30)
        if fit.get_residual(self.measured) <= _NEGLIGIBLE_RESIDUAL:
            return fit
        # Projections leave vortices in a steep phase. None can form in the unwrapped ray-optics estimate.
        unwrapped_fit = self._create_ray_optics_fit(microscope)
        for strength in (0.05, 0.015, 0.003):
            unwrapped_fit = self._run_nominal_stage(unwrapped_fit, strength, 30, wrap_phase=False)
        return self._run_nominal_stage(min(fit, unwrapped_fit, key=_get_total_error), 0.006, 30)

    def _fit_by_projections(self, microscope: MicroscopeModel, max_pass_count: int) -> ObjectFit:
        pass_count = int(np.clip(3e7 // self.get_measured(microscope).size, 5, max_pass_count))
        order = np.argsort(microscope.scan.off_axis_radii, kind="stable")
        fit = self.project_frames(microscope, self.create_initial_spectrum(microscope), order, (1.0,) * pass_count)
        return self._run_nominal_stage(fit, 0.003, 15)

    def _run_nominal_stage(
        self, fit: ObjectFit, strength: float, iteration_count: int, wrap_phase: bool = True
    ) -> ObjectFit:
        strength *= estimate_redundancy(fit.microscope)
        return self.run_iterations("nominal model", fit, NO_FREE_PARAMETERS, iteration_count, strength, wrap_phase)

    def solve_with_priors(self, microscope: MicroscopeModel) -> ObjectFit:
        """Fit low-overlap frames with total variation and with the bundled network, and average them by misfit."""
        smooth = self._fit_with_strong_prior(microscope)
        if not self.estimate_object:
            return smooth
        exact = self.project_frames(
            microscope, smooth.spectrum, np.argsort(microscope.scan.off_axis_radii), (1.0,) * 20
        )
        amplitude, phase = self.estimate_object(microscope, exact.spectrum)
        learned = ObjectFit.from_spectrum(microscope, to_spectrum(amplitude * compute_phasor(phase)), self.measured)
        misfit_ratio = np.sqrt(learned.total_error / (smooth.total_error + 1e-20))
        weight = float(np.interp(misfit_ratio, _NETWORK_MISFIT_RATIOS, (1, 0)))
        _logger.info("The network's misfit is %.2f times the other's, so its weight is %.2f.", misfit_ratio, weight)
        if not weight:
            return smooth
        learned = self._refine_estimate(replace(learned, amplitude=amplitude, phase=phase))
        ratio = smooth.sample * learned.sample.conj()
        phase = learned.phase + (1 - 0.9 * weight) * np.angle(ratio * ratio.sum().conj())
        amplitude = smooth.amplitude + 0.5 * weight * (learned.amplitude - smooth.amplitude)
        return ObjectFit.from_spectrum(microscope, to_spectrum(amplitude * compute_phasor(phase)), self.measured)

    def _fit_with_strong_prior(self, microscope: MicroscopeModel) -> ObjectFit:
        """The prior stays strong, because an exact fit would add spurious detail."""
        fit, smoothing = self._create_ray_optics_fit(microscope), TV_SMOOTHING / microscope.upsampling
        for strength in (0.3, 0.1, 0.06):
            weight = strength * estimate_redundancy(microscope) * microscope.upsampling / 4
            prior = TotalVariationPrior(
                amplitude_weight=weight,
                phase_weight=weight / 10,
                amplitude_smoothing=smoothing,
                phase_smoothing=5 * smoothing,
                wrap_phase=False,
            )
            fit = self.minimize_loss("prior", fit, NO_FREE_PARAMETERS, prior, 50)
        # The finest phase detail has the right magnitude, but often the wrong sign.
        phase = ndimage.gaussian_filter(fit.phase, 0.3 * microscope.upsampling, mode="wrap")
        return ObjectFit.from_spectrum(microscope, replace(fit, phase=phase).spectrum, self.measured)

    def _refine_estimate(self, fit: ObjectFit) -> ObjectFit:
        """Fit the object with a penalty on departures from the amplitude and the unwrapped phase of `fit`."""
        prior = TotalVariationPrior(
            amplitude_weight=0.2,
            phase_weight=0.06,
            amplitude_smoothing=0.02,
            phase_smoothing=0.1,
            wrap_phase=False,
            reference_phase=fit.phase,
            reference_amplitude=fit.amplitude,
        )
        return self.minimize_loss("prior", fit, NO_FREE_PARAMETERS, prior, 50)

    def _create_ray_optics_fit(self, microscope: MicroscopeModel) -> ObjectFit:
        amplitude, phase = initialize_from_ray_optics(microscope, measured := self.get_measured(microscope))
        fit = ObjectFit.from_spectrum(microscope, to_spectrum(amplitude * np.exp(1j * phase)), measured)
        return replace(fit, phase=phase)


def _move_tilt_to_pose(fit: ObjectFit) -> ObjectFit:
    """Return the equivalent fit whose phase has no median slope, and whose LED array is offset instead."""
    microscope, lag = fit.microscope, fit.microscope.upsampling
    lines = fit.visible_sample, fit.visible_sample.T
    tilt = np.array([np.median(np.angle(image[lag:] * image[:-lag].conj())) for image in lines]) / (2 * np.pi)
    scan = microscope.scan.apply_pose(LedArrayPose(*-tilt * microscope.scan.metres_per_cycle))
    phase = fit.phase - compute_quadratic_phase(microscope, 0, tilt)
    return replace(fit, microscope=replace(microscope, scan=scan), phase=phase)


def _select_inner_frames(microscope: MicroscopeModel, max_radii: float) -> MicroscopeModel:
    """Return the model of the frames within `max_radii` pupil radii, at least nine, on the coarsest adequate grid."""
    radii = microscope.scan.off_axis_radii
    indices = np.flatnonzero(radii <= max(max_radii, np.sort(radii)[:9][-1]))
    if len(indices) == len(radii):
        return microscope
    inner = microscope.select_frames(indices)
    upsampling = max(2, int(np.ceil(2 * (np.abs(inner.scan.window_centres).max() + inner.scan.pupil_radius))))
    return replace(inner, upsampling=min(microscope.upsampling, upsampling))
