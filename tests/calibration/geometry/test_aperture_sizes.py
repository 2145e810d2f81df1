import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from holo_lab.calibration.geometry.aperture_sizes import ApertureSizes, get_fixed_sizes, list_candidate_sizes
from holo_lab.core.records import BenchIdentity
from holo_lab.core.settings import HologramSettings

PAPER_PX_PER_CYCLE = 1064 * 250 / (20 * 3.75)


def create_identity(panel_shape=(600, 800)):
    return BenchIdentity("simulated", "simulated", panel_shape, 8, (1024, 1280), 8, 1064.0)


@pytest.mark.parametrize("scale", [0.9, 1, 1.1])
def test_paper_geometry_has_paper_sizes(scale):
    px_per_cycle = scale * PAPER_PX_PER_CYCLE * np.array([[0.6, 0.8], [0.8, -0.6]])
    assert list_candidate_sizes(create_identity(), px_per_cycle)[0] == ApertureSizes(200, 100)


@given(st.floats(500, 20_000), st.sampled_from([(512, 512), (600, 800), (1200, 1920)]))
def test_preferred_roi_spans_as_many_spots_as_in_paper(scale, panel_shape):
    candidates = list_candidate_sizes(create_identity(panel_shape), scale * np.eye(2))
    spot_count = candidates[0].roi_px * candidates[0].aperture_px / scale
    assert spot_count == pytest.approx(100 * 200 / PAPER_PX_PER_CYCLE, rel=0.16)
    assert all(16 <= sizes.aperture_px <= min(panel_shape) and 16 <= sizes.roi_px <= 512 for sizes in candidates)


def test_settings_then_previous_calibration_then_paper_fix_the_sizes(small_lab):
    identity, previous = create_identity(), small_lab.calibration.geometry
    assert get_fixed_sizes(HologramSettings(), identity, None) is None
    assert get_fixed_sizes(HologramSettings(), identity, previous) == ApertureSizes(80, 48)
    assert get_fixed_sizes(HologramSettings(aperture_px=300), identity, previous) == ApertureSizes(300, 48)
    assert get_fixed_sizes(HologramSettings(aperture_px=300), identity, None) == ApertureSizes(300, 100)
