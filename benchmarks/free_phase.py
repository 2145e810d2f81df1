"""The error of an unconstrained phase pattern in the aperture, which is the lower bound for an f-matrix."""

import numpy as np

from holo_lab.models.aperture.inverse_problem import InverseProblem, create_weighted_target
from holo_lab.models.aperture.solver import ApertureSolver
from holo_lab.models.numerics.lbfgs import minimize_lbfgs_batched
from holo_lab.models.numerics.metrics import compute_nrmse

_STEP_COUNT = 250


class FreePhaseSolver:
    """Optimizes the phase of every pupil point. It is scored on the grid that it is solved on, which favours it."""

    def __init__(self, solver: ApertureSolver) -> None:
        self._solver = solver
        self._problem = InverseProblem.from_twin(solver.twin, solver.encoder, solver.modes, solver.image_grid, 4.5)

    def compute_best_nrmse(self, target: np.ndarray, f: np.ndarray) -> float:
        """Return the lowest NRMSE for `target`, starting from the phase of `f`, a noisy copy of it and two lenses."""
        solver, propagator = self._solver, self._problem.propagator
        weighted = create_weighted_target(solver.twin.camera, solver.image_grid, target[None], 1.0, False)
        mode_weights = solver.modes.to_weight_stack(solver.modes.to_points(f[None]))
        phase = np.angle(self._problem.compute_phasor(mode_weights)[0][:, 0])
        lens = 3 * np.add.outer(*(np.linspace(-1, 1, side) ** 2 for side in phase.shape))
        noise = np.random.default_rng(0).normal(0, 0.7, phase.shape)
        initial_phases = np.array([phase, phase + noise, lens, -lens], np.float32)

        def compute_phasors(x: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray((np.cos(x) + 1j * np.sin(x)).reshape(-1, *phase.shape).transpose(1, 0, 2))

        def evaluate_objective(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            phasor = compute_phasors(x)
            field = propagator.compute_far_field(phasor)
            residual = propagator.compute_blurred_intensity(field) - weighted.intensity
            gradient = (propagator.apply_adjoint(field, 2 * weighted.weight * residual) * phasor.conj()).imag
            return (weighted.weight * residual**2).sum(axis=(0, 2)), gradient.transpose(1, 0, 2).reshape(len(x), -1)

        x, loss = minimize_lbfgs_batched(evaluate_objective, initial_phases.reshape(4, -1), _STEP_COUNT)
        field = propagator.compute_far_field(compute_phasors(x[[loss.argmin()]]))
        intensity = solver.image_grid.upsample_values(propagator.compute_blurred_intensity(field)[:, 0])
        return float(compute_nrmse(solver.twin.camera.compute_counts(intensity), target))
