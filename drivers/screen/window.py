"""The borderless window that displays the hologram and verifies the screen's content."""

import os
import threading
import time

import numpy as np
from PyQt6.QtCore import QEventLoop, QRect, Qt, QTimer, pyqtSignal
from PyQt6.QtGui import QCloseEvent, QGuiApplication, QImage, QPainter, QPaintEvent, QScreen
from PyQt6.QtWidgets import QWidget

from holo_lab.core.errors import DeviceError
from holo_lab.core.idle_pattern import create_idle_levels, get_level_dtype
from holo_lab.core.records import Roi
from holo_lab.drivers.screen.capture import CaptureFunction, create_capture_function
from holo_lab.drivers.screen.profiles import create_gray_palette

_VERIFY_INTERVAL_MS = 250
_COMPOSITOR_LAG_S = 0.25
"""The maximum delay between painting and display."""
_OPEN_TIMEOUT_S = 3.0


def get_screens_by_name() -> dict[str, QScreen]:
    """Return Qt's screens by name. An empty or duplicate name gets the suffix "#index"."""
    screens: dict[str, QScreen] = {}
    for number, screen in enumerate(QGuiApplication.screens(), 1):
        name = screen.name()
        screens[name if name and name not in screens else f"{name}#{number}"] = screen
    return screens


class SlmWindow(QWidget):
    """A full-screen window that initially displays the idle pattern.

    Args:
        name: A key of `get_screens_by_name`.
        colours: The palette from `create_palette`.
        active: The panel's region in screen pixels.
        verify: Whether to read the screen back, where the desktop allows it.
    """

    mismatch_found = pyqtSignal()

    def __init__(self, name: str, colours: np.ndarray, active: Roi, verify: bool) -> None:
        flags = Qt.WindowType
        super().__init__(
            None,
            flags.FramelessWindowHint
            | flags.WindowStaysOnTopHint
            | flags.WindowDoesNotAcceptFocus
            | flags.X11BypassWindowManagerHint,
        )
        self.setWindowTitle("holo-lab SLM")
        self.setCursor(Qt.CursorShape.BlankCursor)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setAttribute(Qt.WidgetAttribute.WA_ShowWithoutActivating)
        platform_name = QGuiApplication.platformName()
        self._capture = create_capture_function(platform_name) if verify else None
        self._has_global_positions = not platform_name.startswith("wayland")
        self._name, self._colours, self._profile_colours, self._active = name, colours, colours, active
        self._bit_depth = len(colours).bit_length() - 1
        self._size = get_screens_by_name()[name].size()
        shape = self._size.height(), self._size.width()
        self._pixels = colours[create_idle_levels(shape, self._bit_depth)]
        self._image = QImage(self._pixels.data, shape[1], shape[0], QImage.Format.Format_RGB32)
        self._full_region = self._painted_region = Roi.from_shape(shape)
        self._paint_deadline_s = 0.0
        self._recent_paints: dict[Roi, float] = {}
        """The time by which each recently painted region must be displayed. It is replaced, never modified."""
        self._fault: str | None = None
        """The first fault since the last `update_region`, even if it was transient."""
        self._cover_screen()
        if self._capture and not self._is_displayed(self._full_region):
            if "WAYLAND_DISPLAY" not in os.environ:
                raise DeviceError(
                    f'The screen "{name}" does not show the grey levels that it is given. Close what covers it, and '
                    "set it to 24-bit colour. If it cannot be read back, set verify = false under [slm.options]."
                )
            self._capture = None  # XWayland's desktop is unreadable
        self._paint_deadline_s = 0.0
        application = QGuiApplication.instance()
        assert isinstance(application, QGuiApplication)
        application.screenRemoved.connect(lambda _: self._verify_full_screen())
        self._timer = QTimer(self)
        self._timer.timeout.connect(lambda: self._verify_region(None))
        self._timer.start(_VERIFY_INTERVAL_MS)
        if self._capture and (background_capture := create_capture_function(platform_name)):
            self.mismatch_found.connect(self._verify_full_screen)
            threading.Thread(target=self._monitor_screen, args=[background_capture], daemon=True).start()

    @property
    def is_verified(self) -> bool:
        """Whether the screen is read back."""
        return self._capture is not None

    def set_gray_encoding(self, enabled: bool) -> None:
        """Encode subsequent levels in every colour channel if `enabled`, and otherwise as the profile does."""
        self._colours = create_gray_palette(self._bit_depth) if enabled else self._profile_colours

    def update_region(self, box: Roi, data: bytes) -> None:
        """Paint `data`, the row-major levels of `box`, which is in panel pixels."""
        levels = np.frombuffer(data, get_level_dtype(self._bit_depth)).reshape(box.shape)
        box = box._replace(x=box.x + self._active.x, y=box.y + self._active.y)
        now_s = time.monotonic()
        recent_paints = {region: time_s for region, time_s in self._recent_paints.items() if time_s > now_s - 1}
        self._recent_paints = recent_paints | {box: now_s + _COMPOSITOR_LAG_S}
        self._pixels[box.slices] = self._colours.take(levels, mode="clip")
        self._cover_screen()
        self.repaint(QRect(*box))
        # After a fault, the next verification covers the whole screen.
        self._painted_region, self._fault = self._full_region if self._fault else box, None
        self._paint_deadline_s = max(self._paint_deadline_s, time.monotonic() + _COMPOSITOR_LAG_S)

    def show_idle_pattern(self) -> None:
        """Paint the idle pattern and end the verification, so that the window of a new process can cover this one."""
        self._capture = None
        self._pixels[:] = self._profile_colours[create_idle_levels(self._full_region.shape, self._bit_depth)]
        self.repaint()

    def verify_display(self) -> None:
        """Raise any recorded fault. For speed, only the last painted region is read back; a thread covers the rest."""
        self._verify_region(self._painted_region)
        fault, self._fault = self._fault, None
        if fault:
            self._painted_region = self._full_region
            raise DeviceError(fault)

    def paintEvent(self, event: QPaintEvent | None) -> None:
        if event:
            with QPainter(self) as painter:
                painter.drawImage(event.rect().topLeft(), self._image, event.rect())

    def closeEvent(self, event: QCloseEvent | None) -> None:
        if event:
            event.ignore()

    def _cover_screen(self) -> QScreen:
        """Cover the SLM's screen at its current position, or hide the window and raise, so that it covers no other."""
        screen, size = get_screens_by_name().get(self._name), self._size
        if screen is None:
            error_message = "has been unplugged or switched off. Check its cable"
        elif screen.size() != size:
            error_message = f"has changed its mode. Set it back to {size.width()}x{size.height()}"
        elif screen.devicePixelRatio() != 1:
            error_message = "is scaled by the desktop. Set its scale to 100%"
        else:
            self._origin_xy = screen.geometry().x(), screen.geometry().y()
            # Wayland reports no position. Showing the window again would expose the desktop at each frame.
            is_misplaced = self._has_global_positions and self.geometry() != screen.geometry()
            if not self.isVisible() or is_misplaced:
                self.hide()
                self.setScreen(screen)
                self.setGeometry(screen.geometry())  # first, or the window opens on the main monitor
                self.showFullScreen()
                self.raise_()
                self._paint_deadline_s = time.monotonic() + _OPEN_TIMEOUT_S
            return screen
        self.hide()
        raise DeviceError(f'The SLM\'s screen "{self._name}" {error_message}, and run the job again.')

    def _monitor_screen(self, capture: CaptureFunction) -> None:
        """Compare the whole screen periodically, off the GUI thread, which is involved only after a mismatch."""
        while True:
            time.sleep(_VERIFY_INTERVAL_MS / 1e3)
            start_s = time.monotonic()
            differs = self._compute_difference_mask(self._full_region, capture)
            if differs is not None:
                for region, displayed_by_s in self._recent_paints.items():
                    if displayed_by_s > start_s:
                        differs[region.slices] = False
            if differs is None or differs.any():
                self.mismatch_found.emit()

    def _verify_full_screen(self) -> None:
        self._verify_region(self._full_region, wait_for_compositor=False)

    def _verify_region(self, box: Roi | None, wait_for_compositor: bool = True) -> None:
        """Record a fault if the screen is lost, or if `box` is given and differs from the image."""
        try:
            self._cover_screen()
            if box and self._capture and not self._is_displayed(box, wait_for_compositor):
                self.raise_()
                raise DeviceError(
                    f'Something has covered the hologram on the screen "{self._name}": a window, a notification or '
                    "the screen saver. Move it or turn it off, and run the job again."
                )
        except DeviceError as error:
            self._fault = self._fault or str(error)

    def _is_displayed(self, box: Roi, wait_for_compositor: bool = True) -> bool:
        """Return whether `box` on the screen matches the image, allowing for the compositor's lag."""
        assert self._capture
        while True:
            self._cover_screen()
            is_paint_pending = time.monotonic() < self._paint_deadline_s
            if (differs := self._compute_difference_mask(box, self._capture)) is not None and not differs.any():
                return True
            if not is_paint_pending:
                return False
            if not wait_for_compositor:  # `box` is the whole screen; the next check verifies the new region
                if differs is not None:
                    differs[self._painted_region.slices] = False
                    if differs.any():
                        self._painted_region = self._full_region
                return True
            QGuiApplication.processEvents(QEventLoop.ProcessEventsFlag.ExcludeUserInputEvents)
            time.sleep(0.005)

    def _compute_difference_mask(self, box: Roi, capture: CaptureFunction) -> np.ndarray | None:
        x, y = self._origin_xy
        pixels = capture(box._replace(x=box.x + x, y=box.y + y))
        return None if pixels is None else (pixels ^ self._pixels[box.slices]) << 8 != 0
