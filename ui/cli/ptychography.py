"""`holo-lab fp ...`: Fourier ptychography."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from holo_lab.app.ptychography import options
from holo_lab.app.ptychography.options import NetworkTrainingSettings
from holo_lab.core.errors import InputError
from holo_lab.ui.cli.command import AddCommand, CommandResult, add_subcommand

if TYPE_CHECKING:
    from holo_lab.app.lab import Lab
    from holo_lab.core.jobs import Job


def add_commands(add_command: AddCommand) -> None:
    """Register `fp` and its subcommands."""
    fp_parser = add_command(
        "fp", _reject_missing_command, "Fourier ptychography: reconstruct, acquire, convert, train, experiment"
    )
    add_fp_command = partial(add_subcommand, fp_parser.add_subparsers(metavar="COMMAND"))

    reconstruct = add_fp_command("reconstruct", _run_reconstruct, "recover amplitude, phase and pupil from frames")
    convert = add_fp_command("convert", _run_convert, "write frames and their geometry as HDF5 in PtyLab's layout")
    for parser in (reconstruct, convert):
        parser.add_argument(
            "file", metavar="FILE", help="HDF5, TIFF stack, .mat, .npy, directory, or the name of a scan"
        )
    reconstruct.add_argument(
        "--out", metavar="DIR", required=True, help="output directory, for object.npy, pupil.npy and so on"
    )
    methods = "; ".join(f"{name}: {text}" for name, text in options.METHODS.items())
    reconstruct.add_argument("--method", default="auto", type=str.lower, metavar="M", help=methods)
    reconstruct.add_argument("--iterations", type=int, metavar="N", help="for ap, wirtinger, dip and cdip")
    reconstruct.add_argument(
        "--keep-order", action="store_true", help="report a wrong LED order, but do not correct it"
    )
    convert.add_argument("target", metavar="OUT.hdf5")

    acquire = add_fp_command("acquire", _run_acquire, "scan an aperture over the SLM; the same command again resumes")
    acquire.add_argument("name", metavar="NAME")
    acquire.add_argument(
        "--steps", type=int, metavar="N", help=f"aperture positions per side (default: {options.DEFAULT_SCAN_STEPS})"
    )
    acquire.add_argument(
        "--overlap", type=float, metavar="PERCENT", help=f"(default: {options.DEFAULT_SCAN_OVERLAP_PERCENT})"
    )
    acquire.add_argument(
        "--pixel-um", type=float, metavar="UM", help="size of a camera pixel at the sample, to label results"
    )

    train = add_fp_command("train", _run_train, "train one of the paper's networks for one geometry")
    train.add_argument("network", choices=options.NETWORK_KINDS)
    geometry = train.add_mutually_exclusive_group(required=True)
    geometry.add_argument("--like", dest="file", metavar="FILE", help="for the geometry of these frames")
    geometry.add_argument(
        "--overlap", type=int, choices=options.PAPER_OVERLAPS_PERCENT, help="for one of the paper's geometries"
    )
    for parser in (reconstruct, convert, train):
        parser.add_argument(
            "--geometry", metavar="FILE.toml", help="for frames without a geometry (default: the file next to them)"
        )
        parser.add_argument("--na", type=float, help="numerical aperture of the objective, overriding the file's")

    experiment = add_fp_command(
        "experiment", _run_experiment, "repeat the experiment of Boominathan 2018, in simulation"
    )
    experiment.add_argument("--out", metavar="DIR", help="default: a new directory in the workspace's results")
    experiment.add_argument(
        "--overlap",
        type=int,
        choices=options.PAPER_OVERLAPS_PERCENT,
        action="append",
        help="may be repeated (default: all)",
    )
    experiment.add_argument("--test-photographs", metavar="DIR", help="default: six of scikit-image's")
    experiment.add_argument("--objects", type=int, default=3, metavar="N", help="number of test objects (default: 3)")
    experiment.add_argument("--iterations", type=int, metavar="N", help="iterations of DIP and cDIP (default: 1000)")
    for parser in (train, experiment):
        parser.add_argument(
            "--photographs", metavar="DIR", help="training images, in addition to nine of scikit-image's"
        )
        for name, text in (
            ("steps", "number of training objects"),
            ("width", "channel count; the paper uses 64"),
            ("seed", "training seed"),
        ):
            default = getattr(NetworkTrainingSettings, name)
            parser.add_argument(
                f"--{name}", type=int, default=default, metavar="N", help=f"{text} (default: {default})"
            )


def _reject_missing_command(lab: Lab, args: argparse.Namespace, job: Job) -> CommandResult:
    raise InputError("fp needs a command. `holo-lab fp --help` lists them.")


def _run_reconstruct(lab: Lab, args: argparse.Namespace, job: Job) -> CommandResult:
    from holo_lab.app.ptychography.methods import validate_method
    from holo_lab.app.ptychography.result_files import format_reconstruction, summarize_reconstruction

    validate_method(args.method, args.iterations)
    job.report_progress("reading the frames")
    fp = lab.fp
    dataset = fp.open(args.file, args.geometry, args.na)
    result = fp.reconstruct(
        dataset,
        args.out,
        args.method,
        args.iterations,
        args.keep_order,
        job=job,
        input_paths=[args.file, args.geometry],
    )
    return CommandResult(
        f"{format_reconstruction(result, dataset)}\nSaved in {args.out}.",
        summarize_reconstruction(result, dataset),
        depends_on_bench=False,
    )


def _run_convert(lab: Lab, args: argparse.Namespace, job: Job) -> CommandResult:
    fp = lab.fp
    dataset = fp.convert(fp.open(args.file, args.geometry, args.na), args.target)
    text = "[simulated] " * dataset.simulated + f"Wrote {dataset.frames.count} frames to {args.target}."
    return CommandResult(text, {"frames": dataset.frames.count, "simulated": dataset.simulated}, depends_on_bench=False)


def _run_acquire(lab: Lab, args: argparse.Namespace, job: Job) -> CommandResult:
    frame_count = lab.fp.acquire(args.name, args.steps, args.overlap, args.pixel_um, job).frames.count
    return CommandResult(
        f'The scan has {frame_count} frames. Next: holo-lab fp reconstruct "{args.name}" --out DIR',
        {"frames": frame_count},
    )


def _run_train(lab: Lab, args: argparse.Namespace, job: Job) -> CommandResult:
    fp, training = lab.fp, NetworkTrainingSettings(args.steps, args.width, args.seed)
    geometry_source = fp.open(args.file, args.geometry, args.na) if args.overlap is None else args.overlap
    network = fp.train(args.network, geometry_source, args.photographs, training, job)
    text = f"{network.kind} was trained on {training.steps} simulated objects, in {network.cpu_s:.0f} s of CPU."
    return CommandResult(text, asdict(training) | {"cpu_s": network.cpu_s}, depends_on_bench=False)


def _run_experiment(lab: Lab, args: argparse.Namespace, job: Job) -> CommandResult:
    from holo_lab.app.ptychography.experiment_report import format_experiment_report, summarize_experiment

    experiment = lab.fp.experiment(
        args.out,
        args.overlap or options.PAPER_OVERLAPS_PERCENT,
        args.photographs,
        args.test_photographs,
        args.objects,
        NetworkTrainingSettings(args.steps, args.width, args.seed),
        args.iterations,
        job,
    )
    return CommandResult(
        f"{format_experiment_report(experiment)}\n\nSaved in {experiment.output_directory}.",
        summarize_experiment(experiment),
        depends_on_bench=False,
    )
