import json
import tracemalloc

import h5py
import numpy as np
import pytest

from holo_lab.app.gladrow2019.samplers import load_sampler
from holo_lab.app.gladrow2019.training import train_model
from holo_lab.app.workspace.dataset_exchange import export_dataset, import_dataset, merge_datasets
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import InputError, JobCancelledError, StorageError
from holo_lab.core.jobs import Job
from holo_lab.models.aperture.sampling import PatternSampler
from tests.support.synthetic_data import compute_image, create_dataset, create_geometry, read_all_pairs

F = np.concatenate([PatternSampler.create_default(4).sample_pattern(index) for index in range(3)])
IMAGES = np.rint([compute_image(f) for f in F])


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "lab")


def create_cancelled_job():
    job = Job()
    job.cancel()
    return job


def write_text_dataset(directory, reformat=lambda text: text, overrides=None):
    parts = {"inFourier": 100 * np.abs(F), "inFourierIm": np.angle(F), "out": IMAGES}
    for part, matrices in (parts | (overrides or {})).items():
        (directory / part).mkdir(parents=True)
        for number, matrix in enumerate(matrices):
            text = "".join("\t".join(f"{value:.3f}" for value in row) + "\n" for row in matrix)
            (directory / part / f"{number:05d}.txt").write_bytes(reformat(text).encode())
    return directory


@pytest.mark.parametrize(("name", "open_file"), [("a.npz", np.load), ("a.NPZ", np.load), ("a.h5", h5py.File)])
def test_export_contains_the_pairs_and_their_metadata(workspace, tmp_path, name, open_file):
    create_dataset(workspace, seed=5)
    assert export_dataset(workspace, "synthetic", tmp_path / "new" / name) == 60
    pairs = read_all_pairs(workspace, "synthetic")
    with open_file(tmp_path / "new" / name) as file:
        for key in ("f", "image", "pattern", "power"):
            assert np.array_equal(file[key][()], getattr(pairs, key))
        assert file["drift"]["x_px"].tolist() == [0.5]
        metadata = json.loads(file["metadata"][()])
    assert (metadata["simulated"], metadata["sampling"]["seed"]) == (True, 5)
    assert metadata["readout"] == {
        "roi": [10, 20, 24, 24],
        "exposure_s": 0.01,
        "dark_counts": 8.0,
        "dark_noise_counts": 1.0,
        "ceiling_counts": 255.0,
        "hot_xy": [[12, 23]],
        "exposure_step_s": 0.0,
    }
    assert metadata["mapping"]["px_per_cycle"] == [[500, 0], [0, 500]]


@pytest.mark.parametrize(("name", "open_file"), [("a.npz", np.load), ("a.hdf5", h5py.File)])
def test_empty_dataset_exports_empty_arrays(workspace, tmp_path, name, open_file):
    create_dataset(workspace, pattern_count=0)
    assert export_dataset(workspace, "synthetic", tmp_path / name) == 0
    with open_file(tmp_path / name) as file:
        assert (file["f"].shape, file["image"].shape) == ((0, 4, 4), (0, 24, 24))


def test_export_memory_does_not_grow_with_the_pair_count(workspace, tmp_path):
    peaks = []
    for pattern_count in (100, 300):
        create_dataset(workspace, str(pattern_count), pattern_count, roi_px=128)
        tracemalloc.start()
        export_dataset(workspace, str(pattern_count), tmp_path / "a.npz")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_failed_export_keeps_the_existing_file(workspace, tmp_path):
    create_dataset(workspace)
    existing_path = tmp_path / "out" / "a.npz"
    existing_path.parent.mkdir()
    existing_path.write_text("old")
    with pytest.raises(JobCancelledError):
        export_dataset(workspace, "synthetic", existing_path, create_cancelled_job())
    with pytest.raises(StorageError, match="Cannot write"):
        export_dataset(workspace, "synthetic", existing_path / "b.npz")
    with pytest.raises(InputError, match=r"End it in \.npz"):
        export_dataset(workspace, "synthetic", existing_path.with_suffix(".csv"))
    assert [path.read_text() for path in existing_path.parent.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(".", ","),
        lambda text: text.replace("\n", "\t\n") + "\n",
    ],
)
def test_import_accepts_text_format_variants(workspace, tmp_path, reformat):
    assert import_dataset(workspace, "imported", write_text_dataset(tmp_path / "imported", reformat)) == 9
    pairs = read_all_pairs(workspace, "imported")
    assert np.allclose(pairs.f, F, atol=1e-3)
    assert np.array_equal(pairs.image, IMAGES)
    assert [len(set(pattern_ids)) for pattern_ids in pairs.pattern.reshape(3, 3)] == [1, 1, 1]
    assert len(set(pairs.pattern)) == 3


def test_imaginary_parts_are_not_read_as_phases(workspace, tmp_path):
    directory = write_text_dataset(
        tmp_path / "imported", overrides={"inFourier": 100 * F.real, "inFourierIm": 100 * F.imag}
    )
    with pytest.raises(InputError, match="--imaginary"):
        import_dataset(workspace, "imported", directory)
    import_dataset(workspace, "imported", directory, imaginary=True)
    assert np.allclose(read_all_pairs(workspace, "imported").f, F, atol=1e-4)


@pytest.mark.parametrize("part", ["inFourier", "out"])
@pytest.mark.parametrize("content", [None, b"", b"1\t2\n3\t4\n", b"one\ttwo", b"\xff\xfe1\x00", b"nan\t0\t0\t0\n" * 4])
def test_invalid_file_is_named_and_nothing_is_imported(workspace, tmp_path, part, content):
    path = write_text_dataset(tmp_path / "imported") / part / "00007.txt"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=rf"{part}.*00007\.txt"):
        import_dataset(workspace, "imported", tmp_path / "imported")
    assert not list(workspace.data.glob("*"))


def test_model_of_imported_data_is_incompatible_with_any_bench(workspace, tmp_path):
    import_dataset(workspace, "imported", write_text_dataset(tmp_path / "imported"))
    train_model(workspace, "cvae", epochs=1)
    with pytest.raises(InputError, match="unknown bench"):
        load_sampler(workspace, "cvae", create_geometry())


def test_merge_keeps_every_pair_and_identifies_duplicate_patterns(workspace):
    for name, pattern_count, seed in [("a", 5, 0), ("b", 4, 1), ("again", 2, 0)]:
        create_dataset(workspace, name, pattern_count, seed)
    assert merge_datasets(workspace, "all", ["a", "b", "again"]) == 33
    merged = read_all_pairs(workspace, "all")
    assert np.array_equal(
        merged.image, np.concatenate([read_all_pairs(workspace, n).image for n in ("a", "b", "again")])
    )
    assert len(set(merged.pattern)) == 9
    assert np.array_equal(merged.pattern[:6], merged.pattern[-6:])
    with workspace.open_dataset("all") as dataset:
        assert [entry.next_id for entry in dataset.read_drift_log()] == [0, 15, 27]


def test_merge_across_calibrations_preserves_counts(workspace):
    create_dataset(workspace, "a", 2)
    create_dataset(workspace, "b", 2, dark_counts=60.0)
    merge_datasets(workspace, "both", ["a", "b"])
    first, overrides = np.split(read_all_pairs(workspace, "both").image, 2)
    assert np.allclose(first, read_all_pairs(workspace, "a").image, atol=1e-4)
    assert np.allclose(overrides, first, atol=1.2)


def test_failed_merge_changes_nothing(workspace):
    for name, wavelength_nm in [("a", 1064), ("b", 1064), ("green", 532)]:
        create_dataset(workspace, name, 2, wavelength_nm=wavelength_nm)
    for name, sources, expected_text in [
        ("new", ["a", "green"], "532"),
        ("new", ["a", "a"], "once"),
        ("a", ["a", "b"], "already"),
    ]:
        with pytest.raises(InputError, match=expected_text):
            merge_datasets(workspace, name, sources)
    with pytest.raises(JobCancelledError):
        merge_datasets(workspace, "new", ["a", "b"], create_cancelled_job())
    assert sorted(path.stem for path in workspace.data.iterdir()) == ["a", "b", "green"]


@pytest.mark.parametrize("roi_px", [64, 100, 130])
def test_storage_overhead_is_below_twenty_percent(tmp_path, roi_px):
    workspace = Workspace(tmp_path)
    create_dataset(workspace, pattern_count=50, roi_px=roi_px)
    size_bytes = sum(path.stat().st_size for path in workspace.data.rglob("*") if path.is_file())
    with workspace.open_dataset("synthetic") as dataset:
        assert 150 * roi_px**2 < dataset.size_bytes == size_bytes < 1.2 * 150 * roi_px**2
