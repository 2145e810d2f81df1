"""Preconditioned L-BFGS in single precision.

SciPy's and torch's implementations accept no preconditioner, and it determines the convergence rate in ptychography.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from holo_lab.models.numerics.transforms import ArrayOrTensor

_HISTORY_LENGTH = 8


def minimize_lbfgs_preconditioned(
    objective: Callable[[ArrayOrTensor], tuple[float, ArrayOrTensor]],
    x: ArrayOrTensor,
    precondition: Callable[[ArrayOrTensor], ArrayOrTensor],
    xp: Any = np,
) -> Iterator[tuple[ArrayOrTensor, float]]:
    """Yield (point, value) after each iteration, until the line search finds no decrease.

    The point that is yielded is always the last one passed to `objective`.

    Args:
        objective: Returns the value and the gradient (n,) at a point.
        x: The initial point (n,).
        precondition: Multiplies a gradient by an approximate inverse Hessian.
        xp: The namespace of the vectors: numpy or torch.
    """

    def combine_rows(coefficients: np.ndarray, rows: ArrayOrTensor) -> ArrayOrTensor:
        return xp.asarray(coefficients, dtype=x.dtype, device=x.device) @ rows[: len(coefficients)]

    value, gradient = objective(x)
    preconditioned = precondition(gradient)
    # The history is a ring buffer of matrices, so that the two-loop recursion takes four matrix-vector products.
    steps, changes, preconditioned_changes = xp.empty((3, _HISTORY_LENGTH, len(x)), dtype=x.dtype, device=x.device)
    products = np.zeros((_HISTORY_LENGTH,) * 2)  # [i, j] is steps[i] · changes[j], where j is not older than i
    update_count, scale = 0, 0.5
    while True:
        if count := min(update_count, _HISTORY_LENGTH):
            gram = products[:count, :count]
            first = np.linalg.solve(gram, (steps[:count] @ gradient).tolist())
            step = combine_rows(first, preconditioned_changes)
            step -= preconditioned
            step *= scale
            second = np.linalg.solve(gram.T, np.diag(gram) * first + (changes[:count] @ step).tolist())
            step -= combine_rows(second, steps)
        else:
            step = -scale * preconditioned
        for _ in range(6):
            new_value, new_gradient = objective(new_x := x + step)
            if new_value < value:
                break
            step *= 0.3
        else:
            return
        yield new_x, new_value
        new_preconditioned = precondition(new_gradient)
        change, preconditioned_change = new_gradient - gradient, new_preconditioned - preconditioned
        curvature, norm = float(step @ change), float(change @ preconditioned_change)
        if curvature > 0 and norm > 0:
            index, update_count, scale = update_count % _HISTORY_LENGTH, update_count + 1, curvature / norm
            steps[index], changes[index], preconditioned_changes[index] = step, change, preconditioned_change
            products[index] = 0
            products[: min(update_count, _HISTORY_LENGTH), index] = (steps[:update_count] @ change).tolist()
        x, value, gradient, preconditioned = new_x, new_value, new_gradient, new_preconditioned
