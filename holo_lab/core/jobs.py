"""Progress, pausing and cancelling, for jobs that are plain blocking functions."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from holo_lab.core.errors import JobCancelledError


@dataclass(frozen=True)
class Progress:
    """A job's progress: `done` of `total` items (0 if unknown) in `stage`, and `values` to plot, such as a loss."""

    stage: str
    done: int = 0
    total: int = 0
    values: Mapping[str, float] = field(default_factory=dict)


class Job:
    """A handle to observe, pause and cancel one running job, from any thread.

    Args:
        on_progress: Called on the job's thread with each `Progress`.
    """

    def __init__(self, on_progress: Callable[[Progress], None] | None = None) -> None:
        self.progress = Progress("starting")
        self._on_progress = on_progress
        self._cancelled = threading.Event()
        self._running = threading.Event()
        self._running.set()

    @property
    def paused(self) -> bool:
        """Whether a pause has been requested."""
        return not self._running.is_set()

    @property
    def cancelled(self) -> bool:
        """Whether cancellation has been requested."""
        return self._cancelled.is_set()

    def pause(self) -> None:
        """Block the job at its next checkpoint."""
        if not self.cancelled:
            self._running.clear()

    def resume(self) -> None:
        """Continue a paused job."""
        self._running.set()

    def cancel(self) -> None:
        """Make the job raise `JobCancelledError` at its next checkpoint."""
        self._cancelled.set()
        self._running.set()

    def run_checkpoint(self) -> None:
        """Block while the job is paused, and raise `JobCancelledError` once it is cancelled."""
        self._running.wait()
        self.raise_if_cancelled()

    def raise_if_cancelled(self) -> None:
        """Raise `JobCancelledError` if the job is cancelled. A pause does not block."""
        if self.cancelled:
            raise JobCancelledError("Stopped on request.")

    def report_progress(self, stage: str, done: int = 0, total: int = 0, **values: float) -> None:
        """Call `publish_progress`, then `run_checkpoint`."""
        self.publish_progress(stage, done, total, **values)
        self.run_checkpoint()

    def publish_progress(self, stage: str, done: int = 0, total: int = 0, **values: float) -> None:
        """Set `progress` and notify `on_progress`. The arguments are the fields of `Progress`."""
        self.progress = Progress(stage, done, total, values)
        if self._on_progress:
            self._on_progress(self.progress)
