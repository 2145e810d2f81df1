"""Baseline solvers for the benchmark. Both extract windows at integer pixels, and recover the pupil."""

import json
import os
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from holo_lab.models.ptychography.forward_model import crop_or_pad_centred, to_spectrum
from holo_lab.models.ptychography.solvers.boundary_models import RoundedShiftMicroscope
from holo_lab.models.ptychography.solvers.initialization import initialize_flat_phase


def iter_quasi_newton_solver(scan, measured, iteration_count):
    """Yield (seconds, microscope, spectrum) after each sequential pass with Tian's damped quasi-Newton step."""
    start_s, size = time.process_time(), measured.shape[-1]
    microscope = RoundedShiftMicroscope.create_ideal(scan, size)
    spectrum = torch.from_numpy(initialize_flat_phase(microscope, measured))
    support = torch.from_numpy(crop_or_pad_centred(microscope.pupil, size))
    pupil, frames, seconds = support.clone(), torch.from_numpy(measured), 0.0
    corners = (np.rint(scan.window_centres * size).astype(int) + (microscope.object_px - size) // 2).tolist()
    for iteration in range(iteration_count):
        step, peak = 1 / (1 + iteration / 2), spectrum.abs().max()
        for index in np.argsort(scan.off_axis_radii):
            row, column = corners[index]
            window = spectrum[row : row + size, column : column + size]
            field = torch.fft.ifft2(window * pupil, norm="forward")
            change = step * torch.fft.fft2(frames[index] * field.sgn() - field, norm="forward")
            pupil_magnitude, window_magnitude = pupil.abs(), window.abs()
            pupil_update = (
                change * window.conj() * (window_magnitude / (peak * (window_magnitude**2 + 1e-3 * peak**2))) * support
            )
            window += change * pupil.conj() * (pupil_magnitude / (pupil_magnitude.max() * (pupil_magnitude**2 + 1e-3)))
            pupil += pupil_update
        seconds += time.process_time() - start_s
        yield seconds, replace(microscope, pupil=pupil.numpy().copy()), spectrum.numpy().copy()
        start_s = time.process_time()


def iter_fpm_rs(python, scan, measured, iteration_counts, **options):
    """Run fpm-rs's EPRY anew for each of `iteration_counts`, and yield as `iter_quasi_newton_solver` does."""
    size = measured.shape[-1]
    microscope, order = RoundedShiftMicroscope.create_ideal(scan, size), np.argsort(scan.off_axis_radii)
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "input.npz"), Path(directory, "output.npz")
        optics = {name: getattr(scan, name) for name in ("wavelength_m", "pixel_m", "na")}
        centres = np.rint(scan.window_centres * size)[order] / size
        np.savez(input_path, frames=measured[order] ** 2, centres=centres, side=microscope.object_px, **optics)
        for count in iteration_counts:
            script = Path(__file__).with_name("ptychography_fpm_rs.py")
            command = [python, script, input_path, output_path, json.dumps(options | {"iterations": count})]
            subprocess.run(command, check=True, env=os.environ | {"RAYON_NUM_THREADS": "1"})
            with np.load(output_path) as output:
                yield (
                    float(output["seconds"]),
                    replace(microscope, pupil=output["pupil"]),
                    to_spectrum(output["sample"]),
                )
