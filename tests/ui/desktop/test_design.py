"""The Shapes page and the live generator, driven through the mouse and the keyboard."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw
from PyQt6.QtCore import Qt
from PyQt6.QtTest import QTest

from holo_lab import Lab
from holo_lab.calibration.common.drift_compensation import BEAM_BLOCKED_MESSAGE
from holo_lab.ui.desktop.controller.page_id import PageId
from tests.support.benches import get_simulation
from tests.support.gui_driver import RIGHT
from tests.support.untrained_models import save_untrained_model

ANGLES = np.linspace(0, 2 * np.pi, 33)


def wait_for_result(gui, page):
    gui.wait_until(lambda: page.solved_design is page.editor.design)
    return page.hologram_controls.result


def compute_peak_centroid(image):
    """Return the (x, y) centroid of the pixels above half of the peak."""
    weights = np.where(image > image.max() / 2, image, 0)
    y, x = np.indices(weights.shape)
    return np.array([np.average(x, weights=weights), np.average(y, weights=weights)])


def is_spot_visible_at(page, xy):
    frame = page.canvas.frame
    image = frame and frame.convert_to_counts(page.controller.snapshot.geometry.readout)
    return image is not None and image.max() > 30 and np.hypot(*(compute_peak_centroid(image) - xy)) < 1


@pytest.fixture
def page(gui):
    page = gui.show_page(PageId.DESIGN)
    gui.click_button(page.editor.clear_button)
    return page


def test_the_camera_spot_follows_a_drag_in_a_new_workspace(start_app, tmp_path):
    gui = start_app(tmp_path / "new")
    page = gui.workspace_view.current_page
    assert page.page_id is PageId.DESIGN and gui.workspace_view.status_bar.bench_type_label.text() == "SIMULATED"
    gui.wait_until(lambda: page.comparison.measured_nrmse)
    assert page.comparison.measured_nrmse < 0.2 and page.feasibility_label.text() == "Within reach of this bench."

    gui.click_button(page.editor.clear_button)
    gui.drag_in_window(page.canvas, (35, 40))
    gui.wait_until(lambda: is_spot_visible_at(page, (35, 40)))
    gui.drag_in_window(page.canvas, (35, 40), (45, 50), (62, 58))
    gui.wait_until(lambda: is_spot_visible_at(page, (62, 58)))
    gui.press_keys("Ctrl+Z")
    gui.wait_until(lambda: is_spot_visible_at(page, (35, 40)))
    gui.click_button(page.editor.redo_button)
    gui.wait_until(lambda: is_spot_visible_at(page, (62, 58)))
    assert "Drift 0." in gui.workspace_view.status_bar.drift_label.text()


def test_every_tool_creates_an_editable_shape(gui, page):
    canvas, editor = page.canvas, page.editor
    for tool, points_xy in (
        ("Line", [(12, 12), (34, 12)]),
        ("Ring", [(24, 26), (24, 33)]),
        ("Brush", [(10, 38), (20, 41), (30, 38)]),
    ):
        gui.click_button(editor.tool_buttons[tool])
        gui.drag_in_window(canvas, *points_xy)
        assert canvas.selected_shape.kind == tool.lower()
        assert np.allclose(canvas.selected_shape.points, points_xy, atol=0.2)

    gui.press_keys("M")
    gui.drag_in_window(canvas, (34, 12), (30, 15))
    gui.drag_in_window(canvas, (24, 26), (22, 26))
    gui.drag_in_window(canvas, (42, 25))
    line, ring, _ = editor.design.shapes
    assert np.allclose(line.points, [(12, 12), (30, 15)], atol=0.2)
    assert np.allclose(ring.points, [(22, 26), (22, 33)], atol=0.2)

    gui.drag_in_window(canvas, (20, 41), button=RIGHT)
    gui.drag_in_window(canvas, (22, 26))
    QTest.keyClick(canvas, Qt.Key.Key_Right)
    gui.type_value(editor.weight_box, 50)
    assert len(editor.design.shapes) == 2
    assert canvas.selected_shape.weight == 0.5 and canvas.selected_shape.points[0][0] == pytest.approx(23, abs=0.2)
    QTest.keyClick(canvas, Qt.Key.Key_Delete)
    target = wait_for_result(gui, page).target
    assert target[13, 20] > 20 * target[33, 22]


def test_an_unreachable_target_is_reported_during_the_drag_and_a_peak_is_offered(gui, page):
    canvas = page.canvas
    gui.click_button(page.editor.tool_buttons["Ring"])
    QTest.mousePress(
        canvas, Qt.MouseButton.LeftButton, pos=canvas.map_to_widget(np.add(canvas.roi[:2], (24, 24))).toPoint()
    )
    gui.wait_until(lambda: page.feasibility_label.text().startswith("Within reach"))
    QTest.mouseMove(canvas, canvas.map_to_widget(np.add(canvas.roi[:2], (24, 28))).toPoint())
    gui.wait_until(lambda: page.feasibility_label.text().startswith("Out of reach"))
    QTest.mouseRelease(canvas, Qt.MouseButton.LeftButton)

    gui.click_button(page.editor.undo_button)
    gui.press_keys("S")
    gui.drag_in_window(canvas, (18, 20))
    gui.drag_in_window(canvas, (31, 29))
    gui.type_value(page.editor.peak_box, 240)
    gui.wait_until(lambda: "times the light" in page.feasibility_label.text())
    gui.click_button(page.use_peak_button)
    gui.wait_until(lambda: page.feasibility_label.text().startswith("Within reach"))
    assert page.editor.design.peak_counts < 200


def test_a_dropped_image_is_proposed_refined_resampled_and_exported(gui, page, tmp_path, opened_paths):
    image = Image.new("RGB", (300, 200))
    ImageDraw.Draw(image).ellipse((110, 70, 180, 130), "white")
    image.save(tmp_path / "blob.png")
    gui.drop_file(page, tmp_path / "blob.png")
    gui.wait_until(lambda: page.editor.design.image is not None)
    controls = page.hologram_controls
    gui.run_job(controls.propose_button)
    first = controls.result
    assert (first.method, first.frames) == ("twin", 1) and f"{first.measured_nrmse:.3f}" in gui.message
    gui.wait_until(lambda: page.comparison.measured_nrmse == pytest.approx(first.measured_nrmse))
    assert np.allclose(page.comparison.difference_view.values, first.measured - first.target)

    gui.run_job(controls.refine_button)
    assert 1 < controls.result.frames <= 4

    gui.select_option(controls.method_combo, "expert")
    gui.run_job(controls.propose_button)
    best = controls.result
    gui.run_job(controls.next_button)
    assert controls.solution_label.text() == "Solution 2 of 5" and np.array_equal(
        controls.result.f, best.alternatives[0]
    )
    assert gui.controller.bench.levels is controls.result.levels
    gui.run_job(controls.previous_button)
    assert np.array_equal(controls.result.f, best.f)

    gui.click_button(controls.export_button)
    gui.submit_dialog_text(tmp_path)
    gui.wait_for_job()
    gui.click_button(gui.workspace_view.message_bar.action_button)
    displayed_levels = gui.controller.bench.levels
    assert np.array_equal(np.array(Image.open(f"{opened_paths[0]}/hologram.png")), displayed_levels)

    gui.click_menu_item(controls.more_button, "Show the idle pattern")
    gui.wait_for_job()
    gui.wait_seconds(0.1)
    assert gui.controller.bench.is_idle and page.comparison.measured_nrmse is None
    gui.click_menu_item(controls.more_button, "Show a saved")
    gui.submit_dialog_text(f"{opened_paths[0]}/hologram.png")
    gui.wait_for_job()
    assert np.array_equal(gui.controller.bench.levels, displayed_levels)


def test_offline_mode_opens_no_device_and_accepts_a_stack(gui, page, tmp_path):
    gui.press_keys("Ctrl+Shift+K")
    gui.wait_for_job()
    controls = page.hologram_controls
    gui.click_button(controls.offline_check_box)
    gui.drag_in_window(page.canvas, (20, 25))
    gui.select_option(controls.method_combo, "expert")
    gui.run_job(controls.propose_button)
    gui.run_job(controls.next_button)
    assert controls.result.predicted is not None and not controls.refine_button.isEnabled()

    np.save(tmp_path / "stack.npy", [controls.result.target] * 2)
    gui.drop_file(page, tmp_path / "stack.npy")
    gui.wait_until(lambda: "is a stack of 2" in gui.message)
    gui.click_menu_item(controls.more_button, "Holograms for a stack…")
    gui.submit_dialog_text(tmp_path / "stack.npy")
    gui.wait_for_job()
    results = [
        json.loads(path.read_text()) for path in gui.controller.lab.workspace.results.glob("stack-*/*/result.json")
    ]
    assert [result["measured_nrmse"] for result in results] == [None, None] and not gui.controller.bench


def test_a_design_is_saved_reopened_and_restored_after_a_restart(start_app, gui, page, workspace, tmp_path):
    gui.drag_in_window(page.canvas, (20, 25))
    saved = page.editor.design
    gui.press_keys("Ctrl+S")
    gui.submit_dialog_text(tmp_path / "my trap")
    gui.wait_until(lambda: gui.message.startswith("Saved"))
    gui.click_button(page.editor.clear_button)
    gui.click_button(page.editor.open_button)
    gui.submit_dialog_text(tmp_path / "my trap.holodesign")
    gui.wait_until(lambda: page.editor.design.shapes == saved.shapes)

    gui.drag_in_window(page.canvas, (30, 15))
    last = page.editor.design
    assert start_app(workspace).workspace_view.get_page(PageId.DESIGN).editor.design.shapes == last.shapes


def test_an_invalid_file_is_reported_and_leaves_the_design_unchanged(gui, page, tmp_path):
    gui.drag_in_window(page.canvas, (20, 25))
    previous_design = page.editor.design
    for name in ("<b>x.png", "x.holodesign"):
        (tmp_path / name).write_text("no picture")
        gui.drop_file(page, tmp_path / name)
        gui.wait_until(lambda name=name: name in gui.message)
    assert (
        page.editor.design is previous_design
        and gui.workspace_view.message_bar.message_label.textFormat() == Qt.TextFormat.PlainText
    )


def test_a_blocked_beam_is_reported_and_live_mode_recovers(gui, page):
    wait_for_result(gui, page)
    get_simulation(gui.controller.lab).transmission = 0
    gui.drag_in_window(page.canvas, (20, 25))
    gui.wait_until(lambda: gui.message.startswith(BEAM_BLOCKED_MESSAGE))
    assert wait_for_result(gui, page) is None
    gui.wait_until(lambda: page.comparison.target_view.values is not None)
    get_simulation(gui.controller.lab).transmission = 1
    gui.drag_in_window(page.canvas, (20, 25), (26, 22))
    gui.wait_until(lambda: is_spot_visible_at(page, (26, 22)))


def test_the_status_bar_tracks_drift_and_saturation_of_a_static_hologram(gui, page, monkeypatch):
    monkeypatch.setattr("holo_lab.ui.desktop.controller.live_view.MIN_STATIC_TIME_S", 0)
    monkeypatch.setattr("holo_lab.ui.desktop.controller.live_view.DRIFT_INTERVAL_S", 0.1)
    gui.drag_in_window(page.canvas, (20, 25))
    levels, status, simulation = (
        wait_for_result(gui, page).levels,
        gui.workspace_view.status_bar,
        get_simulation(gui.controller.lab),
    )
    gui.controller.live_view._drift_due_s = 0
    simulation.pointing_offset_xy = np.array([2.0, 0])
    gui.wait_until(
        lambda: (
            abs(gui.controller.drift[0] - 2) < 0.3 and status.drift_label.text().startswith(("Drift 1.", "Drift 2."))
        )
    )
    simulation.transmission = 8
    gui.wait_until(
        lambda: (
            "px saturated" in status.saturation_label.text() and status.drift_label.text() == "Light not as expected"
        )
    )
    assert "SATURATED" in page.comparison.measured_view.caption and gui.controller.bench.levels is levels
    gui.wait_until(lambda: page.feasibility_label.text().startswith("The camera shows an NRMSE of"))
    assert page.feasibility_label.property("role") == "warning"


def test_live_mode_runs_the_selected_generator_and_follows_the_latent_slider(start_app, workspace):
    with Lab(workspace) as lab:
        save_untrained_model(lab, "cvae")
        save_untrained_model(lab, "cvae")
    gui = start_app(workspace)
    train_page = gui.show_page(PageId.TRAIN)
    newer, older = train_page.model_table.rows
    assert newer[3] == "in use, about as bad as a dark frame" and not train_page.load_button.isEnabled()
    gui.select_row(train_page.model_table, older[0])
    gui.run_job(train_page.load_button)
    page = gui.workspace_view.current_page
    controls = page.hologram_controls
    assert page.page_id is PageId.GENERATOR and controls.method_combo.currentText() == "cvae"
    assert gui.controller.snapshot.models_in_use == {older[0]}
    gui.wait_until(lambda: f"model {older[0]} is" in page.feasibility_label.text())
    assert gui.controller.lab.display.result is not controls.result
    gui.click_button(page.editor.clear_button)
    gui.drag_in_window(page.canvas, (20, 25))
    first = wait_for_result(gui, page)
    assert first.method == "cvae" and gui.controller.bench.levels is first.levels
    gui.wait_until(lambda: "is not met" in page.feasibility_label.text())
    assert page.feasibility_label.property("role") == "warning"
    QTest.keyClick(controls.latent_slider, Qt.Key.Key_End)
    gui.wait_until(lambda: not np.array_equal(controls.result.latent, first.latent))
    assert gui.controller.bench.levels is controls.result.levels


def test_propose_uses_the_whole_panel_by_default_for_a_picture(start_app, whole_panel_workspace, tmp_path):
    gui = start_app(shutil.copytree(whole_panel_workspace, tmp_path / "whole panel"))
    page = gui.show_page(PageId.DESIGN)
    gui.click_button(page.editor.clear_button)
    Image.fromarray(np.pad(np.full((30, 30), 255, np.uint8), 9)).save(tmp_path / "square.png")
    gui.drop_file(page, tmp_path / "square.png")
    gui.wait_until(lambda: page.editor.design.image is not None)
    gui.run_job(page.hologram_controls.propose_button)
    gui.wait_until(lambda: "Ripple" in page.feasibility_label.text())
    assert page.hologram_controls.result.method == "free" and page.feasibility_label.property("role") == "good"
    assert "SATURATED" not in page.comparison.measured_view.caption


def test_a_flat_top_is_shown_in_a_drawn_window_and_returns_from_the_history(start_app, whole_panel_workspace, tmp_path):
    gui = start_app(shutil.copytree(whole_panel_workspace, tmp_path / "whole panel"))
    page, bench = gui.show_page(PageId.DESIGN), gui.controller.bench
    canvas, editor, controls, roi = page.canvas, page.editor, page.hologram_controls, page.canvas.roi
    gui.click_button(editor.clear_button)
    assert wait_for_result(gui, page) is None and bench.is_idle
    gui.press_keys("W")
    gui.drag_on_canvas(canvas, roi.centre_xy, np.add(roi.centre_xy, (6, -4)))
    assert editor.design.window == (roi.x + 6, roi.y - 4, *roi[2:])
    gui.drag_on_canvas(canvas, (roi.x - 8.5, roi.y - 0.5), (roi.x + 71.5, roi.y + 39.5))
    window = editor.design.window
    assert window == (roi.x - 8, roi.y, 80, 40) == tuple(box.value() for box in editor.window_boxes)
    gui.press_keys("X")
    area = canvas.map_roi_to_widget(window)
    assert canvas.get_viewport_rect().contains(area) and area.width() > 0.9 * canvas.width()
    gui.drag_in_window(canvas, (15, 10), (65, 30))
    preview = wait_for_result(gui, page)
    assert preview.window == window and gui.controller.lab.display.result.window == window

    gui.run_job(controls.propose_button)
    result, design = controls.result, editor.design
    assert (result.method, result.window) == ("free", window) and bench.levels is result.levels
    gui.wait_until(lambda: canvas.frame and canvas.frame.displayed_levels is result.levels)
    gui.wait_until(lambda: np.median(canvas.frame.crop_raw(window)[13:27, 20:60]) > 0.5 * canvas.color_scale.high)
    assert page.comparison.measured_nrmse < 0.5 and "of the light is in the window" in page.feasibility_label.text()
    view = page.comparison.measured_view
    QTest.mouseMove(view, view.map_to_widget((40, 20)).toPoint())
    assert view.get_caption() == f"x {window.x + 40}, y {window.y + 20}: {result.measured[20, 40]:.3g} counts"

    gui.run_job(gui.show_page(PageId.PATTERNS).show_button)
    gui.show_page(PageId.DESIGN)
    gui.wait_until(lambda: page.comparison.measured_nrmse is None and "not on the SLM" in page.state_label.text())
    gui.click_button(editor.roi_button)
    gui.wait_until(lambda: gui.controller.lab.display.f is not None)
    history = gui.controller.display_history
    gui.wait_until(lambda: history.current_entry in history.entries)
    gui.click_history_row([entry.hologram.result is result for entry in history.entries].index(True))
    gui.wait_until(lambda: page.comparison.measured_nrmse == pytest.approx(result.measured_nrmse))
    assert editor.design is design and bench.levels is result.levels and canvas.target_window == window


def test_a_beam_is_moved_shown_sectioned_and_kept_after_a_restart(start_app, whole_panel_workspace, tmp_path):
    workspace = shutil.copytree(whole_panel_workspace, tmp_path / "whole panel")
    gui = start_app(workspace)
    page, bench = gui.show_page(PageId.DESIGN), gui.controller.bench
    levels, controls, roi = wait_for_result(gui, page).levels, page.editor.beam_controls, page.canvas.roi
    gui.select_option(controls.kind_combo, "Laguerre–Gauss")
    gui.type_value(controls.parameter_boxes["l"], 2)
    gui.wait_until(lambda: np.iscomplexobj(page.comparison.target_view.values))
    gui.drag_on_canvas(page.canvas, roi.centre_xy, np.add(roi.centre_xy, (5, -3)))
    gui.wait_until(lambda: page.solved_design is page.editor.design and "Press Show" in page.state_label.text())
    assert bench.levels is levels

    gui.run_job(page.hologram_controls.propose_button)
    result = page.hologram_controls.result
    assert np.allclose(result.window.centre_xy, np.add(roi.centre_xy, (5, -3)), atol=1)
    x, y = (np.array(result.window[2:])[:, None] / 2 + 6 * np.array([np.cos(ANGLES), np.sin(ANGLES)])).astype(int)
    phase_rad = np.unwrap(np.angle(result.measured_field[y, x]))
    assert phase_rad[-1] - phase_rad[0] == pytest.approx(4 * np.pi, abs=0.5)
    gui.wait_until(lambda: page.comparison.measured_view.caption.startswith("fidelity 0.9"))
    assert gui.controller.display_history.current_entry.name == "Laguerre–Gauss"

    gui.select_tab(page.result_tabs.tabBar(), "x–z view")
    gui.run_job(page.depth_view.predict_button)
    assert page.depth_view.stack.window == result.window and bench.levels is result.levels
    gui.click_menu_item(page.hologram_controls.more_button, "Show the idle pattern")
    gui.wait_until(lambda: page.depth_view.image_view.image is None)
    beam = page.editor.design.beam
    assert start_app(workspace).workspace_view.get_page(PageId.DESIGN).editor.design.beam == beam


def test_a_dropped_complex_array_is_shown_as_a_field(gui, page, tmp_path):
    y, x = np.mgrid[-24:24, -24:24]
    np.save(tmp_path / "vortex.npy", (x + 1j * y) * np.exp(-(x**2 + y**2) / 10**2))
    gui.drop_file(page, tmp_path / "vortex.npy")
    gui.wait_until(lambda: page.editor.design.is_field)
    gui.click_button(page.hologram_controls.offline_check_box)
    gui.run_job(page.hologram_controls.propose_button)
    assert page.hologram_controls.result.predicted_fidelity > 0.95


def test_a_picture_with_a_light_background_is_inverted_until_that_is_unticked(gui, tmp_path):
    image = Image.new("L", (60, 40), 255)
    ImageDraw.Draw(image).rectangle((20, 10, 40, 30), 50)
    image.save(tmp_path / "dark.png")
    page = gui.show_page(PageId.DESIGN)
    check_box = page.editor.invert_check_box
    assert not check_box.isVisible()
    gui.drop_file(page, tmp_path / "dark.png")
    gui.wait_until(lambda: "dark on light" in gui.message)
    assert page.editor.design.image[[0, 20], [0, 30]].tolist() == [0, 1] and check_box.isChecked()
    gui.click_button(check_box)
    assert page.editor.design.image[[0, 20], [0, 30]].tolist() == [1, 0] and not check_box.isChecked()
    gui.click_button(page.editor.undo_button)
    assert page.editor.design.image[[0, 20], [0, 30]].tolist() == [0, 1] and check_box.isChecked()

    np.save(tmp_path / "counts.npy", np.asarray(image, float))
    gui.drop_file(page, tmp_path / "counts.npy")
    gui.wait_until(lambda: "light background" in gui.message)
    assert page.editor.design.image[0, 0] == 1 and not check_box.isChecked()
    gui.click_button(gui.workspace_view.message_bar.action_button)
    assert page.editor.design.image[0, 0] == 0 and check_box.isChecked()


def test_a_logo_is_legible_after_a_drop_and_one_click_in_a_new_workspace(start_app, tmp_path):
    image = Image.new("L", (400, 400), 255)
    ImageDraw.Draw(image).text((200, 200), "lab", 0, anchor="mm", font_size=170, stroke_width=2)
    image.save(tmp_path / "logo.png")
    gui = start_app(tmp_path / "new")
    page = gui.workspace_view.current_page
    gui.drop_file(page, tmp_path / "logo.png")
    gui.wait_until(lambda: page.editor.design.image is not None)
    gui.run_job(page.hologram_controls.propose_button)
    result = page.hologram_controls.result
    assert result.window == page.editor.design.window and result.window.width > page.canvas.roi.width
    assert np.corrcoef(result.measured.ravel(), 255 - np.ravel(image.resize(result.window[2:])))[0, 1] > 0.95
    assert gui.controller.display_history.current_entry.name == "logo.png"
