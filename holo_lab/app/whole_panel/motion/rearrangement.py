"""The result of a rearrangement: its trajectory, and the figures by which a lab judges heating and loss."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from holo_lab.app.whole_panel.motion.playback import PlaybackResult
from holo_lab.app.whole_panel.motion.trajectory import Trajectory, TrajectoryStep
from holo_lab.models.whole_panel.motion.rearrangement import RearrangementPlan
from holo_lab.models.whole_panel.motion.spare_light import find_spare_light
from holo_lab.models.whole_panel.traps.ghosts import GhostTrap
from holo_lab.models.whole_panel.traps.state import TrapState

DEFAULT_REARRANGEMENT_RATE_HZ = 60.0
"""For an SLM whose driver does not report its refresh rate."""


@dataclass(frozen=True, kw_only=True, repr=False)
class RearrangementResult:
    """A rearrangement of m kept atoms. In distances and speeds, defocus counts as the distance of the same overlap.

    Attributes:
        steps: The number of holograms after the array's own.
        rate_hz: Holograms per second.
        predicted_dip: The largest relative loss of any atom's trap depth, while the liquid crystal switches too.
        predicted_rise: The largest relative gain, with the delays of any late steps.
        min_distance_px: The least distance between two kept atoms at any time. None for a single atom.
        peak_speed_px_s: The highest speed of any atom, in sensor pixels per second.
        peak_acceleration_px_s2: The highest acceleration, averaged over one step.
        um_per_px: The sample's scale, if bench.toml determines it.
        site_count: The number of target sites.
        atom_indices: Each kept atom's index in the array, (m,), from 0.
        site_indices: Its index in the target.
        trajectory: Its sensor (x, y) before the first step and after each one: (steps + 1, m, 2).
        trajectory_z: Its defocus in waves, (steps + 1, m).
        spare_light: The brightest peak besides the traps at the end, with its `strength` in trap depths.
        traps: The traps at the end: those of the kept atoms, then the spare light if there is any.
        playback: The timing on the panel. None if nothing was played.
        notes: Warnings for the user.
    """

    steps: int
    rate_hz: float
    predicted_dip: float
    predicted_rise: float
    min_distance_px: float | None
    peak_speed_px_s: float
    peak_acceleration_px_s2: float
    um_per_px: float | None
    site_count: int
    atom_indices: np.ndarray
    site_indices: np.ndarray
    trajectory: np.ndarray
    trajectory_z: np.ndarray
    spare_light: GhostTrap
    traps: TrapState
    playback: PlaybackResult | None
    notes: tuple[str, ...]

    @classmethod
    def from_trajectory(
        cls, trajectory: Trajectory, last_step: TrajectoryStep, playback: PlaybackResult | None = None
    ) -> "RearrangementResult":
        """Summarise `trajectory`, whose steps have been computed up to `last_step`, and its `playback` if any."""
        if playback and playback.late:
            trajectory.apply_delays(playback.late, playback.worst_late_s)
        plan, context, rate_hz = trajectory.plan, trajectory.context, trajectory.rate_hz
        assert isinstance(plan, RearrangementPlan)
        positions = trajectory.compute_positions()
        points = np.pad(positions * [1, 1, plan.paths.scale.px_per_wave], ((1, 1), (0, 0), (0, 0)), "edge")
        speed, acceleration = (np.linalg.norm(np.diff(points, n, 0), axis=2).max() * rate_hz**n for n in (1, 2))
        atom_count, site_count = len(plan.trap_indices), len(plan.request.target_spots)
        held_traps = last_step.traps.select_traps(np.arange(atom_count))
        spare_light = find_spare_light(context.panel, held_traps, context.decode_levels(last_step.levels))
        notes = [*trajectory.notes, *context.notes]
        if atom_count < site_count:
            notes.insert(0, f"There are {atom_count} atoms for {site_count} sites, so the innermost sites are filled.")
        if plan.request.dump_xy is None and spare_light.strength > 1:
            notes.append("The spare light could not be spread below a trap's depth. Give a dump where it is harmless.")
        return cls(
            steps=trajectory.step_count,
            rate_hz=rate_hz,
            predicted_dip=trajectory.predicted_dip,
            predicted_rise=trajectory.predicted_rise,
            min_distance_px=trajectory.min_distance_px,
            peak_speed_px_s=float(speed),
            peak_acceleration_px_s2=float(acceleration),
            um_per_px=context.um_per_px,
            site_count=site_count,
            atom_indices=plan.trap_indices,
            site_indices=plan.site_indices,
            trajectory=positions[..., :2].copy(),
            trajectory_z=positions[..., 2].copy(),
            spare_light=spare_light,
            traps=last_step.traps,
            playback=playback,
            notes=tuple(notes),
        )

    def __repr__(self) -> str:
        return f"<RearrangementResult: {self.summary()}>"

    @property
    def seconds(self) -> float:
        """The duration: `steps` periods, plus the delays of any late steps."""
        scheduled_s = self.steps / self.rate_hz
        return self.playback.seconds + 1 / self.rate_hz if self.playback and self.playback.late else scheduled_s

    def summary(self) -> str:
        """Return the figures and any warnings, as a few lines of text."""
        scale, unit, spare = self.um_per_px or 1.0, "µm" if self.um_per_px else "px", self.spare_light
        distance = "" if self.min_distance_px is None else f"  least distance {self.min_distance_px * scale:.3g} {unit}"
        lines = [
            f"{len(self.atom_indices)} atoms into {self.site_count} sites: {self.steps} steps at "
            f"{self.rate_hz:.4g} Hz, {self.seconds:.3g} s",
            f"predicted dip {self.predicted_dip:.1%}  rise {self.predicted_rise:.1%}{distance}",
            f"peak speed {self.peak_speed_px_s * scale:.3g} {unit}/s  "
            f"peak acceleration {self.peak_acceleration_px_s2 * scale:.3g} {unit}/s²",
            f"The spare light peaks at ({spare.x:.0f}, {spare.y:.0f}), with {spare.strength:.2g} times a trap's depth.",
        ]
        delays = [self.playback.describe_delays()] if self.playback and self.playback.late else []
        return "\n".join([*lines, *delays, *self.notes])

    def to_metrics_dict(self) -> dict[str, Any]:
        """Return the figures under their JSON keys."""
        names = "steps seconds rate_hz predicted_dip predicted_rise min_distance_px peak_speed_px_s"
        names += " peak_acceleration_px_s2 um_per_px site_count notes"
        return {name: getattr(self, name) for name in names.split()} | {
            "atom_indices": self.atom_indices.tolist(),
            "site_indices": self.site_indices.tolist(),
            "spare_light": asdict(self.spare_light),
            "late": self.playback.late if self.playback else (),
            "dropped_frames": self.playback.dropped_frames if self.playback else 0,
        }
