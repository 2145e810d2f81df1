"""Undo and redo for state that is edited by replacing one immutable value with another."""

from collections.abc import Callable
from functools import partial
from typing import Any

from PyQt6.QtGui import QUndoCommand, QUndoStack

from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.widgets.factories import create_button

_UNDO_LIMIT = 200


class _ValueChangeCommand(QUndoCommand):
    def __init__(self, on_undo: Callable[[], object], on_redo: Callable[[], object]) -> None:
        super().__init__()
        self._on_undo, self._on_redo = on_undo, on_redo

    def undo(self) -> None:
        self._on_undo()

    def redo(self) -> None:
        self._on_redo()


class ValueUndoStack(QUndoStack):
    """An undo stack with buttons and shortcuts on `page`. `set_value` receives each value that becomes current."""

    def __init__(self, page: Page, set_value: Callable[[Any], object]) -> None:
        super().__init__(page)
        self._set_value = set_value
        self.setUndoLimit(_UNDO_LIMIT)
        self.undo_button = create_button("Undo", "Ctrl+Z", self.undo, "tool")
        self.redo_button = create_button("Redo", "Ctrl+Shift+Z or Ctrl+Y", self.redo, "tool")
        for keys, button in (
            ("Ctrl+Z", self.undo_button),
            ("Ctrl+Shift+Z", self.redo_button),
            ("Ctrl+Y", self.redo_button),
        ):
            page.add_shortcut(keys, button.click)
        for button, availability_changed in (
            (self.undo_button, self.canUndoChanged),
            (self.redo_button, self.canRedoChanged),
        ):
            button.setEnabled(False)
            availability_changed.connect(button.setEnabled)

    def push_change(self, before: object, after: object) -> None:
        """Make `after` the current value. Undo restores `before`."""
        self.push(_ValueChangeCommand(partial(self._set_value, before), partial(self._set_value, after)))
