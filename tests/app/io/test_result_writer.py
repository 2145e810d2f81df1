"""A command removes only what holo-lab wrote, and replaces a result whole or not at all."""

import errno
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from holo_lab.app.holograms.result_files import HOLOGRAM_FILES, HOLOGRAM_RESULT
from holo_lab.app.io.result_writer import SequenceWriter, create_step_directory, recover_result
from holo_lab.core.errors import InputError, JobCancelledError, StorageError
from holo_lab.core.jobs import Job

FORMAT_1 = Path(__file__).parents[2] / "workspaces/format-1"
TARGET = np.eye(9)
OFFLINE = {"method": "fast", "shape_only": True, "offline": True}


@pytest.fixture
def output_directory(tmp_path):
    (directory := tmp_path / "output").mkdir()
    return directory


@pytest.fixture
def spots_xy(small_lab):
    return np.array(small_lab.calibration.geometry.readout.roi.centre_xy) + np.array([[-15, 0], [15, 0], [0, 20]])


def read_tree(directory):
    return {
        path.relative_to(directory).as_posix(): path.is_file() and path.read_bytes() for path in directory.rglob("*")
    }


def remove_manifests(directory):
    for path in directory.rglob(".holo-lab-*.json"):
        path.unlink()


def write_steps(directory, content, step_count):
    with SequenceWriter(directory, HOLOGRAM_RESULT, HOLOGRAM_FILES).open_transaction() as staging:
        for index in range(step_count):
            step_directory = create_step_directory(staging, index)
            for name in HOLOGRAM_FILES:
                (step_directory / name).write_text(content)


def create_cancelling_job(step_index):
    job = Job(
        lambda progress: progress.stage in ("proposing", "writing") and progress.done == step_index and job.cancel()
    )
    return job


def fail_with_full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("has_manifest", [True, False])
def test_pattern_keeps_user_files_with_result_names(small_lab, output_directory, has_manifest):
    for name in ("target.npy", "measured.npy", "f.npy", "hologram-2024.png", "traps.zip"):
        (output_directory / name).write_text("user data")
    expected = read_tree(output_directory)
    for vortex in (1, 2):
        small_lab.panel.pattern(output_directory, offline=True, vortex=vortex)
        if not has_manifest:
            remove_manifests(output_directory)
    assert expected.items() < read_tree(output_directory).items()


@pytest.mark.parametrize(
    ("name", "run_command"),
    [
        ("hologram.png", lambda lab, out: lab.panel.pattern(out, vortex=1)),
        ("result.json", lambda lab, out: lab.panel.pattern(out, vortex=1)),
        ("000/powers.csv", lambda lab, out: lab.spots([(100, 100)], out)),
        ("001/measured.npy", lambda lab, out: lab.propose(np.stack([TARGET] * 2), out, shape_only=True)),
        ("000/target.npy", lambda lab, out: lab.propose(TARGET, out, method="gs", shape_only=True)),
        ("007/hologram.png", lambda lab, out: lab.panel.create_step_writer(out)),
        ("table.csv", lambda lab, out: lab.evaluate_and_report(out, targets=2)),
        ("report.md", lambda lab, out: lab.fp.experiment(out)),
    ],
)
def test_user_file_conflict_is_refused_before_devices_open(small_lab, output_directory, name, run_command):
    (path := output_directory / name).parent.mkdir(exist_ok=True)
    path.write_text('{"simulated": true, "author": "user"}')
    expected = read_tree(output_directory)
    with pytest.raises(InputError, match=f"{path.name} would be overwritten"):
        run_command(small_lab, output_directory)
    assert read_tree(output_directory) == expected
    assert small_lab.session.connected_bench is None


def test_modified_result_file_belongs_to_user(output_directory):
    write_steps(output_directory, "old", 1)
    (output_directory / "000/hologram.png").write_text("modified")
    with pytest.raises(InputError, match="modified since"):
        write_steps(output_directory, "new", 1)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_own_input_is_never_replaced(small_lab, output_directory, spots_xy, has_manifest):
    small_lab.propose(TARGET, output_directory / "proposal", method="fast", shape_only=True)
    small_lab.spots(spots_xy, output_directory / "spots", offline=True)
    small_lab.panel.pattern(output_directory, offline=True, vortex=1)
    if not has_manifest:
        remove_manifests(output_directory)
    expected = read_tree(output_directory)
    with pytest.raises(InputError, match=r"The input .*measured\.npy"):
        small_lab.propose(output_directory / "proposal/000/measured.npy", output_directory / "proposal", **OFFLINE)
    with pytest.raises(InputError, match=r"The input .*powers\.csv"):
        small_lab.spots(output_directory / "spots/000/powers.csv", output_directory / "spots")
    with pytest.raises(InputError, match=r"The input .*hologram\.png"):
        small_lab.panel.pattern(output_directory, file=output_directory / "hologram.png")
    assert read_tree(output_directory) == expected


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("command", ["stack", "move"])
def test_shorter_sequence_removes_only_stale_steps(small_lab, output_directory, command, has_manifest):
    levels = small_lab.panel.pattern(output_directory / "2024", offline=True, vortex=1)

    def write_sequence(step_count):
        if command == "stack":
            small_lab.propose(np.stack([TARGET] * step_count), output_directory, **OFFLINE)
        else:
            small_lab.panel.save_steps([levels] * step_count, output_directory, 30)

    write_sequence(4)
    if not has_manifest:
        remove_manifests(output_directory)
    for name in ("000/notes.txt", "003/measured.npy"):
        (output_directory / name).write_text("user data")
    write_sequence(2)
    assert sorted(path.name for path in output_directory.iterdir()) == ["000", "001", "003", "2024"]
    assert read_tree(output_directory / "003") == {"measured.npy": b"user data"}
    assert (output_directory / "000/notes.txt").exists() and (output_directory / "2024/hologram.png").exists()


def test_cancelled_stack_keeps_finished_targets_or_old_result(small_lab, output_directory):
    with pytest.raises(JobCancelledError):
        small_lab.propose(np.stack([TARGET] * 3), output_directory, job=create_cancelling_job(2), **OFFLINE)
    assert sorted(path.parent.name for path in output_directory.rglob("result.json")) == ["000", "001"]
    expected = read_tree(output_directory)
    with pytest.raises(JobCancelledError):
        small_lab.propose(np.stack([TARGET[::-1]] * 3), output_directory, job=create_cancelling_job(2), **OFFLINE)
    assert read_tree(output_directory) == expected


def test_cancelled_move_writes_nothing(small_lab, output_directory):
    levels = small_lab.panel.pattern(offline=True, vortex=1)
    with pytest.raises(JobCancelledError):
        small_lab.panel.save_steps([levels] * 3, output_directory / "move", 30, create_cancelling_job(2))
    assert not read_tree(output_directory)


def test_balance_retry_after_full_disk_corrects_once(small_lab, output_directory, spots_xy, monkeypatch):
    small_lab.spots(spots_xy, output_directory, offline=True)
    expected_tree, values = read_tree(output_directory), [1.0, 1.2, 0.8]
    expected = small_lab.panel.balance(values, output_directory, offline=True)
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space"):
        patch.setattr("PIL.Image.Image.save", lambda *_, **__: fail_with_full_disk())
        small_lab.panel.balance(values, output_directory, output_directory, offline=True)
    assert read_tree(output_directory) == expected_tree
    retried = small_lab.panel.balance(values, output_directory, output_directory, offline=True)
    assert np.array_equal(retried.traps.target_power, expected.traps.target_power)
    assert read_tree(output_directory)["000/traps.zip"] != expected_tree["000/traps.zip"]


def test_reconstruction_is_replaced_whole(ready_lab, output_directory, monkeypatch):
    scan_directory = shutil.copytree(FORMAT_1 / "ptychography", ready_lab.workspace.root / "ptychography")
    recording = ready_lab.fp.open(next((scan_directory / "scans").iterdir()).name)
    ready_lab.fp.reconstruct(recording, output_directory, "ap", 1)
    remove_manifests(output_directory)
    expected = read_tree(output_directory)
    with pytest.raises(InputError, match=r"The input .*amplitude\.tif"):
        ready_lab.fp.reconstruct(recording, output_directory, input_paths=[output_directory / "amplitude.tif"])
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space"):
        patch.setattr("tifffile.imwrite", lambda *_, **__: fail_with_full_disk())
        ready_lab.fp.reconstruct(recording, output_directory, "ap", 2)
    assert read_tree(output_directory) == expected
    result = ready_lab.fp.reconstruct(recording, output_directory, "ap", 2)
    assert json.loads((output_directory / "report.json").read_text())["residual"] == result.residual


@pytest.mark.parametrize("step_count", [1, 3])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_failure_or_kill_at_any_rename_restores_old_result(output_directory, tmp_path, monkeypatch, error, step_count):
    write_steps(output_directory, "old", 2)
    expected, replace_path = read_tree(output_directory), Path.replace
    for failing_index in range(1 + 3 * (2 + step_count)):
        killed_directory, call_indices = tmp_path / f"killed-{failing_index}", itertools.count()

        def replace_or_fail(source, destination, state=(failing_index, call_indices, killed_directory)):
            if next(state[1]) == state[0]:
                shutil.copytree(output_directory, state[2])  # the state that a kill would leave
                raise error
            return replace_path(source, destination)

        with monkeypatch.context() as patch, pytest.raises((StorageError, KeyboardInterrupt)):
            patch.setattr(Path, "replace", replace_or_fail)
            write_steps(output_directory, "new", step_count)
        assert read_tree(output_directory) == expected
        assert len({path.read_text() for path in killed_directory.glob("0*/[!.]*")}) <= 1
        recover_result(killed_directory / "000", HOLOGRAM_RESULT)
        assert expected.items() <= read_tree(killed_directory).items()
        write_steps(killed_directory, "old", 2)
        assert read_tree(killed_directory) == expected


def test_concurrent_writer_is_refused(output_directory):
    writer = SequenceWriter(output_directory, HOLOGRAM_RESULT, HOLOGRAM_FILES)
    with writer.open_transaction(), pytest.raises(StorageError, match="Another job"):
        write_steps(output_directory, "new", 1)
