"""The long fault campaign: `python -m benchmarks.faults`. It exits with 1 if any invariant is violated."""

import argparse
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

from holo_lab import Lab
from tests.support.benches import write_small_bench
from tests.support.fault_injection import run_case
from tests.support.fault_scenarios import CASES, SCENARIOS, prepare_workspace


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    args = parser.parse_args()
    case_counts, failure_count = Counter(), 0
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        with Lab(write_small_bench(directory / "calibrated")) as lab:
            lab.calibrate(whole_panel=False)
        prepare_workspace(directory / "calibrated", directory)
        for seed in range(args.first_seed, args.first_seed + args.faults):
            rng = np.random.default_rng([seed, 1])
            job = args.jobs[seed % len(args.jobs)]  # every job gets the same number of faults
            fault = str(rng.choice([fault for kind, fault in CASES if kind == job]))
            case_counts[job] += 1
            try:
                run_case(directory, job, fault, seed)
            except Exception:
                failure_count += 1
                print(f"Seed {seed}, {fault} during {job}:\n{traceback.format_exc(limit=-2)}", flush=True)
            if case_counts.total() % 50 == 0 or case_counts.total() == args.faults:
                print(
                    f"{failure_count} of {case_counts.total()} faults violated an invariant. Jobs: {dict(case_counts)}",
                    flush=True,
                )
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
