"""The interface of the per-pixel kernels, and its numpy implementation."""

from collections.abc import Iterator

import numpy as np

from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.rendering import fixed_point, formulas
from holo_lab.models.whole_panel.rendering.switching import (
    NodeHologram,
    SwitchingInterval,
    SwitchingModel,
    SwitchingResult,
)

_BLOCK_PIXEL_COUNT = 2**15
"""The temporary arrays of a block of this size fit in the processor's cache."""


class PixelKernels:
    """The numpy kernels, which define the interface. Images are C-contiguous: float32, or int16 for phase steps."""

    def compute_steps(self, real: ArrayOrTensor, imaginary: ArrayOrTensor, reference: ArrayOrTensor) -> ArrayOrTensor:
        """Return the argument of `real` + i·`imaginary`, plus `reference` in radians, as wrapped phase steps."""
        steps = np.empty(real.shape, np.int16)
        for rows in iter_row_blocks(real.shape):
            unwrapped = formulas.compute_unwrapped_steps(real[rows], imaginary[rows], reference[rows])
            steps[rows] = unwrapped.astype(np.int32) & formulas.STEP_MASK
        return steps

    def look_up_levels(self, table: ArrayOrTensor, steps: ArrayOrTensor) -> np.ndarray:
        """Return `table`[`steps`] in host memory."""
        levels = np.empty(steps.shape, table.dtype)
        for rows in iter_row_blocks(steps.shape):
            levels[rows] = table.take(steps[rows])
        return levels

    def compute_field(
        self,
        steps: ArrayOrTensor,
        phase_table: ArrayOrTensor,
        crosstalk_weights: np.ndarray,
        reference: ArrayOrTensor,
        amplitude: ArrayOrTensor,
    ) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Return the real and imaginary parts of `amplitude` · exp(i·(the settled phase − `reference`)).

        Args:
            steps: The hologram.
            phase_table: The settled phase of each step, in radians.
            crosstalk_weights: (2, 3) float32, by [axis y or x, distance]. Pixels beyond an edge repeat the last one.
            reference: In radians.
            amplitude: The incident amplitude on each pixel.
        """
        padded = np.empty((steps.shape[0] + 4, steps.shape[1] + 4), np.float32)
        for rows in iter_row_blocks(steps.shape):
            padded[2:-2, 2:-2][rows] = phase_table.take(steps[rows])
        padded[:2, 2:-2], padded[-2:, 2:-2] = padded[2, 2:-2], padded[-3, 2:-2]
        padded[:, :2], padded[:, -2:] = padded[:, 2:3], padded[:, -3:-2]
        real, imaginary = np.empty((2, *steps.shape), np.float32)
        for rows in iter_row_blocks(steps.shape):
            phase = smooth_padded_phase(padded[rows.start : rows.stop + 4], crosstalk_weights)
            cosine, sine = formulas.compute_cos_sin(phase - reference[rows])
            np.multiply(cosine, amplitude[rows], out=real[rows])
            np.multiply(sine, amplitude[rows], out=imaginary[rows])
        return real, imaginary

    def set_modulus(self, real: ArrayOrTensor, imaginary: ArrayOrTensor, amplitude: ArrayOrTensor) -> None:
        """Scale `real` + i·`imaginary` to the modulus `amplitude`, in place."""
        for rows in iter_row_blocks(real.shape):
            factor = formulas.compute_normalization(real[rows], imaginary[rows], amplitude[rows])
            real[rows] *= factor
            imaginary[rows] *= factor

    def render_switching(
        self,
        model: SwitchingModel,
        hologram: NodeHologram,
        interval: SwitchingInterval | None,
        level_table: ArrayOrTensor | None,
    ) -> SwitchingResult:
        """Render `hologram`, let the liquid crystal relax towards it, and sum the outgoing field over each cell.

        Args:
            model: The constant inputs.
            hologram: What is displayed.
            interval: None for a settled liquid crystal.
            level_table: The grey level of each phase step, as for `look_up_levels`. None omits the levels.
        """
        (height, width), shape = model.cell_shape, model.reference.shape
        decays, crosstalk = convert_switching_factors(model, interval)
        blocks = [
            (cells, slice(cells.start * height, min(cells.stop * height, shape[0])))
            for cells in iter_row_blocks((len(model.amplitude), height * shape[1] // 2))
        ]
        crystal_phase, sampled = np.empty((2, *shape), np.int16)
        levels = None if level_table is None else np.empty(shape, level_table.dtype)
        for cells, rows in blocks:
            parts = _interpolate_nodes(hologram.nodes[cells.start : cells.stop + 1], height, width)
            real, imaginary = parts[:, : rows.stop - rows.start, : shape[1]]
            diagonal, tangent = fixed_point.split_phase(real, imaginary)
            phase = diagonal + hologram.offset[rows] + fixed_point.compute_arctangent(tangent)
            if levels is not None and level_table is not None:
                levels[rows] = level_table.take(fixed_point.convert_to_step(phase))
            target = fixed_point.compute_crystal_target(phase, np.int16(model.max_phase))
            for result, factors in zip((sampled, crystal_phase), decays, strict=True):
                start = interval.crystal_phase[rows] if interval else None
                result[rows] = target if start is None else fixed_point.relax_crystal_phase(start, target, *factors)
        padded, sums = np.pad(sampled, 2, "edge"), np.empty(hologram.nodes[1:, :, 1:].shape, np.float32)
        for cells, rows in blocks:
            phase = padded[rows.start : rows.stop + 4]
            for factors in crosstalk:  # down the columns, and then, transposed, along the rows
                neighbours = phase[1:-3] + phase[3:-1], phase[:-4] + phase[4:]
                phase = fixed_point.couple_crystal_phase(phase[2:-2], *neighbours, *factors).T
            phase = fixed_point.compute_relative_phase(phase, model.reference[rows])
            for part, compute_part in enumerate((fixed_point.compute_cosine, fixed_point.compute_sine)):
                total = _sum_cells(compute_part(phase), height, width)
                sums[cells, part] = fixed_point.scale_sine_sum(total, height * width, model.amplitude[cells])
        return SwitchingResult(sums, crystal_phase, levels)


def _interpolate_nodes(nodes: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the two parts (2, rows, columns) of the field on all pixels of the cells between `nodes`."""
    nodes = nodes.swapaxes(0, 1)
    for _ in range(width.bit_length() - 1):
        coarse, nodes = nodes, np.empty((*nodes.shape[:2], 2 * nodes.shape[2] - 1), np.float32)
        nodes[..., ::2], nodes[..., 1::2] = coarse, (coarse[..., :-1] + coarse[..., 1:]) * np.float32(0.5)
    fractions = np.arange(height, dtype=np.float32)[:, None] / np.float32(height)
    return (nodes[:, :-1, None] + fractions * np.diff(nodes, axis=1)[:, :, None]).reshape(2, -1, nodes.shape[2])


def _sum_cells(values: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the float32 sums of the int16 `values` over cells. The last cells may be incomplete."""
    sums = np.zeros((len(values[::height]), values.shape[1] + -values.shape[1] % width), np.int16)
    for row in range(height):
        sums[: len(values[row::height]), : values.shape[1]] += values[row::height]
    return np.add.reduce([sums[:, column::width] for column in range(width)], dtype=np.float32)


def convert_switching_factors(model: SwitchingModel, interval: SwitchingInterval | None) -> tuple[np.ndarray, ...]:
    """Return the int16 factors of `relax_crystal_phase` (2 times, 2) and of `couple_crystal_phase` (2 axes, 3)."""
    decays = interval.decays.ravel().tolist() if interval else [0.0] * 4
    crosstalk = [weight for near, far in model.crosstalk.tolist() for weight in (near + far, near, far)]
    factors = fixed_point.convert_to_factors([decay / 2 for decay in decays] + crosstalk)
    return factors[:4].reshape(2, 2), factors[4:].reshape(2, 3)


def smooth_padded_phase(phase: ArrayOrTensor, weights: np.ndarray | list[list[float]]) -> ArrayOrTensor:
    """Return `phase` after crosstalk with `weights` (2, 3), without its border of two pixels."""
    couple = formulas.couple_neighbours
    phase = couple(phase[2:-2], phase[1:-3] + phase[3:-1], phase[:-4] + phase[4:], weights[0])
    return couple(phase[:, 2:-2], phase[:, 1:-3] + phase[:, 3:-1], phase[:, :-4] + phase[:, 4:], weights[1])


def compute_crosstalk_weights(crosstalk: np.ndarray) -> np.ndarray:
    """Convert a twin's `crosstalk` (2, 2) to the weights (2, 3) of `PixelKernels.compute_field`."""
    return np.column_stack([1 - 2 * crosstalk.sum(axis=1), crosstalk]).astype(np.float32)


def iter_row_blocks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Yield the rows of an image of `shape` in blocks that fit in the processor's cache."""
    height = max(1, _BLOCK_PIXEL_COUNT // shape[1])
    return (slice(start, start + height) for start in range(0, shape[0], height))
