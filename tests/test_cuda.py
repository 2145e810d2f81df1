"""The same work on a CUDA GPU and on the CPU. With a GPU, every other test runs on it too."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from holo_lab import Job, Lab, Spots
from holo_lab.models.aperture.generator_training import train_generator
from holo_lab.models.aperture.prediction import ImagePredictor
from holo_lab.models.aperture.sampling import PatternSampler
from holo_lab.models.aperture.solver import ApertureSolver
from holo_lab.models.gladrow2019.encoding import get_image_side_px
from holo_lab.models.gladrow2019.networks import HologramNetworkFactory
from holo_lab.models.gladrow2019.settings import GenerativeTrainingSettings
from holo_lab.models.gladrow2019.trainer import GenerativeTrainer
from holo_lab.models.gladrow2019.training_loop import use_random_seed
from holo_lab.models.numerics.torch_backend import select_torch_device
from holo_lab.models.ptychography.forward_model import to_spectrum
from holo_lab.models.ptychography.learned.inference import iter_network_prediction
from holo_lab.models.ptychography.learned.networks import to_complex_sample
from holo_lab.models.ptychography.learned.training import train_network
from holo_lab.models.ptychography.solvers.boundary_models import PeriodicMicroscope
from holo_lab.models.ptychography.synthetic_objects import create_paper_scan, generate_training_object
from holo_lab.models.whole_panel.array_backend import select_array_backend

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


@contextmanager
def disable_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        select_array_backend.cache_clear()
        yield
    select_array_backend.cache_clear()


def compute_relative_difference(compute):
    """Return the norm of the difference between the results of `compute` on GPU and CPU, relative to the CPU's."""
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    with disable_gpu():
        on_cpu = np.asarray(compute())
    assert torch.cuda.memory_stats().get("allocation.all.allocated", 0) == before
    on_gpu = np.asarray(compute())
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before
    print(difference := np.linalg.norm(on_gpu - on_cpu) / np.linalg.norm(on_cpu))
    return difference


def test_twins_fitted_to_the_same_frames_predict_the_same_images(small_lab, tmp_path):
    small_lab.export_frames(tmp_path / "frames.zip")

    def predict_images():
        calibration = small_lab.fit_from_frames(tmp_path / "frames.zip")
        predict = ImagePredictor(calibration.twin, calibration.geometry.encoder)
        return [predict(PatternSampler.create_default(8, 5).sample_pattern(index)[0]) for index in range(8)]

    assert compute_relative_difference(predict_images) < 3e-3


def test_the_fast_generator_reaches_the_same_error(small_lab):
    solver = ApertureSolver(small_lab.calibration.twin, small_lab.calibration.geometry.encoder)
    assert compute_relative_difference(lambda: train_generator(solver, 255, Job(), step_count=20).nrmse) < 1e-2


@pytest.mark.parametrize("adversarial", [False, True])
def test_the_papers_networks_have_the_same_losses_from_one_seed(adversarial, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict, raising=False)  # no bfloat16

    def compute_losses():
        with use_random_seed(0):
            device = select_torch_device()
            trainer = GenerativeTrainer(
                HologramNetworkFactory(8),
                GenerativeTrainingSettings(),
                device,
                adversarial=adversarial,
                forward_loss=True,
            )
            x, y = torch.rand(20, 3, 8, 8), torch.rand(20, 1, get_image_side_px(8), get_image_side_px(8))
            return [list(trainer.train_batch(x.to(device), y.to(device)).values()) for _ in range(2)]

    assert compute_relative_difference(compute_losses) < 1e-3


@pytest.mark.parametrize("kind", ["cgan-fp", "ptychnet"])
def test_ptychographys_networks_give_the_same_object(kind):
    microscope = PeriodicMicroscope.create_ideal(create_paper_scan(15), 16)
    weights = train_network(kind, microscope, [], 30, 8, 0, Job())
    measured = microscope.predict_amplitudes(
        to_spectrum(to_complex_sample(generate_training_object([], 64, np.random.default_rng(1))))
    )
    assert (
        compute_relative_difference(lambda: next(iter_network_prediction(microscope, measured, kind, 8, weights)))
        < 1e-3
    )


def test_traps_get_the_same_powers(small_lab):
    spots = Spots.square(3, 3, 20, small_lab.calibration.geometry.readout.roi.centre_xy)

    small_lab.close()

    def compute_powers():
        with Lab(small_lab.workspace.root) as lab:
            return lab.spots(spots, offline=True).predicted_power

    assert compute_relative_difference(compute_powers) < 1e-3
