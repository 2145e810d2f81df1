"""Separation of a camera's uneven pixel response (gain variation, fringes, dust) from the light that it measures.

The response is fixed on the sensor. The twin's error instead changes with a hologram's phases, and follows a shifted
pattern. Anything else that is fixed in the focal plane and as weak as the response is attributed to the camera too.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.core.storage import stored_record

MAX_LOG_RESPONSE = np.log(1.5)
"""A larger deviation is attributed to the light, as behind a stop."""
_MAX_EVEN_RMS = 0.004
_MIN_DUST_DEPTH = 0.04
_FLAT_FIELD_PRIOR_WIDTH = 0.1


@stored_record()
@dataclass(frozen=True)
class PixelResponse:
    """The statistics of a bench's spot photometry, as rms errors of one spot's log power.

    Attributes:
        camera_rms: The part that the camera's response causes.
        twin_rms: The part that changes with the hologram, net of noise.
        ghosts: (x offset, y offset, relative power) of each displaced copy of the pattern. Their light is the same in
            every hologram of an array, so it would be attributed to the camera. Measured only if `is_uneven`.
    """

    camera_rms: float = 0.0
    twin_rms: float = 0.0
    ghosts: tuple[tuple[float, float, float], ...] = ()

    @property
    def is_uneven(self) -> bool:
        """Whether feedback must measure the response to reach the uniformity that it has with an ideal camera."""
        return self.camera_rms > _MAX_EVEN_RMS

    @property
    def smooth_rms(self) -> float:
        """The part of `camera_rms` that is assumed to be too smooth to tell from the diffraction efficiency."""
        return self.camera_rms / 2

    def compute_jitter_noise(self, jitter_px: float, radius_px: np.ndarray) -> np.ndarray:
        """Return the relative noise of spots of `radius_px` that the pointing's `jitter_px` moves over the response.

        The response varies on no finer scale than a spot's radius.
        """
        return self.camera_rms * np.minimum(2 * jitter_px / radius_px, 1)


def compute_robust_variance(values: np.ndarray) -> float:
    """Return the variance of `values` (n,), with outliers clipped to four robust standard deviations."""
    deviation = values - np.median(values)
    limit = 4 * 1.483 * np.median(np.abs(deviation))
    return float(np.clip(deviation, -limit, limit).var(ddof=1))


def find_shadowed_spots(log_ratio: np.ndarray) -> np.ndarray:
    """Return whether each log(measured / predicted power), (n,) with a median of 0, is a dim outlier, as under dust."""
    threshold = max(_MIN_DUST_DEPTH, 5 * 1.483 * float(np.median(np.abs(log_ratio))))
    return (log_ratio < -threshold) & (log_ratio > -MAX_LOG_RESPONSE)


def estimate_flat_field(log_ratios: np.ndarray, weights: np.ndarray, shifts_xy: np.ndarray) -> np.ndarray:
    """Return the log response (rows, columns) from shifted frames of one pattern (Kuhn, Lin and Loranz 1991).

    It is the weighted least-squares solution of log_ratios[k](x) = response(x) + error(x − shifts_xy[k]) + gain[k].

    Args:
        log_ratios: (frames, rows, columns) log(measured / predicted intensity).
        weights: Their inverse variances, of the same shape.
        shifts_xy: (frames, 2) integer displacements of the pattern in pixels.
    """
    shape, margin = log_ratios.shape[1:], int(np.abs(shifts_xy).max())
    boxes = [np.s_[margin - y : margin - y + shape[0], margin - x : margin - x + shape[1]] for x, y in shifts_xy]

    def sum_aligned(images: np.ndarray) -> np.ndarray:
        total = np.zeros((shape[0] + 2 * margin, shape[1] + 2 * margin))
        for box, image in zip(boxes, images, strict=True):
            total[box] += image
        return total

    pattern_weight, frame_weight = sum_aligned(weights) + 1e-9, weights.sum(axis=(1, 2), keepdims=True) + 1e-9

    def remove_pattern(images: np.ndarray) -> np.ndarray:
        pattern = sum_aligned(weights * images) / pattern_weight
        return images - np.array([pattern[box] for box in boxes])

    for _ in range(3):  # the frames' gains
        gain = np.sum(weights * remove_pattern(log_ratios), axis=(1, 2), keepdims=True) / frame_weight
        log_ratios = log_ratios - gain

    def apply_normal_matrix(response: np.ndarray) -> np.ndarray:
        image = response.reshape(shape)
        return (np.sum(weights * remove_pattern(image), axis=0) + image / _FLAT_FIELD_PRIOR_WIDTH**2).ravel()

    size, diagonal = shape[0] * shape[1], weights.sum(axis=0).ravel() + _FLAT_FIELD_PRIOR_WIDTH**-2
    response, _ = scipy.sparse.linalg.cg(
        scipy.sparse.linalg.LinearOperator((size, size), apply_normal_matrix, dtype=float),
        np.sum(weights * remove_pattern(log_ratios), axis=0).ravel(),
        maxiter=25,
        M=scipy.sparse.diags(1 / diagonal),
    )
    return np.clip(response.reshape(shape), -MAX_LOG_RESPONSE, MAX_LOG_RESPONSE)
