"""The jobs of Fourier ptychography, as `Lab.fp`. Imports inside methods defer scipy, h5py and torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from holo_lab.app.context import LabContext
from holo_lab.app.io.result_writer import ResultWriter
from holo_lab.app.ptychography.options import (
    NETWORK_KINDS,
    PAPER_OVERLAPS_PERCENT,
    NetworkTrainingSettings,
    validate_range,
)
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.record_store import get_next_record_directory

if TYPE_CHECKING:
    from holo_lab.app.ptychography.dataset import PtychographyDataset
    from holo_lab.app.ptychography.experiment import PtychographyExperiment
    from holo_lab.app.ptychography.network_store import TrainedNetwork, TrainedNetworkStore
    from holo_lab.models.ptychography.reconstruction import ReconstructionProgress
    from holo_lab.models.ptychography.result import ReconstructionResult

PathLike = str | Path


class PtychographyService:
    """Each job blocks until it is complete, and `job` reports its progress. Only `acquire` opens a device."""

    def __init__(self, context: LabContext) -> None:
        self._context = context
        self._directory = context.workspace.root / "ptychography"

    def open(
        self, source: PathLike | np.ndarray, geometry: PathLike | None = None, na: float | None = None
    ) -> PtychographyDataset:
        """Read frames and their geometry.

        Args:
            source: A file, a directory of frames, the name of a scan in this workspace, or an array
                (frames, rows, columns).
            geometry: A geometry file, for a source that has no geometry of its own. An array requires one; for a
                path it is looked up beside the frames by default.
            na: A numerical aperture that overrides the stated one.
        """
        if na is not None:
            validate_range("NA", na, 1e-7, 1.7)
        dataset = self._read_source(source, _expand_path(geometry or None))
        return replace(dataset, scan=replace(dataset.scan, na=na)) if na else dataset

    def reconstruct(
        self,
        source: PathLike | PtychographyDataset,
        out: PathLike | None = None,
        method: str = "auto",
        iterations: int | None = None,
        keep_order: bool = False,
        watch: Callable[[ReconstructionProgress], None] | None = None,
        job: Job | None = None,
        input_paths: Sequence[PathLike | None] = (),
    ) -> ReconstructionResult:
        """Recover the complex object and the pupil from frames.

        Args:
            source: A result of `open`, or a path or scan name to open.
            out: The output directory. If None, nothing is saved.
            method: "auto", "ap", "wirtinger", "ptychnet", "cgan-fp", "dip", "cdip" or "cdip-cgan".
            iterations: The iteration count of a method that has one. None selects its default.
            keep_order: If True, a wrong LED order or orientation is reported but not corrected.
            watch: Called after every iteration.
            job: Receives progress, and can cancel the run.
            input_paths: The files that an opened `source` was read from, which the result must not replace.
        """
        from holo_lab.app.ptychography.methods import create_method
        from holo_lab.app.ptychography.result_files import (
            RECONSTRUCTION_FILES,
            RECONSTRUCTION_RESULT,
            write_reconstruction,
        )
        from holo_lab.models.ptychography.reconstruction import reconstruct_sample

        selected_method, active_job = create_method(method, self._network_store, iterations), job or Job()
        dataset = self._ensure_dataset(source)
        writer = None
        if out is not None:
            writer = ResultWriter(out, RECONSTRUCTION_RESULT, RECONSTRUCTION_FILES, [source, *input_paths])

        def report_progress(progress: ReconstructionProgress) -> None:
            if watch:
                watch(progress)
            counts = progress.completed_count, progress.total_count
            active_job.report_progress(progress.stage, *counts, residual=progress.residual)

        active_job.report_progress("checking the LEDs")
        result = reconstruct_sample(dataset.frames, dataset.scan, selected_method, report_progress, not keep_order)
        if writer:
            with writer.open_transaction() as staging_directory:
                write_reconstruction(result, dataset, staging_directory)
        return result

    def save(self, result: ReconstructionResult, recording: PtychographyDataset, out: PathLike) -> None:
        """Write `result`, which was reconstructed from `recording`, into the directory `out`."""
        from holo_lab.app.ptychography.result_files import (
            RECONSTRUCTION_FILES,
            RECONSTRUCTION_RESULT,
            write_reconstruction,
        )

        with ResultWriter(out, RECONSTRUCTION_RESULT, RECONSTRUCTION_FILES).open_transaction() as staging_directory:
            write_reconstruction(result, recording, staging_directory)

    def convert(self, source: PathLike | PtychographyDataset, path: PathLike) -> PtychographyDataset:
        """Write `source` as the new HDF5 file `path` in PtyLab's layout, and return the opened source."""
        from holo_lab.app.ptychography.dataset import write_ptylab

        path = Path(path).expanduser()
        if path.suffix.lower() not in (".h5", ".hdf5") or path.exists():
            raise InputError(f"Cannot write {path}. Name a new file that ends in .hdf5 or .h5.")
        write_ptylab(path, dataset := self._ensure_dataset(source))
        return dataset

    def acquire(
        self,
        name: str,
        steps: int | None = None,
        overlap_percent: float | None = None,
        pixel_um: float | None = None,
        job: Job | None = None,
    ) -> PtychographyDataset:
        """Scan an aperture over the SLM and return the frames. The same call resumes an incomplete scan.

        Args:
            name: The scan's name in the workspace.
            steps: Aperture positions along each axis: odd, from 3 to 31. The default is 9.
            overlap_percent: The overlap of adjacent apertures by area, from 0 to 90. The default is 65.
            pixel_um: The size of a camera pixel at the sample. It only sets the result's scale.
            job: Receives progress, and can cancel the scan.
        """
        from holo_lab.app.ptychography.aperture_scan import acquire_scan

        self._context.workspace.get_dataset_path(name)  # validates the name
        directory = self._directory / "scans" / name
        acquire_scan(self._context.session, directory, steps, overlap_percent, pixel_um, job or Job())
        return self.open(name)

    def scans(self) -> list[str]:
        """Return the names of this workspace's scans, sorted."""
        return sorted(path.name for path in self._directory.glob("scans/[!.]*"))

    def train(
        self,
        kind: str,
        like: PathLike | PtychographyDataset | int,
        photographs: PathLike | None = None,
        training: NetworkTrainingSettings | None = None,
        job: Job | None = None,
    ) -> TrainedNetwork:
        """Train and store a network for one geometry, unless an identical one is stored.

        Args:
            kind: "cgan-fp" or "ptychnet".
            like: Frames whose geometry to use, or one of the paper's overlaps in percent.
            photographs: A directory of training photographs, in addition to the bundled ones.
            training: The step count, network width and seed.
            job: Receives progress, and can cancel the run.
        """
        from holo_lab.app.ptychography.photographs import load_test_photographs, load_training_photographs
        from holo_lab.models.ptychography.reconstruction import create_nominal_microscope
        from holo_lab.models.ptychography.solvers.boundary_models import PeriodicMicroscope
        from holo_lab.models.ptychography.synthetic_objects import FRAME_PX, create_paper_scan

        if kind not in NETWORK_KINDS:
            raise InputError(f'There is no network "{kind}". Choose from {", ".join(NETWORK_KINDS)}.')
        job = job or Job()
        if isinstance(like, int):
            microscope = PeriodicMicroscope.create_ideal(create_paper_scan(like), FRAME_PX)
        else:
            dataset = self._ensure_dataset(like)
            microscope = create_nominal_microscope(dataset.frames, dataset.scan)
        images = load_training_photographs(_expand_path(photographs), load_test_photographs(None, job), job)
        return self._network_store.load_or_train(kind, microscope, images, training or NetworkTrainingSettings(), job)

    def experiment(
        self,
        out: PathLike | None = None,
        overlaps: Sequence[int] = PAPER_OVERLAPS_PERCENT,
        photographs: PathLike | None = None,
        test_photographs: PathLike | None = None,
        objects: int = 3,
        training: NetworkTrainingSettings | None = None,
        prior_iterations: int | None = None,
        job: Job | None = None,
    ) -> PtychographyExperiment:
        """Run the experiment of Boominathan 2018 in simulation, and write its report. Stored networks are reused.

        Args:
            out: The output directory. The default is a new one in the workspace's results.
            overlaps: In percent, from 0, 15, 40 and 65.
            photographs: A directory of training photographs, in addition to the bundled ones.
            test_photographs: A directory of test photographs, instead of the bundled ones.
            objects: The number of test objects.
            training: The step count, network width and seed.
            prior_iterations: The iteration count of DIP and cDIP.
            job: Receives progress, and can cancel the run.
        """
        from holo_lab.app.ptychography.experiment import run_experiment
        from holo_lab.app.ptychography.experiment_report import (
            EXPERIMENT_RESULT,
            list_report_files,
            write_experiment_report,
        )
        from holo_lab.app.ptychography.photographs import load_test_photographs, load_training_photographs

        job = job or Job()
        output_directory = _expand_path(out) or get_next_record_directory(self._context.workspace.results)
        test_images = load_test_photographs(_expand_path(test_photographs), job)
        training_images = load_training_photographs(_expand_path(photographs), test_images, job)
        writer = ResultWriter(output_directory, EXPERIMENT_RESULT, list_report_files(overlaps))
        experiment = run_experiment(
            store=self._network_store,
            overlaps_percent=overlaps,
            training_photographs=training_images,
            test_photographs=test_images,
            object_count=objects,
            training=training or NetworkTrainingSettings(),
            prior_iteration_count=prior_iterations,
            output_directory=output_directory,
            job=job,
        )
        with writer.open_transaction() as staging_directory:
            write_experiment_report(experiment, staging_directory)
        return experiment

    @property
    def _network_store(self) -> TrainedNetworkStore:
        from holo_lab.app.ptychography.network_store import TrainedNetworkStore

        return TrainedNetworkStore(self._directory / "networks")

    def _read_source(self, source: PathLike | np.ndarray, geometry_path: Path | None) -> PtychographyDataset:
        from holo_lab.app.ptychography.aperture_scan import read_scan
        from holo_lab.app.ptychography.dataset import is_ptylab_file, read_ptylab
        from holo_lab.app.ptychography.stack_reader import convert_array, read_stack

        spool_directory = self._context.workspace.root
        if isinstance(source, np.ndarray):
            if geometry_path is None:
                raise InputError("An array of frames has no geometry. Open it with lab.fp.open(array, geometry=FILE).")
            return convert_array(source, geometry_path, spool_directory)
        path, is_scan = Path(source).expanduser(), isinstance(source, str) and source in self.scans()
        if not is_scan and not path.exists():
            raise InputError(f"There is no file {path}, nor a scan of that name in this workspace. Check the name.")
        if geometry_path and (is_scan or is_ptylab_file(path)):
            raise InputError(f"{source} has its own geometry. Omit the geometry file.")
        if is_scan:
            return read_scan(self._directory / "scans" / source, spool_directory)
        if is_ptylab_file(path):
            return read_ptylab(path, spool_directory)
        return read_stack(path, geometry_path, spool_directory)

    def _ensure_dataset(self, source: PathLike | np.ndarray | PtychographyDataset) -> PtychographyDataset:
        return self.open(source) if isinstance(source, str | Path | np.ndarray) else source


def _expand_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()
