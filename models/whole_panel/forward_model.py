"""The per-pixel forward model: from a target phase to grey levels, and from grey levels to the field that they give."""

from functools import cached_property, lru_cache

import numpy as np

from holo_lab.core.idle_pattern import get_level_dtype
from holo_lab.models.devices.slm_response import PHASE_STEP_COUNT, SlmResponse
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.array_backend import ArrayBackend, select_array_backend
from holo_lab.models.whole_panel.cell_grid import CellGrid
from holo_lab.models.whole_panel.lattice import PanelLattice, compute_pixel_positions
from holo_lab.models.whole_panel.psf import PointSpreadFunction
from holo_lab.models.whole_panel.rendering import fixed_point
from holo_lab.models.whole_panel.rendering.formulas import POSITIVE_OFFSET, STEPS_PER_RAD
from holo_lab.models.whole_panel.rendering.kernels import compute_crosstalk_weights, iter_row_blocks
from holo_lab.models.whole_panel.twin import WholePanelTwin

_UNITS_PER_RAD = fixed_point.CYCLE / (2 * np.pi)
_ESTIMATION_OVERSAMPLING = 2.8
"""Samples per lattice spacing at which aliasing changes a trap's estimated intensity by about 1% rms."""


class SlmForwardModel:
    """A `twin` with its arrays on the device of `backend`, by default the fastest one.

    A hologram is held as `steps`: its int16 phase in units of 2π / `PHASE_STEP_COUNT`, with the SLM's shape.
    """

    def __init__(self, twin: WholePanelTwin, backend: ArrayBackend | None = None) -> None:
        self.twin, self.backend = twin, backend or select_array_backend()
        self.xp, self.bits = self.backend.xp, len(twin.phase_rad).bit_length() - 1
        self._level_table = SlmResponse(twin.phase_rad, 0.0, 0.0).compute_level_table(get_level_dtype(self.bits))
        table = self._level_table if self.xp is np else self._level_table.view(f"i{self._level_table.itemsize}")
        self.level_table = self.xp.asarray(table, device=self.backend.device)
        """The grey level of each step, on the device."""
        self.step_phase_rad = twin.phase_rad[self._level_table]
        """The settled phase of each step."""
        self._phase_table = self.backend.to_device(self.step_phase_rad)
        self._wavefront = self.backend.to_device(twin.wavefront_rad - twin.flatness_rad)
        self._y_px, self._x_px = map(compute_pixel_positions, twin.shape)
        self.beam = self.backend.to_device(twin.beam)
        self.get_lattice = lru_cache(12)(self._create_lattice)
        self._get_estimation_grid = lru_cache(4)(self._create_estimation_grid)
        self.get_cell_grid = lru_cache(4)(lambda lattice: CellGrid(lattice, self.backend, self.centre_weight))
        self.get_centroid_weights = lru_cache(4)(self._compute_centroid_weights)

    @cached_property
    def psf(self) -> PointSpreadFunction:
        """The point spread function of the twin's beam."""
        return PointSpreadFunction(self.twin)

    @cached_property
    def lobe_weight(self) -> ArrayOrTensor:
        """Each SLM pixel's weight in the amplitude of a spot's main lobe. The weights sum to 1."""
        return self.backend.to_device(self.psf.compute_lobe_weight())

    @cached_property
    def centre_weight(self) -> ArrayOrTensor:
        """Each SLM pixel's weight in the amplitude at a spot's centre. The weights sum to 1."""
        return self.beam / float(self.twin.beam.sum(dtype=float))

    def is_on_zero_order(self, sensor_xy: np.ndarray, margin: float = 1.0) -> np.ndarray:
        """Return whether each of `sensor_xy` (n, 2) is within `margin` zero-order radii of the zero order."""
        return np.hypot(*(sensor_xy - self.twin.field.zero_order_xy).T) < margin * self.psf.zero_order_radius_px

    def compute_reference_phase(self, coefficients: np.ndarray) -> ArrayOrTensor:
        """Return the wavefront-corrected phase on each pixel, in radians, that gives one diffraction-limited spot.

        `coefficients` are from `WholePanelTwin.compute_focus_coefficients`.
        """
        monomials, to_device = self.twin.evaluate_monomials, self.backend.to_device
        phase = to_device(monomials(self._y_px) @ coefficients) @ to_device(monomials(self._x_px).T)
        phase -= self._wavefront
        return phase

    def compute_fixed_point_reference(self, coefficients: np.ndarray) -> ArrayOrTensor:
        """Return `compute_reference_phase` as int16, in `fixed_point.CYCLE` units per 2π."""
        monomials, to_device, xp = self.twin.evaluate_monomials, self.backend.to_device, self.xp
        along_y = to_device(monomials(self._y_px) @ coefficients * _UNITS_PER_RAD)
        along_x, reference = to_device(monomials(self._x_px).T), -self._fixed_point_wavefront
        for rows in iter_row_blocks(reference.shape) if xp is np else [slice(None)]:
            reference[rows] += self._wrap_to_int16(along_y[rows] @ along_x)
        return reference

    def quantize_phase(self, phase_rad: ArrayOrTensor) -> ArrayOrTensor:
        """Wrap `phase_rad` and convert it to integer steps."""
        scaled = phase_rad * float(STEPS_PER_RAD)
        scaled += float(POSITIVE_OFFSET)
        steps = self.xp.asarray(scaled, dtype=self.xp.int32)
        steps &= PHASE_STEP_COUNT - 1
        return self.xp.asarray(steps, dtype=self.xp.int16)

    def render_steps(
        self, lattice: PanelLattice, field: ArrayOrTensor, reference_phase: ArrayOrTensor
    ) -> ArrayOrTensor:
        """Return the hologram whose phase is that of the complex `field` on `lattice`, plus `reference_phase`."""
        real, imaginary = self._upsample_parts(lattice, field)
        reference_phase = self.backend.make_contiguous(reference_phase)
        return self.backend.get_kernels(real).compute_steps(real, imaginary, reference_phase)

    def encode_levels(self, steps: ArrayOrTensor, offset_steps: ArrayOrTensor | None = None) -> np.ndarray:
        """Return the grey levels for `steps` + `offset_steps`."""
        if offset_steps is not None:
            steps = (steps + offset_steps) & (PHASE_STEP_COUNT - 1)
        levels = self.backend.get_kernels(steps).look_up_levels(self.level_table, self._convert_steps(steps))
        return self.subtract_flatness(levels)

    def subtract_flatness(self, levels: np.ndarray) -> np.ndarray:
        """Return the levels that the SLM's flatness correction turns into `levels`, which it overwrites."""
        if self.twin.flatness_levels is not None:
            levels -= self.twin.flatness_levels
            levels &= 2**self.bits - 1
        return levels

    def decode_levels(self, levels: np.ndarray, offset_steps: ArrayOrTensor | None = None) -> ArrayOrTensor:
        """Invert `encode_levels`, to within the phase of one grey level."""
        known_levels, first_steps, counts = np.unique(self._level_table, return_index=True, return_counts=True)
        table = np.interp(np.arange(2**self.bits), known_levels, first_steps + counts // 2).astype(np.int16)
        if self.twin.flatness_levels is not None:
            levels = (levels + self.twin.flatness_levels) & (2**self.bits - 1)
        steps = self.xp.asarray(table[levels], device=self.backend.device)
        return steps if offset_steps is None else (steps - offset_steps) & (PHASE_STEP_COUNT - 1)

    def compute_field(
        self,
        steps: ArrayOrTensor,
        reference_phase: ArrayOrTensor,
        amplitude: ArrayOrTensor,
        response_model: WholePanelTwin | None = None,
    ) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Return the real and imaginary parts of the field that leaves the SLM.

        Args:
            steps: The hologram.
            reference_phase: In radians; subtracted, which centres the far field on its spot.
            amplitude: The incident amplitude on each pixel.
            response_model: A twin whose phase response and crosstalk apply to the same grey levels instead.
        """
        backend, phase_table = self.backend, self._phase_table
        if response_model:
            phase_table = backend.to_device(response_model.phase_rad[self._level_table])
        return backend.get_kernels(steps).compute_field(
            self._convert_steps(steps),
            phase_table,
            compute_crosstalk_weights((response_model or self.twin).crosstalk),
            backend.make_contiguous(reference_phase),
            backend.make_contiguous(amplitude),
        )

    def estimate_field(self, lattice: PanelLattice, field: ArrayOrTensor) -> ArrayOrTensor:
        """Return `centre_weight` times the phasor of the complex `field`, filtered back onto its `lattice`.

        It models an ideal phase-only SLM on a subset of the pixels, in a fraction of the time of `compute_field`.
        """
        grid, weight = self._get_estimation_grid(lattice)
        real, imaginary = self._upsample_parts(grid, field)
        self.backend.get_kernels(real).set_modulus(real, imaginary, weight)
        return grid.downsample_pixels(real) + 1j * grid.downsample_pixels(imaginary)

    @cached_property
    def _fixed_point_wavefront(self) -> ArrayOrTensor:
        return self._wrap_to_int16(self._wavefront * _UNITS_PER_RAD)

    def _wrap_to_int16(self, values: ArrayOrTensor) -> ArrayOrTensor:
        return self.xp.asarray(self.xp.asarray(values, dtype=self.xp.int32), dtype=self.xp.int16)

    def _upsample_parts(self, lattice: PanelLattice, field: ArrayOrTensor) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        make_contiguous = self.backend.make_contiguous
        return lattice.upsample_values(make_contiguous(field.real)), lattice.upsample_values(
            make_contiguous(field.imag)
        )

    def _convert_steps(self, steps: ArrayOrTensor) -> ArrayOrTensor:
        return np.ascontiguousarray(steps, np.int16) if self.xp is np else steps

    def _create_estimation_grid(self, lattice: PanelLattice) -> tuple[PanelLattice, ArrayOrTensor]:
        spacing_yx = lattice.y.spacing_px, lattice.x.spacing_px
        stride_yx = [max(1, round(spacing / _ESTIMATION_OVERSAMPLING)) for spacing in spacing_yx]
        grid = PanelLattice(self.twin.shape, spacing_yx, self.backend, stride_yx)
        beam = self.twin.beam[grid.pixel_slices]
        return grid, self.backend.to_device(beam / beam.sum(dtype=float))

    def _create_lattice(self, spacing_yx: tuple[float, float]) -> tuple[PanelLattice, ArrayOrTensor]:
        """Return a lattice, and `lobe_weight` downsampled to it."""
        lattice = PanelLattice(self.twin.shape, spacing_yx, self.backend)
        return lattice, lattice.downsample_pixels(self.lobe_weight)

    def _compute_centroid_weights(self, lattice: PanelLattice) -> list[ArrayOrTensor]:
        beam = lattice.downsample_pixels(self.beam)
        return [beam * self.backend.to_device(slope) for slope in self.psf.compute_mode_slopes(lattice)]
