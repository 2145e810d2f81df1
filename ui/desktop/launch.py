"""The entry point of the app. It checks the display first, because Qt aborts the process if it cannot connect."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from holo_lab.core.errors import HoloLabError
from holo_lab.ui.qt_libraries import check_qt_libraries

_HEADLESS_HINT = (
    "Every job also runs without one: try `holo-lab propose TARGET.png --out DIR`, or see `holo-lab --help`."
)
_PROBE_COMMAND = [sys.executable, "-P", "-c", "from PyQt6.QtGui import QGuiApplication; QGuiApplication([])"]


def launch_application(workspace: str | None) -> int:
    """Run the app on `workspace`, or on the last one if that is None, and return its exit status."""
    with ExitStack() as stack:
        with _check_display():
            from holo_lab.ui.desktop.process_setup import configure_process

            stack.enter_context(configure_process())
            from holo_lab.ui.desktop.shell.application import run_application

        return run_application(workspace)


@contextmanager
def _check_display() -> Iterator[None]:
    """Test the display in a subprocess, concurrently with the body of the `with` statement."""
    platform = os.environ.get("QT_QPA_PLATFORM", "")
    needs_display = sys.platform == "linux" and (not platform or platform.startswith(("xcb", "wayland")))
    displays = " or ".join(filter(None, map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY"))))
    if needs_display and not displays:
        raise HoloLabError(f"There is no display here, so the app cannot open. {_HEADLESS_HINT}")
    check_qt_libraries(needs_display)
    if not needs_display:
        yield
        return
    with subprocess.Popen(_PROBE_COMMAND, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as probe:
        yield
    if probe.returncode:
        raise HoloLabError(f"The display {displays} does not respond, so the app cannot open. {_HEADLESS_HINT}")
