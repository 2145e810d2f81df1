"""The commands for data sets, models and the evaluation of Gladrow 2019."""

import json
from pathlib import Path

import numpy as np
import pytest

from holo_lab.app.gladrow2019 import noisy_square
from holo_lab.models.gladrow2019.noisy_square import reproduce_figure_3
from holo_lab.models.gladrow2019.settings import GenerativeTrainingSettings
from holo_lab.ui.cli.main import main


@pytest.fixture
def run_cli(small_lab, capsys):
    def run_cli(*arguments, expected_status=0):
        assert main([*map(str, arguments), "--workspace", str(small_lab.workspace.root)]) == expected_status
        output = capsys.readouterr()
        return output.err if expected_status else json.loads(output.out) if "--json" in arguments else output.out

    return run_cli


def test_data_and_models_from_the_command_line(run_cli, small_lab, tmp_path):
    run_cli("acquire", "a", "--patterns", 10)
    run_cli("acquire", "b", "--patterns", 2, "--seed", 1)
    assert run_cli("merge", "both", "a", "b", "--json")["pairs"] == 36
    assert run_cli("export", "both", tmp_path / "both.npz", "--json")["pairs"] == 36
    with np.load(tmp_path / "both.npz") as file:
        assert (file["f"].shape, file["f"].dtype.kind, file["image"].shape) == ((36, 8, 8), "c", (36, 48, 48))
    assert "no .txt files" in run_cli("import", "imported", tmp_path, expected_status=1)

    assert "no models yet" in run_cli("models")
    model_info = run_cli("train", "cvae", "--data", "a", "--epochs", 2, "--latent", 4, "--json")
    assert (model_info["frames"], model_info["settings"]["latent"], len(model_info["curves"]["loss"])) == (30, 4, 2)
    assert (small_lab.workspace.results / "training-0001.png").read_bytes().startswith(b"\x89PNG")
    assert '30 pairs of "a"' in run_cli("models", "--add", small_lab.workspace.models / "0001")
    assert "--steps does not apply" in run_cli("train", "cvae", "--steps", 5, expected_status=1)
    assert "--epochs does not apply" in run_cli("train", "fast", "--epochs", 5, expected_status=1)
    output = run_cli("evaluate", "--targets", 2, "--draws", 1, "--method", "cvae", "--out", tmp_path / "out")
    assert output.startswith("[simulated]") and "repeat" in output and (tmp_path / "out" / "report.html").exists()


def test_reproduce_trains_only_what_is_missing(run_cli):
    run_cli("acquire", "paper", "--patterns", 4)
    run_cli("train", "cgan", "--epochs", 1)
    run_cli("train", "fast", "--steps", 2)
    result = run_cli("reproduce", "--patterns", 4, "--epochs", 1, "--targets", 2, "--json")
    assert [model["kind"] for model in run_cli("models", "--json")["models"]] == [
        "cgan",
        "fast",
        "cvae",
        "cvae-forward",
    ]
    assert len(result["rows"]) == 7 + 6 and not result["left_out"]
    assert Path(result["report"]).exists()


def test_noisy_square_writes_its_figure(run_cli, monkeypatch):
    monkeypatch.setattr(
        noisy_square,
        "reproduce_figure_3",
        lambda job: reproduce_figure_3(GenerativeTrainingSettings(epochs=1, batch_size=5000, latent=1), job),
    )
    result = run_cli("noisy-square", "--json")
    assert len({row["model"] for row in result["rows"]}) == 4
    assert Path(result["figure"]).read_bytes().startswith(b"\x89PNG")
