"""Measurement of how the twin's error of spot powers depends on the arrangement of the spots."""

from dataclasses import replace

import numpy as np

from holo_lab.calibration.whole_panel import probes
from holo_lab.calibration.whole_panel.linearized_camera import LinearizedCamera
from holo_lab.calibration.whole_panel.spot_measurement import measure_spots
from holo_lab.core.jobs import Job
from holo_lab.models.devices.pixel_response import PixelResponse
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.traps.layout import compute_layout, compute_lobe_radius_px
from holo_lab.models.whole_panel.traps.lobe_errors import predict_lobe_errors
from holo_lab.models.whole_panel.traps.uncertainty import COMMON_VARIANCE_FRACTION, PowerErrorModel, PowerErrorSample
from holo_lab.models.whole_panel.traps.wgs import SpotSolver
from holo_lab.models.whole_panel.twin import WholePanelTwin

_CLUSTER_CENTRES = np.array([(-0.7, -0.6), (0.6, -0.7), (0.1, 0.7)])
"""In half-widths of the field."""
_LARGE_SIDE_COUNT, _LARGE_PITCH_LOBES = 20, 4.5


def measure_power_error_model(
    camera: LinearizedCamera, twin: WholePanelTwin, response: PixelResponse, job: Job
) -> PowerErrorModel | None:
    """Fit the error model to three small, close arrays and a large one. None if too few spots are measurable.

    If the camera's `response` is uneven, each array takes two holograms, in whose difference the response cancels.
    """
    panel, rng = SlmForwardModel(twin), np.random.default_rng(1)
    arrays = [probes.create_cluster(panel, unit_xy, 7, 2.6) for unit_xy in _CLUSTER_CENTRES]
    large_xy = probes.create_cluster(panel, np.zeros(2), _LARGE_SIDE_COUNT, _LARGE_PITCH_LOBES)
    arrays.append(large_xy + rng.uniform(-1, 1, large_xy.shape) * panel.psf.lobe_px)

    def measure_sample(solver: SpotSolver) -> PowerErrorSample:
        job.report_progress("validating")
        spots = solver.spots
        solution = solver.render_solution(solver.run_iterations(np.exp(2j * np.pi * rng.random(len(spots))), 10))
        solution = replace(solution, lobes=(lobes := solver.predict_lobes(solution)))
        frame = probes.capture_probe_frame(camera, solver, solution, 0.7, 6 * panel.psf.radius_px)
        radius_px = compute_layout(panel, spots, camera.sensor_shape, camera.blur_px).radius_px
        measurement = measure_spots(frame, spots.xy, radius_px, np.ones(len(spots), bool))
        is_valid = ~measurement.is_saturated & (measurement.power > 8 * measurement.noise)
        measured = np.where(is_valid, measurement.power, np.nan)
        predicted = lobes.predict_readings(radius_px / compute_lobe_radius_px(panel.psf, spots))
        # These errors are predicted separately, or are the camera's.
        variance = (measurement.noise / measured) ** 2 + predict_lobe_errors(solver, solution) ** 2
        variance += response.compute_jitter_noise(camera.instrument.geometry.reference.jitter_px, radius_px) ** 2
        variance += 0 if response.is_uneven else response.camera_rms**2
        return PowerErrorSample(spots, lobes.power, np.log(measured / predicted), np.sqrt(variance))

    samples = []
    for xy in arrays:
        solver = SpotSolver(panel, probes.select_measurable_probes(panel, xy, camera.sensor_shape), job.run_checkpoint)
        sample = measure_sample(solver)
        if response.is_uneven:
            difference = sample.log_error - measure_sample(solver).log_error
            scale = 1 / np.sqrt(1 - COMMON_VARIANCE_FRACTION)
            sample = replace(sample, log_error=scale * difference / np.sqrt(2), noise=scale * sample.noise)
        samples.append(sample)
    if (model := PowerErrorModel.fit_samples(panel, samples)) is None:
        return None
    # The fit of the efficiency has absorbed some of an uneven camera's response. Four arrays can miss its other errors,
    # which grow with the twin's error of the powers that it was fitted to.
    field_variance = model.field_variance + response.is_uneven * response.smooth_rms**2
    return replace(model, field_variance=max(field_variance, response.twin_rms**2))
