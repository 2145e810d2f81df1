"""A weak reflection in the beam is measured, judged by the simulator's true light."""

import numpy as np
import pytest

from benchmarks import whole_panel_truth as truth
from holo_lab import Spots
from holo_lab.calibration.whole_panel.linearized_camera import LinearizedCamera
from holo_lab.calibration.whole_panel.speckle import capture_wide_speckle
from holo_lab.drivers.simulated.effects import add_uneven_response
from holo_lab.drivers.simulated.parameters import SimulationOptions
from holo_lab.models.whole_panel.fit.pupil_fringes import fit_beam_fringes
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.traps.refinement import solve_traps
from holo_lab.models.whole_panel.traps.state import TrapState
from tests.support.benches import get_simulation
from tests.support.whole_panel_scenes import create_spot_array


@pytest.mark.parametrize("is_uneven", [False, True])
def test_reflection_that_couples_distant_spots_is_corrected(whole_panel_lab, is_uneven):
    context, simulation = whole_panel_lab.panel.get_context(), get_simulation(whole_panel_lab)
    cycles_xy = np.array([0.093, 0.021])
    y, x = np.indices(simulation.options.panel_shape)
    pitch_xy = simulation.pointing.px_per_cycle @ cycles_xy / 3
    centre_xy = create_spot_array(whole_panel_lab).xy[4]
    spots = Spots.square(4, 3, np.hypot(*pitch_xy), centre_xy, np.degrees(np.arctan2(*pitch_xy[::-1])))
    with whole_panel_lab.open_compensated_bench() as bench:
        simulation.panel.illumination[:] *= 1 + 0.06 * np.exp(2j * np.pi * (cycles_xy[0] * x + cycles_xy[1] * y))
        options = SimulationOptions(seed=1, sensor_shape=simulation.options.sensor_shape, uneven_response=is_uneven)
        simulation.sensor = add_uneven_response(simulation.sensor, options)
        initial = context.panel.twin.apply_drift(bench.drift_xy)
        speckle = capture_wide_speckle(
            LinearizedCamera(bench, context.camera), SlmForwardModel(initial), lambda _: None
        )
    corrected = fit_beam_fringes(speckle, initial, 10, lambda: None)
    spreads = []
    for panel in map(SlmForwardModel, (initial, corrected)):
        traps = TrapState.from_spots(spots, np.ones(len(spots), bool), np.zeros(2))
        solution = solve_traps(panel, traps, 0, lambda: None)[2]
        spreads.append(truth.evaluate_spots(simulation, panel.encode_levels(solution.steps), spots.xy)[0])
    assert spreads[0] > 0.02 and spreads[1] < 0.008
