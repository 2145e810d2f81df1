# ruff: noqa: F401, F811 (fixtures are imported)
"""The GenICam driver against a fake node map of each vendor."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from holo_lab.core.errors import DeviceError, InputError
from holo_lab.drivers.contract import check_driver
from holo_lab.drivers.genicam.camera import GenicamCamera
from holo_lab.drivers.genicam.features import CameraFeatures
from holo_lab.drivers.genicam.vendors import VENDOR_FEATURES
from tests.support.fake_camera_vendors import VENDOR_NODES
from tests.support.fake_harvesters import create_rig, format_boolean, format_enumeration, load_node_map

SMALL_OPTIONS = {"panel_shape": (64, 64), "sensor_shape": (120, 160)}


@pytest.fixture
def create_vendor_rig(create_rig):
    return lambda vendor, **options: create_rig(nodes=VENDOR_NODES[vendor], **SMALL_OPTIONS, **options)


def read_all_values(rig):
    features = CameraFeatures(rig.nodes)
    values = {name: features.get_value(name) for name in features.list_names()}
    for trigger_type in rig.nodes.TriggerSelector.symbolics:
        rig.nodes.TriggerSelector.value = trigger_type
        values[trigger_type] = rig.nodes.TriggerMode.value, rig.nodes.TriggerSource.value
    rig.nodes.TriggerSelector.value = values["TriggerSelector"]
    return values


@pytest.mark.parametrize("vendor", VENDOR_FEATURES)
def test_the_contract_holds_and_closing_restores_every_feature(create_vendor_rig, vendor):
    rig = create_vendor_rig(vendor)
    original_values = read_all_values(rig)
    results = check_driver("camera", lambda: GenicamCamera(gain_db=2, features={"BlackLevel": 4}), rig.clock)
    assert not [result for result in results if result.breach]
    assert read_all_values(rig) == original_values


@pytest.mark.parametrize("vendor", VENDOR_FEATURES)
def test_the_applied_exposure_is_reported_and_frames_are_triggered(create_vendor_rig, vendor):
    rig = create_vendor_rig(vendor)
    with closing(GenicamCamera()) as camera:
        assert camera.exposure_range_s[1] > 0.9
        for exposure_s in (0.0001, 0.6, 0.00005, 0.0123):
            camera.set_exposure(exposure_s)
            reported_s = camera.get_exposure()
            camera.grab()
            assert reported_s == pytest.approx(rig.get_true_exposure()) == pytest.approx(exposure_s, abs=17.5e-6)
        start_count = rig.start_count
        assert np.array_equal(camera.grab(), rig.last_frame)
        assert rig.start_count == start_count


@pytest.mark.parametrize(
    ("vendor", "expected_values"),
    [
        ("standard", {"SequencerMode": "Off", "ChunkModeActive": False, "TriggerDelay": 0}),
        ("standard", {"SensorShutterMode": "Rolling", "AcquisitionFrameRate": 50}),
        ("Basler", {"CenterX": False, "AcquisitionFrameRateEnable": False}),
        ("Daheng", {"AcquisitionFrameRateMode": "Off", "NoiseReductionMode": "Off"}),
        ("Hikrobot", {"BinningHorizontal": "BinningHorizontal1", "DecimationVertical": "DecimationVertical1"}),
        ("Hikrobot", {"Gamma": 1, "LUTEnable": "Off", "AcquisitionBurstFrameCount": 1}),
        ("Matrix Vision", {"mvShutterMode": "mvGlobalShutter"}),
        ("Point Grey", {"AcquisitionFrameRateAuto": "Off", "AcquisitionFrameRate": 50}),
        ("The Imaging Source", {"Gamma": 100, "OffsetAutoCenter": "Off"}),
    ],
)
def test_settings_of_a_user_set_are_overridden_also_after_a_power_loss(create_vendor_rig, vendor, expected_values):
    rig = create_vendor_rig(vendor)
    with closing(GenicamCamera()) as camera:
        assert expected_values.items() <= camera.read_features().items()
        assert bool(camera.notes) == (vendor == "The Imaging Source")
        rig.lose_power(1)
        camera.grab()
        assert expected_values.items() <= camera.read_features().items()


def test_failed_opening_restores_every_feature(create_vendor_rig):
    rig = create_vendor_rig("Hikrobot")
    original_values = read_all_values(rig)
    with pytest.raises(InputError, match=r"BinningHorizontal cannot be 3.*BinningHorizontal2"):
        GenicamCamera(features={"BinningHorizontal": 3})
    assert read_all_values(rig) == original_values


def test_optional_feature_of_an_unexpected_type_gives_a_note(create_rig):
    create_rig(nodes=[format_enumeration("Gamma", ["sRGB"]), format_boolean("ExposureMode", 0)], **SMALL_OPTIONS)
    with closing(GenicamCamera()) as camera:
        assert [note.split()[0] for note in camera.notes] == ["ExposureMode", "Gamma"]


def test_incomplete_frame_is_retaken_without_a_timeout_or_reconnect(create_vendor_rig):
    rig = create_vendor_rig("Basler")
    with closing(GenicamCamera()) as camera:
        faults, start_s = ["incomplete"] * 2, rig.clock.now()
        rig.get_fault = lambda: faults.pop() if faults else None
        assert np.array_equal(camera.grab(), rig.last_frame)
        assert rig.clock.now() - start_s < 0.1
        assert (camera.reconnect_count, rig.nodes.GevSCPSPacketSize.value) == (0, 9000)


@pytest.mark.parametrize(
    ("vendor", "fault", "feature", "minimum", "maximum"),
    [
        ("Basler", "lost", "GevSCPSPacketSize", 1400, 1500),
        ("Basler", "incomplete", "GevSCPD", 30_000, 60_000),
        ("Allied Vision", "incomplete", "StreamBytesPerSecond", 20e6, 40e6),
        ("Daheng", "incomplete", "DeviceLinkThroughputLimit", 60e6, 120e6),
    ],
)
def test_link_is_negotiated_with_a_full_frame(create_vendor_rig, vendor, fault, feature, minimum, maximum):
    rig = create_vendor_rig(vendor)
    original_values = read_all_values(rig)

    def get_fault():
        is_small = rig.nodes.Width.value <= 64
        return None if is_small or minimum <= getattr(rig.nodes, feature).value <= maximum else fault

    rig.get_fault = get_fault
    with closing(GenicamCamera()) as camera:
        assert feature in camera.notes[0]
        rig.lose_power(1)
        assert camera.grab().shape == (120, 160)
    assert read_all_values(rig) == original_values


@pytest.mark.parametrize(
    ("fault", "message"), [("incomplete", "160x120 frames arrive incomplete"), ("lost", "firewall")]
)
def test_unusable_link_is_named_on_opening(create_vendor_rig, fault, message):
    rig = create_vendor_rig("Basler")
    rig.get_fault = lambda: fault
    with pytest.raises(DeviceError, match=message):
        GenicamCamera()
    assert rig.clock.now() < 5


def test_lucid_stream_is_negotiated_and_the_trigger_waits_until_armed(create_vendor_rig, monkeypatch):
    rig = create_vendor_rig("Lucid")
    stream_nodes = load_node_map([format_boolean("StreamAutoNegotiatePacketSize", False)])
    rig.data_streams = [SimpleNamespace(node_map=stream_nodes)]
    rig.accepts_trigger = lambda: rig.nodes.TriggerArmed.value
    with closing(GenicamCamera(reconnect_s=0)) as camera:
        assert stream_nodes.StreamAutoNegotiatePacketSize.value
        armed_at_s = rig.clock.now() + 0.3

        def sleep_and_arm(seconds):
            rig.clock.sleep(seconds)
            rig.nodes.TriggerArmed.value = rig.clock.now() >= armed_at_s

        monkeypatch.setattr("holo_lab.drivers.genicam.stream.time.sleep", sleep_and_arm)
        rig.nodes.TriggerArmed.value = False
        camera.grab()
        assert armed_at_s < rig.clock.now() < armed_at_s + 0.1


def test_first_frame_of_a_free_running_rolling_shutter_is_discarded(create_vendor_rig):
    rig = create_vendor_rig("standard")
    with closing(GenicamCamera(trigger=False)) as camera:
        exposure_count = rig.exposure_count
        assert np.array_equal(camera.grab(), rig.last_frame)
        assert rig.exposure_count == exposure_count + 2


def test_chunk_data_that_cannot_be_disabled_is_skipped(create_rig):
    def append_chunks(buffer):
        buffer.raw_buffer += b"\xff" * 40
        buffer.width = buffer.height = buffer.pixel_format = 0  # a chunk payload describes no image

    rig = create_rig(**SMALL_OPTIONS)
    rig.modify_buffer = append_chunks
    with closing(GenicamCamera()) as camera:
        assert np.array_equal(camera.grab(), rig.last_frame)
