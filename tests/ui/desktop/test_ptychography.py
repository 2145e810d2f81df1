import json

import numpy as np
import pytest

from holo_lab.ui.desktop.controller import ptychography_jobs
from holo_lab.ui.desktop.controller.page_id import PageId
from tests.support import ptychograms


@pytest.fixture
def gui(start_app, tmp_path):
    return start_app(tmp_path / "lab")


def test_reconstruction_can_be_previewed_stopped_and_saved(gui, tmp_path):
    scan = ptychograms.create_led_array(7)
    path = ptychograms.write_ptylab_file(
        tmp_path / "a.hdf5",
        ptychograms.simulate_noisy_frames(scan, pupil=ptychograms.create_aberrated_pupil())[0],
        scan,
    )
    page = gui.show_page(PageId.PTYCHOGRAPHY)
    assert not page.start_button.isEnabled() and not page.save_button.isEnabled()
    gui.click_button(page.open_file_button)
    gui.submit_dialog_text(path)
    gui.wait_for_job()
    assert "49 frames" in page.description_label.text() and page.frame_view.values.shape == (64, 64)
    initial_coverage = page.coverage_view.values
    page.frame_slider.setValue(0)
    assert page.frame_view.caption.startswith("1 of 49") and (page.coverage_view.values != initial_coverage).any()

    gui.click_button(page.start_button)
    gui.wait_until(lambda: page.phase_view.values is not None and page.residual_plot.curves)
    gui.run_job(page.stop_button)
    assert "stopped before" in page.summary_label.text() and page.pupil_view.values is not None
    gui.click_button(page.start_button)
    assert "not been saved" in gui.answer_dialog("Cancel")
    (tmp_path / "out").mkdir()
    gui.click_button(page.save_button)
    gui.submit_dialog_text(tmp_path / "out")
    gui.wait_for_job()
    assert json.loads((tmp_path / "out" / "report.json").read_text())["residual"] == page.result.residual


def test_stack_accepts_geometry_and_na_and_converts_to_hdf5(gui, tmp_path):
    np.save(
        tmp_path / "a.npy",
        ptychograms.simulate_frames(ptychograms.create_specimen(64), ptychograms.create_led_array(3), 2),
    )
    (tmp_path / "g.toml").write_text("wavelength_nm = 532\npixel_um = 1.625\nheight_mm = 90\nleds = 3\npitch_mm = 4")
    page = gui.show_page(PageId.PTYCHOGRAPHY)
    gui.drop_file(page, tmp_path / "a.npy")
    gui.wait_for_job()
    assert "does not say how" in gui.message and not page.start_button.isEnabled()
    gui.click_button(page.geometry_button)
    gui.submit_dialog_text(tmp_path / "g.toml")
    gui.wait_for_job()
    assert "NA will be measured" in page.description_label.text() and not page.iteration_count_box.isEnabled()
    gui.type_value(page.na_box, 0.1)
    gui.wait_for_job()
    gui.click_button(page.convert_button)
    gui.submit_dialog_text(tmp_path / "a.hdf5")
    gui.wait_for_job()
    assert gui.controller.lab.fp.open(tmp_path / "a.hdf5").scan.na == 0.1
    gui.select_option(page.method_combo, "ap")
    gui.type_value(page.iteration_count_box, 3)
    gui.run_job(page.start_button)
    assert page.result.method == "ap"


def test_scan_is_acquired_on_simulated_bench(gui):
    page = gui.show_page(PageId.PTYCHOGRAPHY)
    gui.type_value(page.step_count_box, 3)
    gui.run_job(page.acquire_button)
    assert page.description_label.text().startswith("Simulated. 9 frames")
    gui.select_option(page.method_combo, "cgan-fp")
    gui.run_job(page.start_button)
    assert "Ptychography > Networks" in gui.message and not page.save_button.isEnabled()


def test_networks_page_trains_without_open_frames_and_shows_tables(gui, monkeypatch, tmp_path):
    page = gui.show_page(PageId.NETWORKS)
    gui.type_value(page.step_count_box, 2)
    gui.type_value(page.channel_count_box, 4)
    assert page.geometry_combo.currentText() == "paper, 65% overlap"
    gui.select_option(page.geometry_combo, "of the open frames")
    gui.run_job(page.train_button)
    assert "No frames are open" in gui.message
    gui.select_option(page.geometry_combo, "paper, 0% overlap")
    gui.run_job(page.train_button)
    assert gui.message == "cgan-fp was trained on 2 simulated objects. The experiment uses it at 0% overlap."
    assert len(page.loss_plot.curves["training cgan-fp"].points) == 2

    report = "| method | dB |\n|---|---|\n| ap | 15.6 |"  # tests/app/ptychography runs the real experiment
    monkeypatch.setattr(ptychography_jobs, "run_experiment", lambda *args: (report, tmp_path))
    gui.run_job(page.experiment_button)
    assert page.report_view.toPlainText().split() == ["method", "dB", "ap", "15.6"]
