"""Switching off a laser whose exclusive port another process holds.

The client creates an empty `ID.request` file in a directory beside the device lock. A thread of the lock's owner
switches the laser off and writes the result to `ID.response`. A request has no content, so it can do nothing else.
"""

import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from holo_lab.app.hardware.device_lock import DeviceInUseError, get_request_directory
from holo_lab.app.hardware.laser import LaserControl
from holo_lab.core.errors import DeviceError, HoloLabError, StorageError
from holo_lab.core.logs import get_device_logger
from holo_lab.core.settings import LaserSettings
from holo_lab.drivers.protocols import LaserStatus

_logger = get_device_logger("laser")
RESPONSE_TIMEOUT_S = 5.0
_POLL_INTERVAL_S = 0.05
_RESPONSE: TypeAdapter[LaserStatus | str] = TypeAdapter(LaserStatus | str)
"""The status after switching off, or an error message."""


@contextmanager
def serve_off_requests(lock_key: str, turn_off: Callable[[], LaserStatus]) -> Iterator[None]:
    """Call `turn_off` on a background thread for each request. The caller holds the lock named by `lock_key`."""
    directory, stop_event = get_request_directory(lock_key), threading.Event()
    for path in directory.glob("*"):  # addressed to an earlier owner; a client that still waits sends its own again
        _remove_file(path)

    def poll_requests() -> None:
        handled_paths: set[Path] = set()
        while not stop_event.wait(_POLL_INTERVAL_S):
            with suppress(OSError):
                for path in set(directory.glob("*.request")) - handled_paths:
                    handled_paths.add(path)
                    _logger.info("Another program requested emission off.")
                    _handle_request(path, turn_off)

    thread = threading.Thread(target=poll_requests, name="holo-lab laser off requests", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _handle_request(request_path: Path, turn_off: Callable[[], LaserStatus]) -> None:
    try:
        response = json.dumps(asdict(turn_off()), default=float)  # a plug-in's status may hold NumPy scalars
    except HoloLabError as error:
        response = json.dumps(str(error))
    with request_path.with_suffix(".response").open("x", encoding="ascii") as file:
        file.write(response)


def _remove_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


class LaserProxy:
    """A laser whose lock has another owner. Only `off` works before `connect` stops raising `DeviceInUseError`."""

    def __init__(self, settings: LaserSettings, lock_key: str, connect: Callable[[], LaserControl]) -> None:
        self.settings, self._lock_key, self._connect = settings, lock_key, connect

    def status(self) -> LaserStatus:
        """See `LaserControl.status`."""
        return self._connect().status()

    def on(self, current_percent: float | None = None) -> LaserStatus:
        """See `LaserControl.on`."""
        return self._connect().on(current_percent)

    def set_current(self, percent: float) -> LaserStatus:
        """See `LaserControl.set_current`."""
        return self._connect().set_current(percent)

    def off(self) -> LaserStatus:
        """Return only a status that was read from the laser after this call began, and shows no emission."""
        deadline_s, request_name = time.monotonic() + RESPONSE_TIMEOUT_S, uuid.uuid4().hex
        error_message = "It is stopped or not responding."
        while True:
            try:
                laser = self._connect()
            except DeviceInUseError as error:
                owner = error.owner or "another program"
            else:  # the owner has released the laser
                return laser.off()
            try:
                response = self._poll_response(request_name)
            except (OSError, StorageError) as error:
                response = f"The request cannot be written: {error}"
            if isinstance(response, LaserStatus) and not response.emitting:
                return response
            if response is not None:
                error_message, request_name = f"Last error: {response}", uuid.uuid4().hex
            if time.monotonic() > deadline_s:  # the request stays, so a stopped owner handles it when it resumes
                raise DeviceError(
                    f"THE LASER MAY STILL BE ON: turn it off with its key. It is held by {owner}, which did not "
                    f"confirm emission off within {RESPONSE_TIMEOUT_S:g} s. {error_message}"
                )
            time.sleep(_POLL_INTERVAL_S)

    def _poll_response(self, request_name: str) -> LaserStatus | str | None:
        """Create the request if it does not exist, and consume its response if that is complete."""
        request_path = get_request_directory(self._lock_key) / f"{request_name}.request"
        response_path = request_path.with_suffix(".response")
        request_path.touch()
        try:
            response = _RESPONSE.validate_json(response_path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        _remove_file(request_path)
        _remove_file(response_path)
        return response
