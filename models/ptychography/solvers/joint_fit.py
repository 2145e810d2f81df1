"""Fit the object and the microscope's free parameters to all frames simultaneously."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from holo_lab.models.numerics.lbfgs_preconditioned import minimize_lbfgs_preconditioned
from holo_lab.models.numerics.phase import compute_phase, compute_phasor
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.ptychography.forward_model import MicroscopeModel, to_sample, to_spectrum
from holo_lab.models.ptychography.solvers.frame_operator import FrameOperator
from holo_lab.models.ptychography.solvers.loss import compute_frame_errors, sum_squares_per_frame
from holo_lab.models.ptychography.solvers.parameters import (
    FreeParameters,
    MicroscopeParameterVector,
    compute_typical_gain,
)
from holo_lab.models.ptychography.solvers.total_variation import TotalVariationPrior

_MIN_COVERAGE = 0.05
"""A frequency is unmeasured if the pupil's squared modulus there, summed over all frames, is below this."""


@dataclass(frozen=True, kw_only=True)
class ObjectFit:
    """An estimate of the object and of the microscope."""

    microscope: MicroscopeModel
    amplitude: np.ndarray
    """(object_px, object_px)"""
    phase: np.ndarray
    """(object_px, object_px) in radians, unwrapped."""
    frame_errors: np.ndarray
    """(frames,) as from `compute_amplitude_loss`."""

    @classmethod
    def from_spectrum(cls, microscope: MicroscopeModel, spectrum: np.ndarray, measured: np.ndarray) -> "ObjectFit":
        """Return the object with this `spectrum`, and its errors against the amplitudes `measured`."""
        return cls.from_sample(microscope, to_sample(spectrum), compute_frame_errors(microscope, spectrum, measured))

    @classmethod
    def from_sample(cls, microscope: MicroscopeModel, sample: np.ndarray, frame_errors: np.ndarray) -> "ObjectFit":
        """Return the complex object `sample`, whose `frame_errors` are known."""
        phase = compute_phase(sample.imag, sample.real)
        return cls(microscope=microscope, amplitude=np.abs(sample), phase=phase, frame_errors=frame_errors)

    def get_residual(self, measured: np.ndarray) -> float:
        """Return the residual over the fitted frames. `measured` holds the amplitudes of all frames of the dataset."""
        power = sum_squares_per_frame(measured)[self.microscope.frame_indices].sum()
        return float(np.sqrt(self.frame_errors.sum() / power) * self.microscope.grid_px)

    @property
    def total_error(self) -> float:
        """Σ (amplitude − measured)², which is comparable between models with different grids."""
        return float(self.frame_errors.sum()) * self.microscope.grid_px**2

    @property
    def sample(self) -> np.ndarray:
        """The complex object, including the margin."""
        return self.amplitude * compute_phasor(self.phase)

    @property
    def visible_sample(self) -> np.ndarray:
        """The complex object, without the margin."""
        size = self.microscope.frame_px * self.microscope.upsampling
        return self.sample[:size, :size]

    @property
    def spectrum(self) -> np.ndarray:
        """The centred spectrum of `sample`."""
        return to_spectrum(self.sample)


def refine_fit(
    initial: ObjectFit,
    operator: FrameOperator,
    weights: np.ndarray,
    free: FreeParameters,
    prior: TotalVariationPrior,
    iteration_count: int,
    on_iteration: Callable[[ObjectFit], None],
) -> ObjectFit:
    """Return the fit after up to `iteration_count` L-BFGS iterations on the amplitude and the phase, as in the prior.

    Args:
        initial: The starting point.
        operator: Holds the frames. All arrays of the object's size stay on its device.
        weights: (frames,) the weight of each frame of `initial.microscope` in the loss.
        free: The parameters of the microscope to fit.
        prior: The penalty on the object.
        iteration_count: The iteration limit.
        on_iteration: Called after every iteration; on a GPU, where a copy takes as long as one, after the last only.
    """
    size, backend, xp = initial.microscope.object_px, operator.backend, operator.backend.xp
    split_index, measured = 2 * size**2, operator.get_measured(initial.microscope)
    spectrum = initial.spectrum if free.includes_optics else None
    parameters = MicroscopeParameterVector(initial.microscope, spectrum, measured, weights, free)
    latest = initial.microscope, initial.frame_errors
    # In a noisy frame the gain is degenerate with the object, so it is regularized towards the typical gain.
    typical_log_gain = np.log(compute_typical_gain(initial.microscope))
    gain_weights = free.gain * weights * initial.frame_errors / 2
    is_unmeasured = operator.compute_coverage(initial.microscope, 1 / initial.microscope.gain) < _MIN_COVERAGE
    unmeasured_weights = xp.asarray(is_unmeasured, dtype=xp.float32) * prior.unmeasured_weight
    references = {name: getattr(prior, name) for name in ("reference_amplitude", "reference_phase")}
    prior = replace(
        prior, **{name: backend.to_device(image) for name, image in references.items() if image is not None}
    )

    def evaluate_objective(x: ArrayOrTensor) -> tuple[float, ArrayOrTensor]:
        nonlocal latest
        (amplitude, phase), parameter_vector = x[:split_index].reshape(2, size, size), backend.to_numpy(x[split_index:])
        microscope, phasor = parameters.to_microscope(parameter_vector), backend.compute_phasor(phase)
        spectrum = operator.to_spectrum(amplitude * phasor)
        errors, gradients = operator.compute_loss(microscope, spectrum, weights, free.includes_optics)
        latest = microscope, errors
        penalty, amplitude_gradient, phase_gradient = prior(amplitude, phase, xp)
        unmeasured_gradient = spectrum * unmeasured_weights
        penalty += xp.vdot(unmeasured_gradient.ravel(), spectrum.ravel()).real / 2
        unmeasured_gradient += gradients.spectrum
        sample_gradient = operator.to_sample(unmeasured_gradient)
        sample_gradient *= phasor.conj()
        sample_gradient *= size**-2.0
        amplitude_gradient += sample_gradient.real
        phase_gradient += sample_gradient.imag * amplitude
        log_gain_offset = np.log(microscope.gain) - typical_log_gain
        log_gain_gradient = gain_weights * log_gain_offset
        gradients = replace(gradients, log_gain=gradients.log_gain + log_gain_gradient)
        parameter_gradient = backend.to_device(parameters.compute_gradient(parameter_vector, microscope, gradients))
        gradient = xp.concatenate([amplitude_gradient.ravel(), phase_gradient.ravel(), parameter_gradient])
        return float(errors @ weights + log_gain_gradient @ log_gain_offset) / 2 + float(penalty), gradient

    def precondition_gradient(gradient: ArrayOrTensor) -> ArrayOrTensor:
        spectra = operator.fft.rfft2(gradient[:split_index].reshape(2, size, size))
        spectra *= filters
        return xp.concatenate([operator.fft.irfft2(spectra, (size, size)).ravel(), gradient[split_index:]])

    def create_fit(x: ArrayOrTensor, microscope: MicroscopeModel, errors: np.ndarray) -> ObjectFit:
        amplitude, phase = backend.to_numpy(x[:split_index]).reshape(2, size, size)
        on_iteration(fit := ObjectFit(microscope=microscope, amplitude=amplitude, phase=phase, frame_errors=errors))
        return fit

    images = [backend.to_device(image) for image in (initial.amplitude, initial.phase)]
    coverage = operator.compute_coverage(initial.microscope, weights) + 2 * unmeasured_weights
    filters = _compute_inverse_curvature(initial.microscope, operator, images, coverage, prior)
    x = xp.concatenate([images[0].ravel(), images[1].ravel(), backend.to_device(np.zeros(parameters.size))])
    fit, accepted = initial, None
    for point, _ in islice(
        minimize_lbfgs_preconditioned(evaluate_objective, x, precondition_gradient, xp), iteration_count
    ):
        accepted = point, *latest
        if xp is np:
            fit = create_fit(*accepted)
    return fit if xp is np or accepted is None else create_fit(*accepted)


def _compute_inverse_curvature(
    microscope: MicroscopeModel,
    operator: FrameOperator,
    images: list[ArrayOrTensor],
    coverage: ArrayOrTensor,
    prior: TotalVariationPrior,
) -> ArrayOrTensor:
    """Return one filter for each of `images`, the amplitude and the phase, on the grid of a real FFT."""
    size, backend, xp, fft = microscope.object_px, operator.backend, operator.backend.xp, operator.fft
    # A sinusoidal perturbation shifts the object's whole spectrum, so the coverage is correlated with that spectrum.
    power_spectrum = abs(fft.fft2(backend.compute_phasor(images[1]), norm="forward")) ** 2
    correlation = (fft.rfft2(fft.ifftshift(coverage)) * fft.rfft2(power_spectrum).conj()).real
    data_curvature = fft.irfft2(correlation, (size, size))[:, : size // 2 + 1].clip(0) / 2 + 1e-3 * coverage.max()
    rows, columns = backend.to_device(np.fft.fftfreq(size)), backend.to_device(np.fft.rfftfreq(size))
    frequency = xp.sqrt(rows[:, None] ** 2 + columns**2)
    laplacian = (2 * xp.sin(np.pi * frequency.clip(0, 0.5))) ** 2
    # Low-frequency phase is observable only through light at the pupil's edge.
    radii = (frequency * microscope.upsampling + 1 / microscope.grid_px) / float(microscope.scan.pupil_radius)
    phase_curvature = data_curvature * (images[0] ** 2).mean() * radii.clip(0, 1)
    curvatures = (
        data_curvature + laplacian * (prior.amplitude_weight / (2 * prior.amplitude_smoothing)),
        phase_curvature + laplacian * (prior.phase_weight / (2 * prior.phase_smoothing)),
    )
    return size**2 / xp.stack(curvatures)
