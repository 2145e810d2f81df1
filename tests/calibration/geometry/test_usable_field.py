"""The usable field and the search behind stops, against the simulator's true transmission."""

from contextlib import nullcontext

import numpy as np
import pytest

from benchmarks.calibration_benches import SimulatorTruth, evaluate_bench
from holo_lab import Job, Lab
from holo_lab.app.workspace.calibration_store import find_previous_geometry
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.calibration.geometry.aperture_sizes import get_fixed_sizes
from holo_lab.calibration.geometry.field_map import create_diffuser_levels, measure_field_map
from holo_lab.calibration.geometry.procedure import calibrate_geometry
from holo_lab.core.errors import OpticalSignalError
from holo_lab.core.records import Roi
from holo_lab.models.devices.usable_field import UsableField
from tests.support.benches import get_simulation

SMALL_OPTIONS = "panel_shape = [192, 256]\nsensor_shape = [256, 320]\nfocal_length_mm = 64\n"
BENCH_TOML = '[slm]\ndriver = "simulated"\nsettle_ms = 200\n[camera]\ndriver = "simulated"\n[camera.options]\n'
SENSOR_XY = np.stack(np.meshgrid(np.arange(320), np.arange(256)), axis=-1)


def open_bench(directory, *lines):
    (directory / "bench.toml").write_text(BENCH_TOML + SMALL_OPTIONS + "\n".join(lines))
    return Lab(directory)


def run_geometry(lab):
    return calibrate_geometry(ResumableCapture(lab.session.bench, Job()), nullcontext)


def test_disc_has_closed_form_clearance_outline_and_inscribed_square():
    y, x = np.indices((50, 60)) * 4 + 1.5
    field = UsableField.from_mask(np.hypot(x - 130, y - 90) < 70, 4)
    np.testing.assert_allclose(field.compute_clearance(np.array([[130, 60], [130, 180]])), [40, -20], atol=3)
    (outline,) = field.compute_outlines()
    np.testing.assert_allclose(np.hypot(*(outline - (130, 90)).T), 70, atol=3)
    assert field.compute_half_width(np.array([130, 90]), 2 * np.eye(2)) == pytest.approx(70 / 8**0.5, abs=1.5)
    assert field.contains_window(Roi(90, 50, 80, 80)) and not field.contains_window(Roi(70, 30, 120, 120))


@pytest.mark.parametrize("stop", ["none", "iris", "knife_edge", "block"])
@pytest.mark.parametrize(("angle_deg", "options"), [(0, "seed = 1"), (115, "seed = 2"), (250, "harsh = true")])
def test_field_matches_true_transmission(tmp_path, stop, angle_deg, options):
    with open_bench(tmp_path, f'field_stop = "{stop}"', f"field_stop_deg = {angle_deg}", options) as lab:
        field = measure_field_map(ResumableCapture(lab.session.bench, Job())).usable_field
        true_field = UsableField.from_mask(get_simulation(lab).compute_field_transmission(SENSOR_XY) > 0.5, 1)
    is_wrong = field.contains_points(SENSOR_XY) != true_field.contains_points(SENSOR_XY)
    assert np.abs(true_field.clearance_px[is_wrong]).max(initial=0) < 12  # a spot's diameter
    assert bool(field.compute_outlines()) == (stop != "none")


def test_diffuser_peaks_below_a_probe_spot():
    y, x = np.ogrid[-300:300, -400:400]
    beam = np.exp(-(x**2 + y**2) / 330**2)
    phase_rad = create_diffuser_levels((600, 800), 8, 0) * (2.3 * np.pi / 256)
    intensity = np.abs(np.fft.fft2(beam * np.exp(1j * phase_rad))) ** 2
    intensity[np.ix_(range(-2, 3), range(-2, 3))] = 0  # every hologram has a zero order
    assert intensity.max() < 0.3 * beam[250:350, 350:450].sum() ** 2


def test_iris_bench_meets_targets_on_defaults_and_keeps_its_sizes(tmp_path):
    truth = SimulatorTruth(0, "")
    truth.toml = f'{BENCH_TOML}{SMALL_OPTIONS}field_stop = "iris"\nfield_stop_deg = 200\nfield_stop_size = 0.36'
    figures = evaluate_bench(tmp_path, truth)
    assert figures["missed"] == [], figures
    with Lab(tmp_path) as lab:
        geometry, simulation = lab.calibration.geometry, get_simulation(lab)
        assert simulation.compute_field_transmission(simulation.pointing.zero_order_xy) == 0
        assert simulation.compute_field_transmission(SENSOR_XY[geometry.readout.roi.slices]).min() == 1
        (axes,) = (axes for axes in lab.calibration.plot().axes if axes.get_legend())
        assert axes.get_legend_handles_labels()[1] == ["boundary", "ROI"]
        previous = find_previous_geometry(lab.workspace, geometry.bench)
        sizes = get_fixed_sizes(lab.session.settings.hologram, geometry.bench, previous)
        assert [sizes.aperture_px, sizes.roi_px] == figures["sizes"]


@pytest.mark.parametrize("anisotropy", [0.2, 5])
def test_scales_that_differ_fivefold_are_measured(tmp_path, anisotropy):
    with open_bench(tmp_path, f"anisotropy = {anisotropy}") as lab:
        ratio = np.linalg.solve(get_simulation(lab).pointing.px_per_cycle, run_geometry(lab).encoder.px_per_cycle)
    np.testing.assert_allclose(ratio, np.eye(2), atol=0.05)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["anisotropy = 3", "[calibration]", "max_anisotropy = 2"], r"is (2\.[89]|3\.\d), and the limit is 2 \(max_an"),
        (
            ['field_stop = "iris"', "[hologram]", "aperture_px = 96", "roi_px = 180"],
            r"field is \d+ px wide, too narrow",
        ),
        (['field_stop = "iris"', "[hologram]", "aperture_px = 96", "roi_xy = [0, 0]"], "not inside the usable field"),
        (["blocked = true"], "No light from the SLM"),
    ],
)
def test_error_names_the_cause(tmp_path, lines, message):
    with open_bench(tmp_path, *lines) as lab, pytest.raises(OpticalSignalError, match=message):
        run_geometry(lab)
