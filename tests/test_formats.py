"""What each version stored still opens, whole, and still works."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from holo_lab import HoloLabError, Lab
from holo_lab.core.storage import FORMAT_VERSION, RECORD_FILE
from holo_lab.ui.cli.main import main
from tests.support.benches import assert_pairs_match_simulation
from tests.support.workspace_checksums import compute_checksums


def copy_workspace(version, tmp_path):
    return shutil.copytree(Path(__file__).parent / "workspaces" / f"format-{version}", tmp_path / "für später")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_workspace_opens_completely_and_can_be_extended(version, tmp_path):
    root = copy_workspace(version, tmp_path)
    with Lab(root) as lab:
        assert compute_checksums(lab) == pytest.approx(json.loads((root / "contents.json").read_text()), rel=1e-3)
        lab.acquire("pairs", 10)
        assert assert_pairs_match_simulation(lab, "pairs") == 30
        with lab.workspace.open_dataset("pairs") as dataset:
            target = dataset.read_batch([0]).image[0]
        assert lab.propose(target, method="fast")[0].measured_nrmse < 0.2
        assert np.isfinite(lab.propose(target, method="cvae")[0].measured_nrmse)


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (lambda text: text.replace(f'"format": {FORMAT_VERSION}', '"format": 99'), "newer holo-lab"),
        (lambda text: text[: len(text) // 2], "damaged"),
    ],
)
def test_an_unreadable_record_is_reported(edit, expected_message, tmp_path, capsys):
    root = copy_workspace(FORMAT_VERSION, tmp_path)
    model, calibration = (root / store / "0001" / RECORD_FILE for store in ("models", "calibrations"))
    model.write_text(edit(model.read_text()))
    with Lab(root) as lab, pytest.raises(HoloLabError, match=expected_message):
        lab.propose(np.eye(28), method="cvae")
    calibration.write_text(edit(calibration.read_text()))
    for command in ("models", "calibrations"):
        assert main([command, "--workspace", str(root)]) == 0
        assert expected_message in capsys.readouterr().out


@pytest.mark.parametrize("name", ["nul", "CON", "com1.old", "../up"])
def test_a_name_that_would_lose_the_data_is_refused(name, ready_lab):
    with pytest.raises(HoloLabError, match="name"):
        ready_lab.acquire(name, 1)
