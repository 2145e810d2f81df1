"""The metrics that whole-panel jobs report, compared with the simulator's ground truth on harder bench families."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import whole_panel_truth as truth
from benchmarks.families import format_bench_file
from benchmarks.whole_panel import create_small_arrays, ensure_calibration, get_simulation, measure_wavefront
from holo_lab import HoloLabError, Lab
from holo_lab.models.aperture.sampling import sample_gaussian_mixtures
from holo_lab.models.numerics.metrics import compute_nrmse


def _format_percentage(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.2%}"


def compare_spot_reports(lab: Lab) -> None:
    for name, array in list(create_small_arrays(lab).items())[::2]:
        for feedback in (0, 2):
            lab.idle()
            try:
                result = lab.spots(array, feedback=feedback)
            except HoloLabError as error:
                print(f"  {name:9} {feedback} corrections: {error}")
                continue
            spread, error_px, _ = truth.evaluate_spots(get_simulation(lab), result.levels, array.xy)
            print(
                f"  {name:9} {feedback} corrections: spread {spread:.2%} true, "
                f"{_format_percentage(result.predicted_spread)} predicted, "
                f"{_format_percentage(result.measured_spread)} measured; max error {error_px:.2f} px true, "
                f"{result.measured_offset_px or np.nan:.2f} measured",
                *result.notes,
            )


def compare_shape_reports(lab: Lab) -> None:
    readout = lab.calibration.geometry.readout
    targets = sample_gaussian_mixtures(3, readout.roi.width, readout.full_scale, np.random.default_rng(0))
    for feedback in (0, 2):
        lab.idle()
        results = lab.propose(targets, method="free", feedback=feedback)
        images = [
            get_simulation(lab).compute_noise_free_image(result.levels, readout.roi, readout.exposure_s)
            for result in results
        ]
        actual = np.mean([compute_nrmse(image, result.target) for image, result in zip(images, results, strict=True)])
        predicted, measured = np.mean([(result.predicted_nrmse, result.measured_nrmse) for result in results], axis=0)
        print(
            f"  free, {feedback} corrections: NRMSE {actual:.3f} true, {predicted:.3f} predicted, {measured:.3f} "
            f"measured; {sum(not result.reachable for result in results)} of {len(results)} infeasible"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=("paper", "harsh", "other"))
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where calibrations are kept between runs")
    parser.add_argument("--lens-errors", action="store_true", help="add distortion and aberration over the field")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for seed in args.seeds:
            print(args.family, seed)
            directory = (args.keep or Path(temporary)) / f"{args.family}-{seed}"
            directory.mkdir(parents=True, exist_ok=True)
            lens = "[camera.options]" + "\nlens_errors = true" * args.lens_errors
            (directory / "bench.toml").write_text(
                format_bench_file(args.family, seed).replace("[camera.options]", lens)
            )
            with Lab(directory) as lab:
                try:
                    for part in (ensure_calibration, measure_wavefront, compare_spot_reports, compare_shape_reports):
                        part(lab)
                except HoloLabError as error:
                    print("  failed:", error)


if __name__ == "__main__":
    main()
