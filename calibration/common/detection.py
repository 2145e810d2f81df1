"""Detection of spots and clipping in raw frames, without any calibration of the camera."""

from dataclasses import dataclass

import numpy as np
import scipy

NEIGHBOUR_FOOTPRINT = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], bool)


@dataclass(frozen=True)
class DetectedSpot:
    """A spot in one frame.

    Attributes:
        xy: The centroid, in the frame's pixels.
        peak_counts: The smoothed peak above the background.
        width_px: The square root of the area above half maximum.
        touches_edge: Whether the spot reaches the frame's edge, which biases `xy`.
    """

    xy: np.ndarray
    peak_counts: float
    width_px: float
    is_saturated: bool
    touches_edge: bool


def remove_hot_pixels(frame: np.ndarray) -> np.ndarray:
    """Return `frame` as float32, with each pixel limited to the maximum of its eight neighbours."""
    neighbour_max = scipy.ndimage.maximum_filter(frame, footprint=NEIGHBOUR_FOOTPRINT, mode="mirror")
    return np.minimum(frame, neighbour_max).astype(np.float32)


def compute_block_means(image: np.ndarray, block_px: int) -> np.ndarray:
    """Return the mean of each complete `block_px` × `block_px` block of a 2-D image."""
    row_count, column_count = (size // block_px for size in image.shape)
    cropped = image[: row_count * block_px, : column_count * block_px]
    return cropped.reshape(row_count, block_px, column_count, block_px).mean(axis=(1, 3))


def estimate_background_level(frame: np.ndarray) -> float:
    """Return the lower quartile of the block means of `frame`, in counts."""
    return float(np.quantile(compute_block_means(frame, max(1, min(frame.shape) // 10)), 0.25))


def detect_clipping_level(frame: np.ndarray, max_counts: float) -> float | None:
    """Return the raw value at which `frame` is clipped, or None. A camera can saturate well below `max_counts`."""
    frame = remove_hot_pixels(frame)
    low, high = float(frame.min()), float(frame.max())
    near_peak = frame[frame >= high - 0.05 * (high - low)]
    # An unclipped spot has 7% of its half-maximum area within 5% of its peak.
    if high - low > 0.05 * max_counts and near_peak.size >= max(6, 0.25 * np.count_nonzero(frame > (low + high) / 2)):
        level = np.median(near_peak)
        return float(level - 6 * np.median(np.abs(near_peak - level)))
    return max_counts if high >= max_counts else None


def find_brightest_spot(
    frame: np.ndarray, max_counts: float, baseline: np.ndarray | None = None
) -> DetectedSpot | None:
    """Return the brightest spot in `frame`, or None if there is none above the noise.

    Args:
        frame: A raw frame.
        max_counts: The camera's largest raw value.
        baseline: A raw frame of the same window. Its signal, such as the zero order, is ignored.
    """
    if baseline is None:
        signal = score = scipy.ndimage.uniform_filter(remove_hot_pixels(frame), 3) - estimate_background_level(frame)
    else:
        total, static = (
            scipy.ndimage.uniform_filter(raw.astype(np.float32), 3) - estimate_background_level(raw)
            for raw in (frame, baseline)
        )
        signal, score = total - static, total - 2 * np.maximum(scipy.ndimage.maximum_filter(static, 5), 0)
    noise = 1.48 * np.median(np.abs(signal[::3, 3::3] - signal[::3, :-3:3]))
    if score.max() < max(6 * noise, 0.004 * max_counts):
        return None
    regions, _ = scipy.ndimage.label((signal > signal.flat[score.argmax()] / 2) & (score > 0))
    rows, columns = np.nonzero(regions)
    labels, values = regions[rows, columns], signal[rows, columns]
    in_spot = labels == np.bincount(labels, np.maximum(score[rows, columns] - score.max() / 4, 0)).argmax()
    rows, columns, values = rows[in_spot], columns[in_spot], values[in_spot]
    weights = values - values.min() + 1e-3
    patch = frame[max(rows.min() - 2, 0) : rows.max() + 3, max(columns.min() - 2, 0) : columns.max() + 3]
    return DetectedSpot(
        xy=np.array([columns @ weights, rows @ weights]) / weights.sum(),
        peak_counts=float(values.max()),
        width_px=float(np.sqrt(values.size)),
        is_saturated=detect_clipping_level(patch, max_counts) is not None,
        touches_edge=min(rows.min(), columns.min()) == 0
        or rows.max() == frame.shape[0] - 1
        or columns.max() == frame.shape[1] - 1,
    )
