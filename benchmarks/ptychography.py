"""Fourier ptychography on one core, compared with two other solvers: `python -m benchmarks.ptychography [PART...]`.

Times are CPU seconds. The paper's trained networks are compared by `holo-lab fp experiment`.
"""

import argparse
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from skimage.data import data_dir
from threadpoolctl import threadpool_limits

from holo_lab.app.ptychography.dataset import read_ptylab
from holo_lab.app.ptychography.methods import create_method
from holo_lab.app.ptychography.options import PAPER_OVERLAPS_PERCENT
from holo_lab.core.errors import InputError
from holo_lab.core.images import convert_to_luminance, read_image
from holo_lab.models.ptychography.forward_model import MicroscopeModel, crop_or_pad_centred, to_sample, to_spectrum
from holo_lab.models.ptychography.frame_stack import FrameStack
from holo_lab.models.ptychography.geometry import LedArrayPose
from holo_lab.models.ptychography.metrics import score_reconstruction
from holo_lab.models.ptychography.reconstruction import reconstruct_sample
from holo_lab.models.ptychography.solvers.automatic import NO_FREE_PARAMETERS, AutomaticSolver
from holo_lab.models.ptychography.solvers.boundary_models import PeriodicMicroscope
from holo_lab.models.ptychography.solvers.loss import compute_residual, fit_gain_and_background
from holo_lab.models.ptychography.synthetic_objects import FRAME_PX, create_paper_scan
from tests.support import ptychograms

TARGET_RESIDUAL = 0.105
HOLDOUT_STRIDE = 8
UNSEEN_PHOTOGRAPHS = ("motorcycle_left.png", "moon.png", "page.png", "microaneurysms.png")
"""Of scikit-image. No test, training run or setting uses them: keep it so."""


def compute_fitted_residual(microscope, spectrum, measured) -> float:
    predicted = microscope.predict_amplitudes(crop_or_pad_centred(spectrum, microscope.object_px))
    return compute_residual(fit_gain_and_background(predicted, measured), measured)


def restore_saved_model(result, scan):
    """Return the periodic microscope and the spectrum that object.npy, pupil.npy and the pose define."""
    size = len(result.pupil)
    microscope = MicroscopeModel.create_ideal(scan.apply_pose(result.pose), size, upsampling=len(result.sample) // size)
    return replace(microscope, pupil=result.pupil), to_spectrum(result.sample)


def time_default_method(frames, scan, has_reached_target):
    """Return the seconds until `has_reached_target(progress)`, which is untimed, the total, and the result."""
    start_s, reached_s = time.process_time(), np.inf

    def check_progress(progress):
        nonlocal start_s, reached_s
        now_s = time.process_time()
        if reached_s == np.inf and has_reached_target(progress):
            reached_s = now_s - start_s
        start_s += time.process_time() - now_s

    result = reconstruct_sample(frames, scan, on_progress=check_progress)
    return reached_s, time.process_time() - start_s, result


def benchmark_blood_smear(args) -> None:
    from benchmarks.ptychography_baselines import iter_fpm_rs, iter_quasi_newton_solver

    if not ptychograms.BLOOD_SMEAR.exists():
        return print(f"Skipped: there is no {ptychograms.BLOOD_SMEAR}.")
    dataset = read_ptylab(ptychograms.BLOOD_SMEAR / "green.hdf5")
    frames, scan = dataset.frames, dataset.scan
    measured = frames.read_amplitudes((0, 0), frames.shape[0])
    print(f"| blood smear | s to a residual of {TARGET_RESIDUAL} | s in all | last residual |\n|---|---|---|---|")
    reached_s, seconds, result = time_default_method(
        frames, scan, lambda progress: progress.build_partial_result().residual <= TARGET_RESIDUAL
    )
    print(f"| default | {reached_s:.3f} | {seconds:.1f} | {result.residual:.4f} |")
    saved_residual = compute_fitted_residual(*restore_saved_model(result, scan), measured)
    print(f"| default, scored again from its files | | | {saved_residual:.4f} |")
    baselines = {"plain solver, 20 passes": iter_quasi_newton_solver(scan, measured, 20)}
    if args.fpm_rs:
        baselines["fpm-rs, 50 passes"] = iter_fpm_rs(args.fpm_rs, scan, measured, (1, 2, 3, 4, 6, 9, 14, 22, 50))
    for name, steps in baselines.items():
        reached = "never"
        for seconds, *state in steps:
            if reached == "never" and compute_fitted_residual(*state, measured) <= TARGET_RESIDUAL:
                reached = f"{seconds:.3f}"
        print(f"| {name} | {reached} | {seconds:.1f} | {compute_fitted_residual(*state, measured):.4f} |")

    is_held_out = np.arange(scan.frame_count) % HOLDOUT_STRIDE == HOLDOUT_STRIDE // 2
    fit_indices, holdout_indices = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    default_model = restore_saved_model(
        reconstruct_sample(FrameStack(map(frames.read_image, fit_indices)), scan.select_frames(fit_indices)), scan
    )
    *_, (_, baseline_microscope, spectrum) = iter_quasi_newton_solver(
        scan.select_frames(fit_indices), measured[fit_indices], 20
    )
    print(
        f"\n| residual of {len(holdout_indices)} frames left out | all | bright field | dark field |\n|---|---|---|---|"
    )
    groups = (
        holdout_indices,
        holdout_indices[scan.off_axis_radii[holdout_indices] < 1],
        holdout_indices[scan.off_axis_radii[holdout_indices] >= 1],
    )
    for name, (microscope, estimate) in (
        ("default", default_model),
        ("plain solver", (baseline_microscope.with_scan(scan), spectrum)),
    ):
        values = (
            compute_fitted_residual(microscope.select_frames(group), estimate, measured[group]) for group in groups
        )
        print(f"| {name} | " + " | ".join(f"{value:.4f}" for value in values) + " |")


def benchmark_unknown_optics(args) -> None:
    print("| seed | pupil correlation | amplitude dB | with both known | with both taken as stated | s |")
    print("|---" * 6 + "|")
    nominal_scan = ptychograms.create_led_array(9)
    for seed in range(args.seeds):
        rng = np.random.default_rng(seed)
        pose = LedArrayPose(*rng.uniform(-1e-3, 1e-3, 2), np.radians(rng.uniform(-3, 3)), rng.uniform(0.95, 1.05))
        true_scan = nominal_scan.apply_pose(pose)
        pupil = ptychograms.create_aberrated_pupil(rng.choice((-1, 1)) * rng.uniform(0.6, 1.2))
        images, truth = ptychograms.simulate_noisy_frames(true_scan, seed=seed, pupil=pupil)
        frames, start_s = FrameStack(images), time.process_time()
        result = reconstruct_sample(frames, nominal_scan)
        seconds = time.process_time() - start_s
        solver = AutomaticSolver(frames.read_amplitudes((0, 0), 64), lambda *_: None)
        known, ideal = (
            MicroscopeModel.create_ideal(scan, 64, True, len(truth) // 64) for scan in (true_scan, nominal_scan)
        )
        known = replace(known, pupil=pupil(*known.pupil_yx).astype(np.complex64))
        samples = (
            result.sample,
            *(
                solver.run_to_convergence(solver.fit_nominal_microscope(microscope), NO_FREE_PARAMETERS).visible_sample
                for microscope in (known, ideal)
            ),
        )
        decibels = " | ".join(f"{ptychograms.compute_amplitude_psnr_db(sample, truth):.1f}" for sample in samples)
        correlation = ptychograms.compute_pupil_correlation(result.pupil, true_scan, pupil)
        print(f"| {seed} | {correlation:.3f} | {decibels} | {seconds:.1f} |")


def benchmark_wrong_geometries(args) -> None:
    """State one right and one wrong geometry for each of ten simulated microscopes."""
    errors = {
        "NA × 1.4": lambda scan: replace(scan, na=1.4 * scan.na),
        "NA × 0.6": lambda scan: replace(scan, na=0.6 * scan.na),
        "pixel × 1.5": lambda scan: replace(scan, pixel_m=1.5 * scan.pixel_m),
        "pixel × 0.5": lambda scan: replace(scan, pixel_m=0.5 * scan.pixel_m),
        "wavelength × 1.25": lambda scan: replace(scan, wavelength_m=1.25 * scan.wavelength_m),
        "height × 2": lambda scan: replace(scan, height_m=2 * scan.height_m),
        "pitch × 2.5": lambda scan: replace(scan, positions_m=2.5 * scan.positions_m),
        "mirrored": lambda scan: replace(scan, positions_m=scan.positions_m * [-1, 1]),
        "LEDs shuffled": lambda scan: replace(scan, positions_m=np.random.default_rng(0).permutation(scan.positions_m)),
        "another microscope": lambda scan: replace(scan, na=0.2, pixel_m=5e-7, height_m=0.06),
    }

    def describe_outcome(frames, scan, truth) -> str:
        try:
            result = reconstruct_sample(FrameStack(frames), scan)
        except InputError as error:
            return f"rejected: ...{str(error).split('Check')[-1][:40]}"
        sample = to_sample(crop_or_pad_centred(to_spectrum(result.sample), len(truth)))
        return f"{ptychograms.compute_amplitude_psnr_db(sample, truth):.1f} dB, {len(result.warnings)} warnings"

    print("| error | as it is | with the error |\n|---|---|---|")
    for seed, (name, apply_error) in enumerate(errors.items()):
        rng = np.random.default_rng(seed)
        scan = replace(ptychograms.create_led_array(7, rng.uniform(4e-3, 6e-3)), pixel_m=rng.uniform(1e-6, 1.8e-6))
        frames, truth = ptychograms.simulate_noisy_frames(
            scan.apply_pose(LedArrayPose(*rng.uniform(-5e-4, 5e-4, 2))),
            size=48,
            seed=seed,
            pupil=ptychograms.create_aberrated_pupil(rng.uniform(-1, 1)),
            photons=10 ** rng.uniform(2.5, 4.5),
            phase_rad=rng.uniform(0, 3),
        )
        outcomes = (describe_outcome(frames, stated, truth) for stated in (scan, apply_error(scan)))
        print(f"| {name} | {' | '.join(outcomes)} |", flush=True)


def iter_paper_problems(overlap: int, count: int | None = None):
    from holo_lab.app.ptychography.experiment import create_test_objects
    from holo_lab.models.ptychography.learned.networks import to_complex_sample

    microscope = PeriodicMicroscope.create_ideal(create_paper_scan(overlap), FRAME_PX)
    photographs = [convert_to_luminance(read_image(Path(data_dir, name))) for name in UNSEEN_PHOTOGRAPHS]
    for truth in create_test_objects(photographs)[:count]:
        yield (
            FrameStack(microscope.predict_amplitudes(to_spectrum(to_complex_sample(truth))) ** 2),
            microscope.scan,
            truth,
        )


def score_method(method: str, frames, scan, truth) -> np.ndarray:
    """Return the PSNR of amplitude and of phase in dB, and the CPU seconds."""
    start_s = time.process_time()
    sample = reconstruct_sample(frames, scan, create_method(method, {})).sample
    seconds = time.process_time() - start_s
    return np.array([*score_reconstruction(sample, truth)[2:4], seconds])


def compare_with_projections(args) -> None:
    print("| overlap | ap: amplitude, phase dB, s | default | least gain on one object |\n" + "|---" * 4 + "|")
    for overlap in args.overlaps:
        scores = np.array(
            [[score_method(name, *problem) for name in ("ap", "auto")] for problem in iter_paper_problems(overlap)]
        )
        cells = *scores.mean(axis=0), np.diff(scores[..., :2], axis=1).min(axis=(0, 1))
        print(f"| {overlap}% | " + " | ".join(", ".join(f"{value:.1f}" for value in cell) for cell in cells) + " |")


def compare_with_cdip(args) -> None:
    print("| overlap | cDIP: amplitude, phase dB, s | default: s to match both | s in all |\n" + "|---" * 4 + "|")
    for overlap in (40, 65):
        ((frames, scan, truth),) = iter_paper_problems(overlap, 1)
        cdip_scores = score_method("cdip", frames, scan, truth)

        def matches_cdip(progress, truth=truth, cdip_scores=cdip_scores):
            sample = progress.get_preview()[0]
            return sample.shape == truth[0].shape and all(score_reconstruction(sample, truth)[2:4] >= cdip_scores[:2])

        reached_s, seconds, _ = time_default_method(frames, scan, matches_cdip)
        print("| {}% | {:.1f}, {:.1f}, {:.0f} | {:.1f} | {:.1f} |".format(overlap, *cdip_scores, reached_s, seconds))


PARTS = {
    "blood": benchmark_blood_smear,
    "optics": benchmark_unknown_optics,
    "geometry": benchmark_wrong_geometries,
    "ap": compare_with_projections,
    "cdip": compare_with_cdip,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--fpm-rs", metavar="PYTHON", help="an interpreter that has fpm-rs")
    parser.add_argument("--seeds", type=int, default=4, help="of `optics`")
    parser.add_argument("--overlaps", type=int, nargs="+", default=PAPER_OVERLAPS_PERCENT, help="of `ap`")
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    for name in args.parts or PARTS:
        with threadpool_limits(1):
            PARTS[name](args)
        print(flush=True)


if __name__ == "__main__":
    main()
