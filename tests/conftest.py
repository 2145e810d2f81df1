import os

# Set before numpy, torch or Qt load. Test processes run in parallel, so each uses one thread.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", QT_QPA_PLATFORM="offscreen")

import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from holo_lab import Lab
from tests.support.benches import write_small_bench

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _isolated_device_locks(tmp_path_factory):
    """Device locks are system-wide, and tests in other processes use the same device names."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROGRAMDATA", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture(autouse=True)
def _isolated_default_workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("HOLO_LAB_WORKSPACE", str(tmp_path / "default workspace"))


def get_calibrated_workspace(tmp_path_factory, name, options, whole_panel):
    """Calibrate once for all xdist workers, or once for all runs that set HOLO_LAB_TEST_CACHE to one directory."""
    root = tmp_path_factory.getbasetemp()
    root = Path(os.environ.get("HOLO_LAB_TEST_CACHE") or (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root))
    with FileLock(root / f"{name}.lock"):
        if not (root / name).exists():
            directory = write_small_bench(tmp_path_factory.mktemp(f"new-{name}"), options)
            with Lab(directory) as lab:
                assert lab.calibrate(whole_panel=whole_panel).twin
            shutil.move(directory, root / name)
    return root / name


@pytest.fixture(scope="session")
def calibrated_workspace(tmp_path_factory):
    """The small bench's workspace with an aperture calibration, shared by all tests: copy it before use."""
    return get_calibrated_workspace(tmp_path_factory, "aperture", "", whole_panel=False)


@pytest.fixture(scope="session")
def whole_panel_workspace(tmp_path_factory):
    """Like `calibrated_workspace`, with field-dependent lens errors and a whole-panel calibration."""
    return get_calibrated_workspace(tmp_path_factory, "whole-panel", "lens_errors = true", whole_panel=True)


@pytest.fixture
def small_lab(calibrated_workspace, tmp_path):
    """A `Lab` on a copy of `calibrated_workspace`."""
    with Lab(shutil.copytree(calibrated_workspace, tmp_path / "münchen lab")) as lab:
        yield lab


@pytest.fixture
def whole_panel_lab(whole_panel_workspace, tmp_path):
    """A `Lab` on a copy of `whole_panel_workspace`."""
    with Lab(shutil.copytree(whole_panel_workspace, tmp_path / "münchen lab")) as lab:
        yield lab


@pytest.fixture
def ready_lab(tmp_path):
    """A `Lab` on a new workspace, which has the default simulated bench and its built-in calibration."""
    with Lab(tmp_path / "ready") as lab:
        yield lab
