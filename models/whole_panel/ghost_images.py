"""Ghost images: weak displaced copies of the whole pattern, from reflections in windows and filters.

A ghost is a row (x offset, y offset, relative power), with offsets in sensor pixels.
"""

import numpy as np
import scipy

from holo_lab.models.whole_panel.photometry import build_disc_mask

Ghosts = tuple[tuple[float, float, float], ...]

_MIN_RELATIVE_POWER = 0.005
_MIN_OFFSET_RADII = 4
"""Nearer light is the spot's own side lobes."""
_MIN_SAMPLE_COUNT = 20
_MAX_GHOST_COUNT = 4
_RADIUS_OVER_SIGMA = 2.8
"""Of a Gaussian spot whose main lobe ends at 2% of its peak."""


def find_ghost_images(intensity: np.ndarray, xy: np.ndarray, power: np.ndarray, radius_px: float) -> Ghosts:
    """Return the ghosts that all spots of an irregular array have in common.

    Args:
        intensity: (rows, columns) the array's image, above its background.
        xy: (n, 2) the spots' positions in it.
        power: (n,) their summed intensities.
        radius_px: The radius of their main lobes.
    """
    shape, is_clear, comb = intensity.shape, np.ones(intensity.shape, np.float32), np.zeros(intensity.shape, np.float32)
    for centre_xy in xy:
        box, mask = build_disc_mask(shape, centre_xy, 1.5 * radius_px)
        is_clear[box.slices] *= mask == 0
    np.add.at(comb, tuple(np.clip(np.rint(xy[:, ::-1]).astype(int), 0, np.array(shape) - 1).T), 1)
    spot_power = float(np.mean(power))
    max_intensity = 0.1 * spot_power * _RADIUS_OVER_SIGMA**2 / (2 * np.pi * radius_px**2)  # excludes other orders
    total, count = (
        scipy.signal.fftconvolve(image, comb[::-1, ::-1], "same")
        for image in (np.minimum(intensity, max_intensity) * is_clear, is_clear)
    )
    is_sampled = count > max(_MIN_SAMPLE_COUNT, len(xy) / 3)
    if not is_sampled.any():
        return ()
    mean = total / np.maximum(count, 1) / spot_power
    mean = np.where(is_sampled, mean - np.median(mean[is_sampled]), 0)
    # A matched filter, scaled to the power of a Gaussian spot.
    sigma_px = radius_px / _RADIUS_OVER_SIGMA
    relative_power = scipy.ndimage.gaussian_filter(mean, sigma_px) * 4 * np.pi * sigma_px**2
    threshold = max(_MIN_RELATIVE_POWER, 10 * np.median(np.abs(relative_power[is_sampled])))
    is_peak = relative_power == scipy.ndimage.maximum_filter(relative_power, 2 * round(radius_px) + 1)
    rows, columns = np.nonzero(is_peak & (relative_power > threshold))
    filtered = scipy.ndimage.gaussian_filter(intensity, sigma_px) * 4 * np.pi * sigma_px**2
    filtered = np.where(is_clear, filtered - np.median(filtered), np.nan)
    ghosts = []
    for offset_xy in np.column_stack([columns - shape[1] // 2, rows - shape[0] // 2]):
        # Stray orders raise the mean too, but lie beside only a few of the spots.
        samples = scipy.ndimage.map_coordinates(filtered, (xy + offset_xy).T[::-1], order=1, cval=np.nan) / power
        low, median = np.quantile(np.append(samples[np.isfinite(samples)], 0), [0.15, 0.5])
        if np.hypot(*offset_xy) > _MIN_OFFSET_RADII * radius_px and median > _MIN_RELATIVE_POWER and low > median / 2:
            ghosts.append((float(offset_xy[0]), float(offset_xy[1]), float(median)))
    return tuple(sorted(ghosts, key=lambda ghost: -ghost[2])[:_MAX_GHOST_COUNT])


def add_ghost_power(ghosts: Ghosts, xy: np.ndarray, power: np.ndarray, radius_px: float) -> np.ndarray:
    """Return `power` (n,) of spots at `xy` (n, 2), plus that of their `ghosts` within each main lobe of `radius_px`."""
    total = power.astype(float)
    for x, y, relative_power in ghosts:
        distance_px, source = scipy.spatial.KDTree(xy + np.array([x, y])).query(xy)
        squared_offset = (_RADIUS_OVER_SIGMA * np.minimum(distance_px / radius_px, 3)) ** 2
        total += relative_power * power[source] * scipy.special.chndtr(_RADIUS_OVER_SIGMA**2, 2, squared_offset)
    return total
