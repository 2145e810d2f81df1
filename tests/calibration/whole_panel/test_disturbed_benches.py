"""Stages of the whole-panel calibration on benches with ambient light, vibration or a flatness file."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import whole_panel_truth as truth
from holo_lab import Job, Spots
from holo_lab.app.whole_panel.context import estimate_initial_twin
from holo_lab.app.whole_panel.patterns import AlignmentPattern
from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.calibration.whole_panel import procedure
from holo_lab.calibration.whole_panel.linearized_camera import LinearizedCamera
from holo_lab.core.errors import JobCancelledError
from holo_lab.drivers.correction import CorrectedSlm, FlatnessCorrection
from holo_lab.models.devices.slm_response import PHASE_STEP_COUNT
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.motion.switching_renderer import SwitchingRenderer
from holo_lab.models.whole_panel.traps.refinement import solve_traps
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.waves import SpotWaveBasis
from tests.support.benches import get_simulation
from tests.support.whole_panel_scenes import create_spot_array


def run_stage(lab, stage, *twins, job=None):
    with lab.open_compensated_bench() as bench:
        camera = LinearizedCamera(bench, lab.panel.get_context().camera)
        return getattr(procedure._WholePanelProcedure(camera, job or Job()), stage)(*twins)


def solve_spots(twin, spots):
    traps = TrapState.from_spots(spots, np.ones(len(spots), bool), np.zeros(2))
    return solve_traps(SlmForwardModel(twin), traps, 0, lambda: None)[1:]


def compute_true_spread(lab, twin, spots, correct_levels=lambda levels: levels):
    solver, solution = solve_spots(twin, spots)
    levels = correct_levels(solver.panel.encode_levels(solution.steps))
    return truth.evaluate_spots(get_simulation(lab), levels, spots.xy)[0]


def compute_true_strehl_ratio(lab, twin, xy):
    lens_rad = twin.evaluate_polynomial(twin.field.compute_aberration(xy), *map(compute_pixel_positions, twin.shape))
    pupil = truth.compute_pupil(get_simulation(lab), xy)
    return truth.compute_strehl_ratio(pupil * np.exp(-1j * (twin.wavefront_rad + lens_rad)))


def test_fringes_and_aberration_are_fitted_in_ambient_light_on_an_uneven_camera(whole_panel_lab):
    simulation, twin = get_simulation(whole_panel_lab), whole_panel_lab.panel.get_context().panel.twin
    aberration_rad, xy = twin.field.aberration_rad.copy(), np.array([70.0, 80.0])
    aberration_rad[1, 1, 1] += 0.8  # an astigmatism that grows along the sensor's x axis
    spots, (y, x) = create_spot_array(whole_panel_lab, 5), np.indices(twin.shape)
    cycles_x, cycles_y = np.diff(twin.field.sensor_xy_to_frequency(spots.xy[[0, 3]]), axis=0)[0]
    fringes = 1 + 0.08 * np.cos(2 * np.pi * (cycles_x * x + cycles_y * y))
    wrong = twin.replace_pupil(twin.beam * fringes, twin.wavefront_rad)
    wrong = replace(wrong, field=replace(twin.field, aberration_rad=aberration_rad))
    simulation.sensor.gain_map[:] *= 1 + 0.03 * np.sin(np.arange(320) / 3)
    whole_panel_lab.panel.check_drift()
    job = Job(lambda progress: set_ambient_light(30.0 if progress.stage == "capturing wide speckle" else 0.0))

    def set_ambient_light(rate_per_s):
        simulation.sensor = replace(simulation.sensor, room_light_per_s=rate_per_s)

    refined = run_stage(whole_panel_lab, "refine_twin", wrong, job=job)
    before, after = (compute_true_spread(whole_panel_lab, each, spots) for each in (wrong, refined))
    before_loss, after_loss = (1 - compute_true_strehl_ratio(whole_panel_lab, each, xy) for each in (wrong, refined))
    assert after < before / 2 and after_loss < before_loss / 2


def test_speckle_is_retaken_after_a_passing_vibration(whole_panel_lab):
    simulation, initial = get_simulation(whole_panel_lab), estimate_initial_twin(whole_panel_lab.calibration)

    def blur_first_frames(progress):
        is_blurred = progress.stage == "capturing speckle" and progress.values["frames"] < 21
        simulation.sensor = replace(simulation.sensor, blur_px=3.0 * is_blurred)

    twin, _ = run_stage(whole_panel_lab, "measure_wavefront", initial, initial, job=Job(blur_first_frames))
    assert compute_true_strehl_ratio(whole_panel_lab, twin, twin.field.origin_xy) > 0.97


@pytest.fixture
def correction():
    y, x = np.mgrid[:192, :256]
    return FlatnessCorrection((((x - 120) ** 2 + (y - 90) ** 2) // 40).astype(np.uint8), np.arange(256, dtype=np.uint8))


def add_flatness(twin, correction):
    """Return the twin of the same bench behind `correction`, whose phase is then part of the wavefront."""
    twin = replace(twin, flatness_levels=correction.flatness)
    return replace(twin, wavefront_rad=twin.wavefront_rad + twin.flatness_rad)


def test_spots_are_uniform_behind_a_flatness_correction(whole_panel_lab, correction):
    twin, spots = whole_panel_lab.panel.get_context().panel.twin, create_spot_array(whole_panel_lab, 4)
    assert compute_true_spread(whole_panel_lab, add_flatness(twin, correction), spots, correction.correct_levels) < 0.01


def test_a_motion_and_decoded_levels_include_the_flatness_correction(whole_panel_lab, correction):
    twin, levels, steps = whole_panel_lab.panel.get_context().panel.twin, [], []
    for panel in map(SlmForwardModel, (twin, add_flatness(twin, correction))):
        waves = SpotWaveBasis(panel, Spots.at([(70, 80), (90, 85)]), None)
        renderer = SwitchingRenderer(waves.frame)
        hologram = renderer.create_hologram(waves.superpose_waves(np.array([1, 0.5j])))
        levels.append(renderer.render_hologram(hologram, needs_levels=True).levels)
        steps.append(panel.decode_levels(levels[-1]))
    assert np.mean(levels[0] == correction.correct_levels(levels[1])) > 0.95 and np.mean(steps[0] == steps[1]) > 0.95


def test_calibration_starts_from_the_flatness_of_the_slm(whole_panel_lab, correction, monkeypatch):
    def check_initial_twin(_, initial, current):
        assert initial.flatness_levels is correction.flatness
        raise JobCancelledError("Stopped.")

    bench = whole_panel_lab.session.bench
    monkeypatch.setattr(bench, "slm", CorrectedSlm(bench.slm, lambda _: correction))
    monkeypatch.setattr(DriftCompensatedBench, "acquire_reference", lambda _: None)
    monkeypatch.setattr(procedure._WholePanelProcedure, "measure_wavefront", check_initial_twin)
    with pytest.raises(JobCancelledError):
        whole_panel_lab.panel.calibrate()


@pytest.mark.parametrize("corrected", [False, True])
def test_hand_pattern_keeps_the_flatness_correction(whole_panel_lab, correction, corrected):
    terms = {"lens_waves": 1, "zernike_rad": {}, "vortex": 0, "axicon_waves": 0, "centre_xy": None, "file": None}
    pattern = AlignmentPattern(blaze_xy=(0.1, 0.03), corrected=corrected, **terms)
    context = whole_panel_lab.panel.get_context()
    flat_context = replace(
        context, panel=SlmForwardModel(replace(context.panel.twin, flatness_levels=correction.flatness))
    )
    steps = context.decode_levels(correction.correct_levels(pattern.render_levels(flat_context))).astype(int)
    change_cycles = (steps - context.decode_levels(pattern.render_levels(context))) / PHASE_STEP_COUNT
    assert np.abs((change_cycles - correction.flatness / 256 + 0.5) % 1 - 0.5).max() < 0.02


def test_dim_spots_are_measured_in_ambient_light(whole_panel_lab):
    simulation, spots = get_simulation(whole_panel_lab), create_spot_array(whole_panel_lab)
    with whole_panel_lab.open_compensated_bench() as bench:
        camera = LinearizedCamera(bench, whole_panel_lab.panel.get_context().camera)
        solver, solution = solve_spots(whole_panel_lab.panel.get_context().panel.twin, spots)
        levels, window = solver.panel.encode_levels(solution.steps), camera.compute_bounding_window(spots.xy, 20)
        simulation.transmission, simulation.sensor = 0.002, replace(simulation.sensor, room_light_per_s=20.0)
        peak_intensity = 0.002 * solution.power.max() * solver.panel.psf.peak_intensity
        assert 20.0 * camera.compute_exposure(peak_intensity, 0.7) > 1
        frames = [camera.capture_frame(levels, window, camera.compute_exposure(peak_intensity, 0.7)) for _ in range(2)]
    assert all(frame.is_saturated.mean() < 0.001 for frame in frames)
    assert camera.ambient_intensity == pytest.approx(20.0, rel=0.2)
    assert frames[1].exposure_s > 0.5 / 20.0
