"""`doctor` with a flatness file that may wrap at another level than one wave."""

import re

import numpy as np
import pytest
from PIL import Image

from holo_lab import Lab
from tests.support.benches import get_simulation, write_small_bench


def run_doctor(directory, two_pi_level, wrap_level=256, setting=""):
    y, x = np.mgrid[:192, :256]
    Image.fromarray((((x - 120) ** 2 + (y - 90) ** 2) // 50 % wrap_level).astype(np.uint8)).save(directory / "flat.png")
    path = write_small_bench(directory) / "bench.toml"
    path.write_text(path.read_text().replace("[slm]", f"[slm]\nflatness_file = 'flat.png'\n{setting}"))
    with Lab(directory) as lab:
        get_simulation(lab).panel.response_rad[:] = 2 * np.pi * (np.arange(256) / two_pi_level) ** 1.2
        return str(lab.doctor())


@pytest.mark.parametrize("two_pi_level", [118, 217])
def test_level_of_one_wave_is_named(tmp_path, two_pi_level):
    match = re.search(r"flatness file: .* about (\d+) .* Set two_pi_level", run_doctor(tmp_path, two_pi_level))
    assert int(match[1]) == pytest.approx(two_pi_level, rel=0.05)


def test_panel_whose_top_level_is_one_wave_needs_no_setting(tmp_path):
    assert "It wraps at the top level" in run_doctor(tmp_path, 256)


@pytest.mark.parametrize(("wrap_level", "setting"), [(208, ""), (256, "two_pi_level = 208")])
def test_known_level_is_not_checked(tmp_path, wrap_level, setting):
    assert "flatness file" not in run_doctor(tmp_path, 208, wrap_level, setting)
