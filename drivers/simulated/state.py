"""The state of one simulated bench: its time, its laser, and the intensity on its camera."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from holo_lab.core.records import Roi
from holo_lab.drivers.protocols import Clock, WallClock
from holo_lab.drivers.simulated.effects import add_backplane, add_uneven_response, resolve_effects
from holo_lab.drivers.simulated.far_field import MARGIN_PX, FarField
from holo_lab.drivers.simulated.field_stop import sample_field_stop
from holo_lab.drivers.simulated.lens_aberration import AberratedLens
from holo_lab.drivers.simulated.liquid_crystal import LiquidCrystalModel
from holo_lab.drivers.simulated.parameters import (
    SimulationOptions,
    sample_lens_parameters,
    sample_panel_parameters,
    sample_pointing_parameters,
    sample_sensor_parameters,
)

SECONDS_PER_DAY = 86_400.0
WORKING_CURRENT_PERCENT = 25.0
_FULL_SCALES_PER_S = 1e5
"""The signal rate if the whole beam, at the working current, fell on one pixel."""
_REBUILD_INTERVAL = 4096
"""The number of incremental updates after which the far field is recomputed, to bound rounding errors."""


class VirtualClock:
    """A `Clock` that advances only in `sleep`."""

    def __init__(self) -> None:
        self._now_s = 0.0

    def now(self) -> float:
        """Return the virtual time in seconds."""
        return self._now_s

    def sleep(self, seconds: float) -> None:
        """Advance the virtual time."""
        self._now_s += seconds


class SimulationState:
    """The ground truth, which tests may read. They inject faults through `transmission` and `pointing_offset_xy`."""

    def __init__(self, options: SimulationOptions, wavelength_nm: float = 1064.0, pitch_um: float = 20.0) -> None:
        self.options = options = resolve_effects(options)
        self.panel = add_backplane(sample_panel_parameters(options), options)
        self.sensor = add_uneven_response(sample_sensor_parameters(options), options)
        self.pointing = sample_pointing_parameters(options, wavelength_nm, pitch_um)
        self.field_stop = sample_field_stop(options, self.pointing.px_per_cycle)
        if self.field_stop and self.field_stop.kind == "iris":  # the camera is aligned to the iris
            offset_xy = self.pointing.px_per_cycle @ self.field_stop.centre_cycles_xy
            self.pointing = replace(self.pointing, zero_order_xy=self.field_stop.sensor_xy - offset_xy)
        self.lens = (
            AberratedLens(sample_lens_parameters(options), self.panel.illumination) if options.lens_errors else None
        )
        self.clock: Clock = VirtualClock() if options.clock == "virtual" else WallClock()
        self.transmission = 0.0 if options.blocked else 1.0
        self.pointing_offset_xy = np.zeros(2)
        self.emitting, self.current_percent = True, WORKING_CURRENT_PERCENT
        self._opened_s = self.clock.now()
        self.emission_start_s = self._opened_s - (0 if options.cold else SECONDS_PER_DAY)
        self._rng = np.random.default_rng([options.seed, 4, round(options.age_days * SECONDS_PER_DAY)])
        self._crystal = LiquidCrystalModel(self.panel)
        self._full_box = Roi.from_shape(options.panel_shape).slices
        self._field = self._crystal.compute_field(self._full_box, 0.0)
        self._full_scales_per_s = _FULL_SCALES_PER_S * (options.power_scale or 1.0)
        self._far_field: FarField | None = None
        self._update_count = 0

    def show_levels(self, levels: np.ndarray) -> None:
        """Send `levels`, of shape (rows, columns), to the SLM."""
        self._crystal.write_levels(levels, self.clock.now())

    @property
    def shift_xy(self) -> np.ndarray:
        """The pattern's displacement in sensor pixels, without jitter."""
        pointing = self.pointing
        drift = pointing.drift_xy_per_day * self._age_days + pointing.daily_swing_xy * np.sin(
            2 * np.pi * self._age_days
        )
        return drift + pointing.warm_up_xy * self._remaining_warm_up_fraction + self.pointing_offset_xy

    @property
    def relative_power(self) -> float:
        """The power on the SLM relative to the working power, without noise."""
        power_drift = 1 + 0.02 * np.sin(2 * np.pi * self._age_days / 0.7) - 0.06 * self._remaining_warm_up_fraction
        return self.emitting * self.transmission * self.current_percent / WORKING_CURRENT_PERCENT * power_drift

    def capture_frame(self, window: Roi, exposure_s: float) -> np.ndarray:
        """Return a raw frame of shape `window.shape`, and advance the clock by `exposure_s`."""
        rng, sensor, pointing = self._rng, self.sensor, self.pointing
        start_s = self.clock.now()
        # Flicker is faster than an exposure, which averages most of it away.
        flicker = self.panel.flicker * rng.uniform(-1, 1) / max(1.0, exposure_s * 120 * np.pi)
        shift_xy = self.shift_xy + pointing.jitter_px * rng.standard_normal(2)
        intensity = self._compute_intensity(window, start_s + exposure_s / 2, shift_xy, flicker)
        intensity *= 1 + pointing.power_noise * rng.standard_normal()
        mean_e = (intensity + sensor.room_light_per_s + sensor.hot_per_s[window.slices]) * (
            exposure_s * sensor.full_well_e
        )
        electrons = rng.poisson(np.minimum(mean_e, 4 * sensor.full_well_e)).astype(np.float32)
        read_noise = rng.standard_normal(window.shape, np.float32) * (sensor.read_noise_e / sensor.full_well_e)
        counts = self._convert_to_counts(electrons / sensor.full_well_e, read_noise)
        self.clock.sleep(max(0.0, start_s + exposure_s - self.clock.now()))
        return np.rint(counts).astype(np.uint8 if self.options.sensor_bits == 8 else np.uint16)

    def compute_noise_free_image(self, levels: np.ndarray, window: Roi, exposure_s: float) -> np.ndarray:
        """Display `levels`, and return the true settled image of `window` in counts above a frame without laser."""
        self.show_levels(levels)
        self.clock.sleep(1.0)
        intensity = self._compute_intensity(window, self.clock.now(), self.shift_xy, 0.0)
        background = np.full(window.shape, self.sensor.room_light_per_s * exposure_s)
        return (
            self._convert_to_counts(background + intensity * exposure_s, 0.0) - self._convert_to_counts(background, 0.0)
        ).astype(np.float32)

    def compute_power_fractions(self, window: Roi) -> np.ndarray:
        """Return each pixel's true fraction of the beam's power in `window` now, without waiting for settling.

        The camera's pixel response is not applied.
        """
        return self._compute_light(window, self.clock.now(), self.shift_xy, 0.0)

    def compute_field_transmission(self, sensor_xy: np.ndarray) -> np.ndarray:
        """Return the field stop's power transmission, of shape (...), at `sensor_xy`, of shape (..., 2)."""
        x, y = np.moveaxis(np.asarray(sensor_xy, float), -1, 0)
        if not self.field_stop:
            return np.ones(x.shape, np.float32)
        paraxial_xy = np.stack(self.lens.remove_distortion(x, y) if self.lens else (x, y), axis=-1)
        offset_xy = paraxial_xy - self.pointing.zero_order_xy - self.shift_xy
        cycles_xy = offset_xy @ np.linalg.inv(self.pointing.px_per_cycle).T
        return self.field_stop.compute_transmission(cycles_xy[..., 0], cycles_xy[..., 1])

    @property
    def _age_days(self) -> float:
        return self.options.age_days + (self.clock.now() - self._opened_s) / SECONDS_PER_DAY

    @property
    def _remaining_warm_up_fraction(self) -> float:
        return float(np.exp((self.emission_start_s - self.clock.now()) / self.pointing.warm_up_s))

    def _convert_to_counts(self, signal: np.ndarray, read_noise: np.ndarray | float) -> np.ndarray:
        sensor = self.sensor
        level = np.clip(signal**sensor.gamma + sensor.dark + read_noise, 0, sensor.ceiling)
        return level * (2**self.options.sensor_bits - 1)

    def _compute_intensity(self, window: Roi, now_s: float, shift_xy: np.ndarray, flicker: float) -> np.ndarray:
        """Return the laser's signal in full scales per second."""
        signal = self._compute_light(window, now_s, shift_xy, flicker) * self.sensor.gain_map[window.slices]
        return signal * np.float32(self._full_scales_per_s * self.relative_power)

    def _compute_light(self, window: Roi, now_s: float, shift_xy: np.ndarray, flicker: float) -> np.ndarray:
        """Return each pixel's fraction of the beam's power."""
        far_field, box = self._far_field, self._crystal.pop_changed_box(now_s)
        self._update_count += 1
        if far_field and (
            far_field.window != window
            or np.hypot(*(shift_xy - far_field.shift_xy)) > MARGIN_PX
            or self._update_count % _REBUILD_INTERVAL == 0
        ):
            far_field = None
        if box:
            field = self._crystal.compute_field(box, flicker)
            if far_field:
                far_field.add_field_change(box, field - self._field[box])
            self._field[box] = field
        far_field = far_field or FarField(self.pointing, window, shift_xy, self._field, self.lens, self.field_stop)
        self._far_field = far_field
        intensity = far_field.compute_intensity(shift_xy)
        if self.sensor.blur_px:
            intensity = ndimage.gaussian_filter(intensity, self.sensor.blur_px, mode="nearest")
        return intensity
