from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from holo_lab.app.config.bench_file import read_bench_file, write_bench_file
from holo_lab.app.hardware.discovery import DeviceInventory
from holo_lab.app.hardware.initial_config import create_bench_config
from holo_lab.core.errors import InputError
from holo_lab.core.settings import BenchSettings, CameraSettings, HologramSettings, LaserSettings, SlmSettings
from holo_lab.drivers.genicam.producers import CameraInfo
from holo_lab.drivers.screen.screens import ScreenInfo

HANDWRITTEN_TOML = """\
# Room 12, by the window (20 µm)
wavelength_nm = 1064

[slm]
driver = "screen"          # on loan
pixel_pitch_um = 20
settle_ms = 100
[slm.options]              # see the label
screen = "DP-2"

[camera]
driver = "genicam"
exposure_ms = 10           # with the ND2
[camera.options]
serial = "12345678"

[laser]                    # ask before use
driver = "ipg"
[laser.options]
port = "COM3"

# as in the paper
[hologram]
aperture_px = 200
grid = 8
roi_px = 100
"""
SETTINGS = BenchSettings(
    slm=SlmSettings("screen", 20, 100, options={"screen": "DP-2"}),
    camera=CameraSettings("genicam", options={"serial": "12345678"}),
    laser=LaserSettings("ipg", options={"port": "COM3"}),
    hologram=HologramSettings(aperture_px=200, roi_px=100),
)
INLINE_TOML = "slm = {driver = 'screen', options = {screen = 'A'}}  # terse\ncamera.driver = 'genicam'\n"
UNORDERED_TOML = "[slm.options]\nscreen = 'A'\n[camera]\ndriver = 'x:Y'  # ours\n[slm]\ndriver = 'screen'"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bench.toml"


@pytest.mark.parametrize(
    "saved", [HANDWRITTEN_TOML.encode(), HANDWRITTEN_TOML.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_file_is_read_with_any_line_ending_and_bom(path, saved):
    path.write_bytes(saved)
    assert read_bench_file(path) == SETTINGS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("settle_ms", "setle_ms", r'no "setle_ms" under \[slm\]. Did you mean "settle_ms"'),
        ("exposure_ms", "exposure", 'Did you mean "exposure_ms"'),
        ('driver = "ipg"', 'drivr = "ipg"', 'Did you mean "driver"'),
        ("[hologram]", "[holgram]", 'Did you mean "hologram"'),
        ("[laser", "[Laser", 'Did you mean "laser"'),
        ("[camera.options]", "[camera.option]", 'Did you mean "options"'),
        ("[camera.options]", "", r"go under \[camera.options\]"),
        ("grid = 8", "wavelength_nm = 532", "Move it to the top"),
        ("grid = 8", "settle_ms = 8", r"Move it under \[slm\]"),
        ('driver = "ipg"', "", r"\[laser\] has no driver"),
        ("grid = 8", "grid = 8.5", r"grid under \[hologram\] cannot be 8.5"),
        ("= 1064", "= 1.064", "wavelength_nm at the top cannot be 1.064"),
        ("exposure_ms = 10", "exposure_ms = 0,5", "line 13.*decimal point"),
        ('"COM3"', '"C:\\Users"', "Windows path in single"),
        (HANDWRITTEN_TOML, "slm = 'screen'", "must be a section"),
    ],
)
def test_invalid_entry_is_named_with_its_remedy(path, old, new, message):
    path.write_text(HANDWRITTEN_TOML.replace(old, new), encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_bench_file(path)


def test_non_breaking_space_is_named(path):
    path.write_text('[slm]\ndriver =\u00a0"screen"\n', encoding="utf-8")
    with pytest.raises(InputError, match="non-breaking"):
        read_bench_file(path)


def test_txt_extension_is_rejected(path):
    path.with_name("bench.toml.txt").write_text(HANDWRITTEN_TOML, encoding="utf-8")
    with pytest.raises(InputError, match="Rename it"):
        read_bench_file(path)


def test_writing_changes_only_what_differs(path):
    path.write_text(HANDWRITTEN_TOML, encoding="utf-8")
    write_bench_file(path, replace(SETTINGS, camera=replace(SETTINGS.camera, exposure_ms=2.5)))
    assert path.read_text(encoding="utf-8") == HANDWRITTEN_TOML.replace("exposure_ms = 10", "exposure_ms = 2.5")


def test_repeated_switching_does_not_grow_the_file(path):
    path.write_text(HANDWRITTEN_TOML, encoding="utf-8")
    lengths = []
    for expected in [BenchSettings(), SETTINGS] * 4:
        write_bench_file(path, expected)
        lengths.append(len(path.read_text(encoding="utf-8").split()))
    assert lengths[-1] == lengths[-3]


def test_invalid_settings_leave_the_file_unchanged(path):
    path.write_text(HANDWRITTEN_TOML, encoding="utf-8")
    with pytest.raises(InputError, match="grid"):
        write_bench_file(path, BenchSettings(hologram=HologramSettings(grid=0)))
    assert path.read_text(encoding="utf-8") == HANDWRITTEN_TOML


texts = st.sampled_from(["screen", "a:B", "\\\\.\\DISPLAY2", 'µ "#"\n=', "\u2028", "007"])
drivers = texts.map(lambda text: text if ":" in text else f"{text}:Plug")
values = texts | st.integers(0, 9) | st.booleans() | st.lists(st.integers(0, 9), max_size=2)
options = st.dictionaries(texts, values | st.dictionaries(texts, values, max_size=2), max_size=2)
benches = st.builds(
    BenchSettings,
    wavelength_nm=st.sampled_from([1064.0, 532.5]),
    slm=st.builds(
        SlmSettings, drivers, settle_ms=st.none() | st.just(0.0), flatness_file=st.none() | texts, options=options
    ),
    camera=st.builds(CameraSettings, drivers, options=options),
    laser=st.none() | st.builds(LaserSettings, drivers, st.none() | st.just(1.5), options=options),
    hologram=st.sampled_from([HologramSettings(), HologramSettings(grid=4, roi_xy=(3, 4))]),
)


@settings(derandomize=True, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["", HANDWRITTEN_TOML, INLINE_TOML, UNORDERED_TOML, "[slm\nbroken", "setle = 'x'"]),
    st.lists(benches, max_size=2),
)
def test_settings_round_trip_and_preserve_existing_text(path, initial_text, settings_sequence):
    path.write_text(initial_text, encoding="utf-8")
    for expected in settings_sequence:
        write_bench_file(path, expected)
        assert read_bench_file(path) == expected
    assert {word for word in initial_text.split() if not word.isdigit()} <= set(
        path.read_text(encoding="utf-8").split()
    )


def test_init_names_detected_devices_and_never_overwrites(path):
    screens = (ScreenInfo("main", 1920, 1080, "", True), ScreenInfo("DP-2", 800, 600, "", False, True))
    create_bench_config(path, DeviceInventory(screens, (), (CameraInfo("007", "Maker", "Model"),), ()))
    loaded = read_bench_file(path)
    assert (loaded.slm.options, loaded.camera.options, loaded.laser) == ({"screen": "DP-2"}, {"serial": "007"}, None)
    with pytest.raises(InputError, match="exists already"):
        create_bench_config(path)
    assert read_bench_file(path) == loaded


def test_template_is_the_simulated_bench_and_its_commented_keys_are_valid(path):
    assert create_bench_config(path) == BenchSettings()
    lines = path.read_text().splitlines()
    path.write_text("\n".join(line.removeprefix("# ") if " = " in line or "# [" in line else line for line in lines))
    uncommented = read_bench_file(path)
    assert (uncommented.laser.max_power_w, uncommented.slm.two_pi_level, uncommented.hologram.roi_xy) == (
        1,
        217,
        (590, 462),
    )


def test_built_in_names_are_case_insensitive_and_plug_in_names_are_not(tmp_path):
    (tmp_path / "bench.toml").write_text('[slm]\ndriver = "Our:Slm"\n[camera]\ndriver = "GenICam"\n')
    settings = read_bench_file(tmp_path / "bench.toml")
    assert (settings.slm.driver, settings.camera.driver) == ("Our:Slm", "genicam")
