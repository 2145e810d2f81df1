"""Fakes of the manufacturers' SDKs, beneath slmsuite's own device classes."""

import codecs
import ctypes
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np

SHAPE = (128, 160)
MIN_EXPOSURE_US, MAX_EXPOSURE_US = 35, 999_985


def create_sdk(success_code, **functions):
    """Return a DLL whose functions return `success_code`, except those in `functions`."""

    class Sdk:
        def __init__(self):
            self.frames = []

        def __getattr__(self, name):
            setattr(self, name, function := MagicMock(return_value=success_code, side_effect=functions.get(name)))
            return function

    return Sdk()


def read_frame(pointer, dtype):
    data = ctypes.string_at(pointer, SHAPE[0] * SHAPE[1] * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(SHAPE)


def install_santec(monkeypatch, tmp_path, stored_nm=1064):
    def read_table(number, wavelength, phase):
        wavelength.value, phase.value = sdk.stored_nm, 200
        return 0

    def write_table(number, wavelength, phase):
        sdk.stored_nm = wavelength.value
        return 0

    def read_display(number, width, height, name):
        (height.value, width.value), name.value = SHAPE, b"LCOS-SLM,SOC,8001,2018021001"
        return 0

    sdk = create_sdk(
        0,
        SLM_Ctrl_ReadWL=read_table,
        SLM_Ctrl_WriteWL=write_table,
        SLM_Disp_Info2=read_display,
        SLM_Disp_Data=lambda number, width, height, flags, data: sdk.frames.append(read_frame(data, np.uint16)) or 0,
    )
    sdk.stored_nm, sdk.USHORT, sdk.SLM_STATUS_DICT = stored_nm, ctypes.c_ushort, {0: ("SLM_OK", "")}
    sdk.SLM_DRIVEBOARD_ERROR = {}
    codecs.register(lambda name: codecs.lookup("ascii") if name == "mbcs" else None)  # Windows has its own
    monkeypatch.setattr("slmsuite.hardware.slms.santec.slm_funcs", sdk)
    return sdk, {"device": "santec:Santec"}


def install_hamamatsu(monkeypatch, tmp_path, mode=1):
    sdk = create_sdk(
        1,
        Mode_Check=lambda board, result: setattr(result._obj, "value", mode) or 1,
        Write_FMemArray=lambda board, data, *_: sdk.frames.append(read_frame(data, np.uint8)) or 1,
    )
    monkeypatch.setattr("slmsuite.hardware.slms.hamamatsu.Lcoslib", sdk)
    return sdk, {"device": "hamamatsu:Hamamatsu", "resolution": SHAPE[::-1]}


def install_holoeye(monkeypatch, tmp_path):
    sdk = create_sdk(
        0,
        height_px=lambda: SHAPE[0],
        width_px=lambda: SHAPE[1],
        pixelsize_um=lambda: 8.0,
        window=lambda: create_sdk(0),
        showPhaseData=lambda data, phase_unit: sdk.frames.append(data.copy()) or 0,
    )
    module = import_module("slmsuite.hardware.slms.holoeye")
    monkeypatch.setattr(module, "HEDS", SimpleNamespace(SDK=create_sdk(0), SLM=create_sdk(sdk)))
    monkeypatch.setattr(module, "heds_types", SimpleNamespace(HEDSERR_NoError=0), raising=False)
    return sdk, {"device": "holoeye:Holoeye"}


def install_meadowlark(monkeypatch, tmp_path, bit_depth=8):
    sdk = create_sdk(
        1,
        Get_Height=lambda: SHAPE[0],
        Get_Width=lambda: SHAPE[1],
        Get_Depth=lambda: bit_depth,
        Write_image=lambda data, is_8_bit: sdk.frames.append(read_frame(data, np.uint8)),
    )
    for name in ("Blink_C_Wrapper.dll", "Blink_C_wrapper.dll", "linear.lut"):
        (tmp_path / name).touch()
    (tmp_path / "Blink_C_wrapper.h").write_text("void Create_SDK(); void Write_image(char* data, int is_8_bit);")
    module = import_module("slmsuite.hardware.slms.meadowlark")
    fake_ctypes = SimpleNamespace(**vars(ctypes) | {"windll": MagicMock(), "CDLL": lambda path, mode: sdk})
    monkeypatch.setattr(module, "ctypes", fake_ctypes)
    for name in ("_slm_lib", "_sdk_path"):
        monkeypatch.setattr(module.Meadowlark, name, {})
    return sdk, {"device": "meadowlark:Meadowlark", "sdk_path": str(tmp_path / "Blink_C_wrapper.dll")}


class FakeSensor:
    """A sensor with a fixed image, which rejects exposures out of range and counts the frames that it exposes."""

    def __init__(self):
        self.image = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
        self.values = {"OffsetX": 0, "OffsetY": 0, "Width": SHAPE[1], "Height": SHAPE[0], "exposure_us": 3500}
        self.frame_count = 0

    def set_value(self, name, value):
        if name == "exposure_us" and not MIN_EXPOSURE_US <= value <= MAX_EXPOSURE_US:
            raise RuntimeError("out of range")
        self.values[name] = value

    def expose_frame(self):
        self.frame_count += 1
        x, y, width, height = (self.values[name] for name in ("OffsetX", "OffsetY", "Width", "Height"))
        return self.image[y : y + height, x : x + width]

    def create_camera(self, getter, setter, exposure_name):
        """Return an SDK camera whose features have the methods `getter` and `setter`."""
        self.values |= {"SensorWidth": SHAPE[1], "SensorHeight": SHAPE[0], "PixelSize": "Bpp8"}
        self.values |= {"BinningHorizontal": 1, "BinningVertical": 1}
        camera = MagicMock()
        del camera.ExposureTime
        for name in self.values:
            feature = MagicMock(side_effect=lambda name=name: self.values[name])
            setattr(feature, getter, lambda name=name: self.values[name])
            setattr(feature, setter, lambda value, name=name: self.set_value(name, value))
            setattr(camera, exposure_name if name == "exposure_us" else name, feature)
        return camera


def install_basler(monkeypatch):
    sensor, pylon = FakeSensor(), MagicMock()
    pylon.InstantCamera.return_value = camera = sensor.create_camera("GetValue", "SetValue", "ExposureTimeAbs")
    camera.ExposureTimeRaw.GetInc.return_value, camera.ExposureTimeBaseAbs.GetValue.return_value = 35, 1.0
    camera.RetrieveResult.return_value.GetArray = sensor.expose_frame
    pylon.TlFactory.GetInstance().EnumerateDevices.return_value = [SimpleNamespace(GetSerialNumber=lambda: "1")]
    monkeypatch.setattr("slmsuite.hardware.cameras.basler.pylon", pylon)
    monkeypatch.setattr("slmsuite.hardware.cameras.basler.Basler.sdk", None)
    return sensor, {"device": "basler:Basler"}


def install_allied_vision(monkeypatch):
    sensor, system = FakeSensor(), MagicMock()
    camera = sensor.create_camera("get", "set", "ExposureTimeAbs")
    camera.get_frame.return_value.as_numpy_ndarray = sensor.expose_frame
    system.get_instance().get_all_cameras.return_value = [camera]
    monkeypatch.setattr("slmsuite.hardware.cameras.alliedvision.vimba_system", system)
    monkeypatch.setattr("slmsuite.hardware.cameras.alliedvision.AlliedVision.sdk", None)
    return sensor, {"device": "alliedvision:AlliedVision"}


def install_micro_manager(monkeypatch):
    sensor, window_names = FakeSensor(), ("OffsetX", "OffsetY", "Width", "Height")
    core = create_sdk(
        1,
        getImageHeight=lambda: SHAPE[0],
        getImageWidth=lambda: SHAPE[1],
        getImageBitDepth=lambda: 8,
        getImage=sensor.expose_frame,
        getExposure=lambda: sensor.values["exposure_us"] / 1e3,
        setExposure=lambda ms: sensor.set_value("exposure_us", np.clip(ms * 1e3, MIN_EXPOSURE_US, MAX_EXPOSURE_US)),
        getROI=lambda: [sensor.values[name] for name in window_names],
        setROI=lambda *window: sensor.values.update(zip(window_names, window, strict=True)),
    )
    monkeypatch.setattr("slmsuite.hardware.cameras.mmcore.pymmcore", SimpleNamespace(CMMCore=lambda: core))
    return sensor, {"device": "mmcore:MMCore", "config": "camera.cfg"}


def install_thorcam(monkeypatch):
    """The SDK's window is in the image's own coordinates, so slmsuite's mirrored x selects other columns."""
    sensor, pending_frames = FakeSensor(), []

    def create_roi(left, top, right, bottom):
        corners = {"upper_left_x_pixels": left, "upper_left_y_pixels": top}
        return SimpleNamespace(**corners, lower_right_x_pixels=right, lower_right_y_pixels=bottom)

    class Camera:
        image_height_pixels, image_width_pixels = SHAPE
        bit_depth, binx, biny, sensor_pixel_width_um, sensor_pixel_height_um = 8, 1, 1, 3.45, 3.45
        roi = create_roi(0, 0, SHAPE[1] - 1, SHAPE[0] - 1)
        roi_range = SimpleNamespace(lower_right_x_pixels_max=SHAPE[1] - 1)
        arm = disarm = dispose = MagicMock()
        exposure_time_us = property(
            lambda self: sensor.values["exposure_us"], lambda self, value: sensor.set_value("exposure_us", value)
        )

        def issue_software_trigger(self):
            left, top, right, bottom = vars(self.roi).values()
            pending_frames.append(sensor.expose_frame()[top : bottom + 1, left : right + 1])

        def get_pending_frame_or_null(self):
            return SimpleNamespace(image_buffer=pending_frames.pop(0)) if pending_frames else None

    module = import_module("slmsuite.hardware.cameras.thorlabs")
    sdk = SimpleNamespace(discover_available_cameras=lambda: ["1"], open_camera=lambda serial: Camera())
    monkeypatch.setattr(module, "TLCameraSDK", lambda: sdk)
    monkeypatch.setattr(module, "ROI", create_roi, raising=False)
    monkeypatch.setattr(module.ThorCam, "sdk", None)
    return sensor, {"device": "thorlabs:ThorCam"}
