# ruff: noqa: F401, F811 (fixtures are imported)
import math
from contextlib import closing

import numpy as np
import pytest
from harvesters.util.pfnc import Dictionary
from hypothesis import given, settings
from hypothesis import strategies as st

from holo_lab.core.errors import DeviceError, InputError
from holo_lab.core.records import Roi
from holo_lab.drivers.contract import check_driver
from holo_lab.drivers.genicam.camera import GenicamCamera
from holo_lab.drivers.genicam.pixels import PIXEL_FORMAT_BITS, BitAlignment, decode_buffer
from tests.support.fake_harvesters import RigSlm, create_rig, pack_frame

SMALL_OPTIONS = {"panel_shape": (64, 64), "sensor_shape": (120, 160)}
TRIGGERS = ["works", "ignored", None]


def crop_last_frame(rig, roi):
    """Return `roi` of the last frame that the sensor exposed."""
    return rig.last_frame[roi._replace(x=roi.x - rig.last_window.x, y=roi.y - rig.last_window.y).slices]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(list(PIXEL_FORMAT_BITS)), st.integers(1, 5), st.integers(1, 13), st.integers(0, 3))
def test_every_format_decodes_at_any_size_and_padding(pixel_format, height, width, padding):
    frame = np.random.default_rng(width).integers(0, 2 ** PIXEL_FORMAT_BITS[pixel_format], (height, width))
    data = np.frombuffer(pack_frame(frame, pixel_format, padding), np.uint8)
    decoded = decode_buffer(data, pixel_format, frame.shape, padding)
    assert np.array_equal(decoded, frame)
    assert not np.shares_memory(decoded, data)


@pytest.mark.parametrize("pixel_format", ["Mono10p", "Mono12p", "Mono10Packed", "Mono12Packed"])
def test_packed_formats_agree_with_harvesters(pixel_format):
    data = np.random.default_rng(0).integers(0, 256, 60, np.uint8)
    expected = Dictionary.get_proxy(pixel_format).expand(data)
    assert np.array_equal(decode_buffer(data, pixel_format, (2, expected.size // 2)).ravel(), expected)


def test_short_buffer_is_rejected():
    with pytest.raises(ValueError, match="too short"):
        decode_buffer(np.zeros(15, np.uint8), "Mono8", (4, 4))


def test_detected_alignment_applies_to_inconclusive_frames():
    low, high = BitAlignment(12), BitAlignment(12)
    low.align_to_lsb(np.array([33, 70], np.uint16))
    high.align_to_lsb(np.array([32, 8000], np.uint16))
    assert (low.align_to_lsb(np.array([64], np.uint16)), high.align_to_lsb(np.array([64], np.uint16))) == (64, 4)


@pytest.mark.parametrize(
    "rig_options",
    [
        {"pixel_format": "Mono8", "padding": 3},
        {"pixel_format": "Mono10p"},
        {"pixel_format": "Mono12Packed", "padding": 2},
        {"pixel_format": "Mono12", "top_aligned": True},
        {"pixel_format": "Mono16"},
    ],
)
def test_any_window_returns_the_sensor_counts(create_rig, rig_options):
    rig, rng = create_rig(**rig_options, **SMALL_OPTIONS), np.random.default_rng(0)
    with closing(GenicamCamera()) as camera:
        assert (camera.sensor_shape, camera.bit_depth) == ((120, 160), PIXEL_FORMAT_BITS[rig_options["pixel_format"]])
        for _ in range(25):
            x, y = rng.integers(160), rng.integers(120)
            roi = Roi(x, y, rng.integers(160 - x) + 1, rng.integers(120 - y) + 1)
            camera.set_roi(*roi)
            camera.set_exposure(np.float32(0.001))
            assert np.array_equal(camera.grab(), crop_last_frame(rig, roi))
            assert rig.last_window.width < roi.width + 40


def test_automatic_controls_are_disabled_and_close_disables_the_trigger(create_rig):
    rig = create_rig(**SMALL_OPTIONS)
    with closing(GenicamCamera(gain_db=6, features={"BlackLevel": 4})) as camera:
        camera.set_exposure(0.0025)
        camera.grab()
        names = ["ExposureAuto", "GainAuto", "Gamma", "ExposureTime", "Gain", "BlackLevel", "TriggerMode"]
        assert [getattr(rig.nodes, name).value for name in names] == ["Off", "Off", 1, 2500, 6, 4, "On"]
        assert camera.exposure_range_s == pytest.approx((1e-5, 2))
    assert rig.nodes.TriggerMode.value == "Off"


@pytest.mark.parametrize("trigger", TRIGGERS)
def test_every_frame_is_exposed_after_the_request(create_rig, trigger):
    rig = create_rig(trigger=trigger, **SMALL_OPTIONS)
    panel = RigSlm(rig.serial)
    with closing(GenicamCamera()) as camera:
        assert any("no software trigger" in note for note in camera.notes) == (trigger != "works")
        for _ in range(4):
            panel.show(np.zeros((64, 64), np.uint8))
            initial_count = rig.exposure_count
            assert np.array_equal(camera.grab(), rig.last_frame)
            assert rig.exposure_count == initial_count + 1


@pytest.mark.parametrize("trigger", TRIGGERS)
def test_the_contract_holds(create_rig, trigger):
    rig = create_rig(trigger=trigger, **SMALL_OPTIONS)
    assert not [result for result in check_driver("camera", GenicamCamera, rig.clock) if result.breach]


@pytest.mark.parametrize("delay_s", [2.5, math.inf])
def test_late_or_dropped_frame_is_retaken_and_discarded(create_rig, delay_s):
    rig = create_rig(**SMALL_OPTIONS)
    with closing(GenicamCamera()) as camera:
        rig.delays_s.append(delay_s)
        for _ in range(3):
            assert np.array_equal(camera.grab(), rig.last_frame)
        assert camera.reconnect_count == 0


def test_interrupted_grab_leaves_no_stale_frame(create_rig, monkeypatch):
    rig = create_rig(**SMALL_OPTIONS)
    with closing(GenicamCamera()) as camera:
        camera.grab()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(rig, "try_fetch", lambda **_: exec("raise KeyboardInterrupt"))
            camera.grab()
        assert np.array_equal(camera.grab(), rig.last_frame)


def test_reconnect_restores_every_setting(create_rig):
    rig, roi = create_rig(**SMALL_OPTIONS), Roi(21, 13, 50, 31)
    rig.nodes.Gain.value = 3.0
    with closing(GenicamCamera()) as camera:
        camera.set_roi(*roi)
        camera.set_exposure(0.004)
        camera.grab()
        rig.lose_power(10)
        assert np.array_equal(camera.grab(), crop_last_frame(rig, roi))
        assert (rig.nodes.Gain.value, rig.nodes.ExposureTime.value, rig.nodes.GainAuto.value) == (3, 4000, "Off")
        assert camera.reconnect_count == 1


def test_reconnect_timeout_raises_and_a_later_grab_recovers(create_rig):
    rig = create_rig(**SMALL_OPTIONS)
    with closing(GenicamCamera(reconnect_s=5)) as camera:
        rig.lose_power(60)
        start_s = rig.clock.now()
        with pytest.raises(DeviceError, match="did not reconnect within 5 s"):
            camera.grab()
        assert rig.clock.now() - start_s < 6
        rig.clock.sleep(60)
        assert camera.grab().shape == (120, 160)


def test_camera_without_frames_raises(create_rig):
    rig = create_rig(**SMALL_OPTIONS)
    with closing(GenicamCamera(reconnect_s=1)) as camera, pytest.raises(DeviceError, match="no frame arrived"):
        rig.delays_s.extend([math.inf] * 100)
        camera.grab()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"serial": "nope"}, 'no camera with the serial "nope". Found: Tests Fake'),
        ({"pixel_format": "Mono8"}, "Choose from: Mono12"),
        ({"features": {"BlackLevl": 1}}, 'Did you mean "BlackLevel"'),
        ({"features": {"BlackLevel": 99}}, "BlackLevel cannot be 99"),
    ],
)
def test_unsupported_option_is_named(create_rig, options, message):
    create_rig(**SMALL_OPTIONS)
    with pytest.raises((DeviceError, InputError), match=message):
        GenicamCamera(**options)
    GenicamCamera().close()
