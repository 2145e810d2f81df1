"""Drives the desktop app with mouse and keyboard events, for the tests, the benchmark and the screenshots."""

import time

from PyQt6.QtCore import QEvent, QEventLoop, QMimeData, QPoint, QPointF, Qt, QTimer, QUrl
from PyQt6.QtGui import QDragEnterEvent, QDropEvent, QWheelEvent
from PyQt6.QtTest import QTest
from PyQt6.QtWidgets import (
    QAbstractButton,
    QApplication,
    QCheckBox,
    QDialog,
    QFileDialog,
    QLineEdit,
    QMessageBox,
)

from holo_lab.ui.desktop.pages.registry import locate_page
from holo_lab.ui.desktop.widgets.advanced_section import AdvancedSection

LEFT, RIGHT = Qt.MouseButton.LeftButton, Qt.MouseButton.RightButton
NO_MODIFIER, CONTROL = Qt.KeyboardModifier.NoModifier, Qt.KeyboardModifier.ControlModifier
SHIFT = Qt.KeyboardModifier.ShiftModifier


def process_events(milliseconds=1):
    loop = QEventLoop()
    QTimer.singleShot(milliseconds, loop.quit)
    loop.exec()
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)


def append_bench_text(workspace, text):
    with (workspace / "bench.toml").open("a") as file:
        file.write(text)


class GuiDriver:
    def __init__(self, window):
        self.window, self.notifications, self._subscribed_controller = window, [], None
        self._subscribe_to_notifications()

    @property
    def controller(self):
        return self.window.controller

    @property
    def workspace_view(self):
        return self.window.workspace_view

    @property
    def message(self):
        notification = self.workspace_view.message_bar.notification
        return notification.text if notification else ""

    @property
    def dialog(self):
        return next((child for child in self.window.findChildren(QDialog) if child.isVisible()), None)

    def _subscribe_to_notifications(self):
        if self._subscribed_controller is not self.controller:
            self._subscribed_controller = self.controller
            self.controller.notification_posted.connect(self.notifications.append)

    def wait_until(self, condition, timeout_s=60):
        """Wait for `condition`, and then update the widgets, so that assertions on them do not race the timer."""
        deadline_s = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline_s, (
                f"Timed out after {timeout_s} s. Log:\n{self.window.log_view.toPlainText()}"
            )
            process_events(10)
            self._subscribe_to_notifications()
        self.emit_tick()

    def emit_tick(self):
        if self.window.isVisible():
            self.controller._on_tick()

    def wait_seconds(self, seconds):
        end_s = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > end_s, seconds + 60)

    def wait_for_job(self, timeout_s=120):
        """Wait for the running job, and for any job that its callback starts."""
        self.wait_until(lambda: not self.controller.running_job, timeout_s)
        process_events()

    def show_page(self, page_id):
        section_index, tab_index = locate_page(page_id)
        section_list = self.workspace_view.section_list
        item_rect = section_list.visualItemRect(section_list.item(section_index))
        QTest.mouseClick(section_list.viewport(), LEFT, pos=item_rect.center())
        process_events()
        tab_bar = self.workspace_view.sections[section_index].tab_bar
        self.select_tab(tab_bar, tab_bar.tabText(tab_index))
        assert self.workspace_view.current_page.page_id is page_id
        self.emit_tick()
        return self.workspace_view.current_page

    def select_tab(self, bar, text):
        index = [bar.tabText(index) for index in range(bar.count())].index(text)
        QTest.mouseClick(bar, LEFT, pos=bar.tabRect(index).center())
        process_events()

    def expand_advanced_section(self, widget):
        """Click "Advanced", if `widget` is in a collapsed section."""
        while widget and not isinstance(widget, AdvancedSection):
            widget = widget.parentWidget()
        if widget and not widget.toggle_button.isChecked():
            assert widget.isVisible()
            QTest.mouseClick(widget.toggle_button, LEFT)
            process_events()

    def click_button(self, button):
        self.expand_advanced_section(button)
        process_events()
        assert button.isVisible() and button.isEnabled(), f"{button.text()} cannot be pressed"
        position = QPoint(8, button.height() // 2) if isinstance(button, QCheckBox) else button.rect().center()
        QTest.mouseClick(button, LEFT, pos=position)

    def run_job(self, button, timeout_s=120):
        self.click_button(button)
        self.wait_for_job(timeout_s)

    def type_value(self, box, value):
        self.expand_advanced_section(box)
        assert box.isVisible() and box.isEnabled()
        box.setFocus()
        box.selectAll()
        QTest.keyClicks(box, str(value))
        QTest.keyClick(box, Qt.Key.Key_Return)

    def select_option(self, combo, text):
        self.expand_advanced_section(combo)
        assert combo.isVisible() and combo.isEnabled()
        index = combo.findText(text, Qt.MatchFlag.MatchContains if combo.isEditable() else Qt.MatchFlag.MatchExactly)
        assert index >= 0, f"{text} is not in the list"
        for _ in range(abs(steps := index - combo.currentIndex())):
            QTest.keyClick(combo, Qt.Key.Key_Down if steps > 0 else Qt.Key.Key_Up)

    def click_menu_item(self, button, entry):
        """Click the item of `button`'s menu whose text starts with `entry`."""
        assert button.isVisible() and button.isEnabled()
        menu = button.menu()
        menu.popup(button.mapToGlobal(button.rect().bottomLeft()))
        (action,) = [item for item in menu.actions() if item.text().startswith(entry)]
        QTest.mouseClick(menu, LEFT, pos=menu.actionGeometry(action).center())

    def click_history_row(self, row):
        history_list = self.workspace_view.display_panel.history_list
        QTest.mouseClick(
            history_list.viewport(), LEFT, pos=history_list.visualItemRect(history_list.item(row)).center()
        )
        self.wait_for_job()

    def select_row(self, table, name, modifier=NO_MODIFIER):
        (item,) = table.findItems(name, Qt.MatchFlag.MatchExactly)
        QTest.mouseClick(table.viewport(), LEFT, modifier, table.visualItemRect(item).center())

    def press_keys(self, sequence):
        self.window.activateWindow()
        self.wait_until(self.window.isActiveWindow)
        QTest.keySequence(self.window, sequence)

    def drag_mouse(self, widget, *positions, button=LEFT, keys=NO_MODIFIER):
        first, *remaining = [QPointF(position).toPoint() for position in positions]
        QTest.mousePress(widget, button, keys, first)
        for position in remaining:
            QTest.mouseMove(widget, position)
            process_events()
        QTest.mouseRelease(widget, button, pos=(remaining or [first])[-1])

    def drag_on_canvas(self, canvas, *xy, **options):
        self.drag_mouse(canvas, *map(canvas.map_to_widget, xy), **options)

    def drag_in_window(self, canvas, *window_xy, **options):
        """Drag on a design's canvas, through positions relative to the corner of its window."""
        corner_x, corner_y = canvas.target_window[:2]
        self.drag_on_canvas(canvas, *[(corner_x + x, corner_y + y) for x, y in window_xy], **options)

    @staticmethod
    def scroll_wheel(widget, position, step_count):
        delta = QPoint(0, 120 * step_count)
        options = Qt.MouseButton.NoButton, NO_MODIFIER, Qt.ScrollPhase.NoScrollPhase, False
        QApplication.sendEvent(widget, QWheelEvent(position, widget.mapToGlobal(position), delta, delta, *options))

    def drop_file(self, widget, path):
        data = QMimeData()
        data.setUrls([QUrl.fromLocalFile(str(path))])
        position, options = widget.rect().center(), (Qt.DropAction.CopyAction, data, LEFT, NO_MODIFIER)
        QApplication.sendEvent(widget, enter_event := QDragEnterEvent(position, *options))
        assert enter_event.isAccepted()
        QApplication.sendEvent(widget, QDropEvent(QPointF(position), *options))

    def answer_dialog(self, text):
        """Press the button `text` of the open message box, and return the box's text."""
        self.wait_until(lambda: isinstance(self.dialog, QMessageBox))
        question = self.dialog.text()
        (button,) = [item for item in self.dialog.findChildren(QAbstractButton) if item.text().replace("&", "") == text]
        self.click_button(button)
        return question

    def submit_dialog_text(self, text):
        """Enter a path or a name in the open dialog."""
        self.wait_until(lambda: self.dialog)
        dialog = self.dialog
        field = dialog.findChild(QLineEdit, "fileNameEdit" if isinstance(dialog, QFileDialog) else "")
        field.setText(str(text))  # QTest can type only ASCII.
        QTest.keyClick(field, Qt.Key.Key_Return)
        self.wait_until(lambda: self.dialog is not dialog)
