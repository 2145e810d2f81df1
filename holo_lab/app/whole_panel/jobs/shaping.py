"""Connects the beam shaping methods to the shared pipeline."""

from collections.abc import Callable, Iterable

import numpy as np

from holo_lab.app.holograms.arguments import WindowLike, convert_to_window
from holo_lab.app.holograms.cost import CostMeter
from holo_lab.app.holograms.methods import METHODS
from holo_lab.app.holograms.pipeline import TargetSource
from holo_lab.app.holograms.request import HologramRequest
from holo_lab.app.whole_panel.beam_shaping import BeamShaper, BeamShapingResult, read_window_targets, validate_window
from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.app.whole_panel.jobs.base import WholePanelJobs
from holo_lab.app.whole_panel.shape_remedies import add_shape_remedy
from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.records import Roi
from holo_lab.models.aperture.feasibility import InfeasibilityReport
from holo_lab.models.aperture.solver import Target


class BeamShapingJobs(WholePanelJobs):
    """The `ImageMethodRunner` of the beam shaping methods, which users run with `Lab.propose`."""

    _drawing_cache: tuple[WholePanelContext, tuple, BeamShaper] | None = None

    def draw(
        self, target: np.ndarray | Target, window: WindowLike | None = None, *, offline: bool = False
    ) -> BeamShapingResult:
        """Show a quick hologram for the shape of `target`, without measuring, to follow a drawing as it changes.

        Each call starts from the last one in the same window, and repeating a call improves its result. Drift is
        measured only if the panel is idle.

        Args:
            target: An image (height, width), which is scaled to fill the window.
            window: (x, y, width, height) in sensor px, or a result. By default the ROI.
            offline: Use no device.
        """
        lab_context, roi = self._lab_context, None if window is None else convert_to_window(window)
        request = HologramRequest(
            METHODS["free"], offline=offline, measure=False, nudge=True, window=roi, shape_only=True
        )
        target_count, targets = self.prepare_targets(target, request, Job())
        if target_count != 1:
            raise InputError(f"The target is a stack of {target_count} images. Give one image.")
        bench = None if offline else lab_context.get_compensated_bench(remeasure_displayed=False)
        cost_meter = CostMeter(lab_context.session.connected_bench)
        context, roi = self.get_context(offline), self._get_window(request)
        key = roi, bench and (bench, *bench.drift_xy, bench.relative_power)
        if not (cache := self._drawing_cache) or cache[0] is not context or cache[1] != key:
            shaper = BeamShaper(context, lab_context.calibration.geometry.readout, roi, bench, Job())
            cache = self._drawing_cache = context, key, shaper
        result = cost_meter.attach_cost(cache[2].compute_hologram(next(iter(targets)), request))
        if bench:
            lab_context.display.show_result(result)
        return result

    def prepare_targets(self, source: TargetSource, request: HologramRequest, job: Job) -> tuple[int, Iterable[Target]]:
        """Validate the window and every target, and return (target count, targets in the window's shape)."""
        window = self._get_window(request)
        validate_window(self.get_context(offline=True), window)
        return read_window_targets(source, window, request)

    def open_solver(
        self, request: HologramRequest, bench: DriftCompensatedBench | None, job: Job
    ) -> Callable[[Target], BeamShapingResult]:
        """Return the function that computes a target's result, and shows it on `bench` unless that is None."""
        lab_context = self._lab_context
        readout = lab_context.calibration.geometry.readout
        shaper = BeamShaper(self.get_context(request.offline), readout, self._get_window(request), bench, job)

        def solve_target(target: Target) -> BeamShapingResult:
            cost_meter = CostMeter(lab_context.session.connected_bench)
            result = cost_meter.attach_cost(shaper.compute_hologram(target, request))
            if bench:
                lab_context.display.show_result(result)
            return result

        return solve_target

    def add_remedy(
        self, shortfall: InfeasibilityReport, source: TargetSource, index: int, request: HologramRequest, job: Job
    ) -> InfeasibilityReport:
        """Return `shortfall` with a window in which `free` meets target `index` of `source`, if the twin finds one."""
        context, window = self.get_context(offline=True), self._get_window(request)
        readout = self._lab_context.calibration.geometry.readout
        return add_shape_remedy(shortfall, context, readout, source, index, request, window, job)

    def _get_window(self, request: HologramRequest) -> Roi:
        return request.window or self._lab_context.calibration.geometry.readout.roi
