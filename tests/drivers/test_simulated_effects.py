"""The simulator's optional effects, checked against closed forms."""

import numpy as np
import pytest
from numpy.polynomial import legendre

from holo_lab.core.records import Roi
from holo_lab.drivers.simulated.devices import SimulatedCamera
from holo_lab.drivers.simulated.effects import resolve_effects, sample_backplane
from holo_lab.drivers.simulated.parameters import SimulationOptions
from tests.drivers.test_simulated import compute_centroid, create_grating, create_small_simulation

SENSOR = Roi(0, 0, 320, 256)


def compute_light(simulation, cycles_xy):
    simulation.show_levels(create_grating(simulation, cycles_xy))
    simulation.clock.sleep(1.0)
    return simulation.compute_power_fractions(SENSOR)


@pytest.mark.parametrize("kind", ["iris", "knife_edge", "block"])
@pytest.mark.parametrize("direction_deg", [0, 125, 250])
def test_field_stop_removes_the_zero_order_and_passes_the_open_field(kind, direction_deg):
    simulation = create_small_simulation(field_stop=kind, field_stop_deg=direction_deg, field_stop_size=0.15)
    angle = np.radians(direction_deg)
    cycles_xy = 0.09 * np.array([np.cos(angle), np.sin(angle)])
    pointing = simulation.pointing
    assert compute_light(simulation, cycles_xy).sum() > 0.7
    assert compute_light(simulation, np.zeros(2)).sum() < 0.1  # the aberrated zero order has a wide halo
    orders_xy = pointing.zero_order_xy + np.outer([1, 0, -1], pointing.px_per_cycle @ cycles_xy)
    assert simulation.compute_field_transmission(orders_xy).tolist() == [1, 0, 0]


@pytest.mark.parametrize("anisotropy", [0.2, 5])
def test_anisotropy_and_shear_deform_the_scale_and_conserve_power(anisotropy):
    simulation = create_small_simulation(anisotropy=anisotropy, shear=0.2, rotation_deg=0)
    steps = [(0.02, 0.02), (0.04, 0.02), (0.02, 0.04)]
    images = [compute_light(simulation, cycles_xy) for cycles_xy in steps]
    origin, along_x, along_y = (compute_centroid(image) for image in images)
    (xx, _), (yx, yy) = along_x - origin, along_y - origin
    assert (abs(xx) / yy, yx / yy) == pytest.approx((anisotropy, 0.2), rel=0.1)
    assert images[0].sum() == pytest.approx(compute_light(create_small_simulation(), steps[0]).sum(), rel=0.02)


def test_beam_radius_is_the_second_moment_of_the_illumination():
    panel = create_small_simulation(beam_radius=0.3).panel
    x = np.arange(256) - panel.beam_centre_xy[0]
    assert 2 * np.sqrt(np.sum(np.abs(panel.illumination) ** 2 * x**2)) == pytest.approx(0.3 * 96, rel=0.03)


@pytest.mark.parametrize("seed", range(4))
def test_backplane_has_its_amplitude_and_is_no_low_order_polynomial(seed):
    wavefront_rad = sample_backplane(SimulationOptions(seed=seed, panel_shape=(48, 64), backplane_waves=3))
    y, x = np.meshgrid(np.linspace(-1, 1, 48), np.linspace(-1, 1, 64), indexing="ij")
    basis = legendre.legvander2d(x.ravel(), y.ravel(), (4, 4))
    residual_rad = wavefront_rad.ravel() - basis @ np.linalg.lstsq(basis, wavefront_rad.ravel())[0]
    assert np.ptp(wavefront_rad) == pytest.approx(6 * np.pi)
    assert residual_rad.std() > 0.1


@pytest.mark.parametrize(("seed", "expected_us"), [(0, [35, 70, 70]), (1, [35, 70, 105]), (2, [35, 105, 105])])
def test_exposure_is_quantized_and_reported(seed, expected_us):
    camera = SimulatedCamera(create_small_simulation(seed=seed, exposure_step_us=35))
    for requested_us, applied_us in zip([12, 80, 100], expected_us, strict=True):
        camera.set_exposure(requested_us * 1e-6)
        assert camera.get_exposure() == pytest.approx(applied_us * 1e-6)
    assert not hasattr(SimulatedCamera(create_small_simulation(reports_exposure=False)), "get_exposure")


def test_uneven_response_changes_the_image_but_not_the_light():
    even, uneven = create_small_simulation(), create_small_simulation(uneven_response=True)
    np.testing.assert_array_equal(compute_light(even, (0.05, 0.05)), compute_light(uneven, (0.05, 0.05)))
    ratio = uneven.sensor.gain_map / even.sensor.gain_map
    assert 0.015 < ratio.std() < 0.06 and ratio.min() < 0.85


def test_random_family_combines_effects_and_keeps_explicit_options():
    family = [resolve_effects(SimulationOptions(seed=seed, random_effects=True, shear=0.1)) for seed in range(60)]
    assert {options.field_stop for options in family} == {"none", "iris", "knife_edge", "block"}
    assert {options.shear for options in family} == {0.1}
    assert any(options.anisotropy and options.backplane_waves and options.uneven_response for options in family)
    assert resolve_effects(SimulationOptions(seed=3)) == SimulationOptions(seed=3)
