"""The central widget for one workspace: the status bar, the pages, the message bar and the job bar."""

import threading
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from PyQt6.QtCore import QSignalBlocker, QSize, Qt, QTimer, pyqtSignal
from PyQt6.QtWidgets import QListWidget, QListWidgetItem, QStackedWidget, QWidget

from holo_lab.app.config.external_drivers import is_fully_simulated
from holo_lab.drivers.options import has_camera
from holo_lab.ui.desktop.controller.notifications import Notification, NotificationLevel
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.pages.registry import SECTIONS, locate_page
from holo_lab.ui.desktop.shell.display_panel import DisplayPanel
from holo_lab.ui.desktop.shell.job_bar import JobBar
from holo_lab.ui.desktop.shell.message_bar import MessageBar
from holo_lab.ui.desktop.shell.section import PageSection
from holo_lab.ui.desktop.shell.status_bar import StatusBar
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.factories import create_column, create_row

if TYPE_CHECKING:
    from holo_lab.ui.desktop.pages.acquire import AcquirePage

_FIRST_PAINT_TIMEOUT_S = 0.5


class WorkspaceView(QWidget):
    """Imports and creates each page on first use."""

    page_created = pyqtSignal(Page)

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__()
        self.controller = controller
        self.status_bar, self.message_bar, self.job_bar = StatusBar(controller), MessageBar(), JobBar(controller)
        self._was_painted = threading.Event()
        self.pages: dict[PageId, Page] = {}
        self.sections = [PageSection(section) for section in SECTIONS]
        self.section_list, self._section_stack = QListWidget(), QStackedWidget()
        self.section_list.setProperty("role", "pages")
        titles = [section.title for section in SECTIONS]
        row_height = 2 * self.fontMetrics().height() + 4
        for title in titles:
            QListWidgetItem(title, self.section_list).setSizeHint(QSize(0, row_height))
        self.section_list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        width_px = max(map(self.fontMetrics().horizontalAdvance, titles)) + 32
        self.section_list.setFixedSize(width_px, len(titles) * row_height + 4)
        self.display_panel = DisplayPanel(controller, width_px)
        navigation = create_column(self.section_list, (self.display_panel, 1))
        navigation.setSpacing(0)
        for section in self.sections:
            self._section_stack.addWidget(section)
            section.tab_bar.currentChanged.connect(self._on_page_changed)
        content = create_column((self._section_stack, 1), self.message_bar, self.job_bar)
        body = create_row(navigation, (content, 1))
        body.setSpacing(0)
        layout = create_column(self.status_bar, (body, 1))
        layout.setSpacing(0)
        self.setLayout(layout)
        self.section_list.currentRowChanged.connect(self._on_page_changed)
        controller.notification_posted.connect(self.message_bar.show_notification)
        self.message_bar.diagnostics_requested.connect(self._export_diagnostics)
        controller.page_requested.connect(self.show_page)
        controller.state_changed.connect(self._dismiss_stale_notification)
        controller.ticked.connect(self._on_tick)

    @property
    def current_page(self) -> Page:
        """The visible page."""
        section_index = self.section_list.currentRow()
        return self.get_page(
            SECTIONS[section_index].entries[self.sections[section_index].tab_bar.currentIndex()].page_id
        )

    def get_page(self, page_id: PageId) -> Page:
        """Return the page `page_id`, creating it if necessary."""
        if page_id not in self.pages:
            section_index, tab_index = locate_page(page_id)
            page = self.pages[page_id] = SECTIONS[section_index].entries[tab_index].import_class()(self.controller)
            self.sections[section_index].page_stack.addWidget(page)
            self.page_created.emit(page)
            if self.controller.running_job:
                page.refresh_state()  # Otherwise the page stays empty until the job ends, which may take hours.
            page.on_state_changed()
        return self.pages[page_id]

    def show_page(self, page_id: PageId) -> None:
        """Select the section and the tab of `page_id`."""
        section_index, tab_index = locate_page(page_id)
        tab_bar = self.sections[section_index].tab_bar
        with QSignalBlocker(tab_bar), QSignalBlocker(self.section_list):
            tab_bar.setCurrentIndex(tab_index)
            self.section_list.setCurrentRow(section_index)
        self._on_page_changed()

    def load_workspace(self, last_page_id: PageId | None) -> None:
        """Read the workspace and show `last_page_id`. Only a fully simulated bench is connected automatically."""
        self.controller.start_job(
            "Opening the workspace",
            # The imports of this job and the next would compete with the first paint for the interpreter lock.
            lambda lab, job: self._was_painted.wait(_FIRST_PAINT_TIMEOUT_S),
            lambda _: self._on_workspace_loaded(last_page_id),
        )
        self.show_page(last_page_id or PageId.DESIGN)

    def paintEvent(self, event: object) -> None:
        if not self._was_painted.is_set():
            QTimer.singleShot(0, self._was_painted.set)

    def _on_workspace_loaded(self, last_page_id: PageId | None) -> None:
        settings = self.controller.snapshot.settings
        if settings and is_fully_simulated(settings):
            self.controller.start_connect_job(self._post_startup_notifications)
            return
        if not (last_page_id and settings):
            needs_guide = settings and not self.controller.snapshot.calibration
            self.show_page(PageId.GUIDE if needs_guide else PageId.BENCH)
        self._post_startup_notifications()

    def _post_startup_notifications(self) -> None:
        controller, snapshot = self.controller, self.controller.snapshot
        if snapshot.load_errors:
            controller.post_notification(Notification("\n".join(snapshot.load_errors), NotificationLevel.WARNING))
        if not snapshot.settings:
            controller.post_notification(Notification(controller.calibration_error_text, NotificationLevel.ERROR))
        elif snapshot.datasets and (dataset := snapshot.datasets[-1]).unfinished:
            controller.show_message(
                f'The data set "{dataset.name}" was left unfinished, at {dataset.pair_count:,} pairs.',
                ("Resume", partial(self._resume_acquisition, dataset.name)),
            )
        elif has_camera(snapshot.settings) and not (snapshot.calibration or snapshot.load_errors):
            action = "Go to the guide", partial(self.show_page, PageId.GUIDE)
            is_on_guide = self.current_page.page_id is PageId.GUIDE
            controller.show_message("This bench needs a calibration.", None if is_on_guide else action)

    def _resume_acquisition(self, name: str) -> None:
        self.show_page(PageId.ACQUIRE)
        cast("AcquirePage", self.current_page).resume_acquisition(name)

    def _export_diagnostics(self) -> None:
        def start_export(path: Path) -> None:
            self.controller.start_job(
                "Saving diagnostics",
                # Opening a camera loads its producer, which the user may not have approved.
                lambda lab, job: lab.export_diagnostics(path, job, open_camera=False),
                lambda _: self.controller.show_message(f"Wrote {path}."),
            )

        path = self.controller.lab.workspace.results / "diagnostics.zip"
        dialogs.choose_output_file(self, "Save diagnostics", path, "Diagnostics (*.zip)", start_export)

    def _on_page_changed(self) -> None:
        section = self.sections[self.section_list.currentRow()]
        section.show_page(self.current_page)
        self._section_stack.setCurrentWidget(section)
        self.controller.set_live_view(self.current_page.get_live_view_settings())

    def _dismiss_stale_notification(self) -> None:
        if self.controller.running_job:
            self.message_bar.dismiss_notification()

    def _on_tick(self) -> None:
        self.current_page.on_tick()
