"""From a target to an f-matrix, by any aperture method, with or without the bench."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from holo_lab.app.gladrow2019.samplers import HologramSampler, describe_useless_model, load_generator, load_sampler
from holo_lab.app.holograms.assessment import assess_result
from holo_lab.app.holograms.cost import CostMeter
from holo_lab.app.holograms.display_state import DisplayState
from holo_lab.app.holograms.methods import METHODS, HologramMethod
from holo_lab.app.holograms.request import HologramRequest
from holo_lab.app.holograms.results import ApertureResult
from holo_lab.app.workspace.model_store import GLADROW_MODEL_KINDS, ModelInfo, find_model, get_best_model, load_weights
from holo_lab.app.workspace.paths import Workspace
from holo_lab.calibration.aperture.feedback import refine_with_feedback, select_best_measured
from holo_lab.calibration.common.drift_compensation import DisplayedHologram, DriftCompensatedBench
from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.worker.channel import is_orphaned
from holo_lab.models.aperture.feasibility import (
    InfeasibilityCause,
    InfeasibilityReport,
    create_criterion,
    create_miss_report,
    diagnose_infeasibility,
)
from holo_lab.models.aperture.solver import ApertureSolver, Target, WarmStart
from holo_lab.models.numerics.metrics import compute_intensity_error, compute_nrmse
from holo_lab.models.numerics.resolution import TargetCriterion

if TYPE_CHECKING:
    from holo_lab.models.gladrow2019.generator import HologramGenerator


class ApertureHologramService:
    """The aperture methods for one `calibration`. Each loads its solver or network on first use."""

    def __init__(
        self, workspace: Workspace, calibration: ApertureCalibration, selected_models: dict[str, ModelInfo]
    ) -> None:
        self._workspace, self.calibration, self._selected_models = workspace, calibration, selected_models
        self._generators: dict[str, HologramGenerator] = {}
        self._model_notes: dict[str, tuple[str, ...]] = {}
        self._warm_start: WarmStart | None = None

    @cached_property
    def solver(self) -> ApertureSolver:
        """The solver that works through the twin. Raises `InputError` if the twin was rejected."""
        calibration = self.calibration
        if calibration.twin is None:
            sampler_names = ", ".join(name for name, method in METHODS.items() if method.is_sampler)
            raise InputError(
                f"This needs a twin, and the calibration's was refused: {calibration.validation.rejection_reason} "
                f"Calibrate again, or use one of the paper's methods without feedback: {sampler_names}."
            )
        return ApertureSolver(calibration.twin, calibration.geometry.encoder)

    def get_default_method(self) -> str:
        """Return "twin" if there is one, else the first useful trained network, else "expert"."""
        if self.calibration.twin:
            return "twin"
        models = (find_model(self._workspace, kind, self.calibration.geometry) for kind in GLADROW_MODEL_KINDS)
        return next((info.kind for info in models if info and not describe_useless_model(info)), "expert")

    def get_generator(self, kind: str) -> "HologramGenerator":
        """Return the selected or else the best trained network of `kind`. Raises `InputError` if there is none."""
        if kind not in GLADROW_MODEL_KINDS:
            raise InputError(f'The method "{kind}" has no latent vector. Choose from {", ".join(GLADROW_MODEL_KINDS)}.')
        if kind not in self._generators or is_orphaned(self._generators[kind]):
            info = self._selected_models.get(kind) or get_best_model(self._workspace, kind, self.calibration.geometry)
            self._generators[kind] = load_generator(self._workspace, info, self.calibration.geometry)
            self._model_notes[kind] = tuple(filter(None, [describe_useless_model(info)]))
        return self._generators[kind]

    def prepare_method(self, method: HologramMethod, feedback: int = 0) -> None:
        """Load what `method` needs. A missing twin or model raises here, before the bench is used."""
        if method.is_sampler:
            self._get_sampler(method)
        if not method.is_sampler or feedback or self.calibration.twin:
            _ = self.solver
        if method.name == "fast":
            _ = self._generator_weights

    def sample_f_matrices(
        self, method: HologramMethod, target: Target, count: int, seed: int, relative_power: float = 1.0
    ) -> np.ndarray:
        """Return up to `count` f-matrices (n, grid, grid), best first if the method ranks them.

        `relative_power` is the beam's power divided by its power at the calibration.
        """
        self.prepare_method(method)
        if method.name == "twin":
            return self.solver.solve_target(target, relative_power, count, seed)
        if method.name == "fast":
            return self.solver.solve_fast(target, relative_power, self._generator_weights, seed=seed)[None]
        return self._get_sampler(method)(self._scale_for_sampler(target), count, seed)

    def can_meet_target(self, target: Target, max_nrmse: float, relative_power: float, seed: int) -> bool:
        """Return whether `twin` meets `target` within `max_nrmse`, without the target's noise. No device is used."""
        # `fast` is a tenth of the work and is no more accurate, so it decides most targets that are met.
        for method_name, limit in (("fast", 0.9 * max_nrmse), ("twin", max_nrmse)):
            f = self.sample_f_matrices(METHODS[method_name], target, 1, seed, relative_power)[0]
            predicted = self.solver.predict_image(f, relative_power)
            if self._create_criterion(target, predicted).compute_denoised_nrmse(predicted) <= limit:
                return True
        return False

    def propose_hologram(
        self,
        target: Target,
        request: HologramRequest,
        bench: DriftCompensatedBench | None,
        display: DisplayState,
        job: Job,
        latent: np.ndarray | None = None,
    ) -> ApertureResult:
        """Return the result for `target`, and leave its hologram on `bench`. With no `bench`, no device is used.

        `latent` is the one vector that a trained generator decodes, in place of random samples. A hologram that is
        shown on `bench` is registered with `display`.
        """
        cost_meter, geometry = CostMeter(bench.bench if bench else None), self.calibration.geometry
        relative_power = bench.relative_power if bench else 1.0
        solver = self.solver if self.calibration.twin else None
        candidates = self._compute_candidates(target, request, relative_power, latent)

        best_index, measurement = 0, None
        if request.method.is_sampler and bench and request.measure:
            best_index, measurement = select_best_measured(bench, candidates, target, job)
        elif request.method.is_sampler and solver and len(candidates) > 1:
            errors = [target.compute_nrmse(solver.predict_image(f, relative_power)) for f in candidates]
            best_index = int(np.argmin(errors))
        f = candidates[best_index]
        if bench and not request.measure:  # The SLM does not wait for the prediction and the verdict.
            display.show_levels(levels := bench.encode_gray_levels(f), f=f)
        predicted = solver.predict_image(f, relative_power) if solver else None
        achieved = measurement.image if measurement else predicted
        target_counts = target.image if achieved is None else target.match_brightness(achieved)
        criterion = create_criterion(solver, target_counts, target.shape_only) if solver else None

        if bench and request.measure and solver and (request.feedback or not measurement):
            measurement = refine_with_feedback(bench, solver, f, target_counts, request.feedback, job, measurement)
            f, predicted = measurement.f, measurement.displayed.image
        measured, shortfall = measurement.image if measurement else None, None
        if criterion and predicted is not None:
            shortfall = self._diagnose_shortfall(target, criterion, request, f, predicted, measured, relative_power)
        if bench and measurement:
            levels = measurement.displayed.levels
            bench.displayed = replace(
                measurement.displayed, image=measurement.image if predicted is None else predicted
            )
        elif bench:
            set_drift_reference(bench, levels, predicted)
        else:
            levels = geometry.encoder.encode_gray_levels(f)
        result = ApertureResult(
            method=request.method.name,
            f=f,
            alternatives=tuple(np.delete(candidates, best_index, axis=0)),
            levels=levels,
            panel_bits=geometry.encoder.panel_bits,
            encoder=bench.encoder if bench else geometry.encoder,
            calibration_name=self.calibration.name,
            window=geometry.readout.roi,
            target=target_counts,
            predicted=predicted,
            measured=measured,
            reachable=shortfall is None if solver else None,
            shortfall=shortfall,
            predicted_nrmse=None if predicted is None else self._predict_nrmse(predicted, target_counts),
            measured_nrmse=None if measured is None else float(compute_nrmse(measured, target_counts)),
            measured_e_i=None
            if measured is None
            else float(compute_intensity_error(measured, target_counts, geometry.readout.full_scale)),
            notes=self._model_notes.get(request.method.name, ()),
            latent=latent,
        )
        if criterion and predicted is not None:
            result = assess_result(result, criterion, self._predict_noise_energy(predicted))
        result = cost_meter.attach_cost(result)
        if bench:
            display.register_result(result)
        return result

    def assess_alternative(self, result: ApertureResult, target: Target) -> ApertureResult:
        """Return the unmeasured `result` with the verdict on its own f-matrix, if there is a twin."""
        if (predicted := result.predicted) is None:
            return result
        criterion = self._create_criterion(target, predicted)
        shortfall = result.shortfall
        if criterion.is_met_by(predicted):
            shortfall = None
        elif not shortfall or {InfeasibilityCause.METHOD_ERROR, InfeasibilityCause.MODEL_ERROR} & set(shortfall.causes):
            shortfall = _report_method_error(result.method, criterion, predicted)
        notes = self._model_notes.get(result.method, ())
        nrmse = self._predict_nrmse(predicted, criterion.target)
        result = replace(result, reachable=not shortfall, shortfall=shortfall, predicted_nrmse=nrmse, notes=notes)
        return assess_result(result, criterion, 0.0)

    def _get_sampler(self, method: HologramMethod) -> HologramSampler:
        if method.name in GLADROW_MODEL_KINDS:
            return self.get_generator(method.name)
        return load_sampler(self._workspace, method.name, self.calibration.geometry)

    def _scale_for_sampler(self, target: Target) -> np.ndarray:
        """Return the target in counts. A shape gets the brightness of the samplers' training data."""
        image, geometry = target.image, self.calibration.geometry
        if not target.shape_only:
            return image
        energy_scale = geometry.reference.image.sum() / np.maximum(image, 0).sum()
        return image * min(energy_scale, 0.75 * geometry.readout.full_scale / image.max())

    def _create_criterion(self, target: Target, image: np.ndarray) -> TargetCriterion:
        return create_criterion(self.solver, target.match_brightness(image), target.shape_only)

    def _compute_candidates(
        self, target: Target, request: HologramRequest, relative_power: float, latent: np.ndarray | None
    ) -> np.ndarray:
        if latent is not None:
            return self.get_generator(request.method.name).decode_latents(self._scale_for_sampler(target), latent[None])
        if request.method.name != "fast":
            count = request.hologram_count if request.measure else 1
            return self.sample_f_matrices(request.method, target, count, request.seed, relative_power)
        if request.nudge and self._warm_start:
            self._warm_start = self.solver.solve_warm_start(self._warm_start, target, relative_power)
        else:
            previous_f = self._warm_start.f if self._warm_start else None
            f = self.solver.solve_fast(target, relative_power, self._generator_weights, previous_f, request.seed)
            self._warm_start = WarmStart(f)
        return self._warm_start.f[None]

    @cached_property
    def _generator_weights(self) -> dict[str, np.ndarray] | None:
        """A generator trained through this twin is preferred. One from an earlier twin still gives good starts."""
        geometry, solver = self.calibration.geometry, self.solver
        for calibration_name in (self.calibration.name, None):
            if info := find_model(self._workspace, "fast", geometry, calibration_name):
                weights = load_weights(self._workspace, info)
                if solver.supports_generator(weights):
                    return weights
        return None

    def _diagnose_shortfall(
        self,
        target: Target,
        criterion: TargetCriterion,
        request: HologramRequest,
        f: np.ndarray,
        predicted: np.ndarray,
        measured: np.ndarray | None,
        relative_power: float,
    ) -> InfeasibilityReport | None:
        """Return why the hologram of `f` misses `target`, or None if its `predicted` image meets it."""
        solver, method, target_counts = self.solver, request.method, criterion.target
        if criterion.is_met_by(predicted):
            return None
        # Feedback corrects for the twin's error, which takes the twin's own image away from the target.
        if (
            request.feedback
            and measured is not None
            and criterion.is_met_by(measured, solver.twin.camera.compute_noise_energy(measured))
        ):
            return None
        if method.is_sampler:
            report = _report_method_error(method.name, criterion, predicted)
            if not request.measure:  # live mode has no time for a second solve
                return report
            f = solver.solve_fast(target, relative_power)
            predicted = solver.predict_image(f, relative_power)
            criterion = self._create_criterion(target, predicted)
            target_counts = criterion.target
            if criterion.is_met_by(predicted):
                remedy = f"The method fast meets it, at an NRMSE of {target.compute_nrmse(predicted):.2f} in the twin."
                return replace(report, message=f"{report.message} {remedy}", offered_method="fast")
        if not target.shape_only:
            shape_target = Target(target.image, shape_only=True)
            if method.name == "twin":
                f = solver.solve_target(shape_target, relative_power)[0]
            else:
                f = solver.refine_solution(f, shape_target, relative_power, coarse=True)
            predicted = solver.predict_image(f, relative_power)
        return diagnose_infeasibility(solver, target_counts, predicted)

    def _predict_noise_energy(self, predicted: np.ndarray) -> float:
        """Return the expected sum of squared differences between a frame and its `predicted` image, in counts²."""
        twin, spot_px = self.solver.twin, self.solver.encoder.spot_px
        # Jitter of one diffraction limit changes an image by about twice its norm on each axis.
        relative_variance = (
            self.calibration.validation.model_error**2 + twin.power_noise**2 + 8 * (twin.jitter_px / spot_px) ** 2
        )
        return twin.camera.compute_noise_energy(predicted) + relative_variance * float(np.sum(predicted**2))

    def _predict_nrmse(self, predicted: np.ndarray, target_counts: np.ndarray) -> float:
        error_energy = np.sum((predicted - target_counts) ** 2) + self._predict_noise_energy(predicted)
        return float(np.sqrt(error_energy / np.sum(target_counts**2)))


def _report_method_error(method_name: str, criterion: TargetCriterion, predicted: np.ndarray) -> InfeasibilityReport:
    subject = f"The target is not met: this hologram of {method_name}"
    return create_miss_report(InfeasibilityCause.METHOD_ERROR, subject, criterion, predicted)


def set_drift_reference(bench: DriftCompensatedBench, levels: np.ndarray, predicted: np.ndarray | None) -> None:
    """Let `bench` measure drift from the displayed `levels`, if their image `predicted`, in counts, is known."""
    bench.displayed = (
        None if predicted is None else DisplayedHologram(levels, predicted, bench.drift_xy, bench.relative_power)
    )
