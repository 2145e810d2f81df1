"""Measuring, importing and exporting the whole-panel calibration."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from holo_lab.app.whole_panel.calibration import collect_calibration_metrics, import_best_twin, recalibrate_whole_panel
from holo_lab.app.whole_panel.jobs.base import WholePanelJobs
from holo_lab.app.whole_panel.wavefront_files import apply_correction, apply_lookup_table, read_phase, write_correction
from holo_lab.app.workspace.calibration_store import save_panel_calibration
from holo_lab.calibration.whole_panel.records import PanelCalibration
from holo_lab.core.jobs import Job
from holo_lab.models.whole_panel.twin import WholePanelTwin


class PanelCalibrationJobs(WholePanelJobs):
    """The calibration methods of `Lab.panel`."""

    def calibrate(self, job: Job | None = None) -> PanelCalibration:
        """Measure only the whole panel again, and store it with the current aperture as a new calibration."""
        return recalibrate_whole_panel(self._lab_context, job or Job())

    def get_calibration_metrics(self) -> dict[str, Any]:
        """Return the metrics of the calibration in use, with the wavefront's Zernike terms, under their JSON keys."""
        return collect_calibration_metrics(self.get_context(offline=True))

    def export_wavefront(self, path: str | Path) -> None:
        """Write the wavefront correction to `path`: in radians as .npy, or as an image whose range is one wave."""
        write_correction(self.get_context(offline=True).panel.twin, Path(path).expanduser())

    def import_wavefront(self, path: str | Path | np.ndarray, offline: bool = False) -> PanelCalibration:
        """Adopt a wavefront correction. Unless `offline`, both signs are tested, and it must sharpen the spots.

        Args:
            path: A file as `export_wavefront` writes it, or the phase in radians, (rows, columns).
            offline: Adopt it without testing it on the camera.
        """
        twin = self.get_context(offline=True).panel.twin
        phase_rad, note = read_phase(path, twin.shape), f"The wavefront is from {_describe_source(path)}"
        twins = {
            f"{note}.": apply_correction(twin, phase_rad),
            f"{note}, with its sign inverted.": apply_correction(twin, -phase_rad),
        }
        return self._import_best_twin(twins, offline)

    def import_lut(self, path: str | Path | np.ndarray, offline: bool = False) -> PanelCalibration:
        """Adopt a phase response. Unless `offline`, it must sharpen the spots.

        Args:
            path: A text file or an array with one or two columns: gray levels for equal steps of one wave, or the
                phase in radians of each gray level.
            offline: Adopt it without testing it on the camera.
        """
        twin = apply_lookup_table(self.get_context(offline=True).panel.twin, path)
        return self._import_best_twin({f"The phase response is from {_describe_source(path)}.": twin}, offline)

    def _import_best_twin(self, twins_by_note: dict[str, WholePanelTwin], offline: bool) -> PanelCalibration:
        lab_context = self._lab_context
        with nullcontext() if offline else lab_context.open_compensated_bench() as bench:
            record = import_best_twin(self.get_context(offline), lab_context.calibration, twins_by_note, bench)
        return save_panel_calibration(lab_context.workspace, lab_context.calibration, record)


def _describe_source(source: str | Path | np.ndarray) -> str:
    return Path(source).name if isinstance(source, str | Path) else "an array"
