"""The auto-exposure control loop. Each caller supplies its own metering function and an `ExposurePolicy`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

FrameT = TypeVar("FrameT")

SATURATED = math.inf
"""The fraction that a metering function returns for an overexposed frame, whose true level is unknown."""
_GAMMA_RANGE = (0.4, 1.6)
_MIN_GAMMA_LOG_RATIO = 0.2
"""Two exposures whose log ratio is smaller give a gamma estimate that is dominated by noise."""


@dataclass(frozen=True)
class ExposurePolicy:
    """The setpoint and the step limits of the control loop. Fractions are of the camera's range.

    Attributes:
        target_fraction: The level that a correction aims at.
        min_fraction: The lowest level that needs no correction.
        max_fraction: The highest level that needs no correction.
        saturation_divisor: The divisor of the exposure after a saturated frame.
        max_step_factor: The largest factor by which one step increases the exposure.
        retry_limit_fraction: After a saturated frame, later exposures stay below this fraction of its exposure.
        fit_gamma: Whether to estimate the camera's gamma from consecutive frames, which a narrow band requires.
        max_frame_count: The number of frames after which the loop ends without convergence.
    """

    target_fraction: float
    min_fraction: float
    max_fraction: float
    saturation_divisor: float = 4
    max_step_factor: float = 30
    retry_limit_fraction: float = math.inf
    fit_gamma: bool = False
    max_frame_count: int = 30

    @classmethod
    def reduce_only(cls, saturation_divisor: float) -> Self:
        """Return the policy that accepts every unsaturated frame."""
        return cls(target_fraction=1, min_fraction=0, max_fraction=math.inf, saturation_divisor=saturation_divisor)


@dataclass(frozen=True)
class ExposureResult(Generic[FrameT]):
    """The last frame of the control loop, with its exposure and its metered level.

    Attributes:
        has_converged: Whether the level is within the policy's band, or as near to it as the camera's exposures allow.
    """

    exposure_s: float
    frame: FrameT
    fraction: float
    has_converged: bool

    @property
    def is_saturated(self) -> bool:
        """Whether the frame is overexposed."""
        return self.fraction == SATURATED


def scale_exposure(exposure_s: float, fraction: float, policy: ExposurePolicy, gamma: float = 1.0) -> float:
    """Return the exposure in seconds for the frame after one that `exposure_s` filled to `fraction`.

    It equals `exposure_s` if `fraction` is within the policy's band. The level is modelled as exposure ** `gamma`.
    """
    if fraction == SATURATED:
        return exposure_s / policy.saturation_divisor
    if policy.min_fraction <= fraction <= policy.max_fraction:
        return exposure_s
    return exposure_s * min((policy.target_fraction / max(fraction, 1e-9)) ** (1 / gamma), policy.max_step_factor)


def run_auto_exposure(
    measure_level: Callable[[float], tuple[FrameT, float]],
    exposure_s: float,
    range_s: tuple[float, float],
    policy: ExposurePolicy,
    round_exposure: Callable[[float], float] = float,
) -> ExposureResult[FrameT]:
    """Capture frames until one is exposed as `policy` requires, or the exposure range permits no improvement.

    Args:
        measure_level: Captures a frame at an exposure in seconds. Returns it with its level, as a fraction of the
            camera's range or as `SATURATED`.
        exposure_s: The initial exposure.
        range_s: The shortest and the longest exposure.
        policy: The setpoint and the step limits.
        round_exposure: `Bench.round_exposure`, if the result's exposure must be the one that the camera applied.
    """
    min_s, max_s = range_s
    gamma, previous = 1.0, None
    next_s = round_exposure(min(max(exposure_s, min_s), max_s))
    for _ in range(policy.max_frame_count):
        exposure_s = float(next_s)
        frame, fraction = measure_level(exposure_s)
        if fraction == SATURATED:
            max_s, previous = max(min(max_s, exposure_s * policy.retry_limit_fraction), min_s), None
        elif policy.fit_gamma and fraction > 0:
            if previous and abs(log_ratio := math.log(exposure_s / previous[0])) > _MIN_GAMMA_LOG_RATIO:
                gamma = min(max(math.log(fraction / previous[1]) / log_ratio, _GAMMA_RANGE[0]), _GAMMA_RANGE[1])
            previous = exposure_s, fraction
        next_s = min(max(scale_exposure(exposure_s, fraction, policy, gamma), min_s), max_s)
        if next_s != exposure_s:
            next_s = round_exposure(next_s)
        if next_s == exposure_s:
            break
    has_converged = next_s == exposure_s and fraction != SATURATED
    return ExposureResult(exposure_s=exposure_s, frame=frame, fraction=fraction, has_converged=has_converged)
