"""Measurement of the SLM's phase response, from the power of one spot under gratings of different grey levels."""

import numpy as np

from holo_lab.calibration.common.detection import remove_hot_pixels
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.core.errors import OpticalSignalError
from holo_lab.core.records import Roi
from holo_lab.models.aperture.encoding import HologramEncoder
from holo_lab.models.devices.slm_response import PERIOD_SAMPLE_COUNT, SlmResponse, fit_slm_response

_BINARY_GRATINGS = [
    *((0, high / 8) for high in range(1, 9)),
    *((0.25, 0.5), (0.25, 0.875), (0.375, 0.625), (0.625, 1), (0.5, 0.75)),
]
"""Pairs of levels, as fractions of the range. Each diffracts sin² of half its phase difference; the pairs that start
above 0 constrain the levels at which the others have an extremum."""
_SAWTOOTH_GRATINGS = [(0.55, 1.0), (0.8, 1.0), (1.0, 1.0), (0.8, 0.3)]
"""(depth, relative exposure). They constrain the crosstalk, and the shorter exposure constrains the camera's gamma."""


def measure_phase_response(
    capture: ResumableCapture, encoder: HologramEncoder, roi: Roi, exposure_s: float, saturation_level: float
) -> SlmResponse:
    """Measure the phase response. `exposure_s` must not saturate at three times the peak of `encoder`'s spot."""
    ramp = (np.arange(PERIOD_SAMPLE_COUNT) + 0.5) / PERIOD_SAMPLE_COUNT
    profiles = np.array(
        [np.where(ramp < 0.5, *pair) for pair in _BINARY_GRATINGS] + [depth * ramp for depth, _ in _SAWTOOTH_GRATINGS]
    )
    relative_exposures = np.array([1.0] * len(_BINARY_GRATINGS) + [factor for _, factor in _SAWTOOTH_GRATINGS])
    exposures_s = np.array([capture.bench.round_exposure(exposure_s * factor) for factor in relative_exposures])
    y, x = np.ogrid[: encoder.aperture.height, : encoder.aperture.width]
    cycles = encoder.carrier_xy[0] * x + encoder.carrier_xy[1] * y + encoder.aperture_correction_rad / (2 * np.pi)
    sample_index = (cycles % 1 * PERIOD_SAMPLE_COUNT).astype(int) % PERIOD_SAMPLE_COUNT
    levels = np.rint(profiles * (2**encoder.panel_bits - 1))
    frames = np.array(
        [
            remove_hot_pixels(capture.capture_frame(encoder.embed_in_panel(period[sample_index]), roi, float(seconds)))
            for period, seconds in zip(levels, exposures_s, strict=True)
        ]
    )
    mean = frames.mean(axis=0)
    is_spot, is_background = mean > (mean.max() + mean.min()) / 2, mean <= np.quantile(mean, 0.3)
    counts = frames[:, is_spot].mean(axis=1) - frames[:, is_background].mean(axis=1)
    is_usable = frames.max(axis=(1, 2)) < saturation_level
    if is_usable.sum() < len(_BINARY_GRATINGS) or counts.max() <= 0:
        raise OpticalSignalError(
            f"The probe spot saturated or disappeared while the phase response was measured: {is_usable.sum()} frames "
            f"are unsaturated (minimum {len(_BINARY_GRATINGS)}), and its largest signal is {counts.max():.1f} counts. "
            "Check that the laser power is stable and the beam is not blocked, and calibrate again."
        )
    return fit_slm_response(
        profiles[is_usable],
        exposures_s[is_usable] / exposure_s,
        counts[is_usable],
        encoder.carrier_xy,
        level_count=2**encoder.panel_bits,
    )
