"""The whole-panel calibration, against the simulator's truth."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from benchmarks import whole_panel_truth as truth
from holo_lab import Job
from holo_lab.app.workspace.calibration_store import save_panel_calibration
from holo_lab.core.errors import BeamBlockedError, InputError, JobCancelledError, OpticalSignalError
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.zernike import compute_zernike_surface, fit_zernike_terms
from tests.support.benches import get_simulation

SWITCHING_FRAME_COUNT = 10
POSITIONS_XY = np.array([[160.0, 60], [30, 30], [290, 30], [30, 226], [290, 226]])


def compute_corrected_strehl_ratio(whole_panel_lab, xy):
    twin = whole_panel_lab.panel.get_context().panel.twin
    correction = twin.wavefront_rad + twin.evaluate_polynomial(
        twin.field.compute_aberration(xy), *map(compute_pixel_positions, twin.shape)
    )
    return truth.compute_strehl_ratio(
        truth.compute_pupil(get_simulation(whole_panel_lab), xy) * np.exp(-1j * correction)
    )


def test_wavefront_is_corrected_across_the_field(whole_panel_lab):
    record = whole_panel_lab.panel.get_context().panel_calibration
    assert record.frames <= 50 + SWITCHING_FRAME_COUNT and record.peak_gain > 1 and record.notes == ()
    assert (
        max(truth.compute_strehl_ratio(truth.compute_pupil(get_simulation(whole_panel_lab), xy)) for xy in POSITIONS_XY)
        < 0.5
    )
    assert min(compute_corrected_strehl_ratio(whole_panel_lab, xy) for xy in POSITIONS_XY) > 0.97


def test_distortion_is_compensated(whole_panel_lab):
    simulation = get_simulation(whole_panel_lab)
    assert np.abs(np.column_stack(simulation.lens.remove_distortion(*POSITIONS_XY.T)) - POSITIONS_XY).max() > 0.7
    assert truth.evaluate_spots(simulation, whole_panel_lab.spots(POSITIONS_XY).levels, POSITIONS_XY)[1] < 0.2


def test_zernike_terms_match_the_simulator(whole_panel_lab):
    truth_values = truth.compute_pupil(
        get_simulation(whole_panel_lab), whole_panel_lab.calibration.geometry.readout.roi.centre_xy
    )
    expected, actual = (
        fit_zernike_terms(np.abs(truth_values), np.angle(truth_values)),
        whole_panel_lab.panel.get_calibration_metrics()["zernike_rad"],
    )
    for name in ("defocus", "astigmatism_0", "astigmatism_45", "coma_x", "coma_y", "spherical"):
        assert actual[name] == pytest.approx(expected[name], abs=0.06)


@pytest.mark.parametrize(("name", "sign"), [("flat.npy", 1), ("flat.npy", -1), ("flat.bmp", 1)])
def test_exported_wavefront_restores_an_aberrated_twin_with_either_sign(whole_panel_lab, tmp_path, name, sign):
    whole_panel_lab.panel.export_wavefront(path := tmp_path / name)
    if sign < 0:
        np.save(path, -np.load(path))
    record = whole_panel_lab.panel.get_context().panel_calibration
    aberrated = record.twin.wavefront_rad + compute_zernike_surface({"astigmatism_0": 1.0}, record.twin.shape)
    save_panel_calibration(
        whole_panel_lab.workspace,
        whole_panel_lab.calibration,
        replace(record, twin=replace(record.twin, wavefront_rad=aberrated)),
    )
    assert compute_corrected_strehl_ratio(whole_panel_lab, POSITIONS_XY[0]) < 0.6
    imported = whole_panel_lab.panel.import_wavefront(path)
    assert imported.peak_gain > 1.5 and ("sign inverted" in imported.notes[0]) == (sign < 0)
    assert compute_corrected_strehl_ratio(whole_panel_lab, POSITIONS_XY[0]) > 0.97


def test_worse_wavefront_is_imported_only_offline(whole_panel_lab, tmp_path):
    Image.fromarray(np.zeros((192, 256), np.uint8)).save(path := tmp_path / "zeros.png")
    with pytest.raises(OpticalSignalError, match="not taken"):
        whole_panel_lab.panel.import_wavefront(path)
    assert whole_panel_lab.panel.get_context().panel_calibration.name == "0001"
    assert "not been tried" in whole_panel_lab.panel.import_wavefront(path, offline=True).notes[1]
    Image.fromarray(np.zeros((256, 192), np.uint8)).save(path)
    with pytest.raises(InputError, match="192 rows and 256 columns"):
        whole_panel_lab.panel.import_wavefront(path)


@pytest.mark.parametrize("form", ["phases", "levels and phases", "levels of one turn"])
def test_lookup_table_is_read_in_all_three_formats(whole_panel_lab, tmp_path, form):
    truth_values = get_simulation(whole_panel_lab).panel.response_rad
    levels = np.rint(np.interp(np.arange(256) / 256 * 2 * np.pi, truth_values, np.arange(256)))
    tables = {"phases": truth_values, "levels and phases": np.column_stack([np.arange(256), truth_values])[::5]}
    np.savetxt(tmp_path / "panel.lut", tables.get(form, levels))
    actual = whole_panel_lab.panel.import_lut(tmp_path / "panel.lut", offline=True).twin.phase_rad
    assert np.abs(actual - truth_values)[truth_values < 6.2].max() < 0.04


@pytest.mark.parametrize(
    ("text", "message"),
    [("0\n1\n", "no look-up table"), ("0\n3\n6\n1\n4\n", "one way"), ("0\n300\n600\n900\n", "0 to 255"),
     ("0\n0.3\n0.6\n1\n", "in radians")],
)  # fmt: skip
def test_invalid_lookup_table_is_rejected(whole_panel_lab, tmp_path, text, message):
    (tmp_path / "panel.lut").write_text(text)
    with pytest.raises(InputError, match=message):
        whole_panel_lab.panel.import_lut(tmp_path / "panel.lut", offline=True)


@pytest.mark.parametrize("error_type", [BeamBlockedError, JobCancelledError])
def test_interrupted_calibration_stores_nothing(whole_panel_lab, error_type):
    def inject_fault(progress):
        if progress.values.get("frames") == 3 and error_type is JobCancelledError:
            job.cancel()
        elif progress.values.get("frames") == 3:
            get_simulation(whole_panel_lab).transmission = 0.0

    with pytest.raises(error_type):
        whole_panel_lab.panel.calibrate(job := Job(inject_fault))
    assert (
        whole_panel_lab.panel.get_context().panel_calibration.name == "0001" and whole_panel_lab.session.bench.is_idle
    )


@pytest.mark.parametrize(("shift_px", "transmission", "message"), [(1.5, 1, None), (5, 1, "moved"), (0, 0.5, "fell")])
def test_a_bench_that_changes_during_the_calibration_is_followed_or_rejected(
    whole_panel_lab, monkeypatch, shift_px, transmission, message
):
    simulation, record = get_simulation(whole_panel_lab), whole_panel_lab.panel.get_context().panel_calibration
    shift_xy = np.array([shift_px, 0.0])

    def calibrate_changed_bench(*arguments):
        simulation.pointing_offset_xy, simulation.transmission = shift_xy, transmission
        return replace(record, twin=record.twin.apply_drift(shift_xy))

    monkeypatch.setattr("holo_lab.calibration.whole_panel.procedure.calibrate_whole_panel", calibrate_changed_bench)
    with pytest.raises(OpticalSignalError, match=message) if message else nullcontext():
        whole_panel_lab.panel.calibrate()
    assert len(whole_panel_lab.calibrations()) == (1 if message else 2)
    whole_panel_lab.idle()
    assert truth.evaluate_spots(simulation, whole_panel_lab.spots(POSITIONS_XY).levels, POSITIONS_XY)[1] < 0.3


def test_calibration_has_short_repr_and_plot(whole_panel_lab, tmp_path):
    record = whole_panel_lab.panel.get_context().panel_calibration
    assert len(repr(record)) < 300 and f"frames={record.frames}" in repr(record)
    (figure := record.plot()).savefig(tmp_path / "calibration.png")
    np.testing.assert_array_equal(figure.axes[2].lines[0].get_ydata(), record.twin.phase_rad)
