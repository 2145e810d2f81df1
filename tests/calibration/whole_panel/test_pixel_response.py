"""Feedback with a camera whose pixel response is uneven, judged by the simulator's true light."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from benchmarks import whole_panel_truth as truth
from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.app.workspace.calibration_store import save_panel_calibration
from holo_lab.calibration.whole_panel.linearized_camera import LinearizedCamera
from holo_lab.calibration.whole_panel.power_errors import measure_power_error_model
from holo_lab.calibration.whole_panel.response_probe import measure_pixel_response, remove_response_from_efficiency
from holo_lab.core.jobs import Job
from holo_lab.core.records import Roi
from holo_lab.drivers.simulated.effects import add_uneven_response
from holo_lab.drivers.simulated.parameters import SimulationOptions
from holo_lab.models.devices.pixel_response import PixelResponse
from holo_lab.models.whole_panel.fit.regression import TERM_DEGREES
from holo_lab.models.whole_panel.ghost_images import add_ghost_power, find_ghost_images
from tests.support.benches import get_simulation
from tests.support.whole_panel_scenes import compute_beam_fraction, create_spot_array

SHOT_NOISE = 0.005
"""Of one spot's power in one frame of the small bench's 8-bit camera."""


@pytest.fixture
def uneven_lab(whole_panel_lab, monkeypatch):
    """`whole_panel_lab` with an uneven camera, whose statistics are measured as a calibration measures them."""
    context = whole_panel_lab.panel.get_context()
    assert not context.pixel_response.is_uneven
    with whole_panel_lab.open_compensated_bench() as bench:
        simulation = get_simulation(whole_panel_lab)
        options = SimulationOptions(seed=1, sensor_shape=simulation.options.sensor_shape, uneven_response=True)
        simulation.sensor = add_uneven_response(simulation.sensor, options)
        twin = context.panel.twin.apply_drift(bench.drift_xy)
        response = measure_pixel_response(LinearizedCamera(bench, context.camera), twin, Job())
    true_rms = np.log(ndimage.gaussian_filter(simulation.sensor.gain_map, 1.5)).std()
    assert response.is_uneven and response.camera_rms == pytest.approx(true_rms, rel=0.3) and not response.ghosts
    monkeypatch.setattr(WholePanelContext, "pixel_response", response)
    return whole_panel_lab


def compute_true_spread(lab, result, spots):
    return truth.evaluate_spots(get_simulation(lab), result.levels, spots.xy)[0]


def test_spot_feedback_corrects_the_light_and_reports_its_spread(uneven_lab):
    spots = create_spot_array(uneven_lab, 5)
    initial, corrected = (uneven_lab.spots(spots, feedback=count) for count in (0, 2))
    initial_spread, spread = (compute_true_spread(uneven_lab, result, spots) for result in (initial, corrected))
    assert initial.frames == 1 and initial.measured_spread == pytest.approx(initial_spread, rel=0.5)
    assert spread < min(0.006, initial_spread) and corrected.predicted_spread == pytest.approx(spread, abs=0.002)
    assert corrected.measured_spread == pytest.approx(np.hypot(spread, SHOT_NOISE), abs=0.002)
    assert corrected.measured_spread == pytest.approx(spread, abs=0.003)


def test_error_model_excludes_the_response_of_the_camera(uneven_lab):
    context = uneven_lab.panel.get_context()
    with uneven_lab.open_compensated_bench() as bench:
        camera, twin = LinearizedCamera(bench, context.camera), context.panel.twin.apply_drift(bench.drift_xy)
        model = measure_power_error_model(camera, twin, context.pixel_response, Job())
    spots = create_spot_array(uneven_lab, 5)
    record = replace(context.panel_calibration, error_model=replace(model, field_variance=0))
    save_panel_calibration(uneven_lab.workspace, uneven_lab.calibration, record)
    result = uneven_lab.spots(spots, measure=False)
    assert result.predicted_spread == pytest.approx(compute_true_spread(uneven_lab, result, spots), abs=0.003)
    assert result.predicted_spread < context.pixel_response.camera_rms / 3


def test_existing_traps_get_no_reference_holograms_and_do_not_degrade(uneven_lab):
    spots = create_spot_array(uneven_lab, 5)
    initial = uneven_lab.spots(spots)
    retouched = uneven_lab.panel.retouch(feedback=2)
    initial_spread, spread = (compute_true_spread(uneven_lab, result, spots) for result in (initial, retouched))
    assert retouched.frames == 3 and spread < initial_spread + 0.001


def test_dust_on_an_otherwise_even_camera_is_not_corrected(whole_panel_lab):
    spots = create_spot_array(whole_panel_lab, 4)
    whole_panel_lab.panel.check_drift()
    get_simulation(whole_panel_lab).sensor.gain_map[Roi.from_centre(spots.xy[5], 12, (256, 320)).slices] *= 0.8
    result = whole_panel_lab.spots(spots, feedback=2)
    assert result.reachable and compute_true_spread(whole_panel_lab, result, spots) < 0.006


def test_shape_feedback_does_not_copy_the_response_into_the_light(uneven_lab, monkeypatch):
    window = Roi.from_centre(create_spot_array(uneven_lab).xy[4], 64, (256, 320))

    def compute_ripple():
        (result,) = uneven_lab.propose(
            np.pad(np.ones((40, 40)), 12), method="free", window=window, shape_only=True, feedback=2
        )
        top = compute_beam_fraction(uneven_lab, result.levels, window)[18:46, 18:46]
        return top.std() / top.mean()

    ripple = compute_ripple()
    monkeypatch.setattr(WholePanelContext, "pixel_response", None)
    assert ripple < 0.75 * compute_ripple()


@pytest.mark.parametrize(("coefficient", "kept_fraction"), [(0.01, 0), (0.3, 1)])
def test_efficiency_keeps_only_high_orders_that_the_camera_cannot_explain(whole_panel_lab, coefficient, kept_fraction):
    twin = whole_panel_lab.panel.get_context().panel.twin
    twin = replace(twin, field=replace(twin.field, log_efficiency=coefficient * (TERM_DEGREES == 3)))
    log_efficiency = remove_response_from_efficiency(twin, PixelResponse(0.03), (256, 320)).field.log_efficiency
    assert log_efficiency[TERM_DEGREES == 3] / coefficient == pytest.approx(kept_fraction, abs=0.02)


@pytest.mark.parametrize("relative_power", [0, 0.015])
def test_ghost_image_is_found_and_its_power_is_added_to_the_lobe_that_it_hits(relative_power):
    rng = np.random.default_rng(0)
    xy = np.rint(40 + 32 * np.argwhere(np.ones((9, 7))) + rng.uniform(-7, 7, (63, 2))).astype(int)
    image = np.zeros((270, 340))
    image[xy[:, 1], xy[:, 0]] = 1
    image = ndimage.gaussian_filter(image + relative_power * np.roll(image, (-11, 23), (0, 1)), 1.5)
    ghosts = find_ghost_images(image + rng.normal(0, 2e-4, image.shape), xy, np.ones(63), 4.2)
    np.testing.assert_allclose(np.ravel(ghosts), [23, -11, relative_power] if relative_power else [], atol=0.002)
    power = add_ghost_power(ghosts, np.array([[0.0, 0], [23, -11]]), np.ones(2), 4.2)
    np.testing.assert_allclose(power, [1, 1 + relative_power], atol=0.002)
