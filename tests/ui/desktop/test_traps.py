"""The Traps tab, driven through the mouse and the keyboard."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from threading import Event
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from PyQt6.QtCore import Qt
from PyQt6.QtTest import QTest

from holo_lab import RemoteClient, Spots
from holo_lab.app.config.bench_file import read_bench_file
from holo_lab.app.hardware.device_lock import DeviceInUseError
from holo_lab.core.records import Roi
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.remote.client import RemoteError
from tests.support.benches import write_small_bench
from tests.support.gui_driver import RIGHT, SHIFT


@pytest.fixture
def page(gui):
    page = gui.show_page(PageId.TRAPS)
    gui.wait_until(lambda: page.panel)
    return page


@pytest.fixture
def centre_xy(gui):
    return gui.controller.snapshot.geometry.readout.roi.centre_xy


def wait_for_traps(gui, page):
    """Wait until the displayed traps are at the markers, and return them."""
    panel = gui.controller.lab.panel
    gui.wait_until(
        lambda: not (page.live_controller.setpoint or gui.controller.running_job) and panel.traps and page.result, 60
    )
    assert panel.traps.requested is page.editor.spots
    return panel.traps


def is_trap_visible_at(page, xy):
    """Return whether the live image has a well-exposed peak at `xy`."""
    patch = page.canvas.frame and page.canvas.frame.crop_raw(Roi(round(xy[0]) - 10, round(xy[1]) - 10, 21, 21))
    return patch is not None and 60 < patch.max() < 240 and patch[8:13, 8:13].max() == patch.max()


def select_tool(gui, page, tool):
    tabs = page.tool_tabs if page.tool_tabs.indexOf(tool) >= 0 else page.view_tabs
    gui.select_tab(tabs.tabBar(), tool.title)
    return tool


def create_array(gui, page, columns=2, rows=2):
    array = select_tool(gui, page, page.array_tool)
    gui.type_value(array.column_count_box, columns)
    gui.type_value(array.row_count_box, rows)
    gui.click_button(array.create_array_button)
    return wait_for_traps(gui, page)


def test_traps_are_added_dragged_deleted_and_restored(gui, page, centre_xy):
    first, second, canvas = np.add(centre_xy, (-15, 0)), np.add(centre_xy, (15, 10)), page.canvas
    assert page.banner.isVisible()
    gui.drag_on_canvas(canvas, first)
    gui.drag_on_canvas(canvas, second)
    assert np.allclose(wait_for_traps(gui, page).requested.xy, [first, second], atol=0.3)
    gui.wait_until(lambda: is_trap_visible_at(page, first) and is_trap_visible_at(page, second))

    gui.drag_on_canvas(canvas, first, np.add(first, (0, -10)), np.add(first, (0, -20)))
    gui.wait_until(lambda: is_trap_visible_at(page, np.add(first, (0, -20))))
    gui.press_keys("Ctrl+Z")
    gui.wait_until(lambda: is_trap_visible_at(page, first))
    gui.drag_on_canvas(canvas, np.add(centre_xy, (0, 30)), np.add(centre_xy, (5, 30)), keys=SHIFT)
    assert np.allclose(wait_for_traps(gui, page).requested.xy, np.add([first, second], (5, 0)), atol=0.6)

    gui.drag_on_canvas(canvas, np.add(second, (5, 0)))
    gui.type_value(page.editor.boxes["Weight"], 2)
    gui.type_value(page.editor.boxes["Charge"], 1)
    QTest.keyClick(canvas, Qt.Key.Key_Down)
    requested = wait_for_traps(gui, page).requested
    assert (*requested.weight, *requested.charge) == (1, 2, 0, 1) and requested.xy[1, 1] == pytest.approx(
        second[1] + 1, abs=0.3
    )
    gui.drag_on_canvas(canvas, requested.xy[1], button=RIGHT)
    assert len(wait_for_traps(gui, page).requested) == 1
    gui.click_button(page.editor.clear_button)
    gui.wait_until(lambda: gui.controller.bench.is_idle)
    gui.click_button(page.editor.undo_button)
    assert len(wait_for_traps(gui, page).requested) == 1


def test_a_dragged_trap_glides_in_small_steps_also_behind_another_page(gui, page, centre_xy, monkeypatch):
    gui.drag_on_canvas(page.canvas, centre_xy)
    wait_for_traps(gui, page)
    panel, positions_xy = gui.controller.lab.panel, []
    show = panel.show
    gui.click_button(page.glide_check_box)
    monkeypatch.setattr(panel, "show", lambda step: positions_xy.append(step.traps.requested.xy[0]) or show(step))
    gui.drag_on_canvas(page.canvas, centre_xy, np.add(centre_xy, (5, 0)))
    gui.show_page(PageId.BENCH)
    wait_for_traps(gui, page)
    assert positions_xy[-1][0] > centre_xy[0] + 4.5 and np.abs(np.diff(positions_xy, axis=0)).max() < 0.5


def test_a_glide_is_limited_to_the_default_rate(gui, page, centre_xy, monkeypatch):
    gui.drag_on_canvas(page.canvas, centre_xy)
    wait_for_traps(gui, page)
    panel, times_s = gui.controller.lab.panel, []
    drag = panel.drag
    gui.click_button(page.glide_check_box)
    monkeypatch.setattr(
        panel, "drag", lambda *arguments: times_s.append(gui.controller.bench.clock.now()) or drag(*arguments)
    )
    gui.drag_on_canvas(page.canvas, centre_xy, np.add(centre_xy, (2, 0)))
    wait_for_traps(gui, page)
    assert np.diff(times_s).min() > 0.033


def test_a_drawing_cancels_a_glide(gui, page, centre_xy):
    gui.drag_on_canvas(page.canvas, centre_xy)
    wait_for_traps(gui, page)
    gui.click_button(page.glide_check_box)
    gui.drag_on_canvas(page.canvas, centre_xy, np.add(centre_xy, (60, 0)))
    drawing = gui.show_page(PageId.DESIGN)
    gui.drag_in_window(drawing.canvas, (12, 12))
    gui.wait_until(lambda: drawing.solved_design is drawing.editor.design and not page.live_controller.setpoint)
    assert gui.controller.bench.levels is drawing.hologram_controls.result.levels


def test_an_array_is_refined_exported_saved_and_restored_after_a_restart(start_app, gui, page, workspace, tmp_path):
    initial_traps = create_array(gui, page, 3, 2)
    gui.run_job(page.refine_button)
    assert page.result.frames == 3 and page.result.measured_spread < 0.03
    assert "measured" in page.report_view.toPlainText() and len(page.power_plot.curves["measured"].points) == 6
    gui.click_button(page.export_button)
    gui.submit_dialog_text(tmp_path)
    gui.wait_for_job()
    (hologram,) = tmp_path.glob("traps-*/hologram.png")
    assert np.array_equal(np.array(Image.open(hologram)), gui.controller.bench.levels)

    gui.press_keys("Ctrl+S")
    gui.submit_dialog_text(tmp_path / "six")
    gui.wait_until(lambda: gui.message.startswith("Saved"))
    gui.select_option(page.array_tool.kind_combo, "ring")
    gui.click_button(page.array_tool.create_array_button)
    assert len(wait_for_traps(gui, page).requested) == 12
    gui.drop_file(page, tmp_path / "six.csv")
    gui.wait_for_job()
    assert np.allclose(wait_for_traps(gui, page).requested.xy, initial_traps.requested.xy)

    gui = start_app(workspace)
    page = gui.workspace_view.current_page
    gui.wait_until(lambda: page.editor.spots and "Press Show" in page.state_label.text())
    assert np.allclose(page.editor.spots.xy, initial_traps.requested.xy) and gui.controller.bench.is_idle


def test_an_invalid_file_and_a_trap_on_the_zero_order_are_reported(gui, page, tmp_path):
    (tmp_path / "traps.csv").write_text("x;y\n100;<b>7\n")
    gui.drop_file(page, tmp_path / "traps.csv")
    gui.wait_for_job()
    assert "line 2" in gui.message and page.editor.spots is None
    gui.click_button(page.canvas.whole_sensor_button)
    gui.drag_on_canvas(page.canvas, page.panel.zero_xy)
    wait_for_traps(gui, page)
    assert page.report_view.toPlainText().startswith("On the zero order")


def test_opening_the_page_loads_the_compiled_renderer(page, renderer_load_requests):
    assert renderer_load_requests


def test_traps_move_to_the_markers_and_their_steps_are_exported(gui, page, centre_xy, tmp_path):
    start_xy = create_array(gui, page).requested.xy
    gui.click_button(page.live_check_box)
    gui.drag_on_canvas(page.canvas, centre_xy, np.add(centre_xy, (3, 0)), keys=SHIFT)
    move_tool = select_tool(gui, page, page.move_tool)
    gui.type_value(move_tool.step_count_box, 4)
    gui.click_menu_item(move_tool.more_button, "Export the steps")
    gui.submit_dialog_text(tmp_path)
    gui.wait_for_job()
    assert len(list(tmp_path.glob("path-*/*/hologram.png"))) == 5
    assert (
        np.array_equal(gui.controller.lab.panel.traps.requested.xy, start_xy)
        and "does not show" in page.state_label.text()
    )
    gui.run_job(move_tool.move_button)
    assert gui.message.startswith("4 steps") and "the traps dim" in gui.message
    assert np.allclose(gui.controller.lab.panel.traps.requested.xy, np.add(start_xy, (3, 0)), atol=0.3)

    np.savetxt(tmp_path / "home.csv", start_xy[::-1], delimiter=",")
    gui.click_button(move_tool.match_check_box)
    gui.click_menu_item(move_tool.more_button, "To the positions")
    gui.submit_dialog_text(tmp_path / "home.csv")
    gui.wait_for_job()
    assert np.allclose(page.editor.spots.xy, start_xy) and page.editor.spots is gui.controller.lab.panel.traps.requested


def test_balancing_reduces_the_power_of_the_stiffest_trap(gui, page):
    create_array(gui, page)
    balance_tool = select_tool(gui, page, page.balance_tool)
    QTest.keyClicks(balance_tool.values_edit, "1.2 1 1")
    gui.run_job(balance_tool.balance_button)
    assert "4 traps, and 3 values" in gui.message
    QTest.keyClicks(balance_tool.values_edit, " 1")
    gui.run_job(balance_tool.balance_button)
    weight = gui.controller.lab.panel.traps.balanced_spots.weight
    assert weight[0] / weight[1] == pytest.approx(1.2**-0.8) and not balance_tool.values_edit.toPlainText()


def test_sample_aberrations_are_displayed_and_survive_a_settings_change(gui, page):
    initial_traps = create_array(gui, page)
    levels, terms = gui.controller.bench.levels, select_tool(gui, page, page.sample_tool).zernike_editor
    gui.select_option(terms.term_combo, "spherical")
    gui.type_value(terms.coefficient_box, 0.8)
    gui.wait_until(lambda: gui.controller.bench.levels is not levels)
    assert np.abs(np.angle(wait_for_traps(gui, page).amplitudes / initial_traps.amplitudes)).max() < 0.1
    assert (gui.controller.bench.levels != levels).mean() > 0.9

    bench = gui.show_page(PageId.BENCH)
    gui.type_value(bench.form.scale_box, 0.1)
    gui.run_job(bench.apply_button)
    sample = read_bench_file(gui.controller.lab.workspace.bench_file).sample
    assert (sample.zernike_rad, sample.um_per_px) == (
        {"spherical": 0.8},
        0.1,
    ) and "spherical +0.8" in terms.summary_label.text()


def test_offline_mode_opens_no_device(gui, page, centre_xy):
    gui.press_keys("Ctrl+Shift+K")
    gui.wait_for_job()
    gui.click_button(page.offline_check_box)
    gui.drag_on_canvas(page.canvas, centre_xy)
    gui.run_job(page.make_button)
    assert page.result.frames == 0 and page.result.levels.any() and not gui.controller.bench


def test_remote_control_is_off_by_default_and_keeps_its_traps_displayed(gui, page, centre_xy):
    remote = select_tool(gui, page, page.remote_tool)
    assert not remote.enable_check_box.isChecked()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gui.type_value(remote.port_box, listener.getsockname()[1])
        gui.run_job(remote.enable_check_box)
    assert "Cannot listen" in gui.message and not remote.enable_check_box.isChecked()
    remote.port_box.setValue(0)
    gui.click_button(remote.enable_check_box)
    gui.wait_until(lambda: remote.url and remote.url in remote.state_label.text())
    token, address = (gui.controller.lab.workspace.root / "remote-token").read_text(), urlsplit(remote.url).netloc

    def set_spots():
        client, body = HTTPConnection(address, timeout=30), {"spots": [{"x": centre_xy[0], "y": centre_xy[1]}]}
        client.request("POST", "/spots", json.dumps(body), {"Authorization": f"Bearer {token}", "Connection": "close"})
        return client.getresponse().status

    with ThreadPoolExecutor(1) as client_pool:
        gui.wait_until((reply := client_pool.submit(set_spots)).done)
    gui.wait_until(lambda: is_trap_visible_at(page, centre_xy))
    gui.run_job(remote.enable_check_box)
    assert reply.result() == 200 and not remote.enable_check_box.isChecked()
    assert page.editor.spots is gui.controller.lab.panel.traps.requested


def test_a_script_is_directed_to_the_client_whose_commands_and_light_appear(gui, page, centre_xy):
    remote = select_tool(gui, page, page.remote_tool)
    remote.port_box.setValue(0)
    gui.click_button(remote.enable_check_box)
    gui.wait_until(lambda: remote.url)
    client, is_done = (
        RemoteClient(gui.controller.lab.workspace.root / "remote-token", urlsplit(remote.url).port),
        Event(),
    )

    def run_script():
        with pytest.raises(RemoteError):
            client.send_command("show", index=3)
        client.send_command("spots", spots=[centre_xy])
        while not is_done.wait(0.02):  # the server is never idle
            client.get_status()

    with ThreadPoolExecutor(1) as client_pool:
        script = client_pool.submit(run_script)
        try:
            gui.wait_until(lambda: is_trap_visible_at(page, centre_xy) and "/spots" in remote.log_view.toPlainText())
        finally:
            is_done.set()
    script.result()
    assert "/show  refused" in remote.log_view.toPlainText() and "/spots  → 1 trap" in remote.log_view.toPlainText()
    assert np.allclose(page.editor.spots.xy, centre_xy) and "of the light" in page.report_view.toPlainText()
    assert "holo_lab.RemoteClient" in str(DeviceInUseError("bench", None))
    assert "RemoteClient" not in str(DeviceInUseError("laser", None))


def test_with_no_calibration_traps_come_from_the_focal_length_in_micrometres(start_app, tmp_path):
    gui = start_app(write_small_bench(tmp_path / "new"))
    page = gui.show_page(PageId.TRAPS)
    gui.wait_until(lambda: "Calibrate" in page.warning_label.text() and page.banner.isVisible())
    gui.drag_on_canvas(page.canvas, (100, 100))
    assert page.editor.spots is None
    bench = gui.show_page(PageId.BENCH)
    gui.type_value(bench.form.focal_length_box, 2)
    gui.type_value(bench.form.pitch_box, 20)
    gui.run_job(bench.apply_button)
    gui.show_page(PageId.TRAPS)
    gui.wait_until(lambda: page.panel)
    gui.drag_on_canvas(page.canvas, (13.3, 0))  # λ f / 8 pixels
    wait_for_traps(gui, page)
    row = gui.controller.bench.levels[96].astype(float)
    assert np.abs(np.fft.rfft(row - row.mean())).argmax() == len(row) / 8 and page.canvas.frame is None


def test_save_and_open_keep_phases_and_balancing(gui, page, centre_xy, tmp_path):
    page.editor.edit_spots(Spots.square(2, 2, 20, centre_xy))
    wait_for_traps(gui, page)
    page.start_solve_job("Balancing", lambda lab, job: lab.panel.balance([1.0, 1.3, 0.8, 1.0]))
    balanced = wait_for_traps(gui, page)
    gui.click_button(page.editor.save_button)
    gui.submit_dialog_text(path := tmp_path / "four.csv")
    gui.wait_until(path.exists)
    page.editor.edit_spots(Spots.at([centre_xy]))
    wait_for_traps(gui, page)
    page.open_path(path)
    gui.wait_until(lambda: len(gui.controller.lab.panel.traps.requested) == 4 if gui.controller.lab.panel.traps else 0)
    restored = wait_for_traps(gui, page)
    assert np.ptp(balanced.log_balance) > 0.3 and np.array_equal(restored.log_balance, balanced.log_balance)
    np.testing.assert_allclose(np.angle(restored.amplitudes / balanced.amplitudes), 0, atol=1e-5)
