# ruff: noqa: F811 (the ipg fixture is imported)
import threading

import pytest

from holo_lab.ui.desktop.controller.page_id import PageId
from tests.support.benches import get_simulation
from tests.support.fake_ipg import ipg  # noqa: F401
from tests.support.gui_driver import append_bench_text


@pytest.fixture
def emitting_gui(ipg, start_app, workspace):
    """The app, after it has turned on a fake IPG laser. The laser is set up first, so that it outlives the app."""
    append_bench_text(workspace, ipg.format_section())
    gui = start_app(workspace)
    page = gui.show_page(PageId.BENCH)
    gui.run_job(page.connect_button)
    gui.wait_until(page.current_box.isEnabled)
    gui.type_value(page.current_box, 11)
    gui.click_button(page.laser_on_button)
    gui.answer_dialog("Cancel")
    gui.wait_seconds(0.1)
    assert "EMON" not in ipg.received_commands
    gui.click_button(page.laser_on_button)
    assert "11% current" in gui.answer_dialog("Turn on")
    gui.wait_until(
        lambda: (
            gui.message.startswith("Laser")
            and "Laser ON" in gui.workspace_view.status_bar.laser_indicator.status_label.text()
        )
    )
    assert ipg.emitting and ipg.current == 11
    return gui


def test_laser_off_works_during_blocked_job_and_open_dialog(emitting_gui, ipg):
    release = threading.Event()
    emitting_gui.controller.start_job("Hanging", lambda lab, job: release.wait())
    try:
        emitting_gui.window.close()
        assert emitting_gui.dialog and not emitting_gui.dialog.isModal()
        emitting_gui.click_button(emitting_gui.workspace_view.status_bar.laser_indicator.off_button)
        emitting_gui.wait_until(
            lambda: (
                not ipg.emitting
                and "is off" in emitting_gui.workspace_view.status_bar.laser_indicator.status_label.text()
            )
        )
        assert emitting_gui.controller.running_job
    finally:
        release.set()


def test_window_stays_open_if_laser_off_fails(emitting_gui, ipg):
    ipg.faults["EMOFF"] = ["ignore"] * 3
    emitting_gui.window.close()
    emitting_gui.wait_until(lambda: "THE LASER MAY STILL BE ON" in emitting_gui.message)
    assert emitting_gui.window.isVisible()
    emitting_gui.press_keys("F12")
    emitting_gui.wait_until(lambda: not ipg.emitting)


def test_closing_window_ends_emission(emitting_gui, ipg):
    emitting_gui.window.close()
    emitting_gui.wait_until(lambda: not emitting_gui.window.isVisible())
    assert not ipg.emitting


def test_laser_off_overrides_pending_laser_on(gui):
    on_button, off_button = (
        gui.show_page(PageId.BENCH).laser_on_button,
        gui.workspace_view.status_bar.laser_indicator.off_button,
    )
    gui.wait_until(lambda: on_button.text() == "Emission is on" and not on_button.isEnabled())
    for is_on_pending in (False, True):
        if is_on_pending:
            gui.wait_until(on_button.isEnabled)
            on_button.click()
        gui.workspace_view.message_bar.dismiss_notification()
        gui.click_button(off_button)
        gui.wait_until(lambda: gui.message == "The laser is off.")
    gui.answer_dialog("Turn on")
    gui.wait_until(lambda: gui.message.startswith("Laser:"))
    assert not get_simulation(gui.controller.lab).emitting


def test_safety_shutdown_shows_its_reason(emitting_gui, ipg):
    ipg.current = 50
    label = emitting_gui.workspace_view.status_bar.laser_indicator.status_label
    emitting_gui.wait_until(lambda: "is off: safety shutdown" in label.text())
    assert not ipg.emitting
    assert "4.2 W, above max_power_w = 3" in emitting_gui.message
    assert "max_power_w = 3" in label.toolTip()
