"""The encoding of f-matrices and images as network inputs, and error measures for f-matrices."""

from functools import cache

import numpy as np


def normalize_f(f: np.ndarray) -> np.ndarray:
    """Divide `f` (..., grid, grid) by its largest element. The image is invariant to this (Fig. 2)."""
    flat = f.reshape(*f.shape[:-2], -1)
    strongest = np.take_along_axis(flat, np.abs(flat).argmax(axis=-1)[..., None], axis=-1)[..., None]
    return f / np.where(strongest == 0, 1, strongest)


def encode_f(f: np.ndarray) -> np.ndarray:
    """Encode complex `f` (n, grid, grid) as (n, 3, grid, grid): amplitude, real and imaginary part, normalized.

    The amplitude has its own channel, so that an element whose phase is undetermined does not average to zero.
    """
    f = normalize_f(f)
    return np.stack([np.abs(f), f.real, f.imag], axis=1).astype(np.float32)


def get_image_side_px(grid: int) -> int:
    """Return the side of an encoded image: 3 px for each grid element, plus a margin. It is 32 px for `grid` 8."""
    return 3 * grid + 8


def encode_image(image: np.ndarray, full_scale: float, grid: int) -> np.ndarray:
    """Resample `image` (n, rows, columns) by area averaging to (n, 1, side, side), in units of `full_scale` counts."""
    row_weights, column_weights = (_compute_area_weights(size, get_image_side_px(grid)) for size in image.shape[1:])
    return (row_weights @ (image.astype(np.float32, copy=False) @ column_weights.T))[:, None] / np.float32(full_scale)


def compute_pattern_error(f: np.ndarray, true_f: np.ndarray) -> np.ndarray:
    """Return the relative error (n,) of `f` against `true_f`, both (n, grid, grid), in the terms that affect an image.

    Those are each element's power and its interference with its four neighbors. The error is invariant to gain, global
    phase and the phase between distant spots, and needs no bench.
    """

    def compute_terms(f: np.ndarray) -> np.ndarray:
        f = f / np.maximum(np.linalg.norm(f, axis=(1, 2), keepdims=True), 1e-12)
        products = f * f.conj(), f[:, 1:] * f[:, :-1].conj(), f[:, :, 1:] * f[:, :, :-1].conj()
        return np.concatenate([product.reshape(len(f), -1) for product in products], axis=1)

    # Imported data can contain an all-zero f-matrix, for which the error is defined as 0.
    size = np.linalg.norm(compute_terms(true_f), axis=1)
    return np.linalg.norm(compute_terms(f) - compute_terms(true_f), axis=1) / np.where(size > 0, size, np.inf)


def compute_f_error(f: np.ndarray, true_f: np.ndarray) -> np.ndarray:
    """Return the paper's E_f = ‖f − true_f‖² / Σ|true_f|, (n,), for `f` (n, grid, grid) and `true_f` (grid, grid).

    Both are normalized to a largest element of 1, and `f` is rotated to the best-fitting global phase.
    """
    f, true_f = normalize_f(f), normalize_f(true_f)
    phase_factor = np.exp(1j * np.angle((true_f * f.conj()).sum(axis=(1, 2), keepdims=True)))
    return (np.abs(f * phase_factor - true_f) ** 2).sum(axis=(1, 2)) / np.abs(true_f).sum()


@cache
def _compute_area_weights(size: int, side: int) -> np.ndarray:
    """Return the (side, size) matrix that resamples `size` pixels to `side` by area averaging."""
    edges, pixel = np.linspace(0, size, side + 1)[:, None], np.arange(size)
    overlap = np.clip(np.minimum(edges[1:], pixel + 1) - np.maximum(edges[:-1], pixel), 0, None)
    return (overlap * side / size).astype(np.float32)
