"""The workspace's named arrays: storing the traps, and restoring them with their balancing."""

from functools import partial

from PyQt6.QtWidgets import QWidget

from holo_lab.app.workspace import array_store
from holo_lab.core.errors import InputError
from holo_lab.ui.desktop.pages.traps.tools import TrapToolHost
from holo_lab.ui.desktop.widgets import dialogs
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_column,
    create_combo_box,
    create_group_box,
    create_menu_button,
    create_row,
)


class SavedArrayPanel(QWidget):
    """A list of the stored arrays, in which the newest is preselected."""

    def __init__(self, page: TrapToolHost) -> None:
        super().__init__()
        self._page, self._controller = page, page.controller
        self._names: list[str] = []
        self.name_combo = create_combo_box((), "The arrays that are stored in this workspace")
        self.name_combo.setPlaceholderText("None yet")
        self.restore_button = create_button(
            "Restore", "Show it with its phases, feedback and balancing, steered for drift", self._restore_array
        )
        self.more_button = create_menu_button(
            "Store", [("Store the traps as…", self._request_name), ("Delete the selected array…", self._confirm_delete)]
        )
        row = create_row((self.name_combo, 1), self.restore_button, self.more_button)
        self.setLayout(create_column(create_group_box("Stored arrays", row)))

    def reload_names(self) -> None:
        """List the workspace's arrays. If they have changed, the newest is selected."""
        workspace = self._controller.lab.workspace
        if (names := array_store.list_array_names(workspace)) != self._names:
            self._names = names
            self.name_combo.clear()
            self.name_combo.addItems(names)
            self.name_combo.setCurrentText(array_store.find_newest_array_name(workspace))
        self.restore_button.setEnabled(bool(names))

    def _restore_array(self) -> None:
        name, page = self.name_combo.currentText(), self._page
        offline = page.offline_check_box.isChecked()

        def on_finished() -> None:
            page.editor.canvas.zoom_to_spots()
            if page.result:
                self._controller.display_history.label_hologram(page.result.levels, name)

        page.start_solve_job(
            "Restoring the array",
            lambda lab, job: lab.panel.restore_array(lab.panel.get_array_directory(name), offline=offline, job=job),
            on_finished,
        )

    def _request_name(self) -> None:
        def on_named(name: str) -> None:
            if name in self._names:
                text = f'There is an array "{name}" already. Replace it?'
                dialogs.request_confirmation(self, text, "Replace", partial(self._store_array, name, True))
            else:
                self._store_array(name, False)

        self._page.require_traps()
        dialogs.request_text(self, "The array's name:", "", on_named)

    def _store_array(self, name: str, overwrite: bool) -> None:
        traps, result, controller = self._page.require_traps(), self._page.result, self._controller
        array = result if result and result.traps is traps else traps

        def on_stored(_: object) -> None:
            self.name_combo.setCurrentText(name)
            if result:
                controller.display_history.label_hologram(result.levels, name)
            controller.show_message(f'Stored the array "{name}".')

        controller.start_job(
            "Storing the array", lambda lab, job: lab.panel.save_array(name, array, overwrite), on_stored
        )

    def _confirm_delete(self) -> None:
        if not (name := self.name_combo.currentText()):
            raise InputError("This workspace has no stored array.")
        start_job = partial(
            self._controller.start_job, "Deleting the array", lambda lab, job: lab.panel.delete_array(name)
        )
        dialogs.request_confirmation(self, f'Delete the array "{name}", with its balancing?', "Delete", start_job)
