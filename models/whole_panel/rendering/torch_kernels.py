"""The kernels for torch tensors. On CUDA only the grey levels leave the device, through pinned memory."""

import numpy as np
import torch

from holo_lab.models.whole_panel.rendering import fixed_point, formulas
from holo_lab.models.whole_panel.rendering.kernels import PixelKernels, compute_crosstalk_weights, smooth_padded_phase
from holo_lab.models.whole_panel.rendering.switching import (
    NodeHologram,
    SwitchingInterval,
    SwitchingModel,
    SwitchingResult,
)

_RAD_PER_UNIT = 2 * np.pi / fixed_point.CYCLE


class TorchKernels(PixelKernels):
    """`PixelKernels` on the device of their arguments. The base class documents the arguments."""

    def compute_steps(self, real: torch.Tensor, imaginary: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        """Return the wrapped phase steps."""
        unwrapped = torch.atan2(imaginary, real).add_(reference).mul_(float(formulas.STEPS_PER_RAD))
        return unwrapped.floor_().int().bitwise_and_(int(formulas.STEP_MASK)).short()

    def look_up_levels(self, table: torch.Tensor, steps: torch.Tensor) -> np.ndarray:
        """Return the grey levels. A 16-bit `table` is int16, because torch cannot index uint16."""
        levels = _look_up_values(table, steps)
        if levels.is_cuda:  # torch's host allocator reuses a pinned buffer once the returned array is released
            levels = torch.empty(levels.shape, dtype=levels.dtype, pin_memory=True).copy_(levels)
        return levels.numpy().view(f"u{table.itemsize}")

    def compute_field(
        self,
        steps: torch.Tensor,
        phase_table: torch.Tensor,
        crosstalk_weights: np.ndarray,
        reference: torch.Tensor,
        amplitude: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the real and imaginary parts of the field."""
        phase = _apply_crosstalk(_look_up_values(phase_table, steps), crosstalk_weights).sub_(reference)
        return phase.cos().mul_(amplitude), phase.sin_().mul_(amplitude)

    def set_modulus(self, real: torch.Tensor, imaginary: torch.Tensor, amplitude: torch.Tensor) -> None:
        """Scale the field in place."""
        factor = amplitude / torch.hypot(real, imaginary).add_(1e-15)
        real *= factor
        imaginary *= factor

    def render_switching(
        self,
        model: SwitchingModel,
        hologram: NodeHologram,
        interval: SwitchingInterval | None,
        level_table: torch.Tensor | None,
    ) -> SwitchingResult:
        """Return the outgoing field, the liquid crystal's phase, as float32 radians, and the grey levels."""
        (height, width), (row_count, column_count) = model.cell_shape, model.reference.shape
        covered_shape = height * model.amplitude.shape[0], width * model.amplitude.shape[1]
        parts = torch.nn.functional.interpolate(
            hologram.nodes.transpose(0, 1)[None], [n + 1 for n in covered_shape], mode="bilinear", align_corners=True
        )
        real, imaginary = parts[0, :, :row_count, :column_count]
        units = torch.atan2(imaginary, real).div_(_RAD_PER_UNIT).int().add_(hologram.offset) & (fixed_point.CYCLE - 1)
        levels = None if level_table is None else self.look_up_levels(level_table, units // fixed_point.UNITS_PER_STEP)
        max_rad = 4 * model.max_phase * _RAD_PER_UNIT
        phase = end_phase = target = (units * _RAD_PER_UNIT - np.pi).clamp_(-max_rad, max_rad)
        if interval:
            residual = interval.crystal_phase - target
            excess = residual.clamp(min=0)
            phase, end_phase = (
                target.add(residual, alpha=rise).add_(excess, alpha=fall - rise)
                for rise, fall in interval.decays.tolist()
            )
        phase = _apply_crosstalk(phase, compute_crosstalk_weights(model.crosstalk))
        phase.sub_(model.reference, alpha=_RAD_PER_UNIT).add_(np.pi)
        parts = torch.stack([phase.cos(), phase.sin()])
        sums = torch.nn.functional.avg_pool2d(parts, model.cell_shape, ceil_mode=True, divisor_override=1)
        return SwitchingResult(sums.mul_(model.amplitude).transpose(0, 1).contiguous(), end_phase, levels)


def _apply_crosstalk(phase: torch.Tensor, weights: np.ndarray) -> torch.Tensor:
    return smooth_padded_phase(torch.nn.functional.pad(phase[None], (2, 2, 2, 2), "replicate")[0], weights.tolist())


def _look_up_values(table: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    """Return `table`[`steps`] on the device."""
    return table.index_select(0, steps.reshape(-1).int()).reshape(steps.shape)
