"""The aperture twin: a calibrated model of one bench that predicts its frames.

The carrier keeps the SLM's other diffraction orders out of the ROI. The first order is pupil × exp(i·Eq. 1), so the
twin computes only that slowly varying phase, never single pixels. The phase response enters through the encoder's
level table, and crosstalk through the variation of efficiency across the ROI.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial import legendre

from holo_lab.core.storage import Array, stored_record
from holo_lab.models.aperture.encoding import HologramEncoder
from holo_lab.models.aperture.grids import ImageGrid, PupilGrid
from holo_lab.models.aperture.propagation import AperturePropagator
from holo_lab.models.devices.camera import CameraModel
from holo_lab.models.numerics.polynomials import evaluate_legendre_basis
from holo_lab.models.numerics.transforms import ArrayOrTensor

WAVEFRONT_DEGREE = 4
_CORRECTION_DEGREE = 6
_UNIT_SQUARE = np.stack(np.meshgrid(*[(np.arange(96) + 0.5) / 48 - 1] * 2), axis=-1)


def compute_pupil_bases(unit_xy: np.ndarray, mode_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the cosines along y, the cosines along x and the wavefront's polynomials at `unit_xy` (..., 2).

    `unit_xy` spans ±1 over the aperture. The cosines have the shape (..., `mode_count`).
    """
    unit_xy = np.clip(unit_xy, -1, 1)
    norm = np.where(np.arange(mode_count), np.sqrt(2), 1)
    cosines = (norm * np.cos(np.pi / 2 * (unit_xy[..., None] + 1) * np.arange(mode_count))).astype(np.complex64)
    return cosines[..., 1, :], cosines[..., 0, :], evaluate_legendre_basis(unit_xy, WAVEFRONT_DEGREE).astype(np.float32)


def compute_pupil_field(
    bases: tuple[ArrayOrTensor, ArrayOrTensor, ArrayOrTensor], beam_modes: ArrayOrTensor, wavefront_rad: ArrayOrTensor
) -> ArrayOrTensor:
    """Return the complex pupil at the points of `compute_pupil_bases`, for the coefficients of `ApertureTwin`."""
    along_y, along_x, polynomials = bases
    return ((along_y @ beam_modes) * along_x).sum(-1) * np.e ** (1j * (polynomials @ wavefront_rad))


def evaluate_correction(encoder: HologramEncoder, panel_xy: np.ndarray) -> np.ndarray:
    """Return the encoder's correction in radians at `panel_xy` (..., 2), in pixels from the aperture's centre."""
    unit_xy = np.clip(panel_xy / (encoder.aperture.width / 2), -1, 1)
    return legendre.legval2d(unit_xy[..., 1], unit_xy[..., 0], encoder.correction_rad)


@stored_record()
@dataclass(frozen=True)
class ApertureTwin:
    """The fitted parameters of the aperture's optics and of the camera.

    Attributes:
        beam_modes: Complex cosine coefficients of the beam over the aperture, including fringes and ripple.
        wavefront_rad: Coefficients of `evaluate_legendre_basis` for the low-order aberration.
        stray_field: The coherent stray field, on an `ImageGrid`.
        jitter_px: The frame-to-frame pointing noise, rms on each axis.
        power_noise: The frame-to-frame relative power noise, rms.
    """

    beam_modes: Array
    wavefront_rad: Array
    stray_field: Array
    camera: CameraModel
    jitter_px: float
    power_noise: float

    def evaluate_pupil(self, unit_xy: np.ndarray) -> np.ndarray:
        """Return the complex pupil at `unit_xy` (..., 2), which spans ±1 over the aperture."""
        bases = compute_pupil_bases(unit_xy, len(self.beam_modes))
        return compute_pupil_field(bases, self.beam_modes, self.wavefront_rad)

    @cached_property
    def pupil_image(self) -> np.ndarray:
        """The complex pupil on 96 × 96 points across the aperture."""
        return self.evaluate_pupil(_UNIT_SQUARE)

    def fit_wavefront_correction(self) -> np.ndarray:
        """Return the `HologramEncoder.correction_rad` that flattens the wavefront.

        It is fitted to phase differences, which need no unwrapping.
        """
        pupil, basis = self.pupil_image, evaluate_legendre_basis(_UNIT_SQUARE, _CORRECTION_DEGREE)
        steps = np.concatenate([(pupil[1:] * pupil[:-1].conj()).ravel(), (pupil[:, 1:] * pupil[:, :-1].conj()).ravel()])
        slopes = np.concatenate([np.diff(basis, axis=axis).reshape(-1, basis.shape[-1]) for axis in (0, 1)])
        weighted = slopes.T * np.abs(steps)
        normal_matrix = weighted @ slopes
        regularization = 1e-4 * normal_matrix.diagonal().max() * np.eye(len(normal_matrix))
        coefficients = np.linalg.solve(normal_matrix + regularization, weighted @ np.angle(steps))
        return -coefficients.reshape(_CORRECTION_DEGREE + 1, -1)

    def compute_wavefront_image(self) -> np.ndarray:
        """Return the unwrapped phase of `pupil_image`, in radians."""
        basis = evaluate_legendre_basis(_UNIT_SQUARE, _CORRECTION_DEGREE)
        low_order_rad = -basis @ self.fit_wavefront_correction().ravel()
        residual = self.pupil_image * np.exp(-1j * low_order_rad)
        return low_order_rad + np.angle(residual * residual.sum().conj())

    def compute_strehl_ratio(self, encoder: HologramEncoder) -> float:
        """Return a spot's peak with the encoder's correction, as a fraction of that of a flat wavefront."""
        field = self.pupil_image * np.exp(1j * evaluate_correction(encoder, _UNIT_SQUARE * encoder.aperture.width / 2))
        return float((np.abs(np.fft.fft2(field, (384, 384))).max() / np.abs(field).sum()) ** 2)

    def create_propagator(
        self, encoder: HologramEncoder, pupil_grid: PupilGrid, image_grid: ImageGrid
    ) -> AperturePropagator:
        """Return the propagator from `pupil_grid` to `image_grid`, including the encoder's correction."""
        pupil = self.evaluate_pupil(pupil_grid.panel_xy / (encoder.aperture.width / 2)) * pupil_grid.area_fraction
        pupil *= np.exp(1j * evaluate_correction(encoder, pupil_grid.panel_xy))
        along_v, along_u = pupil_grid.compute_plane_waves(image_grid.offsets_px)
        stray_grid = ImageGrid.from_roi(encoder.roi_px, len(self.stray_field))
        basis, decay = image_grid.compute_blur_basis()
        blur = basis.T * np.exp(-decay * np.float32(self.camera.blur_px**2)) @ basis
        return AperturePropagator(
            pupil=pupil.astype(np.complex64)[:, None],
            lens_y=along_v.conj().T.copy(),
            lens_x=along_u.conj(),
            stray_field=image_grid.downsample_pixels(stray_grid.upsample_values(self.stray_field))[:, None],
            blur=blur if self.camera.blur_px > encoder.spot_px / 50 else None,
        )
