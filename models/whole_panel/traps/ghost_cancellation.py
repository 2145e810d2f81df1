"""Solving for the waves that cancel the ghosts on an array's vacancies."""

from dataclasses import replace

import numpy as np

from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.wgs import SpotSolver

_MAX_ITERATION_COUNT = 40
_TOLERANCE = 5e-4
"""The brightest ghost's power, in traps, plus the variance of the traps' powers."""
_CANCELLATION_GAIN, _MOMENTUM = 0.6, 0.55
"""A phase-only hologram transmits a weak wave between 0.2 and 4 times as well as it does a trap's."""
_WEIGHT_GAIN = 0.4
_MAX_AMPLITUDE_RATIO = 1.5
"""The bound on a cancelling wave, over the traps' rms amplitude. Beyond it, the traps would lose too much light."""


def cancel_vacancy_ghosts(panel: SlmForwardModel, traps: TrapState) -> TrapState:
    """Return `traps` with `vacancy_amplitudes` that darken their vacancies, and reweighted at fixed phases."""
    if not (vacancies := traps.compensated_vacancies):
        return traps
    count, tilt_xy = len(traps.amplitudes), np.pad(traps.tilt_xy, ((0, len(vacancies)), (0, 0)))
    solver = SpotSolver(panel, traps.compensated_spots.append_spots(vacancies), tilt_xy=tilt_xy)
    amplitudes = np.append(traps.amplitudes / np.linalg.norm(traps.amplitudes), traps.vacancy_amplitudes)
    held, cancelling, max_amplitude = amplitudes[:count], amplitudes[count:], _MAX_AMPLITUDE_RATIO / count**0.5
    waves, velocity, best, best_remnant = solver.waves, np.zeros_like(cancelling), amplitudes.copy(), np.inf
    for _ in range(_MAX_ITERATION_COUNT):
        fields = waves.compute_overlaps(panel.estimate_field(waves.lattice, waves.superpose_waves(amplitudes)))
        fields /= np.linalg.norm(fields[:count])
        error = np.log(traps.target_power / (np.abs(fields[:count]) ** 2 * solver.envelope[:count])) / 2
        remnant = count * np.abs(fields[count:]).max() ** 2 + 4 * error.var()
        if remnant < best_remnant:
            best, best_remnant = amplitudes.copy(), remnant
        if remnant < _TOLERANCE:
            break
        held *= np.exp(_WEIGHT_GAIN * np.clip(error - error.mean(), -1, 1))
        held /= np.linalg.norm(held)
        velocity = _MOMENTUM * velocity - _CANCELLATION_GAIN * fields[count:]
        cancelling += velocity
        cancelling *= max_amplitude / np.maximum(np.abs(cancelling), max_amplitude)
    return replace(traps.with_amplitudes(best[:count]), vacancy_amplitudes=best[count:].astype(np.complex64))
