"""The plan of a rearrangement: release the empty and the surplus traps, then move the atoms to their target sites."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy
from numpy.typing import ArrayLike

from holo_lab.core.errors import InputError
from holo_lab.models.devices.slm_dynamics import SlmDynamics
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.motion.depth_control import TrapRoles
from holo_lab.models.whole_panel.motion.mover import TrapMover
from holo_lab.models.whole_panel.motion.paths import (
    DEFAULT_MIN_DISTANCE_WAISTS,
    TrapPaths,
    TrapScale,
    assign_by_distance,
)
from holo_lab.models.whole_panel.motion.plan import MotionPlan
from holo_lab.models.whole_panel.motion.spare_light import create_dump, create_spread_dump
from holo_lab.models.whole_panel.motion.step_size import (
    COMPENSATING_FRACTION,
    DipLimit,
    HologramChange,
    compute_wave_coordinates,
)
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.layout import describe_spots
from holo_lab.models.whole_panel.traps.state import TrapState

_ACCELERATION_FRACTION = 0.2
"""The part of the move's duration at either end in which the speed follows a raised cosine."""
_MIN_MOVE_STEP_COUNT = 4
_DETOUR_SEGMENT_COUNT = 12
_INTERPOLATED_FIELDS = ("log_power_bias", "log_lobe_ratio", "log_balance", "offset_xy", "tilt_xy")
_RAMP_MARGIN = 1.75
"""The ramp is slower than a move of its size, because at first no spare light can replace the switching loss."""


@dataclass(frozen=True, kw_only=True)
class RearrangementRequest:
    """What to rearrange.

    Attributes:
        traps: The loaded array.
        is_occupied: Whether each of its requested spots holds an atom.
        target: The sites to fill, or an array whose phases, weights and corrections the atoms also take.
        dump_xy: Where to focus the spare light, in sensor pixels. None spreads it.
        min_distance_waists: The distance that the atoms keep from each other.
    """

    traps: TrapState
    is_occupied: np.ndarray
    target: Spots | TrapState
    dump_xy: ArrayLike | None = None
    min_distance_waists: float = DEFAULT_MIN_DISTANCE_WAISTS

    def __post_init__(self) -> None:
        spots = self.traps.requested
        if self.is_occupied.shape != (len(spots),):
            raise InputError(
                f"The array has {len(spots)} traps, and the occupancy {self.is_occupied.size} values. "
                "Give a 0 or 1 for each trap, in order."
            )
        if not self.is_occupied.any():
            raise InputError("The occupancy has no atom, so there is nothing to rearrange.")
        if (is_omitted := self.is_occupied & ~self.traps.is_reachable).any():
            raise InputError(
                f"The occupancy has atoms in traps that were omitted: {describe_spots(spots, is_omitted)}."
            )
        if not 0 <= self.min_distance_waists <= 20:
            raise InputError(f"min_distance_waists is {self.min_distance_waists}. Give 0 to 20.")

    @property
    def target_spots(self) -> Spots:
        """The sites of `target`."""
        return self.target if isinstance(self.target, Spots) else self.target.requested


class RearrangementPlan(MotionPlan):
    """Assigns the atoms of `request` to its sites. Too few atoms fill the innermost ones.

    Attributes:
        request: What to rearrange.
        site_indices: The index of each kept atom's target site.
        dump: The spot that takes the spare light, or None if every trap is kept.
    """

    def __init__(self, panel: SlmForwardModel, request: RearrangementRequest) -> None:
        scale, traps = TrapScale.from_twin(panel.twin), request.traps
        self.request = request
        atom_indices, self.site_indices = _assign_atoms(request, scale)
        self._start = traps.select_traps(atom_indices)
        self._end = _create_end_state(request, self._start, self.site_indices, scale)
        paths, limit_px = TrapPaths(self._start.requested, self._end.requested, scale), request.min_distance_waists
        limit_px *= scale.waist_px
        if paths.find_close_approaches(limit_px).select_violations(limit_px).any():
            paths = paths.add_detours(limit_px)
        super().__init__(panel, traps, paths)
        self.trap_indices, self._has_target_phases = atom_indices, isinstance(request.target, TrapState)
        self._phase_change_rad = np.angle(self._end.amplitudes * self._start.amplitudes.conj())
        self._released_indices = np.setdiff1d(np.flatnonzero(traps.is_reachable), atom_indices)
        self._spare_fraction = max(float(1 - self._start.target_power.sum() / traps.target_power.sum()), 0.0)
        self.dump = None if request.dump_xy is None else create_dump(panel, paths, request.dump_xy)
        if not self._released_indices.size:
            self.dump = None
        elif self.dump is None:
            spare_trap_count = self._spare_fraction * traps.target_power.sum() / self._end.target_power.min()
            self.dump = create_spread_dump(panel, paths, spare_trap_count)

    def compute_step_count(self, limit: DipLimit) -> float:
        """Return the fractional number of steps that keeps the atoms' depths within `limit`."""
        return self._compute_ramp_step_count(limit) + self._compute_move_step_count(limit)

    def create_schedule(self, limit: DipLimit) -> Callable[[float], TrapState]:
        """Return the setpoints of the ramp, then those of the move: the atoms, any fading traps, and the dump."""
        ramp_fraction = self._compute_ramp_step_count(limit) / self.compute_step_count(limit)
        cumulative_counts = np.cumsum([0, *(self._compute_segment_step_counts(limit) + 1e-9)])
        fractions = np.linspace(0, 1, len(cumulative_counts))

        def get_setpoint(progress: float) -> TrapState:
            if progress < 0.999 * ramp_fraction:
                progress = (progress / ramp_fraction + _compute_smooth_progress(progress / ramp_fraction)) / 2
                return self._create_ramp_setpoint(np.cos(np.pi / 2 * progress) ** 2)
            if progress < 1:
                progress = _compute_smooth_progress(max(progress - ramp_fraction, 0) / (1 - 0.999 * ramp_fraction))
            return self._create_move_setpoint(np.interp(progress, cumulative_counts / cumulative_counts[-1], fractions))

        return get_setpoint

    def create_mover(self, dynamics: SlmDynamics, offset_steps: ArrayOrTensor | None) -> TrapMover:
        """Return a mover at the start, which takes the setpoints."""
        roles = TrapRoles(
            held_count=len(self.trap_indices),
            has_dump=self.dump is not None,
            adapts_phases=not (self._has_target_phases or self._spare_fraction >= COMPENSATING_FRACTION),
        )
        waypoints = tuple(self.paths.get_spots(fraction).shift_positions(-self._end.offset_xy) for fraction in (0.5, 1))
        return TrapMover(self.panel, dynamics, self._create_ramp_setpoint(1.0), roles, waypoints, offset_steps)

    def _compute_ramp_step_count(self, limit: DipLimit) -> float:
        if self.dump is None:
            return 0
        no_motion = np.zeros(len(self.trap_indices))
        change = HologramChange(_RAMP_MARGIN * np.pi / 2 * np.sqrt(self._spare_fraction), no_motion, no_motion)
        return max(limit.compute_step_count(change, self._spare_fraction), 2)

    def _compute_move_step_count(self, limit: DipLimit) -> float:
        count = self._compute_segment_step_counts(limit).sum() / (1 - _ACCELERATION_FRACTION)
        return max(count, _MIN_MOVE_STEP_COUNT) if count > 1e-6 else float(self.dump is None)

    def _compute_segment_step_counts(self, limit: DipLimit) -> np.ndarray:
        return np.array([limit.compute_step_count(change, self._spare_fraction) for change in self._segment_changes])

    @cached_property
    def _segment_changes(self) -> list[HologramChange]:
        """The changes along equal parts of the paths. A change of a trap's own phase is one more wave coordinate."""
        twin, count = self.panel.twin, 1 if self.paths.detours_xy is None else _DETOUR_SEGMENT_COUNT
        dump_amplitude = np.sqrt(self._spare_fraction / (1 - self._spare_fraction) * self.paths.start.weight.sum())
        coordinates, amplitudes = [], []
        for fraction in np.linspace(0, 1, count + 1):
            spots = self.paths.get_spots(fraction)
            wave_coordinates = compute_wave_coordinates(twin, twin.compute_focus_coefficients(spots.xy, spots.z))
            coordinates.append(np.pad(np.column_stack([wave_coordinates, fraction * self._phase_change_rad]), (0, 1)))
            amplitudes.append(np.append(np.sqrt(spots.weight), dump_amplitude))
        displacements = np.diff(coordinates, axis=0)
        return list(map(HologramChange.from_waves, displacements, amplitudes[:-1], amplitudes[1:]))

    def _create_ramp_setpoint(self, remaining_fraction: float) -> TrapState:
        traps = self.traps.select_traps(np.concatenate([self.trap_indices, self._released_indices]))
        weight = traps.requested.weight.copy()
        weight[len(self.trap_indices) :] *= remaining_fraction
        return self._append_dump(replace(traps, requested=replace(traps.requested, weight=weight)))

    def _create_move_setpoint(self, fraction: float) -> TrapState:
        start, end = self._start, self._end
        arrays = {
            name: (1 - fraction) * getattr(start, name) + fraction * getattr(end, name) for name in _INTERPOLATED_FIELDS
        }
        amplitudes = start.amplitudes * np.exp(1j * fraction * self._phase_change_rad)
        return self._append_dump(
            replace(end, requested=self.paths.get_spots(fraction), amplitudes=amplitudes, **arrays)
        )

    def _append_dump(self, traps: TrapState) -> TrapState:
        if self.dump is None:
            return traps
        extended = traps.select_traps(np.append(np.arange(len(traps.requested)), 0))  # it copies every array
        spots = extended.requested
        spots.xy[-1], spots.z[-1], spots.charge[-1] = self.dump.xy[0], 0, self.dump.charge[0]
        for name in ("amplitudes", *_INTERPOLATED_FIELDS):
            getattr(extended, name)[-1] = 0
        extended.offset_xy[-1] = self.traps.offset_xy.mean(axis=0)
        return extended


def _assign_atoms(request: RearrangementRequest, scale: TrapScale) -> tuple[np.ndarray, np.ndarray]:
    """Return the kept atoms' indices in the array, ascending, and those of their sites in the target."""
    spots, sites, occupied = request.traps.requested, request.target_spots, np.flatnonzero(request.is_occupied)
    points = scale.convert_to_points(sites)
    innermost = np.argsort(np.linalg.norm(points - points.mean(axis=0), axis=1).round(6), kind="stable")[
        : len(occupied)
    ]
    rows, columns = assign_by_distance(spots[occupied], sites[innermost], scale.px_per_wave)
    atom_indices, site_indices = occupied[rows], innermost[columns]
    if (spots.charge[atom_indices] != sites.charge[site_indices]).any():
        raise InputError("A trap's charge cannot change during a move. Give the target the array's charges.")
    return atom_indices, site_indices


def _create_end_state(
    request: RearrangementRequest, start: TrapState, site_indices: np.ndarray, scale: TrapScale
) -> TrapState:
    """Return the atoms' traps at their sites, with the mean depth that they have at the `start`."""
    target, spots = request.target, request.target_spots[site_indices]
    if isinstance(target, TrapState):
        end = target.select_traps(site_indices)
        drift_xy = request.traps.offset_xy.mean(axis=0) - target.offset_xy.mean(axis=0)
        end = replace(end, offset_xy=end.offset_xy + drift_xy, carrier_xy=start.carrier_xy)
    else:
        # Feedback and balancing describe the optics at a site, so an atom that ends on one takes its corrections.
        array = request.traps.select_traps(request.traps.is_reachable)
        distance_px, nearest = scipy.spatial.KDTree(scale.convert_to_points(array.requested)).query(
            scale.convert_to_points(spots)
        )
        site, is_on_site = array.select_traps(nearest), distance_px < scale.waist_px
        site_bias = site.log_power_bias - site.log_lobe_ratio + start.log_lobe_ratio
        end = replace(
            start,
            log_power_bias=np.where(is_on_site, site_bias, start.log_power_bias),
            log_balance=np.where(is_on_site, site.log_balance, start.log_balance),
            offset_xy=np.where(is_on_site[:, None], site.offset_xy, start.offset_xy),
            measured_error=np.full(len(spots), np.nan),
        )
        if not np.ptp(target.weight):
            return replace(end, requested=replace(spots, weight=start.requested.weight))
    weight = spots.weight * start.target_power.sum() / replace(end, requested=spots).target_power.sum()
    return replace(end, requested=replace(spots, weight=weight))


def _compute_smooth_progress(time_fraction: float) -> float:
    """Return the fraction of the way at `time_fraction`. Speed and acceleration are zero at both ends."""
    ramp, from_end = _ACCELERATION_FRACTION, min(time_fraction, 1 - time_fraction)
    accelerating = min(from_end, ramp)
    distance = (accelerating - ramp / np.pi * np.sin(np.pi * accelerating / ramp)) / 2 + from_end - accelerating
    return distance / (1 - ramp) if time_fraction < 0.5 else 1 - distance / (1 - ramp)
