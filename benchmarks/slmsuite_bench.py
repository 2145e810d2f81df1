"""slmsuite's simulated SLM and camera as plug-in drivers, with a beam, an aberration and noise drawn from a seed."""

import warnings

import numpy as np

from holo_lab.drivers.slmsuite_adapter import SlmsuiteCamera, SlmsuiteSlm

with warnings.catch_warnings(action="ignore"):
    from slmsuite.hardware.cameras.simulated import SimulatedCamera
    from slmsuite.hardware.slms.simulated import SimulatedSLM

_OPEN_SLMS: list[SimulatedSLM] = []


class SeededSlm(SlmsuiteSlm):
    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        y, x = np.mgrid[-1:1:512j, -1:1:512j]
        centre_x, centre_y = rng.uniform(-0.15, 0.15, 2)
        terms = [x**2 + y**2, x**2 - y**2, x * y, x * (x**2 + y**2), y * (x**2 + y**2)]
        source = {
            "amplitude_sim": np.exp(-((x - centre_x) ** 2 + (y - centre_y) ** 2) / 0.8**2),
            "phase_sim": np.tensordot(rng.uniform(-4, 4, 5), terms, 1),
        }
        super().__init__(SimulatedSLM((512, 512), pitch_um=(8, 8), wav_um=0.78, source=source))
        _OPEN_SLMS[:] = [self.device]


class SeededCamera(SlmsuiteCamera):
    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed + 1)
        noise = {"read": lambda full_scale: rng.normal(0.02 * full_scale, 0.002 * full_scale)}
        device = SimulatedCamera(
            _OPEN_SLMS[0], resolution=(640, 512), pitch_um=(4, 4), noise=noise, gain=2e5, bitdepth=10
        )
        device.set_affine(f_eff=40.0, units="mm", theta=rng.uniform(-0.3, 0.3))
        super().__init__(device)
