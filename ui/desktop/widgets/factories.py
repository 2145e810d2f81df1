"""Factories for standard widgets and layouts. Text is always plain, since it may contain user input."""

from collections.abc import Callable, Iterable
from html import escape
from typing import TypeVar

from PyQt6.QtCore import QEvent, QLocale, QObject, Qt
from PyQt6.QtGui import QFontDatabase, QPainter
from PyQt6.QtWidgets import (
    QAbstractSpinBox,
    QApplication,
    QBoxLayout,
    QCheckBox,
    QComboBox,
    QDoubleSpinBox,
    QFormLayout,
    QGroupBox,
    QHBoxLayout,
    QLabel,
    QLayout,
    QLineEdit,
    QMenu,
    QPlainTextEdit,
    QPushButton,
    QSizePolicy,
    QSpinBox,
    QVBoxLayout,
    QWidget,
)

LayoutItem = QWidget | QLayout | None
"""None is a stretching spacer."""
WidgetT = TypeVar("WidgetT", bound=QWidget)
BoxLayoutT = TypeVar("BoxLayoutT", bound=QBoxLayout)


def set_tooltip(widget: WidgetT, tooltip: str) -> WidgetT:
    """Set a plain-text `tooltip` that wraps, and return `widget`."""
    widget.setToolTip(f"<qt>{escape(tooltip)}</qt>" if tooltip else "")  # Only rich text wraps.
    return widget


def set_role(widget: QWidget, role: str) -> None:
    """Set the property by which the theme's style sheet selects `widget`."""
    if widget.property("role") != role:
        widget.setProperty("role", role)
        if style := widget.style():
            style.polish(widget)


def set_label(label: QLabel, text: str, role: str, tooltip: str | None = None) -> None:
    """Set the `text` and `role` of `label`, and its `tooltip` unless that is None."""
    label.setText(text)
    set_role(label, role)
    if tooltip is not None:
        set_tooltip(label, tooltip)


def create_label(text: str = "", role: str = "", wrap: bool = True) -> QLabel:
    """Create a plain-text label with the style `role`. A wrapping label is selectable."""
    widget = QLabel(text)
    widget.setTextFormat(Qt.TextFormat.PlainText)
    widget.setWordWrap(wrap)
    widget.setProperty("role", role)
    if wrap:  # A long path must not widen its column.
        widget.setMinimumWidth(40)
        widget.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    return widget


def create_text_view(placeholder: str = "") -> QPlainTextEdit:
    """Create a read-only text area that looks like a label, and scrolls."""
    widget = QPlainTextEdit()
    widget.setReadOnly(True)
    widget.setProperty("role", "notes")
    widget.setPlaceholderText(placeholder)
    widget.setMinimumSize(60, 40)
    return widget


def create_monospace_editor() -> QPlainTextEdit:
    """Create a text editor with a fixed-width font and no line wrapping."""
    widget = QPlainTextEdit()
    widget.setFont(QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont))
    widget.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
    return widget


def create_button(text: str, tooltip: str, slot: Callable[[], object], role: str = "") -> QPushButton:
    """Create a button that calls `slot` without arguments."""
    widget = set_tooltip(QPushButton(text), tooltip)
    widget.setProperty("role", role)
    widget.clicked.connect(lambda: slot())
    return widget


def create_menu_button(text: str, entries: Iterable[tuple[str, Callable[[], object]]]) -> QPushButton:
    """Create a button with a menu of (text, slot) `entries`."""
    widget = QPushButton(text)
    menu = QMenu(widget)
    for title, slot in entries:
        menu.addAction(title, slot)
    widget.setMenu(menu)
    return widget


def create_check_box(text: str, tooltip: str, checked: bool = False) -> QCheckBox:
    """Create a check box."""
    widget = set_tooltip(QCheckBox(text), tooltip)
    widget.setChecked(checked)
    return widget


def create_line_edit(text: str, tooltip: str) -> QLineEdit:
    """Create a single-line text field."""
    return set_tooltip(QLineEdit(text), tooltip)


def create_combo_box(options: Iterable[str], tooltip: str) -> QComboBox:
    """Create a drop-down list of `options`."""
    widget = set_tooltip(QComboBox(), tooltip)
    widget.addItems(options)
    widget.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    widget.setMinimumContentsLength(8)
    _WheelGuard(widget)
    return widget


def create_spin_box(
    value: int, minimum: int, maximum: int, tooltip: str, unit: str = "", special_value_text: str = ""
) -> QSpinBox:
    """Create an integer box. `special_value_text`, such as "automatic", is shown instead of `minimum`."""
    widget = QSpinBox()
    widget.setRange(minimum, maximum)
    widget.setValue(value)
    widget.setSuffix(unit and f" {unit}")
    _configure_spin_box(widget, tooltip, special_value_text)
    return widget


def create_seed_box(tooltip: str, seed: int = 0) -> QSpinBox:
    """Create a spin box for a random seed."""
    return create_spin_box(seed, 0, 2**31 - 1, tooltip)


def create_double_spin_box(
    value: float,
    minimum: float,
    maximum: float,
    tooltip: str,
    unit: str = "",
    decimals: int = 2,
    special_value_text: str = "",
) -> QDoubleSpinBox:
    """Create a float box with proportional steps. `special_value_text` is shown instead of `minimum`."""
    widget = QDoubleSpinBox()
    widget.setDecimals(decimals)
    widget.setRange(minimum, maximum)
    widget.setValue(value)
    widget.setStepType(QAbstractSpinBox.StepType.AdaptiveDecimalStepType)
    widget.setSuffix(unit and f" {unit}")
    _configure_spin_box(widget, tooltip, special_value_text)
    return widget


def _configure_spin_box(box: QAbstractSpinBox, tooltip: str, special_value_text: str) -> None:
    set_tooltip(box, tooltip).setSpecialValueText(special_value_text)
    box.setKeyboardTracking(False)
    locale = QLocale.c()  # A decimal point, as in bench.toml. "1,5" is rejected rather than read as 15.
    locale.setNumberOptions(QLocale.NumberOption.RejectGroupSeparator | QLocale.NumberOption.OmitGroupSeparator)
    box.setLocale(locale)
    box.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
    box.setMinimumWidth(80)
    _WheelGuard(box)


class _WheelGuard(QObject):
    """Ignores the wheel over an unfocused box, whose value may go straight to the SLM."""

    def __init__(self, box: QWidget) -> None:
        super().__init__(box)
        box.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        box.installEventFilter(self)

    def eventFilter(self, box: QObject | None, event: QEvent | None) -> bool:
        if event and event.type() == QEvent.Type.Wheel and isinstance(box, QWidget) and not box.hasFocus():
            event.ignore()
            return True
        return False


def set_fixed_step(box: QDoubleSpinBox, step: float) -> QDoubleSpinBox:
    """Give `box` a constant `step`, for a value that passes through 0, and return it."""
    box.setStepType(QAbstractSpinBox.StepType.DefaultStepType)
    box.setSingleStep(step)
    return box


def create_form(*rows: tuple[str, QWidget | QLayout]) -> QFormLayout:
    """Create a form layout of (label, field) `rows`."""
    layout = QFormLayout()
    layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for title, item in rows:
        layout.addRow(title, item)
    return layout


def create_row(*items: LayoutItem | tuple[LayoutItem, int]) -> QHBoxLayout:
    """Lay out `items` horizontally. An item may be paired with its stretch factor."""
    return _populate_layout(QHBoxLayout(), items)


def create_column(*items: LayoutItem | tuple[LayoutItem, int]) -> QVBoxLayout:
    """Lay out `items` vertically. An item may be paired with its stretch factor."""
    return _populate_layout(QVBoxLayout(), items)


def _populate_layout(layout: BoxLayoutT, items: Iterable[LayoutItem | tuple[LayoutItem, int]]) -> BoxLayoutT:
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(6)
    for entry in items:
        item, stretch = entry if isinstance(entry, tuple) else (entry, 0)
        if item is None:
            layout.addStretch(1)
        elif isinstance(item, QLayout):
            layout.addLayout(item, stretch)
        else:
            layout.addWidget(item, stretch)
    return layout


def wrap_layout(layout: QLayout) -> QWidget:
    """Return a new widget that contains `layout`."""
    widget = QWidget()
    widget.setLayout(layout)
    return widget


def create_group_box(title: str, *items: LayoutItem | tuple[LayoutItem, int]) -> QGroupBox:
    """Create a titled frame around a column of `items`."""
    widget, layout = QGroupBox(title), create_column(*items)
    layout.setContentsMargins(9, 8, 9, 9)
    widget.setLayout(layout)
    return widget


def paint_placeholder(widget: QWidget, text: str) -> None:
    """Paint centered `text` on an empty `widget`. Call it from a `paintEvent`."""
    with QPainter(widget) as painter:
        painter.setPen(QApplication.palette().placeholderText().color())
        flags = Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap
        painter.drawText(widget.rect().adjusted(12, 0, -12, 0), flags, text)
