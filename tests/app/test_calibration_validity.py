"""A calibration, a result and a data set are used only for the bench and the settings that they were made with."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks import whole_panel_truth as truth
from holo_lab import Lab
from holo_lab.core.errors import InputError
from holo_lab.core.storage import RECORD_FILE
from holo_lab.drivers.correction import load_correction
from holo_lab.drivers.flatness_file import FlatnessReading
from tests.support.benches import get_simulation, measure_targets
from tests.support.whole_panel_scenes import create_spot_array

TESTS_DIRECTORY = Path(__file__).parents[1]
PLUGIN_SLM = "third_party_drivers:ThirdPartySlm"
NO_CAMERA_TOML = f"""wavelength_nm = 1000
[slm]
driver = "{PLUGIN_SLM}"
pixel_pitch_um = 10
[sample]
focal_length_mm = 2
[camera]
"""


@pytest.fixture
def format_1_directory(tmp_path):
    return shutil.copytree(TESTS_DIRECTORY / "workspaces" / "format-1", tmp_path / "format 1")


def edit_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("setting", ["two_pi_level = 200", "flatness_file = 'flat.png'"])
def test_a_changed_correction_refuses_the_calibration_and_the_data_set(whole_panel_lab, setting):
    lab, key = whole_panel_lab, setting.split()[0]
    lab.acquire("set", 1)
    lab.close()
    Image.new("L", (256, 192), 9).save(lab.workspace.root / "flat.png")
    edit_file(
        lab.workspace.bench_file, "[slm]", f"[sample]\nfocal_length_mm = 2\n[slm]\npixel_pitch_um = 20\n{setting}"
    )
    for run_job in (lambda: lab.spots([(50, 50)], offline=True), lambda: lab.spots([(50, 50)]), lab.refresh):
        with pytest.raises(InputError, match=f"no {key}"):
            run_job()
    with pytest.raises(InputError, match=key):
        lab.acquire("set", 2)
    lab.close()
    edit_file(lab.workspace.bench_file, setting, "")
    assert lab.calibration.name == "0001"


def test_format_1_adopts_the_first_settings_and_keeps_its_flatness_reading(format_1_directory):
    root, levels = format_1_directory, np.zeros((128, 160), np.uint8)
    flatness = (np.add.outer(3 * np.arange(128), 4 * np.arange(160)) % 208).astype(np.uint8)
    Image.fromarray(flatness).save(root / "flat.png")
    edit_file(root / "bench.toml", "[slm]", "[slm]\nflatness_file = 'flat.png'")
    stored_files = read_files(root)
    with Lab(root) as lab:
        assert lab.calibration.name == "0001"
        detected = load_correction(lab.session.settings.slm, levels.shape, 8, root).correct_levels(levels + 100)
        saved = lab.session.apply_slm_correction(levels + 100, 8)
        assert np.array_equal(saved, flatness + 100) and not np.array_equal(saved, detected)
        assert lab.session.bench.slm.flatness_reading == FlatnessReading.FULL_RANGE
        with lab.session.override_flatness_reading(lab.session.slm_correction):
            assert lab.session.bench.slm.flatness_reading == FlatnessReading.DETECTED_WRAP
        assert lab.session.bench.slm.flatness_reading == FlatnessReading.FULL_RANGE
    assert stored_files.items() <= read_files(root).items()
    Image.fromarray(flatness // 2).save(root / "flat.png")
    with Lab(root) as lab, pytest.raises(InputError, match=r"flatness_file.*other contents"):
        _ = lab.calibration


@pytest.mark.parametrize("camera_driver", ["none", "simulated"])
def test_a_bench_without_a_camera_ignores_calibrations_and_works_offline(format_1_directory, camera_driver):
    root = format_1_directory
    shutil.copy(TESTS_DIRECTORY / "plugins" / "third_party_drivers.py", root / "own_drivers.py")
    driver = PLUGIN_SLM.replace("third_party", "own")
    edit_file(root / "calibrations" / "0001" / RECORD_FILE, '"slm_driver": "simulated"', f'"slm_driver": "{driver}"')
    hologram_section = "[hologram]" + (root / "bench.toml").read_text().partition("[hologram]")[2]
    settings_text = NO_CAMERA_TOML.replace(PLUGIN_SLM, driver).replace("1000", "1064").replace("= 10\n", "= 10.64\n")
    (root / "bench.toml").write_text(f'{settings_text}driver = "{camera_driver}"\n{hologram_section}')
    with Lab(root) as lab:
        with pytest.raises(InputError, match="opened once"):
            lab.spots([(25, -12.5)], offline=True)
        shown = lab.spots([(25, -12.5)])
        far_field = np.abs(np.fft.fft2(np.exp(2j * np.pi * sys.modules["own_drivers"].PANEL["levels"] / 256)))
        assert np.unravel_index(far_field.argmax(), far_field.shape) == (128 - 8, 20)  # λf / pitch is 200 µm
        with pytest.raises(InputError, match="needs a camera"):
            lab.calibrate()
        with pytest.raises(InputError, match="camera pixels"):
            traps = replace(shown.traps, carrier_xy=np.array([0.1, 0.0]))
            lab.panel.balance([1.0], replace(shown, traps=traps))
        assert camera_driver != "none" or ("The SLM is ready" in lab.doctor().summary and not lab.simulated)
    with Lab(root) as lab:
        np.testing.assert_array_equal(lab.spots([(25, -12.5)], root / "out", offline=True).levels, shown.levels)
        lab.panel.save_steps([shown.levels], root / "path", 30.0)
        assert lab.panel.pattern(vortex=1, offline=True).shape == (128, 160) and lab.session.connected_bench is None


def test_a_refresh_moves_no_traps_and_renames_no_result(whole_panel_lab, tmp_path):
    lab, xy = whole_panel_lab, create_spot_array(whole_panel_lab, 2).xy
    proposed = lab.propose(measure_targets(lab, 1)[0], method="twin")[0]
    get_simulation(lab).pointing_offset_xy = np.array([4.8, -3.6])
    lab.idle()
    lab.spots(xy, tmp_path / "traps")
    lab.refresh()
    assert lab.drift is None
    for result in (lab.panel.balance(np.ones(4), tmp_path / "traps"), lab.spots(xy, measure=False)):
        assert truth.evaluate_spots(get_simulation(lab), result.levels, xy)[1] < 0.5  # the drift is 6 px
    lab.save(proposed, tmp_path / "saved")
    assert json.loads((tmp_path / "saved" / "result.json").read_text())["calibration"] == "0001" != lab.calibration.name
