"""Non-iterative initial estimates of the object, from the amplitudes `measured` (frames, frame_px, frame_px)."""

import numpy as np
from scipy import fft, ndimage

from holo_lab.models.ptychography.forward_model import MicroscopeModel, crop_or_pad_centred, to_sample, to_spectrum


def _pad_to_grid(microscope: MicroscopeModel, image: np.ndarray) -> np.ndarray:
    """Reflect a frame into the model's margin."""
    margin = microscope.grid_px - microscope.frame_px
    return np.roll(np.pad(image, (margin // 2, margin - margin // 2), "reflect"), -(margin // 2), (0, 1))


def _upsample_image(microscope: MicroscopeModel, image: np.ndarray) -> np.ndarray:
    return to_sample(crop_or_pad_centred(to_spectrum(image), microscope.object_px)).real


def initialize_flat_phase(microscope: MicroscopeModel, measured: np.ndarray) -> np.ndarray:
    """Return the spectrum of an object with the amplitude of a bright paraxial frame, and a flat phase."""
    scan, subsampled = microscope.scan, measured[:, ::4, ::4]
    index = int(np.argmin(scan.off_axis_radii - subsampled.mean(axis=(1, 2)) / subsampled.max()))
    centres = scan.window_centres[scan.source_frame_index == index]
    bright_source_count = np.count_nonzero(np.hypot(*centres.T) < scan.pupil_radius)
    image = measured[index] / np.sqrt(microscope.gain[index] * max(1, bright_source_count))
    return crop_or_pad_centred(to_spectrum(_pad_to_grid(microscope, image)), microscope.object_px)


def initialize_from_ray_optics(microscope: MicroscopeModel, measured: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the amplitude and the unwrapped phase in radians, each (object_px, object_px).

    The sum of all frames gives the transmission, and their centroid in the spectrum gives the phase gradient. This
    holds for a steep phase, where a flat initial phase fails.
    """
    scan, grid_px, first_sources = microscope.scan, microscope.grid_px, microscope.first_source_indices
    intensity = np.maximum(measured**2 - microscope.background[:, None, None], 0) / microscope.gain[:, None, None]
    total = ndimage.gaussian_filter(intensity.sum(axis=0), 0.7)
    centres = np.add.reduceat(microscope.window_centres, first_sources[:-1]) / np.diff(first_sources)[:, None]
    slopes = np.tensordot(centres.T, intensity, 1) / (total + 0.02 * total.mean() + 1e-12)
    frequency = np.array(np.meshgrid(*[fft.fftfreq(grid_px)] * 2, indexing="ij"))
    divergence = (fft.fft2([_pad_to_grid(microscope, slope) for slope in slopes]) * frequency).sum(axis=0)
    phase = fft.ifft2(divergence / (1j * ((frequency**2).sum(axis=0) + (0.6 / grid_px) ** 2))).real
    central = slice(microscope.object_px // 2 - 2, microscope.object_px // 2 + 3)
    coverage = max(1.0, float(microscope.compute_coverage(1 / microscope.gain)[central, central].mean()))
    power = _upsample_image(microscope, _pad_to_grid(microscope, total / coverage))
    # Wide windows underestimate small phase gradients, increasingly so at low overlap.
    return np.sqrt(np.maximum(power, 1e-4)), (2 - min(1, scan.overlap / 0.3)) * _upsample_image(microscope, phase)
