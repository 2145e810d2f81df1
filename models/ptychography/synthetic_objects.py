"""The four scans of Boominathan 2018, and objects whose intensity and phase are unrelated images."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import fft

from holo_lab.core.errors import InputError
from holo_lab.models.ptychography.geometry import ScanGeometry, compute_step_for_overlap

OBJECT_PX, FRAME_PX = 256, 64
_STEP_COUNT_BY_OVERLAP_PERCENT = {0: 3, 15: 5, 40: 7, 65: 9}


def create_paper_scan(overlap_percent: int) -> ScanGeometry:
    """Return the paper's scan at `overlap_percent` by area. Its pupil is as wide as a frame's spectrum."""
    if overlap_percent not in _STEP_COUNT_BY_OVERLAP_PERCENT:
        raise InputError(f"The paper has no overlap of {overlap_percent}%. Choose from 0, 15, 40 and 65.")
    count = _STEP_COUNT_BY_OVERLAP_PERCENT[overlap_percent]
    # The authors' step for "65%" is 19.2 px, which is 62% by area.
    step = max(19.2 / FRAME_PX, compute_step_for_overlap(overlap_percent / 100))
    return ScanGeometry.from_apertures((np.indices((count, count)).reshape(2, -1).T - count // 2) * step, 0.5)


SPARSE_SCANS = create_paper_scan(0), create_paper_scan(15)
"""The scans that the bundled estimator was trained for."""


def normalize_range(image: np.ndarray) -> np.ndarray:
    """Return `image` as float32, scaled to span 0 to 1."""
    return ((image - image.min()) / (np.ptp(image) + 1e-12)).astype(np.float32)


def resize_image(image: np.ndarray, size_px: int, box: tuple[int, int, int, int] | None = None) -> np.ndarray:
    """Return `image`, or its `box` (left, top, right, bottom), as (size_px, size_px) spanning 0 to 1."""
    return normalize_range(np.asarray(Image.fromarray(image).resize((size_px, size_px), Image.Resampling.BICUBIC, box)))


def generate_texture(size_px: int, rng: np.random.Generator) -> np.ndarray:
    """Return (size_px, size_px) from 0 to 1: patches of power-law noise that occlude each other at sharp edges."""
    frequency = np.hypot(fft.fftfreq(size_px)[:, None], fft.rfftfreq(size_px)) + 1 / size_px
    shape = size_px, size_px

    def generate_noise(exponent: float) -> np.ndarray:
        noise = fft.irfft2(fft.rfft2(rng.standard_normal(shape)) / frequency**exponent, shape)
        return (noise - noise.mean()) / noise.std()

    image = generate_noise(2)
    for _ in range(rng.integers(2, 6)):
        opacity = np.clip((generate_noise(rng.uniform(2, 3)) - rng.uniform(0, 1)) * 40, 0, 1)
        patch = 1.5 * rng.standard_normal() + rng.uniform(0.1, 0.7) * generate_noise(rng.uniform(1, 2))
        image += opacity * (patch - image)
    return normalize_range(image)


def generate_training_object(photographs: Sequence[np.ndarray], size_px: int, rng: np.random.Generator) -> np.ndarray:
    """Return intensity and phase / 2π, (2, size_px, size_px): augmented crops of two `photographs`, or textures."""
    images = []
    for index in rng.permutation(max(2, len(photographs)))[:2]:
        if index >= len(photographs) or rng.random() < 0.15:
            images.append(generate_texture(size_px, rng))
            continue
        height, width = photographs[index].shape
        crop_px = round(rng.uniform(0.4, 1) * min(height, width))
        top, left = (int(rng.integers(extent - crop_px + 1)) for extent in (height, width))
        image = resize_image(photographs[index], size_px, (left, top, left + crop_px, top + crop_px))
        image = np.rot90(image, int(rng.integers(4)))[:: rng.choice((-1, 1))] ** rng.uniform(0.7, 1.4)
        images.append(1 - image if rng.random() < 0.2 else image)
    return np.array(images, np.float32)
