"""Drift compensation of a calibrated bench. The hologram is steered, so the ROI never moves."""

import logging
from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.calibration.common.detection import compute_block_means
from holo_lab.calibration.common.records import BenchGeometry
from holo_lab.calibration.common.registration import RegistrationResult, register_images
from holo_lab.core.errors import BeamBlockedError, OpticalSignalError, Remedy
from holo_lab.core.records import Roi
from holo_lab.drivers.bench import Bench

MAX_RESIDUAL_NRMSE = 0.3
MIN_SIGNAL_RATIO = 0.15
"""The beam counts as blocked below this fraction of the expected signal."""
BEAM_BLOCKED_MESSAGE = (
    "The camera receives no signal. Check that the laser is on and the beam is not blocked, and try again."
)
SATURATED_MESSAGE = (
    "The camera is saturated: the power is far above that of the calibration. "
    "Lower the laser power, or calibrate again."
)
REFERENCE_LOST_MESSAGE = (
    "The image does not match the calibration: the beam has jumped too far to track or has changed shape, "
    "or this is another bench."
)
_logger = logging.getLogger(__name__)


def create_beam_blocked_error(signal_ratio: float) -> BeamBlockedError:
    """Return the error for a signal of `signal_ratio` times the expected one, below `MIN_SIGNAL_RATIO`."""
    return BeamBlockedError(
        f"{BEAM_BLOCKED_MESSAGE} The signal is {signal_ratio:.0%} of the expected one; "
        f"the minimum is {MIN_SIGNAL_RATIO:.0%}."
    )


def create_reference_lost_error(quantity: str, value: float, limit: float) -> OpticalSignalError:
    """Return the error for an image whose `quantity`, such as "residual NRMSE", has a `value` above `limit`."""
    return OpticalSignalError(
        f"{REFERENCE_LOST_MESSAGE} The {quantity} is {value:.3g}; the limit is {limit:.3g}.", Remedy.CALIBRATE
    )


@dataclass(frozen=True)
class DisplayedHologram:
    """A user's hologram on the SLM, and its image in counts at the drift and the power that it was computed for."""

    levels: np.ndarray
    image: np.ndarray
    drift_xy: np.ndarray
    relative_power: float


class DriftCompensatedBench:
    """A bench with a running estimate of its drift and power, relative to a calibration.

    Attributes:
        drift_xy: The beam's estimated displacement on the sensor, in pixels.
        relative_power: The estimated power, as a multiple of the calibration's.
        encoder: The calibration's encoder, steered by −`drift_xy`.
        displayed: The last user hologram, which can serve as the drift reference while it is on the SLM.
    """

    def __init__(self, bench: Bench, geometry: BenchGeometry) -> None:
        self.bench, self.geometry, self.readout = bench, geometry, geometry.readout
        self.drift_xy, self.relative_power = np.zeros(2), 1.0
        self.encoder = geometry.encoder
        self.displayed: DisplayedHologram | None = None
        self._update_count = 0
        self._reference_contrast, self._reference_mean = self._compute_contrast_and_mean(geometry.reference.image)
        bench.exposure_step_s = self.readout.exposure_step_s
        bench.has_camera_noise = self.readout.dark_noise_counts > 0.1
        if bench.settings.slm.settle_ms is None:
            bench.settle_s = geometry.settle_s

    def encode_gray_levels(self, f: np.ndarray) -> np.ndarray:
        """Return the whole panel's drift-compensated grey levels for a (grid, grid) f-matrix."""
        return self.encoder.encode_gray_levels(f)

    def measure_image(self, f: np.ndarray) -> np.ndarray:
        """Display a (grid, grid) f-matrix, and return its ROI image in counts above the dark level."""
        return self.bench.measure_image(self.encode_gray_levels(f), self.readout)

    def set_drift(self, drift_xy: np.ndarray) -> None:
        """Steer later holograms against `drift_xy`, in sensor pixels. The limit is half of the ROI's width."""
        drift_px, max_drift_px = float(np.abs(drift_xy).max()), self.readout.roi.width / 2
        if drift_px > max_drift_px:
            raise create_reference_lost_error("drift in pixels", drift_px, max_drift_px)
        self.drift_xy, self.encoder = drift_xy, self.geometry.encoder.shift_carrier(-drift_xy)

    def acquire_reference(self) -> None:
        """Measure the drift at the start of a job, when the estimate may be weeks old. Takes at most three frames."""
        self._update_count = 0
        if self.is_significant_shift(self.measure_reference(), 1.0):
            self.measure_reference()

    def measure_reference(self) -> RegistrationResult:
        """Display the reference pattern, and update the estimates from one or two frames of it."""
        reference = self.geometry.reference
        return self._track_image(self.measure_image(reference.f), reference.image, 1.0)

    def measure_displayed_hologram(self) -> None:
        """Update the estimates from `displayed`, without changing the SLM. Does nothing if it is no longer shown."""
        displayed, readout = self.displayed, self.readout
        if displayed and displayed.levels is self.bench.levels:
            self._update_count = 0
            self.set_drift(displayed.drift_xy)
            image = readout.convert_to_counts(self.bench.capture_frame(readout.roi, readout.exposure_s))
            self._track_image(image, displayed.image, displayed.relative_power)

    def update_drift_estimate(self, registration: RegistrationResult, expected_power: float) -> None:
        """Update the estimates: changes within the noise are averaged, and larger ones are applied in full.

        `registration` is against an image that was expected at the relative power `expected_power`.
        """
        self._update_count += 1
        gain = max(1 / self._update_count, 0.5 if self.geometry.reference.jitter_px < 0.1 else 0.25)
        self.set_drift(self.drift_xy + registration.shift_xy * (1 if self.is_significant_shift(registration) else gain))
        power = registration.power_ratio * expected_power
        is_step = self.is_power_step(power / self.relative_power)
        if is_step:
            _logger.info("The relative power stepped from %.3f to %.3f", self.relative_power, power)
        self.relative_power += (power - self.relative_power) * (1 if is_step else gain)

    def is_significant_shift(self, registration: RegistrationResult, min_shift_px: float = 0.12) -> bool:
        """Return whether the shift exceeds both `min_shift_px` and the bench's pointing noise."""
        noise_px = max(self.geometry.encoder.spot_px / 150, 4 * self.geometry.reference.jitter_px)
        return bool(np.hypot(*registration.shift_xy) > max(min_shift_px, noise_px))

    def is_power_step(self, power_ratio: float) -> bool:
        """Return whether `power_ratio` differs from 1 by more than the bench's power noise."""
        return abs(power_ratio - 1) > max(0.05, 4.5 * self.geometry.reference.power_noise)

    def is_dark(self, image: np.ndarray) -> bool:
        """Return whether an ROI image, in counts, has far less signal than any sampled f-matrix produces."""
        contrast, mean = self._compute_contrast_and_mean(image)
        # With very small spots, the mean is dominated by the error of the dark level.
        is_mean_reliable = self._reference_mean > 0.008 * self.readout.full_scale
        return contrast < 0.05 * self._reference_contrast * self.relative_power or (
            is_mean_reliable and mean < 0.35 * self._reference_mean * self.relative_power
        )

    def _compute_contrast_and_mean(self, image: np.ndarray) -> tuple[float, float]:
        block_px = int(np.clip(self.geometry.encoder.spot_px / 2, 2, len(image) / 4))
        means = compute_block_means(image, block_px)
        return float(means.max() - means.mean()), float(means.mean())

    def _track_image(self, image: np.ndarray, expected: np.ndarray, expected_power: float) -> RegistrationResult:
        readout, spot_px = self.readout, self.encoder.spot_px
        if readout.is_saturated(image):
            raise OpticalSignalError(SATURATED_MESSAGE)
        registration = register_images(image, expected, spot_px)
        if registration.residual_nrmse > MAX_RESIDUAL_NRMSE:
            _logger.warning(
                "The reference's residual NRMSE of %.2f exceeds %.2f; retaking the frame in a wider window",
                registration.residual_nrmse,
                MAX_RESIDUAL_NRMSE,
            )
            sensor_shape = self.geometry.bench.sensor_shape
            window = Roi.from_centre(readout.roi.centre_xy, 2 * readout.roi.width, sensor_shape)
            # The morphological opening removes hot pixels, which the readout repairs only inside the ROI.
            image = scipy.ndimage.grey_opening(
                self.bench.capture_frame(window, readout.exposure_s).astype(np.float32), 2
            )
            padded = np.zeros(sensor_shape, np.float32)
            padded[readout.roi.slices] = expected
            registration = register_images(image - np.median(image), padded[window.slices], spot_px)
        contrast, expected_contrast = (self._compute_contrast_and_mean(i)[0] for i in (image, expected))
        if contrast < MIN_SIGNAL_RATIO * expected_contrast:
            raise create_beam_blocked_error(contrast / expected_contrast)
        if registration.residual_nrmse > MAX_RESIDUAL_NRMSE:
            raise create_reference_lost_error("residual NRMSE", registration.residual_nrmse, MAX_RESIDUAL_NRMSE)
        self.update_drift_estimate(registration, expected_power)
        return registration
