"""The geometry of paths: pairing, distances between traps, and detours that keep them apart."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from holo_lab.core.errors import InputError
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.twin import WholePanelTwin

DEFAULT_MIN_DISTANCE_WAISTS = 3.0
MAX_MATCHED_SPOT_COUNT = 5000
_DETOUR_MODES = np.arange(1, 5)
_MIN_PRECONDITIONED_COUNT, _MIN_PRECONDITIONED_FRACTION = 200, 0.75
_SEGMENT_COUNT = 24
_DISTANCE_MARGIN = 1.03


def check_equal_counts(start: Spots, end: Spots) -> None:
    """Raise `InputError` unless `end` has one spot for each of `start`."""
    if len(start) != len(end):
        raise InputError(f"There are {len(start)} traps and {len(end)} end positions. Give one position per trap.")


def interpolate_spots(start: Spots, end: Spots, fraction: float) -> Spots:
    """Interpolate positions, depths and weights linearly: a `fraction` of 0 gives `start`, and 1 gives `end`."""
    return replace(
        start,
        xy=(1 - fraction) * start.xy + fraction * end.xy,
        z=(1 - fraction) * start.z + fraction * end.z,
        weight=(1 - fraction) * start.weight + fraction * end.weight,
    )


def assign_by_distance(start: Spots, end: Spots, px_per_wave: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices into `start` and `end` of the pairs with the least sum of squared distances.

    Straight paths between such pairs do not collide. `px_per_wave` converts defocus to a distance.
    """
    if (count := max(len(start), len(end))) > MAX_MATCHED_SPOT_COUNT:
        raise InputError(f"Cannot match {count:,} traps by distance; the limit is {MAX_MATCHED_SPOT_COUNT:,}.")
    start_points, end_points = (np.column_stack([spots.xy, px_per_wave * spots.z]) for spots in (start, end))
    cost = scipy.spatial.distance.cdist(start_points, end_points, "sqeuclidean")
    cost[start.charge[:, None] != end.charge] += 1e12
    if not _MIN_PRECONDITIONED_FRACTION * len(start) <= len(end) <= len(start) or len(end) < _MIN_PRECONDITIONED_COUNT:
        return scipy.optimize.linear_sum_assignment(cost)
    # In a square problem, an offset to a column leaves the optimum as it is. Extra rows take the surplus.
    order = np.random.default_rng(0).permutation(len(end))
    square = np.pad(cost.T[order], ((0, len(start) - len(end)), (0, 0)))
    square -= _estimate_dual_variables(start_points, end_points, cost.min(axis=1))
    start_indices = scipy.optimize.linear_sum_assignment(square)[1][: len(end)]
    return np.sort(start_indices), order[np.argsort(start_indices)]


def _estimate_dual_variables(start_points: np.ndarray, end_points: np.ndarray, min_cost: np.ndarray) -> np.ndarray:
    """Return the assignment's dual variables, if the `start_points` with the least `min_cost` shift and scale as one.

    Subtracting them shortens the solver's augmenting paths.
    """
    nearest = start_points[np.argsort(min_cost, kind="stable")[: len(end_points)]]
    scale = np.sqrt((end_points.var(axis=0) + 1) / (nearest.var(axis=0) + 1))
    duals = ((start_points - end_points.mean(axis=0)) ** 2 - scale * (start_points - nearest.mean(axis=0)) ** 2).sum(1)
    return np.minimum(duals, np.sort(duals)[len(end_points) - 1])


def match_by_distance(start: Spots, end: Spots, px_per_wave: float = 0.0) -> Spots:
    """Reorder `end` into the pairs of `assign_by_distance`."""
    check_equal_counts(start, end)
    return end[assign_by_distance(start, end, px_per_wave)[1]]


@dataclass(frozen=True)
class TrapScale:
    """The size of a trap on the sensor.

    Attributes:
        waist_px: The 1/e² intensity radius, along the wider axis.
        px_per_wave: The lateral distance that separates two traps as much as one wave of defocus does.
    """

    waist_px: float
    px_per_wave: float

    @classmethod
    def from_twin(cls, twin: WholePanelTwin) -> "TrapScale":
        """Compute the scale from the beam of `twin`."""
        waists_cycles = []
        for axis in (0, 1):
            size = 32 * twin.shape[1 - axis]
            amplitude = np.abs(np.fft.rfft(twin.beam_profiles[axis], size))
            end = int(np.argmax(amplitude < amplitude[0] / np.e))
            waists_cycles.append(np.interp(amplitude[0] / np.e, amplitude[[end, end - 1]], [end, end - 1]) / size)
        beam_width_px = float(twin.beam_moments[1].mean())
        return cls(
            waist_px=float(max(waists_cycles) * twin.mean_px_per_cycle),
            px_per_wave=2 * beam_width_px * twin.mean_px_per_cycle / twin.radius_px**2,
        )

    def convert_to_points(self, spots: Spots) -> np.ndarray:
        """Return the positions (n, 3) of `spots`, with defocus as a distance in pixels."""
        return np.column_stack([spots.xy, self.px_per_wave * spots.z])


@dataclass(frozen=True)
class CloseApproaches:
    """Pairs (m, 2) of trap indices, nearest first, with their least distances along the paths and at either end."""

    pairs: np.ndarray
    distance_px: np.ndarray
    end_distance_px: np.ndarray

    @property
    def min_distance_px(self) -> float | None:
        """The least distance between any two traps, or None for a single trap."""
        return float(self.distance_px[0]) if len(self.pairs) else None

    def select_violations(self, limit_px: float) -> np.ndarray:
        """Return a mask of the pairs that come nearer than `limit_px`, and nearer than they are at either end."""
        return self.distance_px < np.minimum(limit_px, 0.97 * self.end_distance_px)


@dataclass(frozen=True)
class TrapPaths:
    """Paths from `start` to `end`: straight lines, plus `detours_xy` (modes, n, 2), the amplitudes of sine modes."""

    start: Spots
    end: Spots
    scale: TrapScale
    detours_xy: np.ndarray | None = None

    def get_spots(self, fraction: float) -> Spots:
        """Return the spots at `fraction`, from 0 to 1, of the way."""
        spots = interpolate_spots(self.start, self.end, fraction)
        if self.detours_xy is None or fraction == 1:
            return spots
        return spots.shift_positions(np.tensordot(np.sin(np.pi * _DETOUR_MODES * fraction), self.detours_xy, 1))

    def find_close_approaches(self, radius_px: float) -> CloseApproaches:
        """Return the nearest pair, and at least all pairs that come within `radius_px`."""
        points = self._sample_points()
        if len(self.start) > 1:
            radius_px = max(radius_px, 1.001 * scipy.spatial.KDTree(points[0]).query(points[0], 2)[0][:, 1].min())
        pairs = _find_candidate_pairs(points, radius_px)
        offsets = points[:, pairs[:, 0]] - points[:, pairs[:, 1]]
        velocity = np.diff(offsets, axis=0)
        fraction = -np.einsum("spk,spk->sp", offsets[:-1], velocity) / (
            np.einsum("spk,spk->sp", velocity, velocity) + 1e-30
        )
        nearest = offsets[:-1] + np.clip(fraction, 0, 1)[..., None] * velocity
        distance_px = np.sqrt(np.einsum("spk,spk->sp", nearest, nearest).min(axis=0))
        order = np.argsort(distance_px)
        return CloseApproaches(
            pairs[order], distance_px[order], np.linalg.norm(offsets[[0, -1]], axis=2).min(axis=0)[order]
        )

    def add_detours(self, min_distance_px: float) -> "TrapPaths":
        """Return paths that are bent as little as keeps the traps `min_distance_px` apart, or as far as at the ends."""
        straight = self._sample_points(_SEGMENT_COUNT) / min_distance_px
        pairs, count = _find_candidate_pairs(straight, 1.6), len(self.start)
        difference = scipy.sparse.csr_array(
            (np.tile([1.0, -1.0], len(pairs)), pairs.ravel(), np.arange(0, pairs.size + 1, 2)), (len(pairs), count)
        )
        offsets = (straight[:, pairs[:, 0]] - straight[:, pairs[:, 1]]).transpose(2, 1, 0)
        required = np.minimum(_DISTANCE_MARGIN, np.linalg.norm(offsets[..., [0, -1]], axis=0).min(axis=1))[:, None]
        lateral, axial_squared = np.ascontiguousarray(offsets[:2]), offsets[2] ** 2 + 1e-12
        modes = np.sin(np.pi * np.outer(_DETOUR_MODES, np.linspace(0, 1, len(straight)))) / _DETOUR_MODES[:, None]

        def compute_penalty(flat: np.ndarray) -> tuple[float, np.ndarray]:
            """The squared violations, plus a small multiple of the detours' squared speed."""
            moved = lateral + np.array([difference @ axis for axis in flat.reshape(2, count, -1)]) @ modes
            distance = np.sqrt(moved[0] ** 2 + moved[1] ** 2 + axial_squared)
            violation = np.maximum(required - distance, 0)
            gradient = np.array([difference.T @ axis for axis in (moved * (violation / distance)) @ modes.T])
            return np.vdot(violation, violation) / 2 + 0.005 * flat @ flat, 0.01 * flat - gradient.ravel()

        initial = np.zeros(2 * count * len(modes))
        solution = scipy.optimize.minimize(
            compute_penalty, initial, jac=True, method="L-BFGS-B", options={"maxiter": 40, "ftol": 1e-6}
        )
        detours = solution.x.reshape(2, count, -1) / _DETOUR_MODES * min_distance_px
        return replace(self, detours_xy=detours.T)

    def _sample_points(self, min_segment_count: int = 1) -> np.ndarray:
        """Return positions (samples, n, 3) between which the paths are straight, and at most a few waists long."""
        start, end = map(self.scale.convert_to_points, (self.start, self.end))
        relative_px = np.linalg.norm(end - start - (end - start).mean(axis=0), axis=1).max()
        count = max(min_segment_count, min(int(relative_px / (3 * self.scale.waist_px)) + 1, 200))
        if self.detours_xy is not None:
            count = max(count, 2 * _SEGMENT_COUNT)
        return np.array([self.scale.convert_to_points(self.get_spots(f)) for f in np.linspace(0, 1, count + 1)])


def _find_candidate_pairs(points: np.ndarray, radius: float) -> np.ndarray:
    """Return a superset (m, 2) of the pairs that come within `radius` along the polylines `points` (samples, n, 3)."""
    points = points - points.mean(axis=1, keepdims=True)
    count, keys, first = points.shape[1], [], 0
    while first < len(points) - 1:  # one query serves for all samples that are near its own
        reach = np.linalg.norm(points[first + 1 :] - points[first], axis=2).max(axis=1)
        last = first + max(1, int(np.sum(np.maximum.accumulate(reach) < radius)))
        centres = (points[first] + points[last]) / 2
        margin = 2 * np.linalg.norm(points[first : last + 1] - centres, axis=2).max()
        keys.append(scipy.spatial.KDTree(centres).query_pairs(radius + margin, output_type="ndarray") @ [count, 1])
        first = last
    return np.column_stack(np.divmod(np.unique(np.concatenate(keys)), count))
