"""The scheduling of view updates, which compete with the device thread for the interpreter lock."""

import time
from collections.abc import Callable

from PyQt6.QtCore import QObject, Qt, QTimer
from PyQt6.QtWidgets import QWidget

MAX_DEFERRAL_S = 0.028
"""While calls follow each other without a gap, or one is slow, the views are still updated at about 30 Hz."""


class ViewUpdateScheduler(QObject):
    """Calls `on_tick` every `interval_ms`, and defers ticks and repaints while a live hologram is computed.

    A solve consists of hundreds of short numpy calls, and waits for the lock after each while the GUI thread is busy.
    """

    def __init__(self, parent: QObject, on_tick: Callable[[], None], interval_ms: int) -> None:
        super().__init__(parent)
        self._on_tick, self._deferral_start_s = on_tick, 0.0
        self._pending_call: object = None
        self._is_tick_deferred = False
        self._deferred_widgets: set[QWidget] = set()
        self._timer = QTimer(self)
        self._timer.setTimerType(Qt.TimerType.PreciseTimer)
        self._timer.timeout.connect(self._on_timeout)
        self._timer.start(interval_ms)

    @property
    def is_call_pending(self) -> bool:
        """Whether the latest call of `defer_updates` has yet to finish."""
        return self._pending_call is not None

    def defer_updates(self, call: object) -> None:
        """Defer updates until `resume_updates(call)`. `call` supersedes earlier ones, which may never finish."""
        if self._pending_call is None:
            self._deferral_start_s = time.monotonic()
        self._pending_call = call

    def resume_updates(self, call: object) -> None:
        """Run the deferred updates, unless a later call has superseded `call`."""
        if call is self._pending_call:
            self._pending_call = None
            self._flush_updates()

    def request_repaint(self, widget: QWidget) -> None:
        """Call `widget.update`, now or with the deferred updates."""
        if self._pending_call is None:
            widget.update()
        else:
            self._deferred_widgets.add(widget)

    def stop_timer(self) -> None:
        """End the ticks."""
        self._timer.stop()

    def _on_timeout(self) -> None:
        self._is_tick_deferred = True
        if self._pending_call is None or time.monotonic() >= self._deferral_start_s + MAX_DEFERRAL_S:
            self._flush_updates()

    def _flush_updates(self) -> None:
        self._deferral_start_s = time.monotonic()
        while self._deferred_widgets:
            self._deferred_widgets.pop().update()
        if self._is_tick_deferred:
            self._is_tick_deferred = False
            self._on_tick()
