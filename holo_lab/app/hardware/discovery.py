"""Lists the attached devices. No camera is opened, and nothing is sent to any serial port."""

from dataclasses import dataclass

from serial.tools import list_ports

from holo_lab.drivers.genicam.producers import CameraInfo, find_producers, list_cameras
from holo_lab.drivers.screen.screens import ScreenInfo, list_screens


@dataclass(frozen=True)
class SerialPort:
    """A serial port and the operating system's description of it."""

    port: str
    description: str

    def __str__(self) -> str:
        return f'"{self.port}" {self.description}'.strip()


@dataclass(frozen=True)
class DeviceInventory:
    """The attached devices.

    A screen's `name`, a camera's `serial` and a `port` are options of the drivers "screen", "genicam" and "ipg".
    """

    screens: tuple[ScreenInfo, ...]
    producers: tuple[str, ...]
    cameras: tuple[CameraInfo, ...]
    serial_ports: tuple[SerialPort, ...]

    def __str__(self) -> str:
        groups = [
            ("Screens", self.screens, "there is no desktop here"),
            ("GenTL producers", self.producers, "install the camera manufacturer's software"),
            (
                "GenICam cameras",
                self.cameras,
                "check the cable, and close the manufacturer's viewer" * bool(self.producers),
            ),
            ("Serial ports (not probed)", self.serial_ports, ""),
        ]
        lines = []
        for title, items, remedy in groups:
            lines += [f"{title}:", *(f"  {item}" for item in items or [f"none: {remedy}" if remedy else "none"])]
        return "\n".join(lines)


def list_devices(producer: str | None = None) -> DeviceInventory:
    """Return the attached devices, in 1-2 s. `producer`, a .cti file or directory, replaces GENICAM_GENTL64_PATH."""
    return DeviceInventory(
        screens=tuple(list_screens()),
        producers=tuple(map(str, find_producers(producer))),
        cameras=tuple(list_cameras(producer)),
        serial_ports=tuple(
            SerialPort(port.device, "" if port.description == "n/a" else port.description)
            for port in sorted(list_ports.comports())
        ),
    )
