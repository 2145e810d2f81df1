"""Step times on a CUDA GPU, for 1,000 traps at 1920×1200, with the grey levels in host memory. It needs no bench."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import count

import numpy as np
import torch

from holo_lab.core.records import Roi
from holo_lab.models.devices.slm_dynamics import SlmDynamics
from holo_lab.models.whole_panel.array_backend import ArrayBackend
from holo_lab.models.whole_panel.fit.initial_twin import create_nominal_twin
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.motion.mover import TrapMover
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.refinement import solve_traps
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.waves import SpotWaveBasis, WaveBasis
from holo_lab.models.whole_panel.twin import FieldOfViewModel

SHAPE, TRAP_COUNT = (1200, 1920), 1000


def print_time(name: str, compute: Callable[[], object], repeat_count: int = 50) -> None:
    """Print the median wall time of `compute`, which must end by copying its result to the host."""
    times_s = []
    for _ in range(repeat_count + 3):
        start_s = time.perf_counter()
        compute()
        times_s.append(time.perf_counter() - start_s)
    print(f"{name}: {np.median(times_s[3:]) * 1e3:.2f} ms", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("There is no CUDA GPU.")
    print(torch.cuda.get_device_name())
    field = FieldOfViewModel.create_ideal(np.zeros(2), np.zeros(2), SHAPE[0] * np.eye(2), Roi(-600, -600, 1200, 1200))
    panel = SlmForwardModel(create_nominal_twin(SHAPE, 8, field), ArrayBackend(torch, "cuda"))
    spots = Spots.square(32, 32, 3.5, (180, 100))[np.arange(TRAP_COUNT)]
    unsolved = TrapState.from_spots(spots, np.ones(TRAP_COUNT, bool), np.zeros(2))
    print_time("an even array", lambda: panel.encode_levels(solve_traps(panel, unsolved, 0, lambda: None)[2].steps), 5)
    traps, _, solution = solve_traps(panel, unsolved, 0, lambda: None)
    traps, frame = traps.with_amplitudes(solution.amplitudes), SpotWaveBasis(panel, spots, None).frame
    phases = panel.twin.compute_focus_coefficients(spots.xy)

    def render_levels() -> np.ndarray:
        wave_sum = WaveBasis(frame, phases, spots.charge).superpose_waves(traps.amplitudes)
        return panel.encode_levels(panel.render_steps(frame.lattice, wave_sum, frame.reference_phase))

    print_time("rendering, from the waves' polynomials and amplitudes", render_levels)
    mover, step_numbers = TrapMover(panel, SlmDynamics(0.001, 0.001), traps), count(1)
    step_xy = np.random.default_rng(0).uniform(-0.01, 0.01, (TRAP_COUNT, 2))

    def compute_step() -> np.ndarray:
        setpoint = replace(traps, requested=spots.shift_positions(next(step_numbers) * step_xy))
        return mover.step_to(setpoint, 0.001).levels

    print_time("a whole step, with depth control and the predicted dip", compute_step)


if __name__ == "__main__":
    main()
