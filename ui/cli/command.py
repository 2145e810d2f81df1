"""The types and the options that all subcommands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from holo_lab.app.lab import Lab
    from holo_lab.core.jobs import Job


@dataclass(frozen=True)
class CommandResult:
    """The output of a subcommand: `text` by default, or `values` with `--json`."""

    text: str
    values: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    error_message: str | None = None
    """Printed on stderr after the output. The exit status is then 1."""
    hold: bool = False
    """Keep the devices open, after printing, until Ctrl-C."""
    depends_on_bench: bool = True
    """False if the output is the same for a simulated and a real bench."""
    wait: Callable[[Callable[[str], None]], None] | None = None
    """With `hold`, called instead of `Lab.hold`. Its argument prints a message."""


CommandHandler = Callable[["Lab", argparse.Namespace, "Job"], CommandResult]
AddCommand = Callable[[str, CommandHandler, str], argparse.ArgumentParser]
"""`add_command(name, handler, summary)` registers a subcommand, and returns the parser for its arguments."""


def build_common_parser() -> argparse.ArgumentParser:
    """Return the parent parser with the options of every command."""
    # With suppressed defaults, these options are accepted both before and after the subcommand.
    common = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument(
        "--workspace",
        metavar="DIR",
        help="the workspace directory (default: HOLO_LAB_WORKSPACE, or ~/holo-lab-workspace)",
    )
    common.add_argument("--json", action="store_true", help="print one JSON object on stdout")
    common.add_argument("--laser-on", action="store_true", help="turn the laser on for this command, and off after it")
    common.add_argument("--verbose", action="store_true", help="print the log on stderr")
    return common


def add_subcommand(
    subparsers: argparse._SubParsersAction, name: str, handler: CommandHandler, summary: str
) -> argparse.ArgumentParser:
    """Register `handler` as the subcommand `name`, with `summary` as its help, and return its parser."""
    parser = subparsers.add_parser(name, parents=[build_common_parser()], help=summary, description=summary)
    parser.set_defaults(handler=handler)
    return parser
