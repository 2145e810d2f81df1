"""`Lab`, the public facade. Modules that are slow to import (torch, scipy, matplotlib) load on first use."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from holo_lab.app.context import LabContext
from holo_lab.app.gladrow2019.samplers import HologramSampler
from holo_lab.app.gladrow2019.scores import Evaluation
from holo_lab.app.hardware.display import show_file, show_screen_name
from holo_lab.app.hardware.driver_check import check_configured_driver
from holo_lab.app.holograms.arguments import WindowLike, convert_to_levels, convert_to_window
from holo_lab.app.holograms.methods import AUTO_METHOD, IMAGE_FAMILIES, METHODS, get_method
from holo_lab.app.holograms.pipeline import TargetSource, iter_image_results
from holo_lab.app.holograms.request import DEFAULT_FIDELITY, HologramRequest
from holo_lab.app.holograms.result_files import find_spot_result, save_result
from holo_lab.app.holograms.results import ApertureResult, HologramResult, ImageResult
from holo_lab.app.io.field_files import is_complex_source
from holo_lab.app.snapshot import WorkspaceSnapshot, read_workspace_snapshot
from holo_lab.app.workspace import calibration_store, model_store
from holo_lab.app.workspace.model_store import ModelInfo
from holo_lab.app.workspace.paths import Workspace
from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.core.errors import DeviceError, InputError
from holo_lab.core.jobs import Job
from holo_lab.core.logs import close_log_file, open_log_file
from holo_lab.core.records import Roi
from holo_lab.core.settings import BenchSettings
from holo_lab.core.worker.process import WorkerModule
from holo_lab.drivers.contract import CheckResult
from holo_lab.models.gladrow2019.settings import GenerativeTrainingSettings

if TYPE_CHECKING:
    from holo_lab.app.aperture.hologram_jobs import ApertureJobs
    from holo_lab.app.gladrow2019 import noisy_square, training
    from holo_lab.app.gladrow2019.acquisition import AcquisitionResult
    from holo_lab.app.hardware.discovery import DeviceInventory
    from holo_lab.app.hardware.doctor import DiagnosticReport
    from holo_lab.app.ptychography.service import PtychographyService
    from holo_lab.app.recordings.recorder import CameraRecorder
    from holo_lab.app.whole_panel.fields.result import FieldResult
    from holo_lab.app.whole_panel.jobs.rearrangement import DetectorSource, OccupancySource
    from holo_lab.app.whole_panel.jobs.spots import ArraySource, SpotSource
    from holo_lab.app.whole_panel.motion.rearrangement import RearrangementResult
    from holo_lab.app.whole_panel.service import WholePanelService
    from holo_lab.app.whole_panel.spot_result import SpotResult
    from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
    from holo_lab.models.gladrow2019.noisy_square import SquareInversionResult
else:
    noisy_square = WorkerModule("holo_lab.app.gladrow2019.noisy_square")
    training = WorkerModule("holo_lab.app.gladrow2019.training")

_PANEL_POLL_INTERVAL_S = 0.2


class Lab:
    """Every job of holo-lab, for one workspace. Devices open on first use, and close with the `Lab`.

    One thread at a time may run jobs, and each job blocks until it is done. A method's `job` argument takes a `Job`,
    through which another thread can follow, pause or cancel it.

    Args:
        workspace: The workspace directory. By default `$HOLO_LAB_WORKSPACE`, or else `~/holo-lab-workspace`.

    Attributes:
        display: What the panel shows, with its traps or its result.
        session: The devices, including `session.laser`.
        workspace: The paths of stored data.
        context: The state that the services share.
    """

    def __init__(self, workspace: str | Path | None = None) -> None:
        self.workspace = Workspace(workspace)
        open_log_file(self.workspace.root)
        self.context = LabContext(self.workspace)
        self.session, self.display = self.context.session, self.context.display
        self._panel: WholePanelService | None = None
        self._panel_lock = threading.Lock()

    def __repr__(self) -> str:
        return f"Lab({str(self.workspace.root)!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Turn off a laser that this `Lab` turned on, and close the devices. They reopen on the next use."""
        try:
            self.context.close()
        finally:
            close_log_file()

    @property
    def simulated(self) -> bool:
        """Whether the camera is the simulator's."""
        return self.context.simulated

    @property
    def panel(self) -> WholePanelService:
        """Spot arrays, moving traps, alignment patterns and the whole-panel calibration."""
        if self._panel is None:
            from holo_lab.app.whole_panel.service import WholePanelService

            with self._panel_lock:
                self._panel = self._panel or WholePanelService(self.context)
        return self._panel

    @cached_property
    def _aperture(self) -> ApertureJobs:
        from holo_lab.app.aperture.hologram_jobs import ApertureJobs

        return ApertureJobs(self.context)

    def read_snapshot(self) -> WorkspaceSnapshot:
        """Return the settings, calibrations, data sets and models of the workspace. No device is opened."""
        return read_workspace_snapshot(self.context)

    # Calibration

    @property
    def calibration(self) -> ApertureCalibration:
        """The newest valid calibration for this bench. Raises `InputError` if there is none."""
        return self.context.calibration

    def calibrate(self, job: Job | None = None, whole_panel: bool = True) -> ApertureCalibration:
        """Measure the aperture and, unless `whole_panel` is false, every pixel, and store them as one calibration.

        After an interruption the last calibration stays in use, and the same call resumes. If the aperture's twin
        fails validation, the result's `twin` is None and its `validation` gives the reason.
        """
        from holo_lab.app.calibration import calibrate_bench

        return calibrate_bench(self.context, job or Job(), whole_panel)

    def refresh(self, job: Job | None = None) -> ApertureCalibration:
        """Update the twin from about 20 frames, and store it as a new calibration."""
        from holo_lab.app.aperture.calibration_jobs import refresh_calibration

        return refresh_calibration(self.context, job or Job())

    def fit_from_data(self, name: str, job: Job | None = None) -> ApertureCalibration:
        """Fit and store a twin from the acquired data set `name`. No device is used."""
        from holo_lab.app.aperture.calibration_jobs import fit_from_data

        return fit_from_data(self.context, name, job or Job())

    def fit_from_frames(self, path: str | Path, job: Job | None = None) -> ApertureCalibration:
        """Fit and store a twin from the file `path`, as `export_frames` writes it. No device is used."""
        from holo_lab.app.aperture.calibration_jobs import fit_from_frames

        return fit_from_frames(self.context, Path(path).expanduser(), job or Job())

    def export_frames(self, path: str | Path) -> None:
        """Write the newest calibration's frames to the file `path`, even if its twin was rejected."""
        from holo_lab.app.aperture.calibration_jobs import export_frames

        export_frames(self.workspace, (self.calibrations() or [self.calibration])[-1], Path(path).expanduser())

    def calibrations(self) -> list[ApertureCalibration]:
        """Return the readable calibrations, oldest first."""
        return calibration_store.list_calibrations(self.workspace)

    def list_calibration_errors(self) -> list[str]:
        """Return a message for each calibration that cannot be read."""
        return calibration_store.list_calibration_errors(self.workspace)

    def restore_calibration(self, name: str) -> ApertureCalibration:
        """Make a copy of the calibration `name` the current one."""
        return calibration_store.restore_calibration(self.workspace, name)

    # Holograms

    def propose(
        self,
        target: TargetSource | ImageResult,
        out: str | Path | None = None,
        *,
        method: str | None = AUTO_METHOD,
        feedback: int = 0,
        offline: bool = False,
        brightness: float | None = None,
        shape_only: bool = False,
        invert: bool = False,
        solutions: int = 1,
        seed: int = 0,
        window: WindowLike | None = None,
        phase: str | Path | np.ndarray | None = None,
        fidelity: float | None = None,
        job: Job | None = None,
    ) -> list[ImageResult]:
        """Compute and measure a hologram for each target image. The last one stays on the panel.

        Args:
            target: An array in counts, (height, width) or a stack (n, height, width); a .npy or text file of one; an
                image file, of which only the shape is matched; a `Target`; or a result, for its target.
                A complex array, or a .npy file of one, is a field, and gives a `FieldResult`.
            out: The output directory, which receives `000`, `001` and so on.
            method: twin, fast, cvae, cgan, cvae-forward or expert on the aperture; free, gs or mraf on every pixel.
                auto is twin if that meets every target within an NRMSE of 0.05, if `solutions` is above 1, or if the
                whole panel is not calibrated; otherwise it is free.
            feedback: The maximum number of corrections from the camera.
            offline: Use no device.
            brightness: Scale each target to this peak, in counts.
            shape_only: Match the shape, at the highest possible brightness.
            invert: Read the target as dark on a bright background.
            solutions: For twin: the maximum number of different holograms for each target.
            seed: The seed of the method's random initialisation.
            window: For auto, free, gs and mraf: (x, y, width, height) in sensor px, or a result. By default the ROI,
                or for a field its own shape at the ROI's centre.
            phase: Makes `target` the amplitude of a field with this phase: an array or a .npy file in radians, or an
                image whose range is one wave.
            fidelity: For a field: the fidelity to keep, by default 0.999. A lower one gives more light.
            job: Reports progress, and can cancel.
        """
        return list(
            self.proposals(
                target,
                out,
                method=method,
                feedback=feedback,
                offline=offline,
                brightness=brightness,
                shape_only=shape_only,
                invert=invert,
                solutions=solutions,
                seed=seed,
                window=window,
                phase=phase,
                fidelity=fidelity,
                job=job,
            )
        )

    def proposals(
        self,
        target: TargetSource | ImageResult,
        out: str | Path | None = None,
        *,
        method: str | None = AUTO_METHOD,
        feedback: int = 0,
        offline: bool = False,
        brightness: float | None = None,
        shape_only: bool = False,
        invert: bool = False,
        solutions: int = 1,
        seed: int = 0,
        window: WindowLike | None = None,
        phase: str | Path | np.ndarray | None = None,
        fidelity: float | None = None,
        job: Job | None = None,
    ) -> Iterator[ImageResult]:
        """Like `propose`, but yield each result as soon as it is ready."""
        from holo_lab.app.proposals import ProposalRunner
        from holo_lab.app.whole_panel.fields.targets import get_target_source

        roi, source = None if window is None else convert_to_window(window), get_target_source(target)
        create_request = partial(
            HologramRequest,
            feedback=feedback,
            solutions=solutions,
            seed=seed,
            offline=offline,
            brightness=brightness,
            shape_only=shape_only,
            invert=invert,
            fidelity=DEFAULT_FIDELITY if fidelity is None else fidelity,
        )
        if phase is not None or is_complex_source(source):
            name = "free" if method in (None, AUTO_METHOD) else str(method)
            request = create_request(get_method(name, *IMAGE_FAMILIES, allow_auto=True), window=roi)
            yield from self.panel.iter_field_results(source, phase, out, request, job or Job())
            return
        if fidelity is not None:
            raise InputError("fidelity applies only to a field. Omit it, or give a complex target or a phase.")
        runner = ProposalRunner(self.context, self._aperture, self.panel, method or AUTO_METHOD, solutions, roi)
        request = create_request(runner.method, window=runner.window)
        open_bench = self.context.get_compensated_bench
        yield from iter_image_results(self.session, open_bench, runner, source, out, request, job or Job())

    def beam(
        self,
        kind: str,
        centre_xy: SpotSource | None = None,
        out: str | Path | None = None,
        *,
        um: bool = False,
        window: WindowLike | None = None,
        fidelity: float = DEFAULT_FIDELITY,
        feedback: int = 0,
        offline: bool = False,
        measure: bool = True,
        job: Job | None = None,
        p: int | None = None,
        l: int | None = None,  # noqa: E741 (the standard symbol)
        m: int | None = None,
        n: int | None = None,
        waist: float | None = None,
        radius: float | None = None,
        length: float | None = None,
        width: float | None = None,
        size: float | None = None,
        edge: float | None = None,
        phase_rad: float | None = None,
        angle_deg: float | None = None,
    ) -> FieldResult:
        """Compute and measure a hologram of a standard beam, or of an array of them, and leave it on the panel.

        Args:
            kind: gaussian, lg, hg, bessel, ring, line, sheet, square or disc.
            centre_xy: (x, y) in sensor px, by default the ROI's centre. Several, given as for `spots`, make an array.
            out: The output directory, which receives `000`.
            um: Lengths are in µm, and `centre_xy` is in µm from the zero order.
            window: Where the field is controlled: (x, y, width, height) in sensor px. By default it fits the beam.
            fidelity: The fidelity to keep. A lower one gives more light.
            feedback: The maximum number of corrections from the camera.
            offline: Use no device.
            measure: False shows the hologram without measuring it.
            job: Reports progress, and can cancel.
            p: For lg: the radial index.
            l: For lg, bessel and ring: the winding number.
            m: For hg: the mode index along x.
            n: For hg: the mode index along y.
            waist: The 1/e² intensity radius. This and the other lengths default to near the diffraction limit.
            radius: For ring: its radius. For bessel: that of the first zero.
            length: For line and sheet: the length.
            width: For ring, line and sheet: the 1/e² full width.
            size: For square and disc: the side or diameter.
            edge: For square and disc: the distance over which the amplitude rises from 10% to 90%.
            phase_rad: For line: the increase of the phase over its length.
            angle_deg: The rotation, from the sensor's +x towards +y.
        """
        roi = None if window is None else convert_to_window(window)
        parameters = {
            "p": p,
            "l": l,
            "m": m,
            "n": n,
            "waist": waist,
            "radius": radius,
            "length": length,
            "width": width,
            "size": size,
            "edge": edge,
            "phase_rad": phase_rad,
            "angle_deg": angle_deg,
        }
        beams = self.panel.create_beam_array(kind, centre_xy, parameters, window=roi, um=um)
        request = HologramRequest(
            METHODS["free"], feedback=feedback, offline=offline, measure=measure, fidelity=fidelity
        )
        return self.panel.compute_beam_result(beams, out, request, job or Job(), centre_xy)

    def spots(
        self,
        spots: SpotSource,
        out: str | Path | None = None,
        *,
        method: str = "wgs",
        feedback: int = 0,
        offline: bool = False,
        measure: bool = True,
        seed: int = 0,
        job: Job | None = None,
    ) -> SpotResult:
        """Compute a whole-panel hologram of a spot array, and leave it on the panel.

        Args:
            spots: A CSV file, `Spots`, positions (n, 2) as (x, y) in sensor px, or a result, for its spots.
            out: The output directory, which receives `000`.
            method: wgs for uniform spots, or gratings for an immediate result.
            feedback: The maximum number of corrections from the camera.
            offline: Use no device.
            measure: False shows the hologram without capturing a frame.
            seed: The seed of the initial phases.
            job: Reports progress, and can cancel.
        """
        return self.panel.spots(
            spots, out, method=method, feedback=feedback, offline=offline, measure=measure, seed=seed, job=job
        )

    def rearrange(
        self,
        array: ArraySource | None,
        occupancy: OccupancySource,
        target: SpotSource,
        out: str | Path | None = None,
        *,
        detector: DetectorSource | None = None,
        rate_hz: float | None = None,
        max_dip: float = 0.1,
        dump: Sequence[float] | None = None,
        min_distance_waists: float = 3.0,
        live: bool = True,
        offline: bool = False,
        job: Job | None = None,
    ) -> RearrangementResult:
        """Release the empty and the surplus traps of an array, and move its atoms to the sites of `target`.

        Args:
            array: A spot result, its directory, or a stored array's name; it is shown first unless traps at its
                positions are on the panel. None for the traps on the panel.
            occupancy: A 0 or 1 for each trap, or a file of them. With a `detector`, a fluorescence frame or its file.
            target: The sites, in any form that `spots` accepts, or an array, to end on its phases and weights too.
            out: The output directory, which receives `000` onwards and `trajectory.npy`.
            detector: A result of `Lab.panel.fit_detector`, or its file.
            rate_hz: Holograms per second. By default the display's refresh rate, or else 60.
            max_dip: The bound on the relative change of an atom's trap depth, in either direction.
            dump: The sensor (x, y) at which to focus the spare light. By default it is spread beside the array.
            min_distance_waists: The distance that the atoms keep from each other.
            live: Play each step while the next is computed. Otherwise, and with `out`, all are computed first.
            offline: Use no device.
            job: Reports progress, and can cancel.
        """
        return self.panel.rearrange(
            array,
            occupancy,
            target,
            out,
            detector=detector,
            rate_hz=rate_hz,
            max_dip=max_dip,
            dump=dump,
            min_distance_waists=min_distance_waists,
            live=live,
            offline=offline,
            job=job,
        )

    def live(
        self,
        target: TargetSource,
        nudge: bool = False,
        *,
        method: str = "fast",
        latent: ArrayLike | None = None,
        seed: int = 0,
        offline: bool = False,
    ) -> ApertureResult:
        """Show one hologram for `target` immediately, without measuring. Drift is measured only if the panel is idle.

        Args:
            target: One target: an array in counts, a file or a `Target`, as for `propose`.
            nudge: For fast, which starts from its previous solution: three times faster, for a small change of target.
            method: fast, a trained generator (cvae, cgan or cvae-forward), or another aperture method.
            latent: For a generator: its latent vector, which is standard normal in a cVAE's training and uniform on
                (0, 1) in a cGAN's. By default `interpolate_latent(method, seed)`.
            seed: The seed of the method's random numbers.
            offline: Use no device.
        """
        return self._aperture.show_live(target, nudge, method, latent, seed, offline)

    def interpolate_latent(self, method: str, position: float) -> np.ndarray:
        """Return a latent vector for `live` that varies continuously with `position`, which is 0 or more.

        A whole `position` gives the random vector of that seed, for the trained generator `method`.
        """
        return self._aperture.interpolate_latent(method, position)

    def show_f(self, f: np.ndarray) -> np.ndarray | None:
        """Show the complex f-matrix `f`, (grid, grid), and return the twin's image in counts, if there is a twin."""
        return self._aperture.show_f(f)

    def show_alternative(
        self, result: ApertureResult, target: TargetSource, index: int, offline: bool = False
    ) -> ApertureResult:
        """Return one of the f-matrices of `result` for `target` as an unmeasured result, shown unless `offline`.

        `index` 0 is `result.f`, and the following indices are `result.alternatives`.
        """
        return self._aperture.show_alternative(result, target, index, offline)

    def save(self, result: HologramResult, directory: str | Path) -> None:
        """Write the result of any hologram method into `directory`."""
        save_result(self.session, result, directory)

    def get_sampler(self, method: str) -> HologramSampler:
        """Return an aperture method as a function from (target in counts, count, seed) to f-matrices."""
        return self._aperture.get_sampler(method)

    # Data sets and models

    def acquire(
        self,
        name: str,
        patterns: int,
        seed: int | None = None,
        threshold: float | None = None,
        preheat: bool = False,
        job: Job | None = None,
    ) -> AcquisitionResult:
        """Acquire a data set of random f-matrices and their frames. The same call resumes it.

        Args:
            name: The data set's name.
            patterns: The number of patterns, each of which takes three frames. A larger number extends the set.
            seed: The seed of the patterns. By default, that of the existing set.
            threshold: The threshold of the pattern sampling, which sets how sparse the f-matrices are.
            preheat: Wait until the drift has settled before starting.
            job: Reports progress, and can cancel.
        """
        from holo_lab.app.gladrow2019.acquisition import acquire_dataset

        return acquire_dataset(self.context, name, patterns, seed, threshold, preheat, job or Job())

    def export(self, name: str, path: str | Path, job: Job | None = None) -> int:
        """Write the data set `name` to `path`, which ends in .npz, .h5 or .hdf5, and return its pair count."""
        from holo_lab.app.workspace.dataset_exchange import export_dataset

        return export_dataset(self.workspace, name, path, job)

    def import_data(self, name: str, directory: str | Path, imaginary: bool = False, job: Job | None = None) -> int:
        """Import `directory`, in the text layout of Gladrow 2019, as the data set `name`, and return its pair count.

        `imaginary` states that `inFourierIm` holds imaginary parts instead of phases.
        """
        from holo_lab.app.workspace.dataset_exchange import import_dataset

        return import_dataset(self.workspace, name, directory, imaginary, job)

    def merge(self, name: str, sources: Sequence[str], job: Job | None = None) -> int:
        """Merge the data sets `sources`, all from one bench, into the new set `name`, and return its pair count."""
        from holo_lab.app.workspace.dataset_exchange import merge_datasets

        return merge_datasets(self.workspace, name, sources, job)

    def train(
        self,
        model: str,
        data: str | None = None,
        job: Job | None = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        latent: int | None = None,
        discriminator_steps: int | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        seed: int | None = None,
        steps: int | None = None,
    ) -> ModelInfo:
        """Train and store a model. A setting that is None has its default, which for a network is the paper's.

        Args:
            model: cvae, cgan or cvae-forward, which learn from a data set, or fast, which learns through the twin.
            data: The data set's name. By default, the newest.
            job: Reports progress, and can cancel.
            epochs: The number of passes over the data.
            batch_size: The number of pairs in one step.
            learning_rate: The learning rate of every optimiser.
            latent: The length of the latent vector.
            discriminator_steps: For cgan: discriminator steps for each generator step.
            alpha: For cvae-forward: the weight of the forward loss.
            beta: The weight of the reconstruction loss.
            seed: The same seed gives the same model.
            steps: For fast, which takes only this and `seed`: the number of training steps.
        """
        settings = {
            "epochs": epochs,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "latent": latent,
            "discriminator_steps": discriminator_steps,
            "alpha": alpha,
            "beta": beta,
            "seed": seed,
            "steps": steps,
        }
        if model == "fast":
            from holo_lab.app.aperture.fast_training import train_fast_generator

            return train_fast_generator(self.workspace, self._aperture.get_service(), data, job or Job(), settings)
        return training.train_model(self.workspace, model, data, job, **settings)

    def models(self) -> list[ModelInfo]:
        """Return the readable trained models, oldest first."""
        return model_store.list_models(self.workspace)

    def list_model_errors(self) -> list[str]:
        """Return a message for each model that cannot be read."""
        return model_store.list_model_errors(self.workspace)

    def import_model(self, directory: str | Path) -> ModelInfo:
        """Copy the model in `directory`, from another workspace, into this one."""
        return model_store.import_model(self.workspace, directory)

    # The experiments of the papers

    def evaluate(
        self,
        targets: int = 500,
        draws: int = 5,
        seed: int = 0,
        methods: Sequence[str] | None = None,
        job: Job | None = None,
    ) -> Evaluation:
        """Measure Table 1 of Gladrow 2019 on this bench.

        Args:
            targets: The number of targets in the test set, and in the synthetic set.
            draws: The number of f-matrices that each method samples for a target.
            seed: The seed of the targets and the samples.
            methods: The aperture methods to evaluate. By default, all that this workspace can run.
            job: Reports progress, and can cancel.
        """
        from holo_lab.app.gladrow2019.evaluation import evaluate_methods

        return evaluate_methods(self.context, self.get_sampler, targets, draws, seed, methods, job)

    def evaluate_and_report(
        self,
        out: str | Path | None = None,
        targets: int = 500,
        draws: int = 5,
        seed: int = 0,
        methods: Sequence[str] | None = None,
        job: Job | None = None,
    ) -> tuple[Evaluation, Path]:
        """Run `evaluate`, and return (the evaluation, the path of its report in `out` or in the workspace)."""
        from holo_lab.app.gladrow2019.report import evaluate_and_report

        return evaluate_and_report(self.context, self.get_sampler, out, targets, draws, seed, methods, job)

    def reproduce(
        self,
        out: str | Path | None = None,
        patterns: int = 50_000,
        epochs: int = GenerativeTrainingSettings.epochs,
        targets: int = 500,
        job: Job | None = None,
    ) -> tuple[Evaluation, Path]:
        """Calibrate if necessary, `acquire`, `train` and `evaluate_and_report`. The same call resumes."""
        from holo_lab.app.gladrow2019.reproduction import reproduce_paper

        def train_fast(training_job: Job) -> ModelInfo:
            return self.train("fast", job=training_job)

        calibrate = partial(self.calibrate, whole_panel=False)
        return reproduce_paper(
            self.context, self.get_sampler, calibrate, train_fast, out, patterns, epochs, targets, job
        )

    def run_noisy_square(
        self, out: str | Path | None = None, job: Job | None = None
    ) -> tuple[list[SquareInversionResult], Path]:
        """Reproduce Fig. 3 of Gladrow 2019, and return (the results, the figure's path in `out` or the workspace)."""
        return noisy_square.run_noisy_square(self.workspace, out, job)

    @property
    def fp(self) -> PtychographyService:
        """The jobs of Fourier ptychography, such as `lab.fp.reconstruct(file, out)`."""
        from holo_lab.app.ptychography.service import PtychographyService

        return PtychographyService(self.context)

    # The bench

    def grab(self, window: WindowLike | None = None, exposure_s: float | None = None) -> np.ndarray:
        """Capture a raw frame, (height, width), of whatever the panel shows.

        Args:
            window: (x, y, width, height) on the sensor in px, or a result. By default, the whole sensor.
            exposure_s: By default the calibration's exposure, or else that of bench.toml.
        """
        return self.session.bench.capture_frame(*self._resolve_readout(window, exposure_s))

    def record(
        self, path: str | Path, window: WindowLike | None = None, exposure_s: float | None = None
    ) -> CameraRecorder:
        """Return a context manager whose `record_frame` and `record_frames` store frames with times and holograms.

        Args:
            path: A new file that ends in .h5 or .tif.
            window: As for `grab`.
            exposure_s: As for `grab`.
        """
        from holo_lab.app.recordings.recorder import CameraRecorder

        return CameraRecorder(self.session.bench, Path(path).expanduser(), *self._resolve_readout(window, exposure_s))

    def _resolve_readout(self, window: WindowLike | None, exposure_s: float | None) -> tuple[Roi, float]:
        bench = self.session.bench
        rows, columns = sensor_shape = bench.identity.sensor_shape
        roi = Roi.from_shape(sensor_shape) if window is None else convert_to_window(window)
        if min(roi.shape) < 1 or not roi.is_within(sensor_shape):
            raise InputError(
                f"The window {tuple(roi)} does not lie on the sensor of {columns}x{rows} px. "
                "Give x, y, width and height."
            )
        if exposure_s is None:
            try:
                exposure_s = self.calibration.geometry.readout.exposure_s
            except InputError:
                exposure_s = bench.settings.camera.exposure_ms / 1e3
        return roi, exposure_s

    def show(self, hologram: str | Path | np.ndarray | HologramResult) -> None:
        """Show a hologram on the panel.

        Args:
            hologram: A result, whose traps become those on the panel; the directory of a spot result or the name of a
                stored array, which `Lab.panel.restore_array` steers for drift; gray levels (rows, columns), such as
                `result.levels`; or an image file or another result's directory, which is shown unchanged.
        """
        if isinstance(hologram, HologramResult):
            self.display.show_result(hologram)
        elif isinstance(hologram, str | Path) and find_spot_result(self.workspace, hologram):
            self.panel.restore_array(hologram)
        elif isinstance(hologram, str | Path):
            show_file(self.session, hologram)
        else:
            self.display.show_levels(convert_to_levels(hologram, self.session.bench.identity.panel_bits))

    def idle(self) -> None:
        """Replace the hologram with the idle pattern, which focuses the beam nowhere."""
        self.session.bench.show_idle_pattern()

    def hold(self, warn: Callable[[str], object] = warnings.warn) -> None:
        """Keep the panel unchanged until Ctrl-C. A panel fault goes to `warn`, because raising would drop the traps."""
        reported_message = None
        while True:
            try:
                self.session.bench.check_panel()
                reported_message = None
            except DeviceError as error:
                if str(error) != reported_message:
                    warn(reported_message := str(error))
            time.sleep(_PANEL_POLL_INTERVAL_S)

    @property
    def drift(self) -> tuple[float, float, float] | None:
        """The last measured (x in px, y in px, relative power) since the calibration, or None."""
        return self.context.drift

    def update_drift(self) -> None:
        """Update `drift` from the displayed hologram, if its image is known. The panel is not changed."""
        self.context.update_drift()

    def connect_calibrated_bench(self) -> ApertureCalibration:
        """Open the devices, and return the calibration that matches them. A missing one raises before they open."""
        return self.context.connect_calibrated_bench()

    def get_compensated_bench(self, remeasure_displayed: bool = True) -> DriftCompensatedBench:
        """Measure drift, and return the bench that compensates for it; see `LabContext.get_compensated_bench`."""
        return self.context.get_compensated_bench(remeasure_displayed)

    def open_compensated_bench(self) -> AbstractContextManager[DriftCompensatedBench]:
        """Return a context manager for measuring f-matrices with drift compensated. It leaves the panel idle."""
        return self.context.open_compensated_bench()

    # Device setup

    def devices(self, producer: str | None = None) -> DeviceInventory:
        """Return this computer's screens, cameras and serial ports. `producer` is the path of a GenTL producer."""
        from holo_lab.app.hardware.discovery import list_devices

        return list_devices(producer)

    def create_bench_config(self, simulated: bool = False) -> BenchSettings:
        """Write a new bench.toml, for the devices that are detected or for the `simulated` bench."""
        from holo_lab.app.hardware.initial_config import create_bench_config

        return create_bench_config(self.workspace.bench_file, None if simulated else self.devices())

    def identify_screen(self, screen: str | None = None) -> AbstractContextManager[str]:
        """Return a context manager that shows the name of `screen`, by default the SLM, on it, and yields the name."""
        return show_screen_name(self.session, screen)

    def check_driver(self, device: str) -> list[CheckResult]:
        """Run the contract checks on the configured driver of `device`, which is "slm", "camera" or "laser"."""
        return check_configured_driver(self.session, device)

    def doctor(self, job: Job | None = None) -> DiagnosticReport:
        """Test the devices and the optical signal, and return the diagnosis."""
        from holo_lab.app.hardware.doctor import diagnose_bench

        return diagnose_bench(self.session, job)

    def export_diagnostics(self, path: str | Path, job: Job | None = None, open_camera: bool = True) -> int:
        """Write the log, versions, bench file and the last calibration's frames to the zip file `path`.

        Returns the number of frames. Tokens and user names are removed, and `fit_from_frames` accepts the file.
        With `open_camera`, a GenICam camera that is not connected is opened to read its node map.
        """
        from holo_lab.app.diagnostics.archive import write_diagnostics

        return write_diagnostics(self.session, Path(path).expanduser(), job or Job(), open_camera)
