"""Waiting for the bench's thermal drift to end."""

from collections.abc import Iterator

import numpy as np

from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.calibration.common.registration import RegistrationResult
from holo_lab.core.errors import OpticalSignalError
from holo_lab.core.jobs import Job

_INTERVAL_S, _TREND_SAMPLE_COUNT, _TIMEOUT_S = 30, 11, 2 * 3600


def wait_for_warm_up(compensated_bench: DriftCompensatedBench, job: Job) -> Iterator[RegistrationResult]:
    """Yield a measurement of the drift reference every 30 s, until position and power have been stable for 5 min.

    Raises:
        OpticalSignalError: They are not stable after two hours.
    """
    bench, reference = compensated_bench.bench, compensated_bench.geometry.reference
    max_trend = np.array([max(0.1, 2 * reference.jitter_px)] * 2 + [max(0.005, 2 * reference.power_noise)])
    samples = []
    for elapsed_s in range(0, _TIMEOUT_S, _INTERVAL_S):
        steered_xy = compensated_bench.drift_xy
        registration = compensated_bench.measure_reference()
        bench.show_idle_pattern()
        yield registration
        (x_px, y_px), power = steered_xy + registration.shift_xy, registration.power_ratio
        samples.append([x_px, y_px, power])
        if len(samples) >= _TREND_SAMPLE_COUNT:
            trend = abs(np.polyfit(np.linspace(0, 1, _TREND_SAMPLE_COUNT), samples[-_TREND_SAMPLE_COUNT:], 1)[0])
            if (trend < max_trend).all():
                return
        job.report_progress("preheating", minutes=elapsed_s / 60, x_px=x_px, y_px=y_px, power=power)
        for _ in range(10 * _INTERVAL_S):
            bench.clock.sleep(0.1)
            job.run_checkpoint()
    raise OpticalSignalError(
        f"The spot is still moving after two hours of preheating: by {trend[:2].max():.2f} px and {trend[2]:.1%} of "
        f"its power in five minutes, where the limits are {max_trend[0]:.2f} px and {max_trend[2]:.1%}. Look for a "
        "draught or a loose mount, or acquire without preheating: slow drift is compensated anyway."
    )
