"""The widget for one entry of the navigation list."""

from PyQt6.QtWidgets import QStackedWidget, QTabBar, QWidget

from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.pages.registry import NavigationSection
from holo_lab.ui.desktop.widgets.factories import create_column, create_label, create_row


class PageSection(QWidget):
    """A heading above one page, or above several as tabs."""

    def __init__(self, section: NavigationSection) -> None:
        super().__init__()
        self.tab_bar, self.page_stack, self._hint_label = QTabBar(), QStackedWidget(), create_label(role="dim")
        for entry in section.entries:
            self.tab_bar.addTab(entry.title)
        self.tab_bar.setProperty("role", "section")
        self.tab_bar.setDrawBase(False)
        self.tab_bar.setUsesScrollButtons(False)
        heading = create_row(create_label(section.title, "title", wrap=False), self.tab_bar, (self._hint_label, 1))
        heading.setSpacing(14)
        layout = create_column(heading, (self.page_stack, 1))
        layout.setContentsMargins(12, 8, 12, 4)
        self.setLayout(layout)
        self.tab_bar.setVisible(len(section.entries) > 1)

    def show_page(self, page: Page) -> None:
        """Show `page`, which must be in `page_stack`, and its hint."""
        self.page_stack.setCurrentWidget(page)
        self._hint_label.setText(page.hint)
