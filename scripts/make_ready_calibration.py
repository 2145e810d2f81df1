"""Remake the calibration that ships with the default simulated bench. Run it after changing the simulator."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from holo_lab import Lab
from holo_lab.app.aperture.calibration_report import format_calibration_summary
from holo_lab.app.workspace.builtin_calibration import load_builtin_panel_calibration, save_builtin_calibration

# The ROI is fixed, so that the coordinates in the manual and in users' files stay valid.
BENCH_TOML = "[hologram]\nroi_xy = [315, 231]\n"

with tempfile.TemporaryDirectory() as workspace, ExitStack() as stack:
    Path(workspace, "bench.toml").write_text(BENCH_TOML)
    lab = stack.enter_context(Lab(workspace))
    calibration = lab.calibrate()
    panel_calibration = lab.panel.get_context(offline=True).panel_calibration
    if calibration.twin is None or panel_calibration is None:
        raise SystemExit(format_calibration_summary(calibration))
    save_builtin_calibration(calibration, panel_calibration)
    measured, stored = panel_calibration.twin, load_builtin_panel_calibration().twin
    error_rad = np.sqrt(np.average((stored.wavefront_rad - measured.wavefront_rad) ** 2, weights=measured.beam))
    print(format_calibration_summary(calibration), panel_calibration, sep="\n")
    print(f"Compression changed the wavefront by {error_rad:.4f} rad rms.")
