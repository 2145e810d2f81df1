"""The entry point of the SLM window's process, which handles the requests of `process.WindowProcess`."""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from PyQt6.QtCore import QObject, pyqtSignal
from PyQt6.QtWidgets import QApplication

from holo_lab.core.errors import DeviceError
from holo_lab.core.records import Roi
from holo_lab.drivers.screen.profiles import create_palette
from holo_lab.drivers.screen.sleep_inhibitor import inhibit_sleep
from holo_lab.drivers.screen.window import SlmWindow, get_screens_by_name

_MARKER_POLL_INTERVAL_S = 0.2


class SlmWindowServer(QObject):
    """Executes requests on the GUI thread, and writes one line to `replies` for each."""

    received = pyqtSignal(object, object)
    disconnected = pyqtSignal()

    def __init__(self, replies: BinaryIO) -> None:
        super().__init__()
        self._replies = replies
        self._window: SlmWindow
        self._marker_path: Path | None = None
        self.received.connect(self._handle_request)
        self.disconnected.connect(lambda: self._window.show_idle_pattern())

    def read_requests(self, requests: BinaryIO) -> None:
        """Forward `requests` to the GUI thread, and exit once they end and no emission marker exists."""
        while (line := requests.readline()).endswith(b"\n"):  # a killed client may leave a truncated request
            request = json.loads(line)
            if len(payload := requests.read(request["bytes"])) == request["bytes"]:
                self.received.emit(request, payload)
        if self._marker_path and self._marker_path.exists():
            self.disconnected.emit()
            while self._marker_path.exists():
                time.sleep(_MARKER_POLL_INTERVAL_S)
        os._exit(0)

    def _handle_request(self, request: dict[str, Any], payload: bytes) -> None:
        try:
            reply = {"result": self._execute_command(request["command"], payload, **request["arguments"])}
        except DeviceError as error:
            reply = {"error": str(error)}
        with suppress(OSError):  # the client has terminated
            self._replies.write(json.dumps(reply).encode() + b"\n")
            self._replies.flush()

    def _execute_command(self, command: str, payload: bytes, **arguments: Any) -> Any:
        match command:
            case "screens":
                return [
                    {
                        "name": name,
                        "width": screen.size().width(),
                        "height": screen.size().height(),
                        "model": f"{screen.manufacturer()} {screen.model()}".strip(),
                        "main": screen is QApplication.primaryScreen(),
                    }
                    for name, screen in get_screens_by_name().items()
                ]
            case "open":
                self._window = SlmWindow(
                    arguments["name"], create_palette(arguments["bits"]), Roi(*arguments["active"]), arguments["verify"]
                )
                threading.Thread(target=inhibit_sleep, args=[QApplication.platformName() == "xcb"], daemon=True).start()
                return {
                    "refresh_hz": get_screens_by_name()[arguments["name"]].refreshRate(),
                    "is_verified": self._window.is_verified,
                }
            case "hold":
                self._marker_path = Path(arguments["marker_path"])
            case "gray":
                self._window.set_gray_encoding(arguments["enabled"])
            case "show":
                self._window.update_region(Roi(*arguments["box"]), payload)
            case "check":
                self._window.verify_display()
        return None


def main() -> None:
    """Serve requests from stdin."""
    # Redirect stdout, so that a library's output is not parsed as a reply.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # On Windows, loading a library can hang while a thread waits on standard input.
    requests = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    application = QApplication(["holo-lab SLM"])
    application.setQuitOnLastWindowClosed(False)
    server = SlmWindowServer(replies)
    threading.Thread(target=server.read_requests, args=[requests], daemon=True).start()
    application.exec()


if __name__ == "__main__":
    main()
