"""The magnification at which a field would get the most light.

The SLM cannot amplify, so the best pupil for a field in dark surroundings is the field's Fourier transform, with its
modulus clipped at the beam's. Magnifying the field shrinks that transform, so one transform serves for every size.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.models.whole_panel.fields.propagator import FieldPropagator
from holo_lab.models.whole_panel.lattice import compute_pixel_positions

_MAGNIFICATIONS = 2 ** (np.arange(-32, 11) / 8)
"""The grid's period holds the transform of a field up to 2.4 times too fine."""
_SAMPLE_COUNT, _BISECTION_COUNT, _OVERSAMPLING = 2048, 10, 2
_MIN_AXIS_SAMPLE_COUNT = 128


@dataclass(frozen=True)
class EfficientSize:
    """The factor `magnification` on every length of a field, and the `efficiency` that it gives in dark surroundings.

    The solver gets a little more, since it leaves the surroundings free.
    """

    magnification: float
    efficiency: float


def find_efficient_size(
    propagator: FieldPropagator, target: np.ndarray, fidelity: float, carrier_efficiency: float
) -> EfficientSize | None:
    """Return the size at which the field `target` gets the most light, or None if no size has this `fidelity`.

    Args:
        propagator: The window's forward model.
        target: The complex field on its grid.
        fidelity: The fidelity to keep.
        carrier_efficiency: The fraction of the beam that a plain grating sends into the window.
    """
    twin, grid = propagator.panel.twin, propagator.grid
    centre_yx, counts = (
        twin.beam_moments[0][::-1],
        np.maximum(_OVERSAMPLING * np.array(grid.shape), _MIN_AXIS_SAMPLE_COUNT),
    )
    spacing_yx = 1 / (counts * np.array([grid.y[1] - grid.y[0], grid.x[1] - grid.x[0]]))
    y_px, x_px = (compute_pixel_positions(count) * spacing for count, spacing in zip(counts, spacing_yx, strict=True))
    transform = propagator.create_plane_transform(y_px + centre_yx[0], x_px + centre_yx[1])
    modulus = np.abs(transform.apply_adjoint(target.astype(np.complex64)))
    # Systematic sampling in proportion to the modulus bounds the cost for any window.
    cumulative = np.cumsum(modulus, dtype=float)
    indices = np.searchsorted(cumulative, (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT * cumulative[-1])
    rows, columns = np.unravel_index(indices, modulus.shape)
    samples = modulus[rows, columns]
    areas_px = (cumulative[-1] / _SAMPLE_COUNT * spacing_yx.prod() / samples).astype(np.float32)
    offsets_yx = np.array([y_px[rows], x_px[columns]])[:, None] / _MAGNIFICATIONS[:, None]
    origin_yx = centre_yx + (np.array(twin.shape) - 1) / 2
    beam = scipy.ndimage.map_coordinates(twin.beam, offsets_yx + origin_yx[:, None, None], order=0)
    samples = samples * (twin.beam.max() / samples.max())
    low, high = np.full((2, len(_MAGNIFICATIONS), 1), [[[0.01]], [[10.0]]], np.float32)
    best_power = np.zeros(len(_MAGNIFICATIONS))
    for _ in range(_BISECTION_COUNT):
        pupil = np.minimum((scale := np.sqrt(low * high)) * samples, beam)
        power, overlap = (pupil**2 @ areas_px).astype(float), (pupil @ (samples * areas_px)).astype(float)
        is_met = overlap**2 > fidelity * power * float(samples**2 @ areas_px)
        best_power = np.where(is_met, power, best_power)
        low, high = np.where(is_met[:, None], scale, low), np.where(is_met[:, None], high, scale)
    efficiency = carrier_efficiency * best_power / _MAGNIFICATIONS**2 / np.sum(twin.beam**2, dtype=float)
    best = efficiency.argmax()
    return EfficientSize(float(_MAGNIFICATIONS[best]), float(efficiency[best])) if efficiency[best] > 0 else None
