"""The simulated SLM, camera and laser: implementations of the driver protocols on one `SimulationState`."""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np
from pydantic import TypeAdapter, ValidationError

from holo_lab.core.errors import InputError
from holo_lab.core.records import Roi
from holo_lab.core.settings import BenchSettings
from holo_lab.drivers.protocols import LaserStatus, Slm
from holo_lab.drivers.simulated.effects import quantize_exposure
from holo_lab.drivers.simulated.parameters import FAST_REFRESH_HZ, SimulationOptions
from holo_lab.drivers.simulated.state import WORKING_CURRENT_PERCENT, SimulationState


class SimulatedSlm:
    """The simulated SLM. A real SLM `mirror` displays the same levels, so it can be tested without a camera."""

    def __init__(self, simulation: SimulationState, mirror: Slm | None = None) -> None:
        self.simulation, self.clock, self._mirror = simulation, simulation.clock, mirror
        self.shape, self.bit_depth = simulation.options.panel_shape, simulation.options.panel_bits
        self.refresh_hz = FAST_REFRESH_HZ if simulation.options.fast_panel else getattr(mirror, "refresh_hz", None)
        self._sequence: list[np.ndarray] = []
        self._sequence_position = 0

    def show(self, levels: np.ndarray) -> None:
        """Display `levels`, of shape (rows, columns), and discard an uploaded sequence."""
        self._sequence = []
        self._display_levels(levels)

    def upload_sequence(self, holograms: Sequence[np.ndarray]) -> None:
        """Store `holograms`, of which each call of `send_trigger` displays the next."""
        self._sequence, self._sequence_position = [levels.copy() for levels in holograms], 0

    def get_sequence_position(self) -> int:
        """Return the number of uploaded holograms that have been displayed."""
        return self._sequence_position

    def send_trigger(self) -> None:
        """Simulate a pulse on the trigger input."""
        if self._sequence_position < len(self._sequence):
            self._display_levels(self._sequence[self._sequence_position])
            self._sequence_position += 1

    def _display_levels(self, levels: np.ndarray) -> None:
        if self._mirror:
            self._mirror.show(levels)
        self.simulation.show_levels(levels)

    def check(self) -> None:
        """Run the optional `check` of `mirror`."""
        if check := getattr(self._mirror, "check", None):
            check()

    def close(self) -> None:
        """Close `mirror`."""
        if self._mirror:
            self._mirror.close()


class SimulatedCamera:
    """The simulated camera. It has `get_exposure` unless the option `reports_exposure` is False."""

    exposure_range_s = (1e-5, 2.0)

    def __init__(self, simulation: SimulationState) -> None:
        self.simulation = simulation
        self.sensor_shape, self.bit_depth = simulation.options.sensor_shape, simulation.options.sensor_bits
        self._window, self._exposure_s = Roi.from_shape(self.sensor_shape), 0.01
        if simulation.options.reports_exposure is not False:
            self.get_exposure = lambda: self._exposure_s

    def set_roi(self, x: int, y: int, width: int, height: int) -> None:
        """Select the sensor region in pixels."""
        window = Roi(x, y, width, height)
        if not window.is_within(self.sensor_shape):
            raise ValueError(f"{window} does not lie on the sensor")
        self._window = window

    def set_exposure(self, seconds: float) -> None:
        """Set the exposure time, clipped to `exposure_range_s` and quantized to the option `exposure_step_us`."""
        self._exposure_s = quantize_exposure(float(np.clip(seconds, *self.exposure_range_s)), self.simulation.options)

    def grab(self) -> np.ndarray:
        """Return a raw frame of shape (height, width)."""
        return self.simulation.capture_frame(self._window, self._exposure_s)

    def close(self) -> None:
        """There is nothing to release."""


class SimulatedLaser:
    """The simulated laser. It is initially emitting, like a laser that was switched on manually."""

    power_averaging_s = 0.0

    def __init__(self, simulation: SimulationState) -> None:
        self.simulation = simulation

    def status(self) -> LaserStatus:
        """Return the status. The power is 1 W at `WORKING_CURRENT_PERCENT`."""
        simulation = self.simulation
        power_w = simulation.emitting * simulation.current_percent / WORKING_CURRENT_PERCENT
        return LaserStatus(
            emitting=simulation.emitting,
            current_percent=simulation.current_percent,
            power_w=power_w,
            temperature_c=25.0,
        )

    def set_current(self, percent: float) -> None:
        """Set the current in percent."""
        self.simulation.current_percent = percent

    def set_emission(self, on: bool) -> None:
        """Switch emission. Switching on restarts the warm-up."""
        if on and not self.simulation.emitting:
            self.simulation.emission_start_s = self.simulation.clock.now()
        self.simulation.emitting = on

    def close(self) -> None:
        """There is nothing to release."""


def create_simulated_devices(
    settings: BenchSettings, mirror: Slm | None = None
) -> tuple[SimulatedSlm, SimulatedCamera]:
    """Return the SLM and the camera of a new simulation, with options from both sections of `settings`.

    A real SLM `mirror` determines the panel's shape and bit depth.
    """
    slm_options = {"panel_shape": mirror.shape, "panel_bits": mirror.bit_depth} if mirror else settings.slm.options
    try:
        options = TypeAdapter(SimulationOptions).validate_python(settings.camera.options | slm_options)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputError(
            f'bench.toml: the simulated bench cannot take "{first_error["loc"][0]}" as given ({first_error["msg"]}). '
            f"Its options are {', '.join(option.name for option in fields(SimulationOptions))}."
        ) from error
    simulation = SimulationState(options, settings.wavelength_nm, settings.slm.pixel_pitch_um or 20.0)
    return SimulatedSlm(simulation, mirror), SimulatedCamera(simulation)
