import subprocess
import sys

import numpy as np
import pytest

from holo_lab.app.workspace.model_store import (
    WEIGHTS_FILE,
    ModelCompatibility,
    ModelInfo,
    find_model,
    get_best_model,
    import_model,
    list_models,
    load_weights,
    save_model,
)
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import InputError, Remedy, StorageError
from holo_lab.core.storage import RECORD_FILE
from tests.support.synthetic_data import create_geometry

GEOMETRY = create_geometry()


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "here")


def save_test_model(workspace, score, kind="cvae", weight=1.0, **info):
    return save_model(
        workspace,
        ModelInfo(kind, ModelCompatibility.from_geometry(GEOMETRY), score, **info),
        {"w": np.full((2, 3), weight).T},
    )


def test_best_model_is_found_after_recalibration(workspace):
    save_test_model(workspace, 0.5)
    best = save_test_model(workspace, 0.2, weight=7.0)
    save_test_model(workspace, 0.3)
    save_test_model(workspace, 0.1, "cgan")
    assert get_best_model(workspace, "cvae", create_geometry(dark_counts=3.0)) == best
    assert load_weights(workspace, best)["w"].tolist() == [[7, 7]] * 3


def test_models_are_filtered_by_calibration(workspace):
    save_test_model(workspace, 0.1, "fast", calibration="0001")
    newer = save_test_model(workspace, 0.2, "fast", calibration="0002")
    assert find_model(workspace, "fast", GEOMETRY, "0002") == newer
    assert find_model(workspace, "fast", GEOMETRY, "0003") is None


@pytest.mark.parametrize(
    ("other", "expected_text"),
    [({"grid": 5}, "5x5"), ({"roi_px": 30}, "30 px"), ({"aperture_px": 80}, "80 px"), ({"wavelength_nm": 532}, "532")],
)
def test_model_of_another_bench_is_rejected(workspace, other, expected_text):
    save_test_model(workspace, 0.1)
    with pytest.raises(InputError, match=f"was trained for.*{expected_text}") as error:
        get_best_model(workspace, "cvae", create_geometry(**other))
    assert error.value.remedy is Remedy.TRAIN_MODEL


@pytest.mark.parametrize("non_finite", [{"score": np.nan}, {"score": 0.1, "weight": np.inf}])
def test_a_diverged_model_is_not_stored(workspace, non_finite):
    with pytest.raises(InputError, match="diverged"):
        save_test_model(workspace, **non_finite)
    assert list_models(workspace) == []


def test_damaged_model_does_not_hide_the_others(workspace):
    first, second = save_test_model(workspace, 0.1), save_test_model(workspace, 0.2)
    (workspace.models / first.name / RECORD_FILE).write_text("{")
    assert list_models(workspace) == [second]
    (workspace.models / second.name / WEIGHTS_FILE).write_bytes(b"cut")
    with pytest.raises(StorageError, match="weights"):
        load_weights(workspace, second)


def test_imported_model_is_copied_once(workspace, tmp_path):
    source_workspace = Workspace(tmp_path / "elsewhere")
    save_test_model(workspace, 0.5)
    directory = source_workspace.models / save_test_model(source_workspace, 0.1, weight=3.0).name
    assert (
        import_model(workspace, directory)
        == import_model(workspace, directory)
        == get_best_model(workspace, "cvae", GEOMETRY)
    )
    assert [load_weights(workspace, info)["w"].max() for info in list_models(workspace)] == [1, 3]
    with pytest.raises(InputError, match="not a model"):
        import_model(workspace, tmp_path)


def test_store_samplers_and_export_do_not_import_torch():
    modules = (
        "holo_lab.app.workspace.model_store, holo_lab.app.gladrow2019.samplers, "
        "holo_lab.app.workspace.dataset_exchange, holo_lab.ui.cli.gladrow2019"
    )
    assert (
        subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"]).returncode
        == 0
    )
