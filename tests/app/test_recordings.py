"""Recordings of the camera: their frames, times and holograms."""

import json
import tracemalloc

import h5py
import numpy as np
import pytest
import tifffile

from holo_lab.app.recordings import recorder as recorder_module
from holo_lab.core.errors import InputError, StorageError
from holo_lab.ui.cli.main import main

WINDOW = (100, 90, 64, 48)


def read_recording(path):
    """Return the frames, the holograms, the per-frame columns by name, and the metadata."""
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            columns = {name: file[name][:] for name in ("time_s", "hologram_index", "is_settled")}
            return file["frames"][:], file["holograms"][:], columns, dict(file.attrs)
    holograms = tifffile.imread(path.with_suffix(".holograms.tif"))
    columns = np.genfromtxt(path.with_suffix(".frames.csv"), delimiter=",", names=True, dtype=None, ndmin=1)
    metadata = json.loads(tifffile.tiffcomment(path))
    return tifffile.imread(path), holograms.reshape(-1, *holograms.shape[-2:]), columns, metadata


@pytest.mark.parametrize("name", ["run.h5", "run.tif"])
def test_each_frame_has_its_time_and_its_hologram(small_lab, tmp_path, name):
    expected_frames, expected_holograms = [], []
    with small_lab.record(path := tmp_path / "new" / name, WINDOW, 0.002) as recorder:
        levels = small_lab.display.levels.copy()
        for value in (10, 10, 20):
            levels[:] = value  # the same array, changed in place
            small_lab.session.bench.show_levels(levels)
            expected_frames.append(recorder.record_frame().raw)
            expected_holograms.append(levels.copy())
    frames, holograms, columns, metadata = read_recording(path)
    assert np.array_equal(frames, expected_frames) and len(holograms) == 2
    assert np.array_equal(holograms[columns["hologram_index"]], expected_holograms)
    assert (np.diff(columns["time_s"]) > 0).all() and columns["is_settled"].all()
    assert (tuple(metadata["window"]), metadata["exposure_s"], metadata["simulated"]) == (WINDOW, 0.002, True)
    with pytest.raises(InputError, match="replaces no file"):
        small_lab.record(path)
    with pytest.raises(InputError, match="is closed"):
        recorder.record_frame()


@pytest.mark.parametrize("name", ["run.h5", "run.tif"])
def test_memory_is_flat_and_a_full_disk_keeps_the_frames(small_lab, tmp_path, monkeypatch, name):
    with small_lab.record(path := tmp_path / name, (0, 0, 128, 128)) as recorder:
        recorder.record_frames(2)
        tracemalloc.start()
        recorder.record_frames(30)
        retained_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        monkeypatch.setattr(recorder_module, "MIN_FREE_BYTES", 2**70)
        with pytest.raises(StorageError, match="ends after 32 frames"):
            recorder.record_frame()
    frames = read_recording(path)[0]
    assert len(frames) == 32 and retained_bytes < frames.nbytes / 4


def test_the_command_records_a_stored_array(small_lab, tmp_path, capsys):
    small_lab.spots([small_lab.calibration.geometry.readout.roi.centre_xy])
    small_lab.panel.save_array("one")
    small_lab.close()
    arguments = ["--workspace", str(small_lab.workspace.root), "record", "--frames", "2", "--show", "one"]
    assert main([*arguments, str(tmp_path / "run.avi")]) == 1 and ".h5" in capsys.readouterr().err
    assert main([*arguments, str(tmp_path / "run.h5")]) == 0 and "2 frames of 1 hologram" in capsys.readouterr().out
    x, y = np.rint(small_lab.calibration.geometry.readout.roi.centre_xy).astype(int)
    assert (read_recording(tmp_path / "run.h5")[0][:, y, x] > 100).all()
