"""The commands that measure the bench: `calibrate`, `calibrations` and `acquire`."""

from __future__ import annotations

from argparse import BooleanOptionalAction, Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from holo_lab.ui.cli import whole_panel
from holo_lab.ui.cli.command import AddCommand, CommandResult

if TYPE_CHECKING:
    from holo_lab.app.lab import Lab
    from holo_lab.calibration.common.records import ApertureCalibration
    from holo_lab.core.jobs import Job


def add_commands(add_command: AddCommand) -> None:
    """Register this module's subcommands."""
    mode_group = add_command(
        "calibrate", _run_calibrate, "measure the bench and fit its twin, without prior knowledge"
    ).add_mutually_exclusive_group()
    mode_group.add_argument(
        "--whole-panel",
        action=BooleanOptionalAction,
        help="calibrate every pixel, for spots and free (the default), or only the aperture",
    )
    mode_group.add_argument("--refresh", action="store_true", help="update the current twin from about 20 frames")
    mode_group.add_argument(
        "--from-data", metavar="NAME", help="fit the twin to an acquired data set; no device is touched"
    )
    mode_group.add_argument(
        "--from-frames", metavar="FILE", help="fit the twin to exported frames or diagnostics; no device is touched"
    )
    mode_group.add_argument(
        "--export-frames", metavar="FILE", help="only write the latest calibration's frames to one file"
    )

    command = add_command("calibrations", _run_calibrations, "list the calibrations")
    command.add_argument("--restore", metavar="NAME", help="make this earlier calibration the current one")

    command = add_command(
        "acquire", _run_acquire, "acquire a data set as in the paper's Fig. 4; the same command resumes"
    )
    command.add_argument("name", metavar="NAME")
    command.add_argument(
        "--patterns", type=int, required=True, metavar="N", help="amplitude patterns, three frames each"
    )
    command.add_argument("--seed", type=int, metavar="S", help="default: 0")
    command.add_argument("--threshold", type=float, metavar="C", help="default: the threshold that keeps four elements")
    command.add_argument(
        "--preheat", action="store_true", help="first wait until the spot's position and power are stable"
    )


def _collect_calibration_metrics(calibration: ApertureCalibration) -> dict[str, Any]:
    geometry, validation = calibration.geometry, calibration.validation
    return {
        "name": calibration.name,
        "created": calibration.created,
        "roi": geometry.readout.roi,
        "exposure_s": geometry.readout.exposure_s,
        "frames": calibration.frame_count,
        "aperture": geometry.encoder.aperture,
        "settle_s": geometry.settle_s,
        "dark_counts": geometry.readout.dark_counts,
        "twin": calibration.twin is not None,
        "twin_nrmse": validation.nrmse,
        "floor_nrmse": validation.noise_floor_nrmse,
        "refusal": validation.rejection_reason,
    }


def _run_calibrate(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    from holo_lab.app.aperture.calibration_report import format_calibration_summary
    from holo_lab.app.workspace.calibration_store import PLOT_FILE, get_calibration_directory, load_panel_calibration

    if args.export_frames:
        lab.export_frames(args.export_frames)
        return CommandResult(f"Wrote {args.export_frames}.", {"file": args.export_frames})
    if args.from_data:
        calibration = lab.fit_from_data(args.from_data, job)
    elif args.from_frames:
        calibration = lab.fit_from_frames(args.from_frames, job)
    else:
        calibration = lab.refresh(job) if args.refresh else lab.calibrate(job, args.whole_panel is not False)
    plot_path = get_calibration_directory(lab.workspace, calibration.name) / PLOT_FILE
    is_update = args.refresh or args.from_data or args.from_frames
    is_panel_measured = not is_update and calibration.in_use and load_panel_calibration(lab.workspace, calibration)
    error_message = None
    if calibration.twin is None:
        retained_text = (
            f"The geometry is saved, and the paper's methods{' and the whole panel' if is_panel_measured else ''} work"
            if calibration.in_use
            else "The previous calibration stays in use"
        )
        error_message = (
            f"The twin was refused: {calibration.validation.rejection_reason} {retained_text}; "
            "--export-frames FILE writes the frames."
        )
    text, values = (
        f"{format_calibration_summary(calibration)}\nPictures: {plot_path}",
        _collect_calibration_metrics(calibration) | {"picture": plot_path},
    )
    if is_panel_measured:
        whole_panel_result = whole_panel.describe_calibration(lab)
        text += f"\n{whole_panel_result.text}"
        values |= {
            "whole_panel": whole_panel_result.values,
            "frames": calibration.frame_count + whole_panel_result.values["frames"],
        }
    return CommandResult(text, values, error_message=error_message)


def _run_calibrations(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    if args.restore:
        lab.restore_calibration(args.restore)
    calibrations, unreadable = lab.calibrations(), lab.list_calibration_errors()
    lines = [
        f"{calibration.name}  {calibration.created}  {calibration.frame_count} frames  "
        f"NRMSE {calibration.validation.nrmse:.3f}, floor {calibration.validation.noise_floor_nrmse:.3f}"
        + ("" if calibration.twin else "  twin refused")
        for calibration in calibrations
    ]
    text = "\n".join([f"{len(calibrations)} calibrations, oldest first", *lines, *unreadable])
    return CommandResult(
        text,
        {
            "calibrations": [_collect_calibration_metrics(calibration) for calibration in calibrations],
            "unreadable": unreadable,
        },
    )


def _run_acquire(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    result = lab.acquire(args.name, args.patterns, args.seed, args.threshold, args.preheat, job)
    text = f'"{result.name}" has {result.pairs} pairs. '
    text += f"{result.reference_frames} of this run's {result.frames} frames checked drift."
    if result.skipped:
        text += f" {result.skipped} patterns gave no usable frame, and were skipped."
    return CommandResult(text, asdict(result))
