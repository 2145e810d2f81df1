"""Alternating projections and Wirtinger flow, on the amplitudes `measured` (frames, frame_px, frame_px).

Neither method calibrates the microscope.
"""

from collections.abc import Iterator

import numpy as np

from holo_lab.models.ptychography.forward_model import MicroscopeModel, to_spectrum
from holo_lab.models.ptychography.solvers.initialization import initialize_flat_phase, initialize_from_ray_optics


def project_frames(
    microscope: MicroscopeModel, spectrum: np.ndarray, measured: np.ndarray, order: np.ndarray, step: float = 1
) -> None:
    """Project `spectrum` in place onto the measured amplitudes of each frame in `order`, relaxed by `step`."""
    step /= float(np.abs(microscope.pupil).max()) ** 2
    for index in order.tolist():
        frames, sources = slice(index, index + 1), slice(*microscope.first_source_indices[index : index + 2])
        pupils = microscope.shifted_pupils[sources]
        fields = microscope.propagate_to_camera(microscope.extract_windows(spectrum, sources) * pupils)
        ratio = measured[frames] / microscope.apply_detector(microscope.compute_intensity(fields, frames), frames)
        update = microscope.propagate_to_pupil(fields, step * (ratio - 1)) * pupils.conj()
        microscope.add_windows(spectrum, update, sources)


def iter_alternating_projections(
    microscope: MicroscopeModel, measured: np.ndarray, use_ray_optics: bool = False
) -> Iterator[np.ndarray]:
    """Yield the spectrum, updated in place, after each pass over the frames from the axis outwards.

    The initial phase is flat, unless `use_ray_optics`.
    """
    if use_ray_optics:
        amplitude, phase = initialize_from_ray_optics(microscope, measured)
        spectrum = to_spectrum(amplitude * np.exp(1j * phase))
    else:
        spectrum = initialize_flat_phase(microscope, measured)
    order = np.argsort(microscope.scan.off_axis_radii, kind="stable")
    while True:
        project_frames(microscope, spectrum, measured, order)
        yield spectrum


def iter_wirtinger_flow(microscope: MicroscopeModel, measured: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the best spectrum after each gradient step on Σ (model intensity − I)².

    The step size ramps up as in Candès et al., and is halved whenever the loss increases.
    """
    spectrum, intensity = initialize_flat_phase(microscope, measured), measured**2
    max_step = 1 / float(microscope.compute_coverage(intensity.mean(axis=(1, 2))).max())
    loss, best_loss, best, iteration = 0.0, np.inf, None, 0

    def differentiate_loss(amplitudes: np.ndarray, frames: slice) -> np.ndarray:
        nonlocal loss
        difference = amplitudes**2 - intensity[frames]
        loss += float(np.vdot(difference, difference))
        return difference * amplitudes

    while True:
        loss, iteration = 0.0, iteration + 1
        gradient = microscope.compute_gradients(spectrum, differentiate_loss).spectrum
        if best is None or loss <= best_loss:
            best_loss, best = loss, (spectrum, gradient)
        else:
            max_step /= 2
        best_spectrum, best_gradient = best
        spectrum = best_spectrum - float(max_step * (1 - np.exp(-iteration / 10))) * best_gradient
        yield best_spectrum
