"""The light and dark themes. The style sheet selects widgets by their `role` property."""

from dataclasses import dataclass

from PyQt6.QtCore import Qt
from PyQt6.QtGui import QColor, QPalette
from PyQt6.QtWidgets import QApplication, QWidget

THEME_NAMES = ("System", "Light", "Dark")


@dataclass(frozen=True)
class ThemeColors:
    """The colors of a theme. `curves` is the color cycle of plots."""

    window: str
    base: str
    button: str
    line: str
    text: str
    dim: str
    accent: str
    good: str
    warning: str
    error: str
    curves: tuple[str, ...]


LIGHT_COLORS = ThemeColors(
    window="#f2f3f5",
    base="#ffffff",
    button="#f8f8fa",
    line="#c9cdd4",
    text="#1b1e23",
    dim="#5f6672",
    accent="#1f66c1",
    good="#1b7a3d",
    warning="#935700",
    error="#c0241d",
    curves=("#1f66c1", "#d1620a", "#1b7a3d", "#8d44ad", "#5f6672"),
)
DARK_COLORS = ThemeColors(
    window="#1c1e22",
    base="#121316",
    button="#2c2f35",
    line="#41454d",
    text="#d5d8dd",
    dim="#8f96a1",
    accent="#2f6bb8",
    good="#5cbf7e",
    warning="#e3a63b",
    error="#f2766d",
    curves=("#6aa9f5", "#f0a04b", "#5cbf7e", "#c58be0", "#8f96a1"),
)

# Header sections have no rule, because Qt 6.12 paints a styled one beyond the edge of its view.
_STYLE_SHEET = """
QGroupBox {{ font-weight: bold; border: 1px solid {line}; border-radius: 5px; margin-top: 1.5em; }}
QGroupBox::title {{ subcontrol-origin: margin; left: 2px; }}
QLabel[role=title] {{ font-size: 14pt; font-weight: bold; }}
QLabel[role=strong] {{ font-weight: bold; }}
QLabel[role=dim] {{ color: {dim}; }}
QLabel[role=good] {{ color: {good}; }}
QLabel[role=warning] {{ color: {warning}; }}
QLabel[role=error] {{ color: {error}; }}
QLabel[role=badge] {{ color: {base}; background: {dim}; border-radius: 3px; padding: 3px 6px; font-weight: bold; }}
QPushButton[role=primary]:enabled, QPushButton[role=danger]:enabled {{
    color: white; background: {accent}; border: 1px solid {accent}; border-radius: 3px; }}
QPushButton[role=primary], QPushButton[role=danger] {{ padding: 5px 12px; font-weight: bold; }}
QPushButton[role=danger]:enabled {{ background: #c0241d; border-color: #c0241d; }}
QPushButton[role=primary]:hover, QPushButton[role=danger]:hover, QPushButton[role=primary]:focus {{
    border-color: {text}; }}
QPushButton[role=tool] {{ padding: 4px 12px; }}
QPushButton[role=tool]:checked:enabled {{
    color: white; background: {accent}; border: 1px solid {accent}; border-radius: 3px; }}
QTreeView::item {{ padding: 2px 5px; }}
QTreeView::item:selected {{ color: white; background: {accent}; }}
QFrame[role=strip] {{ background: {base}; border-bottom: 1px solid {line}; }}
MessageBar[role=info] {{ background: {base}; border-left: 4px solid {accent}; }}
MessageBar[role=warning] {{ background: {base}; border-left: 4px solid {warning}; }}
MessageBar[role=error] {{ background: {base}; border-left: 4px solid {error}; }}
QTabBar[role=section]::tab {{ color: {dim}; padding: 5px 11px; border-bottom: 3px solid {line}; }}
QTabBar[role=section]::tab:hover {{ color: {text}; }}
QTabBar[role=section]::tab:selected {{ color: {text}; background: {base}; border-bottom-color: {accent}; }}
QCheckBox::indicator:unchecked {{ width: 12px; height: 12px; border: 1px solid {dim}; background: {base}; }}
QCheckBox::indicator:unchecked:disabled {{ border-color: {line}; }}
QTabWidget::pane {{ border: 1px solid {line}; }}
QPlainTextEdit[role=notes] {{ border: none; background: transparent; }}
QFrame[role=display] {{ background: {base}; border-top: 1px solid {line}; border-right: 1px solid {line}; }}
QListWidget[role=history] {{ border: none; outline: none; }}
QListWidget[role=history]::item {{ padding: 2px 0; }}
QListWidget[role=history]::item:hover {{ background: {window}; }}
QToolButton[role=disclosure] {{ border: none; font-weight: bold; padding: 3px 0; }}
QListWidget[role=pages] {{ border: none; border-right: 1px solid {line}; outline: none; }}
QListWidget[role=pages]::item {{ padding-left: 10px; }}
QListWidget[role=pages]::item:selected {{ color: white; background: {accent}; }}
"""


def get_theme_colors(widget: QWidget) -> ThemeColors:
    """Return the colors of the theme that applies to `widget`."""
    return DARK_COLORS if QApplication.palette(widget).window().color().lightness() < 128 else LIGHT_COLORS


def apply_theme(name: str) -> None:
    """Apply the theme `name`, one of `THEME_NAMES`, to the whole application."""
    application = QApplication.instance()
    hints = QApplication.styleHints()
    assert isinstance(application, QApplication) and hints
    is_dark = name == "Dark" or (name == "System" and hints.colorScheme() == Qt.ColorScheme.Dark)
    colors = DARK_COLORS if is_dark else LIGHT_COLORS
    if (sheet := _STYLE_SHEET.format(**vars(colors))) == application.styleSheet():
        return
    palette, role = QPalette(QColor(colors.button), QColor(colors.window)), QPalette.ColorRole
    for color, roles in (
        (colors.base, (role.Base, role.ToolTipBase)),
        (colors.window, (role.AlternateBase,)),
        (colors.text, (role.WindowText, role.Text, role.ButtonText, role.ToolTipText)),
        (colors.dim, (role.PlaceholderText,)),
        (colors.accent, (role.Highlight, role.Accent)),
        (colors.curves[0], (role.Link, role.LinkVisited)),
        ("white", (role.HighlightedText,)),
    ):
        for color_role in roles:
            palette.setColor(color_role, QColor(color))
    disabled_color = QColor(colors.dim)
    disabled_color.setAlpha(170)
    for color_role in (role.WindowText, role.Text, role.ButtonText):
        palette.setColor(QPalette.ColorGroup.Disabled, color_role, disabled_color)
    if not application.styleSheet():
        application.setStyle("Fusion")  # The only style that follows the palette on every platform.
    application.setPalette(palette)
    application.setStyleSheet(sheet)
