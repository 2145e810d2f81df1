"""The comparison of an image with a target that may contain camera noise, sharp edges or unresolvable detail."""

from functools import cached_property

import numpy as np
import scipy

from holo_lab.models.numerics.metrics import fit_brightness_scale

MAX_FEASIBLE_NRMSE = 0.15
"""An image misses its target if `TargetCriterion.compute_resolved_nrmse` is larger."""
FWHM_PER_LOBE = 0.89
"""The FWHM of a uniformly illuminated aperture's spot, over the distance from its peak to its first zero."""
FWHM_PER_SIGMA = 2.355
_MAX_DETAIL_FRACTION = 0.2
_MAX_BAND_LIMITED_FRACTION = 0.09
"""A Gaussian with the spot's FWHM has 0.04 of its norm outside the passband, and a small ring drawn with it 0.07."""
_MEDIAN_SQUARED_NORMAL = 0.455
_NOISE_TOLERANCE = 1.3
_BLUR_FRACTIONS = (0.6, 1.0)
"""Of the spot's width. Coherent light forms a steeper edge than a convolution with the spot does."""


class TargetCriterion:
    """Decides whether images meet one target.

    Args:
        target: (rows, columns), in counts.
        fwhm_xy: The FWHM of a diffraction-limited spot along the sensor's x and y, in px.
        camera_noise_energy: The sum of squared pixel noise that a camera frame of `target` would have, in counts².
        shape_only: Whether the brightness is free.
    """

    def __init__(self, target: np.ndarray, fwhm_xy: np.ndarray, camera_noise_energy: float, shape_only: bool) -> None:
        self.target, self.fwhm_xy, self.shape_only = target, fwhm_xy, shape_only
        self._camera_noise_energy, self._energy = camera_noise_energy, float(np.sum(np.square(target, dtype=float)))

    @cached_property
    def noise_energy(self) -> float:
        """The energy of the white noise in the target, from its highest spatial frequencies. At most a frame's."""
        spectrum = self._power_spectrum
        rows, columns = (size // 2 for size in spectrum.shape)
        mean = (spectrum[rows:].sum() + spectrum[:rows, columns:].sum()) / (spectrum.size - rows * columns)
        # The mean is the more precise estimate, but edges bias it. They hardly affect the median.
        median = np.median(spectrum[rows:, columns:]) / _MEDIAN_SQUARED_NORMAL
        return float(
            min(spectrum.size * mean, _NOISE_TOLERANCE * min(spectrum.size * median, self._camera_noise_energy))
        )

    @cached_property
    def out_of_band_fraction(self) -> float:
        """The fraction of the target's norm that is outside the optical passband, without its noise."""
        spectrum = self._power_spectrum
        rows, columns = np.ceil(spectrum.shape * np.minimum(2 * FWHM_PER_LOBE / self.fwhm_xy[::-1], 0.7)).astype(int)
        energy = spectrum[rows:].sum() + spectrum[:rows, columns:].sum()
        return self._normalize_error(energy - self.noise_energy * (1 - rows * columns / spectrum.size))

    @property
    def is_band_limited(self) -> bool:
        """Whether the target has no edge or feature that is narrower than a spot."""
        return self.out_of_band_fraction <= _MAX_BAND_LIMITED_FRACTION

    @cached_property
    def is_too_fine(self) -> bool:
        """Whether much of the target is in lines or gaps that are narrower than a spot, as opposed to sharp edges."""
        if self.is_band_limited:
            return False
        # Opening and closing remove such features, and preserve edges. A square of 0.8 FWHM has a spot's area.
        size = tuple(np.maximum(np.rint(0.8 * self.fwhm_xy[::-1]), 2).astype(int))
        opening, closing = scipy.ndimage.grey_opening, scipy.ndimage.grey_closing
        filtered = (opening(closing(self.target, size), size) + closing(opening(self.target, size), size)) / 2
        return self._normalize_error(np.sum((self.target - filtered) ** 2) - self.noise_energy) > _MAX_DETAIL_FRACTION

    @property
    def has_sharp_edges(self) -> bool:
        """Whether the target's features are resolved, but its edges are not."""
        return not (self.is_band_limited or self.is_too_fine)

    def compute_denoised_nrmse(self, image: np.ndarray, image_noise_energy: float = 0.0) -> float:
        """Return the NRMSE of `image`, in counts, without the target's noise and `image_noise_energy`."""
        scale = fit_brightness_scale(image, self.target) if self.shape_only else 1.0
        error_energy = np.sum((image / scale - self.target) ** 2) - self.noise_energy - image_noise_energy / scale**2
        return self._normalize_error(error_energy) if image.any() else 1.0

    def compute_resolved_nrmse(self, image: np.ndarray, image_noise_energy: float = 0.0) -> float:
        """Like `compute_denoised_nrmse`, but a target with sharp edges counts as blurred to the diffraction limit."""
        errors = [self.compute_denoised_nrmse(image, image_noise_energy)]
        for blurred in self._blurred_targets if self.has_sharp_edges else ():
            reference = blurred * fit_brightness_scale(image, blurred) if self.shape_only else blurred
            error_energy = max(np.sum((image - reference) ** 2) - image_noise_energy, 0)
            errors.append(float(np.sqrt(error_energy / np.sum(reference**2))))
        return min(errors)

    def is_met_by(self, image: np.ndarray, image_noise_energy: float = 0.0) -> bool:
        """Return whether `compute_resolved_nrmse` is within `MAX_FEASIBLE_NRMSE`."""
        return bool(
            np.sum((image - self.target) ** 2) <= MAX_FEASIBLE_NRMSE**2 * self._energy
            or self.compute_resolved_nrmse(image, image_noise_energy) <= MAX_FEASIBLE_NRMSE
        )

    def compute_ripple(self, image: np.ndarray) -> float | None:
        """Return the rms over the mean of `image` on the target's plateau, without pixel noise. None if it has none."""
        if (plateau := self._plateau) is None or (mean := image[plateau].mean()) <= 0:
            return None
        deviation = image / mean - 1

        def compute_autocovariance(lag: int) -> float:
            products = [
                (values[lag:] * values[:-lag])[mask[lag:] & mask[:-lag]]
                for values, mask in ((deviation, plateau), (deviation.T, plateau.T))
            ]
            return float(np.concatenate(products).mean())

        # White noise contributes only at a lag of 0, to which a parabola extrapolates from lags 1 and 2.
        return float(np.sqrt(max((4 * compute_autocovariance(1) - compute_autocovariance(2)) / 3, 0)))

    @cached_property
    def _plateau(self) -> np.ndarray | None:
        """The pixels of a flat top that are at least 1.3 FWHM from its edge."""
        is_flat = self.target >= 0.995 * self.target.max()
        if np.sum(self.target[is_flat] ** 2) < 0.3 * self._energy:
            return None
        size = tuple(2 * np.ceil(1.3 * self.fwhm_xy[::-1]).astype(int) + 1)
        plateau = scipy.ndimage.minimum_filter(is_flat, size, mode="constant")
        return plateau if (plateau[2:] & plateau[:-2]).sum() >= max(9, 0.1 * is_flat.sum()) else None

    @cached_property
    def _power_spectrum(self) -> np.ndarray:
        return scipy.fft.dctn(self.target.astype(float), norm="ortho") ** 2

    @cached_property
    def _blurred_targets(self) -> list[np.ndarray]:
        sigma_px = self.fwhm_xy[::-1] / FWHM_PER_SIGMA
        return [scipy.ndimage.gaussian_filter(self.target, fraction * sigma_px) for fraction in _BLUR_FRACTIONS]

    def _normalize_error(self, error_energy: float) -> float:
        return float(np.sqrt(max(error_energy, 0) / self._energy))


def compute_sensor_fwhm(px_per_cycle: np.ndarray, fwhm_cycles_xy: np.ndarray, blur_px: float) -> np.ndarray:
    """Return a spot's FWHM along the sensor's (x, y) in px, given that along the SLM's axes in cycles per pixel.

    `px_per_cycle` (2, 2) maps spatial frequency to sensor position, and `blur_px` is the σ of the camera's blur.
    """
    return np.sqrt(np.sum((px_per_cycle * fwhm_cycles_xy) ** 2, axis=1) + (FWHM_PER_SIGMA * blur_px) ** 2)
