"""Measurement of the exposure step of a camera that quantizes exposure and has no `get_exposure`.

Every pair of a step and a rounding mode is a hypothesis. Each frame is taken at the exposure on which the hypotheses
that remain disagree most, so a camera without steps needs only a few frames.
"""

import logging
from collections.abc import Callable

import numpy as np
import scipy

from holo_lab.calibration.common.detection import estimate_background_level, remove_hot_pixels
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.core.records import Roi

_STEPS_S = np.tile(np.geomspace(1e-6, 2e-4, 2500), 3)
_ROUNDING_OFFSETS = np.repeat([0.0, 0.5, 1.0], len(_STEPS_S) // 3)
"""The camera applies floor(requested / step + offset) steps: it rounds down, to the nearest, or up."""
_RELATIVE_NOISES = np.array([0.006, 0.015, 0.04])
"""The candidate standard deviations of one frame's log signal."""
_SIGNAL_RESOLUTION = 0.06
"""The difference of log signals that one frame resolves."""
_GAMMA_PRIOR_WIDTH = 0.2
_MAX_FRAME_COUNT = 16
_MAX_START_S = 4e-4
"""If a measurable signal needs a longer exposure, the bench is so dim that steps are negligible."""
_logger = logging.getLogger(__name__)


def measure_exposure_step(
    capture: ResumableCapture, levels: np.ndarray, window: Roi, full_scale_exposure_s: float, saturation_level: float
) -> float:
    """Return a step in seconds whose multiples the camera applies in proportion, or 0 if it needs none.

    Args:
        capture: The source of frames.
        levels: The hologram of one spot.
        window: A sensor region that contains the spot.
        full_scale_exposure_s: The approximate exposure at which the spot fills the camera's range.
        saturation_level: The raw value at which the camera saturates.
    """
    bench = capture.bench
    start_s = max(bench.exposure_range_s[0], full_scale_exposure_s / 25, min(4e-5, full_scale_exposure_s / 5))
    if bench.reports_exposure or start_s > _MAX_START_S:
        return 0.0
    masks: list[np.ndarray] = []

    def measure_signal(exposure_s: float) -> float | None:
        frame = remove_hot_pixels(capture.capture_frame(levels, window, exposure_s))
        if not masks:
            smoothed = scipy.ndimage.gaussian_filter(frame - estimate_background_level(frame), 1.5)
            is_spot = smoothed >= 0.3 * smoothed.max()
            masks.extend([is_spot, smoothed <= np.quantile(smoothed, 0.8)])
        is_saturated = frame.max() >= saturation_level
        return None if is_saturated or not masks[0].any() else float(frame[masks[0]].mean() - frame[masks[1]].mean())

    step_s = estimate_exposure_step(measure_signal, start_s, max(0.8 * full_scale_exposure_s, 2 * start_s))
    _logger.info("The camera's exposure step is %.3g µs; 0 means that none was detected", step_s * 1e6)
    return step_s


def estimate_exposure_step(measure_signal: Callable[[float], float | None], start_s: float, stop_s: float) -> float:
    """Return the step of `measure_exposure_step`, from exposures between `start_s` and `stop_s`.

    `measure_signal` returns the signal above the background at a requested exposure, or None if it is saturated.
    """
    candidates_s, next_s = np.geomspace(start_s, stop_s, 150), start_s
    requests_s, log_signals = [], []
    is_negligible = max(0.06 * start_s, 3e-6) > _STEPS_S
    residual, step_s = np.inf, 0.0
    for _ in range(_MAX_FRAME_COUNT):
        signal = measure_signal(next_s)
        if signal is None and next_s > 1.3 * start_s:
            candidates_s = np.geomspace(start_s, 0.8 * next_s, 150)
        elif signal is None or signal <= 0:
            return 0.0
        else:
            requests_s.append(next_s)
            log_signals.append(np.log(signal))
        if len(requests_s) < 3:
            next_s = start_s * (1.08, 1.21)[len(requests_s) - 1]
            continue
        probability, intercept, gamma, residual = _fit_hypotheses(np.array(requests_s), np.array(log_signals))
        if probability[is_negligible].sum() > 0.9:
            return 0.0
        likely = np.argsort(probability)[::-1][:1500]
        step_s, agreement = _select_step(likely[:300], probability[likely[:300]])
        step_error = probability[likely] @ np.minimum(np.abs(np.log(_STEPS_S[likely] / _STEPS_S[likely[0]])), 0.1)
        if agreement > 0.988 and step_error < 0.005 and len(requests_s) > 5:
            break
        log_applied = np.log(_count_steps(likely, candidates_s) * _STEPS_S[likely, None])
        predicted = intercept[likely, None] + gamma[likely, None] * log_applied
        bins = np.rint((predicted - predicted[0]) / _SIGNAL_RESOLUTION).astype(int)
        entropies = [scipy.special.entr(np.bincount(b - b.min(), probability[likely])).sum() for b in bins.T]
        next_s = float(candidates_s[np.argmax(entropies)])
    follows_exposure = np.ptp(log_signals) > 0.25
    return step_s if follows_exposure and residual < 1.5 * _RELATIVE_NOISES[-1] else 0.0


def _count_steps(hypotheses: np.ndarray, requests_s: np.ndarray) -> np.ndarray:
    """Return the applied step counts, of shape (hypotheses, requests)."""
    return np.maximum(np.floor(requests_s / _STEPS_S[hypotheses, None] + _ROUNDING_OFFSETS[hypotheses, None]), 1)


def _fit_hypotheses(
    requests_s: np.ndarray, log_signals: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Fit log signal = intercept + gamma · log(applied exposure) under each hypothesis.

    Returns each hypothesis's probability, intercept and gamma, and the rms residual of the most probable one.
    """
    log_applied = np.log(_count_steps(np.arange(len(_STEPS_S)), requests_s) * _STEPS_S[:, None])
    x, y = log_applied - log_applied.mean(axis=1, keepdims=True), log_signals - log_signals.mean()
    variance = _RELATIVE_NOISES[:, None] ** 2
    precision = np.sum(x**2, axis=1) / variance + _GAMMA_PRIOR_WIDTH**-2
    gamma = 1 + np.sum(x * (y - x), axis=1) / variance / precision
    squared_residual = np.sum((y - gamma[..., None] * x) ** 2, axis=2)
    cost = squared_residual / variance + ((gamma - 1) / _GAMMA_PRIOR_WIDTH) ** 2
    joint = scipy.special.softmax(-(cost + np.log(precision) + (len(y) - 1) * np.log(variance)) / 2)
    probability, best_gamma = joint.sum(axis=0), gamma[np.unravel_index(joint.argmax(), joint.shape)[0]]
    intercept = log_signals.mean() - best_gamma * log_applied.mean(axis=1)
    return probability, intercept, best_gamma, float(np.sqrt(squared_residual.flat[joint.argmax()] / len(y)))


def _select_step(hypotheses: np.ndarray, probability: np.ndarray) -> tuple[float, float]:
    """Return the step whose n-th multiple most probably gives n steps, and that probability, weighted by 1/n²."""
    counts = np.arange(1, 41)
    candidates_s = _STEPS_S[hypotheses[0]] * np.linspace(0.96, 1.04, 81)
    is_exact = (
        _count_steps(hypotheses, np.outer(candidates_s, counts).ravel()).reshape(len(hypotheses), -1, 40) == counts
    )
    agreement = np.average(np.average(is_exact, 2, counts**-2.0), 0, probability)
    return float(np.median(candidates_s[agreement > agreement.max() - 1e-4])), float(agreement.max())
