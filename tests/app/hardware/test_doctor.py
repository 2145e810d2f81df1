# ruff: noqa: F401, F811 (fixtures are imported)
import sys
from collections import deque
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import fft, ndimage

from holo_lab.app.config import host_checks
from holo_lab.app.hardware.doctor import diagnose_bench
from holo_lab.app.hardware.session import Session
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import JobCancelledError
from holo_lab.core.idle_pattern import create_idle_levels
from holo_lab.core.jobs import Job
from tests.support.fake_ipg import ipg

SMALL_BENCH_TOML = (
    "[camera]\ndriver = 'simulated'\n[camera.options]\nsensor_shape = [256, 320]\npanel_shape = [300, 400]\n"
)


def run_doctor(directory, text=SMALL_BENCH_TOML, prepare=lambda bench: None):
    (directory / "bench.toml").write_text(text)
    with closing(Session(Workspace(directory))) as session:
        if prepare:
            prepare(session.bench)
        return diagnose_bench(session)


def get_messages(report, level):
    return {finding.subject: finding.text for finding in report.findings if finding.level == level}


def test_healthy_bench_is_measured(tmp_path):
    benches = []
    report = run_doctor(tmp_path, prepare=benches.append)
    panel = benches[0].camera.simulation.panel
    assert not get_messages(report, "warn") and report.ok
    assert report.frame_rate_hz == pytest.approx(100)
    assert panel.latency_s + 2 * panel.fall_s < report.settle_s < 0.4
    assert report.stale_frames == 0


def test_short_settle_time_gives_a_warning(tmp_path):
    assert (
        "settle_ms = 20 is less"
        in get_messages(run_doctor(tmp_path, SMALL_BENCH_TOML + "[slm]\ndriver = 'simulated'\nsettle_ms = 20"), "warn")[
            "settle time"
        ]
    )


@pytest.mark.parametrize("depth", [1, 4])
def test_camera_queue_depth_is_reported(tmp_path, depth):
    def add_queue(bench):
        grab, queue = bench.camera.grab, deque()

        def grab_stale_frame():
            frame = grab()
            if not queue or queue[0].shape != frame.shape:
                queue.clear()
                queue.extend([frame] * depth)
            queue.append(frame)
            return queue.popleft()

        bench.camera.grab = grab_stale_frame

    report = run_doctor(tmp_path, prepare=add_queue)
    assert report.stale_frames == depth
    assert list(get_messages(report, "FAIL")) == ["staleness"]


def resample_levels(scale, order):
    return lambda levels: ndimage.affine_transform(levels, [1 / scale] * 2, order=order, mode="wrap")


@pytest.mark.parametrize(
    ("transform_levels", "level", "subject", "text"),
    [
        (lambda levels: 16 + levels * (219 / 255), "warn", "grey levels", "merged, as with limited range"),
        (lambda levels: np.clip((levels - 16.0) * 255 / 219, 0, 255), "warn", "grey levels", "clipped"),
        (lambda levels: levels << 4 | levels >> 4, "FAIL", "grey levels", "another bit packing"),
        (lambda levels: levels & 63 | (levels & 64) << 1 | (levels & 128) >> 1, "FAIL", "grey levels", "phase jumps"),
        (resample_levels(1.5, order=1), "FAIL", "scaling", "resampled"),
        (resample_levels(0.8, order=0), "FAIL", "scaling", "resampled"),
    ],
)
def test_video_fault_is_found_from_the_light(tmp_path, transform_levels, level, subject, text):
    def alter_signal(bench):
        show = bench.slm.show
        bench.slm.show = lambda levels: show(np.rint(transform_levels(levels)).astype(np.uint8))

    report = run_doctor(tmp_path, prepare=alter_signal)
    assert text in get_messages(report, level)[subject]
    assert len(get_messages(report, "warn") | get_messages(report, "FAIL")) == 1


@pytest.mark.parametrize("seed", [1, 4])
def test_flicker_is_not_taken_for_a_video_fault(tmp_path, seed):
    report = run_doctor(tmp_path, f"{SMALL_BENCH_TOML}harsh = true\nseed = {seed}")
    assert {"scaling", "grey levels"} <= set(get_messages(report, "ok"))


def test_wrong_colour_channel_is_found_from_the_light(tmp_path):
    def read_unused_channel(bench):
        show = bench.slm.show
        bench.slm.show = show_flat = lambda levels: show(np.zeros_like(levels))

        @contextmanager
        def use_gray_encoding():
            bench.slm.show = show
            yield
            bench.slm.show = show_flat

        bench.slm.use_gray_encoding = use_gray_encoding

    assert list(get_messages(run_doctor(tmp_path, prepare=read_unused_channel), "FAIL")) == ["colour channel"]


def test_no_probe_is_brighter_than_the_idle_pattern_around_calibrations_first_probes(tmp_path):
    holograms = []

    def record_holograms(bench):
        show = bench.slm.show
        bench.slm.show = lambda levels: (holograms.append(levels), show(levels))

    def compute_peak(levels, two_pi_level):
        phasors = np.exp(2j * np.pi / two_pi_level * np.arange(256)).astype(np.complex64)
        return np.abs(fft.fft2(phasors[levels])).max() ** 2

    run_doctor(tmp_path, prepare=record_holograms)
    for two_pi_level in (200, 217, 256):
        limit = compute_peak(create_idle_levels((300, 400), 8), two_pi_level)
        assert max(compute_peak(levels, two_pi_level) for levels in holograms) <= limit


@pytest.mark.parametrize(
    ("version", "is_usable", "remedy"),
    [
        ("13.1", False, "whl/cu130"),
        ("12.4", False, "whl/cu126"),
        ("11.8", False, "update the driver"),
        ("13.0", True, ""),
    ],
)
def test_gpu_that_torch_cannot_use_is_reported(monkeypatch, version, is_usable, remedy):
    monkeypatch.setattr(host_checks, "shutil", SimpleNamespace(which=lambda name: name))
    monkeypatch.setattr("torch.cuda.is_available", lambda: is_usable)
    monkeypatch.setattr("subprocess.run", lambda *_, **__: SimpleNamespace(stdout=f"| CUDA Version: {version} |"))
    text = host_checks.describe_unused_gpu()
    assert text is None if is_usable else remedy in text


@pytest.mark.skipif(sys.platform == "win32", reason="needs a mount table")
def test_network_share_is_recognised_by_its_nearest_mount(tmp_path, monkeypatch):
    (table := tmp_path / "mounts").write_text(
        "a / ext4 rw\n//nas/x /lab\\040data cifs rw\nb /lab\\040data/ssd ext4 rw\n"
    )
    monkeypatch.setattr(host_checks, "_MOUNT_TABLE", table)
    paths = "/lab data/workspace", "/lab data/ssd/workspace", "/lab"
    assert [host_checks.is_on_network_share(Path(path)) for path in paths] == [True, False, False]


def test_blocked_beam_fails(tmp_path):
    report = run_doctor(tmp_path, SMALL_BENCH_TOML + "blocked = true")
    assert "not blocked" in get_messages(report, "FAIL")["light"]
    assert report.settle_s is None


@pytest.mark.parametrize(("gain", "level", "remedy"), [(300, "warn", "Set exposure_ms"), (1e8, "FAIL", "shortest")])
def test_saturation_is_reported(tmp_path, gain, level, remedy):
    report = run_doctor(tmp_path, prepare=lambda bench: setattr(bench.camera.simulation, "transmission", gain))
    assert report.saturated_fraction > 0.005
    assert remedy in " ".join(get_messages(report, level).values())


def test_each_faulty_device_is_named_and_the_laser_is_only_read(tmp_path, ipg):
    text = "[slm]\ndriver = 'tests.plugins.minimal_drivers:UnpluggedSlm'\n[camera]\ndriver = 'nothing:Here'\n"
    ipg.bits = {1}
    report = run_doctor(tmp_path, text + ipg.format_section(limits=""), prepare=None)
    assert "no such board" in get_messages(report, "FAIL")["SLM"]
    assert "cannot import" in get_messages(report, "FAIL")["camera"]
    assert "overheated" in str(report) and "max_power_w" in str(report)
    assert not {"EMON", "EMOFF", "SDC"} & set(ipg.received_commands)


def test_cancelling_leaves_the_panel_idle(tmp_path):
    (tmp_path / "bench.toml").write_text(SMALL_BENCH_TOML)
    job = Job(lambda progress: progress.stage == "timing the panel" and job.cancel())
    with closing(Session(Workspace(tmp_path))) as session:
        with pytest.raises(JobCancelledError):
            diagnose_bench(session, job)
        assert np.array_equal(session.bench.levels, create_idle_levels((300, 400), 8))
