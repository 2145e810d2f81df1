"""An initial correction for a strongly defocused camera, from the spot positions of the aperture's four quadrants."""

from dataclasses import dataclass, replace

import numpy as np

from holo_lab.calibration.common.detection import find_brightest_spot
from holo_lab.calibration.common.exposure import find_exposure
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.core.errors import OpticalSignalError
from holo_lab.core.records import Roi
from holo_lab.models.aperture.encoding import HologramEncoder

_MAX_FOCUSED_WIDTH = 1.6
"""In diffraction limits. The twin's fit finds a smaller defocus without an initial correction."""
_QUADRANTS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])


@dataclass(frozen=True)
class DefocusEstimate:
    """The quadratic part of the wavefront.

    Attributes:
        curvature: (2, 2) second derivatives along the panel's x and y, in radians per square pixel.
    """

    curvature: np.ndarray

    def compute_correction_rad(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the phase (len(y), len(x)) that cancels the curvature, at panel offsets `x` and `y` in pixels."""
        (xx, xy), (_, yy) = self.curvature
        return -(xx * x**2 + 2 * xy * x * y[:, None] + yy * y[:, None] ** 2) / 2

    def apply_correction(self, encoder: HologramEncoder) -> HologramEncoder:
        """Return `encoder` with a correction that cancels the curvature over its aperture."""
        (xx, xy), (_, yy) = self.curvature * (encoder.aperture.width / 2) ** 2
        return replace(encoder, correction_rad=-np.array([[0, 0, xx / 3], [0, xy, 0], [yy / 3, 0, 0]]))

    def move_aperture(self, encoder: HologramEncoder, aperture: Roi) -> HologramEncoder:
        """Return `encoder` with a new `aperture`, and a carrier that cancels the wavefront's tilt there."""
        tilt = self.curvature @ (aperture.centre_xy - encoder.aperture.centre_xy) / (2 * np.pi)
        return replace(encoder, aperture=aperture, carrier_xy=encoder.carrier_xy - tilt)


def measure_focus(
    capture: ResumableCapture,
    encoder: HologramEncoder,
    roi: Roi,
    spot_frame: np.ndarray,
    exposure_s: float,
    saturation_level: float,
) -> DefocusEstimate:
    """Measure the defocus. No frame is captured if `spot_frame`, a raw frame of one spot in `roi`, is in focus."""
    spot = find_brightest_spot(spot_frame, saturation_level)
    if spot and not spot.touches_edge and spot.width_px < max(_MAX_FOCUSED_WIDTH * encoder.spot_px, 4):
        return DefocusEstimate(np.zeros((2, 2)))
    capture.stage = "focusing"
    half_px, sensor_shape = encoder.aperture.width // 2, capture.bench.identity.sensor_shape
    window = Roi.from_centre(roi.centre_xy, round(2 * roi.width + 4 * encoder.spot_px), sensor_shape)
    baseline, panel_offsets, spot_positions = None, [], []
    for offset_xy in _QUADRANTS * half_px:
        x, y = (offset_xy + encoder.aperture[:2]).tolist()
        levels = replace(encoder, aperture=Roi(x, y, half_px, half_px)).encode_spot(np.zeros(2))
        if baseline is None:
            exposure_s, frame = find_exposure(
                capture, levels, window, exposure_s, saturation_level, target_fraction=0.25, tolerance=2
            )
            baseline = capture.capture_frame(encoder.embed_in_panel(), window, exposure_s)
        else:
            frame = capture.capture_frame(levels, window, exposure_s)
        quadrant_spot = find_brightest_spot(frame, saturation_level, baseline)
        if quadrant_spot and not quadrant_spot.touches_edge:
            panel_offsets.append(offset_xy)
            spot_positions.append(quadrant_spot.xy)
    if len(spot_positions) < 3:
        if spot and not spot.touches_edge:  # widened by a beam or an iris that is narrower than the aperture
            return DefocusEstimate(np.zeros((2, 2)))
        raise OpticalSignalError(
            f"The probe spot is wider than the ROI of {roi.width} px. Move the camera into the lens's focus, "
            "or increase roi_px in bench.toml, and calibrate again."
        )
    design_matrix = np.column_stack([panel_offsets, np.ones(len(panel_offsets))])
    jacobian = np.linalg.lstsq(design_matrix, np.array(spot_positions))[0][:2].T
    curvature = 2 * np.pi * np.linalg.solve(encoder.px_per_cycle, jacobian)
    return DefocusEstimate((curvature + curvature.T) / 2)
