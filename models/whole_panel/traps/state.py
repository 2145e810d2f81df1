"""Spots with their solver state, from which a small change continues without a phase jump."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from holo_lab.core.storage import Array, stored_record
from holo_lab.models.whole_panel.spots import Spots

_OPTIONAL_ARRAY_DEFAULTS = {"log_lobe_ratio": 0.0, "log_balance": 0.0, "measured_error": np.nan}
_PER_TRAP_FIELDS = ("amplitudes", "log_power_bias", "offset_xy", "tilt_xy", *_OPTIONAL_ARRAY_DEFAULTS)


@stored_record("Traps", requested="asked", is_reachable="made", log_power_bias="bias", offset_xy="nudge_xy")
@dataclass(frozen=True)
class TrapState:
    """The requested spots, and the complex amplitudes and corrections that produce them."""

    requested: Spots
    is_reachable: Array
    """Whether the SLM can address each spot. The arrays below have entries for reachable spots only."""
    amplitudes: Array
    """The complex amplitude of each trap's wave."""
    log_power_bias: Array
    """The logarithm of a main lobe's power over the solver's first-order power: predicted, then measured."""
    offset_xy: Array
    """The position error to compensate, in sensor pixels: drift plus the residual that the camera measured."""
    tilt_xy: Array
    """The tilt of each wave, in cycles per pixel, that cancels the centroid shift from neighbouring side lobes."""
    carrier_xy: Array | None = None
    """The carrier of the twin that `offset_xy` is relative to, which a refresh changes. None in format 1."""
    log_lobe_ratio: Array = field(default_factory=lambda: np.zeros(0))
    """The part of `log_power_bias` that the twin predicts, from the light of other spots in the main lobe."""
    log_balance: Array = field(default_factory=lambda: np.zeros(0))
    """The logarithm of the factor by which balancing has changed each weight."""
    measured_error: Array = field(default_factory=lambda: np.zeros(0))
    """The relative error of each power that feedback or balancing has left. NaN where neither has measured it."""
    measurement_key: int = 0
    """A checksum of the positions and the calibration for which `measured_error` holds."""
    has_feedback: bool = False
    """Whether the camera has measured `log_power_bias`."""
    residual_xy: tuple[float, float] = (0.0, 0.0)
    """The part of the mean `offset_xy` that is the twin's error and not drift."""
    is_equalized: bool = True
    """False for a plain sum of gratings, whose powers are not expected to follow the weights."""
    vacancies: Spots | None = None
    """Removed traps, on which weak waves cancel the ghosts of the others."""
    vacancy_amplitudes: Array = field(default_factory=lambda: np.zeros(0, np.complex64))
    """The complex amplitudes of those waves, in units of the norm of `amplitudes`."""

    def __post_init__(self) -> None:
        for name, default in _OPTIONAL_ARRAY_DEFAULTS.items():
            if not getattr(self, name).size:
                object.__setattr__(self, name, np.full(len(self.amplitudes), default))

    @classmethod
    def from_spots(cls, requested: Spots, is_reachable: np.ndarray, drift_xy: np.ndarray) -> "TrapState":
        """Create an unsolved state for `requested`, which compensates a drift of `drift_xy` sensor pixels."""
        count = is_reachable.sum()
        return cls(
            requested=requested,
            is_reachable=is_reachable,
            amplitudes=np.zeros(count, np.complex64),
            log_power_bias=np.zeros(count),
            offset_xy=np.tile(drift_xy, (count, 1)),
            tilt_xy=np.zeros((count, 2)),
        )

    def with_amplitudes(self, amplitudes: np.ndarray) -> "TrapState":
        """Return a copy with these complex `amplitudes`."""
        return replace(self, amplitudes=amplitudes.astype(np.complex64))

    def select_traps(self, index: np.ndarray) -> "TrapState":
        """Return the traps that `index`, a mask or indices of the requested spots, selects."""
        is_reachable = self.is_reachable[index]
        rows = (np.cumsum(self.is_reachable) - 1)[index][is_reachable]
        arrays: dict[str, Any] = {name: getattr(self, name)[rows] for name in _PER_TRAP_FIELDS}
        return replace(self, requested=self.requested[index], is_reachable=is_reachable, **arrays)

    def append_traps(self, other: "TrapState") -> "TrapState":
        """Return these traps followed by those of `other`."""
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(self, name), getattr(other, name)])
            for name in ("is_reachable", *_PER_TRAP_FIELDS)
        }
        return replace(self, requested=self.requested.append_spots(other.requested), **arrays)

    def with_drift(self, drift_xy: np.ndarray) -> "TrapState":
        """Return a copy that compensates a drift of `drift_xy` sensor pixels instead of the present one."""
        return replace(self, offset_xy=self.offset_xy - self.offset_xy.mean(axis=0) + self.residual_xy + drift_xy)

    @property
    def balanced_spots(self) -> Spots:
        """The requested spots, with the weights that balancing has given them."""
        log_balance = np.nan_to_num(self.expand_to_requested(self.log_balance))
        return replace(self.requested, weight=self.requested.weight * np.exp(log_balance))

    @property
    def target_power(self) -> np.ndarray:
        """The relative powers to solve for: the balanced weights, corrected by `log_power_bias`."""
        return self.requested.weight[self.is_reachable] * np.exp(self.log_balance - self.log_power_bias)

    @property
    def compensated_spots(self) -> Spots:
        """The reachable spots to solve for, corrected by `offset_xy`."""
        return self.requested[self.is_reachable].shift_positions(-self.offset_xy)

    @property
    def compensated_vacancies(self) -> Spots | None:
        """The `vacancies`, corrected by the mean `offset_xy`."""
        return self.vacancies and self.vacancies.shift_positions(-self.offset_xy.mean(axis=0))

    def scale_vacancies(self, factor: float) -> "TrapState":
        """Return a copy whose `vacancy_amplitudes` are multiplied by `factor`. A factor of 0 drops the vacancies."""
        amplitudes = self.vacancy_amplitudes * factor if factor else self.vacancy_amplitudes[:0]
        return replace(self, vacancies=self.vacancies if factor else None, vacancy_amplitudes=amplitudes)

    def expand_to_requested(self, values: np.ndarray) -> np.ndarray:
        """Expand `values` from one per reachable spot to one per requested spot, with NaN for the others."""
        expanded = np.full((len(self.is_reachable), *values.shape[1:]), np.nan)
        expanded[self.is_reachable] = values
        return expanded
