"""The twin's table, on four families of benches: `python -m benchmarks.twin DIRECTORY`.

Each bench starts uncalibrated. Its metrics are saved in DIRECTORY, so an interrupted run resumes.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.families import FAMILIES, format_bench_file
from benchmarks.free_phase import FreePhaseSolver
from holo_lab import Lab
from holo_lab.core.errors import OpticalSignalError
from holo_lab.models.aperture.sampling import PatternSampler, sample_gaussian_mixtures
from holo_lab.models.aperture.solver import ApertureSolver, Target
from holo_lab.models.numerics.metrics import compute_nrmse

TABLE_ROWS = {
    "frames": ("frames for the calibration", "≤ 150", ".0f"),
    "calibration_s": ("its computing time, s", "≤ 45", ".0f"),
    "floor": ("floor, NRMSE", "", ".3f"),
    "twin": ("`twin`, × floor", "≤ 1.3", ".2f"),
    "twin_s": ("`twin`, s a target", "≤ 0.2", ".3f"),
    "corrected": ("`twin` with two corrections, × floor", "≤ 1.15", ".2f"),
    "untrained": ("`fast` before training, × floor", "", ".2f"),
    "untrained_ms": ("the same, ms at the 95th percentile", "", ".1f"),
    "fast": ("`fast`, × floor", "≤ 1.6", ".2f"),
    "fast_ms": ("the same, ms at the 95th percentile", "≤ 16", ".1f"),
    "train_fast_s": ("`train fast`, s", "≤ 300", ".0f"),
    "eq5": ("`twin` on Eq. 5 targets, NRMSE", "", ".3f"),
    "over_free": ("the same, over free phase", "≤ 1.10", ".2f"),
    "prediction_agreement": ("predicted NRMSE within 0.05 of the measured", "≥ 95%", ".0%"),
    "twin_nrmse": ("`twin`, NRMSE", "", ".3f"),
    "expert": ("expert system, NRMSE", "", ".3f"),
    "cvae": ("cVAE, NRMSE", "", ".3f"),
}


def compute_mean_nrmse(proposals) -> float:
    return float(np.mean([proposal.measured_nrmse for proposal in proposals]))


def measure_calibration(lab: Lab) -> dict:
    start_s = time.perf_counter()
    try:
        calibration = lab.calibrate(whole_panel=False)
    except OpticalSignalError as error:
        return {"rejection_reason": str(error)}
    if calibration.twin is None:
        return {"rejection_reason": calibration.validation.rejection_reason}
    return {
        "frames": calibration.frame_count,
        "calibration_s": time.perf_counter() - start_s - lab.session.bench.busy_s,
    }


def measure_targets(lab: Lab, count: int) -> tuple[np.ndarray, float]:
    """Return `count` measured images, and their noise floor as an NRMSE."""
    sampler = PatternSampler.create_default(lab.calibration.geometry.encoder.grid, seed=31337)
    with lab.open_compensated_bench() as bench:
        first, repeated = (
            np.array([bench.measure_image(sampler.sample_pattern(index)[0]) for index in range(count)])
            for _ in range(2)
        )
    return first, float(compute_nrmse(repeated, first).mean())


def measure_fast_latency_ms(lab: Lab, targets: np.ndarray) -> float:
    sample_f_matrices, encoder, durations_s = lab.get_sampler("fast"), lab.calibration.geometry.encoder, []
    with threadpool_limits(1):
        for index, target in enumerate(targets):
            start_s = time.perf_counter()
            encoder.encode_gray_levels(sample_f_matrices(target, 1, index)[0])
            durations_s.append(time.perf_counter() - start_s)
    return float(np.quantile(durations_s, 0.95) * 1e3)


def measure_twin_method(lab: Lab, count: int) -> dict:
    targets, floor = measure_targets(lab, count)
    twin, geometry = lab.propose(targets, method="twin"), lab.calibration.geometry
    synthetic = sample_gaussian_mixtures(
        count, geometry.encoder.roi_px, geometry.readout.full_scale, np.random.default_rng(5)
    )
    eq5, solver = lab.propose(synthetic, method="twin"), ApertureSolver(lab.calibration.twin, geometry.encoder)
    free = FreePhaseSolver(solver)
    bounds = [
        (Target(p.target).compute_nrmse(solver.predict_image(p.f)), free.compute_best_nrmse(p.target, p.f))
        for p in eq5[: max(count // 4, 5)]
    ]
    return {
        "floor": floor,
        "twin": compute_mean_nrmse(twin) / floor,
        "twin_nrmse": compute_mean_nrmse(twin),
        "twin_s": float(np.mean([proposal.seconds for proposal in twin])),
        "corrected": compute_mean_nrmse(lab.propose(targets, method="twin", feedback=2)) / floor,
        "eq5": compute_mean_nrmse(eq5),
        "over_free": float(np.divide(*np.mean(bounds, axis=0))),
        "prediction_agreement": float(np.mean([abs(p.predicted_nrmse - p.measured_nrmse) <= 0.05 for p in twin + eq5])),
        "expert": compute_mean_nrmse(lab.propose(targets, method="expert")),
    }


def measure_fast_method(lab: Lab, count: int, key: str) -> dict:
    targets, floor = measure_targets(lab, count)
    return {
        key: compute_mean_nrmse(lab.propose(targets, method="fast")) / floor,
        f"{key}_ms": measure_fast_latency_ms(lab, targets),
    }


def measure_cvae_method(lab: Lab, count: int, pattern_count: int) -> dict:
    lab.acquire("pairs", pattern_count)
    lab.train("cvae", "pairs")
    return {"cvae": compute_mean_nrmse(lab.propose(measure_targets(lab, count)[0], method="cvae"))}


def collect_bench_metrics(directory: Path, bench_toml: str, args: argparse.Namespace, train_models: bool) -> dict:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "bench.toml").write_text(bench_toml)
    metrics_path = directory / "metrics.json"
    metrics = json.loads(metrics_path.read_text()) if metrics_path.exists() else {}
    with Lab(directory) as lab:
        steps = {
            "frames": lambda: measure_calibration(lab),
            "floor": lambda: measure_twin_method(lab, args.targets),
            "untrained": lambda: measure_fast_method(lab, args.targets, "untrained"),
        }
        if train_models:
            steps["fast"] = lambda: (
                {"train_fast_s": lab.train("fast").seconds} | measure_fast_method(lab, args.targets, "fast")
            )
            steps["cvae"] = lambda: measure_cvae_method(lab, args.targets, args.patterns)
        for key, step in steps.items():
            if key not in metrics and "rejection_reason" not in metrics:
                metrics |= step()
                metrics_path.write_text(json.dumps(metrics, indent=1))
    return metrics


def print_table(results: dict[str, list[dict]]) -> None:
    print("| | goal | " + " | ".join(results) + " |\n|---|---|" + "---|" * len(results))
    for key, (label, goal, format_spec) in TABLE_ROWS.items():
        columns = [[bench[key] for bench in benches if key in bench] for benches in results.values()]
        print(
            f"| {label} | {goal} | " + " | ".join(format(np.mean(c), format_spec) if c else "" for c in columns) + " |"
        )
    for family, benches in results.items():
        passed = [bench for bench in benches if "rejection_reason" not in bench]
        accurate_count = sum(bench["frames"] <= 500 and bench["twin_nrmse"] <= bench["expert"] / 3 for bench in passed)
        print(
            f"{family}: {len(passed)} of {len(benches)} passed; "
            f"{accurate_count} in 500 frames, to a third of the expert's error"
        )
        for bench in benches:
            if "rejection_reason" in bench:
                print(f"  rejected: {bench['rejection_reason']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--first-seed", type=int, default=102)
    parser.add_argument("--benches", type=int, default=5, help="of each family; twice as many harsh ones")
    parser.add_argument("--trained", type=int, default=5, help="how many of each family train `fast` and a cVAE")
    parser.add_argument("--targets", type=int, default=100)
    parser.add_argument("--patterns", type=int, default=2000, help="for the cVAE, three frames each")
    args = parser.parse_args()
    results: dict[str, list[dict]] = {}
    for family in args.families:
        for index in range(args.benches * (2 if family == "harsh" else 1)):
            seed = args.first_seed + index
            metrics = collect_bench_metrics(
                args.directory / f"{family}-{seed}", format_bench_file(family, seed), args, index < args.trained
            )
            results.setdefault(family, []).append(metrics)
            print(family, seed, {k: round(v, 3) if k in TABLE_ROWS else v for k, v in metrics.items()}, flush=True)
    print_table(results)


if __name__ == "__main__":
    main()
