"""Spots on the simulated bench, checked against its noise-free intensity."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from benchmarks import whole_panel_requests as requests
from benchmarks import whole_panel_truth as truth
from holo_lab import Spots
from holo_lab.core.errors import BeamBlockedError, InputError
from holo_lab.core.records import Roi
from tests.support.benches import get_simulation
from tests.support.whole_panel_scenes import PITCH_PX, compute_beam_fraction, compute_spot_powers, create_spot_array


@pytest.mark.parametrize("centre", [(50.4, 50), (270, 206.7)])
def test_corner_array_is_uniform_and_positioned(whole_panel_lab, centre):
    spots = Spots.square(5, 5, PITCH_PX, centre)
    for feedback, max_spread in ((0, 0.012), (2, 0.007)):
        result = whole_panel_lab.spots(spots, feedback=feedback)
        assert result.reachable and result.notes == () and result.frames == feedback + 1
        assert whole_panel_lab.session.bench.levels is result.levels
        spread, position_error_px, efficiency = truth.evaluate_spots(
            get_simulation(whole_panel_lab), result.levels, spots.xy
        )
        assert spread < max_spread and position_error_px < 0.2
        assert requests.is_spread_close(result.predicted_spread, spread, noise=spread / np.sqrt(2 * len(spots)))
        assert result.measured_spread == pytest.approx(spread, abs=0.01)
        assert result.measured_offset_px == pytest.approx(position_error_px, abs=0.15)
        assert 0.75 < efficiency / result.to_metrics_dict()["efficiency"] < 1


def test_gratings_report_their_large_spread(whole_panel_lab):
    result = whole_panel_lab.spots(spots := create_spot_array(whole_panel_lab, 4), method="gratings")
    spread = truth.evaluate_spots(get_simulation(whole_panel_lab), result.levels, spots.xy)[0]
    assert spread > 0.1 and result.predicted_spread == pytest.approx(spread, rel=0.1)


def test_weights_are_kept(whole_panel_lab):
    spots = replace(create_spot_array(whole_panel_lab), weight=np.linspace(1, 3, 9))
    weighted_powers = (
        compute_spot_powers(whole_panel_lab, whole_panel_lab.spots(spots, feedback=1).levels, spots.xy) / spots.weight
    )
    assert weighted_powers.std() < 0.01 * weighted_powers.mean()


def test_spot_focuses_at_requested_depth(whole_panel_lab):
    spots = Spots.at(create_spot_array(whole_panel_lab).xy[[0, 2, 6, 8]], z=[0.8, 0, 0, 0])
    levels, simulation = whole_panel_lab.spots(spots).levels, get_simulation(whole_panel_lab)

    def measure_peaks():
        intensity = compute_beam_fraction(whole_panel_lab, levels)
        return np.array([intensity[Roi.from_centre(xy, 14, intensity.shape).slices].max() for xy in spots.xy])

    before = measure_peaks()
    y, x = np.ogrid[-95.5:96, -127.5:128]
    simulation.panel.illumination[:] *= np.exp(
        -2j * np.pi * 0.8 * (x**2 + y**2) / 96**2
    )  # move the camera to that depth
    whole_panel_lab.idle()
    compute_beam_fraction(whole_panel_lab, whole_panel_lab.session.bench.levels)
    after = measure_peaks()
    assert before[0] < 0.3 * before[1:].min() and after[1:].max() < 0.3 * after[0]
    assert after[0] == pytest.approx(before[1:].mean(), rel=0.2)


def test_vortex_has_dark_centre(whole_panel_lab):
    x, y = np.rint(create_spot_array(whole_panel_lab).xy[4]).astype(int)
    intensity = compute_beam_fraction(
        whole_panel_lab, whole_panel_lab.spots(Spots.at([(x, y), (x, y + 50)], charge=[3, 0])).levels
    )
    assert intensity[y, x] < 0.1 * intensity[y - 10 : y + 11, x - 10 : x + 11].max()


def test_reported_ghost_matches_simulation(whole_panel_lab):
    spots = create_spot_array(whole_panel_lab)[np.array([3, 4])]
    result = whole_panel_lab.spots(spots)
    *spot_powers, ghost_power = compute_spot_powers(
        whole_panel_lab, result.levels, [*spots.xy, (result.ghost.x, result.ghost.y)]
    )
    assert ghost_power / np.mean(spot_powers) == pytest.approx(result.ghost.strength, rel=0.2)


def test_infeasible_spots_are_reported_and_others_are_created(whole_panel_lab):
    valid_xy, zero_order_xy = (
        create_spot_array(whole_panel_lab, 2).xy,
        whole_panel_lab.panel.get_context().panel.twin.field.zero_order_xy,
    )
    result = whole_panel_lab.spots([*valid_xy, (-20, 100), (5000, 100), zero_order_xy], feedback=1)
    notes = " ".join(result.notes)
    assert not result.reachable and np.isnan(result.predicted_power[5]) and np.isnan(result.measured_power[4:]).all()
    for message_fragment in (
        "not measured: spot 5 at (-20, 100)",
        "omitted: spot 6 at (5000, 100)",
        "which interferes: spot 7",
    ):
        assert message_fragment in notes
    assert truth.evaluate_spots(get_simulation(whole_panel_lab), result.levels, valid_xy)[0] < 0.02


def test_no_reachable_spot_gives_idle_pattern(whole_panel_lab, tmp_path):
    result = whole_panel_lab.spots([(1e5, 0)], tmp_path)
    assert not result.reachable and result.predicted_spread is None and (tmp_path / "000/hologram.png").exists()
    with pytest.raises(InputError, match="no traps"):
        whole_panel_lab.panel.move([(50, 50)])


def test_infeasible_weights_are_reported(whole_panel_lab):
    result = whole_panel_lab.spots(
        replace(create_spot_array(whole_panel_lab), weight=np.array([1e-5, *np.ones(8)])), offline=True
    )
    assert not result.reachable and "weights: spot 1 at" in result.notes[0]


def test_spot_behind_stop_is_reported(whole_panel_lab):
    spots = create_spot_array(whole_panel_lab)
    whole_panel_lab.panel.check_drift()
    get_simulation(whole_panel_lab).sensor.gain_map[Roi.from_centre(spots.xy[2], 16, (256, 320)).slices] = 0
    result = whole_panel_lab.spots(spots)
    assert not result.reachable and "stop: spot 3 at" in result.notes[0] and result.measured_spread > 0.3


def test_drift_is_compensated(whole_panel_lab):
    get_simulation(whole_panel_lab).pointing_offset_xy[:] = 3.3, -2.1
    spots = create_spot_array(whole_panel_lab)
    assert truth.evaluate_spots(get_simulation(whole_panel_lab), whole_panel_lab.spots(spots).levels, spots.xy)[1] < 0.3


def test_blocked_beam_raises(whole_panel_lab):
    whole_panel_lab.spots(create_spot_array(whole_panel_lab))
    get_simulation(whole_panel_lab).transmission = 0.0
    with pytest.raises(BeamBlockedError):
        whole_panel_lab.spots(create_spot_array(whole_panel_lab), feedback=1)


def test_offline_opens_nothing_and_writes_the_exact_levels(whole_panel_lab, tmp_path):
    result = whole_panel_lab.spots(Spots.ring(5, 20, (70, 70)), tmp_path, offline=True)
    assert whole_panel_lab.session.connected_bench is None and result.measured_spread is None and result.frames == 0
    np.testing.assert_array_equal(Image.open(tmp_path / "000/hologram.png"), result.levels)
    assert json.loads((tmp_path / "000/result.json").read_text())["simulated"] is True
    table = np.genfromtxt(tmp_path / "000/powers.csv", delimiter=",", names=True)
    assert table["predicted_share"] == pytest.approx(result.predicted_power)


def test_aperture_only_calibration_gives_spots_and_note(small_lab):
    spots = create_spot_array(small_lab)
    result = small_lab.spots(spots, feedback=3)
    spread, position_error_px, _ = truth.evaluate_spots(get_simulation(small_lab), result.levels, spots.xy)
    assert spread < 0.05 and position_error_px < 1 and "calibrate --whole-panel" in result.notes[-1]


@pytest.mark.parametrize(
    ("options", "message_fragment"),
    [({"method": "best"}, "wgs, gratings"), ({"feedback": -1}, "feedback of 0"),
     ({"feedback": 1, "offline": True}, "cannot run offline")],
)  # fmt: skip
def test_invalid_request_is_rejected_before_devices_open(whole_panel_lab, options, message_fragment):
    with pytest.raises(InputError, match=message_fragment):
        whole_panel_lab.spots([(50, 50)], **options)
    assert whole_panel_lab.session.connected_bench is None
