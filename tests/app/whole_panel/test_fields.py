"""Complex targets, standard beams and depth, checked against the simulator's true field and intensity."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from benchmarks.field_truth import (
    compute_best_tilt_overlap,
    compute_overlap,
    compute_ring_ratio,
    compute_true_field,
    compute_true_trap_powers,
)
from holo_lab import Roi, Spots, compute_beam_field
from holo_lab.core.errors import BeamBlockedError, InputError
from holo_lab.drivers.correction import FlatnessCorrection
from holo_lab.models.whole_panel.fields.beam_kinds import BEAM_KINDS
from holo_lab.models.whole_panel.fields.propagator import FieldPropagator
from holo_lab.models.whole_panel.fields.retrieval import PhaseRetrieval
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.traps.plane_interference import LobeShapeObjective
from holo_lab.models.whole_panel.traps.wgs import SpotSolver
from holo_lab.ui.cli.main import main
from tests.support.benches import get_simulation
from tests.support.whole_panel_scenes import append_to_bench_file, compute_beam_fraction

CENTRE_XY = 365, 280
WINDOW = Roi(325, 240, 80, 80)


def compute_true_fidelity(lab, result):
    field = compute_true_field(get_simulation(lab), result.levels, result.window, stride=3)
    return compute_overlap(field, result.target_field[::3, ::3])


def compute_shape_nrmse(image, target):
    return np.sqrt(1 - compute_overlap(image, target))


def measure_ring_ratio(lab):
    return compute_ring_ratio(compute_beam_fraction(lab, lab.display.levels, WINDOW))


def create_blob(x0, y0, size_px=80):
    y, x = np.indices((size_px, size_px))
    return np.exp(-((np.hypot(x - x0, y - y0) / 11) ** 2))


def test_modes_are_orthogonal_and_wind_from_x_towards_y():
    modes = [compute_beam_field("lg", (101, 101), p=p, l=winding, waist=12) for p in (0, 1) for winding in (-1, 1, 2)]
    assert np.allclose([[compute_overlap(a, b) for a in modes] for b in modes], np.eye(6), atol=1e-4)
    assert np.angle(modes[1][58, 50] / modes[1][50, 58]) == pytest.approx(np.pi / 2, abs=1e-4)
    along_x, along_y = (compute_beam_field("hg", (101, 101), m=m, n=1 - m, waist=12) for m in (1, 0))
    assert compute_overlap(along_x + 1j * along_y, modes[1]) == pytest.approx(1)
    assert abs(compute_beam_field("gaussian", (101, 101), waist=12)[50, 62]) ** 2 == pytest.approx(np.exp(-2))
    assert abs(compute_beam_field("bessel", (101, 101), radius=7)[50, 57]) < 1e-6
    assert abs(compute_beam_field("square", (101, 101), size=40, edge=8)[50, 66:75:4]) == pytest.approx(
        [0.9, 0.5, 0.1], abs=1e-3
    )


def test_default_window_holds_every_beam(ready_lab):
    for kind in BEAM_KINDS:
        field, _ = ready_lab.panel.create_beam_target(kind, CENTRE_XY)
        assert max(np.abs(field[[0, -1]]).max(), np.abs(field[:, [0, -1]]).max()) < 0.02, kind


def test_beam_has_the_reported_fidelity_and_efficiency(ready_lab):
    result = ready_lab.beam("lg", CENTRE_XY, p=1, l=2)
    true_fidelity = compute_true_fidelity(ready_lab, result)
    assert true_fidelity > 0.998 and result.is_good and result.frames <= 6 and ready_lab.display.result is result
    assert [result.predicted_fidelity, result.measured_fidelity] == pytest.approx([true_fidelity] * 2, abs=0.002)
    true_efficiency = compute_beam_fraction(ready_lab, result.levels, result.window).sum()
    assert true_efficiency > 0.35 and result.efficiency == pytest.approx(true_efficiency, rel=0.05)
    assert sum(result.power_fractions.values()) == pytest.approx(1)
    x, y = result.dump_xy.astype(int)
    assert compute_beam_fraction(ready_lab, result.levels, Roi(x - 100, y - 100, 200, 200)).sum() > 0.08
    brighter = ready_lab.propose(result, window=result, fidelity=0.97, offline=True)[0]
    assert brighter.efficiency > 1.15 * result.efficiency
    assert compute_true_fidelity(ready_lab, brighter) == pytest.approx(0.97, abs=0.005)


def test_aberration_that_the_twin_lacks_is_measured_and_corrected(ready_lab, monkeypatch):
    context = ready_lab.panel.get_context()
    y, x = (np.indices(context.panel.twin.shape) - 300) / 300
    error_rad = (2 * (x - 0.2) * y + y**3).astype(np.float32)
    twin = replace(context.panel.twin, wavefront_rad=context.panel.twin.wavefront_rad + error_rad)
    monkeypatch.setattr(ready_lab.panel, "get_context", lambda offline: replace(context, panel=SlmForwardModel(twin)))
    result = ready_lab.beam("lg", CENTRE_XY)
    true_fidelity = compute_true_fidelity(ready_lab, result)
    assert true_fidelity < 0.98 and result.measured_fidelity == pytest.approx(true_fidelity, abs=0.005)
    assert not result.reachable and result.shortfall.causes == ("model",)
    corrected = ready_lab.beam("lg", CENTRE_XY, feedback=2)
    assert corrected.reachable and compute_true_fidelity(ready_lab, corrected) > 0.998
    get_simulation(ready_lab).transmission = 0.0
    with pytest.raises(BeamBlockedError):
        ready_lab.beam("lg", CENTRE_XY)


def test_retrieval_gradient_matches_finite_differences(ready_lab):
    propagator = FieldPropagator(ready_lab.panel.get_context(offline=True).panel, Roi(350, 265, 30, 30), 0.6)
    rng, shape = np.random.default_rng(0), (5, *propagator.window_mask.shape)
    fields = (0.03 * (rng.normal(size=shape) + 1j * rng.normal(size=shape))).astype(np.complex64)
    images = (ndimage.gaussian_filter(np.abs(fields) ** 2, 0.7)).astype(np.float32)
    objective, point = PhaseRetrieval(propagator, fields[0]).build_objective(fields, images, images > 0, lambda: None)
    gradient = objective(point)[1]
    step = 3e-3 * gradient / np.linalg.norm(gradient)
    difference = objective(point + step)[0] - objective(point - step)[0]
    assert difference[0] / 2 == pytest.approx(np.sum(gradient * step), rel=0.02)


def test_array_of_beams_has_the_requested_weights(ready_lab):
    centres = Spots.at([(340, 260), (390, 260), (365, 305)], weight=[1, 1, 2])
    result = ready_lab.beam("lg", centres, measure=False)
    boxes = [Roi(int(x) - 20, int(y) - 20, 41, 41) for x, y in centres.xy]
    powers = np.array([compute_beam_fraction(ready_lab, result.levels, box).sum() for box in boxes])
    assert powers / powers.sum() == pytest.approx([0.25, 0.25, 0.5], rel=0.03)
    assert result.frames == 0 and compute_true_fidelity(ready_lab, result) > 0.995


def test_array_of_beams_is_balanced_from_its_directory_and_refuses_to_move(ready_lab, tmp_path):
    centres, transmission = Spots.at([(340, 260), (390, 260), (365, 305)], weight=[1, 1, 2]), np.array([1.2, 0.8, 1])

    def measure_values(result):
        boxes = [Roi(int(x) - 20, int(y) - 20, 41, 41) for x, y in centres.xy]
        return transmission * [compute_beam_fraction(ready_lab, result.levels, box).sum() for box in boxes]

    first = ready_lab.beam("lg", centres, tmp_path / "beams", fidelity=0.998, offline=True)
    second = ready_lab.panel.balance_beams(measure_values(first), tmp_path / "beams", tmp_path / "beams")
    third = ready_lab.panel.balance_beams(measure_values(second))
    assert measure_values(third) / measure_values(third).sum() == pytest.approx([0.25, 0.25, 0.5], rel=0.02)
    assert np.angle(third.beams.amplitudes) == pytest.approx(np.angle(first.beams.amplitudes))
    assert third.frames == 0 and third.requested_fidelity == 0.998
    for call in (
        lambda: ready_lab.panel.plan_trajectory(centres),
        lambda: ready_lab.panel.save_array("rings"),
        lambda: ready_lab.panel.edit_array(tmp_path / "beams", remove=[0]),
        lambda: ready_lab.panel.balance([1, 1, 1], first),
    ):
        with pytest.raises(InputError, match="beams are one field"):
            call()
    with pytest.raises(InputError, match="3 traps, and 2 values"):
        ready_lab.panel.balance_beams([1, 2])
    assert ready_lab.display.result is third
    path = tmp_path / "beams" / "000" / "result.json"
    path.write_text(path.read_text().replace('"phases_rad"', '"phases"'))
    with pytest.raises(InputError, match="invalid beams"):
        ready_lab.panel.balance_beams([1, 1, 1], tmp_path / "beams")


@pytest.mark.parametrize("waist_px", [3, 25])
def test_offered_size_has_at_least_the_offered_efficiency(ready_lab, waist_px):
    result = ready_lab.beam("lg", CENTRE_XY, waist=waist_px, offline=True)
    offered_px = waist_px * result.efficient_size.magnification
    assert f"waist {offered_px:.3g} px" in result.summary()
    offered = ready_lab.beam("lg", CENTRE_XY, waist=offered_px, offline=True)
    true_efficiency = compute_beam_fraction(ready_lab, offered.levels, offered.window).sum()
    assert 0.95 < true_efficiency / result.efficient_size.efficiency < 1.3
    assert offered.reachable and offered.efficient_size is None


def test_stray_light_is_cancelled_in_a_large_window(ready_lab):
    field = compute_beam_field("square", (160, 300), size=110, edge=12)
    (result,) = ready_lab.propose(field, window=(200, 200, 300, 160), offline=True)
    true_field = compute_true_field(get_simulation(ready_lab), result.levels, result.window, stride=6)
    assert result.reachable and compute_overlap(true_field, field[::6, ::6]) > 0.98


def test_noise_in_a_dark_window_does_not_lower_the_measured_fidelity(ready_lab):
    result = ready_lab.beam("lg", CENTRE_XY, window=Roi(265, 220, 200, 120))
    assert result.measured_fidelity == pytest.approx(compute_true_fidelity(ready_lab, result), abs=0.003)
    assert result.reachable and result.fidelity_up_to_tilt is None


def test_fidelity_is_withheld_where_a_tilt_of_the_phase_could_lower_it(ready_lab):
    result = ready_lab.beam("lg", Spots.at([(365, 130), (365, 430)]), offline=True)
    metrics = result.to_metrics_dict()
    assert metrics["predicted_fidelity"] is None and "The fidelity is withheld" in result.summary()
    field = compute_true_field(get_simulation(ready_lab), result.levels, result.window, stride=3)
    best_fidelity = compute_best_tilt_overlap(field, result.target_field[::3, ::3])
    assert metrics["fidelity_up_to_tilt"] == pytest.approx(best_fidelity, abs=0.003)


def test_unreachable_fields_are_reported(ready_lab):
    result = ready_lab.beam("gaussian", CENTRE_XY, waist=1.5, offline=True)
    assert result.shortfall.causes == ("detail",) and not result.reachable
    zero_order_xy = ready_lab.panel.read_snapshot().zero_xy
    assert ready_lab.beam("gaussian", zero_order_xy, offline=True).shortfall.causes == ("area",)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lab: lab.beam("airy"), "no beam"),
        (lambda lab: lab.beam("lg", m=1), "no parameter m"),
        (lambda lab: lab.beam("lg", p=-1), "whole number"),
        (lambda lab: lab.beam("lg", waist=0), "Give a length"),
        (lambda lab: lab.beam("lg", (3, 3)), "must lie on the sensor"),
        (lambda lab: lab.beam("lg", (100, 100), window=WINDOW), "outside the window"),
        (lambda lab: lab.beam("lg", um=True), "sample's scale"),
        (lambda lab: lab.beam("lg", fidelity=1), "below 1"),
        (lambda lab: lab.propose(np.zeros((9, 9), complex)), "zero everywhere"),
        (lambda lab: lab.propose(np.full((9, 9), np.nan, complex)), "NaN"),
        (lambda lab: lab.propose(np.ones((9, 9), complex), method="twin"), "cannot make a complex"),
        (lambda lab: lab.propose(np.ones((9, 9)), phase=np.ones((8, 8))), "Make them equal"),
        (lambda lab: lab.propose(np.ones((9, 9)), fidelity=0.9), "only to a field"),
        (lambda lab: lab.panel.planes(np.ones((2, 9, 9)), [1, 1]), "its own depth"),
        (lambda lab: lab.panel.z_stack(), "shows no hologram"),
        (lambda lab: lab.panel.z_stack([1e3], hologram=np.zeros((600, 800))), "within ±75"),
        (lambda lab: lab.panel.pattern(vortex=1, centre_xy=(900, 0), offline=True), "on the panel"),
    ],
)
def test_bad_input_is_refused_before_a_device_opens(ready_lab, call, message):
    with pytest.raises(InputError, match=message):
        call(ready_lab)
    assert ready_lab.session.connected_bench is None


def test_vortices_are_uniform_and_axicon_makes_a_ring(ready_lab):
    ready_lab.spots(Spots.at(CENTRE_XY, charge=3), measure=False)
    assert measure_ring_ratio(ready_lab) < 1.15
    twin = ready_lab.panel.get_context().panel.twin
    blaze_xy = tuple(twin.field.sensor_xy_to_frequency(np.array(CENTRE_XY)))
    ready_lab.panel.pattern(blaze_xy=blaze_xy, vortex=3)
    assert measure_ring_ratio(ready_lab) < 1.15
    ready_lab.panel.pattern(blaze_xy=blaze_xy, vortex=3, centre_xy=(399.5, 299.5))
    assert measure_ring_ratio(ready_lab) > 2
    image = compute_beam_fraction(ready_lab, ready_lab.panel.pattern(blaze_xy=blaze_xy, axicon_waves=2), WINDOW)
    radius_px = np.hypot(*(np.indices(image.shape) - np.reshape(ndimage.center_of_mass(image), (2, 1, 1))))
    expected_px = 2 / twin.radius_px * twin.mean_px_per_cycle
    assert np.average(radius_px, weights=image**2) == pytest.approx(expected_px, rel=0.1)


def test_z_stack_finds_each_trap_at_its_depth_and_restores_the_panel(ready_lab, tmp_path):
    ready_lab.create_bench_config(simulated=True)
    append_to_bench_file(ready_lab, "[sample]\num_per_px = 0.1\n")
    result = ready_lab.spots(Spots.at([(340, 280), (390, 280)], z=[-2, 1]), measure=False)
    stack = ready_lab.panel.z_stack([-2, -1, 0, 1], tmp_path / "stack", measure=True)
    assert ready_lab.display.result is result and not stack.notes
    for measured in (False, True):
        section = stack.get_xz_view(280, measured)
        assert section[:, np.array([340, 390]) - stack.window.x].argmax(axis=0).tolist() == [0, 3]
    assert np.linalg.norm(stack.measured - stack.predicted) < 0.15 * np.linalg.norm(stack.predicted)
    with tifffile.TiffFile(tmp_path / "stack" / "measured.tif") as tiff:
        assert np.array_equal(tiff.asarray(), stack.measured)
        assert tiff.imagej_metadata["spacing"] == pytest.approx(stack.z_um[1] - stack.z_um[0])


def test_stacked_traps_get_feedback_plane_by_plane(ready_lab):
    spots = Spots.at(np.tile(Spots.square(2, 2, 40, CENTRE_XY).xy, (3, 1)), z=np.repeat([3, -3, 0], 4))
    result = ready_lab.spots(spots, feedback=1)
    assert result.reachable and result.frames == 6 and np.isfinite(result.measured_waist_xy).all()
    power = compute_true_trap_powers(get_simulation(ready_lab), result.levels, spots)
    assert power.std() / power.mean() < 0.01 and ready_lab.display.result is result


def test_stacked_traps_have_equal_centre_intensities_or_report_their_spread(ready_lab):
    def compute_centre_spread(result):
        spots = result.traps.requested
        power = compute_true_trap_powers(get_simulation(ready_lab), result.levels, spots, radius_px=0.5) / spots.weight
        return power[spots.charge == 0].std() / power[spots.charge == 0].mean()

    xy, z_waves = np.tile(Spots.square(3, 3, 36, CENTRE_XY).xy, (3, 1)), np.repeat([-3, 0, 3], 9)
    spots = Spots.at(xy, z=z_waves, weight=np.resize([1, 1.5], 27))
    result = ready_lab.spots(spots, measure=False)
    assert result.predicted_centre_spread == pytest.approx(compute_centre_spread(result), abs=0.012)
    assert compute_centre_spread(result) < 0.045 and compute_centre_spread(ready_lab.panel.retouch()) < 0.045
    # With a vortex, the phases are not fitted.
    result = ready_lab.spots(replace(spots, charge=np.eye(27, dtype=int)[0]), measure=False)
    assert result.to_metrics_dict()["predicted_centre_spread"] == pytest.approx(compute_centre_spread(result), rel=0.25)
    assert "spreads the centre intensities" in result.summary()
    assert ready_lab.spots(spots[:9], measure=False).predicted_centre_spread is None


def test_lobe_shape_gradient_matches_finite_differences(ready_lab):
    spots = Spots.at(np.tile(Spots.square(2, 2, 30, CENTRE_XY).xy, (2, 1)), z=np.repeat([0, 2], 4))
    objective = LobeShapeObjective(SpotSolver(ready_lab.panel.get_context(offline=True).panel, spots))
    point = np.random.default_rng(0).normal(size=32) * np.repeat([0.1, 2, 0.1, 0.1], 8)
    gradient = objective.evaluate_loss(point)[1]
    for group in np.repeat(np.eye(4), 8, axis=1):
        step = 3e-3 * group * gradient / np.linalg.norm(group * gradient)
        difference = objective.evaluate_loss(point + step)[0] - objective.evaluate_loss(point - step)[0]
        assert difference / 2 == pytest.approx(gradient @ step, rel=0.02)


def test_targets_in_two_planes_are_met(ready_lab):
    targets = np.array([create_blob(28, 40) + create_blob(52, 40), create_blob(40, 28) + create_blob(40, 52)])
    result = ready_lab.panel.planes(targets, [0, 12], window=WINDOW, feedback=1)
    assert result.reachable and result.frames == 4 and max(result.measured_nrmse) < 0.12
    assert compute_shape_nrmse(compute_beam_fraction(ready_lab, result.levels, WINDOW), targets[0]) < 0.1
    assert not ready_lab.panel.planes(targets, [0, 0.05], window=WINDOW, offline=True).reachable


def test_flat_top_has_little_ripple_after_feedback(ready_lab):
    square, window = np.pad(np.ones((56, 56)), 22), (250, 250, 100, 100)
    (result,) = ready_lab.propose(square, method="free", shape_only=True, window=window, feedback=3)
    image = compute_beam_fraction(ready_lab, result.levels, result.window)
    assert image[28:72, 28:72].std() < 0.007 * image[28:72, 28:72].mean() and image.sum() > 0.55 and result.is_good


def test_drawing_follows_a_moving_target(ready_lab):
    for x in (30, 33, 36, 39):
        result = ready_lab.panel.draw(target := create_blob(x, 30) + create_blob(45, 50), WINDOW)
    assert result.frames == 0 and ready_lab.display.result is result
    assert compute_shape_nrmse(compute_beam_fraction(ready_lab, result.levels, WINDOW), target) < 0.06


def test_commands_for_beams_pictures_and_z_stacks(tmp_path, monkeypatch, capsys):
    def run_cli(command_line):
        assert main([*command_line.split(), "--json", "--workspace", "workspace"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    (result,) = run_cli("beam line --length 30 --phase 6 --centre 365 280 --out line --offline")["results"]
    assert result["predicted_fidelity"] > 0.998 and result["measured_fidelity"] is None
    # The documented check of the sign: a beam whose phase rises along +x moves towards +x as z rises.
    run_cli("z-stack line --z -1 1 2 --out stack")
    before, after = (ndimage.center_of_mass(image)[1] for image in tifffile.imread("stack/predicted.tif"))
    assert after > before + 5
    field = np.load("line/000/target_field.npy")
    Image.fromarray(np.uint8(255 * np.abs(field))).save("amplitude.png")
    Image.fromarray(np.uint8(np.angle(field) / (2 * np.pi) % 1 * 255.9)).save("phase.png")
    run_cli("propose amplitude.png --phase phase.png --out pictures --offline")
    assert compute_overlap(np.load("pictures/000/predicted_field.npy"), field) > 0.995
    (result,) = run_cli("propose line/000/target_field.npy --fidelity 0.99 --out file --offline")["results"]
    assert result["predicted_fidelity"] == pytest.approx(0.99, abs=0.003)
    Path("centres.csv").write_text("x,y\n345,280\n385,280\n")
    Path("values.txt").write_text("1\n1.5\n")
    run_cli("beam gaussian --at centres.csv --out pair --offline")
    (result,) = run_cli("balance pair values.txt --gain 1 --out pair --offline")["results"]
    assert np.divide(*result["beams"]["powers"]) == pytest.approx(1.5)
    np.save("stack.npy", [create_blob(30, 40), create_blob(50, 40)])
    (result,) = run_cli("propose stack.npy --planes 0 6 --window 340 260 40 40 --out planes --offline")["results"]
    assert result["z_waves"] == [0, 6] and np.load("planes/000/predicted.npy").shape == (2, 40, 40)


def test_saved_levels_are_converted_back_for_a_z_stack():
    rng = np.random.default_rng(0)
    flatness, levels = rng.integers(0, 256, (2, 20, 30), np.uint8)
    correction = FlatnessCorrection(flatness, np.rint(np.arange(256) * 200 / 256).astype(np.uint8))
    error = correction.invert_levels(correction.correct_levels(levels)) - levels
    assert np.abs(error.view(np.int8)).max() <= 1
