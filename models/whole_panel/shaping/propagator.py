"""Propagation from the SLM to one window of the sensor."""

from functools import cached_property

import numpy as np
import scipy

from holo_lab.core.records import Roi
from holo_lab.models.numerics.resolution import compute_sensor_fwhm
from holo_lab.models.numerics.transforms import ArrayOrTensor, compute_intensity
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.frequency_grid import SpatialFrequencyGrid, sample_image
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.shaping.anisoplanatism import AnisoplanaticCorrection
from holo_lab.models.whole_panel.shaping.transforms import FourierTransform, GaussianBlur
from holo_lab.models.whole_panel.twin import WholePanelTwin

_GUARD_BAND_LOBES = 2.5
_SPOT_SAMPLES_PER_LOBE = 64


def compute_spot_fwhm(twin: WholePanelTwin, blur_px: float) -> np.ndarray:
    """Return the FWHM of a focused spot along the sensor's (x, y) in px, with a camera blur of `blur_px`."""
    fwhm_cycles_xy = []
    for profile in (twin.beam.sum(axis=0), twin.beam.sum(axis=1)):
        sample_count = _SPOT_SAMPLES_PER_LOBE * len(profile)
        intensity = np.abs(scipy.fft.rfft(profile, sample_count)) ** 2
        fwhm_cycles_xy.append((2 * np.argmax(intensity < intensity[0] / 2) - 1) / sample_count)
    return compute_sensor_fwhm(twin.field.px_per_cycle, np.array(fwhm_cycles_xy), blur_px)


class WindowPropagator:
    """The forward model of `panel` for one `window`, with a camera blur of `blur_px` sensor pixels.

    `reference_phase` has the lens's aberration at the window's centre, and `propagate_pixels` adds its variation.
    """

    def __init__(self, panel: SlmForwardModel, window: Roi, blur_px: float) -> None:
        self.panel, self.window = panel, window
        twin, to_device, to_frequency = panel.twin, panel.backend.to_device, panel.twin.field.sensor_xy_to_frequency
        border_xy = np.array([[i, j] for i in (-0.5, 0, 0.5) for j in (-0.5, 0, 0.5)]) * window[2:] + window.centre_xy
        half_width_xy = np.abs(to_frequency(border_xy) - to_frequency(window.centre_xy)).max(axis=0)
        self.half_bandwidth_xy = half_width_xy + _GUARD_BAND_LOBES / np.array(twin.shape[::-1])
        self.grid = SpatialFrequencyGrid.from_centre(twin, window.centre_xy, self.half_bandwidth_xy)
        self._sensor_xy = self.grid.compute_sensor_xy()
        self.window_mask = (np.abs(self._sensor_xy - window.centre_xy) <= np.array(window[2:]) / 2).all(axis=-1)
        self.amplitude_envelope = to_device(np.sqrt(twin.field.compute_envelope(self._sensor_xy)))
        self.reference_phase = panel.compute_reference_phase(twin.compute_focus_coefficients(window.centre_xy))
        y_px, x_px = map(compute_pixel_positions, twin.shape)
        self.transform = FourierTransform(self.grid, y_px, x_px, panel.backend)
        self._anisoplanatism = AnisoplanaticCorrection(self.grid)
        self._blur = GaussianBlur(self.grid, blur_px, panel.backend)

    def compute_far_field(self, steps: ArrayOrTensor) -> ArrayOrTensor:
        """Return the complex field on `grid` for the hologram `steps`, from the per-pixel model."""
        real, imaginary = self.panel.compute_field(steps, self.reference_phase, self.panel.beam)
        return self.propagate_pixels(real + 1j * imaginary, self.transform)

    def propagate_pixels(self, pupil: ArrayOrTensor, transform: FourierTransform) -> ArrayOrTensor:
        """Return `transform` of the per-pixel `pupil`, with the efficiency and the aberration at each grid point."""
        far_field, backend = transform.apply_forward(pupil), self.panel.backend
        if self._anisoplanatism.term_count:
            corrected = self._anisoplanatism.correct_field(backend.to_numpy(far_field), transform.centre_xy)
            far_field = backend.to_device(corrected)
        return far_field * self.amplitude_envelope

    def apply_blur(self, values: ArrayOrTensor) -> ArrayOrTensor:
        """Apply the camera's blur, which is self-adjoint, to `values` on `grid`."""
        return self._blur.apply_blur(values)

    def predict_intensity(self, steps: ArrayOrTensor) -> np.ndarray:
        """Return the intensity on the window's pixels for the hologram `steps`, in full scales per second."""
        intensity = self.apply_blur(compute_intensity(self.compute_far_field(steps)))
        return self.resample_to_window(self.panel.backend.to_numpy(intensity))

    def resample_to_window(self, values: np.ndarray) -> np.ndarray:
        """Interpolate real or complex `values` from `grid` to the window's pixels."""
        return scipy.ndimage.map_coordinates(values, self._window_indices, order=5, mode="nearest")

    @cached_property
    def _window_indices(self) -> np.ndarray:
        return self.grid.compute_window_indices(self.window)

    def resample_from_window(self, image: np.ndarray, smoothing_lobes: float = 0.0) -> np.ndarray:
        """Resample an `image` of the window to `grid`, smoothed by at least `smoothing_lobes` diffraction limits.

        Outside the window it is tapered to zero, so that a solver puts no stray light next to the border.
        """
        sigma_px = max(smoothing_lobes * self.panel.twin.lobe_px, 0.3 * (self.grid.cell_area_px**0.5 - 1))
        smoothed = scipy.ndimage.gaussian_filter(image, sigma_px, mode="nearest")
        # Adding back the smoothed residual cancels the blur to second order, and still suppresses noise.
        smoothed += scipy.ndimage.gaussian_filter(image - smoothed, sigma_px, mode="nearest")
        corner_xy, size_xy = np.array(self.window[:2]), np.array(self.window[2:])
        nearest_xy = np.clip(self._sensor_xy, corner_xy + 1e-6, corner_xy + size_xy - 1 - 1e-6)
        squared_distance = np.sum((self._sensor_xy - nearest_xy) ** 2, axis=-1) / (2 * self.panel.psf.lobe_px) ** 2
        return sample_image(smoothed, self.window, nearest_xy) * np.exp(-(squared_distance**2))
