"""Images of other planes than the camera's, taken by adding defocus on the SLM, and feedback from them."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
import scipy

from holo_lab.calibration.common.drift_compensation import MIN_SIGNAL_RATIO, create_beam_blocked_error
from holo_lab.calibration.whole_panel.linearized_camera import LinearizedCamera
from holo_lab.core.jobs import Job
from holo_lab.models.numerics.metrics import compute_nrmse, fit_brightness_scale
from holo_lab.models.numerics.transforms import ArrayOrTensor, compute_intensity
from holo_lab.models.whole_panel.fields.propagator import FieldPropagator, refocus_hologram
from holo_lab.models.whole_panel.fields.solver import FieldSolver, FieldState

_FILLS = (0.7, 0.25, 0.05)
"""The fraction of saturation that the predicted peak reaches, in a frame and in its retakes."""
_SMOOTHING_LOBES = 0.25
_INTENSITY_FLOOR = 0.1
"""Of the peak. Below it, an intensity error says little about the field."""
_logger = logging.getLogger(__name__)


def measure_planes(
    camera: LinearizedCamera,
    propagator: FieldPropagator,
    steps: ArrayOrTensor,
    depths_waves: Sequence[float],
    expected: np.ndarray,
    job: Job,
) -> np.ndarray:
    """Return the intensities (planes, rows, columns) of the hologram `steps` on the window, without the background.

    `expected`, of the same shape, sets the exposures. A pixel that stays saturated is NaN.
    """
    panel, images = propagator.panel, []
    for index, (z_waves, image) in enumerate(zip(depths_waves, expected, strict=True)):
        job.report_progress("measuring the planes", index, len(expected))
        levels = panel.encode_levels(refocus_hologram(panel, steps, z_waves))
        for fill in _FILLS:
            frame = camera.capture_frame(levels, propagator.window, camera.compute_exposure(float(image.max()), fill))
            if (saturated_count := frame.is_saturated.sum()) <= 1:
                break
            _logger.info("The frame at z = %.3g waves has %d saturated pixels", z_waves, saturated_count)
        is_dark = scipy.ndimage.maximum_filter(image, 5) < 0.02 * image.max()
        background = np.mean((frame.intensity - image)[is_dark]) if is_dark.mean() > 0.1 else 0.0
        images.append(np.where(frame.is_saturated, np.nan, frame.intensity - background))
    return np.array(images, np.float32)


def predict_planes(propagator: FieldPropagator, fields: Iterable[np.ndarray]) -> np.ndarray:
    """Return the camera's intensities (planes, rows, columns) on the window, for `fields` on the grid."""
    return np.array([propagator.convert_to_image(field) for field in fields])


def correct_planes(
    camera: LinearizedCamera,
    solver: FieldSolver,
    state: FieldState,
    depths_waves: Sequence[float],
    targets: np.ndarray,
    correction_count: int,
    job: Job,
) -> tuple[FieldState, np.ndarray]:
    """Measure `correction_count` + 1 holograms plane by plane, and return the best with its intensities.

    `targets` (planes, rows, columns) are intensities on the window, each at a free scale.
    """
    propagator, candidates = solver.propagator, []
    sigma_px = _SMOOTHING_LOBES * propagator.panel.psf.lobe_px
    for iteration in range(correction_count + 1):
        fields = state.fields + state.model_error
        expected = predict_planes(propagator, fields)
        measured = measure_planes(camera, propagator, state.steps, depths_waves, expected, job)
        measured = np.where(np.isnan(measured), expected, measured)
        if (signal_ratio := float(measured.std() / expected.std())) < MIN_SIGNAL_RATIO:
            raise create_beam_blocked_error(signal_ratio)
        candidates.append((float(np.mean(compute_shape_errors(measured, targets))), state, measured))
        if iteration == correction_count:
            break
        errors = np.array(
            [
                propagator.resample_from_window(
                    scipy.ndimage.gaussian_filter(image / fit_brightness_scale(image, model) - model, sigma_px)
                )
                for image, model in zip(measured, expected, strict=True)
            ]
        )
        intensity = compute_intensity(fields)
        floor = _INTENSITY_FLOOR * intensity.max(axis=(1, 2), keepdims=True)
        update = fields * errors / (2 * intensity + floor)
        state = solver.refine_state(state, (state.model_error + update).astype(np.complex64))
    return min(candidates, key=lambda candidate: candidate[0])[1:]


def compute_shape_errors(images: np.ndarray, targets: np.ndarray) -> list[float]:
    """Return the NRMSE of each of `images` against the best multiple of its target."""
    pairs = zip(images, targets, strict=True)
    return [float(compute_nrmse(image, target * fit_brightness_scale(image, target))) for image, target in pairs]
