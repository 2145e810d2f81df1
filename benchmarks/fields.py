"""Complex fields, flat tops, pictures and traps in depth, beside the peers, by a bench's noise-free field.

The benches are the default one, and presets of ../shared/benches. Times are CPU times of one thread, and include the
simulator's frames. hologradpy takes part if it can be imported.
"""

import argparse
import logging
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from benchmarks import field_peers as peers
from benchmarks import field_truth as truth
from holo_lab import Lab, Roi, Spots
from holo_lab.models.whole_panel.fields.propagator import FieldPropagator
from holo_lab.models.whole_panel.lattice import compute_pixel_positions

logging.disable(logging.INFO)
SHARED_BENCHES = Path(__file__).resolve().parents[2] / "shared" / "benches"
BENCH_TEMPLATE = """wavelength_nm = {wavelength_nm}
[slm]
driver = "lab_benches:Slm"
settle_ms = 0
options = {{ preset = "{preset}", seed = 1 }}
[camera]
driver = "lab_benches:Camera"
options = {{ preset = "{preset}", seed = 1, power_scale = 1 }}
"""
BEAMS = {
    "LG(0,1)": ("lg", {"p": 0, "l": 1}),
    "LG(1,2)": ("lg", {"p": 1, "l": 2}),
    "HG(2,1)": ("hg", {"m": 2, "n": 1}),
    "flat top": ("square", {}),
}
_TIGHT_WINDOW_FRACTION = 0.7
LARGE_WINDOWS = {"default": Roi(10, 0, 1260, 500), "holoeye": Roi(10, 50, 1264, 632), "iris": Roi(370, 375, 550, 275)}
"""Ten times the area of the picture, or the most that is in the usable field and clear of the zero order."""


class BenchTruth:
    """The true light of the default bench, or of a shared `preset`."""

    def __init__(self, lab: Lab, preset: str) -> None:
        self._is_default, camera = preset == "default", lab.session.bench.camera
        self._bench = camera.simulation if self._is_default else sys.modules["lab_benches"].get_bench(preset, 1)
        self.centre_xy = np.array((365, 280) if self._is_default else self._bench.preset.array_centre_xy, int)

    def compute_field(self, levels: np.ndarray, window: Roi, stride: int) -> np.ndarray:
        """Return the field on every `stride`-th pixel of `window`."""
        if self._is_default:
            return truth.compute_true_field(self._bench, levels, window, stride)
        sensor_xy = np.moveaxis(np.mgrid[window.slices][::-1, ::stride, ::stride], 0, -1)
        pupil = self._bench.compute_field(levels)
        return truth.sum_plane_waves(pupil, self._bench.amplitude, self._convert_to_cycles(sensor_xy))

    def compute_trap_powers(self, levels: np.ndarray, spots: Spots, radius_px: float | None = None) -> np.ndarray:
        """Return the relative power in each trap's main lobe or `radius_px`, in its own plane."""
        if self._is_default:
            return truth.compute_true_trap_powers(self._bench, levels, spots, radius_px)
        preset, pupil = self._bench.preset, self._bench.compute_field(levels)
        radius_px = radius_px or self._bench.zone_px * max(
            1.2 / min(pupil.shape), 1.5 / (np.pi * preset.beam_radius_px[0])
        )
        return truth.sum_lobe_powers(pupil, spots, radius_px, self._convert_to_cycles, preset.fill_factor**0.5)

    def compute_image(self, levels: np.ndarray, window: Roi) -> np.ndarray:
        """Return each pixel's fraction of the modulated light."""
        if not self._is_default:
            return self._bench.compute_intensity(levels, window) / (1 - self._bench.preset.front_reflectance)
        self._bench.show_levels(levels)
        self._bench.clock.sleep(1.0)
        return self._bench.compute_power_fractions(window)

    def _convert_to_cycles(self, sensor_xy: np.ndarray) -> np.ndarray:
        return (sensor_xy - self._bench.preset.zero_order_xy) @ self._bench.cycles_per_px.T


def compute_overlap_bound(lab: Lab, target: np.ndarray, window: Roi) -> float:
    """Return the fraction of the beam that an ideal phase-only SLM could put into the mode `target`, at any fidelity.

    By the Cauchy–Schwarz inequality it is the overlap of the beam's amplitude with the modulus of the mode's transform.
    """
    panel = lab.panel.get_context().panel
    propagator, beam = FieldPropagator(panel, window, 0.0), panel.twin.beam.astype(float)
    grid, mode = propagator.grid, propagator.resample_from_window(target.real)
    mode = (mode + 1j * propagator.resample_from_window(target.imag)) * propagator.window_mask
    transform = propagator.create_plane_transform(*map(compute_pixel_positions, beam.shape))
    overlap = np.sum(beam * np.abs(transform.apply_adjoint(mode.astype(np.complex64)))) ** 2
    return overlap * (grid.y[1] - grid.y[0]) * (grid.x[1] - grid.x[0]) / np.sum(beam**2) / np.sum(np.abs(mode) ** 2)


def compare_beams(lab: Lab, bench: BenchTruth, peer_iteration_count: int) -> None:
    """Print each standard beam's fidelity and efficiency, its bound, and the same figures for the peers."""
    spot_levels = lab.spots(Spots.at(bench.centre_xy), measure=False).levels
    spot_window = Roi(*(bench.centre_xy - 30).tolist(), 60, 60)
    print(f"a focused spot: light {bench.compute_image(spot_levels, spot_window).sum():.1%}")
    for name, (kind, indices) in BEAMS.items():
        parameters = lab.panel.get_beam_parameters(kind, indices)
        target, window = lab.panel.create_beam_target(kind, bench.centre_xy, parameters)
        stride = max(1, window.width // 32)

        def format_run(levels: np.ndarray, targets: list[np.ndarray], window=window, stride=stride) -> str:
            field = bench.compute_field(levels, window, stride)
            fidelity = max(truth.compute_overlap(field, target[::stride, ::stride]) for target in targets)
            return f"true {fidelity:.4f}, light {bench.compute_image(levels, window).sum():.1%}"

        print(f"{name}: {parameters}: bound {compute_overlap_bound(lab, target, window):.1%}")
        side_px = round(_TIGHT_WINDOW_FRACTION * window.width) | 1
        tight_window = Roi(*(bench.centre_xy - side_px // 2).tolist(), side_px, side_px)
        for options in ({}, {"feedback": 2}, {"fidelity": 0.99}, {"window": tight_window}):
            result = lab.beam(kind, bench.centre_xy, **options, **indices)
            reported = f"predicted {result.predicted_fidelity:.4f}, measured {result.measured_fidelity or np.nan:.4f}"
            print(f"{name}: {options}: {format_run(result.levels, [result.target_field], result.window)}, {reported}")
        if peer_iteration_count and "waist" in parameters:
            targets = [
                lab.panel.create_beam_target(kind, bench.centre_xy, indices | {"waist": waist_px}, window=window)[0]
                for waist_px in parameters["waist"] * np.linspace(0.6, 1.4, 17)
            ]
            levels = peers.create_slmsuite_mode(lab, kind, parameters, bench.centre_xy)
            print(f"{name}: slmsuite, at its best waist and sign: {format_run(levels, [*targets, *np.conj(targets)])}")
        if peer_iteration_count and peers.HAS_HOLOGRADPY:
            *_, (seconds, levels) = peers.iter_hologradpy_holograms(
                lab, target, window, peer_iteration_count, method="l-bfgs", uses_transport=False
            )
            print(f"{name}: hologradpy: {format_run(levels, [target])}, {seconds:.1f} s", flush=True)


def evaluate_wide_fields(lab: Lab, bench: BenchTruth) -> None:
    """Print the reported and the true fidelity of one vortex in a large window, and of arrays of vortices."""
    cases = {
        "one vortex": (bench.centre_xy, Roi(*(bench.centre_xy - (150, 100)).tolist(), 300, 200)),
        "4 vortices": (Spots.square(2, 2, 50, bench.centre_xy), None),
        "15 vortices": (Spots.square(5, 3, 110, bench.centre_xy), None),
    }
    for name, (centres, window) in cases.items():
        result = lab.beam("lg", centres, window=window)
        field, target = bench.compute_field(result.levels, result.window, 4), result.target_field[::4, ::4]
        true, best = truth.compute_overlap(field, target), truth.compute_best_tilt_overlap(field, target)
        print(f"{name}, {tuple(result.window)}: true {true:.4f}, {best:.4f} at the best tilt; {result.summary()}")


def create_picture(shape: tuple[int, int]) -> np.ndarray:
    """Return four letters that fill an image of `shape`, with edges blurred by 3 px."""
    picture, scale = Image.new("L", shape[::-1]), min(shape[0] / 200, shape[1] / 400)
    font = ImageFont.load_default(130 * scale)
    ImageDraw.Draw(picture).text((20 * scale, 20 * scale), "HOLO", 255, font, stroke_width=round(4 * scale))
    return np.array(picture.filter(ImageFilter.GaussianBlur(3)), float)


def compute_shape_nrmse(image: np.ndarray, target: np.ndarray) -> float:
    """Return the NRMSE of `image` against `target` at the best brightness."""
    return float(np.sqrt(1 / truth.compute_overlap(image, target) - 1))


def compare_shapes(lab: Lab, bench: BenchTruth, peer_names: list[str], peer_iteration_count: int) -> None:
    """Print the true error against the CPU time, for a flat top and for a picture."""
    letters = create_picture((200, 400))
    cases: dict[str, tuple[np.ndarray, Callable[[np.ndarray], float]]] = {
        "flat top, ripple": (np.pad(np.ones((56, 56)), 22), lambda i: i[28:72, 28:72].std() / i[28:72, 28:72].mean()),
        "picture, NRMSE": (letters, partial(compute_shape_nrmse, target=letters)),
    }
    for name, (target, compute_error) in cases.items():
        window = Roi(*(bench.centre_xy - np.array(target.shape[::-1]) // 2).tolist(), *target.shape[::-1])

        def format_run(seconds: float, levels: np.ndarray, window=window, compute_error=compute_error) -> str:
            image = bench.compute_image(levels, window)
            return f"{compute_error(image):.4f} in {seconds:.2f} s with {image.sum():.0%}"

        for feedback in (0, 3):
            start_s = time.process_time()
            (result,) = lab.propose(target, method="free", shape_only=True, window=window, feedback=feedback)
            print(
                f"{name}: feedback {feedback}: {format_run(time.process_time() - start_s, result.levels)}", flush=True
            )
        start_s = time.process_time()
        levels = lab.panel.draw(target, window).levels
        print(f"{name}: first draw: {format_run(time.process_time() - start_s, levels)}")
        start_s = time.process_time()
        for shift_px in range(1, 11):
            levels = lab.panel.draw(np.roll(target, shift_px - 10, axis=1), window).levels
        print(f"{name}: draw, moving 1 px a call: {format_run((time.process_time() - start_s) / 10, levels)}")
        for peer_name in peer_names if peer_iteration_count else ():
            runs = peers.SHAPE_PEERS[peer_name](lab, target, window, peer_iteration_count)
            print(f"{name}: {peer_name}: {', '.join(format_run(*run) for run in runs)}", flush=True)


def measure_large_windows(lab: Lab, bench: BenchTruth, large_window: Roi) -> None:
    """Print the CPU time, the peak of allocated memory and the true error of the picture, in two windows."""
    for window in (Roi(*(bench.centre_xy - (200, 100)).tolist(), 400, 200), large_window):
        target = create_picture(window.shape)
        tracemalloc.start()
        start_s = time.process_time()
        (result,) = lab.propose(target, method="free", shape_only=True, window=window)
        seconds, peak_mb = time.process_time() - start_s, tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        nrmse = compute_shape_nrmse(bench.compute_image(result.levels, window), target)
        lab.panel.draw(target, window)
        start_s = time.process_time()
        lab.panel.draw(np.roll(target, 1, axis=1), window)
        print(
            f"{window.width}x{window.height}: {seconds:.1f} s, {peak_mb:.0f} MB, NRMSE {nrmse:.3f}, "
            f"draw {time.process_time() - start_s:.2f} s"
        )


def evaluate_traps(lab: Lab, bench: BenchTruth) -> None:
    """Print the uniformity of a vortex's ring, and the spread of three stacked arrays of 25 traps."""
    window, field = Roi(*(bench.centre_xy - 40).tolist(), 80, 80), lab.panel.get_context().panel.twin.field
    holograms = {
        "hand pattern": lab.panel.pattern(blaze_xy=tuple(field.sensor_xy_to_frequency(bench.centre_xy)), vortex=3),
        "trap": lab.spots(Spots.at(bench.centre_xy, charge=3), measure=False).levels,
    }
    for name, levels in holograms.items():
        print(f"vortex of charge 3, {name}: {truth.compute_ring_ratio(bench.compute_image(levels, window)):.3f}")
    spots = Spots.at(np.tile(Spots.square(5, 5, 36, bench.centre_xy).xy, (3, 1)), z=np.repeat([-3, 0, 3], 25))
    for feedback in (0, 2):
        result = lab.spots(spots, feedback=feedback)
        power = bench.compute_trap_powers(result.levels, spots)
        print(f"75 traps, feedback {feedback}: {power.std() / power.mean():.2%}, measured {result.measured_spread:.2%}")
    for name, radius_px in (("the twin's main lobe", lab.panel.read_snapshot().spot_radius_px), ("the centre", 0.5)):
        power = bench.compute_trap_powers(result.levels, spots, radius_px)
        print(f"75 traps, feedback 2, in {name}, of {radius_px:.1f} px: {power.std() / power.mean():.2%}")
    print(f"75 traps, feedback 2: {result.summary()}")


def run_benchmark() -> None:
    """Parse the command line, calibrate a shared bench unless its workspace is, and print the comparisons."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="default", help="default, or a shared preset such as iris")
    parser.add_argument("--workspace", type=Path, help="keeps the calibration between runs")
    parser.add_argument("--benches", type=Path, default=SHARED_BENCHES, help="the directory of lab_benches.py")
    parser.add_argument("--parts", nargs="+", default=["beams", "wide", "shapes", "large", "traps"])
    parser.add_argument("--peers", nargs="*", default=list(peers.SHAPE_PEERS), help="the settings to run on shapes")
    parser.add_argument("--peer-iterations", type=int, default=32, help="0 omits the peers")
    args = parser.parse_args()
    workspace = args.workspace or Path(tempfile.mkdtemp(prefix="fields-"))
    if args.preset != "default":
        if not args.benches.is_dir():
            print(f"Skipped: there is no directory {args.benches}.")
            return
        sys.path.insert(0, str(args.benches))
        from lab_benches import PRESETS

        workspace.mkdir(parents=True, exist_ok=True)
        text = BENCH_TEMPLATE.format(preset=args.preset, wavelength_nm=PRESETS[args.preset].wavelength_nm)
        (workspace / "bench.toml").write_text(text)
    with Lab(workspace) as lab:
        if args.preset != "default" and not lab.calibrations():
            lab.calibrate()
        bench = BenchTruth(lab, args.preset)
        lab.get_compensated_bench()
        if "beams" in args.parts:
            compare_beams(lab, bench, args.peer_iterations)
        if "wide" in args.parts:
            evaluate_wide_fields(lab, bench)
        if "shapes" in args.parts:
            compare_shapes(lab, bench, args.peers, args.peer_iterations)
        if "large" in args.parts and args.preset in LARGE_WINDOWS:
            measure_large_windows(lab, bench, LARGE_WINDOWS[args.preset])
        if "traps" in args.parts:
            evaluate_traps(lab, bench)


if __name__ == "__main__":
    run_benchmark()
