"""Spot holograms: gratings and lenses, and weighted Gerchberg–Saxton (Di Leonardo 2007) through the twin."""

from bisect import bisect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.gridded_waves import GriddedWaveBasis
from holo_lab.models.whole_panel.traps.lobes import LobeImager, LobePrediction
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.vacancies import add_vacancies
from holo_lab.models.whole_panel.traps.waves import SpotWaveBasis

UNIFORMITY_TOLERANCE = 0.002
_COARSE_COST_BUDGET = 1e8
"""In units of `SpotWaveBasis.cost`: a few tens of milliseconds."""
_MAX_LOG_WEIGHT = 1.5
"""The limit on the log amplitude correction of one wave. A spot that needs more is infeasible."""
_MAX_EQUALIZATION_ITERATIONS = 25


@dataclass(frozen=True)
class SpotSolution:
    """A spot hologram and its predicted powers."""

    amplitudes: np.ndarray
    """The complex amplitude of each spot's wave. The hologram is the phase of their sum."""
    steps: ArrayOrTensor
    power: np.ndarray
    """Each spot's predicted power, as a fraction of the beam's, to first order: in the mode of an ideal spot."""
    lobes: LobePrediction | None = None
    """The whole main lobes, if they have been computed."""


class SpotSolver:
    """A solver for `spots`. Amplitudes and powers have shape (spots,).

    `check_cancelled` is called once per iteration, and `tilt_xy` is as in `TrapState`, as are the positions and
    the amplitudes of `vacancies`.
    """

    def __init__(
        self,
        panel: SlmForwardModel,
        spots: Spots,
        check_cancelled: Callable[[], None] = lambda: None,
        tilt_xy: np.ndarray | None = None,
        vacancies: tuple[Spots, np.ndarray] | None = None,
    ) -> None:
        self._vacancies = vacancies
        self.panel, self.spots, self._check_cancelled, self._tilt_xy = panel, spots, check_cancelled, tilt_xy
        self.envelope = panel.twin.field.compute_envelope(spots.xy)
        self._is_controllable = ~panel.is_on_zero_order(spots.xy)
        """Weighting cannot cancel the zero order, so a spot on it is not equalised."""

    @classmethod
    def from_traps(
        cls, panel: SlmForwardModel, traps: TrapState, check_cancelled: Callable[[], None] = lambda: None
    ) -> "SpotSolver":
        """Create a solver for the compensated positions, the tilts and the vacancies of `traps`."""
        vacancies = (sites, traps.vacancy_amplitudes) if (sites := traps.compensated_vacancies) else None
        return cls(panel, traps.compensated_spots, check_cancelled, traps.tilt_xy, vacancies)

    @cached_property
    def waves(self) -> SpotWaveBasis | GriddedWaveBasis:
        """The basis from which holograms are rendered."""
        return self._create_waves(is_coarse=False)

    @cached_property
    def reference_phase(self) -> ArrayOrTensor:
        """The phase on each pixel, in radians, that all `waves` are relative to."""
        return self.panel.compute_reference_phase(self.waves.reference_coefficients)

    @property
    def iteration_budget(self) -> float:
        """The number of lattice iterations that take a few tens of milliseconds."""
        return _COARSE_COST_BUDGET / self._coarse_waves.cost

    def superpose_gratings(self, seed: int = 0) -> SpotSolution:
        """Return the unweighted sum of gratings and lenses, with random phases drawn from `seed`."""
        return self.render_solution(self._draw_amplitudes(np.random.default_rng(seed)))

    def search_phases(self, seed: int = 0) -> np.ndarray:
        """Return amplitudes with a high diffraction efficiency: the best of several starts drawn from `seed`."""
        rng, budget = np.random.default_rng(seed), self.iteration_budget
        starts = [self._draw_amplitudes(rng) for _ in range(int(np.clip(budget / 60, 1, 6)))]
        iteration_count = int(np.clip(budget / 2 / len(starts), 8, 20))
        candidates = [self.run_iterations(start, iteration_count) for start in starts]
        best = max(candidates, key=self._compute_merit) if len(candidates) > 1 else candidates[0]
        return self.run_iterations(best, int(np.clip(budget / 3, 0, 60)))

    def compute_centroid_offsets(self, amplitudes: np.ndarray) -> np.ndarray:
        """Return the centroid shifts (spots, 2), in cycles per pixel, that side lobes cause at these `amplitudes`."""
        waves = self._coarse_waves
        total = waves.superpose_waves(amplitudes)
        phasor = total / (abs(total) + 1e-12)
        weights = waves.weight, *self.panel.get_centroid_weights(waves.lattice)
        overlap, *moments = (waves.compute_overlaps(phasor * weight) for weight in weights)
        return -(np.transpose(moments) / (overlap[:, None] + 1e-30)).imag / np.pi

    def run_iterations(
        self,
        amplitudes: np.ndarray,
        iteration_count: int,
        target_power: np.ndarray | None = None,
        max_phase_change_rad: float = np.pi,
    ) -> np.ndarray:
        """Run weighted Gerchberg–Saxton on the lattice model, and return the new amplitudes.

        Args:
            amplitudes: The initial complex amplitudes.
            iteration_count: The number of iterations.
            target_power: Relative powers; by default the spots' weights.
            max_phase_change_rad: The limit on each spot's phase change per iteration.
        """
        target_power = self.spots.weight if target_power is None else target_power
        nominal = np.sqrt(target_power / self.envelope)
        for _ in range(iteration_count):
            self._check_cancelled()
            spot_fields = self.estimate_spot_fields(amplitudes)
            error = _compute_log_amplitude_error(np.abs(spot_fields) ** 2, target_power)
            log_weight = np.log(np.abs(amplitudes) / nominal) + self._gain * error
            change_rad = np.clip(np.angle(spot_fields * amplitudes.conj()), -max_phase_change_rad, max_phase_change_rad)
            amplitudes = nominal * np.exp(_clip_log_weight(log_weight) + 1j * (np.angle(amplitudes) + change_rad))
        return amplitudes

    def estimate_power(self, amplitudes: np.ndarray) -> np.ndarray:
        """Return each spot's fraction of the beam's power at these `amplitudes`, from the lattice model."""
        return np.abs(self.estimate_spot_fields(amplitudes)) ** 2

    def equalize_powers(
        self, amplitudes: np.ndarray, target_power: np.ndarray, tolerance: float = UNIFORMITY_TOLERANCE
    ) -> SpotSolution:
        """Reweight `amplitudes` at fixed phases until the per-pixel model's powers are proportional to `target_power`.

        It stops when their relative rms error is below `tolerance` or no longer falls, and returns the best solution.
        """
        nominal = np.sqrt(target_power / self.envelope) * np.exp(1j * np.angle(amplitudes))
        log_weight, best, best_spread = _clip_log_weight(np.log(np.abs(amplitudes / nominal))), None, np.inf
        history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=6)
        stalled_count = 0
        for _ in range(_MAX_EQUALIZATION_ITERATIONS):
            self._check_cancelled()
            solution = self.render_solution(nominal * np.exp(log_weight))
            error = _compute_log_amplitude_error(solution.power, target_power)
            is_at_limit = (np.abs(log_weight) > 0.99 * _MAX_LOG_WEIGHT) & (log_weight * error > 0)
            is_free = self._is_controllable & ~is_at_limit
            error = (error - error[is_free].mean()) * is_free if is_free.any() else 0 * error
            # The worst 1% are trimmed, so that infeasible spots do not decide convergence.
            spread = 2 * float(np.sqrt(np.mean(np.sort(error**2)[: len(error) - len(error) // 100])))
            stalled_count = 0 if spread < 0.95 * best_spread else stalled_count + 1
            if best is None or spread < best_spread:
                best, best_spread = solution, spread
            if best_spread < tolerance or stalled_count > 3:
                break
            # Anderson acceleration: the combination of recent iterates with the smallest error.
            history.append((log_weight, error))
            log_weights, errors = (np.array(column) for column in zip(*history, strict=True))
            mixing = np.linalg.lstsq(np.diff(errors, axis=0).T, error, rcond=1e-3)[0]
            step = self._gain * error - mixing @ np.diff(log_weights + self._gain * errors, axis=0)
            log_weight = _clip_log_weight(log_weight + np.clip(step, -0.5, 0.5))
        assert best is not None
        return best

    def compute_phase_steps(self, amplitudes: np.ndarray) -> ArrayOrTensor:
        """Return the hologram for these `amplitudes`."""
        return self.panel.render_steps(self.waves.lattice, self.waves.superpose_waves(amplitudes), self.reference_phase)

    def render_solution(self, amplitudes: np.ndarray) -> SpotSolution:
        """Return the hologram for these `amplitudes`, with each spot's power after quantisation and crosstalk."""
        steps = self.compute_phase_steps(amplitudes)
        field = self.panel.compute_field(steps, self.reference_phase, self.panel.lobe_weight)
        return SpotSolution(amplitudes=amplitudes, steps=steps, power=self.compute_power(field))

    def compute_power(self, field: tuple[ArrayOrTensor, ArrayOrTensor]) -> np.ndarray:
        """Return each spot's fraction of the beam's power, for a `field` computed with the amplitude `lobe_weight`."""
        real, imaginary = map(self.waves.lattice.downsample_pixels, field)
        return np.abs(self.waves.compute_overlaps(real + 1j * imaginary)) ** 2 * self.envelope

    def predict_lobes(self, solution: SpotSolution) -> LobePrediction:
        """Return the main lobes of `solution`, which are computed unless it has them."""
        if solution.lobes:
            return solution.lobes
        field = self.panel.compute_field(solution.steps, self.reference_phase, self.panel.beam)
        real, imaginary = map(self.waves.lattice.downsample_pixels, field)
        return self._lobe_imager.predict_lobes(real + 1j * imaginary, self.envelope)

    @cached_property
    def _lobe_imager(self) -> LobeImager:
        return LobeImager(self.panel, self.spots, self.waves)

    @cached_property
    def _coarse_waves(self) -> SpotWaveBasis | GriddedWaveBasis:
        return self._create_waves(is_coarse=True)

    def _create_waves(self, is_coarse: bool) -> SpotWaveBasis | GriddedWaveBasis:
        spots, tilt_xy = self.spots, self._tilt_xy
        if self._vacancies:
            spots = spots.append_spots(self._vacancies[0])
            tilt_xy = None if tilt_xy is None else np.pad(tilt_xy, ((0, len(self._vacancies[0])), (0, 0)))
        arguments = self.panel, spots, tilt_xy, is_coarse
        waves = GriddedWaveBasis.from_spots(*arguments) or SpotWaveBasis(*arguments)
        return add_vacancies(waves, self._vacancies[1]) if self._vacancies else waves

    @property
    def _gain(self) -> float:
        """The weight update's gain. It is lower for few spots, whose powers are strongly coupled."""
        return (0.35, 0.6, 0.9, 1.1)[bisect((4, 16, 300), len(self.spots))]

    def estimate_spot_fields(self, amplitudes: np.ndarray) -> np.ndarray:
        """Return the complex field (spots,) in each spot's mode at these `amplitudes`, from the lattice model."""
        waves = self._coarse_waves
        total = waves.superpose_waves(amplitudes)
        return waves.compute_overlaps(total * (waves.weight / (abs(total) + 1e-12))) * np.sqrt(self.envelope)

    def _draw_amplitudes(self, rng: np.random.Generator) -> np.ndarray:
        return np.sqrt(self.spots.weight / self.envelope) * np.exp(2j * np.pi * rng.random(len(self.spots)))

    def _compute_merit(self, amplitudes: np.ndarray) -> float:
        power = self.estimate_power(amplitudes)
        return float(power.sum() * (1 - _compute_log_amplitude_error(power, self.spots.weight).std()))


def _compute_log_amplitude_error(power: np.ndarray, target_power: np.ndarray) -> np.ndarray:
    """Return log(target / actual amplitude) for each spot, with zero mean and clipped to ±1."""
    error = np.log(target_power / (power + 1e-30)) / 2
    return np.clip(error - error.mean(), -1, 1)


def _clip_log_weight(log_weight: np.ndarray) -> np.ndarray:
    return np.clip(log_weight - log_weight.mean(), -_MAX_LOG_WEIGHT, _MAX_LOG_WEIGHT)
