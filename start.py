"""Set holo-lab up in .venv, and run it. Needs nothing but Python.

python start.py              open the app
python start.py --test       run the tests; further arguments go to pytest
python start.py COMMAND ...  run a command of holo-lab, such as `calibrate` or `--help`
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = str(ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)
"""As `python_requires` in setup.cfg. torch and genicam have no wheels for a newer version."""


def check_python() -> None:
    """Exit with the supported versions unless this interpreter is one of them, and is 64-bit."""
    if not OLDEST_PYTHON <= tuple(sys.version_info[:2]) <= NEWEST_PYTHON or sys.maxsize < 2**32:
        oldest, newest, actual = (
            "{}.{}".format(*version) for version in (OLDEST_PYTHON, NEWEST_PYTHON, sys.version_info)
        )
        command = f"py -{newest}" if os.name == "nt" else f"python{newest}"
        sys.exit(
            f"start.py: holo-lab needs a 64-bit Python {oldest} to {newest}, and this is a "
            f"{sys.maxsize.bit_length() + 1}-bit Python {actual}. Install Python {newest}, and run: {command} start.py"
        )


def run_step(failure: str, *command: str) -> None:
    """Run `command`, or exit with `failure`. Its output goes to stderr, which keeps stdout for `--json`."""
    if subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit(f"start.py: {failure}")


def install_package(extras: str) -> None:
    """Install holo-lab with `extras`, unless the checkout's path and requirements are unchanged since the last time."""
    stamp, expected = ENVIRONMENT / f"installed{extras}", os.fsencode(ROOT) + (ROOT / "setup.cfg").read_bytes()
    if stamp.exists() and stamp.read_bytes() == expected:
        return
    print(f"Setting up in {ENVIRONMENT}. The first time takes a few minutes.", file=sys.stderr)
    if not Path(PYTHON).with_name("pip.exe" if os.name == "nt" else "pip").exists():
        failure = "Python could not make an environment. On Debian or Ubuntu: sudo apt-get install python3-venv"
        run_step(failure, sys.executable, "-m", "venv", str(ENVIRONMENT))
    failure = "pip could not install holo-lab. Fix what it names above, and run this again."
    run_step(failure, PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "--editable", f".{extras}")
    stamp.write_bytes(expected)


def main(arguments: "list[str]") -> int:
    check_python()
    testing = arguments[:1] == ["--test"]
    install_package("[test]" if testing else "")
    has_display = "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
    if sys.platform == "linux" and (testing or (has_display and not arguments)):
        run_step("run this again once they are installed.", PYTHON, "-m", "holo_lab.ui.qt_libraries")
    if testing:
        run_step("the camera tests could not be prepared.", PYTHON, "-m", "tests.fetch_producers")
        os.chdir(ROOT)
    command = [PYTHON, "-m", *(["pytest", "-n", "2", *arguments[1:]] if testing else ["holo_lab", *arguments])]
    if os.name != "nt":
        os.execv(PYTHON, command)
    # Ctrl-C reaches holo-lab too, which must be left the time to close its devices.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
