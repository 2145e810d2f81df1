"""The windows of the Help menu. They need no browser and no network."""

import platform
from importlib import metadata
from pathlib import Path

from PyQt6.QtCore import Qt, QUrl, qVersion
from PyQt6.QtGui import QImage, QTextDocument
from PyQt6.QtWidgets import QDialog, QTextBrowser, QWidget

from holo_lab import ui
from holo_lab.ui.desktop.widgets.factories import create_button, create_column, create_row

_MANUAL_DIRECTORY = Path(ui.__file__).parents[1] / "docs"
"""`docs` is beside `ui`, in the source tree and in the installed package."""
_DESKTOP_MANUAL_PATH = _MANUAL_DIRECTORY / "desktop.md"
_IMAGE_WIDTH_PX = 800
_DISTRIBUTION_NAMES = ("holo-lab", "numpy", "scipy", "torch", "numba", "PyQt6", "pyqtgraph", "harvesters")


class _ManualBrowser(QTextBrowser):
    """Shrinks the manual's images, which are wider than the window."""

    def loadResource(self, resource_type: int, name: QUrl) -> object:
        if resource_type != QTextDocument.ResourceType.ImageResource.value:
            return super().loadResource(resource_type, name)
        image = QImage(str(_MANUAL_DIRECTORY / name.fileName()))
        return image.scaledToWidth(_IMAGE_WIDTH_PX, Qt.TransformationMode.SmoothTransformation)


class HelpDialog(QDialog):
    """A non-modal window around a Markdown `browser`."""

    def __init__(self, parent: QWidget, title: str, width_chars: int) -> None:
        super().__init__(parent)
        self.browser = _ManualBrowser()
        self.browser.setOpenExternalLinks(True)
        back_button = create_button("Back", "The previous page of the manual", self.browser.backward)
        back_button.setAutoDefault(False)
        layout = create_column(self.browser, create_row(back_button, None, create_button("Close", "", self.close)))
        layout.setContentsMargins(8, 8, 8, 8)
        self.setLayout(layout)
        back_button.hide()
        self.browser.backwardAvailable.connect(back_button.setVisible)
        self.setWindowTitle(title)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.resize(width_chars * self.fontMetrics().averageCharWidth(), round(0.8 * parent.height()))
        self.show()


def show_manual(parent: QWidget) -> None:
    """Open the desktop app's page of the manual, whose links lead to the other pages."""
    HelpDialog(parent, "Manual", 170).browser.setSource(QUrl.fromLocalFile(str(_DESKTOP_MANUAL_PATH)))


def show_shortcuts(parent: QWidget) -> None:
    """Show the manual's table of shortcuts."""
    section = _DESKTOP_MANUAL_PATH.read_text("utf-8").partition("\n## Shortcuts\n")[2].partition("\n## ")[0]
    HelpDialog(parent, "Shortcuts", 110).browser.setMarkdown(section)


def show_versions(parent: QWidget) -> None:
    """Show the versions of holo-lab, its main libraries, Python and the operating system."""
    versions = {name: _get_version(name) for name in _DISTRIBUTION_NAMES}
    versions |= {"Qt": str(qVersion()), "Python": platform.python_version(), "System": platform.platform()}
    HelpDialog(parent, "Versions", 70).browser.setPlainText("\n".join(map(" ".join, versions.items())))


def _get_version(distribution_name: str) -> str:
    try:
        return metadata.version(distribution_name)
    except metadata.PackageNotFoundError:
        return "is not installed as a package"
