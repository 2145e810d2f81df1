"""The client of the SLM window's process.

The process is a new interpreter, not a `multiprocessing` child, so it never imports the caller's script. A request is a
line of JSON followed by `bytes` bytes of levels. A reply is a line of JSON.
"""

import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from typing import IO, Any, cast

from holo_lab.core.errors import DeviceError
from holo_lab.core.logs import get_device_logger, suppress_and_log

_logger = get_device_logger("SLM")
_REPLY_TIMEOUT_S = 30.0
_EXCLUDED_VARIABLES = (
    "QT_SCALE_FACTOR",
    "QT_SCREEN_SCALE_FACTORS",
    "QT_USE_PHYSICAL_DPI",
    "QT_FONT_DPI",
    "QT_WIDGETS_RHI",
    "QT_QPA_PLATFORM_PLUGIN_PATH",  # importing OpenCV points it at another Qt
)


class WindowProcess:
    """A running `screen.server` process."""

    def __init__(self) -> None:
        environment = {name: value for name, value in os.environ.items() if name not in _EXCLUDED_VARIABLES}
        # With scaling off, Qt's pixels are the screen's at any desktop scaling.
        environment |= {"QT_ENABLE_HIGHDPI_SCALING": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115 (kept until close)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "holo_lab.drivers.screen.server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr_file,
            env=environment,
            # Ctrl-C must not reach it: the hologram stays until the laser is off.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self.pid = self._process.pid
        self._requests: queue.SimpleQueue[tuple[bytes, queue.SimpleQueue[bytes]] | None] = queue.SimpleQueue()
        # A thread does the pipe I/O, so that waits have a timeout and Ctrl-C never truncates a message.
        self._io_thread = threading.Thread(target=_forward_requests, args=(self._process, self._requests), daemon=True)
        self._io_thread.start()

    def send_request(self, command: str, payload: bytes = b"", **arguments: Any) -> Any:
        """Send `command` with a binary `payload` and JSON `arguments`. Return its result or raise `DeviceError`."""
        if not self._io_thread.is_alive():
            raise DeviceError("The SLM's window has been closed. Connect the bench again.")
        header = json.dumps({"command": command, "bytes": len(payload), "arguments": arguments})
        replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._requests.put((header.encode() + b"\n" + payload, replies))
        try:
            line = replies.get(timeout=_REPLY_TIMEOUT_S)
        except queue.Empty:
            self._process.kill()
            raise DeviceError(
                f"The SLM window did not reply within {_REPLY_TIMEOUT_S:g} s. Connect the bench again."
            ) from None
        if not line:
            self._stderr_file.seek(0)
            error_output = " ".join(self._stderr_file.read().decode(errors="replace").split())
            raise DeviceError(
                f"The SLM's window has ended, or cannot open ({error_output[:300] or 'no error output'}). "
                "It needs a desktop: on Linux, check DISPLAY. Then connect the bench again."
            )
        reply = json.loads(line)
        if "error" in reply:
            raise DeviceError(reply["error"])
        return reply["result"]

    def close(self) -> None:
        """Close the process's stdin, and kill it if it has not exited after 5 s."""
        self._requests.put(None)
        try:
            self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            _logger.warning("The window process %d did not exit; killing it.", self.pid)
            self._process.kill()
            self._process.wait()
        self._io_thread.join(timeout=5)
        self._stderr_file.close()


def _forward_requests(process: subprocess.Popen, requests: queue.SimpleQueue) -> None:
    request_pipe, reply_pipe = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
    with suppress(OSError), reply_pipe, request_pipe:
        for message, replies in iter(requests.get, None):
            line = b""
            with suppress_and_log(_logger, "communicating with the window process", OSError):
                request_pipe.write(message)
                request_pipe.flush()
                line = reply_pipe.readline()
            replies.put(line)
