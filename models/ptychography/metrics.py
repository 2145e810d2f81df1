"""Compare a reconstruction with a known object. `truth` is (2, size, size): intensity and phase / 2π, from 0 to 1."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.metrics import structural_similarity


class ReconstructionScores(NamedTuple):
    """PSNR in dB, and SSIM. The field names are keys of the experiment's JSON output."""

    intensity_db: float
    intensity_ssim: float
    amplitude_db: float
    phase_db: float
    phase_ssim: float
    leak: float
    """Phase-to-amplitude crosstalk: the fraction of the RMS amplitude error that the true phase's detail explains."""


def align_to_truth(sample: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the complex `sample` in the form of `truth`: at its best scale and global phase, and unwrapped to it."""
    amplitude = np.abs(sample)
    amplitude = amplitude * np.vdot(amplitude, np.sqrt(truth[0])) / (np.vdot(amplitude, amplitude) + 1e-20)
    error = np.exp(1j * (np.angle(sample) - 2 * np.pi * truth[1]))
    return np.stack([amplitude**2, truth[1] + np.angle(error * error.sum().conj()) / (2 * np.pi)])


def score_reconstruction(sample: np.ndarray, truth: np.ndarray, border_px: int = 0) -> ReconstructionScores:
    """Score the complex `sample` against `truth`, excluding `border_px` pixels on every side."""
    inner = slice(border_px, len(sample) - border_px)
    truth = truth[:, inner, inner].astype(float)
    estimate = align_to_truth(sample[inner, inner], truth)
    amplitude_error = np.sqrt(estimate[0]) - np.sqrt(truth[0])
    return ReconstructionScores(
        intensity_db=_compute_psnr_db(estimate[0] - truth[0]),
        intensity_ssim=structural_similarity(estimate[0], truth[0], data_range=1.0),
        amplitude_db=_compute_psnr_db(amplitude_error),
        phase_db=_compute_psnr_db(estimate[1] - truth[1]),
        phase_ssim=structural_similarity(estimate[1], truth[1], data_range=1.0),
        leak=_compute_phase_crosstalk(amplitude_error, truth),
    )


def _compute_psnr_db(error: np.ndarray) -> float:
    """The peak value is 1."""
    return float(-10 * np.log10(np.mean(error**2) + 1e-20))


def _compute_phase_crosstalk(error: np.ndarray, truth: np.ndarray) -> float:
    phasor = np.exp(2j * np.pi * truth[1])
    features = [np.abs(ndimage.gaussian_filter(phasor, sigma)) for sigma in (1, 2, 4)]
    features += [ndimage.gaussian_laplace(truth[1], sigma) for sigma in (1, 2, 4)]
    basis = np.stack([((image - image.mean()) * np.sqrt(truth[0])).ravel() for image in features], axis=1)
    return float(np.linalg.norm(basis @ np.linalg.lstsq(basis, error.ravel())[0]) / (np.linalg.norm(error) + 1e-20))
