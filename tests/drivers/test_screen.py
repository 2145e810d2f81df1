# ruff: noqa: F401, F811 (fixtures are imported)
"""The SLM's window on a real X server with two screens, verified by the pixels that another client reads back."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest.mock import MagicMock

import numpy as np
import pytest

from holo_lab import Lab
from holo_lab.core.errors import DeviceError, InputError
from holo_lab.core.idle_pattern import create_idle_levels
from holo_lab.core.records import Roi
from holo_lab.drivers.contract import check_driver
from holo_lab.drivers.screen.capture import create_capture_function
from holo_lab.drivers.screen.profiles import create_palette
from holo_lab.drivers.screen.screens import ScreenInfo, list_screens, mark_likely_slm, select_screen
from holo_lab.drivers.screen.slm import ScreenSlm
from tests.support.fake_ipg import ipg, wait_until
from tests.support.xserver import MAIN, SLM, xserver


def create_random_levels(slm, seed=0):
    dtype = np.uint8 if slm.bit_depth <= 8 else np.uint16
    return np.random.default_rng(seed).integers(0, 2**slm.bit_depth, slm.shape, dtype)


def is_displayed(xserver, levels):
    return bool(np.all(xserver.read_slm_pixels() == levels[..., None]))


def get_error_message(slm):
    try:
        slm.check()
    except DeviceError as error:
        return str(error)
    return ""


@contextmanager
def show_notification(xserver, x, y):
    """A small window that no window manager places, on top of everything."""
    program = f"""
from PyQt6.QtCore import Qt
from PyQt6.QtWidgets import QApplication, QLabel
application = QApplication([])
label = QLabel("You have mail")
label.setWindowFlags(Qt.WindowType.ToolTip)
label.setGeometry({xserver.main_size[0] + x}, {y}, 90, 30)
label.show()
application.exec()
"""
    with subprocess.Popen([sys.executable, "-c", program], env=xserver.env) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.mark.parametrize(
    "xserver", [{}, {"slm_size": (1920, 1200), "window_manager": False}], indirect=True, ids=["800", "1920"]
)
def test_levels_are_bit_exact_at_any_desktop_scaling(xserver, monkeypatch):
    scalings = [(1, {}), (1.25, {}), (1.5, {}), (2, {}), (1, {"QT_SCALE_FACTOR": "1.75"})]
    for seed, (factor, variables) in enumerate([*scalings, (1.5, {"QT_SCREEN_SCALE_FACTORS": "2;1.25"})]):
        xserver.set_scaling(factor)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with closing(ScreenSlm()) as slm:
            assert slm.shape == xserver.slm_size[::-1]
            levels = create_random_levels(slm, seed)
            slm.show(levels)
            levels[201:402, 303:500] += 7  # in place, and only a part
            slm.show(levels)
            slm.check()
            assert is_displayed(xserver, levels)
            assert not xserver.read_main_pixels().any()


def test_window_opens_idle_satisfies_the_contract_and_works_from_any_thread(xserver):
    assert not [result for result in check_driver("SLM", ScreenSlm) if result.breach]
    with closing(ScreenSlm(2)) as slm, ThreadPoolExecutor() as pool:
        assert is_displayed(xserver, create_idle_levels(slm.shape, 8))
        pool.submit(slm.show, create_random_levels(slm)).result()
        slm.check()
        assert is_displayed(xserver, create_random_levels(slm))
        with pytest.raises(InputError, match="uint8"):
            slm.show(create_random_levels(slm).astype(float))
    wait_until(lambda: not xserver.read_slm_pixels().any())


def test_each_profile_encodes_its_levels(xserver):
    def display_and_read_back(**options):
        with closing(ScreenSlm(SLM, **options)) as slm:
            slm.show(create_random_levels(slm))
            slm.check()
            return create_random_levels(slm), xserver.read_slm_pixels().astype(int)

    levels, pixels = display_and_read_back(profile="hamamatsu")
    assert levels.shape == (600, 792) and np.all(pixels[:, :792] == levels[..., None])
    levels, pixels = display_and_read_back(profile="holoeye")
    assert np.array_equal(pixels[..., 1], levels)
    levels, pixels = display_and_read_back(profile="meadowlark-10bit")
    assert levels.max() == 1023 and np.array_equal(4 * pixels[..., 0] + pixels[..., 2], levels)
    levels, pixels = display_and_read_back(bits="R2 R1 R0 G2 G1 G0 B3 B2 B1 B0", active=(8, 4, 700, 500))
    assert np.array_equal(pixels[4:504, 8:708] @ [128, 16, 1], levels)


@pytest.mark.parametrize("xserver", [{"slm_size": (1280, 1024), "window_manager": False}], indirect=True)
def test_hamamatsu_sxga_panel_and_the_temporary_gray_encoding(xserver):
    with closing(ScreenSlm(SLM, profile="hamamatsu", bits="G7 G6 G5 G4 G3 G2 G1 G0")) as slm:
        assert slm.shape == (1024, 1272) and slm.refresh_hz > 0 and not slm.notes
        slm.show(levels := create_random_levels(slm))
        with slm.use_gray_encoding():
            slm.show(levels)
            slm.check()
            assert np.all(xserver.read_slm_pixels()[:, :1272] == levels[..., None])
        slm.show(levels)
        slm.check()
        assert not xserver.read_slm_pixels()[..., 0].any()


def test_painting_continues_while_the_periodic_read_back_is_blocked(xserver):
    program = f"""
import threading, time
from PyQt6.QtWidgets import QApplication
from holo_lab.core.records import Roi
from holo_lab.drivers.screen import profiles, window
application = QApplication([])
create_capture, is_blocked, main_thread_captures = window.create_capture_function, threading.Event(), []
def capture(box, read_pixels=create_capture("xcb")):
    if threading.current_thread() is not threading.main_thread():
        is_blocked.set()
        time.sleep(600)
    main_thread_captures.append(box)
    return read_pixels(box)
window.create_capture_function = lambda name: capture
slm = window.SlmWindow({SLM!r}, profiles.create_gray_palette(8), Roi(0, 0, 800, 600), True)
main_thread_captures.clear()
is_blocked.wait()
for level in range(30):
    slm.update_region(Roi(0, 0, 1, 1), bytes([level]))
    application.processEvents()
    time.sleep(0.02)
assert not main_thread_captures
"""
    subprocess.run([sys.executable, "-c", program], env=xserver.env, check=True, timeout=60)


def test_windows_capture_omits_captureblt_and_releases_its_handles(monkeypatch):
    expected, library = np.arange(6, dtype=np.uint32).reshape(2, 3), MagicMock()
    for name in ("GetDC", "CreateCompatibleDC", "CreateCompatibleBitmap", "SelectObject"):
        getattr(library, name).return_value = 1
    library.GetDIBits = lambda dc, bitmap, first, rows, data, *_: (
        ctypes.memmove(data, expected.ctypes.data, 24) and rows
    )
    monkeypatch.setattr(ctypes, "WinDLL", lambda name: library, raising=False)
    assert np.array_equal(create_capture_function("windows")(Roi(-1920, 5, 3, 2)), expected)
    assert library.BitBlt.call_args.args[-3:] == (-1920, 5, 0x00CC0020)
    assert library.ReleaseDC.called and library.DeleteDC.called and library.DeleteObject.called
    assert create_capture_function("wayland") is None


@pytest.mark.parametrize("bits", ["", "R8", "R1 R1", "X1", "R"])
def test_invalid_encoding_is_rejected(bits):
    with pytest.raises(InputError, match="bits"):
        create_palette(bits)


@pytest.mark.parametrize("caller_type", ["script", "notebook"])
def test_caller_needs_no_main_guard_or_event_loop_and_its_exit_closes_the_window(xserver, tmp_path, caller_type):
    """A notebook runs code that is in no file, inside a running asyncio loop."""
    cell = """
import numpy as np, sys, time
from holo_lab.drivers.screen.slm import ScreenSlm
open("runs", "a").write("x")
slm = ScreenSlm()
slm.show((np.indices(slm.shape).sum(0) % 256).astype(np.uint8))
print("PyQt6" in sys.modules, flush=True)
time.sleep(60)
"""
    (tmp_path / "script.py").write_text(cell)
    kernel = f"import asyncio\nasync def kernel(): exec({cell!r}, {{}})\nasyncio.run(kernel())"
    command = [sys.executable, *(["script.py"] if caller_type == "script" else ["-c", kernel])]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as caller:
        try:
            assert caller.stdout.readline() == "False\n"
            wait_until(lambda: is_displayed(xserver, np.indices((600, 800)).sum(0) % 256))
        finally:
            caller.kill()
    wait_until(lambda: not xserver.read_slm_pixels().any())
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.parametrize("ending", ["time.sleep(60)", "sys.exit()"])
def test_idle_pattern_outlives_a_process_whose_laser_is_not_confirmed_off(xserver, ipg, tmp_path, ending):
    (tmp_path / "bench.toml").write_text(f'[slm]\ndriver = "screen"\n[camera]\ndriver = "none"\n{ipg.format_section()}')
    program = f"""
import sys, time, numpy, holo_lab
session = holo_lab.Lab(".").session
session.laser.on(10)
session.bench.show_levels(numpy.full((600, 800), 77, numpy.uint8))
print(flush=True)
{ending}
"""
    ipg.faults["EMOFF"] = ["refuse"] * 3
    idle_levels, lab = create_idle_levels((600, 800), 8), Lab(tmp_path)
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline()
        if "sleep" in ending:
            caller.kill()
    wait_until(lambda: is_displayed(xserver, idle_levels))
    with lab:
        lab.session.bench.show_levels(levels := create_random_levels(lab.session.bench.slm))
        wait_until(lambda: is_displayed(xserver, levels))
        assert lab.session.laser.status().emitting
    wait_until(lambda: is_displayed(xserver, idle_levels))
    ipg.faults.clear()
    with lab:
        lab.session.laser.off()
    wait_until(lambda: not xserver.read_slm_pixels().any())


def test_the_pointer_is_invisible_over_the_hologram(xserver):
    class CursorImage(ctypes.Structure):
        _fields_ = (
            ("position", ctypes.c_short * 2),
            ("size", ctypes.c_ushort * 2),
            ("hot_spot", ctypes.c_ushort * 2),
            ("serial", ctypes.c_ulong),
            ("pixels", ctypes.POINTER(ctypes.c_ulong)),
        )

    xlib, fixes = ctypes.CDLL("libX11.so.6"), ctypes.CDLL("libXfixes.so.3")
    xlib.XOpenDisplay.restype, fixes.XFixesGetCursorImage.restype = ctypes.c_void_p, ctypes.POINTER(CursorImage)
    display = ctypes.c_void_p(xlib.XOpenDisplay(xserver.display.encode()))

    def is_pointer_visible_at(x):
        xlib.XWarpPointer(display, 0, xlib.XDefaultRootWindow(display), 0, 0, 0, 0, x, 300)
        image = fixes.XFixesGetCursorImage(display).contents
        return any(pixel >> 24 & 255 for pixel in image.pixels[: image.size[0] * image.size[1]])

    with closing(ScreenSlm()):
        visibility = [is_pointer_visible_at(x) for x in (100, xserver.main_size[0] + 400)]
    xlib.XCloseDisplay(display)
    assert visibility == [True, False]


def test_screen_saver_is_inhibited(xserver):
    with closing(ScreenSlm()) as slm:
        time.sleep(1)
        xserver.run_command("xset", "s", "noblank", "s", "3")
        time.sleep(4)
        slm.check()
        xserver.run_command("xset", "s", "activate")
        wait_until(lambda: is_displayed(xserver, create_idle_levels(slm.shape, 8)))


@pytest.mark.parametrize(("size", "message"), [(None, "unplugged"), ((1024, 768), "changed its mode")])
def test_lost_screen_raises_spares_the_main_monitor_and_recovers(xserver, size, message):
    with closing(ScreenSlm()) as slm:
        slm.show(create_random_levels(slm))
        xserver.connect_slm(size) if size else xserver.disconnect_slm()
        wait_until(lambda: message in get_error_message(slm))
        with pytest.raises(DeviceError, match=message):
            slm.show(create_random_levels(slm, 1))
        assert not xserver.read_main_pixels().any()
        xserver.connect_slm((800, 600))
        wait_until(lambda: not get_error_message(slm))
        slm.show(create_random_levels(slm, 2))
        slm.check()
        assert is_displayed(xserver, create_random_levels(slm, 2))


def test_notification_outside_the_aperture_is_detected(xserver):
    with closing(ScreenSlm()) as slm:
        levels = create_random_levels(slm)
        slm.show(levels)

        def show_and_check_frame():
            levels[200:400, 300:500] += 1
            slm.show(levels)
            time.sleep(0.1)
            return get_error_message(slm)

        with show_notification(xserver, 700, 10):
            wait_until(lambda: "covered" in show_and_check_frame())
        wait_until(lambda: not show_and_check_frame())
        assert is_displayed(xserver, levels)


def test_killed_window_process_raises(xserver):
    with closing(ScreenSlm()) as slm:
        os.kill(slm.process.pid, signal.SIGKILL)
        with pytest.raises(DeviceError, match="window has ended"):
            slm.show(create_random_levels(slm))


def test_screens_are_listed_and_the_main_monitor_is_not_selected(xserver):
    assert list_screens() == [
        ScreenInfo(MAIN, 1366, 768, "", True),
        ScreenInfo(SLM, 800, 600, "", False, likely_slm=True),
    ]
    with pytest.raises(DeviceError, match=f'no screen "DP-2".*{SLM}'):
        ScreenSlm("DP-2")
    xserver.disconnect_slm()
    with pytest.raises(DeviceError, match="main monitor is never selected"):
        ScreenSlm()
    assert not xserver.read_main_pixels().any()


def test_screeninfo_lists_the_screens_where_qt_cannot_start(xserver, monkeypatch):
    monkeypatch.setenv("QT_QPA_PLATFORM", "none-such")
    assert [screen.name for screen in list_screens() if screen.likely_slm] == [SLM]
    with pytest.raises(DeviceError, match="needs a desktop"):
        ScreenSlm()


def test_offscreen_platform_is_supported(tmp_path, monkeypatch):
    screens = [{"name": "main", "width": 640, "height": 480}, {"name": "slm", "x": 640, "width": 320, "height": 200}]
    (tmp_path / "screens.json").write_text(json.dumps({"screens": screens}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DBUS_SESSION_BUS_ADDRESS", raising=False)
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen:configfile=screens.json")
    with closing(ScreenSlm()) as slm:
        slm.show(create_random_levels(slm))
        slm.check()
        assert slm.shape == (200, 320)
        assert "cannot be read back" in slm.notes[0]


@pytest.mark.parametrize(
    ("screens", "likely"),
    [
        ([("a", 2560, 1440, "", True), ("b", 1920, 1080, "", False), ("c", 800, 600, "", False)], "c"),
        ([("a", 2560, 1440, "", True), ("b", 1920, 1080, "HOLOEYE PLUTO", False), ("c", 800, 600, "", False)], "b"),
        ([("a", 2560, 1440, "", True), ("b", 1920, 1080, "Dell", False), ("c", 1920, 1200, "", False)], None),
        ([("a", 1920, 1080, "HOLOEYE", True), ("b", 2560, 1440, "Dell", False)], None),
        ([("a", 800, 600, "", False)], None),
    ],
)
def test_likely_slm_is_marked_only_if_unambiguous(screens, likely):
    marked = mark_likely_slm([ScreenInfo(*screen) for screen in screens])
    assert [screen.name for screen in marked if screen.likely_slm] == [likely] * bool(likely)
    if likely is None:
        with pytest.raises(DeviceError, match="name it as `screen`"):
            select_screen(marked, None)
