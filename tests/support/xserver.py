"""A real X server with two screens, a main monitor and an SLM, whose pixels can be read back.

    with start_xserver() as x:
        subprocess.run(..., env=x.env)
        assert np.array_equal(x.read_slm_pixels()[..., 0], levels)

Import the fixture `xserver` into a test module to have one for each test, with DISPLAY set.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import ImageGrab

MAIN, SLM = "DUMMY0", "DUMMY1"
_CONFIG = """
Section "ServerFlags"
    Option "AutoAddDevices" "false"
    Option "AutoAddGPU" "false"
EndSection
Section "Device"
    Identifier "card"
    Driver "dummy"
    VideoRam 131072
EndSection
Section "Screen"
    Identifier "desktop"
    Device "card"
    DefaultDepth 24
EndSection
"""
_DESKTOP_VARIABLES = ("WAYLAND_DISPLAY", "DBUS_SESSION_BUS_ADDRESS", "XDG_CURRENT_DESKTOP", "XDG_SESSION_DESKTOP")


def is_xserver_available():
    return all(shutil.which(program) for program in ("Xorg", "xrandr", "openbox"))


@dataclass
class XServer:
    display: str
    main_size: tuple[int, int]
    slm_size: tuple[int, int]

    @property
    def env(self):
        environment = {name: value for name, value in os.environ.items() if name not in _DESKTOP_VARIABLES}
        return environment | {"DISPLAY": self.display, "QT_QPA_PLATFORM": "xcb"}

    def run_command(self, *command, **options):
        return subprocess.run(
            command, env=self.env, check=True, capture_output=True, text=True, timeout=30, **options
        ).stdout

    def set_mode(self, output, size, *placement_arguments):
        width, height = size
        mode = f"{output}-{width}x{height}"
        if mode not in self.run_command("xrandr"):
            timings = [width, width + 8, width + 16, width + 80, height, height + 1, height + 4, height + 20]
            self.run_command("xrandr", "--newmode", mode, str(timings[3] * timings[7] * 60e-6), *map(str, timings))
            self.run_command("xrandr", "--addmode", output, mode)
        self.run_command("xrandr", "--output", output, "--mode", mode, *placement_arguments)

    def connect_slm(self, size=None):
        self.slm_size = size or self.slm_size
        self.set_mode(SLM, self.slm_size, "--right-of", MAIN)
        self.run_command("xrandr")  # a query makes the dummy output count as connected

    def disconnect_slm(self):
        self.run_command("xrandr", "--output", SLM, "--off")

    def set_scaling(self, factor):
        """As a desktop does, for programs started from now on."""
        self.run_command("xrdb", "-nocpp", "-merge", input=f"Xft.dpi: {round(96 * factor)}\n")

    def read_main_pixels(self):
        """(rows, columns, RGB), read from the server by a client that shares no code with Qt."""
        return self._read_pixels(0, *self.main_size)

    def read_slm_pixels(self):
        return self._read_pixels(self.main_size[0], *self.slm_size)

    def _read_pixels(self, left, width, height):
        return np.array(ImageGrab.grab((left, 0, left + width, height), xdisplay=self.display))


@contextmanager
def _run_process(command, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def start_xserver(main_size=(1366, 768), slm_size=(800, 600), window_manager=True):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (directory / "xorg.conf").write_text(_CONFIG)
        read_fd, write_fd = os.pipe()
        # Debian's Xorg may be a wrapper that serves only users at the console.
        program = shutil.which("Xorg", path="/usr/lib/xorg") or "Xorg"
        command = [program, "-config", "xorg.conf", "-logfile", "log", "-nolisten", "tcp", "-noreset", "-novtswitch"]
        stack.enter_context(_run_process([*command, "-displayfd", str(write_fd)], cwd=directory, pass_fds=[write_fd]))
        os.close(write_fd)
        with os.fdopen(read_fd) as pipe:
            display_number = pipe.readline().strip()
        assert display_number, (directory / "log").read_text()
        server = XServer(f":{display_number}", main_size, slm_size)
        server.set_mode(MAIN, main_size, "--primary")
        server.connect_slm()
        if window_manager:
            stack.enter_context(_run_process(["openbox"], env=server.env | {"HOME": str(directory)}))
        yield server


@pytest.fixture
def xserver(request, monkeypatch):
    """Parametrize it indirectly with the keyword arguments of `start_xserver`."""
    if not is_xserver_available():
        pytest.skip("needs Xorg with the dummy driver, xrandr and openbox")
    with start_xserver(**getattr(request, "param", {})) as server:
        for name in _DESKTOP_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        for name in ("DISPLAY", "QT_QPA_PLATFORM"):
            monkeypatch.setenv(name, server.env[name])
        yield server
