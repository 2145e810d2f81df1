"""Logging: a rotating file in the workspace, and stderr.

Modules log to `logging.getLogger(__name__)`, and device events go to `get_device_logger`. ERROR is reserved for
failures that cannot be raised to the caller, such as a laser shutdown by the watchdog: those always reach stderr.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler, RotatingFileHandler
from pathlib import Path
from queue import SimpleQueue

LOG_FILE = "holo-lab.log"
_MAX_FILE_BYTES, _BACKUP_COUNT = 2 * 2**20, 3


class _WorkspaceFileHandler(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the record: a full or read-only disk must not disturb a job."""

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up for each record, because notebooks replace it.
        with suppress(OSError, ValueError):
            print(self.format(record), file=sys.stderr)


_package_logger = logging.getLogger("holo_lab")
_package_logger.setLevel(logging.INFO)
_console_handler = _ConsoleHandler(logging.ERROR)
_console_handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
_package_logger.addHandler(_console_handler)


def get_device_logger(device: str) -> logging.Logger:
    """Return the logger of `device`, which is "SLM", "camera" or "laser"."""
    return logging.getLogger(f"holo_lab.device.{device.lower()}")


def open_log_file(workspace_root: Path) -> None:
    """Send this process's log to `LOG_FILE` in `workspace_root`, instead of any other workspace."""
    for handler in _list_file_handlers():
        _package_logger.removeHandler(handler)
        handler.close()
    handler = _WorkspaceFileHandler(
        workspace_root / LOG_FILE, maxBytes=_MAX_FILE_BYTES, backupCount=_BACKUP_COUNT, encoding="utf-8", delay=True
    )
    handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s"))
    _package_logger.addHandler(handler)


def redirect_log_to_queue(queue: SimpleQueue[logging.LogRecord]) -> None:
    """Put this process's records in `queue`, in a form that can be pickled, and nowhere else."""
    _package_logger.handlers = [QueueHandler(queue)]


def close_log_file() -> None:
    """Release the file handle, so that the workspace can be moved or deleted. The next record reopens the file."""
    for handler in _list_file_handlers():
        handler.close()


@contextmanager
def log_to_console() -> Iterator[None]:
    """Print every record on stderr while the context is active."""
    _console_handler.setLevel(logging.INFO)
    try:
        yield
    finally:
        _console_handler.setLevel(logging.ERROR)


@contextmanager
def suppress_and_log(logger: logging.Logger, action: str, *error_types: type[BaseException]) -> Iterator[None]:
    """Suppress `error_types`, and log a warning that names the failed `action`, such as "closing the camera"."""
    try:
        yield
    except error_types as error:
        logger.warning("Suppressed %s while %s: %s", type(error).__name__, action, error)


def _list_file_handlers() -> list[logging.Handler]:
    return [handler for handler in _package_logger.handlers if isinstance(handler, _WorkspaceFileHandler)]
