"""Find the pupil radius and the LED spacing that the frames show, if they contradict the stated ones.

Frames determine only these two numbers, in cycles per pixel. Several stated lengths enter each, so a contradiction is
an error that names the candidates: a silent correction could give the result a wrong pixel size.
"""

import logging
from dataclasses import replace
from itertools import product

import numpy as np

from holo_lab.core.errors import InputError
from holo_lab.models.ptychography.disc_detection import PupilDiscs
from holo_lab.models.ptychography.geometry import ScanGeometry
from holo_lab.models.ptychography.led_order import ORIENTATIONS
from holo_lab.models.ptychography.solvers.automatic import MIN_CALIBRATION_OVERLAP
from holo_lab.models.ptychography.solvers.geometry_probe import GeometryProbe

_logger = logging.getLogger(__name__)
_MAX_CALIBRATED_LOG_FACTOR = 0.14
"""The solver corrects a radius or a spacing whose factor has a logarithm within this."""
_TRIAL_RADII = np.geomspace(0.1, 0.5, 9)
MAX_PLAUSIBLE_FRACTION = 0.5
"""A `GeometryProbe` score above this does not support a geometry."""


def _rescale_scan(scan: ScanGeometry, radius: float, spacing_factor: float) -> ScanGeometry:
    """Return `scan` with a pupil of `radius` cycles per pixel, and its window centres times `spacing_factor`."""
    return replace(scan, pixel_m=scan.pixel_m * spacing_factor).with_pupil_radius(radius)


def _list_orientations(scan: ScanGeometry) -> list[ScanGeometry]:
    return [replace(scan, positions_m=scan.positions_m @ matrix) for matrix in ORIENTATIONS.values()]


def validate_scale_by_discs(stated: ScanGeometry, measured: np.ndarray, stated_score: float) -> None:
    """Raise `InputError` if discs of another radius or spacing score far above `stated_score`.

    `measured` holds amplitudes (frames, size, size).
    """
    discs = PupilDiscs.from_amplitudes(measured, None)
    if stated_score > 0.75 * discs.max_score or not discs.is_significant(discs.max_score):
        return
    # The outermost bright-field LED is within the pupil's outer half.
    reach = np.percentile(np.hypot(*stated.window_centres[discs.frame_indices].T), 90) + 1e-9
    factors = discs.pupil_radius / reach * np.array([0.5, 0.62, 0.77, 0.95])
    candidates = [
        discs.fit_pose(_rescale_scan(scan, discs.pupil_radius, factor))
        for scan, factor in product(_list_orientations(stated), factors)
    ]
    best = max(candidates, key=discs.score_scan)
    score = discs.score_scan(best)
    if discs.is_significant(score) and score > 1.25 * stated_score and (error := _describe_mismatch(stated, best)):
        probe = GeometryProbe(stated, measured)
        if probe.score_scan(best) < 1.1 * probe.score_scan(stated):
            _logger.warning("Disc score: %.2f as stated, and %.2f at another scale.", stated_score, score)
            raise error


def validate_scale_by_probe(stated: ScanGeometry, measured: np.ndarray) -> None:
    """Raise `InputError` if another radius or spacing predicts left-out frames far better than `stated` does."""
    probe = GeometryProbe(stated, measured)
    brightness = np.mean(measured[:, ::3, ::3] ** 2, axis=(1, 2))
    bright_count = np.count_nonzero(brightness > 0.5 * np.sort(brightness)[-3:].mean())
    # The pupil's edge lies between the last bright frame and the first dark one.
    edge_radii = float(np.sort(stated.off_axis_radii)[bright_count - 1 : bright_count + 1].mean())
    is_edge_as_stated = bright_count == len(measured) or abs(np.log(edge_radii + 1e-9)) < 0.1
    candidates = [
        _rescale_scan(stated, radius, radius / stated.pupil_radius / ratio)
        for radius, ratio in product(_TRIAL_RADII, [1.0] if is_edge_as_stated else [1.0, edge_radii + 1e-9])
    ]
    candidates = [scan for scan in candidates if scan.overlap >= MIN_CALIBRATION_OVERLAP and scan.upsampling <= 16]
    if not candidates:
        return
    score, best = min(
        ((probe.score_scan(scan), scan) for scan in _list_orientations(min(candidates, key=probe.score_scan))),
        key=lambda entry: entry[0],
    )
    stated_score = probe.score_scan(stated)
    if score < min(MAX_PLAUSIBLE_FRACTION, 0.6 * stated_score) and (error := _describe_mismatch(stated, best)):
        _logger.warning("Unexplained contrast: %.2f as stated, and %.2f at another scale.", stated_score, score)
        raise error


def _describe_mismatch(stated: ScanGeometry, found: ScanGeometry) -> InputError | None:
    """Return an error that names the likely wrong parameters, or None if the solver can calibrate the difference."""
    radius_factor = found.pupil_radius / stated.pupil_radius
    spacing_factor = float(np.sqrt(found.window_centres.var(axis=0).sum() / stated.window_centres.var(axis=0).sum()))
    is_radius_wrong, is_spacing_wrong, is_ratio_wrong = (
        np.abs(np.log([radius_factor, spacing_factor, radius_factor / spacing_factor])) > _MAX_CALIBRATED_LOG_FACTOR
    )
    if not is_radius_wrong and not is_spacing_wrong:
        return None
    assert stated.na is not None
    if not is_ratio_wrong:
        cause = (
            f"the pixel size, the magnification or the wavelength: a pixel of "
            f"{stated.pixel_m * radius_factor * 1e6:.3g} "
            f"µm at the sample would fit, and so would {stated.wavelength_m / radius_factor * 1e9:.0f} nm"
        )
    elif not is_spacing_wrong:
        cause = f"the NA: {stated.na * radius_factor:.2g} would fit"
    elif not is_radius_wrong:
        cause = f"the LEDs' height or pitch: a height of {stated.height_m / spacing_factor * 1e3:.0f} mm would fit"
    else:
        cause = (
            "more than one of the NA, the pixel size, the magnification, the wavelength and the LEDs' height or pitch"
        )
    return InputError(
        f"The geometry contradicts the frames. They show about {radius_factor:.2g} times the stated NA × pixel size / "
        f"wavelength, and {spacing_factor:.2g} times the stated LED angles × pixel size / wavelength. Check {cause}."
    )
