import numpy as np
import pytest

from holo_lab.calibration.common.exposure import measure_saturation_level
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.core.jobs import Job
from tests.support.benches import get_simulation


@pytest.mark.parametrize("room_light_per_s", [0, 20, 300])
def test_saturation_below_full_scale_is_detected_at_any_ambient_level(small_lab, room_light_per_s):
    geometry = small_lab.calibration.geometry
    vars(get_simulation(small_lab).sensor).update(ceiling=0.6, room_light_per_s=room_light_per_s)
    capture, levels = ResumableCapture(small_lab.session.bench, Job()), geometry.encoder.encode_spot(np.zeros(2))
    assert measure_saturation_level(
        capture, levels, geometry.readout.roi, geometry.readout.exposure_s
    ) == pytest.approx(153, abs=2)
