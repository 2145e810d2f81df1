"""Measurement of the liquid crystal's rise and fall times.

Each quadrant of the beam makes its own spot: one stays, two shift in phase, and one moves. Each frame samples a new
transition at one delay, so the camera needs a short exposure but no high frame rate.
"""

import logging
from collections.abc import Callable

import numpy as np

from holo_lab.calibration.whole_panel.linearized_camera import LinearizedCamera
from holo_lab.models.devices.slm_dynamics import SlmDynamics
from holo_lab.models.devices.slm_response import PERIOD_SAMPLE_COUNT, PHASE_STEP_COUNT
from holo_lab.models.devices.switching_fit import PHASE_SHIFTS_CYCLES, SwitchingSamples, fit_slm_dynamics
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.twin import WholePanelTwin

_DELAY_COUNT = 9
_OFFSETS_LOBES = 3.5 * np.array([[0, 0], [1, 2], [2, -1], [-2, 1], [-1, -2]])
"""No two spots share a row or a column, along which a quadrant's edges diffract. The last is the moved spot's start."""
_QUADRANT_PEAK_FRACTION = 1.4 / 16
_logger = logging.getLogger(__name__)


def measure_slm_dynamics(
    camera: LinearizedCamera, twin: WholePanelTwin, check_cancelled: Callable[[], None]
) -> SlmDynamics | None:
    """Return the time constants, or None if bench.toml gives both, or if the camera cannot resolve the switching."""
    bench, panel = camera.bench, SlmForwardModel(twin)
    if (bench.settings.slm.rise_ms and bench.settings.slm.fall_ms) or not bench.settle_s:
        return None
    lobe_px = panel.psf.lobe_px
    xy = twin.field.origin_xy + _OFFSETS_LOBES @ twin.field.px_per_cycle.T * (lobe_px / twin.mean_px_per_cycle)
    before = _create_quadrant_levels(panel, xy[[0, 1, 2, 4]], -np.array([0, *PHASE_SHIFTS_CYCLES, 0]))
    after = _create_quadrant_levels(panel, xy[:4], np.zeros(4))
    window = camera.compute_bounding_window(xy, 4 * lobe_px)
    y, x = np.mgrid[window.slices]
    discs = np.array([np.hypot(x - spot_x, y - spot_y) < max(1.6 * lobe_px, 2) for spot_x, spot_y in xy[:4]])
    full_exposure_s = camera.compute_exposure(_QUADRANT_PEAK_FRACTION * panel.psf.peak_intensity, 0.7)
    exposure_s = bench.round_exposure(float(np.clip(bench.settle_s / 100, full_exposure_s / 8, full_exposure_s)))

    def measure_powers(delay_s: float | None) -> np.ndarray:
        """Return the three changing spots' powers over the constant one's. NaN if that is dark or any is saturated."""
        check_cancelled()
        if delay_s is None:
            frame = camera.capture_frame(after, window, exposure_s)
        else:
            raw = bench.capture_transition(before, after, window, exposure_s, delay_s)
            frame = camera.linearize_frame(raw, window, exposure_s)
        power = np.tensordot(discs, frame.intensity - np.median(frame.intensity), 2)
        is_valid = (
            power[0] > 20 * np.sqrt(frame.variance[discs[0]].sum()) and frame.is_saturated[discs.any(0)].sum() < 3
        )
        return power[1:] / power[0] if is_valid else np.full(3, np.nan)

    if not np.all((settled := measure_powers(None)) > 0.1):
        _logger.warning("The switching times are not measured: the probe spots are dark or saturated.")
        return None
    # Each delay splits the interval in which the powers change most, starting from the known states at either end.
    delays_s, powers = [-exposure_s, bench.settle_s], [np.array([1.0, 1.0, 0.0]), np.ones(3)]
    for _ in range(_DELAY_COUNT):
        change = np.linalg.norm(np.diff(powers, axis=0), axis=1) * (np.diff(delays_s) > exposure_s / 4)
        index = int(change.argmax())
        low_s, high_s = max(delays_s[index], 0.0), delays_s[index + 1]
        delays_s.insert(
            index + 1, delay_s := (low_s + high_s) / 2 if high_s < 3 * low_s else low_s + (high_s - low_s) / 4
        )
        powers.insert(index + 1, measure_powers(delay_s) / settled)
        if not np.isfinite(powers[index + 1]).all():
            _logger.warning("The switching times are not measured: the probe spots became dark or saturated.")
            return None
    period_steps = (np.arange(PERIOD_SAMPLE_COUNT) * 2 + 1) * PHASE_STEP_COUNT // (2 * PERIOD_SAMPLE_COUNT)
    coupling = float(np.clip(twin.crosstalk[:, 0].mean(), 0, 0.3))
    return fit_slm_dynamics(
        SwitchingSamples(
            delays_s=np.array(delays_s[1:-1]),
            exposure_s=exposure_s,
            relative_power=np.array(powers[1:-1]),
            period_rad=panel.step_phase_rad[period_steps],
            cycles_xy=twin.field.carrier_xy,
            crosstalk_px=float(np.sqrt(2 * coupling / (1 - 2 * coupling))),
        )
    )


def _create_quadrant_levels(panel: SlmForwardModel, xy: np.ndarray, phases_cycles: np.ndarray) -> np.ndarray:
    """Return the hologram in which the beam's quadrants make spots at `xy` (4, 2), with `phases_cycles` (4,)."""
    twin = panel.twin
    y, x = (
        compute_pixel_positions(size) > centre
        for size, centre in zip(twin.shape, twin.beam_moments[0][::-1], strict=True)
    )
    coefficients = twin.compute_focus_coefficients(xy)
    coefficients[:, 0, 0] += 2 * np.pi * phases_cycles
    holograms = [panel.encode_levels(panel.quantize_phase(panel.compute_reference_phase(c))) for c in coefficients]
    return np.choose(2 * y[:, None] + x, holograms)
