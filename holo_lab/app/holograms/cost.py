"""The frames and the computing time that a hologram takes."""

import time
from dataclasses import replace
from typing import TypeVar

from holo_lab.app.holograms.results import HologramResult
from holo_lab.drivers.bench import Bench

ResultT = TypeVar("ResultT", bound=HologramResult)


class CostMeter:
    """Counts from its construction. `bench` is None if no device is open."""

    def __init__(self, bench: Bench | None) -> None:
        self._bench = bench
        self._start_frame_count, self._start_s = self._read_counters()

    def attach_cost(self, result: ResultT) -> ResultT:
        """Return `result` with the `frames` and `seconds` counted so far."""
        frame_count, now_s = self._read_counters()
        return replace(result, frames=frame_count - self._start_frame_count, seconds=now_s - self._start_s)

    def _read_counters(self) -> tuple[int, float]:
        frame_count, busy_s = (self._bench.frame_count, self._bench.busy_s) if self._bench else (0, 0.0)
        return frame_count, time.perf_counter() - busy_s
