"""The figures and warnings that every image result gets from a comparison with its target."""

import logging
from dataclasses import replace
from typing import TypeVar

import numpy as np

from holo_lab.app.holograms.results import ImageResult
from holo_lab.models.aperture.feasibility import InfeasibilityCause, create_miss_report
from holo_lab.models.numerics.metrics import fit_brightness_scale
from holo_lab.models.numerics.resolution import MAX_FEASIBLE_NRMSE, TargetCriterion

ResultT = TypeVar("ResultT", bound=ImageResult)
_MAX_NRMSE_RATIO, _MAX_NRMSE_DIFFERENCE = 1.5, 0.01
_logger = logging.getLogger(__name__)


def assess_result(result: ResultT, criterion: TargetCriterion, noise_energy: float) -> ResultT:
    """Return `result` with its ripple and its NRMSE at the diffraction limit, and checked against its measurement.

    Args:
        result: A result whose `reachable` and `shortfall` are the twin's.
        criterion: That of `result.target`.
        noise_energy: The expected sum of squared noise in `result.measured`, in counts².
    """
    predicted, measured = result.predicted, result.measured
    image, image_noise_energy = (predicted, 0.0) if measured is None else (measured, noise_energy)
    if image is None:
        return result
    result = replace(
        result,
        resolved_nrmse=criterion.compute_resolved_nrmse(image, image_noise_energy)
        if result.reachable and criterion.has_sharp_edges
        else None,
        predicted_ripple=None if predicted is None else criterion.compute_ripple(predicted),
        measured_ripple=None if measured is None else criterion.compute_ripple(measured),
    )
    if measured is None or not (note := _describe_disagreement(result, criterion.shape_only, noise_energy)):
        return result
    _logger.warning(note)
    result = replace(result, notes=(*result.notes, note))
    if not result.reachable or criterion.is_met_by(measured, noise_energy):
        return result
    shortfall = create_miss_report(
        InfeasibilityCause.MODEL_ERROR, "The twin meets the target, but the measured image", criterion, measured
    )
    return replace(result, reachable=False, shortfall=shortfall, resolved_nrmse=None)


def are_consistent(predicted_nrmse: float, measured_nrmse: float) -> bool:
    """Return whether the two values agree within a factor of 1.5, or within 0.01."""
    low, high = sorted((predicted_nrmse, measured_nrmse))
    return high <= max(_MAX_NRMSE_RATIO * low, low + _MAX_NRMSE_DIFFERENCE)


def _describe_disagreement(result: ImageResult, shape_only: bool, noise_energy: float) -> str | None:
    """Return a note if the measured image, or its NRMSE, is further from the prediction than noise explains."""
    predicted, measured = result.predicted, result.measured
    if predicted is None or measured is None or result.measured_nrmse is None:
        return None
    expected = predicted * fit_brightness_scale(measured, predicted) if shape_only else predicted
    model_nrmse = np.sqrt(max(np.sum((measured - expected) ** 2) - noise_energy, 0) / np.sum(expected**2))
    model_note = f"The image is {model_nrmse:.0%} off the twin's. The bench may have changed since its calibration."
    if result.predicted_nrmse is not None and not are_consistent(result.predicted_nrmse, result.measured_nrmse):
        note = f"The measured NRMSE is {result.measured_nrmse:.3f}, against {result.predicted_nrmse:.3f} predicted."
        return note if result.measured_nrmse < result.predicted_nrmse else f"{note} {model_note}"
    return model_note if model_nrmse > MAX_FEASIBLE_NRMSE else None
