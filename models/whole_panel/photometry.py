"""Aperture photometry of spots in a linear intensity image. Positions are in the image's own pixels."""

import numpy as np
import scipy

from holo_lab.core.records import Roi

_MAX_CENTROID_ITERATIONS = 8
_CENTROID_TOLERANCE_PX = 0.02
_WAIST_ITERATION_COUNT = 4


def build_disc_mask(shape: tuple[int, ...], xy: np.ndarray, radius_px: float) -> tuple[Roi, np.ndarray]:
    """Return the bounding box of a disc at `xy` in an image of this `shape`, and each box pixel's coverage, 0 to 1."""
    box = Roi.from_centre(xy, 2 * int(radius_px) + 4, (shape[0], shape[1]))
    y, x = np.ogrid[box.slices]
    return box, np.clip(radius_px + 0.5 - np.hypot(x - xy[0], y - xy[1]), 0, 1)


def integrate_discs(frames: np.ndarray, xy: np.ndarray, radius_px: np.ndarray) -> np.ndarray:
    """Sum `frames` (frames, rows, columns) over discs at `xy` (spots, 2). The result has shape (frames, spots)."""
    discs = (build_disc_mask(frames.shape[1:], centre, radius) for centre, radius in zip(xy, radius_px, strict=True))
    return np.array([(frames[:, *box.slices] * mask).sum(axis=(1, 2)) for box, mask in discs]).T


def find_centroids(intensity: np.ndarray, xy: np.ndarray, radius_px: np.ndarray) -> np.ndarray:
    """Return the centroids (spots, 2) that a mean shift with discs of `radius_px` converges to from `xy`."""
    centroids = xy.astype(float)
    for centroid, radius in zip(centroids, radius_px, strict=True):
        for _ in range(_MAX_CENTROID_ITERATIONS):
            box, mask = build_disc_mask(intensity.shape, centroid, radius)
            patch = np.maximum(intensity[box.slices], 0) * mask
            if (total := patch.sum()) <= 0:
                break
            moment = np.array([patch.sum(axis=0) @ np.arange(box.width), patch.sum(axis=1) @ np.arange(box.height)])
            step = moment / total + box[:2] - centroid
            centroid += step
            if np.abs(step).max() < _CENTROID_TOLERANCE_PX:
                break
    return centroids


def fit_waists(intensity: np.ndarray, xy: np.ndarray, radius_px: float, blur_px: float = 0.0) -> np.ndarray:
    """Return the 1/e² radii (spots, 2) along x and y of Gaussians fitted within `radius_px` of the centroids `xy`.

    `intensity` has no background. A Gaussian blur of `blur_px` is taken off. A failed fit gives NaN.
    """
    reach = int(radius_px) + 1
    offsets = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1).T
    pixel_xy = np.rint(xy).astype(int)[:, None] + offsets
    clipped_xy = np.clip(pixel_xy, 0, np.array(intensity.shape[::-1]) - 1)
    squares = ((pixel_xy - xy[:, None]) / radius_px) ** 2
    is_used = (pixel_xy == clipped_xy).all(axis=2) & (squares.sum(axis=2) <= max(1, 2.25 / radius_px**2))
    values = intensity[clipped_xy[..., 1], clipped_xy[..., 0]] * is_used
    values = values / np.maximum(values.max(axis=1, keepdims=True), 1e-30)
    design = np.concatenate([np.ones((*is_used.shape, 1)), -2 * squares], axis=2)
    # The parameters are log(peak) and (radius_px / waist)². Gauss–Newton starts from a fit to the core's logarithm.
    model, parameters = np.where(values > 0.2, values, 0), np.zeros((len(xy), 3))
    residual = model * np.log(np.maximum(values, 0.2))
    for _ in range(_WAIST_ITERATION_COUNT):
        jacobian = design * model[..., None]
        transposed = jacobian.swapaxes(1, 2)
        parameters += np.linalg.solve(transposed @ jacobian + 1e-9 * np.eye(3), transposed @ residual[..., None])[
            ..., 0
        ]
        model = np.exp(np.clip(design @ parameters[..., None], -30, 3)[..., 0]) * is_used
        residual = values - model
    squared_waist = radius_px**2 / np.where(parameters[:, 1:] > 0.1, parameters[:, 1:], np.nan) - 4 * blur_px**2
    return np.sqrt(np.where(squared_waist > 0, squared_waist, np.nan))


def find_common_offset(intensity: np.ndarray, xy: np.ndarray, radius_px: float, max_offset_px: float) -> np.ndarray:
    """Return the shift (x, y), of at most `max_offset_px`, that maximises the power in the discs at `xy`."""
    margin = int(max_offset_px + radius_px) + 1
    padded, nearest_xy = np.pad(intensity, 2 * margin), np.rint(xy).astype(int)
    corners = np.clip(nearest_xy, -margin, np.array(intensity.shape[::-1]) + margin - 1) + margin
    patch_sum = np.zeros((2 * margin + 1, 2 * margin + 1), np.float32)
    for x, y in corners:
        patch_sum += padded[y : y + 2 * margin + 1, x : x + 2 * margin + 1]
    y, x = np.mgrid[-margin : margin + 1, -margin : margin + 1]
    score = np.where(np.hypot(x, y) <= max_offset_px, scipy.ndimage.gaussian_filter(patch_sum, radius_px / 2), -np.inf)
    return np.array([x.flat[score.argmax()], y.flat[score.argmax()]]) + (nearest_xy - xy).mean(axis=0)


def estimate_background(intensity: np.ndarray) -> float:
    """Return the background of `intensity` as a clipped mean, which unlike a median resolves fractions of a count."""
    sample = intensity[:: 1 + len(intensity) // 200, :: 1 + intensity.shape[1] // 200]
    low, median = np.quantile(sample, [0.02, 0.5])
    return float(sample[sample <= median + 1.5 * (median - low)].mean())
