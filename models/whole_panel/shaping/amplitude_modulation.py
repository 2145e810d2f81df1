"""Amplitude modulation on a phase-only SLM: a fine grating whose depth sets how much light leaves the window."""

import numpy as np

from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.shaping.propagator import WindowPropagator

_MIN_GRATING_CYCLES = 0.09
_CHIRP_CYCLES = 0.015
_SAMPLED_DEPTHS_RAD = np.linspace(0, 3, 31)
_PATCH_SIZE_PX = 128
_TABLE_STEP = 0.001
_MAX_TABLE_INDEX = 3000


def compute_grating_phase(propagator: WindowPropagator) -> tuple[np.ndarray, np.ndarray]:
    """Return the frequency (x, y) in cycles per pixel, and the phase on each pixel, of a grating for excess light.

    It is perpendicular to the carrier, so that none of its orders mixes into the window, and chirped, so that none of
    them forms a focus.
    """
    twin = propagator.panel.twin
    carrier = twin.field.sensor_xy_to_frequency(propagator.window.centre_xy)
    normal = np.array([-carrier[1], carrier[0]]) / np.hypot(*carrier) if carrier.any() else np.array([1.0, 0.0])
    cycles_xy = normal * min(max(_MIN_GRATING_CYCLES, 3 * propagator.half_bandwidth_xy.max()), 0.35)
    y_rad, x_rad = (
        2 * np.pi * compute_pixel_positions(size) * (cycles + _CHIRP_CYCLES * compute_pixel_positions(size) / size)
        for size, cycles in zip(twin.shape, cycles_xy[::-1], strict=True)
    )
    return cycles_xy, np.add.outer(y_rad.astype(np.float32), x_rad.astype(np.float32))


def select_central_patch(shape: tuple[int, int]) -> tuple[slice, ...]:
    """Return the slices of a patch of a panel of `shape`, on which a modulation's transmission is simulated."""
    return tuple(slice(max(size - _PATCH_SIZE_PX, 0) // 2, (size + _PATCH_SIZE_PX) // 2) for size in shape)


class AmplitudeModulationGrating:
    """A sinusoidal phase grating for the window of `propagator`."""

    def __init__(self, propagator: WindowPropagator) -> None:
        panel, twin = propagator.panel, propagator.panel.twin
        self._backend = panel.backend
        cycles_xy, phase_rad = compute_grating_phase(propagator)
        crosstalk_gain = 1 - 2 * np.sum(twin.crosstalk * (1 - np.cos(2 * np.pi * np.outer(cycles_xy[::-1], [1, 2]))))
        grating = np.sin(phase_rad)
        self._grating = panel.backend.to_device(grating / max(crosstalk_gain, 0.5))
        self._tables = self._build_tables(propagator)

    def compute_phase(self, attenuation: ArrayOrTensor) -> ArrayOrTensor:
        """Return the phase in radians to add to each pixel, to multiply its field by exp(−`attenuation`²)."""
        position = np.abs(self._backend.to_numpy(attenuation)) / _TABLE_STEP + 0.5
        index = np.minimum(position, _MAX_TABLE_INDEX).astype(np.intp)
        depth_rad, phase_shift_rad = (self._backend.to_device(table.take(index)) for table in self._tables)
        return depth_rad * self._grating - phase_shift_rad

    def _build_tables(self, propagator: WindowPropagator) -> list[np.ndarray]:
        """Tabulate the grating's depth and the resulting phase shift against the attenuation.

        A depth m transmits J0(m) only without crosstalk, so the transmission is simulated on a patch of pixels.
        """
        panel = propagator.panel
        patch = select_central_patch(panel.twin.shape)
        reference_phase, grating = propagator.reference_phase[patch] * 1, self._grating[patch]
        taper = panel.backend.to_device(np.outer(*map(np.hanning, reference_phase.shape)))
        fields = (
            panel.compute_field(panel.quantize_phase(reference_phase + float(depth) * grating), reference_phase, taper)
            for depth in _SAMPLED_DEPTHS_RAD
        )
        transmission = np.array([complex(real.sum(), imaginary.sum()) for real, imaginary in fields])
        transmission /= transmission[0]
        depths_rad = np.linspace(0, _SAMPLED_DEPTHS_RAD[-1], 400)
        transmission = np.polynomial.Polynomial.fit(_SAMPLED_DEPTHS_RAD**2, transmission, 6)(depths_rad**2)
        null_index = np.abs(transmission).argmin()
        transmission = transmission[: null_index + 1] / transmission[0]
        attenuation = np.maximum.accumulate(np.sqrt(np.maximum(-np.log(np.abs(transmission)), 0)))
        return [
            np.interp(np.arange(_MAX_TABLE_INDEX + 1) * _TABLE_STEP, attenuation, values).astype(np.float32)
            for values in (depths_rad[: null_index + 1], np.unwrap(np.angle(transmission)))
        ]
