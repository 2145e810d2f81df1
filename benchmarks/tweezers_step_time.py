"""Print the CPU seconds of one step of a move, as JSON. It uses only names that every release has.

Arguments: the panel's width and height, and the trap count. The twin is the nominal one, and the SLM does nothing.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from holo_lab import Lab, Spots

BENCH_TEMPLATE = """
[slm]
driver = "simulated"
pixel_pitch_um = 10
settle_ms = 100
[camera]
driver = "simulated"
[camera.options]
panel_shape = [{height}, {width}]
sensor_shape = [64, 64]
[sample]
focal_length_mm = 100
"""
PITCH_LOBES = 3.5
"""About 4.5 waists."""


@contextmanager
def open_array(width: int, height: int, trap_count: int) -> Iterator[tuple[Lab, Spots, float]]:
    """Yield a lab with a square array on its panel, the array, and its pitch."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "bench.toml").write_text(BENCH_TEMPLATE.format(width=width, height=height))
        with Lab(directory) as lab:
            lab.session.bench.slm.show = lambda levels: None
            getattr(lab.panel, "prepare_renderer", lambda: None)()
            pitch_um, side_count = PITCH_LOBES * 1064 * 100 / 10 / height, int(np.ceil(np.sqrt(trap_count)))
            spots = Spots.square(side_count, side_count, pitch_um, (1600, 900))[np.arange(trap_count)]
            lab.spots(spots, measure=False)
            yield lab, spots, pitch_um


def measure_step_time(width: int, height: int, trap_count: int, crosstalk: float = 0.0) -> float:
    """Return the CPU time between the holograms of a live move in which every trap takes its own direction.

    It is the least of three moves' medians, because other processes' use of the caches adds to it. `crosstalk` is the
    coupling between neighbouring pixels, which a calibrated twin has and the nominal one lacks.
    """
    with open_array(width, height, trap_count) as (lab, spots, pitch_um):
        if crosstalk:
            lab.panel.get_context().panel.twin.crosstalk[:, 0] = crosstalk
        times_s = []
        lab.session.bench.slm.show = lambda levels: times_s.append(time.process_time())
        shift_xy = np.random.default_rng(0).uniform(-0.15, 0.15, (trap_count, 2)) * pitch_um
        for sign in (1, 0, -1):
            lab.panel.move(Spots.at(spots.xy + sign * shift_xy), steps=14, live=True)
        return float(np.median(np.diff(np.reshape(times_s, (3, -1))), axis=1).min())


if __name__ == "__main__":
    print(json.dumps(measure_step_time(*map(int, sys.argv[1:]))))
