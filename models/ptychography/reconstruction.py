"""The pipeline that all methods share: check the geometry, solve each tile, and blend the tiles."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from holo_lab.core.errors import InputError, JobCancelledError
from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.ptychography.forward_model import MicroscopeModel, crop_or_pad_centred
from holo_lab.models.ptychography.frame_stack import FrameStack
from holo_lab.models.ptychography.geometry import LedArrayPose, ScanGeometry
from holo_lab.models.ptychography.led_check import LedCheckResult, LedCheckStatus, check_led_geometry
from holo_lab.models.ptychography.mosaic import TileMosaic, remove_wavefront
from holo_lab.models.ptychography.result import (
    MAX_RELIABLE_UNEXPLAINED_FRACTION,
    ReconstructionResult,
    collect_warnings,
    resample_pupil,
)
from holo_lab.models.ptychography.scale_check import validate_scale_by_probe
from holo_lab.models.ptychography.solvers.automatic import NO_FREE_PARAMETERS, AutomaticSolver, FieldSolution
from holo_lab.models.ptychography.solvers.boundary_models import PeriodicMicroscope
from holo_lab.models.ptychography.solvers.holdout import HoldoutScore
from holo_lab.models.ptychography.solvers.joint_fit import ObjectFit
from holo_lab.models.ptychography.solvers.loss import fit_gain_and_background, sum_squares_per_frame
from holo_lab.models.ptychography.solvers.parameters import FreeParameters
from holo_lab.models.ptychography.solvers.stray_light import flatten_stray_light
from holo_lab.models.ptychography.tiling import TileCorner, Tiling, compute_quadratic_phase
from holo_lab.models.whole_panel.array_backend import ArrayBackend, select_array_backend

_CURVATURE_RELATIVE_ERROR = 0.1
_MAX_UNEXPLAINED_FRACTION = 0.75
"""A reconstruction that predicts less of the left-out frames' contrast is rejected."""
_MAX_THREAD_COUNT = 16
"""Each thread holds a tile's frames and the solver's history, about 0.3 GB."""
_MIN_CUDA_PIXEL_COUNT = 3e7
"""In all frames. For fewer, loading torch takes longer than a GPU saves."""
_GPU_BYTES_PER_TILE_BYTE = 50
"""A bound on one thread's GPU memory, relative to the size of its tile's frames."""
_PROGRESS_INTERVAL_S = 0.2


@dataclass(frozen=True)
class ReconstructionMethod:
    """A method that uses the nominal microscope without calibrating it."""

    name: str
    iter_spectra: Callable[[MicroscopeModel, np.ndarray], Iterator[np.ndarray]]
    """Maps (microscope, measured amplitudes) to the object's spectrum after each iteration."""
    iteration_count: int


@dataclass(frozen=True, kw_only=True)
class ReconstructionProgress:
    """The state of a reconstruction after one iteration."""

    stage: str
    residual: float
    """Over the frames and the tile that are being fitted."""
    completed_count: int
    total_count: int
    """Tiles or iterations; 0 if the total is unknown."""
    get_preview: Callable[[], tuple[np.ndarray, np.ndarray]]
    """Returns the complex object and pupil, for a live view."""
    _build_result: Callable[[], ReconstructionResult]

    def build_partial_result(self) -> ReconstructionResult:
        """Return the current estimate as a result, for a cancelled run. This costs about three iterations."""
        result = self._build_result()
        return replace(result, warnings=(*result.warnings, "The reconstruction was stopped before it finished."))


def reconstruct_sample(
    frames: FrameStack,
    scan: ScanGeometry,
    method: ReconstructionMethod | None = None,
    on_progress: Callable[[ReconstructionProgress], None] = lambda _: None,
    correct_led_order: bool = True,
    is_scan_exact: bool = False,
) -> ReconstructionResult:
    """Recover the complex object from `frames`.

    Args:
        frames: The measured intensities.
        scan: Their stated geometry.
        method: None selects the automatic solver.
        on_progress: Called after every iteration. It may raise to cancel the run.
        correct_led_order: If False, a wrong LED order is reported but kept.
        is_scan_exact: Whether the frames were simulated from `scan`, which then needs no LED check.

    Raises:
        InputError: The geometry contradicts the frames, or the result does not predict frames left out of the fit.
    """
    with threadpool_limits(1, "blas"):  # the matrices are too small for its threads, which compete with the tiles'
        return _ReconstructionRun(frames, scan, method, on_progress, correct_led_order, is_scan_exact).solve_all_tiles()


def create_nominal_microscope(frames: FrameStack, scan: ScanGeometry) -> MicroscopeModel:
    """Return the microscope that `reconstruct_sample` passes to a `ReconstructionMethod` for these inputs."""
    return _ReconstructionRun(frames, scan, None, lambda _: None, True).create_nominal_microscope()


class _SolvedTile(NamedTuple):
    microscope: MicroscopeModel
    tilt: np.ndarray
    """(2,) the fitted shift of all windows, in cycles per pixel."""
    error: float
    """Σ (amplitude − measured)²"""
    power: float
    """Σ measured²"""


def _count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _estimate_with_network(microscope: MicroscopeModel, spectrum: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from holo_lab.models.ptychography.learned.estimator import estimate_from_spectrum  # defers torch

    return estimate_from_spectrum(microscope, spectrum)


def _compute_error_without_stray_light(fit: ObjectFit, measured: np.ndarray) -> float:
    """Return Σ (amplitude − measured)² with a constant background in each frame, as the residual is defined."""
    if not fit.microscope.stray_light.any():
        return fit.total_error
    return ObjectFit.from_spectrum(flatten_stray_light(fit.microscope), fit.spectrum, measured).total_error


class _ReconstructionRun:
    def __init__(
        self,
        frames: FrameStack,
        scan: ScanGeometry,
        method: ReconstructionMethod | None,
        on_progress: Callable[[ReconstructionProgress], None],
        correct_led_order: bool,
        is_scan_exact: bool = False,
    ) -> None:
        self.frames, self.method, self.on_progress = frames, method, on_progress
        scan.validate_geometry((frames.count, *frames.shape))
        self.tiling = Tiling.from_frame_shape(frames.shape)
        self.tile_count, self.first_corner = len(self.tiling.corners), self.tiling.select_highest_contrast_tile(frames)
        self.first_measured = frames.read_amplitudes(self.first_corner, self.tiling.tile_px)
        self.led_check = (
            LedCheckResult(
                nominal_scan=scan,
                fitted_scan=scan,
                status=LedCheckStatus.UNCHECKED,
                message="The LED positions are exact.",
            )
            if is_scan_exact
            else check_led_geometry(scan, self.first_measured, correct_led_order)
        )
        self.led_check.nominal_scan.validate_geometry((frames.count, *frames.shape))
        self.iteration_count, self.curvature = 0, 0.0
        self.holdout: HoldoutScore | None = None
        is_large = not method and frames.count * np.prod(frames.shape) >= _MIN_CUDA_PIXEL_COUNT
        self.backend = select_array_backend() if is_large else ArrayBackend()

    def create_nominal_microscope(self) -> MicroscopeModel:
        return PeriodicMicroscope.create_ideal(self.led_check.nominal_scan, self.tiling.tile_px)

    def solve_all_tiles(self) -> ReconstructionResult:
        with ThreadPoolExecutor(self._select_thread_count()) as executor:
            if self.tile_count > 1 and not self.method:
                self.curvature = self.tiling.estimate_curvature(self.frames, self.led_check.fitted_scan, executor)
            fit, is_calibrated, self.holdout = self._solve_tile(self.first_measured, self._report_first_tile)
            self._validate_holdout()
            if self.tile_count == 1:
                return self._build_first_tile_result(fit)
            return self._solve_other_tiles(fit, is_calibrated, executor)

    def _select_thread_count(self) -> int:
        if self.method:  # the networks use torch's own threads and its global random state
            return 1
        thread_count = min(_count_usable_cores(), _MAX_THREAD_COUNT)
        if self.backend.xp is np:
            return thread_count
        free_bytes = self.backend.xp.cuda.mem_get_info()[0]
        return int(np.clip(free_bytes // (_GPU_BYTES_PER_TILE_BYTE * self.first_measured.nbytes), 1, thread_count))

    def _validate_holdout(self) -> None:
        if not self.holdout or self.holdout.unexplained_fraction <= MAX_RELIABLE_UNEXPLAINED_FRACTION:
            return
        if self.led_check.status is not LedCheckStatus.DOUBTFUL:
            validate_scale_by_probe(self.led_check.nominal_scan, self.first_measured)
        if self.holdout.unexplained_fraction > _MAX_UNEXPLAINED_FRACTION:
            cause = (
                self.led_check.message
                if self.led_check.status is LedCheckStatus.DOUBTFUL
                else "Check the geometry, first the LEDs' order and offset, and that the frames show a thin sample."
            )
            raise InputError(
                f"The reconstruction would be noise: it predicts {1 - self.holdout.unexplained_fraction:.0%} of the "
                f"contrast in frames left out of the fit (minimum: {1 - _MAX_UNEXPLAINED_FRACTION:.0%}). {cause}"
            )

    def _solve_other_tiles(self, first_fit: ObjectFit, is_calibrated: bool, executor: Executor) -> ReconstructionResult:
        """Solve the tiles on all cores. Each starts from a fixed neighbour, so the result is repeatable."""
        tiling, microscope, curvature = self.tiling, first_fit.microscope, self.curvature
        # A free pose adds noise to the phase, so it is fixed if the measured curvature predicts every tile's angle.
        is_pose_free = not curvature or tiling.is_curvature_significant(_CURVATURE_RELATIVE_ERROR * curvature)
        free = FreeParameters(phase_order=4, pose=is_pose_free) if is_calibrated or curvature else NO_FREE_PARAMETERS
        if _compute_error_without_stray_light(first_fit, self.first_measured) < 1.1 * first_fit.total_error:
            microscope = flatten_stray_light(microscope)
        else:
            free = replace(free, background=True)
        mosaic, is_stopped = TileMosaic(tiling, microscope.upsampling), threading.Event()
        expected_residual = first_fit.get_residual(self.first_measured)
        mosaic_lock, tiles = threading.Lock(), dict[TileCorner, _SolvedTile]()

        def compute_tile_scan(corner: TileCorner, tilt: np.ndarray) -> ScanGeometry:
            offset = curvature * np.subtract(corner, self.first_corner) + tilt
            return microscope.scan.apply_pose(LedArrayPose(*offset * microscope.scan.metres_per_cycle))

        def raise_if_stopped(*_: object, **__: object) -> None:
            if is_stopped.is_set():
                raise JobCancelledError("The reconstruction was stopped.")

        def add_tile(corner: TileCorner, fit: ObjectFit, measured: np.ndarray) -> _SolvedTile:
            # Shifting all windows is equivalent to tilting the object. Remove that tilt and the wavefront's curvature.
            shifts = fit.microscope.scan.window_centres - compute_tile_scan(corner, np.zeros(2)).window_centres
            tilt, size = (
                shifts[np.argmin(np.hypot(*microscope.scan.window_centres.T))],
                tiling.tile_px * microscope.upsampling,
            )
            phase_rad = fit.phase[:size, :size] - compute_quadratic_phase(fit.microscope, curvature, tilt)[:size, :size]
            sample = compute_phasor(phase_rad) * (fit.amplitude[:size, :size] * self.frames.amplitude_scale)
            error, power = _compute_error_without_stray_light(fit, measured), sum_squares_per_frame(measured).sum()
            tile = _SolvedTile(replace(fit.microscope), tilt, error, power)  # without the model's cached arrays
            with mosaic_lock:
                mosaic.add_tile(corner, sample)
                tiles[corner] = tile
            return tile

        def solve_tile(corner: TileCorner, neighbour: Future[_SolvedTile]) -> _SolvedTile:
            raise_if_stopped()
            measured, start = self.frames.read_amplitudes(corner, tiling.tile_px), neighbour.result()
            tile_microscope = replace(
                microscope, scan=compute_tile_scan(corner, start.tilt), pupil=start.microscope.pupil
            )
            if not measured.any():
                fit = replace(
                    first_fit,
                    microscope=tile_microscope,
                    amplitude=0 * first_fit.amplitude,
                    frame_errors=0 * first_fit.frame_errors,
                )
            elif self.method:
                fit = self._solve_tile(measured, raise_if_stopped).fit
            else:
                solver = AutomaticSolver(measured, raise_if_stopped, curvature, self.backend, _estimate_with_network)
                fit = solver.solve_adjacent_tile(tile_microscope, free, expected_residual)
            return add_tile(corner, fit, measured)

        def compute_residual() -> float:
            solved = list(tiles.values())
            return float(np.sqrt(sum(tile.error for tile in solved) / sum(tile.power for tile in solved)))

        def build_mosaic_result(map_function: Callable[..., Iterable[Any]] = map) -> ReconstructionResult:
            with mosaic_lock:
                sample = mosaic.blend_tiles(map_function)
            tilt = np.zeros(2) if self.method else remove_wavefront(sample, microscope.upsampling)
            fitted = replace(microscope, scan=compute_tile_scan(self.first_corner, -tilt))
            return self._build_result(sample, fitted, compute_residual(), microscope.upsampling)

        futures = {self.first_corner: Future[_SolvedTile]()}
        futures[self.first_corner].set_result(add_tile(self.first_corner, first_fit, self.first_measured))
        try:
            for corner, neighbour in tiling.iter_tiles_outwards(self.first_corner):
                futures[corner] = executor.submit(solve_tile, corner, futures[neighbour])
            for future in futures.values():
                is_pending = True
                while is_pending:
                    is_pending = bool(wait([future], _PROGRESS_INTERVAL_S).not_done)
                    self.on_progress(
                        ReconstructionProgress(
                            stage="tiles",
                            residual=compute_residual(),
                            completed_count=len(tiles),
                            total_count=self.tile_count,
                            get_preview=lambda: (mosaic.preview, microscope.pupil),
                            _build_result=build_mosaic_result,
                        )
                    )
                future.result()
        finally:
            is_stopped.set()
        return build_mosaic_result(executor.map)

    def _solve_tile(self, measured: np.ndarray, report_fit: Callable[..., None]) -> FieldSolution:
        on_iteration = partial(report_fit, measured=measured)
        if not self.method:
            return AutomaticSolver(
                measured, on_iteration, self.curvature, self.backend, _estimate_with_network
            ).solve_field(self.led_check.nominal_scan, self.led_check.fitted_scan, is_tile=self.tile_count > 1)
        microscope = self.create_nominal_microscope()
        for spectrum in self.method.iter_spectra(microscope, measured):
            on_iteration(self.method.name, fit := ObjectFit.from_spectrum(microscope, spectrum, measured))
        return FieldSolution(fit, False, None)

    def _report_first_tile(self, stage: str, fit: ObjectFit, measured: np.ndarray) -> None:
        self.iteration_count += 1
        self.on_progress(
            ReconstructionProgress(
                stage=stage,
                residual=fit.get_residual(measured),
                completed_count=self.iteration_count,
                total_count=self.method.iteration_count if self.method else 0,
                get_preview=lambda: (fit.visible_sample, fit.microscope.pupil),
                _build_result=partial(self._build_first_tile_result, fit),
            )
        )

    def _build_first_tile_result(self, fit: ObjectFit) -> ReconstructionResult:
        """The residual covers all frames, even if `fit` includes only some of them."""
        microscope, nominal, measured = (
            flatten_stray_light(fit.microscope),
            self.led_check.nominal_scan,
            self.first_measured,
        )
        if microscope.scan.frame_count < nominal.frame_count:
            pose = microscope.scan.compute_pose_from(nominal.select_frames(microscope.frame_indices))
            microscope = microscope.with_scan(nominal.apply_pose(pose))
        predicted = microscope.predict_amplitudes(crop_or_pad_centred(fit.spectrum, microscope.object_px))
        errors = sum_squares_per_frame(predicted - measured)
        errors = np.minimum(errors, sum_squares_per_frame(fit_gain_and_background(predicted, measured) - measured))
        residual = float(np.sqrt(errors.sum() / sum_squares_per_frame(measured).sum()))
        sample = fit.visible_sample * np.float32(self.frames.amplitude_scale)
        return self._build_result(sample, microscope, residual, fit.microscope.upsampling)

    def _build_result(
        self, sample: np.ndarray, microscope: MicroscopeModel, residual: float, upsampling: int
    ) -> ReconstructionResult:
        microscope = flatten_stray_light(microscope)
        return ReconstructionResult(
            sample=sample,
            pixel_m=microscope.scan.pixel_m / upsampling,
            pupil=resample_pupil(microscope, self.frames.shape),
            residual=residual,
            method=self.method.name if self.method else "auto",
            microscope=replace(microscope, background=microscope.background * self.frames.amplitude_scale**2),
            led_check=self.led_check,
            warnings=collect_warnings(self.frames, self.led_check, residual, self.holdout),
            holdout=self.holdout,
            tile_count=self.tile_count,
        )
