"""The camera driver `none`, for a bench that has only an SLM."""

from typing import NoReturn

from holo_lab.core.errors import InputError

NO_CAMERA_MESSAGE = 'This needs a camera, and bench.toml has driver = "none" under [camera].'


class NoCamera:
    """A camera that refuses every capture. Its sensor is a placeholder."""

    sensor_shape = (1, 1)
    bit_depth = 8

    def set_roi(self, x: int, y: int, width: int, height: int) -> None:
        """Do nothing."""

    def set_exposure(self, seconds: float) -> None:
        """Do nothing."""

    def grab(self) -> NoReturn:
        """Raise `InputError`."""
        raise InputError(NO_CAMERA_MESSAGE)

    def close(self) -> None:
        """Do nothing."""
