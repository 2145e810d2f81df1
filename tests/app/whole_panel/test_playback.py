"""Playback on a display with a refresh rate, and by hardware trigger."""

import math

import numpy as np
import pytest

from holo_lab import Job
from holo_lab.core.errors import InputError
from holo_lab.core.settings import SlmSettings
from holo_lab.drivers.correction import wrap_with_correction
from holo_lab.drivers.simulated.devices import SimulatedSlm
from holo_lab.drivers.simulated.parameters import SimulationOptions
from holo_lab.drivers.simulated.state import SimulationState
from tests.support.whole_panel_scenes import create_spot_array


@pytest.fixture
def steps(whole_panel_lab):
    whole_panel_lab.spots(spots := create_spot_array(whole_panel_lab, 2), measure=False)
    return whole_panel_lab.panel.plan_trajectory(spots.shift_positions(np.array([1, 0])), steps=6).precompute_steps(
        Job()
    )


def test_playback_takes_whole_refreshes_and_counts_dropped_frames(whole_panel_lab, steps, monkeypatch):
    slm, refresh_numbers = whole_panel_lab.session.bench.slm, []

    def wait_for_refresh(levels):
        refresh_numbers.append(math.floor(slm.clock.now() * 60) + (3 if len(refresh_numbers) == 3 else 1))
        slm.clock.sleep(refresh_numbers[-1] / 60 - slm.clock.now())

    monkeypatch.setattr(slm, "refresh_hz", 60.0)
    monkeypatch.setattr(slm, "show", wait_for_refresh)
    playback = whole_panel_lab.panel.play_steps(steps, 45)
    assert np.diff(refresh_numbers).tolist() == [2, 2, 4, 2, 2]
    assert (playback.rate_hz, playback.late, playback.dropped_frames) == (30, (3,), 2)


def test_disarming_keeps_triggered_step_unless_replaced(whole_panel_lab, steps):
    slm, panel = whole_panel_lab.session.bench.slm, whole_panel_lab.panel
    with panel.arm_steps(steps) as armed:
        slm.send_trigger()
        slm.send_trigger()
        assert not armed.wait_until_finished(0.1)
    slm.send_trigger()
    assert slm.get_sequence_position() == 2 and panel.traps is steps[1].traps
    with panel.arm_steps(steps[2:]):
        slm.send_trigger()
        whole_panel_lab.idle()
    assert whole_panel_lab.display.is_idle


def test_driver_without_sequence_memory_is_refused(whole_panel_lab, steps, monkeypatch):
    monkeypatch.delattr(SimulatedSlm, "upload_sequence")
    with pytest.raises(InputError, match="cannot store a sequence"):
        whole_panel_lab.panel.arm_steps(steps)


def test_fast_panel_receives_corrected_sequence(tmp_path, monkeypatch):
    simulation, shown = SimulationState(SimulationOptions(panel_shape=(32, 32), fast_panel=True)), []
    monkeypatch.setattr(simulation, "show_levels", shown.append)
    slm = wrap_with_correction(SimulatedSlm(simulation), SlmSettings("simulated", two_pi_level=200), tmp_path)
    slm.upload_sequence([np.full((32, 32), 255, np.uint8)])
    slm.send_trigger()
    assert shown[0].max() == 200 and slm.refresh_hz == 1000 and simulation.panel.fall_s < 0.002
