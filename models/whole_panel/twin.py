"""The whole-panel twin: the beam on every SLM pixel, the liquid crystal, and the lens over the field of view."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.polynomial import legendre

from holo_lab.core.records import Roi
from holo_lab.core.storage import Array, stored_record
from holo_lab.models.devices.usable_field import UsableField
from holo_lab.models.whole_panel.lattice import compute_pixel_positions

FIELD_DEGREE = 5
FIELD_TERM_COUNT = (FIELD_DEGREE + 1) ** 2
MONOMIAL_COUNT = 5
"""A phase polynomial has coefficients [i, j] of yⁱ xʲ, with x and y in radii of the SLM's inscribed circle."""
NYQUIST_CYCLES = 0.5
_BATCH_SIZE = 8192
_MONOMIAL_TO_LEGENDRE = np.array(
    [np.pad(legendre.leg2poly([0] * n + [1]), (0, FIELD_DEGREE - n)) for n in range(FIELD_DEGREE + 1)]
).T


@stored_record()
@dataclass(frozen=True)
class FieldOfViewModel:
    """The optical properties that depend on sensor position. Terms are those of `evaluate_basis`."""

    origin_xy: Array
    """The reference position, in sensor pixels."""
    carrier_xy: Array
    """The grating, in cycles per SLM pixel, that steers light to `origin_xy`."""
    px_per_cycle: Array
    """(2, 2): the linear map from spatial frequency to sensor position."""
    extent: Roi
    """The part of the sensor that the SLM can address, within the bounding box of `usable_field`."""
    distortion: Array
    """(terms, 2): the offset in sensor pixels that compensates the lens's distortion."""
    log_efficiency: Array
    """(terms,): the log diffraction efficiency that crosstalk and the pixel's sinc envelope do not explain."""
    aberration_rad: Array
    """(terms, MONOMIAL_COUNT, MONOMIAL_COUNT): the phase error in addition to the twin's `wavefront_rad`."""
    usable_field: UsableField | None = None
    """Where light can land on the sensor. None if it was not measured."""

    @classmethod
    def create_ideal(
        cls, origin_xy: np.ndarray, carrier_xy: np.ndarray, px_per_cycle: np.ndarray, extent: Roi
    ) -> "FieldOfViewModel":
        """Create the model of a lens with no distortion, loss or aberration. The arguments are the fields' values."""
        return cls(
            origin_xy=origin_xy,
            carrier_xy=carrier_xy,
            px_per_cycle=px_per_cycle,
            extent=extent,
            distortion=np.zeros((FIELD_TERM_COUNT, 2)),
            log_efficiency=np.zeros(FIELD_TERM_COUNT),
            aberration_rad=np.zeros((FIELD_TERM_COUNT, MONOMIAL_COUNT, MONOMIAL_COUNT)),
        )

    def evaluate_basis(self, sensor_xy: np.ndarray) -> np.ndarray:
        """Return Legendre products (..., terms) in [y, x] order at `sensor_xy` (..., 2), clamped to `extent`."""
        unit = ((sensor_xy - self.extent.centre_xy) / (np.array(self.extent[2:]) / 2)).reshape(-1, 2).T
        powers = np.ones((FIELD_DEGREE + 1, *unit.shape))
        np.clip(unit, -1, 1, out=powers[1])
        for degree in range(2, FIELD_DEGREE + 1):
            np.multiply(powers[degree - 1], powers[1], out=powers[degree])
        along_x, along_y = _MONOMIAL_TO_LEGENDRE.T @ powers.swapaxes(0, 1)
        return (
            (along_y[:, None] * along_x)
            .reshape(FIELD_TERM_COUNT, -1)
            .T.reshape(*sensor_xy.shape[:-1], FIELD_TERM_COUNT)
        )

    def evaluate_optics(self, sensor_xy: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `sensor_xy_to_frequency`, `compute_aberration` and `compute_envelope` in the time of one of them."""
        values = self._evaluate_series(sensor_xy, self._stacked_coefficients)
        cycles = self._convert_paraxial_to_frequency(sensor_xy + values[..., :2])
        aberration_rad = values[..., 3:].reshape(*sensor_xy.shape[:-1], MONOMIAL_COUNT, MONOMIAL_COUNT)
        return cycles, aberration_rad, _compute_envelope(cycles, values[..., 2])

    def sensor_xy_to_frequency(self, sensor_xy: np.ndarray) -> np.ndarray:
        """Return the gratings (..., 2), in cycles per SLM pixel, that steer light to `sensor_xy` (..., 2)."""
        return self._convert_paraxial_to_frequency(sensor_xy + self._evaluate_series(sensor_xy, self.distortion))

    def frequency_to_sensor_xy(self, cycles_xy: np.ndarray) -> np.ndarray:
        """Invert `sensor_xy_to_frequency` for `cycles_xy` (..., 2), by fixed-point iteration."""
        sensor_xy = paraxial_xy = self.origin_xy + (cycles_xy - self.carrier_xy) @ self.px_per_cycle.T
        for _ in range(3):
            sensor_xy = paraxial_xy - self._evaluate_series(sensor_xy, self.distortion)
        return sensor_xy

    def compute_envelope(self, sensor_xy: np.ndarray) -> np.ndarray:
        """Return the relative diffraction efficiency at `sensor_xy` (..., 2)."""
        log_efficiency = self._evaluate_series(sensor_xy, self.log_efficiency)
        return _compute_envelope(self.sensor_xy_to_frequency(sensor_xy), log_efficiency)

    def contains_points(self, sensor_xy: np.ndarray, margin_px: float | np.ndarray = 0.0) -> np.ndarray:
        """Return whether each of `sensor_xy` (..., 2) is over `margin_px` inside `usable_field`, or that is None."""
        if self.usable_field is None:
            return np.ones(sensor_xy.shape[:-1], bool)
        return self.usable_field.contains_points(sensor_xy, margin_px)

    def compute_aberration(self, sensor_xy: np.ndarray) -> np.ndarray:
        """Return the coefficients of the lens's phase error at `sensor_xy` (..., 2), in radians."""
        return self._evaluate_series(sensor_xy, self.aberration_rad)

    @cached_property
    def zero_order_xy(self) -> np.ndarray:
        """The sensor position of the undiffracted light."""
        return self.frequency_to_sensor_xy(np.zeros(2))

    @cached_property
    def _stacked_coefficients(self) -> np.ndarray:
        return np.column_stack(
            [self.distortion, self.log_efficiency, self.aberration_rad.reshape(FIELD_TERM_COUNT, -1)]
        )

    @cached_property
    def _cycles_per_px(self) -> np.ndarray:
        return np.linalg.inv(self.px_per_cycle)

    def _convert_paraxial_to_frequency(self, paraxial_xy: np.ndarray) -> np.ndarray:
        return self.carrier_xy + (paraxial_xy - self.origin_xy) @ self._cycles_per_px.T

    def _evaluate_series(self, sensor_xy: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Evaluate in batches, because the basis for every pixel of a sensor would exhaust memory."""
        positions, matrix = sensor_xy.reshape(-1, 2), coefficients.reshape(FIELD_TERM_COUNT, -1)
        starts = range(0, len(positions), _BATCH_SIZE)
        values = [self.evaluate_basis(positions[start : start + _BATCH_SIZE]) @ matrix for start in starts]
        return np.concatenate(values).reshape(sensor_xy.shape[:-1] + coefficients.shape[1:])


def _compute_envelope(cycles_xy: np.ndarray, log_efficiency: np.ndarray) -> np.ndarray:
    sinc = np.sinc(cycles_xy)
    return (sinc[..., 0] * sinc[..., 1]) ** 2 * np.exp(log_efficiency)


@stored_record()
@dataclass(frozen=True)
class WholePanelTwin:
    """The calibrated parameters from which the camera's image of any hologram is predicted."""

    beam: Array
    """The amplitude on each pixel. Intensity, in full scales per second, is envelope × |Σ beam × phasor|²."""
    wavefront_rad: Array
    """The phase error on each pixel."""
    phase_rad: Array
    """The phase of each grey level."""
    crosstalk: Array
    """(2, 2): the fraction of a pixel's phase that couples to a neighbour, by [axis y or x, distance 1 or 2]."""
    field: FieldOfViewModel
    flatness_levels: Array | None = None
    """What the SLM's flatness correction adds to each pixel's level, modulo the full range, which is one wave.

    `phase_rad` and `crosstalk` apply to the sum, and `wavefront_rad` is what the correction leaves.
    """
    blur_px: float = 0.0
    """The Gaussian blur of the camera's image, from the aperture's twin."""

    @property
    def shape(self) -> tuple[int, int]:
        """The SLM's (rows, columns)."""
        return self.beam.shape[0], self.beam.shape[1]

    @property
    def radius_px(self) -> float:
        """The radius of the SLM's inscribed circle, in SLM pixels."""
        return min(self.shape) / 2

    @property
    def lobe_px(self) -> float:
        """The diffraction limit: the sensor distance for one cycle across the SLM's shorter side."""
        return float(np.sqrt(abs(np.linalg.det(self.field.px_per_cycle))) / min(self.shape))

    @property
    def mean_px_per_cycle(self) -> float:
        """The sensor distance for one cycle per SLM pixel, as the geometric mean over both axes."""
        return self.lobe_px * min(self.shape)

    @property
    def flatness_rad(self) -> np.ndarray | float:
        """The phase of `flatness_levels`, which every hologram's steps include."""
        if self.flatness_levels is None:
            return 0.0
        return self.flatness_levels * np.float32(2 * np.pi / len(self.phase_rad))

    @cached_property
    def beam_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The centroid (x, y) of the beam's power relative to the SLM's centre, and its rms width, in SLM pixels."""
        power = self.beam**2
        profiles = [(compute_pixel_positions(self.shape[1 - axis]), power.sum(axis=axis)) for axis in (0, 1)]
        centroid = np.array([np.average(positions, weights=profile) for positions, profile in profiles])
        second_moments = [np.average(positions**2, weights=profile) for positions, profile in profiles]
        return centroid, np.sqrt(second_moments - centroid**2)

    @cached_property
    def beam_profiles(self) -> tuple[np.ndarray, np.ndarray]:
        """The sums of `beam` down each column and along each row."""
        return self.beam.sum(axis=0), self.beam.sum(axis=1)

    def apply_drift(self, drift_xy: np.ndarray) -> "WholePanelTwin":
        """Return a copy whose image is shifted by `drift_xy` sensor pixels."""
        return replace(self, field=replace(self.field, origin_xy=self.field.origin_xy + drift_xy))

    def replace_pupil(self, beam: np.ndarray, wavefront_rad: np.ndarray) -> "WholePanelTwin":
        """Return a copy with `wavefront_rad`, and with `beam` scaled to the present total power."""
        beam = beam * (np.linalg.norm(self.beam) / np.linalg.norm(beam))
        return replace(self, beam=beam.astype(np.float32), wavefront_rad=wavefront_rad)

    def evaluate_monomials(self, positions_px: np.ndarray) -> np.ndarray:
        """Return the powers of `positions_px` / `radius_px`, shape (positions, MONOMIAL_COUNT)."""
        return np.vander(positions_px / self.radius_px, MONOMIAL_COUNT, increasing=True)

    def evaluate_polynomial(self, coefficients: np.ndarray, y_px: np.ndarray, x_px: np.ndarray) -> np.ndarray:
        """Evaluate `coefficients` (..., MONOMIAL_COUNT, MONOMIAL_COUNT) on the grid `y_px` × `x_px`."""
        along_y = (self.evaluate_monomials(y_px) @ coefficients).astype(np.float32)
        return along_y @ self.evaluate_monomials(x_px).T.astype(np.float32)

    def compute_focus_coefficients(self, sensor_xy: np.ndarray, z_waves: np.ndarray | float = 0.0) -> np.ndarray:
        """Return the phase polynomials, in radians, that focus at `sensor_xy` (..., 2) with a defocus of `z_waves`.

        `wavefront_rad` is not included. Each has zero mean over the beam, which minimises the phase change when a spot
        moves.
        """
        return self.compute_focus_and_envelope(sensor_xy, z_waves)[0]

    def compute_focus_and_envelope(
        self, sensor_xy: np.ndarray, z_waves: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `compute_focus_coefficients`, and the diffraction efficiency at `sensor_xy`."""
        (centre_xy, width_xy), radius_px = self.beam_moments, self.radius_px
        cycles, aberration_rad, envelope = self.field.evaluate_optics(sensor_xy)
        coefficients, lens_rad = -aberration_rad, 2 * np.pi * z_waves
        coefficients[..., 0, 1] += 2 * np.pi * radius_px * cycles[..., 0]
        coefficients[..., 1, 0] += 2 * np.pi * radius_px * cycles[..., 1]
        coefficients[..., 0, 2] += lens_rad
        coefficients[..., 2, 0] += lens_rad
        coefficients[..., 0, 0] -= (
            2 * np.pi * cycles @ centre_xy + lens_rad * np.sum(centre_xy**2 + width_xy**2) / radius_px**2
        )
        return coefficients, envelope
