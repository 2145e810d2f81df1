"""The Calibrate, Acquire, Train and Evaluate pages."""

import shutil
from pathlib import Path

import numpy as np
from PyQt6.QtCore import Qt
from PyQt6.QtTest import QTest

from holo_lab import Lab
from holo_lab.ui.desktop.controller.page_id import PageId
from tests.support.benches import get_simulation, write_small_bench
from tests.support.gui_driver import CONTROL


def start_acquisition(gui, name, pattern_count):
    page = gui.show_page(PageId.ACQUIRE)
    gui.type_value(page.name_edit, name)
    gui.type_value(page.pattern_count_box, pattern_count)
    gui.click_button(page.start_button)
    return page


def test_new_workspace_calibrates_acquires_trains_and_proposes(start_app, tmp_path):
    gui = start_app(write_small_bench(tmp_path / "new"))
    assert gui.workspace_view.status_bar.calibration_label.text() == "Not calibrated"
    gui.click_button(gui.workspace_view.message_bar.action_button)
    assert gui.workspace_view.current_page is gui.show_page(PageId.GUIDE)
    page = gui.show_page(PageId.CALIBRATE)
    gui.click_button(page.start_button)
    gui.wait_until(lambda: "✓" in page.stage_list.text() and "▶" in page.stage_list.text())
    gui.show_page(PageId.CAMERA)
    gui.wait_until(lambda: gui.workspace_view.current_page.inspector.frame)
    assert gui.controller.running_job and not page.start_button.isEnabled()
    gui.show_page(PageId.CALIBRATE)
    gui.wait_for_job(600)
    assert gui.message == "Calibration 0001 is good." and "✗" not in page.stage_list.text()
    assert gui.controller.lab.panel.read_snapshot().measured
    gui.wait_until(
        lambda: page.primary_view.validation_label.text().startswith("Good") and page.primary_view.response_plot.curves
    )
    assert all(view.values is not None for view in page.primary_view.image_views)
    gui.wait_until(lambda: gui.workspace_view.status_bar.calibration_label.text() == "Calibrated just now")

    start_acquisition(gui, "first", 30)
    gui.wait_for_job()
    assert gui.message == '"first" has 90 pairs.'

    page = gui.show_page(PageId.TRAIN)
    gui.type_value(page.setting_boxes["batch_size"], 30)
    gui.type_value(page.setting_boxes["epochs"], 6)
    gui.click_button(page.start_button)
    gui.wait_until(lambda: page.validation_plot.curves, 120)
    gui.run_job(gui.workspace_view.job_bar.stop_button)
    assert "was stopped" in gui.message and page.start_button.text() == "Resume training" and page.loss_plot.curves
    gui.run_job(page.start_button)
    assert [(row[1], row[3].partition(",")[0]) for row in page.model_table.rows] == [("cvae", "in use")]
    assert len(page.validation_plot.curves["validation error"].points) == 6

    controls = gui.show_page(PageId.DESIGN).hologram_controls
    gui.select_option(controls.method_combo, "cvae")
    gui.run_job(controls.propose_button)
    assert controls.result.method == "cvae" and controls.result.measured is not None

    models = gui.controller.lab.workspace.models
    gui = start_app(tmp_path / "other")
    page = gui.show_page(PageId.TRAIN)
    gui.click_button(page.import_button)
    gui.submit_dialog_text(models / "0001")
    gui.wait_for_job()
    assert [(row[1], row[3].partition(",")[0]) for row in page.model_table.rows] == [("cvae", "for another bench")]


def test_calibrations_can_be_compared_and_restored_and_survive_failure(start_app, workspace, tmp_path):
    shutil.copytree(workspace / "calibrations/0001", workspace / "calibrations/0002")
    gui = start_app(workspace)
    page = gui.show_page(PageId.CALIBRATE)
    gui.select_row(page.history_table, "0002")
    assert not page.restore_button.isEnabled() and not page.comparison_view.isVisible()
    gui.select_row(page.history_table, "0001", CONTROL)
    gui.wait_until(
        lambda: page.comparison_view.isVisible() and page.comparison_view.heading_label.text() == "Calibration 0001:"
    )
    gui.select_row(page.history_table, "0001")
    gui.run_job(page.restore_button)
    assert page.history_table.rows[0][::2] == ["0003", "in use"]

    gui.click_menu_item(page.more_button, "Export")
    gui.submit_dialog_text(tmp_path / "frames")
    gui.wait_for_job()
    assert (tmp_path / "frames.zip").exists()

    get_simulation(gui.controller.lab).transmission = 0
    gui.run_job(page.start_button)
    assert (
        gui.workspace_view.message_bar.notification.level == "error"
        and "light" in gui.message
        and "holo-lab" not in gui.message
    )
    assert "✗" in page.stage_list.text() and gui.controller.snapshot.calibration.name == "0003"


def test_acquisition_pauses_stops_and_resumes_after_restart(start_app, gui, workspace):
    page, job_bar = start_acquisition(gui, "long", 100_000), gui.workspace_view.job_bar
    assert "300,000 pairs: about" in page.estimate_label.text()
    gui.wait_until(lambda: page.browser.drift_plot.curves and page.browser.power_plot.curves)
    gui.click_button(job_bar.pause_button)
    gui.wait_seconds(0.3)
    frame_count = gui.controller.bench.frame_count
    gui.wait_seconds(0.1)
    assert gui.controller.bench.frame_count == frame_count and "paused" in job_bar.stage_label.text()
    gui.click_button(job_bar.pause_button)
    gui.wait_until(lambda: gui.controller.bench.frame_count > frame_count)

    gui.window.close()
    assert "still running" in gui.answer_dialog("Cancel") and gui.controller.running_job and gui.window.isVisible()
    gui.window.close()
    gui.answer_dialog("Stop and close")
    gui.wait_until(lambda: not gui.window.isVisible())

    gui = start_app(workspace)
    (dataset,) = gui.controller.snapshot.datasets
    assert '"long" was left unfinished' in gui.message and dataset.pair_count
    gui.click_button(gui.workspace_view.message_bar.action_button)
    gui.wait_until(lambda: gui.controller.running_job.job.progress.done > dataset.pair_count)
    gui.press_keys("Ctrl+.")
    gui.wait_for_job()
    assert (
        gui.controller.snapshot.datasets[0].pair_count > dataset.pair_count
        and gui.workspace_view.current_page.start_button.text() == "Resume"
    )


def test_datasets_can_be_browsed_merged_and_exported(gui, tmp_path):
    start_acquisition(gui, "a", 3)
    gui.wait_for_job()
    gui.type_value(gui.workspace_view.current_page.name_edit, "b")
    gui.type_value(gui.workspace_view.current_page.seed_box, 1)
    browser = start_acquisition(gui, "b", 2).browser
    gui.wait_for_job()

    gui.select_row(browser.table, "a")
    gui.wait_until(lambda: browser.slider.maximum() == 8)
    QTest.keyClick(browser.slider, Qt.Key.Key_End)
    gui.wait_until(lambda: browser.f_view.caption == "pair 9 of 9")
    gui.click_button(browser.export_button)
    gui.submit_dialog_text(tmp_path / "a")
    gui.wait_for_job()
    with np.load(tmp_path / "a.npz") as exported:
        assert np.allclose(exported["image"][-1], browser.frame_view.values)
        assert np.allclose(exported["f"][-1], browser.f_view.values)

    gui.select_row(browser.table, "b", CONTROL)
    gui.click_menu_item(browser.more_button, "Merge")
    gui.submit_dialog_text("both")
    gui.wait_for_job()
    assert browser.table.rows[0][:3] == ["both", "15", "merged"]

    start_acquisition(gui, "../up", 2)
    gui.wait_for_job()
    assert "cannot name a data set" in gui.message


def test_text_directories_can_be_imported(gui, tmp_path):
    for directory, size_px in (("inFourier", 8), ("out", 100)):
        (tmp_path / "legacy" / directory).mkdir(parents=True)
        for index in range(2):
            np.savetxt(tmp_path / "legacy" / directory / f"{index:05d}.txt", 50 * np.eye(size_px), "%d", "\t")
    browser = gui.show_page(PageId.ACQUIRE).browser
    gui.click_menu_item(browser.more_button, "Import the paper's")
    gui.submit_dialog_text(tmp_path / "legacy")
    gui.submit_dialog_text("legacy")
    gui.wait_for_job()
    assert browser.table.rows[0][:3] == ["legacy", "2", "imported"]


def test_fast_model_trains_and_missing_dataset_names_remedy(gui):
    page = gui.show_page(PageId.TRAIN)
    gui.run_job(page.start_button)
    assert "Acquire tab" in gui.message
    gui.select_option(page.kind_combo, "fast")
    gui.type_value(page.setting_boxes["steps"], 2)
    gui.run_job(page.start_button)
    assert [(row[1], row[3]) for row in page.model_table.rows] == [("fast", "in use")]


def test_evaluation_writes_and_opens_report(gui, opened_paths):
    page = gui.show_page(PageId.EVALUATE)
    assert not page.method_check_boxes["cvae"].isEnabled() and not page.open_button.isEnabled()
    gui.type_value(page.target_count_box, 2)
    gui.type_value(page.sample_count_box, 1)
    gui.click_button(page.method_check_boxes["twin"])
    gui.run_job(page.start_button)
    assert {"fast", "expert"} <= {row[1] for row in page.score_table.rows} and "twin" not in str(page.score_table.rows)
    gui.click_button(page.open_button)
    assert "imulated" in Path(opened_paths[0]).read_text("utf-8")

    gui.type_value(page.pattern_count_box, 100_000)
    gui.click_button(page.reproduce_button)
    assert "300,000 frames" in gui.answer_dialog("Start")
    gui.wait_until(lambda: gui.controller.running_job.job.progress.stage == "acquiring")
    gui.run_job(gui.workspace_view.job_bar.stop_button)
    with Lab(gui.controller.lab.workspace.root) as lab:
        assert lab.workspace.list_dataset_names() == ["paper"]
