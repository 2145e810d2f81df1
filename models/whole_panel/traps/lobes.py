"""The predicted image of each spot's main lobe, in the spot's own focal plane, and its power.

The solver's first-order model counts only light in the mode of an ideal spot. A main lobe also holds the side lobes
and the speckle of other spots, which matter if those are close or much brighter.

The image's blur moves light across a lobe's boundary. No frame tells whether it arises in the optics or in the camera,
so powers are computed with half of its variance, which halves the error in either case.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.gridded_waves import GriddedWaveBasis
from holo_lab.models.whole_panel.traps.layout import compute_lobe_radius_px
from holo_lab.models.whole_panel.traps.waves import SpotWaveBasis

_MAX_SHIFT_RADII = 0.5
"""How far along each axis a faint spot's disc follows its centroid."""
_SAMPLES_PER_RADIUS = 8
_FAINT_WEIGHT_RATIO = 0.1
_CENTROID_ITERATION_COUNT = 6
_INNER_RADIUS = 0.9
"""The relative radius of a second disc, which gives the power's dependence on the radius."""
_MAX_BLUR_RADII = 0.5
_SAMPLING_VARIANCE = 1 / (12 * _SAMPLES_PER_RADIUS**2)
_MAX_TRUNCATION_LOSS, _MIN_TRUNCATION_LOSS = 2e-3, 1e-6
"""The fraction of the power in a lobe's image that the pupil modes may omit along one axis."""


@dataclass(frozen=True)
class LobePrediction:
    """The main lobes of n spots. Arrays are (n,).

    Attributes:
        power: The fraction of the beam's power in the lobe, with other spots' light.
        radius_exponent: d log(power) / d log(radius), less that of an ideal spot.
        blur_change: log(power with the whole blur / `power`), less that of an ideal spot.
        centroid_xy: (n, 2) the centroid of a disc at the spot's position, in lobe radii along the sensor's axes.
        shift_xy: (n, 2) how far brighter spots' light draws a faint spot's disc, in the same units.
    """

    power: np.ndarray
    radius_exponent: np.ndarray
    blur_change: np.ndarray
    centroid_xy: np.ndarray
    shift_xy: np.ndarray

    @property
    def is_displaced(self) -> np.ndarray:
        """Whether a lobe is half its radius or more from its position."""
        return np.hypot(*self.shift_xy.T) >= _MAX_SHIFT_RADII

    def predict_readings(self, radius_ratio: np.ndarray) -> np.ndarray:
        """Return the power that the camera has in discs of `radius_ratio` (n,) times the lobes' radius."""
        return self.power * np.exp(self.blur_change) * radius_ratio**self.radius_exponent


def find_displaceable_spots(weight: np.ndarray) -> np.ndarray:
    """Return which spots have so little `weight` (n,) that the others' side lobes displace their centroids."""
    return weight < _FAINT_WEIGHT_RATIO * weight.max()


class LobeImager:
    """Predicts the main lobes of `spots` from a field on the lattice of their `waves`."""

    def __init__(self, panel: SlmForwardModel, spots: Spots, waves: SpotWaveBasis | GriddedWaveBasis) -> None:
        self._waves, twin, lattice = waves, panel.twin, waves.lattice
        radius_px, px_per_cycle = compute_lobe_radius_px(panel.psf, spots), twin.field.px_per_cycle
        half_width_xy = radius_px * np.linalg.norm(np.linalg.inv(px_per_cycle), axis=1)
        self._is_faint = find_displaceable_spots(spots.weight)
        blur_radii = min(twin.blur_px / radius_px, _MAX_BLUR_RADII)
        self._disc_shapes = (1.0, blur_radii**2 / 2), (_INNER_RADIUS, blur_radii**2 / 2), (1.0, blur_radii**2)
        """Each disc's radius and the variance of its edge, in radii of the lobe."""
        sample_count = round((1 + 1.5 * blur_radii + _MAX_SHIFT_RADII * self._is_faint.any()) * _SAMPLES_PER_RADIUS)
        steps = np.arange(-sample_count, sample_count + 1) / _SAMPLES_PER_RADIUS
        cycles_x, cycles_y = np.outer(half_width_xy, steps)
        beam = panel.backend.to_numpy(lattice.downsample_pixels(panel.beam))
        # The omitted modes carry the side lobes of brighter spots, so the loss must be small beside the faintest one.
        loss = max(_MAX_TRUNCATION_LOSS * spots.weight.min() / spots.weight.max(), _MIN_TRUNCATION_LOSS)
        power_y, power_x = (beam**2).sum(axis=1), (beam**2).sum(axis=0)
        self._modes_y, self._synthesis_y = compute_pupil_modes(cycles_y, lattice.y.positions, power_y, loss)
        self._modes_x, self._synthesis_x = compute_pupil_modes(cycles_x, lattice.x.positions, power_x, loss)
        self._sample_xy = np.stack(np.meshgrid(cycles_x, cycles_y), axis=-1).reshape(-1, 2) @ px_per_cycle.T / radius_px
        """In radii of the lobe."""
        self._discs = np.vstack([self._build_discs(np.zeros((1, 2)), *shape) for shape in self._disc_shapes]).T
        self._ideal_power = self._compute_images((self._modes_y.T @ beam @ self._modes_x)[None])[0] @ self._discs

    def predict_lobes(self, field: ArrayOrTensor, envelope: np.ndarray) -> LobePrediction:
        """Return the lobes for a complex `field` on the lattice, with the beam's amplitude.

        An ideal spot with the whole beam has the power `envelope` (spots,).
        """
        images = self._compute_images(self._waves.compute_mode_overlaps(field, self._modes_y, self._modes_x))
        power, shift_xy = (images @ self._discs).astype(float), np.zeros((len(images), 2))
        first_moments = images @ (self._discs[:, :1] * self._sample_xy).astype(np.float32) / (power[:, :1] + 1e-30)
        if self._is_faint.any():  # side lobes displace a faint spot, so its disc follows its centroid
            faint_images, centroid_xy = images[self._is_faint], np.zeros((self._is_faint.sum(), 2))
            for _ in range(_CENTROID_ITERATION_COUNT):
                lobes = faint_images * self._build_discs(centroid_xy, *self._disc_shapes[0]) + 1e-30
                centroid_xy = lobes @ self._sample_xy / lobes.sum(axis=1, keepdims=True)
                centroid_xy = np.clip(centroid_xy, -_MAX_SHIFT_RADII, _MAX_SHIFT_RADII)
            for column, shape in enumerate(self._disc_shapes):
                power[self._is_faint, column] = np.vecdot(faint_images, self._build_discs(centroid_xy, *shape))
            shift_xy[self._is_faint] = centroid_xy
        outer, inner, blurred = (power / self._ideal_power + 1e-30).T
        radius_exponent = np.log(inner / outer) / np.log(_INNER_RADIUS)
        return LobePrediction(outer * envelope, radius_exponent, np.log(blurred / outer), first_moments, shift_xy)

    def _build_discs(self, centre_xy: np.ndarray, radius: float, variance: float) -> np.ndarray:
        """Return each sample's coverage (discs, samples) by discs at `centre_xy` (discs, 2), all in lobe radii."""
        distance = scipy.spatial.distance.cdist(centre_xy, self._sample_xy).astype(np.float32)
        variance += _SAMPLING_VARIANCE
        return scipy.special.ndtr((radius - variance / (2 * radius) - distance) / variance**0.5)

    def _compute_images(self, coefficients: np.ndarray) -> np.ndarray:
        """Return intensities (spots, samples) for mode `coefficients` (spots, y modes, x modes)."""
        field = coefficients.reshape(len(coefficients), -1) @ np.kron(self._synthesis_y, self._synthesis_x)
        return field.real**2 + field.imag**2


def compute_pupil_modes(
    cycles: np.ndarray, positions: np.ndarray, power: np.ndarray, max_loss: float = _MAX_TRUNCATION_LOSS
) -> tuple[np.ndarray, np.ndarray]:
    """Factorise the Fourier kernel for `cycles` into real (positions, modes) and complex (modes, cycles) matrices.

    The modes are the fewest that omit at most the fraction `max_loss`, under the beam's profile `power` (positions,).
    """
    kernel = compute_phasor(-2 * np.pi * np.outer(positions, cycles))
    hartley, weight = kernel.real + kernel.imag, np.sqrt(power)[:, None]
    _, singular_values, right = scipy.linalg.svd(hartley * weight, full_matrices=False)
    loss = 1 - np.cumsum(singular_values**2) / np.sum(singular_values**2)
    modes = hartley @ right[: np.sum(loss > max_loss) + 1].T
    synthesis = np.linalg.lstsq(modes * weight, kernel * weight)[0]
    return modes.astype(np.float32), synthesis.astype(np.complex64)
