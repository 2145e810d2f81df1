"""Arrays that are stored, restored, edited and inspected, checked against the simulator's light."""

import json
import re

import numpy as np
import pytest
import scipy

from benchmarks import whole_panel_truth as truth
from benchmarks.tweezers_truth import measure_depth_ratios
from holo_lab import Job, Lab, Spots
from holo_lab.core.errors import InputError
from holo_lab.models.whole_panel.photometry import fit_waists
from holo_lab.ui.cli.main import main
from tests.support.benches import get_simulation
from tests.support.whole_panel_scenes import compute_beam_fraction, compute_spot_powers, create_spot_array

SAMPLE_TRANSMISSION = np.array([1.0, 0.8, 1.1, 0.9, 1.2, 1.0, 0.85, 1.15, 0.95])
"""What each trap loses between the camera's plane and the sample."""


def measure_powers(lab, xy=None):
    return compute_spot_powers(lab, lab.display.levels, lab.display.traps.requested.xy if xy is None else xy)


def measure_sample_spread(lab):
    depths = measure_powers(lab) * SAMPLE_TRANSMISSION
    return depths.std() / depths.mean()


def read_note_fraction(result, prefix):
    """Return the percentage that follows `prefix` in the notes, as a fraction. A negligible one has no note."""
    match = re.search(rf"{prefix} ([-+\d.]+)%", " ".join(result.notes))
    return float(match[1]) / 100 if match else 0.0


def create_balanced_array(lab, feedback, out=None):
    lab.spots(create_spot_array(lab), feedback=feedback)
    for _ in range(2):
        result = lab.panel.balance(measure_powers(lab) * SAMPLE_TRANSMISSION, out=out, gain=1)
    assert measure_sample_spread(lab) < 0.005
    return result


@pytest.mark.parametrize("is_named", [False, True])
def test_array_is_restored_whole_after_drift(whole_panel_lab, tmp_path, is_named):
    lab, source = whole_panel_lab, "día 1" if is_named else tmp_path / "array"
    stored = create_balanced_array(lab, 1, tmp_path / "array")
    if is_named:
        lab.panel.save_array(source)
    lab.close()
    lab.spots([(250, 200)], measure=False)
    get_simulation(lab).pointing_offset_xy[:] = 3.3, -2.1
    lab.show(source)
    traps = lab.display.traps
    assert truth.evaluate_spots(get_simulation(lab), lab.display.levels, traps.requested.xy)[1] < 0.3
    assert measure_sample_spread(lab) < 0.01
    np.testing.assert_allclose(np.angle(traps.amplitudes / stored.traps.amplitudes), 0, atol=1e-5)


@pytest.mark.parametrize("method", ["wgs", "gratings"])
def test_array_without_drift_has_its_stored_hologram(whole_panel_lab, tmp_path, method):
    stored = whole_panel_lab.spots(create_spot_array(whole_panel_lab), tmp_path / "array", method=method)
    restored = whole_panel_lab.panel.restore_array(tmp_path / "array", measure_drift=False)
    assert np.array_equal(restored.levels, stored.levels) and restored.reachable and restored.frames == 0


@pytest.mark.parametrize("first_feedback", [0, 2])
def test_feedback_keeps_balance(whole_panel_lab, first_feedback):
    get_simulation(whole_panel_lab).panel.illumination[:] *= 1 + 0.1 * np.cos(np.arange(256) / 8)  # the twin is wrong
    create_balanced_array(whole_panel_lab, first_feedback)
    result = whole_panel_lab.panel.retouch(feedback=2)
    assert measure_sample_spread(whole_panel_lab) < 0.012 and result.measured_spread < 0.015 and result.reachable


def test_feedback_lowers_predicted_spread_until_traps_move(whole_panel_lab, tmp_path):
    panel, spots = whole_panel_lab.panel, create_spot_array(whole_panel_lab)
    panel.spots(spots, tmp_path / "array", feedback=2)
    assert np.isfinite(panel.restore_array(tmp_path / "array").traps.measured_error).all()
    assert np.array_equal(panel.read_spots(tmp_path / "array/000/powers.csv")[0].weight, spots.weight)
    panel.drag(spots.shift_positions(np.array([5.0, 0])), None)
    assert np.isnan(panel.retouch().traps.measured_error).all()


def measure_centre_intensities(lab, xy):
    lab.panel.wait_until_settled()
    simulation = get_simulation(lab)
    window = truth.compute_window(simulation, xy)
    return scipy.ndimage.map_coordinates(simulation.compute_power_fractions(window), (xy - window[:2]).T[::-1])


def test_edit_holds_other_traps(whole_panel_lab):
    lab, panel = whole_panel_lab, whole_panel_lab.panel
    stored = create_balanced_array(lab, 1).traps
    xy, before, held = stored.requested.xy, measure_powers(lab), [1, 2, 3, 5, 6, 7]
    new_xy, dump_xy = xy[2] + (21, 4), xy[8] + (13, 31)

    shared = panel.edit_array(remove=[0, 4], weights={8: 0.5}, add=[new_xy])
    ratio = measure_powers(lab, xy) / before
    assert ratio[held].std() < 0.015 and ratio[8] == pytest.approx(ratio[held].mean() / 2, rel=0.04)
    assert read_note_fraction(shared, "changed by") == pytest.approx(ratio[held].mean() - 1, abs=0.02)
    depths = measure_centre_intensities(lab, xy)
    assert depths[[0, 4]].max() < 0.02 * depths[held].mean() and "Ghosts" not in " ".join(shared.notes)
    np.testing.assert_array_equal(shared.traps.requested.xy, [*xy[[*held, 8]], new_xy])
    np.testing.assert_allclose(np.angle(shared.traps.amplitudes[:6] / stored.amplitudes[held]), 0, atol=1e-5)

    lab.display.show_levels(shared.levels, stored)
    assert "has changed" not in " ".join(panel.edit_array(remove=[0, 4, 8], dump=dump_xy).notes)
    np.testing.assert_allclose(measure_powers(lab, xy[held]), before[held], rtol=0.03)
    assert panel.edit_array(add=[xy[0]], dump=dump_xy).notes == () and len(panel.traps.requested) == 8
    np.testing.assert_allclose(measure_powers(lab, xy[held]), before[held], rtol=0.03)
    assert "could not make up" in panel.edit_array(add=[new_xy, xy[4], xy[8], xy[6] + 20], dump=dump_xy).notes[0]


def test_vacancies_stay_dark_until_the_traps_move(whole_panel_lab):
    lab, panel = whole_panel_lab, whole_panel_lab.panel
    xy = panel.spots(create_spot_array(lab, 4), measure=False).traps.requested.xy
    panel.edit_array(remove=[5])
    panel.edit_array(remove=[9])
    panel.save_array("holes")
    lab.idle()
    panel.restore_array("holes", measure_drift=False)
    panel.balance(np.linspace(0.97, 1.03, 14))
    result = panel.retouch(feedback=1)
    depths = measure_centre_intensities(lab, xy)
    assert depths[[5, 10]].max() < 0.02 * np.median(depths)

    trajectory = panel.plan_trajectory(np.delete(xy, [5, 10], axis=0) + np.array([4, 0]), max_dip=0.2)
    steps = trajectory.precompute_steps(Job())
    holograms, positions = [result.levels, *(step.levels for step in steps)], trajectory.compute_positions()[..., :2]
    ratios = measure_depth_ratios(get_simulation(lab), holograms, positions, trajectory.rate_hz, 2)
    assert trajectory.predicted_dip == pytest.approx(1 - ratios.min(), abs=0.03)
    assert steps[0].traps.vacancies and not steps[-1].traps.vacancies


def test_invalid_requests_leave_traps_and_arrays_unchanged(whole_panel_lab):
    panel = whole_panel_lab.panel
    levels = panel.spots(create_spot_array(whole_panel_lab, 2), measure=False).levels
    panel.save_array("a")
    for call, message in (
        (lambda: panel.save_array("a"), "already"),
        (lambda: panel.save_array("../b"), "cannot name an array"),
        (lambda: panel.restore_array("b"), "This workspace has: a"),
        (lambda: panel.delete_array(".."), "no array"),
        (lambda: panel.edit_array(remove=[4]), "no trap with index 4"),
        (lambda: panel.edit_array(remove=range(4)), "leaves no trap"),
        (lambda: panel.edit_array(weights={1: 0}), "weight above 0"),
        (lambda: panel.edit_array(dump=(1e5, 0)), "dump needs another position"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    assert whole_panel_lab.display.levels is levels and panel.list_arrays() == ["a"]


def test_diagnostics_match_light(whole_panel_lab):
    lab, spots = whole_panel_lab, create_spot_array(whole_panel_lab)
    levels = lab.spots(spots, method="gratings", measure=False).levels
    simulation = get_simulation(lab)
    simulation.pointing_offset_xy[:] = 0.8, -0.5
    diagnostics, light = lab.panel.measure_traps().diagnostics, compute_beam_fraction(lab, levels)
    assert np.array_equal(lab.display.levels, levels)
    powers = measure_powers(lab)
    np.testing.assert_allclose(diagnostics.power, powers / powers.mean(), atol=0.03)
    centres_xy, offsets = spots.xy + diagnostics.error_xy, np.linspace(-6, 6, 241)
    assert truth.integrate_lobes(simulation, light, centres_xy)[1].max() < 0.15
    for (x, y), waist_xy in zip(centres_xy, diagnostics.waist_xy, strict=True):
        cuts = scipy.ndimage.map_coordinates(light, [[y + 0 * offsets, y + offsets], [x + offsets, x + 0 * offsets]])
        true_xy = (cuts > cuts.max() / np.e**2).sum(axis=1) * 0.05 / 2
        np.testing.assert_allclose(np.hypot(waist_xy, 2 * lab.panel.get_context().blur_px), true_xy, rtol=0.1)


def test_waists_of_blurred_gaussians_and_of_no_spot():
    y, x = np.mgrid[:40, :60]
    image = scipy.ndimage.gaussian_filter(np.exp(-2 * ((x - 20.3) / 5) ** 2 - 2 * ((y - 19.6) / 3) ** 2), 1.0)
    waists = fit_waists(image * (x < 40), np.array([(20.3, 19.6), (55, 2)]), 7, blur_px=1.0)
    assert waists[0] == pytest.approx((5, 3), rel=0.01) and np.isnan(waists[1]).all()


def test_array_commands(whole_panel_lab, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Lab, "hold", lambda *_: None)

    def run_cli(command_line):
        status = main([*command_line.split(), "--json", "--workspace", str(whole_panel_lab.workspace.root)])
        output = capsys.readouterr()
        assert status == 0, output.err
        return json.loads(output.out)

    whole_panel_lab.spots(Spots.square(2, 2, 18, (250, 70)), "first", offline=True)
    run_cli("array save first mine")
    assert run_cli("array list")["arrays"] == ["mine"] and run_cli("show mine")["results"][0]["spots"] == 4
    run_cli("array edit mine --remove 1 --weight 0=2 --out second --offline")
    assert run_cli("array refine second --feedback 1 --out second")["results"][0]["measured_spread"] < 0.02
    rows = run_cli("array inspect second --map map.png --out third")["traps"]
    table = np.genfromtxt("third/000/powers.csv", delimiter=",", names=True)
    assert [row["index"] for row in rows] == [0, 1, 2] and table["weight"].tolist() == [2, 1, 1]
    assert table["waist_x"] == pytest.approx([row["waist_x"] for row in rows]) and (tmp_path / "map.png").exists()
    run_cli("array delete mine")
    assert not any((whole_panel_lab.workspace.root / "arrays").iterdir())
