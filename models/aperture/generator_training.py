"""Training of the `fast` generator through the twin, without camera frames."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import torch

from holo_lab.core.errors import HoloLabError
from holo_lab.core.jobs import Job
from holo_lab.models.aperture.generator import HEAD_COUNT, create_pooling_matrix, generate_initial_points
from holo_lab.models.aperture.inverse_problem import WeightedTarget, create_weighted_target
from holo_lab.models.aperture.sampling import PatternSampler, sample_gaussian_mixtures
from holo_lab.models.aperture.shapes import sample_drawing
from holo_lab.models.aperture.solver import ApertureSolver
from holo_lab.models.numerics.torch_backend import select_torch_device

_HIDDEN_WIDTH, _BATCH_SIZE = 320, 64
_SECONDARY_HEAD_WEIGHT = 0.05
"""The weight of the gradient of every head but the best."""
_NOMINAL_STEP_COUNT, _NOMINAL_PUPIL_POINT_COUNT = 12_000, 500


class _TargetKind(Enum):
    PREDICTED = auto()
    GAUSSIAN_MIXTURE = auto()
    DRAWING = auto()


_CURRICULUM = (
    (_TargetKind.PREDICTED, False),
    (_TargetKind.DRAWING, True),
    (_TargetKind.PREDICTED, False),
    (_TargetKind.GAUSSIAN_MIXTURE, False),
    (_TargetKind.PREDICTED, False),
    (_TargetKind.DRAWING, False),
)
"""The kind of target and `shape_only` of consecutive steps, used cyclically."""


@dataclass(frozen=True)
class TrainedGenerator:
    """The result of `train_generator`.

    Attributes:
        nrmse: The error through the twin, before any refinement, on held-out images of sampled f-matrices.
    """

    weights: dict[str, np.ndarray]
    nrmse: float
    step_count: int


def _sample_targets(
    solver: ApertureSolver, full_scale: float, kind: _TargetKind, count: int, rng: np.random.Generator
) -> WeightedTarget:
    encoder, camera, batches = solver.encoder, solver.twin.camera, []
    for _ in range(count // _BATCH_SIZE):
        if kind is _TargetKind.PREDICTED:
            samplers = [PatternSampler.from_element_count(n, encoder.grid, int(rng.integers(2**31))) for n in (4, 7)]
            f = np.array([samplers[index % 4 == 0].sample_pattern(index)[0] for index in range(_BATCH_SIZE)])
            mode_weights = solver.modes.to_weight_stack(solver.modes.to_points(f))
            intensity = solver.coarse_problem.compute_intensity(mode_weights).transpose(1, 0, 2)
            images = camera.compute_counts(solver.image_grid.upsample_values(intensity))
        elif kind is _TargetKind.GAUSSIAN_MIXTURE:
            images = sample_gaussian_mixtures(_BATCH_SIZE, encoder.roi_px, full_scale, rng)
        else:
            drawings = (sample_drawing(encoder.roi_px, encoder.spot_px, rng) for _ in range(_BATCH_SIZE))
            images = np.array([shape * solver.compute_max_scale(shape) * rng.uniform(0.5, 1.1) for shape in drawings])
        batches.append(create_weighted_target(camera, solver.image_grid, images, 1.0, shape_only=False))
    return WeightedTarget(
        intensity=np.hstack([batch.intensity for batch in batches]),
        weight=np.hstack([batch.weight for batch in batches]),
    )


def train_generator(
    solver: ApertureSolver, full_scale: float, job: Job, seed: int = 0, step_count: int | None = None
) -> TrainedGenerator:
    """Train a generator for `solver`'s twin.

    Args:
        solver: Provides the twin, the grids and the mode basis.
        full_scale: The camera's range, in counts above the dark level.
        job: Receives the progress.
        seed: The seed of the targets and the initial weights.
        step_count: By default 12,000, and fewer for a large pupil grid, which keeps the duration about constant.
    """
    rng, device = np.random.default_rng(seed), select_torch_device()
    if step_count is None:
        relative_size = solver.coarse_problem.propagator.pupil.size / _NOMINAL_PUPIL_POINT_COUNT
        step_count = int(_NOMINAL_STEP_COUNT * min(1, 2 / (1 + relative_size)))

    def to_tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=device)

    def sample_pool(kind: _TargetKind, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        targets = _sample_targets(solver, full_scale, kind, count, rng)
        job.run_checkpoint()
        return to_tensor(targets.intensity), to_tensor(targets.weight)

    job.report_progress("sampling targets")
    base_count = _BATCH_SIZE * int(np.clip(step_count // 300, 1, 32))
    relative_counts = {_TargetKind.PREDICTED: 8, _TargetKind.GAUSSIAN_MIXTURE: 1, _TargetKind.DRAWING: 2}
    pools = {kind: sample_pool(kind, factor * base_count) for kind, factor in relative_counts.items()}
    validation_pool = sample_pool(_TargetKind.PREDICTED, 4 * _BATCH_SIZE)
    problem, mode_count = solver.coarse_problem.convert_arrays(to_tensor), solver.modes.mode_count
    pooling = create_pooling_matrix(solver.image_grid)
    shapes = {
        "in": (len(pooling) ** 2, _HIDDEN_WIDTH),
        "layer1": (_HIDDEN_WIDTH, _HIDDEN_WIDTH),
        "layer2": (_HIDDEN_WIDTH, _HIDDEN_WIDTH),
        "out": (_HIDDEN_WIDTH, HEAD_COUNT * 2 * mode_count**2),
    }
    weights = {
        name: to_tensor(rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32)) for name, shape in shapes.items()
    }
    for name in ("brightness", "shape_only", "bias0", "bias1", "bias2"):
        weights[name] = torch.zeros(_HIDDEN_WIDTH, device=device)
    optimizer = torch.optim.Adam([weight.requires_grad_() for weight in weights.values()], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=max(step_count, 20), pct_start=0.1)
    weights["pooling"] = to_tensor(pooling)

    def evaluate_heads(intensity: torch.Tensor, weight: torch.Tensor, shape_only: bool) -> tuple[torch.Tensor, ...]:
        """Return the stack of the heads' mode weights, their losses (n, HEAD_COUNT), and the stack of gradients."""
        points = generate_initial_points(weights, intensity.transpose(0, 1), shape_only)
        stack = torch.view_as_complex(points.reshape(-1, mode_count, mode_count, 2)).transpose(0, 1)
        with torch.no_grad():
            target = WeightedTarget(
                intensity.repeat_interleave(HEAD_COUNT, 1), weight.repeat_interleave(HEAD_COUNT, 1), shape_only
            )
            loss, gradient = problem.compute_loss_and_gradient(stack, target)
        return stack, loss.reshape(-1, HEAD_COUNT), gradient

    for step in range(step_count):
        kind, shape_only = _CURRICULUM[step % len(_CURRICULUM)]
        intensity, weight = pools[kind]
        indices = to_tensor(rng.integers(intensity.shape[1], size=_BATCH_SIZE))
        stack, loss, gradient = evaluate_heads(intensity[:, indices], weight[:, indices], shape_only)
        best_loss = loss.min(dim=1, keepdim=True).values
        optimizer.zero_grad()
        stack.backward(gradient * torch.where(loss == best_loss, 1.0, _SECONDARY_HEAD_WEIGHT).reshape(-1, 1))
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        schedule.step()
        if step % 30 == 0:
            job.report_progress("training fast", step, step_count, loss=float(best_loss.mean()))
    nrmse = float(evaluate_heads(*validation_pool, False)[1].min(dim=1).values.sqrt().mean())
    if not np.isfinite(nrmse):
        raise HoloLabError(f"Training `fast` diverged with seed {seed}, and nothing was saved. Try another seed.")
    return TrainedGenerator({name: value.detach().cpu().numpy() for name, value in weights.items()}, nrmse, step_count)
