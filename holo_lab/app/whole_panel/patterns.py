"""Manually specified phase patterns, for alignment."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.app.whole_panel.wavefront_files import read_phase
from holo_lab.core.errors import InputError
from holo_lab.drivers.flatness_file import FlatnessReading
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.spots import MAX_CHARGE
from holo_lab.models.whole_panel.twin import NYQUIST_CYCLES, WholePanelTwin
from holo_lab.models.whole_panel.zernike import compute_zernike_surface


def compute_beam_centre_xy(twin: WholePanelTwin) -> tuple[float, float]:
    """Return the centroid of the beam's power, in panel pixels from the top left one."""
    x, y = (twin.beam_moments[0] + (np.array(twin.shape[::-1]) - 1) / 2).tolist()
    return x, y


@dataclass(frozen=True, kw_only=True)
class AlignmentPattern:
    """A sum of phase terms. `PatternJobs.pattern` describes the fields."""

    blaze_xy: tuple[float, float]
    lens_waves: float
    zernike_rad: Mapping[str, float]
    vortex: int
    axicon_waves: float
    centre_xy: tuple[float, float] | None
    file: str | Path | np.ndarray | None
    corrected: bool

    def render_levels(self, context: WholePanelContext) -> np.ndarray:
        """Return the pattern's gray levels, (rows, columns). Raises `InputError` if a term would alias."""
        panel, twin = context.panel, context.panel.twin
        self._validate_terms(twin.radius_px)
        rows, columns = map(compute_pixel_positions, twin.shape)
        centre_x, centre_y = self._get_centre_xy(twin)
        x = (np.arange(len(columns)) - centre_x) / twin.radius_px
        y = (np.arange(len(rows))[:, None] - centre_y) / twin.radius_px
        waves = np.add.outer(self.blaze_xy[1] * rows, self.blaze_xy[0] * columns) + self.lens_waves * (x**2 + y**2)
        if self.axicon_waves:
            waves += self.axicon_waves * np.hypot(x, y)
        phase_rad = 2 * np.pi * waves + compute_zernike_surface(self.zernike_rad, twin.shape)
        if self.vortex:
            is_on_beam = np.hypot(*np.subtract((centre_x, centre_y), compute_beam_centre_xy(twin))) < 1
            if is_on_beam and self.corrected and context.panel_calibration:
                phase_rad += panel.psf.vortex.compute_phase(self.vortex, rows, columns)
            else:
                phase_rad += self.vortex * np.arctan2(y, x)
        if self.file is not None:
            phase_rad += read_phase(self.file, twin.shape, FlatnessReading.FULL_RANGE)
        wrapped_rad = (phase_rad + twin.flatness_rad - twin.wavefront_rad * self.corrected) % (2 * np.pi)
        steps = panel.quantize_phase(panel.backend.to_device(wrapped_rad))
        return context.encode_levels(steps) if self.corrected else panel.encode_levels(steps)

    def _get_centre_xy(self, twin: WholePanelTwin) -> tuple[float, float]:
        if self.centre_xy is None:
            return compute_beam_centre_xy(twin)
        (height, width), centre_xy = twin.shape, np.array(self.centre_xy, float)
        if centre_xy.shape != (2,) or not ((centre_xy >= 0) & (centre_xy <= (width - 1, height - 1))).all():
            raise InputError(f"The centre is {self.centre_xy}. Give (x, y) on the panel of {width}x{height} px.")
        return self.centre_xy

    def _validate_terms(self, radius_px: float) -> None:
        max_lens_waves, max_axicon_waves = radius_px / 4, radius_px * NYQUIST_CYCLES
        if not abs(self.axicon_waves) <= max_axicon_waves:
            raise InputError(f"The axicon has {self.axicon_waves} waves. Give a value within ±{max_axicon_waves:.0f}.")
        if not np.abs(self.blaze_xy).max() <= NYQUIST_CYCLES:
            raise InputError(
                f"The blaze is {tuple(self.blaze_xy)}. Give values within ±{NYQUIST_CYCLES} cycles per pixel."
            )
        if not abs(self.lens_waves) <= max_lens_waves:
            raise InputError(f"The lens has {self.lens_waves} waves. Give a value within ±{max_lens_waves:.0f}.")
        if self.vortex not in range(-MAX_CHARGE, MAX_CHARGE + 1):
            raise InputError(f"The vortex has a charge of {self.vortex}. Give a whole number within ±{MAX_CHARGE}.")
