"""The speckle frames of the whole-panel calibration: narrow ones for the pupil, and wide ones for its fine errors."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import scipy

from holo_lab.calibration.common.drift_compensation import BEAM_BLOCKED_MESSAGE
from holo_lab.calibration.whole_panel.linearized_camera import IntensityFrame, LinearizedCamera
from holo_lab.core.errors import BeamBlockedError
from holo_lab.core.records import Roi
from holo_lab.core.worker.process import WorkerModule
from holo_lab.models.whole_panel.fit.wide_speckle import WideSpeckle
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.frequency_grid import sample_image
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.photometry import build_disc_mask
from holo_lab.models.whole_panel.twin import WholePanelTwin

if TYPE_CHECKING:
    from holo_lab.models.whole_panel.fit import pupil
else:
    pupil = WorkerModule("holo_lab.models.whole_panel.fit.pupil")

_logger = logging.getLogger(__name__)

_SPECKLE_FRAME_COUNTS = (8, 6, 7)
"""The number of frames before each update of the pupil fit."""
_MAX_SPECKLE_RADIUS_LOBES = 30
"""It is also the highest wavefront frequency that is measured, in cycles across the SLM."""
_CONVERGED_STREHL_RATIO = 0.9
_WIDE_SPECKLE_FRAME_COUNT = 6
_OVEREXPOSURE_FACTOR = 3


def measure_pupil(
    camera: LinearizedCamera, initial: WholePanelTwin, report_stage: Callable[[str], None]
) -> "pupil.SpecklePupilFit":
    """Return the fit of the pupil, starting from `initial`. If it does not converge, its frames are taken once more."""
    fit, max_residual = (
        _fit_speckle(camera, initial, report_stage),
        camera.bench.settings.calibration.max_speckle_residual,
    )
    if fit.strehl_ratio > _CONVERGED_STREHL_RATIO and fit.relative_residual <= max_residual:
        return fit
    _logger.warning("Retaking the speckle, because its fit has not converged")
    return min(fit, _fit_speckle(camera, initial, report_stage), key=lambda candidate: candidate.relative_residual)


def _fit_speckle(
    camera: LinearizedCamera, initial: WholePanelTwin, report_stage: Callable[[str], None]
) -> "pupil.SpecklePupilFit":
    """Alternate between capturing speckle and fitting, until the displayed correction is nearly exact."""
    field, panel = initial.field, SlmForwardModel(initial)
    px_per_cycle = initial.mean_px_per_cycle
    margin_xy = np.minimum(field.origin_xy, camera.sensor_shape[::-1] - field.origin_xy)
    stop_cycles = (
        field.usable_field.compute_half_width(field.origin_xy, field.px_per_cycle) if field.usable_field else np.inf
    )
    half_bandwidth = min(
        np.hypot(*field.carrier_xy) / 2,  # excludes the zero order, and most of the second
        1.5 * (margin_xy / np.linalg.norm(field.px_per_cycle, axis=1)).min(),
        1.4 * float(stop_cycles),  # an iris then intercepts under 1% of the speckle
        _MAX_SPECKLE_RADIUS_LOBES / initial.beam.size**0.5,
    )
    fit = pupil.SpecklePupilFit(initial, half_bandwidth, camera.blur_px, lambda: report_stage("fitting the wavefront"))
    window = camera.compute_bounding_window(fit.sensor_xy.reshape(-1, 2), 4)
    carrier_phase = panel.compute_reference_phase(initial.compute_focus_coefficients(field.origin_xy))
    carrier_phase = carrier_phase + panel.backend.to_device(initial.wavefront_rad)
    is_valid = _compute_speckle_mask(panel, window)
    spread_cycles, frame_count = half_bandwidth / 3.3, 0
    peak = 6 * panel.psf.total_power / (2 * np.pi * (spread_cycles * px_per_cycle) ** 2)
    speckle_camera = _SpeckleCamera(camera, window, is_valid, peak, 0.9995, 0.7)
    for round_index, round_frame_count in enumerate(_SPECKLE_FRAME_COUNTS):
        correction = fit.compute_correction()
        for _ in range(round_frame_count):
            report_stage("capturing speckle")
            frame_count += 1
            screen = pupil.RandomPhaseScreen(spread_cycles=spread_cycles, seed=frame_count)
            screen_phase = screen.compute_phase(*map(compute_pixel_positions, initial.shape))
            steps = panel.quantize_phase(carrier_phase + panel.backend.to_device(screen_phase - correction))
            frame = speckle_camera.capture_frame(panel.encode_levels(steps))
            _check_speckle_contrast(camera, frame, is_valid)
            fit.add_frame(screen, frame.intensity, is_valid & ~frame.is_saturated, window)
        fit.fit_frames()
        _logger.info(
            "Speckle fit on %d frames: residual %.3f, Strehl ratio of the displayed correction %.3f",
            frame_count,
            fit.relative_residual,
            fit.strehl_ratio,
        )
        if fit.strehl_ratio > _CONVERGED_STREHL_RATIO and round_index > 0:
            break
    return fit


def capture_wide_speckle(
    camera: LinearizedCamera, panel: SlmForwardModel, report_stage: Callable[[str], None]
) -> WideSpeckle:
    """Return frames of wide speckle made with `panel`. There are none if no part of its window is usable."""
    speckle, rng = WideSpeckle(panel), np.random.default_rng(3)
    window = camera.compute_bounding_window(speckle.sensor_xy.reshape(-1, 2), 4)
    is_valid = _compute_speckle_mask(panel, window)
    if (is_lit := sample_image(is_valid.astype(np.float32), window, speckle.sensor_xy, 0) > 0).any():
        speckle_camera = _SpeckleCamera(camera, window, is_valid, speckle.predict_peak_intensity(is_lit), 0.99, 0.9)
        for _ in range(_WIDE_SPECKLE_FRAME_COUNT):
            report_stage("capturing wide speckle")
            steps = speckle.create_hologram(is_lit, rng)
            frame = speckle_camera.capture_frame(panel.encode_levels(steps))
            speckle.add_frame(steps, frame.intensity, is_valid & ~frame.is_saturated, window)
    return speckle


def _check_speckle_contrast(camera: LinearizedCamera, frame: IntensityFrame, is_valid: np.ndarray) -> None:
    thresholds = camera.bench.settings.calibration
    contrast = scipy.ndimage.median_filter(frame.intensity, 3)[is_valid].std() / np.sqrt(np.median(frame.variance))
    if contrast < thresholds.min_speckle_contrast:
        raise BeamBlockedError(
            f"The speckle's contrast is {contrast:.2f} times the camera's noise, and "
            f"{thresholds.format_limit('min_speckle_contrast')}. {BEAM_BLOCKED_MESSAGE}"
        )


def compute_lit_mask(twin: WholePanelTwin, window: Roi) -> np.ndarray:
    """Return whether each pixel of `window` is clear of the stops and of their penumbra."""
    field = twin.field.usable_field
    return field.compute_window_mask(window, field.cell_px + twin.lobe_px) if field else np.ones(window.shape, bool)


def _compute_speckle_mask(panel: SlmForwardModel, window: Roi) -> np.ndarray:
    """Return whether each pixel of `window` is clear of the stops and of the zero order."""
    is_valid, zero_order_xy = compute_lit_mask(panel.twin, window), panel.twin.field.zero_order_xy - window[:2]
    box, mask = build_disc_mask(window.shape, zero_order_xy, 2 * panel.psf.zero_order_radius_px)
    is_valid[box.slices] &= mask == 0
    return is_valid


class _SpeckleCamera:
    """Captures `window`, with each frame's exposure set from the earlier ones.

    Args:
        camera: Shows the holograms and captures the frames.
        window: The part of the sensor to capture.
        is_valid: The pixels of `window` that count.
        peak_intensity: The expected value of the `quantile` of their intensities.
        quantile: The quantile of the intensities that is exposed to `fill`.
        fill: A fraction of saturation.
    """

    def __init__(
        self,
        camera: LinearizedCamera,
        window: Roi,
        is_valid: np.ndarray,
        peak_intensity: float,
        quantile: float,
        fill: float,
    ) -> None:
        self._camera, self._window, self._is_valid = camera, window, is_valid
        self._peak_intensity, self._quantile, self._fill = peak_intensity, quantile, fill
        self._is_measured = False

    def capture_frame(self, levels: np.ndarray) -> IntensityFrame:
        """Return a frame of the hologram `levels`."""
        camera = self._camera
        frame = camera.capture_frame(levels, self._window, camera.compute_exposure(self._peak_intensity, self._fill))
        peak = float(np.quantile(frame.intensity[self._is_valid], self._quantile)) - camera.ambient_intensity
        if frame.is_saturated[self._is_valid].mean() > 4 * (1 - self._quantile):
            peak *= _OVEREXPOSURE_FACTOR
        if peak > 0:
            self._peak_intensity = (peak * self._peak_intensity) ** 0.5 if self._is_measured else peak
            self._is_measured = True
        return frame
