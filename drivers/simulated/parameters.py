"""The simulated bench's options, and the true parameters that are sampled from its seed."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import ConfigDict, Field

from holo_lab.core.settings import PositiveFloat

SideLengthPx = Annotated[int, Field(ge=32, le=8192)]
BitDepth = Annotated[int, Field(ge=8, le=16)]
FAST_REFRESH_HZ = 1000.0
_FAST_TIME_SCALE = 1 / 18


@dataclass(frozen=True)
class SimulationOptions:
    """The simulator's keys under `[slm.options]` and `[camera.options]`. The defaults follow Gladrow 2019."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    seed: Annotated[int, Field(ge=0)] = 0
    harsh: bool = False
    panel_shape: tuple[SideLengthPx, SideLengthPx] = (600, 800)
    panel_bits: BitDepth = 8
    sensor_shape: tuple[SideLengthPx, SideLengthPx] = (1024, 1280)
    sensor_bits: BitDepth = 8
    focal_length_mm: PositiveFloat = 250.0
    camera_pixel_um: PositiveFloat = 3.75
    rotation_deg: float | None = None
    lens_errors: bool = False
    """Whether the lens has distortion, and aberration that varies over its field."""
    age_days: Annotated[float, Field(ge=0)] = 0.0
    """How long the bench has drifted before it is opened."""
    cold: bool = False
    """Whether the laser's warm-up starts when the bench is opened."""
    blocked: bool = False
    clock: Literal["virtual", "real"] = "virtual"
    fast_panel: bool = False
    """Whether the SLM refreshes at `FAST_REFRESH_HZ`, with time constants near 1 ms, instead of 18 ms."""

    random_effects: bool = False
    """Whether the seed draws each of the following options that is None. Otherwise None disables the effect."""
    field_stop: Literal["none", "iris", "knife_edge", "block"] | None = None
    field_stop_deg: float | None = None
    """The direction from the zero order to the open field, from the SLM's x axis. None always draws it."""
    field_stop_size: Annotated[float, Field(gt=0, le=1)] | None = None
    """The stop's radius, or a knife edge's distance from the zero order, over the sensor's shorter side.

    None always draws it.
    """
    anisotropy: Annotated[float, Field(ge=0.2, le=5)] | None = None
    """The sensor scale of the SLM's x axis over that of its y axis."""
    shear: Annotated[float, Field(ge=-0.5, le=0.5)] | None = None
    """The tangent of the angle by which the two axes deviate from perpendicular on the sensor."""
    beam_radius: Annotated[float, Field(ge=0.1, le=10)] | None = None
    """The 1/e² intensity radius over half the SLM's shorter side."""
    backplane_waves: Annotated[float, Field(ge=0, le=10)] | None = None
    """The peak-to-valley wavefront error of the SLM's backplane."""
    exposure_step_us: Annotated[float, Field(ge=0, le=1000)] | None = None
    reports_exposure: bool | None = None
    """Whether the camera has `get_exposure`. Without `random_effects`, None is True."""
    uneven_response: bool | None = None
    """Whether the sensor has strong pixel-to-pixel gain variation, cover-glass fringes and dust."""
    power_scale: PositiveFloat | None = None
    """A factor on the laser's power."""


@dataclass(frozen=True)
class PanelParameters:
    """The SLM's illumination and the liquid crystal's response."""

    beam_centre_xy: np.ndarray
    illumination: np.ndarray
    """Complex field with aberration, fringes and ghost; its power sums to 1."""
    response_rad: np.ndarray
    stroke_map: np.ndarray
    crosstalk_xy_px: np.ndarray
    unmodulated: complex
    latency_s: float
    rise_s: float
    fall_s: float
    flicker: float


@dataclass(frozen=True)
class PointingParameters:
    """The mapping from gratings to sensor positions, and the fluctuations of position and power."""

    px_per_cycle: np.ndarray
    """(2, 2): sensor (x, y) displacement for a grating of one cycle per panel pixel along (x, y)."""
    zero_order_xy: np.ndarray
    block_radius_px: float
    drift_xy_per_day: np.ndarray
    daily_swing_xy: np.ndarray
    warm_up_xy: np.ndarray
    warm_up_s: float
    jitter_px: float
    power_noise: float


@dataclass(frozen=True)
class LensParameters:
    """Seidel coefficients about the lens's axis.

    Each applies at `radius_px` from the axis, in radians at the edge of the SLM's inscribed circle.
    """

    axis_xy: np.ndarray
    radius_px: float
    barrel: float
    keystone_xy: np.ndarray
    curvature_rad: float
    focal_tilt_xy_rad: np.ndarray
    astigmatism_rad: float
    coma_rad: float


@dataclass(frozen=True)
class SensorParameters:
    """The camera. Levels are fractions of full scale."""

    full_well_e: float
    read_noise_e: float
    dark: float
    room_light_per_s: float
    gamma: float
    ceiling: float
    blur_px: float
    gain_map: np.ndarray
    hot_per_s: np.ndarray


class ParameterSampler:
    """Uniform random values from the stream `stream_index` of `options.seed`. Streams are independent."""

    def __init__(self, options: SimulationOptions, stream_index: int) -> None:
        self.rng = np.random.default_rng([options.seed, stream_index])
        self._harsh = options.harsh

    def __call__(self, low: float, high: float) -> float:
        """Return a value between `low` and `high`."""
        return float(self.rng.uniform(low, high))

    def sample_harsh_flag(self, probability: float = 0.5) -> bool:
        """Return whether an effect of the harsh family applies. One random number is consumed in either case."""
        return self(0, 1) < probability and self._harsh

    def sample_vector(self, low: float, high: float) -> np.ndarray:
        """Return a 2-vector of any direction, with a length between `low` and `high`."""
        angle = self(0, 2 * np.pi)
        return self(low, high) * np.array([np.cos(angle), np.sin(angle)])

    def sample_wave(self, shape: tuple[int, int], low: float, high: float) -> np.ndarray:
        """Return a complex plane wave with a frequency between `low` and `high` cycles per pixel."""
        kx, ky = 2 * np.pi * self.sample_vector(low, high)
        return np.outer(np.exp(1j * (ky * np.arange(shape[0]) + self(0, 7))), np.exp(1j * kx * np.arange(shape[1])))


def sample_panel_parameters(options: SimulationOptions) -> PanelParameters:
    """Return the SLM's parameters for `options.seed`."""
    sampler, shape = ParameterSampler(options, 1), options.panel_shape
    radius = min(shape) / 2
    y, x = np.ogrid[: shape[0], : shape[1]]
    y, x = (y - (shape[0] - 1) / 2) / radius, (x - (shape[1] - 1) / 2) / radius
    centre = sampler.sample_vector(0.1, 0.35) if sampler.sample_harsh_flag() else sampler.sample_vector(0.05, 0.2)
    distance2 = (x - centre[0]) ** 2 + (y - centre[1]) ** 2
    beam_radius = sampler(0.3, 0.6) if sampler.sample_harsh_flag(0.35) else sampler(0.9, 1.3)
    amplitude = np.exp(-distance2 / (options.beam_radius or beam_radius) ** 2)
    if sampler.sample_harsh_flag(0.3):
        amplitude *= distance2 < sampler(0.35, 0.8) ** 2

    r2 = x**2 + y**2
    modes = [(2 * r2, 1.5), (x**2 - y**2, 2.0), (2 * x * y, 2.0), (3 * r2 * x, 0.5), (3 * r2 * y, 0.5)]
    modes += [(x**3 - 3 * x * y**2, 0.6), (y**3 - 3 * y * x**2, 0.6), (r2**2, 0.6)]
    wavefront = sum((sampler(-1.7, 1.7) * size * mode for mode, size in modes), np.zeros(shape))
    wavefront += sum(0.035 * sampler.sample_wave(shape, 1 / 150, 1 / 25).real for _ in range(12))
    if sampler.sample_harsh_flag():  # the camera is out of focus
        wavefront += sampler(-18, 18) * r2
    fringes, ghost = (
        sampler(0.03, 0.06) * sampler.sample_wave(shape, 1 / 90, 1 / 30),
        sampler(0.04, 0.08) * sampler.sample_wave(shape, 0.04, 0.12),
    )
    illumination = amplitude * np.exp(1j * wavefront) * (1 + fringes + ghost)

    level = np.linspace(0, 1, 2**options.panel_bits)
    curve = level ** sampler(0.85, 1.3) + sampler(-0.06, 0.06) * np.sin(2 * np.pi * level)
    stroke = (
        np.pi
        * (sampler(1.5, 3) if options.harsh else sampler(2.15, 2.6))
        * (-1 if sampler.sample_harsh_flag(0.3) else 1)
    )
    stroke_variation = 0.06 if sampler.sample_harsh_flag() else 0.01
    time_scale = _FAST_TIME_SCALE if options.fast_panel else 1.0
    return PanelParameters(
        beam_centre_xy=centre * radius + (np.array(shape[::-1]) - 1) / 2,
        illumination=(illumination / np.linalg.norm(illumination)).astype(np.complex64),
        response_rad=(stroke * curve).astype(np.float32),
        stroke_map=(1 + stroke_variation * (sampler(-1, 1) * x + sampler(-1, 1) * y + sampler(-1, 1) * r2)).astype(
            np.float32
        ),
        crosstalk_xy_px=np.array([sampler(0.4, 0.65), sampler(0.4, 0.65)]),
        unmodulated=complex(
            np.sqrt(sampler(0.05, 0.35) if options.harsh else sampler(0.01, 0.04)) * np.exp(1j * sampler(0, 7))
        ),
        latency_s=sampler(0.008, 0.017) * time_scale,
        rise_s=sampler(0.007, 0.012) * time_scale,
        fall_s=sampler(0.02, 0.032) * time_scale,
        flicker=sampler(0.01, 0.04) if sampler.sample_harsh_flag() else 0.0,
    )


def sample_pointing_parameters(options: SimulationOptions, wavelength_nm: float, pitch_um: float) -> PointingParameters:
    """Return the pointing parameters for `options.seed`. `pitch_um` is the SLM's pixel pitch."""
    sampler = ParameterSampler(options, 2)
    scale = wavelength_nm * options.focal_length_mm / (pitch_um * options.camera_pixel_um)
    sampled_deg = sampler(-8, 8)
    angle = np.radians(sampled_deg if options.rotation_deg is None else options.rotation_deg)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    size_xy = np.array(options.sensor_shape[::-1])
    zero_order = size_xy * (0.5 + sampler.sample_vector(0, 0.12))
    if sampler.sample_harsh_flag(0.3):
        direction = sampler.sample_vector(1, 1)
        zero_order = size_xy * (0.5 + direction / np.abs(direction).max() * sampler(0.52, 0.65))
    stretch = np.sqrt(options.anisotropy or 1.0)
    deformation = np.array([[stretch, (options.shear or 0.0) / stretch], [0, 1 / stretch]])
    return PointingParameters(
        px_per_cycle=scale * rotation @ deformation @ np.diag([-1 if sampler(0, 1) < 0.4 else 1, 1]),
        zero_order_xy=zero_order,
        block_radius_px=scale * sampler(0.01, 0.03) if sampler.sample_harsh_flag(0.4) else 0.0,
        drift_xy_per_day=sampler.sample_vector(1, 3),
        daily_swing_xy=sampler.sample_vector(0.1, 0.3),
        warm_up_xy=sampler.sample_vector(1, 3),
        warm_up_s=sampler(400, 700),
        jitter_px=sampler(0.1, 0.4) if sampler.sample_harsh_flag() else 0.02,
        power_noise=sampler(0.01, 0.03) if sampler.sample_harsh_flag() else 0.005,
    )


def sample_lens_parameters(options: SimulationOptions) -> LensParameters:
    """Return the lens's parameters for `options.seed`."""
    sampler, size_xy = ParameterSampler(options, 5), np.array(options.sensor_shape[::-1])

    def sample_signed_value(low: float, high: float) -> float:
        return sampler(low, high) * (1 if sampler(0, 1) < 0.5 else -1) * (1.5 if options.harsh else 1)

    return LensParameters(
        axis_xy=size_xy * (0.5 + sampler.sample_vector(0, 0.08)),
        radius_px=float(np.hypot(*size_xy) / 2),
        barrel=sample_signed_value(0.004, 0.012),
        keystone_xy=sampler.sample_vector(0.001, 0.003),
        curvature_rad=sample_signed_value(0.8, 1.6),
        focal_tilt_xy_rad=sampler.sample_vector(0.1, 0.5),
        astigmatism_rad=sample_signed_value(0.5, 1.0),
        coma_rad=sample_signed_value(0.3, 0.7),
    )


def sample_sensor_parameters(options: SimulationOptions) -> SensorParameters:
    """Return the camera's parameters for `options.seed`."""
    sampler, shape = ParameterSampler(options, 3), options.sensor_shape
    gain = 1 + 0.005 * sampler.rng.standard_normal(shape)
    if sampler.sample_harsh_flag(0.4):
        gain += sampler(0.03, 0.1) * sampler.sample_wave(shape, 1 / 50, 1 / 10).real
    hot_pixel_rate = (sampler.rng.random(shape) < 2e-4) * sampler.rng.uniform(10, 150, shape)
    has_high_bit_depth = options.sensor_bits > 8
    return SensorParameters(
        full_well_e=sampler(8000, 12000) if has_high_bit_depth else sampler(4000, 5000),
        read_noise_e=sampler(6, 8),
        dark=sampler(-0.008, 0) if sampler.sample_harsh_flag(0.3) else sampler(0.02, 0.05),
        room_light_per_s=sampler(0.5, 4) if sampler.sample_harsh_flag() else 0.0,
        gamma=sampler(0.6, 1.3) if sampler.sample_harsh_flag(0.3) else 1.0,
        ceiling=sampler(0.6, 0.95) if sampler.sample_harsh_flag(0.3) else 1.0,
        blur_px=sampler(0.5, 2) if sampler.sample_harsh_flag(0.3) else 0.0,
        gain_map=gain.astype(np.float32),
        hot_per_s=hot_pixel_rate.astype(np.float32),
    )
