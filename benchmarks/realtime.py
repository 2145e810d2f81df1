"""The acquisition rate on a bench with real delays, relative to the maximum that those delays allow.

All of `Lab.acquire` is timed: finding the reference spot, the drift references and storage. The simulator runs in the
same thread, and its time is included. With "screen", every hologram is also sent to the real SLM window on a two-screen
X server, and is read back.
"""

import argparse
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from holo_lab import Lab
from tests.support import xserver

SETTLE_S, EXPOSURE_S, TARGET_RATE_FRACTION = 0.1, 0.01, 0.95
# A finer panel behind a shorter lens gives the same picture.
PANELS = {(800, 600): (20, 250), (1920, 1200): (8, 100)}
BENCH_TEMPLATE = """
[slm]
driver = "{driver}"
pixel_pitch_um = {pitch_um}
settle_ms = {settle_ms}
[camera]
driver = "simulated"
[camera.options]
panel_shape = [{size[1]}, {size[0]}]
focal_length_mm = {focal_mm}
clock = "{clock}"
"""


def open_lab(directory: Path, driver: str, size: tuple[int, int], clock: str, transmission: float) -> Lab:
    """Write a bench file for an SLM of `size` (width, height), and open it with the beam scaled by `transmission`."""
    pitch_um, focal_mm = PANELS[size]
    text = BENCH_TEMPLATE.format(
        driver=driver, size=size, pitch_um=pitch_um, focal_mm=focal_mm, settle_ms=SETTLE_S * 1e3, clock=clock
    )
    (directory / "bench.toml").write_text(text)
    lab = Lab(directory)
    lab.session.bench.camera.simulation.transmission = transmission
    return lab


def measure_acquisition_rate(driver: str, size: tuple[int, int], pattern_count: int) -> str:
    """Acquire `patterns` patterns in real time, and return a line that reports the rate."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if driver == "screen":
            stack.enter_context(
                patch.dict(os.environ, stack.enter_context(xserver.start_xserver(slm_size=size)).env, True)
            )
        # Calibration picks the exposure, so the beam is dimmed or brightened until it picks about 10 ms.
        with open_lab(directory, driver, size, "virtual", 1.0) as lab:
            transmission = lab.calibrate(whole_panel=False).geometry.readout.exposure_s / EXPOSURE_S
        with open_lab(directory, driver, size, "virtual", transmission) as lab:
            exposure_s = lab.calibrate(whole_panel=False).geometry.readout.exposure_s
        with open_lab(directory, driver, size, "real", transmission) as lab:
            start_s = time.perf_counter()
            result = lab.acquire("timed", pattern_count)
            seconds = time.perf_counter() - start_s
    allowed_s = SETTLE_S + exposure_s
    rate_fraction = result.pairs * allowed_s / seconds
    return (
        f"{size[0]}x{size[1]} {driver}: {result.pairs / seconds:.2f} pairs/s, {rate_fraction:.1%} of the allowed "
        f"rate "
        f"({'met' if rate_fraction >= TARGET_RATE_FRACTION else 'MISSED'}). Exposure {exposure_s * 1e3:.1f} ms, "
        f"{result.frames - result.pairs} other frames, "
        f"{(seconds / result.frames - allowed_s) * 1e3:.1f} ms lost a frame."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patterns", type=int, default=192)
    parser.add_argument("--drivers", nargs="+", default=["simulated", *["screen"] * xserver.is_xserver_available()])
    args = parser.parse_args()
    for driver in args.drivers:
        for size in PANELS:
            print(measure_acquisition_rate(driver, size, args.patterns), flush=True)


if __name__ == "__main__":
    main()
