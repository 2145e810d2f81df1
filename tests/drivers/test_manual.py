"""The examples in the manual's hardware pages run unmodified."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from holo_lab import Lab
from holo_lab.drivers.loading import resolve_driver_class
from holo_lab.drivers.options import validate_options


def read_examples(page, language):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_plug_in_passes_its_check_and_drives_a_bench(tmp_path, monkeypatch):
    driver, check = read_examples("drivers.md", "python")
    monkeypatch.chdir(tmp_path)
    Path("our_lab.py").write_text(driver)
    Path("bench.toml").write_text(read_examples("drivers.md", "toml")[0])
    subprocess.run([sys.executable, "-c", check], check=True)
    Path("levels.npy").unlink()
    with Lab(tmp_path) as lab:
        assert np.array_equal(lab.session.bench.levels, np.load("levels.npy"))
    del sys.modules["our_lab"]


def test_the_bench_files_name_real_drivers_and_options(tmp_path):
    checked_drivers = []
    for text in read_examples("real-bench.md", "toml"):
        (tmp_path / "bench.toml").write_text(text)
        settings = Lab(tmp_path).session.settings
        for device, section in (("SLM", settings.slm), ("camera", settings.camera), ("laser", settings.laser)):
            if section:
                validate_options(resolve_driver_class(device, section.driver), section.options, device)
                checked_drivers.append(section.driver)
    assert set(checked_drivers) == {"screen", "genicam", "ipg", "slmsuite"}
