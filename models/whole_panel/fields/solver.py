"""The brightest hologram for a complex field, at a required fidelity.

With amplitude modulation, the SLM can make any smooth pupil field whose modulus is at most the beam's. Least squares
under that bound is a convex problem, which accelerated projected gradient descent solves on a lattice. A bisection
finds the largest scale of the target that keeps the fidelity, and the per-pixel model corrects the lattice model.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.numerics.transforms import ArrayOrTensor, compute_intensity
from holo_lab.models.whole_panel.fields.modulation import DumpWaveModulator
from holo_lab.models.whole_panel.fields.propagator import FieldPropagator, compute_fidelity
from holo_lab.models.whole_panel.lattice import PanelLattice
from holo_lab.models.whole_panel.shaping.pixel_correction import correct_pixels

_GUARD_WEIGHT = 0.05
"""Of the light just outside the window, which a small position error would move into it."""
_MAX_SMALL_GRID_SIZE = 10_000
_RENDER_COUNT = 3
_RENDER_TOLERANCE = 1.25
"""The factor by which a hologram may exceed the requested error without a correction of its pixels."""
_PIXEL_STEP_COUNT = 20
_ABERRATION_DEGREE, _ABERRATION_RIDGE = 4, 1e-3


@dataclass(frozen=True, kw_only=True)
class FieldState:
    """An iterate of `FieldSolver`. Fields have the shape (planes, rows, columns) on the propagator's grid."""

    pupil: np.ndarray
    """The complex field on the lattice."""
    scale: float
    """The factor on the target."""
    max_error: float
    """The value of 1 − fidelity that the solver aims for."""
    residual: np.ndarray | float = 0.0
    """The per-pixel model's fields minus the lattice model's."""
    model_error: np.ndarray | float = 0.0
    """The measured fields minus the per-pixel model's, which the solver has compensated."""
    aberration_rad: np.ndarray | float = 0.0
    """The measured phase error of the twin on the lattice, which the hologram and `fields` include."""
    steps: ArrayOrTensor = None
    fields: ArrayOrTensor = None
    """The per-pixel model's fields of the hologram `steps`."""


def create_pupil_lattice(propagator: FieldPropagator, extra_cycles: float = 0.0) -> tuple[PanelLattice, np.ndarray]:
    """Return a lattice for the window's bandwidth plus `extra_cycles`, and the beam's sum around each point."""
    panel, shape = propagator.panel, propagator.panel.twin.shape
    oversampling = 6 if propagator.window_mask.size < _MAX_SMALL_GRID_SIZE else 4
    spacing_yx = PanelLattice.select_spacing(shape, oversampling * propagator.half_bandwidth_xy + extra_cycles)
    lattice = PanelLattice(shape, spacing_yx, panel.backend)
    return lattice, panel.backend.to_numpy(lattice.downsample_pixels(panel.beam))


class FieldSolver:
    """A solver for `targets` (planes, rows, columns) on the grid of `propagator`, at the depths `depths_waves`.

    Complex targets are fields. Real ones are amplitudes, whose phase is free. `check_cancelled` is called at every
    iteration.
    """

    def __init__(
        self,
        propagator: FieldPropagator,
        targets: np.ndarray,
        depths_waves: tuple[float, ...] = (0.0,),
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        self.propagator, self._depths_waves, self._check_cancelled = propagator, depths_waves, check_cancelled
        twin, mask = propagator.panel.twin, propagator.window_mask
        lens_cycles = max(map(abs, depths_waves)) * max(twin.shape) / twin.radius_px**2
        self.lattice, beam = create_pupil_lattice(propagator, 2 * lens_cycles)
        y_px, x_px = self.lattice.y.positions, self.lattice.x.positions
        inside = [np.flatnonzero(np.abs(axis) < size / 2) for axis, size in zip((y_px, x_px), twin.shape, strict=True)]
        # Points outside the panel are not variables, and repeat the nearest point inside.
        self._padding = [(i[0], size - 1 - i[-1]) for i, size in zip(inside, self.lattice.shape, strict=True)]
        self._max_modulus = np.maximum(beam[np.ix_(*inside)], 1e-6 * beam.max())
        self.positions_yx = y_px[inside[0]], x_px[inside[1]]
        self._transforms = [propagator.create_plane_transform(*self.positions_yx, z) for z in depths_waves]
        self.modulator = DumpWaveModulator(propagator)
        self._response = propagator.envelope * np.complex64(self.modulator.carrier_transmission)
        self.carrier_efficiency = min(float(compute_intensity(self._response).mean()), 1.0)
        """The fraction of the beam that a plain grating sends into the window."""
        self._weight = np.where(scipy.ndimage.binary_dilation(mask, np.ones((3, 3))), 1, _GUARD_WEIGHT)
        grid, spacing_area = propagator.grid, self.lattice.y.spacing_px * self.lattice.x.spacing_px
        cell_area = (grid.y[1] - grid.y[0]) * (grid.x[1] - grid.x[0]) * spacing_area
        step_size = cell_area / len(depths_waves) / compute_intensity(self._response).max()
        self._gradient_factor = (step_size * self._weight * self._response.conj()).astype(np.complex64)
        full_power = np.sum(self._max_modulus.astype(float) ** 2) / cell_area * compute_intensity(self._response).mean()
        targets = targets * np.sqrt(full_power / np.sum(np.abs(targets[:, mask]) ** 2, dtype=float))
        self._targets = targets.astype(np.complex64 if np.iscomplexobj(targets) else np.float32)
        self._step_count = 25 if mask.size < _MAX_SMALL_GRID_SIZE else 10

    def solve_field(self, fidelity: float, initial_pupil: np.ndarray | None = None) -> FieldState:
        """Return the brightest state with this `fidelity`, or with nearly the highest one if that is lower.

        `initial_pupil`, on `positions_yx`, is a multiple of the beam. Targets with a free phase need it.
        """
        pupil = self._max_modulus * (0j if initial_pupil is None else initial_pupil)
        low, high = 0.02, 1.5
        if initial_pupil is not None:
            low = 0.25
        state = FieldState(pupil=(pupil * low).astype(np.complex64), scale=low, max_error=1 - fidelity)
        state = self._run_descent(state, low, 0.0, 2 * self._step_count)
        min_error = self._compute_error(self._propagate_pupil(state.pupil))
        state = replace(state, max_error=max(state.max_error, 1.2 * min_error + state.max_error / 2))
        return self.refine_state(self._render_state(self._search_scale(state, low, high, 7, 0.0)))

    def refine_state(self, state: FieldState, model_error: np.ndarray | float = 0.0) -> FieldState:
        """Improve `state`. `model_error` is the measured minus the predicted fields."""
        for index in range(_RENDER_COUNT):
            offset = state.residual + model_error
            if index == 0:
                state = self._search_scale(state, 0.85 * state.scale, 1.05 * state.scale, 4, offset)
            else:
                state = self._run_descent(state, state.scale, offset, self._step_count // 2)
            state = self._render_state(state)
        return self._cancel_stray_light(replace(state, model_error=model_error))

    def correct_state(self, state: FieldState, measured: np.ndarray) -> FieldState:
        """Improve `state` from its `measured` fields.

        A smooth phase error of the pupil is fitted first. Unlike the additive remainder, it holds for any hologram.
        """
        (centre_xy, width_xy), mask = self.propagator.panel.twin.beam_moments, self.propagator.window_mask
        y, x = ((axis - centre_xy[i]) / (2 * width_xy[i]) for axis, i in zip(self.positions_yx, (1, 0), strict=True))
        degrees = [(i, j) for i in range(_ABERRATION_DEGREE + 1) for j in range(_ABERRATION_DEGREE + 1 - i)]
        terms = np.array([np.outer(y.clip(-2, 2) ** i, x.clip(-2, 2) ** j) for i, j in degrees], np.float32)
        values, ridge = np.zeros(len(terms)), _ABERRATION_RIDGE * np.sum(compute_intensity(measured[:, mask]))
        pupil, error = state.pupil, measured - state.fields
        for _ in range(3):
            jacobian = np.array([self._propagate_pupil(1j * term * pupil)[:, mask].ravel() for term in terms])
            normal = (jacobian.conj() @ jacobian.T).real + ridge * np.eye(len(terms))
            values += np.linalg.solve(normal, (jacobian.conj() @ error[:, mask].ravel()).real - ridge * values)
            phase_rad = np.tensordot(values, terms, 1)
            pupil = state.pupil * compute_phasor(phase_rad)
            error = measured - state.residual - self._propagate_pupil(pupil)
        return self.refine_state(replace(state, aberration_rad=state.aberration_rad + phase_rad), error)

    def compute_power_fractions(self, state: FieldState, efficiency: float) -> dict[str, float]:
        """Return where the beam's power goes, given the `efficiency` of the window. The fractions sum to 1."""
        transmitted = float(np.sum(compute_intensity(state.pupil)) / np.sum(self._max_modulus**2))
        fractions = {
            "window": efficiency,
            "surroundings": max(transmitted * self.carrier_efficiency - efficiency, 0.0),
            "dump": (1 - transmitted) * self.carrier_efficiency,
        }
        return fractions | {"other": max(1 - sum(fractions.values()), 0.0)}

    def _propagate_pupil(self, pupil: np.ndarray) -> np.ndarray:
        return np.array([transform.apply_forward(pupil) for transform in self._transforms]) * self._response

    def _compute_error(self, fields: np.ndarray) -> float:
        mask = self.propagator.window_mask
        fields = fields if np.iscomplexobj(self._targets) else np.abs(fields)
        return 1 - compute_fidelity(fields[:, mask], self._targets[:, mask])

    def _search_scale(
        self, state: FieldState, low: float, high: float, step_count: int, offset: np.ndarray | float
    ) -> FieldState:
        """Bisect the scale between `low` and `high`. `offset` is added to the lattice model's fields."""
        best = None
        for _ in range(step_count):
            state = self._run_descent(state, float(np.sqrt(low * high)), offset, self._step_count)
            if self._compute_error(self._propagate_pupil(state.pupil) + offset) <= state.max_error:
                best, low = state, state.scale
            else:
                high = state.scale
        return best or state

    def _run_descent(self, state: FieldState, scale: float, offset: np.ndarray | float, step_count: int) -> FieldState:
        """Take `step_count` steps of FISTA (Beck and Teboulle 2009) towards `scale` times the targets."""
        targets, is_phase_free = self._targets * np.float32(scale), not np.iscomplexobj(self._targets)
        previous = extrapolated = state.pupil * np.float32(scale / state.scale)
        for index in range(step_count):
            self._check_cancelled()
            fields = self._propagate_pupil(extrapolated) + offset
            error = fields * (1 - targets / (np.abs(fields) + 1e-20)) if is_phase_free else fields - targets
            pupil = extrapolated
            for transform, gradient in zip(self._transforms, error * self._gradient_factor, strict=True):
                pupil = pupil - transform.apply_adjoint(gradient)
            pupil *= self._max_modulus / np.maximum(np.abs(pupil), self._max_modulus)
            previous, extrapolated = pupil, pupil + np.float32(index / (index + 3)) * (pupil - previous)
        return replace(state, pupil=previous, scale=scale)

    def _cancel_stray_light(self, state: FieldState) -> FieldState:
        """Correct the hologram pixel by pixel, if its fields miss the fidelity that the lattice model has met."""
        propagator = self.propagator
        if self._compute_error(state.fields + state.model_error) <= _RENDER_TOLERANCE * state.max_error:
            return state
        transforms = [propagator.create_pixel_transform(z_waves) for z_waves in self._depths_waves]
        rendered = propagator.compute_plane_fields(state.steps, self._depths_waves)
        offset = state.fields + state.model_error - rendered

        def compute_stray_field(fields: np.ndarray) -> np.ndarray | None:
            self._check_cancelled()
            fields, targets, mask = fields + offset, self._targets, propagator.window_mask
            if self._compute_error(fields) <= state.max_error:
                return None
            if not np.iscomplexobj(targets):
                targets = targets * fields / (np.abs(fields) + 1e-20)
            scale = np.vdot(targets[:, mask], fields[:, mask]) / np.vdot(targets[:, mask], targets[:, mask])
            return (fields - scale * targets) * self._weight

        steps, fields = correct_pixels(propagator, transforms, state.steps, compute_stray_field, _PIXEL_STEP_COUNT)
        change = fields - rendered
        corrected = replace(state, steps=steps, fields=state.fields + change, residual=state.residual + change)
        return min(state, corrected, key=lambda candidate: self._compute_error(candidate.fields + state.model_error))

    def _render_state(self, state: FieldState) -> FieldState:
        """Encode the pupil as a hologram, and match the lattice model to its per-pixel fields."""
        backend = self.propagator.panel.backend
        commanded = state.pupil * np.exp(-1j * state.aberration_rad).astype(np.complex64)
        transmission = np.pad(commanded / self._max_modulus, self._padding, mode="edge")
        real, imaginary = (
            self.lattice.upsample_values(backend.to_device(part)) for part in (transmission.real, transmission.imag)
        )
        steps = self.modulator.encode_transmission(real, imaginary)
        fields = self.propagator.compute_plane_fields(steps, self._depths_waves)
        residual = fields - self._propagate_pupil(commanded)
        return replace(state, steps=steps, fields=self._propagate_pupil(state.pupil) + residual, residual=residual)
