"""Moving traps at once with free phases, which releases their contents."""

from dataclasses import replace

import numpy as np

from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.motion.moving_waves import MovingWaves
from holo_lab.models.whole_panel.motion.switching_renderer import SwitchingRenderer
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.wave_frame import WaveFrame
from holo_lab.models.whole_panel.traps.waves import add_tilt
from holo_lab.models.whole_panel.traps.wgs import SpotSolver

_ITERATION_COUNT = 12


class TrapJumper:
    """Computes jumps, in one frame for as long as they fit it. `offset_steps` is as in `SwitchingRenderer`."""

    def __init__(self, panel: SlmForwardModel, offset_steps: ArrayOrTensor | None) -> None:
        self._panel, self._offset_steps = panel, offset_steps
        self._renderer: SwitchingRenderer | None = None

    def jump_to(self, traps: TrapState, spots: Spots) -> tuple[TrapState, np.ndarray]:
        """Return `traps` at `spots`, and their grey levels."""
        panel, moved = self._panel, replace(traps, requested=spots).scale_vacancies(0)
        solver = SpotSolver.from_traps(panel, moved)
        initial = traps.amplitudes * np.sqrt(moved.target_power / traps.target_power)
        moved = moved.with_amplitudes(solver.run_iterations(initial, _ITERATION_COUNT, moved.target_power))
        phases = add_tilt(
            panel.twin, panel.twin.compute_focus_coefficients(solver.spots.xy, solver.spots.z), moved.tilt_xy
        )
        renderer, charges = self._renderer, solver.spots.charge
        if not (
            renderer
            and renderer.frame.charges == np.unique(charges).tolist()
            and (waves := MovingWaves(renderer.frame, phases, charges)).fits_frame
        ):
            self._renderer = renderer = SwitchingRenderer(WaveFrame(panel, phases, charges), self._offset_steps)
            waves = MovingWaves(renderer.frame, phases, charges)
        hologram = renderer.create_hologram(waves.superpose_waves(moved.amplitudes))
        levels = renderer.render_hologram(hologram, needs_levels=True).levels
        assert levels is not None
        return moved, levels
