"""Optional effects of laboratory benches, and the family that combines them at random.

Each effect has its own random stream, so enabling one changes no other parameter of a seed.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from holo_lab.drivers.simulated.parameters import PanelParameters, ParameterSampler, SensorParameters, SimulationOptions

_DUST_GRAINS_PER_PX = 1e-4


def resolve_effects(options: SimulationOptions) -> SimulationOptions:
    """Return `options` with each unset effect drawn from the seed, if `options.random_effects` is set."""
    if not options.random_effects:
        return options
    sampler = ParameterSampler(options, 6)

    def select_value(probability: float, value: Any, default: Any = None) -> Any:
        return value if sampler(0, 1) < probability else default

    drawn = {
        "field_stop": str(sampler.rng.choice(["none", "iris", "knife_edge", "block"], p=[0.25, 0.35, 0.2, 0.2])),
        "anisotropy": select_value(0.4, 4.8 ** sampler(-1, 1)),  # shear takes the ratio of scales to 5
        "shear": select_value(0.3, sampler(-0.2, 0.2)),
        "beam_radius": select_value(0.3, sampler(0.3, 0.6)),
        "backplane_waves": select_value(0.6, sampler(2, 4)),
        "exposure_step_us": select_value(0.5, sampler(10, 40)),
        "reports_exposure": select_value(0.5, True, False),
        "uneven_response": select_value(0.5, True, False),
        "power_scale": select_value(0.5, 3 ** sampler(-1, 1)),
    }
    return replace(options, **{name: value for name, value in drawn.items() if getattr(options, name) is None})


def sample_backplane(options: SimulationOptions) -> np.ndarray:
    """Return the backplane's wavefront in radians, of shape `options.panel_shape`, without piston or tilt.

    It is the sum of a bow, polishing waviness with a power-law spectrum, dimples from the mount and curled edges.
    """
    sampler, shape = ParameterSampler(options, 8), options.panel_shape
    y, x = np.ix_(np.linspace(-1, 1, shape[0]), np.linspace(-1, 1, shape[1]))
    height = sampler(0.3, 1) * x**2 + sampler(0.3, 1) * y**2 + sampler(-0.3, 0.3) * x * y
    for cycle_count in np.geomspace(0.8, 6, 16):
        frequency = cycle_count / max(shape)
        height += 0.12 * sampler(0.3, 1) / cycle_count**2 * sampler.sample_wave(shape, frequency, frequency).real
    for _ in range(4):
        (centre_x, centre_y), width = sampler.sample_vector(0.5, 1.2), sampler(0.2, 0.4)
        height += sampler(-0.25, 0.25) * np.exp(-((x - centre_x) ** 2 + (y - centre_y) ** 2) / width**2)
    for coordinate in (x, -x, y, -y):
        height += sampler(0, 0.2) * np.exp((coordinate - 1) / sampler(0.08, 0.2))
    height -= height.mean() + sum(axis * np.mean(height * axis) / np.mean(axis**2) for axis in (x, y))
    return height * (np.sign(sampler(-1, 1)) * 2 * np.pi * (options.backplane_waves or 0.0) / np.ptp(height))


def add_backplane(panel: PanelParameters, options: SimulationOptions) -> PanelParameters:
    """Return `panel` with the wavefront error of `options.backplane_waves`."""
    if not options.backplane_waves:
        return panel
    return replace(panel, illumination=panel.illumination * np.exp(1j * sample_backplane(options)).astype(np.complex64))


def add_uneven_response(sensor: SensorParameters, options: SimulationOptions) -> SensorParameters:
    """Return `sensor` with pixel-to-pixel gain variation, curved fringes and dust, if `options.uneven_response`."""
    if not options.uneven_response:
        return sensor
    sampler, shape = ParameterSampler(options, 9), options.sensor_shape
    gain = 1 + sampler(0.008, 0.02) * sampler.rng.standard_normal(shape)
    for period_px in (sampler(12, 40), sampler(40, 150)):  # the cover glass and a filter
        bend_rad = sampler(1, 4) * sampler.sample_wave(shape, 0.02 / period_px, 0.08 / period_px).real
        fringes = sampler.sample_wave(shape, 1 / period_px, 1 / period_px) * np.exp(1j * bend_rad)
        gain *= 1 + sampler(0.015, 0.04) * fringes.real
    for _ in range(sampler.rng.poisson(_DUST_GRAINS_PER_PX * gain.size)):
        row, column, radius_px = sampler(0, shape[0]), sampler(0, shape[1]), sampler(2, 10)
        box = tuple(slice(max(int(centre - 3 * radius_px), 0), int(centre + 3 * radius_px)) for centre in (row, column))
        y, x = np.ix_(np.arange(shape[0])[box[0]], np.arange(shape[1])[box[1]])
        distance2 = ((y - row) ** 2 + (x - column) ** 2) / radius_px**2
        gain[box] *= 1 - sampler(0.05, 0.35) * np.exp(-distance2) * np.cos(distance2)  # a shadow with a bright ring
    return replace(sensor, gain_map=(sensor.gain_map * gain).astype(np.float32))


def quantize_exposure(exposure_s: float, options: SimulationOptions) -> float:
    """Return the exposure that the camera applies: at least one step, rounded down, to nearest or up by the seed."""
    if not options.exposure_step_us:
        return exposure_s
    step_s, rounding_offset = options.exposure_step_us * 1e-6, (1e-6, 0.5, 1 - 1e-6)[options.seed % 3]
    return step_s * max(1, math.floor(exposure_s / step_s + rounding_offset))
