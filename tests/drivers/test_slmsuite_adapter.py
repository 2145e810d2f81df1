from contextlib import closing

import numpy as np
import pytest

from holo_lab.core.errors import InputError
from holo_lab.core.records import Roi
from holo_lab.core.settings import BenchSettings, CameraSettings, SlmSettings
from holo_lab.drivers.contract import check_driver
from holo_lab.drivers.loading import open_bench
from holo_lab.drivers.slmsuite_adapter import SlmsuiteCamera, SlmsuiteSlm

pytestmark = pytest.mark.filterwarnings("ignore:.*cupy")
pytest.importorskip("slmsuite", reason="needs holo-lab[slmsuite]")

SLM = {"device": "simulated:SimulatedSLM", "resolution": [128, 96]}
CAMERA = {"device": "simulated:SimulatedCamera", "gain": 2e4}


def test_contract_holds_except_for_exposure_timing():
    results = check_driver("SLM", lambda: SlmsuiteSlm(**SLM))
    results += check_driver("camera", lambda: SlmsuiteCamera(slm=SlmsuiteSlm(**SLM), **CAMERA))
    assert not [result for result in results if result.breach and "frame came in" not in result.breach]


def test_grating_position_matches_its_period_in_any_window():
    settings = BenchSettings(
        slm=SlmSettings("slmsuite", settle_ms=0, options=SLM), camera=CameraSettings("slmsuite", options=CAMERA)
    )
    with closing(open_bench(settings)) as bench:
        levels = (np.indices((96, 128))[1] % 8 * 32).astype(np.uint8)
        bench.show_levels(levels)
        assert np.array_equal(bench.slm.device.display, levels)
        full_frame = bench.capture_frame(Roi(0, 0, 128, 96), 0.01)
        row, column = np.unravel_index(full_frame.argmax(), full_frame.shape)
        assert (row, abs(column - 64)) == (48, 128 / 8)
        window = Roi(column - 3, row - 5, 11, 9)
        assert np.array_equal(bench.capture_frame(window, 0.01), full_frame[window.slices])


@pytest.mark.parametrize("device", ["simulated:SimulatedSlm", "nothing:Here", "pathlib.Path", "os.path:join"])
def test_only_slmsuite_subclasses_are_instantiated(device):
    with pytest.raises(InputError, match="is no SLM class of slmsuite"):
        SlmsuiteSlm(device)
