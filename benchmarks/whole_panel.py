"""Whole-panel methods compared with slmsuite, on a simulated bench with distortion and field-dependent aberration.

Both are evaluated on the simulator's noise-free intensity. Times are CPU times of one thread.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import whole_panel_truth as truth
from benchmarks.whole_panel_peer import SlmsuiteRunner
from holo_lab import Lab, Spots
from holo_lab.drivers.simulated.state import SimulationState
from holo_lab.models.aperture.sampling import sample_gaussian_mixtures
from holo_lab.models.numerics.metrics import compute_nrmse
from holo_lab.models.whole_panel.rendering.loader import CPU_KERNEL_LOADER

BENCH_TEMPLATE = """
[slm]
driver = "simulated"
pixel_pitch_um = {pitch_um}
[camera]
driver = "simulated"
[camera.options]
panel_shape = {shape}
focal_length_mm = {focal_mm}
lens_errors = true
harsh = {harsh}
seed = {seed}
"""
# A smaller pixel pitch with a shorter focal length gives the same field of view.
PANELS = {
    "800x600": {"shape": [600, 800], "pitch_um": 20, "focal_mm": 250},
    "1920x1200": {"shape": [1200, 1920], "pitch_um": 8, "focal_mm": 100},
}
PITCH_PX, SPREAD_TOLERANCE = 30, 0.01


def get_simulation(lab: Lab) -> SimulationState:
    """Return the state of the simulator behind `lab`."""
    return lab.session.bench.camera.simulation


def create_small_arrays(lab: Lab) -> dict[str, Spots]:
    """Create 5×5 arrays at the ROI and in the sensor's four corners, by name."""
    rows, columns = get_simulation(lab).options.sensor_shape
    pitch_px = max(PITCH_PX, 4 * truth.compute_lobe_radius_px(get_simulation(lab)))
    margin_px = 3 * pitch_px
    centres = {
        "ROI": np.clip(
            lab.calibration.geometry.readout.roi.centre_xy, margin_px, (columns - margin_px, rows - margin_px)
        )
    }
    for index, (x, y) in enumerate(
        (x, y) for y in (margin_px, rows - margin_px) for x in (margin_px, columns - margin_px)
    ):
        centres[f"corner {index + 1}"] = np.array([x, y])
    return {name: Spots.square(5, 5, pitch_px, centre) for name, centre in centres.items()}


def create_large_array(lab: Lab) -> Spots:
    """Create 1,000 spots in the half of the sensor that does not contain the zero order."""
    simulation = get_simulation(lab)
    rows, columns = simulation.options.sensor_shape
    return Spots.square(
        50, 20, 20, (columns / 2, 210 if simulation.pointing.zero_order_xy[1] > rows / 2 else rows - 210)
    )


def print_spot_metrics(name: str, metrics: tuple[float, float, float]) -> None:
    print(
        f"  {name:48} spread {metrics[0]:6.2%}  max error {metrics[1]:5.2f} px  efficiency {metrics[2]:.1%}", flush=True
    )


def ensure_calibration(lab: Lab) -> None:
    """Run whichever of the aperture and whole-panel calibrations the workspace lacks."""
    if not lab.calibrations():
        lab.calibrate()
    if not lab.panel.get_context().panel_calibration:
        lab.panel.calibrate()


def measure_wavefront(lab: Lab) -> None:
    """Print the true Strehl ratio across the field, before and after correction."""
    simulation, record = get_simulation(lab), lab.panel.get_context().panel_calibration
    twin, pixels = record.twin, [np.arange(size) - (size - 1) / 2 for size in record.twin.shape]
    print(f"wavefront: {record.frames} further frames, {record.seconds:.0f} s of computing", *record.notes)
    for name, spots in create_small_arrays(lab).items():
        xy = spots.xy.mean(axis=0)
        pupil = truth.compute_pupil(simulation, xy)
        correction = twin.wavefront_rad + twin.evaluate_polynomial(twin.field.compute_aberration(xy), *pixels)
        before, after = truth.compute_strehl_ratio(pupil), truth.compute_strehl_ratio(pupil * np.exp(-1j * correction))
        print(f"  {name:10} Strehl {before:.3f} uncorrected, {after:.3f}")


def measure_peer_calibration(lab: Lab) -> None:
    """Print the accuracy and the frame count of slmsuite's calibrations."""
    peer, arrays = SlmsuiteRunner(lab.session.bench, lab.calibration.geometry.readout), create_small_arrays(lab)
    for name, run_calibration in (
        (
            "geometry, max error in px",
            lambda: peer.calibrate_geometry(np.vstack([spots.xy for spots in arrays.values()])),
        ),
        ("wavefront, Strehl", lambda: peer.calibrate_wavefront(arrays["ROI"].xy.mean(axis=0))),
    ):
        start_frame_count = lab.session.bench.frame_count
        try:
            outcome = f"{run_calibration():.3f}"
        except (RuntimeError, ValueError) as error:
            outcome = f"failed: {error}"
        print(
            f"slmsuite's own {name}: {outcome} ({lab.session.bench.frame_count - start_frame_count} frames)", flush=True
        )


def measure_spots(lab: Lab, with_peer: bool = True) -> None:
    """Print the uniformity, position error and efficiency of spot arrays, with and without feedback."""
    simulation, peer = get_simulation(lab), SlmsuiteRunner(lab.session.bench, lab.calibration.geometry.readout)
    for name, array in (create_small_arrays(lab) | {"1,000 spots": create_large_array(lab)}).items():
        print(name)
        correction_count, grid_size = (2, None) if len(array) < 100 else (3, 2048)
        for feedback in (0, correction_count):
            lab.idle()
            print_spot_metrics(
                f"holo-lab, {feedback} corrections",
                truth.evaluate_spots(simulation, lab.spots(array, feedback=feedback).levels, array.xy),
            )
        if with_peer and name in ("ROI", "corner 4", "1,000 spots"):
            holograms: list[np.ndarray] = []
            peer.set_true_parameters(array.xy)
            peer.optimize_spots(array.xy, grid_size, 8, holograms.append)
            for count in (0, correction_count, 8):
                print_spot_metrics(
                    f"slmsuite, with true parameters, {count} corrections",
                    truth.evaluate_spots(simulation, holograms[count], array.xy),
                )


def measure_speed(lab: Lab) -> None:
    """Time the path from a spot list to grey levels whose predicted spread is below 1%."""
    peer = SlmsuiteRunner(lab.session.bench, lab.calibration.geometry.readout)
    CPU_KERNEL_LOADER.load_now()
    min_grid_size = 2 ** int(np.ceil(np.log2(max(get_simulation(lab).options.panel_shape))))
    for array in (create_small_arrays(lab)["ROI"], create_large_array(lab)):
        peer.set_true_parameters(array.xy)
        times = []
        for seed in range(5):
            start_s = time.process_time()
            lab.panel.prepare_spots(array, seed=seed)
            times.append(time.process_time() - start_s)
        print(f"{len(array)} spots: holo-lab {np.median(times):.3f} s")
        for grid_size in (min_grid_size, 2 * min_grid_size, None)[: 3 if len(array) < 100 else 2]:
            seconds, iteration_count = peer.time_convergence(array.xy, grid_size, SPREAD_TOLERANCE)
            grid = f"grid of {grid_size}" if grid_size else "no grid"
            ratio = seconds / np.median(times)
            print(f"  slmsuite, {grid:14} {seconds:6.2f} s, {iteration_count} iterations: {ratio:.1f} times")


def measure_dragging(lab: Lab) -> None:
    """Drag one of ten traps, and sample their powers three times per step while the liquid crystal switches."""
    bench, simulation, centre_xy = (
        lab.session.bench,
        get_simulation(lab),
        create_small_arrays(lab)["ROI"].xy.mean(axis=0),
    )
    for name, start in (("ring", Spots.ring(10, 50, centre_xy)), ("5x2 grid", Spots.square(5, 2, PITCH_PX, centre_xy))):
        for rate_hz in (30, 60):
            end = start.shift_positions(np.array([[4, -15]] + [[0, 0]] * 9))
            window, times, powers = truth.compute_window(simulation, np.vstack([start.xy, end.xy])), [], []
            lab.spots(start, measure=False)
            lab.panel.wait_until_settled()
            has_arrived = False
            while True:
                for _ in range(3):
                    powers.append(
                        truth.integrate_lobes(
                            simulation,
                            simulation.compute_power_fractions(window),
                            lab.panel.traps.requested.xy - window[:2],
                        )[0]
                    )
                    simulation.clock.sleep(1 / rate_hz / 3)
                if has_arrived:
                    break
                start_s, driver_s = time.perf_counter(), bench.busy_s
                has_arrived = lab.panel.drag(end, rate_hz)
                times.append(time.perf_counter() - start_s - (bench.busy_s - driver_s))
            print(
                f"dragging in a {name} at {rate_hz} Hz: "
                f"{np.median(times) * 1e3:.1f} ms an update "
                f"(95%: {np.quantile(times, 0.95) * 1e3:.1f}), {15.5 * rate_hz / len(times):.0f} px/s, "
                f"deepest dip {1 - np.min(powers / powers[0]):.1%}",
                flush=True,
            )


def measure_shapes(lab: Lab) -> None:
    """Print the error of `free` on Gaussian mixtures, and each method's ripple on a flat top."""
    simulation, readout = get_simulation(lab), lab.calibration.geometry.readout
    targets = sample_gaussian_mixtures(20, readout.roi.width, readout.full_scale, np.random.default_rng(0))
    for feedback in (0, 2):
        lab.idle()
        results = lab.propose(targets, method="free", feedback=feedback)
        errors = [
            compute_nrmse(
                simulation.compute_noise_free_image(result.levels, readout.roi, readout.exposure_s), result.target
            )
            for result in results
        ]
        print(
            f"free, 20 Eq. 5 targets, {feedback} corrections: NRMSE mean {np.mean(errors):.3f}, "
            f"worst {max(errors):.3f}; {sum(not result.reachable for result in results)} infeasible; "
            f"{np.median([result.seconds for result in results]):.2f} s each"
        )
    square = np.pad(np.ones((56, 56)), 22)
    for method, feedback in (("free", 0), ("free", 3), ("mraf", 0), ("gs", 0)):
        lab.idle()
        (results,) = lab.propose(square, method=method, feedback=feedback, shape_only=True)
        lab.panel.wait_until_settled()
        fractions = simulation.compute_power_fractions(readout.roi)
        plateau = fractions[28:72, 28:72]
        ripple, efficiency = plateau.std() / plateau.mean(), fractions[22:78, 22:78].sum()
        print(f"56 px flat top, {method}, {feedback} corrections: ripple {ripple:.1%} rms, efficiency {efficiency:.0%}")


PARTS = {
    "wavefront": measure_wavefront,
    "spots": measure_spots,
    "our-spots": lambda lab: measure_spots(lab, with_peer=False),
    "speed": measure_speed,
    "dragging": measure_dragging,
    "shapes": measure_shapes,
    "peer-calibration": measure_peer_calibration,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[part for part in PARTS if part != "our-spots"])
    parser.add_argument("--panel", choices=PANELS, default="800x600")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--harsh", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a workspace whose calibrations are kept between runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = args.keep or Path(temporary)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "bench.toml").write_text(
            BENCH_TEMPLATE.format(**PANELS[args.panel], harsh=str(args.harsh).lower(), seed=args.seed)
        )
        with Lab(directory) as lab:
            ensure_calibration(lab)
            for part in args.parts:
                PARTS[part](lab)


if __name__ == "__main__":
    main()
