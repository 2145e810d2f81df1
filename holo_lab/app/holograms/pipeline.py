"""From target images to saved results: the steps that all image methods share."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from holo_lab.app.hardware.session import Session
from holo_lab.app.holograms.methods import MethodFamily
from holo_lab.app.holograms.request import HologramRequest
from holo_lab.app.holograms.result_files import HOLOGRAM_RESULT, list_image_result_files, write_result_files
from holo_lab.app.holograms.results import ImageResult
from holo_lab.app.io.result_writer import SequenceWriter
from holo_lab.core.jobs import Job
from holo_lab.models.aperture.solver import Target

if TYPE_CHECKING:
    from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench

TargetSource = str | Path | np.ndarray | Target


class ImageMethodRunner(Protocol):
    """Runs the image methods of one `MethodFamily`."""

    def prepare_targets(self, source: TargetSource, request: HologramRequest, job: Job) -> tuple[int, Iterable[Target]]:
        """Validate `request` and every target without opening a device, and return (target count, targets)."""

    def open_solver(
        self, request: HologramRequest, bench: "DriftCompensatedBench | None", job: Job
    ) -> Callable[[Target], ImageResult]:
        """Return the function that computes a target's result, and shows it on `bench` unless that is None."""


def iter_image_results(
    session: Session,
    open_bench: Callable[[], "DriftCompensatedBench"],
    runner: ImageMethodRunner,
    source: TargetSource,
    output_directory: str | Path | None,
    request: HologramRequest,
    job: Job,
) -> Iterator[ImageResult]:
    """Yield a result for each target in `source`, and save it if there is an `output_directory`.

    The request, the targets and the output directory are all validated before `open_bench` is called.
    """
    target_count, targets = runner.prepare_targets(source, request, job)
    writer = None
    if output_directory is not None:
        file_names = list_image_result_files(
            has_f=request.method.family is MethodFamily.APERTURE,
            is_measured=request.uses_camera,
            alternative_count=request.hologram_count - 1,
        )
        writer = SequenceWriter(output_directory, HOLOGRAM_RESULT, file_names, [source], target_count)
    solve_target = runner.open_solver(request, None if request.offline else open_bench(), job)

    def iter_results() -> Iterator[ImageResult]:
        for index, target in enumerate(targets):
            job.report_progress("proposing", index, target_count)
            yield solve_target(target)

    yield from writer.write_each(iter_results(), partial(write_result_files, session)) if writer else iter_results()
