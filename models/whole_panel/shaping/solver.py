"""Beam shaping by L-BFGS on a smooth phase and a smooth attenuation of the beam.

Both are band-limited, so the image has no speckle. The optimiser runs on a lattice, and the per-pixel model corrects
the lattice model between runs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy

from holo_lab.models.numerics.lbfgs import BatchedObjective, minimize_lbfgs_batched
from holo_lab.models.numerics.transforms import ArrayOrTensor, compute_intensity
from holo_lab.models.whole_panel.lattice import PanelLattice
from holo_lab.models.whole_panel.shaping.amplitude_modulation import AmplitudeModulationGrating
from holo_lab.models.whole_panel.shaping.propagator import WindowPropagator
from holo_lab.models.whole_panel.shaping.transforms import FourierTransform, LatticeResampler
from holo_lab.models.whole_panel.shaping.transport import compute_transport_phase

_BRIGHTNESS_MARGIN = 0.9
"""A shape-only target gets this fraction of its maximum brightness, which leaves power for corrections."""
_AMPLITUDE_EPSILON = 0.003
"""Added to the normalised intensity under the square root, to bound its derivative."""
_FOLLOW_BRIGHTNESS, _FOLLOW_STEP_COUNT = 0.9, 16
_PLATEAU_WEIGHT, _MIN_PLATEAU_FRACTION = 5.0, 0.4
"""A target is a flat top if this fraction of its energy is at one level."""
_ORIGIN = 0.1
"""The optimiser's variables are the parameter updates plus this, since it scales its first step by their norm."""


@dataclass(frozen=True)
class ShapingState:
    """An iterate of `BeamShapingSolver`, with its hologram and the linear correction of the lattice model."""

    parameters: np.ndarray
    """(2, rows, columns) on a coarse lattice: the phase in radians, and u of the amplitude factor exp(−u²)."""
    steps: ArrayOrTensor
    response: ArrayOrTensor
    residual_field: ArrayOrTensor
    """The per-pixel far field is `response` × the lattice's far field + `residual_field`."""
    transport_parameters: np.ndarray | float = 0.0
    """For `follow_target`: the parameters that the transport phase alone would have."""


class BeamShapingSolver:
    """A solver for the window of `propagator`. Targets are intensities on `propagator.grid`.

    `check_cancelled` is called at every evaluation of the objective.
    """

    def __init__(self, propagator: WindowPropagator, check_cancelled: Callable[[], None] = lambda: None) -> None:
        self.propagator, self._check_cancelled = propagator, check_cancelled
        panel, shape = propagator.panel, propagator.panel.twin.shape
        self._backend, self._xp = panel.backend, panel.xp
        fine, coarse = (
            PanelLattice(
                shape, PanelLattice.select_spacing(shape, factor * propagator.half_bandwidth_xy), panel.backend
            )
            for factor in (4, 2.2)
        )
        self._parameter_lattice = coarse
        self._beam = fine.downsample_pixels(panel.beam)
        self._resampler = LatticeResampler(coarse, fine, panel.backend)
        self._transform = FourierTransform(propagator.grid, fine.y.positions, fine.x.positions, panel.backend)
        self._iteration_scale = float(np.clip(20_000 / np.prod(fine.shape), 0.5, 1))
        self._grating = AmplitudeModulationGrating(propagator)

    def solve_brightest(self, target: np.ndarray) -> tuple[ShapingState, float]:
        """Return an initial state for `target`, and the largest factor on `target` at which its shape is feasible."""
        target = np.maximum(target, 0)
        initial = self._render_state(self._create_parameters(target))
        scale = self._compute_power_ratio(initial, target)
        state = self._render_state(self._optimize_parameters(initial, target * scale, 60, fit_amplitude=True))
        far_field = self._propagate_parameters(state, state.parameters)[0]
        intensity = self._backend.to_numpy(self.propagator.apply_blur(compute_intensity(far_field)))
        weight = self._compute_weight(target) * target
        return state, _BRIGHTNESS_MARGIN * float(np.sum(weight * intensity) / np.sum(weight * target))

    def follow_target(self, target: np.ndarray, previous: ShapingState | None) -> ShapingState:
        """Return a quick solution for the shape of `target`, which has changed a little since `previous`.

        It starts from the new transport phase, plus what earlier calls have added to the old one if that fits better.
        """
        target = np.maximum(target, 0)
        parameters = self._create_parameters(target)
        state = (
            replace(previous, parameters=parameters, residual_field=0.0) if previous else self._render_state(parameters)
        )
        target = target * (_FOLLOW_BRIGHTNESS * self._compute_power_ratio(state, target))
        if previous:

            def compute_loss(candidate: ShapingState) -> float:
                objective, point = self.build_objective(candidate, target, fit_amplitude=True)
                return float(objective(point)[0][0])

            warm_parameters = parameters + previous.parameters - previous.transport_parameters
            state = min(state, replace(previous, parameters=warm_parameters), key=compute_loss)
        optimized = self._optimize_parameters(state, target, _FOLLOW_STEP_COUNT, fit_amplitude=True)
        return replace(self._render_state(optimized, state), transport_parameters=parameters)

    def predict_intensity(self, state: ShapingState) -> np.ndarray:
        """Return the intensity of a rendered `state` on the window's pixels, without propagating every pixel again."""
        intensity = self.propagator.apply_blur(
            compute_intensity(self._propagate_parameters(state, state.parameters)[0])
        )
        return self.propagator.resample_to_window(self._backend.to_numpy(intensity))

    def solve_target(self, target: np.ndarray, initial: ShapingState, max_scale: float) -> ShapingState:
        """Solve for `target` at its own brightness. `initial` and `max_scale` are from `solve_brightest`."""
        parameters = initial.parameters.copy()
        parameters[1] = np.sqrt(parameters[1] ** 2 + np.log(max(max_scale / _BRIGHTNESS_MARGIN, 1)) / 2)
        state = self._render_state(parameters, initial)
        parameters = self._optimize_parameters(state, np.maximum(target, 0), 40, fit_amplitude=True)
        state = self._render_state(parameters, initial)
        return self.refine_state(target, self._render_state(self._optimize_parameters(state, target, 60), initial))

    def refine_state(self, target: np.ndarray, state: ShapingState, error: np.ndarray | None = None) -> ShapingState:
        """Improve `state` for `target`. `error` is the measured minus the predicted intensity, on the same grid."""
        for step_count in (20, 10):
            state = self._render_state(self._optimize_parameters(state, target, step_count, error), state)
        return state

    def build_objective(
        self, state: ShapingState, target: np.ndarray, error: np.ndarray | None = None, fit_amplitude: bool = False
    ) -> tuple[BatchedObjective, np.ndarray]:
        """Return the weighted least-squares objective with its gradient, and the point (1, n) that stands for `state`.

        With `fit_amplitude` the residual is taken on the square root of the intensity, which avoids phase vortices
        while `state` is far from `target`. `error` is as for `refine_state`.
        """
        xp, to_device, to_numpy, scale = self._xp, self._backend.to_device, self._backend.to_numpy, float(target.max())
        weight = self._compute_weight(target)
        expected = (target if error is None else target - error) / scale
        expected = np.sqrt(expected + _AMPLITUDE_EPSILON) if fit_amplitude else expected
        weight, expected = to_device(weight / np.sum(weight * expected**2)), to_device(expected)
        apply_blur = self.propagator.apply_blur

        def evaluate_objective(variables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            self._check_cancelled()
            far_field, field, attenuation = self._propagate_parameters(state, _apply_update(state, variables))
            intensity = apply_blur(compute_intensity(far_field)) / scale
            predicted = xp.sqrt(abs(intensity) + _AMPLITUDE_EPSILON) if fit_amplitude else intensity
            residual = (predicted - expected) * weight
            intensity_gradient = apply_blur(residual / predicted if fit_amplitude else 2 * residual) * (2 / scale)
            far_gradient = far_field * state.response.conj() * intensity_gradient
            log_gradient = self._transform.apply_adjoint(far_gradient) * field.conj()
            parts = log_gradient.imag * 1, -2 * attenuation * log_gradient.real  # × 1 makes a contiguous copy
            gradient = np.array([to_numpy(self._resampler.apply_adjoint(part)) for part in parts])
            return np.array([float((residual * (predicted - expected)).sum())]), gradient.reshape(1, -1)

        return evaluate_objective, np.full((1, state.parameters.size), _ORIGIN, np.float32)

    def _create_parameters(self, target: np.ndarray) -> np.ndarray:
        """Return the transport phase for `target`, with a slight attenuation."""
        lattice = self._parameter_lattice
        phase = compute_transport_phase(self.propagator.grid, target, lattice.y.positions, lattice.x.positions)
        return np.stack([phase - phase.mean(), np.full_like(phase, 0.1)]).astype(np.float32)

    def _compute_power_ratio(self, state: ShapingState, target: np.ndarray) -> float:
        """Return the power of `state` in the window, over that of `target`."""
        intensity = self._backend.to_numpy(compute_intensity(self._propagate_parameters(state, state.parameters)[0]))
        mask = self.propagator.window_mask
        return float(intensity[mask].sum() / target[mask].sum())

    def _compute_weight(self, target: np.ndarray) -> np.ndarray:
        """Down-weight edges that are sharper than the diffraction limit, which would otherwise cause ringing.

        The plateau of a flat top gets a higher weight, up to a grid cell from its edge.
        """
        smoothed = scipy.ndimage.gaussian_filter(target, 0.9)
        high_pass = target - smoothed - scipy.ndimage.gaussian_filter(target - smoothed, 0.9)
        edge_strength = scipy.ndimage.gaussian_filter(high_pass**2, 1.0) / (0.012 * target.max()) ** 2
        weight = np.where(self.propagator.window_mask, 1, 0.1) * (0.02 + 1 / (1 + edge_strength))
        level = np.median(target[target > 0.5 * target.max()])
        is_level = np.abs(target - level) < 0.05 * level
        if np.sum(np.abs(target - level) < 0.005 * level) * level**2 < _MIN_PLATEAU_FRACTION * np.sum(target**2):
            return weight
        return np.where(
            scipy.ndimage.minimum_filter(is_level, 3) & self.propagator.window_mask, _PLATEAU_WEIGHT, weight
        )

    def _propagate_parameters(
        self, state: ShapingState, parameters: np.ndarray
    ) -> tuple[ArrayOrTensor, ArrayOrTensor, ArrayOrTensor]:
        """Return the far field with the correction of `state`, and the field and u on the fine lattice."""
        xp = self._xp
        phase, attenuation = (self._resampler.apply_forward(self._backend.to_device(part)) for part in parameters)
        amplitude = self._beam * xp.exp(-attenuation * attenuation)
        field = amplitude * xp.cos(phase) + 1j * (amplitude * xp.sin(phase))
        return self._transform.apply_forward(field) * state.response + state.residual_field, field, attenuation

    def _optimize_parameters(
        self,
        state: ShapingState,
        target: np.ndarray,
        step_count: int,
        error: np.ndarray | None = None,
        fit_amplitude: bool = False,
    ) -> np.ndarray:
        objective, initial = self.build_objective(state, target, error, fit_amplitude)
        variables, _ = minimize_lbfgs_batched(objective, initial, max(6, round(step_count * self._iteration_scale)))
        return _apply_update(state, variables).astype(np.float32)

    def _render_state(self, parameters: np.ndarray, previous: ShapingState | None = None) -> ShapingState:
        """Encode `parameters` as a hologram, and match the lattice model to its per-pixel far field.

        The response is that of `previous` if given, since strong attenuation leaves too little signal to fit it.
        """
        propagator, to_device, to_numpy = self.propagator, self._backend.to_device, self._backend.to_numpy
        phase, attenuation = (self._parameter_lattice.upsample_values(to_device(part)) for part in parameters)
        phase = phase + self._grating.compute_phase(attenuation) + propagator.reference_phase
        steps = propagator.panel.quantize_phase(phase)
        pixel_field = to_numpy(propagator.compute_far_field(steps))
        response = previous.response if previous else propagator.amplitude_envelope
        state = ShapingState(parameters=parameters, steps=steps, response=response, residual_field=0.0)
        lattice_field = self._propagate_parameters(state, parameters)[0]
        if previous:
            return replace(state, residual_field=to_device(pixel_field) - lattice_field)
        lattice_field = to_numpy(lattice_field)
        y, x = (axis / axis.max() for axis in np.meshgrid(propagator.grid.y, propagator.grid.x, indexing="ij"))
        basis = np.stack([np.ones_like(x), x, y], axis=-1)
        design = (lattice_field[..., None] * basis).reshape(-1, 3)
        normal = design.conj().T @ design
        ridge = np.diag([0, 1e-3, 1e-3]) * normal[0, 0]
        gain = basis @ np.linalg.solve(normal + ridge, design.conj().T @ pixel_field.ravel())
        residual_field = to_device(pixel_field - gain * lattice_field)
        return replace(state, response=to_device(gain) * response, residual_field=residual_field)


def _apply_update(state: ShapingState, variables: np.ndarray) -> np.ndarray:
    return state.parameters + variables.reshape(state.parameters.shape) - _ORIGIN
