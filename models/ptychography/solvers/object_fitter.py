"""The steps of the default solver. Every weight is derived from the current error."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from scipy import ndimage

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.ptychography.forward_model import MicroscopeModel, crop_or_pad_centred, to_sample, to_spectrum
from holo_lab.models.ptychography.solvers.frame_operator import FrameOperator
from holo_lab.models.ptychography.solvers.holdout import HoldoutScore, score_holdout
from holo_lab.models.ptychography.solvers.initialization import initialize_flat_phase
from holo_lab.models.ptychography.solvers.joint_fit import ObjectFit, refine_fit
from holo_lab.models.ptychography.solvers.parameters import FreeParameters
from holo_lab.models.ptychography.solvers.stray_light import compute_stray_patterns
from holo_lab.models.ptychography.solvers.total_variation import TotalVariationPrior
from holo_lab.models.ptychography.tiling import compute_quadratic_phase
from holo_lab.models.whole_panel.array_backend import ArrayBackend

_UNMEASURED_WEIGHT_PER_VARIANCE, _MAX_UNMEASURED_WEIGHT = 1000.0, 0.5
_PRIOR_STRENGTH_PER_VARIANCE = 100.0
MIN_PRIOR_STRENGTH = 3e-4
TV_SMOOTHING = 0.08
SIGNIFICANT_LOSS_RATIO = 0.85
"""More parameters, or more iterations, are justified if they reduce the squared error by this factor."""

IterationCallback = Callable[[str, ObjectFit], None]
"""Called with the stage's name and the fit after every iteration. It may raise to cancel the run."""


@dataclass(frozen=True)
class ObjectFitter:
    """Refines and scores fits to the frames of one square field."""

    measured: np.ndarray
    """Amplitudes (frames, frame_px, frame_px), scaled so that the brightest frame's mean intensity is near 1."""
    on_iteration: IterationCallback
    curvature: float = 0.0
    """Of the illumination, as from `Tiling.estimate_curvature`. It is in the object's phase, but not in the prior."""
    backend: ArrayBackend = field(default_factory=ArrayBackend)
    """Where the iterations run."""

    def create_initial_spectrum(self, microscope: MicroscopeModel) -> np.ndarray:
        spectrum = initialize_flat_phase(microscope, self.get_measured(microscope))
        if not self.curvature:
            return spectrum
        return to_spectrum(to_sample(spectrum) * compute_phasor(compute_quadratic_phase(microscope, self.curvature)))

    def project_frames(
        self, microscope: MicroscopeModel, spectrum: np.ndarray, order: np.ndarray, steps: tuple[float, ...]
    ) -> ObjectFit:
        """Return the fit after one pass over the frames `order` for each of the relaxation factors `steps`."""
        sample, errors = self._get_operator(microscope).project_frames(microscope, spectrum, order, steps)
        return ObjectFit.from_sample(microscope, sample, errors)

    def run_to_convergence(self, fit: ObjectFit, free: FreeParameters) -> ObjectFit:
        """Run up to twelve rounds of 12 iterations, until one reduces the error by less than 15%."""
        for _ in range(12):
            previous_error = fit.frame_errors.sum()
            fit = self.run_iterations("finishing", fit, free, 12)
            if fit.frame_errors.sum() > SIGNIFICANT_LOSS_RATIO * previous_error:
                break
        return fit

    def run_iterations(
        self,
        stage: str,
        fit: ObjectFit,
        free: FreeParameters,
        iteration_count: int,
        prior_strength: float | None = None,
        wrap_phase: bool = True,
    ) -> ObjectFit:
        """Refine `fit` for up to `iteration_count` iterations.

        Args:
            stage: The name that is passed to `on_iteration`.
            fit: The starting point.
            free: The parameters of the microscope to fit.
            iteration_count: The iteration limit.
            prior_strength: If None, it and the frame weights are derived from the current errors.
            wrap_phase: Whether the prior ignores phase steps of 2π.
        """
        microscope, scan = fit.microscope, fit.microscope.scan
        if wrap_phase:  # a negative amplitude is a phase of π
            phase = fit.phase + np.float32(np.pi) * (fit.amplitude < 0)
            fit = replace(fit, amplitude=np.abs(fit.amplitude), phase=phase)
        errors = fit.frame_errors
        weights, variance = np.ones(len(errors), np.float32), 0.0
        if free.includes_optics or free.has_fitted_optics:
            fit = _remove_antiphase_pixels(fit)
            # The model is inaccurate for unscattered light on the pupil's edge, which would bias the calibration.
            # Under a curved wave, such light also diffracts into the field from up to its width away.
            edge_distance_px = np.abs(scan.off_axis_radii - 1) * scan.pupil_radius * microscope.grid_px
            weights[edge_distance_px < 1.5 + abs(self.curvature) * microscope.grid_px**2] = 0.1
        if prior_strength is None:
            # Photon noise has constant variance in amplitude, whereas model error grows with the intensity.
            ratios = np.median(errors[np.argsort(scan.off_axis_radii)[:9]]) / (errors + 1e-20)
            weights *= np.clip(np.minimum(np.sqrt(ratios), 2 * ratios), 0.05, 6)
            min_strength = MIN_PRIOR_STRENGTH * estimate_redundancy(microscope)
            variance = float(np.median(weights * errors))
            prior_strength = float(np.clip(_PRIOR_STRENGTH_PER_VARIANCE * variance, min_strength, 0.05))
        visible_px = microscope.frame_px * microscope.upsampling
        visible = np.s_[: visible_px : microscope.upsampling, :visible_px]
        amplitude_step = np.abs(np.diff(fit.amplitude[visible])).mean()
        phase_step = np.abs(np.sin(np.diff(fit.phase[visible]))).mean()
        phase_ratio = float(np.clip(amplitude_step / (phase_step + 1e-9), 0.15, 1)) if wrap_phase else 0.15
        weight, smoothing = prior_strength * microscope.upsampling / 4, TV_SMOOTHING / microscope.upsampling
        prior = TotalVariationPrior(
            amplitude_weight=weight,
            phase_weight=weight * phase_ratio,
            amplitude_smoothing=smoothing,
            phase_smoothing=smoothing / phase_ratio,
            wrap_phase=wrap_phase,
            reference_phase=compute_quadratic_phase(microscope, self.curvature) if self.curvature else None,
            unmeasured_weight=min(_UNMEASURED_WEIGHT_PER_VARIANCE * variance, _MAX_UNMEASURED_WEIGHT),
        )
        return self.minimize_loss(stage, fit, free, prior, iteration_count, weights)

    def minimize_loss(
        self,
        stage: str,
        fit: ObjectFit,
        free: FreeParameters,
        prior: TotalVariationPrior,
        iteration_count: int,
        weights: np.ndarray | None = None,
    ) -> ObjectFit:
        weights = np.ones(len(fit.frame_errors), np.float32) if weights is None else weights
        operator = self._get_operator(fit.microscope)
        return refine_fit(fit, operator, weights, free, prior, iteration_count, partial(self.on_iteration, stage))

    def score_left_out_frames(self, fit: ObjectFit, full_model: MicroscopeModel, indices: np.ndarray) -> HoldoutScore:
        """Score the prediction by `fit` of the frames `indices` of `full_model`, which has every frame."""
        scan = transfer_optics(fit.microscope, full_model).scan.select_frames(indices)
        patterns = compute_stray_patterns(fit.microscope.scan, self.get_measured(fit.microscope))
        return score_holdout(scan, predict_frames(fit, full_model, indices), self.measured[indices], patterns)

    def get_measured(self, microscope: MicroscopeModel) -> np.ndarray:
        return self._cpu_operator.get_measured(microscope)

    @cached_property
    def _cpu_operator(self) -> FrameOperator:
        return FrameOperator(self.measured)

    @cached_property
    def _torch_operator(self) -> FrameOperator:
        from holo_lab.models.ptychography.solvers.torch_operator import TorchFrameOperator  # defers torch

        return TorchFrameOperator(self.measured, self.backend)

    def _get_operator(self, microscope: MicroscopeModel) -> FrameOperator:
        """The boundary models, which are subclasses, have no torch implementation."""
        use_torch = self.backend.xp is not np and type(microscope) is MicroscopeModel
        return self._torch_operator if use_torch else self._cpu_operator


def transfer_optics(fitted: MicroscopeModel, target: MicroscopeModel) -> MicroscopeModel:
    """Return `target` with the pupil, the blur and the LED positions of `fitted`, which has a subset of its frames."""
    is_fitted = np.isin(target.frame_indices, fitted.frame_indices)
    scan = target.scan.apply_pose(fitted.scan.compute_pose_from(target.scan.select_frames(np.flatnonzero(is_fitted))))
    scan.positions_m[is_fitted[scan.source_frame_index]] = fitted.scan.positions_m
    return replace(target, scan=scan, pupil=fitted.pupil, blur=fitted.blur)


def predict_frames(fit: ObjectFit, full_model: MicroscopeModel, indices: np.ndarray) -> np.ndarray:
    """Return the amplitudes that `fit` predicts for the frames `indices` of `full_model`."""
    microscope = transfer_optics(fit.microscope, full_model).select_frames(indices)
    return microscope.predict_amplitudes(crop_or_pad_centred(fit.spectrum, microscope.object_px))


def estimate_redundancy(microscope: MicroscopeModel) -> float:
    """Return the approximate number of frames that measure each frequency, by which the prior's strength is scaled."""
    scan = microscope.scan
    return max(1.0, float(np.count_nonzero(np.hypot(*scan.window_centres.T) < 0.95 * scan.pupil_radius)))


def _remove_antiphase_pixels(fit: ObjectFit) -> ObjectFit:
    """Replace pixels in antiphase to their neighbours by the local mean: their phase gradient vanishes by symmetry."""
    threshold = 0.5 * fit.amplitude.mean()
    if fit.amplitude.min() >= threshold:
        return fit
    rows, columns = np.nonzero(ndimage.uniform_filter(fit.amplitude, 3, mode="wrap") < threshold)
    offsets, size = np.indices((3, 3)).reshape(2, -1, 1) - 1, len(fit.amplitude)
    neighbours = (rows + offsets[0]) % size, (columns + offsets[1]) % size
    samples = fit.amplitude[neighbours] * compute_phasor(fit.phase[neighbours])
    local_mean = samples.mean(axis=0)
    is_antiphase = (samples[4] * local_mean.conj()).real < 0.5 * np.abs(samples[4]) ** 2
    amplitude, phase, pixels = fit.amplitude.copy(), fit.phase.copy(), (rows[is_antiphase], columns[is_antiphase])
    amplitude[pixels], phase[pixels] = np.abs(local_mean[is_antiphase]), np.angle(local_mean[is_antiphase])
    return replace(fit, amplitude=amplitude, phase=phase)
