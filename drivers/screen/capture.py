"""Reads the desktop's pixels from any thread.

Qt captures only on the GUI thread, and on Windows with CAPTUREBLT, which makes the pointer flicker. Pillow captures
whole desktops and holds the GIL. These calls release it.
"""

import ctypes
import struct
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import POINTER, c_int, c_uint, c_ulong, c_void_p
from typing import Any

import numpy as np

from holo_lab.core.records import Roi

CaptureFunction = Callable[[Roi], np.ndarray | None]
"""Returns the uint32 colours 0x..RRGGBB of a desktop region, of shape (rows, columns), or None if it is unreadable."""

_Z_PIXMAP = 2
_SRCCOPY = 0x00CC0020
_ignore_x11_error = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)(lambda display, event: 0)


class _XImage(ctypes.Structure):
    _fields_ = (
        ("size_and_format", c_int * 4),
        ("data", c_void_p),
        ("layout", c_int * 5),
        ("bytes_per_line", c_int),
        ("bits_per_pixel", c_int),
    )


def create_capture_function(platform_name: str) -> CaptureFunction | None:
    """Return a capture function for one thread, or None if the Qt platform `platform_name` has none."""
    if platform_name == "windows":
        load_library = ctypes.WinDLL  # type: ignore[attr-defined]
        return _create_gdi_capture(load_library("user32"), load_library("gdi32"))
    return _create_x11_capture() if platform_name == "xcb" else None


def _create_x11_capture() -> CaptureFunction:
    xlib = ctypes.CDLL("libX11.so.6")
    xlib.XInitThreads()
    xlib.XOpenDisplay.restype, xlib.XDefaultRootWindow.restype = c_void_p, c_ulong
    xlib.XGetImage.restype = POINTER(_XImage)
    xlib.XGetImage.argtypes = (c_void_p, c_ulong, c_int, c_int, c_uint, c_uint, c_ulong, c_int)
    xlib.XSetErrorHandler(_ignore_x11_error)  # the default handler exits if the screen has just been unplugged
    display = c_void_p(xlib.XOpenDisplay(None))

    def capture_region(box: Roi) -> np.ndarray | None:
        if not display or not (
            pointer := xlib.XGetImage(display, xlib.XDefaultRootWindow(display), *box, -1, _Z_PIXMAP)
        ):
            return None
        try:
            if (image := pointer.contents).bits_per_pixel != 32:
                return None
            data = ctypes.string_at(image.data, box.height * image.bytes_per_line)
            return np.frombuffer(data, np.uint32).reshape(box.height, -1)[:, : box.width]
        finally:
            xlib.XDestroyImage(pointer)

    return capture_region


def _create_gdi_capture(user32: Any, gdi32: Any) -> CaptureFunction:
    for function in (user32.GetDC, gdi32.CreateCompatibleDC, gdi32.CreateCompatibleBitmap, gdi32.SelectObject):
        function.restype = c_void_p

    def capture_region(box: Roi) -> np.ndarray | None:
        with ExitStack() as cleanup:
            cleanup.callback(user32.ReleaseDC, None, desktop := c_void_p(user32.GetDC(None)))
            cleanup.callback(gdi32.DeleteDC, memory := c_void_p(gdi32.CreateCompatibleDC(desktop)))
            bitmap = c_void_p(gdi32.CreateCompatibleBitmap(desktop, box.width, box.height))
            cleanup.callback(gdi32.DeleteObject, bitmap)
            previous_bitmap = c_void_p(gdi32.SelectObject(memory, bitmap))
            is_copied = gdi32.BitBlt(memory, 0, 0, box.width, box.height, desktop, box.x, box.y, _SRCCOPY)
            gdi32.SelectObject(memory, previous_bitmap)  # GetDIBits needs a bitmap that is not selected
            # A BITMAPINFO of 32-bit pixels. The negative height puts the top row first.
            header = ctypes.create_string_buffer(struct.pack("<IiiHH36x", 40, box.width, -box.height, 1, 32))
            pixels = np.empty(box.shape, np.uint32)
            row_count = gdi32.GetDIBits(memory, bitmap, 0, box.height, c_void_p(pixels.ctypes.data), header, 0)
            return pixels if is_copied and row_count == box.height else None

    return capture_region
