"""Camera feedback for beam shaping: measure the image, estimate the twin's error, and solve again."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.calibration.common.drift_compensation import BEAM_BLOCKED_MESSAGE, REFERENCE_LOST_MESSAGE
from holo_lab.calibration.whole_panel.linearized_camera import IntensityFrame, LinearizedCamera
from holo_lab.core.errors import BeamBlockedError, OpticalSignalError, Remedy
from holo_lab.core.jobs import Job
from holo_lab.models.devices.pixel_response import estimate_flat_field
from holo_lab.models.devices.slm_response import PHASE_STEP_COUNT
from holo_lab.models.numerics.metrics import compute_nrmse, fit_brightness_scale
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.shaping.propagator import WindowPropagator

logger = logging.getLogger(__name__)

_SMOOTHING_LOBES = 0.25
_MIN_POWER_RATIO = 0.05
"""Of the measured to the expected power in the window."""
_MAX_MODEL_NRMSE = 0.9
_SHIFT_DISTANCE_COUNT = 4
"""The flat field takes two frames at each distance."""


@dataclass(frozen=True)
class ShapeMeasurement:
    """A hologram with its expected and measured intensity on the window's pixels."""

    steps: ArrayOrTensor
    expected_intensity: np.ndarray
    intensity: np.ndarray
    noise_energy: float
    """The expected sum of squared pixel noise, with the camera's response if no flat field has removed it."""


def correct_shape(
    camera: LinearizedCamera,
    propagator: WindowPropagator,
    steps: ArrayOrTensor,
    target: np.ndarray,
    shape_only: bool,
    correction_count: int,
    solve_again: Callable[[np.ndarray], ArrayOrTensor],
    job: Job,
) -> ShapeMeasurement | None:
    """Measure `correction_count` + 1 holograms and return the best, or None if every frame was saturated.

    The zero order is masked, since no hologram changes it. Before the first correction, the flat field of an uneven
    camera is measured in further frames, and all intensities are divided by it.

    Args:
        camera: Shows the holograms and captures the frames.
        propagator: The window's forward model.
        steps: The first hologram.
        target: The intensity on the window's pixels.
        shape_only: Whether the absolute brightness is free.
        correction_count: The number of feedback iterations.
        solve_again: Returns a new hologram for the twin's intensity error on `propagator.grid`.
        job: For cancellation.
    """
    model_error, fill, panel, window = np.zeros_like(target), 0.6, propagator.panel, propagator.window
    y, x = np.mgrid[window.slices]
    is_valid = ~panel.is_on_zero_order(np.column_stack([x.ravel(), y.ravel()]), 1.5).reshape(x.shape)
    candidates: list[tuple[float, ShapeMeasurement]] = []
    flat_field: np.ndarray | float = 1.0
    for iteration in range(correction_count + 1):
        job.run_checkpoint()
        expected = propagator.predict_intensity(steps) + model_error
        exposure_s = camera.compute_exposure(float(expected.max()), fill)
        frame = camera.capture_frame(panel.encode_levels(steps), window, exposure_s)
        if (saturated_count := frame.is_saturated[is_valid].sum()) > 1 + 0.002 * frame.is_saturated.size:
            logger.info("Discarding a shape frame with %d saturated pixels at %.3g s", saturated_count, exposure_s)
            fill /= 2.5
            continue
        is_dark = is_valid & (scipy.ndimage.maximum_filter(expected, 5) < 0.01 * expected.max())
        background = np.mean((frame.intensity - expected)[is_dark]) if is_dark.mean() > 0.1 else 0.0
        measured = (frame.intensity - background) / flat_field
        masked = np.where(is_valid, measured, expected)
        if masked.sum() < _MIN_POWER_RATIO * expected.sum():
            raise BeamBlockedError(
                f"The window has {masked.sum() / expected.sum():.1%} of the expected power, below the limit of "
                f"{_MIN_POWER_RATIO:.0%}. {BEAM_BLOCKED_MESSAGE}"
            )
        brightness = fit_brightness_scale(masked, expected)
        if (model_nrmse := compute_nrmse(masked, expected * brightness)) > _MAX_MODEL_NRMSE:
            raise OpticalSignalError(
                f"The image differs from the prediction by an NRMSE of {model_nrmse:.2f}, above the limit of "
                f"{_MAX_MODEL_NRMSE}. {REFERENCE_LOST_MESSAGE}",
                Remedy.CALIBRATE,
            )
        if not candidates and iteration < correction_count and camera.pixel_response.is_uneven:
            flat_field = _measure_flat_field(camera, propagator, steps, frame, float(background), is_valid, job)
            measured = measured / flat_field
            masked = np.where(is_valid, measured, expected)
        noise_energy = float(frame.variance.sum())
        if not correction_count:
            noise_energy += camera.pixel_response.camera_rms**2 * float(np.sum(masked**2))
        measurement = ShapeMeasurement(
            steps=steps, expected_intensity=expected, intensity=measured, noise_energy=noise_energy
        )
        target_scale = fit_brightness_scale(masked, target) if shape_only else 1.0
        candidates.append((float(compute_nrmse(masked, target * target_scale)), measurement))
        if iteration < correction_count:
            # A brightness change within the laser's noise is not a model error, and with `shape_only` none is.
            tolerance = 2 * camera.instrument.geometry.reference.power_noise
            power_ratio = brightness if shape_only else np.clip(brightness, 1 - tolerance, 1 + tolerance)
            sigma_px = _SMOOTHING_LOBES * panel.psf.lobe_px
            model_error = model_error + _filter_innovation(
                masked / power_ratio - expected, sigma_px, measurement.noise_energy, len(candidates)
            )
            steps = solve_again(propagator.resample_from_window(model_error))
            fill = 0.75 / (brightness if shape_only else 1)
    if not candidates:
        return None
    # Camera noise hides small improvements, so the latest hologram is preferred unless it is clearly worse.
    best_nrmse = min(nrmse for nrmse, _ in candidates)
    return next(measurement for nrmse, measurement in reversed(candidates) if nrmse <= 1.1 * best_nrmse)


def _measure_flat_field(
    camera: LinearizedCamera,
    propagator: WindowPropagator,
    steps: ArrayOrTensor,
    first_frame: IntensityFrame,
    background: float,
    is_valid: np.ndarray,
    job: Job,
) -> np.ndarray:
    """Return the camera's relative response in the window, from `first_frame` of `steps` and shifted copies of it.

    `background` is the intensity without a beam, and `is_valid` masks the window's usable pixels.
    """
    panel, window, to_frequency = (
        propagator.panel,
        propagator.window,
        propagator.panel.twin.field.sensor_xy_to_frequency,
    )
    distances_px = np.geomspace(max(panel.psf.lobe_px, 2), max(min(window.shape) / 4, 5), _SHIFT_DISTANCE_COUNT)
    offsets = np.outer(distances_px * np.exp(2.4j * np.arange(len(distances_px))), [1, 1j]).ravel()
    shifts_xy = np.rint([(0, 0), *zip(offsets.real, offsets.imag, strict=True)]).astype(int)
    y_px, x_px = map(compute_pixel_positions, panel.twin.shape)
    jitter_px = np.hypot(camera.instrument.geometry.reference.jitter_px, 0.05)
    log_ratios, weights = [], []
    for shift_xy in shifts_xy:
        job.run_checkpoint()
        frame, shifted_steps = first_frame, steps
        if shift_xy.any():
            cycles_x, cycles_y = to_frequency(window.centre_xy + shift_xy) - to_frequency(window.centre_xy)
            tilt_rad = 2 * np.pi * ((cycles_x * x_px + cycles_y * y_px[:, None]) % 1).astype(np.float32)
            shifted_steps = (steps + panel.quantize_phase(panel.backend.to_device(tilt_rad))) & (PHASE_STEP_COUNT - 1)
            frame = camera.capture_frame(panel.encode_levels(shifted_steps), window, first_frame.exposure_s)
        predicted = propagator.predict_intensity(shifted_steps)
        if not shift_xy.any():
            peak = float(predicted.max())
        predicted = np.maximum(predicted, 1e-3 * peak)
        # Noise, pointing jitter at edges, and the interference of stray light with an amplitude of 1% of the peak's.
        variance = frame.variance + jitter_px**2 * np.sum(np.square(np.gradient(predicted)), axis=0)
        variance = variance + 0.02**2 * predicted * np.maximum(predicted, peak)
        is_usable = is_valid & ~frame.is_saturated & (predicted > 0.05 * peak) & (frame.intensity > background)
        log_ratios.append(np.log(np.where(is_usable, (frame.intensity - background) / predicted, 1)))
        weights.append(is_usable * predicted**2 / variance)
    return np.exp(estimate_flat_field(np.array(log_ratios), np.array(weights), shifts_xy)).astype(np.float32)


def _filter_innovation(innovation: np.ndarray, sigma_px: float, noise_energy: float, frame_count: int) -> np.ndarray:
    """Return the update of the model error: the smoothed `innovation`, scaled by a Kalman gain."""
    smoothed = scipy.ndimage.gaussian_filter(innovation, sigma_px, mode="nearest")
    smoothed_noise = noise_energy / max(4 * np.pi * sigma_px**2, 1)
    error_energy = max(float(np.sum(smoothed**2)) - smoothed_noise, smoothed_noise / frame_count)
    smoothed += scipy.ndimage.gaussian_filter(innovation - smoothed, sigma_px, mode="nearest")
    return 0.9 * error_energy / (error_energy + smoothed_noise) * smoothed
