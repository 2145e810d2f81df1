"""The fine structure of the beam, from speckle that covers a wide field.

Reflections in windows put fringes on the beam, which copy a little of each spot's field to distant spots. The copy
interferes with them, so a reflection of 0.3% changes a power by up to 10%. The beam's relative error is fitted in the
frequency domain, and only its significant frequencies are kept.
"""

from collections.abc import Callable

import numpy as np
import scipy

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.whole_panel.fit.wide_speckle import WideSpeckle, compute_shot_noise_weight
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.twin import WholePanelTwin

_DARK_AMPLITUDE = 0.1
"""The correction is attenuated where the beam is below this fraction of its peak amplitude."""
_MIN_OFFSET_LOBES = 0.5
"""Lower frequencies only scale the beam or displace the image."""
_PEAK_THRESHOLD, _CONTINUUM_THRESHOLD = 8.0, 1.5
"""The power over the noise's, below which an isolated frequency and a band of frequencies are set to zero."""


def fit_beam_fringes(
    speckle: WideSpeckle, twin: WholePanelTwin, iteration_count: int, on_step: Callable[[], None]
) -> WholePanelTwin:
    """Return `twin` with its beam and wavefront corrected, at the same total power.

    Args:
        speckle: It needs at least one frame.
        twin: The twin to correct.
        iteration_count: The strongest fringes need three iterations, and the rest about ten.
        on_step: Called at each iteration.
    """
    fft, shape, cell_cycles = scipy.fft, speckle.padded_shape, speckle.cell_cycles
    cycles_y, cycles_x = (fft.fftfreq(count) * count * cell for count, cell in zip(shape, cell_cycles, strict=True))
    indices = [positions + (size - 1) / 2 for positions, size in zip(speckle.pupil_yx, twin.shape, strict=True)]
    beam = twin.beam / twin.beam.max()
    coarse_beam = scipy.ndimage.map_coordinates(beam, np.meshgrid(*indices, indexing="ij"), order=1)
    inverse_beam, lobe_cycles = _invert_amplitude(coarse_beam), speckle.panel.psf.lobe_px / twin.mean_px_per_cycle
    fields = speckle.predict_fields(twin)
    pupils, curvature = speckle.transform_to_pupils(fields), _compute_curvature(speckle, fields)
    is_fitted = np.hypot(cycles_y[:, None], cycles_x) > _MIN_OFFSET_LOBES * lobe_cycles
    is_fitted &= curvature > 0.02 * curvature.max()
    if not is_fitted.any():
        return twin
    step_scale = is_fitted * coarse_beam.size**2 * np.mean(coarse_beam**2) / np.where(is_fitted, curvature, 1)
    spectrum = np.zeros(shape, np.complex64)
    for _ in range(iteration_count):
        on_step()
        fields = speckle.transform_to_fields(pupils * (1 + fft.ifft2(spectrum) * inverse_beam))
        residual, weight = speckle.compute_residuals(fields)
        pupil_gradients = speckle.transform_to_pupils(fields * speckle.apply_blur(weight * residual))
        step = fft.fft2(np.einsum("fyx,fyx->yx", pupil_gradients, pupils.conj()) * inverse_beam) * step_scale
        noise = np.median((np.abs(step) ** 2 * curvature)[is_fitted]) / np.log(2)
        snr = np.abs(spectrum + step) ** 2 * curvature / (noise + 1e-30)
        gain = _compute_wiener_gain(snr, lobe_cycles / cell_cycles) * is_fitted
        spectrum = (gain * (spectrum + step)).astype(np.complex64)
    y_px, x_px = map(compute_pixel_positions, twin.shape)
    error = compute_phasor(2 * np.pi * np.outer(y_px, cycles_y)) @ (spectrum / spectrum.size)
    factor = 1 + error @ compute_phasor(2 * np.pi * np.outer(cycles_x, x_px)) * _invert_amplitude(beam)
    return twin.replace_pupil(twin.beam * np.abs(factor), twin.wavefront_rad + np.angle(factor))


def _compute_curvature(speckle: WideSpeckle, fields: np.ndarray) -> np.ndarray:
    """Return the diagonal of the loss's Hessian: the weighted overlap of the speckle with itself at each offset."""
    intensity, shape = np.abs(fields) ** 2, speckle.padded_shape
    weight = np.sum(speckle.is_valid * (1 - compute_shot_noise_weight(intensity) / 2), axis=0)
    spectrum = scipy.fft.rfft2(weight, shape) * scipy.fft.rfft2(intensity.mean(axis=0), shape).conj()
    return np.maximum(scipy.fft.irfft2(spectrum, shape), 0).astype(np.float32)


def _invert_amplitude(amplitude: np.ndarray) -> np.ndarray:
    """Return the regularised reciprocal of an `amplitude` whose peak is 1."""
    return amplitude / (amplitude**2 + _DARK_AMPLITUDE**2)


def _compute_wiener_gain(snr: np.ndarray, lobe_cells: np.ndarray) -> np.ndarray:
    """Return the gain for a periodic spectrum with the power `snr` over its noise, and `lobe_cells` (y, x) per lobe."""
    peaks = scipy.ndimage.gaussian_filter(snr, 0.4 * lobe_cells, mode="wrap")
    band_size = np.rint(8 * lobe_cells).astype(int) | 1
    continuum = scipy.ndimage.uniform_filter(np.minimum(peaks, _PEAK_THRESHOLD), band_size, mode="wrap")
    return 1 - 1 / np.maximum(np.maximum(peaks / _PEAK_THRESHOLD, continuum / _CONTINUUM_THRESHOLD), 1)
