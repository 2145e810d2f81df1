"""The hologram on the SLM and its predecessors, as the navigation column lists them."""

import time
from collections import deque
from dataclasses import dataclass

import numpy as np
from PyQt6.QtCore import QObject, pyqtSignal

from holo_lab.app.holograms.results import ImageResult
from holo_lab.ui.desktop.controller.hologram_history import MAX_HOLOGRAM_COUNT, HistoryOwner, HologramSnapshot

MIN_DISPLAY_TIME_S = 0.5
"""A hologram that is replaced sooner is a step of a drag, and is not listed unless a job ended with it."""


@dataclass(eq=False, kw_only=True)
class HistoryEntry:
    """A `hologram` with its `name`, and the `time.monotonic` value at which it was last put on the SLM."""

    hologram: HologramSnapshot
    name: str
    display_time_s: float
    source: object = None
    """The state of the page that computed it, such as a design."""


class DisplayHistory(QObject):
    """Follows `lab.display` on the GUI thread. The entries last until a disconnection or a new calibration."""

    entries_changed = pyqtSignal()
    restored = pyqtSignal(HistoryEntry)
    """Emitted once an earlier hologram is on the SLM again, so that its page can show its state and figures."""

    def __init__(self, controller: HistoryOwner, parent: QObject) -> None:
        super().__init__(parent)
        self._controller = controller
        self.entries: deque[HistoryEntry] = deque(maxlen=MAX_HOLOGRAM_COUNT)
        """Newest first."""
        self.current_entry: HistoryEntry | None = None
        """What the SLM shows, which may not be in `entries` yet. None while it is idle or disconnected."""
        self._validity_key: object = None
        self._is_job_running = False

    def label_hologram(self, levels: np.ndarray, name: str, source: object = None) -> None:
        """Set the `name` and the `source` of the displayed hologram, if `levels` is that hologram."""
        self.poll_display()
        if (entry := self.current_entry) and entry.hologram.levels is levels:
            entry.name, entry.source = name, source
            if entry in self.entries:
                self.entries_changed.emit()

    def set_job_running(self, is_job_running: bool) -> None:
        """Record whether a job is running. The hologram with which one ends is listed at once."""
        has_job_ended, self._is_job_running = self._is_job_running and not is_job_running, is_job_running
        self.poll_display(has_job_ended)

    def poll_display(self, has_job_ended: bool = False) -> None:
        """Update `current_entry` and `entries`."""
        controller, now_s = self._controller, time.monotonic()
        if self._validity_key != controller.hologram_validity_key:
            self._validity_key, self.current_entry = controller.hologram_validity_key, None
            self.entries.clear()
            self.entries_changed.emit()
        self._update_current_entry(now_s)
        if not (entry := self.current_entry) or entry in self.entries:
            return
        is_test_pattern = self._is_job_running and not (entry.hologram.result or entry.hologram.traps)
        if has_job_ended or (now_s - entry.display_time_s >= MIN_DISPLAY_TIME_S and not is_test_pattern):
            self.entries.appendleft(entry)
            self.entries_changed.emit()

    def _update_current_entry(self, now_s: float) -> None:
        hologram, previous_entry = HologramSnapshot.from_display(self._controller.lab), self.current_entry
        if hologram is None:
            self.current_entry = None
            return
        entry = next(
            (entry for entry in (previous_entry, *self.entries) if entry and entry.hologram.levels is hologram.levels),
            None,
        )
        if entry is None:
            entry = HistoryEntry(hologram=hologram, name=_get_default_name(hologram), display_time_s=now_s)
        elif hologram.has_other_details_than(entry.hologram):
            # The display registers a result after its levels, and again after measuring them.
            if entry.name == _get_default_name(entry.hologram):
                entry.name = _get_default_name(hologram)
            entry.hologram = hologram
            if entry in self.entries:
                self.entries_changed.emit()
        if entry is not previous_entry:
            self.current_entry, entry.display_time_s = entry, now_s


def _get_default_name(hologram: HologramSnapshot) -> str:
    if hologram.traps:
        trap_count = len(hologram.traps.requested)
        return f"{trap_count:,} trap{'s' * (trap_count != 1)}"
    if isinstance(hologram.result, ImageResult):
        return "Shape"
    return "Phase pattern" if hologram.f is None else "f-matrix"
