"""Judge a fit by how well it predicts frames that were left out of it."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from holo_lab.models.ptychography.geometry import ScanGeometry
from holo_lab.models.ptychography.solvers.loss import compute_residual, fit_gain_and_background

_MIN_RESOLVED_CORRELATION = 0.3


@dataclass(frozen=True, kw_only=True)
class HoldoutScore:
    """The agreement of left-out frames with their prediction."""

    frame_count: int
    residual: float
    """‖model amplitude − √I‖ / ‖√I‖, with one gain and one background fitted to each frame."""
    unexplained_fraction: float
    """The unpredicted fraction of the frames' contrast beyond the mean bright-field image and noise, from 0 to 1."""
    resolution_m: float
    """The period of the highest frequency in the outermost frame that is predicted."""


def select_holdout_frames(scan: ScanGeometry, stride: int) -> np.ndarray:
    """Return the ascending indices of about one frame in `stride`, at all distances from the axis.

    No two are neighbours, so the remaining frames still cover their windows. The innermost frame is never selected.
    """
    first_sources = np.searchsorted(scan.source_frame_index, np.arange(scan.frame_count))
    centres, order = (
        scan.window_centres[first_sources] @ [1j, 1],
        np.argsort(scan.off_axis_radii.round(6), kind="stable"),
    )
    spacing = np.median(np.sort(np.abs(centres[:, None] - centres[order[:25]]), axis=0)[1])
    selected: list[int] = []
    for start in range(min(stride // 2, scan.frame_count // 2), scan.frame_count, stride):
        group = order[start : start + stride]
        selected += [index for index in group if np.all(np.abs(centres[selected] - centres[index]) > 1.2 * spacing)][:1]
    return np.sort(selected)


def score_holdout(
    scan: ScanGeometry, predicted: np.ndarray, measured: np.ndarray, stray_patterns: np.ndarray
) -> HoldoutScore:
    """Compare the amplitudes `predicted` and `measured` (frames, frame_px, frame_px) of the left-out frames `scan`.

    Any geometry predicts a multiple of the bright-field image, so `stray_patterns` are projected out of both. Both
    are smoothed to the pupil's resolution, which removes most of the camera's noise.
    """
    sigma_px = np.clip(0.2 / scan.pupil_radius, 1, measured.shape[-1] / 16)
    images = np.concatenate([predicted**2, measured**2, stray_patterns.reshape(-1, *measured.shape[1:])])
    rows = ndimage.gaussian_filter(images, (0, sigma_px, sigma_px)).reshape(len(images), -1).astype(float)
    model, frames, patterns = np.split(rows, [len(measured), 2 * len(measured)])
    basis = np.linalg.qr(np.vstack([patterns, np.ones(rows.shape[1])]).T)[0]
    weights = 1 / (frames.mean(axis=1) + 1e-20)  # the inverse variance of photon noise
    model, frames = (values - values @ basis @ basis.T for values in (model, frames))
    energies = np.vecdot(frames, frames)
    correlations = np.maximum(np.vecdot(model, frames), 0) / np.sqrt(np.vecdot(model, model) * energies + 1e-60)
    # Second differences along both axes leave little but white noise, whose variance they multiply by 36.
    noise = np.mean(np.diff(np.diff(measured**2, 2, axis=1), 2, axis=2) ** 2, axis=(1, 2), dtype=float) / 36
    noise = np.minimum(noise * measured[0].size / (4 * np.pi * sigma_px**2), energies * (1 - correlations**2))
    signal = max(weights @ (energies - noise), 0.2 * weights @ energies) + 1e-30
    reach = scan.off_axis_radii[correlations > _MIN_RESOLVED_CORRELATION].max(initial=0) * scan.pupil_radius
    reach = min(reach, np.abs(scan.window_centres).max())
    return HoldoutScore(
        frame_count=len(measured),
        residual=compute_residual(fit_gain_and_background(predicted, measured), measured) if measured.any() else 0.0,
        unexplained_fraction=max(0.0, float(1 - weights @ (energies * correlations**2) / signal)),
        resolution_m=float(scan.pixel_m / (reach + scan.pupil_radius)),
    )
