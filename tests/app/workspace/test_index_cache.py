"""The index cache never changes what a data set holds, whatever part of it a copy has."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from holo_lab.app.workspace import frame_log
from holo_lab.app.workspace.datasets import Dataset, DatasetHeader, DriftEntry, Pair
from tests.support.synthetic_data import create_geometry

FORMAT_1_DATA = Path(__file__).parents[2] / "workspaces" / "format-1" / "data"


@pytest.fixture(autouse=True)
def _small_segments(monkeypatch):
    monkeypatch.setattr(frame_log, "_MIN_SEGMENT_ENTRY_COUNT", 1)


def read_contents(path):
    with Dataset(path) as dataset:
        pairs = [(pair.id, pair.raw.tobytes()) for pair in dataset.iter_pairs(dataset.read_index()[0])]
        return pairs, dataset.next_id, dataset.skipped_count, dataset.read_drift_log(), dataset.header.pattern_count


def append_random_entries(path, rng):
    with Dataset(path) as dataset:
        grid, shape = dataset.header.grid, dataset.header.readout.roi.shape
        for _ in range(2):
            dataset.delete_pairs_from(dataset.next_id - int(rng.integers(5)))
            for value in rng.integers(256, size=3):
                dataset.add_pair(Pair(dataset.next_id, 0, np.eye(grid), np.full(shape, value)))
            dataset.skip_pair(dataset.next_id, "dark")
            dataset.log_drift(DriftEntry(dataset.next_id, *rng.random(5)))
            dataset.set_pattern_count(int(rng.integers(99)))
            dataset.commit_writes()


@pytest.mark.parametrize("seed", range(12))
def test_a_partial_copy_holds_the_same_with_and_without_the_cache(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "data" / "pairs.pairs"
    if seed % 2:
        shutil.copytree(FORMAT_1_DATA, path.parent)
    else:
        Dataset.create_log(path, DatasetHeader("2020-01-01", 4, create_geometry().readout, "|u1")).close()
    for _ in range(2):
        for _ in range(3):
            append_random_entries(path, rng)
        read_contents(path)
        file = rng.choice([*sorted(path.parent.glob("*.index/*")), *path.glob("*.bin"), *[path / "journal.log"] * 3])
        os.truncate(file, rng.integers(file.stat().st_size + 1))
        cached = read_contents(path)
        path.with_suffix(".index").rename(tmp_path / "cache")
        assert read_contents(path) == cached
        shutil.rmtree(path.with_suffix(".index"), ignore_errors=True)
        (tmp_path / "cache").rename(path.with_suffix(".index"))


def test_cached_entries_are_not_replayed(tmp_path, monkeypatch):
    path = shutil.copytree(FORMAT_1_DATA, tmp_path / "data") / "pairs.pairs"
    append_random_entries(path, np.random.default_rng(0))
    expected = read_contents(path)
    monkeypatch.setattr(Dataset, "_apply_entry", None)
    assert read_contents(path) == expected
