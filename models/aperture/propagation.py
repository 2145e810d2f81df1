"""Propagation from the aperture's phase to the intensity on the image grid, and its adjoint.

The solver, the twin's fit and the generator's training share it. See `numerics.transforms` for the stack layout.
"""

from dataclasses import dataclass

from holo_lab.models.numerics.transforms import ArrayOrTensor, apply_separable_transform, compute_intensity


@dataclass(frozen=True)
class AperturePropagator:
    """The optics between a `PupilGrid` (rows, columns) and an `ImageGrid` (nodes, nodes), in numpy or torch.

    Attributes:
        pupil: (rows, 1, columns) product of the beam, its aberration and each grid point's area.
        lens_y: (nodes, rows) Fourier matrix.
        lens_x: (columns, nodes) Fourier matrix.
        stray_field: (nodes, 1, nodes) coherent field that is independent of the hologram.
        blur: The symmetric (nodes, nodes) blur along one axis, if there is any.
    """

    pupil: ArrayOrTensor
    lens_y: ArrayOrTensor
    lens_x: ArrayOrTensor
    stray_field: ArrayOrTensor
    blur: ArrayOrTensor | None

    def compute_far_field(self, phasor: ArrayOrTensor) -> ArrayOrTensor:
        """Return the fields (nodes, n, nodes) of the holograms `phasor` (rows, n, columns)."""
        return apply_separable_transform(self.lens_y, phasor * self.pupil, self.lens_x) + self.stray_field

    def compute_blurred_intensity(self, far_field: ArrayOrTensor) -> ArrayOrTensor:
        """Return the intensities (nodes, n, nodes) on the camera."""
        return self._apply_blur(compute_intensity(far_field))

    def apply_adjoint(self, far_field: ArrayOrTensor, intensity_gradient: ArrayOrTensor) -> ArrayOrTensor:
        """Convert a gradient with respect to the intensity to one with respect to the phasor (real + i·imaginary)."""
        field_gradient = far_field * (2 * self._apply_blur(intensity_gradient))
        return apply_separable_transform(self.lens_y.conj().T, field_gradient, self.lens_x.conj().T) * self.pupil.conj()

    def _apply_blur(self, stack: ArrayOrTensor) -> ArrayOrTensor:
        return stack if self.blur is None else apply_separable_transform(self.blur, stack, self.blur)
