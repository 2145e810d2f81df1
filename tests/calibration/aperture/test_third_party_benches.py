"""Calibration of plug-in benches that share no code with the simulator."""

import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from holo_lab import Job, Lab
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.calibration.geometry.procedure import calibrate_geometry
from holo_lab.models.numerics.metrics import compute_nrmse
from tests.support.benches import measure_targets

BENCH_TEMPLATE = """
[slm]
driver = "third_party_drivers:ThirdPartySlm"
settle_ms = 0
options = {{ {slm} }}
[camera]
driver = "third_party_drivers:ThirdPartyCamera"
options = {{ {camera} }}
[hologram]
aperture_px = 64
roi_px = 40
"""


@pytest.mark.parametrize(
    ("slm", "camera"),
    [
        pytest.param("bit_depth = 10", "turned = true, stroke = -2.7, zero = [-15, 110]", id="rotated, no zero order"),
        pytest.param("", "defocus = 25", id="far out of focus"),
        pytest.param("", "scale = 210, gain = 3e3, bit_depth = 8", id="narrow and noisy spots"),
    ],
)
def test_third_party_bench_is_calibrated(tmp_path, monkeypatch, slm, camera):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "plugins")
    (tmp_path / "bench.toml").write_text(BENCH_TEMPLATE.format(slm=slm, camera=camera))
    with Lab(tmp_path) as lab:
        calibration = lab.calibrate(whole_panel=False)
        assert calibration.validation.rejection_reason is None
        assert not lab.simulated
        results = lab.propose(np.array(measure_targets(lab, 5)))
        measured, predicted = np.mean([[p.measured_nrmse, p.predicted_nrmse] for p in results], axis=0)
        assert measured < 1.3 * calibration.validation.noise_floor_nrmse + 0.01
        assert predicted == pytest.approx(measured, abs=0.015)
        true_image = sys.modules["third_party_drivers"].PANEL["camera"].compute_counts(results[0].levels)
        assert compute_nrmse(true_image, results[0].predicted) < 0.06


def test_long_stroke_is_found_within_few_frames(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "plugins")
    (tmp_path / "bench.toml").write_text(BENCH_TEMPLATE.format(slm="", camera="stroke = 5.6"))
    with Lab(tmp_path) as lab:
        capture = ResumableCapture(lab.session.bench, Job())
        encoder = calibrate_geometry(capture, nullcontext).encoder
    np.testing.assert_allclose(encoder.px_per_cycle, 600 * np.eye(2), atol=15)
    assert capture.frame_count < 110
