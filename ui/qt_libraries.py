"""Checks the system libraries that Qt needs on Linux.

`python -m holo_lab.ui.qt_libraries` installs them if run as root, and otherwise prints the command.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from holo_lab.core.errors import HoloLabError

_PACKAGES = (
    "libxcb-cursor0 libxkbcommon-x11-0 libxcb-icccm4 libxcb-keysyms1 libxcb-shape0 libxcb-xkb1 libxcb-image0 "
    "libxcb-render-util0 libxcb-xinerama0 libegl1 libgl1 libfontconfig1 libdbus-1-3 libglib2.0-0 fonts-dejavu-core"
)
APT_INSTALL_COMMAND = f"sudo apt-get install {_PACKAGES}"


def check_qt_libraries(needs_display: bool = True) -> None:
    """Raise `HoloLabError` if the Qt in PyQt6's wheel cannot be loaded.

    A Qt from the distribution's packages is not checked: its dependencies are installed with it.

    Args:
        needs_display: Also load the X11 platform plug-in.
    """
    spec = find_spec("PyQt6")
    assert spec and spec.origin
    for name in ["lib/libQt6Widgets.so.6", *(["plugins/platforms/libqxcb.so"] if needs_display else [])]:
        library = Path(spec.origin).parent / "Qt6" / name
        try:
            if library.exists():
                ctypes.CDLL(str(library))
        except OSError as error:
            raise HoloLabError(
                f"Qt lacks a system library ({error}). On Debian or Ubuntu, install them all with:\n"
                f"{APT_INSTALL_COMMAND}"
            ) from error


def main() -> str | None:
    """Install the missing libraries if possible. Return an error message for `sys.exit`, or None."""
    try:
        check_qt_libraries()
    except HoloLabError as error:
        if os.geteuid() or not shutil.which("apt-get"):
            return str(error)
        print("Installing the system libraries that Qt needs.", file=sys.stderr)
        subprocess.run(["apt-get", "update", "-qq"])
        install_command = ["apt-get", "install", "-qq", "--yes", *_PACKAGES.split()]
        if subprocess.run(install_command, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}).returncode:
            return str(error)
    return None


if __name__ == "__main__":
    sys.exit(main())
