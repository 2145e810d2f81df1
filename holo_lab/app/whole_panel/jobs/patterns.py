"""Showing and saving alignment patterns."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from holo_lab.app.holograms.result_files import HOLOGRAM_FILES, HOLOGRAM_RESULT, write_hologram_files
from holo_lab.app.io.result_writer import ResultWriter
from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.app.whole_panel.jobs.base import WholePanelJobs
from holo_lab.app.whole_panel.patterns import AlignmentPattern, compute_beam_centre_xy
from holo_lab.core.errors import InputError
from holo_lab.drivers.options import has_camera


class PatternJobs(WholePanelJobs):
    """The alignment pattern method of `Lab.panel`."""

    def get_beam_centre_xy(self) -> tuple[float, float]:
        """Return the measured centre (x, y) of the beam in panel pixels, or the panel's centre if it is unknown."""
        return compute_beam_centre_xy(self._get_pattern_context(self._is_disconnected).panel.twin)

    def pattern(
        self,
        out: str | Path | None = None,
        *,
        offline: bool = False,
        blaze_xy: tuple[float, float] = (0.0, 0.0),
        lens_waves: float = 0.0,
        zernike_rad: Mapping[str, float] | None = None,
        vortex: int = 0,
        axicon_waves: float = 0.0,
        centre_xy: tuple[float, float] | None = None,
        file: str | Path | np.ndarray | None = None,
        corrected: bool = True,
    ) -> np.ndarray:
        """Show a sum of phase terms, and return its gray levels, (rows, columns).

        Args:
            out: The output directory, if the pattern is to be saved.
            offline: Use no device.
            blaze_xy: A grating, in cycles per panel pixel.
            lens_waves: A lens, in waves at the edge of the inscribed circle.
            zernike_rad: Zernike terms by name, in radians rms.
            vortex: The topological charge.
            axicon_waves: A cone, in waves over the radius of the inscribed circle. It makes a ring in the focal plane.
            centre_xy: The centre of the lens, the vortex and the axicon, in panel pixels. By default, the beam's.
            file: A phase in radians, (rows, columns), as an array or a .npy file, or an image whose range is one wave.
            corrected: Compensate the measured wavefront, and add the sample's Zernike terms.
        """
        session = self._lab_context.session
        writer = None if out is None else ResultWriter(out, HOLOGRAM_RESULT, HOLOGRAM_FILES, [file])
        context = self._get_pattern_context(offline)
        levels = AlignmentPattern(
            blaze_xy=blaze_xy,
            lens_waves=lens_waves,
            zernike_rad=zernike_rad or {},
            vortex=vortex,
            axicon_waves=axicon_waves,
            centre_xy=centre_xy,
            file=file,
            corrected=corrected,
        ).render_levels(context)
        if not offline:
            self._lab_context.display.show_levels(levels)
        if writer:
            with writer.open_transaction() as staging_directory:
                write_hologram_files(session, [levels], context.panel.bits, {}, staging_directory)
        return levels

    def _get_pattern_context(self, offline: bool) -> WholePanelContext:
        settings = self._lab_context.session.settings
        try:
            return self.get_context(offline)
        except InputError:  # alignment precedes any calibration
            if offline and has_camera(settings):
                raise
            return WholePanelContext.create_nominal(settings, *self._lab_context.get_panel_format(offline))
