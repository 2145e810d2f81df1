"""The fused CPU kernels. Importing this module compiles them, or loads them from numba's disk cache.

They use no `fastmath`, which would break their bit-identity with the numpy kernels. The cache is keyed on this file
alone, so a change of `formulas` or `fixed_point` needs a new `FORMULAS_DIGEST`; a test enforces it.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from holo_lab.models.whole_panel.rendering import fixed_point
from holo_lab.models.whole_panel.rendering.formulas import (
    STEP_MASK,
    compute_cos_sin,
    compute_normalization,
    compute_unwrapped_steps,
    couple_neighbours,
    evaluate_polynomial,
)
from holo_lab.models.whole_panel.rendering.kernels import PixelKernels, convert_switching_factors
from holo_lab.models.whole_panel.rendering.switching import (
    NodeHologram,
    SwitchingInterval,
    SwitchingModel,
    SwitchingResult,
)

FORMULAS_DIGEST = "dcc26c7a120b"
# Python's check for division by zero prevents vectorisation.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "nogil": True, "cache": True}
_UNCOUNTED_OPTIONS: dict[str, Any] = _OPTIONS | {"_nrt": False}
"""For kernels that allocate nothing. Counting the references to each row's view would take a tenth of their time."""
_IMAGE, _STEPS = "float32[:, ::1]", "int16[:, ::1]"
_INPUT_IMAGE = "Array(float32, 2, 'C', readonly=True)"
_INPUT_STEPS = "Array(int16, 2, 'C', readonly=True)"
_PARTS, _FACTORS = "float32[:, :, ::1]", "int16[:, :, ::1]"
_NO_STEPS = np.empty((0, 0), np.int16)

for _formula in (
    compute_cos_sin,
    compute_normalization,
    compute_unwrapped_steps,
    couple_neighbours,
    evaluate_polynomial,
    fixed_point.compute_cosine,
    fixed_point.compute_crystal_target,
    fixed_point.compute_arctangent,
    fixed_point.split_phase,
    fixed_point.compute_relative_phase,
    fixed_point.compute_sine,
    fixed_point.convert_to_step,
    fixed_point.couple_crystal_phase,
    fixed_point.multiply_high,
    fixed_point.relax_crystal_phase,
    fixed_point.scale_sine_sum,
):
    register_jitable(error_model="numpy", forceinline=True)(_formula)


@numba.njit(f"void({_INPUT_IMAGE}, {_INPUT_IMAGE}, {_INPUT_IMAGE}, {_STEPS})", **_OPTIONS)
def _compute_steps(real: np.ndarray, imaginary: np.ndarray, reference: np.ndarray, steps: np.ndarray) -> None:
    for y in range(steps.shape[0]):
        for x in range(steps.shape[1]):
            steps[y, x] = np.int32(compute_unwrapped_steps(real[y, x], imaginary[y, x], reference[y, x])) & STEP_MASK


@numba.njit([f"void({name}[::1], {_INPUT_STEPS}, {name}[:, ::1])" for name in ("uint8", "uint16")], **_OPTIONS)
def _look_up_levels(table: np.ndarray, steps: np.ndarray, levels: np.ndarray) -> None:
    for y in range(steps.shape[0]):
        for x in range(steps.shape[1]):
            levels[y, x] = table[steps[y, x] & STEP_MASK]


@numba.njit(**_OPTIONS)
def _convert_to_cartesian(phase: np.ndarray, amplitude: np.ndarray, real: np.ndarray, imaginary: np.ndarray) -> None:
    """One row. A single loop with two outputs fails the compiler's overlap check, and runs without SIMD."""
    for x in range(len(phase)):
        real[x] = compute_cos_sin(phase[x])[0] * amplitude[x]
    for x in range(len(phase)):
        imaginary[x] = compute_cos_sin(phase[x])[1] * amplitude[x]


@numba.njit(
    f"void({_INPUT_STEPS}, float32[::1], {_IMAGE}, {_INPUT_IMAGE}, {_INPUT_IMAGE}, {_IMAGE}, {_IMAGE})",
    **_OPTIONS,
)
def _compute_field(
    steps: np.ndarray,
    table: np.ndarray,
    weights: np.ndarray,
    reference: np.ndarray,
    amplitude: np.ndarray,
    real: np.ndarray,
    imaginary: np.ndarray,
) -> None:
    """A ring buffer holds the five rows of phase that crosstalk couples."""
    row_count, column_count = steps.shape
    ring, padded = np.empty((5, column_count), np.float32), np.empty(column_count + 4, np.float32)
    smoothed, last = np.empty(column_count, np.float32), row_count - 1
    # An index with an offset might be negative, and numba's check for that prevents vectorisation; views avoid it.
    left, middle, right, far_right = padded[1:], padded[2:], padded[3:], padded[4:]
    along_y, along_x = (weights[0, 0], weights[0, 1], weights[0, 2]), (weights[1, 0], weights[1, 1], weights[1, 2])
    for y in range(-2, row_count):
        if y + 2 < row_count:
            phase, step_row = ring[(y + 2) % 5], steps[y + 2]
            for x in range(column_count):
                phase[x] = table[step_row[x] & STEP_MASK]
        if y < 0:
            continue
        centre, above, below = ring[y % 5], ring[max(y - 1, 0) % 5], ring[min(y + 1, last) % 5]
        far_above, far_below = ring[max(y - 2, 0) % 5], ring[min(y + 2, last) % 5]
        for x in range(column_count):
            middle[x] = couple_neighbours(centre[x], above[x] + below[x], far_above[x] + far_below[x], along_y)
        padded[0] = padded[1] = padded[2]
        padded[-1] = padded[-2] = padded[-3]
        for x in range(column_count):
            coupled = couple_neighbours(middle[x], left[x] + right[x], padded[x] + far_right[x], along_x)
            smoothed[x] = coupled - reference[y, x]
        _convert_to_cartesian(smoothed, amplitude[y], real[y], imaginary[y])


@numba.njit(**_UNCOUNTED_OPTIONS)
def _interpolate_along_x(nodes: np.ndarray, width: int, scratch: np.ndarray, result: np.ndarray) -> None:
    """Fill `result` (2, pixels) from one row of `nodes`. Inserting midpoints vectorises, unlike a variable stride."""
    for part in range(2):
        coarse, count, spacing = nodes[part], nodes.shape[1] - 1, width
        if spacing == 1:
            for x in range(count):
                result[part, x] = coarse[x]
        while spacing > 1:
            fine, right = result[part] if spacing == 2 else scratch[int(spacing in (4, 16))], coarse[1:]
            for x in range(count):
                fine[2 * x], fine[2 * x + 1] = coarse[x], (coarse[x] + right[x]) * np.float32(0.5)
            fine[2 * count] = coarse[count]
            coarse, count, spacing = fine, 2 * count, spacing // 2


@numba.njit(**_UNCOUNTED_OPTIONS)
def _render_row(
    node: np.ndarray, slope: np.ndarray, fraction: float, offset: np.ndarray, tangents: np.ndarray, phase: np.ndarray
) -> None:
    """In one loop, the chain of dependent instructions would be too long for the processor to overlap iterations."""
    for x in range(len(phase)):
        real, imaginary = node[0, x] + fraction * slope[0, x], node[1, x] + fraction * slope[1, x]
        phase[x], tangents[x] = fixed_point.split_phase(real, imaginary)
    for x in range(len(phase)):
        phase[x] += offset[x] + fixed_point.compute_arctangent(tangents[x])


@numba.njit(**_UNCOUNTED_OPTIONS)
def _look_up_row(table: np.ndarray, phase: np.ndarray, levels: np.ndarray) -> None:
    for x in range(len(phase)):
        levels[x] = table[fixed_point.convert_to_step(phase[x])]


@numba.njit(**_UNCOUNTED_OPTIONS)
def _relax_row(
    start: np.ndarray, phase: np.ndarray, max_phase: int, factors: np.ndarray, sample: np.ndarray, end: np.ndarray
) -> None:
    for x in range(len(phase)):
        initial, target = start[x], fixed_point.compute_crystal_target(phase[x], max_phase)
        sample[x] = fixed_point.relax_crystal_phase(initial, target, factors[0, 0, x], factors[0, 1, x])
        end[x] = fixed_point.relax_crystal_phase(initial, target, factors[1, 0, x], factors[1, 1, x])


@numba.njit(**_UNCOUNTED_OPTIONS)
def _settle_row(phase: np.ndarray, max_phase: int, sample: np.ndarray, end: np.ndarray) -> None:
    for x in range(len(phase)):
        sample[x] = end[x] = fixed_point.compute_crystal_target(phase[x], max_phase)


@numba.njit(**_UNCOUNTED_OPTIONS)
def _couple_rows(rows: tuple[np.ndarray, ...], factors: np.ndarray, result: np.ndarray) -> None:
    far_before, before, centre, after, far_after = rows
    for x in range(len(result)):
        result[x] = fixed_point.couple_crystal_phase(
            centre[x], before[x] + after[x], far_before[x] + far_after[x], factors[0, x], factors[1, x], factors[2, x]
        )


@numba.njit(**_UNCOUNTED_OPTIONS)
def _add_phasors(crystal_phase: np.ndarray, reference: np.ndarray, real: np.ndarray, imaginary: np.ndarray) -> None:
    for x in range(len(reference)):
        phase = fixed_point.compute_relative_phase(crystal_phase[x], reference[x])
        real[x] += fixed_point.compute_cosine(phase)
        imaginary[x] += fixed_point.compute_sine(phase)


@numba.njit(**_UNCOUNTED_OPTIONS)
def _add_pairs(values: np.ndarray, pair_count: int, sums: np.ndarray) -> None:
    for x in range(pair_count):
        sums[x] = values[2 * x] + values[2 * x + 1]


@numba.njit(**_UNCOUNTED_OPTIONS)
def _sum_along_x(
    columns: np.ndarray, height: int, width: int, amplitude: np.ndarray, scratch: np.ndarray, sums: np.ndarray
) -> None:
    """Fill one row of `sums` from the sums (2, pixels) down its cells' `columns`, and clear those."""
    for part in range(2):
        fine, coarse, count = scratch[0], scratch[1], width * len(amplitude)
        column_sums, cell_sums = columns[part], sums[part]
        for x in range(count):
            fine[x] = np.float32(column_sums[x])
        for x in range(count):
            column_sums[x] = 0
        while count > len(amplitude):
            count //= 2
            _add_pairs(fine, count, coarse)
            fine, coarse = coarse, fine
        for x in range(count):
            cell_sums[x] = fixed_point.scale_sine_sum(fine[x], height * width, amplitude[x])


@numba.njit(
    f"void(int64, int64, {_PARTS}, {_STEPS}, {_STEPS}, {_INPUT_IMAGE}, int16, {_FACTORS}, {_FACTORS}, {_STEPS}, "
    f"Tuple((uint8[::1], uint16[::1])), {_PARTS}, {_STEPS}, Tuple((uint8[:, ::1], uint16[:, ::1])), "
    f"{_STEPS}, {_PARTS})",
    **_UNCOUNTED_OPTIONS,
)
def _render_switching(
    height: int,
    width: int,
    nodes: np.ndarray,
    offset: np.ndarray,
    reference: np.ndarray,
    amplitude: np.ndarray,
    max_phase: int,
    decays: np.ndarray,
    crosstalk: np.ndarray,
    start_phase: np.ndarray,
    tables: tuple[np.ndarray, np.ndarray],
    sums: np.ndarray,
    end_phase: np.ndarray,
    levels: tuple[np.ndarray, np.ndarray],
    integers: np.ndarray,
    floats: np.ndarray,
) -> None:
    """A ring buffer holds the five rows that crosstalk couples. An empty `start_phase` means settled.

    `tables` and `levels` are 8-bit and 16-bit, and empty unless used: a second signature would double the compilation.
    The factors are repeated for each column: with a scalar, the compiler multiplies in 32 bits. `integers` (9, n) and
    `floats` (4, 2, n) are zeroed buffers, whose rows are longer than the cells by four pixels.
    """
    row_count, column_count = reference.shape
    ring, columns, padded, phase = (
        integers[:5],
        integers[5:7],
        integers[7, : column_count + 4],
        integers[8, :column_count],
    )
    node, next_node, slope, scratch = floats[0], floats[1], floats[2], floats[3]
    middle, shifted, last = padded[2:-2], (padded, padded[1:], padded[2:], padded[3:], padded[4:]), row_count - 1
    has_crosstalk = crosstalk[:, :, 0].any()
    _interpolate_along_x(nodes[0], width, scratch, next_node)
    for ahead in range(row_count + 2):
        if ahead < row_count:
            if ahead % height == 0:
                node, next_node = next_node, node
                _interpolate_along_x(nodes[ahead // height + 1], width, scratch, next_node)
                for part in range(2):
                    for x in range(column_count):
                        slope[part, x] = next_node[part, x] - node[part, x]
            _render_row(node, slope, np.float32(ahead % height) / np.float32(height), offset[ahead], scratch[0], phase)
            if tables[0].size:
                _look_up_row(tables[0], phase, levels[0][ahead])
            if tables[1].size:
                _look_up_row(tables[1], phase, levels[1][ahead])
            if start_phase.size:
                _relax_row(start_phase[ahead], phase, max_phase, decays, ring[ahead % 5], end_phase[ahead])
            else:
                _settle_row(phase, max_phase, ring[ahead % 5], end_phase[ahead])
        if ahead < 2:
            continue
        y = ahead - 2
        if has_crosstalk:
            far_above, above, centre = ring[max(y - 2, 0) % 5], ring[max(y - 1, 0) % 5], ring[y % 5]
            below, far_below = ring[min(y + 1, last) % 5], ring[min(y + 2, last) % 5]
            _couple_rows((far_above, above, centre, below, far_below), crosstalk[0], middle)
            padded[0] = padded[1] = padded[2]
            padded[-1] = padded[-2] = padded[-3]
            _couple_rows(shifted, crosstalk[1], phase)
        _add_phasors(phase if has_crosstalk else ring[y % 5], reference[y], columns[0], columns[1])
        if y % height == height - 1 or y == last:
            _sum_along_x(columns, height, width, amplitude[y // height], scratch, sums[y // height])


@numba.njit(f"void({_IMAGE}, {_IMAGE}, {_INPUT_IMAGE})", **_OPTIONS)
def _set_modulus(real: np.ndarray, imaginary: np.ndarray, amplitude: np.ndarray) -> None:
    for y in range(real.shape[0]):
        for x in range(real.shape[1]):
            a, b = real[y, x], imaginary[y, x]
            factor = compute_normalization(a, b, amplitude[y, x])
            real[y, x], imaginary[y, x] = a * factor, b * factor


class NumbaKernels(PixelKernels):
    """`PixelKernels` with one pass over memory for each method, which documents the arguments."""

    def compute_steps(self, real: np.ndarray, imaginary: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """Return the wrapped phase steps."""
        _compute_steps(real, imaginary, reference, steps := np.empty(real.shape, np.int16))
        return steps

    def look_up_levels(self, table: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the grey levels."""
        _look_up_levels(table, steps, levels := np.empty(steps.shape, table.dtype))
        return levels

    def compute_field(
        self,
        steps: np.ndarray,
        phase_table: np.ndarray,
        crosstalk_weights: np.ndarray,
        reference: np.ndarray,
        amplitude: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the real and imaginary parts of the field."""
        real, imaginary = np.empty((2, *steps.shape), np.float32)
        _compute_field(steps, phase_table, crosstalk_weights, reference, amplitude, real, imaginary)
        return real, imaginary

    def set_modulus(self, real: np.ndarray, imaginary: np.ndarray, amplitude: np.ndarray) -> None:
        """Scale the field in place."""
        _set_modulus(real, imaginary, amplitude)

    def render_switching(
        self,
        model: SwitchingModel,
        hologram: NodeHologram,
        interval: SwitchingInterval | None,
        level_table: np.ndarray | None,
    ) -> SwitchingResult:
        """Return the outgoing field, the liquid crystal's phase and the grey levels."""
        shape, buffer_length = model.reference.shape, model.cell_shape[1] * model.amplitude.shape[1] + 4
        tables = tuple(
            level_table if level_table is not None and level_table.dtype == dtype else np.empty(0, dtype)
            for dtype in (np.uint8, np.uint16)
        )
        levels = tuple(np.empty(shape if table.size else (0, 0), table.dtype) for table in tables)
        sums, end_phase = np.empty(hologram.nodes[1:, :, 1:].shape, np.float32), np.empty(shape, np.int16)
        arguments: tuple[Any, ...] = (
            *model.cell_shape,
            *hologram,
            model.reference,
            model.amplitude,
            np.int16(model.max_phase),
            *(factors[..., None].repeat(shape[1], axis=2) for factors in convert_switching_factors(model, interval)),
            interval.crystal_phase if interval else _NO_STEPS,
            tables,
            sums,
            end_phase,
            levels,
            np.zeros((9, buffer_length), np.int16),
            np.zeros((4, 2, buffer_length), np.float32),
        )
        _render_switching(*arguments)
        return SwitchingResult(sums, end_phase, next((image for image in levels if image.size), None))
