import sys

import pytest

from holo_lab.app.config.bench_file import read_bench_file
from holo_lab.ui.desktop.controller.page_id import PageId
from tests.support.fake_ipg import ipg  # noqa: F401
from tests.support.gui_driver import append_bench_text

PLUGIN_SOURCE = """
import pathlib
import numpy as np

pathlib.Path(__file__).with_suffix(".ran").touch()


class Panel:
    shape, bit_depth = (64, 64), 8
    def show(self, levels): pass
    def close(self): pass


class Camera:
    sensor_shape, bit_depth, broken = (40, 50), 12, False
    def set_roi(self, x, y, width, height): self.shape = height, width
    def set_exposure(self, seconds): pass
    def close(self): pass
    def grab(self):
        if self.broken:
            raise OSError("cable pulled")
        return np.full(self.shape, 300, np.uint16)
"""


@pytest.fixture
def plugin_workspace(tmp_path):
    """A workspace with an external driver module that creates a marker file when it is imported."""
    directory = tmp_path / "external"
    directory.mkdir()
    (directory / "marking.py").write_text(PLUGIN_SOURCE)
    (directory / "bench.toml").write_text('[slm]\ndriver = "marking:Panel"\n[camera]\ndriver = "marking:Camera"\n')
    yield directory
    sys.modules.pop("marking", None)


def test_form_writes_selected_devices_to_bench_file(start_app, tmp_path):
    gui = start_app(tmp_path / "new")
    page = gui.show_page(PageId.BENCH)
    gui.wait_until(lambda: "DP-2" in page.report_view.toPlainText())
    gui.run_job(page.disconnect_button)
    form = page.form
    for box, text in (
        (form.slm_combo, "DP-2"),
        (form.profile_combo, "hamamatsu"),
        (form.camera_combo, "4711"),
        (form.laser_combo, "COM3"),
    ):
        gui.select_option(box, text)
    for box, value in ((form.exposure_box, 2.5), (form.gain_box, 3), (form.max_power_box, 0.5), (form.roi_x_box, 100)):
        gui.type_value(box, value)
    gui.run_job(page.apply_button)
    assert "Give both" in gui.message
    gui.type_value(form.roi_y_box, 200)
    gui.run_job(page.apply_button)

    saved = read_bench_file(tmp_path / "new/bench.toml")
    assert (saved.slm.driver, saved.slm.options) == ("screen", {"screen": "DP-2", "profile": "hamamatsu"})
    assert (saved.camera.exposure_ms, saved.camera.options) == (2.5, {"serial": "4711", "gain_db": 3})
    assert (saved.laser.max_power_w, saved.laser.options, saved.hologram.roi_xy) == (0.5, {"port": "COM3"}, (100, 200))
    assert (
        gui.workspace_view.status_bar.bench_type_label.text() == "REAL BENCH"
        and not gui.controller.bench
        and "Set up > Calibrate" in gui.message
    )
    assert "# This lab's bench" in page.config_editor.toPlainText()


def test_applying_unedited_form_preserves_settings_and_reconnects(start_app, workspace):
    path = workspace / "bench.toml"
    path.write_text("wavelength_nm = 1064.0\n" + path.read_text().replace("exposure_ms = 3", "exposure_ms = 3.00004"))
    original, gui = read_bench_file(path), start_app(workspace)
    gui.run_job(gui.show_page(PageId.BENCH).apply_button)
    assert read_bench_file(path) == original and gui.controller.bench and "still fits" in gui.message


def test_invalid_bench_file_can_be_fixed_in_editor(start_app, workspace):
    valid_text = (workspace / "bench.toml").read_text()
    append_bench_text(workspace, "gird = 8\n")
    gui = start_app(workspace)
    page = gui.workspace_view.current_page
    assert page.page_id is PageId.BENCH and "gird" in gui.message and page.config_editor.isVisible()
    page.config_editor.setPlainText(valid_text + "grid = eight\n")
    gui.run_job(page.save_button)
    assert "line" in gui.message and "gird" in (workspace / "bench.toml").read_text()
    assert page.config_editor.toPlainText().endswith("eight\n")
    page.config_editor.setPlainText(valid_text)
    gui.run_job(page.save_button)
    gui.run_job(page.connect_button)
    assert gui.controller.bench and gui.controller.snapshot.calibration


def test_bench_and_driver_checks_show_reports(start_app, gui, plugin_workspace):
    page = gui.show_page(PageId.BENCH)
    gui.run_job(page.check_button)
    assert page.report_view.toPlainText().startswith("The bench is ready")

    gui = start_app(plugin_workspace)
    page = gui.show_page(PageId.BENCH)
    gui.click_menu_item(page.more_button, "Check the SLM")
    gui.answer_dialog("Run the drivers")
    gui.wait_for_job()
    assert page.report_view.toPlainText().startswith("ok"), gui.message


def test_opening_workspace_runs_no_plugin_and_sends_no_laser_command(start_app, plugin_workspace, ipg):  # noqa: F811
    append_bench_text(plugin_workspace, ipg.format_section())
    gui = start_app(plugin_workspace)
    for page_id in PageId:
        gui.show_page(page_id)
        gui.wait_seconds(0.05)
    assert not ipg.received_commands and not gui.controller.bench

    gui.click_button(gui.workspace_view.status_bar.laser_indicator.off_button)
    gui.wait_until(lambda: gui.message == "The laser is off.")
    for button in (gui.workspace_view.status_bar.connect_button, gui.show_page(PageId.CALIBRATE).start_button):
        gui.click_button(button)
        assert "marking:Camera" in gui.answer_dialog("Cancel")
        gui.wait_for_job()
    assert not (plugin_workspace / "marking.ran").exists()

    gui.click_button(gui.workspace_view.status_bar.connect_button)
    gui.answer_dialog("Run the drivers")
    gui.wait_for_job()
    assert gui.controller.bench and (plugin_workspace / "marking.ran").exists() and "EMON" not in ipg.received_commands


def test_live_view_reports_camera_failure_and_recovers(start_app, plugin_workspace, monkeypatch):
    monkeypatch.setattr("holo_lab.ui.desktop.controller.live_view.RETRY_INTERVAL_S", 0.05)
    gui = start_app(plugin_workspace)
    page = gui.show_page(PageId.CAMERA)
    gui.press_keys("Ctrl+K")
    gui.answer_dialog("Run the drivers")
    gui.wait_until(lambda: page.inspector.frame)
    bench = gui.controller.bench
    bench.camera.broken = True
    gui.wait_until(lambda: "cable pulled" in gui.message)
    assert not page.inspector.frame and "stopped" in gui.workspace_view.status_bar.camera_label.text()
    bench.camera.broken = False
    gui.wait_until(lambda: page.inspector.frame and "respond again" in gui.message)
    assert gui.controller.bench is bench

    bench.camera.broken = True
    gui.wait_until(lambda: "cable pulled" in gui.message)
    gui.run_job(gui.workspace_view.message_bar.action_button)
    gui.wait_until(lambda: page.inspector.frame)
    assert gui.controller.bench is not bench


def test_any_hologram_on_a_real_slm_survives_page_changes_and_an_unconfirmed_quit(start_app, plugin_workspace):
    gui = start_app(plugin_workspace)
    gui.press_keys("Ctrl+K")
    gui.answer_dialog("Run the drivers")
    gui.wait_for_job()
    gui.run_job(gui.show_page(PageId.PATTERNS).show_button)
    bench = gui.controller.bench
    levels = bench.levels
    for page_id in PageId:
        gui.show_page(page_id)
    gui.window.close()
    assert "drop whatever they hold" in gui.answer_dialog("Cancel")
    gui.wait_for_job()
    assert gui.controller.bench is bench and bench.levels is levels and not bench.is_idle


def test_a_bench_without_a_camera_connects_and_reports_no_fault(start_app, tmp_path):
    (tmp_path / "bench.toml").write_text('[slm]\ndriver = "simulated"\n[camera]\ndriver = "none"\n')
    gui = start_app(tmp_path)
    gui.click_button(gui.workspace_view.status_bar.connect_button)
    gui.wait_until(lambda: gui.controller.bench)
    for page_id in (PageId.CAMERA, PageId.TRAPS, PageId.BENCH):
        gui.show_page(page_id)
        gui.wait_for_job()
    assert gui.controller.live_view_error is None
