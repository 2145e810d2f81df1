"""The `genicam` driver."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Annotated, Any, TypeVar

import numpy as np
from genicam import genapi, gentl
from pydantic import Field

from holo_lab.core.errors import DeviceError, InputError
from holo_lab.core.logs import get_device_logger, suppress_and_log
from holo_lab.core.records import Roi
from holo_lab.core.settings import PositiveFloat
from holo_lab.drivers.genicam.exposure import ExposureControl
from holo_lab.drivers.genicam.features import FEATURE_ERRORS, CameraFeatures, OriginalValues
from holo_lab.drivers.genicam.link import find_slower_link
from holo_lab.drivers.genicam.pixels import PIXEL_FORMAT_BITS, BitAlignment
from holo_lab.drivers.genicam.producers import list_cameras, open_camera, select_camera
from holo_lab.drivers.genicam.stream import FrameStream, IncompleteFrameError
from holo_lab.drivers.genicam.vendors import FeatureValue
from holo_lab.drivers.options import format_suggestion, validate_arguments

_logger = get_device_logger("camera")
_CONNECTION_ERRORS = (genapi.GenericException, gentl.GenericException, TimeoutError, DeviceError)
_PRESERVED_FEATURES = ("Gain", "GainRaw", "BlackLevel", "BlackLevelRaw", "ReverseX", "ReverseY")
"""Features that keep the lab's values, and are restored after the camera loses power."""
_RETRY_INTERVAL_S = 0.2
_ATTEMPTS_PER_LINK_SETTING = 3

_Result = TypeVar("_Result")


class GenicamCamera:
    """A GenICam camera. `close` restores every feature that was changed.

    Settings are applied by the next `grab` or `get_exposure`, so a reconnected camera receives all of them.

    Args:
        serial: The serial number. Required if there are several cameras.
        producer: A `.cti` file or its directory, instead of GENICAM_GENTL64_PATH.
        pixel_format: A key of `PIXEL_FORMAT_BITS`. The default is the first that the camera supports.
        gain_db: The gain. By default it is left unchanged.
        trigger: Whether to use the software trigger if the camera has one.
        timeout_s: The timeout for a frame, in addition to the exposure time.
        reconnect_s: How long to attempt to reconnect a lost camera.
        features: Further GenICam features to set, by name.
    """

    @validate_arguments
    def __init__(
        self,
        serial: str | None = None,
        producer: str | None = None,
        pixel_format: str | None = None,
        gain_db: float | None = None,
        trigger: bool = True,
        timeout_s: PositiveFloat = 2.0,
        reconnect_s: Annotated[float, Field(ge=0)] = 30.0,
        features: dict[str, bool | int | float | str] | None = None,
    ) -> None:
        self._serial, self._producer, self._pixel_format, self._trigger = serial, producer, pixel_format, trigger
        self._timeout_s, self._reconnect_s, self._custom_features = timeout_s, reconnect_s, features or {}
        self._preserved_values: dict[str, Any] = {}
        self._original_values: OriginalValues = {}
        self._link_settings: dict[str, FeatureValue] = {}
        self._connection = ExitStack()
        self._stream: FrameStream | None = None
        self._has_open_node_map = False
        self._applied_settings: tuple[Roi, float, float | None] | None = None
        self._exposure_s = self._applied_exposure_s = 0.01
        self.gain_db = gain_db
        self.reconnect_count = 0
        try:
            stream = self._open_connection()
            self.sensor_shape = self._features.reset_window()
            self._roi = self._window = Roi.from_shape(self.sensor_shape)
            self.exposure_range_s = (
                self._exposure.read_range() if self._exposure.is_adjustable else (self._exposure_s,) * 2
            )
            self._verify_full_frame(stream)
            stream.verify_software_trigger(self._applied_exposure_s)
            self._trigger = stream.is_triggered
            if pixel_format not in (None, stream.pixel_format):
                raise InputError(
                    f"Set to {pixel_format}, the camera sends {stream.pixel_format}. Set pixel_format to that."
                )
        except BaseException:
            with suppress_and_log(_logger, "reading the features", Exception):
                if self._has_open_node_map:
                    _logger.info("The camera failed to open, with the features %s", self._features.read_values())
            self.close()
            raise
        self.bit_depth = PIXEL_FORMAT_BITS[stream.pixel_format]
        self._alignment = BitAlignment(self.bit_depth)
        if self._link_settings:
            self.notes.append(f"Its link loses packets, so it runs with {self._link_settings}. Check the network.")
        if not stream.is_triggered:
            self.notes.append("It has no software trigger, so its stream restarts for each frame, which is slower.")

    @staticmethod
    def device_id(options: dict[str, Any]) -> str:
        """Return the serial number of the camera that `options` selects."""
        if (serial := options.get("serial")) is not None:
            return str(serial)
        producer = options.get("producer")
        return select_camera(list_cameras(producer), None, producer).serial

    def set_roi(self, x: int, y: int, width: int, height: int) -> None:
        """Select the sensor region in pixels. It need not match the camera's increments."""
        roi = Roi(int(x), int(y), int(width), int(height))
        if not roi.is_within(self.sensor_shape):
            raise InputError(
                f"The window {list(roi)} does not lie on the sensor of shape {self.sensor_shape}. Choose another."
            )
        self._roi = roi

    def set_exposure(self, seconds: float) -> None:
        """Set the exposure time, clipped to `exposure_range_s`."""
        self._exposure_s = float(np.clip(seconds, *self.exposure_range_s))

    def get_exposure(self) -> float:
        """Return the exposure time in seconds that the camera applies, for the last `set_exposure` and `set_roi`."""
        self._run_with_reconnect(self._apply_settings)
        return self._applied_exposure_s

    def read_features(self) -> dict[str, Any]:
        """Return the value of each readable feature, by name."""
        return self._run_with_reconnect(lambda _: self._features.read_values())

    def set_gain(self, decibels: float) -> None:
        """Set the `Gain` feature."""
        if "Gain" not in self._preserved_values:
            raise InputError(
                "This camera has no Gain in decibels. Set its gain feature under [camera.options.features]."
            )
        self.gain_db = float(decibels)

    def grab(self) -> np.ndarray:
        """Return a new frame of shape (height, width)."""
        return self._run_with_reconnect(self._grab_frame)

    def close(self) -> None:
        """Restore the features' original values, and disconnect."""
        if self._stream:
            with suppress_and_log(_logger, "stopping the stream", *_CONNECTION_ERRORS):
                self._stream.stop_acquisition()
                self._features.set_software_trigger(False)  # an enabled trigger locks its source
        self._close_connection(restore_features=True)

    def _run_with_reconnect(self, action: Callable[[FrameStream], _Result]) -> _Result:
        """Return the result of `action`. A failure restarts the stream, then the connection."""
        deadline = None
        while True:
            try:
                if (stream := self._stream) is None:
                    stream = self._open_connection()
                    self.reconnect_count += 1
                    _logger.warning("Reconnected to the camera %s (reconnect %d).", self._serial, self.reconnect_count)
                return action(stream)
            except IncompleteFrameError:
                raise
            except _CONNECTION_ERRORS as error:
                if deadline is None:
                    _logger.warning("A frame failed (%s); restarting the stream.", error)
                    deadline = time.monotonic() + self._reconnect_s
                    continue
                self._close_connection()
                if time.monotonic() >= deadline:
                    raise DeviceError(
                        f"The camera {self._serial} was lost, and did not reconnect within {self._reconnect_s:g} s "
                        f"({error}). Check its cable and power, then run the job again."
                    ) from error
                time.sleep(_RETRY_INTERVAL_S)

    def _verify_full_frame(self, stream: FrameStream) -> None:
        self._apply_settings(stream)
        while True:
            try:
                self._grab_complete_frame(stream)
                return
            except TimeoutError as error:  # a switch drops jumbo packets without any report
                if not self._reduce_link(stream, packet_size_only=True):
                    raise DeviceError(
                        f"The camera {self._serial} opens, but sends no full frame ({error}). Allow Python through "
                        "the firewall, or try a longer timeout_s or trigger = false under [camera.options]."
                    ) from error

    def _grab_complete_frame(self, stream: FrameStream) -> np.ndarray:
        while True:
            for attempt in range(1, _ATTEMPTS_PER_LINK_SETTING + 1):
                try:
                    return stream.grab_frame(self._applied_exposure_s, self._timeout_s)
                except IncompleteFrameError:
                    _logger.warning("Frame attempt %d of %d arrived incomplete.", attempt, _ATTEMPTS_PER_LINK_SETTING)
            if not self._reduce_link(stream, packet_size_only=False):
                raise IncompleteFrameError(
                    f"The camera {self._serial} is connected, but its {self._window.width}x{self._window.height} "
                    f"frames arrive incomplete, even with {self._link_settings or 'its own link settings'}. Connect "
                    "it directly to a port of its own, and enlarge the network adapter's receive buffers or Linux's "
                    "usbfs_memory_mb."
                )

    def _reduce_link(self, stream: FrameStream, packet_size_only: bool) -> bool:
        """Apply the next slower link settings, and return whether there were any."""
        stream.stop_acquisition()
        settings = find_slower_link(self._features, packet_size_only)
        if not settings or not all(self._features.try_set_feature(name, value) for name, value in settings.items()):
            return False
        _logger.warning("The link loses packets; set %s.", settings)
        self._link_settings |= settings
        return True

    def _grab_frame(self, stream: FrameStream) -> np.ndarray:
        self._apply_settings(stream)
        frame, roi, window = self._grab_complete_frame(stream), self._roi, self._window
        crop = roi._replace(x=roi.x - window.x, y=roi.y - window.y)
        if (
            frame.shape != window.shape
            or not crop.is_within(frame.shape)
            or PIXEL_FORMAT_BITS[stream.pixel_format] != self.bit_depth
        ):
            raise DeviceError(f"it sent {stream.pixel_format} of shape {frame.shape} for the window {list(window)}")
        return self._alignment.align_to_lsb(frame)[crop.slices]

    def _open_connection(self) -> FrameStream:
        self._close_connection()
        self.info, acquirer = self._connection.enter_context(open_camera(self._serial, self._producer))
        self._serial = self.info.serial  # reconnect only to the same camera
        self._features = features = CameraFeatures(acquirer.remote_device.node_map, self._original_values)
        self._has_open_node_map = True
        self.notes = [
            f"{name} cannot be turned off. Try the manufacturer's viewer."
            for name in features.disable_image_processing()
        ]
        self._select_pixel_format()
        self._preserved_values = self._preserved_values or {
            name: features.get_value(name) for name in _PRESERVED_FEATURES if features.find_node(name) is not None
        }
        for name, value in self._preserved_values.items():
            features.try_set_feature(name, value)
        self._exposure = ExposureControl(features)
        for name, value in self._custom_features.items():
            self._set_custom_feature(name, value)
        for name, value in self._link_settings.items():
            features.try_set_feature(name, value)
        if not self._exposure.is_adjustable:
            self.notes.append("Its exposure cannot be set, so the brightness must be set with the laser or a filter.")
        self._stream, self._applied_settings = FrameStream(acquirer, features, self._trigger), None
        return self._stream

    def _close_connection(self, restore_features: bool = False) -> None:
        with self._connection, suppress_and_log(_logger, "restoring the features", *_CONNECTION_ERRORS):
            was_open, self._has_open_node_map, self._stream = self._has_open_node_map, False, None
            if was_open and restore_features:
                self._features.restore_originals()

    def _select_pixel_format(self) -> None:
        node = self._features.find_node("PixelFormat")
        supported_formats = list(node.symbolics) if node is not None else [self._features.get_value("PixelFormat")]
        mono_formats = [name for name in PIXEL_FORMAT_BITS if name in supported_formats]
        if not mono_formats:
            raise InputError(f"The camera offers only {', '.join(supported_formats)}. Use one that has a Mono format.")
        if (pixel_format := self._pixel_format or mono_formats[0]) not in mono_formats:
            raise InputError(
                f'bench.toml: the camera has no pixel_format "{pixel_format}". Choose from: {", ".join(mono_formats)}.'
            )
        self._features.try_set_feature("PixelFormat", pixel_format)

    def _set_custom_feature(self, name: str, value: Any) -> None:
        if (node := self._features.find_node(name)) is None:
            hint = (
                format_suggestion(name, self._features.list_names())
                if self._features.get_value(name) is None
                else "It is locked."
            )
            raise InputError(f'bench.toml: the camera\'s feature "{name}" cannot be set. {hint}')
        try:
            self._features.write_node(node, value)
        except FEATURE_ERRORS as error:
            raise InputError(f"bench.toml: the camera's {name} cannot be {value!r} ({error}). Change it.") from error

    def _apply_settings(self, stream: FrameStream) -> None:
        requested = self._roi, self._exposure_s, self.gain_db
        if requested == self._applied_settings:
            return
        applied, self._applied_settings = self._applied_settings, None
        stream.stop_acquisition()  # a running camera locks its window, and may apply the rest a frame late
        if not applied or applied[0] != self._roi:
            self._window = self._features.set_enclosing_window(self._roi)
        if self._exposure.is_adjustable:
            self._applied_exposure_s = self._exposure.write_exposure(self._exposure_s)
        if self.gain_db is not None:
            self.set_gain(self.gain_db)
            self._features.write_nearest_value(self._features.find_node("Gain"), self.gain_db)
        self._applied_settings = requested
