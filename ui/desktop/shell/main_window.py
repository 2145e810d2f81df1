"""The main window: menus, log, persistent layout, and opening and closing a workspace."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PyQt6.QtCore import QByteArray, QSettings, QSize, Qt
from PyQt6.QtGui import QAction, QActionGroup, QCloseEvent, QKeySequence
from PyQt6.QtWidgets import QApplication, QDockWidget, QMainWindow, QMenu, QPlainTextEdit

from holo_lab.core.errors import HoloLabError
from holo_lab.ui.desktop.controller.notifications import Notification, NotificationLevel
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import RunningJob, WorkspaceController
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.pages.registry import SECTIONS
from holo_lab.ui.desktop.shell import help_dialogs
from holo_lab.ui.desktop.shell.laser_indicator import LASER_OFF_SHORTCUT
from holo_lab.ui.desktop.shell.workspace_view import WorkspaceView
from holo_lab.ui.desktop.widgets import dialogs, theme

_MAX_LOG_LINE_COUNT = 2000
_PREFERRED_SIZE, _FRAME_SIZE, _MIN_SCREEN_FRACTION = QSize(1500, 900), QSize(16, 48), 0.6
_logger = logging.getLogger(__name__)


class MainWindow(QMainWindow):
    """Opens `workspace`, or the last one if that is None. `settings` stores the theme, layout and page."""

    def __init__(self, settings: QSettings, workspace: str | Path | None = None) -> None:
        super().__init__()
        self._settings, self._may_close = settings, False
        self._on_job_ended: Callable[[], None] | None = None
        self._logged_job: RunningJob | None = None
        self._logged_notification: Notification | None = None
        self._theme_name = settings.value("theme", "System", str)
        theme.apply_theme(self._theme_name)
        if hints := QApplication.styleHints():
            hints.colorSchemeChanged.connect(self._apply_theme)
        self.log_view = QPlainTextEdit()
        self.log_view.setReadOnly(True)
        self.log_view.setMaximumBlockCount(_MAX_LOG_LINE_COUNT)
        self._log_dock = QDockWidget("Log")
        self._log_dock.setObjectName("log")
        self._log_dock.setWidget(self.log_view)
        self.addDockWidget(Qt.DockWidgetArea.BottomDockWidgetArea, self._log_dock)
        self._log_dock.hide()
        self._add_menus()
        if not self.restoreGeometry(settings.value("geometry", QByteArray(), QByteArray)) and (screen := self.screen()):
            screen_size = screen.availableSize()
            preferred_size = (screen_size * _MIN_SCREEN_FRACTION).expandedTo(_PREFERRED_SIZE)
            self.resize(preferred_size.boundedTo(screen_size - _FRAME_SIZE))
        self.restoreState(settings.value("docks", QByteArray(), QByteArray))
        last_workspace = settings.value("workspace", "", str)
        self._attach_workspace(
            WorkspaceController(
                workspace or (last_workspace if last_workspace and Path(last_workspace).is_dir() else None), self
            )
        )

    def choose_workspace(self) -> None:
        """Ask for a directory, and open it as the workspace."""
        title = "Choose a workspace, or an empty folder for a new one"
        dialogs.choose_directory(self, title, self.controller.lab.workspace.root.parent, self.open_workspace)

    def open_workspace(self, directory: Path) -> None:
        """Switch to the workspace in `directory`, after confirmation if a job is running or traps are up."""

        def switch_workspace() -> None:
            controller = WorkspaceController(directory, self)
            self._detach_workspace()
            self.controller.deleteLater()
            self._attach_workspace(controller)

        self._confirm_shutdown("open the other workspace", "Stop and open", switch_workspace)

    def force_close(self) -> None:
        """Stop any job, disconnect and close, without confirmation."""
        self._stop_and_disconnect(self._close_window)

    def closeEvent(self, event: QCloseEvent | None) -> None:
        assert event
        if self._may_close or not (
            self.controller.running_job or self.controller.bench or self.controller.lab.session.connected_laser
        ):
            self._detach_workspace()
            event.accept()
        else:
            event.ignore()
            self._confirm_shutdown("close", "Stop and close", self._close_window)

    def _close_window(self) -> None:
        self._may_close = True
        self.close()

    def _confirm_shutdown(self, purpose: str, button_text: str, on_disconnected: Callable[[], None]) -> None:
        if running_job := self.controller.running_job:
            text = f"{running_job.title} is still running. Stop it and {purpose}? Its stored data is kept."
            text += " The traps on the SLM drop whatever they hold." * self._has_traps
            dialogs.request_confirmation(self, text, button_text, partial(self._stop_and_disconnect, on_disconnected))
        elif self._has_traps:
            text = f"The SLM shows a hologram. Remove it and {purpose}? Its traps drop whatever they hold."
            dialogs.request_confirmation(self, text, button_text, partial(self._stop_and_disconnect, on_disconnected))
        else:
            self._stop_and_disconnect(on_disconnected)

    @property
    def _has_traps(self) -> bool:
        """Whether traps are displayed. On a real SLM, any hologram may hold particles."""
        lab = self.controller.lab
        return bool(lab.display.traps or (lab.session.slm_settings and not lab.display.is_idle))

    def _stop_and_disconnect(self, on_disconnected: Callable[[], None]) -> None:
        """If the laser cannot be turned off, the error is shown and `on_disconnected` is not called."""
        if running_job := self.controller.running_job:
            self._on_job_ended = partial(self._stop_and_disconnect, on_disconnected)
            running_job.job.cancel()
        else:
            self.controller.disconnect_bench(on_disconnected)

    def _attach_workspace(self, controller: WorkspaceController) -> None:
        self.controller = controller
        self.workspace_view = WorkspaceView(controller)
        self.setCentralWidget(self.workspace_view)
        self.setWindowTitle(controller.lab.workspace.root.name)
        controller.notification_posted.connect(self._log_notification)
        controller.workspace_requested.connect(self.choose_workspace)
        controller.state_changed.connect(self._on_state_changed, Qt.ConnectionType.QueuedConnection)
        self.workspace_view.page_created.connect(self._restore_splitter)
        self._append_log(f"Opened the workspace {controller.lab.workspace.root}")
        stored_id = self._settings.value("page", "", str)
        stored_id = PageId.DESIGN if stored_id == "Free shape" else stored_id  # That page has become part of Shapes.
        self.workspace_view.load_workspace(next((page_id for page_id in PageId if page_id == stored_id), None))

    def _detach_workspace(self) -> None:
        settings = self._settings
        settings.setValue("geometry", self.saveGeometry())
        settings.setValue("docks", self.saveState())
        settings.setValue("workspace", str(self.controller.lab.workspace.root))
        settings.setValue("page", self.workspace_view.current_page.page_id.value)
        for page_id, page in self.workspace_view.pages.items():
            settings.setValue(f"splitters/{page_id}", page.splitter.saveState())
        dialogs.close_dialogs(self)
        self.controller.close()
        for page in self.workspace_view.pages.values():
            try:
                page.on_workspace_closing()
            except HoloLabError as error:
                _logger.warning("Page %s could not save its state: %s", page.page_id.name, error)
                self._append_log(str(error))

    def _restore_splitter(self, page: Page) -> None:
        page.splitter.restoreState(self._settings.value(f"splitters/{page.page_id}", QByteArray(), QByteArray))

    def _on_state_changed(self) -> None:
        running_job = self.controller.running_job
        if running_job and running_job is not self._logged_job:
            self._append_log(f"{running_job.title}…")
            self._logged_notification = None
        self._logged_job = running_job
        if not running_job and self._on_job_ended:
            on_disconnected, self._on_job_ended = self._on_job_ended, None
            on_disconnected()

    def _log_notification(self, notification: Notification) -> None:
        if notification == self._logged_notification:  # A drag can raise the same error at every move.
            return
        self._logged_notification = notification
        prefix = "" if notification.level is NotificationLevel.INFO else f"{notification.level.upper()}: "
        self._append_log(f"{prefix}{notification.text}\n{notification.details}".strip())

    def _append_log(self, text: str) -> None:
        self.log_view.appendPlainText(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}")

    def _add_menus(self) -> None:
        menu_bar = self.menuBar()
        assert menu_bar
        menus = [QMenu(title, self) for title in ("&File", "&Bench", "&View", "&Help")]
        file_menu, bench_menu, view_menu, help_menu = menus
        for menu in menus:
            menu_bar.addMenu(menu)
        self._add_action(file_menu, "Open or create a workspace…", "Ctrl+Shift+O", self.choose_workspace)
        self._add_action(
            file_menu,
            "Show the workspace's folder",
            "",
            lambda: dialogs.open_with_system(self.controller.lab.workspace.root),
        )
        self._add_action(file_menu, "Quit", "Ctrl+Q", self.close)
        self._add_action(bench_menu, "Connect", "Ctrl+K", lambda: self.controller.connect_bench())
        self._add_action(bench_menu, "Disconnect", "Ctrl+Shift+K", lambda: self.controller.disconnect_bench())
        self._add_action(bench_menu, "Stop the job", "Ctrl+.", lambda: self.controller.cancel_job())
        laser_off_action = self._add_action(
            bench_menu,
            "Laser off",
            LASER_OFF_SHORTCUT,
            lambda: self.workspace_view.status_bar.laser_indicator.off_button.click(),
        )
        laser_off_action.setShortcutContext(Qt.ShortcutContext.ApplicationShortcut)
        for index, section in enumerate(SECTIONS):
            self._add_action(view_menu, section.title, f"Ctrl+{index + 1}", partial(self._show_section, index))
        view_menu.addSection("Theme")
        theme_group = QActionGroup(self)
        for name in theme.THEME_NAMES:
            action = self._add_action(view_menu, f"{name} theme", "", partial(self.set_theme, name))
            action.setCheckable(True)
            action.setChecked(name == self._theme_name)
            theme_group.addAction(action)
        view_menu.addSeparator()
        if log_action := self._log_dock.toggleViewAction():
            log_action.setShortcut(QKeySequence("Ctrl+L"))
            view_menu.addAction(log_action)
        self._add_action(help_menu, "Manual", "F1", partial(help_dialogs.show_manual, self))
        self._add_action(help_menu, "Shortcuts", "", partial(help_dialogs.show_shortcuts, self))
        self._add_action(help_menu, "Versions", "", partial(help_dialogs.show_versions, self))

    def _add_action(self, menu: QMenu, text: str, shortcut: str, slot: Callable[[], object]) -> QAction:
        action = QAction(text, self)
        action.setShortcut(QKeySequence(shortcut))
        action.triggered.connect(lambda: slot())
        menu.addAction(action)
        return action

    def _show_section(self, index: int) -> None:
        self.workspace_view.section_list.setCurrentRow(index)

    def set_theme(self, name: str) -> None:
        """Apply and store the theme `name`, one of `THEME_NAMES`."""
        self._theme_name = name
        self._settings.setValue("theme", name)
        theme.apply_theme(name)

    def _apply_theme(self) -> None:
        theme.apply_theme(self._theme_name)
