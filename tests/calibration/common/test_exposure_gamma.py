from types import SimpleNamespace

import numpy as np

from holo_lab.calibration.common.exposure import find_exposure
from holo_lab.core.records import Roi


def test_exposure_converges_after_saturation_with_gamma_above_one():
    y, x = np.ogrid[-20:20, -20:20]

    def capture_frame(levels, window, exposure_s):
        return np.minimum(255 * (exposure_s / 1e-3 * np.exp(-(x**2 + y**2) / 30)) ** 1.3, 255)

    bench = SimpleNamespace(exposure_range_s=(1e-6, 1.0), round_exposure=float)
    capture = SimpleNamespace(bench=bench, capture_frame=capture_frame)
    _, frame = find_exposure(capture, np.zeros((2, 2)), Roi(0, 0, 40, 40), 1.12e-3, 255, 0.75, tolerance=0.05)
    assert 0.7 < frame.max() / 255 < 0.85
