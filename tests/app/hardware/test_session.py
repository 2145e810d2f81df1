# ruff: noqa: F401, F811 (fixtures are imported)
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from holo_lab.app.hardware.display import show_file, show_screen_name
from holo_lab.app.hardware.session import Session
from holo_lab.app.workspace.paths import Workspace
from holo_lab.core.errors import DeviceError, HoloLabError, InputError, OpticalSignalError
from holo_lab.core.idle_pattern import create_idle_levels
from tests.plugins import minimal_drivers
from tests.support.fake_ipg import ipg
from tests.support.xserver import SLM, xserver

CAMERA = "[camera]\ndriver = 'simulated'\n[camera.options]\nsensor_shape = [64, 64]\n"
SMALL = CAMERA + "panel_shape = [48, 64]\n"
IDLE = create_idle_levels((48, 64), 8)


@pytest.fixture
def create_session(tmp_path):
    sessions = []

    def create_and_register(text=SMALL, name="lab"):
        workspace = Workspace(tmp_path / name)
        shutil.copy(minimal_drivers.__file__, workspace.root / "our_lab.py")
        workspace.bench_file.write_text(text, encoding="utf-8")
        sessions.append(Session(workspace))
        return sessions[-1]

    yield create_and_register
    for open_session in sessions:
        open_session.close()
    sys.modules.pop("our_lab", None)


@pytest.fixture
def panel(tmp_path):
    """Bench files for a plug-in SLM, and what it was last given."""

    class PlugInPanel:
        def format_bench_file(self, keys="", options=""):
            log = f"log = '{tmp_path}/shown.npy'"
            return f"{CAMERA}[slm]\ndriver = 'our_lab:NpyFileSlm'\n{keys}\n[slm.options]\n{log}\n{options}"

        @property
        def displayed_levels(self):
            return np.load(tmp_path / "shown.npy")

    return PlugInPanel()


def test_workspace_plug_in_is_idle_after_opening_and_closing(create_session, panel):
    path, session = list(sys.path), create_session(panel.format_bench_file())
    assert session.connected_bench is None
    bench = session.bench
    assert np.array_equal(panel.displayed_levels, IDLE)
    bench.show_levels(IDLE + 1)
    session.close()
    assert np.array_equal(panel.displayed_levels, IDLE)
    assert (session.connected_bench, sys.path) == (None, path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[slm]\ndriver = 'sceen'", 'Did you mean "screen"'),
        ("[camera]\ndriver = 'genicamm'", 'Did you mean "genicam"'),
        ("[slm]\ndriver = 'our_lb:Panel'", "cannot import the SLM driver"),
        ("[slm]\ndriver = 'our_lab:NpyFileSlm'", 'needs the option "log"'),
        ("[slm]\ndriver = 'our_lab:NpyFileSlm'\n[slm.options]\nlog = 'x'\nrow = 3", 'Did you mean "rows"'),
        ("[slm]\ndriver = 'our_lab:ShapelessSlm'", "has no shape or bit_depth"),
        ("[slm]\ndriver = 'our_lab:UnpluggedSlm'", r"The SLM failed \(OSError: no such board"),
        ("[slm]\ndriver = 'pathlib:Path'", "is no SLM driver"),
        ("[slm]\ndriver = 'builtins:print'", "is no SLM driver"),
        ("[slm]\ndriver = 'simulated'\n[slm.options]\nsed = 1", 'Did you mean "seed"'),
        ("[slm]\ndriver = 'screen'\n[slm.options]\nprofile = 'Hamamatsu X10468'", 'Did you mean "hamamatsu"'),
        ("[slm]\ndriver = 'screen'\n[slm.options]\nverify = 'perhaps'", "verify cannot be 'perhaps'"),
        ("[camera]\ndriver = 'genicam'", "cannot see the simulated SLM"),
    ],
)
def test_invalid_driver_raises_and_holds_no_lock(create_session, text, message, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM", "GENICAM_GENTL64_PATH"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(HoloLabError, match=message):
        _ = create_session(text).bench
    assert create_session().bench.identity.simulated


def test_lock_error_names_the_owner_until_it_is_killed(create_session, panel):
    first, other_workspace = (
        create_session(panel.format_bench_file()),
        create_session(panel.format_bench_file(), "elsewhere"),
    )
    holder_script = (
        "import sys, time, holo_lab; lab = holo_lab.Lab(sys.argv[1]); lab.session.bench; print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder_script, first.workspace.root], **pipes) as holder:
        assert holder.stdout.readline()
        for second in (first, other_workspace):
            with pytest.raises(DeviceError, match=f"in use by process {holder.pid} ") as error_info:
                _ = second.bench
            assert str(first.workspace.root) in str(error_info.value)
        holder.kill()
    assert other_workspace.bench


def test_simulated_workspaces_do_not_block_each_other_but_one_is_not_opened_twice(create_session):
    first = create_session()
    assert first.bench and create_session(name="other").bench
    with pytest.raises(DeviceError, match="another Lab in this same program"):
        _ = create_session().bench
    first.close()
    assert create_session().bench


def test_aliases_of_a_device_share_one_lock(create_session, xserver, ipg):
    first = create_session(f"{CAMERA}[slm]\ndriver = 'screen'\n{ipg.format_section()}")
    assert first.bench and first.laser
    laser = ipg.format_section().replace(str(ipg.port), str(ipg.port.resolve()))
    second = create_session(f"{CAMERA}[slm]\ndriver = 'screen'\n[slm.options]\nscreen = 2\n{laser}", "other")
    for use_device in (lambda: second.bench, second.connect_laser, lambda: second.laser.status()):
        with pytest.raises(DeviceError, match="in use by"):
            use_device()


def test_simulated_laser_current_is_reduced_and_restored(create_session):
    session = create_session()
    simulation, working_power_w = session.bench.camera.simulation, session.laser.status().power_w
    with session.reduce_laser_current():
        assert simulation.relative_power < working_power_w / 2
        session.bench.show_levels(IDLE + 1)
    assert session.laser.status().power_w == working_power_w
    assert np.array_equal(session.bench.levels, IDLE)
    session.laser.off()
    assert simulation.relative_power == 0
    with pytest.raises(OpticalSignalError, match="laser is off"), session.reduce_laser_current():
        pass
    assert not simulation.emitting


def test_laser_opens_without_the_bench_and_a_failed_search_names_the_low_current(create_session, ipg):
    ipg.emitting, session = True, create_session(SMALL + ipg.format_section())
    assert session.laser.status().emitting and session.connected_bench is None
    with (
        pytest.raises(OpticalSignalError, match=r"No light\. .*low_current_percent = 10"),
        session.reduce_laser_current(),
    ):
        raise OpticalSignalError("No light.")
    session.close()
    assert (ipg.emitting, ipg.current) == (True, 20)


@pytest.mark.parametrize(("width", "mode"), [(64, "L"), (72, "RGB"), (56, "P")])
def test_flatness_correction_is_applied_once_and_saved(create_session, panel, width, mode):
    rng = np.random.default_rng(0)
    flatness, levels = rng.integers(0, 256, (48, 72), np.uint8), rng.integers(0, 256, (48, 64), np.uint8)
    flatness[:, width:] = 0
    session = create_session(panel.format_bench_file("flatness_file = 'CAL_1064nm.bmp'\ntwo_pi_level = 217"))
    root = session.workspace.root
    Image.fromarray(flatness[:, :width]).convert(mode).save(root / "CAL_1064nm.bmp")
    for _ in range(2):
        levels[10:20, 5:30] += 9
        expected = np.rint((levels.astype(int) + flatness[:, :64]) % 256 * 217 / 255)
        assert np.array_equal(session.apply_slm_correction(levels, 8), expected)
        session.bench.show_levels(levels)
        assert np.array_equal(panel.displayed_levels, expected)
    Image.fromarray(session.apply_slm_correction(levels, 8)).save(root / "hologram.png")
    session.bench.show_idle_pattern()
    show_file(session, root)
    assert np.array_equal(panel.displayed_levels, expected)
    with show_screen_name(session):
        assert not np.array_equal(panel.displayed_levels, expected)
    assert np.array_equal(panel.displayed_levels, expected)


def test_ten_bit_panel_accepts_8_bit_flatness_and_requires_16_bit_holograms(create_session, panel):
    session = create_session(panel.format_bench_file("flatness_file = 'flat.png'", "bit_depth = 10"))
    root, levels = session.workspace.root, np.full((48, 64), 1000, np.uint16)
    Image.new("L", (64, 48), 64).save(root / "flat.png")
    session.bench.show_levels(levels)
    assert np.all(panel.displayed_levels == (1000 + 256) % 1024)
    Image.fromarray(levels).save(root / "deep.png")
    assert np.array_equal(show_file(session, root / "deep.png"), panel.displayed_levels)
    with pytest.raises(InputError, match="panel has 10 bits"):
        show_file(session, root / "flat.png")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("flatness_file = 'gone.bmp'", "Cannot read .*gone.bmp"),
        ("flatness_file = 'small.png'", "is 10x10, but the panel is 64x48"),
        ("two_pi_level = 300", "levels end at 255"),
    ],
)
def test_incompatible_correction_is_rejected(create_session, panel, keys, message):
    session = create_session(panel.format_bench_file(keys))
    Image.new("L", (10, 10)).save(session.workspace.root / "small.png")
    with pytest.raises(InputError, match=message):
        _ = session.bench


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        (Image.new("L", (48, 64)), "cannot be resized"),
        (Image.new("RGB", (64, 48), "red"), "integer grey levels"),
        (Image.new("F", (64, 48), 0.5), "integer grey levels"),
        (Image.new("I;16", (64, 48), 300), "panel has 8 bits"),
        (None, "not an image"),
    ],
)
def test_incompatible_hologram_file_is_not_shown(create_session, panel, tmp_path, picture, message):
    session, path = create_session(panel.format_bench_file()), tmp_path / "file.tif"
    assert session.bench
    picture.save(path) if picture else path.write_text("text")
    with pytest.raises(InputError, match=message):
        show_file(session, path)
    assert np.array_equal(panel.displayed_levels, IDLE)


def test_identify_pattern_spreads_the_beam_on_an_unconfigured_screen(create_session, xserver):
    with closing(create_session()) as session, show_screen_name(session, "2") as name:
        levels = xserver.read_slm_pixels()[..., 0]
    assert name == SLM
    assert np.mean(levels != create_idle_levels((600, 800), 8)) > 0.1
    far_field = np.abs(np.fft.fft2(np.exp(2j * np.pi * levels / 220))) ** 2
    assert far_field.max() < 0.03 * far_field.sum()
