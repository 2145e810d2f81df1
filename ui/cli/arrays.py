"""The `array` commands: trap arrays that are kept in the workspace or as result directories."""

from __future__ import annotations

from argparse import ArgumentTypeError, Namespace
from functools import partial
from typing import TYPE_CHECKING

from holo_lab.core.jobs import Job
from holo_lab.ui.cli.command import AddCommand, CommandResult, add_subcommand
from holo_lab.ui.cli.whole_panel import add_display_options, format_spot_result

if TYPE_CHECKING:
    from holo_lab.app.lab import Lab

_SOURCE_HELP = "a result directory, or the name of a stored array"


def add_commands(add_command: AddCommand) -> None:
    """Register this module's subcommands."""
    parser = add_command("array", _run_list, "list, store, refine, edit and inspect trap arrays")
    add_array_command = partial(add_subcommand, parser.add_subparsers(metavar="COMMAND"))
    add_array_command("list", _run_list, "list the workspace's arrays")

    command = add_array_command("save", _run_save, "store an array in the workspace under a name")
    command.add_argument("array", metavar="ARRAY", help=_SOURCE_HELP)
    command.add_argument("name", metavar="NAME")
    command.add_argument("--overwrite", action="store_true", help="replace an array of this name")

    add_array_command("delete", _run_delete, "delete a stored array").add_argument("name", metavar="NAME")

    command = add_array_command("refine", _run_refine, "correct an array from the camera, keeping phases and balance")
    command.add_argument("array", metavar="ARRAY", help=_SOURCE_HELP)
    command.add_argument("--feedback", type=int, default=2, metavar="K", help="camera feedback iterations (default: 2)")
    command.add_argument("--out", required=True, metavar="DIR")
    command.add_argument("--hold", action="store_true", help="display the hologram until Ctrl-C")

    command = add_array_command("edit", _run_edit, "add, remove and reweight traps, keeping the others")
    command.add_argument("array", metavar="ARRAY", help=_SOURCE_HELP)
    command.add_argument("--add", metavar="FILE.csv", help="a list of spots to append")
    command.add_argument("--remove", type=int, nargs="+", action="extend", metavar="INDEX", help="counted from 0")
    command.add_argument("--weight", type=_parse_weight, nargs="+", action="extend", metavar="INDEX=WEIGHT")
    command.add_argument(
        "--dump", type=float, nargs=2, metavar=("X", "Y"), help="a spot that takes or gives the difference in light"
    )
    command.add_argument("--out", required=True, metavar="DIR")
    add_display_options(command)

    command = add_array_command("inspect", _run_inspect, "measure each trap's power, waists and position error")
    command.add_argument("array", metavar="ARRAY", help=_SOURCE_HELP)
    command.add_argument("--map", metavar="FILE.png", help="draw the values on the array")
    command.add_argument("--out", metavar="DIR", help="output directory, with the table in 000/powers.csv")
    command.add_argument("--hold", action="store_true", help="display the hologram until Ctrl-C")


def _parse_weight(text: str) -> tuple[int, float]:
    index, _, weight = text.partition("=")
    try:
        return int(index), float(weight)
    except ValueError:
        raise ArgumentTypeError("expected INDEX=WEIGHT, such as 3=1.5") from None


def _run_list(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    names = lab.panel.list_arrays()
    return CommandResult("\n".join(names) or "No array is stored.", {"arrays": names}, depends_on_bench=False)


def _run_save(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    directory = lab.panel.save_array(args.name, args.array, args.overwrite)
    return CommandResult(f'The array "{args.name}" is in {directory}', {"name": args.name})


def _run_delete(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    lab.panel.delete_array(args.name)
    return CommandResult(f'Deleted the array "{args.name}".', {"name": args.name}, depends_on_bench=False)


def _run_refine(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    result = lab.panel.restore_array(args.array, args.out, feedback=args.feedback, measure=True, job=job)
    return format_spot_result(result, args)


def _run_edit(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    changes = {"add": args.add, "remove": args.remove or (), "weights": dict(args.weight or ()), "dump": args.dump}
    return format_spot_result(
        lab.panel.edit_array(args.array, args.out, offline=args.offline, job=job, **changes), args
    )


def _run_inspect(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    result = lab.panel.restore_array(args.array, args.out, measure=True, job=job)
    diagnostics = result.diagnostics
    if args.map:
        diagnostics.save_map(args.map)
    values = {"results": [result.to_metrics_dict()], "traps": diagnostics.to_rows()}
    return CommandResult(f"{diagnostics.format_table()}\n{result.summary()}", values, hold=args.hold)
