"""The Whole panel and Phase patterns tabs."""

import numpy as np
import pytest
from PIL import Image
from PyQt6.QtCore import QPointF

from holo_lab.ui.desktop.controller.page_id import PageId
from tests.support.benches import write_small_bench
from tests.support.gui_driver import CONTROL


def test_the_whole_panel_is_calibrated_and_its_wavefront_is_exported_and_imported(gui, tmp_path):
    traps = gui.show_page(PageId.TRAPS)
    gui.wait_until(traps.calibrate_button.isVisible)
    gui.click_button(traps.calibrate_button)
    page = gui.workspace_view.current_page
    gui.wait_until(lambda: page.validation_label.text().startswith("Only the aperture"))
    gui.run_job(page.start_button, 600)
    gui.wait_until(lambda: page.validation_label.text().startswith("The whole panel is calibrated"))
    assert (
        "✓" in page.stage_list.text()
        and "✗" not in page.stage_list.text()
        and "Peak gain of test spots" in [row[0] for row in page.metrics_table.rows]
    )
    assert "defocus" in str(page.zernike_table.rows) and page.image_views[1].values.shape == (192, 256)
    gui.click_button(gui.workspace_view.message_bar.action_button)
    gui.wait_until(lambda: traps.isVisible() and not traps.banner.isVisible())

    gui.show_page(PageId.WAVEFRONT)
    gui.click_button(page.export_button)
    gui.submit_dialog_text(tmp_path / "exported")
    gui.wait_for_job()
    Image.fromarray(np.array(Image.open(tmp_path / "exported.png"))[::-1]).save(tmp_path / "flipped.png")
    gui.click_button(page.import_wavefront_button)
    gui.submit_dialog_text(tmp_path / "flipped.png")
    gui.wait_for_job()
    assert "so it is not taken" in gui.message
    gui.click_button(page.verify_check_box)
    gui.click_button(page.import_wavefront_button)
    gui.submit_dialog_text(tmp_path / "exported.png")
    gui.wait_for_job()
    gui.wait_until(lambda: "from exported.png" in page.notes_view.toPlainText())
    (tmp_path / "table.txt").write_text("no table")
    gui.click_button(page.import_lut_button)
    gui.submit_dialog_text(tmp_path / "table.txt")
    gui.wait_for_job()
    assert "table.txt" in gui.message


def test_a_hand_pattern_needs_no_calibration_and_follows_its_boxes_once_shown(start_app, tmp_path):
    gui = start_app(write_small_bench(tmp_path / "new"))
    page, bench = gui.show_page(PageId.PATTERNS), gui.controller.bench
    gui.type_value(page.blaze_boxes[0], 0.125)
    gui.type_value(page.blaze_boxes[1], 0)
    gui.wait_seconds(0.1)
    assert bench.is_idle
    gui.run_job(page.show_button)
    blaze = bench.levels
    assert np.ptp(blaze, axis=0).max() == 0 and np.abs(blaze[0, 8:].astype(int) - blaze[0, :-8]).max() <= 1
    gui.wait_until(
        lambda: page.canvas.frame and page.canvas.frame.displayed_levels is blaze and page.canvas.frame.raw.max() < 240
    )
    gui.type_value(page.zernike_editor.coefficient_box, 2)
    gui.wait_until(lambda: page.hologram_view.values is bench.levels is not blaze)
    gui.run_job(page.idle_button)
    gui.type_value(page.vortex_box, 1)
    gui.wait_seconds(0.1)
    assert bench.is_idle


def test_an_axicon_starts_at_the_beam_centre_and_follows_a_typed_one(gui):
    page, lab = gui.show_page(PageId.PATTERNS), gui.controller.lab
    gui.wait_until(lambda: page.center_boxes[1].value())
    assert [box.value() for box in page.center_boxes] == pytest.approx(lab.panel.get_beam_centre_xy(), abs=0.06)
    for box, value in ((page.blaze_boxes[0], 0), (page.blaze_boxes[1], 0), (page.axicon_box, 3)):
        gui.type_value(box, value)
    for check_box in (page.corrected_check_box, page.center_check_box):
        gui.click_button(check_box)
    gui.type_value(page.center_boxes[0], 100)
    gui.run_job(page.show_button)
    left, right = lab.display.levels[:, 99:59:-1].astype(int), lab.display.levels[:, 101:141]
    assert np.ptp(left) > 100 and np.median(np.abs(left - right)) <= 1


def test_the_view_zooms_about_the_pointer_and_sets_the_camera_window(gui):
    page = gui.show_page(PageId.PATTERNS)
    canvas = page.canvas
    gui.wait_until(lambda: page.panel)
    gui.click_button(canvas.whole_sensor_button)
    gui.wait_until(lambda: canvas.frame and canvas.frame.raw.shape == (256, 320))
    gui.scroll_wheel(canvas, position := canvas.map_to_widget((200, 100)), 2)
    assert np.allclose(canvas.map_from_widget(position), (200, 100))
    gui.wait_until(lambda: canvas.frame.raw.size < 0.7 * 256 * 320)
    gui.drag_mouse(canvas, position, position + QPointF(40, 0), keys=CONTROL)
    assert np.allclose(canvas.map_from_widget(position + QPointF(40, 0)), (200, 100), atol=0.5)


def test_scrolling_past_a_box_does_not_change_it(gui):
    page = gui.show_page(PageId.PATTERNS)
    page.canvas.setFocus()
    gui.scroll_wheel(page.vortex_box, QPointF(5, 5), 2)
    assert page.vortex_box.value() == 0
