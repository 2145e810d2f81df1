"""Measurement of drift and power, by registering an image against the expected one."""

from dataclasses import dataclass

import numpy as np
import scipy

_MAX_ITERATION_COUNT = 8


def create_reference_pattern(grid: int) -> np.ndarray:
    """Return the (grid, grid) f-matrix of the drift reference.

    Its three unequal spots reveal a rotated or mirrored camera, and do not saturate at twice the calibrated power.
    """
    f = np.zeros((grid, grid), np.complex64)
    low, high = round(0.15 * (grid - 1)), round(0.8 * (grid - 1))
    f[low, low], f[low, high], f[high, (low + high) // 2] = 1, 0.85j, -0.7
    return f


@dataclass(frozen=True)
class RegistrationResult:
    """The difference between an image and the expected one.

    Attributes:
        shift_xy: The image's displacement, in pixels.
        power_ratio: The image's gain relative to the expected one.
        residual_nrmse: The NRMSE that the shift and the gain leave unexplained, after smoothing of pixel noise.
    """

    shift_xy: np.ndarray
    power_ratio: float
    residual_nrmse: float


def register_images(image: np.ndarray, expected: np.ndarray, spot_px: float) -> RegistrationResult:
    """Fit `expected` to `image`, of the same shape, by a shift, a gain and an offset for ambient light.

    `spot_px` is the size of the finest detail, which sets the smoothing and the largest step.
    """
    image, expected = (
        scipy.ndimage.gaussian_filter(i, max(spot_px / 8, 0.7), mode="nearest") for i in (image, expected)
    )
    # scipy.signal has this correlation, but takes most of a second to import.
    padded_shape = 2 * np.array(image.shape)
    image_spectrum, expected_spectrum = (scipy.fft.rfft2(i - i.mean(), padded_shape) for i in (image, expected))
    correlation = scipy.fft.fftshift(scipy.fft.irfft2(image_spectrum * expected_spectrum.conj(), padded_shape))
    shift = np.array(np.unravel_index(correlation.argmax(), correlation.shape)) - padded_shape / 2
    spline, indices = scipy.ndimage.spline_filter(expected, mode="nearest"), np.indices(image.shape)
    for _ in range(_MAX_ITERATION_COUNT):
        source = indices - shift[:, None, None]
        is_inside = ((source >= 0) & (source <= np.array(image.shape)[:, None, None] - 1)).all(axis=0)
        shifted = scipy.ndimage.map_coordinates(spline, source, prefilter=False, mode="nearest")
        design_matrix = np.stack([shifted, np.ones_like(shifted), *np.gradient(shifted)], axis=-1)[is_inside]
        coefficients = np.linalg.lstsq(design_matrix, image[is_inside])[0]
        gain = coefficients[0]
        if gain < 1e-3:
            return RegistrationResult(shift_xy=np.zeros(2), power_ratio=0.0, residual_nrmse=1.0)
        step = np.clip(coefficients[2:] / gain, -spot_px / 2, spot_px / 2)
        shift -= step
        if np.abs(step).max() < 0.05:
            break
    # Signal that is shifted out of the window counts as residual; otherwise any edge of the pattern would match.
    residual_energy = (
        np.sum((design_matrix @ coefficients - image[is_inside]) ** 2) / gain**2
        + max(0, np.sum(expected**2) - np.sum(shifted[is_inside] ** 2)) / 4
    )
    return RegistrationResult(
        shift_xy=shift[::-1].copy(),
        power_ratio=float(gain),
        residual_nrmse=float(np.sqrt(residual_energy / np.sum(expected**2))),
    )
