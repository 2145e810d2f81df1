"""Calibrate unknown benches on defaults, and judge spots and shapes by the noise-free light.

    python -m benchmarks.calibration_benches                      # the presets in ../shared/benches, if present
    python -m benchmarks.calibration_benches iris camera:5        # some of them; :5 scales the laser's power
    python -m benchmarks.calibration_benches --random 1000 1040   # seeds of the simulator's random family

It prints one JSON line for each bench, and exits with 1 if a bench misses a target.
"""

import argparse
import importlib
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import whole_panel_truth
from holo_lab import Lab
from holo_lab.core.errors import HoloLabError
from holo_lab.core.records import Roi
from holo_lab.models.whole_panel.spots import Spots

PRESET_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "benches"
HALF_SIZE_OPTIONS = "panel_shape = [300, 400]\nsensor_shape = [512, 640]\nfocal_length_mm = 125\n"
"""Half the paper's bench along each axis, with the same diffraction limit in pixels."""
LEARNED_PATTERN_COUNT, LEARNED_EPOCH_COUNT = 30, 1
"""Enough to show that the job runs, and far too few for a useful model."""
MINIMA = {"strehl": 0.97, "relative_peak": 0.85}
MAXIMA = {"frames": 300, "spread": 0.006, "feedback_loss": 0.001, "offset_px": 0.3, "gaussians_nrmse": 0.06}


class PresetTruth:
    """One preset of the shared plug-in simulator."""

    def __init__(self, name, seed):
        preset, _, power_scale = name.partition(":")
        self.bench = importlib.import_module("lab_benches").get_bench(preset, seed)
        options = f'preset = "{preset}", seed = {seed}'
        self.toml = (
            f"wavelength_nm = {self.bench.preset.wavelength_nm}\n"
            f'[slm]\ndriver = "lab_benches:Slm"\nsettle_ms = 0\noptions = {{ {options} }}\n'
            f'[camera]\ndriver = "lab_benches:Camera"\noptions = {{ {options}, power_scale = {power_scale or 1} }}\n'
        )

    def compute_light(self, lab, levels, window):
        return self.bench.compute_intensity(levels, tuple(window)).astype(float)

    def create_ideal_grating(self, lab, xy):
        return self.bench.make_grating(xy)

    def select_array(self, lab):
        return np.array(self.bench.preset.array_centre_xy), int(self.bench.preset.array_pitch_px)


class SimulatorTruth:
    """One bench of the simulator's random family."""

    def __init__(self, seed, options):
        self.toml = (
            '[slm]\ndriver = "simulated"\n[camera]\ndriver = "simulated"\n'
            f"[camera.options]\nseed = {seed}\nrandom_effects = true\n{options}"
        )

    def compute_light(self, lab, levels, window):
        simulation = lab.session.bench.camera.simulation
        lab.session.bench.show_levels(levels)
        simulation.clock.sleep(1.0)
        return simulation.compute_power_fractions(window).astype(float)

    def create_ideal_grating(self, lab, xy):
        simulation = lab.session.bench.camera.simulation
        (cycles_x, cycles_y), response = (
            whole_panel_truth.compute_frequencies(simulation, xy[None])[0],
            simulation.panel.response_rad,
        )
        y, x = np.indices(simulation.options.panel_shape)
        ramp_rad = 2 * np.pi * (cycles_x * x + cycles_y * y) * np.sign(response[-1])
        phase_rad = (ramp_rad - np.angle(whole_panel_truth.compute_pupil(simulation, xy))) % (2 * np.pi)
        phase_rad += abs(response[-1]) / 2 - np.pi
        return np.rint(np.interp(phase_rad, np.abs(response), np.arange(len(response)))).astype(np.uint8)

    def select_array(self, lab):
        """Return the centre and the pitch of a resolved 5 × 5 array in the true field, near the ROI."""
        simulation = lab.session.bench.camera.simulation
        max_scale, min_scale = np.linalg.svd(simulation.pointing.px_per_cycle, compute_uv=False)
        radius_px = whole_panel_truth.compute_lobe_radius_px(simulation) * np.sqrt(max_scale / min_scale)
        size_xy = np.array(simulation.options.sensor_shape[::-1])
        centres = np.stack(np.meshgrid(*(np.arange(0, size, 8) for size in size_xy)), axis=-1).reshape(-1, 2)
        centres = centres[np.hypot(*(centres - lab.calibration.geometry.readout.roi.centre_xy).T).argsort()]
        for pitch_px in np.ceil(np.array([4, 3, 2.5, 2, 1.5]) * radius_px).astype(int):
            xy = centres[:, None] + Spots.square(16, 16, pitch_px / 3, (0, 0)).xy
            is_clear = (simulation.compute_field_transmission(xy) > 0.999) & ((xy > 0) & (xy < size_xy - 1)).all(-1)
            is_clear &= np.linalg.norm(xy - simulation.pointing.zero_order_xy, axis=-1) > 6 * radius_px
            if (is_valid := is_clear.all(axis=1)).any():
                return centres[is_valid.argmax()], int(pitch_px)
        return centres[0], int(pitch_px)


def evaluate_spots(lab, truth):
    """Return the true figures of one spot, and of a 5 × 5 array before and after two corrections."""
    centre_xy, pitch_px = truth.select_array(lab)
    window = Roi(*(centre_xy - 2 * pitch_px - pitch_px // 2).tolist(), 5 * pitch_px, 5 * pitch_px)
    ideal = truth.compute_light(lab, truth.create_ideal_grating(lab, centre_xy), window)
    radius_px = min(2.8 * np.sqrt(np.sum(ideal > ideal.max() / 2) / np.pi), pitch_px / 2 - 1)
    offsets = np.indices((pitch_px, pitch_px)) - pitch_px // 2
    disc = np.clip(radius_px + 0.5 - np.hypot(*offsets), 0, 1)
    figures, spreads = {}, []
    for feedback in (0, 2):
        lab.session.bench.show_idle_pattern()
        result = lab.spots(Spots.square(5, 5, pitch_px, centre_xy), feedback=feedback)
        light = truth.compute_light(lab, result.levels, window)
        cells = np.array([cell for row in np.split(light, 5) for cell in np.split(row, 5, axis=1)])
        power = np.tensordot(cells, disc, 2)
        spreads.append(power.std() / power.mean())
        figures["offset_px"] = (np.hypot(*np.tensordot(offsets * disc, cells, ([1, 2], [1, 2]))) / power).max()
        figures["relative_peak"] = cells.max(axis=(1, 2)).sum() / ideal.max()
    single = truth.compute_light(lab, lab.spots(centre_xy[None].astype(float), measure=False).levels, window)
    return figures | {
        "strehl": single.max() / ideal.max(),
        "spread": spreads[1],
        "feedback_loss": spreads[1] - spreads[0],
    }


def evaluate_gaussians(lab, truth):
    """Return the true shape NRMSE of two Gaussians, each with a σ of 7% of the ROI, by the default method."""
    roi = lab.calibration.geometry.readout.roi
    y, x = np.indices(roi.shape) / roi.width
    target = np.exp(-100 * ((x - 0.35) ** 2 + (y - 0.4) ** 2)) + np.exp(-100 * ((x - 0.65) ** 2 + (y - 0.6) ** 2))
    lab.session.bench.show_idle_pattern()
    (result,) = lab.propose(target, shape_only=True)
    light = truth.compute_light(lab, result.levels, roi)
    target *= np.vdot(light, target) / np.vdot(target, target)
    return {"method": result.method, "gaussians_nrmse": np.linalg.norm(light - target) / np.linalg.norm(target)}


def evaluate_learned_job(lab, truth):
    """Acquire, train a cVAE briefly and run it live. Return the true shape NRMSE for an acquired frame."""
    roi = lab.calibration.geometry.readout.roi
    acquisition = lab.acquire("short", LEARNED_PATTERN_COUNT)
    lab.train("cvae", data="short", epochs=LEARNED_EPOCH_COUNT)
    with lab.workspace.open_dataset("short") as dataset:
        (target,) = dataset.read_batch(dataset.read_index()[0][:1]).image
    light = truth.compute_light(lab, lab.live(target, method="cvae").levels, roi)
    light *= np.vdot(light, target) / np.vdot(light, light)
    return {"pairs": acquisition.pairs, "live_nrmse": np.linalg.norm(light - target) / np.linalg.norm(target)}


def evaluate_bench(workspace, truth):
    """Return the figures of one bench, with the names of those that miss their target under "missed"."""
    workspace.mkdir(parents=True, exist_ok=True)
    (workspace / "bench.toml").write_text(truth.toml)
    figures = {}
    with Lab(workspace) as lab:
        try:
            if not lab.calibrations():
                start_s = time.process_time()
                lab.calibrate()
                figures["cpu_s"] = time.process_time() - start_s
            calibration, record = lab.calibration, lab.panel.get_context().panel_calibration
            figures |= {
                "frames": calibration.frame_count + record.frames,
                "sizes": [calibration.geometry.encoder.aperture.width, calibration.geometry.encoder.roi_px],
                "notes": [*filter(None, [calibration.validation.rejection_reason]), *record.notes],
            }
            figures |= evaluate_spots(lab, truth) | evaluate_gaussians(lab, truth) | evaluate_learned_job(lab, truth)
        except HoloLabError as error:
            return figures | {"error": str(error), "missed": ["error"]}
    missed = [name for name, minimum in MINIMA.items() if not figures[name] >= minimum]
    return figures | {"missed": missed + [name for name, maximum in MAXIMA.items() if not figures[name] <= maximum]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*")
    parser.add_argument("--preset-directory", type=Path, default=PRESET_DIRECTORY)
    parser.add_argument("--seed", type=int, default=1, help="of the presets")
    parser.add_argument("--random", nargs=2, type=int, metavar=("START", "STOP"))
    parser.add_argument("--half-size", action="store_true", help="random benches of 300 × 400 panel pixels")
    parser.add_argument("--output-directory", type=Path, help="keeps the workspaces, and reuses their calibrations")
    args = parser.parse_args()
    if args.random:
        options = HALF_SIZE_OPTIONS if args.half_size else ""
        benches = ((f"random-{seed}", SimulatorTruth(seed, options)) for seed in range(*args.random))
    elif (args.preset_directory / "lab_benches.py").exists():
        sys.path.insert(0, str(args.preset_directory))
        names = args.presets or [*importlib.import_module("lab_benches").PRESETS, "camera:5"]
        benches = ((name, PresetTruth(name, args.seed)) for name in names)
    else:
        print(f"Skipped: {args.preset_directory} has no presets.")
        return 0
    miss_count = 0
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, truth in benches:
            workspace = Path(args.output_directory or temporary_directory) / name.replace(":", "-")
            figures = evaluate_bench(workspace, truth)
            rounded = {key: round(float(x), 4) if isinstance(x, float) else x for key, x in figures.items()}
            print(json.dumps({"bench": name} | rounded), flush=True)
            miss_count += bool(figures["missed"])
    return int(miss_count > 0)


if __name__ == "__main__":
    sys.exit(main())
