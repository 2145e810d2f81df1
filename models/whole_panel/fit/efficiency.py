"""Crosstalk, phase response and angle-dependent diffraction efficiency, from the measured powers of many spots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy

from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.fit.regression import TERM_DEGREES, compute_robust_weights
from holo_lab.models.whole_panel.traps.wgs import SpotSolver
from holo_lab.models.whole_panel.twin import FIELD_DEGREE, WholePanelTwin

_SLM_PRIOR = np.array([0.05, 0.02, 0.05, 0.02, 0.2, 0.1, 0.05, 0.05, 0.03, 0.03])
"""Prior standard deviations: four crosstalk fractions, then the response's slope and five harmonics in radians."""


@dataclass(frozen=True)
class SpotPowerSample:
    """The spot powers in one frame of the hologram `steps`, which `solver` computed."""

    solver: SpotSolver
    steps: ArrayOrTensor
    is_valid: np.ndarray
    """Whether each of the solver's spots was measured."""
    measured_fraction: np.ndarray
    """Each valid spot's fraction of the beam's power."""


def fit_efficiency(
    twin: WholePanelTwin, samples: Sequence[SpotPowerSample], power_noise: float, on_step: Callable[[], None]
) -> WholePanelTwin:
    """Return `twin` with its crosstalk, response and efficiency fitted by Gauss–Newton to the log powers.

    Args:
        twin: The twin of the samples' solvers; only its distortion may differ.
        samples: One per frame.
        power_noise: The laser's relative rms fluctuation between frames.
        on_step: Called at each evaluation of the model.
    """
    cycle = np.clip((twin.phase_rad - twin.phase_rad[-1] / 2) / min(2 * np.pi, twin.phase_rad[-1]) + 0.5, 0, 1)
    response_basis = np.array([cycle - 0.5, *(np.sin(np.pi * order * cycle) for order in range(1, 6))])

    def apply_update(update: np.ndarray) -> WholePanelTwin:
        phase_rad = np.maximum.accumulate(twin.phase_rad + update[4:] @ response_basis)
        phase_rad = phase_rad + 1e-4 * np.linspace(0, 1, len(cycle))
        phase_rad = (phase_rad - phase_rad[0]).astype(np.float32)
        return replace(twin, crosstalk=twin.crosstalk + update[:4].reshape(2, 2), phase_rad=phase_rad)

    def compute_residuals(update: np.ndarray) -> np.ndarray:
        on_step()
        response_model, log_ratios = apply_update(update), []
        for sample in samples:
            solver, panel = sample.solver, sample.solver.panel
            field = panel.compute_field(sample.steps, solver.reference_phase, panel.lobe_weight, response_model)
            log_ratios.append(np.log(sample.measured_fraction / solver.compute_power(field)[sample.is_valid]))
        return np.concatenate(log_ratios)

    is_used = TERM_DEGREES <= FIELD_DEGREE
    sensor_xy = np.concatenate([sample.solver.spots.xy[sample.is_valid] for sample in samples])
    field_terms = twin.field.evaluate_basis(sensor_xy)[:, is_used]
    frame_terms = scipy.linalg.block_diag(*(np.ones((len(sample.measured_fraction), 1)) for sample in samples))
    efficiency_prior = np.array([10, 0.3, 0.2, 0.02, 0.02, 0.005])[TERM_DEGREES[is_used]]
    prior = np.concatenate([_SLM_PRIOR, efficiency_prior, np.full(len(samples), power_noise + 0.003)])
    update = np.zeros(len(_SLM_PRIOR))
    for iteration in range(3):
        residuals = compute_residuals(update)
        if iteration < 2:
            jacobian = np.column_stack(
                [(residuals - compute_residuals(update + step)) / step.sum() for step in np.diag(_SLM_PRIOR / 10)]
            )
        design, observed = np.hstack([jacobian, field_terms, frame_terms]), residuals + jacobian @ update
        weight = np.full(len(residuals), 0.03**-2)
        for _ in range(6):
            normal = design.T * weight @ design + np.diag(prior**-2.0)
            estimate = np.linalg.solve(normal, design.T @ (weight * observed))
            errors = observed - design @ estimate
            weight = compute_robust_weights(errors) / (2 * np.median(np.abs(errors)) + 1e-3) ** 2
        update = estimate[: len(_SLM_PRIOR)]
    log_efficiency = twin.field.log_efficiency.copy()
    log_efficiency[is_used] += estimate[len(_SLM_PRIOR) : -len(samples)]
    log_gain = twin.field.evaluate_basis(twin.field.origin_xy) @ log_efficiency
    log_efficiency[0] -= log_gain
    beam = twin.beam * np.float32(np.exp(log_gain / 2))
    return replace(apply_update(update), beam=beam, field=replace(twin.field, log_efficiency=log_efficiency))
