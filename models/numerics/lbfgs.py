"""L-BFGS for a batch of small independent problems, with one evaluation of the batch per step."""

from collections import deque
from collections.abc import Callable

import numpy as np

BatchedObjective = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps points (n, size) to their losses (n,) and gradients (n, size)."""


class CurvatureHistory:
    """The last `size` curvature pairs, and the scale of the inverse Hessian. A similar problem can start from them."""

    def __init__(self, size: int = 8) -> None:
        self.pairs: deque[tuple[np.ndarray, np.ndarray, np.ndarray]] = deque(maxlen=size)
        self.hessian_scale: np.ndarray | None = None


def minimize_lbfgs_batched(
    objective: BatchedObjective, x: np.ndarray, step_count: int, history: CurvatureHistory | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points (n, size) after `step_count` steps from `x`, and their losses (n,).

    There is no line search: a step that would increase a loss is rejected, and that problem's next step is shorter.
    `history` is updated in place.
    """
    loss, gradient = objective(x)
    history = history or CurvatureHistory()
    initial_norm = np.sqrt(np.vecdot(x, x))
    if (hessian_scale := history.hessian_scale) is None:
        hessian_scale = 0.1 * initial_norm / (np.sqrt(np.vecdot(gradient, gradient)) + 1e-12)
    step_length = np.ones_like(hessian_scale)
    for _ in range(step_count):
        direction, alphas = gradient.copy(), []
        for _, gradient_change, scaled_step in reversed(history.pairs):
            alphas.append(np.vecdot(scaled_step, direction))
            direction -= alphas[-1][:, None] * gradient_change
        direction *= hessian_scale[:, None]
        for (curvature, gradient_change, scaled_step), alpha in zip(history.pairs, reversed(alphas), strict=True):
            direction += (alpha * curvature - np.vecdot(gradient_change, direction))[:, None] * scaled_step
        max_length = 0.4 * initial_norm / (np.sqrt(np.vecdot(direction, direction)) + 1e-12)
        step = direction * -np.minimum(step_length, max_length)[:, None]
        new_loss, new_gradient = objective(x + step)
        gradient_change = new_gradient - gradient
        curvature, change_norm_squared = np.vecdot(step, gradient_change), np.vecdot(gradient_change, gradient_change)
        is_convex = curvature > 1e-12
        scaled_step = step * (is_convex / np.maximum(curvature, 1e-12))[:, None]
        history.pairs.append((curvature * is_convex, gradient_change, scaled_step))
        hessian_scale = np.where(is_convex, curvature / (change_norm_squared + 1e-30), hessian_scale)
        is_accepted = new_loss < loss
        x = x + step * is_accepted[:, None]
        gradient = gradient + gradient_change * is_accepted[:, None]
        loss = np.minimum(loss, new_loss)
        step_length = np.where(is_accepted, np.minimum(3 * step_length, 1), 0.3 * step_length)
    history.hessian_scale = hessian_scale
    return x, loss
