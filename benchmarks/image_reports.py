"""The NRMSE and `reachable` that twin, fast and free report, compared with the simulator's noise-free image."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import fft, ndimage

from benchmarks.families import format_bench_file
from holo_lab import Lab, Target
from holo_lab.app.holograms.results import ImageResult
from holo_lab.models.aperture.sampling import PatternSampler, sample_gaussian_mixtures

METHODS = ("twin", "fast", "free")
TARGET_KINDS = ("recorded", "mixture", "pair", "flat top", "bars")
MAX_RATIO, MAX_DIFFERENCE, FEASIBLE_NRMSE = 1.5, 0.01, 0.15


@dataclass(frozen=True)
class ReportComparison:
    """One result beside the truth.

    Attributes:
        true_nrmse: That of the noise-free image.
        noisy_nrmse: `true_nrmse` with the frame's pixel noise added in quadrature, as the reported figures have it.
        fluctuation_nrmse: The rms effect on one frame of the bench's true pointing jitter and power noise.
        blurred_nrmse: The lowest NRMSE of the noise-free image against the target blurred by up to one spot width.
    """

    kind: str
    result: ImageResult
    true_nrmse: float
    noisy_nrmse: float
    fluctuation_nrmse: float
    blurred_nrmse: float

    @property
    def expected_nrmse(self) -> float:
        """The rms NRMSE of a frame."""
        return float(np.hypot(self.noisy_nrmse, self.fluctuation_nrmse))

    def list_errors(self) -> list[str]:
        """Return the names of the reported values that contradict the truth."""
        result, errors = self.result, []
        if not are_close(result.predicted_nrmse, self.expected_nrmse):
            errors.append("predicted_nrmse")
        # One frame's jitter is a single sample: here, from 0 to 2 standard deviations.
        max_nrmse = np.hypot(self.noisy_nrmse, 2 * self.fluctuation_nrmse)
        if not are_close(result.measured_nrmse, np.clip(result.measured_nrmse, self.noisy_nrmse, max_nrmse)):
            errors.append("measured_nrmse")
        if result.reachable and self.blurred_nrmse > FEASIBLE_NRMSE * MAX_RATIO:
            errors.append("reachable")
        if not result.reachable and self.true_nrmse < FEASIBLE_NRMSE / MAX_RATIO:
            errors.append("not reachable")
        if result.is_good and not are_close(result.predicted_nrmse, result.measured_nrmse):
            errors.append("notes")
        return errors

    def __str__(self) -> str:
        result = self.result
        return (
            f"{result.method:5} {self.kind:9} true {self.true_nrmse:.3f}, with noise {self.expected_nrmse:.3f}, "
            f"predicted {result.predicted_nrmse:.3f}, measured {result.measured_nrmse:.3f}, "
            f"reachable {result.reachable}, {len(result.notes)} notes, wrong: {self.list_errors()}"
        )


def are_close(first: float, second: float) -> bool:
    low, high = sorted((first, second))
    return high <= max(MAX_RATIO * low, low + MAX_DIFFERENCE)


def sample_target(lab: Lab, kind: str, rng: np.random.Generator) -> Target:
    geometry = lab.calibration.geometry
    size, full_scale = geometry.encoder.roi_px, geometry.readout.full_scale
    y, x = (np.indices((size, size)) + 0.5) / size - 0.5 - rng.uniform(-0.1, 0.1, (2, 1, 1))
    angle_rad = rng.uniform(0, np.pi)
    x, y = x * np.cos(angle_rad) + y * np.sin(angle_rad), y * np.cos(angle_rad) - x * np.sin(angle_rad)
    if kind == "recorded":
        f = PatternSampler.create_default(geometry.encoder.grid, int(rng.integers(1e6))).sample_pattern(0)[0]
        with lab.open_compensated_bench() as bench:
            return Target(bench.measure_image(f))
    if kind == "mixture":
        image = sample_gaussian_mixtures(1, size, full_scale, rng)[0]
    elif kind == "pair":  # close or overlapping, and unequal
        offset, sigma = rng.uniform(0.02, 0.2), rng.uniform(0.03, 0.08)
        weights = {-offset: 1.0, offset: rng.uniform(0.1, 1)}
        image = sum(weight * np.exp(-((x - centre) ** 2 + y**2) / (2 * sigma**2)) for centre, weight in weights.items())
    elif kind == "flat top":
        image = (np.abs(x) < rng.uniform(0.1, 0.28)) & (np.abs(y) < rng.uniform(0.1, 0.28))
    else:
        image = (np.sin(2 * np.pi * x / rng.uniform(0.06, 0.3)) > 0) & (np.hypot(x, y) < 0.3)
    image = np.asarray(image, np.float32)
    return Target(image / image.max() * np.float32(rng.uniform(0.05, 0.6) * full_scale), bool(rng.random() < 0.5))


def compare_report(lab: Lab, kind: str, target: Target, result: ImageResult) -> ReportComparison:
    geometry, simulation = lab.calibration.geometry, lab.session.bench.camera.simulation
    # A shape may be brighter than the full scale at the calibration's exposure.
    exposure_ratio = min(1.0, 0.5 * geometry.readout.full_scale / result.target.max()) if target.shape_only else 1.0
    image = simulation.compute_noise_free_image(
        result.levels, result.window, geometry.readout.exposure_s * exposure_ratio
    )
    true_nrmse = target.compute_nrmse(image)
    residual = result.measured - Target(image, True).match_brightness(result.measured)
    high_frequencies = fft.dctn(residual, norm="ortho")[len(residual) // 2 :]
    noise_nrmse = np.sqrt(np.mean(high_frequencies**2) * residual.size) / np.linalg.norm(result.target)
    width_px = min(geometry.encoder.panel_shape) if result.method == "free" else geometry.encoder.aperture.width
    spot_px = np.sqrt(abs(np.linalg.det(simulation.pointing.px_per_cycle))) / width_px
    blurred_nrmse = min(
        Target(ndimage.gaussian_filter(target.image, sigma * spot_px), target.shape_only).compute_nrmse(image)
        for sigma in (0, 0.1, 0.25, 0.4)
    )
    pointing, gradient_norm = simulation.pointing, np.linalg.norm(np.gradient(image)) / np.linalg.norm(image)
    fluctuation_nrmse = np.hypot(pointing.jitter_px * gradient_norm, 0 if target.shape_only else pointing.power_noise)
    fluctuation_nrmse *= np.linalg.norm(image) / np.linalg.norm(target.match_brightness(image))
    return ReportComparison(
        kind, result, true_nrmse, np.hypot(true_nrmse, noise_nrmse), fluctuation_nrmse, blurred_nrmse
    )


def iter_comparisons(lab: Lab, request_count: int, seed: int) -> Iterator[ReportComparison]:
    """Yield seeded random requests, cycling through the methods and the kinds of target."""
    rng = np.random.default_rng(seed)
    for index in range(request_count):
        kind, method = TARGET_KINDS[index % len(TARGET_KINDS)], METHODS[index % len(METHODS)]
        target, feedback = sample_target(lab, kind, rng), int(rng.choice([0, 0, 2]))
        lab.idle()
        (result,) = lab.propose(target, method=method, feedback=feedback, seed=index)
        yield compare_report(lab, kind, target, result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="it is calibrated unless it has a calibration")
    parser.add_argument("--family", choices=("paper", "harsh", "other"), help="by default, the built-in bench")
    parser.add_argument("--seed", type=int, default=102)
    parser.add_argument("--requests", type=int, default=60)
    args = parser.parse_args()
    if args.family:
        args.workspace.mkdir(parents=True, exist_ok=True)
        (args.workspace / "bench.toml").write_text(format_bench_file(args.family, args.seed))
    with Lab(args.workspace) as lab:
        if args.family and not lab.calibrations():
            lab.calibrate()
        comparisons = list(iter_comparisons(lab, args.requests, args.seed))
    print(*comparisons, sep="\n")
    for method in METHODS:
        selected = [comparison for comparison in comparisons if comparison.result.method == method]
        ratios = [comparison.result.predicted_nrmse / comparison.expected_nrmse for comparison in selected]
        wrong_count = sum(bool(comparison.list_errors()) for comparison in selected)
        print(
            f"{method}: {wrong_count} of {len(selected)} wrong; predicted / true {min(ratios):.2f} to {max(ratios):.2f}"
        )


if __name__ == "__main__":
    main()
