"""Comparison of two twins by the measured peak intensity of their spots."""

import numpy as np

from holo_lab.calibration.whole_panel.linearized_camera import LinearizedCamera
from holo_lab.calibration.whole_panel.probes import measure_probe_spots, select_measurable_probes
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.twin import WholePanelTwin


def measure_peak_gain(camera: LinearizedCamera, current: WholePanelTwin, candidate: WholePanelTwin) -> float:
    """Return the mean peak of spots around the ROI with `candidate`, over that with `current`.

    It takes two frames, or up to six while the difference is within the laser's noise.
    """
    panels, rng, gains = (SlmForwardModel(current), SlmForwardModel(candidate)), np.random.default_rng(0), []
    lobe_px, noise = panels[1].psf.lobe_px, camera.instrument.geometry.reference.power_noise + 0.004
    ring_xy = Spots.ring(7, 13 * lobe_px, current.field.origin_xy).xy
    for _ in range(3):
        xy = ring_xy + rng.uniform(-1, 1, ring_xy.shape) * lobe_px
        spots = select_measurable_probes(panels[1], xy, camera.sensor_shape)
        before, after = (measure_probe_spots(camera, panel, spots).peak_intensity.mean() for panel in panels)
        gains.append(after / before)
        if abs(np.mean(gains) - 1) > 3 * noise / np.sqrt(len(gains)):
            break
    return float(np.mean(gains))
