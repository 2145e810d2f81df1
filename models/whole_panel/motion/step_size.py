"""Step sizes that keep every trap's depth within a bound while the liquid crystal switches."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from holo_lab.core.errors import InputError
from holo_lab.models.devices.slm_dynamics import SlmDynamics
from holo_lab.models.whole_panel.twin import MONOMIAL_COUNT, WholePanelTwin

DEFAULT_MAX_DIP = 0.1
COMPENSATING_FRACTION = 0.3
"""With this fraction of the power spare, the depths can be held through switching losses and at any phases."""
_MAX_WAVE_STEP_RAD = 0.4
"""About a third of a waist: a longer step leaves a trap's contents behind, however slow the rate."""
# The worst trap's change of depth, in units of the modelled losses. These bound what `DepthMonitor` predicts.
_NOISE_FACTOR = 0.18
"""Wrapping pixels also scatter light onto the traps. The worst of n has this times √ln(n)."""
_NOISY_PIXELS_PER_TRAP = 4000
"""With this few pixels for each trap, their discreteness doubles the variance of that noise."""
_COMPENSATION_ERROR, _RIPPLE_FACTOR, _BLUR_FACTOR = 0.15, 0.7, 0.17
_COUPLING_FACTOR = 1.5
"""The depths of a few traps are strongly coupled, and converge more slowly. It is divided by their number."""
_MIN_COMPENSATED_FACTOR = 0.7
"""It bounds the compensation, by which the depths rise if playback stalls."""
_EFFICIENCY_RESERVE = 1.0
"""A hologram's efficiency falls as its layout changes, which leaves less of the bound for switching."""
_QUADRATURE_AMPLITUDES = np.sqrt(np.outer([1, 4, 1], [1, 4, 1]).ravel() / 36)


def compute_wave_coordinates(twin: WholePanelTwin, phases: np.ndarray) -> np.ndarray:
    """Map the polynomials `phases` (n, 5, 5) to points (n, 9) whose distances are rms phase differences over the beam.

    The points are those of three-point Gauss–Hermite quadrature on each axis.
    """
    centre_xy, width_xy = (tuple(values / twin.radius_px) for values in twin.beam_moments)
    return phases.reshape(len(phases), -1) @ _compute_quadrature_matrix(centre_xy, width_xy)


@lru_cache(4)
def _compute_quadrature_matrix(centre_xy: tuple[float, ...], width_xy: tuple[float, ...]) -> np.ndarray:
    """The arguments are in radii of the SLM."""
    points_xy = np.array(centre_xy)[:, None] + np.outer(width_xy, [-(3**0.5), 0, 3**0.5])
    x, y = (np.vander(points, MONOMIAL_COUNT, increasing=True) for points in points_xy)
    return np.kron(y, x).T * _QUADRATURE_AMPLITUDES


@dataclass(frozen=True)
class HologramChange:
    """The size of a change of the traps, as rms phases over the beam."""

    field_rad: float
    """The relative change of the sum of all waves, which is about the hologram's mean absolute phase change."""
    wave_rad: np.ndarray
    """The change of each trap's wave."""
    relative_wave_rad: np.ndarray
    """The same without the motion that all traps share."""

    @classmethod
    def from_waves(cls, displacement: np.ndarray, before: np.ndarray, after: np.ndarray) -> "HologramChange":
        """Create it from the change (n, 9) of the wave coordinates, and the complex amplitudes (n,) at either end."""
        before, after = (amplitudes / np.vdot(amplitudes, amplitudes).real ** 0.5 for amplitudes in (before, after))
        share, squared_rad = (np.abs(before) ** 2 + np.abs(after) ** 2) / 2, np.vecdot(displacement, displacement)
        relative, difference = displacement - share @ displacement, after - before
        return cls(
            field_rad=float(share @ squared_rad + np.vdot(difference, difference).real) ** 0.5,
            wave_rad=np.sqrt(squared_rad),
            relative_wave_rad=np.sqrt(np.vecdot(relative, relative)),
        )


@dataclass(frozen=True)
class DipLimit:
    """The bound `max_dip` on each trap's relative change of depth, at `rate_hz`, on an SLM of `pixel_count`."""

    dynamics: SlmDynamics
    pixel_count: int
    rate_hz: float
    max_dip: float = DEFAULT_MAX_DIP

    def __post_init__(self) -> None:
        if not 0.01 <= self.max_dip <= 0.5:
            raise InputError(f"max_dip is {self.max_dip}. Give a fraction of a trap's depth from 0.01 to 0.5.")

    def compute_step_count(self, change: HologramChange, spare_fraction: float = 0.0) -> float:
        """Return the fractional number of equal steps that `change` needs.

        `spare_fraction` of the power can replace the mean loss. With enough of it, only the fluctuations count.
        """
        response = self.dynamics.compute_step_response(1 / self.rate_hz)
        trap_count = len(change.wave_rad)
        noise = _NOISE_FACTOR * np.sqrt(
            np.log(trap_count) * (1 + _NOISY_PIXELS_PER_TRAP * trap_count / self.pixel_count)
        )
        ripple = 1 - response.min_loss_per_rad / response.max_loss_per_rad
        changes_layout = change.relative_wave_rad.max() > 0.1 * change.wave_rad.max()
        uncompensated = 1 + noise + _EFFICIENCY_RESERVE * changes_layout
        coupling = _COUPLING_FACTOR / trap_count
        compensated = max(_COMPENSATION_ERROR + noise + _RIPPLE_FACTOR * ripple, _MIN_COMPENSATED_FACTOR) + coupling
        factor = np.interp(spare_fraction, [0, COMPENSATING_FRACTION], [uncompensated, compensated])
        linear = factor * response.max_loss_per_rad * change.field_rad
        quadratic = _BLUR_FACTOR * response.blur_per_rad2 * change.relative_wave_rad.max() ** 2
        count = (linear + np.sqrt(linear**2 + 4 * self.max_dip * quadratic)) / (2 * self.max_dip)
        return float(max(count, change.wave_rad.max() / _MAX_WAVE_STEP_RAD))
