"""The simulated ptychography arm: a sample behind a field stop, the SLM in its Fourier plane, and a camera.

The camera is rotated and mirrored, and has noise, an offset and hot pixels. The beam is off the SLM's centre. The SLM
has a settle time, curvature, a nonlinear response and an unmodulated reflection.
"""

import numpy as np
from scipy import fft, ndimage

from holo_lab.core.records import Roi

_SIDE_PX, _FIELD_PX, _CAMERA_PER_PX = 432, 84, 1.5
_BEAM_OFFSET_PX = (7, -11)
_ELECTRONS_PER_S, _ELECTRONS_PER_COUNT, _SETTLE_S = 2e6, 2.5, 0.03


def create_specimen(rng: np.random.Generator) -> np.ndarray:
    """Return a square complex transmission: phase-only cells, absorbing nuclei, and bars of decreasing period."""
    y, x = np.indices((_SIDE_PX, _SIDE_PX)) - _SIDE_PX // 2
    phase, amplitude = np.zeros((_SIDE_PX, _SIDE_PX)), np.ones((_SIDE_PX, _SIDE_PX))
    for row, column, radius in rng.uniform((-42, -42, 4), (42, 42, 8), (45, 3)):
        distance = np.hypot(y - row, x - column) / radius
        phase += 0.7 * np.sqrt(np.maximum(1 - distance**2, 0))
        amplitude *= np.where(distance < 0.35, 0.6, 1)
    for left, period in ((-34, 8), (-6, 6), (16, 4)):
        amplitude[(abs(y - 24) < 8) & (x >= left) & (x < left + 3 * period) & ((x - left) % period < period / 2)] = 0.3
    field_stop = np.maximum(abs(y), abs(x)) < _FIELD_PX / 2
    return ndimage.gaussian_filter(field_stop * amplitude * np.exp(1j * phase), 0.6)


class SimulatedSampleArm:
    """One object that implements the `Slm`, `Camera` and `Clock` protocols."""

    shape, sensor_shape, bit_depth = (_SIDE_PX, _SIDE_PX), (520, 560), 10
    exposure_range_s = (1e-5, 2.0)

    def __init__(self, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)
        self.sample = create_specimen(self._rng)
        self.clock, self._now_s, self._shown_s = self, 0.0, 0.0
        y, x = (np.indices(self.shape) - _SIDE_PX // 2) / (_SIDE_PX / 2)
        spectrum = np.roll(fft.fftshift(fft.fft2(self.sample)), _BEAM_OFFSET_PX, (0, 1))
        self._incident = (spectrum * np.exp(0.3j * (y**2 - x**2))).astype(np.complex64)
        self._previous_phase = self._phase = np.zeros(self.shape, np.float32)
        self._window, self._exposure_s = Roi.from_shape(self.sensor_shape), 0.01
        self._hot_pixel_rate = (self._rng.random(self.sensor_shape) < 1e-4) * 3e3

    def now(self) -> float:
        """Return the virtual time in seconds."""
        return self._now_s

    def sleep(self, seconds: float) -> None:
        """Advance the virtual time."""
        self._now_s += seconds

    def show(self, levels: np.ndarray) -> None:
        """Start the transition to `levels`, of shape (rows, columns)."""
        fraction = levels / np.float32(2**self.bit_depth - 1)
        self._previous_phase, self._phase = self._phase, 2.3 * np.pi * (fraction + 0.03 * np.sin(2 * np.pi * fraction))
        self._shown_s = self._now_s

    def set_roi(self, x: int, y: int, width: int, height: int) -> None:
        """Select the sensor region in pixels."""
        self._window = Roi(x, y, width, height)

    def set_exposure(self, seconds: float) -> None:
        """Set the exposure time, clipped to `exposure_range_s`."""
        self._exposure_s = float(np.clip(seconds, *self.exposure_range_s))

    def sensor_to_sample_px(self, sensor_px: np.ndarray) -> np.ndarray:
        """Convert (row, column) sensor coordinates of shape (2, ...) to coordinates in `sample`."""
        point = sensor_px[1] - 270 + 1j * (sensor_px[0] - 250)
        point = point.conj() * np.exp(0.04j) / _CAMERA_PER_PX
        return np.stack([point.imag, point.real]) + _SIDE_PX // 2

    def grab(self) -> np.ndarray:
        """Return a raw frame of shape (height, width)."""
        phase = self._phase + (self._previous_phase - self._phase) * float(
            np.exp((self._shown_s - self._now_s) / _SETTLE_S)
        )
        self._now_s += self._exposure_s
        field = fft.ifft2(self._incident * (0.95 * (np.cos(phase) + 1j * np.sin(phase)) + 0.1), (2 * _SIDE_PX,) * 2)
        window = self._window
        sample_px = self.sensor_to_sample_px(np.mgrid[window.slices])
        intensity = 16 * ndimage.map_coordinates(np.abs(field) ** 2, 2 * sample_px, order=1)
        electrons = (intensity * _ELECTRONS_PER_S + self._hot_pixel_rate[window.slices] + 50) * self._exposure_s
        counts = self._rng.poisson(electrons) / _ELECTRONS_PER_COUNT + self._rng.normal(20, 1.2, window.shape)
        return np.clip(np.rint(counts), 0, 2**self.bit_depth - 1).astype(np.uint16)

    def close(self) -> None:
        """There is nothing to release."""
