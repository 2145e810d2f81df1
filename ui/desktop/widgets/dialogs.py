"""Questions and file dialogs. None is modal, so that the laser's off button always stays usable."""

from collections.abc import Callable
from pathlib import Path

from PyQt6.QtCore import Qt, QUrl
from PyQt6.QtGui import QDesktopServices
from PyQt6.QtWidgets import QDialog, QFileDialog, QInputDialog, QMessageBox, QWidget

from holo_lab.core.errors import InputError

PathCallback = Callable[[Path], object]


def request_confirmation(parent: QWidget, text: str, accept_text: str, on_accepted: Callable[[], object]) -> None:
    """Ask `text`, and call `on_accepted` if the `accept_text` button is pressed. Enter and Escape both decline."""
    box = QMessageBox(QMessageBox.Icon.Warning, "holo-lab", text, QMessageBox.StandardButton.Cancel, parent)
    box.setTextFormat(Qt.TextFormat.PlainText)
    accept_button = box.addButton(accept_text, QMessageBox.ButtonRole.AcceptRole)
    box.setDefaultButton(QMessageBox.StandardButton.Cancel)
    box.finished.connect(lambda: on_accepted() if box.clickedButton() is accept_button else None)
    _show_dialog(box)


def request_yes_or_no(parent: QWidget, question: str, on_answered: Callable[[bool], object]) -> None:
    """Ask `question`, and pass the answer to `on_answered`. Enter, Escape and closing the dialog all mean no."""
    yes, no = QMessageBox.StandardButton.Yes, QMessageBox.StandardButton.No
    box = QMessageBox(QMessageBox.Icon.Question, "holo-lab", question, yes | no, parent)
    box.setTextFormat(Qt.TextFormat.PlainText)
    box.setDefaultButton(no)
    box.finished.connect(lambda: on_answered(box.clickedButton() is box.button(yes)))
    _show_dialog(box)


def request_text(parent: QWidget, question: str, default_text: str, on_accepted: Callable[[str], object]) -> None:
    """Ask for a line of text, and pass it to `on_accepted` without surrounding whitespace."""
    dialog = QInputDialog(parent)
    dialog.setLabelText(question)
    dialog.setTextValue(default_text)
    dialog.textValueSelected.connect(lambda text: on_accepted(text.strip()))
    _show_dialog(dialog)


def choose_input_file(
    parent: QWidget, title: str, initial_path: Path, name_filter: str, on_accepted: PathCallback
) -> None:
    """Ask for an existing file that matches the Qt `name_filter`."""
    dialog = _create_file_dialog(parent, title, initial_path, name_filter, on_accepted)
    dialog.setFileMode(QFileDialog.FileMode.ExistingFile)
    _show_dialog(dialog)


def choose_output_file(
    parent: QWidget, title: str, initial_path: Path, name_filter: str, on_accepted: PathCallback
) -> None:
    """Ask for a file to write, suggesting `initial_path`. A name without a suffix gets that path's suffix."""
    dialog = _create_file_dialog(parent, title, initial_path.parent, name_filter, on_accepted)
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.setDefaultSuffix(initial_path.suffix)
    dialog.selectFile(initial_path.name)
    _show_dialog(dialog)


def choose_directory(parent: QWidget, title: str, initial_path: Path, on_accepted: PathCallback) -> None:
    """Ask for a directory."""
    dialog = _create_file_dialog(parent, title, initial_path, "", on_accepted)
    dialog.setFileMode(QFileDialog.FileMode.Directory)
    dialog.setOption(QFileDialog.Option.ShowDirsOnly)
    _show_dialog(dialog)


def open_with_system(path: Path) -> None:
    """Open a file or a directory with the system's default application."""
    if not QDesktopServices.openUrl(QUrl.fromLocalFile(str(path))):
        raise InputError(f"No application is registered to open {path}. Open it manually.")


def close_dialogs(widget: QWidget) -> None:
    """Decline every open dialog in the window of `widget`."""
    for dialog in (widget.window() or widget).findChildren(QDialog):
        if dialog.isVisible() and type(dialog) in (QMessageBox, QInputDialog, QFileDialog):
            dialog.close()


def _create_file_dialog(
    parent: QWidget, title: str, initial_path: Path, name_filter: str, on_accepted: PathCallback
) -> QFileDialog:
    dialog = QFileDialog(
        parent, title, str(next(path for path in (initial_path, *initial_path.parents) if path.is_dir())), name_filter
    )
    dialog.fileSelected.connect(lambda name: on_accepted(Path(name)))
    return dialog


def _show_dialog(dialog: QDialog) -> None:
    """Show `dialog`, replacing any unanswered one."""
    parent = dialog.parentWidget()
    assert parent
    close_dialogs(parent)
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    dialog.setModal(False)
    dialog.show()
