"""The commands that use the whole panel: `spots`, `balance`, `move`, `pattern`, `wavefront` and `serve`."""

from __future__ import annotations

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from dataclasses import asdict, replace
from math import pi, sin
from typing import TYPE_CHECKING

from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.ui.cli.command import AddCommand, CommandResult

if TYPE_CHECKING:
    from holo_lab.app.holograms.results import HologramResult
    from holo_lab.app.lab import Lab
    from holo_lab.models.whole_panel.spots import Spots


def add_commands(add_command: AddCommand) -> None:
    """Register this module's subcommands."""
    command = add_command(
        "spots", _run_spots, "compute a whole-panel hologram for a list of spots, or for a regular array"
    )
    source = command.add_mutually_exclusive_group(required=True)
    source.add_argument("file", nargs="?", metavar="FILE.csv", help="columns x, y; optional z, weight, charge")
    source.add_argument("--square", type=_parse_grid_size, metavar="COLUMNSxROWS")
    source.add_argument("--hexagonal", type=_parse_grid_size, metavar="COLUMNSxROWS")
    source.add_argument("--ring", type=int, metavar="N")
    command.add_argument("--pitch", type=float, metavar="PX", help="distance between neighbours in an array")
    command.add_argument(
        "--centre", type=float, nargs=2, metavar=("X", "Y"), help="centre of an array (default: the ROI's)"
    )
    command.add_argument("--angle", type=float, default=0.0, metavar="DEG", help="rotation of an array")
    command.add_argument("--out", required=True, metavar="DIR", help="output directory, for 000/hologram.png")
    command.add_argument("--method", default="wgs", metavar="M", help="wgs (default: uniform) or gratings (fastest)")
    command.add_argument("--feedback", type=int, default=0, metavar="K", help="camera feedback iterations")
    command.add_argument("--no-camera", action="store_true", help="show the hologram without capturing a frame")
    command.add_argument("--seed", type=int, default=0, metavar="S")
    add_display_options(command)

    command = add_command("balance", _run_balance, "equalize a quantity measured at each trap, keeping the trap phases")
    command.add_argument("result", metavar="RESULT", help="the --out of spots, beam or balance, or an array's name")
    command.add_argument("values", metavar="VALUES", help="a text file with one number for each trap; nan skips one")
    command.add_argument("--out", required=True, metavar="DIR")
    command.add_argument(
        "--exponent", type=float, default=1.0, metavar="P", help="the values are proportional to power^P"
    )
    command.add_argument("--gain", type=float, default=0.8, metavar="G", help="the fraction of the error to correct")
    add_display_options(command)

    command = add_command("move", _run_move, "create traps, and move them to other positions without dimming")
    command.add_argument("start", metavar="FROM.csv")
    command.add_argument("end", metavar="TO.csv")
    command.add_argument("--rate", type=float, default=30.0, metavar="HZ", help="holograms per second (default: 30)")
    command.add_argument("--steps", type=int, metavar="N", help="default: as few as --max-dip allows")
    add_max_dip_option(command, None)
    command.add_argument("--match", action="store_true", help="pair traps and destinations by distance, not by order")
    command.add_argument("--live", action="store_true", help="compute during playback, not in advance")
    command.add_argument(
        "--feedback", type=int, default=0, metavar="K", help="camera feedback iterations before the move"
    )
    command.add_argument("--out", metavar="DIR", help="output directory, for each step: 000/hologram.png and so on")
    add_display_options(command)

    command = add_command(
        "pattern", _run_pattern, "show the sum of a blaze, a lens, Zernike terms, a vortex, an axicon and a phase file"
    )
    command.add_argument("--blaze", type=float, nargs=2, metavar=("X", "Y"), help="in cycles per panel pixel")
    command.add_argument("--lens", type=float, metavar="WAVES", help="defocus at the edge of the inscribed circle")
    command.add_argument(
        "--zernike",
        type=_parse_zernike_term,
        nargs="+",
        action="extend",
        metavar="NAME=RAD",
        help="for example, coma_x=0.5",
    )
    command.add_argument("--vortex", type=int, metavar="CHARGE")
    command.add_argument("--axicon", type=float, metavar="WAVES", help="a cone, over the inscribed circle's radius")
    command.add_argument(
        "--centre",
        type=float,
        nargs=2,
        metavar=("X", "Y"),
        help="of the lens, the vortex and the axicon, in panel pixels (default: the beam's)",
    )
    command.add_argument("--file", metavar="FILE", help="an image whose levels span 2π, or radians in .npy")
    command.add_argument("--raw", action="store_true", help="leave the wavefront uncorrected")
    command.add_argument("--out", metavar="DIR", help="output directory, for hologram.png")
    command.add_argument(
        "--offline", action="store_true", help="open no device; otherwise the pattern is displayed until Ctrl-C"
    )

    command = add_command(
        "wavefront", _run_wavefront, "list the wavefront's Zernike terms, export it, or import a correction"
    )
    action = command.add_mutually_exclusive_group()
    action.add_argument("--export", metavar="FILE", help="the correction, as an image that spans 2π or radians in .npy")
    action.add_argument("--import", dest="source", metavar="FILE", help="a correction in the same form")
    action.add_argument("--import-lut", metavar="FILE", help="the panel's phase response, as a text table")
    command.add_argument("--offline", action="store_true", help="import without verifying it on the camera")

    command = add_command(
        "serve", _run_serve, "hold the hologram, and accept JSON commands over HTTP from this computer"
    )
    command.add_argument("--port", type=int, default=8765, help="default: 8765; 0 picks a free one")


def add_display_options(command: ArgumentParser) -> None:
    """Add `--offline` and `--hold`, which exclude each other."""
    display_group = command.add_mutually_exclusive_group()
    display_group.add_argument("--offline", action="store_true", help="compute only; open no device")
    display_group.add_argument("--hold", action="store_true", help="display the last hologram until Ctrl-C")


def add_max_dip_option(command: ArgumentParser, default: float | None = 0.1) -> None:
    """Add `--max-dip` to `command`. A `default` of None aims at 0.1, but refuses no path."""
    command.add_argument(
        "--max-dip",
        type=float,
        default=default,
        metavar="D",
        help="the largest relative change of a depth (default: 0.1)",
    )


def _parse_grid_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9}) ?[xX×] ?(\d{1,9})", text)):
        raise ArgumentTypeError("expected COLUMNSxROWS, such as 5x5")
    return int(match[1]), int(match[2])


def _parse_zernike_term(text: str) -> tuple[str, float]:
    name, _, coefficient = text.partition("=")
    try:
        return name, float(coefficient)
    except ValueError:
        raise ArgumentTypeError("expected NAME=RADIANS, such as coma_x=0.5") from None


def _create_spot_array(lab: Lab, args: Namespace) -> Spots:
    from holo_lab.models.whole_panel.spots import Spots

    if args.pitch is None:
        raise InputError("An array needs the distance between neighbours. Add --pitch PX.")
    centre_xy = args.centre or lab.calibration.geometry.readout.roi.centre_xy
    if args.ring is not None:
        return Spots.ring(args.ring, args.pitch / (2 * sin(pi / max(args.ring, 2))), centre_xy, args.angle)
    columns, rows = args.square or args.hexagonal
    return (Spots.square if args.square else Spots.hexagonal)(columns, rows, args.pitch, centre_xy, args.angle)


def _run_spots(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    if args.file and (args.pitch or args.centre or args.angle):
        raise InputError("--pitch, --centre and --angle apply only to arrays, not to a file of positions. Remove them.")
    options = {name: getattr(args, name) for name in ("method", "feedback", "offline", "seed")}
    spots = _create_spot_array(lab, args) if args.file is None else args.file
    return format_spot_result(lab.panel.spots(spots, args.out, measure=not args.no_camera, job=job, **options), args)


def _run_balance(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    options = {name: getattr(args, name) for name in ("exponent", "gain", "offline")}
    balance = lab.panel.balance_beams if lab.panel.find_beams(args.result) else lab.panel.balance
    return format_spot_result(balance(args.values, args.result, args.out, job=job, **options), args)


def format_spot_result(result: HologramResult, args: Namespace) -> CommandResult:
    """Return the output of a command that has written `result` to `args.out`."""
    return CommandResult(
        f"The hologram is in {args.out}\n{result.summary()}", {"results": [result.to_metrics_dict()]}, hold=args.hold
    )


def _run_move(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    if (args.offline and not args.out) or (args.live and (args.out or args.offline)):
        raise InputError("--offline requires --out, and --live cannot be combined with either.")
    writer = lab.panel.create_step_writer(args.out, [args.start, args.end]) if args.out else None
    panel, end_spots = lab.panel, lab.panel.read_spots(args.end, args.offline)[0]
    initial_result = panel.spots(args.start, feedback=args.feedback, offline=args.offline, job=job)
    trajectory = panel.plan_trajectory(
        end_spots, args.rate, args.steps, args.match, initial_result if args.offline else None, args.max_dip
    )
    steps = [] if args.live else trajectory.precompute_steps(job)
    if writer:
        panel.save_steps([initial_result.levels, *(step.levels for step in steps)], writer, trajectory.rate_hz, job)
    values = {"steps": trajectory.step_count, "min_distance_px": trajectory.min_distance_px}
    if args.offline:
        notes, dip = (*initial_result.notes, *trajectory.notes), trajectory.predicted_dip
        text = f"{trajectory.step_count + 1} holograms, for playback at {args.rate:g} Hz, are in {args.out}"
        text += f"\nThe predicted dip is {dip:.0%}."
        return CommandResult("\n".join([text, *notes]), values | {"predicted_dip": dip, "notes": notes})
    playback = panel.play_steps(trajectory.iter_steps() if args.live else steps, args.rate, job)
    playback = replace(playback, notes=(*initial_result.notes, *trajectory.notes))
    return CommandResult(playback.summary(), values | asdict(playback), hold=args.hold)


def _run_pattern(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    components = {"blaze_xy": args.blaze, "lens_waves": args.lens, "vortex": args.vortex, "file": args.file}
    components["axicon_waves"] = args.axicon
    components = {name: component for name, component in components.items() if component is not None}
    if not (components or args.zernike):
        raise InputError("Give at least one of --blaze, --lens, --zernike, --vortex, --axicon and --file.")
    if args.offline and not args.out:
        raise InputError("--offline displays nothing, so it requires --out DIR.")
    lab.panel.pattern(
        args.out,
        offline=args.offline,
        zernike_rad=dict(args.zernike or ()),
        centre_xy=args.centre,
        corrected=not args.raw,
        **components,
    )
    return CommandResult(
        f"The hologram is in {args.out}" if args.out else "The panel shows the pattern.", hold=not args.offline
    )


def _run_wavefront(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    if args.source:
        lab.panel.import_wavefront(args.source, args.offline)
    elif args.import_lut:
        lab.panel.import_lut(args.import_lut, args.offline)
    elif args.export:
        lab.panel.export_wavefront(args.export)
    result = describe_calibration(lab)
    return CommandResult(result.text + (f"\nWrote {args.export}." if args.export else ""), result.values)


def describe_calibration(lab: Lab) -> CommandResult:
    """Return the summary and the metrics of the current whole-panel calibration."""
    from holo_lab.app.whole_panel.calibration import format_calibration_summary

    metrics = lab.panel.get_calibration_metrics()
    return CommandResult(format_calibration_summary(metrics), metrics)


def _run_serve(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    from holo_lab.ui.remote.server import RemoteServer

    with RemoteServer(lab, args.port) as server, suppress(KeyboardInterrupt):
        lab.panel.prepare_renderer(wait=False)
        if warning := lab.panel.check_drift():
            print(warning, file=sys.stderr)
        print(
            f"Listening at {server.url}; the token is in {server.token_file}. Ctrl-C ends.", file=sys.stderr, flush=True
        )
        server.process_commands(Job())
    return CommandResult("The server has stopped.")
