"""Spot arrays on the small bench, and the simulator's ground truth for them."""

import numpy as np

from benchmarks import whole_panel_truth as truth
from holo_lab import Spots
from holo_lab.core.records import Roi
from tests.support.benches import get_simulation

PITCH_PX = 18


def create_spot_array(lab, side_count=3):
    """Create a square array in the half of the sensor that is further from the zero order."""
    x, _ = lab.panel.get_context().panel.twin.field.zero_order_xy
    return Spots.square(side_count, side_count, PITCH_PX, (70.3 if x > 160 else 250.3, 75.6))


def compute_beam_fraction(lab, levels, window=None):
    """Return each sensor pixel's fraction of the beam's power, after the SLM has settled on `levels`."""
    simulation = get_simulation(lab)
    simulation.show_levels(levels)
    simulation.clock.sleep(1.0)
    return simulation.compute_power_fractions(window or Roi.from_shape(simulation.options.sensor_shape))


def compute_spot_powers(lab, levels, xy):
    return truth.integrate_lobes(get_simulation(lab), compute_beam_fraction(lab, levels), np.array(xy, float))[0]


def append_to_bench_file(lab, text):
    lab.close()
    lab.workspace.bench_file.write_text(lab.workspace.bench_file.read_text() + text)
