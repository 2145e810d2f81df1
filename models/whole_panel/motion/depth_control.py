"""The updates of the waves' amplitudes that hold the traps' depths from one step to the next."""

from dataclasses import dataclass

import numpy as np
import scipy

_MAX_LOG_CORRECTION = 1.5
"""The bound on a wave's accumulated correction, so that an infeasible trap does not take the others' light."""
_EXTRAPOLATION = 0.5
"""The fraction of the last step's correction that the next one starts with."""
_GAIN_BY_SHARE = ([0.01, 0.05, 0.12, 0.3], [0.9, 0.8, 0.6, 0.35])
"""The gain is lower for few waves, whose powers are strongly coupled."""
_FEW_WAVE_SENSITIVITY = 1.0
"""The sum of a few waves is not Gaussian, and is more sensitive to the spare one by this over their number."""
_PHASE_GAIN, _MAX_RELATIVE_PHASE_CHANGE = 0.5, 0.4


@dataclass(frozen=True, kw_only=True)
class TrapRoles:
    """The first `held_count` traps keep their depths. Any others fade, except the last, which is then the dump."""

    held_count: int
    has_dump: bool = False
    adapts_phases: bool = True
    """Whether phases may drift slowly to keep the hologram efficient. If not, they are those of each setpoint."""


class DepthController:
    """Corrects complex amplitudes in place, for traps with these `roles`.

    Each held wave corrects its own trap's error. The fading waves and the dump absorb the error that all traps share.
    """

    def __init__(self, roles: TrapRoles) -> None:
        self._roles, self._held, self._spare = roles, slice(roles.held_count), slice(roles.held_count, None)
        self._log_correction = np.zeros(roles.held_count + 1)
        """Accumulated, for each held wave, and last for the spare ones."""
        self._previous_log_correction = self._log_correction

    def extrapolate_corrections(self, amplitudes: np.ndarray) -> None:
        """Start a step by continuing the previous step's corrections."""
        change = np.clip(self._log_correction - self._previous_log_correction, -0.2, 0.2)
        self._previous_log_correction = self._log_correction
        self._scale_amplitudes(amplitudes, _EXTRAPOLATION * change)

    def correct_depths(self, amplitudes: np.ndarray, depth_ratio: np.ndarray, max_change_rad: float) -> float:
        """Bring `depth_ratio` towards 1, and return its mean that will remain.

        The spare waves change the sum of all waves by at most the fraction `max_change_rad`.
        """
        log_ratio, power = np.log(depth_ratio + 1e-12), np.abs(amplitudes) ** 2
        mean, spare_share = float(log_ratio.mean()), max(power[self._spare].sum() / power.sum(), 1e-9)
        gain = np.interp(power[self._held].max() / power.sum(), *_GAIN_BY_SHARE)
        limit = min(max_change_rad / np.sqrt(spare_share), 0.3) if self._roles.has_dump else 0.0
        sensitivity = _compute_spare_sensitivity(spare_share) * (1 + _FEW_WAVE_SENSITIVITY / self._roles.held_count)
        spare_factor = np.clip(np.sqrt(max(1 + np.expm1(mean) / sensitivity, 0)), 1 - limit, 1 + limit)
        log_factors = np.append(-gain * np.clip(log_ratio - mean, -1, 1) / 2, np.log(spare_factor))
        spare_factor = self._scale_amplitudes(amplitudes, log_factors)
        return float(np.exp(mean) / (1 + sensitivity * (spare_factor**2 - 1)))

    def adapt_phases(self, amplitudes: np.ndarray, fields: np.ndarray, step_rad: float, extra_rad: float) -> None:
        """Turn the held waves towards their traps' `fields`, by up to a fraction of `step_rad`, plus `extra_rad`."""
        if self._roles.adapts_phases:
            limit_rad = _MAX_RELATIVE_PHASE_CHANGE * min(step_rad, 0.2) + min(extra_rad, 0.2)
            change_rad = _PHASE_GAIN * np.angle(fields * amplitudes[self._held].conj())
            amplitudes[self._held] *= np.exp(1j * np.clip(change_rad, -limit_rad, limit_rad))

    def _scale_amplitudes(self, amplitudes: np.ndarray, log_factors: np.ndarray) -> float:
        """Return the factor that the spare waves received. They may fall further than a held wave."""
        correction = self._log_correction + log_factors
        correction[:-1] = np.clip(correction[:-1], -_MAX_LOG_CORRECTION, _MAX_LOG_CORRECTION)
        correction[-1] = max(correction[-1], -2 * _MAX_LOG_CORRECTION)
        factors, self._log_correction = np.exp(correction - self._log_correction), correction
        amplitudes[self._held] *= factors[:-1]
        amplitudes[self._spare] *= factors[-1]
        return float(factors[-1])


def _compute_spare_sensitivity(spare_share: float) -> float:
    """Return the held traps' relative loss of power per relative gain of the spare wave, which has `spare_share`.

    Behind a phase-only SLM, a Gaussian field beside a wave of ρ times its power keeps π/4 · (I₀(ρ/2) · exp(−ρ/2))².
    """
    ratio = spare_share / max(1 - spare_share, 1e-3)
    return ratio * (1 - scipy.special.i1e(ratio / 2) / scipy.special.i0e(ratio / 2))
