"""The set-up guide."""

import threading
from contextlib import nullcontext

from holo_lab.app.config.bench_file import read_bench_file
from holo_lab.core.records import Roi
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.pages.setup import bench_jobs
from tests.ui.desktop.test_traps_stay_up import wait_for_device_thread


def test_the_guide_leads_to_a_measured_spot_and_explains_failures(gui, monkeypatch):
    page, lab = gui.show_page(PageId.GUIDE), gui.controller.lab
    calibration = gui.controller.snapshot.calibration
    monkeypatch.setattr(lab, "calibrate", lambda job: calibration)  # test_jobs.py runs a real one
    assert page.form.laser_combo.currentText() == "Simulated"
    for index, expected_text in enumerate(("Camera: Simulated", "uses no screen", "sees", "is good", "The spot is")):
        gui.run_job(page.run_button)
        assert page.outcomes[index].succeeded and expected_text in page.findings_view.toPlainText()
        assert page.step_list.item(index).text().endswith("✓")
        gui.click_button(page.next_button)
    traps_page = gui.workspace_view.current_page
    assert traps_page.page_id is PageId.TRAPS
    gui.wait_until(lambda: traps_page.editor.spots is lab.display.traps.requested)

    gui.show_page(PageId.GUIDE)
    gui.press_keys("F12")
    gui.wait_until(lambda: gui.message == "The laser is off.")
    gui.click_button(page.run_button)
    assert "There are traps" in gui.answer_dialog("Run the step")
    gui.wait_for_job()
    assert not page.outcomes[4].succeeded and "Check that the laser is on" in page.status_label.text()
    assert page.laser_button.isVisible()


def test_a_chosen_screen_is_confirmed_by_the_user_before_it_is_connected(gui, workspace, monkeypatch):
    screens = []
    monkeypatch.setattr(bench_jobs, "show_screen_name", lambda session, screen: screens.append(screen) or nullcontext())
    monkeypatch.setattr(bench_jobs, "IDENTIFY_DURATION_S", 0)
    page = gui.show_page(PageId.GUIDE)
    gui.wait_until(lambda: "DP-2" in page.findings_view.toPlainText())
    gui.select_option(page.form.slm_combo, "DP-2")
    gui.select_option(page.form.camera_combo, "4711")
    assert page.form.laser_combo.currentText() == "None, or operated manually"
    page.step_list.setCurrentRow(2)
    gui.click_button(page.run_button)
    assert page.step_list.currentRow() == 0 and "not applied" in page.status_label.text()
    gui.run_job(page.next_button)
    settings = read_bench_file(workspace / "bench.toml")
    assert (settings.slm.options["screen"], settings.camera.options["serial"]) == ("DP-2", "4711")
    assert page.outcomes[0].succeeded and page.step_list.currentRow() == 1

    for answer, expected_status in (("No", "choose another screen"), ("Yes", "is done")):
        gui.run_job(page.run_button)
        assert "waits for your answer" in page.status_label.text()
        gui.answer_dialog(answer)
        assert expected_status in page.status_label.text()
    assert page.next_button.property("role") == "primary"
    page.step_list.setCurrentRow(4)
    gui.run_job(page.run_button)
    assert "Run step 4 first" in page.status_label.text()
    assert screens == ["DP-2", "DP-2"] and not gui.controller.bench


def test_the_camera_view_shows_frames_of_a_job_that_connects_the_bench(gui):
    page, may_finish = gui.show_page(PageId.GUIDE), threading.Event()
    page.step_list.setCurrentRow(2)
    gui.controller.disconnect_bench()
    gui.wait_for_job()
    wait_for_device_thread(gui)
    page.canvas.set_panel(None)

    def capture_and_wait(lab, job):
        lab.session.bench.capture_frame(Roi(0, 0, 32, 32), 0.01)
        may_finish.wait(60)

    gui.controller.start_job("Checking", capture_and_wait)
    gui.wait_until(lambda: page.canvas.image)
    extent = page.canvas.extent
    may_finish.set()
    assert extent == Roi.from_shape(gui.controller.bench.identity.sensor_shape)
