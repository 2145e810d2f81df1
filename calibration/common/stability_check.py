"""Detection of a bench that changed during a procedure, by capturing one of its first frames again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from holo_lab.calibration.common.detection import estimate_background_level, remove_hot_pixels
from holo_lab.calibration.common.drift_compensation import MIN_SIGNAL_RATIO, create_beam_blocked_error
from holo_lab.calibration.common.registration import register_images
from holo_lab.core.errors import OpticalSignalError
from holo_lab.core.records import Roi
from holo_lab.core.settings import CalibrationThresholds
from holo_lab.drivers.bench import Bench

_DETAIL_PX = 8


class BenchChangedError(OpticalSignalError):
    """The beam's position or power has changed during a procedure."""


def check_bench_change(shift_xy: np.ndarray, power_ratio: float, thresholds: CalibrationThresholds) -> None:
    """Raise `BeamBlockedError` or `BenchChangedError` if `shift_xy` in pixels or `power_ratio` exceeds `thresholds`."""
    limit_name = "max_power_change"
    if power_ratio > thresholds.max_power_change:
        change = f"power rose towards saturation, by a factor of {power_ratio:.2f},"
    elif power_ratio < MIN_SIGNAL_RATIO:
        raise create_beam_blocked_error(power_ratio)
    elif (shift_px := np.hypot(*shift_xy)) > thresholds.max_drift_px:
        change, limit_name = f"beam moved by {shift_px:.1f} px", "max_drift_px"
    elif power_ratio < 1 / thresholds.max_power_change:
        change = f"power fell by a factor of {1 / power_ratio:.2f}"
    else:
        return
    raise BenchChangedError(
        f"The {change} during the measurement, and {thresholds.format_limit(limit_name)}. "
        "Let the laser and the bench stabilize, and try again."
    )


@dataclass(frozen=True)
class ReferenceFrame:
    """An unsaturated raw frame that contains signal, with the hologram and the camera settings that produced it."""

    levels: np.ndarray
    window: Roi
    exposure_s: float
    raw: np.ndarray

    def verify_unchanged(self, bench: Bench) -> None:
        """Capture the frame again, and raise `BeamBlockedError` or `BenchChangedError` if it has changed."""
        bench.show_levels(self.levels)
        raw = bench.capture_frame(self.window, self.exposure_s)
        current, original = (remove_hot_pixels(frame) - estimate_background_level(frame) for frame in (raw, self.raw))
        registration = register_images(current, original, _DETAIL_PX)
        power_ratio, mean_ratio = registration.power_ratio, raw.mean() / self.raw.mean()
        thresholds = bench.settings.calibration
        if mean_ratio > thresholds.max_power_change:  # saturation hides a rise from the registration
            power_ratio = max(power_ratio, mean_ratio)
        check_bench_change(registration.shift_xy, power_ratio, thresholds)

    @contextmanager
    def diagnose_on_error(self, bench: Bench) -> Iterator[None]:
        """Replace an `OpticalSignalError` by the error of `verify_unchanged`, if a changed bench is its cause."""
        try:
            yield
        except OpticalSignalError as error:
            if not isinstance(error, BenchChangedError):
                self.verify_unchanged(bench)
            raise
