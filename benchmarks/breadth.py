"""Times every feature, at two sizes, through the command line and through `Lab`: `python -m benchmarks.breadth`.

A command's baseline is the same job in a `Lab` that is already open, so the difference is its start-up time. Both
include the simulator's computation. With `--desktop`, the desktop benchmark runs afterwards.
"""

import argparse
import contextlib
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from holo_lab import Lab
from holo_lab.models.aperture.sampling import sample_gaussian_mixtures

BLOOD_SMEAR = Path(__file__).parents[2] / "shared" / "data" / "blood-smear" / "green.hdf5"


def write_inputs(lab: Lab, seed: int) -> None:
    """Write the targets, images and spot lists to the current directory."""
    rng, centre_xy = np.random.default_rng(seed), lab.calibration.geometry.readout.roi.centre_xy
    for count in (1, 10):
        np.save(f"targets{count}.npy", sample_gaussian_mixtures(count, 100, 100, rng))
    blobs = Image.fromarray(sample_gaussian_mixtures(1, 100, 100, rng)[0].clip(0, 255).astype(np.uint8))
    for side_px in (300, 3000):
        blobs.resize((side_px, side_px)).save(f"picture{side_px}.png")
    for count in (20, 200):
        grid_indices = np.indices((17, 17)).reshape(2, -1).T[rng.permutation(17**2)[:count]]
        np.savetxt(f"spots{count}.csv", centre_xy + 18 * (grid_indices - 8), delimiter=",", header="x,y", comments="")


def iter_features() -> Iterator[tuple[str, object]]:
    """Yield each feature as a command line and as the equivalent call on a `Lab`."""
    yield "calibrate --refresh", lambda lab: lab.refresh()
    yield "doctor", lambda lab: lab.doctor()
    for n in (50, 500):
        name = f"set{n}"
        yield f"acquire {name} --patterns {n}", lambda lab, name=name, n=n: lab.acquire(name, n)
        yield f"export {name} out.npz", lambda lab, name=name: lab.export(name, "out.npz")
        yield f"train cvae --data {name} --epochs 2", lambda lab, name=name: lab.train("cvae", name, epochs=2)
    yield "merge both set50 set500", lambda lab: lab.merge("both", ["set50", "set500"])
    yield "models", lambda lab: lab.models()
    for file, method in [
        *((f"picture{side_px}.png", "twin") for side_px in (300, 3000)),
        *((f"targets{n}.npy", method) for method in ("twin", "fast", "expert", "cvae") for n in (1, 10)),
        ("picture300.png", "free"),
    ]:
        yield (
            f"propose {file} --method {method} --out out",
            lambda lab, file=file, method=method: lab.propose(file, "out", method=method),
        )
    for n in (20, 200):
        yield f"spots spots{n}.csv --out out", lambda lab, n=n: lab.spots(f"spots{n}.csv", "out")
    for n in (2, 20):
        yield (
            f"evaluate --method twin --targets {n}",
            lambda lab, n=n: lab.evaluate_and_report(None, n, methods=["twin"]),
        )
    if BLOOD_SMEAR.exists():
        yield "fp reconstruct smear.hdf5 --out fp", lambda lab: lab.fp.reconstruct("smear.hdf5", "fp")


def time_call(function, *args, **options) -> float:
    """Return the wall time of one call, in seconds."""
    start_s = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - start_s


def time_command(command_line: str) -> float:
    """Return the wall time of one `holo-lab` process, in seconds."""
    command = [sys.executable, "-m", "holo_lab", "--workspace", "commands", *shlex.split(command_line)]
    return time_call(subprocess.run, command, check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="seed of the inputs")
    parser.add_argument("--desktop", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), Lab("calls") as lab:
        write_inputs(lab, args.seed)
        if BLOOD_SMEAR.exists():
            Path("smear.hdf5").symlink_to(BLOOD_SMEAR)
        else:
            print(f"Ptychography is skipped: {BLOOD_SMEAR} does not exist.")
        print(f"| command | command line, s | `Lab`, s |\n|---|---|---|\n| `--help` | {time_command('--help'):.2f} | |")
        lab.refresh()  # loads torch
        for command_line, call in iter_features():
            lab.idle()
            command_s, call_s = time_command(command_line), time_call(call, lab)
            print(f"| `{command_line.split(' --out')[0]}` | {command_s:.2f} | {call_s:.2f} |", flush=True)
    if args.desktop:
        subprocess.run([sys.executable, "-m", "benchmarks.desktop"], check=True)


if __name__ == "__main__":
    main()
