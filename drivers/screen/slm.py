"""The `screen` driver."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from holo_lab.core.errors import InputError
from holo_lab.core.idle_pattern import create_idle_levels
from holo_lab.core.records import Roi
from holo_lab.drivers.bounding_box import find_changed_box
from holo_lab.drivers.options import format_suggestion, validate_arguments
from holo_lab.drivers.screen.process import WindowProcess
from holo_lab.drivers.screen.profiles import SCREEN_PROFILES, create_palette
from holo_lab.drivers.screen.screens import list_screens, query_screens, select_screen

_UNVERIFIED_NOTE = (
    "This desktop cannot be read back (Wayland and macOS forbid it), so a window or notification that covers the "
    "hologram is not detected. Turn notifications off."
)


class ScreenSlm:
    """An SLM that is a display. It works from any thread, and the caller needs no event loop.

    Args:
        screen: The screen's name or 1-based index. The default is the likely SLM.
        profile: A key of `SCREEN_PROFILES`.
        bits: An encoding that overrides the profile's.
        active: The panel's [x, y, width, height] in screen pixels, which overrides the profile's.
        verify: Whether to read the screen back, to detect anything that covers the hologram.
    """

    @validate_arguments
    def __init__(
        self,
        screen: str | None = None,
        profile: str = "grey",
        bits: str | None = None,
        active: tuple[int, int, int, int] | None = None,
        verify: bool = True,
    ) -> None:
        if profile not in SCREEN_PROFILES:
            raise InputError(
                f'bench.toml: there is no screen profile "{profile}". {format_suggestion(profile, SCREEN_PROFILES)}'
            )
        bits = bits or SCREEN_PROFILES[profile].bits
        self.bit_depth = len(create_palette(bits)).bit_length() - 1
        self.process = WindowProcess()
        self._finalizer = weakref.finalize(self, self.process.close)
        self._finalizer.atexit = False  # the window closes at process exit, which is after the laser is off
        try:
            self.screen = select_screen(query_screens(self.process), screen)
            width, height = self.screen.width, self.screen.height
            area = Roi(*active or (0, 0, dict(SCREEN_PROFILES[profile].active_widths).get(width, width), height))
            if not area.is_within((height, width)):
                raise InputError(f"bench.toml: active = {list(area)} does not lie on {self.screen}. Correct it.")
            self.shape = area.shape
            self._displayed_levels: np.ndarray | None = None
            window = self.process.send_request("open", name=self.screen.name, bits=bits, active=area, verify=verify)
            self.refresh_hz = float(window["refresh_hz"])
            self.notes = [_UNVERIFIED_NOTE] if verify and not window["is_verified"] else []
        except BaseException:
            self.close()
            raise

    @staticmethod
    def device_id(options: dict[str, Any]) -> list[str]:
        """Return the X display and the name of the screen that `options` selects."""
        requested = options.get("screen")
        screens = list_screens()
        name = select_screen(screens, requested and str(requested)).name if screens else ""
        return [os.environ.get("DISPLAY", "").removesuffix(".0"), name]

    def show(self, levels: np.ndarray) -> None:
        """Display `levels`, of shape (rows, columns). Only the changed region is transferred."""
        idle = create_idle_levels(self.shape, self.bit_depth)
        if levels.shape != idle.shape or levels.dtype != idle.dtype:
            raise InputError(f"The panel takes {idle.dtype} of shape {idle.shape}, not {levels.dtype} {levels.shape}.")
        displayed_levels, self._displayed_levels = self._displayed_levels, None  # unknown until the window has answered
        if displayed_levels is None:
            displayed_levels, box = levels.copy(), Roi.from_shape(self.shape).slices
        else:
            box = find_changed_box(displayed_levels, levels) or Roi(0, 0, 1, 1).slices
            displayed_levels[box] = levels[box]
        rows, columns = box
        region = Roi(columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start)
        self.process.send_request("show", displayed_levels[box].tobytes(), box=region)
        self._displayed_levels = displayed_levels

    @contextmanager
    def use_gray_encoding(self) -> Iterator[None]:
        """Send levels in every colour channel while the context is active. Call `show` after entering and leaving."""
        self._displayed_levels = None
        self.process.send_request("gray", enabled=True)
        try:
            yield
        finally:
            self._displayed_levels = None
            self.process.send_request("gray", enabled=False)

    def check(self) -> None:
        """Raise if the screen is disconnected, has changed its mode, or has been covered since the last `show`."""
        self.process.send_request("check")

    def hold_after_exit(self, marker_path: Path) -> None:
        """Make the window show the idle pattern after this process has ended, for as long as `marker_path` exists."""
        self.process.send_request("hold", marker_path=str(marker_path))

    def close(self) -> None:
        """Close the window and end its process."""
        self._finalizer()
