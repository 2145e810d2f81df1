"""Acquisition of frames whose exposure starts after the request."""

import time
from typing import Any

import numpy as np
from genicam import gentl
from harvesters.core import Callback, ImageAcquirer
from harvesters.util.pfnc import dict_by_ints

from holo_lab.core.errors import DeviceError, InputError
from holo_lab.core.logs import get_device_logger
from holo_lab.drivers.genicam.features import CameraFeatures
from holo_lab.drivers.genicam.pixels import PIXEL_FORMAT_BITS, decode_buffer
from holo_lab.drivers.genicam.vendors import KNOWN_FEATURES

_logger = get_device_logger("camera")
_POLL_INTERVAL_S = 0.002
"""The pause between fetches. A fetch holds the GIL, so it is kept short."""
_UNTRIGGERED_FRAME_TIMEOUT_S = 0.15


class IncompleteFrameError(DeviceError):
    """The camera is connected, but the link lost part of a frame."""


class _EventCounter(Callback):
    def __init__(self) -> None:
        self.count = 0

    def emit(self, context: object = None) -> None:
        self.count += 1


class FrameStream:
    """A camera's stream. With a software trigger it runs continuously; otherwise it restarts for each frame."""

    def __init__(self, acquirer: Any, features: CameraFeatures, trigger: bool) -> None:
        self._acquirer, self._features = acquirer, features
        self._has_rolling_shutter = features.select_shutter_mode()
        self.is_triggered = features.set_software_trigger(trigger)
        self._incomplete_buffers = _EventCounter()
        acquirer.add_callback(ImageAcquirer.Events.INCOMPLETE_BUFFER, self._incomplete_buffers)
        for data_stream in acquirer.data_streams:
            stream_features = CameraFeatures(data_stream.node_map)
            for name, value in KNOWN_FEATURES.stream_settings.items():
                stream_features.try_set_feature(name, value)
        self.pixel_format = ""
        """The format of the latest frame, which may differ from the configured one."""
        self._is_running_and_empty = False

    def verify_software_trigger(self, exposure_s: float) -> None:
        """After a `grab_frame`, disable the software trigger if another frame of `exposure_s` arrives without one."""
        if self.is_triggered:
            try:
                deadline = time.monotonic() + exposure_s + _UNTRIGGERED_FRAME_TIMEOUT_S
                is_free_running = self._fetch_frame(deadline) is not None
            except IncompleteFrameError:
                is_free_running = True
            self.stop_acquisition()
            if is_free_running:
                _logger.warning("The camera ignores its software trigger; restarting the stream for each frame.")
                self.is_triggered = self._features.set_software_trigger(False)

    def stop_acquisition(self) -> None:
        """Stop the stream. This discards every buffer, and unlocks the window and the pixel format."""
        self._is_running_and_empty = False
        self._acquirer.stop()

    def grab_frame(self, exposure_s: float, timeout_s: float) -> np.ndarray:
        """Return a new frame of the hardware window.

        Raises `IncompleteFrameError` immediately, or `TimeoutError` after `exposure_s + timeout_s`.
        """
        if not self._is_running_and_empty:
            self.stop_acquisition()
            self._acquirer.start()
        self._is_running_and_empty = False  # if this call is interrupted, the next call must not receive its frame
        if self.is_triggered:
            self._wait_until_trigger_ready(timeout_s)
            self._features.send_trigger()
        elif self._has_rolling_shutter:  # the first rows may have been exposed before the stream started
            self._wait_for_frame(exposure_s, timeout_s, sleep_s=0.0)
        frame = self._wait_for_frame(exposure_s, timeout_s, sleep_s=exposure_s)
        if self.is_triggered:
            self._is_running_and_empty = True
        else:
            self.stop_acquisition()
        return frame

    def _wait_until_trigger_ready(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not self._features.is_trigger_ready():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the trigger was not armed within {timeout_s:g} s")
            time.sleep(_POLL_INTERVAL_S)

    def _wait_for_frame(self, exposure_s: float, timeout_s: float, sleep_s: float) -> np.ndarray:
        deadline = time.monotonic() + exposure_s + timeout_s
        time.sleep(sleep_s)
        if (frame := self._fetch_frame(deadline)) is None:
            raise TimeoutError(f"no frame arrived within {timeout_s:g} s")
        return frame

    def _fetch_frame(self, deadline: float) -> np.ndarray | None:
        self._incomplete_buffers.count = 0
        while (buffer := self._acquirer.try_fetch(timeout=0.001, is_raw=True)) is None:
            if self._incomplete_buffers.count:
                raise IncompleteFrameError("the frame arrived incomplete")
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL_INTERVAL_S)
        try:
            return self._copy_frame(buffer)
        finally:
            buffer.parent.queue_buffer(buffer)

    def _copy_frame(self, buffer: Any) -> np.ndarray:
        def get_property(name: str, default: Any) -> Any:
            try:
                return getattr(buffer, name) or default
            except gentl.GenericException:
                return default

        self.pixel_format = dict_by_ints.get(get_property("pixel_format", 0)) or self._features.get_value("PixelFormat")
        if self.pixel_format not in PIXEL_FORMAT_BITS:
            raise InputError(f"The camera sends {self.pixel_format} frames. Use one that has a Mono format.")
        shape = (
            get_property("height", 0) or self._features.get_value("Height"),
            get_property("width", 0) or self._features.get_value("Width"),
        )
        data = np.frombuffer(buffer.raw_buffer, np.uint8, offset=get_property("image_offset", 0))
        return decode_buffer(data, self.pixel_format, shape, get_property("padding_x", 0))
