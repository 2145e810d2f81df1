"""Plug-in drivers that append each call to `EVENTS`, and raise while their operation is in `FAILURES`."""

from types import SimpleNamespace

import numpy as np

from holo_lab.core.idle_pattern import create_idle_levels

EVENTS = []
FAILURES = set()
LASER_STATE = SimpleNamespace(emitting=False, current_percent=12.0)
IDLE_LEVELS = create_idle_levels((48, 64), 8)
BENCH_TOML = f"""
[slm]
driver = '{__name__}:RecordingSlm'
[camera]
driver = '{__name__}:RecordingCamera'
[laser]
driver = '{__name__}:RecordingLaser'
max_current_percent = 40
"""


def record_event(name):
    if name in FAILURES:
        raise OSError(f"injected failure of {name}")
    EVENTS.append(name)


class RecordingSlm:
    shape, bit_depth = (48, 64), 8

    def __init__(self):
        record_event("slm.open")

    def show(self, levels):
        record_event("slm.idle" if np.array_equal(levels, IDLE_LEVELS) else "slm.hologram")

    def check(self):
        if "slm.check" in FAILURES:
            FAILURES.remove("slm.check")  # like the screen driver, it reports a fault once
            raise OSError("the window was covered")

    def close(self):
        record_event("slm.close")


class RecordingCamera:
    sensor_shape, bit_depth = (32, 32), 8

    def __init__(self):
        record_event("camera.open")

    def set_roi(self, x, y, width, height):
        self._shape = height, width

    def set_exposure(self, seconds):
        record_event("camera.set_exposure")

    def grab(self):
        return np.zeros(self._shape, np.uint8)

    def close(self):
        record_event("camera.close")


class RecordingLaser:
    def status(self):
        return SimpleNamespace(**vars(LASER_STATE))

    def set_current(self, percent):
        record_event("laser.set_current")
        LASER_STATE.current_percent = percent

    def set_emission(self, on):
        record_event("laser.on" if on else "laser.off")
        LASER_STATE.emitting = on

    def close(self):
        record_event("laser.close")
