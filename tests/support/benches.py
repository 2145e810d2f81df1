"""Benches for tests."""

import numpy as np

from holo_lab import Lab
from holo_lab.models.aperture.prediction import ImagePredictor
from holo_lab.models.aperture.sampling import PatternSampler
from holo_lab.models.numerics.metrics import compute_nrmse

# A quarter of the paper's bench in each direction, with the same pattern on a smaller ROI.
SMALL_BENCH_TOML = """
[slm]
driver = "simulated"
settle_ms = 200
[camera]
driver = "simulated"
exposure_ms = 3
[camera.options]
panel_shape = [192, 256]
sensor_shape = [256, 320]
focal_length_mm = 48
{options}
[hologram]
aperture_px = 80
roi_px = 48
"""
TINY_BENCH_TOML = """[slm]
driver = "simulated"
settle_ms = 200
[camera]
driver = "simulated"
exposure_ms = 3
[camera.options]
panel_shape = [128, 160]
sensor_shape = [160, 200]
focal_length_mm = 28
[hologram]
aperture_px = 56
grid = 4
roi_px = 28
"""


def write_small_bench(directory, options=""):
    """`options` are further lines of [camera.options]."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "bench.toml").write_text(SMALL_BENCH_TOML.format(options=options))
    return directory


def get_simulation(lab: Lab):
    return lab.session.bench.camera.simulation


def compute_true_image(lab: Lab, levels):
    readout = lab.calibration.geometry.readout
    return get_simulation(lab).compute_noise_free_image(levels, readout.roi, readout.exposure_s)


def measure_targets(lab: Lab, count, seed=99):
    sampler = PatternSampler.create_default(lab.calibration.geometry.encoder.grid, seed)
    with lab.open_compensated_bench() as bench:
        return [bench.measure_image(sampler.sample_pattern(index)[0]) for index in range(count)]


def compute_twin_error(lab):
    """Return the twin's mean NRMSE against the simulator's noise-free image, on patterns that no calibration uses."""
    calibration, sampler = lab.calibration, PatternSampler.create_default(8, 77)
    predict = ImagePredictor(calibration.twin, calibration.geometry.encoder)
    with lab.open_compensated_bench() as bench:
        patterns = [sampler.sample_pattern(index)[0] for index in range(8)]
        return np.mean(
            [
                compute_nrmse(predict(f, bench.relative_power), compute_true_image(lab, bench.encode_gray_levels(f)))
                for f in patterns
            ]
        )


def assert_pairs_match_simulation(lab: Lab, name, seed=0, confirmed_only=False):
    """Assert that the pairs equal an uninterrupted run's, and that each frame matches its f. Returns the pair count."""
    if name not in lab.workspace.list_dataset_names():
        return 0
    with lab.workspace.open_dataset(name) as dataset:
        if not (count := len(dataset)):
            return 0
        ids = dataset.read_index()[0]
        batch, calibration = dataset.read_batch(ids), lab.calibration
        is_checked = dataset.compute_confirmed_mask(ids) | (not confirmed_only)
    sampler = PatternSampler.create_default(calibration.geometry.encoder.grid, seed)
    expected_f = np.concatenate([sampler.sample_pattern(index) for index in range(count // 3 + 1)])
    np.testing.assert_array_equal(batch.f, expected_f[:count])
    predict = ImagePredictor(calibration.twin, calibration.geometry.encoder)
    expected = np.array([predict(f, power) for f, power in zip(batch.f, batch.power, strict=True)])
    assert compute_nrmse(batch.image, expected)[is_checked].max(initial=0) < 0.17
    return count
