"""A data set opens with a prefix of its pairs after any copy, kill or failed write."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from holo_lab import Lab
from holo_lab.app.workspace.append_log import JOURNAL_FILE
from holo_lab.app.workspace.datasets import Dataset, DatasetHeader, Pair
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import StorageError
from holo_lab.core.jobs import Job
from tests.support.benches import assert_pairs_match_simulation, get_simulation
from tests.support.synthetic_data import create_geometry, read_all_pairs

FORMAT_1_WORKSPACE = Path(__file__).parents[2] / "workspaces" / "format-1"


class SlowCopy:
    """Copies a tree one chunk at a time, in random file order, listing each directory when it is reached."""

    def __init__(self, source, destination, seed):
        self.destination, self._rng = destination, np.random.default_rng(seed)
        self._steps = self._copy_directory(source, destination)

    def copy_next_chunk(self):
        next(self._steps, None)

    def copy_remaining_chunks(self):
        list(self._steps)

    def _copy_directory(self, source, destination):
        destination.mkdir(parents=True)
        for name in self._rng.permutation(sorted(path.name for path in source.iterdir())):
            if (source / name).is_dir():
                yield from self._copy_directory(source / name, destination / name)
                continue
            size = (source / name).stat().st_size
            chunk_size = max(2000, size // 2 + 1)
            limit = self._rng.choice([size, np.inf])  # rsync stops at the listed size, cp at the end of the file
            with (source / name).open("rb", buffering=0) as reader, (destination / name).open("wb") as writer:
                while chunk := reader.read(int(min(chunk_size, limit - reader.tell()))):
                    writer.write(chunk)
                    yield


def copy_during(run, source, destination, interval, on_progress=lambda progress: None):
    """Start a `SlowCopy` at every `interval`th frame of `run(job)`, and return the finished copies."""
    copies = []

    def advance_copies(progress):
        on_progress(progress)
        if progress.stage in ("acquiring", "scanning"):
            if progress.done % interval == 0:
                copies.append(SlowCopy(source, destination / str(len(copies)) / source.name, len(copies)))
            for copy in copies:
                copy.copy_next_chunk()

    run(Job(advance_copies))
    for copy in copies:
        copy.copy_remaining_chunks()
    return [copy.destination for copy in copies]


def create_empty_dataset(path):
    return Dataset.create_log(path, DatasetHeader("2020-01-01", 4, create_geometry().readout, "|u1"))


def add_pairs(dataset, values):
    for value in values:
        dataset.add_pair(Pair(dataset.next_id, 0, np.eye(4), np.full((24, 24), value)))
        dataset.commit_writes()


def read_values(path):
    with Dataset(path) as dataset:
        return [int(pair.raw.mean()) for pair in dataset.iter_pairs(dataset.read_index()[0])]


def test_a_workspace_copied_during_acquisition_opens_and_resumes(small_lab, tmp_path):
    root = small_lab.workspace.root
    copies = copy_during(lambda job: small_lab.acquire("set", 60, job=job), root, tmp_path / "copies", 15)
    expected, pair_counts = read_all_pairs(small_lab.workspace, "set"), {}
    for copy in copies:
        with Workspace(copy).open_dataset("set") as dataset:
            pair_counts[copy] = len(dataset)
            assert dataset.read_index()[0].tolist() == list(range(len(dataset)))
            if len(dataset):
                assert np.array_equal(dataset.read_batch(dataset.read_index()[0]).image, expected.image[: len(dataset)])
    assert len(copies) == 12 and len(set(pair_counts.values())) > 4
    with Lab(min(copies, key=pair_counts.get)) as lab:
        lab.acquire("set", 60)
        assert assert_pairs_match_simulation(lab, "set") == 180


def test_a_copy_that_spans_a_retaken_block_opens(small_lab, tmp_path):
    def shift_beam(progress):
        if progress.done == 90:
            get_simulation(small_lab).pointing_offset_xy = np.array([2.0, -3.0])

    source = small_lab.workspace.data
    copies = copy_during(lambda job: small_lab.acquire("set", 60, job=job), source, tmp_path / "copies", 15, shift_beam)
    expected = read_all_pairs(small_lab.workspace, "set")
    assert len(copies) > 12
    for copy in copies:
        with Workspace(copy.parent).open_dataset("set") as dataset:
            assert np.array_equal(
                [pair.f for pair in dataset.iter_pairs(range(len(dataset)))] or expected.f[:0],
                expected.f[: len(dataset)],
            )


def test_a_workspace_copied_during_a_scan_opens_and_resumes(ready_lab, tmp_path):
    root = ready_lab.workspace.root
    copies = copy_during(lambda job: ready_lab.fp.acquire("cells", 5, job=job), root, tmp_path / "copies", 4)
    expected, frame_counts = ready_lab.fp.open("cells").frames.mean_intensities, set()
    for copy in copies[1:]:
        with Lab(copy) as lab:
            means = lab.fp.open("cells").frames.mean_intensities
        np.testing.assert_array_equal(means, expected[: len(means)])
        frame_counts.add(len(means))
    assert len(frame_counts) > 1
    with Lab(copies[0]) as lab:
        lab.fp.acquire("cells")
        assert lab.fp.open("cells").frames.count == 25


def test_a_format_1_set_is_extended_without_being_modified(tmp_path):
    root = shutil.copytree(FORMAT_1_WORKSPACE, tmp_path / "lab")
    with Lab(root) as lab:
        original = read_all_pairs(lab.workspace, "pairs")
        assert [path.name for path in (root / "data").iterdir()] == ["pairs.sqlite"]
        copies = copy_during(lambda job: lab.acquire("pairs", 30, job=job), root / "data", tmp_path / "copies", 15)
        expected = read_all_pairs(lab.workspace, "pairs")
        assert lab.workspace.list_dataset_names() == ["pairs"] and len(expected.f) == 90
    assert np.array_equal(expected.image[: len(original.f)], original.image)
    assert (root / "data/pairs.sqlite").read_bytes() == (FORMAT_1_WORKSPACE / "data/pairs.sqlite").read_bytes()
    for copy in copies:
        images = read_all_pairs(Workspace(copy.parent), "pairs").image
        assert len(images) >= len(original.f) and np.array_equal(images, expected.image[: len(images)])
    (root / "data/pairs.sqlite").unlink()
    with pytest.raises(StorageError, match=r"pairs\.sqlite, which is missing"):
        Workspace(root).open_dataset("pairs")


@pytest.mark.parametrize("pattern", [JOURNAL_FILE, "*.bin"])
def test_any_prefix_of_a_file_opens_and_resumes(tmp_path, pattern):
    with create_empty_dataset(tmp_path / "a.pairs") as dataset:
        add_pairs(dataset, [1, 2, 3, 4])
    (source,) = (tmp_path / "a.pairs").glob(pattern)
    pair_counts = []
    for size in np.linspace(0, source.stat().st_size, 25).astype(int):
        copy = shutil.copytree(source.parent, tmp_path / f"{size}.pairs")
        os.truncate(copy / source.name, size)
        with Dataset(copy) as dataset:
            pair_counts.append(len(dataset))
            add_pairs(dataset, [7, 8])
        assert read_values(copy) == [*range(1, pair_counts[-1] + 1), 7, 8]
    assert pair_counts == sorted(pair_counts) and set(pair_counts) == {0, 1, 2, 3, 4}


def test_a_commit_retried_after_an_interrupt_stores_each_pair_once(tmp_path, monkeypatch):
    def interrupt_after_journal_write(_):
        if (tmp_path / "a.pairs" / JOURNAL_FILE).stat().st_size:
            raise KeyboardInterrupt

    with create_empty_dataset(tmp_path / "a.pairs") as dataset:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "fsync", interrupt_after_journal_write)
            add_pairs(dataset, [1])
        add_pairs(dataset, [2, 3])
    assert read_values(tmp_path / "a.pairs") == [1, 2, 3]


def test_deleted_and_uncommitted_pairs_are_absent_after_reopening(tmp_path):
    with create_empty_dataset(tmp_path / "a.pairs") as dataset:
        add_pairs(dataset, [1, 2])
        dataset.skip_pair(2, "dark")
        dataset.delete_pairs_from(1)
        add_pairs(dataset, [5])
        dataset.add_pair(Pair(2, 0, np.eye(4), np.ones((24, 24))))
    assert read_values(tmp_path / "a.pairs") == [1, 5]
    with Dataset(tmp_path / "a.pairs") as dataset:
        assert (dataset.next_id, dataset.skipped_count) == (2, 0)


def test_a_corrupt_journal_is_refused(tmp_path):
    with create_empty_dataset(tmp_path / "a.pairs") as dataset:
        add_pairs(dataset, [1, 2, 3])
    journal = tmp_path / "a.pairs" / JOURNAL_FILE
    journal.write_bytes(journal.read_bytes().replace(b'"pair",1,', b'"pair",9,'))
    with pytest.raises(StorageError, match="lacks entries 1 to 1"):
        Dataset(tmp_path / "a.pairs")
