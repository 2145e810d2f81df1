"""The torch device, and the L-BFGS driver that the fits share."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy
import torch

_STALL_STEP_COUNT = 15
_DIVERGED_LOSS = 1e6
"""Replaces a loss that is not finite, so that the line search shortens its step."""


def select_torch_device() -> torch.device:
    """Return the CUDA device if there is one, and the CPU otherwise."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def minimize_lbfgs_torch(
    compute_loss: Callable[[], torch.Tensor],
    parameters: Sequence[torch.Tensor],
    step_count: int,
    on_step: Callable[[], None],
    history_size: int = 20,
    min_relative_decrease: float = 0.0,
) -> None:
    """Minimize a scalar loss by updating `parameters` in place.

    It uses SciPy's L-BFGS: `torch.optim` is slower per step, and takes seconds to import its compiler.

    Args:
        compute_loss: Evaluates the loss at the current parameters.
        parameters: Real leaf tensors. They require gradients only during this call.
        step_count: The maximum number of iterations.
        on_step: Called before each evaluation of the loss.
        history_size: The number of curvature pairs.
        min_relative_decrease: The iteration ends when the loss falls by less than this fraction in 15 steps.
    """
    sizes, losses = [parameter.numel() for parameter in parameters], []

    @torch.no_grad()
    def set_parameters(x: np.ndarray) -> None:
        for parameter, values in zip(parameters, torch.from_numpy(x).split(sizes), strict=True):
            parameter.copy_(values.view(parameter.shape))

    def evaluate_loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        on_step()
        set_parameters(x)
        loss = compute_loss()
        gradient = _flatten_tensors(torch.autograd.grad(loss, parameters, materialize_grads=True))
        value = float(loss.detach())
        return (value, gradient) if np.isfinite(value + gradient.sum()) else (_DIVERGED_LOSS, np.zeros_like(x))

    def stop_if_stalled(intermediate_result: "scipy.optimize.OptimizeResult") -> None:
        losses.append(loss := intermediate_result.fun)
        if len(losses) > _STALL_STEP_COUNT and losses[-1 - _STALL_STEP_COUNT] - loss < min_relative_decrease * loss:
            raise StopIteration

    initial = _flatten_tensors([parameter.requires_grad_() for parameter in parameters])
    options = {"maxiter": step_count, "maxcor": history_size, "ftol": 0.0, "gtol": 1e-8}
    result = scipy.optimize.minimize(
        evaluate_loss, initial, jac=True, method="L-BFGS-B", callback=stop_if_stalled, options=options
    )
    set_parameters(result.x)
    for parameter in parameters:
        parameter.requires_grad_(False)


def _flatten_tensors(tensors: Sequence[torch.Tensor]) -> np.ndarray:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]).cpu().numpy().astype(float)
