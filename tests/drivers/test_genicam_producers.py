"""The driver against real GenTL producers, which simulate their cameras."""

import os
import shutil
import signal
from contextlib import closing

import numpy as np
import pytest
from harvesters.core import Device, Module, RemoteDevice

from holo_lab.core.errors import DeviceError, InputError
from holo_lab.drivers.contract import check_driver
from holo_lab.drivers.genicam.camera import GenicamCamera
from holo_lab.drivers.genicam.producers import find_producers, list_cameras
from tests.support.gentl_producers import TLSIMU, VIKY, needs_producers


@pytest.fixture(autouse=True)
def hide_installed_producers(monkeypatch):
    monkeypatch.delenv("GENICAM_GENTL64_PATH", raising=False)


@needs_producers
@pytest.mark.parametrize(("producer", "serial"), [(TLSIMU, "SN_InterfaceA_0"), (VIKY, "1")], ids=["TLSimu", "viky"])
def test_the_contract_holds(producer, serial):
    results = check_driver("camera", lambda: GenicamCamera(serial, producer))
    assert not [result for result in results if result.breach]


@needs_producers
def test_each_grab_is_one_triggered_frame_and_the_window_is_cropped_correctly():
    """TLSimu draws x + y + the frame's number."""
    with closing(GenicamCamera("SN_InterfaceB_0", TLSIMU)) as camera:
        assert camera.bit_depth == 8  # it accepts Mono12, and sends Mono8 all the same
        full_frame = camera.grab()
        camera.set_roi(3, 5, 101, 77)
        for frame_offset in (1, 2, 3):
            assert np.array_equal(camera.grab(), full_frame[5:82, 3:104] + np.uint8(frame_offset))


@needs_producers
def test_accepted_but_undelivered_format_is_rejected():
    with pytest.raises(InputError, match="Set to Mono12, the camera sends Mono8"):
        GenicamCamera("SN_InterfaceA_0", TLSIMU, pixel_format="Mono12")


@needs_producers
def test_listing_keeps_an_open_camera_and_the_sigint_handler():
    handler = signal.getsignal(signal.SIGINT)
    with closing(GenicamCamera(2, VIKY)) as camera:
        assert [info.serial for info in list_cameras(VIKY)] == ["0", "1", "2"]
        assert camera.grab().shape == (800, 800)
        assert camera.reconnect_count == 0
        assert signal.getsignal(signal.SIGINT) is handler


@needs_producers
def test_producer_search_covers_bin_and_skips_an_invalid_file(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "broken.cti").write_text("not a library")
    shutil.copy(VIKY, tmp_path / "bin")
    monkeypatch.setenv("GENICAM_GENTL64_PATH", os.pathsep.join(["", str(tmp_path / "gone"), str(tmp_path)]))
    assert [file.name for file in find_producers()] == ["viky.cti", "broken.cti"]
    with pytest.raises(DeviceError, match=r'several cameras.*Viky, serial "2"'):
        GenicamCamera()


@needs_producers
@pytest.mark.parametrize("module_class", [Device, RemoteDevice])
def test_undecodable_description_is_skipped_unless_it_is_the_cameras(monkeypatch, module_class):
    """Hikrobot's USB producer fails in the constructor of `Device`."""
    create_node_map = Module._create_node_map

    def fail_to_decode(module, **arguments):
        return b"\xb8".decode() if isinstance(module, module_class) else create_node_map(module, **arguments)

    monkeypatch.setattr(Module, "_create_node_map", fail_to_decode)
    if module_class is RemoteDevice:
        with pytest.raises(DeviceError, match=r"cannot decode.*`producer`"):
            GenicamCamera("SN_InterfaceA_0", TLSIMU)
    else:
        with closing(GenicamCamera("SN_InterfaceA_0", TLSIMU)) as camera:
            assert camera.grab().shape == camera.sensor_shape
            assert camera.read_features()["Width"] == camera.sensor_shape[1]


def test_missing_producer_is_reported():
    with pytest.raises(DeviceError, match="No GenTL producer"):
        GenicamCamera()
