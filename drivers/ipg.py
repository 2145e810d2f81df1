"""An IPG fibre laser on a serial port, with the command set of the YLR series."""

import os
import re
import sys
import time
from typing import Any

import serial

from holo_lab.core.errors import DeviceError
from holo_lab.core.logs import get_device_logger, suppress_and_log
from holo_lab.core.settings import PositiveFloat
from holo_lab.drivers.options import validate_arguments
from holo_lab.drivers.protocols import LaserStatus

_logger = get_device_logger("laser")
if sys.platform == "win32":
    _PORT_ERRORS: tuple[type[Exception], ...] = (OSError,)
else:
    import termios

    _PORT_ERRORS = (OSError, termios.error)

_MAX_ATTEMPT_COUNT = 3
_NUMBER_PATTERN = r"[-+]?\d+(?:\.\d*)?"
_EMISSION_BIT, _ANALOGUE_BIT, _MODULATION_BIT, _STARTING_BIT = 2, 4, 12, 15
_HARDWARE_CONTROL_BIT, _REMOTE_KEY_BIT = 18, 21
_FLAGS = {
    0: "command buffer overload",
    1: "overheated",
    3: "high back reflection",
    _ANALOGUE_BIT: "analogue control",
    5: "pulse too long",
    6: "module disconnected",
    7: "module failed",
    8: "aiming beam on",
    9: "pulse too short",
    10: "pulsed mode or optical interlock",
    11: "power supply off",
    _MODULATION_BIT: "modulation on",
    _STARTING_BIT: "starting up",
    16: "gate mode on",
    17: "unexpected emission or high pulse energy",
    _HARDWARE_CONTROL_BIT: "hardware emission control",
    19: "power supply failure",
    _REMOTE_KEY_BIT: "key on remote",
    23: "duty cycle too high",
    24: "temperature too low",
    25: "power supply alarm",
    29: "critical error",
    30: "fibre interlock open",
    31: "average power too high",
}
"""The status bits that are faults or that affect emission. Bits 10 and 17 differ between generations."""


class CommandRefusedError(DeviceError):
    """The laser received a command, and replied with an error."""


class IpgLaser:
    """The `ipg` driver. It is not thread safe. Commands are idempotent, so one with an invalid reply is resent.

    Args:
        port: The serial port, which is opened exclusively.
        baud: The baud rate.
        timeout_s: The timeout for each reply.

    Attributes:
        min_current_percent: The lowest set point, or None if the laser does not report it.
        power_averaging_s: The window of the power reading's filter, or None if it is unknown.
    """

    @validate_arguments
    def __init__(self, port: str, baud: int = 57600, timeout_s: PositiveFloat = 0.5) -> None:
        self._timeout_s = timeout_s
        self._serial = serial.Serial(baudrate=baud, timeout=timeout_s, write_timeout=timeout_s, exclusive=True)
        self._serial.port = port
        try:
            self._send_command("RFV", ".+")  # reading the firmware version verifies the connection
            self.min_current_percent = self._read_optional_number("RNC")
            self.power_averaging_s = self._read_optional_number("RFWS") or None
        except BaseException:
            self.close()
            raise

    @staticmethod
    def device_id(options: dict[str, Any]) -> str:
        """Return the canonical name of the `port` in `options`."""
        port = str(options.get("port"))
        return port.upper().removeprefix("\\\\.\\") if sys.platform == "win32" else os.path.realpath(port)

    def status(self) -> LaserStatus:
        """Read the laser's status. Start-up counts as emission."""
        bits = self._read_status_bits()
        power = self._send_command("ROP", f"{_NUMBER_PATTERN}|Off|Low").lower()
        return LaserStatus(
            emitting=bool(bits & {_EMISSION_BIT, _STARTING_BIT}),
            current_percent=float(self._send_command("RCS", _NUMBER_PATTERN)),
            power_w=0.0 if power in ("off", "low") else float(power),
            temperature_c=float(self._send_command("RCT", _NUMBER_PATTERN)),
            flags=(
                *(_FLAGS[bit] for bit in sorted(bits) if bit in _FLAGS),
                *["power too low to read"] * (power == "low"),
            ),
            starting=_STARTING_BIT in bits,
        )

    def set_current(self, percent: float) -> None:
        """Set the diode current in percent, and verify it by reading it back."""
        self._reject_modes({_ANALOGUE_BIT})
        self._send_setting(f"SDC {percent:.1f}", f"(?:{_NUMBER_PATTERN})?")
        if abs((actual_percent := float(self._send_command("RCS", _NUMBER_PATTERN))) - percent) > 0.15:
            raise DeviceError(
                f"The laser was set to {percent:g}% current and reports {actual_percent:g}%. The requested current and "
                f"low_current_percent in bench.toml must be within the laser's range."
            )

    def set_emission(self, on: bool) -> None:
        """Switch emission. Switching on is refused while an input of the laser controls power or emission."""
        if on:
            self._reject_modes({_ANALOGUE_BIT, _MODULATION_BIT, _HARDWARE_CONTROL_BIT})
        self._send_setting("EMON" if on else "EMOFF", ".*")

    def close(self) -> None:
        """Close the serial port without changing emission."""
        with suppress_and_log(_logger, "closing the serial port", *_PORT_ERRORS):
            self._serial.close()

    def _read_optional_number(self, command: str) -> float | None:
        with suppress_and_log(_logger, f"reading {command}", DeviceError):  # not every firmware has the command
            return float(self._send_command(command, _NUMBER_PATTERN))
        return None

    def _send_setting(self, command: str, value_pattern: str) -> None:
        """Send `command`. If it is refused, name the cause that the reply or the status shows."""
        try:
            self._send_command(command, value_pattern)
        except CommandRefusedError as error:
            bits = self._read_status_bits()
            if "keyswitch" in error.message.lower() or (_REMOTE_KEY_BIT in bits and command.startswith("EM")):
                remedy = "Its key is on REM, which forbids that command. Turn the key to ON, or to OFF to end emission."
            elif flags := [_FLAGS[bit] for bit in sorted(bits) if bit in _FLAGS]:
                remedy = f"It reports: {', '.join(flags)}."
            else:
                remedy = "Check its key, its interlock and its display."
            raise CommandRefusedError(f"{error.message} {remedy}") from error

    def _read_status_bits(self) -> set[int]:
        word = int(self._send_command("STA", r"\d+"))
        return {bit for bit in range(32) if word >> bit & 1}

    def _reject_modes(self, modes: set[int]) -> None:
        for bit in self._read_status_bits() & modes:
            raise DeviceError(
                f'The laser reports "{_FLAGS[bit]}", so holo-lab cannot keep its power under a limit. Disable that '
                f"mode at the laser, or remove [laser] from bench.toml and operate it manually."
            )

    def _send_command(self, command: str, value_pattern: str) -> str:
        name = command.split()[0]
        reply_pattern = re.compile(rf"{name}(?::\s*|$)({value_pattern})", re.IGNORECASE)
        error_message = ""
        for attempt in range(1, _MAX_ATTEMPT_COUNT + 1):
            try:
                if not self._serial.is_open:
                    self._serial.open()
                self._serial.reset_input_buffer()
                self._serial.write(f"{command}\r".encode("ascii"))
                error_message = f"did not reply to {name} within {self._timeout_s:g} s"
                deadline = time.monotonic() + self._timeout_s
                while time.monotonic() < deadline and (line := self._serial.read_until(b"\r", 256)):
                    reply = line.decode("ascii", "replace").strip()
                    # A truncated reply can parse as a different number.
                    if line.endswith(b"\r") and (match := reply_pattern.fullmatch(reply)):
                        return match[1]
                    if reply.startswith(("ERR", "BCMD")):
                        raise CommandRefusedError(f"The laser refused {command} ({reply!a}).")
                    error_message = f"answered {name} with {reply[:40]!a}"
            except _PORT_ERRORS as error:
                error_message = f"cannot be reached ({error})"
                self.close()
            _logger.warning("Attempt %d of %d failed: the laser %s.", attempt, _MAX_ATTEMPT_COUNT, error_message)
        raise DeviceError(
            f"The laser on {self._serial.port} {error_message}. Check its power and cable, that no other program has "
            f"the "
            "port, and `port` and `baud` under [laser.options] in bench.toml."
        )
