"""Selections, the table, the map, stored arrays and rearrangement on the Traps page."""

import numpy as np
import pytest
from PyQt6.QtCore import Qt
from PyQt6.QtTest import QTest
from PyQt6.QtWidgets import QApplication

from holo_lab import Spots
from holo_lab.app.whole_panel.arrays.differences import compute_spot_difference
from holo_lab.app.workspace.trap_lists import select_central_spots
from holo_lab.ui.desktop.controller.page_id import PageId
from tests.support.gui_driver import LEFT, RIGHT
from tests.ui.desktop.test_traps import create_array, select_tool, wait_for_traps
from tests.ui.desktop.test_traps_stay_up import wait_for_device_thread


@pytest.fixture
def page(gui):
    page = gui.show_page(PageId.TRAPS)
    gui.wait_until(lambda: page.panel)
    return page


def wait_for_edit(gui, page):
    wait_for_device_thread(gui)
    return wait_for_traps(gui, page)


def click_cell(table_panel, row, column):
    view = table_panel.view
    QTest.mouseClick(view.viewport(), LEFT, pos=view.visualRect(table_panel.model.index(row, column)).center())


def paste_text(gui, page, text):
    QApplication.clipboard().setText(text)
    gui.click_button(page.table_panel.paste_button)
    wait_for_device_thread(gui)


def balance_traps(gui, page):
    values = 1 + 0.2 * np.cos(np.arange(len(page.editor.spots)))
    select_tool(gui, page, page.balance_tool).values_edit.setPlainText("\n".join(map(str, values)))
    gui.run_job(page.balance_tool.balance_button)
    return gui.controller.lab.panel.traps


def test_a_box_selection_is_moved_rotated_scaled_and_deleted(gui, page):
    start_xy, canvas = create_array(gui, page, 3, 2).requested.xy, page.canvas
    levels, indices = gui.controller.bench.levels, [0, 1, 3, 4]
    gui.click_button(page.editor.select_button)
    gui.drag_on_canvas(canvas, start_xy[0] - 10, start_xy[4] + 10)
    wait_for_device_thread(gui)
    assert canvas.selected_indices.tolist() == indices and gui.controller.bench.levels is levels

    gui.drag_on_canvas(canvas, start_xy[0], start_xy[0] - (6, 0))
    moved_xy = wait_for_edit(gui, page).requested.xy
    assert np.allclose(moved_xy[indices], start_xy[indices] - (6, 0), atol=0.5)
    frame = canvas.get_selection_frame()
    radius_px = frame.centre_xy[1] - frame.rotation_handle_xy[1]
    gui.drag_on_canvas(canvas, frame.rotation_handle_xy, np.add(frame.centre_xy, (radius_px, 0)))
    assert np.allclose(wait_for_edit(gui, page).requested.xy[indices], moved_xy[[1, 4, 0, 3]], atol=0.5)
    corner_xy = canvas.get_selection_frame().corners_xy[0]
    gui.drag_on_canvas(canvas, corner_xy, frame.centre_xy + 0.8 * (corner_xy - frame.centre_xy))
    scaled_xy = wait_for_edit(gui, page).requested.xy
    assert np.allclose(np.ptp(scaled_xy[indices], axis=0), 20, atol=0.8)
    assert np.array_equal(scaled_xy[[2, 5]], start_xy[[2, 5]])

    gui.type_value(page.editor.boxes["Weight"], 2)
    assert wait_for_edit(gui, page).requested.weight.tolist() == [2, 2, 1, 2, 2, 1]
    QTest.keyClick(canvas, Qt.Key.Key_Delete)
    assert np.array_equal(wait_for_edit(gui, page).requested.xy, start_xy[[2, 5]])


def test_the_table_is_edited_pasted_into_and_copied(gui, page):
    start_xy, table = create_array(gui, page).requested.xy, select_tool(gui, page, page.table_panel)
    levels = gui.controller.bench.levels
    click_cell(table, 1, 3)
    wait_for_device_thread(gui)
    assert page.canvas.selected_index == 1 and gui.controller.bench.levels is levels
    for text in ("2", "-1", "<b>"):
        QTest.keyClick(table.view, Qt.Key.Key_F2)
        editor = table.view.indexWidget(table.view.currentIndex())
        QTest.keyClicks(editor, text)
        QTest.keyClick(editor, Qt.Key.Key_Return)
        assert wait_for_edit(gui, page).requested.weight.tolist() == [1, 2, 1, 1]
    assert 'Weight of trap 2 is "<b>"' in gui.message

    paste_text(gui, page, "1.5\n0.5\n")
    assert wait_for_edit(gui, page).requested.weight.tolist() == [1, 1.5, 0.5, 1]
    paste_text(gui, page, "1\n1\n1\n1\n")
    assert "new traps need the columns x and y" in gui.message
    click_cell(table, 3, 0)
    pasted_xy = start_xy[3] + [(2, 0), (25, 5)]
    paste_text(gui, page, "".join(f"{x}\t{y}\n" for x, y in pasted_xy))
    spots = wait_for_edit(gui, page).requested
    assert np.allclose(spots.xy, [*start_xy[:3], *pasted_xy])

    gui.click_button(table.copy_button)
    gui.click_button(page.editor.clear_button)
    gui.run_job(table.paste_button)
    restored = wait_for_edit(gui, page).requested
    assert np.allclose(restored.xy, spots.xy) and np.array_equal(restored.weight, spots.weight)


def test_the_map_shows_only_the_displayed_traps(gui, page):
    create_array(gui, page, 3, 2)
    panel = select_tool(gui, page, page.map_panel)
    assert "predicted" in panel.view.color_scale.unit
    gui.select_option(panel.quantity_combo, "Waist along y")
    assert "Press Measure" in panel.view.placeholder
    gui.run_job(panel.measure_button)
    assert np.array_equal(panel.view.trap_values, page.result.measured_waist_xy[:, 1])
    gui.select_option(panel.quantity_combo, "Position error")
    assert np.array_equal(panel.view.trap_values, np.hypot(*page.result.measured_error_xy.T))
    gui.drag_on_canvas(panel.view, page.editor.spots.xy[4])
    assert page.canvas.selected_index == 4 and not panel.view.grab().isNull()

    gui.run_job(gui.show_page(PageId.PATTERNS).show_button)
    gui.show_page(PageId.TRAPS)
    wait_for_device_thread(gui)
    assert not (panel.view.trap_values.size or page.report_view.toPlainText() or page.power_plot.curves)


def test_the_depth_view_shows_each_trap_at_its_depth(gui, page):
    centre_xy = np.array(gui.controller.snapshot.geometry.readout.roi.centre_xy)
    page.editor.edit_spots(Spots.at([centre_xy - 12, centre_xy + 12], z=[0, 1]))
    wait_for_traps(gui, page)
    levels, view = gui.controller.bench.levels, page.depth_view
    gui.select_tab(page.view_tabs.tabBar(), "x–z")
    gui.run_job(view.predict_button)
    columns = np.rint(page.editor.spots.xy[:, 0]).astype(int) - view.stack.window.x
    assert np.allclose(view.stack.z_waves[view.stack.get_xz_view()[:, columns].argmax(axis=0)], [0, 1], atol=0.13)
    assert gui.controller.bench.levels is levels
    gui.click_button(page.editor.clear_button)
    gui.wait_until(lambda: view.image_view.values is None)


def test_a_balanced_array_is_restored_in_one_click_after_a_restart(start_app, gui, page, workspace):
    gui.type_value(page.array_tool.pitch_box, 12)
    create_array(gui, page, 10, 10)
    assert len(page.canvas.list_numbered_indices()) == 100
    for name in ("a draft", "balanced", "balanced"):
        balanced, is_replaced = balance_traps(gui, page), name == page.saved_arrays.name_combo.currentText()
        gui.click_menu_item(page.saved_arrays.more_button, "Store")
        gui.submit_dialog_text(name)
        if is_replaced:
            gui.answer_dialog("Replace")
        gui.wait_for_job()

    for get_button in (lambda page: page.make_button, lambda page: page.saved_arrays.restore_button):
        gui = start_app(workspace)
        page = gui.workspace_view.current_page
        gui.wait_until(lambda page=page: page.editor.spots)
        assert gui.controller.bench.is_idle
        gui.run_job(get_button(page))
        restored = wait_for_traps(gui, page)
        assert np.ptp(balanced.log_balance) > 0.3 and np.array_equal(restored.log_balance, balanced.log_balance)
        np.testing.assert_allclose(np.angle(restored.amplitudes / balanced.amplitudes), 0, atol=1e-5)
    assert gui.controller.display_history.current_entry.name == "balanced"
    gui.click_menu_item(page.saved_arrays.more_button, "Delete")
    gui.answer_dialog("Delete")
    gui.wait_for_job()
    assert page.saved_arrays.name_combo.currentText() == "a draft"


def test_other_traps_are_held_while_one_is_removed_or_added(gui, page):
    create_array(gui, page, 3, 2)
    balanced = balance_traps(gui, page)
    xy, levels = balanced.requested.xy, gui.controller.bench.levels
    gui.drag_on_canvas(page.canvas, xy[5], button=RIGHT)
    wait_for_edit(gui, page)
    gui.drag_on_canvas(page.canvas, xy[5] + (3, 9))
    edited = wait_for_edit(gui, page)
    assert len(edited.requested) == 6 and np.array_equal(edited.log_balance[:5], balanced.log_balance[:5])
    assert np.abs(np.angle(edited.amplitudes / balanced.amplitudes)[:5]).max() < 0.1
    for _ in range(2):
        gui.click_button(page.editor.undo_button)
    wait_for_edit(gui, page)
    assert gui.controller.bench.levels is levels

    power = page.result.predicted_power
    gui.click_button(page.dump_check_box)
    for box, value in zip(page.dump_boxes, xy[1] + (7, -30), strict=True):
        gui.type_value(box, round(value))
    gui.drag_on_canvas(page.canvas, xy[5], button=RIGHT)
    assert np.allclose(wait_for_edit(gui, page).requested.xy[5], xy[1] + (7, -30), atol=0.5)
    np.testing.assert_allclose(page.result.predicted_power[:5], power[:5], rtol=0.02)
    gui.click_button(page.editor.undo_button)
    wait_for_edit(gui, page)
    assert gui.controller.bench.levels is levels


def test_a_rearrangement_is_previewed_without_the_slm_and_then_played(gui, page):
    gui.type_value(page.array_tool.pitch_box, 18)
    xy, tool = create_array(gui, page, 3, 2).requested.xy, select_tool(gui, page, page.rearrangement_tool)
    levels = gui.controller.bench.levels
    gui.run_job(tool.preview_button)
    assert "No trap holds an atom" in gui.message
    gui.type_value(tool.loading_box, 100)
    gui.click_button(tool.random_button)
    for index in (1, 3, 4, 5):
        gui.drag_on_canvas(page.canvas, xy[index])
    gui.drag_on_canvas(page.canvas, xy[0] - 8, xy[1] + 8)
    gui.type_value(tool.max_dip_box, 30)
    gui.run_job(tool.preview_button)
    preview = tool.preview
    assert np.allclose(preview.trajectory[[0, -1]], xy[[[0, 2], [0, 1]]]) and not page.canvas.grab().isNull()
    assert "2 atoms into 2 sites" in tool.summary_label.text() and gui.controller.bench.levels is levels

    gui.run_job(tool.play_button)
    traps = gui.controller.lab.panel.traps
    assert np.allclose(traps.requested.xy[:2], xy[:2]) and page.editor.spots is traps.requested and not tool.preview
    gui.click_button(page.editor.undo_button)
    wait_for_edit(gui, page)
    assert gui.controller.bench.levels is levels


@pytest.mark.parametrize(("side", "target_side"), [(10, 7), (10, 6), (9, 4), (9, 5), (1, 1)])
def test_central_sites_of_a_square_array_form_a_square(side, target_side):
    spots = Spots.square(side, side, 7.3, (100.1, 50))
    xy = spots.xy[select_central_spots(spots, target_side**2)]
    assert np.allclose(np.ptp(xy, axis=0), 7.3 * (target_side - 1)) and np.allclose(xy.mean(0), (100.1, 50), atol=3.7)


def test_a_reordered_or_disjoint_list_is_no_edit():
    spots = Spots.square(3, 1, 10, (0, 0))
    assert compute_spot_difference(spots, spots[np.array([1, 0])]) is None
    assert compute_spot_difference(spots, spots.shift_positions(np.ones(2))) is None
    assert compute_spot_difference(spots, spots[np.array([0, 2])]).remove == [1]
