import numpy as np
import pytest

from holo_lab.core.errors import StorageError
from tests.support import ptychograms


def test_a_path_may_begin_with_a_tilde(small_lab, tmp_path, monkeypatch):
    """Python and Windows' shells do not expand ~."""
    (home := tmp_path / "home").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.chdir(tmp_path)
    small_lab.export_frames("~/frames.zip")
    small_lab.save(small_lab.propose(np.eye(9), method="fast", shape_only=True, offline=True)[0], "~/hologram")
    ptychograms.write_ptylab_file(
        home / "in.hdf5", np.random.default_rng(0).uniform(1, 2, (9, 16, 16)), ptychograms.create_led_array(3)
    )
    small_lab.fp.convert("~/in.hdf5", "~/out.hdf5")
    small_lab.fp.reconstruct("~/out.hdf5", "~/object", method="ap", iterations=1)
    assert {path.name for path in home.iterdir()} >= {"frames.zip", "hologram", "out.hdf5", "object"}
    assert not (tmp_path / "~").exists()


def test_directory_is_refused_as_an_output_file(small_lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StorageError, match="is a directory"):
        small_lab.export_frames(".")
