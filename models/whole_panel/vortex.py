"""The phase of a vortex whose ring is uniform.

A plain helical phase gives a uniform ring only if the beam is rotationally symmetric, and a rectangular panel clips it
unevenly. A few smooth phase terms, fitted through the twin, make up for that at almost no loss of light.
"""

from functools import lru_cache

import numpy as np

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.numerics.transforms import compute_intensity
from holo_lab.models.whole_panel.twin import WholePanelTwin

_MAX_CORRECTED_CHARGE = 12
"""The sampling of the beam does not resolve the core of a higher charge."""
_SAMPLE_COUNT, _ANGLE_COUNT, _HARMONIC_COUNT, _ITERATION_COUNT = 56, 32, 6, 3
_RING_RADII, _RING_WEIGHTS = np.array([0.8, 1.0, 1.2]), np.array([0.3, 1.0, 0.3])
_DAMPING = 0.05
_MAX_RMS_RAD = 0.185
"""It keeps the overlap with a pure helical phase above 0.98."""
_MAX_RADIUS = 3.5
"""In rms widths of the beam. The terms are constant in radius beyond it."""


class VortexPhase:
    """Vortices that are centred on the beam of `twin`."""

    def __init__(self, twin: WholePanelTwin) -> None:
        self._twin = twin
        self._centre_xy, width_xy = twin.beam_moments
        self._width_px = float(np.sqrt(width_xy.prod()))
        self._get_coefficients = lru_cache(None)(self._fit_coefficients)

    def compute_phase(self, charge: int, y_px: np.ndarray, x_px: np.ndarray) -> np.ndarray:
        """Return the phase in radians on the grid `y_px` × `x_px`, which is relative to the panel's centre."""
        position = self._normalize_positions(y_px, x_px)
        phase_rad = charge * np.angle(position)
        if 0 < abs(charge) <= _MAX_CORRECTED_CHARGE:
            radius, direction = self._split_position(position)
            linear, quadratic = (np.polyval([*row[::-1], 0], direction).real for row in self._get_coefficients(charge))
            phase_rad += radius * (linear + radius * quadratic)
        return phase_rad

    def _normalize_positions(self, y_px: np.ndarray, x_px: np.ndarray) -> np.ndarray:
        position = (x_px - self._centre_xy[0] + 1j * (y_px[:, None] - self._centre_xy[1])) / self._width_px
        return position.astype(np.complex64)

    @staticmethod
    def _split_position(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        radius = np.abs(position)
        return np.minimum(radius, _MAX_RADIUS) / 2, position / (radius + 1e-9)

    def _fit_coefficients(self, charge: int) -> np.ndarray:
        """Return c (2, harmonics) of the phase Re Σ c[i, k] · rⁱ⁺¹ · exp(i (k + 1) θ), by Gauss–Newton."""
        indices, positions = [], []
        for size, centre in zip(self._twin.shape, self._centre_xy[::-1], strict=True):
            low, high = np.clip(centre + size / 2 + np.array([-5, 5]) * self._twin.beam_moments[1].max(), 0, size)
            cells = low + (np.arange(_SAMPLE_COUNT) + 0.5) * (high - low) / _SAMPLE_COUNT
            indices.append(cells.astype(int))
            positions.append(cells - size / 2)
        position = self._normalize_positions(*positions)
        vortex = self._twin.beam[np.ix_(*indices)] * compute_phasor(charge * np.angle(position))
        radius, direction = self._split_position(position)
        terms = np.array([radius**i * direction**k for i in (1, 2) for k in range(1, _HARMONIC_COUNT + 1)])
        terms = np.concatenate([terms.real, -terms.imag])

        def propagate_to_circles(pupils: np.ndarray, radii: np.ndarray, angle_count: int) -> np.ndarray:
            points = np.outer(radii, np.exp(2j * np.pi * np.arange(angle_count) / angle_count)).reshape(-1, 1)
            left = compute_phasor(-points.imag * position[:, 0].imag)
            right = compute_phasor(-points.real * position[0].real)
            return np.sum(left @ pupils * right, axis=-1).reshape(*pupils.shape[:-2], len(radii), angle_count)

        radii = np.linspace(0.2, 1.5 + 0.7 * abs(charge), 40)
        profile = compute_intensity(propagate_to_circles(vortex, radii, 7)).mean(axis=1)
        radii, weights = radii[profile.argmax()] * _RING_RADII, _RING_WEIGHTS[:, None] / profile.max()
        values = np.zeros(len(terms))
        for _ in range(_ITERATION_COUNT):
            pupil = vortex * compute_phasor(np.tensordot(values, terms, 1))
            field = propagate_to_circles(pupil, radii, _ANGLE_COUNT)
            derivatives = -2 * (field.conj() * propagate_to_circles(terms * pupil, radii, _ANGLE_COUNT)).imag
            residual, jacobian = (
                ((part - part.mean(axis=-1, keepdims=True)) * weights).reshape(*part.shape[:-2], -1)
                for part in (compute_intensity(field), derivatives)
            )
            normal = jacobian @ jacobian.T + _DAMPING * np.eye(len(terms))
            values -= np.linalg.solve(normal, jacobian @ residual + _DAMPING * values)
        correction_rad = np.tensordot(values, terms, 1)
        rms_rad = np.sqrt(np.average(correction_rad**2, weights=compute_intensity(vortex)))
        values *= _MAX_RMS_RAD / max(rms_rad, _MAX_RMS_RAD)
        real, imaginary = values.reshape(2, 2, _HARMONIC_COUNT)
        return (real + 1j * imaginary).astype(np.complex64)
