import shutil
import threading
from contextlib import ExitStack, closing, contextmanager

import pytest
from PyQt6.QtCore import QSettings, Qt
from PyQt6.QtWidgets import QApplication

from holo_lab.app.hardware.discovery import DeviceInventory, SerialPort
from holo_lab.core.worker.process import use_worker_process
from holo_lab.drivers.genicam.producers import CameraInfo
from holo_lab.drivers.screen.screens import ScreenInfo
from holo_lab.models.whole_panel.rendering.loader import CPU_KERNEL_LOADER
from holo_lab.ui.desktop.shell.application import open_main_window
from holo_lab.ui.desktop.widgets import dialogs
from tests.support.gui_driver import GuiDriver, process_events
from tests.support.worker_thread import WorkerThread


@pytest.fixture(autouse=True)
def _mock_device_list(monkeypatch):
    screens = ScreenInfo("DP-1", 1366, 768, "", True), ScreenInfo("DP-2", 800, 600, "LCOS", False)
    inventory = DeviceInventory(screens, ("x.cti",), (CameraInfo("4711", "Acme", "Eye"),), (SerialPort("COM3", ""),))
    for module in ("bench", "guide"):
        monkeypatch.setattr(f"holo_lab.ui.desktop.pages.setup.{module}.list_devices", lambda producer: inventory)


@pytest.fixture(autouse=True)
def _disable_redraw_throttling(monkeypatch):
    """Make each tick redraw everything, so that the widgets are current whenever `GuiDriver.wait_until` returns."""
    for name in (
        "pages.design.page._REPAINT_INTERVAL_S",
        "shell.display_panel._UPDATE_INTERVAL_S",
        "shell.job_bar._UPDATE_INTERVAL_S",
        "shell.status_bar._UPDATE_INTERVAL_S",
    ):
        monkeypatch.setattr(f"holo_lab.ui.desktop.{name}", 0)


@pytest.fixture(autouse=True)
def _use_worker_thread():
    with closing(WorkerThread()) as worker, use_worker_process(worker):
        yield


@pytest.fixture(autouse=True)
def renderer_load_requests(monkeypatch):
    """Record the requests to load the numba kernels, whose thread would outlive the window."""
    requests = []
    monkeypatch.setattr(CPU_KERNEL_LOADER, "start_loading", lambda: requests.append(None))
    return requests


@pytest.fixture
def opened_paths(monkeypatch):
    """The paths that the app has asked the system to open."""
    paths = []
    monkeypatch.setattr(dialogs.QDesktopServices, "openUrl", lambda url: paths.append(url.toLocalFile()) or True)
    return paths


@pytest.fixture
def start_app(qapp, tmp_path, opened_paths):
    """`start_app(workspace)` closes any earlier window, opens a new one, and returns its `GuiDriver`.

    The test fails if a widget or a thread outlives the window, or if the app reported an unexpected error.
    """
    qapp.setAttribute(Qt.ApplicationAttribute.AA_DontUseNativeDialogs)

    @contextmanager
    def run_app(workspace):
        threads, widgets = set(threading.enumerate()), set(QApplication.allWidgets())
        with open_main_window(
            QSettings(str(tmp_path / "desktop.ini"), QSettings.Format.IniFormat), workspace
        ) as window:
            gui = GuiDriver(window)
            window.resize(1366, 720)
            gui.wait_for_job()
            yield gui
            if window.isVisible():
                window.force_close()
                gui.wait_until(lambda: not window.isVisible())
        window.deleteLater()
        process_events()
        assert not [notification.details for notification in gui.notifications if notification.details]
        assert not [type(widget).__name__ for widget in set(QApplication.allWidgets()) - widgets]
        assert not [thread for thread in set(threading.enumerate()) - threads if "_serve" not in thread.name]

    with ExitStack() as stack:

        def restart_app(workspace=None):
            stack.close()
            return stack.enter_context(run_app(workspace))

        yield restart_app


@pytest.fixture
def workspace(calibrated_workspace, tmp_path):
    """The directory of a small simulated bench that is calibrated."""
    return shutil.copytree(calibrated_workspace, tmp_path / "münchen lab")


@pytest.fixture
def gui(start_app, workspace):
    return start_app(workspace)
