"""The SLM's phase response and crosstalk, fitted to the power that gratings of known grey levels diffract."""

from dataclasses import dataclass

import numpy as np
import scipy  # its submodules load on first use, and loading a calibration uses none

from holo_lab.core.storage import Array, stored_record

PHASE_STEP_COUNT = 1024
"""The number of equal steps of 2π in a table from phase to grey level."""
PERIOD_SAMPLE_COUNT = 128
_KNOTS = np.linspace(0, 1, 9)
_INITIAL_STROKES_CYCLES = (0.5, 0.8, 1.2, 1.6, 2.1, 2.7)


@stored_record(fit_residual="misfit")
@dataclass(frozen=True)
class SlmResponse:
    """The phase response of an SLM.

    Attributes:
        phase_rad: The phase of each grey level.
        crosstalk_px: The rms width by which a pixel's phase spreads to its neighbours.
        fit_residual: The fit's rms error, as a fraction of the brightest grating's power.
    """

    phase_rad: Array
    crosstalk_px: float
    fit_residual: float

    def compute_level_table(self, dtype: np.dtype) -> np.ndarray:
        """Return the nearest grey level (PHASE_STEP_COUNT,) to each step of the 2π at the centre of the stroke."""
        cycles = (np.arange(PHASE_STEP_COUNT) + 0.5) / PHASE_STEP_COUNT - 0.5
        phase_rad = self.phase_rad[-1] / 2 + 2 * np.pi * cycles
        return np.rint(np.interp(phase_rad, self.phase_rad, np.arange(self.phase_rad.size))).astype(dtype)


def compute_crosstalk_fractions(crosstalk_px: float) -> np.ndarray:
    """Return the fractions (2,) of a pixel's phase that couple to its first and second neighbour along one axis.

    The kernel is binomial, with an rms width of `crosstalk_px` and the support of the whole-panel twin's.
    """
    coupling = crosstalk_px**2 / 4
    return np.array([2 * coupling * (1 - 2 * coupling), coupling**2])


def compute_first_order_efficiency(phase_rad: np.ndarray, cycles_xy: np.ndarray, crosstalk_px: float) -> np.ndarray:
    """Return the efficiencies (n,) of gratings of frequency `cycles_xy` per pixel, after smoothing by crosstalk.

    `phase_rad` (n, PERIOD_SAMPLE_COUNT) holds one period of each grating.
    """
    harmonics = np.arange(PERIOD_SAMPLE_COUNT // 2 + 1)
    angles_rad = 2 * np.pi * np.outer(harmonics, cycles_xy)[..., None] * [1, 2]
    transfer = (1 - 2 * (1 - np.cos(angles_rad)) @ compute_crosstalk_fractions(crosstalk_px)).prod(axis=1)
    smoothed_rad = np.fft.irfft(np.fft.rfft(phase_rad) * transfer)
    first_harmonic = np.exp(-2j * np.pi * np.arange(PERIOD_SAMPLE_COUNT) / PERIOD_SAMPLE_COUNT)
    return np.abs(np.exp(1j * smoothed_rad) @ first_harmonic) ** 2 / PERIOD_SAMPLE_COUNT**2


def fit_slm_response(
    profiles: np.ndarray, exposures: np.ndarray, counts: np.ndarray, cycles_xy: np.ndarray, level_count: int
) -> SlmResponse:
    """Fit a monotonic phase response, the crosstalk and the camera's gamma.

    Args:
        profiles: (n, PERIOD_SAMPLE_COUNT) grey levels of one period of each grating, as fractions of the range.
        exposures: (n,) relative exposures.
        counts: (n,) signals of the first order.
        cycles_xy: The gratings' frequency, in cycles per pixel.
        level_count: The number of grey levels of the SLM.
    """
    counts = counts / counts.max()

    def create_curve(log_increments: np.ndarray) -> scipy.interpolate.PchipInterpolator:
        return scipy.interpolate.PchipInterpolator(_KNOTS, np.concatenate([[0], np.cumsum(np.exp(log_increments))]))

    def compute_data_residuals(x: np.ndarray) -> np.ndarray:
        log_gain, log_gamma, crosstalk_px = x[:3]
        energy = compute_first_order_efficiency(create_curve(x[3:])(profiles), cycles_xy, crosstalk_px) * exposures
        return np.exp(log_gain) * (energy + 1e-6) ** np.exp(log_gamma) - counts

    def compute_residuals(x: np.ndarray) -> np.ndarray:
        priors = [x[1] / 0.3, x[2] - 0.5, *np.diff(x[3:], 2) / 0.5, *np.diff(x[3:])]
        return np.concatenate([compute_data_residuals(x) / (0.008 + 0.02 * counts), priors])

    initial_points = [
        np.array([0, 0, 0.5, *np.full(8, np.log(stroke * 2 * np.pi / 8))]) for stroke in _INITIAL_STROKES_CYCLES
    ]
    fits = [scipy.optimize.least_squares(compute_residuals, x, bounds=(-6, 3), max_nfev=30) for x in initial_points]
    solution = min(fits, key=lambda fit: fit.cost).x
    return SlmResponse(
        phase_rad=create_curve(solution[3:])(np.linspace(0, 1, level_count)).astype(np.float32),
        crosstalk_px=float(abs(solution[2])),
        fit_residual=float(np.sqrt(np.mean(compute_data_residuals(solution) ** 2))),
    )
