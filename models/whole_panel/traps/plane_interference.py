"""Traps in several planes: phases for which the other planes' light leaves every trap with the same shape.

Defocused light interferes with a trap and moves power between its centre and its rim, so traps of equal power have
unequal centre intensities. The traps' phases are free, and are fitted together with their amplitudes and tilts.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.numerics.transforms import compute_intensity
from holo_lab.models.whole_panel.spots import Spots, compute_spread
from holo_lab.models.whole_panel.traps.layout import compute_lobe_radius_px, find_merged_spots
from holo_lab.models.whole_panel.traps.lobes import compute_pupil_modes
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.wgs import SpotSolution, SpotSolver

_MIN_DEPTH_RANGE_WAVES = 0.2
_MIN_CENTRE_SPREAD = 0.02
"""A smaller spread of the centre intensities is not fitted."""
_SAMPLES_PER_RADIUS, _INNER_RADIUS = 8, 0.9
_METRIC_TOLERANCES = np.array([0.02, 0.01, 0.005, 0.012, 0.012])
"""For a lobe's log power, the log fractions of it at the centre and in `_INNER_RADIUS`, and its centroid in radii."""
_HUBER_THRESHOLD = 4.0
"""In tolerances. A larger error has a linear loss, so that an infeasible trap does not determine the fit."""
_EFFICIENCY_WEIGHT = 30.0
"""The loss per trap for a unit decrease of the mean log centre intensity."""
_MODULUS_FLOOR = 0.1
"""Of the summed waves' rms modulus. It keeps the gradient finite at their zeros."""
_MAX_LOG_MODULUS, _MAX_TILT_RAD = 1.2, 0.5
"""A tilt is the phase at one rms width of the beam."""
_ROUND_FRACTIONS = (0.6, 0.25, 0.15)
"""Of the evaluations. The per-pixel model corrects the lattice model between rounds."""
_MIN_EVALUATION_COUNT, _MAX_EVALUATION_COUNT = 20, 240
_COST_BUDGET = 1.5e9
"""In lattice points × traps × evaluations: a few seconds."""
_logger = logging.getLogger(__name__)


class LobeShapeObjective:
    """The inequality of the main lobes of the uncharged spots of `solver`, on its lattice, for an ideal SLM and lens.

    The variables (4 × spots,) are the waves' log moduli, phases, x tilts and y tilts. A spot's metrics are those of
    `_METRIC_TOLERANCES`.
    """

    def __init__(self, solver: SpotSolver) -> None:
        panel, twin, spots, lattice = solver.panel, solver.panel.twin, solver.spots, solver.waves.lattice
        y_px, x_px = lattice.y.positions, lattice.x.positions
        phases = twin.compute_focus_coefficients(spots.xy, spots.z) + twin.field.compute_aberration(spots.xy)
        phases -= solver.waves.reference_coefficients
        self._along_y = compute_phasor(phases[:, :, 0] @ twin.evaluate_monomials(y_px).T)
        self._along_x = compute_phasor(phases[:, 0, 1:] @ twin.evaluate_monomials(x_px)[:, 1:].T)
        centre_xy, width_xy = twin.beam_moments
        self._x, self._y = (((px - centre_xy[i]) / width_xy[i]).astype(np.float32) for i, px in enumerate((x_px, y_px)))
        self._tilt_rad_per_cycle_xy = 2 * np.pi * width_xy
        self._nominal = np.sqrt(spots.weight / solver.envelope / np.sum(spots.weight / solver.envelope))

        beam = panel.backend.to_numpy(lattice.downsample_pixels(panel.beam))
        self._beam, self._beam_sum = beam / beam.sum(), float(beam.sum())
        radius_px, px_per_cycle = compute_lobe_radius_px(panel.psf, spots), twin.field.px_per_cycle
        offsets = np.arange(-_SAMPLES_PER_RADIUS, _SAMPLES_PER_RADIUS + 1) / _SAMPLES_PER_RADIUS
        cycles_x, cycles_y = np.outer(radius_px * np.linalg.norm(np.linalg.inv(px_per_cycle), axis=1), offsets)
        self._modes_y, synthesis_y = compute_pupil_modes(cycles_y, y_px, (beam**2).sum(axis=1))
        self._modes_x, synthesis_x = compute_pupil_modes(cycles_x, x_px, (beam**2).sum(axis=0))
        self._synthesis = np.kron(synthesis_y, synthesis_x)
        self._analysis_y = self._along_y.conj()[:, None] * self._modes_y.T
        self._analysis_x = (self._along_x.conj()[:, None] * self._modes_x.T).reshape(-1, len(x_px))
        sample_xy = np.stack(np.meshgrid(cycles_x, cycles_y), axis=-1).reshape(-1, 2) @ px_per_cycle.T / radius_px
        distance = np.hypot(*sample_xy.T)
        outer, inner = (np.clip((r - distance) * _SAMPLES_PER_RADIUS + 0.5, 0, 1) for r in (1, _INNER_RADIUS))
        self._kernels = np.column_stack([outer, distance == 0, inner, outer[:, None] * sample_xy]).astype(np.float32)
        self._metric_offsets = np.zeros((len(spots), len(_METRIC_TOLERANCES)))

    def encode_traps(self, traps: TrapState) -> np.ndarray:
        """Return the variables for the amplitudes and tilts of `traps`."""
        log_modulus = np.log(np.abs(traps.amplitudes) / self._nominal)
        tilts_rad = (traps.tilt_xy * self._tilt_rad_per_cycle_xy).T
        return np.concatenate([log_modulus - log_modulus.mean(), np.angle(traps.amplitudes), *tilts_rad])

    def decode_traps(self, traps: TrapState, variables: np.ndarray) -> TrapState:
        """Return `traps` with the amplitudes and tilts of `variables`."""
        log_modulus, phase_rad, *tilts_rad = variables.reshape(4, -1)
        traps = replace(traps, tilt_xy=np.transpose(tilts_rad) / self._tilt_rad_per_cycle_xy)
        return traps.with_amplitudes(self._nominal * np.exp(log_modulus + 1j * phase_rad))

    def match_pixel_model(self, solver: SpotSolver, traps: TrapState) -> None:
        """Offset the metrics so that they equal the per-pixel model's for `traps`, whose `solver` this is."""
        panel, steps = solver.panel, solver.compute_phase_steps(traps.amplitudes)
        parts = panel.compute_field(steps, solver.reference_phase, panel.beam)
        real, imaginary = map(solver.waves.lattice.downsample_pixels, parts)
        overlaps = solver.waves.compute_mode_overlaps(real + 1j * imaginary, self._modes_y, self._modes_x)
        pixel_fields = overlaps.reshape(len(overlaps), -1) @ self._synthesis / self._beam_sum
        lattice_fields = self._compute_lobe_fields(self._superpose_waves(self.encode_traps(traps))[0])
        self._metric_offsets = self._compute_metrics(pixel_fields)[0] - self._compute_metrics(lattice_fields)[0]

    def evaluate_loss(self, variables: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss at `variables`, and its gradient."""
        phasor, inverse_modulus, along_y, along_x = self._superpose_waves(variables)
        fields = self._compute_lobe_fields(phasor)
        metrics, sums = self._compute_metrics(fields)
        errors = metrics + self._metric_offsets
        errors[:, :3] -= errors[:, :3].mean(axis=0)
        root = np.hypot(1, errors / (_METRIC_TOLERANCES * _HUBER_THRESHOLD))
        loss = 2 * _HUBER_THRESHOLD**2 * np.sum(root - 1) - _EFFICIENCY_WEIGHT * metrics[:, :2].sum()

        slope = 2 * errors / (_METRIC_TOLERANCES**2 * root)
        slope[:, :3] -= slope[:, :3].mean(axis=0)
        slope[:, :2] -= _EFFICIENCY_WEIGHT
        sums_gradient = slope / sums[:, [0, 1, 2, 0, 0]]
        sums_gradient[:, 0] -= np.vecdot(sums_gradient[:, 1:], sums[:, 1:]) / sums[:, 0]
        # A complex `gradient` g is such that the loss changes by Re Σ g · (the change of that stage's output).
        gradient = (2 * fields.conj() * (sums_gradient @ self._kernels.T).astype(np.float32)) @ self._synthesis.T
        gradient = gradient.reshape(len(fields), self._modes_y.shape[1], -1).swapaxes(1, 2) @ self._analysis_y
        gradient = (gradient.reshape(-1, len(self._y)).T @ self._analysis_x) * self._beam
        gradient = (gradient - phasor.conj() * (gradient * phasor).real) * inverse_modulus
        by_row, by_column = (along_x @ gradient.T) * along_y, (along_y @ gradient) * along_x
        by_wave = by_row.sum(axis=1)
        parts = by_wave.real, -by_wave.imag, -by_column.imag @ self._x, -by_row.imag @ self._y
        return float(loss), np.concatenate(parts, dtype=float)

    def _superpose_waves(self, variables: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the sum's phasor and inverse modulus on the lattice, and the waves' factors along y and along x."""
        log_modulus, phase_rad, tilt_x, tilt_y = variables.reshape(4, -1, 1)
        amplitudes = (self._nominal[:, None] * np.exp(log_modulus + 1j * phase_rad)).astype(np.complex64)
        along_y = amplitudes * self._along_y * compute_phasor(tilt_y * self._y)
        along_x = self._along_x * compute_phasor(tilt_x * self._x)
        total = along_y.T @ along_x
        inverse_modulus = 1 / np.sqrt(compute_intensity(total) + _MODULUS_FLOOR**2)
        return total * inverse_modulus, inverse_modulus, along_y, along_x

    def _compute_lobe_fields(self, phasor: np.ndarray) -> np.ndarray:
        """Return the fields (spots, samples) around the spots, each in its own plane."""
        rows = (self._analysis_x @ (phasor * self._beam).T).reshape(len(self._nominal), -1, len(self._y))
        return (self._analysis_y @ rows.swapaxes(1, 2)).reshape(len(rows), -1) @ self._synthesis

    def _compute_metrics(self, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the metrics (spots, 5) of `fields`, and the weighted sums of the intensity that they derive from."""
        sums = (compute_intensity(fields) @ self._kernels).astype(float) + 1e-30
        ratios = sums / np.column_stack([self._nominal**2, *[sums[:, 0]] * 4])
        return np.hstack([np.log(ratios[:, :3]), ratios[:, 3:]]), sums


def has_several_planes(spots: Spots) -> bool:
    """Return whether `spots` differ in depth by more than a focus is long."""
    return bool(np.ptp(spots.z) > _MIN_DEPTH_RANGE_WAVES)


def predict_centre_power(solver: SpotSolver, solution: SpotSolution) -> np.ndarray:
    """Return the intensity at each spot's centre (spots,), over that of one spot with the whole beam."""
    panel = solver.panel
    return solver.compute_power(panel.compute_field(solution.steps, solver.reference_phase, panel.centre_weight))


def predict_centre_spread(solver: SpotSolver, solution: SpotSolution) -> float:
    """Return the spread of `predict_centre_power` over the weights, for the spots without a charge."""
    power = np.where(solver.spots.charge == 0, predict_centre_power(solver, solution), np.nan)
    return compute_spread(power, solver.spots.weight) or 0.0


def has_unequal_centres(solver: SpotSolver, solution: SpotSolution) -> bool:
    """Return whether the spots are in several planes, with centre intensities that are worth equalising."""
    return has_several_planes(solver.spots) and predict_centre_spread(solver, solution) > _MIN_CENTRE_SPREAD


def fit_lobe_shapes(
    traps: TrapState, solver: SpotSolver, solution: SpotSolution, check_cancelled: Callable[[], None]
) -> TrapState | None:
    """Return new `traps` with the phases, amplitudes and tilts that give their lobes equal shapes.

    `solver` and `solution` are those of `traps`. Returns None if the fit is unnecessary or does not apply.
    """
    panel, spots = solver.panel, solver.spots
    if not has_unequal_centres(solver, solution):
        return None
    evaluation_count = min(_COST_BUDGET / (len(spots) * np.prod(solver.waves.lattice.shape)), _MAX_EVALUATION_COUNT)
    is_unsupported = (spots.charge != 0) | find_merged_spots(panel.psf, spots) | panel.is_on_zero_order(spots.xy)
    if evaluation_count < _MIN_EVALUATION_COUNT or is_unsupported.any():
        _logger.info(
            "The centre intensities are not fitted: the budget allows %d evaluations of the %d required, and %d traps "
            "are vortices, merged or on the zero order",
            evaluation_count,
            _MIN_EVALUATION_COUNT,
            is_unsupported.sum(),
        )
        return None
    objective = LobeShapeObjective(solver)
    limits = np.repeat([_MAX_LOG_MODULUS, np.inf, _MAX_TILT_RAD, _MAX_TILT_RAD], len(spots))
    for index, fraction in enumerate(_ROUND_FRACTIONS):
        if index:  # the first round changes the phases too much for an offset to hold
            objective.match_pixel_model(SpotSolver.from_traps(panel, traps), traps)
        fit = scipy.optimize.minimize(
            objective.evaluate_loss,
            objective.encode_traps(traps).clip(-limits, limits),
            method="L-BFGS-B",
            jac=True,
            bounds=scipy.optimize.Bounds(-limits, limits),
            callback=lambda _: check_cancelled(),
            options={"maxfun": int(fraction * evaluation_count)},
        )
        traps = objective.decode_traps(traps, fit.x)
    return traps
