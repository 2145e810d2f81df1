"""Check the stated LED geometry against the frames before a reconstruction, and correct it where they are decisive."""

import logging
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np

from holo_lab.core.errors import InputError, Remedy
from holo_lab.models.ptychography.disc_detection import PupilDiscs
from holo_lab.models.ptychography.forward_model import MicroscopeModel
from holo_lab.models.ptychography.geometry import ScanGeometry
from holo_lab.models.ptychography.led_order import find_led_axes, iter_alternative_orders
from holo_lab.models.ptychography.scale_check import (
    MAX_PLAUSIBLE_FRACTION,
    validate_scale_by_discs,
    validate_scale_by_probe,
)
from holo_lab.models.ptychography.solvers.automatic import MIN_CALIBRATION_OVERLAP, AutomaticSolver
from holo_lab.models.ptychography.solvers.geometry_probe import GeometryProbe

_logger = logging.getLogger(__name__)
_MIN_PROBE_FRAME_COUNT = 9
_CONCLUSIVE_PROBE_SCORE = 0.25
_DECISIVE_PROBE_RATIO = 0.8
"""One order is preferred if it leaves less than this fraction of another's unexplained contrast."""


class LedCheckStatus(StrEnum):
    """The outcome of the check. The values appear under the JSON key `led_check`."""

    CONFIRMED = auto()
    CORRECTED = auto()
    DOUBTFUL = auto()
    UNCHECKED = auto()


@dataclass(frozen=True, kw_only=True)
class LedCheckResult:
    """The geometry to reconstruct with, and a message for the user."""

    nominal_scan: ScanGeometry
    """The stated LED positions, in the corrected order and orientation."""
    fitted_scan: ScanGeometry
    """`nominal_scan` in the pose that the frames show."""
    status: LedCheckStatus
    message: str


class _LedOrderCandidate(NamedTuple):
    description: str
    nominal: ScanGeometry
    fitted: ScanGeometry


def check_led_geometry(stated: ScanGeometry, measured: np.ndarray, correct: bool = True) -> LedCheckResult:
    """Check the LED order and orientation, fit the array's pose, and measure the NA if none is stated.

    Args:
        stated: The dataset's geometry.
        measured: Amplitudes (frames, size, size).
        correct: If False, a wrong order or orientation is reported but kept.

    Raises:
        InputError: The frames show another pupil radius or LED spacing than the stated one.
    """
    discs = PupilDiscs.from_amplitudes(measured, stated.pupil_radius if stated.na else None)
    nominal = stated if stated.na else stated.with_pupil_radius(discs.pupil_radius)
    if stated.is_multiplexed or stated.frame_count < 5:
        return _check_on_left_out_frames(stated, measured, correct, "that needs five frames or more, with one LED each")
    brightness = np.mean(measured[:, ::3, ::3] ** 2, axis=(1, 2))
    fitted = discs.fit_pose(nominal)
    score = discs.score_scan(fitted)
    mismatch, highest_score = None, score
    if score < 0.85 * discs.max_score or not discs.is_significant(score):
        best = _select_alternative_order(nominal, discs, brightness)
        best_score = discs.score_scan(best.fitted)
        highest_score = max(score, best_score)
        if discs.is_significant(best_score) and best_score > 1.25 * score:
            mismatch = f"The bright-field frames show that the LEDs were lit {best.description}."
            if correct:
                nominal, fitted, score = best.nominal, best.fitted, best_score
    if stated.na:
        validate_scale_by_discs(stated, measured, highest_score)
    if discs.is_significant(score) and (candidate := _resolve_led_sign_ambiguity(nominal, fitted, discs, measured)):
        mismatch = f"The bright-field frames show that the LEDs were lit {candidate.description}."
        if correct:
            nominal, fitted = candidate.nominal, candidate.fitted
    if mismatch:
        _logger.warning("%s Disc score: %.2f of at most %.2f.", mismatch, score, discs.max_score)
    if mismatch and not correct and discs.is_significant(highest_score):
        return _create_doubtful_result(nominal, mismatch)
    if not discs.is_significant(score):
        reason = "too few frames show the edge of the pupil in their spectra"
        return _check_on_left_out_frames(stated, measured, correct, reason)
    # Differences within the detector's error of one pixel are ignored, because a false offset would tilt the phase.
    frame_px = measured.shape[-1]
    if np.abs(fitted.window_centres - nominal.window_centres)[discs.frame_indices].max() * frame_px < 1:
        fitted = nominal
    if abs(discs.pupil_radius - nominal.pupil_radius) * frame_px > 1:
        fitted = fitted.with_pupil_radius(discs.pupil_radius)
    if mismatch:
        return _create_corrected_result(stated, nominal, fitted, mismatch)
    message = f"{len(discs.frame_indices)} bright-field frames confirm the LED order and orientation."
    return LedCheckResult(nominal_scan=nominal, fitted_scan=fitted, status=LedCheckStatus.CONFIRMED, message=message)


def _list_plausible_orders(nominal: ScanGeometry, brightness: np.ndarray) -> list[tuple[str, ScanGeometry]]:
    """Return (description, geometry) of the distinct other orders whose inner LEDs have the highest `brightness`."""
    alternatives, known_positions_m = [], [nominal.positions_m]
    tolerance_m = 0.02 * np.ptp(nominal.positions_m)
    for description, positions_m in iter_alternative_orders(nominal.positions_m):
        if nominal.is_multiplexed and "stated" not in description:
            break
        if all(
            np.abs(positions_m - sign * known).max() > tolerance_m for known in known_positions_m for sign in (1, -1)
        ):
            alternatives.append((description, replace(nominal, positions_m=positions_m)))
            known_positions_m.append(positions_m)
    correlations = np.array([_compute_rank_correlation(scan, brightness) for _, scan in alternatives])
    is_plausible = correlations > correlations.max(initial=-1) - 0.15
    if correlations.max(initial=-1) < 0.4:  # no order explains the brightness, so only orientations are worth a trial
        is_plausible = np.array(["stated" in description for description, _ in alternatives], bool)
    return [alternatives[index] for index in np.flatnonzero(is_plausible)]


def _select_alternative_order(nominal: ScanGeometry, discs: PupilDiscs, brightness: np.ndarray) -> _LedOrderCandidate:
    """Return the order with the highest disc score among those that agree with `brightness`."""
    orders = _list_plausible_orders(nominal, brightness) or [("as stated", nominal)]
    candidates = [_LedOrderCandidate(description, scan, discs.fit_pose(scan)) for description, scan in orders]
    return max(candidates, key=lambda candidate: discs.score_scan(candidate.fitted))


def _check_on_left_out_frames(stated: ScanGeometry, measured: np.ndarray, correct: bool, reason: str) -> LedCheckResult:
    """Compare the orders and orientations by `GeometryProbe`. `reason` says why the discs do not decide."""
    if not stated.na:
        raise InputError(f"No NA is stated, and it cannot be measured: {reason}.", Remedy.SET_NUMERICAL_APERTURE)
    brightness = np.mean(measured[:, ::3, ::3] ** 2, axis=(1, 2))
    is_disordered = (
        stated.frame_count >= 5 and not stated.is_multiplexed and _compute_rank_correlation(stated, brightness) < 0.1
    )
    if stated.frame_count >= _MIN_PROBE_FRAME_COUNT and stated.overlap < MIN_CALIBRATION_OVERLAP:
        validate_scale_by_probe(stated, measured)
    elif stated.frame_count >= _MIN_PROBE_FRAME_COUNT:
        orders = _list_plausible_orders(stated, brightness)
        scans = [stated, *(scan for _, scan in orders)]
        probe = GeometryProbe(
            max(scans, key=lambda scan: round(_compute_rank_correlation(scan, brightness), 1)), measured
        )
        stated_score, scores = probe.score_scan(stated), list[float]()
        for description, scan in orders:  # the orientations of the stated order come first
            if "stated" not in description and min([stated_score, *scores]) < _CONCLUSIVE_PROBE_SCORE:
                break
            scores.append(probe.score_scan(scan))
        best_score = min(scores, default=1.0)
        _logger.info(
            "Unexplained contrast: %.2f as stated, and %.2f in the best other order.", stated_score, best_score
        )
        if best_score < min(_DECISIVE_PROBE_RATIO * stated_score, stated_score - 0.03, MAX_PLAUSIBLE_FRACTION):
            description, best = orders[int(np.argmin(scores))]
            mismatch = f"Frames left out of a fit show that the LEDs were lit {description}."
            return (
                _create_corrected_result(stated, best, best, mismatch)
                if correct
                else _create_doubtful_result(stated, mismatch)
            )
        if stated_score > MAX_PLAUSIBLE_FRACTION and not is_disordered:
            validate_scale_by_probe(stated, measured)
        if stated_score < min(_DECISIVE_PROBE_RATIO * best_score, MAX_PLAUSIBLE_FRACTION):
            message = "Frames left out of a fit confirm the LED order and orientation."
            return LedCheckResult(
                nominal_scan=stated, fitted_scan=stated, status=LedCheckStatus.CONFIRMED, message=message
            )
        reason += ", and no order predicts left-out frames clearly better than the others"
    if is_disordered:
        return _create_doubtful_result(stated, "The brightest frames are not those of the LEDs nearest to the axis.")
    message = f"The LED order and orientation could not be checked: {reason}."
    return LedCheckResult(nominal_scan=stated, fitted_scan=stated, status=LedCheckStatus.UNCHECKED, message=message)


def _create_doubtful_result(scan: ScanGeometry, mismatch: str) -> LedCheckResult:
    message = f"{mismatch} The stated order was used: check the order of the LEDs and of the frames."
    return LedCheckResult(nominal_scan=scan, fitted_scan=scan, status=LedCheckStatus.DOUBTFUL, message=message)


def _create_corrected_result(
    stated: ScanGeometry, nominal: ScanGeometry, fitted: ScanGeometry, mismatch: str
) -> LedCheckResult:
    message = (
        f"{mismatch} That order was used instead of the file's. A further rotation by 180 degrees fits equally "
        "well, so the sign of the phase is unknown: correct the file to determine it."
    )
    if axes := find_led_axes(stated.positions_m, nominal.positions_m):
        message += f' Relative to the stated positions, the geometry key is led_axes = "{axes[0]}" or "{axes[1]}".'
        if "+y+x" in axes:
            message += " An HDF5 file may give `encoder` as (x, y), whereas holo-lab reads (row, column)."
    return LedCheckResult(nominal_scan=nominal, fitted_scan=fitted, status=LedCheckStatus.CORRECTED, message=message)


def _resolve_led_sign_ambiguity(
    nominal: ScanGeometry, fitted: ScanGeometry, discs: PupilDiscs, measured: np.ndarray
) -> _LedOrderCandidate | None:
    """Return an order with the same discs and a much lower residual, if there is one.

    A frame's discs do not distinguish its LED from the opposite one, so only a fit detects a reversed central row.
    """

    def compute_fit_residual(scan: ScanGeometry) -> float:
        microscope = MicroscopeModel.create_ideal(scan, measured.shape[-1])
        return AutomaticSolver(measured, lambda *_: None).fit_bright_field(microscope).get_residual(measured)

    centre_m = nominal.positions_m.mean(axis=0)
    nominal_offsets_m = (nominal.positions_m - centre_m)[discs.frame_indices]
    tolerance_m = 0.1 * np.hypot(*nominal_offsets_m.T).max()
    candidates = []
    for description, positions_m in iter_alternative_orders(nominal.positions_m):
        offsets_m = (positions_m - centre_m)[discs.frame_indices]
        is_same, is_opposite = (np.hypot(*(offsets_m - sign * nominal_offsets_m).T) < tolerance_m for sign in (1, -1))
        if np.mean(is_same | is_opposite) > 0.6 and not is_same.all() and not is_opposite.all():
            scan = replace(nominal, positions_m=positions_m)
            candidate = _LedOrderCandidate(description, scan, discs.fit_pose(scan))
            if discs.score_scan(candidate.fitted) > 0.9 * discs.score_scan(fitted):
                candidates.append((compute_fit_residual(candidate.fitted), candidate))
    best = min(candidates, key=lambda entry: entry[0], default=None)
    return best[1] if best and best[0] < 0.7 * compute_fit_residual(fitted) else None


def _compute_rank_correlation(scan: ScanGeometry, brightness: np.ndarray) -> float:
    """Return the rank correlation between the frames' `brightness` and their proximity to the optical axis."""
    ranks = [np.argsort(np.argsort(values)) for values in (brightness, -scan.off_axis_radii)]
    return float(np.corrcoef(np.array(ranks, float))[0, 1])
