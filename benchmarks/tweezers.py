"""Rearrangement and step times, judged by the simulator's light during switching, beside an earlier release.

Run it on one thread (OMP_NUM_THREADS=1). `--baseline` is a directory from which the earlier `holo_lab` imports.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import numpy as np
import scipy

from benchmarks import tweezers_step_time
from benchmarks import tweezers_truth as truth
from benchmarks.whole_panel import SPREAD_TOLERANCE, create_large_array
from benchmarks.whole_panel_peer import SlmsuiteRunner
from holo_lab import HoloLabError, Job, Lab, RemoteClient, Spots
from holo_lab.core.records import Roi
from holo_lab.models.whole_panel.rendering.kernels import PixelKernels
from holo_lab.models.whole_panel.rendering.loader import CPU_KERNEL_LOADER
from holo_lab.ui.remote.client import RemoteError
from holo_lab.ui.remote.server import RemoteServer
from tests.support.benches import get_simulation

PITCH_PX, CENTRE_XY, DUMP_XY = 20, np.array([330, 300]), (330, 130)
ARRAY, TARGET = Spots.square(10, 10, PITCH_PX, CENTRE_XY), Spots.square(7, 7, PITCH_PX, CENTRE_XY + PITCH_PX / 2)
BENCH_TEMPLATE = '[slm]\ndriver = "simulated"\n[camera]\ndriver = "simulated"\n[camera.options]\nfast_panel = {}\n'
BASELINE_MOVE = """
import json, sys, tempfile
from holo_lab import Lab
with tempfile.TemporaryDirectory() as directory, Lab(directory) as lab:
    start, end = json.loads(sys.argv[1])
    lab.spots(start, measure=False)
    lab.session.bench.slm.show = lambda levels: None
    print(lab.panel.move(end, live=True).seconds)
"""


def draw_occupancy(site_count: int, seed: int) -> np.ndarray:
    """Return a loading of 55% of the sites."""
    return np.random.default_rng(seed).permutation(site_count) < round(0.55 * site_count)


def assign_atoms(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and the ends of the assignment with the least squared distance."""
    atoms_xy = ARRAY.xy[draw_occupancy(len(ARRAY), seed)]
    rows, columns = scipy.optimize.linear_sum_assignment(scipy.spatial.distance.cdist(atoms_xy, TARGET.xy) ** 2)
    return atoms_xy[rows], TARGET.xy[columns]


def run_baseline(baseline: Path, *arguments: str) -> float:
    """Run Python with the earlier release, and return the number that it prints."""
    environment, command = os.environ | {"PYTHONPATH": str(baseline)}, [sys.executable, "-P", *arguments]
    return float(subprocess.run(command, env=environment, check=True, capture_output=True).stdout)


def measure_rearrangement(lab: Lab, seed: int, max_dip: float, dump_xy: tuple[int, int] | None) -> str:
    """Rearrange live, replay the holograms on the simulator, and return a line of results."""
    simulation, array = get_simulation(lab), lab.spots(ARRAY, measure=False)
    holograms = [array.levels]
    job = Job(lambda progress: progress.done and holograms.append(lab.display.levels))
    result = lab.rearrange(array, draw_occupancy(len(ARRAY), seed), TARGET, max_dip=max_dip, dump=dump_xy, job=job)
    ratios = truth.measure_depth_ratios(simulation, [*holograms, lab.display.levels], result.trajectory, result.rate_hz)
    tau_s, waist_px = truth.compute_mean_time_constant_s(simulation), truth.compute_waist_px(simulation)
    length = np.hypot(*np.subtract(*assign_atoms(seed)).T).max() / waist_px
    limit = (15 + 5 * length if max_dip <= 0.1 else 10 + 3 * length) * (1 if dump_xy else 2)
    image = simulation.compute_power_fractions(Roi.from_shape(simulation.options.sensor_shape))
    depth, (y, x) = scipy.ndimage.map_coordinates(image, TARGET.xy.T[::-1], order=1).mean(), np.indices(image.shape)
    image[np.hypot(x - simulation.pointing.zero_order_xy[0], y - simulation.pointing.zero_order_xy[1]) < 60] = 0
    image[np.maximum(np.abs(x - TARGET.xy[24, 0]), np.abs(y - TARGET.xy[24, 1])) < 3.5 * PITCH_PX] = 0
    return (
        f"τ {tau_s * 1e3:.1f} ms, {result.rate_hz:g} Hz, seed {seed}, max_dip {max_dip}, dump {dump_xy}: "
        f"{result.steps} steps, {result.seconds:.3f} s = {result.seconds / tau_s:.0f} τ (target {limit:.0f}); "
        f"dip {1 - ratios.min():.1%} (predicted {result.predicted_dip:.1%}), rise {ratios.max() - 1:.1%} "
        f"({result.predicted_rise:.1%}); {result.min_distance_px / waist_px:.2f} waists apart; spare peak "
        f"{image.max() / depth:.2f} traps ({result.spare_light.strength:.2f})"
    )


def compare_wrap_postponement(lab: Lab) -> str:
    """Replay one rearrangement as it is, and with each pixel using the whole stroke before it wraps."""
    array, phase_rad = lab.spots(ARRAY, measure=False), lab.panel.get_context().panel.twin.phase_rad
    trajectory = lab.panel.plan_rearrangement(array, draw_occupancy(len(ARRAY), 0), TARGET, dump=DUMP_XY)
    plain = [array.levels, *(step.levels for step in trajectory.iter_steps())]
    postponed, centred_rad = plain[:1], phase_rad - phase_rad[-1] / 2
    for index, levels in enumerate(plain[1:], 2):
        limit_rad = np.interp(len(plain) - index, [0, 12], [np.pi, centred_rad[-1]])  # it ends as `plain` does
        wrapped_rad = centred_rad[levels]
        nearest_rad = wrapped_rad + 2 * np.pi * np.rint((centred_rad[postponed[-1]] - wrapped_rad) / (2 * np.pi))
        target_rad = np.where(np.abs(nearest_rad) <= limit_rad, nearest_rad, wrapped_rad)
        postponed.append(np.rint(np.interp(target_rad, centred_rad, np.arange(len(phase_rad)))).astype(levels.dtype))
    parts, xy = [], trajectory.compute_positions()[..., :2]
    for name, holograms in (("plain", plain), ("postponed", postponed)):
        ratios = truth.measure_depth_ratios(get_simulation(lab), holograms, xy, trajectory.rate_hz, 1)
        wrap_count = sum(np.mean(np.abs(centred_rad[b] - centred_rad[a]) > np.pi) for a, b in pairwise(holograms))
        parts.append(f"{name}: {wrap_count:.2f} wraps a pixel, dip {1 - ratios.min():.1%}")
    return f"a stroke of {phase_rad[-1] / np.pi:.2f}π; {'; '.join(parts)}"


def measure_latency(width: int, height: int) -> str:
    """Return the time from the occupancy of 1,024 sites to the first hologram. The later shots are medians."""
    with tweezers_step_time.open_array(width, height, 1024) as (lab, spots, pitch), RemoteServer(lab, 0) as server:
        array, centre_xy, times_s = lab.display.result, spots.xy.mean(axis=0), []
        target, dump_xy = Spots.square(22, 22, pitch, centre_xy), centre_xy + np.array([20 * pitch, 0])
        client, parts = RemoteClient(server.token_file, urlsplit(server.url).port), []
        (worker := threading.Thread(target=server.process_commands, args=[job := Job()])).start()

        def record_hologram(levels: np.ndarray) -> None:
            times_s.append(time.process_time())
            if len(times_s) == 6:
                raise InterruptedError

        def time_shot(seed: int, uses_http: bool) -> tuple[float, float]:
            lab.session.bench.slm.show = lambda levels: None
            lab.show(array)
            times_s.clear()
            lab.session.bench.slm.show, occupancy = record_hologram, draw_occupancy(1024, seed)
            start_s = time.process_time()
            with suppress(HoloLabError, RemoteError):
                if uses_http:
                    client.send_command("rearrange", occupancy=occupancy, to=target.xy, dump=dump_xy)
                else:
                    lab.rearrange(None, occupancy, target, dump=dump_xy)
            return times_s[0] - start_s, np.median(np.diff(times_s))

        for name, seeds in (("the first shot", [0]), ("Lab", range(1, 6)), ("HTTP", range(1, 6))):
            latency_s, step_s = np.median([time_shot(seed, name == "HTTP") for seed in seeds], axis=0)
            parts.append(f"{name} {latency_s * 1e3:.0f} ms = {latency_s / step_s:.1f} steps")
        lab.session.bench.slm.show = lambda levels: None
        job.cancel()
        worker.join()
    return f"occupancy in to first hologram out at {width}×{height} (target 5 steps): {', '.join(parts)}"


def compare_even_array(lab: Lab) -> str:
    """Time 1,000 spots with the numpy and with the numba kernels, beside slmsuite on its smallest grid."""
    peer, array, parts = (
        SlmsuiteRunner(lab.session.bench, lab.calibration.geometry.readout),
        create_large_array(lab),
        [],
    )
    peer.set_true_parameters(array.xy)
    peer_s = min(peer.time_convergence(array.xy, 1024, SPREAD_TOLERANCE)[0] for _ in range(3))
    for name, kernels in (("numpy", PixelKernels()), ("numba", CPU_KERNEL_LOADER.get_kernels(0))):
        with patch.object(CPU_KERNEL_LOADER, "get_kernels", return_value=kernels):
            times_s = []
            for seed in range(7):
                start_s = time.process_time()
                lab.panel.prepare_spots(array, seed=seed)
                times_s.append(time.process_time() - start_s)
        parts.append(f"{name} {np.median(times_s):.3f} s = {peer_s / np.median(times_s):.1f}×")
    return f"an even array of 1,000 spots, against {peer_s:.2f} s (target 6): {', '.join(parts)}"


def measure_drag_times(width: int, height: int) -> str:
    """Return the CPU time from `drag` to its hologram, for one of nine traps: the first time, and the median."""
    with tweezers_step_time.open_array(width, height, 9) as (lab, spots, pitch):
        array, parts = lab.display.result, []
        for name, rate_hz in (("jump", None), ("glide", 30)):
            lab.show(array)
            times_s = [time.process_time()]
            for index in range(1, 21):
                lab.panel.drag(spots.shift_positions(np.eye(9)[:, :1] * [-index * pitch / 20, 0]), rate_hz)
                times_s.append(time.process_time())
            parts.append(
                f"{name} {(times_s[1] - times_s[0]) * 1e3:.0f} ms, then {np.median(np.diff(times_s)) * 1e3:.0f}"
            )
    return f"a dragged trap at {width}×{height}: {'; '.join(parts)}"


def compare_step_times(case: tuple[int, int, int], baseline: Path | None) -> str:
    """Return a line on the step time for (width, height, trap count), and on that of `baseline`."""
    step_times_s, baseline_times_s = [], []
    for _ in range(2):  # in turns, so that both meet the same load
        step_times_s.append([tweezers_step_time.measure_step_time(*case, crosstalk) for crosstalk in (0.0, 0.15)])
        if baseline:
            baseline_times_s.append(run_baseline(baseline, tweezers_step_time.__file__, *map(str, case)))
    step_s, coupled_s = np.min(step_times_s, axis=0)
    text = (
        "one step at {}×{}, {} traps: ".format(*case) + f"{step_s * 1e3:.1f} ms ({coupled_s * 1e3:.1f} with crosstalk)"
    )
    if baseline:
        baseline_s = min(baseline_times_s)
        text += f", against {baseline_s * 1e3:.1f} ms: {baseline_s / step_s:.1f}× (target {6 if case[2] == 100 else 4})"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--cache", type=Path, help="a directory that keeps the calibrations between runs")
    parser.add_argument("--parts", nargs="+", default=["default", "fast", "steps", "latency"])
    args = parser.parse_args()
    for name, cases in (
        ("default", [(0, 0.1, DUMP_XY), (1, 0.1, DUMP_XY), (2, 0.2, DUMP_XY), (3, 0.1, None)]),
        ("fast", [(4, 0.1, DUMP_XY)]),
    ):
        if name not in args.parts:
            continue
        with tempfile.TemporaryDirectory() as temporary_directory:
            (directory := Path(args.cache or temporary_directory, name)).mkdir(parents=True, exist_ok=True)
            (directory / "bench.toml").write_text(BENCH_TEMPLATE.format(json.dumps(name == "fast")))
            with Lab(directory) as lab:
                lab.panel.prepare_renderer()
                if not lab.workspace.calibrations.exists():
                    lab.calibrate()
                print(lab.panel.get_context().dynamics)
                for case in cases:
                    print(measure_rearrangement(lab, *case), flush=True)
                if name == "default":
                    print(compare_wrap_postponement(lab), compare_even_array(lab), sep="\n", flush=True)
    if args.baseline and "default" in args.parts:
        seconds = run_baseline(args.baseline, "-c", BASELINE_MOVE, json.dumps([xy.tolist() for xy in assign_atoms(0)]))
        print(f"the baseline moves the atoms of seed 0 in {seconds:.1f} s, and cannot release the other traps")
    if "steps" in args.parts:
        for case in ((1272, 1024, 100), (1920, 1200, 100), (1272, 1024, 1000), (1920, 1200, 1000)):
            print(compare_step_times(case, args.baseline), flush=True)
    if "latency" in args.parts:
        print(measure_latency(1272, 1024), measure_latency(1920, 1200), sep="\n")
        print(measure_drag_times(1920, 1200))


if __name__ == "__main__":
    main()
