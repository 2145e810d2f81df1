"""slmsuite's own device classes, through the adapters, against fakes of the manufacturers' SDKs."""

import gc
from contextlib import closing

import numpy as np
import pytest

from holo_lab import Lab
from holo_lab.core.errors import InputError
from holo_lab.core.idle_pattern import create_idle_levels
from holo_lab.core.records import Roi
from holo_lab.drivers.contract import check_driver
from holo_lab.drivers.slmsuite_adapter import SlmsuiteCamera, SlmsuiteSlm
from tests.support import fake_slmsuite_sdks as sdks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
pytest.importorskip("slmsuite", reason="needs holo-lab[slmsuite]")


@pytest.mark.parametrize(
    "install_sdk", [sdks.install_santec, sdks.install_hamamatsu, sdks.install_holoeye, sdks.install_meadowlark]
)
def test_slm_opens_with_the_idle_pattern_and_receives_the_exact_levels(monkeypatch, tmp_path, install_sdk):
    sdk, options = install_sdk(monkeypatch, tmp_path)
    with closing(SlmsuiteSlm(wavelength_nm=1064, **options)) as slm:
        idle_levels = create_idle_levels(sdks.SHAPE, slm.bit_depth)
        levels = np.random.default_rng(0).integers(0, 2**slm.bit_depth, sdks.SHAPE, idle_levels.dtype)
        slm.show(levels)
        assert np.array_equal(sdk.frames, [idle_levels, levels])
        assert slm.device.wav_um == pytest.approx(1.064)
    assert not [r for r in check_driver("SLM", lambda: SlmsuiteSlm(wavelength_nm=1064, **options)) if r.breach]


@pytest.mark.parametrize("wavelength_nm", [1064, 1013])
def test_no_command_reprograms_a_santec_that_has_the_benchs_wavelength(monkeypatch, tmp_path, wavelength_nm):
    sdk, options = sdks.install_santec(monkeypatch, tmp_path, wavelength_nm)
    text = f"wavelength_nm = {wavelength_nm}\n[slm]\ndriver = 'slmsuite'\noptions.device = 'santec:Santec'"
    (tmp_path / "bench.toml").write_text(text)
    with Lab(tmp_path) as lab:
        lab.check_driver("slm")
        with lab.identify_screen():
            pass
        assert lab.session.bench.identity.panel_bits == 10
    with pytest.raises(InputError, match="Give wavelength_nm"):
        SlmsuiteSlm(**options)
    with pytest.raises(InputError, match="contradicts"):
        SlmsuiteSlm(wavelength_nm=wavelength_nm, wav_um=1, **options)
    del lab
    gc.collect()
    assert not sdk.SLM_Ctrl_WriteAW.called
    assert sdk.SLM_Ctrl_Close.call_count == sdk.SLM_Ctrl_Open.call_count


def test_hamamatsu_in_dvi_mode_is_switched_only_on_request(monkeypatch, tmp_path):
    sdk, options = sdks.install_hamamatsu(monkeypatch, tmp_path, mode=0)
    with pytest.raises(InputError, match="DVI mode"):
        SlmsuiteSlm(**options)
    assert sdk.Close_Dev.called and not sdk.Mode_Select.called and not sdk.Reboot.called
    SlmsuiteSlm(switch_to_usb=True, **options).close()
    assert sdk.Reboot.called


def test_10_bit_hdmi_meadowlark_is_refused_before_any_frame(monkeypatch, tmp_path):
    sdk, options = sdks.install_meadowlark(monkeypatch, tmp_path, bit_depth=10)
    with pytest.raises(InputError, match="meadowlark-10bit"):
        SlmsuiteSlm(**options)
    assert not sdk.frames


@pytest.mark.parametrize(
    "install_sdk", [sdks.install_basler, sdks.install_allied_vision, sdks.install_micro_manager, sdks.install_thorcam]
)
def test_camera_finds_its_exposure_limits_and_exposes_once_for_each_frame(monkeypatch, install_sdk):
    sensor, options = install_sdk(monkeypatch)
    with closing(SlmsuiteCamera(**options)) as camera:
        assert camera.exposure_range_s == pytest.approx((35e-6, 1), rel=0.03)
        for exposure_s in (1e-6, 5, 1e-4):
            camera.set_exposure(exposure_s)
            assert camera.get_exposure() == pytest.approx(sensor.values["exposure_us"] / 1e6)
        assert camera.get_exposure() == pytest.approx(105e-6 if install_sdk is sdks.install_basler else 1e-4)
        for roi in (Roi(3, 40, 21, 17), Roi(150, 0, 10, 128)):
            frame_count = sensor.frame_count
            camera.set_roi(*roi)
            assert np.array_equal(camera.grab(), sensor.image[roi.slices])
            assert sensor.frame_count == frame_count + 1


@pytest.mark.parametrize(
    ("adapter", "device", "sdk_variable", "message"),
    [
        (SlmsuiteSlm, "screenmirrored:ScreenMirrored", "slms.screenmirrored.pyglet", r"slmsuite\[slms\]"),
        (SlmsuiteSlm, "texasinstruments:PLM", "slms.texasinstruments.yaml", r"slmsuite\[slms\]"),
        (SlmsuiteSlm, "hamamatsu:Hamamatsu", "slms.hamamatsu.Lcoslib", "hpkSLMdaLV.dll"),
        (SlmsuiteCamera, "basler:Basler", "cameras.basler.pylon", r"slmsuite\[cameras\]"),
        (SlmsuiteCamera, "mmcore:MMCore", "cameras.mmcore.pymmcore", r"slmsuite\[cameras\]"),
        (SlmsuiteCamera, "pylablib:PyLabLib", "cameras.pylablib.ICamera", "needs an open pylablib camera"),
    ],
)
def test_unusable_class_is_refused_with_its_remedy(monkeypatch, adapter, device, sdk_variable, message):
    monkeypatch.setattr(f"slmsuite.hardware.{sdk_variable}", None)
    with pytest.raises(InputError, match=message):
        adapter(device)
