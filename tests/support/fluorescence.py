"""Frames of a fluorescence camera that looks at randomly loaded traps."""

import numpy as np


def simulate_fluorescence(trap_xy, frame_count, angle_deg=8.0, mirrored=False, photon_count=150, seed=0):
    """Return uint16 frames with uneven brightness, stray light and a hot pixel, and the true loadings."""
    rng, points = np.random.default_rng(seed), (trap_xy - trap_xy.mean(axis=0)) @ [-1 if mirrored else 1, 1j]
    points *= 0.5 * np.exp(1j * np.radians(angle_deg))
    side = int(2 * np.abs(points).max()) + 16
    y, x = np.mgrid[:side, :side] - side / 2
    spots = np.exp(-(np.abs(1.02 * x + 1j * y - points[:, None, None]) ** 2) / (2 * 1.2**2)) / (2 * np.pi * 1.2**2)
    loadings = rng.random((frame_count, len(points))) < 0.55
    mean = np.tensordot(loadings * photon_count * rng.uniform(0.6, 1.4, len(points)), spots, 1) + 2 + x / side
    mean[:, 2, 3] = 300
    return (rng.poisson(mean) + rng.normal(100, 1.5, mean.shape)).astype(np.uint16), loadings
