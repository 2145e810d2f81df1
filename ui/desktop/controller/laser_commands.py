"""Laser commands from the GUI. They bypass the device thread, so they work during any job."""

from collections.abc import Callable
from functools import partial

from holo_lab.core.errors import InputError, JobCancelledError
from holo_lab.drivers.protocols import LaserStatus
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.widgets import dialogs


def request_laser_off(controller: WorkspaceController, on_success: Callable[[LaserStatus], object]) -> None:
    """End emission. An unconnected laser is connected first, since another program may have left it on."""
    session = controller.lab.session
    controller.laser_off_count += 1

    def turn_off() -> LaserStatus:
        if (laser := session.laser) is None:
            raise InputError("This bench has no laser that holo-lab controls. Turn it off by hand.")
        return laser.off()

    submit = partial(controller.submit_to_thread_pool, turn_off, on_success, urgent=True)
    if session.connected_laser:
        submit()
    else:
        controller.confirm_external_drivers(submit, laser_only=True)


def confirm_laser_on(controller: WorkspaceController, current_percent: float | None) -> None:
    """Ask, then start emission at `current_percent`, or at the laser's set current if that is None.

    An off request at any time after this call takes precedence.
    """
    laser, initial_off_count = controller.lab.session.connected_laser, controller.laser_off_count
    if laser is None:
        raise InputError("Connect the bench first, so that the SLM shows the idle pattern before emission starts.")

    def turn_on() -> LaserStatus:
        status = laser.on(current_percent) if controller.laser_off_count == initial_off_count else laser.status()
        return status if controller.laser_off_count == initial_off_count else laser.off()

    def on_error(error: Exception) -> None:
        if not isinstance(error, JobCancelledError):
            controller.show_error(error)

    current = "its own set current" if current_percent is None else f"{current_percent:g}% current"
    dialogs.request_confirmation(
        controller.main_window,
        f"Turn the laser's emission on, at {current}?\n\nMake sure that the beam is enclosed, and that everyone in the "
        "room wears goggles. This program is no interlock.",
        "Turn on",
        partial(controller.submit_to_thread_pool, turn_on, partial(_show_laser_status, controller), on_error),
    )


def set_laser_current(controller: WorkspaceController, current_percent: float) -> None:
    """Set the diode current of a connected laser. This never starts emission."""
    if laser := controller.lab.session.connected_laser:
        set_current = partial(laser.set_current, current_percent)
        controller.submit_to_thread_pool(set_current, partial(_show_laser_status, controller))


def _show_laser_status(controller: WorkspaceController, status: LaserStatus) -> None:
    controller.show_message(f"Laser: {status}.")
