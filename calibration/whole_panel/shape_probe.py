"""The twin's error on a held-out flat top, which shows fine errors of the beam and the wavefront that spots do not."""

import logging

import numpy as np
import scipy

from holo_lab.calibration.whole_panel import probes
from holo_lab.calibration.whole_panel.linearized_camera import LinearizedCamera
from holo_lab.core.jobs import Job
from holo_lab.core.records import Roi
from holo_lab.models.numerics.metrics import fit_brightness_scale
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.shaping.propagator import WindowPropagator
from holo_lab.models.whole_panel.shaping.solver import BeamShapingSolver
from holo_lab.models.whole_panel.twin import WholePanelTwin

_logger = logging.getLogger(__name__)
_UNIT_POSITIONS_XY = ((-0.6, -0.5), (0.5, 0.6), (0.6, -0.6), (-0.6, 0.6))
_WINDOW_LOBES, _FLAT_TOP_LOBES = 12, 8
_FILL = 0.5


def measure_shape_error(camera: LinearizedCamera, twin: WholePanelTwin, job: Job) -> float | None:
    """Return the NRMSE between a flat top's frame and its prediction, net of the camera's errors.

    It is None if every window that is tried saturates, or meets a stop or the zero order.
    """
    panel = SlmForwardModel(twin)
    side_px = round(_WINDOW_LOBES * panel.psf.lobe_px)
    is_inside = np.abs(np.arange(side_px) - (side_px - 1) / 2) < _FLAT_TOP_LOBES / 2 * panel.psf.lobe_px
    target = scipy.ndimage.gaussian_filter(np.outer(is_inside, is_inside) * 1.0, 0.5 * panel.psf.lobe_px)
    for unit_xy in _UNIT_POSITIONS_XY if side_px <= min(camera.sensor_shape) else ():
        job.run_checkpoint()
        xy = probes.create_cluster(panel, np.array(unit_xy), 3, _FLAT_TOP_LOBES / 2)
        if len(probes.select_measurable_probes(panel, xy, camera.sensor_shape)) < len(xy):
            continue
        window = Roi.from_centre(xy.mean(axis=0), side_px, camera.sensor_shape)
        solver = BeamShapingSolver(propagator := WindowPropagator(panel, window, camera.blur_px), job.run_checkpoint)
        state = solver.follow_target(propagator.resample_from_window(target), None)
        predicted = solver.predict_intensity(state)
        exposure_s = camera.compute_exposure(float(predicted.max()), _FILL)
        frame = camera.capture_frame(panel.encode_levels(state.steps), window, exposure_s)
        if (is_valid := ~frame.is_saturated).mean() < 0.9:
            _logger.info("Discarding a flat top whose frame is %.0f%% saturated", 100 * frame.is_saturated.mean())
            continue
        measured = frame.intensity - np.median((frame.intensity - predicted)[target < 0.01])
        expected = predicted[is_valid] * fit_brightness_scale(measured[is_valid], predicted[is_valid])
        error_energy = np.sum((measured[is_valid] - expected) ** 2) - frame.variance[is_valid].sum()
        variance = error_energy / np.sum(expected**2) - camera.pixel_response.camera_rms**2
        # An error below the estimate's own standard error cannot be told from zero.
        min_variance = np.sqrt(2) * np.linalg.norm(frame.variance[is_valid]) / np.sum(expected**2)
        return float(np.sqrt(np.clip(variance, min_variance, 1)))
    _logger.warning("The twin's error on shapes is not measured: no window for a flat top is usable")
    return None
