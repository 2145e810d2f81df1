"""Alignment patterns, and traps in a sample plane that the camera does not image."""

import sys
from pathlib import Path

import numpy as np
import pytest

from holo_lab import Lab
from holo_lab.core.errors import InputError
from holo_lab.models.whole_panel.zernike import compute_unit_axes
from tests.support.benches import get_simulation
from tests.support.whole_panel_scenes import (
    append_to_bench_file,
    compute_beam_fraction,
    compute_spot_powers,
    create_spot_array,
)

NO_CAMERA_TOML = """
wavelength_nm = 1000
[slm]
driver = "third_party_drivers:ThirdPartySlm"
pixel_pitch_um = 10
[camera]
driver = "simulated"
"""


def compute_phasors(whole_panel_lab, levels):
    return np.exp(1j * get_simulation(whole_panel_lab).panel.response_rad[levels])


def compute_overlap(first, second):
    return abs(np.mean(first * second.conj()))


def test_pattern_is_sum_of_terms(whole_panel_lab, tmp_path):
    x, y = compute_unit_axes((192, 256))
    np.save(tmp_path / "phase.npy", np.sin(5 * x * y))
    terms = {"blaze_xy": (0.1, -0.05), "lens_waves": 1.5, "zernike_rad": {"astigmatism_45": 0.7}, "vortex": 2}
    levels = whole_panel_lab.panel.pattern(
        file=tmp_path / "phase.npy", corrected=False, centre_xy=(127.5, 95.5), **terms
    )
    phase = 2 * np.pi * (96 * (0.1 * x - 0.05 * y) + 1.5 * (x**2 + y**2)) + 0.7 * 24**0.5 * x * y + 2 * np.arctan2(y, x)
    assert whole_panel_lab.session.bench.levels is levels
    assert compute_overlap(compute_phasors(whole_panel_lab, levels), np.exp(1j * (phase + np.sin(5 * x * y)))) > 0.99


def test_corrected_blaze_focuses_at_lens_equation_position(whole_panel_lab):
    uncorrected, corrected = (
        compute_beam_fraction(
            whole_panel_lab, whole_panel_lab.panel.pattern(blaze_xy=(0.1, 0.05), corrected=is_corrected)
        )
        for is_corrected in (False, True)
    )
    pointing = get_simulation(whole_panel_lab).pointing
    xy = np.unravel_index(corrected.argmax(), corrected.shape)[::-1]
    assert xy == pytest.approx(pointing.zero_order_xy + pointing.px_per_cycle @ (0.1, 0.05), abs=3)
    assert corrected.max() > 2 * uncorrected.max()


@pytest.mark.parametrize(
    "terms", [{"blaze_xy": (0.7, 0)}, {"lens_waves": np.nan}, {"vortex": 1000}, {"zernike_rad": {"comma": 1}}]
)
def test_invalid_pattern_is_rejected(whole_panel_lab, terms):
    with pytest.raises(InputError):
        whole_panel_lab.panel.pattern(**terms)
    assert whole_panel_lab.session.bench.is_idle


def test_sample_terms_change_hologram_but_not_measurement(whole_panel_lab):
    baseline = whole_panel_lab.spots(create_spot_array(whole_panel_lab))
    append_to_bench_file(whole_panel_lab, "[sample]\nzernike_rad = { defocus = 1.5 }")
    offset = whole_panel_lab.spots(create_spot_array(whole_panel_lab))
    x, y = compute_unit_axes((192, 256))
    defocus = np.exp(1.5j * 3**0.5 * 2 * (x**2 + y**2))
    assert (
        compute_overlap(
            compute_phasors(whole_panel_lab, offset.levels), compute_phasors(whole_panel_lab, baseline.levels) * defocus
        )
        > 0.98
    )
    assert offset.measured_spread == baseline.measured_spread and whole_panel_lab.session.bench.levels is offset.levels


def test_micrometres_are_from_the_zero_order_and_depth_is_paraxial(whole_panel_lab, tmp_path):
    (path := tmp_path / "spots.csv").write_text("x_um,y_um,z\n4,-6,2\n")
    with pytest.raises(InputError, match="um_per_px"):
        whole_panel_lab.panel.read_spots(path)
    append_to_bench_file(whole_panel_lab, "[sample]\num_per_px = 0.1\nrefractive_index = 1.33")
    spots = whole_panel_lab.panel.read_spots(path)[0]
    assert spots.xy[0] - whole_panel_lab.panel.get_calibration_metrics()["zero_order_xy"] == pytest.approx((40, -60))
    aperture = 96 * 20 / (48e3 * 0.1 / 3.75)
    assert spots.z[0] == pytest.approx(2 * aperture**2 / (2 * 1.33 * 1.064), rel=0.03)


@pytest.mark.parametrize(("exponent", "sign"), [(1, -1), (0.5, 1)], ids=["light shift", "trap frequency"])
def test_balance_equalizes_values_and_keeps_phases_across_sessions(whole_panel_lab, tmp_path, exponent, sign):
    spots, sample_transmission = create_spot_array(whole_panel_lab), np.random.default_rng(0).uniform(0.8, 1.2, 9)
    result = first = whole_panel_lab.spots(spots, tmp_path / "traps")
    for _ in range(3):
        values = (
            sign * (compute_spot_powers(whole_panel_lab, result.levels, spots.xy) * sample_transmission) ** exponent
        )
        np.savetxt(tmp_path / "values.txt", values)
        whole_panel_lab.close()
        result = whole_panel_lab.panel.balance(
            tmp_path / "values.txt", tmp_path / "traps", tmp_path / "traps", exponent=exponent
        )
    sample_powers = compute_spot_powers(whole_panel_lab, result.levels, spots.xy) * sample_transmission
    assert sample_powers.std() < 0.005 * sample_powers.mean() and result.frames == 0
    assert np.abs(np.angle(result.traps.amplitudes / first.traps.amplitudes)).max() < 1e-3


@pytest.mark.parametrize(
    ("values", "message_pattern"),
    [([1, 2], "4 traps, and 2 values"), ([1, 1, 0, 1], "spot 3"), ([1, *[np.nan] * 3], "Fewer")],
)
def test_invalid_balance_values_are_rejected(whole_panel_lab, values, message_pattern):
    whole_panel_lab.spots(create_spot_array(whole_panel_lab, 2), measure=False)
    with pytest.raises(InputError, match=message_pattern):
        whole_panel_lab.panel.balance(values)


def test_spots_without_camera_use_focal_length(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "plugins")
    (tmp_path / "bench.toml").write_text(NO_CAMERA_TOML)
    with Lab(tmp_path) as whole_panel_lab:
        assert whole_panel_lab.panel.pattern(vortex=1).shape == (128, 160)
        with pytest.raises(InputError, match="focal_length_mm"):
            whole_panel_lab.spots([(25, -12.5)])
        append_to_bench_file(whole_panel_lab, "[sample]\nfocal_length_mm = 2")
        result = whole_panel_lab.spots([(25, -12.5)])
        far_field = np.abs(np.fft.fft2(np.exp(2j * np.pi * sys.modules["third_party_drivers"].PANEL["levels"] / 256)))
        assert np.unravel_index(far_field.argmax(), far_field.shape) == (128 - 8, 20)  # λf / pitch is 200 µm
        assert result.frames == 0 and "Nothing is calibrated" in result.notes[0]
