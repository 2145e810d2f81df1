"""Measurement of how much of the error of spot powers is the camera's pixel response."""

import logging
from dataclasses import replace

import numpy as np

from holo_lab.calibration.whole_panel import probes
from holo_lab.calibration.whole_panel.linearized_camera import LinearizedCamera
from holo_lab.calibration.whole_panel.spot_measurement import compute_log_ratio, measure_spots
from holo_lab.core.jobs import Job
from holo_lab.models.devices.pixel_response import MAX_LOG_RESPONSE, PixelResponse, compute_robust_variance
from holo_lab.models.whole_panel.fit.regression import TERM_DEGREES
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.ghost_images import find_ghost_images
from holo_lab.models.whole_panel.photometry import estimate_background
from holo_lab.models.whole_panel.traps.layout import compute_layout
from holo_lab.models.whole_panel.traps.wgs import SpotSolver
from holo_lab.models.whole_panel.twin import WholePanelTwin

_MIN_SPOT_COUNT = 8
_logger = logging.getLogger(__name__)


def measure_pixel_response(camera: LinearizedCamera, twin: WholePanelTwin, job: Job) -> PixelResponse | None:
    """Return the statistics from two holograms of the same spots over the field. None if too few are measurable."""
    job.report_progress("validating")
    panel, rng, log_ratios = SlmForwardModel(twin), np.random.default_rng(2), []
    spots = probes.select_measurable_probes(panel, probes.create_jittered_grid(panel, 130, 7, rng), camera.sensor_shape)
    solver = SpotSolver(panel, spots, job.run_checkpoint)
    radius_px = compute_layout(panel, spots, camera.sensor_shape, camera.blur_px).radius_px
    for _ in range(2):
        solution = solver.render_solution(solver.run_iterations(np.exp(2j * np.pi * rng.random(len(spots))), 10))
        frame = probes.capture_probe_frame(camera, solver, solution, 0.7, 6 * panel.psf.radius_px)
        measurement = measure_spots(frame, spots.xy, radius_px, np.ones(len(spots), bool))
        log_ratios.append(compute_log_ratio(measurement, solver.predict_lobes(solution).power))
    response = _split_variance(np.array(log_ratios), measurement.noise / np.maximum(measurement.power, 1e-12))
    if response and response.is_uneven:
        intensity, frame_xy = frame.intensity - estimate_background(frame.intensity), spots.xy - frame.window[:2]
        ghosts = find_ghost_images(intensity, frame_xy, measurement.power, panel.psf.radius_px)
        response = replace(response, ghosts=ghosts)
    _logger.info("The errors of spot powers divide into %s", response)
    return response


def remove_response_from_efficiency(
    twin: WholePanelTwin, response: PixelResponse, sensor_shape: tuple[int, int]
) -> WholePanelTwin:
    """Return `twin` without the high-order part of its efficiency, as far as wide fringes on the camera explain it."""
    panel, field = SlmForwardModel(twin), twin.field
    xy = probes.create_jittered_grid(panel, 400, 2, np.random.default_rng(0))
    terms = field.evaluate_basis(probes.select_measurable_probes(panel, xy, sensor_shape).xy)
    is_low_order, low_order = TERM_DEGREES <= 2, np.zeros_like(field.log_efficiency)
    low_order[is_low_order] = np.linalg.lstsq(terms[:, is_low_order], terms @ field.log_efficiency, rcond=1e-3)[0]
    high_order = field.log_efficiency - low_order
    camera_share = min(response.smooth_rms**2 / (np.mean((terms @ high_order) ** 2) + 1e-12), 1)
    return replace(twin, field=replace(field, log_efficiency=field.log_efficiency - camera_share * high_order))


def _split_variance(log_ratios: np.ndarray, noise: np.ndarray) -> PixelResponse | None:
    """Split `log_ratios` (2, n), with a camera `noise` of (n,), into a common and an independent part."""
    common, is_used = log_ratios.mean(axis=0), np.isfinite(log_ratios).all(axis=0)
    if is_used.any():
        is_used &= np.abs(common - np.median(common[is_used])) < MAX_LOG_RESPONSE
    if is_used.sum() < _MIN_SPOT_COUNT:
        return None
    independent_variance = compute_robust_variance((log_ratios[0] - log_ratios[1])[is_used]) / 2
    covariance = compute_robust_variance(common[is_used]) - independent_variance / 2
    # Two standard errors are subtracted, so that an even camera is not taken for an uneven one.
    camera_variance = max(covariance - 2 * independent_variance / np.sqrt(is_used.sum()), 0)
    twin_variance = max(independent_variance - np.mean(noise[is_used] ** 2), independent_variance / 4)
    return PixelResponse(float(np.sqrt(camera_variance)), float(np.sqrt(twin_variance)))
