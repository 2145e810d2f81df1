from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from holo_lab.core.records import Roi
from holo_lab.drivers.simulated.liquid_crystal import LiquidCrystalModel
from holo_lab.drivers.simulated.parameters import SimulationOptions, sample_panel_parameters
from holo_lab.drivers.simulated.state import SECONDS_PER_DAY, SimulationState
from holo_lab.models.numerics.metrics import compute_nrmse

EXPOSURE_S = 1e-3


def create_small_simulation(**options):
    return SimulationState(
        SimulationOptions(panel_shape=(192, 256), sensor_shape=(256, 320), focal_length_mm=48, **options)
    )


def create_grating(simulation, cycles_xy):
    y, x = np.indices(simulation.options.panel_shape)
    phase_rad = (cycles_xy[0] * x + cycles_xy[1] * y) % 1 * 2 * np.pi
    return np.searchsorted(simulation.panel.response_rad, phase_rad).astype(np.uint8)


def get_spot_window(simulation, cycles_xy):
    spot_xy = simulation.pointing.zero_order_xy + simulation.pointing.px_per_cycle @ cycles_xy
    return Roi.from_centre(spot_xy, 48, simulation.options.sensor_shape)


def compute_centroid(image):
    return np.array(ndimage.center_of_mass(np.maximum(image - 0.1 * image.max(), 0))[::-1])


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_grating_displacement_follows_the_lens_equation(seed):
    simulation, first, step = create_small_simulation(seed=seed), np.array([0.06, 0.05]), np.array([0.012, 0])
    window = get_spot_window(simulation, first)
    before, after = (
        compute_centroid(simulation.compute_noise_free_image(create_grating(simulation, k), window, 1e-6))
        for k in (first, first + step)
    )
    assert np.hypot(*(after - before)) == pytest.approx(1.064 * 48e3 * 0.012 / 20 / 3.75, abs=0.15)


def test_unsettled_frame_differs_from_the_settled_image():
    simulation, cycles = create_small_simulation(), np.array([0.06, 0.05])
    window = get_spot_window(simulation, cycles)
    settled = simulation.compute_noise_free_image(create_grating(simulation, cycles), window, EXPOSURE_S)
    errors = []
    for wait_s in (0.015, 0.2):
        simulation.compute_noise_free_image(create_grating(simulation, -cycles), window, EXPOSURE_S)
        simulation.show_levels(create_grating(simulation, cycles))
        simulation.clock.sleep(wait_s)
        errors.append(
            compute_nrmse(simulation.capture_frame(window, EXPOSURE_S) - simulation.sensor.dark * 255, settled)
        )
    assert errors[0] > 0.4 > 0.15 > errors[1]


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_pattern_drifts_one_to_three_pixels_a_day(seed):
    simulation, cycles = create_small_simulation(seed=seed), np.array([0.06, 0.05])
    window, levels = get_spot_window(simulation, cycles), create_grating(simulation, cycles)
    before = compute_centroid(simulation.compute_noise_free_image(levels, window, 1e-6))
    simulation.clock.sleep(SECONDS_PER_DAY)
    assert (
        0.95 < np.hypot(*(compute_centroid(simulation.compute_noise_free_image(levels, window, 1e-6)) - before)) < 3.05
    )


def test_seed_determines_frames_with_offset_and_hot_pixels():
    sensor = Roi.from_shape((256, 320))
    first, repeated, other = (create_small_simulation(seed=seed).capture_frame(sensor, 0.01) for seed in (4, 4, 5))
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)
    assert first.max() == 255
    dark = create_small_simulation(seed=4, blocked=True).capture_frame(sensor, 0.01)
    assert 4 < np.median(dark) < 14
    assert 3 < np.count_nonzero(dark > np.median(dark) + 15) < 50


def test_latency_delays_each_hologram_without_freezing_the_liquid_crystal():
    panel = sample_panel_parameters(SimulationOptions(panel_shape=(32, 32)))
    assert panel.latency_s > 0.004
    fields = []
    for latency_s in (panel.latency_s, 0.0):
        crystal = LiquidCrystalModel(replace(panel, latency_s=latency_s))
        for index, levels in enumerate(np.random.default_rng(0).integers(0, 256, (6, 32, 32), np.uint8)):
            crystal.write_levels(levels, 0.004 * index)
        crystal.pop_changed_box(0.023 + latency_s)
        fields.append(crystal.compute_field((slice(0, 32), slice(0, 32)), 0.0))
    np.testing.assert_allclose(*fields, atol=1e-4)
