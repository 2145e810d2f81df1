"""Inhibits the screen saver and system sleep for the lifetime of the SLM window's process."""

import ctypes
import time

_RESET_INTERVAL_S = 0.5


def inhibit_sleep(x11: bool) -> None:
    """Block forever; the system releases the inhibition at process exit. `x11` also resets X's screen saver."""
    from wakepy import keep  # deferred to this background thread, so that the window opens sooner

    # X's screen saver is independent of the desktop's.
    xlib = ctypes.CDLL("libX11.so.6") if x11 else None
    if xlib:
        xlib.XOpenDisplay.restype = ctypes.c_void_p
        display = ctypes.c_void_p(xlib.XOpenDisplay(None))
    with keep.presenting(on_fail="pass"):
        while True:
            if xlib and display:
                xlib.XResetScreenSaver(display)
                xlib.XFlush(display)
            time.sleep(_RESET_INTERVAL_S)
