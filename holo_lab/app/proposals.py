"""The image methods together: the choice that `auto` makes, and the remedies that need another method or window."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count

from holo_lab.app.aperture.hologram_jobs import ApertureJobs
from holo_lab.app.context import LabContext
from holo_lab.app.holograms.methods import (
    AUTO_METHOD,
    IMAGE_FAMILIES,
    METHODS,
    HologramMethod,
    MethodFamily,
    get_method,
)
from holo_lab.app.holograms.pipeline import ImageMethodRunner, TargetSource
from holo_lab.app.holograms.request import HologramRequest
from holo_lab.app.holograms.results import ImageResult
from holo_lab.app.whole_panel.jobs.shaping import BeamShapingJobs
from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.core.jobs import Job
from holo_lab.core.records import Roi
from holo_lab.models.aperture.feasibility import SHAPE_CAUSES
from holo_lab.models.aperture.solver import Target

MAX_AUTO_TWIN_NRMSE = 0.05
"""`auto` uses `twin` if it meets every target within this NRMSE, without the target's own noise."""


class ProposalRunner:
    """The `ImageMethodRunner` of one call of `Lab.propose`.

    Args:
        context: The shared state.
        aperture: Runs the aperture methods.
        panel: Runs the beam shaping methods.
        method_name: The name of an image method, or "auto".
        solution_count: The requested number of solutions.
        window: The requested window, if any.

    Attributes:
        method: The method of the request. `auto` may replace `twin` by `free` once it has seen the targets.
        window: The window of the request.
    """

    def __init__(
        self,
        context: LabContext,
        aperture: ApertureJobs,
        panel: BeamShapingJobs,
        method_name: str,
        solution_count: int,
        window: Roi | None,
    ) -> None:
        self._context, self._aperture, self._panel = context, aperture, panel
        self._source: TargetSource = ""
        self._targets: Iterable[Target] = ()
        self._may_use_free, self.window = False, window
        if method_name != AUTO_METHOD:
            self.method = get_method(method_name, *IMAGE_FAMILIES, allow_auto=True)
            return
        if window == context.calibration.geometry.readout.roi:
            self.window = None
        self.method = METHODS[aperture.get_service().get_default_method()]
        if solution_count == 1 and panel.get_context(offline=True).panel_calibration:
            self._may_use_free = self.method.name == "twin" and self.window is None
            self.method = self.method if self._may_use_free else METHODS["free"]

    def prepare_targets(self, source: TargetSource, request: HologramRequest, job: Job) -> tuple[int, Iterable[Target]]:
        """Validate `request` and every target without opening a device, and return (target count, targets)."""
        target_count, self._targets = self._get_runner(request.method).prepare_targets(source, request, job)
        self._source = source
        return target_count, self._targets

    def open_solver(
        self, request: HologramRequest, bench: DriftCompensatedBench | None, job: Job
    ) -> Callable[[Target], ImageResult]:
        """Choose the method, and return the function that computes a target's result and shows it on `bench`."""
        if self._may_use_free and not self._is_twin_sufficient(request, bench.relative_power if bench else 1.0, job):
            request = replace(request, method=METHODS["free"])
        solve_target, indices = self._get_runner(request.method).open_solver(request, bench, job), count()
        # A remedy is checked by solving again, so in a stack only the first target that needs one gets it.
        may_add_remedy = request.method.name in ("twin", "free")

        def solve_with_remedy(target: Target) -> ImageResult:
            nonlocal may_add_remedy
            result, index = solve_target(target), next(indices)
            if not (may_add_remedy and result.shortfall and SHAPE_CAUSES & set(result.shortfall.causes)):
                return result
            may_add_remedy, start_s = False, time.perf_counter()
            shortfall = self._panel.add_remedy(result.shortfall, self._source, index, request, job)
            result = replace(result, shortfall=shortfall, seconds=result.seconds + time.perf_counter() - start_s)
            if bench:
                self._context.display.register_result(result)
            return result

        return solve_with_remedy

    def _get_runner(self, method: HologramMethod) -> ImageMethodRunner:
        return self._aperture if method.family is MethodFamily.APERTURE else self._panel

    def _is_twin_sufficient(self, request: HologramRequest, relative_power: float, job: Job) -> bool:
        service = self._aperture.get_service()
        for target in self._targets:
            job.run_checkpoint()
            if not service.can_meet_target(target, MAX_AUTO_TWIN_NRMSE, relative_power, request.seed):
                return False
        return True
