"""Each workspace gets its own plug-in modules."""

import pytest

from holo_lab.core.errors import InputError
from holo_lab.drivers.loading import resolve_driver_class

PLUGIN_SOURCE = """
from lab_constants import ROW_COUNT
class Slm:
    shape = (ROW_COUNT, 8)
    show = close = print
"""


def test_plugins_of_equal_file_names_stay_apart(tmp_path):
    for row_count in (1, 2):
        (directory := tmp_path / str(row_count)).mkdir()
        (directory / "lab_slm.py").write_text(PLUGIN_SOURCE)
        (directory / "lab_constants.py").write_text(f"ROW_COUNT = {row_count}")
    first, second, first_again = (resolve_driver_class("SLM", "lab_slm:Slm", tmp_path / name) for name in "121")
    assert (first.shape, second.shape) == ((1, 8), (2, 8)) and first_again is first
    with pytest.raises(InputError, match="cannot import"):
        resolve_driver_class("SLM", "lab_slm:Slm", tmp_path)
