"""Every figure and verdict of spot arrays, beside the simulator's light, over seeded random requests."""

import argparse
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import scipy

from benchmarks import whole_panel_truth as truth
from benchmarks.families import format_bench_file
from holo_lab import Lab, Spots
from holo_lab.app.whole_panel.spot_result import SpotResult
from holo_lab.core.records import Roi
from holo_lab.drivers.simulated.state import SimulationState
from holo_lab.models.whole_panel.traps.layout import compute_layout
from tests.support.benches import SMALL_BENCH_TOML

REQUEST_KINDS = ("wide", "close", "scattered", "unequal", "faint", "merged", "stacked")
"""`faint` has weights up to 1:1000, `merged` an unresolved pair, and `stacked` two overlapping planes."""
_SHOT_NOISE, _DARK_NOISE = 0.004, 0.003
"""The allowance for an 8-bit camera's noise, relative to the brightest spot's power."""
_LENS_OPTIONS = "[camera.options]\nlens_errors = true"


@dataclass(frozen=True)
class SpotTruth:
    """The simulator's light for n spots."""

    relative_power: np.ndarray
    """(n,): the main lobe's power over the weight, in the spot's own focal plane."""
    offset_px: np.ndarray
    """(n,)"""
    efficiency: float
    """The fraction of the modulated light that is in the main lobes."""
    ghost_strength: float | None
    """At the reported position. None if that is off the sensor."""

    @property
    def spread(self) -> float:
        return float(self.relative_power.std() / self.relative_power.mean())


def draw_request(lab: Lab, kind: str, rng: np.random.Generator) -> Spots:
    """Draw spots of one of `REQUEST_KINDS` that are on the sensor, addressable and clear of the zero order."""
    panel, simulation = lab.panel.get_context().panel, lab.session.bench.camera.simulation
    radius_px, size_xy = panel.psf.radius_px, np.array(simulation.options.sensor_shape[::-1])
    while True:
        centre_xy, (columns, rows) = rng.uniform(0, size_xy), rng.integers(3, 7, 2)
        pitch_px = radius_px * rng.uniform(*{"close": (1.35, 2.2), "stacked": (3.5, 5)}.get(kind, (2.2, 5)))
        spots = rng.choice([Spots.square, Spots.hexagonal])(columns, rows, pitch_px, centre_xy, rng.uniform(0, 90))
        if kind in ("scattered", "faint"):
            spots = spots[rng.permutation(len(spots))[: rng.integers(3, 10)]]
            spots = spots.shift_positions(rng.uniform(-0.12, 0.12, spots.xy.shape) * pitch_px)
        if kind in ("unequal", "faint"):
            spots = replace(spots, weight=(10 if kind == "unequal" else 1000) ** rng.random(len(spots)))
        if kind == "merged":
            spots = Spots.at(np.vstack([spots.xy, spots.xy[0] + radius_px * rng.uniform(0.2, 0.8, 2)]))
        if kind == "stacked":
            spots = Spots.at(np.vstack([spots.xy, spots.xy[:3] + radius_px]), [0] * len(spots) + [1.5] * 3)
        is_inside = (np.minimum(spots.xy, size_xy - spots.xy) > 2.5 * radius_px).all()
        is_reachable = compute_layout(panel, spots, None).is_reachable.all()
        if is_inside and is_reachable and not panel.is_on_zero_order(spots.xy, 1.5).any():
            return spots


def measure_truth(lab: Lab, result: SpotResult) -> SpotTruth:
    """Show `result` on the simulator, and integrate its light. Main lobes end halfway to the nearest resolved spot."""
    simulation, spots = lab.session.bench.camera.simulation, result.traps.requested
    lobe_radius_px, ghost = truth.compute_lobe_radius_px(simulation), result.ghost
    ghost_xy = np.array([[ghost.x, ghost.y]] if ghost else []).reshape(-1, 2)
    ghost_xy = ghost_xy[(np.minimum(ghost_xy, simulation.options.sensor_shape[::-1] - ghost_xy) > 8).all(axis=1)]
    window = truth.compute_window(simulation, np.vstack([spots.xy, ghost_xy]))
    coordinates = np.column_stack([spots.xy, 1e3 * spots.z])
    gaps_px = scipy.spatial.KDTree(coordinates).query(coordinates, 2)[0][:, 1]
    is_merged = gaps_px < 1.2 * lobe_radius_px
    power, offset_px, ghost_power, total = np.zeros(len(spots)), np.zeros(len(spots)), None, 0.0
    for z_waves in np.unique(spots.z):
        light, in_plane = _compute_light(simulation, result.levels, window, z_waves), spots.z == z_waves
        xy = spots.xy[in_plane] - window[:2]
        power[in_plane], offset_px[in_plane] = truth.integrate_lobes(
            simulation, light, xy, np.min(gaps_px[~is_merged], initial=np.inf) / 2, ~is_merged[in_plane]
        )
        distance_px = scipy.spatial.KDTree(xy).query(np.argwhere(np.ones(window.shape))[:, ::-1])[0]
        total += light.ravel() @ np.clip(lobe_radius_px + 0.5 - distance_px, 0, 1)
        if z_waves == 0 and len(ghost_xy):
            ghost_power = truth.integrate_lobes(simulation, light, ghost_xy - window[:2])[0][0]
    return SpotTruth(
        relative_power=power / spots.weight,
        offset_px=offset_px,
        efficiency=total / (1 - abs(simulation.panel.unmodulated) ** 2),
        ghost_strength=None if ghost_power is None else ghost_power * len(spots) / total,
    )


def _compute_light(simulation: SimulationState, levels: np.ndarray, window: Roi, z_waves: float) -> np.ndarray:
    """Return the settled power fractions in `window`, as if the camera were moved to the depth `z_waves`."""
    panel, shape = simulation.panel, simulation.options.panel_shape
    y, x = ((np.arange(size) - (size - 1) / 2) / (min(shape) / 2) for size in shape)
    illumination = panel.illumination.copy()
    panel.illumination[:] *= np.exp(-2j * np.pi * np.sign(panel.response_rad[-1]) * z_waves * (x**2 + y[:, None] ** 2))
    for shown in (levels ^ 1, levels):  # the simulator recomputes only the pixels that change
        simulation.show_levels(shown)
        simulation.clock.sleep(1.0)
    light = simulation.compute_power_fractions(window)
    panel.illumination[:] = illumination
    return light


def is_spread_close(reported: float, actual: float, noise: float = 0.0) -> bool:
    """Return whether two spreads agree within a factor of 1.5 or 0.2 points, with `noise` allowed for."""
    return actual / 1.5 <= reported <= 1.5 * np.hypot(actual, noise) or abs(reported - actual) <= 0.002 + noise


def check_report(result: SpotResult, actual: SpotTruth, lobe_radius_px: float) -> dict[str, bool]:
    """Return, for each figure and verdict that `result` has, whether it agrees with the light."""
    checks = {"efficiency": 0.8 < actual.efficiency / result.efficiency < 1.1}
    checks["predicted_spread"] = is_spread_close(result.predicted_spread or np.nan, actual.spread)
    if actual.ghost_strength is not None and result.ghost:
        checks["ghost"] = abs(result.ghost.strength - actual.ghost_strength) < max(actual.ghost_strength / 3, 0.01)
    ratio = actual.relative_power / np.median(actual.relative_power)
    is_wrong = np.abs(np.log(ratio)).max() > np.log(1.7) or actual.offset_px.max() > lobe_radius_px
    checks["verdict"] = not (is_wrong and result.reachable and not result.notes)
    if result.measured_power is not None and result.measured_spread is not None:
        is_measured = np.isfinite(result.measured_power)
        dimming = (weight := result.traps.requested.weight[is_measured]).max() / weight
        noise = float(np.sqrt(np.mean(_SHOT_NOISE**2 * dimming + (_DARK_NOISE * dimming) ** 2)))
        seen = replace(actual, relative_power=actual.relative_power[is_measured])
        checks["measured_spread"] = is_spread_close(result.measured_spread, seen.spread, noise)
        is_far = not is_spread_close(result.measured_spread, result.predicted_spread or np.nan, 0.003)
        checks["comment"] = bool(result.notes) or not is_far
        if result.measured_offset_px is not None:
            offset_px = actual.offset_px[is_measured & (result.traps.requested.z == 0)].max(initial=0)
            checks["offset"] = abs(result.measured_offset_px - offset_px) < max(offset_px / 2, 0.08 * lobe_radius_px)
    return checks


def compare_requests(lab: Lab, request_count: int, seed: int = 0, is_verbose: bool = False) -> None:
    """Print how many reports agree with the light: without a frame, with one, and after two corrections."""
    rng, simulation = np.random.default_rng(seed), lab.session.bench.camera.simulation
    modes = {"no frame": {"measure": False}, "one frame": {}, "2 corrections": {"feedback": 2}}
    passed, counted = ({mode: Counter[str]() for mode in modes} for _ in range(2))
    spreads: dict[str, list[tuple[float, float]]] = {mode: [] for mode in modes}
    for index in range(request_count):
        spots = draw_request(lab, kind := REQUEST_KINDS[index % len(REQUEST_KINDS)], rng)
        for mode, options in modes.items():
            lab.idle()
            lab.panel.check_drift()
            actual = measure_truth(lab, result := lab.spots(spots, **options))
            checks = check_report(result, actual, truth.compute_lobe_radius_px(simulation))
            spreads[mode].append((result.predicted_spread or np.nan, actual.spread))
            counted[mode].update(checks.keys())
            passed[mode].update(name for name, is_true in checks.items() if is_true)
            if is_verbose and not all(checks.values()):
                failures = [name for name, is_true in checks.items() if not is_true]
                print(
                    f"  {index} {kind}, {mode}: {failures}; true spread "
                    f"{actual.spread:.2%}, offset {actual.offset_px.max():.2f} px, efficiency {actual.efficiency:.0%}, "
                    f"ghost {actual.ghost_strength or np.nan:.1%}; {' '.join(result.summary().split())}"
                )
    for mode in modes:
        print(f"  {mode}:", ", ".join(f"{name} {passed[mode][name]}/{count}" for name, count in counted[mode].items()))
        misses = [(predicted, true) for predicted, true in spreads[mode] if not is_spread_close(predicted, true)]
        print(
            f"    null {sum(np.isnan(predicted) for predicted, _ in misses)}, true / predicted spread in misses",
            np.round(sorted(true / predicted for predicted, true in misses if predicted > 0), 2),
            f"median true spread {np.median([true for _, true in spreads[mode]]):.2%}",
        )
    pairs = zip(spreads["no frame"], spreads["2 corrections"], strict=True)
    losses = [f"{before:.2%} to {after:.2%}" for (_, before), (_, after) in pairs if after > 1.1 * before + 0.001]
    print("  made worse by feedback:", ", ".join(losses) or "none")


def count_attainable_reports(lab: Lab, request_count: int, seed: int = 0, hologram_count: int = 6) -> None:
    """Print how often the true spread agrees with the median true spread of other holograms of the same request.

    That is what a prediction without a frame would score if it knew all but the draw of the hologram's phases.
    """
    rng, agreements = np.random.default_rng(seed), []
    for index in range(request_count):
        spots = draw_request(lab, REQUEST_KINDS[index % len(REQUEST_KINDS)], rng)
        results = (lab.spots(spots, measure=False, seed=hologram_seed) for hologram_seed in range(hologram_count))
        spreads = np.array([measure_truth(lab, result).spread for result in results])
        agreements += [is_spread_close(np.median(np.delete(spreads, i)), spread) for i, spread in enumerate(spreads)]
    print(f"  other holograms' true spread predicts {sum(agreements)}/{len(agreements)}")


def main() -> None:
    from benchmarks.whole_panel import ensure_calibration  # imports slmsuite

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=("paper", "harsh", "other"))
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--requests", type=int, default=42)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where calibrations are kept between runs")
    parser.add_argument("--small", action="store_true", help="use the tests' 256×192 panel, which is much quicker")
    parser.add_argument("--verbose", action="store_true", help="list each report that disagrees")
    parser.add_argument("--attainable", action="store_true", help="score a predictor that knows the light instead")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for seed in args.seeds:
            print(args.family, seed)
            directory = (args.keep or Path(temporary)) / f"{args.family}-{seed}"
            directory.mkdir(parents=True, exist_ok=True)
            text = format_bench_file(args.family, seed)
            if args.small:
                text = SMALL_BENCH_TOML.format(options=f"seed = {seed}\nharsh = {str(args.family == 'harsh').lower()}")
            (directory / "bench.toml").write_text(text.replace("[camera.options]", _LENS_OPTIONS))
            with Lab(directory) as lab:
                ensure_calibration(lab)
                if args.attainable:
                    count_attainable_reports(lab, args.requests, seed)
                else:
                    compare_requests(lab, args.requests, seed, args.verbose)


if __name__ == "__main__":
    main()
