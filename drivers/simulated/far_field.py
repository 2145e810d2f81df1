"""The Fourier lens: propagates the field on the whole SLM to the intensity in one sensor window."""

import numpy as np
from scipy import ndimage

from holo_lab.core.records import Roi
from holo_lab.drivers.simulated.field_stop import FieldStop
from holo_lab.drivers.simulated.lens_aberration import AberratedLens
from holo_lab.drivers.simulated.liquid_crystal import Box
from holo_lab.drivers.simulated.parameters import PointingParameters

MARGIN_PX = 6
_FILL_FACTOR = 0.97


class FarField:
    """The far field around `window`, on a grid along the SLM's axes, updated incrementally.

    It is valid while the pattern stays within `MARGIN_PX` of `shift_xy`, its displacement in sensor pixels at
    construction. `field` is the complex field on the SLM, of shape (rows, columns).
    """

    def __init__(
        self,
        pointing: PointingParameters,
        window: Roi,
        shift_xy: np.ndarray,
        field: np.ndarray,
        lens: AberratedLens | None,
        field_stop: FieldStop | None,
    ) -> None:
        self.window, self.shift_xy = window, shift_xy
        self._to_cycles = np.linalg.inv(pointing.px_per_cycle)
        cycles_per_px = np.sqrt(abs(np.linalg.det(self._to_cycles)))
        y, x = np.mgrid[window.slices]
        if lens:
            x, y = lens.remove_distortion(x, y)
        origin = pointing.zero_order_xy + shift_xy
        cycles = np.tensordot(self._to_cycles, np.stack([x - origin[0], y - origin[1]]), 1)[::-1]
        # Rounding makes the ratio exactly 1 for an isotropic scale.
        cycles_per_px_yx = cycles_per_px * np.round(np.linalg.norm(self._to_cycles, axis=1)[::-1] / cycles_per_px, 9)
        self._step = np.minimum(1.3 * cycles_per_px_yx, 1 / (2.5 * np.array(field.shape)))
        axes = [
            np.arange(k.min() - padding, k.max() + padding, step)
            for k, step, padding in zip(cycles, self._step, (MARGIN_PX + 3) * cycles_per_px_yx, strict=True)
        ]
        self._sample_coordinates = np.stack(
            [(k - axis[0]) / step for k, axis, step in zip(cycles, axes, self._step, strict=True)]
        )
        # The sinc is the envelope of one square pixel. The scale normalizes intensity to the beam's power.
        self._row_transform, self._column_transform = (
            (np.exp(-2j * np.pi * np.outer(k, np.arange(size))) * np.sinc(_FILL_FACTOR * k)[:, None]).astype(
                np.complex64
            )
            for k, size in zip(axes, field.shape, strict=True)
        )
        self._row_transform *= np.float32(cycles_per_px)
        cycles_y, cycles_x = np.ix_(*axes)
        self._beam_block_mask = (cycles_y**2 + cycles_x**2 >= (pointing.block_radius_px * cycles_per_px) ** 2).astype(
            np.float32
        )
        if field_stop:
            self._beam_block_mask *= field_stop.compute_transmission(cycles_x, cycles_y)
        self._layers = lens.decompose_aberration(axes[0], axes[1], pointing.px_per_cycle, origin) if lens else None
        self._far_field = np.zeros(self._beam_block_mask.shape, np.complex64)
        self.add_field_change((slice(None), slice(None)), field)

    def add_field_change(self, box: Box, change: np.ndarray) -> None:
        """Add the far field of `change`, a complex field difference within `box` of the SLM."""
        rows, columns = self._row_transform[:, box[0]], self._column_transform[:, box[1]].T
        if self._layers is None:
            self._far_field += rows @ change @ columns
        for phase_screen, weight in self._layers or ():
            self._far_field += rows @ (change * phase_screen[box]) @ columns * weight

    def compute_intensity(self, shift_xy: np.ndarray) -> np.ndarray:
        """Return each window pixel's fraction of the beam's power, at a displacement of `shift_xy` pixels.

        The spline's smoothing models integration over the pixel's area.
        """
        grid_shift = (self._to_cycles @ (shift_xy - self.shift_xy))[::-1] / self._step
        power = (self._far_field.real**2 + self._far_field.imag**2) * self._beam_block_mask
        return ndimage.map_coordinates(
            power, self._sample_coordinates - grid_shift[:, None, None], order=2, prefilter=False, mode="nearest"
        )
