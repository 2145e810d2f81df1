"""The `fast` generator: a small network that predicts initial points for the solver, in numpy or torch."""

from collections.abc import Mapping

import numpy as np

from holo_lab.models.aperture.grids import ImageGrid
from holo_lab.models.numerics.transforms import ArrayOrTensor

HEAD_COUNT = 4
"""A target has many solutions, so the network has several outputs, and mainly the best of them is trained."""
_MAX_INPUT_SIDE = 24


def create_pooling_matrix(image_grid: ImageGrid) -> np.ndarray:
    """Return the (inputs, nodes) matrix that averages one axis of `image_grid` down to at most 24 values."""
    node_count = len(image_grid.offsets_px)
    input_count = min(node_count, _MAX_INPUT_SIDE)
    distance = np.abs(np.linspace(0, input_count - 1, node_count) - np.arange(input_count)[:, None])
    kernels = np.maximum(1 - distance, 0)
    return (kernels / kernels.sum(axis=1, keepdims=True)).astype(np.float32)


def generate_initial_points(
    weights: Mapping[str, ArrayOrTensor], intensity: ArrayOrTensor, shape_only: bool
) -> ArrayOrTensor:
    """Return unit points (n × HEAD_COUNT, size) of a `ModeBasis` for the targets `intensity` (n, nodes, nodes)."""
    pooled = (weights["pooling"] @ intensity @ weights["pooling"].T).reshape(len(intensity), -1)
    rms = (pooled**2).mean(-1)[:, None] ** 0.5 + 1e-6
    brightness = weights["shape_only"] if shape_only else rms**0.5 * weights["brightness"]
    hidden = (pooled / rms) @ weights["in"] + brightness + weights["bias0"]
    for layer in (1, 2):
        hidden = hidden + (hidden * (hidden > 0)) @ weights[f"layer{layer}"] + weights[f"bias{layer}"]
    points = ((hidden * (hidden > 0)) @ weights["out"]).reshape(len(intensity) * HEAD_COUNT, -1)
    return points / ((points**2).sum(-1)[:, None] ** 0.5 + 1e-9)
