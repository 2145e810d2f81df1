"""The errors that users see. A message states what happened, to which device or file, and what to try.

Code that reacts to an error tests its class, `code` or `remedy`, never its message.
"""

from enum import Enum, StrEnum, auto
from typing import ClassVar


class ErrorCode(StrEnum):
    """The stable identifier of an error's category."""

    UNSPECIFIED = auto()
    INVALID_INPUT = auto()
    DEVICE_FAILURE = auto()
    OPTICAL_SIGNAL = auto()
    BEAM_BLOCKED = auto()
    STORAGE_FAILURE = auto()
    CANCELLED = auto()


class Remedy(Enum):
    """An action whose instructions depend on the front end. Each value is the instruction for the command line."""

    CALIBRATE = "Run `holo-lab calibrate`."
    CALIBRATE_WHOLE_PANEL = "Run `holo-lab calibrate --whole-panel`."
    LIST_CALIBRATIONS = "`holo-lab calibrations` lists them."
    RUN_DOCTOR = "Run `holo-lab doctor`."
    LIST_DEVICES = "`holo-lab devices` lists them."
    ENABLE_LASER = "Turn it on first, with --laser-on."
    SET_SAMPLE_SCALE = "Set um_per_px under [sample] in bench.toml."
    PROPOSE_HOLOGRAM = "To compute a hologram for a target image, use `holo-lab propose`."
    ACQUIRE_DATASET = "Acquire one with `holo-lab acquire NAME --patterns N`."
    RESUME_JOB = "Then run the same command again to resume."
    PREHEAT_AND_RESUME = "Run the same command again with --preheat to resume."
    TRAIN_MODEL = "Train one with `holo-lab train`."
    ACQUIRE_SCAN = "Acquire one with `holo-lab fp acquire`."
    TRAIN_PTYCHOGRAPHY_NETWORK = "Train one with `holo-lab fp train`."
    SET_GEOMETRY_FILE = "Name a geometry file with --geometry."
    SET_NUMERICAL_APERTURE = "Give the objective's numerical aperture with --na."


class HoloLabError(Exception):
    """The base class of every error that a user can act on.

    Attributes:
        code: The error's category.
        message: The description, without the instruction of `remedy`. `str(error)` has both.
        remedy: The recommended action, if its instructions depend on the front end.
    """

    code: ClassVar[ErrorCode] = ErrorCode.UNSPECIFIED

    def __init__(self, message: str, remedy: Remedy | None = None) -> None:
        super().__init__(message, remedy)
        self.message, self.remedy = message, remedy

    def __str__(self) -> str:
        return f"{self.message} {self.remedy.value}" if self.remedy else self.message


class InputError(HoloLabError):
    """A file, a setting or an argument is invalid."""

    code = ErrorCode.INVALID_INPUT


class DeviceError(HoloLabError):
    """A device cannot be opened, or does not execute a command."""

    code = ErrorCode.DEVICE_FAILURE


class OpticalSignalError(HoloLabError):
    """The devices work, but the signal on the camera is absent, saturated or displaced."""

    code = ErrorCode.OPTICAL_SIGNAL


class BeamBlockedError(OpticalSignalError):
    """The camera receives no signal."""

    code = ErrorCode.BEAM_BLOCKED


class StorageError(HoloLabError):
    """Stored data cannot be read or written."""

    code = ErrorCode.STORAGE_FAILURE


class JobCancelledError(HoloLabError):
    """The user cancelled the job."""

    code = ErrorCode.CANCELLED
