"""An IPG laser on a pseudo-terminal, with injectable protocol faults and disconnection."""

import os
import select
import threading
import time

import pytest


class FakeIpg:
    """Emits 0.1 W for each percent of current above 8%. `port` is a symbolic link, so that it can be reconnected."""

    def __init__(self, port):
        self.port = port
        self.current, self.emitting, self.bits = 20.0, False, set()
        self.start_up_polls = 2
        self.optional_replies = {}
        """The replies to "RNC" and "RFWS". A missing one is an unknown command."""
        self._remaining_start_polls = 0
        self.faults = {}
        """For each command, the faults of its next uses: "refuse", "ignore", "stall", "garble" or "cut"."""
        self.received_commands, self.peak_w = [], 0.0
        self.connect_port()

    @property
    def power_w(self):
        return self.emitting * (not self._remaining_start_polls) * max(self.current - 8, 0) / 10

    def connect_port(self):
        import tty

        self._master_fd, self._slave_fd = os.openpty()
        tty.setraw(self._slave_fd)
        self.port.symlink_to(os.ttyname(self._slave_fd))
        self._is_connected = True
        self._thread = threading.Thread(target=self._serve_commands, daemon=True)
        self._thread.start()

    def disconnect_port(self):
        if self._is_connected:
            self._is_connected = False
            self._thread.join()
            self.port.unlink()
            os.close(self._master_fd)
            os.close(self._slave_fd)

    def format_section(self, limits="max_power_w = 3"):
        return f"[laser]\ndriver = 'ipg'\n{limits}\n[laser.options]\nport = '{self.port}'\n"

    def _serve_commands(self):
        pending = b""
        while self._is_connected:
            if select.select([self._master_fd], [], [], 0.01)[0]:
                *lines, pending = (pending + os.read(self._master_fd, 256)).split(b"\r")
                for line in lines:
                    os.write(self._master_fd, self._create_reply(*line.decode().split()))

    def _create_reply(self, name, value=None):
        self.received_commands.append(name)
        fault = self.faults[name].pop(0) if self.faults.get(name) else None
        if fault == "refuse" or (21 in self.bits and name in ("EMON", "EMOFF")):
            return b"ERR: Keyswitch in remote\r"
        if name == "EMON" and 30 in self.bits:
            return b"ERR: Failed\r"
        if name == "SDC" and float(value) < self.optional_replies.get("RNC", 0):
            return b"ERR: Out of range\r"
        if name in ("RNC", "RFWS"):
            return f"{name}: {self.optional_replies[name]}\r".encode() if name in self.optional_replies else b"BCMD\r"
        answer = None if fault == "ignore" else self._execute_command(name, value)
        self.peak_w = max(self.peak_w, self.power_w)
        reply = (name if answer is None else f"{name}: {answer}").encode() + b"\r"
        return {"stall": b"", "garble": b"\xfe\x00" + reply[1:], "cut": reply[:-4]}.get(fault, reply)

    def _execute_command(self, name, value):
        match name:
            case "SDC":
                self.current = float(value)
                return value
            case "EMON" | "EMOFF":
                self._remaining_start_polls = self.start_up_polls * (name == "EMON" and not self.emitting)
                self.emitting = name == "EMON"
            case "STA":
                bits = self.bits | ({15} if self._remaining_start_polls else {2} if self.emitting else set())
                self._remaining_start_polls = max(self._remaining_start_polls - 1, 0)
                return sum(1 << bit for bit in bits)
            case "ROP":
                return "Off" if not self.emitting else "Low" if self.power_w < 0.1 else f"{self.power_w:.2f}"
            case _:
                return {"RCS": f"{self.current:.1f}", "RCT": "27.4", "RFV": "3.1.4"}[name]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
        time.sleep(0.01)


@pytest.fixture
def ipg(tmp_path):
    if not hasattr(os, "openpty"):
        pytest.skip("needs pseudo-terminals")
    device = FakeIpg(tmp_path / "laser-port")
    yield device
    device.disconnect_port()
