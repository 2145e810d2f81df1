"""A long acquisition with drift, and what follows it: `python -m benchmarks.soak DIRECTORY`.

Rates are per second of this process's own CPU time, so that other work on the machine does not show as a trend.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np

from holo_lab import Job, Lab
from holo_lab.models.aperture.sampling import PHASE_SAMPLE_COUNT
from tests.support.benches import TINY_BENCH_TOML, get_simulation

_INTERVAL_COUNT = 10


def read_memory_mb() -> float:
    """Return the anonymous resident memory in MB. Linux only."""
    resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE") / 1e6


def profile_stage(label: str, stage: str, pair_count: int, run_job) -> None:
    """Call `run_job(job)`, and print the rate and the memory in each tenth of its stage `stage`."""
    samples: dict[int, tuple[float, float, float]] = {}

    def record_sample(progress) -> None:
        if progress.stage == stage and (interval := _INTERVAL_COUNT * progress.done // progress.total) not in samples:
            samples[interval] = pair_count * progress.done / progress.total, time.process_time(), read_memory_mb()

    start_s = time.process_time()
    run_job(Job(record_sample))
    completed_counts, seconds, memory = np.array(list(samples.values())).T
    print(f"{label}: {time.process_time() - start_s:.0f} s")
    print("  pairs a second:", *np.rint(np.diff(completed_counts) / np.diff(seconds)).astype(int))
    print("  MB:", *np.rint(memory).astype(int), flush=True)


def measure_frame_rate(lab: Lab) -> float:
    """Return the simulator's frames per CPU second, each with a new hologram and a frame of the ROI."""
    with lab.open_compensated_bench() as compensated_bench:
        holograms = [compensated_bench.encoder.encode_spot(np.array([offset, 0.0])) for offset in range(10)]
        start_s = time.process_time()
        for levels in holograms * 100:
            compensated_bench.bench.measure_image(levels, compensated_bench.readout)
    return 1000 / (time.process_time() - start_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a new directory; the run keeps 7 GB there")
    parser.add_argument("--pairs", type=int, default=1_500_000)
    parser.add_argument("--paper-bench", action="store_true", help="instead of a tiny bench; 50 kB a pair")
    args = parser.parse_args()
    args.directory.mkdir(parents=True)
    if not args.paper_bench:
        (args.directory / "bench.toml").write_text(TINY_BENCH_TOML)
    with Lab(args.directory) as lab:
        lab.calibrate(whole_panel=False)
        print(f"The simulator gives {measure_frame_rate(lab):.0f} frames a second.")
        profile_stage(
            "acquire",
            "acquiring",
            args.pairs,
            lambda job: lab.acquire("soak", args.pairs // PHASE_SAMPLE_COUNT, job=job),
        )
        start_s = time.perf_counter()
        with lab.workspace.open_dataset("soak") as dataset:
            pair_count, opened_s = len(dataset), time.perf_counter()
            for pair_id in np.random.default_rng(0).integers(dataset.next_id, size=200):
                dataset.read_batch([pair_id])
            print(f"{pair_count} pairs open in {opened_s - start_s:.3f} s", end="; ")
            print(f"any one is read in {(time.perf_counter() - opened_s) / 200 * 1e3:.2f} ms.")
            log = dataset.read_drift_log()
        days = get_simulation(lab).clock.now() / 86_400
        print(
            f"In {days:.1f} days the beam drifted {np.hypot(log[-1].x_px, log[-1].y_px):.1f} px, and was held within "
            f"{max(entry.error_px for entry in log):.2f} px by references in {len(log) / pair_count:.1%} of the frames."
        )
        profile_stage(
            "export", "exporting", pair_count, lambda job: lab.export("soak", args.directory / "soak.h5", job)
        )
        profile_stage("train", "training cvae", pair_count, lambda job: lab.train("cvae", job=job, epochs=1))


if __name__ == "__main__":
    main()
