"""A read-only table of text."""

from collections.abc import Iterable, Sequence

from PyQt6.QtGui import QPaintEvent
from PyQt6.QtWidgets import (
    QHeaderView,
    QTreeWidget,
    QTreeWidgetItem,
)

from holo_lab.ui.desktop.widgets.factories import paint_placeholder, set_tooltip


class TextTable(QTreeWidget):
    """Rows of text whose key is the first cell. `placeholder` is shown while there are none."""

    def __init__(
        self, titles: Sequence[str], tooltip: str = "", multi_select: bool = False, placeholder: str = ""
    ) -> None:
        super().__init__()
        self._placeholder = placeholder
        set_tooltip(self, tooltip).setHeaderLabels(titles)
        self.setRootIsDecorated(False)
        self.setUniformRowHeights(True)
        self.setMinimumHeight(70)
        if multi_select:
            self.setSelectionMode(QTreeWidget.SelectionMode.ExtendedSelection)
        if header := self.header():
            header.setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        self.rows: list[list[str]] = []

    @property
    def selected_keys(self) -> list[str]:
        """The keys of the selected rows."""
        return [item.text(0) for item in self.selectedItems()]

    def set_rows(self, rows: Iterable[Sequence[str]]) -> None:
        """Replace the rows, and keep the selection."""
        if (new_rows := [list(cells) for cells in rows]) != self.rows:
            selected_keys, self.rows = self.selected_keys, new_rows
            self.blockSignals(True)
            self.clear()
            self.addTopLevelItems([QTreeWidgetItem(cells) for cells in new_rows])
            self.blockSignals(False)
            self.select_keys(*selected_keys)

    def paintEvent(self, event: QPaintEvent | None) -> None:
        super().paintEvent(event)
        if not self.rows and (viewport := self.viewport()):
            paint_placeholder(viewport, self._placeholder)

    def select_keys(self, *keys: str) -> None:
        """Select exactly the rows with these `keys`, and emit `itemSelectionChanged` once."""
        self.blockSignals(True)
        for index, cells in enumerate(self.rows):
            if item := self.topLevelItem(index):
                item.setSelected(cells[0] in keys)
        self.blockSignals(False)
        self.itemSelectionChanged.emit()
