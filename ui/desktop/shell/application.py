"""The Qt application around the window."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PyQt6.QtCore import QSettings
from PyQt6.QtWidgets import QApplication

from holo_lab.ui.desktop.shell.main_window import MainWindow


def run_application(workspace: str | None) -> int:
    """Run the event loop until the window closes, and return the exit status."""
    application = QApplication(["holo-lab"])
    application.setApplicationDisplayName("holo-lab")
    settings = QSettings(QSettings.Format.IniFormat, QSettings.Scope.UserScope, "holo-lab", "desktop")
    workspace = workspace or os.environ.get("HOLO_LAB_WORKSPACE")
    with open_main_window(settings, workspace) as window:
        signal.signal(signal.SIGINT, lambda *_: window.force_close())
        return application.exec()


@contextmanager
def open_main_window(settings: QSettings, workspace: str | Path | None) -> Iterator[MainWindow]:
    """Show the main window. On any exit from the context, the job is cancelled and the devices are closed."""
    window, previous_hook = MainWindow(settings, workspace), sys.excepthook
    # With the default hook, PyQt aborts the process at an exception in a slot.
    sys.excepthook = lambda _kind, error, _traceback: window.controller.show_error(error)
    try:
        window.show()
        yield window
    finally:
        sys.excepthook = previous_hook
        window.controller.close()
