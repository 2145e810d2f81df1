"""Where the light of released traps goes. It is one more wave, whose constant modulus steadies the hologram."""

import numpy as np
from numpy.typing import ArrayLike

from holo_lab.core.errors import InputError
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.lattice import LatticeAxis
from holo_lab.models.whole_panel.motion.paths import TrapPaths
from holo_lab.models.whole_panel.spots import MAX_CHARGE, Spots
from holo_lab.models.whole_panel.traps.ghosts import GhostTrap, find_brightest_ghost
from holo_lab.models.whole_panel.traps.layout import compute_layout
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.wgs import SpotSolution, SpotSolver
from holo_lab.models.whole_panel.twin import NYQUIST_CYCLES

MIN_DUMP_DISTANCE_WAISTS = 5.0
_CHARGE_PER_ROOT_TRAP = 2.0
"""A vortex of charge l has a peak of about 1/l² of a spot's, so this keeps it at a third of a trap's."""
_RING_CLEARANCE_WAISTS_PER_CHARGE = 1.5
"""Three radii of the vortex's ring, beyond which its light is below 1% of a trap's."""
_DIRECTIONS_XY = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])


def create_dump(panel: SlmForwardModel, paths: TrapPaths, dump_xy: ArrayLike) -> Spots:
    """Return a focused spot at `dump_xy`. Raises `InputError` if that is out of reach or near any of `paths`."""
    dump = Spots.at(dump_xy)
    if len(dump) != 1:
        raise InputError(f"dump_xy has {len(dump)} positions. Give one pair (x, y).")
    (x, y), limit_px = dump.xy[0], MIN_DUMP_DISTANCE_WAISTS * paths.scale.waist_px
    if np.abs(panel.twin.field.sensor_xy_to_frequency(dump.xy)).max() >= NYQUIST_CYCLES:
        raise InputError(f"The dump at ({x:g}, {y:g}) is beyond the panel's reach. Move it towards the zero order.")
    distance_px = min(np.hypot(*(paths.get_spots(f).xy - dump.xy).T).min() for f in np.linspace(0, 1, 17))
    if distance_px < limit_px:
        raise InputError(
            f"The dump at ({x:g}, {y:g}) is {distance_px:.1f} px from an atom's path, and would capture the atom. "
            f"Keep it at least {limit_px:.0f} px away."
        )
    return dump


def create_spread_dump(panel: SlmForwardModel, paths: TrapPaths, spare_trap_count: float) -> Spots:
    """Return a vortex beside `paths` that spreads the power of `spare_trap_count` traps, with no focus anywhere."""
    charge = int(min(np.ceil(_CHARGE_PER_ROOT_TRAP * np.sqrt(spare_trap_count)) + 1, MAX_CHARGE))
    xy, field = np.vstack([paths.start.xy, paths.end.xy]), panel.twin.field
    centre_xy, half_size_xy = (xy.max(axis=0) + xy.min(axis=0)) / 2, np.ptp(xy, axis=0) / 2
    clearance_px = (MIN_DUMP_DISTANCE_WAISTS + _RING_CLEARANCE_WAISTS_PER_CHARGE * charge) * paths.scale.waist_px
    for fraction in (1.0, 0.7, 0.5):
        candidates_xy = centre_xy + _DIRECTIONS_XY * (half_size_xy + fraction * clearance_px)
        cycles = field.sensor_xy_to_frequency(candidates_xy)
        if (is_reachable := np.abs(cycles).max(axis=1) < 0.9 * NYQUIST_CYCLES).any():
            # At the array's own distance from the zero order, the vortex's harmonics miss the array.
            mismatch = np.abs(np.hypot(*cycles.T) - np.hypot(*field.sensor_xy_to_frequency(centre_xy)))
            return Spots.at(candidates_xy[np.where(is_reachable, mismatch, np.inf).argmin()], charge=charge)
    raise InputError("The array leaves no room within the panel's reach to spread the spare light. Give a dump.")


def find_spare_light(panel: SlmForwardModel, traps: TrapState, steps: ArrayOrTensor) -> GhostTrap:
    """Return the brightest peak of the hologram `steps` besides `traps`, with its intensity over their mean depth."""
    solver = SpotSolver.from_traps(panel, traps)
    depths = solver.compute_power(panel.compute_field(steps, solver.reference_phase, panel.centre_weight))
    radius_px = compute_layout(panel, solver.spots, None).radius_px
    ghost = find_brightest_ghost(solver, SpotSolution(traps.amplitudes, steps, depths), radius_px)
    ghost_xy = np.array([ghost.x, ghost.y])
    x, y = (ghost_xy + traps.offset_xy.mean(axis=0)).tolist()
    return GhostTrap(x=x, y=y, strength=_compute_peak_depth(panel, steps, ghost_xy) / float(depths.mean()))


def _compute_peak_depth(panel: SlmForwardModel, steps: ArrayOrTensor, sensor_xy: np.ndarray) -> float:
    """Return the highest intensity within a lobe of `sensor_xy`. For a ring, it is well below the lobe's power."""
    twin = panel.twin
    phases, envelope = twin.compute_focus_and_envelope(sensor_xy, 0.0)
    parts = panel.compute_field(steps, panel.compute_reference_phase(phases), panel.centre_weight)
    real, imaginary = map(panel.backend.to_numpy, parts)
    cycles = np.linspace(-1, 1, 21) * panel.psf.radius_px / twin.mean_px_per_cycle
    along_y, along_x = (LatticeAxis(size, 1).build_fourier_matrix(cycles) for size in twin.shape)
    return float(np.abs(along_y @ (real + 1j * imaginary) @ along_x.T).max() ** 2 * envelope)
