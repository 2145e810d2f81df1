"""The collapsed group for seeds, method names and other settings that few users change."""

from PyQt6.QtCore import Qt
from PyQt6.QtWidgets import QToolButton, QWidget

from holo_lab.ui.desktop.widgets.factories import LayoutItem, create_column, wrap_layout


class AdvancedSection(QWidget):
    """A column of `items` that is hidden until `toggle_button` is pressed."""

    def __init__(self, *items: LayoutItem) -> None:
        super().__init__()
        self.toggle_button, self._content = QToolButton(), wrap_layout(create_column(*items))
        self.toggle_button.setText("Advanced")
        self.toggle_button.setCheckable(True)
        self.toggle_button.setProperty("role", "disclosure")
        self.toggle_button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        self.toggle_button.toggled.connect(self._set_expanded)
        self.setLayout(create_column(self.toggle_button, self._content))
        self._set_expanded(False)

    def _set_expanded(self, is_expanded: bool) -> None:
        self.toggle_button.setArrowType(Qt.ArrowType.DownArrow if is_expanded else Qt.ArrowType.RightArrow)
        self._content.setVisible(is_expanded)
