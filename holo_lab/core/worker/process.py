"""The worker process, in which the desktop app runs everything that needs torch or matplotlib.

Importing either holds the interpreter lock for hundreds of milliseconds, and adds enough objects to make each full
garbage collection a visible pause. Outside `use_worker_process`, as on the command line, the same code runs in the
calling process.
"""

import importlib
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import IO, Any, ParamSpec, TypeVar, cast

from holo_lab.core.logs import redirect_log_to_queue
from holo_lab.core.worker.channel import Channel, ChannelClosedError

P = ParamSpec("P")
T = TypeVar("T")
_EXIT_TIMEOUT_S, _NICE_INCREMENT = 5.0, 10
_logger = logging.getLogger(__name__)
_active_worker: "WorkerProcess | None" = None
_parent_channel: ContextVar[Channel | None] = ContextVar("parent_channel", default=None)
"""Set while `serve_channel` runs."""


class WorkerProcess:
    """A new interpreter that starts with the first call, and again after a crash. It never imports `__main__`."""

    def __init__(self) -> None:
        self._connection: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._lock = threading.RLock()

    def get_channel(self) -> Channel:
        """Return the channel to the process, which is started if necessary."""
        with self._lock:
            if self._connection and (self._connection[1].is_closed or self._connection[0].poll() is not None):
                self.close()
            self._connection = self._connection or _start_process()
            return self._connection[1]

    def close(self) -> None:
        """End the process, if it is running, by closing its pipes."""
        with self._lock:
            if not self._connection:
                return
            (process, channel), self._connection = self._connection, None
            channel.is_closed = True
            for pipe in (process.stdin, process.stdout):
                with suppress(OSError):
                    cast(IO[bytes], pipe).close()
            try:
                process.wait(_EXIT_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()
            if process.wait():
                _logger.warning("The worker process %d ended with status %d", process.pid, process.returncode)


@contextmanager
def use_worker_process(worker: WorkerProcess) -> Iterator[None]:
    """Within the context, `run_in_worker` and `WorkerModule` use `worker`, on every thread. It is left running."""
    global _active_worker
    previous_worker, _active_worker = _active_worker, worker
    try:
        yield
    finally:
        _active_worker = previous_worker


def run_in_worker(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a module-level `function`, so that it runs in the worker process while one is in use."""

    @wraps(function)
    def dispatch_call(*args: P.args, **kwargs: P.kwargs) -> T:
        if (worker := _active_worker) and not _parent_channel.get():
            return worker.get_channel().call_function(dispatch_call, *args, **kwargs)
        return function(*args, **kwargs)

    return dispatch_call


class WorkerModule:
    """The module `name`, imported on first use, in the worker process while one is in use.

    Its functions, its classes and their instances then stay there, and this process receives proxies. For type
    checking, import the module itself under `TYPE_CHECKING`.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute_name: str) -> Any:
        if attribute_name.startswith("_"):
            raise AttributeError(attribute_name)
        return _read_module_attribute(self._name, attribute_name)


@run_in_worker
def _read_module_attribute(module_name: str, attribute_name: str) -> Any:
    if channel := _parent_channel.get():
        channel.resident_modules.add(module_name)
    return getattr(importlib.import_module(module_name), attribute_name)


def _start_process() -> tuple[subprocess.Popen[bytes], Channel]:
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve_parent; serve_parent()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        # Ctrl-C must reach only the parent, which cancels the job. Each platform ignores the other's argument.
        process_group=0,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0)
        | getattr(subprocess, "BELOW_NORMAL_PRIORITY_CLASS", 0),
    )
    _logger.info("Started the worker process %d", process.pid)
    return process, Channel(cast(IO[bytes], process.stdout), cast(IO[bytes], process.stdin))


def serve_channel(channel: Channel) -> None:
    """Answer the requests on `channel` until the peer closes it."""
    _parent_channel.set(channel)
    with suppress(ChannelClosedError):
        channel.serve_requests()


def serve_parent() -> None:
    """The entry point of the worker process, whose channel is its stdin and stdout."""
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a library prints must not enter the channel
    if sys.platform != "win32":  # torch's threads occupy every core, and must yield to the parent's
        os.nice(_NICE_INCREMENT)
    redirect_log_to_queue(channel.log_records)
    serve_channel(channel)
    os._exit(0)  # unloading torch would delay the parent's exit by a second
