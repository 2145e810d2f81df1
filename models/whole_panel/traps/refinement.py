"""Solving for traps: phase search, position refinement and power equalisation."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.traps.layout import compute_lobe_radius_px, find_merged_spots
from holo_lab.models.whole_panel.traps.plane_interference import (
    fit_lobe_shapes,
    has_unequal_centres,
    predict_centre_spread,
)
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.wgs import UNIFORMITY_TOLERANCE, SpotSolution, SpotSolver

_POSITION_TOLERANCE_LOBES, _POSITION_TOLERANCE_PX = 0.02, 0.12
_MAX_TILT_LOBES = 0.3
"""A spot that needs more tilt is not resolved from its neighbours."""
_OVER_RELAXATION = 1.4
"""A phase-only hologram transmits only part of a change to one wave."""
_MAX_LOBE_ROUND_COUNT = 4
_COARSE_TOLERANCE = 0.1
_MAX_LOG_LOBE_RATIO = 0.4
"""A spot is dimmed by no more than this to make up for stray light in its lobe, which traps nothing."""


def solve_traps(
    panel: SlmForwardModel, traps: TrapState, seed: int, check_cancelled: Callable[[], None]
) -> tuple[TrapState, SpotSolver, SpotSolution]:
    """Choose the phases of new `traps`, from random starts drawn with `seed`, and apply `refine_traps`.

    The phases of traps in several planes are also fitted for equal centre intensities.
    """
    amplitudes = SpotSolver.from_traps(panel, traps, check_cancelled).search_phases(seed)
    refined = refine_traps(panel, traps.with_amplitudes(amplitudes), check_cancelled)
    if (fitted := fit_lobe_shapes(*refined, check_cancelled)) is None:
        return refined
    traps = replace(traps, amplitudes=fitted.amplitudes, tilt_xy=fitted.tilt_xy)
    solver = SpotSolver.from_traps(panel, traps, check_cancelled)
    return min(refined, _equalize_traps(solver, traps), key=_predict_centre_spread)


def refine_traps(
    panel: SlmForwardModel, traps: TrapState, check_cancelled: Callable[[], None]
) -> tuple[TrapState, SpotSolver, SpotSolution]:
    """Correct the positions and equalise the powers of `traps` at fixed phases.

    Returns the state with its new tilts and amplitudes, its solver, and the solution. Positions are not corrected
    for very large arrays, where that would double the time.
    """
    solver, twin = SpotSolver.from_traps(panel, traps, check_cancelled), panel.twin
    initial = solver, traps
    for _ in range(int(np.clip(solver.iteration_budget / 8, 0, 4))):
        offsets_xy = solver.compute_centroid_offsets(traps.amplitudes)
        tolerance_px = min(_POSITION_TOLERANCE_LOBES * panel.psf.lobe_px, _POSITION_TOLERANCE_PX)
        if np.abs(offsets_xy @ twin.field.px_per_cycle.T).max() < tolerance_px:
            break
        traps = cancel_centroid_offsets(panel, traps, offsets_xy)
        solver = SpotSolver.from_traps(panel, traps, check_cancelled)
        amplitudes = solver.run_iterations(traps.amplitudes, 2, traps.target_power, max_phase_change_rad=0)
        traps = traps.with_amplitudes(amplitudes)
    refined = _equalize_traps(solver, traps)
    if solver is initial[0] or not has_unequal_centres(*refined[1:]):
        return refined
    # The first-order centroids omit the other planes' light, and their correction can undo `fit_lobe_shapes`.
    return min(refined, _equalize_traps(*initial), key=_predict_centre_spread)


def _equalize_traps(solver: SpotSolver, traps: TrapState) -> tuple[TrapState, SpotSolver, SpotSolution]:
    traps, solution = equalize_lobes(solver, traps)
    return traps, solver, solution


def _predict_centre_spread(candidate: tuple[TrapState, SpotSolver, SpotSolution]) -> float:
    return predict_centre_spread(*candidate[1:])


def cancel_centroid_offsets(panel: SlmForwardModel, traps: TrapState, offsets_xy: np.ndarray) -> TrapState:
    """Return `traps` with tilts that cancel the centroids' `offsets_xy` (n, 2), in cycles per pixel."""
    max_tilt = _MAX_TILT_LOBES * panel.psf.lobe_px / panel.twin.mean_px_per_cycle
    return replace(traps, tilt_xy=np.clip(traps.tilt_xy - _OVER_RELAXATION * offsets_xy, -max_tilt, max_tilt))


def compute_power_tolerance(solver: SpotSolver) -> float:
    """Return the attainable rms error of the powers. Each pixel that wraps adds noise to every spot."""
    return max(UNIFORMITY_TOLERANCE, 0.2 * (len(solver.spots) / solver.panel.twin.beam.size) ** 0.5)


def equalize_lobes(
    solver: SpotSolver, traps: TrapState, tolerance: float | None = None
) -> tuple[TrapState, SpotSolution]:
    """Equalise the powers of whole main lobes, by alternately predicting and compensating their `log_lobe_ratio`.

    `tolerance` is the rms error to reach, by default that of `compute_power_tolerance`.
    """
    tolerance = tolerance or compute_power_tolerance(solver)
    is_separate = ~find_merged_spots(solver.panel.psf, solver.spots) & ~solver.panel.is_on_zero_order(solver.spots.xy)
    # While the ratios still change by much, equalising precisely is wasted.
    is_close = compute_lobe_radius_px(solver.panel.psf, solver.spots) < solver.panel.psf.radius_px
    is_unequal = np.ptp(np.log10(solver.spots.weight)) > 1.5
    round_tolerance = _COARSE_TOLERANCE if (is_close or is_unequal) and not traps.log_lobe_ratio.any() else tolerance
    for round_index in range(_MAX_LOBE_ROUND_COUNT):
        solution = solver.equalize_powers(traps.amplitudes, traps.target_power, round_tolerance)
        lobes = solver.predict_lobes(solution)
        log_ratio = np.clip(np.log(lobes.power / solution.power), -1, _MAX_LOG_LOBE_RATIO)
        change = log_ratio * is_separate - traps.log_lobe_ratio
        traps = replace(
            traps.with_amplitudes(solution.amplitudes),
            log_power_bias=traps.log_power_bias + change,
            log_lobe_ratio=traps.log_lobe_ratio + change,
            is_equalized=True,
        )
        if change.std() < 1.5 * tolerance and round_tolerance < 1.5 * tolerance:
            break
        is_last = round_index == _MAX_LOBE_ROUND_COUNT - 2
        round_tolerance = tolerance if is_last else max(tolerance, change.std() / 8)
    return traps, replace(solution, lobes=lobes)
