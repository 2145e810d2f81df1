"""The error of the twin's predicted spot powers, and the spread to expect with it.

The twin omits a little of the light that each spot scatters. That light interferes with every other spot, so a spot's
relative variance grows with the powers of the others over its own, and falls with their squared distances.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from holo_lab.core.storage import stored_record
from holo_lab.models.numerics.polynomials import evaluate_legendre_basis
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.layout import compute_separation_coordinates

_NEAR_RANGE_LOBES = 20
_MIN_SAMPLE_SPOT_COUNT = 8
_MAX_NEIGHBOUR_COUNT = 24
_MAX_SOURCE_COUNT = 128
"""Distant spots are represented by this many of them."""
_REFERENCE_COUPLING = 0.22
"""The mean coupling in a 5×5 array with a pitch of 6 lobes, on which a calibration's `power_error` is measured."""
COMMON_VARIANCE_FRACTION = 0.15
"""The empirical part of the variance from scattered light that is the same at any phases."""


@dataclass(frozen=True)
class TwinErrors:
    """The standard deviations (n,) of log(true / predicted power), in three independent parts.

    Attributes:
        hologram: The part that changes with the hologram's phases.
        common: The part that is the same in every hologram of the spots.
        boundary: The part that depends on where a main lobe is taken to end. No frame reveals it.
    """

    hologram: np.ndarray
    common: np.ndarray
    boundary: np.ndarray

    @property
    def measurable(self) -> np.ndarray:
        """The part that a perfect camera would measure."""
        return np.hypot(self.hologram, self.common)


@dataclass(frozen=True)
class PowerErrorSample:
    """One frame of n spots: the predicted `power`, log(measured / predicted), and that logarithm's `noise`."""

    spots: Spots
    power: np.ndarray
    log_error: np.ndarray
    """NaN for a spot that was not measured."""
    noise: np.ndarray


@stored_record()
@dataclass(frozen=True)
class PowerErrorModel:
    """The variance of log(true / predicted power), as a sum of three terms."""

    near_variance: float
    """Per unit of coupling to spots within `_NEAR_RANGE_LOBES`."""
    far_variance: float
    """Per unit of coupling to the other spots."""
    field_variance: float
    """Of the efficiency's smooth error over the whole field."""

    @classmethod
    def from_power_error(cls, power_error: float) -> Self:
        """Estimate the terms from a calibration's rms `power_error` alone."""
        variance = max(power_error, 0.002) ** 2
        return cls(variance / _REFERENCE_COUPLING, variance / _REFERENCE_COUPLING, variance)

    @classmethod
    def fit_samples(cls, panel: SlmForwardModel, samples: Sequence[PowerErrorSample]) -> Self | None:
        """Fit the terms to held-out frames of small and large arrays. Returns None if too few spots were measured."""
        couplings, squared_errors, noise_variances, field_variances, field_weights = [], [], [], [], []
        for sample in samples:
            is_valid = np.isfinite(sample.log_error)
            unit_xy, log_error = _normalize_positions(panel, sample.spots)[is_valid], sample.log_error[is_valid]
            if len(log_error) < _MIN_SAMPLE_SPOT_COUNT:
                continue
            terms = evaluate_legendre_basis(unit_xy - unit_xy.mean(axis=0), 1)
            coefficients, _, rank, _ = np.linalg.lstsq(terms, log_error)
            smooth = terms @ coefficients
            squared_errors.append((log_error - smooth) ** 2 / (1 - rank / len(log_error)))
            field_distance = _compute_field_distance(unit_xy)
            smooth_variance = smooth.var() - squared_errors[-1].mean() * (rank - 1) / len(log_error)
            field_variances.append(smooth_variance / field_distance.mean())
            field_weights.append(field_distance.sum())
            couplings.append(compute_coupling(panel, sample.spots, sample.power)[is_valid])
            noise_variances.append(sample.noise[is_valid] ** 2)
        if not couplings:
            return None
        coupling, squared_error, noise = map(np.concatenate, (couplings, squared_errors, noise_variances))
        variance = np.full(len(noise), squared_error.mean() + 1e-12)
        for _ in range(5):  # iteratively reweighted, since a squared error's deviation is proportional to its mean
            excess = np.minimum(squared_error, 16 * variance) - noise
            near, far = scipy.optimize.nnls(coupling / variance[:, None], excess / variance)[0]
            variance = coupling @ (near, far) + noise + 1e-12
        # An error below the fit's own standard error cannot be told from zero.
        near = max(near, 1 / np.sqrt(np.sum((coupling[:, 0] / variance) ** 2) / 2))
        return cls(float(near), float(far), float(max(np.average(field_variances, weights=field_weights), 0)))

    def predict_errors(self, panel: SlmForwardModel, spots: Spots, power: np.ndarray) -> TwinErrors:
        """Return the errors of the predicted `power` (n,) of `spots`, without those of their lobes' boundaries."""
        variance = np.minimum(compute_coupling(panel, spots, power) @ (self.near_variance, self.far_variance), 1)
        smooth_variance = self.field_variance * _compute_field_distance(_normalize_positions(panel, spots))
        common = np.sqrt(smooth_variance + COMMON_VARIANCE_FRACTION * variance)
        return TwinErrors(np.sqrt((1 - COMMON_VARIANCE_FRACTION) * variance), common, np.zeros(len(spots)))


def compute_coupling(panel: SlmForwardModel, spots: Spots, power: np.ndarray) -> np.ndarray:
    """Return (n, 2): the sum of relative power / squared distance in lobes, over near spots and over distant ones."""
    coordinates = compute_separation_coordinates(panel.psf, spots) / panel.psf.lobe_px
    coordinates[:, 2:] /= 4  # a defocused spot's light still covers its neighbours
    distance, index = scipy.spatial.KDTree(coordinates).query(
        coordinates, range(2, _MAX_NEIGHBOUR_COUNT + 2), distance_upper_bound=_NEAR_RANGE_LOBES
    )
    near = (np.append(power, 0)[index] / np.maximum(distance, 1.5) ** 2).sum(axis=1)
    sources = np.random.default_rng(0).permutation(len(spots))[:_MAX_SOURCE_COUNT]
    squared_distance = scipy.spatial.distance.cdist(coordinates, coordinates[sources], "sqeuclidean")
    kernel = (squared_distance > _NEAR_RANGE_LOBES**2) / np.maximum(squared_distance, 1)
    far = kernel @ power[sources] * power.sum() / power[sources].sum()
    return np.column_stack([near, far]) / power[:, None]


def estimate_spread(relative_power: np.ndarray, error: np.ndarray) -> float:
    """Return the median spread of spots whose power / weight (n,) has a relative standard deviation of `error` (n,)."""
    normalized = relative_power / relative_power.mean()
    variance = (normalized * error) ** 2 * (1 - 1 / len(error))
    # Wilson and Hilferty's median of a chi-squared variable: it is below the mean if few spots dominate.
    degrees = max(variance.sum() ** 2 / (np.sum(variance**2) + 1e-60) * (1 - 1 / len(error)), 1)
    return float(np.sqrt(normalized.var() + variance.mean() * (1 - 2 / (9 * degrees)) ** 3))


def _normalize_positions(panel: SlmForwardModel, spots: Spots) -> np.ndarray:
    """Return positions (n, 2) that span ±1 over the field."""
    extent = panel.twin.field.extent
    return (spots.xy - extent.centre_xy) / (np.array(extent[2:]) / 2)


def _compute_field_distance(unit_xy: np.ndarray) -> np.ndarray:
    """Return the squared distances (n,) from the mean position. Their mean is 1 for spots that fill the field."""
    return 1.5 * np.sum((unit_xy - unit_xy.mean(axis=0)) ** 2, axis=1)
