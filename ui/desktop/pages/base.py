"""The base class of the pages."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from PyQt6.QtCore import Qt
from PyQt6.QtGui import QDragEnterEvent, QDropEvent, QKeySequence, QShortcut
from PyQt6.QtWidgets import QFrame, QLayout, QPushButton, QScrollArea, QSplitter, QWidget

from holo_lab.ui.desktop.controller.live_view import LiveViewSettings
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.widgets.factories import WidgetT, create_button, create_column, wrap_layout

_SIDEBAR_WIDTH_CHARS = 45


class Page(QWidget):
    """A subclass sets `page_id` and `hint`, creates its widgets, and ends with `set_page_layout`."""

    page_id: ClassVar[PageId]
    hint = ""

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__()
        self.controller = controller
        self._idle_only_widgets: list[QWidget] = []
        controller.state_changed.connect(self.on_state_changed)

    def get_live_view_settings(self) -> LiveViewSettings | None:
        """Return the live view that this page needs while it is visible. None stops the camera."""
        return LiveViewSettings()

    def refresh_state(self) -> None:
        """Update the widgets from `controller.snapshot`. Called after each job."""

    def on_tick(self) -> None:
        """Called about 60 times a second while the page is visible."""

    def on_workspace_closing(self) -> None:
        """Save any state, before the workspace closes."""

    def open_path(self, path: Path) -> None:
        """Open `path`, which was dropped on the page."""

    def dragEnterEvent(self, event: QDragEnterEvent | None) -> None:
        if event and _get_dropped_path(event):
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent | None) -> None:
        if event and (path := _get_dropped_path(event)):
            self.open_path(path)

    def create_job_button(
        self, text: str, tooltip: str, slot: Callable[[], object], primary: bool = False
    ) -> QPushButton:
        """Create a button that is disabled while any job runs."""
        return self.disable_during_jobs(create_button(text, tooltip, slot, "primary" if primary else ""))

    def disable_during_jobs(self, widget: WidgetT) -> WidgetT:
        """Register `widget` to be disabled while any job runs, and return it."""
        self._idle_only_widgets.append(widget)
        return widget

    def add_shortcut(self, keys: str | QKeySequence.StandardKey, slot: Callable[[], object]) -> None:
        """Connect `keys` to `slot` while this page is visible."""
        QShortcut(QKeySequence(keys), self).activated.connect(slot)

    def set_page_layout(self, controls: QWidget | QLayout, content: QWidget | QLayout) -> None:
        """Put `controls` in a sidebar, which scrolls on a small screen, and `content` beside it."""
        sidebar_layout = create_column(controls, None)
        sidebar_layout.setContentsMargins(0, 0, 8, 0)
        sidebar = QScrollArea()
        sidebar.setWidget(wrap_layout(sidebar_layout))
        sidebar.setWidgetResizable(True)
        sidebar.setFrameShape(QFrame.Shape.NoFrame)
        sidebar.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        width = max(
            _SIDEBAR_WIDTH_CHARS * self.fontMetrics().averageCharWidth(), sidebar_layout.minimumSize().width() + 16
        )
        sidebar.setMinimumWidth(width)
        splitter = self.splitter = QSplitter()
        splitter.addWidget(sidebar)
        splitter.addWidget(wrap_layout(create_column(content)))
        splitter.setChildrenCollapsible(False)
        splitter.setStretchFactor(1, 1)
        splitter.setSizes([width, 900])
        self.setLayout(create_column(splitter))

    def on_state_changed(self) -> None:
        """Enable or disable the registered widgets, and refresh the page if no job is running."""
        for widget in self._idle_only_widgets:
            if self.controller.running_job:
                widget.clearFocus()  # Otherwise the focus moves to the next box, and selects its text.
            widget.setEnabled(not self.controller.running_job)
        if not self.controller.running_job:
            self.refresh_state()


def _get_dropped_path(event: QDropEvent) -> Path | None:
    mime_data = event.mimeData()
    return next((Path(url.toLocalFile()) for url in (mime_data.urls() if mime_data else ()) if url.isLocalFile()), None)
