"""Moving traps, sampled while the liquid crystal switches."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import whole_panel_truth as truth
from benchmarks.tweezers_truth import measure_depth_ratios
from holo_lab import Job
from holo_lab.core.errors import InputError, JobCancelledError
from tests.support.benches import get_simulation
from tests.support.whole_panel_scenes import create_spot_array


@pytest.fixture
def start_spots(whole_panel_lab):
    whole_panel_lab.spots(spots := create_spot_array(whole_panel_lab), measure=False)
    whole_panel_lab.panel.wait_until_settled()
    return spots


def measure_max_dip(whole_panel_lab, steps):
    simulation, powers = get_simulation(whole_panel_lab), []
    window = truth.compute_window(
        simulation, np.vstack([whole_panel_lab.panel.traps.requested.xy, steps[-1].traps.requested.xy])
    )
    for step in steps:
        for _ in range(2):
            powers.append(
                truth.integrate_lobes(
                    simulation,
                    simulation.compute_power_fractions(window),
                    whole_panel_lab.panel.traps.requested.xy - window[:2],
                )[0]
            )
            simulation.clock.sleep(1 / 60)
        whole_panel_lab.panel.show(step)
    return 1 - np.min(powers / powers[0])


@pytest.mark.parametrize("displacement_weights", [np.eye(9)[:, :1], np.linspace(0, 1, 9)[:, None]], ids=["one", "all"])
def test_no_trap_dims_along_trajectory(whole_panel_lab, start_spots, displacement_weights):
    end = start_spots.shift_positions(displacement_weights * [-5, -3])
    steps = whole_panel_lab.panel.plan_trajectory(end).precompute_steps(Job())
    assert measure_max_dip(whole_panel_lab, steps) < 0.1
    spread, position_error_px, _ = truth.evaluate_spots(get_simulation(whole_panel_lab), steps[-1].levels, end.xy)
    assert spread < 0.04 and position_error_px < 0.5


def test_path_that_exceeds_max_dip_at_any_speed_is_refused_or_stopped(whole_panel_lab, start_spots):
    panel, end = whole_panel_lab.panel, start_spots.shift_positions(np.eye(9)[:, :1] * [-4, -2])
    holograms, positions = [whole_panel_lab.display.levels], [start_spots.xy]
    with pytest.raises(InputError, match=r"exceeds the max_dip of 4%.*at any speed.*less efficient"):
        panel.move(end, 10, max_dip=0.04)
    assert whole_panel_lab.display.is_showing(holograms[0])
    with pytest.raises(InputError, match="stopped on the way"):
        for step in panel.plan_trajectory(end, 10, max_dip=0.04).iter_steps():
            holograms.append(step.levels)
            positions.append(step.traps.requested.xy)
    ratios = measure_depth_ratios(get_simulation(whole_panel_lab), holograms, np.array(positions), 10, 1)
    assert 1 - ratios.min() == pytest.approx(0.04, abs=0.02)


def test_too_few_steps_dim_traps_and_add_note(whole_panel_lab, start_spots):
    trajectory = whole_panel_lab.panel.plan_trajectory(start_spots.shift_positions(np.array([8, 0])), steps=3)
    assert "dim" in trajectory.notes[0] and measure_max_dip(whole_panel_lab, trajectory.precompute_steps(Job())) > 0.2


@pytest.mark.parametrize("live", [False, True])
def test_trajectory_plays_at_requested_rate(whole_panel_lab, start_spots, live):
    end = start_spots.shift_positions(np.array([1, 0]))
    playback = whole_panel_lab.panel.move(end[np.arange(9)[::-1]], 20, match=True, live=live)
    assert playback.late == () and playback.seconds == pytest.approx((playback.steps - 1) / 20)
    assert whole_panel_lab.panel.traps.requested.xy == pytest.approx(end.xy)


def test_late_step_is_reported_and_delays_later_steps(whole_panel_lab, start_spots):
    def delay_third_step(steps):
        for index, step in enumerate(steps):
            get_simulation(whole_panel_lab).clock.sleep(0.3 if index == 2 else 0)
            yield step

    playback = whole_panel_lab.panel.play_steps(
        delay_third_step(
            whole_panel_lab.panel.plan_trajectory(start_spots.shift_positions(np.array([1, 0])), steps=5).iter_steps()
        ),
        10,
    )
    assert playback.late == (2,) and (playback.worst_late_s, playback.seconds) == pytest.approx((0.2, 0.6))


def test_cancelling_keeps_current_trap_positions(whole_panel_lab, start_spots):
    job = Job(lambda progress: progress.stage == "moving" and progress.done == 3 and job.cancel())
    with pytest.raises(JobCancelledError):
        whole_panel_lab.panel.move(start_spots.shift_positions(np.array([1, 0])), steps=10, job=job)
    assert whole_panel_lab.panel.traps.requested.xy == pytest.approx(start_spots.xy + np.array([0.3, 0]))


@pytest.mark.parametrize("rate_hz", [30, None])
def test_dragged_trap_arrives_and_retouch_keeps_phases(whole_panel_lab, start_spots, rate_hz):
    end, update_count = start_spots.shift_positions(np.eye(9)[:, :1] * [-6, 0]), 1
    while not whole_panel_lab.panel.drag(end, rate_hz):
        update_count += 1
    assert (update_count == 1) == (rate_hz is None)
    initial_amplitudes, result = whole_panel_lab.panel.traps.amplitudes, whole_panel_lab.panel.retouch(feedback=1)
    assert np.abs(np.angle(result.traps.amplitudes / initial_amplitudes)).max() < 1e-3
    spread, position_error_px, _ = truth.evaluate_spots(get_simulation(whole_panel_lab), result.levels, end.xy)
    assert spread < 0.01 and position_error_px < 0.25


def test_single_trap_is_dragged_and_retouched(whole_panel_lab):
    whole_panel_lab.spots([(60, 60)], measure=False)
    assert whole_panel_lab.panel.drag([(70, 65)], None)
    assert whole_panel_lab.panel.retouch(feedback=1).measured_xy[0] == pytest.approx((70, 65), abs=0.3)


def test_invalid_trajectory_is_rejected_and_traps_are_unchanged(whole_panel_lab, start_spots):
    for end, options, message_pattern in (
        (start_spots[np.arange(4)], {}, "9 traps and 4 end positions"),
        (replace(start_spots, charge=start_spots.charge + 1), {}, "charge cannot change"),
        (start_spots.shift_positions(np.array([900, 0])), {}, "within the panel's reach"),
        (start_spots, {"rate_hz": 0}, "rate"),
        (start_spots, {"max_dip": 10}, "max_dip is 10"),
        (start_spots, {"steps": 90_000}, "do not fit in memory"),
    ):
        with pytest.raises(InputError, match=message_pattern):
            whole_panel_lab.panel.move(end, **options)
    assert whole_panel_lab.panel.traps.requested is start_spots


@pytest.mark.parametrize(("shift_px", "step_count", "rate_hz"), [(4, 2, 30), (4, 12, 10), (4, 12, 200), (6, None, 60)])
def test_predicted_dip_includes_switching_and_rate(whole_panel_lab, start_spots, shift_px, step_count, rate_hz):
    panel, initial_levels = whole_panel_lab.panel, whole_panel_lab.display.levels
    trajectory = panel.plan_trajectory(start_spots.shift_positions(np.array([shift_px, 0])), rate_hz, step_count)
    holograms = [initial_levels, *(step.levels for step in trajectory.precompute_steps(Job()))]
    xy = trajectory.compute_positions()[..., :2]
    true_dip = 1 - measure_depth_ratios(get_simulation(whole_panel_lab), holograms, xy, rate_hz).min()
    assert trajectory.predicted_dip == pytest.approx(true_dip, abs=0.03)
    assert step_count or true_dip < 0.1


def test_jump_in_one_step_predicts_loss_of_trap(whole_panel_lab, start_spots):
    playback = whole_panel_lab.panel.move(start_spots.shift_positions(np.array([0, 100])), steps=1)
    assert playback.predicted_dip > 0.9 and "dim" in playback.summary()


def test_playback_predicts_dip_for_its_own_rate_and_steps(whole_panel_lab, start_spots):
    panel, initial_result = whole_panel_lab.panel, whole_panel_lab.display.result
    end = start_spots.shift_positions(np.array([4, 0]))
    steps = panel.plan_trajectory(end, 10, 12).precompute_steps(Job())
    for played_steps, rate_hz in ((steps, 10), (steps, 200), (steps[3::4], 10)):
        panel.show(initial_result)
        equivalent = panel.plan_trajectory(end, rate_hz, len(played_steps))
        equivalent.precompute_steps(Job())
        assert panel.play_steps(played_steps, rate_hz).predicted_dip == pytest.approx(
            equivalent.predicted_dip, abs=0.02
        )


def test_swapping_traps_are_named(whole_panel_lab, start_spots):
    trajectory = whole_panel_lab.panel.plan_trajectory(start_spots[np.array([0, 1, 2, 4, 3, 5, 6, 7, 8])])
    assert "traps 4 and 5 (0.0 px)" in trajectory.notes[0] and trajectory.min_distance_px < 0.01
    assert whole_panel_lab.panel.plan_trajectory(start_spots.shift_positions(np.array([0, 20]))).notes == ()


def test_path_across_zero_order_is_named(whole_panel_lab):
    zero_xy = whole_panel_lab.panel.get_context().panel.twin.field.zero_order_xy
    whole_panel_lab.spots([zero_xy - 40], measure=False)
    assert "Crossing the zero order" in whole_panel_lab.panel.plan_trajectory([zero_xy + 40]).notes[0]


def test_step_count_follows_measured_or_given_dynamics_and_max_dip(whole_panel_lab, start_spots):
    lab, end = whole_panel_lab, start_spots.shift_positions(np.array([10, 0]))
    measured, true_panel = lab.panel.get_context().dynamics, get_simulation(lab).panel
    assert (measured.rise_s, measured.fall_s) == pytest.approx((true_panel.rise_s, true_panel.fall_s), rel=0.15)
    step_count = lab.panel.plan_trajectory(end, 100).step_count
    assert lab.panel.plan_trajectory(end, 100, max_dip=0.05).step_count == pytest.approx(2 * step_count, abs=2)
    lab.close()
    times = f"[slm]\nrise_ms = {3e3 * measured.rise_s}\nfall_ms = {3e3 * measured.fall_s}"
    lab.workspace.bench_file.write_text(lab.workspace.bench_file.read_text().replace("[slm]", times))
    lab.spots(start_spots, measure=False)
    assert lab.panel.plan_trajectory(end, 100).step_count == pytest.approx(3 * step_count, rel=0.05)
