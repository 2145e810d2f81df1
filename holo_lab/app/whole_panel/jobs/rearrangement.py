"""Rearranging the atoms of an array, and detecting which of its traps hold one."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from holo_lab.app.holograms.result_files import TRAJECTORY_FILE, TRAPS_FILE, find_spot_result
from holo_lab.app.io.tables import open_npy, read_vector
from holo_lab.app.whole_panel.jobs.arrays import ArrayJobs
from holo_lab.app.whole_panel.jobs.motion import MotionJobs
from holo_lab.app.whole_panel.jobs.spots import ArraySource, SpotSource
from holo_lab.app.whole_panel.motion.playback import round_to_refresh
from holo_lab.app.whole_panel.motion.rearrangement import DEFAULT_REARRANGEMENT_RATE_HZ, RearrangementResult
from holo_lab.app.whole_panel.motion.trajectory import Trajectory, TrajectoryStep
from holo_lab.app.whole_panel.spot_result import SpotResult
from holo_lab.core.errors import HoloLabError, InputError
from holo_lab.core.images import convert_to_luminance, read_image_stack
from holo_lab.core.jobs import Job
from holo_lab.core.storage import load_from_zip, serialize_to_zip, write_atomically
from holo_lab.models.whole_panel.motion.occupancy import OccupancyDetector, fit_occupancy_detector
from holo_lab.models.whole_panel.motion.paths import DEFAULT_MIN_DISTANCE_WAISTS
from holo_lab.models.whole_panel.motion.rearrangement import RearrangementPlan, RearrangementRequest
from holo_lab.models.whole_panel.motion.step_size import DEFAULT_MAX_DIP
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.wgs import SpotSolver

OccupancySource = str | Path | np.ndarray | Sequence[float]
DetectorSource = str | Path | OccupancyDetector


class RearrangementJobs(MotionJobs, ArrayJobs):
    """The rearrangement methods of `Lab.panel`."""

    def rearrange(
        self,
        array: ArraySource | None,
        occupancy: OccupancySource,
        target: SpotSource,
        out: str | Path | None = None,
        *,
        detector: DetectorSource | None = None,
        rate_hz: float | None = None,
        max_dip: float = DEFAULT_MAX_DIP,
        dump: Sequence[float] | None = None,
        min_distance_waists: float = DEFAULT_MIN_DISTANCE_WAISTS,
        live: bool = True,
        offline: bool = False,
        job: Job | None = None,
    ) -> RearrangementResult:
        """Move the atoms of `array` to the sites of `target`. `Lab.rearrange` describes the arguments."""
        job, display, workspace = job or Job(), self._lab_context.display, self._lab_context.workspace
        writer = None
        if out is not None:
            directories = (find_spot_result(workspace, s) for s in (array, target) if isinstance(s, str | Path))
            trap_files = [path for directory in directories if directory for path in directory.rglob(TRAPS_FILE)]
            writer = self.create_step_writer(out, [occupancy, target, detector, *trap_files])
        trajectory = self.plan_rearrangement(
            array,
            occupancy,
            target,
            detector=detector,
            rate_hz=rate_hz,
            max_dip=max_dip,
            dump=dump,
            min_distance_waists=min_distance_waists,
            offline=offline,
        )
        traps, context = trajectory.plan.traps, trajectory.context
        is_displayed = not offline and display.traps is not None and display.traps.amplitudes is traps.amplitudes
        initial_levels = display.levels if is_displayed else None
        if initial_levels is None:
            solver = SpotSolver.from_traps(context.panel, traps)
            initial_levels = context.encode_levels(solver.compute_phase_steps(traps.amplitudes))
        if not (offline or is_displayed):
            display.show_levels(initial_levels, traps)
            self.wait_until_settled()
        if live and not (offline or writer):
            return self._play_rearrangement_live(trajectory, job)
        steps = trajectory.precompute_steps(job)
        if writer:
            positions_xy = trajectory.compute_positions()[..., :2]
            holograms = [initial_levels, *(step.levels for step in steps)]
            self.save_steps(holograms, writer, trajectory.rate_hz, job, {TRAJECTORY_FILE: positions_xy})
        playback = None if offline else self.play_steps(steps, trajectory.rate_hz, job)
        return RearrangementResult.from_trajectory(trajectory, steps[-1], playback)

    def plan_rearrangement(
        self,
        array: ArraySource | None,
        occupancy: OccupancySource,
        target: SpotSource,
        *,
        detector: DetectorSource | None = None,
        rate_hz: float | None = None,
        max_dip: float = DEFAULT_MAX_DIP,
        dump: Sequence[float] | None = None,
        min_distance_waists: float = DEFAULT_MIN_DISTANCE_WAISTS,
        offline: bool = False,
    ) -> Trajectory:
        """Return the trajectory that `rearrange` would play, for `play_steps` or `arm_steps`. No step is computed."""
        context = self.get_context(offline)
        refresh_hz = None if offline else self._lab_context.session.bench.refresh_hz
        rate_hz = (refresh_hz or DEFAULT_REARRANGEMENT_RATE_HZ) if rate_hz is None else rate_hz
        traps = self._load_start_traps(array, offline)
        request = RearrangementRequest(
            traps=traps,
            is_occupied=_read_occupancy(occupancy) if detector is None else _detect_atoms(traps, detector, occupancy),
            target=self._read_target(target, offline),
            dump_xy=dump,
            min_distance_waists=min_distance_waists,
        )
        plan = RearrangementPlan(context.panel, request)
        return Trajectory(context, plan, round_to_refresh(rate_hz, refresh_hz), None, max_dip, min_distance_waists)

    def fit_detector(
        self,
        array: ArraySource | None,
        frames: str | Path | np.ndarray,
        out: str | Path | None = None,
        *,
        angle_deg: float | None = None,
        mirrored: bool = False,
    ) -> OccupancyDetector:
        """Register a fluorescence camera to an array, and fit a threshold for each trap. No device is opened.

        Args:
            array: A spot result, its directory, or a stored array's name. None for the traps on the panel.
            frames: 20 or more random loadings: a TIFF stack, a .npy file, or an array (frames, rows, columns).
            out: A .zip file for the detector. Only an earlier detector is replaced.
            angle_deg: The frames' approximate rotation from the sensor's x axis towards its y axis. An array that
                matches the frames in only one orientation does not need it.
            mirrored: Whether the frames' x axis is reversed before that rotation.
        """
        path = None if out is None else Path(out).expanduser()
        if path and path.exists():
            try:
                load_from_zip(OccupancyDetector, path)
            except HoloLabError as error:
                raise InputError(f"{path} exists, and is not a detector. Choose another output file.") from error
        trap_xy = self.load_traps(array, self._is_disconnected).requested.xy
        detector = fit_occupancy_detector(trap_xy, _read_frames(frames), angle_deg, mirrored)
        if path:
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(serialize_to_zip(detector))
        return detector

    def _load_start_traps(self, array: ArraySource | None, offline: bool) -> TrapState:
        """Return the traps on the panel if they are those of `array`, since they hold the atoms."""
        traps, displayed = self.load_traps(array, offline), self.traps
        if offline or array is None:
            return traps
        if displayed and np.array_equal(displayed.requested.xy, traps.requested.xy):
            return self._require_traps()
        return self._steer_traps(traps, measure_drift=False)[0]

    def _read_target(self, target: SpotSource, offline: bool) -> Spots | TrapState:
        is_array = isinstance(target, str | Path) and find_spot_result(self._lab_context.workspace, target)
        if not (is_array or isinstance(target, SpotResult)):
            return self.read_spots(target, offline)[0]
        traps = self.load_traps(cast(ArraySource, target), offline)
        return traps.select_traps(traps.is_reachable)

    def _play_rearrangement_live(self, trajectory: Trajectory, job: Job) -> RearrangementResult:
        last_steps: list[TrajectoryStep] = []

        def iter_steps() -> Iterator[TrajectoryStep]:
            for step in trajectory.iter_steps():
                last_steps[:] = [step]
                yield step

        playback = self.play_steps(iter_steps(), trajectory.rate_hz, job)
        return RearrangementResult.from_trajectory(trajectory, last_steps[0], playback)


def _read_frames(source: OccupancySource) -> np.ndarray:
    """Return (frames, rows, columns) from a file, or from an array, which may be a single frame."""
    if not isinstance(source, str | Path):
        frames = np.asarray(source)
    elif (path := Path(source).expanduser()).suffix.lower() == ".npy":
        frames = open_npy(path)
    else:
        frames = np.array([page if page.ndim == 2 else convert_to_luminance(page) for page in read_image_stack(path)])
    return frames[None] if frames.ndim == 2 else frames


def _detect_atoms(traps: TrapState, detector: DetectorSource, frame: OccupancySource) -> np.ndarray:
    if not isinstance(detector, OccupancyDetector):
        detector = load_from_zip(OccupancyDetector, Path(detector).expanduser())
    if detector.trap_xy.shape != traps.requested.xy.shape or not np.allclose(detector.trap_xy, traps.requested.xy):
        raise InputError("The detector was fitted to an array with other trap positions. Fit one to this array.")
    if (frames := _read_frames(frame)).ndim != 3 or len(frames) != 1:
        raise InputError(f"The occupancy has shape {frames.shape}. With a detector, give one fluorescence frame.")
    return detector.detect_atoms(frames[0])


def _read_occupancy(source: OccupancySource) -> np.ndarray:
    """Return whether each trap holds an atom, from a file or a sequence of 0 and 1."""
    try:
        values = read_vector(Path(source).expanduser()) if isinstance(source, str | Path) else np.array(source, float)
    except (TypeError, ValueError) as error:
        raise InputError("The occupancy must be a 0 or 1 for each trap, or a file of them.") from error
    if (is_invalid := ~np.isin(values := values.ravel(), (0, 1))).any():
        index = int(is_invalid.argmax())
        raise InputError(f"Value {index + 1} of the occupancy is {values[index]:g}. Give a 0 or 1 for each trap.")
    return values == 1
