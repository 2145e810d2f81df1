"""Recording the camera from the desktop app."""

import numpy as np
import pytest

from holo_lab.app.recordings import recorder as recorder_module
from holo_lab.ui.desktop.controller import live_view
from holo_lab.ui.desktop.controller.page_id import PageId
from tests.app.test_recordings import read_recording
from tests.ui.desktop.test_traps import create_array, select_tool, wait_for_traps


def start_recording(gui):
    gui.run_job(gui.show_page(PageId.CAMERA).recording_panel.record_button)
    recorder = gui.controller.live_view.recorder
    gui.wait_until(lambda: recorder.frame_count)
    return recorder


def test_a_recording_follows_the_holograms_of_another_page(gui):
    roi = gui.controller.snapshot.geometry.readout.roi
    gui.wait_until(lambda: gui.workspace_view.current_page.comparison.measured_nrmse)
    panel = gui.show_page(PageId.CAMERA).recording_panel
    gui.select_option(panel.format_combo, "TIFF")
    recorder = start_recording(gui)
    initial_levels = gui.controller.bench.levels
    page = gui.show_page(PageId.TRAPS)
    gui.wait_until(lambda: page.panel)
    gui.drag_on_canvas(page.canvas, roi.centre_xy)
    wait_for_traps(gui, page)
    frame_count = recorder.frame_count
    gui.wait_until(lambda: recorder.frame_count > frame_count + 1)
    gui.show_page(PageId.CAMERA)
    gui.click_button(panel.record_button)
    gui.wait_until(lambda: gui.message.startswith("Recorded"))
    frames, holograms, columns, _ = read_recording(recorder.path)
    assert frames.shape == (recorder.frame_count, *roi.shape) and recorder.path.suffix == ".tif"
    assert np.array_equal(holograms[columns["hologram_index"][[0, -1]]], [initial_levels, gui.controller.bench.levels])


@pytest.mark.parametrize("tool_name", ["move_tool", "rearrangement_tool"])
def test_a_recording_has_frames_of_the_steps_of_a_job(gui, monkeypatch, tool_name):
    page = gui.show_page(PageId.TRAPS)
    gui.wait_until(lambda: page.panel)
    gui.type_value(page.array_tool.pitch_box, 18)
    xy = create_array(gui, page, 2, 1).requested.xy
    gui.click_button(page.live_check_box)
    if tool_name == "move_tool":
        gui.drag_on_canvas(page.canvas, xy[0], xy[0] - (6, 0))
        gui.type_value(select_tool(gui, page, page.move_tool).step_count_box, 6)
        button = page.move_tool.move_button
    else:
        gui.type_value(select_tool(gui, page, page.rearrangement_tool).max_dip_box, 50)
        gui.drag_on_canvas(page.canvas, xy[0])
        gui.drag_on_canvas(page.canvas, xy[1] - 8, xy[1] + 8)
        button = page.rearrangement_tool.play_button
    recorder, bench, shown = start_recording(gui), gui.controller.bench, []
    gui.show_page(PageId.TRAPS)
    # Every checkpoint is due, however fast this machine is.
    monkeypatch.setattr(live_view, "RECORDING_TIME_FRACTION", np.inf)
    gui.controller.live_view.recording_period_s, frame_count = None, recorder.frame_count
    gui.wait_until(lambda: recorder.frame_count > frame_count + 1)
    show_levels = bench.show_levels
    monkeypatch.setattr(bench, "show_levels", lambda levels: shown.append(levels) or show_levels(levels))
    gui.run_job(button)
    gui.click_button(gui.show_page(PageId.CAMERA).recording_panel.record_button)
    gui.wait_until(lambda: gui.message.startswith("Recorded"))
    _, holograms, columns, _ = read_recording(recorder.path)
    assert len(shown) > 3 and not columns["is_settled"].all()
    assert all((holograms == levels).all(axis=(1, 2)).any() for levels in shown[:-1])


def test_a_recording_continues_while_traps_are_refined(gui, monkeypatch):
    page = gui.show_page(PageId.TRAPS)
    gui.wait_until(lambda: page.panel)
    create_array(gui, page)
    recorder, is_job_running = start_recording(gui), []
    record_frame = recorder.record_frame

    def record_and_log_frame(**options):
        is_job_running.append(options["is_playing"])
        return record_frame(**options)

    monkeypatch.setattr(recorder, "record_frame", record_and_log_frame)
    monkeypatch.setattr(live_view, "RECORDING_TIME_FRACTION", np.inf)
    gui.controller.live_view.recording_period_s = None
    gui.wait_until(lambda: len(is_job_running) > 1)
    gui.run_job(gui.show_page(PageId.TRAPS).refine_button)
    assert any(is_job_running) and page.result.measured_spread < 0.05


def test_a_recording_is_closed_whatever_ends_it(start_app, gui, workspace, monkeypatch):
    panel, recorders = gui.show_page(PageId.CAMERA).recording_panel, []
    for end_recording in (
        lambda: panel.duration_box.setValue(0.1),
        lambda: gui.press_keys("Ctrl+Shift+K"),
        lambda: monkeypatch.setattr(recorder_module, "MIN_FREE_BYTES", 2**70),
    ):
        gui.type_value(panel.duration_box, 0)
        recorders.append(start_recording(gui))
        end_recording()
        gui.wait_until(lambda: "Recorded" in gui.message)
    assert "are free" in gui.message
    monkeypatch.setattr(recorder_module, "MIN_FREE_BYTES", 0)
    recorders.append(start_recording(gui))
    start_app(workspace)
    assert [len(read_recording(r.path)[0]) for r in recorders] == [r.frame_count for r in recorders]
