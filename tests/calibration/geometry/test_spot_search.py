"""The search for the first order."""

import numpy as np

from holo_lab import Job, Lab
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.calibration.geometry.spot_search import SpotSearch
from tests.support.benches import get_simulation, write_small_bench


def test_baseline_is_retaken_if_it_lacks_a_static_spot_whose_centroid_scatters(tmp_path):
    with Lab(write_small_bench(tmp_path)) as lab:
        search, camera = SpotSearch(ResumableCapture(lab.session.bench, Job()), 80), lab.session.bench.camera
        grab, (y, x), frame_indices = camera.grab, np.mgrid[:256, :320], iter(range(1000))

        def grab_with_spot():
            column = 30 + 1.5 * (next(frame_indices) % 3)
            spot = 220 * np.exp(-((x - column) ** 2 + (y - 30) ** 2) / 200)
            return np.maximum(grab(), spot.astype(np.uint8))

        camera.grab = grab_with_spot
        expected = get_simulation(lab).pointing.px_per_cycle
        np.testing.assert_allclose(search.find_first_order().px_per_cycle, expected, atol=0.1 * np.abs(expected).max())
