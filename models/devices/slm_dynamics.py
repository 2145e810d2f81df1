"""The liquid crystal's switching: each pixel relaxes exponentially towards the phase of its grey level.

A pixel that wraps between two holograms sweeps through 2π, and scatters light from every trap meanwhile. The fraction
of such pixels is the mean absolute phase change over 2π.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from holo_lab.core.storage import stored_record

_SETTLE_TIME_CONSTANTS = 6.0
"""A settle time, with its margin, is at least this many times the slower time constant."""


class SteadyStepResponse(NamedTuple):
    """The effect of equal small steps at a fixed period. Losses are relative intensity losses of a trap."""

    max_loss_per_rad: float
    """The loss from wrapping pixels at the worst time within a period, per radian of mean phase change per step."""
    min_loss_per_rad: float
    worst_time_s: float
    """The time of the largest loss, after a hologram starts to act."""
    blur_per_rad2: float
    """The loss of a trap whose earlier positions still linger, per squared radian of its wave's rms change per step."""


@stored_record()
@dataclass(frozen=True)
class SlmDynamics:
    """The 1/e times of a pixel whose grey level rises, and of one whose level falls."""

    rise_s: float
    fall_s: float

    @classmethod
    def estimate_from_settle_time(cls, settle_s: float) -> "SlmDynamics":
        """Return slow but plausible time constants for a panel of which only `settle_s` is known."""
        fall_s = max(settle_s / _SETTLE_TIME_CONSTANTS, 1e-5)
        return cls(rise_s=fall_s / 2, fall_s=fall_s)

    @property
    def mean_s(self) -> float:
        """The mean of the two time constants."""
        return (self.rise_s + self.fall_s) / 2

    def compute_decays(self, elapsed_s: np.ndarray | float) -> np.ndarray:
        """Return the fractions (..., 2) of a rise and of a fall that remain after `elapsed_s` (...)."""
        return np.exp(-np.asarray(elapsed_s)[..., None] / np.array([self.rise_s, self.fall_s]))

    def compute_step_response(self, period_s: float) -> SteadyStepResponse:
        """Return the losses that steps at intervals of `period_s` cause."""
        return _compute_step_response(self, period_s)


@lru_cache(16)
def _compute_step_response(dynamics: SlmDynamics, period_s: float) -> SteadyStepResponse:
    slowest_s = max(dynamics.rise_s, dynamics.fall_s)
    sampled_period_s = max(period_s, slowest_s / 100)  # for shorter periods, the loss is proportional to the rate
    times_s = min(sampled_period_s, 5 * slowest_s) * np.linspace(0, 1, 101)
    ages_s = times_s[:, None] + sampled_period_s * np.arange(int(5 * slowest_s / sampled_period_s) + 1)
    loss = (1 - np.cos(2 * np.pi * dynamics.compute_decays(ages_s))).mean(axis=2).sum(axis=1) / np.pi
    loss *= sampled_period_s / period_s
    decay = np.exp(-period_s / dynamics.mean_s)
    return SteadyStepResponse(
        max_loss_per_rad=float(loss.max()),
        min_loss_per_rad=float(loss.min()),
        worst_time_s=float(times_s[loss.argmax()] * period_s / sampled_period_s),
        blur_per_rad2=float(decay / (1 - decay) ** 2 + 0.25),
    )
