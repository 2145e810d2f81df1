"""The random distributions of Gladrow 2019: the f-matrices of Fig. 4 and the synthetic targets of Eq. 5."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from holo_lab.core.errors import InputError
from holo_lab.core.storage import stored_record

PHASE_SAMPLE_COUNT = 3
"""The number of f-matrices, with independent phases, of each amplitude pattern."""


@stored_record()
@dataclass(frozen=True)
class PatternSampler:
    """The sampler of Fig. 4. An element is non-zero where a uniform variate reaches `threshold`, the paper's C."""

    grid: int
    threshold: float
    seed: int = 0

    def __post_init__(self) -> None:
        max_threshold = 1 - 0.1 / self.grid**2
        if not 0 <= self.threshold <= max_threshold:
            raise InputError(f"The threshold is {self.threshold}. It must be from 0 to {max_threshold:.4f}.")
        if self.seed < 0:
            raise InputError(f"The seed is {self.seed}. It must be an integer from 0 up.")

    @classmethod
    def create_default(cls, grid: int, seed: int = 0) -> Self:
        """Return the sampler with four non-zero elements on average."""
        return cls.from_element_count(4, grid, seed)

    @classmethod
    def from_element_count(cls, element_count: int, grid: int, seed: int) -> Self:
        """Return the sampler with `element_count` non-zero elements on average."""
        return cls(grid, max(0.0, 1 - element_count / grid**2), seed)

    def sample_pattern(self, index: int) -> np.ndarray:
        """Return one amplitude pattern's f-matrices (PHASE_SAMPLE_COUNT, grid, grid), a function of seed and index."""
        rng = np.random.default_rng([self.seed, index])
        shape = (self.grid, self.grid)
        is_nonzero = np.zeros(shape, bool)
        while not is_nonzero.any():
            is_nonzero = rng.random(shape) >= self.threshold
        amplitudes = (1 - rng.random(shape)) * is_nonzero
        return (amplitudes * np.exp(2j * np.pi * rng.random((PHASE_SAMPLE_COUNT, *shape)))).astype(np.complex64)


def sample_gaussian_mixtures(count: int, roi_px: int, full_scale: float, rng: np.random.Generator) -> np.ndarray:
    """Eq. 5: return (count, roi_px, roi_px) mixtures of one to five Gaussians, in counts.

    The paper's bounds are for 100 px and 8 bits, and are scaled to `roi_px` and `full_scale`. It does not bound the
    covariance; here the correlation is uniform within ±0.5.
    """
    position = ((np.arange(roi_px) + 0.5) * 100 / roi_px - 0.5).astype(np.float32)
    targets = np.zeros((count, roi_px, roi_px), np.float32)
    for target in targets:
        spot_count = rng.integers(1, 6)
        for _ in range(spot_count):
            x, y = ((position - rng.uniform(20, 80)) / rng.uniform(50, 65) ** 0.5 for _ in range(2))
            y, correlation = y[:, None], rng.uniform(-0.5, 0.5)
            distance_squared = (x**2 - 2 * correlation * x * y + y**2) / (1 - correlation**2)
            target += rng.uniform(40, 300 / np.sqrt(spot_count)) * np.exp(-distance_squared / 2)
    return targets * np.float32(full_scale / 255)
