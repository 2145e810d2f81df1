import os
import subprocess
import sys

import numpy as np
import pytest
from PyQt6.QtWidgets import QAbstractButton, QAbstractSpinBox, QPushButton, QScrollArea

from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.widgets import dialogs, theme


def find_menu_action(window, text):
    menus = [action.menu() for action in window.menuBar().actions()]
    return next(action for menu in menus for action in menu.actions() if action.text() == text)


def test_workspace_page_theme_and_log_persist(start_app, gui, workspace, monkeypatch):
    assert theme.get_theme_colors(gui.window) is theme.LIGHT_COLORS
    find_menu_action(gui.window, "Dark theme").trigger()
    gui.press_keys("Ctrl+L")
    gui.press_keys("Ctrl+2")
    gui = start_app()
    assert gui.controller.lab.workspace.root == workspace and gui.workspace_view.current_page.page_id is PageId.CAMERA
    assert theme.get_theme_colors(gui.window) is theme.DARK_COLORS
    assert gui.window.log_view.isVisible() and "Opened the workspace" in gui.window.log_view.toPlainText()


def test_help_menu_shows_the_manual_shortcuts_and_versions(gui):
    for title, expected_text in (
        ("Manual", "The desktop app"),
        ("Shortcuts", "laser off"),
        ("Versions", np.__version__),
    ):
        find_menu_action(gui.window, title).trigger()
        assert expected_text in gui.dialog.browser.toPlainText() and not gui.dialog.isModal()
        assert gui.dialog.browser.document().size().width() <= gui.dialog.width()
        gui.dialog.close()


def test_calibration_values_are_listed_with_their_limits(gui):
    table = gui.show_page(PageId.CALIBRATE).primary_view.metrics_table
    gui.wait_until(lambda: table.rows)
    assert table.rows[0] == [
        "Model error",
        f"{gui.controller.snapshot.calibration.validation.model_error:.3f}",
        "≤ 0.09 ✓",
    ]


def test_opening_another_workspace_disconnects_the_first(gui, tmp_path):
    (tmp_path / "second").mkdir()
    first_lab = gui.controller.lab
    gui.click_button(gui.show_page(PageId.BENCH).workspace_button)
    gui.submit_dialog_text(tmp_path / "second")
    gui.wait_until(lambda: gui.controller.lab is not first_lab and gui.controller.bench)
    assert gui.controller.lab.workspace.root.name == "second" and not first_lab.session.connected_bench


def test_no_button_runs_external_driver_without_confirmation(start_app, workspace, monkeypatch):
    """The plug-in is the laser's, so that the calibration stays valid and every job gets as far as possible."""
    (workspace / "external.py").write_text("open(__file__ + '.ran', 'w').close()")
    text = (workspace / "bench.toml").read_text()
    (workspace / "bench.toml").write_text(text + '[laser]\ndriver = "external:Laser"\n')
    monkeypatch.syspath_prepend(workspace)
    gui = start_app(workspace)
    for page_id in PageId:
        page = gui.show_page(page_id)
        for button in [*page.findChildren(QAbstractButton), gui.workspace_view.status_bar.laser_indicator.off_button]:
            entries = button.menu().actions() if isinstance(button, QPushButton) and button.menu() else []
            for trigger in [entry.trigger for entry in entries] or [button.click] * (1 + button.isCheckable()):
                if button.text() not in ("Find devices", "Noisy square (Fig. 3)", "Run the experiment"):
                    trigger()
                    gui.controller.cancel_job()
                    gui.wait_for_job()
                    dialogs.close_dialogs(gui.window)
    assert not (workspace / "external.py.ran").exists() and not gui.controller.bench


def test_corrupt_calibration_is_reported_at_startup(start_app, workspace):
    (workspace / "calibrations" / "0001" / "record.json").write_text("{")
    assert "0001" in start_app(workspace).message


def test_pages_fit_laptop_screen_and_spin_boxes_have_tooltips(gui):
    gui.controller.show_message("A message adds to the height.", ("Act", lambda: None))
    for page_id in PageId:
        page = gui.show_page(page_id)
        min_size = gui.window.minimumSizeHint()
        assert min_size.width() <= 1350 and min_size.height() <= 700, page_id
        for sidebar in page.findChildren(QScrollArea):
            assert sidebar.widget().minimumSizeHint().width() <= sidebar.viewport().width(), page_id
        assert all(box.toolTip() for box in page.findChildren(QAbstractSpinBox) if box.isVisible()), page_id


@pytest.mark.parametrize("origin", ["slot", "job"])
def test_unexpected_error_is_reported_and_window_stays_open(gui, origin):
    button = gui.show_page(PageId.CAMERA).fit_button
    button.clicked.connect(
        lambda: 1 / 0 if origin == "slot" else gui.controller.start_job("Failing", lambda lab, job: sys.exit(3))
    )
    gui.run_job(button)
    assert "Unexpected error" in gui.message and "Traceback" in gui.window.log_view.toPlainText()
    assert gui.window.isVisible() and gui.controller.bench
    gui.notifications.clear()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a desktop")
def test_missing_display_error_names_headless_command():
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    process = subprocess.run([sys.executable, "-m", "holo_lab"], env=environment, capture_output=True, text=True)
    assert process.returncode == 1 and "no display" in process.stderr and "holo-lab propose" in process.stderr


def test_start_imports_only_its_page_and_no_page_or_job_imports_the_workers_libraries():
    script = """
import sys
from importlib import import_module
import holo_lab.ui.desktop.shell.application
from holo_lab.ui.desktop.pages.registry import SECTIONS
assert not {"pyqtgraph", "harvesters", "holo_lab.app.whole_panel.service"} & sys.modules.keys()
assert all(entry.import_class().page_id is entry.page_id for section in SECTIONS for entry in section.entries)
for name in (
    "app.calibration app.aperture.calibration_jobs app.aperture.fast_training app.gladrow2019.reproduction "
    "calibration.whole_panel.procedure"
).split():
    import_module(f"holo_lab.{name}")
assert not {"torch", "matplotlib"} & sys.modules.keys()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
