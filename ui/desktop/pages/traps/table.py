"""The table of traps: their editable parameters, and what the camera has measured."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PyQt6.QtCore import QAbstractTableModel, QItemSelection, QItemSelectionModel, QModelIndex, Qt
from PyQt6.QtGui import QKeySequence, QShortcut
from PyQt6.QtWidgets import QApplication, QTableView, QWidget

from holo_lab.app.io.tables import read_text_matrix
from holo_lab.app.lab import Lab
from holo_lab.app.workspace import trap_lists
from holo_lab.core.errors import InputError
from holo_lab.core.tables import read_table
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.traps.canvas import TrapCanvas
from holo_lab.ui.desktop.pages.traps.editor import SpotsWithWarnings, TrapEditor, read_spot_list
from holo_lab.ui.desktop.widgets.factories import create_button, create_column, create_row, set_tooltip

if TYPE_CHECKING:
    from holo_lab.app.whole_panel.arrays.diagnostics import TrapDiagnostics

_EDITABLE_COLUMNS = {
    "x": ("x", ".2f"),
    "y": ("y", ".2f"),
    "z_waves": ("z (λ)", ".4g"),
    "weight": ("Weight", ".4g"),
    "charge": ("Charge", ".0f"),
}
"""The title and the number format of each column, by its name in a file."""
_COLUMNS = _EDITABLE_COLUMNS | {
    "measured_power": ("Power", ".3f"),
    "waist_x": ("Waist x", ".2f"),
    "waist_y": ("Waist y", ".2f"),
    "error_x": ("Error x", ".2f"),
    "error_y": ("Error y", ".2f"),
}
_TITLES, _FORMATS = zip(*_COLUMNS.values(), strict=True)


class TrapTableModel(QAbstractTableModel):
    """A row for each marker of `canvas`. `values` is (traps, columns), with NaN for what is not measured."""

    def __init__(self, canvas: TrapCanvas, parent: QWidget) -> None:
        super().__init__(parent)
        self._canvas = canvas
        self.values = np.zeros((0, len(_COLUMNS)))

    def set_values(self, values: np.ndarray) -> None:
        """Replace `values`. The current cell is kept if the row count is unchanged."""
        if np.array_equal(values, self.values, equal_nan=True):
            return
        if len(values) == len(self.values):
            self.values = values
            self.dataChanged.emit(self.index(0, 0), self.index(len(values) - 1, len(_COLUMNS) - 1))
        else:
            self.beginResetModel()
            self.values = values
            self.endResetModel()

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return len(self.values)

    def columnCount(self, parent: QModelIndex | None = None) -> int:
        return len(_COLUMNS)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if role != Qt.ItemDataRole.DisplayRole:
            return None
        return _TITLES[section] if orientation == Qt.Orientation.Horizontal else str(section + 1)

    def flags(self, index: QModelIndex) -> Qt.ItemFlag:
        flags = super().flags(index)
        return flags | Qt.ItemFlag.ItemIsEditable if index.column() < len(_EDITABLE_COLUMNS) else flags

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if role == Qt.ItemDataRole.TextAlignmentRole:
            return Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
        if role not in (Qt.ItemDataRole.DisplayRole, Qt.ItemDataRole.EditRole):
            return None
        number_format = _FORMATS[index.column()] if role == Qt.ItemDataRole.DisplayRole else ".10g"
        return _format_number(self.values[index.row(), index.column()], number_format)

    def setData(self, index: QModelIndex, value: Any, role: int = Qt.ItemDataRole.EditRole) -> bool:
        if value == self.data(index, Qt.ItemDataRole.EditRole):
            return False
        table = trap_lists.convert_spots_to_table(self._canvas.spots)
        try:
            table[index.row(), index.column()] = float(value)
        except ValueError as error:
            raise InputError(
                f'{_TITLES[index.column()]} of trap {index.row() + 1} is "{value}". Give a number such as 1.5.'
            ) from error
        self._canvas.commit_table(table)
        return True


class TrapTablePanel(QWidget):
    """The table view, whose selection is that of the canvas, with copy and paste."""

    title = "Table"

    def __init__(self, editor: TrapEditor, controller: WorkspaceController) -> None:
        super().__init__()
        self._editor, self._canvas, self._controller = editor, editor.canvas, controller
        self._diagnostics: TrapDiagnostics | None = None
        self._is_synchronizing = False
        self.model = TrapTableModel(editor.canvas, self)
        self.view = set_tooltip(
            QTableView(), "Positions, waists and errors are in sensor px. Power is over the weight and the mean."
        )
        self.view.setModel(self.model)
        self.view.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self._edit_triggers = self.view.editTriggers()
        column_header, row_header = self.view.horizontalHeader(), self.view.verticalHeader()
        selection_model = self.view.selectionModel()
        assert column_header is not None and row_header is not None and selection_model
        for column, title in enumerate(_TITLES):
            column_header.resizeSection(
                column, self.fontMetrics().horizontalAdvance(max(title, "0000.0", key=len)) + 16
            )
        row_header.setDefaultSectionSize(self.fontMetrics().height() + 6)
        self._selection_model = selection_model
        self.copy_button = create_button("Copy", "Copy the selected rows, or else all (Ctrl+C)", self._copy_rows)
        self.paste_button = create_button(
            "Paste",
            "Numbers go in from the current cell on. A table with the titles x and y replaces the list (Ctrl+V)",
            self._paste_clipboard,
        )
        for key, slot in (
            (QKeySequence.StandardKey.Copy, self.copy_button.click),
            (QKeySequence.StandardKey.Paste, self.paste_button.click),
            (QKeySequence.StandardKey.Delete, self._canvas.delete_selected_spots),
        ):
            shortcut = QShortcut(QKeySequence(key), self.view)
            shortcut.setContext(Qt.ShortcutContext.WidgetShortcut)
            shortcut.activated.connect(slot)
        layout = create_column((self.view, 1), create_row(self.copy_button, self.paste_button, None))
        layout.setContentsMargins(6, 6, 6, 6)
        self.setLayout(layout)
        selection_model.selectionChanged.connect(self._select_on_canvas)
        self._canvas.selection_changed.connect(self._update_view)
        controller.state_changed.connect(self._update_editability)

    def set_diagnostics(self, diagnostics: "TrapDiagnostics | None") -> None:
        """Fill the measured columns from `diagnostics`, or clear them."""
        self._diagnostics = diagnostics
        self._update_view()

    def showEvent(self, event: object) -> None:
        self._update_view()

    def _update_editability(self) -> None:
        is_idle = not self._controller.running_job
        self.paste_button.setEnabled(is_idle)
        self.view.setEditTriggers(self._edit_triggers if is_idle else QTableView.EditTrigger.NoEditTriggers)

    def _update_view(self) -> None:
        if self._is_synchronizing or not self.isVisible():
            return
        table, diagnostics = trap_lists.convert_spots_to_table(self._canvas.spots), self._diagnostics
        measured = np.full((len(table), len(_COLUMNS) - len(_EDITABLE_COLUMNS)), np.nan)
        if diagnostics and np.array_equal(diagnostics.xy, table[:, :2]):
            measured = np.column_stack([diagnostics.power, diagnostics.waist_xy, diagnostics.error_xy])
        self._is_synchronizing = True
        self.model.set_values(np.hstack([table, measured]))
        if not np.array_equal(indices := self._canvas.selected_indices, self._list_selected_rows()):
            selection, flags = QItemSelection(), QItemSelectionModel.SelectionFlag
            for rows in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1) if indices.size else ():
                selection.select(self.model.index(int(rows[0]), 0), self.model.index(int(rows[-1]), 0))
            self._selection_model.select(selection, flags.ClearAndSelect | flags.Rows)
            first_index = self.model.index(int(indices[0]), 0) if indices.size else QModelIndex()
            self._selection_model.setCurrentIndex(first_index, flags.NoUpdate)
        self._is_synchronizing = False

    def _list_selected_rows(self) -> list[int]:
        selection = self._selection_model.selection()
        ranges = (selection[index] for index in range(len(selection)))
        return sorted({row for rows in ranges for row in range(rows.top(), rows.bottom() + 1)})

    def _select_on_canvas(self) -> None:
        if not self._is_synchronizing:
            self._is_synchronizing = True
            self._canvas.select_spots(self._list_selected_rows())
            self._is_synchronizing = False

    def _copy_rows(self) -> None:
        rows = self.model.values[self._list_selected_rows() or slice(None)]
        lines = [list(_COLUMNS), *([_format_number(value, ".10g") for value in row] for row in rows)]
        if clipboard := QApplication.clipboard():
            clipboard.setText("".join("\t".join(cells) + "\n" for cells in lines))

    def _paste_clipboard(self) -> None:
        clipboard, cell, spots = QApplication.clipboard(), self.view.currentIndex(), self._editor.spots
        if not (clipboard and (text := clipboard.text()).strip()):
            raise InputError("The clipboard has no text. Copy numbers or a table first.")

        def on_parsed(parsed: SpotsWithWarnings) -> None:
            self._editor.edit_spots(parsed[0])
            if parsed[1]:
                self._controller.show_message(" ".join(parsed[1]))

        row, column = (cell.row(), cell.column()) if cell.isValid() else (len(spots or ()), 0)
        self._controller.submit_to_device_thread(partial(_parse_pasted_text, text, spots, row, column), on_parsed)


def _parse_pasted_text(text: str, spots: Spots | None, row: int, column: int, lab: Lab) -> SpotsWithWarnings:
    path = trap_lists.save_typed_values(lab.workspace, text)
    try:
        if read_table(path, ("x", "y")).titles:
            return read_spot_list(path, lab)
        pasted_spots = trap_lists.paste_values(spots, row, column, read_text_matrix(path))
    except InputError as error:
        raise InputError(error.message.replace(str(path), "The pasted text")) from error
    assert pasted_spots
    return pasted_spots, ()


def _format_number(value: float, number_format: str) -> str:
    return "" if np.isnan(value) else format(value, number_format)
