"""The mover on an ideal bench: each backend and each basis gives the same motion."""

from dataclasses import replace

import numpy as np
import pytest
import scipy
import torch

from holo_lab.core.records import Roi
from holo_lab.models.devices.slm_dynamics import SlmDynamics
from holo_lab.models.whole_panel.array_backend import ArrayBackend
from holo_lab.models.whole_panel.fit.initial_twin import create_nominal_twin
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.motion.mover import TrapMover
from holo_lab.models.whole_panel.motion.moving_waves import MovingWaves
from holo_lab.models.whole_panel.motion.paths import assign_by_distance
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.waves import SpotWaveBasis
from holo_lab.models.whole_panel.twin import FieldOfViewModel

FIELD = FieldOfViewModel.create_ideal(np.zeros(2), np.zeros(2), 600 * np.eye(2), Roi(-300, -300, 600, 600))
TWIN = create_nominal_twin((200, 240), 8, FIELD)


def test_many_waves_with_a_vortex_match_the_direct_sum():
    panel, rng = SlmForwardModel(TWIN, ArrayBackend()), np.random.default_rng(0)
    spots = Spots.at(rng.uniform(20, 120, (221, 2)), charge=[0] * 220 + [5])
    direct, amplitudes = SpotWaveBasis(panel, spots, None), np.exp(7j * rng.random(221))
    waves = MovingWaves(direct.frame, TWIN.compute_focus_coefficients(spots.xy), spots.charge)
    expected = direct.superpose_waves(amplitudes) * direct.weight
    assert np.linalg.norm(waves.superpose_waves(amplitudes) * direct.weight - expected) < 0.005 * np.linalg.norm(
        expected
    )
    assert waves.compute_overlaps(expected) == pytest.approx(direct.compute_overlaps(expected), abs=0.01)


@pytest.mark.parametrize("atom_count", [225, 260])
def test_large_assignment_has_the_least_squared_distance(atom_count):
    atoms = Spots.square(22, 22, 10, (0, 0))[np.random.default_rng(0).permutation(484)[:atom_count]]
    sites = Spots.square(15, 15, 10, (12, 0))
    cost = scipy.spatial.distance.cdist(atoms.xy, sites.xy, "sqeuclidean")
    atom_indices, site_indices = assign_by_distance(atoms, sites)
    assert (np.diff(atom_indices) > 0).all() and sorted(site_indices) == list(range(225))
    assert cost[atom_indices, site_indices].sum() == pytest.approx(
        cost[scipy.optimize.linear_sum_assignment(cost)].sum()
    )


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_torch_predicts_the_same_dips_as_the_cpu_kernels(device):
    spots, rng, dips = Spots.square(3, 3, 14, (80, 50)), np.random.default_rng(1), []
    traps = TrapState.from_spots(spots, np.ones(9, bool), np.zeros(2)).with_amplitudes(np.exp(7j * rng.random(9)))
    for backend in (ArrayBackend(), ArrayBackend(torch, device)):
        mover = TrapMover(SlmForwardModel(TWIN, backend), SlmDynamics(0.01, 0.02), traps)
        setpoints = (
            replace(traps, requested=spots.shift_positions(np.array([0.3 * index, 0]))) for index in range(1, 5)
        )
        dips.append([mover.step_to(setpoint, 0.015).dip for setpoint in setpoints])
    assert dips[1] == pytest.approx(dips[0], abs=0.003) and dips[0][-1] > 0.03
