"""Section 3.2: inverting y = x² + noise, which has two solutions for each y, with the hologram training loop."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from holo_lab.core.jobs import Job
from holo_lab.models.gladrow2019.settings import GenerativeTrainingSettings
from holo_lab.models.gladrow2019.trainer import ConditionalNetwork, GenerativeTrainer, sample_latents
from holo_lab.models.gladrow2019.training_loop import TrainingExamples, split_by_pattern, train_epochs, use_random_seed

NOISY_SQUARE_SETTINGS = GenerativeTrainingSettings(epochs=20, learning_rate=1e-3, latent=1)
DEFAULT_NOISE_STD, NOISE_LEVELS = 0.05, (0.0, 0.05, 0.1, 0.2, 0.3)
_ADVERSARIAL_ALPHA, _ADVERSARIAL_BETA = 0.1, 0.01
"""Both must be small in a cGAN: one branch minimizes the forward loss, and the branches' mean the reconstruction."""
_EXAMPLE_COUNT, _TARGET_COUNT, _HIDDEN_SIZE = 10_000, 2000, 64


@dataclass(frozen=True)
class SquareInversionResult:
    """One model's solutions `x` (n,) for targets `y` (n,) in [0, 1] and latents `z` (n,). `noise` is the training σ."""

    adversarial: bool
    forward_loss: bool
    noise: float
    y: np.ndarray
    z: np.ndarray
    x: np.ndarray

    @property
    def name(self) -> str:
        """The model's display name."""
        return ("cGAN" if self.adversarial else "cVAE") + (" + forward loss" if self.forward_loss else "")

    @property
    def error(self) -> float:
        """E_y: the mean of (y − x²)²."""
        return float(np.mean((self.y - self.x**2) ** 2))

    @property
    def positive_fraction(self) -> float:
        """The fraction of solutions on the positive branch: 0.5 if both branches are recovered."""
        return float(np.mean(self.x > 0))


class _MultilayerPerceptron(nn.Module):
    def __init__(self, input_size: int, output_size: int, gain: float = 1.0) -> None:
        super().__init__()
        self._gain = gain
        self.layers = nn.Sequential(
            nn.Linear(input_size, _HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(_HIDDEN_SIZE, output_size),
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._gain * self.layers(torch.cat(inputs, 1))


class _SquareNetworkFactory:
    """Spectral normalization limits slopes to 1, so the networks that use it have an output gain."""

    error_scales = 0.35, 0.35

    def create_encoder(self, latent_size: int) -> nn.Module:
        return _MultilayerPerceptron(1, 2 * latent_size)

    def create_decoder(self, latent_size: int) -> ConditionalNetwork:
        return ConditionalNetwork(nn.Identity(), _MultilayerPerceptron(1 + latent_size, 1))

    def create_discriminator(self) -> ConditionalNetwork:
        return ConditionalNetwork(nn.Identity(), _MultilayerPerceptron(2, 1, gain=10))

    def create_forward_network(self) -> nn.Module:
        return _MultilayerPerceptron(1, 1, gain=3)


def invert_square(
    noise: float,
    adversarial: bool,
    forward_loss: bool,
    settings: GenerativeTrainingSettings = NOISY_SQUARE_SETTINGS,
    job: Job | None = None,
) -> SquareInversionResult:
    """Train a model on x in [−1, 1] and y = x² + Gaussian noise, and return its solutions.

    Args:
        noise: The standard deviation of the noise.
        adversarial: True for a cGAN, False for a cVAE.
        forward_loss: Whether to add the forward loss.
        settings: The hyperparameters. A cGAN overrides `alpha` and `beta`.
        job: Receives progress, and can cancel.
    """
    rng = np.random.default_rng(settings.seed)
    x = rng.uniform(-1, 1, (_EXAMPLE_COUNT, 1))
    training_indices, validation_indices = split_by_pattern(np.arange(_EXAMPLE_COUNT))
    examples = TrainingExamples(
        x=x,
        y=x**2 + rng.normal(0, noise, x.shape),
        training_indices=training_indices,
        validation_indices=validation_indices,
    )
    if adversarial:
        settings = replace(settings, alpha=_ADVERSARIAL_ALPHA, beta=_ADVERSARIAL_BETA)
    with use_random_seed(settings.seed):
        trainer = GenerativeTrainer(
            _SquareNetworkFactory(), settings, torch.device("cpu"), adversarial=adversarial, forward_loss=forward_loss
        )
        y, z = torch.linspace(0, 1, _TARGET_COUNT)[:, None], sample_latents(_TARGET_COUNT, settings.latent, adversarial)
    stage = f"training a {'cGAN' if adversarial else 'cVAE'} at noise {noise:g}"
    for _ in train_epochs(
        trainer, examples, lambda sampled_x, true_x: (sampled_x**2 - true_x**2) ** 2, job or Job(), stage
    ):
        pass
    with torch.no_grad():
        sampled_x = trainer.decoder(y, z)
    return SquareInversionResult(
        adversarial=adversarial,
        forward_loss=forward_loss,
        noise=noise,
        y=y[:, 0].numpy(),
        z=z[:, 0].numpy(),
        x=sampled_x[:, 0].numpy(),
    )


def reproduce_figure_3(
    settings: GenerativeTrainingSettings = NOISY_SQUARE_SETTINGS, job: Job | None = None
) -> list[SquareInversionResult]:
    """Train both cGANs at `DEFAULT_NOISE_STD` and both cVAEs at each of `NOISE_LEVELS`, and return the results."""
    return [
        invert_square(noise, adversarial, forward_loss, settings, job)
        for adversarial in (False, True)
        for forward_loss in (False, True)
        for noise in ([DEFAULT_NOISE_STD] if adversarial else NOISE_LEVELS)
    ]
