"""The complex field in a sensor window, in the camera's plane and at other depths.

The field at the frequency k is Σ pupil(x) · exp(−2πi k·(x − x₀)), where x₀ is the centroid of the beam's power. A
focused spot therefore has a flat phase. The plane at the depth z is where a trap with that z is in focus.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from holo_lab.core.records import Roi
from holo_lab.models.devices.slm_response import PHASE_STEP_COUNT
from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.numerics.transforms import ArrayOrTensor, compute_intensity
from holo_lab.models.whole_panel.array_backend import ArrayBackend
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.shaping.propagator import WindowPropagator
from holo_lab.models.whole_panel.shaping.transforms import CPU_BACKEND, FourierTransform


def compute_fidelity(field: np.ndarray, target: np.ndarray) -> float:
    """Return |Σ conj(target) · field|² / (Σ|target|² · Σ|field|²), or 0 for a dark `field`."""
    field, target = field.astype(complex), target.astype(complex)
    norm = np.vdot(target, target).real * np.vdot(field, field).real
    return float(abs(np.vdot(target, field)) ** 2 / norm) if norm > 0 else 0.0


def add_phase(panel: SlmForwardModel, steps: ArrayOrTensor, phase_rad: np.ndarray) -> ArrayOrTensor:
    """Return the hologram `steps` plus `phase_rad` (rows, columns)."""
    wrapped_rad = panel.backend.to_device(phase_rad % (2 * np.pi))
    return (steps + panel.quantize_phase(wrapped_rad)) & (PHASE_STEP_COUNT - 1)


def refocus_hologram(panel: SlmForwardModel, steps: ArrayOrTensor, z_waves: float) -> ArrayOrTensor:
    """Return the hologram `steps` plus the lens that brings the plane at `z_waves` onto the camera."""
    return add_phase(panel, steps, compute_refocus_phase(panel, z_waves)) if z_waves else steps


def compute_refocus_phase(panel: SlmForwardModel, z_waves: float) -> np.ndarray:
    """Return the lens of `refocus_hologram` on each pixel, in radians."""
    y_rad, x_rad = (_compute_lens_rad(panel, compute_pixel_positions(size), z_waves) for size in panel.twin.shape)
    return np.add.outer(y_rad, x_rad)


def _compute_lens_rad(panel: SlmForwardModel, positions_px: np.ndarray, z_waves: float) -> np.ndarray:
    return (-2 * np.pi * z_waves * (positions_px / panel.twin.radius_px) ** 2 % (2 * np.pi)).astype(np.float32)


class FieldPropagator(WindowPropagator):
    """A `WindowPropagator` for complex fields. Its far fields are numpy arrays on `grid`."""

    def __init__(self, panel: SlmForwardModel, window: Roi, blur_px: float) -> None:
        super().__init__(panel, window, blur_px)
        self.blur_px, self.envelope = blur_px, panel.backend.to_numpy(self.amplitude_envelope)
        """`envelope` is the amplitude factor of the diffraction efficiency."""

    def create_plane_transform(
        self, y_px: np.ndarray, x_px: np.ndarray, z_waves: float = 0.0, backend: ArrayBackend = CPU_BACKEND
    ) -> FourierTransform:
        """Return the transform that, times `envelope`, gives the field at the depth `z_waves`.

        The pupil is sampled at the SLM positions `y_px` × `x_px`, and held by `backend`.
        """
        centre_x, centre_y = self.panel.twin.beam_moments[0]
        lens_y, lens_x = (compute_phasor(_compute_lens_rad(self.panel, axis, z_waves)) for axis in (y_px, x_px))
        return FourierTransform(self.grid, y_px - centre_y, x_px - centre_x, backend, (lens_y, lens_x))

    def create_pixel_transform(self, z_waves: float) -> FourierTransform:
        """Return `create_plane_transform` for every pixel of the panel, on its backend."""
        y_px, x_px = map(compute_pixel_positions, self.panel.twin.shape)
        return self.create_plane_transform(y_px, x_px, z_waves, self.panel.backend)

    def compute_plane_fields(self, steps: ArrayOrTensor, depths_waves: Sequence[float] = (0.0,)) -> np.ndarray:
        """Return the fields (planes, rows, columns) of the hologram `steps`, from the per-pixel model."""
        return np.array(list(self.iter_plane_fields(steps, depths_waves)))

    def iter_plane_fields(
        self, steps: ArrayOrTensor, depths_waves: Sequence[float], check_cancelled: Callable[[], None] = lambda: None
    ) -> Iterator[np.ndarray]:
        """Yield the planes of `compute_plane_fields` one at a time, and call `check_cancelled` before each."""
        panel, backend = self.panel, self.panel.backend
        real, imaginary = panel.compute_field(steps, self.reference_phase, panel.beam)
        pupil = real + 1j * imaginary
        for z_waves in depths_waves:
            check_cancelled()
            yield backend.to_numpy(self.propagate_pixels(pupil, self.create_pixel_transform(z_waves)))

    def convert_to_image(self, field: np.ndarray) -> np.ndarray:
        """Return the camera's blurred intensity on the window's pixels, for a `field` on `grid`."""
        backend = self.panel.backend
        intensity = backend.to_numpy(self.apply_blur(backend.to_device(compute_intensity(field))))
        return self.resample_to_window(intensity)
