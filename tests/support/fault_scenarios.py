"""The jobs of the fault campaign, each with the invariants that must hold after a fault."""

import os
import shutil
from enum import Enum, auto
from functools import cache
from pathlib import Path

import h5py
import numpy as np

from benchmarks.whole_panel_truth import evaluate_spots
from holo_lab import HoloLabError, Job, Lab
from holo_lab.app.holograms.result_files import HOLOGRAM_RESULT, load_traps
from holo_lab.app.io.result_writer import recover_result
from holo_lab.drivers.simulated.state import WORKING_CURRENT_PERCENT
from holo_lab.models.numerics.metrics import compute_nrmse
from tests.support.benches import (
    assert_pairs_match_simulation,
    compute_true_image,
    compute_twin_error,
    get_simulation,
    measure_targets,
)
from tests.support.whole_panel_scenes import compute_spot_powers, create_spot_array

# For each fault, the error message must contain one of these words.
FAULTS = {
    "kill": (),
    "ctrl-c": (),
    "full disk": ("free space",),
    "second program": (),
    "workspace copied": (),
    "camera times out": ("camera",),
    "camera repeats": ("camera",),
    "camera vanishes": ("camera",),
    "screen unplugged": ("screen",),
    "silent laser": ("laser",),
    "blocked": ("blocked",),
    "saturated": ("saturat", "power"),
    "jump": ("jump", "moved", "changed", "jitter"),
    "shift, then camera error": ("camera", "jump", "moved", "changed", "jitter"),
}
DEVICE_INDEPENDENT_FAULTS = tuple(FAULTS)[:5]


class StepKind(Enum):
    """The events at which a fault can be injected."""

    FRAME = auto()
    PROGRESS = auto()
    FILE_OPERATION = auto()
    LASER_COMMAND = auto()


class Scenario:
    """A job of about `step_count` steps. `verify_outcome` runs after the fault, and again after the job has resumed."""

    step_kind, step_count, faults = StepKind.FRAME, 1, tuple(FAULTS)
    locks_bench = True

    def __init__(self, fault=None):
        self.fault = fault

    def prepare_job(self, lab):
        """Create what the job starts from, before the fault is armed."""

    def run_job(self, lab, job):
        raise NotImplementedError

    def verify_outcome(self, lab, finished):
        raise NotImplementedError


class CalibrateScenario(Scenario):
    step_count = 125

    def run_job(self, lab, job):
        calibration = lab.calibrate(job, whole_panel=False)
        if calibration.twin is None:
            raise HoloLabError(calibration.validation.rejection_reason)

    def verify_outcome(self, lab, finished):
        assert (lab.calibration.name != "0001") >= finished
        assert compute_twin_error(lab) < 0.05


class AcquireScenario(Scenario):
    step_count = 150

    def run_job(self, lab, job):
        lab.acquire("new", 50, job=job)

    def verify_outcome(self, lab, finished):
        # Without a camera, no reference can detect the shift: those pairs must be marked until the job resumes.
        confirmed_only = not finished and self.fault == "shift, then camera error"
        pair_count = assert_pairs_match_simulation(lab, "new", confirmed_only=confirmed_only)
        assert finished <= (pair_count == 150), pair_count


class TrainScenario(Scenario):
    step_kind, step_count, faults = StepKind.PROGRESS, 6, DEVICE_INDEPENDENT_FAULTS
    locks_bench = False

    def run_job(self, lab, job):
        lab.train("cvae", "old", job=job, epochs=5)

    def verify_outcome(self, lab, finished):
        assert len(models := lab.models()) == finished
        assert not finished or models[0].score == _compute_fault_free_result(lab.workspace.root.parent, type(self))

    def read_result(self, lab):
        return lab.models()[0].score


class FeedbackScenario(Scenario):
    step_count = 8

    def run_job(self, lab, job):
        self.results = lab.propose(
            lab.workspace.root / "targets.npy", lab.workspace.results, method="twin", feedback=3, job=job
        )
        self.true_nrmse = compute_nrmse(compute_true_image(lab, self.results[-1].levels), self.results[-1].target)

    def verify_outcome(self, lab, finished):
        # A jump after the last frame cannot be detected.
        assert not finished or self.true_nrmse < self.results[-1].measured_nrmse + 0.03


class ScanScenario(Scenario):
    step_count, locks_bench = 75, False

    def run_job(self, lab, job):
        lab.fp.acquire("scan", steps=3, job=job)

    def verify_outcome(self, lab, finished):
        if finished:
            expected, frames = _compute_fault_free_result(lab.workspace.root.parent, type(self)), self.read_result(lab)
            np.testing.assert_allclose(frames / frames[0], expected / expected[0], atol=0.05, rtol=0.15)

    def read_result(self, lab):
        return lab.fp.open("scan").frames.mean_intensities


class WholePanelScenario(Scenario):
    step_count = 60

    def run_job(self, lab, job):
        lab.panel.calibrate(job)

    def verify_outcome(self, lab, finished):
        assert compute_twin_error(lab) < 0.05
        if finished:
            spots = create_spot_array(lab)
            lab.idle()
            spread, error_px, *_ = evaluate_spots(get_simulation(lab), lab.spots(spots, measure=False).levels, spots.xy)
            assert spread < 0.05 and error_px < 1


class SpotFeedbackScenario(Scenario):
    step_count = 6

    def run_job(self, lab, job):
        spots = create_spot_array(lab)
        self.result = lab.spots(spots, feedback=3, job=job)
        powers = compute_spot_powers(lab, self.result.levels, spots.xy)
        self.true_spread = powers.std() / powers.mean()

    def verify_outcome(self, lab, finished):
        if finished and self.result.measured_spread is not None:
            assert self.true_spread < self.result.measured_spread + 0.02


class FileScenario(Scenario):
    step_kind, faults = StepKind.FILE_OPERATION, ("kill", "ctrl-c", "full disk")


class ShorterStackScenario(FileScenario):
    """One result replaces two, in a directory that also holds a user's file."""

    step_count = 30

    def prepare_job(self, lab):
        self.directory = lab.workspace.root / "stack"
        self.old_results = lab.propose(lab.workspace.root / "targets.npy", self.directory, method="fast", offline=True)
        (self.directory / "000" / "hologram-2024.png").write_text("the user's")

    def run_job(self, lab, job):
        lab.propose(self.old_results[1].target, self.directory, method="expert", offline=True, job=job)

    def verify_outcome(self, lab, finished):
        recover_result(self.directory, HOLOGRAM_RESULT)
        steps = [
            (
                '"expert"' in path.read_text(),
                (path.parent / "alternatives.npy").exists(),
                (path.parent / "f.npy").exists(),
            )
            for path in self.directory.glob("0*/result.json")
        ]
        assert steps == [(True, True, True)] or (not finished and steps == [(False, False, True)] * 2)
        assert (self.directory / "000" / "hologram-2024.png").read_text() == "the user's"


class BalanceScenario(FileScenario):
    """`balance` into its own input directory changes the hologram and the traps together, or neither."""

    step_count = 18

    def prepare_job(self, lab):
        self.directory = lab.workspace.root / "traps"
        lab.spots(create_spot_array(lab, 2), self.directory, offline=True)
        self.old_files = self._read_files()

    def run_job(self, lab, job):
        lab.panel.balance([1, 1.2, 0.9, 1], self.directory, self.directory, offline=True, job=job)

    def verify_outcome(self, lab, finished):
        assert len(load_traps(self.directory).requested) == 4
        is_changed = {new != old for new, old in zip(self._read_files(), self.old_files, strict=True)}
        assert is_changed == {True} or (not finished and is_changed == {False})

    def _read_files(self):
        return [(self.directory / "000" / name).read_bytes() for name in ("hologram.png", "traps.zip", "result.json")]


class ExportScenario(Scenario):
    step_kind, faults = StepKind.PROGRESS, FileScenario.faults

    def prepare_job(self, lab):
        self.path = lab.workspace.root / "export.h5"
        self.path.write_text("old")

    def run_job(self, lab, job):
        lab.export("old", self.path, job)

    def verify_outcome(self, lab, finished):
        if finished:
            with h5py.File(self.path) as file:
                assert file["image"][:].max(axis=(1, 2)).min() > 10 and len(file["f"]) == 36
        else:
            assert self.path.read_text() == "old"


class LaserRampScenario(Scenario):
    """A ramp that fails leaves the laser off or below its set point, with the idle pattern displayed."""

    step_kind, step_count, faults = StepKind.LASER_COMMAND, 10, ("ctrl-c", "silent laser", "second program")

    def run_job(self, lab, job):
        lab.session.laser.off()
        lab.session.laser.on(WORKING_CURRENT_PERCENT)

    def verify_outcome(self, lab, finished):
        simulation = get_simulation(lab)
        assert lab.session.bench.is_idle and simulation.current_percent <= WORKING_CURRENT_PERCENT
        assert simulation.emitting >= finished
        # A laser that does not answer cannot be switched off yet, so it must remain registered for the retry at exit.
        assert lab.session.laser.enabled_by_this_process or not simulation.emitting


SCENARIOS = {
    "calibrate": CalibrateScenario,
    "whole panel": WholePanelScenario,
    "acquire": AcquireScenario,
    "train": TrainScenario,
    "feedback": FeedbackScenario,
    "spots": SpotFeedbackScenario,
    "scan": ScanScenario,
    "stack": ShorterStackScenario,
    "balance": BalanceScenario,
    "export": ExportScenario,
    "laser": LaserRampScenario,
}
CASES = [(job, fault) for job, scenario in SCENARIOS.items() for fault in scenario.faults]


def prepare_workspace(calibrated: Path, directory: Path) -> None:
    """Make `directory`/start, the workspace that every case begins with."""
    with Lab(shutil.copytree(calibrated, directory / "start")) as lab:
        lab.acquire("old", 12)
        np.save(lab.workspace.root / "targets.npy", measure_targets(lab, 2))


@cache
def _compute_fault_free_result(directory: Path, kind):
    root = directory / f"clean {kind.__name__} {os.getpid()}"  # a forked child may come here too
    with Lab(shutil.copytree(directory / "start", root)) as lab:
        kind().run_job(lab, Job())
        return kind().read_result(lab)
