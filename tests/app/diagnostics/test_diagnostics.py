# ruff: noqa: F401, F811 (fixtures are imported)
import io
import json
import zipfile

import numpy as np
import pytest
from PIL import Image

from holo_lab import Job, Lab
from holo_lab.app.diagnostics.recording import Recording
from holo_lab.app.diagnostics.redaction import Redactor
from holo_lab.app.diagnostics.replay import load_calibration_frames
from holo_lab.core.errors import InputError, JobCancelledError, OpticalSignalError
from holo_lab.ui.cli.main import main
from tests.support.benches import TINY_BENCH_TOML, get_simulation
from tests.support.fake_harvesters import create_rig


@pytest.fixture
def tiny_lab(tmp_path):
    (tmp_path / "bench").mkdir()
    (tmp_path / "bench" / "bench.toml").write_text(TINY_BENCH_TOML.replace("settle_ms = 200\n", ""))
    with Lab(tmp_path / "bench") as lab:
        yield lab


def read_image(archive, name):
    return np.array(Image.open(io.BytesIO(archive.read(name))))


def test_failed_calibration_is_stored_whole_and_fails_alike_elsewhere(tiny_lab, tmp_path):
    bench, captured = tiny_lab.session.bench, []
    grab = bench.camera.grab

    def grab_and_block_the_beam():
        get_simulation(tiny_lab).transmission = float(len(captured) < 45)
        captured.append((grab(), bench.levels.copy()))
        return captured[-1][0]

    bench.camera.grab = grab_and_block_the_beam
    with pytest.raises(OpticalSignalError) as original:
        tiny_lab.calibrate()
    path = tmp_path / "report.zip"
    assert tiny_lab.export_diagnostics(path) == len(captured)
    with zipfile.ZipFile(path) as archive:
        index = json.loads(archive.read("last-calibration.json"))
        for frame, (raw, levels) in zip(index["frames"], captured, strict=True):
            assert np.array_equal(read_image(archive, f"frames/{frame['index']:05d}.png"), raw)
            assert np.array_equal(read_image(archive, f"holograms/{frame['hologram_id']}.png"), levels)
        assert len({frame["stage"] for frame in index["frames"]}) > 2
        assert original.value.message in index["run"]["outcome"]
        assert read_image(archive, "contact-sheet.png").std() > 50
    with Lab(tmp_path / "elsewhere") as lab, pytest.raises(type(original.value)) as replayed:
        lab.fit_from_frames(path)
    assert replayed.value.message == original.value.message


def test_resumed_calibration_keeps_its_earlier_frames_and_skips_a_damaged_one(tiny_lab, tmp_path):
    bench = tiny_lab.session.bench
    for frame_limit in (4, 8):
        job = Job(lambda _, limit=frame_limit: bench.frame_count >= limit and job.cancel())  # noqa: B023
        with pytest.raises(JobCancelledError):
            tiny_lab.calibrate(job)
    path = tmp_path / "report.zip"
    assert tiny_lab.export_diagnostics(path) == bench.frame_count
    with pytest.raises(InputError, match=r"not recorded.*JobCancelledError"):
        tiny_lab.fit_from_frames(path)
    (Recording(tiny_lab.workspace).directory / "frame-2.npy.zst").write_bytes(b"damaged")
    assert tiny_lab.export_diagnostics(path) == bench.frame_count - 1


def test_archive_of_a_completed_calibration_contains_its_exported_frames(small_lab, tmp_path):
    small_lab.export_frames(tmp_path / "frames.zip")
    assert small_lab.export_diagnostics(tmp_path / "report.zip") >= small_lab.calibration.frame_count
    expected, actual = (load_calibration_frames(tmp_path / name, Job()) for name in ("frames.zip", "report.zip"))
    assert np.array_equal(actual.held_out.raw, expected.held_out.raw)


def test_command_writes_the_node_map_and_no_token_or_user_name(create_rig, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("getpass.getuser", lambda: "rfranklin")
    rig, token = create_rig(panel_shape=(64, 64), sensor_shape=(120, 160)), "0123456789abcdefghij"
    (tmp_path / "bench.toml").write_text(f"# set up by RFranklin\n{rig.format_bench_file()}")
    (tmp_path / "remote-token").write_text(token)
    (tmp_path / "holo-lab.log.1").write_text(f"Bearer {token} in D:\\rfranklin_data")
    assert main(["--workspace", str(tmp_path), "diagnostics", str(tmp_path / "report.zip")]) == 0
    assert "no recorded calibration" in capsys.readouterr().out
    content = (tmp_path / "report.zip").read_bytes().lower()
    assert token.encode() not in content and b"rfranklin" not in content
    with zipfile.ZipFile(tmp_path / "report.zip") as archive:
        assert {"bench.toml", "holo-lab.log", "holo-lab.log.1"} <= set(archive.namelist())
        assert b"Width = 160\n" in archive.read("camera-features.txt")
        assert f"numpy {np.__version__}".encode() in archive.read("versions.txt")


def test_invalid_bench_file_is_still_exported_and_other_suffixes_are_refused(tmp_path):
    (tmp_path / "bench.toml").write_text("[camera")
    with Lab(tmp_path) as lab:
        lab.export_diagnostics(tmp_path / "report.zip")
        with pytest.raises(InputError, match=r"end in \.zip"):
            lab.export_diagnostics(tmp_path / "bench.toml")
    with zipfile.ZipFile(tmp_path / "report.zip") as archive:
        assert archive.read("bench.toml") == b"[camera"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"'C:\Users\Ada Byron\flat.bmp'", r"'C:\Users\<user>\flat.bmp'"),
        (r"C:\\Users\\ada\\x", r"C:\\Users\\<user>\\x"),
        ("/home/ada/x (`calibrate`, run by Grace Hopper)", "/home/<user>/x (`calibrate`, run by <user>)"),
        ('options = { api_token = "a b", port = 1 }', 'options = { api_token = "<secret>", port = 1 }'),
        ("http://ada:pw@host/", "http://<user>@host/"),
        ("holo-lab label /data/lab/x", "holo-lab label /data/<user>/x"),
    ],
)
def test_names_and_secrets_are_redacted(monkeypatch, text, expected):
    monkeypatch.setattr("getpass.getuser", lambda: "lab")
    assert Redactor([]).redact_text(text) == expected
