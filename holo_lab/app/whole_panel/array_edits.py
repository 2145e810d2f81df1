"""Adding, removing and reweighting traps, while the others keep their phases and their relative powers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral

import numpy as np
import scipy

from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.app.whole_panel.spot_assessment import (
    SpotAssessment,
    compute_measurement_key,
    discard_stale_errors,
    predict_power_errors,
)
from holo_lab.app.whole_panel.spot_result import SpotResult
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.ghost_cancellation import cancel_vacancy_ghosts
from holo_lab.models.whole_panel.traps.layout import compute_layout, compute_separation_coordinates, describe_spots
from holo_lab.models.whole_panel.traps.refinement import equalize_lobes
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.wgs import SpotSolution, SpotSolver

_DEPTH_TOLERANCE = 0.003
"""The relative change of the unedited traps' power below which the dump is not adjusted further."""
_MAX_DUMP_ITERATIONS = 6
_MAX_REMNANT = 0.05
"""A removed trap is reported if this fraction of its power remains."""
_MIN_DUMP_WEIGHT_RATIO = 0.05
"""The dump's smallest weight, over the mean of the others'."""


@dataclass(frozen=True, kw_only=True)
class ArrayEdit:
    """Changes to an array. Indices count from 0, in the order before the edit."""

    add: Spots | None = None
    remove: Sequence[int] = ()
    weights: Mapping[int, float] = field(default_factory=dict)
    dump_xy: Sequence[float] | None = None
    """The position of the spot that takes or gives the difference in light. It is appended if there is none."""


def edit_traps(context: WholePanelContext, traps: TrapState, edit: ArrayEdit, job: Job) -> SpotResult:
    """Apply `edit` to `traps`. The remaining traps keep their order, and new ones follow them."""
    original = traps = discard_stale_errors(context, traps)
    is_kept, weight = _parse_edit(traps.requested, edit)
    old_power = traps.expand_to_requested(
        SpotSolver.from_traps(context.panel, traps).render_solution(traps.amplitudes).power
    )
    is_unedited = ((weight == traps.requested.weight) & traps.is_reachable)[is_kept]
    old_weight, old_power = traps.requested.weight, old_power[is_kept]
    changed_weight = np.sum((np.sqrt(weight * is_kept) - np.sqrt(old_weight)) ** 2)
    traps = _set_weights(traps, weight)
    if edit.add:
        traps, changed_weight = _append_spots(context, traps, edit.add), changed_weight + edit.add.weight.sum()
    traps = traps.select_traps(np.pad(is_kept, (0, len(traps.requested) - len(is_kept)), constant_values=True))
    if not traps.is_reachable.any():
        raise InputError("The edit leaves no trap within the panel's reach. Keep or add at least one.")
    dump_index = None
    if edit.dump_xy is not None:
        traps, dump_index = _find_or_add_dump(context, traps, Spots.at(edit.dump_xy), old_weight.sum())
        is_unedited[dump_index : dump_index + 1] = False
    removed = original.requested[~is_kept & original.is_reachable]
    traps, held = _update_vacancies(context, traps, removed), np.flatnonzero(is_unedited)
    for _ in range(_MAX_DUMP_ITERATIONS):
        traps = cancel_vacancy_ghosts(context.panel, traps)
        solver = SpotSolver.from_traps(context.panel, traps, job.run_checkpoint)
        solved, solution = equalize_lobes(solver, traps)
        gain = solved.expand_to_requested(solution.power)[held].sum() / old_power[held].sum() if held.size else 1.0
        if dump_index is None or abs(gain - 1) < _DEPTH_TOLERANCE:
            break
        weight = solved.requested.weight.copy()
        min_weight = _MIN_DUMP_WEIGHT_RATIO * np.delete(weight, dump_index).mean()
        if gain < 1 and weight[dump_index] <= min_weight:
            break
        weight[dump_index] = max(weight[dump_index] + (gain - 1) * weight.sum(), min_weight)
        traps = _set_weights(solved, weight)
    # What feedback has measured still holds, except for the stray light of the changed waves.
    twin_error = predict_power_errors(context, solver, solution).measurable
    changed_fraction = min(changed_weight / old_weight.sum(), 1)
    measured_error = np.hypot(solved.measured_error, twin_error * np.sqrt(changed_fraction))
    solved = replace(solved, measured_error=measured_error, measurement_key=compute_measurement_key(context, solved))
    layout = compute_layout(context.panel, solved.requested, context.sensor_shape, context.blur_px)
    result = SpotAssessment(context, layout, solved, solver, solution).create_result(None)
    notes = _describe_remnants(context, original, is_kept, solved, solution)
    if abs(gain - 1) > 2 * _DEPTH_TOLERANCE:
        cause = "A dump would hold it" if dump_index is None else "The dump could not make up for it"
        notes = (f"The other traps' power has changed by {gain - 1:+.1%}. {cause}.", *notes)
    return replace(result, notes=(*notes, *result.notes))


def _update_vacancies(context: WholePanelContext, traps: TrapState, removed: Spots) -> TrapState:
    """Return `traps` with the `removed` spots as further vacancies, and without those that a trap now covers."""
    vacancies = traps.vacancies.append_spots(removed) if traps.vacancies else removed
    amplitudes = np.pad(traps.vacancy_amplitudes, (0, len(removed)))
    psf, is_vacant = context.panel.psf, np.zeros(0, bool)
    if len(vacancies):
        trap_points, points = (compute_separation_coordinates(psf, s) for s in (traps.requested, vacancies))
        is_vacant = scipy.spatial.KDTree(trap_points).query(points)[0] > psf.radius_px
        is_vacant &= ~context.panel.is_on_zero_order(vacancies.xy)
    if not is_vacant.any():
        return traps.scale_vacancies(0)
    vacancies = replace(vacancies, weight=np.full(len(vacancies), traps.requested.weight.mean()))
    return replace(traps, vacancies=vacancies[is_vacant], vacancy_amplitudes=amplitudes[is_vacant])


def _describe_remnants(
    context: WholePanelContext, original: TrapState, is_kept: np.ndarray, edited: TrapState, solution: SpotSolution
) -> tuple[str, ...]:
    """Return a note if light remains on removed traps of `original`, because it could not be cancelled."""
    is_vacant = ~is_kept & original.is_reachable
    is_vacant &= scipy.spatial.KDTree(edited.requested.xy).query(original.requested.xy)[0] > context.panel.psf.radius_px
    if not is_vacant.any():
        return ()
    panel, solver = context.panel, SpotSolver.from_traps(context.panel, original)
    before = solver.render_solution(original.amplitudes).power
    after = solver.compute_power(panel.compute_field(solution.steps, solver.reference_phase, panel.lobe_weight))
    remnant = np.where(is_vacant, original.expand_to_requested(after / before), 0)
    if remnant.max() < _MAX_REMNANT:
        return ()
    positions = describe_spots(original.requested, remnant >= _MAX_REMNANT)
    return (f"Ghosts leave up to {remnant.max():.0%} of a removed trap's power at the former {positions}.",)


def _parse_edit(spots: Spots, edit: ArrayEdit) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each of `spots` is kept, and its new weight."""
    for index in (*edit.remove, *edit.weights):
        if isinstance(index, bool) or not isinstance(index, Integral) or not 0 <= index < len(spots):
            raise InputError(f"There is no trap with index {index}. The array has 0 to {len(spots) - 1}.")
    is_kept, weight = np.ones(len(spots), bool), spots.weight.copy()
    is_kept[list(edit.remove)] = False
    weight[list(edit.weights)] = list(edit.weights.values())
    return is_kept, Spots.at(spots.xy, weight=weight).weight


def _set_weights(traps: TrapState, weight: np.ndarray) -> TrapState:
    amplitudes = traps.amplitudes * np.sqrt(weight / traps.requested.weight)[traps.is_reachable]
    return replace(traps.with_amplitudes(amplitudes), requested=replace(traps.requested, weight=weight))


def _append_spots(context: WholePanelContext, traps: TrapState, spots: Spots) -> TrapState:
    """Append `spots`, in phase with the stray light that is at their positions already."""
    is_reachable = compute_layout(context.panel, spots, context.sensor_shape).is_reachable
    combined = traps.append_traps(TrapState.from_spots(spots, is_reachable, traps.offset_xy.mean(axis=0)))
    solver, old_count = SpotSolver.from_traps(context.panel, combined), len(traps.amplitudes)
    nominal = np.sqrt(combined.target_power / solver.envelope)
    scale = np.mean(np.abs(traps.amplitudes) / nominal[:old_count])
    phase = np.angle(solver.estimate_spot_fields(combined.amplitudes))
    return combined.with_amplitudes(np.append(traps.amplitudes, (scale * nominal * np.exp(1j * phase))[old_count:]))


def _find_or_add_dump(
    context: WholePanelContext, traps: TrapState, dump: Spots, total_weight: float
) -> tuple[TrapState, int]:
    """Return `traps` with a spot at the position of `dump`, and its index."""
    if len(dump) != 1:
        raise InputError(f"The dump has {len(dump)} positions. Give one pair (x, y).")
    if problems := compute_layout(context.panel, dump, None).problems:
        raise InputError(f"The dump needs another position. {problems[0]}")
    distance_px, weight = np.hypot(*(traps.requested.xy - dump.xy).T), traps.requested.weight
    if distance_px.min() < context.panel.psf.radius_px:
        return traps, int(distance_px.argmin())
    dump_weight = max(total_weight - weight.sum(), _MIN_DUMP_WEIGHT_RATIO * weight.mean())
    return _append_spots(context, traps, Spots.at(dump.xy, weight=dump_weight)), len(weight)
