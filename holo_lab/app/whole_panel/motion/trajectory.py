"""Trap trajectories as sequences of holograms."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.models.whole_panel.motion.jumper import TrapJumper
from holo_lab.models.whole_panel.motion.mover import TrapMover
from holo_lab.models.whole_panel.motion.paths import DEFAULT_MIN_DISTANCE_WAISTS, interpolate_spots
from holo_lab.models.whole_panel.motion.plan import MotionPlan, compute_straight_step_count
from holo_lab.models.whole_panel.motion.speed_governor import SpeedGovernor
from holo_lab.models.whole_panel.motion.step_size import DEFAULT_MAX_DIP, DipLimit
from holo_lab.models.whole_panel.rendering.loader import CPU_KERNEL_LOADER
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.layout import compute_layout, describe_spots
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.twin import NYQUIST_CYCLES

DEFAULT_RATE_HZ = 30.0
MAX_STEP_COUNT = 100_000
MAX_SEQUENCE_BYTES = 2 * 2**30
"""The memory limit for precomputed holograms."""
_MAX_REPLAN_COUNT = 3
_MAX_LISTED_PAIR_COUNT = 5
_MIN_DRAG_SPEED = 0.4
_ASSUMED_DYNAMICS_NOTE = (
    "The liquid crystal's rise and fall times are assumed from its settle time, so the predicted dip is uncertain. "
    "Calibrate the whole panel, or give rise_ms and fall_ms under [slm] in bench.toml."
)
_EXCESS_REMEDY = "Give a higher max_dip, or change the path or the array."
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepPrediction:
    """What the twin predicts for one step, if it is played as planned.

    Attributes:
        rate_hz: The planned rate.
        previous_amplitudes: The `amplitudes` of the traps that the step follows, to be compared by identity.
        held_count: The number of traps, counted from the first, that keep their contents.
        dip: The largest relative loss of depth of any of them, while the liquid crystal switches too.
        rise: The largest relative gain.
    """

    rate_hz: float
    previous_amplitudes: np.ndarray
    held_count: int
    dip: float
    rise: float


@dataclass(frozen=True)
class TrajectoryStep:
    """One hologram: gray `levels` (rows, columns), the `traps` that it makes, and a `prediction` if it is on a path."""

    levels: np.ndarray
    traps: TrapState
    prediction: StepPrediction | None = None


def check_rate(rate_hz: float) -> None:
    """Raise `InputError` unless `rate_hz`, in holograms per second, is within the supported range."""
    if not 0.01 <= rate_hz <= 10_000:
        raise InputError(f"The rate is {rate_hz} holograms a second. Give a rate of 0.01 to 10,000.")


def check_memory(context: WholePanelContext, hologram_count: int) -> None:
    """Raise `InputError` if `hologram_count` holograms exceed `MAX_SEQUENCE_BYTES`."""
    if hologram_count > (max_count := _get_max_hologram_count(context)):
        raise InputError(
            f"{hologram_count:,} holograms do not fit in memory; the limit is {max_count:,}. Use fewer, or move live."
        )


def _get_max_hologram_count(context: WholePanelContext) -> int:
    return MAX_SEQUENCE_BYTES // (context.panel.twin.beam.size * (1 if context.panel.bits <= 8 else 2))


class Trajectory:
    """The holograms of `plan` at `rate_hz`, computed on demand.

    Args:
        context: The twin in use.
        plan: The motion.
        rate_hz: Holograms per second.
        step_count: None for as few as keep every depth within `max_dip`.
        max_dip: The bound on the relative change of a trap's depth. A path that exceeds it at any speed is refused.
            None aims at `DEFAULT_MAX_DIP`, and gives such a path a note instead.
        min_distance_waists: Traps that pass each other more closely are named in `notes`.

    Attributes:
        min_step_count: The estimated fewest steps that keep every depth within `max_dip`.
        step_count: The number of steps. Computing them raises it where the estimate proves too low.
        predicted_dip: The largest predicted relative loss of depth in the steps computed so far.
        predicted_rise: The largest predicted relative gain.
    """

    def __init__(
        self,
        context: WholePanelContext,
        plan: MotionPlan,
        rate_hz: float,
        step_count: int | None = None,
        max_dip: float | None = None,
        min_distance_waists: float = DEFAULT_MIN_DISTANCE_WAISTS,
    ) -> None:
        check_rate(rate_hz)
        self.context, self.plan, self.rate_hz = context, plan, rate_hz
        self._has_fixed_count, self._is_strict = step_count is not None, step_count is None and max_dip is not None
        max_dip = DEFAULT_MAX_DIP if max_dip is None else max_dip
        self._limit = DipLimit(context.dynamics, context.panel.twin.beam.size, rate_hz, max_dip)
        self.min_step_count = plan.compute_step_count(self._limit)
        end_layout = compute_layout(context.panel, plan.paths.end, context.sensor_shape)
        if not (end_layout.is_reachable.all() and plan.traps.is_reachable[plan.trap_indices].all()):
            start_layout = compute_layout(context.panel, plan.paths.start, context.sensor_shape)
            problems = " ".join((*end_layout.problems, *start_layout.problems))
            raise InputError(f"A path must begin and end within the panel's reach. {problems}")
        self.step_count = max(1, ceil(self.min_step_count)) if step_count is None else step_count
        if not 1 <= self.step_count <= MAX_STEP_COUNT:
            raise InputError(
                f"Cannot move in {self.step_count:,} steps. Give 1 to {MAX_STEP_COUNT:,}, or a lower rate."
            )
        self._end_problems, self._limit_px = end_layout.problems, min_distance_waists * plan.paths.scale.waist_px
        self._planned_count, self._get_setpoint = self.step_count, plan.create_schedule(self._limit)
        self._progress = np.arange(1, self.step_count + 1) / self.step_count
        """The fraction of the planned duration at the end of each step."""
        self.predicted_dip = self.predicted_rise = self._settled_loss = 0.0
        self._has_late_steps = False
        self._rises: list[tuple[float, float]] = []
        """Of each step computed so far: its rise at the planned rate, and in a stall."""

    @property
    def min_distance_px(self) -> float | None:
        """The least distance between two moving traps at any time, with defocus as a distance. None for one trap."""
        return self.plan.paths.find_close_approaches(0.0).min_distance_px

    @property
    def notes(self) -> tuple[str, ...]:
        """Warnings for the user. They are complete once the steps have been computed."""
        notes, max_dip = (
            [*self._end_problems, *self._describe_close_approaches(), *self._describe_crossings()],
            self._limit.max_dip,
        )
        if self.step_count < self.min_step_count:
            notes.append(f"In fewer than {ceil(self.min_step_count)} steps, the traps dim while the panel switches.")
        elif max(self.predicted_dip, self.predicted_rise) > max_dip:
            notes.append(self._describe_excess())
        return (*notes, *(() if self.context.has_known_dynamics else (_ASSUMED_DYNAMICS_NOTE,)))

    def iter_steps(self) -> Iterator[TrajectoryStep]:
        """Compute and yield the steps one at a time. Raises `InputError` in place of one that cannot keep `max_dip`."""
        for step, governor in self._iter_governed_steps(1 / self.rate_hz):
            if self._is_strict and governor.has_raised_bound:
                raise InputError(f"The traps have stopped on the way. {self._describe_excess()} {_EXCESS_REMEDY}")
            yield step

    def precompute_steps(self, job: Job) -> list[TrajectoryStep]:
        """Return all steps. Raises `InputError` if they cannot keep `max_dip`, or exceed `MAX_SEQUENCE_BYTES`."""
        check_memory(self.context, self.step_count)
        for replan_count in range(_MAX_REPLAN_COUNT + 1):
            steps: list[TrajectoryStep] = []
            for step, governor in self._iter_governed_steps(0.0):  # noqa: B007
                steps.append(step)
                check_memory(self.context, len(steps))
                job.report_progress("computing the path", len(steps), max(self.step_count, len(steps)))
            exceeds_bound = max(self.predicted_dip, self.predicted_rise) > self._limit.max_dip
            is_abrupt = governor.retry_count and not replan_count
            if self._has_fixed_count or governor.has_raised_bound or not (exceeds_bound or is_abrupt):
                break
            self._planned_count = ceil(self._planned_count * (1.5 if exceeds_bound else 1.2))
            _logger.info("%d steps were too long; replanning in %d.", governor.retry_count, self._planned_count)
        if self._is_strict and exceeds_bound:
            raise InputError(f"{self._describe_excess()} {_EXCESS_REMEDY}")
        return steps

    def apply_delays(self, late_indices: Sequence[int], delay_s: float) -> None:
        """Raise `predicted_rise` for steps that were shown up to `delay_s` late, at `late_indices`.

        The light that replaces what the switching scatters deepens the traps while the liquid crystal catches up.
        """
        dynamics, period_s = self.context.dynamics, 1 / self.rate_hz
        planned, delayed = (dynamics.compute_step_response(s).min_loss_per_rad for s in (period_s, period_s + delay_s))
        for rise, stalled_rise in (self._rises[index - 1] for index in late_indices if index):
            delayed_rise = stalled_rise + (rise - stalled_rise) * delayed / max(planned, 1e-12)
            self.predicted_rise = max(self.predicted_rise, delayed_rise)
        self._has_late_steps = bool(late_indices)

    def compute_positions(self) -> np.ndarray:
        """Return the held traps' (x, y, z) in px and waves, at the start and after each step: (steps + 1, n, 3)."""
        count = len(self.plan.trap_indices)
        setpoints = (self._get_setpoint(progress).requested for progress in self._progress)
        return np.array([np.column_stack([s.xy, s.z])[:count] for s in (self.plan.paths.start, *setpoints)])

    def _iter_governed_steps(self, allowed_s: float) -> Iterator[tuple[TrajectoryStep, SpeedGovernor]]:
        """If the first step takes longer than `allowed_s`, the compiled kernels may be loaded after it."""
        context, previous, elapsed_counts = self.context, self.plan.traps, [0.0]
        mover = self.plan.create_mover(context.dynamics, context.sample_phase_steps)
        governor = SpeedGovernor(mover, 1.0, False) if self._has_fixed_count else SpeedGovernor(mover)
        self.predicted_dip = self.predicted_rise = self._settled_loss = 0.0
        self._rises = []

        def get_setpoint(speed: float) -> tuple[TrapState, bool]:
            progress = min((elapsed_counts[-1] + speed) / self._planned_count, 1.0)
            return self._get_setpoint(progress), progress == 1

        while elapsed_counts[-1] < self._planned_count:
            start_s = time.perf_counter()
            step, speed = governor.compute_step(get_setpoint, self._limit)
            computing_s = time.perf_counter() - start_s
            elapsed_counts.append(min(elapsed_counts[-1] + speed, self._planned_count))
            if elapsed_counts[-1] == self._planned_count:
                self._progress = np.array(elapsed_counts[1:]) / self._planned_count
                self.step_count = len(self._progress)
            self.predicted_dip = max(self.predicted_dip, step.dip)
            self.predicted_rise = max(self.predicted_rise, step.rise)
            self._rises.append((step.rise, step.stalled_rise))
            self._settled_loss = max(self._settled_loss, min(step.settled_loss, step.dip))
            held_count = len(self.plan.trap_indices)
            prediction = StepPrediction(self.rate_hz, previous.amplitudes, held_count, step.dip, step.rise)
            previous = governor.mover.traps
            yield TrajectoryStep(step.levels, previous, prediction), governor
            if len(elapsed_counts) == 2 and context.panel.xp is np:
                CPU_KERNEL_LOADER.load_if_worthwhile((computing_s - allowed_s) * (self._planned_count - 1))

    def _describe_excess(self) -> str:
        max_dip = self._limit.max_dip
        text = (
            f"The traps' depths change by −{self.predicted_dip:.1%} to +{self.predicted_rise:.1%} on this path, which "
            f"exceeds the max_dip of {max_dip * 100:g}%."
        )
        if self._has_late_steps and self.predicted_rise > max_dip >= self.predicted_dip:
            return f"{text} The traps deepen while a late step is awaited."
        if self._settled_loss > max_dip / 2:
            return (
                f"{text} They lose {self._settled_loss:.0%} at any speed: the hologram becomes less efficient, and too "
                "little spare light can make up for it."
            )
        if self._describe_close_approaches():
            return f"{text} Traps that pass each other closely interfere at any speed."
        return f"{text} A lower speed does not help: the traps' stray light changes by that much as they move."

    def _describe_crossings(self) -> list[str]:
        """The twin models neither the zero order nor a stop, so the predicted dip omits them."""
        panel, paths = self.context.panel, self.plan.paths
        length_px = np.hypot(*(paths.end.xy - paths.start.xy).T).max()
        fractions = np.linspace(0, 1, min(int(length_px / panel.psf.radius_px) + 2, 200))
        xy = np.concatenate([paths.get_spots(fraction).xy for fraction in fractions])
        is_crossing = panel.is_on_zero_order(xy) | ~panel.twin.field.contains_points(xy)
        mask = np.zeros(len(self.plan.traps.requested), bool)
        mask[self.plan.trap_indices] = is_crossing.reshape(len(fractions), -1).any(axis=0)
        names = describe_spots(self.plan.traps.requested, mask)
        return [f"Crossing the zero order or a stop, which the predicted dip omits: {names}."] if mask.any() else []

    def _describe_close_approaches(self) -> list[str]:
        approaches = self.plan.paths.find_close_approaches(self._limit_px)
        if not (rows := np.flatnonzero(approaches.select_violations(self._limit_px))).size:
            return []
        listed, numbers = rows[:_MAX_LISTED_PAIR_COUNT], self.plan.trap_indices[approaches.pairs] + 1
        text = ", ".join(
            f"traps {numbers[row, 0]} and {numbers[row, 1]} ({approaches.distance_px[row]:.1f} px)" for row in listed
        )
        more = f" and {len(rows) - len(listed)} more pairs" if len(rows) > len(listed) else ""
        return [f"Passing within {self._limit_px:.1f} px, so they may exchange or lose their contents: {text}{more}."]


class TrapDrag:
    """Moves `traps` towards a setpoint that may change at every step."""

    def __init__(self, context: WholePanelContext, traps: TrapState) -> None:
        self.context, self.traps = context, traps
        self._governor: SpeedGovernor | None = None
        self._jumper = TrapJumper(context.panel, context.sample_phase_steps)

    def step_towards(self, setpoint: Spots, rate_hz: float | None, max_dip: float = DEFAULT_MAX_DIP) -> TrajectoryStep:
        """Return the longest step that keeps every depth within `max_dip` at `rate_hz`. With None, go all the way."""
        if rate_hz is not None:
            check_rate(rate_hz)
        panel, dynamics, current = self.context.panel, self.context.dynamics, self.traps.requested
        limit = DipLimit(dynamics, panel.twin.beam.size, rate_hz or DEFAULT_RATE_HZ, max_dip)
        step_count = compute_straight_step_count(panel, current, setpoint, limit)

        def get_setpoint(speed: float) -> tuple[TrapState, bool]:
            spots = setpoint if speed >= step_count else interpolate_spots(current, setpoint, speed / step_count)
            frequencies = panel.twin.field.sensor_xy_to_frequency(spots.xy[self.traps.is_reachable])
            if np.abs(frequencies).max() >= NYQUIST_CYCLES:
                raise InputError(
                    f"A trap has come to the end of the panel's reach ({NYQUIST_CYCLES} cycles per pixel). "
                    "Move it back towards the zero order."
                )
            return replace(self.traps, requested=spots), False

        if rate_hz is None:
            spots = get_setpoint(np.inf)[0].requested
            self._governor, (self.traps, levels) = None, self._jumper.jump_to(self.traps, spots)
            return TrajectoryStep(levels, self.traps)
        if self._governor is None:
            mover = TrapMover(panel, dynamics, self.traps, offset_steps=self.context.sample_phase_steps)
            self._governor = SpeedGovernor(mover, _MIN_DRAG_SPEED, may_pause=False)
        step = self._governor.compute_step(get_setpoint, limit)[0]
        self.traps = self._governor.mover.traps
        return TrajectoryStep(step.levels, self.traps)
