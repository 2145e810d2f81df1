"""The pattern that the SLM displays wherever and whenever it has no hologram."""

from functools import lru_cache

import numpy as np

_CHIRP_CYCLES_PER_PX = (0.13, 0.21)


def get_level_dtype(bit_depth: int) -> np.dtype:
    """Return the smallest unsigned integer type that holds `bit_depth` bits."""
    return np.dtype(np.uint8 if bit_depth <= 8 else np.uint16)


@lru_cache(maxsize=4)
def create_idle_levels(shape: tuple[int, int], bit_depth: int, axis: int = 1) -> np.ndarray:
    """Return the read-only grey levels, of `shape` (rows, columns), of a chirped grating along the array `axis`.

    A flat panel would focus the whole beam into a point. The chirp spreads it along a line, and all of its
    orders stay on that line whatever the phase response is, so an ROI off the line stays dark.
    """
    position = np.arange(shape[axis])
    low, high = _CHIRP_CYCLES_PER_PX
    cycles = low * position + (high - low) * position**2 / (2 * shape[axis])
    line = (cycles % 1 * 0.85 * 2**bit_depth).astype(get_level_dtype(bit_depth))
    levels = np.broadcast_to(np.expand_dims(line, 1 - axis), shape).copy()
    levels.flags.writeable = False
    return levels
