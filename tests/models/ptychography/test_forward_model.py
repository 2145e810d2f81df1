from dataclasses import replace

import numpy as np
import pytest
import torch

from holo_lab.models.numerics.torch_backend import select_torch_device
from holo_lab.models.ptychography.blur import IncoherentBlur
from holo_lab.models.ptychography.forward_model import MicroscopeModel, to_spectrum
from holo_lab.models.ptychography.geometry import ScanGeometry
from holo_lab.models.ptychography.solvers.boundary_models import (
    PeriodicMicroscope,
    RoundedShiftMicroscope,
    TiltedWaveMicroscope,
)
from holo_lab.models.ptychography.solvers.loss import compute_amplitude_loss, compute_residual, fit_gain_and_background
from holo_lab.models.ptychography.solvers.parameters import FreeParameters, MicroscopeParameterVector
from holo_lab.models.ptychography.solvers.torch_operator import TorchFrameOperator
from holo_lab.models.ptychography.synthetic_objects import create_paper_scan
from holo_lab.models.whole_panel.array_backend import ArrayBackend
from tests.support.ptychograms import (
    create_led_array,
    create_specimen,
    multiplex_dark_field,
    simulate_frames,
    simulate_incoherent_frames,
)

BLUR = IncoherentBlur(led_rms=0.02, bandwidth_rms=0.03, pixel_width=0.9, extended_frame_indices=tuple(range(3, 20)))


@pytest.mark.parametrize("scan", [create_led_array(5), multiplex_dark_field(create_led_array(7))])
def test_model_agrees_with_independent_simulation(scan):
    sample = create_specimen(128)
    frames = PeriodicMicroscope.create_ideal(scan, 32, upsampling=4).predict_amplitudes(to_spectrum(sample)) ** 2
    np.testing.assert_allclose(frames, simulate_frames(sample, scan), atol=1e-4)


@pytest.mark.parametrize(
    ("simulated", "widths"),
    [({"led_width_m": 2e-3}, (0.0196, 0, 0)), ({"bandwidth_m": 8e-8}, (0, 0.0434, 0)), ({"pixel_width": 1}, (0, 0, 1))],
)
def test_blur_explains_most_of_the_change_in_an_independent_simulation(simulated, widths):
    def evaluate_pupil(y, x):  # a sharp edge would make the result depend on how it is sampled
        return np.clip(1 - y**2 - x**2, 0, None) ** 2 * np.exp(2j * y**2)

    scan = create_led_array(5, 5e-3)
    frames = [
        simulate_incoherent_frames(scan, 32, photons=1e12, pupil=evaluate_pupil, **changes)[0]
        for changes in ({}, simulated)
    ]
    point = MicroscopeModel.create_ideal(scan, 48)
    point = replace(point, pupil=evaluate_pupil(*point.pupil_yx).astype(np.complex64))
    blurred = replace(point, blur=IncoherentBlur(extended_frame_indices=tuple(range(25))).with_widths(np.array(widths)))
    spectrum = to_spectrum(create_specimen(point.object_px))
    predictions = [model.predict_amplitudes(spectrum)[:, :32, :32] ** 2 for model in (point, blurred)]
    actual, predicted = (
        np.subtract(*(stack / stack.mean(axis=(1, 2), keepdims=True) for stack in pair))
        for pair in (frames, predictions)
    )
    actual, predicted = (change[np.abs(scan.off_axis_radii - 1) > 0.2] for change in (actual, predicted))
    assert np.linalg.norm(predicted - actual) < 0.5 * np.linalg.norm(actual)


def test_tilted_wave_passes_only_the_window_at_its_positive_frequency():
    scan = ScanGeometry.from_apertures(np.array([[0, 0.5], [0, -0.5], [0.5, 0]]), 0.2)
    wave = np.exp(2j * np.pi * 0.5 * np.arange(64) / 2) * np.ones((64, 1))
    frames = MicroscopeModel.create_ideal(scan, 32).predict_amplitudes(to_spectrum(wave))
    np.testing.assert_allclose(frames.mean(axis=(1, 2)), [1, 0, 0], atol=1e-4)


@pytest.mark.parametrize(
    "model_type", [MicroscopeModel, PeriodicMicroscope, RoundedShiftMicroscope, TiltedWaveMicroscope]
)
def test_object_gradient_matches_finite_differences(model_type):
    microscope = model_type.create_ideal(multiplex_dark_field(create_led_array(5)), 24, model_type is MicroscopeModel)
    spectrum, true_spectrum, direction = (to_spectrum(create_specimen(microscope.object_px, seed)) for seed in range(3))
    measured = microscope.predict_amplitudes(true_spectrum)
    loss_plus, loss_minus = (
        compute_amplitude_loss(microscope, spectrum + h * direction, measured)[0].sum() / 2 for h in (1e-2, -1e-2)
    )
    gradient = compute_amplitude_loss(microscope, spectrum, measured)[1].spectrum
    assert np.vdot(gradient, direction).real == pytest.approx((loss_plus - loss_minus) / 2e-2, rel=0.02)


@pytest.mark.parametrize(
    "free",
    [
        {"phase_order": 4},
        {"amplitude_order": 2},
        {"pupil_pixels": True},
        {"pose": True},
        {"gain": True},
        {"led_positions": True},
        {"background": True},
    ],
)
@pytest.mark.parametrize("blur", [IncoherentBlur(), BLUR])
def test_microscope_gradients_match_finite_differences(free, blur):
    microscope = replace(
        MicroscopeModel.create_ideal(create_led_array(5), 24),
        blur=blur,
        stray_light=np.full((25, 2), 0.01, np.float32),
        stray_patterns=np.random.default_rng(0).random((2, 24**2), np.float32),
    )
    spectrum, true_spectrum = (to_spectrum(create_specimen(microscope.object_px, seed)) for seed in range(2))
    measured = microscope.predict_amplitudes(true_spectrum)
    parameters = MicroscopeParameterVector(
        microscope, spectrum, measured, np.ones(25, np.float32), FreeParameters(**free)
    )
    zero = np.zeros(parameters.size, np.float32)
    gradient = parameters.compute_gradient(
        zero, microscope, compute_amplitude_loss(microscope, spectrum, measured, include_optics=True)[1]
    )
    step = 3e-4 * gradient / np.linalg.norm(gradient)
    loss_plus, loss_minus = (
        compute_amplitude_loss(parameters.to_microscope(x), spectrum, measured)[0].sum() / 2 for x in (step, -step)
    )
    assert gradient @ step == pytest.approx((loss_plus - loss_minus) / 2, rel=0.05)


@pytest.mark.parametrize("index", range(3))
def test_blur_gradients_match_finite_differences(index):
    microscope = replace(MicroscopeModel.create_ideal(create_led_array(5), 24, True), blur=BLUR)
    spectrum, true_spectrum = (to_spectrum(create_specimen(microscope.object_px, seed)) for seed in range(2))
    measured, step = microscope.predict_amplitudes(true_spectrum), 0.03 * BLUR.widths * np.eye(3)[index]
    loss_plus, loss_minus = (
        compute_amplitude_loss(replace(microscope, blur=BLUR.with_widths(widths)), spectrum, measured)[0].sum() / 2
        for widths in (BLUR.widths + step, BLUR.widths - step)
    )
    gradient = compute_amplitude_loss(microscope, spectrum, measured, include_optics=True)[1].blur_widths
    assert gradient @ step == pytest.approx((loss_plus - loss_minus) / 2, rel=0.05)


@pytest.mark.parametrize("blur", [IncoherentBlur(), BLUR])
def test_torch_loss_agrees_with_numpy(blur):
    scan, rng = multiplex_dark_field(create_led_array(7)), np.random.default_rng(0)
    gain, background, weights = rng.uniform(0.5, 1.5, (3, scan.frame_count)).astype(np.float32)
    microscope = replace(
        MicroscopeModel.create_ideal(scan, 24, True),
        gain=gain,
        blur=blur,
        background=0.01 * background,
        stray_light=0.01 * rng.random((scan.frame_count, 2), np.float32),
        stray_patterns=rng.random((2, 24**2), np.float32),
    )
    spectrum, true_spectrum = (to_spectrum(create_specimen(microscope.object_px, seed)) for seed in range(2))
    measured = microscope.predict_amplitudes(true_spectrum)
    backend = ArrayBackend(torch, select_torch_device())
    errors, gradients = TorchFrameOperator(measured, backend).compute_loss(
        microscope, backend.to_device(spectrum), weights, True
    )
    gradients = replace(gradients, spectrum=backend.to_numpy(gradients.spectrum))
    expected_errors, expected_gradients = compute_amplitude_loss(microscope, spectrum, measured, weights, True)
    np.testing.assert_allclose(errors, expected_errors, rtol=1e-3)
    for name, expected in vars(expected_gradients).items():
        assert np.linalg.norm(getattr(gradients, name) - expected) <= 1e-3 * np.linalg.norm(expected), name


def test_gain_and_background_fit_removes_their_residual():
    microscope = MicroscopeModel.create_ideal(create_led_array(3), 32)
    spectrum = to_spectrum(create_specimen(microscope.object_px))
    measured = replace(microscope, gain=np.linspace(0.5, 2, 9), background=np.full(9, 0.3)).predict_amplitudes(spectrum)
    predicted = microscope.predict_amplitudes(spectrum)
    assert compute_residual(fit_gain_and_background(predicted, measured), measured) < 0.05 * compute_residual(
        predicted, measured
    )


def test_paper_scans_have_the_published_geometry():
    scans = [create_paper_scan(percent) for percent in (0, 15, 40, 65)]
    assert [scan.frame_count for scan in scans] == [9, 25, 49, 81]
    assert [scan.overlap for scan in scans] == pytest.approx([0, 0.15, 0.4, 0.624], abs=1e-3)
    assert np.diff(scans[3].window_centres[:2, 1]) * 64 == pytest.approx(19.2)
    assert {scan.upsampling for scan in scans} == {4}
