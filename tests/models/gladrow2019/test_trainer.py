from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from holo_lab.core.errors import InputError
from holo_lab.core.storage import load_record
from holo_lab.models.gladrow2019.encoding import get_image_side_px
from holo_lab.models.gladrow2019.networks import HologramNetworkFactory
from holo_lab.models.gladrow2019.settings import GenerativeTrainingSettings
from holo_lab.models.gladrow2019.trainer import GenerativeTrainer, sample_latents
from holo_lab.models.gladrow2019.training_loop import TrainingCheckpoint, split_by_pattern, use_random_seed

FORMAT_1_CHECKPOINT = Path(__file__).parents[2] / "workspaces/format-1/models/unfinished/cgan-000000000000/0001"


def create_trainer_and_batch(grid=4, **options):
    with use_random_seed(0):
        trainer = GenerativeTrainer(
            HologramNetworkFactory(grid), GenerativeTrainingSettings(), torch.device("cpu"), **options
        )
        return trainer, torch.rand(6, 3, grid, grid), torch.rand(6, 1, get_image_side_px(grid), get_image_side_px(grid))


def get_step_counts(trainer):
    return {name: int(next(iter(optimizer.state.values()))["step"]) for name, optimizer in trainer.optimizers.items()}


@pytest.mark.parametrize("grid", [2, 5, 8])
def test_discriminator_takes_five_steps_per_batch(grid):
    trainer, x, y = create_trainer_and_batch(grid, adversarial=True, forward_loss=True)
    trainer.train_batch(x, y)
    assert get_step_counts(trainer) == {"discriminator": 5, "decoder": 1, "forward": 1}
    assert trainer.sample_outputs(y).shape == x.shape


def test_forward_network_is_updated_only_by_its_own_step():
    (fully_trained, x, y), (forward_only, _, _) = (
        create_trainer_and_batch(adversarial=False, forward_loss=True) for _ in range(2)
    )
    fully_trained.train_batch(x, y)
    forward_only.train_forward_network(x, y)
    torch.testing.assert_close(
        fully_trained.forward_network.state_dict(), forward_only.forward_network.state_dict(), rtol=0, atol=0
    )


def test_loss_matches_eq_4():
    trainer, x, y = create_trainer_and_batch(adversarial=False, forward_loss=True)
    trainer.settings = GenerativeTrainingSettings(alpha=3.0, beta=2.0)
    terms = trainer.train_batch(x, y)
    assert terms["loss"] == pytest.approx(3 * terms["forward"] + 2 * terms["reconstruction"] + terms["kl"])


def test_discriminator_and_forward_layers_have_a_spectral_norm_of_one():
    trainer, _, _ = create_trainer_and_batch(adversarial=True, forward_loss=True)
    layers = [*trainer.discriminator.modules(), *trainer.forward_network.modules()]
    weights = [layer.weight.flatten(1) for layer in layers if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)]
    assert [torch.linalg.matrix_norm(weight, 2).item() for weight in weights] == pytest.approx([1] * 9, abs=0.1)


def test_latents_are_uniform_for_a_cgan_and_normal_for_a_cvae():
    with use_random_seed(0):
        uniform, normal = sample_latents(500, 16, adversarial=True), sample_latents(500, 16, adversarial=False)
    assert 0 <= uniform.min() < uniform.max() < 1
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((0, 1), abs=0.05)


@given(st.lists(st.integers(0, 2**48), min_size=2, max_size=100, unique=True))
def test_no_pattern_is_in_both_training_and_validation(pattern_ids):
    pattern = np.tile(pattern_ids, 3)
    training, validation = split_by_pattern(pattern)
    assert sorted([*training, *validation]) == list(range(len(pattern)))
    assert 0 < len(validation) <= len(training)
    assert not set(pattern[training]) & set(pattern[validation])


@pytest.mark.parametrize(
    "invalid_settings",
    [{"epochs": 0}, {"epochs": 1.5}, {"batch_size": 1}, {"beta": np.nan}, {"alpha": np.inf}, {"seed": -1}],
)
def test_invalid_setting_is_named_in_the_error(invalid_settings):
    with pytest.raises(InputError, match=next(iter(invalid_settings))):
        GenerativeTrainingSettings(**invalid_settings)


def test_format_1_checkpoint_restores_every_network_and_keeps_its_keys():
    """The expected outputs were computed by the release that wrote the checkpoint."""
    state = load_record(TrainingCheckpoint, FORMAT_1_CHECKPOINT).state
    settings, device = GenerativeTrainingSettings(latent=1), torch.device("cpu")
    trainer = GenerativeTrainer(HologramNetworkFactory(1), settings, device, adversarial=True, forward_loss=True)
    trainer.restore_state(state)
    trainer.eval()
    assert trainer.export_state().keys() == state.keys()
    x, y = torch.ones(1, 3, 1, 1), torch.linspace(0, 1, 121).reshape(1, 1, 11, 11)
    decoded = trainer.decoder(y, torch.full((1, 1), 0.5)).ravel().tolist()
    assert decoded == pytest.approx([9.465149e-4, -7.743642e-4, -7.582430e-5], rel=1e-3)
    assert trainer.discriminator(y, x).item() == pytest.approx(-6.055985e-3, rel=1e-3)
    assert trainer.forward_network(x).abs().sum().item() == pytest.approx(3.226582, rel=1e-3)


def test_cvae_encoder_has_the_format_1_keys():
    trainer, _, _ = create_trainer_and_batch(adversarial=False, forward_loss=False)
    keys = {key for key in trainer.export_state() if key.startswith("encoder.") and key.endswith(".weight")}
    assert keys == {f"encoder.{layer}.weight" for layer in ("1.0", "1.1", "2.0", "2.1", "3")}
