"""Parses the command line, runs one job, and prints its result or one error message."""

from __future__ import annotations

import argparse
import io
import json
import logging
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from holo_lab.core.errors import DeviceError, HoloLabError, JobCancelledError
from holo_lab.core.logs import log_to_console, suppress_and_log
from holo_lab.ui.cli import (
    arrays,
    calibration,
    gladrow2019,
    hardware,
    holograms,
    ptychography,
    rearrangement,
    whole_panel,
)
from holo_lab.ui.cli.command import add_subcommand, build_common_parser

if TYPE_CHECKING:
    from holo_lab.app.lab import Lab

_OFF_RETRY_INTERVAL_S = 1.0

_logger = logging.getLogger(__name__)


class _VersionAction(argparse.Action):
    """Like argparse's "version" action, but reads the package's metadata only on request."""

    def __call__(self, parser: argparse.ArgumentParser, *arguments: object, **options: object) -> None:
        from importlib.metadata import version

        print(f"holo-lab {version('holo-lab')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the whole command line. Each subcommand sets `handler`."""
    parser = argparse.ArgumentParser(
        prog="holo-lab",
        parents=[build_common_parser()],
        description="Draw a laser pattern, and get it on the camera. With no command, opens the desktop app.",
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version and exit")
    add_command = partial(add_subcommand, parser.add_subparsers(metavar="COMMAND"))
    for module in (calibration, holograms, whole_panel, arrays, rearrangement, gladrow2019, ptychography, hardware):
        module.add_commands(add_command)
    return parser


def _print_to_stderr(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def _open_lab(workspace: str | None) -> Iterator[Lab]:
    """Fail with the watchdog's reason if it switched the laser off: any other error is likely a consequence."""
    from holo_lab.app.lab import Lab

    lab = Lab(workspace)
    try:
        yield lab
    except HoloLabError as error:
        _logger.warning("The command failed: %s", error)
        if (reason := hardware.get_shutdown_reason(lab)) and reason not in str(error):
            raise DeviceError(f"{reason} {error}") from error
        raise
    else:
        if reason := hardware.get_shutdown_reason(lab):
            raise DeviceError(reason)
    finally:
        _close_lab(lab)


def _close_lab(lab: Lab) -> None:
    """In a terminal, retry until emission off is confirmed, or Ctrl-C."""
    try:
        lab.close()
    except DeviceError as error:
        if not (lab.session.connected_laser and sys.stdin and sys.stdin.isatty()):
            raise
        _print_to_stderr(
            f"holo-lab: {error}\nThe idle pattern stays up until emission off is confirmed. Ctrl-C exits anyway."
        )
        try:
            while lab.session.connected_laser:
                time.sleep(_OFF_RETRY_INTERVAL_S)
                with suppress_and_log(_logger, "switching the laser off", DeviceError):
                    lab.close()
        except KeyboardInterrupt:
            raise error from None
        _print_to_stderr("The laser is off.")


def _run_command(args: argparse.Namespace) -> int:
    from holo_lab.ui.cli.progress import create_progress_job

    # SIGTERM unwinds the stack like Ctrl-C, so that devices are closed and our emission ends.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _open_lab(args.workspace) as lab:
            with create_progress_job() as job:
                if args.laser_on:
                    hardware.turn_laser_on(lab)
                result = args.handler(lab, args, job)
            is_simulated = result.depends_on_bench and lab.simulated
            if args.json:
                print(json.dumps({"simulated": is_simulated, **result.values}, default=str), flush=True)
            else:
                print(f"[simulated] {result.text}" if is_simulated else result.text, flush=True)
            if result.error_message:
                raise HoloLabError(result.error_message)
            if result.hold:
                try:
                    _print_to_stderr("Holding. Press Ctrl-C to end.")
                    (result.wait or lab.hold)(_print_to_stderr)
                except KeyboardInterrupt:
                    return 0
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv` (default: `sys.argv[1:]`). Return 0, 1 after an error, or 130 if interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows pipe's code page may lack π or the letters of a path
        sys.stdout.reconfigure(errors="backslashreplace")
    defaults = argparse.Namespace(workspace=None, json=False, laser_on=False, verbose=False, handler=None)
    args = build_parser().parse_args(argv, defaults)
    try:
        with log_to_console() if args.verbose else nullcontext():
            if args.handler:
                return _run_command(args)
            from holo_lab.ui.desktop.launch import launch_application

            return launch_application(args.workspace)
    except (KeyboardInterrupt, JobCancelledError):
        _print_to_stderr("holo-lab: stopped. Stored data is kept; run the same command again to resume.")
        return 130
    except HoloLabError as error:
        _print_to_stderr(f"holo-lab: {error}")
        return 1
