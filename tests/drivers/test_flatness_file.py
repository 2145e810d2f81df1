"""Makers' phase maps, as a flatness file and as an imported wavefront."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from holo_lab.app.whole_panel.wavefront_files import apply_lookup_table, read_phase
from holo_lab.core.errors import InputError
from holo_lab.core.settings import SlmSettings
from holo_lab.drivers.correction import load_correction, wrap_with_correction
from holo_lab.drivers.flatness_file import FlatnessReading, detect_wrap_level

INPUTS = Path(__file__).parents[1] / "inputs"
SHAPE = (60, 80)
Y, X = np.indices(SHAPE)
WAVES = ((X - 31) ** 2 + (Y - 24) ** 2) / 1400 + X / 170


def compute_max_error(waves, expected_waves):
    return np.abs((waves - expected_waves + 0.5) % 1 - 0.5).max()


def write_santec_file(path, levels):
    header = ",".join(["Y/X", *map(str, range(SHAPE[1]))])
    np.savetxt(path, np.column_stack([np.arange(SHAPE[0]), levels]), "%d", ",", header=header, comments="")


@pytest.mark.parametrize("wrap_level", [118, 208, 225, 256])
@pytest.mark.parametrize("has_two_pi_level", [False, True])
def test_file_scaled_to_the_two_pi_level_gives_the_makers_phase(tmp_path, wrap_level, has_two_pi_level):
    Image.fromarray((WAVES % 1 * wrap_level).astype(np.uint8)).save(tmp_path / "flat.bmp")
    settings = SlmSettings(
        "screen", flatness_file="flat.bmp", two_pi_level=wrap_level - 1 if has_two_pi_level else None
    )
    levels = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
    gray_levels = load_correction(settings, SHAPE, 8, tmp_path).correct_levels(levels)
    assert compute_max_error(gray_levels / wrap_level, WAVES + levels / 256) < 0.02
    assert compute_max_error(read_phase(tmp_path / "flat.bmp", SHAPE) / (2 * np.pi), WAVES) < 0.01


def test_detected_wrap_is_continuous_and_the_full_range_reading_is_unchanged():
    name, shown, levels = "flatness_wraps_at_208.png", [], np.zeros((600, 800), np.uint8)
    driver = SimpleNamespace(shape=levels.shape, bit_depth=8, show=shown.append)
    slm = wrap_with_correction(driver, SlmSettings("screen", flatness_file=name, two_pi_level=208), INPUTS)
    slm.show(levels)
    slm.set_flatness_reading(FlatnessReading.FULL_RANGE)
    slm.show(levels)
    assert compute_max_error(np.diff(shown[0] / 208), 0) < 0.03
    np.testing.assert_array_equal(shown[1], np.rint(np.asarray(Image.open(INPUTS / name), float) * 208 / 255))


@pytest.mark.parametrize(
    "levels",
    [
        WAVES / WAVES.max() * 200,
        np.pad(X * 2.5, ((0, 0), (0, 8))),
        np.where((radius := np.hypot(X - 40, Y - 30)) < 28, radius**2 / 4, 0),
        (X > 40) * 128,
        np.random.default_rng(0).integers(0, 200, SHAPE),
        0 * X,
    ],
    ids=["smooth", "padded", "masked", "binary", "noise", "zero"],
)
def test_map_without_wraps_has_no_wrap_level(levels):
    assert detect_wrap_level(levels.astype(np.uint8)) is None


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize("bits", [8, 10])
def test_santec_table_holds_ten_bit_levels(tmp_path, has_labels, bits):
    path, levels = tmp_path / "wavefront.csv", (WAVES % 1 * 1024).astype(int)
    write_santec_file(path, levels) if has_labels else np.savetxt(path, levels, "%d", ",")
    correction = load_correction(SlmSettings("screen", flatness_file=path.name), SHAPE, bits, tmp_path)
    assert compute_max_error(correction.correct_levels(0 * correction.flatness) / 2**bits, WAVES) < 0.01
    assert compute_max_error(read_phase(path, SHAPE) / (2 * np.pi), WAVES) < 0.01


def test_levels_that_never_wrap_need_their_labels(tmp_path):
    np.savetxt(path := tmp_path / "wavefront.csv", X, "%d", ",")
    with pytest.raises(InputError, match="level of one wave is unknown"):
        read_phase(path, SHAPE)
    write_santec_file(path, X)
    np.testing.assert_allclose(read_phase(path, SHAPE), X * 2 * np.pi / 1024, atol=1e-6)


def test_wavefront_may_have_the_width_of_the_active_area():
    levels = np.asarray(Image.open(path := INPUTS / "flatness_792x600.png"))
    np.testing.assert_allclose(read_phase(path, (600, 800))[:, :792], levels * (np.pi / 128), atol=1e-5)


def test_table_of_drive_voltages_is_referred_to_the_controller():
    with pytest.raises(InputError, match="belongs in the SLM's controller"):
        apply_lookup_table(SimpleNamespace(phase_rad=np.zeros(256)), INPUTS / "controller.lut")
