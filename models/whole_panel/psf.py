"""The point spread function of the beam: its main lobe, and the size of a defocused or vortex spot."""

from functools import cached_property, lru_cache

import numpy as np
import scipy

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.whole_panel.array_backend import ArrayBackend
from holo_lab.models.whole_panel.lattice import PanelLattice
from holo_lab.models.whole_panel.twin import WholePanelTwin
from holo_lab.models.whole_panel.vortex import VortexPhase

_LATTICE_POINT_COUNT = 40
_FFT_SIZE = 256
_MAIN_LOBE_THRESHOLD = 0.02
"""The main lobe ends where the azimuthal mean of the intensity falls to this fraction of the peak."""
_MIN_ENCIRCLED_FRACTION = 0.95
"""The part of an elliptical main lobe's power that its disc holds."""


class PointSpreadFunction:
    """The spot that the beam of `twin` forms with a flat wavefront. Lengths are in sensor pixels."""

    def __init__(self, twin: WholePanelTwin) -> None:
        self._twin = twin
        self._spacing_px = spacing_px = max(max(twin.shape) / _LATTICE_POINT_COUNT, 1.0)
        self._lattice = PanelLattice(twin.shape, (spacing_px, spacing_px), ArrayBackend())
        self._beam = self._lattice.downsample_pixels(twin.beam)
        cycles = scipy.fft.fftfreq(_FFT_SIZE, spacing_px)
        self._px_per_cycle = twin.mean_px_per_cycle
        self._ring_width_px = cycles[1] * self._px_per_cycle
        self._far_field = scipy.fft.fft2(self._beam, (_FFT_SIZE, _FFT_SIZE))
        power = np.abs(self._far_field.ravel()) ** 2
        angle_index = np.rint(np.hypot(cycles, cycles[:, None]) / cycles[1]).astype(int).ravel()
        radial_profile = np.bincount(angle_index, power) / np.bincount(angle_index)
        edge_index = int(np.argmax(radial_profile < _MAIN_LOBE_THRESHOLD * radial_profile[0]))
        # Rings are circles on the sensor, as photometry's discs are. With unequal scales, the lobe is an ellipse there.
        (xx, xy), (yx, yy) = twin.field.px_per_cycle
        distance_px = np.hypot(xx * cycles + xy * cycles[:, None], yx * cycles + yy * cycles[:, None])
        self._ring_index = np.rint(distance_px / self._ring_width_px).astype(int)
        ring_power = np.bincount(self._ring_index.ravel(), power)
        lobe_ring_power = np.bincount(self._ring_index.ravel(), power * (angle_index <= edge_index))
        encircled = np.cumsum(lobe_ring_power) / lobe_ring_power.sum()
        self._last_ring = max(edge_index, int(np.searchsorted(encircled, _MIN_ENCIRCLED_FRACTION)))
        self.radius_px = (self._last_ring + 0.5) * self._ring_width_px
        """The radius of the main lobe."""
        self.lobe_px = max(twin.lobe_px, self.radius_px / 1.25)
        """The resolution limit: `twin.lobe_px`, or more if the beam underfills the SLM."""
        self.main_lobe_fraction = float(ring_power[: self._last_ring + 1].sum() / ring_power.sum())
        """The fraction of a spot's power that is within `radius_px`."""
        self.peak_intensity = float(twin.beam.sum(dtype=float) ** 2)
        """The peak intensity of a spot that has the whole beam."""
        self.total_power = float(np.sum(twin.beam**2, dtype=float) * self._px_per_cycle**2)
        """The whole beam's intensity, summed over sensor pixels."""
        self.get_disc = lru_cache(256)(self._compute_disc)

    @cached_property
    def vortex(self) -> VortexPhase:
        """The phases that turn the spot into a uniform ring."""
        return VortexPhase(self._twin)

    @cached_property
    def zero_order_radius_px(self) -> float:
        """The radius of the zero order, whose aberration no hologram corrects."""
        beam, wavefront = self._twin.beam, self._twin.wavefront_rad
        pixels, neighbours = np.s_[:-1:8, :-1:8], (np.s_[1::8, :-1:8], np.s_[:-1:8, 1::8])
        squared_slope = sum(np.angle(compute_phasor(wavefront[other] - wavefront[pixels])) ** 2 for other in neighbours)
        rms_cycles = np.sqrt(np.average(squared_slope, weights=beam[pixels] ** 2)) / (2 * np.pi)
        return float(2 * self.radius_px + 1.5 * rms_cycles * self._px_per_cycle)

    def compute_lobe_weight(self) -> np.ndarray:
        """Return the weight of each SLM pixel such that a main lobe's power is |Σ weight × phasor|², to first order."""
        return self._twin.beam * self._lattice.upsample_values(self._main_lobe_mode)

    def compute_mode_slopes(self, lattice: PanelLattice) -> list[np.ndarray]:
        """Return the (x, y) derivatives of the main lobe's pupil field on `lattice`.

        Multiplied by the beam, they are the weights whose overlap with a field gives a spot's centroid.
        """
        along_y = self._lattice.y.build_resampling_matrix(lattice.y)
        along_x = self._lattice.x.build_resampling_matrix(lattice.x)
        return [along_y @ slope @ along_x.T for slope in np.gradient(self._main_lobe_mode, self._spacing_px)[::-1]]

    @cached_property
    def _main_lobe_mode(self) -> np.ndarray:
        """The main lobe alone, propagated back to the SLM."""
        row_count, column_count = self._beam.shape
        mode = scipy.fft.ifft2(self._far_field * (self._ring_index <= self._last_ring)).real[:row_count, :column_count]
        return (mode / np.sum(mode * self._beam)).astype(np.float32)

    def _compute_disc(self, z_waves: float, charge: int) -> tuple[float, float]:
        """Return the radius that encloses `main_lobe_fraction` of a spot's power, and its peak over a focused one's."""
        if not (z_waves or charge):
            return self.radius_px, 1.0
        twin, (centre_xy, width_xy) = self._twin, self._twin.beam_moments
        y, x = self._lattice.y.positions[:, None] - centre_xy[1], self._lattice.x.positions - centre_xy[0]
        slope_per_px = 2 * z_waves / twin.radius_px**2
        if abs(slope_per_px) * max(twin.shape) * self._spacing_px > 0.8 or abs(charge) > 8:  # geometrical optics
            width_px = float(np.hypot(*width_xy))
            radius_px = (1.5 * abs(slope_per_px) * width_px + abs(charge) / (2 * width_px)) * self._px_per_cycle
            return radius_px, min(1.0, 2 * (self.radius_px / radius_px) ** 2)
        field = self._beam * compute_phasor(np.pi * slope_per_px * (x**2 + y**2) + charge * np.arctan2(y, x))
        intensity = np.abs(scipy.fft.fft2(field, (_FFT_SIZE, _FFT_SIZE))) ** 2
        encircled = np.cumsum(np.bincount(self._ring_index.ravel(), intensity.ravel())) / intensity.sum()
        ring = np.interp(self.main_lobe_fraction, encircled, np.arange(len(encircled)))
        return float((ring + 0.5) * self._ring_width_px), float(intensity.max() / self.peak_intensity)
