"""A wide field of 225 simulated frames on every core, or on CUDA: `python -m benchmarks.ptychography_large`.

A new process reads the HDF5 file, reconstructs it and saves the result, as `holo-lab fp reconstruct` does. Times are
elapsed seconds. The sample is periodic, which makes it cheap to simulate; the tiles do not share that period.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PERIOD_PX = 256
COMPARISON_PX = 336
"""The width of the field, of four tiles, on which CUDA is compared with the CPU."""


def reconstruct_file(path: Path, device: str, thread_count: int | None) -> None:
    """Save the result in a directory beside `path`, and print the time at which each stage ended as JSON."""
    from holo_lab.app.io.result_writer import ResultWriter
    from holo_lab.app.ptychography import result_files
    from holo_lab.app.ptychography.dataset import read_ptylab
    from holo_lab.models.ptychography import reconstruction

    reconstruction._MIN_CUDA_PIXEL_COUNT = 0 if device == "cuda" else float("inf")
    reconstruction._MAX_THREAD_COUNT = thread_count or reconstruction._MAX_THREAD_COUNT
    end_times = {"imports": time.time()}
    dataset = read_ptylab(path, path.parent)
    end_times["reading"] = time.time()

    def record_stage(progress) -> None:
        end_times.setdefault("LED check, torch", time.time())
        end_times["other tiles" if progress.stage == "tiles" else "first tile"] = time.time()

    result = reconstruction.reconstruct_sample(dataset.frames, dataset.scan, on_progress=record_stage)
    end_times["blending"] = time.time()
    writer = ResultWriter(path.with_suffix(""), result_files.RECONSTRUCTION_RESULT, result_files.RECONSTRUCTION_FILES)
    with writer.open_transaction() as staging_directory:
        result_files.write_reconstruction(result, dataset, staging_directory)
    end_times["saving"] = time.time()
    usage = resource.getrusage(resource.RUSAGE_SELF)
    gpu_bytes = sys.modules["torch"].cuda.max_memory_reserved() if "torch" in sys.modules else 0
    summary = (
        f"{result.tile_count} tiles, {usage.ru_utime + usage.ru_stime:.0f} CPU s, {usage.ru_maxrss / 1e6:.2f} GB, "
        f"{gpu_bytes / 1e9:.2f} GB on the GPU, residual {result.residual:.4f}"
    )
    print(json.dumps([end_times, summary]))


def simulate_period():
    """Return the stated geometry, the counts (225, PERIOD_PX, PERIOD_PX) and the true object of one period."""
    import numpy as np

    from holo_lab.models.ptychography.geometry import LedArrayPose
    from tests.support import ptychograms

    scan = ptychograms.create_led_array(15)
    truth = ptychograms.create_specimen(PERIOD_PX * scan.upsampling)
    true_scan, pupil = scan.apply_pose(LedArrayPose(3e-4, -5e-4, 0.01)), ptychograms.create_aberrated_pupil(0.7)
    intensity = ptychograms.simulate_frames(truth, true_scan, scan.upsampling, pupil)
    return scan, np.random.default_rng(0).poisson(2e4 * intensity).astype(np.uint16), truth


def benchmark_field(period, frame_px: int, device: str, args) -> None:
    """Print the time of each stage, and the errors of the first and of the last period of the result."""
    import h5py
    import numpy as np

    from tests.support import ptychograms

    scan, counts, truth = period
    with tempfile.TemporaryDirectory(dir=args.directory) as directory:
        path = ptychograms.write_ptylab_file(Path(directory, "field.hdf5"), None, scan)
        with h5py.File(path, "a") as file:
            stack = file.create_dataset("ptychogram", (len(counts), frame_px, frame_px), np.uint16)
            for index, frame in enumerate(counts):
                stack[index] = np.pad(frame, (0, frame_px - PERIOD_PX), "wrap")
        command = [sys.executable, "-m", __spec__.name, "--file", path, "--device", device]
        start_s = time.time()
        output = subprocess.check_output([*command, "--threads", str(args.threads or 0)])
        elapsed_s, (end_times, summary) = time.time() - start_s, json.loads(output)
        sample, size = np.load(path.with_suffix("") / "object.npy", "r"), len(truth)
        pairs = (sample[:size, :size], truth), (sample[-size:, -size:], np.roll(truth, -len(sample), (0, 1)))
        psnr_db = ", ".join(f"{ptychograms.compute_amplitude_psnr_db(*pair):.1f}" for pair in pairs)
        error_rad = ", ".join(f"{ptychograms.compute_phase_error_rad(*pair):.3f}" for pair in pairs)
    durations = zip(end_times, np.diff([start_s, *end_times.values()]), strict=True)
    print(f"{frame_px}² on {device}: {elapsed_s:.1f} s; {summary}; amplitude {psnr_db} dB; phase {error_rad} rad RMS")
    print("  " + "; ".join(f"{stage} {seconds:.1f} s" for stage, seconds in durations), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[2048], help=f"frame widths, over {PERIOD_PX}")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: CUDA if present, compared with the CPU")
    parser.add_argument("--threads", type=int, help="the most threads for tiles")
    parser.add_argument("--directory", help="for the temporary files, 6 GB at 2048")
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.file:
        return reconstruct_file(args.file, args.device, args.threads)
    from holo_lab.models.whole_panel.array_backend import select_array_backend

    period, device = simulate_period(), args.device or ("cpu" if select_array_backend().device == "cpu" else "cuda")
    if device == "cuda" and not args.device:
        for compared_device in ("cpu", "cuda"):
            benchmark_field(period, COMPARISON_PX, compared_device, args)
    for frame_px in args.sides:
        benchmark_field(period, frame_px, device, args)


if __name__ == "__main__":
    main()
