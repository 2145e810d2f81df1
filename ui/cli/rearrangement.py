"""The commands `rearrange` and `fit-detector`."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.ui.cli.command import AddCommand, CommandResult
from holo_lab.ui.cli.whole_panel import add_display_options, add_max_dip_option

if TYPE_CHECKING:
    from holo_lab.app.lab import Lab

_ARRAY_HELP = "the --out of spots or balance, or the name of a stored array"


def add_commands(add_command: AddCommand) -> None:
    """Register this module's subcommands."""
    command = add_command("rearrange", _run_rearrange, "release an array's empty traps, and move its atoms to a target")
    command.add_argument("array", metavar="DIR", help=_ARRAY_HELP)
    command.add_argument(
        "--occupancy",
        required=True,
        metavar="FILE",
        help="a 0 or 1 for each trap, one a line; with --detector, a frame",
    )
    command.add_argument("--detector", metavar="FILE.zip", help="the --out of fit-detector")
    command.add_argument(
        "--target", required=True, metavar="FILE.csv", help="a list of spots, or an array, to end on its phases too"
    )
    command.add_argument("--out", metavar="DIR", help="output directory, for each step's hologram and trajectory.npy")
    command.add_argument("--rate", type=float, metavar="HZ", help="default: the display's refresh rate, or else 60")
    add_max_dip_option(command)
    command.add_argument(
        "--dump",
        type=float,
        nargs=2,
        metavar=("X", "Y"),
        help="where to focus the spare light; by default it is spread",
    )
    command.add_argument(
        "--min-distance", type=float, default=3.0, metavar="WAISTS", help="between the atoms' paths (default: 3)"
    )
    add_display_options(command)

    command = add_command("fit-detector", _run_fit, "register a fluorescence camera to an array, and fit thresholds")
    command.add_argument("array", metavar="DIR", help=_ARRAY_HELP)
    command.add_argument("frames", metavar="FRAMES", help="a TIFF stack or a .npy file of 20 or more random loadings")
    command.add_argument("--out", required=True, metavar="FILE.zip")
    command.add_argument(
        "--angle", type=float, metavar="DEG", help="the frames' approximate rotation, which a symmetric array needs"
    )
    command.add_argument("--mirrored", action="store_true", help="the frames' x axis is reversed before that rotation")


def _run_rearrange(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    if args.offline and not args.out:
        raise InputError("--offline displays nothing, so it requires --out DIR.")
    result = lab.rearrange(
        args.array,
        args.occupancy,
        args.target,
        args.out,
        detector=args.detector,
        rate_hz=args.rate,
        max_dip=args.max_dip,
        dump=args.dump,
        min_distance_waists=args.min_distance,
        offline=args.offline,
        job=job,
    )
    location = [f"{result.steps + 1} holograms and trajectory.npy are in {args.out}"] if args.out else []
    return CommandResult("\n".join([*location, result.summary()]), result.to_metrics_dict(), hold=args.hold)


def _run_fit(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    detector = lab.panel.fit_detector(args.array, args.frames, args.out, angle_deg=args.angle, mirrored=args.mirrored)
    return CommandResult(f"The detector is in {args.out}\n{detector.summary()}", detector.to_metrics_dict())
