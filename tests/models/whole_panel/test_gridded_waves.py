"""The non-uniform FFT's waves equal their phase polynomials, and its overlaps are their inner products."""

from dataclasses import replace

import numpy as np
import pytest

from holo_lab import Spots
from holo_lab.core.records import Roi
from holo_lab.models.whole_panel.array_backend import ArrayBackend
from holo_lab.models.whole_panel.fit.initial_twin import create_nominal_twin
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.traps.gridded_waves import GriddedWaveBasis
from holo_lab.models.whole_panel.traps.waves import add_tilt
from holo_lab.models.whole_panel.twin import FieldOfViewModel


@pytest.fixture(scope="module")
def panel():
    field = FieldOfViewModel.create_ideal(np.zeros(2), np.zeros(2), 500 * np.eye(2), Roi(-250, -250, 500, 500))
    aberration_rad = field.aberration_rad.copy()
    aberration_rad[1, 1, 1], aberration_rad[6, 2, 1], aberration_rad[7, 0, 2] = 1.5, 0.7, 1.0
    return SlmForwardModel(
        create_nominal_twin((96, 128), 8, replace(field, aberration_rad=aberration_rad)), ArrayBackend()
    )


@pytest.mark.parametrize(("half_width_px", "max_z"), [(60, 0), (240, 0), (100, 0.3)])
def test_waves_and_overlaps_match_closed_form(panel, half_width_px, max_z):
    rng, twin = np.random.default_rng(0), panel.twin
    spots = Spots.at(rng.uniform(-1, 1, (200, 2)) * half_width_px, rng.uniform(-1, 1, 200) * max_z)
    tilt_xy, amplitudes = rng.normal(0, 1e-3, (200, 2)), np.exp(2j * np.pi * rng.random(200))
    basis = GriddedWaveBasis.from_spots(panel, spots, tilt_xy)
    phases = twin.compute_focus_coefficients(spots.xy, spots.z) - basis.reference_coefficients
    y, x = basis.lattice.y.positions, basis.lattice.x.positions
    waves, tilted = (np.exp(1j * twin.evaluate_polynomial(p, y, x)) for p in (phases, add_tilt(twin, phases, tilt_xy)))
    field, modes_y, modes_x = np.tensordot(amplitudes, tilted, 1), np.vander(y / y[-1], 2), np.vander(x / x[-1], 3)
    for actual, expected in (
        (basis.superpose_waves(amplitudes), field),
        (basis.compute_overlaps(field), np.tensordot(waves.conj(), field)),
        (basis.compute_mode_overlaps(field, modes_y, modes_x), modes_y.T @ (waves.conj() * field) @ modes_x),
    ):
        assert np.linalg.norm(actual - expected) < 2e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("options", [{"charge": 1}, {"z": np.linspace(-5, 5, 200)}])
def test_vortices_and_strong_defocus_are_declined(panel, options):
    assert GriddedWaveBasis.from_spots(panel, Spots.at(Spots.square(20, 10, 12, (0, 0)).xy, **options), None) is None
