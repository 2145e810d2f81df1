"""The whole panel's jobs on the backend that a GPU selects, with torch's CPU device under a GPU's restrictions."""

import numpy as np
import pytest
import torch

from benchmarks.whole_panel_truth import evaluate_spots
from holo_lab import Spots
from holo_lab.models.whole_panel import forward_model
from holo_lab.models.whole_panel.array_backend import ArrayBackend
from tests.support.benches import get_simulation


def require_device(create_tensor):
    return lambda *arguments, device, **options: create_tensor(*arguments, device=device, **options)


@pytest.fixture
def lab(whole_panel_lab, monkeypatch):
    """As on CUDA, numpy cannot read a tensor, and a new tensor needs its device."""

    def refuse_conversion(*arguments, **options):
        raise TypeError("numpy cannot read a tensor on a GPU")

    monkeypatch.setattr(torch.Tensor, "__array__", refuse_conversion)
    monkeypatch.setattr(forward_model, "select_array_backend", lambda: ArrayBackend(torch, torch.device("cpu")))
    assert whole_panel_lab.panel.get_context().panel.xp is torch
    for name in ("arange", "empty", "eye", "full", "linspace", "ones", "tensor", "zeros"):
        monkeypatch.setattr(torch, name, require_device(getattr(torch, name)))
    return whole_panel_lab


@pytest.fixture
def centre_xy(lab):
    return np.array(lab.calibration.geometry.readout.roi.centre_xy)


def test_traps_are_corrected_edited_moved_and_rearranged(lab, centre_xy):
    spots = Spots.square(3, 2, 18, centre_xy)
    result = lab.spots(spots, feedback=1)
    assert evaluate_spots(get_simulation(lab), result.levels, spots.xy)[0] < 0.02
    lab.panel.sample_zernike_rad = {"spherical": 0.01}
    lab.panel.balance(np.ones(6))
    lab.panel.edit_array(remove=[5])
    lab.panel.move(end_xy := spots.xy[:5] + 1, max_dip=0.3)
    assert lab.panel.drag(end_xy + 5, None) and lab.panel.drag(end_xy, None)
    steps = list(lab.panel.plan_trajectory(end_xy, steps=1).iter_steps())
    assert lab.panel.play_steps(steps, 10).predicted_dip < 0.1  # at another rate, it simulates the grey levels
    lab.rearrange(None, [1, 0, 1, 0, 0], end_xy[:2], max_dip=0.4)
    assert evaluate_spots(get_simulation(lab), lab.display.levels, end_xy[:2])[1] < 0.5


def test_shapes_beams_patterns_and_z_stacks_are_computed(lab, centre_xy):
    flat_top = np.pad(np.ones((24, 24)), 12)
    for method in ("free", "mraf"):
        (result,) = lab.propose(flat_top, method=method, shape_only=True, feedback=method == "free")
        assert np.corrcoef(result.measured.ravel(), flat_top.ravel())[0, 1] > 0.8
    assert lab.panel.draw(flat_top).levels is lab.display.levels
    assert lab.beam("lg", centre_xy, l=1, feedback=1).measured_fidelity > 0.98
    assert lab.panel.z_stack(z=[0, 1]).get_xz_view().shape[0] == 2
    assert lab.spots(Spots.at([centre_xy - 12, centre_xy + 12], z=[0, 1], charge=[1, 0])).efficiency > 0.2
    assert lab.panel.pattern(vortex=1).any()
