"""A camera's exposure time, which may have steps and may be limited by the frame rate."""

from typing import Any

from genicam import genapi

from holo_lab.drivers.genicam.features import READABLE_MODES, CameraFeatures, find_nearest_value
from holo_lab.drivers.genicam.vendors import KNOWN_FEATURES

_EXPOSURE_PER_FRAME_PERIOD = 0.9


class ExposureControl:
    """Sets the exposure through `features`. The constructor disables the frame-rate limit, or takes control of it."""

    def __init__(self, features: CameraFeatures) -> None:
        self._features = features
        features.record_originals(*KNOWN_FEATURES.exposure_time, *KNOWN_FEATURES.frame_rate_enable)
        features.record_originals(*KNOWN_FEATURES.frame_rate)  # restored first, while it is enabled
        self._node = features.find_node(*KNOWN_FEATURES.exposure_time)
        self._rate_node = self._find_limiting_frame_rate()

    @property
    def is_adjustable(self) -> bool:
        """Whether the camera has a writable exposure time."""
        return self._node is not None

    def read_range(self) -> tuple[float, float]:
        """Return the (minimum, maximum) exposure in seconds. Call `write_exposure` afterwards."""
        self._write_frame_rate(0)
        return self._node.min / 1e6, self._node.max / 1e6

    def write_exposure(self, seconds: float) -> float:
        """Set the valid exposure nearest to `seconds`, and return it in seconds."""
        features, exposure_us = self._features, seconds * 1e6
        steps = features.find_node(*KNOWN_FEATURES.exposure_steps, modes=READABLE_MODES)
        self._write_frame_rate(0)
        if isinstance(steps, genapi.IInteger) and steps.inc > 1:  # the read-back may repeat any requested value
            unit_us = features.get_value("ExposureTimeBaseAbs") or 1.0
            exposure_us = find_nearest_value(steps, exposure_us / unit_us) * unit_us
        applied_us = features.write_nearest_value(self._node, exposure_us)
        self._write_frame_rate(_EXPOSURE_PER_FRAME_PERIOD * 1e6 / max(applied_us, 1.0))
        return float(self._node.value) / 1e6

    def _write_frame_rate(self, rate_hz: float) -> None:
        if self._rate_node is not None and self._features.find_node(self._rate_node.node.name) is not None:
            self._features.write_nearest_value(self._rate_node, rate_hz)

    def _enable_frame_rate(self, enabled: bool) -> bool:
        results = [self._features.try_set_feature(name, enabled) for name in KNOWN_FEATURES.frame_rate_enable]
        return any(results)

    def _find_limiting_frame_rate(self) -> Any:
        """Return the frame rate's node if it cannot be disabled, or if lowering it allows longer exposures."""
        can_disable = self._enable_frame_rate(False)
        if self._node is None:
            return None
        longest_us = self._node.max
        self._enable_frame_rate(True)
        rate = self._features.find_node(*KNOWN_FEATURES.frame_rate)
        if isinstance(rate, genapi.IFloat | genapi.IInteger):
            initial_rate_hz = rate.value
            is_lowered = self._features.try_set_feature(rate.node.name, rate.min)
            if is_lowered and (not can_disable or self._node.max > longest_us):
                return rate
            self._features.try_set_feature(rate.node.name, initial_rate_hz)
        self._enable_frame_rate(False)
        return None
