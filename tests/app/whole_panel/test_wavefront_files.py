import numpy as np
import pytest

from holo_lab.app.whole_panel.wavefront_files import apply_lookup_table, read_phase
from holo_lab.core.errors import InputError


@pytest.fixture
def twin(ready_lab):
    return ready_lab.panel.get_context(offline=True).panel.twin


def test_phase_array_is_read_like_its_file(tmp_path):
    phase_rad = np.random.default_rng(0).uniform(-3, 3, (20, 30)).astype(np.float32)
    np.save(tmp_path / "phase.npy", phase_rad)
    for source in (phase_rad, str(tmp_path / "phase.npy")):
        np.testing.assert_array_equal(read_phase(source, (20, 30)), phase_rad)


@pytest.mark.parametrize("array", [np.zeros((30, 20)), np.zeros((20, 30), complex), np.full((20, 30), np.nan)])
def test_invalid_phase_array_raises_input_error(array):
    with pytest.raises(InputError, match="The array"):
        read_phase(array, (20, 30))


def test_lookup_table_array_sets_phase_response(twin):
    phase_rad = np.linspace(0, 7, 256)
    np.testing.assert_allclose(apply_lookup_table(twin, phase_rad).phase_rad, phase_rad, atol=2e-4)


@pytest.mark.parametrize(
    "array", [np.zeros(0), np.ones(10), np.arange(64).reshape(4, 4, 4), np.arange(30).reshape(10, 3)]
)
def test_invalid_lookup_table_array_raises_input_error(twin, array):
    with pytest.raises(InputError, match="no look-up table"):
        apply_lookup_table(twin, array)
