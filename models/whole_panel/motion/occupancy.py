"""Which traps hold an atom, from the frames of a fluorescence camera that is registered to the trap sites."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from holo_lab.core.errors import InputError
from holo_lab.core.storage import Array, stored_record

MIN_FRAME_COUNT = 20
_ANGLE_COUNT = 360
_MAX_REGISTRATION_ERROR_PITCHES = 0.3
_MAX_ORIENTATION_ERROR_DEG = 25
_PRIOR_FRAME_COUNT = 3
"""The weight, in frames, of all sites' pooled statistics in those of each site."""


@stored_record("OccupancyDetector")
@dataclass(frozen=True)
class OccupancyDetector:
    """A threshold on the fluorescence of each of n traps.

    Attributes:
        trap_xy: The traps' positions (n, 2), in sensor pixels.
        site_xy: Their positions in the fluorescence frames.
        frame_shape: The frames' (rows, columns).
        width_px: The rms width of the Gaussian that weights each site's pixels.
        threshold: Each site's threshold on its weighted sum, in counts above the frame's background.
        error_rate: The expected fraction of wrong decisions at each site.
        fill_fraction: The fraction of the fitted frames in which each site held an atom.
    """

    trap_xy: Array
    site_xy: Array
    frame_shape: tuple[int, int]
    width_px: float
    threshold: Array
    error_rate: Array
    fill_fraction: Array

    def __repr__(self) -> str:
        return f"<OccupancyDetector: {self.summary()}>"

    def detect_atoms(self, frame: np.ndarray) -> np.ndarray:
        """Return whether each trap holds an atom in `frame` (rows, columns)."""
        if frame.shape != self.frame_shape or frame.dtype.kind not in "uif" or not np.isfinite(frame).all():
            raise InputError(
                f"The frame is {frame.dtype} of shape {frame.shape}. Give finite counts of shape {self.frame_shape}, "
                "like the frames that the detector was fitted to."
            )
        return _measure_signals(self._weights, frame[None])[0] > self.threshold

    def summary(self) -> str:
        """Return the filling and the error rates as one line of text."""
        worst = int(self.error_rate.argmax())
        return (
            f"{len(self.threshold)} sites, {self.fill_fraction.mean():.0%} filled. Expected error rate "
            f"{self.error_rate.mean():.2%}, and at worst {self.error_rate[worst]:.2%} at trap {worst + 1}."
        )

    def to_metrics_dict(self) -> dict[str, list]:
        """Return the values of each site under their JSON keys."""
        return {name: getattr(self, name).tolist() for name in ("site_xy", "threshold", "error_rate", "fill_fraction")}

    @cached_property
    def _weights(self) -> "scipy.sparse.csr_array":
        return _build_weights(self.site_xy, self.width_px, self.frame_shape)


def fit_occupancy_detector(
    trap_xy: np.ndarray, frames: np.ndarray, angle_deg: float | None = None, mirrored: bool = False
) -> OccupancyDetector:
    """Register `frames` (count, rows, columns) of random loadings to `trap_xy` (n, 2), and fit the thresholds.

    A symmetric array matches the frames in several orientations, and then needs `angle_deg`: roughly the rotation from
    the sensor's x axis towards its y axis that gives the frames, after x is reversed if `mirrored`.
    """
    if frames.ndim != 3 or len(frames) < MIN_FRAME_COUNT or frames.dtype.kind not in "uif":
        raise InputError(
            f"The frames are {frames.dtype} of shape {frames.shape}. Give at least {MIN_FRAME_COUNT} grey frames of "
            "random loadings, as (frames, rows, columns)."
        )
    if not np.isfinite(frames).all():
        raise InputError("The frames hold values that are not finite. Give camera counts.")
    peak_xy, width_px = _find_sites(frames, len(trap_xy))
    site_xy = _register_sites(trap_xy, peak_xy, angle_deg, mirrored)
    shape = frames.shape[1], frames.shape[2]
    threshold, error_rate, fill_fraction = _fit_thresholds(
        _measure_signals(_build_weights(site_xy, width_px, shape), frames)
    )
    return OccupancyDetector(trap_xy, site_xy, shape, width_px, threshold, error_rate, fill_fraction)


def _find_sites(frames: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """Return the positions (count, 2) at which the light varies most between frames, and the spots' rms width.

    The covariance of neighbouring pixels contains neither hot pixels, nor static stray light, nor pixel noise.
    """
    mean, covariance = frames.mean(axis=0, dtype=np.float32), np.zeros(frames.shape[1:], np.float32)
    kernel = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]], np.float32)
    for frame in frames:
        deviation = frame - mean
        deviation -= np.median(deviation)
        covariance += deviation * scipy.ndimage.convolve(deviation, kernel, mode="constant")
    image = scipy.ndimage.gaussian_filter(covariance, 1.0)
    rows, columns = np.nonzero(image == scipy.ndimage.maximum_filter(image, 3))
    order = np.argsort(-image[rows, columns])[:count]
    noise = 1.5 * np.median(np.abs(image - np.median(image)))
    rows, columns = rows[order], columns[order]
    if (found_count := int(np.sum(image[rows, columns] > np.median(image) + 1.5 * noise))) < count:
        raise InputError(
            f"The frames show {found_count} sites whose light varies, but the array has {count} traps. Give more "
            "frames, in which every trap is seen, and is sometimes empty."
        )
    log_image = np.pad(np.log(np.maximum(image, 1e-3 * image[rows, columns].min())), 1, "edge")
    centre, offsets, curvatures = log_image[rows + 1, columns + 1], [], []
    for dy, dx in ((0, 1), (1, 0)):
        after, before = log_image[rows + 1 + dy, columns + 1 + dx], log_image[rows + 1 - dy, columns + 1 - dx]
        curvatures.append(np.maximum(2 * centre - after - before, 1e-3))
        offsets.append((after - before) / (2 * curvatures[-1]))
    # The covariance has half the spot's variance, and the filter has added one.
    width_px = float(np.sqrt(max(2 * (1 / np.median(curvatures) - 1), 0.5)))
    return np.column_stack([columns, rows]) + np.transpose(offsets), width_px


def _register_sites(trap_xy: np.ndarray, peak_xy: np.ndarray, angle_deg: float | None, mirrored: bool) -> np.ndarray:
    """Return `peak_xy` in the order of `trap_xy`, which an affine map takes onto them."""
    if len(trap_xy) == 1:
        return peak_xy
    tree, design = scipy.spatial.KDTree(peak_xy), np.column_stack([trap_xy, np.ones(len(trap_xy))])
    pitch_px = np.median(tree.query(peak_xy, 2)[0][:, 1])
    traps, peaks = (xy @ [1, 1j] for xy in (trap_xy, peak_xy))
    traps = (traps - traps.mean()) * peaks.std() / traps.std()
    angles_deg, matches = np.arange(_ANGLE_COUNT) * 360 / _ANGLE_COUNT, []
    for is_mirrored in (False, True):
        rotated = np.outer(np.exp(1j * np.radians(angles_deg)), -traps.conj() if is_mirrored else traps) + peaks.mean()
        distance_px, nearest = tree.query(np.stack([rotated.real, rotated.imag], axis=-1))
        score = distance_px.mean(axis=1)
        is_candidate = (score <= np.minimum(np.roll(score, 1), np.roll(score, -1))) & (score < 0.5 * pitch_px)
        for index in np.flatnonzero(is_candidate):
            order = nearest[index]
            for _ in range(8):  # iterative closest points
                error_px, order = tree.query(design @ np.linalg.lstsq(design, peak_xy[order])[0])
            if error_px.max() < _MAX_REGISTRATION_ERROR_PITCHES * pitch_px and len(set(order)) == len(order):
                matches.append((is_mirrored, float(angles_deg[index]), tuple(order)))
    if not matches:
        raise InputError(
            "The sites in the frames do not match the array at any rotation. Give frames of this array, in which "
            "every trap is resolved."
        )
    choices = ", ".join(f"{angle:g}°{' mirrored' * is_mirrored}" for is_mirrored, angle, _ in matches[:12])
    if angle_deg is not None:
        errors = [abs((angle - angle_deg + 180) % 360 - 180) + 360 * (flag != mirrored) for flag, angle, _ in matches]
        if not min(errors) <= _MAX_ORIENTATION_ERROR_DEG:
            raise InputError(
                f"The frames do not match the array at {angle_deg:g}°{' mirrored' * mirrored}, but at {choices}."
            )
        matches = [matches[int(np.argmin(errors))]]
    if len({order for *_, order in matches}) > 1:
        raise InputError(
            f"The array is symmetric, so the frames match it at {choices}. Give the fluorescence camera's approximate "
            "angle, and whether it is mirrored."
        )
    return peak_xy[list(matches[0][2])]


def _build_weights(site_xy: np.ndarray, width_px: float, shape: tuple[int, int]) -> "scipy.sparse.csr_array":
    """Return the matrix (sites, pixels) of Gaussian weights."""
    offsets = np.arange(-(radius := int(np.ceil(2.5 * width_px))), radius + 1)
    x, y = np.rint(site_xy.T).astype(int)[..., None, None] + np.array(np.meshgrid(offsets, offsets))[:, None]
    weights = np.exp(-((x - site_xy[:, :1, None]) ** 2 + (y - site_xy[:, 1:, None]) ** 2) / (2 * width_px**2))
    is_inside = (x >= 0) & (x < shape[1]) & (y >= 0) & (y < shape[0])
    indices = np.nonzero(is_inside)[0], (y * shape[1] + x)[is_inside]
    return scipy.sparse.csr_array((weights[is_inside], indices), (len(site_xy), shape[0] * shape[1]))


def _measure_signals(weights: "scipy.sparse.csr_array", frames: np.ndarray) -> np.ndarray:
    """Return each site's weighted sum (frames, sites) above the mean of the pixels that are furthest from any site."""
    pixel_weight, site_weight = weights.sum(axis=0), weights.sum(axis=1)
    is_background = pixel_weight <= np.quantile(pixel_weight, 0.2)
    return np.array([weights @ (flat := frame.ravel()) - site_weight * flat[is_background].mean() for frame in frames])


def _fit_thresholds(signals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit two Gaussians to each column of `signals`. Returns the thresholds, error rates and fill fractions."""
    is_bright = signals > np.mean(np.quantile(signals, [0.05, 0.95], axis=0), axis=0)
    membership = np.array([~is_bright, is_bright], float)
    for _ in range(30):  # expectation-maximisation
        count = membership.sum(axis=1, keepdims=True) + 1e-9
        mean = (membership * signals).sum(axis=1, keepdims=True) / count
        scatter = (membership * (signals - mean) ** 2).sum(axis=1, keepdims=True)
        pooled = np.median(scatter / count, axis=2, keepdims=True) + 1e-12 * (1 + signals.var())
        variance = (scatter + _PRIOR_FRAME_COUNT * pooled) / (np.maximum(count - 1, 0) + _PRIOR_FRAME_COUNT)
        share = (count + 1) / (len(signals) + 2)
        log_density = np.log(share) - np.log(variance) / 2 - (signals - mean) ** 2 / (2 * variance)
        membership = scipy.special.softmax(log_density, axis=0)
    candidates = mean[0] + np.linspace(0, 1, 101)[:, None] * (mean[1] - mean[0])
    tails = np.array([mean[0] - candidates, candidates - mean[1]]) / np.sqrt(variance)
    log_error = np.logaddexp(*(np.log(share) + scipy.special.log_ndtr(tails)))
    best = log_error.argmin(axis=0), np.arange(signals.shape[1])
    return candidates[best], np.exp(log_error[best]), count[1, 0] / len(signals)
