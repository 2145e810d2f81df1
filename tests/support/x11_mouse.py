"""Pointer control and screen capture through Xlib, independent of Qt."""

import ctypes
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_uint, c_ulong, c_void_p

import numpy as np

_Z_PIXMAP, _ALL_PLANES = 2, 0xFFFFFFFF


class _XImage(ctypes.Structure):
    _fields_ = [*((name, c_int) for name in ("width", "height", "xoffset", "format")), ("data", c_void_p)]


class X11Mouse:
    def __init__(self, display):
        self._xlib, self._xtest = x, xtest = ctypes.CDLL("libX11.so.6"), ctypes.CDLL("libXtst.so.6")
        for function, result_type, argument_types in (
            (x.XOpenDisplay, c_void_p, [c_char_p]),
            (x.XCloseDisplay, c_int, [c_void_p]),
            (x.XFlush, c_int, [c_void_p]),
            (x.XDefaultRootWindow, c_ulong, [c_void_p]),
            (x.XGetImage, POINTER(_XImage), [c_void_p, c_ulong, c_int, c_int, c_uint, c_uint, c_ulong, c_int]),
            (x.XDestroyImage, c_int, [POINTER(_XImage)]),
            (xtest.XTestFakeMotionEvent, c_int, [c_void_p, c_int, c_int, c_int, c_ulong]),
            (xtest.XTestFakeButtonEvent, c_int, [c_void_p, c_uint, c_int, c_ulong]),
        ):
            function.restype, function.argtypes = result_type, argument_types
        self._display = x.XOpenDisplay(display.encode())
        assert self._display, f"cannot open the display {display}"

    def move_pointer(self, x, y):
        self._xtest.XTestFakeMotionEvent(self._display, -1, x, y, 0)
        self._xlib.XFlush(self._display)

    @contextmanager
    def hold_button(self):
        self._send_button_event(True)
        try:
            yield
        finally:
            self._send_button_event(False)

    def read_pixels(self, x, y, width, height):
        """Return a rectangle of the screen as (rows, columns, RGB)."""
        root = self._xlib.XDefaultRootWindow(self._display)
        image = self._xlib.XGetImage(self._display, root, x, y, width, height, _ALL_PLANES, _Z_PIXMAP)
        data = ctypes.string_at(image.contents.data, 4 * width * height)
        self._xlib.XDestroyImage(image)
        return np.frombuffer(data, np.uint8).reshape(height, width, 4)[..., 2::-1]

    def close(self):
        self._xlib.XCloseDisplay(self._display)

    def _send_button_event(self, is_pressed):
        self._xtest.XTestFakeButtonEvent(self._display, 1, is_pressed, 0)
        self._xlib.XFlush(self._display)
