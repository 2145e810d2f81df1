# ruff: noqa: F401, F811 (fixtures are imported)
"""Calibration and acquisition through the real drivers, with the simulated bench behind them."""

import numpy as np
import pytest

from holo_lab import Job, Lab
from holo_lab.core.errors import DeviceError
from tests.support.benches import write_small_bench
from tests.support.fake_harvesters import create_rig
from tests.support.fake_ipg import ipg
from tests.support.xserver import xserver

OPTICS = {"panel_shape": (192, 256), "sensor_shape": (256, 320), "focal_length_mm": 48}
HOLOGRAM = "[hologram]\naperture_px = 80\nroi_px = 48\n"


def compute_max_pair_nrmse(lab, simulation, name):
    """Return the largest NRMSE of a stored image against the true image of its f-matrix."""
    geometry, path = lab.calibration.geometry, lab.workspace.root / "pairs.npz"
    lab.export(name, path)
    with np.load(path) as pairs:
        readout, images = geometry.readout, pairs["image"]
        true_images = np.array(
            [
                simulation.compute_noise_free_image(
                    geometry.encoder.encode_gray_levels(f), readout.roi, readout.exposure_s
                )
                for f in pairs["f"]
            ]
        )
    return np.max(np.linalg.norm(images - true_images, axis=(1, 2)) / np.linalg.norm(true_images, axis=(1, 2)))


@pytest.mark.parametrize(
    "camera", [{"pixel_format": "Mono12Packed", "padding": 4}, {"trigger": None, "top_aligned": True}]
)
def test_genicam_disconnects_during_acquisition_store_no_wrong_pair(create_rig, tmp_path, camera):
    rig = create_rig(**camera, **OPTICS)
    (tmp_path / "bench.toml").write_text(rig.format_bench_file("reconnect_s = 8") + HOLOGRAM)
    with Lab(tmp_path) as lab:
        assert lab.calibrate(whole_panel=False).twin
        start = rig.exposure_count
        faults = {9: lambda: rig.delays_s.append(3), 30: lambda: rig.lose_power(5), 70: lambda: rig.lose_power(12)}
        rig.before_exposure = lambda: faults.pop(rig.exposure_count - start, lambda: None)()
        with pytest.raises(DeviceError, match="did not reconnect"):
            lab.acquire("run", 30)
        assert lab.acquire("run", 30).pairs == 90
        assert lab.session.bench.camera.reconnect_count == 2
        assert compute_max_pair_nrmse(lab, rig.simulation, "run") < 0.15


def test_first_calibration_reduces_the_current_and_acquisition_resumes_after_a_screen_loss(xserver, ipg, tmp_path):
    file = write_small_bench(tmp_path) / "bench.toml"
    file.write_text(file.read_text().replace('"simulated"', '"screen"', 1) + ipg.format_section())
    xserver.connect_slm((256, 192))
    ipg.emitting, currents = True, []
    with Lab(tmp_path) as lab:
        assert lab.calibrate(Job(lambda _: currents.append(ipg.current)), whole_panel=False).twin
        assert (min(currents), currents[-1], ipg.current) == (10, 20, 20)
        with pytest.raises(DeviceError, match="unplugged"):
            lab.acquire(
                "run", 30, job=Job(lambda progress: progress.done in range(20, 90) and xserver.disconnect_slm())
            )
        xserver.connect_slm()
        assert lab.acquire("run", 30).pairs == 90
        assert compute_max_pair_nrmse(lab, lab.session.bench.camera.simulation, "run") < 0.3
    assert ipg.emitting
