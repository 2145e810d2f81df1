"""The model of a camera's response and noise."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from holo_lab.core.storage import Array, stored_record


@stored_record(intensity="light")
@dataclass(frozen=True)
class CameraModel:
    """The map from intensity, in full scales of a linear camera, to counts above the dark level.

    Attributes:
        intensity: The abscissae of the response table.
        counts: The increasing response table, which includes gain, gamma and a clipped black level.
        gain_map: (roi_px, roi_px) factor on the counts: diffraction efficiency, and fringes of the cover glass.
        background: (roi_px, roi_px) counts of incoherent stray light.
        blur_px: The σ of the Gaussian blur.
        gamma: The exponent of the response.
        pedestal: The square root of the ambient intensity, to which gamma applies too.
        dark_variance: A pixel's variance without signal, in counts².
        shot_variance: The increase of a pixel's variance per count.
    """

    intensity: Array
    counts: Array
    gain_map: Array
    background: Array
    blur_px: float
    gamma: float
    pedestal: float
    dark_variance: float
    shot_variance: float

    @cached_property
    def slope(self) -> np.ndarray:
        """The derivative of `counts` with respect to `intensity`."""
        return np.gradient(self.counts, self.intensity)

    def apply_response(self, intensity: np.ndarray) -> np.ndarray:
        """Return the counts for `intensity`, of any shape. Beyond the table, they follow the power law of `gamma`."""
        excess = np.maximum(intensity / self.intensity[-1], 1)
        return np.interp(intensity, self.intensity, self.counts) * excess**self.gamma

    def invert_response(self, counts: np.ndarray) -> np.ndarray:
        """Return the intensity for `counts`, of any shape: the inverse of `apply_response`."""
        excess = np.maximum(counts / self.counts[-1], 1)
        return np.interp(counts, self.counts, self.intensity) * excess ** (1 / self.gamma)

    def compute_counts(self, intensity: np.ndarray) -> np.ndarray:
        """Return the noise-free counts for `intensity` (..., roi_px, roi_px)."""
        return (self.apply_response(intensity) * self.gain_map + self.background).astype(np.float32)

    def compute_noise_energy(self, image: np.ndarray) -> float:
        """Return the expected sum of squared pixel noise, in counts², in one frame of `image`."""
        return float(self.dark_variance * image.size + self.shot_variance * max(image.sum(), 0))
