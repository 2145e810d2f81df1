"""Camera feedback: measure a hologram, estimate the twin's error for it, and solve again."""

from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.calibration.common.drift_compensation import (
    MIN_SIGNAL_RATIO,
    SATURATED_MESSAGE,
    DisplayedHologram,
    DriftCompensatedBench,
    create_beam_blocked_error,
    create_reference_lost_error,
)
from holo_lab.calibration.common.registration import register_images
from holo_lab.core.errors import OpticalSignalError
from holo_lab.core.jobs import Job
from holo_lab.models.aperture.solver import ApertureSolver, Target
from holo_lab.models.numerics.metrics import compute_nrmse

_MAX_RESIDUAL_NRMSE = 0.6
_FEEDBACK_GAIN = 0.8


@dataclass(frozen=True)
class MeasuredHologram:
    """An f-matrix with its hologram, its measured image in counts, and that image's NRMSE against the target."""

    f: np.ndarray
    displayed: DisplayedHologram
    image: np.ndarray
    nrmse: float


def select_best_measured(
    compensated_bench: DriftCompensatedBench, candidates: np.ndarray, target: Target, job: Job
) -> tuple[int, MeasuredHologram]:
    """Measure all `candidates` (n, grid, grid), as Gladrow 2019 does. Display the best; return it after its index."""
    bench, readout, measurements = compensated_bench.bench, compensated_bench.readout, []
    for f in candidates:
        job.run_checkpoint()
        levels = compensated_bench.encode_gray_levels(f)
        image = bench.measure_image(levels, readout)
        if readout.is_saturated(image):
            raise OpticalSignalError(SATURATED_MESSAGE)
        displayed = DisplayedHologram(
            levels=levels,
            image=image,
            drift_xy=compensated_bench.drift_xy,
            relative_power=compensated_bench.relative_power,
        )
        measurements.append(MeasuredHologram(f=f, displayed=displayed, image=image, nrmse=target.compute_nrmse(image)))
    if compensated_bench.is_dark(measurements[-1].image):
        compensated_bench.measure_reference()  # distinguishes a blocked beam from a candidate that is dark
    best_index = int(np.argmin([measurement.nrmse for measurement in measurements]))
    bench.show_levels(measurements[best_index].displayed.levels)
    return best_index, measurements[best_index]


def refine_with_feedback(
    compensated_bench: DriftCompensatedBench,
    solver: ApertureSolver,
    f: np.ndarray,
    target: np.ndarray,
    correction_count: int,
    job: Job,
    first_measurement: MeasuredHologram | None = None,
) -> MeasuredHologram:
    """Measure `correction_count` + 1 successively corrected holograms. Display the best, and return it.

    Args:
        compensated_bench: The bench, whose drift estimate each measurement updates.
        solver: The solver for the corrections.
        f: The initial (grid, grid) f-matrix.
        target: The (roi_px, roi_px) target, in counts above the dark level.
        correction_count: The number of corrections.
        job: The job, for cancellation.
        first_measurement: An existing measurement of `f`, which saves one frame.
    """
    bench, readout = compensated_bench.bench, compensated_bench.readout
    twin_error = np.zeros_like(target)
    best: MeasuredHologram | None = None
    for iteration in range(correction_count + 1):
        job.run_checkpoint()
        power = compensated_bench.relative_power
        displayed = DisplayedHologram(
            levels=compensated_bench.encode_gray_levels(f),
            image=solver.predict_image(f, power),
            drift_xy=compensated_bench.drift_xy,
            relative_power=power,
        )
        if first_measurement and iteration == 0:
            image = first_measurement.image
        else:
            image = bench.measure_image(displayed.levels, readout)
        if readout.is_saturated(image):
            raise OpticalSignalError(SATURATED_MESSAGE)
        expected = displayed.image + twin_error
        registration = register_images(image, expected, compensated_bench.encoder.spot_px)
        is_flat = image.std() < MIN_SIGNAL_RATIO * expected.std() + 1.2 * readout.dark_noise_counts
        if is_flat and registration.power_ratio < MIN_SIGNAL_RATIO:
            raise create_beam_blocked_error(registration.power_ratio)
        if registration.residual_nrmse > _MAX_RESIDUAL_NRMSE:
            raise create_reference_lost_error("residual NRMSE", registration.residual_nrmse, _MAX_RESIDUAL_NRMSE)
        # A change of the bench invalidates the scores of earlier holograms.
        has_shifted = compensated_bench.is_significant_shift(registration, 0.5)
        has_changed = has_shifted or compensated_bench.is_power_step(registration.power_ratio)
        nrmse = float(compute_nrmse(image, target))
        if best is None or has_changed or nrmse <= best.nrmse:
            best = MeasuredHologram(f=f, displayed=displayed, image=image, nrmse=nrmse)
        compensated_bench.update_drift_estimate(registration, power)
        if iteration < correction_count:
            if not compensated_bench.is_significant_shift(registration, 2.0):
                shifted = scipy.ndimage.shift(expected, registration.shift_xy[::-1], mode="nearest")
                twin_error = twin_error + _FEEDBACK_GAIN * (image - registration.power_ratio * shifted)
            f = solver.refine_solution(f, Target(target - twin_error), compensated_bench.relative_power)
    assert best is not None
    if best.displayed is not displayed:
        bench.show_levels(best.displayed.levels)
    return best
