"""The laser's state and its off button. Neither uses the device thread, so both work during any job."""

import time

from PyQt6.QtWidgets import QWidget

from holo_lab.core.errors import DeviceError
from holo_lab.drivers.options import is_simulated
from holo_lab.drivers.protocols import LaserStatus
from holo_lab.ui.desktop.controller.laser_commands import request_laser_off
from holo_lab.ui.desktop.controller.notifications import format_error_for_gui
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.widgets.factories import create_button, create_label, create_row, set_label

LASER_OFF_SHORTCUT = "F12"
_POLL_INTERVAL_S = 0.5


class LaserIndicator(QWidget):
    """Polls a connected laser, and reports a safety shutdown or a communication failure once."""

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__()
        self._controller = controller
        self.status: LaserStatus | None = None
        self._poll_error: Exception | None = None
        self._poll_due_s, self._is_polling = 0.0, False
        self._shutdown_reason: str | None = None
        self.status_label = create_label(wrap=False)
        self.off_button = create_button(
            "Laser off", f"End emission now, also during a job ({LASER_OFF_SHORTCUT})", self._turn_off, "danger"
        )
        self.setLayout(create_row(self.status_label, self.off_button))
        controller.ticked.connect(self._poll_status)
        controller.state_changed.connect(self._update_widgets)

    def _turn_off(self) -> None:
        def on_success(status: LaserStatus) -> None:
            self._set_status(status)
            self._controller.show_message("The laser is off.")

        request_laser_off(self._controller, on_success)

    def _poll_status(self) -> None:
        if time.monotonic() >= self._poll_due_s and not self._is_polling:
            self._poll_due_s = time.monotonic() + _POLL_INTERVAL_S
            if laser := self._controller.lab.session.connected_laser:
                self._is_polling = True
                self._controller.submit_to_thread_pool(laser.status, self._set_status, self._on_poll_error)
            else:
                self._set_status(None)

    def _set_status(self, status: LaserStatus | None, error: Exception | None = None) -> None:
        self.status, self._poll_error, self._is_polling = status, error, False
        self._update_widgets()

    def _on_poll_error(self, error: Exception) -> None:
        if self._controller.lab.session.connected_laser and not self._poll_error:
            self._controller.show_error(error)
        self._set_status(None, error)

    def _update_widgets(self) -> None:
        settings, laser = self._controller.snapshot.settings, self._controller.lab.session.connected_laser
        is_real = bool(settings and settings.laser and not is_simulated(settings.laser))
        status = self.status if laser else None
        self._controller.is_laser_emitting = bool(status and status.emitting)
        if status:
            power = f"{status.current_percent:g}%" if status.power_w is None else f"{status.power_w:.3g} W"
            text, role = (f"● Laser ON, {power}", "error") if status.emitting else ("○ Laser is off", "good")
        elif laser and self._poll_error:
            text, role = "● Laser does not answer", "error"
        elif is_real or not settings or is_simulated(settings.camera):
            text, role = "○ Laser not connected", "warning" if is_real else "dim"
        else:
            text, role = "Laser operated manually", "dim"
        reason = laser.shutdown_reason if laser else None
        if reason:
            text, role = f"{text}: safety shutdown", "error"
        set_label(self.status_label, text, role, reason or str(status or format_error_for_gui(self._poll_error)))
        previous_reason, self._shutdown_reason = self._shutdown_reason, reason
        if reason and reason != previous_reason:
            self._controller.show_error(DeviceError(reason))
        self.off_button.setEnabled(bool(is_real or laser))
