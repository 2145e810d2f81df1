"""The fault campaign: inject one fault at a random step of one job, and check the invariants afterwards.

tests/test_fault_injection.py runs a few; `python -m benchmarks.faults` runs many. It needs POSIX.
"""

import os
import resource
import shutil
import signal
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np

from holo_lab import HoloLabError, Job, Lab
from holo_lab.core.errors import DeviceError
from holo_lab.core.logs import LOG_FILE
from holo_lab.drivers.bench import Bench
from holo_lab.drivers.simulated.devices import SimulatedCamera, SimulatedLaser
from holo_lab.drivers.simulated.sample_arm import SimulatedSampleArm
from holo_lab.drivers.simulated.state import WORKING_CURRENT_PERCENT
from tests.support.benches import get_simulation
from tests.support.fault_scenarios import FAULTS, SCENARIOS, StepKind

_STEP_FUNCTIONS = {
    StepKind.FRAME: [(SimulatedCamera, "grab"), (SimulatedSampleArm, "grab")],
    StepKind.PROGRESS: [(Job, "publish_progress")],
    StepKind.FILE_OPERATION: [(os, "fsync"), (Path, "replace"), (Path, "write_bytes")],
    StepKind.LASER_COMMAND: [(SimulatedLaser, "set_current")],
}


@dataclass
class _FaultInjector:
    """Injects the fault after `countdown` steps of the job."""

    lab: Lab
    fault: str
    countdown: int
    cleanup: ExitStack
    last_frame: np.ndarray | None = None
    second_program_error: str | None = None

    def advance_step(self, camera=None) -> bool:
        self.countdown -= 1
        if self.countdown == 0:
            self._inject_fault(camera)
        return self.countdown == 0

    def wrap_grab(self, grab):
        def grab_with_fault(camera):
            is_fault_step = self.advance_step(camera)
            if (is_fault_step and self.fault == "camera times out") or (
                self.countdown <= 0 and self.fault == "camera vanishes"
            ):
                raise TimeoutError("no frame came")
            if self.fault == "shift, then camera error" and self.countdown == -2:
                raise TimeoutError("no frame came")
            frame, last = grab(camera), self.last_frame
            repeat = is_fault_step and self.fault == "camera repeats" and last is not None and last.shape == frame.shape
            self.last_frame = last if repeat else frame
            return self.last_frame

        return grab_with_fault

    def wrap_function(self, function):
        def call_with_fault(*args, **kwargs):
            self.advance_step()
            return function(*args, **kwargs)

        return call_with_fault

    def _inject_fault(self, camera) -> None:
        match self.fault:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "ctrl-c":
                raise KeyboardInterrupt
            case "full disk":
                limits = resource.getrlimit(resource.RLIMIT_FSIZE)
                self.cleanup.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
                resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
            case "second program":
                with Lab(self.lab.workspace.root) as second:
                    try:
                        second.acquire("second", 1)
                    except DeviceError as error:
                        self.second_program_error = str(error)
            case "workspace copied":
                shutil.copytree(self.lab.workspace.root, self.lab.workspace.root.with_name("copy"))
            case "screen unplugged":
                error = DeviceError("The SLM's screen has gone.")
                self.cleanup.enter_context(patch.object(Bench, "check_panel", side_effect=error))
            case "silent laser":
                for method in ("status", "set_current", "set_emission"):
                    self.cleanup.enter_context(patch.object(SimulatedLaser, method, side_effect=TimeoutError))
            case "jump" | "shift, then camera error" if isinstance(camera, SimulatedSampleArm):
                camera._incident *= np.exp(2j * np.pi * 8 / 1.5 * np.arange(camera.shape[1]) / camera.shape[1])
            case "jump":
                camera.simulation.pointing_offset_xy = np.array([4.8, -6.4])
            case "shift, then camera error":
                camera.simulation.pointing_offset_xy = np.array([3.0, -4.0])
            case "blocked" | "saturated":
                factor = 8.0 if self.fault == "saturated" else 0.0
                if isinstance(camera, SimulatedSampleArm):
                    camera._incident *= factor**0.5
                else:
                    self.cleanup.enter_context(patch.object(camera.simulation, "transmission", factor))


@contextmanager
def _install_injector(lab: Lab, fault: str, countdown: int, step_kind: StepKind):
    with ExitStack() as cleanup:
        injector = _FaultInjector(lab, fault, countdown, cleanup)
        for owner, name in _STEP_FUNCTIONS[step_kind]:
            wrap = injector.wrap_grab if step_kind is StepKind.FRAME else injector.wrap_function
            cleanup.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
        yield injector


def _run_with_fault(lab: Lab, scenario, fault: str, countdown: int) -> bool:
    """Return whether the job reported success."""
    with _install_injector(lab, fault, countdown, scenario.step_kind) as injector:
        try:
            scenario.run_job(lab, Job())
        except KeyboardInterrupt:
            return False
        except HoloLabError as error:
            assert any(word in str(error) for word in FAULTS[fault]), f"The cause is not named in: {error}"
            return False
        was_injected, injector.countdown, injector.fault = injector.countdown <= 0, -1, None
        if fault != "saturated":  # a completed job is valid for the power that it measured
            injector.cleanup.close()
        scenario.verify_outcome(lab, True)
    if fault == "second program" and was_injected and scenario.locks_bench:
        assert "in use" in injector.second_program_error
    return True


def _run_until_killed(root: Path, scenario, countdown: int) -> None:
    if not (child := os.fork()):
        try:
            _run_with_fault(Lab(root), scenario, "kill", countdown)
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def _resume_job(lab: Lab, scenario) -> None:
    scenario.verify_outcome(lab, False)
    lab.idle()
    scenario.run_job(lab, Job())
    scenario.verify_outcome(lab, True)


def run_case(directory: Path, job: str, fault: str, seed: int) -> None:
    """Raises `AssertionError` if an invariant is violated."""
    root, scenario = directory / "case", SCENARIOS[job](fault)
    countdown = int(np.random.default_rng(seed).integers(scenario.step_count)) + 1
    for path in (root, directory / "copy"):
        shutil.rmtree(path, ignore_errors=True)
    shutil.copytree(directory / "start", root)
    # The log, and the diagnostic record of the last calibration attempt, are meant to change.
    paths = [path for path in root.rglob("*") if not {LOG_FILE, "last-calibration"} & set(path.parts)]
    before = {path: path.read_bytes() for path in paths if path.is_file()}
    with Lab(root) as lab:
        scenario.prepare_job(lab)
        if fault == "kill":
            _run_until_killed(root, scenario, countdown)
        finished = fault != "kill" and _run_with_fault(lab, scenario, fault, countdown)
        simulation = get_simulation(lab)
        if fault == "silent laser":  # the current cannot be restored, so it stays low
            assert simulation.current_percent <= WORKING_CURRENT_PERCENT
            simulation.current_percent = WORKING_CURRENT_PERCENT
        if scenario.step_kind is not StepKind.LASER_COMMAND:
            assert (simulation.emitting, simulation.current_percent) == (True, WORKING_CURRENT_PERCENT)
        if not finished:
            _resume_job(lab, scenario)
    if (directory / "copy").exists():
        with Lab(directory / "copy") as lab:
            _resume_job(lab, scenario)
    assert all(path.read_bytes() == content for path, content in before.items())
