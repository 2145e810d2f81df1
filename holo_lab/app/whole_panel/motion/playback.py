"""Playback of holograms: paced by the clock and the display's refresh, or advanced by a hardware trigger."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil, isclose
from typing import Self

from holo_lab.app.holograms.display_state import DisplayState
from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.app.whole_panel.motion.trajectory import TrajectoryStep, check_rate
from holo_lab.core.jobs import Job
from holo_lab.drivers.bench import Bench
from holo_lab.models.whole_panel.motion.depth_monitor import predict_sequence_dip
from holo_lab.models.whole_panel.rendering.loader import CPU_KERNEL_LOADER

_REFRESH_TOLERANCE = 0.02
"""In refresh periods, so that 30 Hz takes two refreshes of a display at 60.05 Hz."""
_TRIGGER_POLL_INTERVAL_S = 0.005
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PlaybackResult:
    """The timing of a played trajectory. The field names are JSON keys.

    Attributes:
        steps: The number of holograms shown.
        seconds: The time from the first to the last.
        rate_hz: The scheduled rate. With a display's refresh, each hologram lasts a whole number of refreshes.
        late: The indices of the steps that missed their refresh, or without one, were over half a period late.
        worst_late_s: The largest delay of any step.
        dropped_frames: The refreshes, or else periods, in which late steps left the previous hologram up.
        predicted_dip: The largest relative loss of any trap's depth at this rate, while the liquid crystal switches
            too. None if the number of traps changes, so that none can be followed.
        notes: The trajectory's warnings, from `move`.
    """

    steps: int
    seconds: float
    rate_hz: float
    late: tuple[int, ...]
    worst_late_s: float
    dropped_frames: int
    predicted_dip: float | None
    notes: tuple[str, ...] = ()

    def summary(self) -> str:
        """Return the timing and the dip as one line of text, followed by any warnings."""
        dip = "traps that come and go" if self.predicted_dip is None else f"a predicted dip of {self.predicted_dip:.0%}"
        text = f"{self.steps} steps in {self.seconds:.2f} s, with {dip}. {self.describe_delays()}"
        return "\n".join([text, *self.notes])

    def describe_delays(self) -> str:
        """Return a sentence on the late steps."""
        if not self.late:
            return "None was late."
        return (
            f"{len(self.late)} were late, by up to {self.worst_late_s * 1e3:.0f} ms ({self.dropped_frames} dropped "
            "frames): lower the rate, or precompute the steps."
        )


def round_to_refresh(rate_hz: float, refresh_hz: float | None) -> float:
    """Return the highest rate up to `rate_hz` whose period is a whole number of refreshes."""
    check_rate(rate_hz)
    return refresh_hz / max(ceil(refresh_hz / rate_hz - _REFRESH_TOLERANCE), 1) if refresh_hz else rate_hz


def play_steps(
    context: WholePanelContext,
    bench: Bench,
    display: DisplayState,
    steps: Iterable[TrajectoryStep],
    rate_hz: float,
    job: Job,
) -> PlaybackResult:
    """Show `steps` at `rate_hz` on the clock of `bench`.

    A late step delays all later ones, because skipping a step or catching up would drop what the traps hold.
    """
    rate_hz, clock, refresh_hz = round_to_refresh(rate_hz, bench.refresh_hz), bench.clock, bench.refresh_hz
    frame_s, dip_tracker = 1 / (refresh_hz or rate_hz), _DipTracker(context, display, rate_hz)
    lead_s = frame_s / 4 if refresh_hz else 0.0  # a driver that waits for the refresh must be called before it
    delays_s: list[float] = []
    start_s = deadline_s = end_s = clock.now()
    with CPU_KERNEL_LOADER.defer_import():
        for step in steps:
            job.report_progress("moving", len(delays_s))
            while (wait_s := deadline_s - lead_s - clock.now()) > 1e-9:
                clock.sleep(min(wait_s, 0.1))
                job.raise_if_cancelled()
            display.show_levels(step.levels, step.traps)
            end_s = clock.now()
            if not delays_s:
                start_s = deadline_s = end_s
            delays_s.append(delay_s := max(end_s - deadline_s, 0.0))
            deadline_s += 1 / rate_hz + (delay_s if delay_s > frame_s / 2 else 0)
            dip_tracker.add_step(step)
    late = tuple(index for index, delay_s in enumerate(delays_s) if delay_s > frame_s / 2)
    playback = PlaybackResult(
        steps=len(delays_s),
        seconds=end_s - start_s,
        rate_hz=rate_hz,
        late=late,
        worst_late_s=max(delays_s, default=0),
        dropped_frames=sum(max(round(delays_s[index] / frame_s), 1) for index in late),
        predicted_dip=dip_tracker.compute_dip(),
    )
    if playback.late:
        _logger.warning("Playback at %g Hz: %s", rate_hz, playback.summary())
    return playback


class _DipTracker:
    """Takes each step's own prediction, until one is played at another rate or out of order. It simulates the rest."""

    def __init__(self, context: WholePanelContext, display: DisplayState, rate_hz: float) -> None:
        self._context, self._rate_hz, self._dip = context, rate_hz, 0.0
        levels, traps = display.levels, display.traps
        self._unplanned = [TrajectoryStep(levels, traps)] if traps and levels is not None else []
        """The last step with a valid prediction, and all steps after it."""

    def add_step(self, step: TrajectoryStep) -> None:
        prediction = step.prediction
        if (
            prediction
            and len(self._unplanned) == 1
            and prediction.previous_amplitudes is self._unplanned[0].traps.amplitudes
            and isclose(prediction.rate_hz, self._rate_hz, rel_tol=0.01)
        ):
            self._dip, self._unplanned = max(self._dip, prediction.dip), []
        self._unplanned.append(step)

    def compute_dip(self) -> float | None:
        steps, context = self._unplanned, self._context
        counts = [step.prediction.held_count if step.prediction else len(step.traps.amplitudes) for step in steps]
        if len(steps) > 1 and counts[0] != counts[1] and not steps[0].prediction and steps[1].prediction:
            steps, counts = steps[1:], counts[1:]  # a rearrangement's first step reorders the traps and moves none
        if len(steps) < 2:
            return self._dip
        if len(set(counts)) > 1 or not counts[0]:
            return None
        holograms, offset_steps = ((step.levels, step.traps) for step in steps), context.sample_phase_steps
        dip = predict_sequence_dip(
            context.panel, context.dynamics, holograms, counts[0], 1 / self._rate_hz, offset_steps
        )
        return max(self._dip, dip)


class ArmedSequence:
    """`steps` in the SLM's own memory, where each hardware trigger shows the next. Leaving the context disarms it."""

    def __init__(self, bench: Bench, display: DisplayState, steps: Sequence[TrajectoryStep]) -> None:
        bench.upload_sequence([step.levels for step in steps])
        self._bench, self._display, self._steps = bench, display, steps
        self._initial = display.levels, display.traps
        self._position = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disarm_sequence()

    def get_position(self) -> int:
        """Return the number of steps that triggers have shown."""
        if self._bench.is_armed:
            self._position = min(self._bench.get_sequence_position(), len(self._steps))
        return self._position

    def wait_until_finished(self, timeout_s: float, job: Job | None = None) -> bool:
        """Block until triggers have shown every step, and return True, or until `timeout_s` has passed."""
        clock, job = self._bench.clock, job or Job()
        deadline_s = clock.now() + timeout_s
        while (position := self.get_position()) < len(self._steps) and clock.now() < deadline_s:
            job.report_progress("waiting for triggers", position, len(self._steps))
            clock.sleep(_TRIGGER_POLL_INTERVAL_S)
        return position == len(self._steps)

    def disarm_sequence(self) -> int:
        """Ignore further triggers, keep the current step on the panel, and return `get_position`."""
        position, (levels, traps) = self.get_position(), self._initial
        if position:
            levels, traps = self._steps[position - 1].levels, self._steps[position - 1].traps
        if self._bench.is_armed and levels is not None:  # otherwise another hologram has replaced the sequence
            self._display.show_levels(levels, traps)
        return position
