import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from holo_lab.models.ptychography import reconstruction, tiling
from holo_lab.models.ptychography.forward_model import MicroscopeModel
from holo_lab.models.ptychography.frame_stack import FrameStack
from holo_lab.models.ptychography.solvers.automatic import LOW_ORDER_PARAMETERS, AutomaticSolver
from holo_lab.models.whole_panel.array_backend import ArrayBackend
from tests.support import ptychograms


class RejectImplicitTransfers(TorchFunctionMode):
    """Fails on the CPU where a CUDA device would: if numpy arrays and tensors meet without an explicit transfer."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        assert name != "__array__"
        if name in ("arange", "as_tensor", "asarray", "empty", "zeros"):
            assert "device" in kwargs or torch.is_tensor(args[0])
        else:
            assert not any(isinstance(value, np.ndarray) for value in args), name
        return function(*args, **kwargs)


def test_torch_backend_solves_a_tile_as_accurately_as_numpy():
    scan = ptychograms.create_led_array(5, 5e-3)
    frames, truth = ptychograms.simulate_noisy_frames(scan, 24)
    measured, microscope = FrameStack(frames).read_amplitudes((0, 0), 24), MicroscopeModel.create_ideal(scan, 24, True)
    psnr_db = []
    for backend in (ArrayBackend(), ArrayBackend(torch, torch.device("cpu"))):
        solver = AutomaticSolver(measured, lambda *_: None, 1e-6, backend)
        with RejectImplicitTransfers():
            fit = solver.solve_adjacent_tile(microscope, LOW_ORDER_PARAMETERS, 1)
        psnr_db.append(ptychograms.compute_amplitude_psnr_db(fit.visible_sample, truth))
    assert psnr_db[1] > max(30, psnr_db[0] - 1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
def test_tiles_are_as_accurate_on_the_gpu_as_on_the_cpu(monkeypatch):
    monkeypatch.setattr(tiling, "_MAX_UNTILED_PX", 64)
    monkeypatch.setattr(tiling, "_MAX_TILE_PX", 64)
    scan = ptychograms.create_led_array(7)
    frames, truth = ptychograms.simulate_noisy_frames(scan, 108, pupil=ptychograms.create_aberrated_pupil())
    on_cpu = reconstruction.reconstruct_sample(FrameStack(frames), scan).sample
    allocation_count = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    monkeypatch.setattr(reconstruction, "_MIN_CUDA_PIXEL_COUNT", 0)
    on_gpu = reconstruction.reconstruct_sample(FrameStack(frames), scan).sample
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > allocation_count
    cpu_db, gpu_db = (ptychograms.compute_amplitude_psnr_db(sample, truth) for sample in (on_cpu, on_gpu))
    assert gpu_db > max(35, cpu_db - 0.5)
