from dataclasses import replace

import numpy as np

from holo_lab.core.records import Roi
from holo_lab.models.whole_panel.fit.initial_twin import create_nominal_twin
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.refinement import solve_traps
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.twin import FieldOfViewModel


def test_small_beam_puts_spots_within_a_third_of_a_pixel():
    px_per_cycle, (y, x) = 2400, np.ogrid[-512:512, -636:636]
    beam = np.exp(-((x - 100) ** 2 + (y + 60) ** 2) / 120**2).astype(np.float32)
    field = FieldOfViewModel.create_ideal(np.zeros(2), np.zeros(2), px_per_cycle * np.eye(2), Roi(0, 0, 600, 600))
    panel = SlmForwardModel(replace(create_nominal_twin(beam.shape, 8, field), beam=beam))
    traps = TrapState.from_spots(Spots.square(5, 5, 30, (210, 270)), np.ones(25, bool), np.zeros(2))
    levels = panel.encode_levels(solve_traps(panel, traps, 0, lambda: None)[2].steps)
    offsets = np.arange(-10, 11)
    along_y, along_x = (
        np.exp(-2j * np.pi * np.outer(np.add.outer(centre + 30 * np.arange(-2, 3), offsets), axis) / px_per_cycle)
        for centre, axis in ((270, y), (210, x))
    )
    intensity = np.abs(along_y @ (beam * np.exp(2j * np.pi * levels / 256)) @ along_x.T) ** 2
    lobes = intensity.reshape(5, 21, 5, 21).swapaxes(1, 2) * (np.hypot(offsets, offsets[:, None]) <= 10)
    error_px = np.hypot(lobes.sum(axis=2) @ offsets, lobes.sum(axis=3) @ offsets) / lobes.sum(axis=(2, 3))
    assert error_px.max() < 0.3
