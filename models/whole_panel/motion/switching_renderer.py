"""All per-pixel work of a motion: from the sum of the waves to grey levels, and to the light while pixels switch."""

from dataclasses import replace

import numpy as np

from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.rendering import fixed_point
from holo_lab.models.whole_panel.rendering.switching import (
    NodeHologram,
    SwitchingInterval,
    SwitchingModel,
    SwitchingResult,
)
from holo_lab.models.whole_panel.traps.wave_frame import WaveFrame

_PASS_COUNT = 6


class SwitchingRenderer:
    """Renders and simulates holograms in `frame`. `offset_steps`, added to each, cancels the sample's aberration."""

    def __init__(self, frame: WaveFrame, offset_steps: ArrayOrTensor | None = None) -> None:
        self.frame, self._panel, self._grid = frame, frame.panel, frame.panel.get_cell_grid(frame.lattice)
        reference = self._panel.compute_fixed_point_reference(frame.reference_coefficients)
        if offset_steps is not None:
            reference += offset_steps * fixed_point.UNITS_PER_STEP
        twin = self._panel.twin
        self._model = SwitchingModel(
            cell_shape=self._grid.cell_shape,
            reference=reference,
            amplitude=self._grid.centre_weight,
            crosstalk=twin.crosstalk,
            max_phase=min(int(twin.phase_rad[-1] / (16 * np.pi) * fixed_point.CYCLE), fixed_point.MAX_CRYSTAL_PHASE),
        )

    def create_hologram(self, wave_sum: ArrayOrTensor) -> NodeHologram:
        """Return the hologram of `wave_sum`, a complex field on the frame's lattice."""
        return NodeHologram(self._grid.interpolate_to_nodes(wave_sum), self._model.reference)

    def convert_levels(self, levels: np.ndarray) -> NodeHologram:
        """Return the hologram that has these grey `levels`."""
        uniform = self._panel.backend.to_device(np.ones(self.frame.lattice.shape, complex))
        phase = self._panel.decode_levels(levels) * fixed_point.UNITS_PER_STEP + fixed_point.UNITS_PER_STEP // 2
        return NodeHologram(self._grid.interpolate_to_nodes(uniform), phase)

    def render_hologram(
        self, hologram: NodeHologram, interval: SwitchingInterval | None = None, needs_levels: bool = False
    ) -> SwitchingResult:
        """Display `hologram` for `interval`, or with None until it has settled."""
        kernels = self._panel.backend.get_kernels(self._model.reference, _PASS_COUNT)
        level_table = self._panel.level_table if needs_levels else None
        result = kernels.render_switching(self._model, hologram, interval, level_table)
        return result if result.levels is None else result._replace(levels=self._panel.subtract_flatness(result.levels))

    def compute_lattice_field(self, result: SwitchingResult) -> ArrayOrTensor:
        """Return the outgoing field of `result` under the panel's `centre_weight`, on the frame's lattice."""
        return self._grid.filter_cell_sums(result.sums)

    def compute_lobe_field(self, hologram: NodeHologram) -> ArrayOrTensor:
        """Return the settled field of `hologram` under the panel's `lobe_weight`, on the frame's lattice."""
        model = replace(self._model, amplitude=self._grid.sample_cells(self._panel.lobe_weight))
        kernels = self._panel.backend.get_kernels(model.reference)
        return self.compute_lattice_field(kernels.render_switching(model, hologram, None, None))
