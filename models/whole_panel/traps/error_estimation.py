"""Bayesian separation of the light's error from the camera's, in readings of log(measured / predicted spot power).

A reading is the sum of four independent terms, and of a constant for each frame:

- the twin's error that depends on the hologram's phases;
- the twin's error that all holograms of the same spots have in common;
- the camera's error, from its pixel response and its black level, which they also have in common;
- noise.

Feedback must correct the first two only. Each term has a variance for each spot, so a faint spot's reading counts
for as little as it is worth. The variances' scales are uncertain, and are marginalised on a grid.
"""

from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
import scipy

from holo_lab.models.devices.pixel_response import MAX_LOG_RESPONSE, find_shadowed_spots

_UNKNOWN_VARIANCE = 1e3
"""It stands for a missing reading."""
_LOG_TWIN_SCALES = np.concatenate([np.arange(-1.4, 1.5, 0.2), np.arange(1.7, 6, 0.5)])
_LOG_CAMERA_SCALES = np.linspace(-1, 1, 21)
_TWIN_SCALE_WIDTH, _CAMERA_SCALE_WIDTH = 0.3, 0.4
"""The prior widths of the logarithm of one array's error over the modelled error. The twin's has heavy tails."""
_OUTLIER_VARIANCE_RATIOS, _OUTLIER_PROBABILITIES = np.array([1.0, 16.0]), np.array([0.98, 0.02])
"""A few spots meet stray light that the error model knows nothing of."""
_MAX_SAMPLE_COUNT = 150
"""The scales are inferred from this many spots. More would determine them more finely than the grid resolves."""
_MIN_RELATIVE_POSTERIOR = 0.003
_PROFILE_ERROR_FRACTION = 0.2
"""The part of a photometric error that differs between spots of equal power."""
_MAX_SCATTER_RATIO = 2.0
"""References may scatter by this times the modelled variance. More is their own error, as their spots merge."""
_REFERENCE_BIAS_FRACTION = 0.5
"""The part of that excess which is taken not to average."""
_DUST_VARIANCE = 0.15**2


@dataclass(frozen=True)
class ErrorVariances:
    """The prior variances (n,) of the terms of a reading.

    Attributes:
        hologram: The twin's error that depends on the phases.
        common: The twin's error that does not.
        response: The camera's pixel response.
        photometry: The camera's black level and non-linearity.
    """

    hologram: np.ndarray
    common: np.ndarray
    response: np.ndarray
    photometry: np.ndarray


@dataclass(frozen=True)
class ReadingAverage:
    """The weighted mean of log(measured / predicted power) over frames with the same phases. Arrays are (n,)."""

    log_ratio: np.ndarray
    variance: np.ndarray

    @classmethod
    def from_frame(cls, log_ratio: np.ndarray, noise: np.ndarray) -> Self:
        """Create the average of one frame. `log_ratio` is NaN for a spot without a reading."""
        return cls(np.nan_to_num(log_ratio), np.where(np.isnan(log_ratio), _UNKNOWN_VARIANCE, noise**2 + 1e-10))

    def combine_readings(self, newer: "ReadingAverage") -> Self:
        """Return the mean with `newer`, on its scale. If they differ by more than their noise, `newer` counts more."""
        total_variance, change = self.variance + newer.variance, newer.log_ratio - self.log_ratio
        change = change - np.average(change, weights=1 / total_variance)
        degrees = max(int(np.sum(total_variance < _UNKNOWN_VARIANCE)) - 1, 1)
        excess = max(np.sum(change**2 / total_variance) / degrees - 1 - 2 * np.sqrt(2 / degrees), 0)
        older_variance = self.variance + excess * np.where(total_variance < _UNKNOWN_VARIANCE, total_variance, 0)
        older_weight = newer.variance / (newer.variance + older_variance)
        variance = np.where(older_variance * older_weight < 1, older_variance * older_weight, _UNKNOWN_VARIANCE)
        return replace(self, log_ratio=newer.log_ratio - older_weight * change, variance=variance)


@dataclass(frozen=True)
class ErrorEstimate:
    """The posterior means and variances (n,) of the log errors of n spots.

    Attributes:
        light: log(true / predicted power).
        camera: log(measured / true power), without noise.
        twin_scale: The twin's actual error over the modelled one.
        reference_variance: The variance of the mean of the reference holograms.
    """

    light: np.ndarray
    light_variance: np.ndarray
    camera: np.ndarray
    camera_variance: np.ndarray
    twin_scale: float
    reference_variance: np.ndarray


@dataclass(frozen=True)
class _Readings:
    """The sufficient statistics (n,) of each spot, without the frames' constants."""

    own: np.ndarray
    own_variance: np.ndarray
    reference: np.ndarray
    reference_count: np.ndarray
    reference_scatter: np.ndarray
    reference_excess: np.ndarray
    noise_variance: np.ndarray
    degrees_of_freedom: np.ndarray
    is_blocked: np.ndarray


_PerSpotRecord = TypeVar("_PerSpotRecord", _Readings, ErrorVariances)


def estimate_errors(
    average: ReadingAverage, references: np.ndarray, noise: np.ndarray, prior: ErrorVariances, may_have_dust: bool
) -> ErrorEstimate:
    """Return the errors of the light and of the camera at n spots.

    Args:
        average: The readings of the hologram to correct.
        references: (holograms, n) the readings of holograms of the same spots with other phases. NaN if missing.
        noise: (n,) the standard deviation of one reading.
        prior: The variances of the other terms.
        may_have_dust: Whether a spot that is far dimmer than the others is attributed to the camera.
    """
    count, reference_mean, scatter = _summarize_references(references, prior.hologram + noise**2)
    deviation = np.where(count > 0, reference_mean, subtract_robust_mean(average, prior))
    has_reading = (count > 0) | (average.variance < _UNKNOWN_VARIANCE)
    is_dusty = np.zeros(len(noise), bool)
    if may_have_dust and has_reading.any():
        is_dusty[has_reading] = find_shadowed_spots(deviation[has_reading] - np.median(deviation[has_reading]))
    is_blocked = has_reading & (np.abs(deviation) > np.maximum(MAX_LOG_RESPONSE, 4 * np.sqrt(prior.photometry)))
    prior = replace(prior, photometry=prior.photometry + is_dusty * _DUST_VARIANCE)
    weight = _compute_robust_weights(average, replace(prior, common=prior.common + is_blocked))
    weight = weight * np.where(count > 0, 1, 1e-6)
    own, reference = (values - np.average(values, weights=weight) for values in (average.log_ratio, reference_mean))
    # Each frame's unknown constant takes one degree of freedom, mostly from the spots that determine it.
    readings = _Readings(
        own=own,
        own_variance=average.variance,
        reference=reference,
        reference_count=count,
        reference_scatter=scatter,
        reference_excess=_compute_excess_variance(count, scatter, prior.hologram + noise**2),
        noise_variance=noise**2,
        degrees_of_freedom=1 - weight / weight.sum(),
        is_blocked=is_blocked,
    )

    twin_scale, camera_scale = np.meshgrid(_LOG_TWIN_SCALES, _LOG_CAMERA_SCALES)
    log_prior = -2 * np.log1p((twin_scale / _TWIN_SCALE_WIDTH) ** 2 / 3) + np.log(np.gradient(_LOG_TWIN_SCALES))
    log_prior -= (camera_scale / _CAMERA_SCALE_WIDTH) ** 2 / 2
    log_scales = np.column_stack([twin_scale.ravel(), camera_scale.ravel()])
    if prior.response.max() < 0.1 * noise.min() ** 2:  # the camera's scale makes no difference
        log_scales, log_prior = log_scales[np.abs(camera_scale.ravel()) < 1e-9], log_prior[len(log_prior) // 2]
    sample = np.random.default_rng(0).permutation(len(noise))[:_MAX_SAMPLE_COUNT]
    sampled = _ConditionalModel(_select_spots(readings, sample), _select_spots(prior, sample), log_scales)
    posterior = scipy.special.softmax(np.logaddexp(*sampled.log_likelihood).sum(axis=-1) + log_prior.ravel())
    is_plausible = posterior > _MIN_RELATIVE_POSTERIOR * posterior.max()
    posterior = posterior[is_plausible] / posterior[is_plausible].sum()
    return _ConditionalModel(readings, prior, log_scales[is_plausible]).marginalize_scales(posterior)


class _ConditionalModel:
    """The Gaussian model of `readings` for each row (twin, camera) of `log_scales`.

    Arrays broadcast to (outlier classes, scales, spots). A spot's own reading and its references' mean share the
    common and the camera's error, so their covariance matrix is 2×2.
    """

    def __init__(self, readings: _Readings, prior: ErrorVariances, log_scales: np.ndarray) -> None:
        self._log_twin_scale, (twin_factor, camera_factor) = log_scales[:, 0], np.exp(2 * log_scales.T[..., None])
        twin_factor = _OUTLIER_VARIANCE_RATIOS[:, None, None] * twin_factor
        self._hologram = np.minimum(twin_factor * prior.hologram, 1)
        self._common = np.minimum(twin_factor * prior.common, 1) + readings.is_blocked
        self._camera = camera_factor * prior.response + prior.photometry
        own, reference, count = readings.own, readings.reference, readings.reference_count
        single_variance = self._hologram + readings.noise_variance + readings.reference_excess + 1e-10
        shared = self._common + self._camera
        own_variance = self._hologram + readings.own_variance
        reference_variance = np.where(count > 0, single_variance / np.maximum(count, 1), _UNKNOWN_VARIANCE)
        reference_variance += _REFERENCE_BIAS_FRACTION * readings.reference_excess
        determinant = own_variance * reference_variance + shared * (own_variance + reference_variance)
        # A score is the inverse covariance times the readings: the own reading's entry, and the sum of both entries.
        self._own_score = (own * reference_variance + shared * (own - reference)) / determinant
        self._shared_score = (own * reference_variance + reference * own_variance) / determinant
        self._own_precision = (shared + reference_variance) / determinant
        self._shared_precision = (own_variance + reference_variance) / determinant
        self._cross_precision, self._reference_variance = reference_variance / determinant, reference_variance
        log_determinant = np.log(determinant) + np.maximum(count - 1, 0) * np.log(single_variance)
        misfit = (own - reference) * self._own_score + reference * self._shared_score
        misfit += readings.reference_scatter / single_variance
        self.log_likelihood = (
            np.log(_OUTLIER_PROBABILITIES)[:, None, None] - (log_determinant * readings.degrees_of_freedom + misfit) / 2
        )

    def marginalize_scales(self, scale_posterior: np.ndarray) -> ErrorEstimate:
        """Return the estimate for the probabilities `scale_posterior` of the rows of `log_scales`."""
        posterior = scipy.special.softmax(self.log_likelihood, axis=0) * scale_posterior[:, None]

        def compute_moments(mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            # Variances are averaged geometrically, so that improbable scales do not dominate.
            expected = np.sum(posterior * mean, axis=(0, 1))
            log_variance = np.log(np.maximum(variance, 0) + (mean - expected) ** 2 + 1e-12)
            return expected, np.exp(np.sum(posterior * log_variance, axis=(0, 1)))

        hologram, common, camera = self._hologram, self._common, self._camera
        explained = hologram * (hologram * self._own_precision + 2 * common * self._cross_precision)
        light, light_variance = compute_moments(
            hologram * self._own_score + common * self._shared_score,
            hologram + common - explained - common**2 * self._shared_precision,
        )
        camera_error, camera_variance = compute_moments(
            camera * self._shared_score, camera - camera**2 * self._shared_precision
        )
        return ErrorEstimate(
            light=light,
            light_variance=light_variance,
            camera=camera_error,
            camera_variance=camera_variance,
            twin_scale=float(np.exp(scale_posterior @ self._log_twin_scale)),
            reference_variance=np.sum(posterior * self._reference_variance, axis=(0, 1)),
        )


def _select_spots(record: _PerSpotRecord, index: np.ndarray) -> _PerSpotRecord:
    return replace(record, **{name: values[index] for name, values in vars(record).items()})


def predict_photometry_errors(
    average: ReadingAverage, prior: ErrorVariances, profiles: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance (n,) of each spot's photometric error, given the readings of the other spots.

    The error is a sum of `profiles` (k, n) with unknown coefficients of about 1. It grows alike for all faint spots,
    so they determine it for each other.
    """
    unexplained = _PROFILE_ERROR_FRACTION**2 * np.sum(profiles**2, axis=0)
    weight = _compute_robust_weights(average, prior)
    weight = 1 / np.maximum(1 / weight - prior.photometry + unexplained, 1e-10)
    design = np.vstack([profiles, np.ones(len(weight))]).T
    outer = weight[:, None, None] * design[:, :, None] * design[:, None]
    moments = (weight * (average.log_ratio - np.average(average.log_ratio, weights=weight)))[:, None] * design
    covariance = np.linalg.inv(outer.sum(axis=0) - outer + np.diag([*np.ones(len(profiles)), 1e-3]))[:, :-1]
    coefficients = np.einsum("nkl,nl->nk", covariance, moments.sum(axis=0) - moments)
    variance = np.einsum("kn,nkl,ln->n", profiles, covariance[..., :-1], profiles)
    return np.sum(coefficients * profiles.T, axis=1), variance + unexplained


def subtract_robust_mean(average: ReadingAverage, prior: ErrorVariances) -> np.ndarray:
    """Return the log ratios (n,) of `average` without the frame's constant."""
    return average.log_ratio - np.average(average.log_ratio, weights=_compute_robust_weights(average, prior))


def _compute_robust_weights(average: ReadingAverage, prior: ErrorVariances) -> np.ndarray:
    """Return the inverse variances (n,) of the readings, lowered for outliers."""
    variance = average.variance + prior.hologram + prior.common + prior.response + prior.photometry
    weight, has_reading = 1 / variance, average.variance <= average.variance.min() + 1
    for _ in range(4):
        squared_error = (average.log_ratio - np.average(average.log_ratio, weights=weight)) ** 2 / variance
        weight = 1 / variance / (1 + squared_error / (9 * max(np.median(squared_error[has_reading]), 1)))
    return weight


def _compute_excess_variance(count: np.ndarray, scatter: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return the variance (n,) of one reference beyond what the modelled `variance` can explain."""
    ratio = np.sum(scatter / (variance + 1e-10)) / max(np.maximum(count - 1, 0).sum(), 1)
    return max(ratio - _MAX_SCATTER_RATIO, 0) * variance


def _summarize_references(references: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each spot's count, mean and sum of squared deviations, for readings (holograms, n) of `variance` (n,)."""
    is_valid = np.isfinite(references)
    count, weight, readings = is_valid.sum(axis=0), is_valid / (variance + 1e-10), np.nan_to_num(references)
    mean = np.zeros(len(variance))
    for _ in range(3):
        constants = np.sum(weight * (readings - mean), axis=1) / (weight.sum(axis=1) + 1e-30)
        centred = (readings - constants[:, None]) * is_valid
        mean = centred.sum(axis=0) / np.maximum(count, 1)
    scatter = np.sum(is_valid * (centred - mean) ** 2, axis=0)
    return count, mean - (np.median(mean[count > 0]) if count.any() else 0), scatter
