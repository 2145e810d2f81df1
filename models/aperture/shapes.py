"""Rasterization of drawn targets. Spots, lines, rings and brush strokes are all paths with a Gaussian profile."""

import numpy as np

SIGMA_PER_SPOT = 0.38
"""The Gaussian σ of a square aperture's spot, in units of the diffraction limit."""


def rasterize_path(path_xy: np.ndarray, sigma_px: float, size_px: int | tuple[int, int]) -> np.ndarray:
    """Return an image that is 1 on the polyline `path_xy` (n, 2), and a Gaussian beside it.

    `size_px` is its (rows, columns), or the side of a square.
    """
    points = np.asarray(path_xy, np.float32) @ np.array([1, 1j], np.complex64)
    y, x = (np.arange(size, dtype=np.float32) for size in np.broadcast_to(size_px, 2))
    pixels = x + 1j * y[:, None]
    distance = np.abs(pixels - points[0])
    for start, segment in zip(points, np.diff(points), strict=False):
        fraction = np.clip(((pixels - start) * segment.conjugate()).real / (abs(segment) ** 2 + 1e-9), 0, 1)
        np.minimum(distance, np.abs(pixels - start - fraction * segment), out=distance)
    return np.exp(-0.5 * (distance / sigma_px) ** 2)


def create_arc_path(centre_xy: np.ndarray, radius_px: float, turns: float = 1.0, start: float = 0.0) -> np.ndarray:
    """Return the points (25, 2) of an arc. Its length `turns` and its initial angle `start` are in units of 2π."""
    angles = 2 * np.pi * (start + np.linspace(0, turns, 25))
    return np.asarray(centre_xy) + radius_px * np.column_stack([np.cos(angles), np.sin(angles)])


def sample_drawing(roi_px: int, spot_px: float, rng: np.random.Generator) -> np.ndarray:
    """Return a (roi_px, roi_px) image of one to four spots, lines or arcs, with a peak of 1."""
    image = np.zeros((roi_px, roi_px), np.float32)
    for _ in range(rng.integers(1, 5)):
        path = rng.uniform(0.18, 0.82, (rng.choice([1, 1, 1, 2, 2, 3]), 2)) * roi_px
        if rng.random() < 0.2:
            path = create_arc_path(
                rng.uniform(0.42, 0.58, 2) * roi_px, rng.uniform(0.12, 0.3) * roi_px, *rng.uniform(0.3, 1.2, 2)
            )
        sigma_px = SIGMA_PER_SPOT * spot_px * rng.uniform(0.9, 1.3)
        np.maximum(image, rng.uniform(0.5, 1) * rasterize_path(path, sigma_px, roi_px), out=image)
    return image / image.max()
