"""The steps of the set-up guide: their instructions, their work on the device thread, and their findings."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from holo_lab.app.aperture.calibration_report import format_calibration_details
from holo_lab.app.hardware.doctor import DiagnosticLevel
from holo_lab.app.lab import Lab
from holo_lab.core.jobs import Job
from holo_lab.drivers.options import has_camera
from holo_lab.ui.desktop.controller.notifications import create_calibration_notification
from holo_lab.ui.desktop.controller.workspace_controller import connect_devices
from holo_lab.ui.desktop.pages.setup.bench_jobs import identify_screen

_FINDING_MARKS = {DiagnosticLevel.FAILURE: "✗", DiagnosticLevel.WARNING: "!", DiagnosticLevel.OK: "✓"}


@dataclass(frozen=True)
class StepOutcome:
    """Whether a step succeeded, and what it found. With a `question`, it succeeds only once the user confirms that."""

    succeeded: bool
    findings: str
    question: str = ""
    advice: str = ""
    """Replaces the step's `failure_advice`."""


@dataclass(frozen=True, kw_only=True)
class GuideStep:
    """One step. `failure_advice` follows the findings of a failure. The first step has no `run`, but a form."""

    title: str
    instructions: str
    button_text: str
    failure_advice: str
    run: Callable[[Lab, Job], StepOutcome] | None = None


def _identify_slm(lab: Lab, job: Job) -> StepOutcome:
    slm = lab.session.settings.slm
    if slm.driver != "screen":
        return StepOutcome(True, f'The SLM driver "{slm.driver}" uses no screen, so there is none to identify.')
    identify_screen(screen := str(slm.options.get("screen", "")), lab, job)
    question = f'Did the name "{screen}" stay off all the monitors that you work on?'
    return StepOutcome(False, f'The screen "{screen}" showed its name.', question)


def _check_light(lab: Lab, job: Job) -> StepOutcome:
    report = lab.doctor(job)
    lines = [
        f"{mark}  {finding.subject}: {finding.text}"
        for level, mark in _FINDING_MARKS.items()
        for finding in report.findings
        if finding.level is level
    ]
    return StepOutcome(report.ok, "\n".join(lines))


def _calibrate_bench(lab: Lab, job: Job) -> StepOutcome:
    if not has_camera(lab.session.settings):
        return StepOutcome(True, "There is no camera to calibrate with. Give the focal length on the Bench tab.")
    connect_devices(lab, job)
    calibration = lab.calibrate(job)
    text = f"{create_calibration_notification(calibration).text}\n{format_calibration_details(calibration)}"
    return StepOutcome(bool(calibration.twin), text)


def _show_first_spot(lab: Lab, job: Job) -> StepOutcome:
    if not has_camera(lab.session.settings):
        return StepOutcome(True, "There is no camera to measure a spot with. Place one on the Traps page.")
    if not lab.read_snapshot().calibration:
        return StepOutcome(False, "This bench has no calibration.", advice="Run step 4 first.")
    connect_devices(lab, job)
    x, y = lab.calibration.geometry.readout.roi.centre_xy
    result = lab.spots([(x, y)], job=job)
    diagnostics = result.diagnostics
    error_px, (waist_x, waist_y) = float(np.hypot(*diagnostics.error_xy[0])), diagnostics.waist_xy[0]
    if np.isnan([error_px, waist_x, waist_y]).any():
        text = f"The camera could not measure a spot at ({x:.1f}, {y:.1f})."
    else:
        text = (
            f"The spot is {error_px:.2f} px from ({x:.1f}, {y:.1f}), where it was requested. "
            f"Its waists are {waist_x:.1f} and {waist_y:.1f} px."
        )
    return StepOutcome(bool(error_px < min(waist_x, waist_y) / 2), "\n".join([text, *result.notes]))


GUIDE_STEPS = (
    GuideStep(
        title="Choose the devices",
        instructions="Choose the SLM's screen and encoding, and the camera, and give the laser's wavelength.",
        button_text="Apply",
        failure_advice="If a device is not listed, check its cable, close its own software, and press Find devices.",
    ),
    GuideStep(
        title="Identify the SLM",
        instructions="The chosen screen shows its name for 10\u00a0s. If it is the SLM, no monitor shows it.",
        button_text="Identify",
        failure_advice="If a monitor showed the name, choose another screen in step 1. Extend the desktop to the SLM, "
        "rather than mirror it.",
        run=_identify_slm,
    ),
    GuideStep(
        title="Check the light",
        instructions="Turn the laser on at low power, and unblock the beam. The SLM shows test patterns, and the "
        "camera must see them change.",
        button_text="Check",
        failure_advice="Correct what is marked ✗, and check again.",
        run=_check_light,
    ),
    GuideStep(
        title="Calibrate",
        instructions="Measures the beam, the wavefront and the SLM's phase response. Do not touch the bench meanwhile.",
        button_text="Calibrate",
        failure_advice="Correct the cause, repeat step 3, and calibrate again. The Calibrate tab has the images.",
        run=_calibrate_bench,
    ),
    GuideStep(
        title="First spot",
        instructions="Shows one spot at the centre of the ROI, and measures it on the camera.",
        button_text="Show a spot",
        failure_advice="Check that the laser is on, and that nothing has moved since step 4. If it has, repeat that.",
        run=_show_first_spot,
    ),
)
