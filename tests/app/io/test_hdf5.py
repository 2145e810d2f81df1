"""A full disk is an ordinary error for every HDF5 writer. A crash would end pytest, so writers run in a subprocess."""

import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import holo_lab.app.io.hdf5
from holo_lab.app.workspace.dataset_exchange import export_dataset
from holo_lab.app.workspace.paths import Workspace
from tests.support.synthetic_data import create_dataset

SWEEP_FILE_SIZE_LIMIT = """
import gc, resource, sys
from pathlib import Path
import numpy as np
from holo_lab.app.workspace.dataset_exchange import export_dataset
from holo_lab.app.ptychography.dataset import PtychographyDataset, write_ptylab
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import StorageError
from holo_lab.models.ptychography.frame_stack import FrameStack
from holo_lab.models.ptychography.geometry import ScanGeometry

workspace, path = Workspace(sys.argv[1]), Path(sys.argv[2])
rng = np.random.default_rng(0)
scan = ScanGeometry.from_apertures(rng.uniform(-0.1, 0.1, (9, 2)), 0.2, 1e-6, 1e-5)
dataset = PtychographyDataset(FrameStack(rng.random((9, 48, 48))), scan)
write = {"export": lambda: export_dataset(workspace, "synthetic", path), "ptylab": lambda: write_ptylab(path, dataset)}
write[sys.argv[3]]()
expected, original_limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
for limit in [0, 100, 1000, 3000, *np.linspace(5000, len(expected) - 1, 30).astype(int).tolist()]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, original_limits[1]))
    try:
        write[sys.argv[3]]()
    except StorageError as error:
        assert "free space" in str(error), error
    else:
        raise AssertionError(f"No error at a limit of {limit} bytes")
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == expected
gc.collect()
resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
write[sys.argv[3]]()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
@pytest.mark.parametrize("writer", ["export", "ptylab"])
def test_a_full_disk_raises_and_keeps_the_previous_file(tmp_path, writer):
    create_dataset(Workspace(tmp_path / "lab"))
    command = [sys.executable, "-c", SWEEP_FILE_SIZE_LIMIT, tmp_path / "lab", tmp_path / "out" / "a.h5", writer]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_no_module_opens_an_hdf5_file_for_writing_directly():
    sources = Path(holo_lab.app.io.hdf5.__file__).parents[2].rglob("*.py")
    pattern = re.compile(r"""h5py\.File\(.*["'](w|w-|x|a|r\+)["']""")
    assert [path for path in sources if pattern.search(path.read_text(encoding="utf-8"))] == []


def test_hdf5_export_memory_does_not_grow_with_the_pair_count(tmp_path):
    workspace, peaks = Workspace(tmp_path), []
    for pattern_count in (100, 300):
        create_dataset(workspace, str(pattern_count), pattern_count, roi_px=128)
        tracemalloc.start()
        export_dataset(workspace, str(pattern_count), tmp_path / "a.h5")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]
