"""Resuming a procedure from its cached frames."""

import pytest

from holo_lab import Job
from holo_lab.calibration.common.frame_cache import ResumableCapture, run_resumably
from holo_lab.calibration.common.stability_check import BenchChangedError


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_changed_bench_restarts_only_a_resumed_procedure(small_lab, tmp_path, is_resumed):
    bench, directory, values = small_lab.session.bench, tmp_path / "cache", iter([1.0, 2.0])
    if is_resumed:
        ResumableCapture(bench, Job(), directory).measure_scalar("position", lambda: next(values))

    def run_procedure(capture):
        if (position := capture.measure_scalar("position", lambda: next(values))) == 1:
            raise BenchChangedError("The beam moved.")
        return position

    if is_resumed:
        assert run_resumably(bench, Job(), directory, run_procedure) == 2
    else:
        with pytest.raises(BenchChangedError):
            run_resumably(bench, Job(), directory, run_procedure)
