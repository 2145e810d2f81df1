"""A live hologram has priority over camera frames and over the views."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from PyQt6.QtCore import QObject

from holo_lab.ui.desktop.controller import device_thread, view_updates


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=10.0)
    for module in (device_thread, view_updates):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    return clock


def test_call_on_idle_thread_runs_before_due_poll(qtbot, monkeypatch, clock):
    monkeypatch.setattr(device_thread, "_DRAG_IDLE_S", 100)
    events = []
    thread = device_thread.DeviceThread(lambda: events.append("poll"))

    def wait_until_idle(event_count):
        qtbot.waitUntil(lambda: len(events) >= event_count and bool(thread._condition._waiters), timeout=30_000)

    try:
        clock.now_s = 200.0
        thread.set_poll_period(0.05, 0.04)
        wait_until_idle(1)
        clock.now_s += 0.01
        thread.submit_call(lambda: events.append("first move"), "drag")
        wait_until_idle(2)
        clock.now_s += 0.5
        thread.submit_call(lambda: events.append("second move"), "drag")
        wait_until_idle(4)
    finally:
        thread.stop_thread()
    assert events == ["poll", "first move", "second move", "poll"]


def test_views_wait_for_latest_call_but_not_beyond_limit(qapp, clock):
    parent, on_tick, widget = QObject(), Mock(), Mock()
    scheduler = view_updates.ViewUpdateScheduler(parent, on_tick, 15)
    scheduler.stop_timer()

    def request_updates():
        scheduler.request_repaint(widget)
        scheduler._on_timeout()
        return on_tick.call_count, widget.update.call_count

    assert request_updates() == (1, 1)
    clock.now_s += 1
    scheduler.defer_updates(first_call := object())
    scheduler.defer_updates(second_call := object())
    scheduler.resume_updates(first_call)
    assert request_updates() == (1, 1)
    clock.now_s += 1.1 * view_updates.MAX_DEFERRAL_S
    assert request_updates() == (2, 2)
    assert request_updates() == (2, 2)
    scheduler.resume_updates(second_call)
    assert (on_tick.call_count, widget.update.call_count) == (3, 3)
