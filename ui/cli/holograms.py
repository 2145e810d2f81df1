"""The `propose`, `beam` and `z-stack` commands."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import TYPE_CHECKING

from holo_lab.core.errors import InputError
from holo_lab.models.whole_panel.fields.beam_kinds import BEAM_KINDS, BEAM_PARAMETERS
from holo_lab.ui.cli.command import AddCommand, CommandResult

if TYPE_CHECKING:
    from holo_lab.app.holograms.results import ImageResult
    from holo_lab.app.lab import Lab
    from holo_lab.app.whole_panel.fields.planes import PlanesResult
    from holo_lab.core.jobs import Job

_MAX_PLANE_COUNT = 1000


def add_commands(add_command: AddCommand) -> None:
    """Register this module's subcommands."""
    command = add_command(
        "propose", _run_propose, "compute holograms for a target image, or for a stack in a .npy file"
    )
    command.add_argument(
        "target",
        metavar="TARGET",
        help="an image (shape only), a .npy or text matrix (camera counts), or a complex .npy (a field)",
    )
    command.add_argument("--out", required=True, metavar="DIR", help="output directory, for 000/hologram.png and so on")
    command.add_argument(
        "--method",
        metavar="M",
        default="auto",
        help="auto (default): twin where the aperture can make the target, else free. "
        "On the aperture: twin, fast, cvae, cgan, cvae-forward, expert. On the whole panel: free, gs, mraf",
    )
    _add_window_option(command, "for auto, free, gs and mraf: the target's window on the sensor (default: the ROI)")
    command.add_argument("--feedback", type=int, default=0, metavar="K", help="camera feedback iterations")
    brightness_group = command.add_mutually_exclusive_group()
    brightness_group.add_argument("--brightness", type=float, metavar="COUNTS", help="scale the target to this peak")
    brightness_group.add_argument(
        "--shape-only", action="store_true", help="ignore the target's scale and maximize brightness, as for an image"
    )
    command.add_argument("--invert", action="store_true", help="the target is dark on a bright background")
    command.add_argument("--solutions", type=int, default=1, metavar="N", help="for twin: up to N distinct solutions")
    command.add_argument("--seed", type=int, default=0, metavar="S")
    command.add_argument(
        "--phase", metavar="FILE", help="TARGET is then an amplitude: an image that spans 2π, or radians in .npy"
    )
    command.add_argument(
        "--planes", type=float, nargs="+", metavar="Z", help="one hologram, with each image of a stack at its depth"
    )
    command.add_argument("--um", action="store_true", help="the depths of --planes are in µm, not in waves")
    _add_field_options(command)

    command = add_command("beam", _run_beam, "compute a hologram for a standard beam, or for an array of them")
    command.add_argument(
        "kind",
        choices=BEAM_KINDS,
        metavar="KIND",
        help="; ".join(f"{name}: {kind.description}" for name, kind in BEAM_KINDS.items()),
    )
    position = command.add_mutually_exclusive_group()
    position.add_argument("--centre", type=float, nargs=2, metavar=("X", "Y"), help="default: the ROI's centre")
    position.add_argument("--at", metavar="FILE.csv", help="a spot list, with a beam at each x, y; optional weight")
    command.add_argument("--out", required=True, metavar="DIR", help="output directory, for 000/hologram.png")
    for name, parameter in BEAM_PARAMETERS.items():
        kinds = ", ".join(kind_name for kind_name, kind in BEAM_KINDS.items() if name in kind.parameter_names)
        flag, _, unit = name.partition("_")
        command.add_argument(
            f"--{flag}",
            dest=name,
            type=parameter.value_type,
            metavar=unit.upper() or ("PX" if parameter.is_length else "N"),
            help=f"for {kinds}: {parameter.description}".replace("%", "%%"),
        )
    command.add_argument("--um", action="store_true", help="lengths are in µm, and --centre is from the zero order")
    _add_window_option(command, "where the field is controlled (default: around the beam)")
    command.add_argument("--feedback", type=int, default=0, metavar="K", help="camera feedback iterations")
    _add_field_options(command)

    command = add_command("z-stack", _run_z_stack, "predict or measure a hologram's light at several depths")
    command.add_argument("hologram", metavar="RESULT", help="a result's directory, a stored array, or an image file")
    command.add_argument("--out", required=True, metavar="DIR", help="output directory, for TIFF stacks and views.png")
    command.add_argument(
        "--z",
        type=float,
        nargs=3,
        metavar=("FIRST", "LAST", "COUNT"),
        help="the depths, in waves (default: 21, to 2 waves beyond the hologram's own)",
    )
    command.add_argument("--um", action="store_true", help="the depths are in µm")
    _add_window_option(command, "on the sensor (default: the result's)")
    command.add_argument("--measure", action="store_true", help="also image each plane, with defocus added on the SLM")


def _run_z_stack(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    depths = None
    if args.z:
        first, last, count = args.z
        if not (count.is_integer() and 1 <= count <= _MAX_PLANE_COUNT):
            raise InputError(f"The COUNT of --z is {count:g}. Give a whole number from 1 to {_MAX_PLANE_COUNT}.")
        depths = [first + (last - first) * index / max(count - 1, 1) for index in range(int(count))]
    options = {name: getattr(args, name) for name in ("hologram", "window", "um", "measure")}
    stack = lab.panel.z_stack(depths, args.out, job=job, **options)
    return CommandResult(f"The z-stack is in {args.out}\n{stack.summary()}", stack.to_metrics_dict())


def _run_planes(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    if args.method not in ("auto", "free") or args.brightness is not None or args.phase or args.solutions != 1:
        raise InputError("--planes cannot be combined with --method, --brightness, --phase or --solutions.")
    names = "window", "um", "fidelity", "invert", "feedback", "offline"
    options = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    return _format_results([lab.panel.planes(args.target, args.planes, args.out, job=job, **options)], args)


def _add_window_option(command: ArgumentParser, description: str) -> None:
    command.add_argument("--window", type=int, nargs=4, metavar=("X", "Y", "WIDTH", "HEIGHT"), help=description)


def _add_field_options(command: ArgumentParser) -> None:
    command.add_argument(
        "--fidelity", type=float, metavar="F", help="of a field (default: 0.999); a lower one gives more light"
    )
    command.add_argument("--offline", action="store_true", help="compute only; open no device")
    command.add_argument("--hold", action="store_true", help="display the last hologram until Ctrl-C")


def _check_display_options(args: Namespace) -> None:
    if args.offline and args.hold:
        raise InputError("--hold needs the SLM, so it cannot be combined with --offline. Remove one of them.")


def _run_beam(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    _check_display_options(args)
    names = ("um", "window", "fidelity", "feedback", "offline", *BEAM_PARAMETERS)
    options = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    return _format_results([lab.beam(args.kind, args.at or args.centre, args.out, job=job, **options)], args)


def _run_propose(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    _check_display_options(args)
    if args.planes:
        return _run_planes(lab, args, job)
    if args.um:
        raise InputError("--um applies only to --planes. Remove it.")
    option_names = (
        "method",
        "feedback",
        "offline",
        "brightness",
        "shape_only",
        "invert",
        "solutions",
        "seed",
        "window",
        "phase",
        "fidelity",
    )
    options = {name: getattr(args, name) for name in option_names}
    return _format_results(lab.proposals(args.target, args.out, job=job, **options), args)


def _format_results(image_results: Iterable[ImageResult | PlanesResult], args: Namespace) -> CommandResult:
    results, lines = [], []
    for index, result in enumerate(image_results):
        results.append(metrics := result.to_metrics_dict())
        line = f"{index:03d}  {result.summary().splitlines()[0]}"
        lines.append(f"{line}  efficiency {metrics['efficiency']:.0%}" if "efficiency" in metrics else line)
        lines += [f"     {remark}" for remark in result.list_remarks()]
    return CommandResult("\n".join([f"Holograms are in {args.out}", *lines]), {"results": results}, hold=args.hold)
