"""The error between predicted and measured amplitudes, both (frames, frame_px, frame_px)."""

import numpy as np

from holo_lab.models.ptychography.forward_model import INTENSITY_EPSILON, MicroscopeGradients, MicroscopeModel

_MAX_FIT_PIXEL_COUNT = 4100


def compute_amplitude_loss(
    microscope: MicroscopeModel,
    spectrum: np.ndarray,
    measured: np.ndarray,
    weights: np.ndarray | None = None,
    include_optics: bool = False,
) -> tuple[np.ndarray, MicroscopeGradients]:
    """Return each frame's Σ (amplitude − measured)² / grid_px², and the gradients of half their weighted sum.

    `weights` (frames,) default to 1. `include_optics` is passed to `MicroscopeModel.compute_gradients`.
    """
    frame_errors = np.zeros(len(measured))

    def differentiate_loss(amplitudes: np.ndarray, frames: slice) -> np.ndarray:
        difference = amplitudes - measured[frames]
        frame_errors[frames] = sum_squares_per_frame(difference) / microscope.grid_px**2
        return difference if weights is None else difference * weights[frames, None, None]

    return frame_errors, microscope.compute_gradients(spectrum, differentiate_loss, include_optics)


def compute_frame_errors(microscope: MicroscopeModel, spectrum: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """Return each frame's Σ (amplitude − measured)² / grid_px²."""
    errors = [sum_squares_per_frame(chunk - measured[frames]) for frames, chunk in microscope.iter_amplitudes(spectrum)]
    return np.concatenate(errors) / microscope.grid_px**2


def sum_squares_per_frame(frames: np.ndarray) -> np.ndarray:
    """Return the sum of squares (frames,) of each real frame, as float64."""
    rows = frames.reshape(len(frames), -1)
    return np.vecdot(rows, rows).astype(float)


def fit_gain_and_background(predicted: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """Return the amplitudes `predicted` after fitting one gain and one background per frame to `measured`."""
    stride = measured[0].size // _MAX_FIT_PIXEL_COUNT * 2 + 1
    intensity = predicted**2 + INTENSITY_EPSILON
    intensity /= intensity.mean(axis=(1, 2), keepdims=True)
    model, target = (images.reshape(len(images), -1)[:, ::stride].astype(float) for images in (intensity, measured))
    basis = np.stack([model, np.ones_like(model)], axis=1)
    coefficients = np.tile(np.mean(target**2, axis=1, keepdims=True) / 2 + INTENSITY_EPSILON, 2)
    # Newton's method with bounded steps. It reaches zero background only in the limit, so that is fitted apart.
    for _ in range(6):
        power = (coefficients[:, None] @ basis)[:, 0]
        ratio = target / np.sqrt(power)
        hessians = (basis * (ratio / power)[:, None]) @ basis.mT
        steps = (np.linalg.pinv(hessians) @ (2 * basis @ (ratio - 1)[..., None]))[..., 0]
        coefficients = np.clip(coefficients + steps, coefficients / 5, coefficients * 5)
    for image, frame, (gain, background) in zip(intensity, measured, coefficients.tolist(), strict=True):
        amplitude = np.sqrt(image)
        fits = np.sqrt(gain * image + background), amplitude * (np.vdot(amplitude, frame) / amplitude.size)
        image[:] = min(fits, key=lambda fit: float(np.linalg.norm(fit - frame)))
    return intensity


def compute_residual(predicted: np.ndarray, measured: np.ndarray) -> float:
    """Return ‖predicted − measured‖ / ‖measured‖ over all frames."""
    return float(np.sqrt(sum_squares_per_frame(predicted - measured).sum() / sum_squares_per_frame(measured).sum()))
