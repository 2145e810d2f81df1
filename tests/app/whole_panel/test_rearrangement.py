"""Rearrangement, judged by the simulator's light while the liquid crystal switches."""

import json

import numpy as np
import pytest
import scipy
from PIL import Image

from benchmarks import tweezers_truth as truth
from holo_lab import Job, Spots
from holo_lab.core.errors import InputError
from holo_lab.core.records import Roi
from holo_lab.models.whole_panel.motion.step_size import DipLimit
from holo_lab.ui.cli.main import main
from tests.support.benches import get_simulation
from tests.support.fluorescence import simulate_fluorescence
from tests.support.whole_panel_scenes import create_spot_array

OCCUPANCY = np.array([1, 0, 1, 0, 0, 0, 1, 1, 1, 0, 0, 0, 0, 1, 0, 1])
PITCH_PX = 14


@pytest.fixture
def centre_xy(whole_panel_lab):
    return create_spot_array(whole_panel_lab).xy.mean(axis=0)


@pytest.fixture
def array(whole_panel_lab, centre_xy):
    return whole_panel_lab.spots(Spots.square(4, 4, PITCH_PX, centre_xy), measure=False)


def measure_rearrangement(lab, array, occupancy, target, **options):
    """Rearrange live, then replay the holograms. Returns the result and the true depth ratios."""
    holograms = [array.levels]
    job = Job(lambda progress: progress.done and holograms.append(lab.display.levels))
    result = lab.rearrange(array, occupancy, target, job=job, **options)
    holograms.append(lab.display.levels)
    assert len(holograms) == result.steps + 1
    return result, truth.measure_depth_ratios(get_simulation(lab), holograms, result.trajectory, result.rate_hz, 2)


def test_rise_includes_the_delays_of_a_slow_computer(whole_panel_lab, array, centre_xy):
    lab, holograms, achieved_hz = whole_panel_lab, [], 20

    def delay_step(progress):
        holograms.append(lab.display.levels)
        lab.session.bench.clock.sleep(1 / achieved_hz)

    target, dump_xy = Spots.square(2, 4, PITCH_PX, centre_xy), centre_xy + np.array([0, 60])
    result = lab.rearrange(array, OCCUPANCY, target, dump=dump_xy, job=Job(delay_step))
    holograms.append(lab.display.levels)
    rise = truth.measure_depth_ratios(get_simulation(lab), holograms, result.trajectory, achieved_hz, 1).max() - 1
    assert result.playback.late and 1 / 1.5 < result.predicted_rise / rise < 1.5
    assert any("late step" in note for note in result.notes)


def compute_min_distance(points):
    return min(scipy.spatial.distance.pdist(positions).min() for positions in points)


@pytest.mark.parametrize(("max_dip", "has_dump"), [(0.1, True), (0.2, False)])
def test_atoms_reach_sites_within_max_dip(whole_panel_lab, array, centre_xy, max_dip, has_dump):
    simulation, target = get_simulation(whole_panel_lab), Spots.square(3, 2, PITCH_PX, centre_xy - (7, 0))
    dump_xy = centre_xy + np.array([0, 60]) if has_dump else None
    result, ratios = measure_rearrangement(whole_panel_lab, array, OCCUPANCY, target, max_dip=max_dip, dump=dump_xy)
    assert np.abs(ratios - 1).max() < max_dip and result.predicted_dip == pytest.approx(1 - ratios.min(), abs=0.03)
    assert OCCUPANCY[result.atom_indices].all() and sorted(result.site_indices) == list(range(6))
    np.testing.assert_allclose(result.trajectory[0], array.traps.requested.xy[result.atom_indices])
    np.testing.assert_allclose(result.trajectory[-1], target.xy[result.site_indices])
    assert compute_min_distance(result.trajectory) == pytest.approx(result.min_distance_px, rel=0.03)
    assert result.min_distance_px > 3 * truth.compute_waist_px(simulation) and result.notes == ()
    speed = np.linalg.norm(np.diff(result.trajectory, axis=0), axis=2).max(axis=1) * result.rate_hz
    assert speed.max() == pytest.approx(result.peak_speed_px_s) and speed[-1] < 0.1 * speed.max()

    image = simulation.compute_power_fractions(Roi.from_shape(simulation.options.sensor_shape))
    depth, (y, x) = scipy.ndimage.map_coordinates(image, target.xy.T[::-1]).mean(), np.indices(image.shape)
    for spot_x, spot_y in (*target.xy, simulation.pointing.zero_order_xy):
        image[np.hypot(x - spot_x, y - spot_y) < (8 if spot_y in target.xy[:, 1] else 25)] = 0
    if has_dump:
        assert (result.spare_light.x, result.spare_light.y) == pytest.approx(dump_xy, abs=1)
        assert result.spare_light.strength == pytest.approx(image.max() / depth, rel=0.2)
    else:
        assert image.max() < depth and result.spare_light.strength < 1


def test_live_steps_slow_down_where_the_estimate_is_too_low(whole_panel_lab, array, centre_xy, monkeypatch):
    estimate = DipLimit.compute_step_count
    monkeypatch.setattr(DipLimit, "compute_step_count", lambda *arguments: estimate(*arguments) / 4)
    target, options = Spots.square(3, 2, PITCH_PX, centre_xy - (7, 0)), {"dump": centre_xy + np.array([0, 60])}
    planned_count = whole_panel_lab.panel.plan_rearrangement(array, OCCUPANCY, target, **options).step_count
    result, ratios = measure_rearrangement(whole_panel_lab, array, OCCUPANCY, target, **options)
    assert result.steps > 1.3 * planned_count and max(result.predicted_dip, result.predicted_rise) <= 0.1
    assert 1 - ratios.min() == pytest.approx(result.predicted_dip, abs=0.03)
    np.testing.assert_allclose(result.trajectory[-1], target.xy[result.site_indices])


def test_dense_array_gets_detours_and_too_few_atoms_fill_innermost_sites(whole_panel_lab, centre_xy):
    waist_px = truth.compute_waist_px(get_simulation(whole_panel_lab))
    array = whole_panel_lab.spots(spots := Spots.square(5, 5, 3.6 * waist_px, centre_xy), measure=False)
    occupancy = np.isin(np.arange(25), [0, 1, 2, 3, 5, 6, 7, 10, 15])
    result = whole_panel_lab.rearrange(array, occupancy, spots, max_dip=0.3, offline=True)
    assert sorted(result.site_indices) == [6, 7, 8, 11, 12, 13, 16, 17, 18] and "9 atoms for 25" in result.notes[0]
    straight = np.linspace(result.trajectory[0], result.trajectory[-1], 50)
    assert compute_min_distance(straight) < 3 * waist_px < compute_min_distance(result.trajectory)


def test_it_ends_on_phases_and_weights_of_array_in_3d(whole_panel_lab, array, centre_xy):
    sites = Spots.at(Spots.square(2, 2, 20, centre_xy).xy, z=[0, 0.6, -0.6, 0], weight=[1, 1, 1, 1.3])
    target = whole_panel_lab.spots(sites, offline=True)
    result = whole_panel_lab.rearrange(array, OCCUPANCY, target, max_dip=0.2)
    traps, order = whole_panel_lab.panel.traps, result.site_indices
    assert np.abs(np.angle(traps.amplitudes[:4] / target.traps.amplitudes[order])).max() < 1e-3
    assert result.trajectory_z[-1] == pytest.approx(sites.z[order]) and result.predicted_dip < 0.2
    power = whole_panel_lab.panel.retouch().predicted_power[:4]
    assert power / sites.weight[order] == pytest.approx(array.predicted_power.mean() / sites.weight.mean(), rel=0.15)


def test_command_writes_steps_and_trajectory_which_a_later_move_removes(whole_panel_lab, array, tmp_path, capsys):
    lab, out, sites_xy = whole_panel_lab, tmp_path / "out", array.traps.requested.xy
    lab.save(array, tmp_path / "array")
    lab.close()
    frames, loadings = simulate_fluorescence(sites_xy, 60)
    np.save(tmp_path / "frames.npy", frames)
    Image.fromarray(frames[0]).save(tmp_path / "frame.tif")
    np.savetxt(target := tmp_path / "target.csv", sites_xy[[5, 6]], delimiter=",", header="x,y", comments="")

    def run_command(*arguments):
        assert main([*map(str, arguments), "--workspace", str(lab.workspace.root), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    run_command("fit-detector", tmp_path / "array", tmp_path / "frames.npy", "--angle", 0, "--out", tmp_path / "d.zip")
    options = "--occupancy", tmp_path / "frame.tif", "--detector", tmp_path / "d.zip", "--target", target
    values = run_command("rearrange", tmp_path / "array", *options, "--out", out, "--max-dip", 0.4, "--offline")
    assert values["seconds"] == pytest.approx(values["steps"] / 60) and values["predicted_dip"] < 0.4
    assert loadings[0, values["atom_indices"]].all() and values["min_distance_px"] > 9
    assert np.load(out / "trajectory.npy").shape == (values["steps"] + 1, 2, 2)
    assert len(list(out.glob("*/hologram.png"))) == values["steps"] + 1
    np.testing.assert_array_equal(Image.open(out / "000" / "hologram.png"), array.levels)
    run_command("move", target, target, "--out", out, "--offline", "--max-dip", 0.2)
    assert sorted(path.name for path in out.iterdir()) == ["000", "001"]


def test_invalid_request_leaves_traps_unchanged(whole_panel_lab, array, centre_xy):
    for occupancy, options, message_pattern in (
        (OCCUPANCY[:9], {}, "16 traps, and the occupancy 9"),
        (OCCUPANCY * 2, {}, "Value 1 of the occupancy is 2"),
        (OCCUPANCY * 0, {}, "no atom"),
        (OCCUPANCY, {"dump": centre_xy}, "would capture"),
        (OCCUPANCY, {"dump": (5000, 0)}, "beyond the panel's reach"),
        (OCCUPANCY, {"max_dip": 0}, "max_dip"),
    ):
        with pytest.raises(InputError, match=message_pattern):
            whole_panel_lab.rearrange(None, occupancy, [centre_xy], **options)
    with pytest.raises(InputError, match="array is of type ndarray"):
        whole_panel_lab.rearrange(array.traps.requested.xy, OCCUPANCY, [centre_xy])
    assert whole_panel_lab.display.is_showing(array.levels)
