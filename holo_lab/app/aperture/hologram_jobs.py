"""The jobs that compute or show f-matrices, for the current calibration."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from holo_lab.app.aperture.service import ApertureHologramService, set_drift_reference
from holo_lab.app.context import LabContext
from holo_lab.app.gladrow2019.samplers import HologramSampler
from holo_lab.app.holograms.methods import MethodFamily, get_method
from holo_lab.app.holograms.pipeline import TargetSource
from holo_lab.app.holograms.request import HologramRequest
from holo_lab.app.holograms.results import ApertureResult
from holo_lab.app.io.targets import read_targets
from holo_lab.app.workspace.model_store import GLADROW_MODEL_KINDS
from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.record_store import list_record_directories
from holo_lab.models.aperture.solver import Target

_MAX_LATENT_POSITION, _MAX_LATENT_MAGNITUDE = 1e15, 1e3


class ApertureJobs:
    """Connects the aperture methods to a `LabContext`. It is their `ImageMethodRunner`."""

    def __init__(self, context: LabContext) -> None:
        self._context = context
        self._service_cache: tuple[object, ApertureHologramService] | None = None

    def get_service(self) -> ApertureHologramService:
        """Return the service for the current calibration and the stored models."""
        calibration, workspace = self._context.calibration, self._context.workspace
        selected_models = self._context.get_selected_models()
        key = (
            calibration.name,
            list_record_directories(workspace.models),
            [info.name for info in selected_models.values()],
        )
        if self._service_cache is None or self._service_cache[0] != key:
            self._service_cache = key, ApertureHologramService(workspace, calibration, selected_models)
        return self._service_cache[1]

    def prepare_targets(self, source: TargetSource, request: HologramRequest, job: Job) -> tuple[int, Iterable[Target]]:
        """Validate every target and load the method, and return (target count, targets in the ROI's shape)."""
        roi_px = self._context.calibration.geometry.encoder.roi_px
        targets = read_targets(source, roi_px, request.brightness, request.shape_only, request.invert)
        for _ in targets:  # iteration validates each target
            job.run_checkpoint()
        self.get_service().prepare_method(request.method, request.feedback)
        return len(targets), targets

    def open_solver(
        self, request: HologramRequest, bench: DriftCompensatedBench | None, job: Job
    ) -> Callable[[Target], ApertureResult]:
        """Return the function that computes a target's result, and shows it on `bench` unless that is None."""
        service = self.get_service()
        return lambda target: service.propose_hologram(target, request, bench, self._context.display, job)

    def show_live(
        self, source: TargetSource, nudge: bool, method_name: str, latent: ArrayLike | None, seed: int, offline: bool
    ) -> ApertureResult:
        """Show one hologram for the target `source` without measuring it; see `Lab.live`."""
        service = self.get_service()
        target = _read_single_target(source, service.calibration)
        method = get_method(method_name, MethodFamily.APERTURE)
        request = HologramRequest(method, measure=False, nudge=nudge, seed=seed, offline=offline)
        service.prepare_method(method)
        vector = None
        if latent is not None:
            vector = _convert_to_latent(latent, service.get_generator(method_name).latent_size)
        elif method_name in GLADROW_MODEL_KINDS:
            vector = self.interpolate_latent(method_name, seed)
        bench = None if offline else self._context.get_compensated_bench(remeasure_displayed=False)
        if bench and bench.geometry is not service.calibration.geometry:  # opening it can select another calibration
            service = self.get_service()
        return service.propose_hologram(target, request, bench, self._context.display, Job(), vector)

    def interpolate_latent(self, method_name: str, position: float) -> np.ndarray:
        """Return a latent vector of the trained generator `method_name`; see `Lab.interpolate_latent`."""
        if not 0 <= position < _MAX_LATENT_POSITION:
            raise InputError(f"position is {position}. Give a number from 0 to {_MAX_LATENT_POSITION:g}.")
        return self.get_service().get_generator(method_name).interpolate_latent(position)

    def show_f(self, f: np.ndarray) -> np.ndarray | None:
        """Show the f-matrix `f`, and return its predicted image in counts; see `Lab.show_f`."""
        grid, f = self._context.calibration.geometry.encoder.grid, np.asarray(f)
        if f.shape != (grid, grid) or not np.isfinite(f).all():
            raise InputError(f"f has shape {f.shape}. An f-matrix for this bench is {grid} by {grid} finite numbers.")
        bench = self._context.get_compensated_bench(remeasure_displayed=False)
        if not f.any():
            bench.bench.show_idle_pattern()
            return None
        self._context.display.show_levels(levels := bench.encode_gray_levels(f), f=f)
        predicted = self._predict_image(f, bench.relative_power)
        set_drift_reference(bench, levels, predicted)
        return predicted

    def show_alternative(
        self, result: ApertureResult, source: TargetSource, index: int, offline: bool
    ) -> ApertureResult:
        """Return f-matrix `index` of `result` as an unmeasured result; see `Lab.show_alternative`."""
        context, f_matrices = self._context, [result.f, *result.alternatives]
        target = _read_single_target(source, context.calibration)
        if not -len(f_matrices) <= index < len(f_matrices):
            raise InputError(f"index is {index}, but the result has {len(f_matrices)} f-matrices.")
        f = f_matrices.pop(index)
        if offline:
            encoder = context.calibration.geometry.encoder
            predicted, levels = self._predict_image(f, 1.0), encoder.encode_gray_levels(f)
        else:
            predicted, displayed_levels, bench = self.show_f(f), context.display.levels, context.compensated_bench
            assert displayed_levels is not None and bench is not None
            encoder, levels = bench.encoder, displayed_levels
        alternative = replace(
            result,
            f=f,
            alternatives=tuple(f_matrices),
            levels=levels,
            encoder=encoder,
            target=result.target if predicted is None else target.match_brightness(predicted),
            predicted=predicted,
            measured=None,
            measured_nrmse=None,
            measured_e_i=None,
            measured_ripple=None,
        )
        alternative = self.get_service().assess_alternative(alternative, target)
        if not offline:
            context.display.register_result(alternative)
        return alternative

    def get_sampler(self, method_name: str) -> HologramSampler:
        """Return an aperture method as a function of (target in counts, count, seed). It uses no device."""
        service, method = self.get_service(), get_method(method_name, MethodFamily.APERTURE)
        service.prepare_method(method)

        def sample_f_matrices(target: np.ndarray, count: int, seed: int) -> np.ndarray:
            bench = self._context.compensated_bench
            return service.sample_f_matrices(
                method, Target(target), count, seed, bench.relative_power if bench else 1.0
            )

        return sample_f_matrices

    def _predict_image(self, f: np.ndarray, relative_power: float) -> np.ndarray | None:
        return self.get_service().solver.predict_image(f, relative_power) if self._context.calibration.twin else None


def _read_single_target(source: TargetSource, calibration: ApertureCalibration) -> Target:
    targets = read_targets(source, calibration.geometry.encoder.roi_px)
    if len(targets) != 1:
        raise InputError(f"{targets.source} is a stack of {len(targets)} targets. Give one.")
    return next(iter(targets))


def _convert_to_latent(latent: ArrayLike, latent_size: int) -> np.ndarray:
    vector = np.asarray(latent)
    is_numeric = vector.shape == (latent_size,) and vector.dtype.kind in "iuf"
    if not (is_numeric and (np.abs(vector) <= _MAX_LATENT_MAGNITUDE).all()):
        raise InputError(
            f"latent is a {vector.dtype} array of shape {vector.shape}. "
            f"This model takes {latent_size} real numbers within ±{_MAX_LATENT_MAGNITUDE:g}."
        )
    return vector.astype(np.float32)
