"""The fit of the liquid crystal's time constants to the power of gratings, sampled while they switch."""

import logging
from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.models.devices.slm_dynamics import SlmDynamics
from holo_lab.models.devices.slm_response import PERIOD_SAMPLE_COUNT, compute_first_order_efficiency

PHASE_SHIFTS_CYCLES = (0.25, -0.25)
"""A shift upwards makes a quarter of the pixels wrap downwards, so each shift shows mainly one time constant."""
_JUMP_WEIGHT = 0.4
"""The model of a grating that replaces another omits crosstalk."""
_MAX_RESIDUAL, _MAX_RELATIVE_ERROR = 0.06, 0.25
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SwitchingSamples:
    """Powers of gratings at `delays_s` (n,) after a new hologram, in exposures of `exposure_s`.

    Attributes:
        relative_power: (n, 3), over the settled power: two gratings whose phase shifts by `PHASE_SHIFTS_CYCLES`,
            and one that replaces an unrelated grating.
        period_rad: The panel's phases (PERIOD_SAMPLE_COUNT,) along one period of a grating.
        cycles_xy: The gratings' approximate frequency, in cycles per pixel.
        crosstalk_px: As in `SlmResponse`.
    """

    delays_s: np.ndarray
    exposure_s: float
    relative_power: np.ndarray
    period_rad: np.ndarray
    cycles_xy: np.ndarray
    crosstalk_px: float

    def predict_power(self, dynamics: SlmDynamics, latency_s: float) -> np.ndarray:
        """Return the model of `relative_power`."""
        times_s = self.delays_s[:, None] + self.exposure_s * np.array([1, 3, 5]) / 6 - latency_s
        decays, end = dynamics.compute_decays(np.maximum(times_s, 0).ravel()), self.period_rad

        def relax_phase(start: np.ndarray, target: np.ndarray) -> np.ndarray:
            return target + (start - target) * decays[:, (start > target).astype(int)]

        columns = []
        for shift in PHASE_SHIFTS_CYCLES:
            phase = np.vstack([relax_phase(np.roll(end, round(shift * PERIOD_SAMPLE_COUNT)), end), end])
            efficiency = compute_first_order_efficiency(phase, self.cycles_xy, self.crosstalk_px)
            columns.append(efficiency[:-1] / efficiency[-1])
        coarse = end[4::8]
        columns.append(np.abs(np.exp(1j * (relax_phase(coarse[:, None], coarse) - coarse)).mean(axis=(1, 2))) ** 2)
        return np.transpose(columns).reshape(*times_s.shape, -1).mean(axis=1)


def fit_slm_dynamics(samples: SwitchingSamples) -> SlmDynamics | None:
    """Fit the time constants and a latency. Returns None if the samples do not determine them, as with jitter."""
    half_time_s = samples.delays_s[np.abs(samples.relative_power[:, 2] - 0.5).argmin()] + samples.exposure_s / 2

    def compute_residuals(x: np.ndarray) -> np.ndarray:
        predicted = samples.predict_power(SlmDynamics(*(half_time_s * np.exp(x[:2]))), half_time_s * x[2])
        return ((predicted - samples.relative_power) * [1, 1, _JUMP_WEIGHT]).ravel()

    starts = ([np.log(fraction), np.log(fraction), 1 - fraction] for fraction in (0.05, 0.2, 0.5, 0.9))
    fits = [scipy.optimize.least_squares(compute_residuals, x, bounds=(-8, 3), max_nfev=25) for x in starts]
    fit = min(fits, key=lambda fit: fit.cost)
    residual = float(np.sqrt(np.mean(fit.fun**2)))
    errors = max(residual, 0.005) * np.sqrt(np.diag(np.linalg.inv(fit.jac.T @ fit.jac + 1e-9 * np.eye(3))))[:2]
    dynamics = SlmDynamics(*(half_time_s * np.exp(fit.x[:2])).tolist())
    is_valid = residual < _MAX_RESIDUAL and errors.max() < _MAX_RELATIVE_ERROR
    _logger.log(
        logging.INFO if is_valid else logging.WARNING,
        "%s: residual %.3f (limit %g), relative error %.2f (limit %g)",
        *(dynamics, residual, _MAX_RESIDUAL, errors.max(), _MAX_RELATIVE_ERROR),
    )
    return dynamics if is_valid else None
