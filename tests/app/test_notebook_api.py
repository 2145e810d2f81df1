"""The Python API as a notebook explores it."""

import inspect
import io
import json
import subprocess
import sys

import numpy as np
import pytest

import holo_lab
from holo_lab import HologramResult, Lab, Roi
from holo_lab.app.whole_panel.service import WholePanelService
from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.core.errors import InputError
from tests.support.whole_panel_scenes import create_spot_array

SQUARE = np.pad(np.ones((16, 16)), 16)
IMAGE_KEYS = {"method", "predicted_nrmse", "measured_nrmse", "measured_e_i", "peak_counts", "shortfall", "notes"}
IMAGE_KEYS |= {"resolved_nrmse", "predicted_ripple", "measured_ripple"}
SPOT_KEYS = {"spots", "predicted_spread", "measured_spread", "measured_offset_px", "efficiency", "ghost", "notes"}
SPOT_KEYS |= {"predicted_centre_spread"}


def test_completion_offers_public_names():
    assert {name for name in dir(holo_lab) if not name.startswith("_")} == set(holo_lab.__all__)
    assert all(getattr(holo_lab, name).__name__ == name for name in holo_lab.__all__)


def test_constructing_lab_imports_no_slow_library(tmp_path):
    code = "import sys, holo_lab; holo_lab.Lab(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "matplotlib", "h5py", "harvesters", "scipy.ndimage", "scipy.optimize", "PySide6"} & set(
        modules.split()
    )


@pytest.mark.parametrize("facade", [Lab, WholePanelService])
def test_public_methods_have_docstrings_and_explicit_parameters(facade):
    for name, method in inspect.getmembers(facade, inspect.isfunction):
        if not name.startswith("_"):
            kinds = {parameter.kind for parameter in inspect.signature(method).parameters.values()}
            assert method.__doc__, name
            assert not kinds & {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL}, name


@pytest.mark.parametrize(
    ("method", "expected_keys", "expected_files"),
    [
        ("fast", IMAGE_KEYS | {"calibration", "roi"}, {"f.npy", "target.npy", "predicted.npy", "measured.npy"}),
        ("gs", IMAGE_KEYS | {"window", "efficiency"}, {"target.npy", "predicted.npy", "measured.npy"}),
        ("wgs", SPOT_KEYS, {"traps.zip", "powers.csv"}),
    ],
)
def test_every_result_prints_plots_saves_and_shows(
    whole_panel_lab, tmp_path, monkeypatch, method, expected_keys, expected_files
):
    # Stored traps are steered for the measured drift, whose noise would change their levels.
    monkeypatch.setattr(DriftCompensatedBench, "acquire_reference", lambda self: None)
    lab, output_directory = whole_panel_lab, tmp_path / "result"
    if method == "wgs":
        result = lab.spots(create_spot_array(lab, 2))
    else:
        (result,) = lab.propose(SQUARE, method=method, shape_only=True)
    assert isinstance(result, HologramResult) and hasattr(result, "f") == (method == "fast")
    assert len(repr(result)) < 600 and "measured" in repr(result)
    (figure := result.plot()).savefig(io.BytesIO())
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), result.levels)

    lab.save(result, output_directory)
    assert {path.name for path in output_directory.glob("[!.]*")} == {"hologram.png", "result.json", *expected_files}
    metrics = json.loads((output_directory / "result.json").read_text())
    assert metrics.keys() == {"simulated", "reachable", "frames", "seconds", *expected_keys}
    for hologram in (result, result.levels, result.levels.astype(int), output_directory):
        lab.idle()
        lab.show(hologram)
        np.testing.assert_array_equal(lab.display.levels, result.levels)


def test_tuples_and_results_are_accepted_as_windows_and_targets(small_lab):
    assert small_lab.grab((20, 10, 40, 30)).shape == small_lab.grab(np.array([20.0, 10, 40, 30])).shape == (30, 40)
    (first,) = small_lab.propose(SQUARE, method="fast", shape_only=True, offline=True)
    assert small_lab.grab(first).shape == first.target.shape
    (second,) = small_lab.propose(first, method="gs", window=first, offline=True)
    assert second.window == first.window == Roi(*small_lab.calibration.geometry.readout.roi)
    np.testing.assert_allclose(second.target, first.target, rtol=1e-6)


def test_spot_result_is_accepted_as_spots_and_traps(whole_panel_lab, tmp_path):
    lab, values = whole_panel_lab, [1.0, 1.1, 0.9, 1.0]
    result = lab.spots(create_spot_array(lab, 2), tmp_path / "traps", offline=True)
    np.testing.assert_array_equal(lab.spots(result, offline=True).levels, result.levels)
    from_result, from_directory = (
        lab.panel.balance(values, source, offline=True) for source in (result, tmp_path / "traps")
    )
    np.testing.assert_allclose(from_result.traps.target_power, from_directory.traps.target_power)


def test_arrays_are_accepted_as_phase_and_lookup_table_files(whole_panel_lab, tmp_path):
    panel, phase_rad = whole_panel_lab.panel, np.random.default_rng(0).uniform(0, 1, (192, 256))
    np.save(tmp_path / "phase.npy", phase_rad)
    np.testing.assert_array_equal(panel.pattern(file=phase_rad), panel.pattern(file=tmp_path / "phase.npy"))
    from_array, from_file = (
        panel.import_wavefront(source, offline=True) for source in (phase_rad, tmp_path / "phase.npy")
    )
    np.testing.assert_allclose(
        np.exp(1j * from_array.twin.wavefront_rad), np.exp(1j * from_file.twin.wavefront_rad), atol=0.01
    )
    assert panel.import_lut(np.linspace(0, 7, 256), offline=True).twin.phase_rad[-1] == pytest.approx(7, abs=1e-3)


@pytest.mark.parametrize(
    ("call_lab", "message_pattern"),
    [
        (lambda lab: lab.grab((1, 2, 3)), "four whole numbers"),
        (lambda lab: lab.grab((0.5, 0, 10, 10)), "four whole numbers"),
        (lambda lab: lab.grab((0, 0, 5000, 10)), "does not lie on the sensor"),
        (lambda lab: lab.show(np.full((192, 256), 3.14)), "whole gray levels"),
        (lambda lab: lab.show(np.zeros((4, 4), np.uint8)), r"\(4, 4\)"),
        (lambda lab: lab.panel.pattern(file=np.zeros((4, 4))), r"\(4, 4\)"),
        (lambda lab: lab.propose(SQUARE, window=(0, 0, 48, 48)), "take a window"),
        (lambda lab: lab.propose(SQUARE, method="wgs"), "no method"),
    ],
)
def test_invalid_argument_raises_input_error(small_lab, call_lab, message_pattern):
    with pytest.raises(InputError, match=message_pattern):
        call_lab(small_lab)
