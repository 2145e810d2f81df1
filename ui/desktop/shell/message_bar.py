"""The bar that shows the latest notification."""

from PyQt6.QtCore import QTimer, pyqtSignal
from PyQt6.QtWidgets import QFrame

from holo_lab.ui.desktop.controller.notifications import Notification, NotificationLevel
from holo_lab.ui.desktop.widgets.factories import create_button, create_label, create_row, set_role

_INFO_TIMEOUT_MS, _MAX_TEXT_LENGTH = 10_000, 600


class MessageBar(QFrame):
    """Information expires. A warning, an error or an action stays until it is closed or the next job starts."""

    diagnostics_requested = pyqtSignal()

    def __init__(self) -> None:
        super().__init__()
        self.notification: Notification | None = None
        self.message_label = create_label()
        self.action_button = create_button("", "", self._run_action, "primary")
        self.diagnostics_button = create_button(
            "Save diagnostics…", "The log and the last calibration's frames", self.diagnostics_requested.emit
        )
        layout = create_row(
            (self.message_label, 1),
            self.action_button,
            self.diagnostics_button,
            create_button("Close", "It stays in the log", self.dismiss_notification),
        )
        layout.setContentsMargins(14, 5, 10, 5)
        self.setLayout(layout)
        self._dismiss_timer = QTimer(self)
        self._dismiss_timer.setSingleShot(True)
        self._dismiss_timer.timeout.connect(self.dismiss_notification)
        self.hide()

    def show_notification(self, notification: Notification) -> None:
        """Replace the current notification."""
        self.notification = notification
        self.message_label.setText(notification.text[:_MAX_TEXT_LENGTH])
        self.action_button.setText(notification.action[0] if notification.action else "")
        self.action_button.setVisible(bool(notification.action))
        self.diagnostics_button.setVisible(notification.level is NotificationLevel.ERROR)
        set_role(self, notification.level.value)
        set_role(self.message_label, "error" if notification.level is NotificationLevel.ERROR else "")
        self._dismiss_timer.stop()
        if notification.level is NotificationLevel.INFO and not notification.action:
            self._dismiss_timer.start(_INFO_TIMEOUT_MS)
        self.show()

    def dismiss_notification(self) -> None:
        """Hide the bar."""
        self.notification = None
        self.hide()

    def _run_action(self) -> None:
        action = self.notification and self.notification.action
        self.dismiss_notification()
        if action:
            action[1]()
