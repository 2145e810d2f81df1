"""The figures and verdicts of spot arrays agree with the simulator's light."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import whole_panel_requests as requests
from benchmarks import whole_panel_truth as truth
from holo_lab import Spots
from holo_lab.core.errors import InputError
from holo_lab.models.devices.usable_field import UsableField
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.traps import refinement
from holo_lab.models.whole_panel.traps.layout import compute_layout, find_merged_spots
from tests.support.benches import get_simulation
from tests.support.whole_panel_scenes import create_spot_array

HOLOGRAM_COUNT = 3


@pytest.mark.parametrize("options", [{"measure": False}, {}, {"feedback": 2}])
def test_reports_agree_with_light_over_random_requests(whole_panel_lab, options):
    """The twin's error is a new draw for each hologram's phases, so each figure is judged by the median of a few."""
    rng, lobe_radius_px = np.random.default_rng(6), truth.compute_lobe_radius_px(get_simulation(whole_panel_lab))
    for kind in requests.REQUEST_KINDS:
        # The seeds leave a margin, since another processor's rounding gives other holograms.
        spots = requests.draw_request(whole_panel_lab, kind, np.random.default_rng(1) if kind == "stacked" else rng)
        spreads, checks = [], []
        for hologram_seed in range(HOLOGRAM_COUNT):
            result = whole_panel_lab.spots(spots, seed=hologram_seed, **options)
            actual = requests.measure_truth(whole_panel_lab, result)
            spreads.append((result.predicted_spread, actual.spread))
            checks.append(requests.check_report(result, actual, lobe_radius_px))
            assert actual.spread / 3 < result.predicted_spread < 3 * actual.spread + 0.002, kind
        predicted, actual_spread = np.median(spreads, axis=0)
        standard_error = actual_spread / np.sqrt(2 * (len(spots) - 1) * HOLOGRAM_COUNT)
        assert requests.is_spread_close(predicted, actual_spread, standard_error), (kind, spreads)
        failure_counts = Counter(name for check in checks for name, is_true in check.items() if not is_true)
        del failure_counts["predicted_spread"]
        assert failure_counts["verdict"] == failure_counts["comment"] == 0, kind
        assert max(failure_counts.values(), default=0) < HOLOGRAM_COUNT / 2, (kind, failure_counts)


def test_close_array_is_uniform_and_predicted_without_frame(whole_panel_lab):
    radius_px = whole_panel_lab.panel.get_context().panel.psf.radius_px
    spots = Spots.square(5, 5, 1.39 * radius_px, create_spot_array(whole_panel_lab).xy[4])
    results = [whole_panel_lab.spots(spots, measure=False, seed=seed) for seed in range(5)]
    spreads = [requests.measure_truth(whole_panel_lab, result).spread for result in results]
    assert all(result.reachable for result in results) and max(spreads) < 0.025
    assert requests.is_spread_close(np.median([result.predicted_spread for result in results]), np.median(spreads))


def test_faint_spot_is_named_without_a_frame_and_measured_with_longer_exposures(whole_panel_lab):
    xy = create_spot_array(whole_panel_lab).xy[0] + np.array([(0, 0), (24, 0), (6, 30)])
    spots = Spots.at(xy, weight=[1, 1000, 1000])
    result = whole_panel_lab.spots(spots, measure=False)
    assert result.notes and all("faint" in note and ": spot 1 at" in note for note in result.notes)
    assert requests.measure_truth(whole_panel_lab, result).spread < 0.08
    result = whole_panel_lab.spots(spots)
    actual, measured = (
        requests.measure_truth(whole_panel_lab, result).relative_power,
        result.measured_power / spots.weight,
    )
    assert result.frames == 4 and measured / measured.mean() == pytest.approx(actual / actual.mean(), abs=0.04)


@pytest.mark.parametrize("max_weight", [4, 10, 100])
def test_feedback_does_not_copy_a_clipped_black_level_into_faint_spots(whole_panel_lab, max_weight):
    whole_panel_lab.panel.check_drift()
    simulation, xy = get_simulation(whole_panel_lab), create_spot_array(whole_panel_lab).xy[[0, 2, 4, 6, 8]]
    simulation.sensor = replace(simulation.sensor, dark=-0.008)
    spots = Spots.at(xy, weight=np.geomspace(1, max_weight, len(xy)))
    initial, corrected = (
        requests.measure_truth(whole_panel_lab, whole_panel_lab.spots(spots, feedback=count)).spread for count in (0, 2)
    )
    assert corrected < initial + 0.002, (initial, corrected)


@pytest.mark.parametrize("feedback", [0, 1])
def test_spot_buried_in_a_side_lobe_gives_no_predicted_spread_and_says_why(whole_panel_lab, feedback):
    radius_px, xy = whole_panel_lab.panel.get_context().panel.psf.radius_px, create_spot_array(whole_panel_lab).xy[4]
    spots = Spots.at(xy + radius_px * np.array([(0, 0), (1.6, 0), (0, 8)]), weight=[1000, 1, 1000])
    result = whole_panel_lab.spots(spots, feedback=feedback)
    assert result.predicted_spread is None and not result.reachable and np.isnan(result.measured_power[1])
    assert any("spread cannot be predicted: spot 2 at" in note for note in result.notes)


def test_position_feedback_does_not_merge_the_spots_of_a_close_array(whole_panel_lab):
    panel = whole_panel_lab.panel.get_context().panel
    spots = Spots.hexagonal(6, 3, 1.31 * panel.psf.radius_px, create_spot_array(whole_panel_lab).xy[4], 20)
    traps = whole_panel_lab.spots(spots, feedback=2).traps
    assert traps.has_feedback and not find_merged_spots(panel.psf, traps.compensated_spots).any()


def test_feedback_cancels_the_irregular_displacement_that_the_twin_predicts(whole_panel_lab, monkeypatch):
    radius_px, xy = whole_panel_lab.panel.get_context().panel.psf.radius_px, create_spot_array(whole_panel_lab).xy[4]
    spots = Spots.square(5, 5, 2.4 * radius_px, xy)
    monkeypatch.setattr(refinement, "_POSITION_TOLERANCE_LOBES", np.inf)
    monkeypatch.setattr(refinement, "_POSITION_TOLERANCE_PX", np.inf)
    before, after = (whole_panel_lab.spots(spots, feedback=count).measured_error_xy.std(axis=0) for count in (0, 1))
    assert after.max() < 0.8 * before.max()


def test_measurement_far_from_prediction_has_comment(whole_panel_lab):
    spots = create_spot_array(whole_panel_lab, 4)
    whole_panel_lab.panel.check_drift()
    get_simulation(whole_panel_lab).sensor.gain_map[:, : int(spots.xy[:, 0].mean())] *= 0.88
    result = whole_panel_lab.spots(spots)
    assert result.measured_spread > 0.05 and "far above" in result.notes[0]


def test_lost_power_has_comment(whole_panel_lab):
    whole_panel_lab.spots(spots := create_spot_array(whole_panel_lab))
    get_simulation(whole_panel_lab).transmission = 0.3
    assert "efficiency is not confirmed" in " ".join(whole_panel_lab.spots(spots).notes)


def test_spot_outside_usable_field_is_named(whole_panel_lab):
    twin, mask = whole_panel_lab.panel.get_context().panel.twin, np.ones((64, 80), bool)
    mask[:, :20] = False
    twin = replace(twin, field=replace(twin.field, usable_field=UsableField.from_mask(mask, 4)))
    layout = compute_layout(SlmForwardModel(twin), Spots.at([(250, 60), (40, 60)]), (256, 320))
    assert layout.is_measurable.tolist() == [True, False]
    assert "usable field" in layout.problems[0] and layout.problems[0].endswith(": spot 2 at (40, 60).")


@pytest.mark.parametrize("weight", [1e300, 1e-300, [1e300, 1]])
def test_extreme_weight_is_rejected(weight):
    with pytest.raises(InputError, match=r"Spot 1, at \(1, 2\), needs a weight of 1e-12 to 1e12"):
        Spots.at([(1, 2), (30, 40)], weight=weight)
