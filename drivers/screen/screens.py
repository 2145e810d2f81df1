"""Enumeration of the computer's screens, and selection of the SLM among them."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import screeninfo

from holo_lab.core.errors import DeviceError
from holo_lab.core.logs import get_device_logger
from holo_lab.drivers.screen.process import WindowProcess

_logger = get_device_logger("SLM")
_SLM_NAMES = re.compile("slm|lcos|hamamatsu|holoeye|pluto|leto|gaea|eris|meadowlark|santec|exulus", re.IGNORECASE)
_SLM_SIZES = {(792, 600), (800, 600), (1272, 1024), (1920, 1152), (4160, 2464), (4094, 2400)}


@dataclass(frozen=True)
class ScreenInfo:
    """A screen, with its size in pixels."""

    name: str
    """The value for `screen` under [slm.options]. The screen's 1-based index is also accepted."""
    width: int
    height: int
    model: str
    main: bool
    likely_slm: bool = False

    def __str__(self) -> str:
        notes = [self.model, "main monitor" * self.main, "likely the SLM" * self.likely_slm]
        return ", ".join([f'"{self.name}" {self.width}x{self.height}', *filter(None, notes)])


def list_screens() -> list[ScreenInfo]:
    """Return the screens as Qt reports them, or as screeninfo does if no window can open."""
    try:
        with closing(WindowProcess()) as process:
            return query_screens(process)
    except DeviceError as error:
        _logger.info("Qt cannot list the screens (%s); using screeninfo.", error)
        try:
            monitors = screeninfo.get_monitors()
        except screeninfo.ScreenInfoError:
            return []
    return mark_likely_slm(
        [
            ScreenInfo(
                name=monitor.name or str(number),
                width=monitor.width,
                height=monitor.height,
                model="",
                main=bool(monitor.is_primary),
            )
            for number, monitor in enumerate(monitors, 1)
        ]
    )


def query_screens(process: WindowProcess) -> list[ScreenInfo]:
    """Return the screens that `process` reports."""
    return mark_likely_slm([ScreenInfo(**screen) for screen in process.send_request("screens")])


def mark_likely_slm(screens: list[ScreenInfo]) -> list[ScreenInfo]:
    """Return `screens` with `likely_slm` set on the unique best match, if any, but never on the main monitor."""
    if screens and not any(screen.main for screen in screens):
        screens = [replace(screens[0], main=True), *screens[1:]]
    scores = [
        (bool(_SLM_NAMES.search(f"{screen.name} {screen.model}")), (screen.width, screen.height) in _SLM_SIZES)
        for screen in screens
    ]
    # If the best match is the main monitor, nothing is marked: the next best would be the user's monitor.
    best = [screen for screen, score in zip(screens, scores, strict=True) if score == max(scores) and not screen.main]
    return [replace(screen, likely_slm=best == [screen]) for screen in screens]


def select_screen(screens: Sequence[ScreenInfo], requested: str | None) -> ScreenInfo:
    """Return the screen with the name or 1-based index `requested`, or the likely SLM if that is None."""
    name_matches = [screen for screen in screens if screen.name.lower() == str(requested).lower()]
    index_matches = [screen for number, screen in enumerate(screens, 1) if str(number) == requested]
    if (
        matches := [screen for screen in screens if screen.likely_slm]
        if requested is None
        else name_matches or index_matches
    ):
        return matches[0]
    if requested is not None:
        error_message = f'There is no screen "{requested}"'
    elif len(screens) > 1:
        error_message = "It is not clear which screen is the SLM"
    else:
        error_message = "There is no second screen, and the main monitor is never selected automatically"
    raise DeviceError(
        f"{error_message}. The screens are: {'; '.join(map(str, screens)) or 'none'}. Check the SLM's cable, extend "
        f"the "
        "desktop onto it (do not mirror it), and name it as `screen` under [slm.options] in bench.toml."
    )
