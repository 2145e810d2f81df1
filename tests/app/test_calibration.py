"""One calibration of the aperture and the whole panel: what is stored, and what an interruption leaves."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import whole_panel_truth as truth
from holo_lab import Job, Lab
from holo_lab.calibration.aperture import procedure
from holo_lab.core.errors import BeamBlockedError, JobCancelledError
from holo_lab.models.whole_panel.spots import Spots
from tests.support.benches import TINY_BENCH_TOML, get_simulation


def get_panel_calibration(lab):
    return lab.panel.get_context(offline=True).panel_calibration


def test_the_builtin_calibration_covers_the_whole_panel(ready_lab):
    xy = Spots.square(3, 3, 60, (300, 300)).xy
    result = ready_lab.spots(xy)
    spread, position_error_px = truth.evaluate_spots(get_simulation(ready_lab), result.levels, xy)[:2]
    assert get_panel_calibration(ready_lab).name == "ready" and not result.notes
    assert spread < 0.02 and position_error_px < 0.3


def test_a_rejected_twin_gets_traps_after_interruptions_in_the_second_half(tmp_path, monkeypatch):
    validate_twin, calibrate_aperture, results = procedure.validate_twin, procedure.calibrate_aperture, []

    def calibrate_aperture_once(capture, *arguments):  # tests/test_peer_faults.py covers this half's replay
        results.append(results[0] if results else calibrate_aperture(capture, *arguments))
        return results[0]

    def block_beam(progress):
        if progress.stage == "capturing speckle":
            get_simulation(lab).transmission = 0.0

    monkeypatch.setattr(procedure, "calibrate_aperture", calibrate_aperture_once)
    monkeypatch.setattr(procedure, "validate_twin", lambda *args: replace(validate_twin(*args), rejection_reason="x"))
    (tmp_path / "bench.toml").write_text(TINY_BENCH_TOML)
    with Lab(tmp_path) as lab:
        transmission = get_simulation(lab).transmission
        with pytest.raises(BeamBlockedError, match="frames are kept"):
            lab.calibrate(Job(block_beam))
        assert len(list(tmp_path.glob("calibrations/unfinished/*.safetensors"))) > 100
        get_simulation(lab).transmission = transmission
        job = Job(lambda progress: progress.stage == "probing the field" and job.cancel())
        with pytest.raises(JobCancelledError):
            lab.calibrate(job)
        assert not lab.calibrations() and lab.session.bench.is_idle

        initial_frame_count = lab.session.bench.frame_count
        assert lab.calibrate().twin is None
        assert lab.session.bench.frame_count - initial_frame_count <= get_panel_calibration(lab).frames - 14
        assert [path.name for path in lab.workspace.calibrations.iterdir()] == ["0001"]
        xy = Spots.square(3, 3, 14, lab.calibration.geometry.readout.roi.centre_xy).xy
        spread, position_error_px = truth.evaluate_spots(get_simulation(lab), lab.spots(xy).levels, xy)[:2]
        assert spread < 0.03 and position_error_px < 0.3


def test_a_calibration_keeps_its_whole_panel_when_it_is_refreshed_or_restored(whole_panel_lab):
    lab, original_rad = whole_panel_lab, get_panel_calibration(whole_panel_lab).twin.wavefront_rad
    lab.refresh()
    assert lab.panel.import_wavefront(np.zeros_like(original_rad), offline=True).name == "0003"
    assert not np.array_equal(get_panel_calibration(lab).twin.wavefront_rad, original_rad)
    shutil.rmtree(lab.workspace.calibrations / "0001")
    assert lab.restore_calibration("2").name == get_panel_calibration(lab).name == "0004"
    np.testing.assert_array_equal(get_panel_calibration(lab).twin.wavefront_rad, original_rad)
