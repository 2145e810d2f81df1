"""The messages that the app shows, and its instructions for each `Remedy`."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto

from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.core.errors import HoloLabError, Remedy

NotificationAction = tuple[str, Callable[[], None]]
"""The text of a button, and its slot."""

_REMEDY_INSTRUCTIONS = {
    Remedy.CALIBRATE: "Press “Calibrate” under Set up > Calibrate.",
    Remedy.CALIBRATE_WHOLE_PANEL: "Calibrate the whole panel, under Set up > Whole panel.",
    Remedy.LIST_CALIBRATIONS: "Set up > Calibrate lists them.",
    Remedy.RUN_DOCTOR: "Press “Check the bench” on the Bench page.",
    Remedy.LIST_DEVICES: "“Find devices” on the Bench page lists them.",
    Remedy.ENABLE_LASER: "Turn it on first, on the Bench page.",
    Remedy.SET_SAMPLE_SCALE: "Set the sample's scale on the Bench page.",
    Remedy.PROPOSE_HOLOGRAM: "To compute a hologram for a target image, use the Shapes page.",
    Remedy.ACQUIRE_DATASET: "Acquire one on the Acquire tab of Learned holograms.",
    Remedy.RESUME_JOB: "Then press Resume.",
    Remedy.PREHEAT_AND_RESUME: "Tick Preheat, and press Resume.",
    Remedy.TRAIN_MODEL: "Train one on the Train tab of Learned holograms.",
    Remedy.ACQUIRE_SCAN: "Press “Acquire” on the Ptychography page.",
    Remedy.TRAIN_PTYCHOGRAPHY_NETWORK: "Train one under Ptychography > Networks.",
    Remedy.SET_GEOMETRY_FILE: "Choose a geometry file with “Geometry…”.",
    Remedy.SET_NUMERICAL_APERTURE: "Enter the objective's numerical aperture in the NA box.",
}


class NotificationLevel(StrEnum):
    """The severity of a notification. Each value is also a role in the theme's style sheet."""

    INFO = auto()
    WARNING = auto()
    ERROR = auto()


@dataclass(frozen=True)
class Notification:
    """A message for the message bar. `details`, such as a traceback, appears only in the log."""

    text: str
    level: NotificationLevel = NotificationLevel.INFO
    action: NotificationAction | None = None
    details: str = ""

    @classmethod
    def from_error(cls, error: BaseException, action: NotificationAction | None = None) -> "Notification":
        """Describe `error`. One that is not a `HoloLabError` is reported as a bug, with its traceback."""
        if isinstance(error, HoloLabError):
            return cls(format_error_for_gui(error), NotificationLevel.ERROR, action=action)
        return cls(
            f"Unexpected error ({type(error).__name__}: {error}). Stored data is intact. Try again, and if the error "
            "recurs, report it with the details in View > Log.",
            NotificationLevel.ERROR,
            action=action,
            details="".join(traceback.format_exception(error)),
        )


def create_calibration_notification(calibration: ApertureCalibration) -> Notification:
    """Report whether the twin of a new `calibration` passed its validation."""
    if calibration.twin:
        return Notification(f"Calibration {calibration.name} is good.")
    effect = "The paper's methods work without it" if calibration.in_use else "The last calibration stays in use"
    return Notification(
        f"The twin was rejected: {calibration.validation.rejection_reason} {effect}.", NotificationLevel.ERROR
    )


def format_error_for_gui(error: BaseException | None) -> str:
    """Return the message of `error`, with this app's instruction for its remedy. None gives an empty string."""
    if error is None:
        return ""
    if isinstance(error, HoloLabError) and error.remedy:
        return f"{error.message} {_REMEDY_INSTRUCTIONS[error.remedy]}"
    return str(error) or repr(error)
