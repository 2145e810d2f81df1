"""Inter-process device locks. The operating system releases a lock when its owner exits, even if it is killed."""

import hashlib
import json
import logging
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from holo_lab.core.errors import DeviceError, StorageError
from holo_lab.core.logs import suppress_and_log

_REMOTE_CONTROL_ADVICE = (
    " If that is the desktop app or `holo-lab serve`, a script can send it commands with holo_lab.RemoteClient. "
    "In the app, first tick Remote control on the Traps page."
)
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LockOwner:
    """The process that holds a lock."""

    pid: int
    command: str
    user: str | None
    workspace: str
    acquired_at: str

    def __str__(self) -> str:
        user = f", run by {self.user}" if self.user else ""
        return (
            f"process {self.pid} (`{self.command}`{user}), "
            f"from the workspace {self.workspace}, since {self.acquired_at}"
        )


class DeviceInUseError(DeviceError):
    """A device's lock is held by `owner`, which is None if its record is unreadable."""

    def __init__(self, device: str, owner: LockOwner | None) -> None:
        self.owner = owner
        super().__init__(
            f"The {device} is in use by another Lab in this same program: {owner}. Call its close() first."
            if owner and owner.pid == os.getpid()
            else f"The {device} is in use by {owner or 'another program'}. Wait for it to finish, or close it."
            + ("" if device == "laser" else _REMOTE_CONTROL_ADVICE)
        )


def _create_shared_directory(directory: Path) -> Path:
    """Create `directory`, if it does not exist, with write permission for all users of the computer."""
    try:
        with suppress(FileExistsError):
            directory.mkdir()
            directory.chmod(0o777)
    except OSError as error:
        raise StorageError(f"Cannot create {directory}: {error.strerror}. Check its permissions.") from error
    return directory


def _get_base_path(key: str) -> Path:
    directory = Path(os.environ.get("PROGRAMDATA") or tempfile.gettempdir()) / "holo-lab-locks"
    return _create_shared_directory(directory) / hashlib.sha256(os.fsencode(key)).hexdigest()[:24]


def get_request_directory(key: str) -> Path:
    """Return the directory for requests to the owner of the lock `key`."""
    return _create_shared_directory(_get_base_path(key).with_suffix(".requests"))


class EmissionMarker:
    """A file that exists from the start of emission until any holo-lab process reads that the laser `key` is off.

    A display SLM's window outlives its process for as long as `path` exists.
    """

    def __init__(self, key: str) -> None:
        self.path = _create_shared_directory(_get_base_path(key).with_suffix(".emission")) / uuid.uuid4().hex

    def create_file(self) -> None:
        """Record that this process starts emission."""
        with suppress_and_log(_logger, "creating the emission marker", OSError):
            self.path.touch()

    def remove_files(self) -> None:
        """Remove the markers of this laser, including those of processes that have ended."""
        with suppress_and_log(_logger, "removing the emission markers", OSError):
            for path in self.path.parent.glob("*"):
                path.unlink(missing_ok=True)


@contextmanager
def acquire_device_lock(device: str, key: str, workspace: Path) -> Iterator[None]:
    """Hold the lock `key` on behalf of `workspace`, or raise `DeviceInUseError` that names `device` and the owner."""
    try:
        base_path = _get_base_path(key)
        lock, owner_path = (
            FileLock(base_path.with_suffix(".lock"), mode=0o666, thread_local=False),
            base_path.with_suffix(".json"),
        )
        lock.acquire(timeout=0)
    except Timeout:
        raise DeviceInUseError(device, _read_lock_owner(owner_path)) from None
    except OSError as error:
        raise StorageError(f"Cannot lock {error.filename}: {error.strerror}. Check its permissions.") from error
    try:
        with suppress_and_log(_logger, "recording the lock's owner", OSError):  # the lock does not depend on it
            owner_path.unlink(missing_ok=True)
            with owner_path.open("x", encoding="ascii") as file:
                json.dump(asdict(_create_lock_owner(workspace)), file)
        yield
    finally:
        with suppress(OSError):
            owner_path.unlink()
        lock.release()


def _create_lock_owner(workspace: Path) -> LockOwner:
    command = " ".join([Path(sys.argv[0]).name or "python", *sys.argv[1:]])
    return LockOwner(
        pid=os.getpid(),
        command=command[:120],
        user=os.environ.get("USER") or os.environ.get("USERNAME"),
        workspace=str(workspace),
        acquired_at=time.strftime("%Y-%m-%d %H:%M"),
    )


def _read_lock_owner(path: Path) -> LockOwner | None:
    with suppress_and_log(_logger, "reading the lock's owner", OSError, ValidationError):
        return TypeAdapter(LockOwner).validate_json(path.read_bytes())
    return None
