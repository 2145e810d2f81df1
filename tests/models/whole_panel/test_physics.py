"""The solvers on an ideal bench, compared with closed forms and a direct Fourier sum."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from holo_lab import Spots
from holo_lab.core.errors import InputError
from holo_lab.core.records import Roi
from holo_lab.models.whole_panel.array_backend import ArrayBackend
from holo_lab.models.whole_panel.fields.propagator import FieldPropagator
from holo_lab.models.whole_panel.fit.initial_twin import create_nominal_twin
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.lattice import PanelLattice, compute_pixel_positions
from holo_lab.models.whole_panel.motion.paths import interpolate_spots, match_by_distance
from holo_lab.models.whole_panel.shaping.baselines import solve_by_projection
from holo_lab.models.whole_panel.shaping.propagator import WindowPropagator
from holo_lab.models.whole_panel.shaping.solver import BeamShapingSolver
from holo_lab.models.whole_panel.traps.ghosts import find_brightest_ghost
from holo_lab.models.whole_panel.traps.refinement import solve_traps
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.twin import FieldOfViewModel
from holo_lab.models.whole_panel.zernike import (
    compute_unit_axes,
    compute_zernike_surface,
    evaluate_zernike,
    fit_zernike_terms,
)

SHAPE, PX_PER_CYCLE = (120, 160), 600
TWIN = create_nominal_twin(
    SHAPE,
    8,
    FieldOfViewModel.create_ideal(np.zeros(2), np.zeros(2), PX_PER_CYCLE * np.eye(2), Roi(-300, -300, 600, 600)),
)
PANEL = SlmForwardModel(TWIN, ArrayBackend())
Y, X = compute_pixel_positions(SHAPE[0])[:, None], compute_pixel_positions(SHAPE[1])


def solve_spots(spots, panel=PANEL):
    traps = TrapState.from_spots(spots, np.ones(len(spots), bool), np.zeros(2))
    return solve_traps(panel, traps, 0, lambda: None)[1:]


def compute_phasors(steps):
    return np.exp(2j * np.pi * PANEL.encode_levels(steps) / 256)


def measure_lobe(phasors, xy, radius=6.5):
    """Return the power around `xy` relative to an ideal spot's, and its centroid."""
    offsets = np.linspace(-radius, radius, 41)
    x, y = xy[0] + offsets, xy[1] + offsets[:, None]

    def compute_intensity(field):
        far_field = (
            np.exp(-2j * np.pi * y * Y.T / PX_PER_CYCLE) @ field @ np.exp(-2j * np.pi * np.outer(X, x) / PX_PER_CYCLE)
        )
        return np.abs(far_field) ** 2 * (np.hypot(offsets, offsets[:, None]) <= radius)

    actual = compute_intensity(TWIN.beam * phasors) * (np.sinc(x / PX_PER_CYCLE) * np.sinc(y / PX_PER_CYCLE)) ** 2
    ideal = compute_intensity(TWIN.beam * np.exp(2j * np.pi * (xy[0] * X + xy[1] * Y) / PX_PER_CYCLE))
    return actual.sum() / ideal.sum(), np.array([np.sum(actual * x), np.sum(actual * y)]) / actual.sum()


@given(st.floats(-250, 250), st.floats(30, 250), st.floats(-2, 2))
def test_single_spot_hologram_equals_grating_plus_lens(x, y, z):
    phasors = compute_phasors(solve_spots(Spots.at([(x, y)], z))[1].steps)
    expected = np.exp(2j * np.pi * ((x * X + y * Y) / PX_PER_CYCLE + z * (X**2 + Y**2) / 60**2))
    assert abs(np.mean(phasors * expected.conj())) > 0.999


@pytest.mark.parametrize("charge", [1, -2, 5])
def test_vortex_has_the_requested_charge(charge):
    phasors = compute_phasors(solve_spots(Spots.at([(80, 40)], charge=charge))[1].steps)
    expected = np.exp(2j * np.pi * (80 * X + 40 * Y) / PX_PER_CYCLE + 1j * charge * np.arctan2(Y, X))
    assert abs(np.average(phasors * expected.conj(), weights=TWIN.beam**2)) > 0.98


def test_two_spots_give_a_binary_grating():
    """Each has 4/π² of the power, and the third orders a ninth of that."""
    spots = Spots.at([(-20, 60), (20, 60)])
    solver, solution = solve_spots(spots)
    assert solution.power / TWIN.field.compute_envelope(spots.xy) == pytest.approx(4 / np.pi**2, rel=0.02)
    ghost = find_brightest_ghost(solver, solution, np.full(2, PANEL.psf.radius_px))
    assert (abs(ghost.x), ghost.y) == pytest.approx((60, 60), abs=1)
    assert ghost.strength == pytest.approx(1 / 9, rel=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_weights_and_positions_are_met_despite_side_lobes(seed):
    rng = np.random.default_rng(seed)
    spots = Spots.square(4, 4, 25, rng.uniform(70, 150, 2), 5 * seed)
    spots = replace(spots, weight=rng.uniform(0.6, 1.4, 16))
    solution = solve_spots(spots)[1]
    power, xy = map(
        np.array, zip(*(measure_lobe(compute_phasors(solution.steps), position) for position in spots.xy), strict=True)
    )
    assert np.std(power / spots.weight) < 0.007 * np.mean(power / spots.weight)
    assert solution.power == pytest.approx(power, rel=0.03)
    assert np.abs(xy - spots.xy).max() < 0.15


def test_torch_backend_matches_numpy():
    """The code that a GPU runs, on the CPU."""
    import torch

    spots = Spots.at([(60, 40), (90, 45), (70, 90)], z=[0, 0.5, 0], charge=[0, 0, 1])
    target = np.exp(-np.add.outer(compute_pixel_positions(40) ** 2, compute_pixel_positions(40) ** 2) / 100)
    results = []
    for panel in (PANEL, SlmForwardModel(TWIN, ArrayBackend(torch, "cpu"))):
        solver, solution = solve_spots(spots, panel)
        propagator = WindowPropagator(panel, Roi(60, 60, 40, 40), 0.0)
        grid_target, shaping_solver = propagator.resample_from_window(target), BeamShapingSolver(propagator)
        start, max_scale = shaping_solver.solve_brightest(grid_target)
        shapes = (
            shaping_solver.solve_target(grid_target * max_scale, start, 1.0).steps,
            solve_by_projection(propagator, grid_target, "mraf", 0, lambda: None),
        )
        ghost = find_brightest_ghost(solver, solution, np.full(3, 12.0))
        assert panel.encode_levels(solution.steps).dtype == np.uint8
        results.append([solution.power, np.array(ghost.strength), *map(propagator.predict_intensity, shapes)])
    for numpy_values, torch_values in zip(*results, strict=True):
        assert np.linalg.norm(numpy_values - torch_values) < 0.03 * np.linalg.norm(numpy_values)


@given(st.floats(2, 7), st.floats(-0.3, 0.3))
def test_lattice_interpolates_band_limited_wave_and_downsamples_by_transpose(spacing, cycles):
    lattice = PanelLattice(SHAPE, (spacing, spacing), ArrayBackend())
    points = np.cos(2 * np.pi * cycles / spacing * np.add.outer(lattice.y.positions, lattice.x.positions))
    pixels = np.cos(2 * np.pi * cycles / spacing * (X + Y)).astype(np.float32)
    assert np.abs(lattice.upsample_values(points.astype(np.float32)) - pixels).max() < 0.01
    assert np.sum(lattice.downsample_pixels(pixels) * points) == pytest.approx(np.sum(pixels**2), rel=0.01)


def test_zernike_terms_follow_noll_and_are_recovered_from_wrapped_phase():
    x, y = compute_unit_axes((301, 301))
    inside = x**2 + y**2 <= 1
    terms = np.array([evaluate_zernike(noll, x, y)[inside] for noll in range(1, 29)])
    assert terms @ terms.T / inside.sum() == pytest.approx(np.eye(28), abs=0.02)
    assert evaluate_zernike(7, x, y) == pytest.approx(8**0.5 * (3 * (x**2 + y**2) - 2) * y)
    expected_rad = {"defocus": 4.0, "astigmatism_45": -3.0, "coma_x": 1.0, "spherical": 0.5}
    results = fit_zernike_terms(TWIN.beam, compute_zernike_surface(expected_rad, SHAPE) % (2 * np.pi))
    assert results == pytest.approx(dict.fromkeys(results, 0.0) | expected_rad, abs=0.01)


@pytest.mark.parametrize(
    ("spots", "count", "neighbours"),
    [(Spots.square(4, 3, 10, (50, 60), 20), 12, 17), (Spots.hexagonal(3, 3, 10, (50, 60)), 9, 16),
     (Spots.ring(6, 10, (50, 60)), 6, 6)],
)  # fmt: skip
def test_arrays_have_their_pitch_and_centre(spots, count, neighbours):
    distances = np.linalg.norm(spots.xy - spots.xy[:, None], axis=-1)[np.triu_indices(count, 1)]
    assert distances.min() == pytest.approx(10) and np.isclose(distances, 10).sum() == neighbours
    assert spots.xy.mean(axis=0) == pytest.approx((50, 60))


@pytest.mark.parametrize(
    ("create_spots", "message"),
    [
        (lambda: Spots.at([(1, np.nan)]), "Spot 1.*finite"),
        (lambda: Spots.at([(1, 2), (3, 4)], weight=[1, -1]), "Spot 2.*above 0"),
        (lambda: Spots.at([(1, 2)], charge=0.5), "integer charge"),
        (lambda: Spots.at([(1, 2, 3)]), "pairs"),
        (lambda: Spots.at([]), "pairs"),
        (lambda: Spots.square(10**5, 10**5, 5, (0, 0)), "1 to 20,000"),
        (lambda: Spots.ring(5, 0, (0, 0)), "above 0"),
    ],
)
def test_invalid_spots_are_rejected(create_spots, message):
    with pytest.raises(InputError, match=message):
        create_spots()


@given(st.integers(0, 1000))
def test_matched_paths_keep_minimum_distance(seed):
    """Least-squares matching keeps two traps at least 1/√2 of their end-point distance apart."""
    rng, grid = np.random.default_rng(seed), Spots.square(6, 6, 10, (0, 0))
    start, end = (grid[rng.permutation(36)[:15]] for _ in range(2))
    xy = interpolate_spots(start, match_by_distance(start, end), rng.random()).xy
    assert np.linalg.norm(xy - xy[:, None], axis=-1)[np.triu_indices(15, 1)].min() > 7.07


@pytest.mark.parametrize("fit_amplitude", [False, True])
@pytest.mark.parametrize("component", [0, 1], ids=["phase", "attenuation"])
def test_shape_gradient_matches_finite_differences(fit_amplitude, component):
    rng, propagator = np.random.default_rng(0), WindowPropagator(PANEL, Roi(60, 60, 40, 40), 1.5)
    squared_radius = np.add.outer(compute_pixel_positions(40) ** 2, compute_pixel_positions(40) ** 2)
    target, solver = propagator.resample_from_window(np.exp(-squared_radius / 100)), BeamShapingSolver(propagator)
    state, max_scale = solver.solve_brightest(target)
    objective, point = solver.build_objective(state, target * max_scale, 0.1 * target * max_scale, fit_amplitude)
    point = point + 0.3 * rng.standard_normal(point.shape)
    gradient = objective(point)[1]
    for _ in range(3):
        direction = np.zeros(state.parameters.shape)
        direction[component] = rng.standard_normal(direction.shape[1:])
        step = 0.01 * direction.reshape(point.shape)
        difference = (objective(point + step)[0][0] - objective(point - step)[0][0]) / 2
        assert np.vdot(gradient, step) == pytest.approx(difference, abs=0.01 * np.linalg.norm(gradient * step))


def test_each_point_of_a_window_has_its_own_aberration():
    aberration_rad = np.zeros_like(TWIN.field.aberration_rad)
    aberration_rad[1, 0, 2], aberration_rad[2, 1, 1] = 4, 3
    beam = (TWIN.beam * np.exp(-((X - 20) ** 2 + (Y + 10) ** 2) / 80**2)).astype(np.float32)
    twin = replace(TWIN, beam=beam, field=replace(TWIN.field, aberration_rad=aberration_rad))
    propagator = FieldPropagator(panel := SlmForwardModel(twin, ArrayBackend()), Roi(40, 40, 160, 100), 0.0)
    steps = panel.quantize_phase(propagator.reference_phase + (X**2 / 350 + Y**2 / 450).astype(np.float32))
    (field,), pupil = propagator.compute_plane_fields(steps), beam * compute_phasors(steps)
    sample = (slice(14, -14, 9),) * 2
    expected = []
    for sensor_xy in propagator.grid.compute_sensor_xy()[sample].reshape(-1, 2):
        phase_rad = twin.evaluate_polynomial(twin.field.compute_aberration(sensor_xy), Y[:, 0], X)
        phase_rad -= 2 * np.pi * (sensor_xy[0] * X + sensor_xy[1] * Y) / PX_PER_CYCLE
        expected.append(abs(np.sum(pupil * np.exp(1j * phase_rad))))
    assert np.linalg.norm(np.abs(field / propagator.envelope)[sample].ravel() - expected) < 0.03 * np.linalg.norm(
        expected
    )


def test_spots_repr_gives_count_and_ranges():
    assert repr(Spots.square(100, 50, 2, (99, 49))) == "Spots(count=5000, x=0..198, y=0..98, z=0, weight=1, charge=0)"
