"""Access to a camera's features by name. Any feature may be absent, locked, or of an unexpected type."""

import math
import re
from typing import Any

from genicam import genapi

from holo_lab.core.logs import get_device_logger, suppress_and_log
from holo_lab.core.records import Roi
from holo_lab.drivers.genicam.vendors import KNOWN_FEATURES, FeatureValue

_logger = get_device_logger("camera")
READABLE_MODES = (genapi.EAccessMode.RO, genapi.EAccessMode.RW)
_WRITABLE_MODES = (genapi.EAccessMode.WO, genapi.EAccessMode.RW)
FEATURE_ERRORS = (genapi.GenericException, TypeError, ValueError)
"""The errors of a node that rejects a value."""
_BOOLEAN_SYMBOLS = {False: ("off", "false", "disable", "disabled"), True: ("on", "true", "enable", "enabled")}
_TRIGGER_FEATURES = ("TriggerMode", "TriggerSource", *KNOWN_FEATURES.trigger_settings)
"""Features that have one value for each entry of `TriggerSelector`."""
_WINDOW_FEATURES = ("OffsetX", "OffsetY", "Width", "Height")
_MAX_UNSCALED_GAMMA = 10
_RESTORE_PASS_COUNT = 3

OriginalValues = dict[tuple[str, str | None], FeatureValue]
"""The value before the first write, by (feature, entry of `TriggerSelector` or None), in the order of writing."""


class CameraFeatures:
    """A wrapper of a GenApi node map, which records in `original_values` what it overwrites."""

    def __init__(self, node_map: Any, original_values: OriginalValues | None = None) -> None:
        self._node_map = node_map
        self._original_values = {} if original_values is None else original_values
        self.record_originals(*_WINDOW_FEATURES)  # before binning or the pixel format changes them

    def find_node(self, *names: str, modes: tuple[int, ...] = _WRITABLE_MODES) -> Any:
        """Return the first node of `names` whose access mode is in `modes`, or None."""
        for name in names:
            node = getattr(self._node_map, name, None)
            if node is not None and node.get_access_mode() in modes:
                return node
        return None

    def list_names(self) -> list[str]:
        """Return the names of all features."""
        return [feature.node.name for feature in self._node_map.nodes if feature.node.is_feature()]

    def get_value(self, name: str, default: Any = None) -> Any:
        """Return the value of the feature `name`, or `default` if it is not readable."""
        with suppress_and_log(_logger, f"reading {name}", *FEATURE_ERRORS):
            return getattr(self.find_node(name, modes=READABLE_MODES), "value", default)
        return default

    def read_values(self) -> dict[str, FeatureValue]:
        """Return the value of each readable feature, by name."""
        values = {name: self.get_value(name) for name in sorted(self.list_names())}
        return {name: value for name, value in values.items() if isinstance(value, FeatureValue)}

    def record_originals(self, *names: str) -> None:
        """Record the current values of `names` for `restore_originals`, unless they are recorded already."""
        for name in names:
            key = name, self.get_value("TriggerSelector") if name in _TRIGGER_FEATURES else None
            if key not in self._original_values and (value := self.get_value(name)) is not None:
                self._original_values[key] = value

    def restore_originals(self) -> None:
        """Restore every recorded value. Features limit each other, so a rejected one is retried after the others."""
        for _ in range(_RESTORE_PASS_COUNT):
            rejected_names = []
            for (name, trigger_type), value in reversed(list(self._original_values.items())):
                try:
                    if trigger_type is not None and (selector := self.find_node("TriggerSelector")) is not None:
                        selector.value = trigger_type
                    if self.get_value(name) != value and (node := self.find_node(name)) is not None:
                        node.value = value
                except FEATURE_ERRORS:
                    rejected_names.append(name)
            if not rejected_names:
                return
        _logger.warning("The camera rejected the original values of %s.", ", ".join(rejected_names))

    def write_node(self, node: Any, value: FeatureValue) -> None:
        """Write `value`, converted to the declared type of `node`. Raises one of `FEATURE_ERRORS`."""
        self.record_originals(node.node.name)
        node.value = _convert_value(node, value)

    def write_nearest_value(self, node: Any, value: float) -> float:
        """Set a numeric `node` to the valid value nearest to `value`, and return the value read back."""
        self.write_node(node, find_nearest_value(node, value))
        return float(node.value)

    def try_set_feature(self, name: str, value: FeatureValue) -> bool:
        """Set the feature `name` if it is writable, and return whether it now equals `value`."""
        with suppress_and_log(_logger, f"setting {name} to {value!r}", *FEATURE_ERRORS):
            if (node := self.find_node(name)) is not None:
                self.write_node(node, value)
            node = self.find_node(name, modes=READABLE_MODES)
            return node is not None and bool(node.value == _convert_value(node, value))
        return False

    def disable_image_processing(self) -> list[str]:
        """Disable automatic controls and image processing. Return the features that remain enabled."""
        settings = dict(KNOWN_FEATURES.raw_image_settings)
        gamma = self.find_node("Gamma", modes=READABLE_MODES)
        if isinstance(gamma, genapi.IInteger) and gamma.max > _MAX_UNSCALED_GAMMA:
            del settings["Gamma"]  # a fixed-point number of unknown scale, for which 1 is not linear
        rejected_names = [name for name, value in settings.items() if not self.try_set_feature(name, value)]
        # Retry, because one feature may have locked an earlier one.
        enabled_names = [
            name
            for name in rejected_names
            if self.get_value(name) is not None and not self.try_set_feature(name, settings[name])
        ]
        if "Gamma" not in settings:
            enabled_names.append("Gamma")
        if any(self.get_value(name) is False for name in ("GammaEnable", "GammaEnabled")):
            return [name for name in enabled_names if name != "Gamma"]
        return enabled_names

    def select_shutter_mode(self) -> bool:
        """Leave a global-reset mode, in which later rows are exposed for longer. Return whether the shutter rolls."""
        node = self.find_node(*KNOWN_FEATURES.shutter_mode, modes=READABLE_MODES)
        if not isinstance(node, genapi.IEnumeration):
            return False
        uniform_modes = [mode for mode in node.symbolics if "GlobalReset" not in mode]
        if uniform_modes and node.value not in uniform_modes:
            self.try_set_feature(node.node.name, min(uniform_modes, key=lambda mode: "Rolling" in mode))
        return "Rolling" in node.value

    def set_software_trigger(self, enabled: bool) -> bool:
        """Disable all other triggers, and return whether frames now wait for `TriggerSoftware`."""
        selector = self.find_node("TriggerSelector", modes=READABLE_MODES)
        trigger_types = list(selector.symbolics) if isinstance(selector, genapi.IEnumeration) else []
        for trigger_type in trigger_types:
            self.try_set_feature("TriggerSelector", trigger_type)
            self.try_set_feature("TriggerMode", "Off")
        start_triggers = [name for name in KNOWN_FEATURES.start_triggers if name in trigger_types]
        is_selected = enabled and (
            self.try_set_feature("TriggerSelector", start_triggers[0]) if start_triggers else not trigger_types
        )
        if is_selected and hasattr(self._node_map, "TriggerSoftware"):
            for name, value in KNOWN_FEATURES.trigger_settings.items():
                self.try_set_feature(name, value)
            if self.try_set_feature("TriggerSource", "Software") and self.try_set_feature("TriggerMode", "On"):
                return True
        self.try_set_feature("TriggerMode", "Off")
        return False

    def is_trigger_ready(self) -> bool:
        """Return False if the camera reports that it would ignore a trigger."""
        return all(self.get_value(name, True) for name in KNOWN_FEATURES.trigger_ready)

    def send_trigger(self) -> None:
        """Execute `TriggerSoftware`."""
        self._node_map.TriggerSoftware.execute()

    def reset_window(self) -> tuple[int, int]:
        """Select the full sensor, and return its (rows, columns)."""
        for offset, size in (("OffsetX", "Width"), ("OffsetY", "Height")):
            self.try_set_feature(offset, 0)
            if (node := self.find_node(size)) is not None:
                node.value = _floor_to_increment(node, min(node.max, self.get_value(f"{size}Max", node.max)))
        return self._node_map.Height.value, self._node_map.Width.value

    def set_enclosing_window(self, roi: Roi) -> Roi:
        """Set and return the smallest window that contains `roi` and matches the camera's increments."""
        rows, columns = self.reset_window()
        x, width = self._set_axis_range("OffsetX", "Width", roi.x, roi.x + roi.width, columns)
        y, height = self._set_axis_range("OffsetY", "Height", roi.y, roi.y + roi.height, rows)
        return Roi(x, y, width, height)

    def _set_axis_range(
        self, offset_name: str, size_name: str, start: int, stop: int, full_size: int
    ) -> tuple[int, int]:
        """Return (offset, size). The size is set first: at full size, the offset must be 0 and may be locked."""
        size, offset = self.find_node(size_name), getattr(self._node_map, offset_name, None)
        if size is None or offset is None:
            return 0, full_size
        size.value = size.min
        if self.find_node(offset_name) is not None:
            for aligned_start in range(start - start % offset.inc, -1, -offset.inc):
                length = _floor_to_increment(size, stop - aligned_start + size.inc - 1)
                if aligned_start + length <= full_size:
                    size.value = length
                    offset.value = aligned_start
                    return offset.value, size.value
        size.value = full_size
        return 0, full_size


def _floor_to_increment(node: Any, value: int) -> int:
    """Return the largest valid value that does not exceed `value`, or else the node's minimum."""
    return int(node.min + max(value - node.min, 0) // node.inc * node.inc)


def find_nearest_value(node: Any, value: float) -> float:
    """Return the valid value of the numeric `node` that is nearest to `value`."""
    value = min(max(float(value), node.min), node.max)  # nodes reject NumPy scalars
    if isinstance(node, genapi.IInteger) or node.has_inc():
        step_count = min(round((value - node.min) / node.inc), math.floor((node.max - node.min) / node.inc + 1e-9))
        return min(node.min + step_count * node.inc, node.max)
    return value


def _convert_value(node: Any, value: FeatureValue) -> FeatureValue:
    """Return `value` in the declared type of `node`, or raise `ValueError`."""
    flag = next((flag for flag, symbols in _BOOLEAN_SYMBOLS.items() if str(value).lower() in symbols), None)
    if isinstance(node, genapi.IEnumeration):
        if value in node.symbolics:
            return value
        for symbol in node.symbolics:
            # A factor of 1 is named "BinningHorizontal1", "X1" or "Off".
            is_off = value == 1 and flag is None and symbol == "Off" and "On" not in node.symbolics
            is_same_number = not isinstance(value, str) and re.findall(r"\d+", symbol) == [f"{value:g}"]
            if is_off or is_same_number or (flag is not None and symbol.lower() in _BOOLEAN_SYMBOLS[flag]):
                return symbol
        raise ValueError(f"its entries are {', '.join(node.symbolics)}")
    if isinstance(node, genapi.IString):
        return str(value)
    number = float(value if flag is None else flag)
    if isinstance(node, genapi.IFloat):
        return number
    if not number.is_integer():
        raise ValueError("it takes no fraction")
    if isinstance(node, genapi.IBoolean):
        return bool(number)
    return value if type(value) is int else int(number)
