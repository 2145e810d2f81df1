"""Discovery of GenTL producers and their cameras.

A process can have only one working `Harvester`, and its `update` closes every open camera. This module therefore shares
one reference-counted instance, which is not updated while a camera is open.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from genicam import genapi
from harvesters.core import Harvester, Module, RemoteDevice

from holo_lab.core.errors import DeviceError
from holo_lab.core.logs import get_device_logger, suppress_and_log

_logger = get_device_logger("camera")
_lock = threading.RLock()
_harvester: Any = None
_reference_count = 0


@dataclass(frozen=True)
class CameraInfo:
    """The identification of a camera."""

    serial: str
    vendor: str
    model: str

    def __str__(self) -> str:
        return f'{self.vendor} {self.model}, serial "{self.serial}"'


def find_producers(producer: str | None = None) -> list[Path]:
    """Return the `.cti` files at `producer`, a file or a directory, or else those on GENICAM_GENTL64_PATH."""
    search_paths = [producer] if producer else os.environ.get("GENICAM_GENTL64_PATH", "").split(os.pathsep)
    files: list[Path] = []
    for path in (Path(path.strip('"')).expanduser() for path in search_paths if path):
        files += [path] if path.is_file() else sorted([*path.glob("*.cti"), *path.glob("bin/*.cti")])
    return list(dict.fromkeys(file.resolve() for file in files))


def list_cameras(producer: str | None = None) -> list[CameraInfo]:
    """Return the cameras that the producers report, without opening any. See `find_producers` for `producer`."""
    with _acquire_harvester(producer) as harvester:
        return list(dict.fromkeys(map(_get_camera_info, harvester.device_info_list)))


@contextmanager
def open_camera(serial: str | None, producer: str | None) -> Iterator[tuple[CameraInfo, Any]]:
    """Open the camera that `select_camera` selects, and yield its identification and its `ImageAcquirer`."""
    with _acquire_harvester(producer) as harvester:
        cameras = [_get_camera_info(info) for info in harvester.device_info_list]
        camera = select_camera(cameras, serial, producer)
        acquirer = _create_acquirer(
            harvester, [index for index, candidate in enumerate(cameras) if candidate.serial == camera.serial]
        )
        try:
            yield camera, acquirer
        finally:
            # For a lost camera, the exception type depends on the producer.
            with suppress_and_log(_logger, "closing the camera", Exception):
                acquirer.destroy()


def select_camera(cameras: list[CameraInfo], serial: str | None, producer: str | None) -> CameraInfo:
    """Return the camera with `serial`, or the only one if that is None. `producer` is for error messages."""
    matches = {camera.serial: camera for camera in cameras if serial in (None, camera.serial)}
    if len(matches) == 1:
        return matches.popitem()[1]
    if cameras:
        error_message = "There are several cameras" if matches else f'There is no camera with the serial "{serial}"'
        raise DeviceError(
            f"{error_message}. Found: {'; '.join(map(str, dict.fromkeys(cameras)))}. "
            "Give one as `serial` under [camera.options] in bench.toml."
        )
    if files := find_producers(producer):
        raise DeviceError(
            f"No camera was found through {', '.join(file.name for file in files)}. Check its cable and power, close "
            f"the manufacturer's viewer, and check that the manufacturer's 64-bit GenTL producer is among these."
        )
    raise DeviceError(
        f"No GenTL producer (a .cti file) was found in {producer or 'GENICAM_GENTL64_PATH'}. Install the camera "
        "manufacturer's software, or give the file's path as `producer` under [camera.options] in bench.toml."
    )


@contextmanager
def _acquire_harvester(producer: str | None) -> Iterator[Any]:
    global _harvester, _reference_count
    with _lock:
        if not _reference_count:
            _harvester = Harvester()
            for file in find_producers(producer):
                with suppress_and_log(_logger, f"loading {file}", OSError):  # the other producers remain usable
                    _harvester.add_file(str(file), check_validity=True)
            _harvester.update()
        _reference_count += 1
    try:
        yield _harvester
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                with suppress_and_log(_logger, "unloading the GenTL producers", Exception):
                    _harvester.reset()


def _get_camera_info(info: Any) -> CameraInfo:
    properties = info.property_dict
    return CameraInfo(
        str(properties.get("serial_number") or properties["id_"]),
        properties.get("vendor") or "",
        properties.get("model") or "",
    )


@contextmanager
def _skip_undecodable_node_maps() -> Iterator[None]:
    """Give a producer's own module an empty node map if its description is undecodable: only the camera's is needed."""

    def create_node_map(module: Any, **arguments: Any) -> Any:
        try:
            return original_method(module, **arguments)
        except UnicodeDecodeError as error:
            if isinstance(module, RemoteDevice):
                raise
            _logger.warning("Skipped the node map of the producer's %s module: %s", type(module).__name__, error)
            return genapi.NodeMap()

    with _lock:
        original_method, Module._create_node_map = Module._create_node_map, create_node_map
        try:
            yield
        finally:
            Module._create_node_map = original_method


def _create_acquirer(harvester: Any, indices: list[int]) -> Any:
    """Return the acquirer of the first of `indices` that opens: not every producer that lists a camera can open it."""
    sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        for index in indices:
            try:
                with _skip_undecodable_node_maps():
                    return harvester.create(index)
            except Exception as error:
                last_error = error
        if isinstance(last_error, UnicodeError):
            raise DeviceError(
                f"The GenTL producer returns text that harvesters cannot decode ({last_error}), as Hikrobot's USB "
                "producer does. Set the camera's DeviceUserID to ASCII, or name another manufacturer's .cti file as "
                "`producer` under [camera.options] in bench.toml."
            ) from last_error
        raise DeviceError(f"The camera cannot be opened ({last_error}). Close any other program that uses it.")
    finally:
        # harvesters installs a SIGINT handler that would suppress KeyboardInterrupt.
        if sigint_handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, sigint_handler)
