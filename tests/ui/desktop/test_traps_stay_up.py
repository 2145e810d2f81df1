"""The displayed hologram survives navigation, selection, an unconfirmed quit, and an edit that is undone."""

from dataclasses import replace

import numpy as np
import pytest
from PyQt6.QtCore import QPointF, Qt
from PyQt6.QtGui import QColor
from PyQt6.QtTest import QTest

from holo_lab.models.devices.usable_field import UsableField
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.pages.design import hologram_controls
from tests.ui.desktop.test_traps import create_array, select_tool, wait_for_traps


@pytest.fixture
def page(gui):
    page = gui.show_page(PageId.TRAPS)
    gui.wait_until(lambda: page.panel)
    create_array(gui, page)
    return page


def wait_for_device_thread(gui):
    """Let the visible page tick, and wait for the calls that it has submitted."""
    gui.controller.ticked.emit()
    results = []
    gui.controller.submit_to_device_thread(lambda lab: None, results.append)
    gui.wait_until(lambda: results)
    gui.wait_for_job()


def wait_for_levels(gui, levels):
    gui.wait_until(lambda: gui.controller.bench.levels is levels, 20)
    wait_for_device_thread(gui)
    assert gui.controller.bench.levels is levels


def test_no_page_tab_or_selection_changes_the_panel(gui, page):
    levels = gui.controller.bench.levels
    position = page.canvas.map_to_widget(page.editor.spots.xy[1])
    gui.drag_mouse(page.canvas, position, position + QPointF(1, 1))  # a click with an unsteady hand
    assert page.canvas.selected_index == 1
    for tool in (page.table_panel, page.map_panel, page.rearrangement_tool):
        select_tool(gui, page, tool)
    for tool in (page.move_tool, page.balance_tool, page.remote_tool, page.sample_tool):
        select_tool(gui, page, tool)
    gui.select_option(page.sample_tool.zernike_editor.term_combo, "spherical")
    gui.select_option(page.method_combo, "gratings")
    for page_id in PageId:
        gui.show_page(page_id)
        wait_for_device_thread(gui)
        assert gui.controller.bench.levels is levels, page_id
    drawing = gui.show_page(PageId.DESIGN)
    position = drawing.canvas.map_to_widget(np.add(drawing.canvas.roi[:2], drawing.editor.design.shapes[0].points[0]))
    gui.drag_mouse(drawing.canvas, position, position + QPointF(1, 1))
    gui.select_option(drawing.hologram_controls.method_combo, "fast")
    wait_for_device_thread(gui)
    assert drawing.canvas.selected_index == 0 and gui.controller.bench.levels is levels
    camera = gui.show_page(PageId.CAMERA)
    gui.drag_on_canvas(camera.f_editor, (1, 1))
    assert "traps" in gui.answer_dialog("Cancel")
    wait_for_levels(gui, levels)


def test_opening_the_drawing_leaves_an_idle_panel_idle(gui, page):
    gui.click_button(page.editor.clear_button)
    gui.wait_until(lambda: gui.controller.bench.is_idle)
    gui.controller.reload_snapshot("Reloading")
    gui.wait_for_job()
    gui.show_page(PageId.DESIGN)
    wait_for_device_thread(gui)
    assert gui.controller.bench.is_idle


def test_quitting_with_traps_up_asks_first(gui, page):
    levels = gui.controller.bench.levels
    gui.window.close()
    assert "drop whatever they hold" in gui.answer_dialog("Cancel")
    wait_for_levels(gui, levels)
    gui.window.close()
    gui.answer_dialog("Stop and close")
    gui.wait_until(lambda: not gui.window.isVisible())


def test_undo_returns_the_hologram_with_its_feedback_and_balancing(gui, page):
    bench, editor = gui.controller.bench, page.editor
    gui.run_job(page.refine_button)
    refined_levels = bench.levels
    QTest.keyClicks(select_tool(gui, page, page.balance_tool).values_edit, "1.2 1 1 1")
    gui.run_job(page.balance_tool.balance_button)
    balanced = page.result

    for edit_traps in (
        lambda: gui.click_button(editor.clear_button),
        lambda: gui.run_job(page.make_button),
        lambda: gui.drag_on_canvas(page.canvas, editor.spots.xy.mean(axis=0)),
        lambda: (
            gui.click_button(page.glide_check_box)
            or gui.drag_on_canvas(page.canvas, editor.spots.xy[0], editor.spots.xy[0] + (2, 0))
        ),
    ):
        edit_traps()
        gui.wait_until(lambda: bench.levels is not balanced.levels and not page.live_controller.setpoint)
        gui.click_button(editor.undo_button)
        wait_for_levels(gui, balanced.levels)
        assert page.result is balanced and gui.controller.lab.panel.traps is balanced.traps
    gui.click_button(editor.undo_button)
    wait_for_levels(gui, refined_levels)
    gui.click_button(editor.redo_button)
    wait_for_levels(gui, balanced.levels)

    gui.click_button(editor.clear_button)
    gui.wait_until(lambda: bench.is_idle)
    gui.controller.lab.panel.sample_zernike_rad = {"spherical": 0.8}
    gui.click_button(editor.undo_button)
    gui.wait_until(lambda: page.result)
    np.testing.assert_allclose(wait_for_traps(gui, page).target_power, balanced.traps.target_power, rtol=1e-3)
    assert (bench.levels != balanced.levels).mean() > 0.9


def test_undo_of_a_drawing_returns_the_traps_or_the_refined_hologram(gui, page):
    bench, drawing = gui.controller.bench, gui.show_page(PageId.DESIGN)
    for has_traps in (True, False):
        if not has_traps:
            gui.run_job(drawing.hologram_controls.refine_button)
        levels = bench.levels
        gui.drag_in_window(drawing.canvas, (8, 8), (10, 10), (12, 12))
        gui.wait_until(lambda levels=levels: bench.levels is not levels)
        gui.click_button(drawing.editor.undo_button)
        wait_for_levels(gui, levels)
        assert bool(gui.controller.lab.panel.traps) == has_traps


def test_a_drawing_replaces_traps_of_a_real_bench_only_with_show(gui, page, monkeypatch):
    monkeypatch.setattr(hologram_controls, "is_fully_simulated", lambda settings: False)
    levels, drawing = gui.controller.bench.levels, gui.show_page(PageId.DESIGN)
    controls = drawing.hologram_controls
    gui.drag_in_window(drawing.canvas, (8, 8), (10, 10))
    gui.wait_until(lambda: drawing.solved_design is drawing.editor.design)
    wait_for_levels(gui, levels)
    assert "traps" in controls.live_check_box.text() and "Show replaces them" in drawing.state_label.text()
    gui.run_job(controls.propose_button)
    assert gui.controller.bench.levels is controls.result.levels and controls.is_live


def test_history_restores_traps_with_their_result_in_one_click(gui, page):
    panel, history = gui.workspace_view.display_panel, gui.controller.display_history
    gui.run_job(page.refine_button)
    refined, report, entry = page.result, page.report_view.toPlainText(), history.entries[0]
    assert panel.name_label.text() == "4 traps" and panel.history_list.item(0).text() == "4 traps\non the SLM"
    gui.click_button(page.editor.clear_button)
    gui.wait_until(lambda: panel.name_label.text() == "Idle pattern")
    gui.run_job(gui.show_page(PageId.PATTERNS).show_button)
    assert panel.name_label.text() == "Phase pattern" and history.entries[1] is entry

    QTest.keyClick(panel.history_list, Qt.Key.Key_Down)
    wait_for_device_thread(gui)
    assert not gui.controller.lab.display.traps
    gui.click_history_row(1)
    assert gui.controller.bench.levels is refined.levels and gui.controller.lab.display.traps is refined.traps
    assert page.editor.spots is refined.traps.requested and page.report_view.toPlainText() == report
    gui.press_keys("Ctrl+Shift+K")
    gui.wait_for_job()
    assert panel.name_label.text() == "Not connected" and not panel.history_list.count()


@pytest.mark.parametrize("page_id", [PageId.TRAPS, PageId.CAMERA])
def test_live_view_outlines_the_usable_field(gui, page_id):
    controller, calibration = gui.controller, gui.controller.snapshot.calibration
    edge_x, y = np.round(np.array(calibration.geometry.readout.roi.centre_xy) / 4).astype(int) * 4
    is_usable = np.indices(np.array(controller.bench.identity.sensor_shape) // 4)[1] < edge_x // 4
    geometry = replace(calibration.geometry, usable_field=UsableField.from_mask(is_usable, 4))
    controller.snapshot = replace(controller.snapshot, calibration=replace(calibration, geometry=geometry))
    page = gui.show_page(page_id)
    view = page.canvas if page_id is PageId.TRAPS else page.inspector.image_view
    gui.wait_until(lambda: view.frame and view.extent)
    image, position = view.grab().toImage(), view.map_to_widget((edge_x - 0.5, y)).toPoint()
    assert QColor("#ffb454") in [image.pixelColor(position.x() + offset, position.y()) for offset in range(-2, 3)]
