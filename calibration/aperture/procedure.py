"""Calibration of the aperture: of an unknown bench, as a refresh, or from stored frames."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from holo_lab.calibration.aperture.validation import validate_twin
from holo_lab.calibration.common.drift_compensation import BEAM_BLOCKED_MESSAGE, DriftCompensatedBench
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.calibration.common.records import ApertureCalibration, BenchGeometry, CalibrationFrames, DriftReference
from holo_lab.calibration.common.registration import create_reference_pattern
from holo_lab.calibration.geometry.procedure import (
    WORKING_PEAK_FRACTION,
    GeometryResult,
    calibrate_geometry,
    measure_working_readout,
    verify_geometry,
)
from holo_lab.core.errors import BeamBlockedError, OpticalSignalError, Remedy
from holo_lab.core.jobs import Job
from holo_lab.core.records import Readout
from holo_lab.core.settings import CalibrationThresholds
from holo_lab.core.storage import get_timestamp
from holo_lab.core.worker.process import WorkerModule
from holo_lab.models.aperture.encoding import HologramEncoder
from holo_lab.models.aperture.frame_set import FrameSet
from holo_lab.models.aperture.prediction import ImagePredictor
from holo_lab.models.aperture.sampling import PatternSampler
from holo_lab.models.aperture.twin import ApertureTwin

if TYPE_CHECKING:
    from holo_lab.models.aperture import twin_fit
else:
    twin_fit = WorkerModule("holo_lab.models.aperture.twin_fit")

VALIDATION_STAGE = "validating on held-out frames"
_INITIAL_FRAME_COUNT = 24
_ROUND_FRAME_COUNTS = (38, 60, 100, 100)
_FRAME_BUDGET = 225
"""Only a rejected twin gets a round that ends beyond this. It leaves 75 of 300 frames for the whole panel."""
_HELD_OUT_COUNT, _REPEAT_COUNT = 10, 5
_ELEMENT_COUNTS = (4, 2, 8, 4, 16, 6)
"""The mean numbers of non-zero elements, used cyclically. Solved f-matrices are denser than sampled ones."""


def calibrate_aperture(
    capture: ResumableCapture,
    reduce_current: Callable[[], AbstractContextManager[object]],
    previous: BenchGeometry | None = None,
) -> CalibrationFrames:
    """Calibrate the geometry, then alternate between capturing and fitting until the twin stops improving.

    The arguments are those of `calibrate_geometry`.
    """
    initial = calibrate_geometry(capture, reduce_current, previous)
    with initial.reference_frame.diagnose_on_error(capture.bench):
        return _calibrate_twin(capture, initial)


def _calibrate_twin(capture: ResumableCapture, initial: GeometryResult) -> CalibrationFrames:
    bench, encoder, readout = capture.bench, initial.encoder, initial.readout
    on_step = _create_step_callback(capture.job)
    frame_sets = [_capture_frames(capture, encoder, readout, _sample_patterns(encoder.grid, _INITIAL_FRAME_COUNT, 0))]
    fit, previous_error = twin_fit.fit_twin(frame_sets, on_step, step_count=120), np.inf
    is_accepted = False
    for round_number, frame_count in enumerate(_ROUND_FRAME_COUNTS, 1):
        if is_accepted and capture.frame_count + frame_count + _HELD_OUT_COUNT + _REPEAT_COUNT + 4 > _FRAME_BUDGET:
            break
        encoder = replace(encoder, px_per_cycle=fit.px_per_cycle, correction_rad=fit.twin.fit_wavefront_correction())
        brightness_ratio = _predict_peak_fraction(fit.twin, encoder, readout) / WORKING_PEAK_FRACTION
        readout = measure_working_readout(capture, encoder, readout, brightness_ratio)
        patterns = _sample_patterns(encoder.grid, frame_count, round_number)
        frame_sets.append(_capture_frames(capture, encoder, readout, patterns))
        # A poor fit may be a local minimum, so only the first round continues from the previous fit.
        fit = twin_fit.fit_twin(frame_sets, on_step, fit if round_number == 1 else None)
        encoder = replace(encoder, px_per_cycle=fit.px_per_cycle)
        held_out, repeats = _capture_validation_frames(
            capture, encoder, readout, _HELD_OUT_COUNT, _REPEAT_COUNT, seed=round_number
        )
        validation = validate_twin(fit.twin, encoder, frame_sets[-1], held_out, repeats, bench.settings.calibration)
        if validation.rejection_reason:  # a changed bench invalidates the geometry, and more frames would not help
            initial.reference_frame.verify_unchanged(bench)
        error = validation.model_error
        if error < max(0.025, 0.35 * validation.noise_floor_nrmse) or error > 0.85 * previous_error:
            break
        previous_error, is_accepted = error, not validation.rejection_reason
    if validation.rejection_reason:  # discard everything that was derived from the rejected twin
        readout = measure_working_readout(capture, initial.encoder, initial.readout, 0.5 / WORKING_PEAK_FRACTION)
        geometry = verify_geometry(capture, initial.encoder, readout)
    else:
        reference = _predict_reference(fit.twin, encoder)
        geometry = BenchGeometry(
            bench=bench.identity, encoder=encoder, readout=readout, settle_s=bench.settle_s, reference=reference
        )
    calibration = ApertureCalibration(
        created=get_timestamp(),
        geometry=replace(geometry, usable_field=initial.usable_field),
        frame_count=capture.frame_count,
        twin=None if validation.rejection_reason else fit.twin,
        validation=validation,
        response=initial.response,
        beam_centre_xy=initial.beam_centre_xy,
    )
    return CalibrationFrames(calibration=calibration, fitted=tuple(frame_sets), held_out=held_out, repeats=repeats)


def refresh_calibration(
    compensated_bench: DriftCompensatedBench, previous: ApertureCalibration, twin: ApertureTwin, job: Job
) -> CalibrationFrames:
    """Update `twin`, that of `previous`, from about 20 frames. The ROI, aperture and phase response are unchanged.

    Raises:
        OpticalSignalError: The updated twin fails validation.
    """
    bench = compensated_bench.bench
    initial_frame_count = bench.frame_count
    compensated_bench.acquire_reference()
    capture, encoder, readout = ResumableCapture(bench, job), compensated_bench.encoder, compensated_bench.readout
    if abs(np.log(compensated_bench.relative_power)) > 0.15:
        readout = measure_working_readout(capture, encoder, readout, compensated_bench.relative_power)
    frame_sets = (_capture_frames(capture, encoder, readout, _sample_patterns(encoder.grid, 13, 0)),)
    twin = twin_fit.update_twin(frame_sets, _create_step_callback(job), twin)
    corrected_encoder = replace(encoder, correction_rad=twin.fit_wavefront_correction())
    # A corrected spot is brighter, and must not approach saturation at the unchanged exposure.
    if _predict_peak_fraction(twin, corrected_encoder, readout) < 0.87:
        encoder = corrected_encoder
    held_out, repeats = _capture_validation_frames(capture, encoder, readout, 4, 2, seed=0)
    validation = validate_twin(twin, encoder, frame_sets[-1], held_out, repeats, bench.settings.calibration)
    if validation.rejection_reason:
        raise OpticalSignalError(
            f"A refresh is not enough: {validation.rejection_reason} The previous calibration remains in use.",
            Remedy.CALIBRATE,
        )
    reference = _predict_reference(twin, encoder)
    calibration = replace(
        previous,
        created=get_timestamp(),
        geometry=replace(previous.geometry, encoder=encoder, readout=readout, reference=reference),
        frame_count=bench.frame_count - initial_frame_count,
        twin=twin,
        validation=validation,
    )
    return CalibrationFrames(calibration=calibration, fitted=frame_sets, held_out=held_out, repeats=repeats)


def refit_calibration(
    geometry: BenchGeometry,
    fitted: Sequence[FrameSet],
    held_out: FrameSet,
    repeats: FrameSet | None,
    thresholds: CalibrationThresholds,
    job: Job,
) -> CalibrationFrames:
    """Fit a twin to stored frames, as named in `CalibrationFrames`, without a bench.

    The twin's gain is that of the frames, so their encoder and exposure replace those of `geometry`.
    """
    fit = twin_fit.fit_twin(fitted, _create_step_callback(job))
    encoder = replace(held_out.encoder, px_per_cycle=fit.px_per_cycle)
    validation = validate_twin(fit.twin, held_out.encoder, fitted[-1], held_out, repeats, thresholds)
    if not validation.rejection_reason:
        reference = _predict_reference(fit.twin, encoder)
        geometry = replace(geometry, encoder=encoder, readout=held_out.readout, reference=reference)
    calibration = ApertureCalibration(
        created=get_timestamp(),
        geometry=geometry,
        frame_count=sum(map(len, (*fitted, held_out, repeats or ()))),
        twin=None if validation.rejection_reason else fit.twin,
        validation=validation,
    )
    return CalibrationFrames(calibration=calibration, fitted=tuple(fitted), held_out=held_out, repeats=repeats)


def _create_step_callback(job: Job) -> Callable[[], None]:
    return lambda: job.report_progress("fitting the twin")


def _sample_patterns(grid: int, pattern_count: int, seed: int) -> np.ndarray:
    samplers = [PatternSampler.from_element_count(count, grid, 7_000_000 + seed) for count in _ELEMENT_COUNTS]
    return np.array([samplers[index % len(samplers)].sample_pattern(index)[0] for index in range(pattern_count)])


def _capture_frames(
    capture: ResumableCapture,
    encoder: HologramEncoder,
    readout: Readout,
    patterns: np.ndarray,
    stage: str = "capturing frames for the twin",
) -> FrameSet:
    capture.stage = stage
    frames = [capture.capture_frame(encoder.encode_gray_levels(f), readout.roi, readout.exposure_s) for f in patterns]
    frame_set = FrameSet(encoder=encoder, readout=readout, f=patterns, raw=np.array(frames))
    # The fourth brightest pixel is insensitive to new hot pixels.
    peak_counts = np.sort(frame_set.images.reshape(len(patterns), -1))[:, -4].min()
    peak_fraction = (peak_counts - 3 * readout.dark_noise_counts) / readout.full_scale
    if peak_fraction < (thresholds := capture.bench.settings.calibration).min_peak_fraction:
        raise BeamBlockedError(
            f"{BEAM_BLOCKED_MESSAGE} A frame peaks at {max(peak_fraction, 0):.4f} of full scale beyond its noise, and "
            f"{thresholds.format_limit('min_peak_fraction')}."
        )
    return frame_set


def _capture_validation_frames(
    capture: ResumableCapture,
    encoder: HologramEncoder,
    readout: Readout,
    held_out_count: int,
    repeat_count: int,
    seed: int,
) -> tuple[FrameSet, FrameSet]:
    """Return held-out frames, and repeats of the first `repeat_count`, which are captured in reverse order."""
    sampled = _sample_patterns(encoder.grid, held_out_count - 1, 100 + seed)
    patterns = np.concatenate([create_reference_pattern(encoder.grid)[None], sampled])
    held_out = _capture_frames(capture, encoder, readout, patterns, VALIDATION_STAGE)
    return held_out, _capture_frames(capture, encoder, readout, patterns[:repeat_count][::-1], VALIDATION_STAGE)[::-1]


def _predict_peak_fraction(twin: ApertureTwin, encoder: HologramEncoder, readout: Readout) -> float:
    """Return a single spot's peak as a fraction of full scale, and at least 0.1."""
    return max(float(ImagePredictor(twin, encoder).predict_central_spot().max()) / readout.full_scale, 0.1)


def _predict_reference(twin: ApertureTwin, encoder: HologramEncoder) -> DriftReference:
    """Return the twin's image of the reference pattern: it has no noise, and makes drift relative to the twin."""
    f = create_reference_pattern(encoder.grid)
    image = ImagePredictor(twin, encoder)(f)
    return DriftReference(f=f, image=image, jitter_px=twin.jitter_px, power_noise=twin.power_noise)
