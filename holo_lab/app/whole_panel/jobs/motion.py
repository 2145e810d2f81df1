"""Moving the traps that are on the panel."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np

from holo_lab.app.holograms.result_files import HOLOGRAM_FILES, HOLOGRAM_RESULT, write_hologram_files
from holo_lab.app.io.result_writer import SequenceWriter, create_step_directory
from holo_lab.app.whole_panel.jobs.spots import SpotJobs, SpotSource
from holo_lab.app.whole_panel.motion.playback import ArmedSequence, PlaybackResult, play_steps, round_to_refresh
from holo_lab.app.whole_panel.motion.trajectory import DEFAULT_RATE_HZ, Trajectory, TrajectoryStep, TrapDrag
from holo_lab.app.whole_panel.spot_result import SpotResult
from holo_lab.core.jobs import Job
from holo_lab.models.whole_panel.motion.paths import TrapScale, match_by_distance
from holo_lab.models.whole_panel.motion.plan import MotionPlan
from holo_lab.models.whole_panel.motion.step_size import DEFAULT_MAX_DIP
from holo_lab.models.whole_panel.rendering.loader import CPU_KERNEL_LOADER


class MotionJobs(SpotJobs):
    """The trajectory methods of `Lab.panel`."""

    _drag: TrapDrag | None = None

    def move(
        self,
        end: SpotSource,
        rate_hz: float = DEFAULT_RATE_HZ,
        *,
        steps: int | None = None,
        max_dip: float | None = None,
        match: bool = False,
        live: bool = False,
        job: Job | None = None,
    ) -> PlaybackResult:
        """Move the traps on the panel along straight paths. Cancelling leaves them at their current positions.

        Args:
            end: The final positions, in any form that `spots` accepts.
            rate_hz: Holograms per second.
            steps: The number of holograms. By default, the fewest that keep the traps within `max_dip`.
            max_dip: The largest relative change of a trap's depth, while the liquid crystal switches too. A path
                that exceeds it at any speed is refused. None aims at 0.1, and plays such a path with a note.
            match: Pair the traps with `end` by distance instead of by order.
            live: Compute each step during playback instead of beforehand.
            job: Reports progress, and can cancel.
        """
        trajectory, job = self.plan_trajectory(end, rate_hz, steps, match, max_dip=max_dip), job or Job()
        playback = self.play_steps(trajectory.iter_steps() if live else trajectory.precompute_steps(job), rate_hz, job)
        return replace(playback, notes=trajectory.notes)

    def plan_trajectory(
        self,
        end: SpotSource,
        rate_hz: float = DEFAULT_RATE_HZ,
        steps: int | None = None,
        match: bool = False,
        start: SpotResult | None = None,
        max_dip: float | None = None,
    ) -> Trajectory:
        """Return the trajectory that `move` would play, from `start` or else from the traps on the panel."""
        offline = self._is_disconnected
        context, end = self.get_context(offline), self.read_spots(end, offline)[0]
        traps = self.adapt_traps(start.traps, context) if start else self._require_traps()
        if match:
            end = match_by_distance(traps.requested, end, TrapScale.from_twin(context.panel.twin).px_per_wave)
        rate_hz = round_to_refresh(rate_hz, None if offline else self._lab_context.session.bench.refresh_hz)
        return Trajectory(context, MotionPlan.create_straight(context.panel, traps, end), rate_hz, steps, max_dip)

    def play_steps(
        self, steps: Iterable[TrajectoryStep], rate_hz: float = DEFAULT_RATE_HZ, job: Job | None = None
    ) -> PlaybackResult:
        """Show `steps` at `rate_hz` holograms per second, and return their timing and the dip at that rate."""
        lab_context = self._lab_context
        return play_steps(
            self.get_context(), lab_context.session.bench, lab_context.display, steps, rate_hz, job or Job()
        )

    def arm_steps(self, steps: Sequence[TrajectoryStep]) -> ArmedSequence:
        """Upload `steps` to an SLM that shows the next one at each hardware trigger. Use the result in `with`."""
        return ArmedSequence(self._lab_context.session.bench, self._lab_context.display, steps)

    def prepare_renderer(self, wait: bool = True) -> None:
        """Load the compiled renderer now, or without `wait` in the background, rather than once it is worthwhile.

        It takes half a second, and a few seconds the first time. Holograms are the same with it and without it.
        """
        if wait:
            CPU_KERNEL_LOADER.load_now()
            import_module("scipy.optimize")  # the first assignment of atoms would wait a tenth of a second for it
        else:
            CPU_KERNEL_LOADER.start_loading()

    def drag(
        self, towards: SpotSource, rate_hz: float | None = DEFAULT_RATE_HZ, max_dip: float = DEFAULT_MAX_DIP
    ) -> bool:
        """Move the traps one step, short enough for `max_dip`, and return whether they have reached `towards`.

        Args:
            towards: The setpoint, in any form that `spots` accepts. It may change at each call.
            rate_hz: How often this is called. With None the traps jump, and drop whatever they hold.
            max_dip: The largest relative change of a trap's depth.
        """
        traps, context, towards = self._require_traps(), self.get_context(), self.read_spots(towards)[0]
        if self._drag is None or self._drag.traps is not traps or self._drag.context is not context:
            self._drag = TrapDrag(context, traps)
        self.show(step := self._drag.step_towards(towards, rate_hz, max_dip))
        return step.traps.requested is towards

    def show(self, step: TrajectoryStep | SpotResult) -> None:
        """Show the hologram of `step`, whose traps become those on the panel."""
        if isinstance(step, SpotResult):
            self._lab_context.display.show_result(step)
        else:
            self._lab_context.display.show_levels(step.levels, step.traps)

    def create_step_writer(self, out: str | Path, input_paths: Iterable[object] = ()) -> SequenceWriter:
        """Check, before a trajectory is computed, that `save_steps` can write to `out` and keep `input_paths`."""
        return SequenceWriter(out, HOLOGRAM_RESULT, HOLOGRAM_FILES, input_paths)

    def save_steps(
        self,
        holograms: Sequence[np.ndarray],
        out: str | Path | SequenceWriter,
        rate_hz: float,
        job: Job | None = None,
        arrays: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """Write `holograms`, which are gray levels, as `out`/000/hologram.png and so on: all steps, or none.

        `arrays` are written beside the steps, by file name.
        """
        writer, job = out if isinstance(out, SequenceWriter) else self.create_step_writer(out), job or Job()
        panel_bits = self.get_context(offline=self._is_disconnected).panel.bits
        with writer.open_transaction() as staging_directory:
            for name, array in (arrays or {}).items():
                np.save(staging_directory / name, array)
            for index, levels in enumerate(holograms):
                job.report_progress("writing", index, len(holograms))
                directory = create_step_directory(staging_directory, index)
                write_hologram_files(self._lab_context.session, [levels], panel_bits, {"rate_hz": rate_hz}, directory)
