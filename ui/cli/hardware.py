"""The commands that set up, diagnose and operate a real bench."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from holo_lab.core.errors import DeviceError, InputError, JobCancelledError
from holo_lab.ui.cli.command import AddCommand, CommandResult

if TYPE_CHECKING:
    from holo_lab.app.hardware.laser import LaserControl
    from holo_lab.app.hardware.laser_requests import LaserProxy
    from holo_lab.app.lab import Lab
    from holo_lab.core.jobs import Job
    from holo_lab.drivers.protocols import LaserStatus

_POLL_INTERVAL_S = 0.2
_OFF_REQUEST_MESSAGE = "The laser was switched off at the request of another program."


def add_commands(add_command: AddCommand) -> None:
    """Register this module's subcommands."""
    devices = add_command("devices", _run_devices, "list the screens, cameras and serial ports that are attached")
    devices.add_argument("--producer", metavar="CTI", help="a GenTL producer to use instead of the installed ones")

    identify = add_command("identify", _run_identify, "show a screen's name on that screen, to identify the SLM")
    identify.add_argument("screen", nargs="?", help="its name or number in `devices` (default: the bench's SLM)")
    identify.add_argument("--seconds", type=float, default=10.0, help="duration (default: 10)")

    init = add_command("init", _run_init, "write a commented bench.toml, naming the devices that are found")
    init.add_argument(
        "--simulated", action="store_true", help="configure the simulated bench, regardless of the attached devices"
    )

    add_command("doctor", _run_doctor, "test each device, measure timing and signal levels, and recommend fixes")

    diagnostics = add_command(
        "diagnostics", _run_diagnostics, "write the log, versions, bench file and last calibration's frames to one file"
    )
    diagnostics.add_argument("file", metavar="FILE.zip")

    show = add_command("show", _run_show, "hold a saved hologram on the panel until Ctrl-C")
    show.add_argument("file", metavar="FILE", help="a hologram.png, a result directory, or the name of a stored array")

    record = add_command("record", _run_record, "record the camera, with each frame's time and hologram")
    record.add_argument("file", metavar="FILE", help="a new file that ends in .h5 or .tif")
    record.add_argument("--frames", type=int, default=100, metavar="N", help="frame count (default: 100)")
    record.add_argument("--show", metavar="HOLOGRAM", help="what to show first, as for `show` (default: idle pattern)")
    record.add_argument(
        "--window", type=int, nargs=4, metavar=("X", "Y", "WIDTH", "HEIGHT"), help="default: the whole sensor"
    )
    record.add_argument("--exposure-ms", type=float, metavar="MS", help="default: the calibration's")

    laser = add_command("laser", _run_laser, "read or switch the laser; emission started by this command ends with it")
    laser.add_argument("action", nargs="?", choices=["status", "on", "off", "set"], default="status")
    laser.add_argument("--current", type=float, metavar="PERCENT", help="the diode current, for `on` and `set`")

    check = add_command("check-driver", _run_check_driver, "check one driver of bench.toml against the driver contract")
    check.add_argument("device", choices=["slm", "camera", "laser"])


def turn_laser_on(lab: Lab) -> None:
    """Start emission at the laser's set point, for `--laser-on`."""
    print(f"Laser: {_start_emission(lab, None)}", file=sys.stderr)


def get_shutdown_reason(lab: Lab) -> str | None:
    """Return the reason for which the watchdog switched the laser off, or None."""
    return laser.shutdown_reason if (laser := lab.session.connected_laser) else None


def _start_emission(lab: Lab, current_percent: float | None) -> LaserStatus:
    try:
        return _require_laser(lab).on(current_percent)
    except JobCancelledError:
        raise DeviceError(get_shutdown_reason(lab) or _OFF_REQUEST_MESSAGE) from None


def _wait_until_laser_off(lab: Lab, print_message: Callable[[str], None]) -> None:
    """Return when our emission has ended. The camera is not opened."""
    last_message = None
    while (laser := lab.session.connected_laser) and laser.enabled_by_this_process:
        try:
            lab.session.check_panel()
            message = None
        except DeviceError as error:
            message = str(error)
        message = laser.shutdown_reason or message  # set during emission: off is not confirmed yet
        if message and message != last_message:
            print_message(message)
        last_message = message
        time.sleep(_POLL_INTERVAL_S)
    if not get_shutdown_reason(lab):
        print_message(_OFF_REQUEST_MESSAGE)


def _require_laser(lab: Lab) -> LaserControl | LaserProxy:
    if (laser := lab.session.laser) is None:
        raise InputError(f"{lab.workspace.bench_file} names no laser. Add a [laser] section, or operate it manually.")
    return laser


def _run_devices(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    job.report_progress("looking for devices")
    devices = lab.devices(args.producer)
    return CommandResult(str(devices), asdict(devices), depends_on_bench=False)


def _run_identify(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    with lab.identify_screen(args.screen) as name:
        deadline_s = time.monotonic() + args.seconds
        while time.monotonic() < deadline_s:
            job.report_progress(f'showing "{name}"')
            time.sleep(0.05)
    return CommandResult(
        f'"{name}" showed its name, within a frame along its four edges.',
        {"screen": name},
        depends_on_bench=name == "SLM",
    )


def _run_init(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    from holo_lab.drivers.options import is_simulated

    path = lab.workspace.bench_file
    settings = lab.create_bench_config(args.simulated)
    if is_simulated(settings.camera):
        description = "for the simulated bench. To use your own, name what `holo-lab devices` lists"
    else:
        screen, serial = settings.slm.options["screen"], settings.camera.options["serial"]
        description = f'for the screen "{screen}" and the camera "{serial}". Check its wavelength and profile'
    return CommandResult(
        f"Wrote {path} {description}, then run `holo-lab doctor`.", {"path": path}, depends_on_bench=False
    )


def _run_doctor(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    report = lab.doctor(job)
    error_message = next((finding.text for finding in report.findings if finding.level == "FAIL"), None)
    values = {"ok": report.ok, **asdict(report)}
    return CommandResult(
        f"{report.summary}\n{report}",
        values,
        error_message=error_message,
        depends_on_bench=lab.session.connected_bench is not None,
    )


def _run_diagnostics(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    frame_count = lab.export_diagnostics(args.file, job)
    frames_text = f"{frame_count} frames of the last calibration" if frame_count else "no recorded calibration"
    return CommandResult(
        f"Wrote {args.file}, with {frames_text}.", {"file": args.file, "frames": frame_count}, depends_on_bench=False
    )


def _run_show(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    lab.show(args.file)
    text, values = f"The panel shows {args.file}.", {"file": args.file}
    if result := lab.display.result:
        text, values = f"{text}\n{result.summary()}", values | {"results": [result.to_metrics_dict()]}
    return CommandResult(text, values, hold=True)


def _run_record(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    with lab.record(args.file, args.window, None if args.exposure_ms is None else args.exposure_ms / 1e3) as recorder:
        if args.show:
            lab.show(args.show)
        recorder.record_frames(args.frames, job)
    return CommandResult(recorder.format_summary(), {"file": args.file, "frames": recorder.frame_count})


def _run_laser(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    from holo_lab.drivers.options import is_simulated

    if args.action != "on" and (args.current is None) == (args.action == "set"):
        raise InputError(
            "--current PERCENT is required by `laser set`, optional for `laser on`, and invalid otherwise."
        )
    laser = _require_laser(lab)
    match args.action:
        case "on":
            job.report_progress("starting emission")
            status = _start_emission(lab, args.current)
        case "off":
            status = laser.off()
        case "set":
            status = laser.set_current(args.current)
        case _:
            status = laser.status()
    is_enabled = bool(lab.session.connected_laser and lab.session.connected_laser.enabled_by_this_process)
    wait = partial(_wait_until_laser_off, lab)
    return CommandResult(
        f"Laser: {status}.", asdict(status), hold=is_enabled, depends_on_bench=is_simulated(laser.settings), wait=wait
    )


def _run_check_driver(lab: Lab, args: Namespace, job: Job) -> CommandResult:
    job.report_progress(f"checking the {args.device} driver")
    results = lab.check_driver(args.device)
    failure_count = sum(result.breach is not None for result in results)
    return CommandResult(
        "\n".join(map(str, results)),
        {"ok": not failure_count, "rules": [asdict(result) for result in results]},
        error_message=f"The driver breaks {failure_count} of {len(results)} rules. Fix those marked FAIL."
        if failure_count
        else None,
        depends_on_bench=False,
    )
