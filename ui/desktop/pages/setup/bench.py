"""The Bench page."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PyQt6.QtGui import QShowEvent
from PyQt6.QtWidgets import QPlainTextEdit, QTabWidget

from holo_lab.app.config.bench_file import write_bench_text
from holo_lab.app.config.editing import save_settings
from holo_lab.app.hardware.discovery import DeviceInventory, list_devices
from holo_lab.app.hardware.driver_check import check_configured_driver
from holo_lab.app.lab import Lab
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.settings import BenchSettings
from holo_lab.ui.desktop.controller.laser_commands import confirm_laser_on, set_laser_current
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.pages.setup.bench_form import BenchForm
from holo_lab.ui.desktop.pages.setup.bench_jobs import identify_screen, start_bench_file_job
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_column,
    create_double_spin_box,
    create_form,
    create_group_box,
    create_label,
    create_menu_button,
    create_monospace_editor,
    create_row,
    wrap_layout,
)


class BenchPage(Page):
    """Edits bench.toml, connects and checks the devices, and turns the laser on."""

    page_id = PageId.BENCH
    hint = "Which devices this workspace uses."

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__(controller)
        self._loaded_settings: BenchSettings | None = None
        self._loaded_text: str | None = None
        self._has_searched = False
        self.workspace_button = create_button(
            "Open or create…", "A workspace is one folder (Ctrl+Shift+O)", controller.workspace_requested.emit
        )
        self.state_label = create_label(role="dim")
        self.connect_button = self.create_job_button(
            "Connect", "No laser is turned on (Ctrl+K)", controller.connect_bench, True
        )
        self.disconnect_button = self.create_job_button(
            "Disconnect", "A laser that was turned on here goes off first (Ctrl+Shift+K)", controller.disconnect_bench
        )
        self.check_button = self.create_job_button(
            "Check the bench", "Test each device, and list the problems", self._check_bench
        )
        self.more_button = self.disable_during_jobs(
            create_menu_button(
                "More",
                [
                    *(
                        (f"Check the {name} driver", partial(self._check_driver, name.lower()))
                        for name in ("SLM", "camera", "laser")
                    ),
                    ("Find cameras with a GenTL producer…", self._choose_producer),
                ],
            )
        )
        self.current_box = create_double_spin_box(0, 0, 100, "The diode current, in percent", "%", 1, "unchanged")
        self.laser_on_button = create_button(
            "Turn on…", "Asks first. Laser off is always at the top right.", self._request_laser_on
        )
        self.set_current_button = create_button("Set current", "This never starts emission", self._set_current)
        self.laser_group = create_group_box(
            "Laser emission",
            create_form(("Current", self.current_box)),
            create_row(self.laser_on_button, self.set_current_button),
        )
        self.form = BenchForm()
        self.form.load_settings(BenchSettings())
        self.apply_button = self.create_job_button(
            "Apply", "Write these settings to bench.toml, and reconnect", self._apply_form, True
        )
        self.search_button = create_button(
            "Find devices", "List screens, cameras and serial ports; none is opened", self._find_devices
        )
        self.identify_button = self.create_job_button(
            "Identify the screen", "Show its name on the chosen screen", self._identify_screen
        )
        self.report_view = QPlainTextEdit()
        self.report_view.setReadOnly(True)
        self.report_view.setPlaceholderText("What Find devices and Check the bench find appears here.")
        self.report_view.setMinimumHeight(50)
        self.config_editor = create_monospace_editor()
        self.save_button = self.create_job_button(
            "Save", "Check this text, write it, and reconnect", self._save_text, True
        )
        self.revert_button = self.create_job_button(
            "Read again", "Discard these edits, and show what the file holds", self._reload_file
        )
        self.tabs = QTabWidget()
        for title, layout in (
            (
                "Settings",
                create_column(
                    self.form,
                    create_row(self.apply_button, self.search_button, self.identify_button, None),
                    (self.report_view, 1),
                ),
            ),
            (
                "bench.toml, with every option",
                create_column((self.config_editor, 1), create_row(self.save_button, self.revert_button, None)),
            ),
        ):
            layout.setContentsMargins(8, 8, 8, 8)
            self.tabs.addTab(wrap_layout(layout), title)
        self.set_page_layout(
            create_column(
                create_group_box("Workspace", create_label(str(controller.lab.workspace.root)), self.workspace_button),
                create_group_box(
                    "Devices",
                    self.state_label,
                    create_row(self.connect_button, self.disconnect_button),
                    create_row(self.check_button, self.more_button),
                ),
                self.laser_group,
            ),
            self.tabs,
        )

    def refresh_state(self) -> None:
        """Follow the connection state. Unsaved edits are replaced only if the file has changed."""
        controller, settings = self.controller, self.controller.snapshot.settings
        if settings and settings != self._loaded_settings:
            self._loaded_settings = settings
            self.form.load_settings(settings)
        laser = controller.lab.session.connected_laser
        self.state_label.setText(f"Connected: {controller.bench.identity}." if controller.bench else "Not connected.")
        self.connect_button.setEnabled(
            bool(controller.live_view_error or not (controller.bench and (laser or not (settings and settings.laser))))
        )
        self.disconnect_button.setEnabled(bool(controller.bench or laser))
        self.laser_group.setEnabled(bool(controller.bench and laser))
        self.apply_button.setEnabled(bool(settings))
        if not settings and controller.snapshot.error:
            self.tabs.setCurrentIndex(1)
        if controller.snapshot.bench_text != self._loaded_text:
            self._loaded_text = controller.snapshot.bench_text
            self.config_editor.setPlainText(self._loaded_text or "")

    def on_tick(self) -> None:
        """Offer to turn the laser on only while the status bar does not show it as on."""
        is_emitting = self.controller.is_laser_emitting
        self.laser_on_button.setEnabled(not is_emitting)
        self.laser_on_button.setText("Emission is on" if is_emitting else "Turn on…")

    def showEvent(self, event: QShowEvent | None) -> None:
        if not self._has_searched:
            self._find_devices(is_requested=False)

    def _choose_producer(self) -> None:
        name_filter = "GenTL producers (*.cti)"
        dialogs.choose_input_file(
            self, "Choose a producer", Path.home(), name_filter, lambda path: self._find_devices(producer=str(path))
        )

    def _show_report(self, text: str) -> None:
        self.tabs.setCurrentIndex(0)
        self.report_view.setPlainText(text)

    def _find_devices(self, is_requested: bool = True, producer: str | None = None) -> None:
        def on_success(devices: DeviceInventory) -> None:
            self.search_button.setEnabled(True)
            self.form.set_devices(devices, producer)
            if is_requested:
                self._show_report(str(devices))
            elif not self.report_view.toPlainText():
                self.report_view.setPlainText(str(devices))

        def on_error(error: Exception) -> None:
            self.search_button.setEnabled(True)
            self.controller.show_error(error)

        self._has_searched = True
        self.search_button.setEnabled(False)
        self.controller.submit_to_thread_pool(partial(list_devices, producer), on_success, on_error)

    def _apply_form(self) -> None:
        self._write_bench_file(partial(save_settings, settings=self.form.get_settings()))

    def _save_text(self) -> None:
        self._write_bench_file(partial(write_bench_text, text=self.config_editor.toPlainText()))

    def _write_bench_file(self, write: Callable[[Path], None]) -> None:
        controller = self.controller
        was_connected = bool(controller.bench)

        def report_saved() -> None:
            controller.show_message(f"Saved. {controller.calibration_error_text or 'The calibration still fits.'}")

        def on_success() -> None:
            if was_connected:
                controller.start_connect_job(report_saved)
            else:
                report_saved()

        start_bench_file_job(controller, write, on_success)

    def _reload_file(self) -> None:
        self._loaded_settings = self._loaded_text = None
        self.controller.reload_snapshot("Reading bench.toml")

    def _identify_screen(self) -> None:
        driver, screen = self.form.slm_combo.driver
        if driver != "screen" or not screen:
            raise InputError("Choose a screen in the SLM's list first.")
        self.controller.start_job("Identifying", partial(identify_screen, screen))

    def _check_bench(self) -> None:
        def run_job(lab: Lab, job: Job) -> str:
            report = lab.doctor(job)
            return f"{report.summary}\n{report}"

        self.controller.confirm_external_drivers(
            lambda: self.controller.start_job("Checking the bench", run_job, self._show_report)
        )

    def _check_driver(self, device: str) -> None:
        def run_job(lab: Lab, job: Job) -> str:
            return "\n".join(map(str, check_configured_driver(lab.session, device)))

        if self.controller.bench or self.controller.lab.session.connected_laser:
            raise InputError("The check opens the device by itself. Press Disconnect first.")
        self.controller.confirm_external_drivers(
            lambda: self.controller.start_job("Checking the driver", run_job, self._show_report)
        )

    def _request_laser_on(self) -> None:
        confirm_laser_on(self.controller, self.current_box.value() or None)

    def _set_current(self) -> None:
        if not (current_percent := self.current_box.value()):
            raise InputError("Give a current first, in percent.")
        set_laser_current(self.controller, current_percent)
