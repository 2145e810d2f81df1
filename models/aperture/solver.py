"""The solver for f-matrices: many initial points on a coarse pupil grid, then the best of them on finer grids."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from holo_lab.models.aperture.encoding import HologramEncoder, compute_grid_offsets_px
from holo_lab.models.aperture.generator import HEAD_COUNT, generate_initial_points
from holo_lab.models.aperture.grids import ImageGrid
from holo_lab.models.aperture.inverse_problem import InverseProblem, ModeBasis, WeightedTarget, create_weighted_target
from holo_lab.models.aperture.prediction import ImagePredictor
from holo_lab.models.aperture.twin import ApertureTwin
from holo_lab.models.numerics.lbfgs import CurvatureHistory, minimize_lbfgs_batched
from holo_lab.models.numerics.metrics import compute_nrmse, fit_brightness_scale

_NOMINAL_PUPIL_POINT_COUNT = 700
_HYSTERESIS_LOSS = 0.04**2
"""The previous solution's branch is retained unless another has a squared NRMSE that is lower by this much."""
_MAX_DISTINCT_OVERLAP = 0.9
_HISTORY_SIZE, _MAX_WARM_STEP_COUNT = 5, 16
_MAX_SMALL_CHANGE = 0.3
"""The relative change of a target, by norm, from which a warm start takes all its steps and discards the curvature."""


@dataclass(frozen=True)
class Target:
    """A target image for the aperture.

    Attributes:
        image: (roi_px, roi_px), in counts above the dark level.
        shape_only: Whether only the shape is prescribed, and the brightness is maximized.
    """

    image: np.ndarray
    shape_only: bool = False

    def match_brightness(self, image: np.ndarray) -> np.ndarray:
        """Return the target to compare `image` with: scaled to its brightness if `shape_only`, else unchanged."""
        return self.image * fit_brightness_scale(image, self.image) if self.shape_only else self.image

    def compute_nrmse(self, image: np.ndarray) -> float:
        """Return the NRMSE of `image`, in counts, against `match_brightness(image)`."""
        return float(compute_nrmse(image, self.match_brightness(image)))


@dataclass(frozen=True)
class WarmStart:
    """An f-matrix `f`. If a warm start found it, also its target's `intensity` and the optimizer's `history`."""

    f: np.ndarray
    intensity: np.ndarray | None = None
    history: CurvatureHistory | None = None


class ApertureSolver:
    """Finds f-matrices (grid, grid) through a twin. Every `power` is a multiple of the calibration's power."""

    def __init__(self, twin: ApertureTwin, encoder: HologramEncoder) -> None:
        self.twin, self.encoder, self.modes = twin, encoder, ModeBasis(encoder)
        self.image_grid = ImageGrid.from_roi(encoder.roi_px, ImageGrid.compute_node_count(encoder, 3))
        self.predict_image = ImagePredictor(twin, encoder)
        self.coarse_problem, self._medium_problem, self._fine_problem = (
            InverseProblem.from_twin(twin, encoder, self.modes, self.image_grid, period) for period in (3, 4.5, 8)
        )
        # A large pupil grid implies well-separated spots, for which the target itself is a good initial point.
        self._iteration_scale = min(1.0, _NOMINAL_PUPIL_POINT_COUNT / self.coarse_problem.propagator.pupil.size)

    @cached_property
    def _spot_image(self) -> np.ndarray:
        return self.predict_image.predict_central_spot() - self.twin.camera.background

    def compute_max_scale(self, shape: np.ndarray, power: float = 1.0) -> float:
        """Return the smaller of the factors that give the image `shape` the energy, or the peak, of a single spot."""
        gamma, shape, spot = self.twin.camera.gamma, np.maximum(shape, 0), self._spot_image
        energy_scale = (np.sum(np.maximum(spot, 0) ** (1 / gamma)) / np.sum(shape ** (1 / gamma))) ** gamma
        return float(min(energy_scale, spot.max() / shape.max()) * power**gamma)

    def solve_target(self, target: Target, power: float = 1.0, solution_count: int = 1, seed: int = 0) -> np.ndarray:
        """Return up to `solution_count` f-matrices (n, grid, grid) with distinct holograms, the best one first."""
        weighted, scale = self._weight_target(target, power), self._iteration_scale
        point_count = max(round(64 * scale), 4) + 8 * (solution_count - 1)
        points = self._sample_initial_points(weighted, point_count, seed)
        points, _ = self._minimize_loss(self.coarse_problem, weighted, points, 30)
        points = points[: max(point_count // 5, 3 * solution_count - 2)]
        points, _ = self._minimize_loss(self._medium_problem, weighted, points, 50)
        points = self._select_distinct(points, max(solution_count, round(3 * scale)))
        points, _ = self._minimize_loss(self._fine_problem, weighted, points, 40 + round(60 * scale))
        return self.modes.to_f_matrices(points[:solution_count])

    def solve_fast(
        self,
        target: Target,
        power: float = 1.0,
        generator: Mapping[str, np.ndarray] | None = None,
        previous: np.ndarray | None = None,
        seed: int = 0,
    ) -> np.ndarray:
        """Return one f-matrix within about one video frame.

        Args:
            target: The target.
            power: The relative power.
            generator: The weights of a trained `fast` generator, which supplies better initial points.
            previous: The last f-matrix of a moving target. The result stays near it unless another is clearly better.
            seed: The seed of the random initial points.
        """
        weighted, scale = self._weight_target(target, power), self._iteration_scale**2
        step_count = max(round(24 * self._iteration_scale), 16)
        points = self._sample_initial_points(weighted, max(round((3 if generator else 9) * scale), 1), seed)
        if generator:
            generated = generate_initial_points(generator, weighted.intensity.transpose(1, 0, 2), weighted.shape_only)
            points = np.concatenate([generated, points])
        points = self._minimize_loss(self.coarse_problem, weighted, points, 14)[0][: max(round(2 * scale), 1)]
        if previous is None:
            points, _ = self._minimize_loss(self._medium_problem, weighted, points, step_count)
            return self.modes.to_f_matrices(points[:1])[0]
        previous_point = self.modes.to_points(previous[None])
        points = np.concatenate([previous_point, points])
        points, loss = self._minimize_loss(self._medium_problem, weighted, points, step_count, sort_by_loss=False)
        index = 0 if loss[0] <= loss.min() + _HYSTERESIS_LOSS else int(loss.argmin())
        f = self.modes.to_f_matrices(points[[index]])[0]
        # A global phase does not change the image, but the liquid crystal would have to switch through it.
        overlap = np.vdot(self._compute_phasors(self.modes.to_points(f[None])), self._compute_phasors(previous_point))
        return f * np.exp(1j * np.angle(overlap))

    def solve_warm_start(self, previous: WarmStart, target: Target, power: float = 1.0) -> WarmStart:
        """Adapt `previous.f` to a `target` that has moved slightly, in at most a third of the time of `solve_fast`.

        After a small change the previous curvature still applies, and half the steps reach the same error.
        """
        weighted, step_count, history = self._weight_target(target, power), _MAX_WARM_STEP_COUNT, None
        if previous.intensity is not None:
            change = np.linalg.norm(weighted.intensity - previous.intensity) / (
                np.linalg.norm(previous.intensity) + 1e-12
            )
            if change < _MAX_SMALL_CHANGE:
                step_count, history = round(step_count * (1 + change / _MAX_SMALL_CHANGE) / 2), previous.history
        history, points = history or CurvatureHistory(_HISTORY_SIZE), self.modes.to_points(previous.f[None])
        points, _ = self._minimize_loss(self._medium_problem, weighted, points, step_count, history=history)
        return WarmStart(self.modes.to_f_matrices(points)[0], weighted.intensity, history)

    def refine_solution(self, f: np.ndarray, target: Target, power: float = 1.0, coarse: bool = False) -> np.ndarray:
        """Return the local optimum near `f`, on the fine pupil grid or, faster, on the `coarse` one."""
        problem, step_count = (self.coarse_problem, 20) if coarse else (self._fine_problem, 40)
        weighted = self._weight_target(target, power)
        points, _ = self._minimize_loss(problem, weighted, self.modes.to_points(f[None]), step_count)
        return self.modes.to_f_matrices(points)[0]

    def supports_generator(self, generator: Mapping[str, np.ndarray]) -> bool:
        """Return whether the weights `generator` were trained for this solver's numbers of nodes and modes."""
        sizes = generator["pooling"].shape[1], generator["out"].shape[1]
        return sizes == (len(self.image_grid.offsets_px), HEAD_COUNT * 2 * self.modes.mode_count**2)

    def _weight_target(self, target: Target, power: float) -> WeightedTarget:
        image = target.image * self.compute_max_scale(target.image, power) if target.shape_only else target.image
        return create_weighted_target(self.twin.camera, self.image_grid, image[None], power, target.shape_only)

    def _sample_initial_points(self, target: WeightedTarget, count: int, seed: int) -> np.ndarray:
        """Return points with the target's amplitudes at the f-matrix's spot positions, and random phases."""
        grid = self.encoder.grid
        offsets = compute_grid_offsets_px(grid, self.encoder.roi_px)
        distance = np.subtract.outer(offsets, self.image_grid.offsets_px) / (offsets[1] - offsets[0])
        kernel = np.exp(-(distance**2) * 3)
        intensity = np.maximum(kernel @ target.intensity[:, 0] @ kernel.T, 0)
        phasors = np.exp(2j * np.pi * np.random.default_rng(seed).random((count, grid, grid)))
        return self.modes.to_points(np.sqrt(intensity + 1e-4 * intensity.max() + 1e-12) * phasors)

    def _minimize_loss(
        self,
        problem: InverseProblem,
        target: WeightedTarget,
        points: np.ndarray,
        step_count: int,
        sort_by_loss: bool = True,
        history: CurvatureHistory | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        def evaluate_objective(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            loss, gradient = problem.compute_loss_and_gradient(self.modes.to_weight_stack(x), target)
            return loss, np.ascontiguousarray(gradient.transpose(1, 0, 2)).reshape(len(x), -1).view(np.float32)

        points, loss = minimize_lbfgs_batched(
            evaluate_objective, points, step_count, history or CurvatureHistory(_HISTORY_SIZE)
        )
        order = np.argsort(loss) if sort_by_loss else slice(None)
        return points[order], loss[order]

    def _compute_phasors(self, points: np.ndarray) -> np.ndarray:
        """Return the holograms as unit vectors (n, pupil points), weighted by the beam's amplitude."""
        problem = self.coarse_problem
        phasors = problem.compute_phasor(self.modes.to_weight_stack(points))[0] * np.abs(problem.propagator.pupil)
        vectors = phasors.transpose(1, 0, 2).reshape(len(points), -1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def _select_distinct(self, sorted_points: np.ndarray, count: int) -> np.ndarray:
        phasors, indices = self._compute_phasors(sorted_points), [0]
        for index in range(1, len(sorted_points)):
            if len(indices) < count and np.abs(phasors[indices] @ phasors[index].conj()).max() < _MAX_DISTINCT_OVERLAP:
                indices.append(index)
        return sorted_points[indices]
