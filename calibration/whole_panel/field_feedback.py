"""Measuring the complex field of a hologram with the camera, and correcting the hologram from it."""

import logging
from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.calibration.common.drift_compensation import MIN_SIGNAL_RATIO, create_beam_blocked_error
from holo_lab.calibration.whole_panel.linearized_camera import IntensityFrame, LinearizedCamera
from holo_lab.core.jobs import Job
from holo_lab.core.records import Roi
from holo_lab.models.numerics.transforms import ArrayOrTensor, compute_intensity
from holo_lab.models.whole_panel.fields.propagator import FieldPropagator, compute_fidelity
from holo_lab.models.whole_panel.fields.retrieval import PhaseRetrieval
from holo_lab.models.whole_panel.fields.solver import FieldSolver, FieldState
from holo_lab.models.whole_panel.frequency_grid import sample_image

_FILL = 0.7
_MAX_RESIDUAL_NRMSE = 0.15
"""A retrieved field that explains its frames worse than this is discarded."""
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FieldMeasurement:
    """A `state` with its measured `field` on the grid, if it could be retrieved, and its image on the window."""

    state: FieldState
    field: np.ndarray | None
    intensity: np.ndarray


def correct_field(
    camera: LinearizedCamera,
    solver: FieldSolver,
    state: FieldState,
    target: np.ndarray,
    correction_count: int,
    job: Job,
) -> FieldMeasurement:
    """Measure up to `correction_count` + 1 holograms for the `target` on the grid, and return the best.

    Each measurement takes five frames, and one more if a frame is saturated.
    """
    propagator = solver.propagator
    retrieval, mask = PhaseRetrieval(propagator, target), propagator.window_mask
    candidates: list[tuple[float, FieldMeasurement]] = []
    for iteration in range(correction_count + 1):
        job.report_progress("measuring the field", iteration, correction_count + 1)
        field, intensity = _measure_field(camera, propagator, retrieval, state.steps, job)
        fidelity = 0.0 if field is None else compute_fidelity(field[mask], target[mask])
        candidates.append((1 - fidelity, FieldMeasurement(state, field, intensity)))
        if field is None:
            break
        if iteration < correction_count:
            state = solver.correct_state(state, field[None])
    min_error = min(error for error, _ in candidates)
    return next(measurement for error, measurement in reversed(candidates) if error <= 1.1 * min_error + 1e-9)


def _measure_field(
    camera: LinearizedCamera, propagator: FieldPropagator, retrieval: PhaseRetrieval, steps: ArrayOrTensor, job: Job
) -> tuple[np.ndarray | None, np.ndarray]:
    """Return the field of `steps` on the grid, or None if the frames do not determine it, and its window's image."""
    panel, window, sensor_xy = propagator.panel, propagator.window, propagator.grid.compute_sensor_xy()
    holograms = retrieval.create_holograms(steps)
    predicted = np.array([propagator.compute_plane_fields(hologram)[0] for hologram in holograms])
    frame_window = camera.compute_bounding_window(sensor_xy.reshape(-1, 2), 3)
    is_usable = panel.twin.field.contains_points(sensor_xy, panel.psf.lobe_px)
    is_usable &= ~panel.is_on_zero_order(sensor_xy.reshape(-1, 2), 1.5).reshape(is_usable.shape)
    frames, fill, exposed = [], _FILL, is_usable if is_usable.any() else ~is_usable
    for hologram, field in zip(holograms, predicted, strict=True):
        job.run_checkpoint()
        levels, peak = panel.encode_levels(hologram), float(compute_intensity(field)[exposed].max())
        frame = camera.capture_frame(levels, frame_window, camera.compute_exposure(peak, fill))
        if fill == _FILL and (count := _find_saturated_points(frame, sensor_xy)[is_usable].sum()) > 4:
            _logger.info("Retaking a field frame with %d saturated points at %.3g s", count, frame.exposure_s)
            fill /= 2.5
            frame = camera.capture_frame(levels, frame_window, camera.compute_exposure(peak, fill))
        frames.append(frame)
    sigma_px, inside = propagator.grid.antialiasing_sigma_px, np.ones(frame_window.shape)
    images = np.array(
        [sample_image(scipy.ndimage.gaussian_filter(f.intensity, sigma_px), frame_window, sensor_xy) for f in frames]
    )
    is_usable &= sample_image(scipy.ndimage.minimum_filter(inside, 5, mode="constant"), frame_window, sensor_xy, 0) > 0
    is_valid = np.array([is_usable & ~_find_saturated_points(frame, sensor_xy) for frame in frames])
    intensity = frames[0].intensity[Roi(window.x - frame_window.x, window.y - frame_window.y, *window[2:]).slices]
    if is_valid.sum(axis=(1, 2)).min() < 0.2 * propagator.window_mask.sum():
        _logger.warning("The field is not measured: under 20% of the window is usable and unsaturated")
        return None, intensity
    expected = compute_intensity(predicted[0])[is_valid[0]]
    if (signal_ratio := float(images[0][is_valid[0]].std() / expected.std())) < MIN_SIGNAL_RATIO:
        raise create_beam_blocked_error(signal_ratio)
    is_dark = expected < 0.01 * expected.max()
    if is_dark.mean() > 0.1:
        intensity = intensity - np.median((images[0][is_valid[0]] - expected)[is_dark])
    retrieved = retrieval.retrieve_field(predicted, images, is_valid, job.run_checkpoint)
    if not retrieved.residual_nrmse <= _MAX_RESIDUAL_NRMSE:
        _logger.warning(
            "The field's fit leaves an NRMSE of %.2f, above %.2f", retrieved.residual_nrmse, _MAX_RESIDUAL_NRMSE
        )
        return None, intensity
    return retrieved.field, intensity


def _find_saturated_points(frame: IntensityFrame, sensor_xy: np.ndarray) -> np.ndarray:
    is_near = scipy.ndimage.maximum_filter(frame.is_saturated.astype(np.float32), 3)
    return sample_image(is_near, frame.window, sensor_xy, 0) > 0
