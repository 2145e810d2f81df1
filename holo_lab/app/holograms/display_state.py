"""The single owner of what the SLM shows, with the traps or the result that the hologram belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from holo_lab.app.hardware.session import Session
from holo_lab.app.holograms.results import ApertureResult, HologramResult
from holo_lab.models.whole_panel.traps.state import TrapState


@dataclass(frozen=True, eq=False, kw_only=True)
class DisplayContent:
    """Gray `levels` with the `traps`, the f-matrix `f` and the `result` that they encode, where those are known."""

    levels: np.ndarray | None = None
    traps: TrapState | None = None
    f: np.ndarray | None = None
    result: HologramResult | None = None


class DisplayState:
    """What the panel shows. Any thread may read it, and reading opens no device.

    `traps`, `f` and `result` become None as soon as any other pattern is shown, including one that a calibration
    shows directly on the bench, so they cannot be stale.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._content = DisplayContent()

    @property
    def levels(self) -> np.ndarray | None:
        """The gray levels on the panel, (rows, columns). None while the bench is disconnected."""
        bench = self._session.connected_bench
        return bench.levels if bench else None

    @property
    def is_idle(self) -> bool:
        """True while the bench is disconnected or shows the idle pattern."""
        bench = self._session.connected_bench
        return bench is None or bench.is_idle

    @property
    def traps(self) -> TrapState | None:
        """The traps on the panel, if any."""
        return self.get_content().traps

    @property
    def f(self) -> np.ndarray | None:
        """The f-matrix on the panel, (grid, grid), if any."""
        return self.get_content().f

    @property
    def result(self) -> HologramResult | None:
        """The result on the panel, with its target. None for a trajectory step, a pattern or a file."""
        return self.get_content().result

    def is_showing(self, levels: np.ndarray | None) -> bool:
        """Return whether `levels` is the array on the panel. Arrays are compared by identity."""
        return levels is not None and levels is self.levels

    def show_levels(self, levels: np.ndarray, traps: TrapState | None = None, f: np.ndarray | None = None) -> None:
        """Show gray `levels` (rows, columns), which encode `traps` or the f-matrix `f` if one is given."""
        self._session.bench.show_levels(levels)
        self._content = DisplayContent(levels=levels, traps=traps, f=f)

    def show_result(self, result: HologramResult) -> None:
        """Show the hologram of `result`."""
        self._session.bench.show_levels(result.levels)
        self.register_result(result)

    def register_result(self, result: HologramResult) -> None:
        """Associate `result` with its hologram, which is on the panel already."""
        f = result.f if isinstance(result, ApertureResult) else None
        self._content = DisplayContent(levels=result.levels, traps=result.get_traps(), f=f, result=result)

    @contextmanager
    def show_idle_temporarily(self) -> Iterator[None]:
        """Show the idle pattern while the context is active, and then the present hologram again."""
        with self.restore_on_exit():
            self._session.bench.show_idle_pattern()
            yield

    @contextmanager
    def restore_on_exit(self) -> Iterator[None]:
        """Show the present hologram, or the idle pattern, again when the context exits."""
        bench, content = self._session.bench, self._content
        levels, was_idle = bench.levels, bench.is_idle
        try:
            yield
        finally:
            if was_idle:
                bench.show_idle_pattern()
            elif levels is not None:
                bench.show_levels(levels)
                self._content = content

    def get_content(self) -> DisplayContent:
        """Return `levels`, `traps`, `f` and `result` of one hologram, even while another thread replaces it."""
        content, levels = self._content, self.levels
        return content if levels is not None and content.levels is levels else DisplayContent(levels=levels)
