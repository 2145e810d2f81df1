"""Validation of a twin on held-out frames, with the likely cause of a failure."""

import logging

import numpy as np

from holo_lab.calibration.common.records import ValidationResult
from holo_lab.calibration.common.registration import register_images
from holo_lab.core.settings import CalibrationThresholds
from holo_lab.models.aperture.encoding import HologramEncoder
from holo_lab.models.aperture.frame_set import FrameSet
from holo_lab.models.aperture.grids import ImageGrid
from holo_lab.models.aperture.prediction import ImagePredictor
from holo_lab.models.aperture.twin import ApertureTwin
from holo_lab.models.numerics.metrics import compute_nrmse

_logger = logging.getLogger(__name__)


def validate_twin(
    twin: ApertureTwin,
    encoder: HologramEncoder,
    fitted: FrameSet,
    held_out: FrameSet,
    repeats: FrameSet | None,
    thresholds: CalibrationThresholds,
) -> ValidationResult:
    """Score `twin` on the frames named in `CalibrationFrames`. Without `repeats`, its noise model gives the floor."""
    predict_image, measured = ImagePredictor(twin, encoder), held_out.images
    predicted = np.array([predict_image(f) for f in held_out.f])
    energy = (measured**2).sum(axis=(1, 2)) + 1e-9
    # Errors are compared within the aperture's passband, which excludes most pixel noise.
    grid = ImageGrid.from_roi(encoder.roi_px, ImageGrid.compute_node_count(encoder, 3))

    def compute_noise_energies(images: np.ndarray) -> np.ndarray:
        return np.array([twin.camera.compute_noise_energy(image) for image in images])

    def compute_excess_mse(difference: np.ndarray, images: np.ndarray, noisy_term_count: int) -> float:
        """Return the mean squared NRMSE beyond pixel noise, which is relatively larger in dim `images`."""
        noise = compute_noise_energies(images) * len(grid.downsampling_matrix) ** 2 / images[0].size
        in_band = (grid.upsample_values(grid.downsample_pixels(difference)) ** 2).sum(axis=(1, 2))
        return float(np.mean((in_band - noisy_term_count * noise) / ((images**2).sum(axis=(1, 2)) + 1e-9)))

    if repeats is None:
        noise_floor, repeat_mse = np.sqrt(2 * compute_noise_energies(measured) / energy).mean(), 0.0
    else:
        originals = measured[: len(repeats)]
        noise_floor = compute_nrmse(repeats.images, originals).mean()
        repeat_mse = compute_excess_mse(repeats.images - originals, originals, 2)
    # If the twin overestimates the camera's noise, `repeat_mse` is negative by as much, so the bias cancels.
    model_error = np.sqrt(max(compute_excess_mse(predicted - measured, measured, 1) - repeat_mse / 2, 0))
    instability = np.sqrt(max(repeat_mse, 0))

    reason = None
    metrics = {"model_error": model_error, "instability": instability, "noise_floor": noise_floor}
    violations = " ".join(
        f"The {name.replace('_', ' ')} is {value:.3f}, and {thresholds.format_limit(f'max_{name}')}."
        for name, value in metrics.items()
        if not value <= getattr(thresholds, f"max_{name}")
    )
    if violations:
        _logger.warning("The twin failed validation. %s", violations)
        if repeats is not None and instability > max(model_error / 2, 0.1):
            reason = _diagnose_instability(repeats.images, measured, encoder.spot_px)
        elif noise_floor > thresholds.max_noise_floor:
            reason = "the frames are mostly noise. Lower the camera's gain, shut out ambient light, or raise the power."
        else:
            fit_residuals = np.array([predict_image(f) for f in fitted.f]) - fitted.images
            fit_mse = compute_excess_mse(fit_residuals, fitted.images, 1)
            reason = (
                "the bench changed during the calibration. Let it warm up, and keep the table still."
                if fit_mse - repeat_mse / 2 < model_error**2 / 4
                else "the image in the ROI is not that of one coherent beam through the aperture. "
                "Look for a stray order or a reflection in the ROI, a display that is scaled, or automatic gain or "
                "sharpening in the camera."
            )
        reason = f"{reason} {violations}"
    errors = np.sqrt(((predicted - measured) ** 2).sum(axis=(1, 2)) / energy)
    worst_index = errors.argmax()
    return ValidationResult(
        nrmse=float(errors.mean()),
        noise_floor_nrmse=float(noise_floor),
        model_error=float(model_error),
        rejection_reason=reason,
        measured=measured[worst_index],
        predicted=predicted[worst_index],
    )


def _diagnose_instability(repeated: np.ndarray, originals: np.ndarray, spot_px: float) -> str:
    """Describe the largest contribution to the difference between two images of one hologram."""
    registrations = [register_images(*images, spot_px) for images in zip(repeated, originals, strict=False)]
    power_noise = np.sqrt(np.mean([(result.power_ratio - 1) ** 2 for result in registrations]))
    shift_px = np.sqrt(np.mean([result.shift_xy @ result.shift_xy for result in registrations]))
    residual = np.mean([result.residual_nrmse for result in registrations])
    causes = [
        (
            power_noise,
            f"the power changes by {power_noise:.0%} from frame to frame. Check the laser, and the SLM's flicker.",
        ),
        (
            2 * shift_px / spot_px,
            f"the beam jitters by {shift_px:.1f} px. Look for vibration, draughts or a loose mount.",
        ),
        (
            1.5 * residual,
            f"two images of one hologram differ by an NRMSE of {residual:.2f}. The SLM may need a longer settle_ms, "
            "or the camera may return stale frames; the bench check (doctor) measures both.",
        ),
    ]
    return max(causes)[1]
