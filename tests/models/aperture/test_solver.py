import numpy as np
import pytest

from holo_lab.app.workspace.calibration_store import BUILTIN_CALIBRATION_DIRECTORY
from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.core.storage import load_record
from holo_lab.models.aperture.inverse_problem import create_weighted_target
from holo_lab.models.aperture.sampling import PatternSampler
from holo_lab.models.aperture.shapes import rasterize_path
from holo_lab.models.aperture.solver import ApertureSolver, Target, WarmStart
from holo_lab.models.numerics.lbfgs import minimize_lbfgs_batched


@pytest.fixture(scope="module")
def solver():
    calibration = load_record(ApertureCalibration, BUILTIN_CALIBRATION_DIRECTORY)
    return ApertureSolver(calibration.twin, calibration.geometry.encoder)


def test_batched_lbfgs_solves_each_problem():
    curvatures, centres = np.linspace(1, 30, 6), np.arange(18.0).reshape(3, 6)
    x, loss = minimize_lbfgs_batched(
        lambda x: ((curvatures * (x - centres) ** 2).sum(axis=1), 2 * curvatures * (x - centres)), np.ones((3, 6)), 80
    )
    np.testing.assert_allclose(x, centres, atol=1e-3)
    assert loss.max() < 1e-5


@pytest.mark.parametrize("shape_only", [False, True])
def test_analytic_gradient_matches_finite_difference(solver, shape_only):
    f, target_f = (PatternSampler.from_element_count(30, 8, seed).sample_pattern(0)[:1] for seed in (1, 2))
    target = create_weighted_target(
        solver.twin.camera, solver.image_grid, solver.predict_image(target_f[0])[None], 1.0, shape_only
    )
    weights = solver.modes.to_weight_stack(solver.modes.to_points(f)).astype(complex)
    gradient = solver.coarse_problem.compute_loss_and_gradient(weights, target)[1]
    forward_loss, backward_loss = (
        solver.coarse_problem.compute_loss_and_gradient(weights + step * gradient, target)[0][0]
        for step in (1e-6, -1e-6)
    )
    assert (forward_loss - backward_loss) / 2e-6 == pytest.approx(np.sum(np.abs(gradient) ** 2), rel=0.02)


def test_solver_recovers_images_that_twin_predicts(solver):
    targets = [
        Target(solver.predict_image(PatternSampler.create_default(8, 5).sample_pattern(index)[0])) for index in range(6)
    ]
    assert (
        np.mean([target.compute_nrmse(solver.predict_image(solver.solve_target(target)[0])) for target in targets])
        < 0.03
    )
    assert np.mean([target.compute_nrmse(solver.predict_image(solver.solve_fast(target))) for target in targets]) < 0.08


def test_hologram_changes_continuously_for_moving_target(solver):
    def compute_phasor(f):
        return np.exp(2j * np.pi * solver.encoder.encode_gray_levels(f)[solver.encoder.aperture.slices] / 200)

    f, overlaps = None, []
    for x in np.arange(30, 45):
        target = Target(sum(rasterize_path([xy], 6.7, 100) for xy in [(x, 30), (70, 40), (45, 72)]), shape_only=True)
        previous, f = f, solver.solve_fast(target, previous=f, seed=int(x))
        if previous is not None:
            overlaps.append(np.mean(compute_phasor(f) * compute_phasor(previous).conj()).real)
        assert target.compute_nrmse(solver.predict_image(f)) < 0.3
    assert np.median(overlaps) > 0.9
    assert min(overlaps) > 0.6


def test_warm_start_with_previous_curvature_is_as_accurate_as_without(solver):
    def create_target(x):
        return Target(sum(rasterize_path([xy], 6.7, 100) for xy in [(x, 30), (70, 40), (45, 72)]), shape_only=True)

    with_history = without_history = WarmStart(solver.solve_fast(create_target(30)))
    errors = []
    for target in map(create_target, [30] * 10 + list(np.arange(30, 42, 0.6))):
        with_history = solver.solve_warm_start(with_history, target)
        without_history = solver.solve_warm_start(WarmStart(without_history.f), target)
        errors.append([target.compute_nrmse(solver.predict_image(item.f)) for item in (with_history, without_history)])
    error_with_history, error_without_history = np.mean(errors, axis=0)
    assert error_with_history < 1.1 * error_without_history

    history = with_history.history
    assert solver.solve_warm_start(with_history, create_target(42)).history is history
    assert solver.solve_warm_start(with_history, create_target(25)).history is not history
