"""Measurement of the time that the SLM needs to display a new hologram."""

import numpy as np
import scipy

from holo_lab.core.errors import OpticalSignalError
from holo_lab.core.records import Roi
from holo_lab.drivers.bench import Bench

_SETTLED_DELAY_S = 1.0
_DELAYS_S = (0.0, 0.03, 0.06, 0.09, 0.13, 0.19, 0.28, 0.42, 0.63)
_SAFETY_FACTOR = 1.4
_NOISE_RECHECK_DELAY_S = 0.28
"""Few SLMs are this slow. More often, two settled frames agreed by chance and the noise was underestimated."""


def _compute_residual_norm(frame: np.ndarray, settled: np.ndarray) -> float:
    """Return the norm of the difference after removing a small shift, so that jitter is not mistaken for settling."""
    gradients, difference = np.reshape(np.gradient(settled), (2, -1)).T, (frame - settled).ravel()
    return float(np.linalg.norm(difference - gradients @ np.linalg.lstsq(gradients, difference)[0]))


def _find_settled_delay(frames_by_delay: dict[float, np.ndarray], settled_frames: list[np.ndarray]) -> float | None:
    """Return the first delay whose frame is as near to `settled_frames` as those are to each other."""
    mean, count = np.mean(settled_frames, axis=0), len(settled_frames)
    residuals = np.array([_compute_residual_norm(frame, mean) for frame in settled_frames])
    noise = np.sqrt(np.mean(residuals**2) * (count + 1) / (count - 1))
    tolerance = np.hypot(1.5 * noise, 0.02 * np.linalg.norm(mean - np.median(mean)))
    return next(
        (delay_s for delay_s, frame in frames_by_delay.items() if _compute_residual_norm(frame, mean) < tolerance), None
    )


def measure_settle_time(bench: Bench, before: np.ndarray, after: np.ndarray, window: Roi, exposure_s: float) -> float:
    """Return the seconds, with a margin, until a frame of the hologram `after` is free of the hologram `before`.

    Each delay is measured on a separate transition, so a slow camera cannot conceal a slow SLM.
    """

    def capture_smoothed(delay_s: float) -> np.ndarray:
        return scipy.ndimage.gaussian_filter(bench.capture_frame(window, exposure_s, delay_s).astype(np.float32), 1.5)

    bench.show_levels(after)
    settled_frames, frames_by_delay = [capture_smoothed(_SETTLED_DELAY_S) for _ in range(2)], {}
    for delay_s in _DELAYS_S:
        bench.show_levels(before)
        bench.clock.sleep(max(0.3, 2 * delay_s))
        bench.show_levels(after)
        frames_by_delay[delay_s] = capture_smoothed(delay_s)
        if delay_s == _NOISE_RECHECK_DELAY_S and _find_settled_delay(frames_by_delay, settled_frames) is None:
            settled_frames += [capture_smoothed(_SETTLED_DELAY_S) for _ in range(4)]
        if (settle_s := _find_settled_delay(frames_by_delay, settled_frames)) is not None:
            # A frame averages over its exposure, so a shorter exposure needs a longer delay.
            return _SAFETY_FACTOR * settle_s + (exposure_s / 2 if settle_s else 0.0)
    raise OpticalSignalError(
        f"The image is still changing {_DELAYS_S[-1]} s after a new hologram. "
        "If the SLM is that slow, set settle_ms under [slm] in bench.toml; otherwise the bench is unstable."
    )
