"""One training step of each model of section 3.1, for any inverse problem y → x."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.nn.utils.parametrizations import spectral_norm

from holo_lab.models.gladrow2019.settings import GenerativeTrainingSettings
from holo_lab.models.gladrow2019.weight_keys import convert_to_module_key, convert_to_stored_key


class ConditionalNetwork(nn.Module):
    """A network of a condition y and a second input. The features of y are computed once for several inputs."""

    def __init__(self, condition_encoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.condition_encoder, self.head = condition_encoder, head

    def forward(self, y: Tensor, inputs: Tensor) -> Tensor:
        """Evaluate the batch `y` (n, ...) with `inputs` (k · n, ...), which is k batches concatenated."""
        features = self.condition_encoder(y)
        return self.head(features if len(inputs) == len(y) else torch.cat([features] * (len(inputs) // len(y))), inputs)


class NetworkFactory(Protocol):
    """The architectures for one inverse problem. The trainer initializes them and adds spectral normalization."""

    @property
    def error_scales(self) -> tuple[float, float]:
        """The errors in x and in y that contribute 1 to a loss."""

    def create_encoder(self, latent_size: int) -> nn.Module:
        """Return the cVAE's encoder, from x to the mean and log variance, (n, 2 · latent_size)."""

    def create_decoder(self, latent_size: int) -> ConditionalNetwork:
        """Return the decoder, from y and z (n, latent_size) to x."""

    def create_discriminator(self) -> ConditionalNetwork:
        """Return the cGAN's discriminator, from y and x to logits (n, 1)."""

    def create_forward_network(self) -> nn.Module:
        """Return the forward network, from x to y."""


def sample_latents(count: int, latent_size: int, adversarial: bool, generator: torch.Generator | None = None) -> Tensor:
    """Return (count, latent_size) samples: uniform on (0, 1) if `adversarial`, otherwise standard normal."""
    return (torch.rand if adversarial else torch.randn)(count, latent_size, generator=generator)


class GenerativeTrainer(nn.Module):
    """The networks and optimizers of a cVAE or a cGAN.

    Random numbers are generated on the CPU, so that a seed gives the same sequence on a GPU.

    Args:
        networks: Creates the networks.
        settings: The hyperparameters.
        device: The device to train on.
        adversarial: True for a cGAN, False for a cVAE.
        forward_loss: Whether to train a forward network and add its loss (Eq. 4).
    """

    def __init__(
        self,
        networks: NetworkFactory,
        settings: GenerativeTrainingSettings,
        device: torch.device,
        *,
        adversarial: bool,
        forward_loss: bool,
    ) -> None:
        super().__init__()
        self.settings, self.device, self.adversarial = settings, device, adversarial
        self._x_scale, self._y_scale = networks.error_scales
        capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}  # absent in 2.6
        self._use_bfloat16 = device.type == "cpu" and bool(capabilities.get("avx512_bf16"))
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        self.decoder = networks.create_decoder(settings.latent)
        self._initialize_network(self.decoder)
        if adversarial:
            self.discriminator = networks.create_discriminator()
            self._initialize_network(self.discriminator, spectral=True)
            self.optimizers["discriminator"] = self._create_adam(self.discriminator, betas=(0.5, 0.9))
            self.optimizers["decoder"] = self._create_adam(self.decoder, betas=(0.5, 0.9))
        else:
            self.encoder = networks.create_encoder(settings.latent)
            self._initialize_network(self.encoder)
            combined = [*self.encoder.parameters(), *self.decoder.parameters()]
            self.optimizers["decoder"] = torch.optim.RMSprop(combined, settings.learning_rate)
        self.forward_network = networks.create_forward_network() if forward_loss else None
        if self.forward_network is not None:
            self._initialize_network(self.forward_network, spectral=True)
            self.optimizers["forward"] = self._create_adam(self.forward_network)

    def train_batch(self, x: Tensor, y: Tensor) -> dict[str, float]:
        """Update each network on (`x`, `y`), the discriminator `discriminator_steps` times, and return the losses."""
        losses = self.train_forward_network(x, y) if self.forward_network is not None else {}
        loss, terms = self._compute_decoder_loss(x, y, train_discriminator=True)
        self._step_optimizer("decoder", loss)
        return losses | {name: term.item() for name, term in {"loss": loss, **terms}.items()}

    def train_forward_network(self, x: Tensor, y: Tensor) -> dict[str, float]:
        """Update only the forward network on the measured pairs (`x`, `y`), and return its loss by name."""
        loss = self._compute_forward_loss(x, y)
        self._step_optimizer("forward", loss)
        return {"forward_network": loss.item()}

    @torch.no_grad()
    def compute_loss(self, x: Tensor, y: Tensor) -> float:
        """Return the decoder's loss on the batch (`x`, `y`), without updating any network."""
        return self._compute_decoder_loss(x, y, train_discriminator=False)[0].item()

    def sample_outputs(self, y: Tensor, count: int = 1) -> Tensor:
        """Return (count · n, ...) samples of x for `y` (n, ...), as `count` concatenated batches."""
        z = sample_latents(count * len(y), self.settings.latent, self.adversarial)
        return self._run_network(self.decoder, y, z.to(self.device))

    def export_state(self) -> dict[str, np.ndarray]:
        """Return a copy of all weights by stored key, and of the optimizer state by `optimizer/index/key`."""
        optimizer_state = {
            f"{name}/{index}/{key}": value
            for name, optimizer in self.optimizers.items()
            for index, parameter_state in optimizer.state_dict()["state"].items()
            for key, value in parameter_state.items()
        }
        weights = {convert_to_stored_key(key): value for key, value in self.state_dict().items()}
        return {key: value.cpu().numpy().copy() for key, value in (weights | optimizer_state).items()}

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Load the weights and optimizer state from `state`, a result of `export_state`."""
        self.load_state_dict(
            {convert_to_module_key(key): torch.tensor(array) for key, array in state.items() if "/" not in key}
        )
        optimizer_states = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        for path in (key for key in state if "/" in key):
            name, index, key = path.split("/")
            value, weight = torch.tensor(state[path]), self.optimizers[name].param_groups[0]["params"][int(index)]
            # A fused optimizer ignores strides, so its state needs the same memory format as the weight.
            value = value.reshape(()) if key == "step" else torch.empty_like(weight).copy_(value)
            optimizer_states[name]["state"].setdefault(int(index), {})[key] = value
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(optimizer_states[name])

    def _compute_decoder_loss(
        self, x: Tensor, y: Tensor, train_discriminator: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Eq. 2 or 3, plus the first term of Eq. 4."""
        terms = {}
        if self.adversarial:
            x_hat = self.sample_outputs(y)
            if train_discriminator:
                terms["discriminator"] = self._train_discriminator(x, x_hat.detach(), y)
            with _freeze_network(self.discriminator):
                loss = terms["adversarial"] = softplus(-self._run_network(self.discriminator, y, x_hat)).mean()
        else:
            mean, log_variance = self._run_network(self.encoder, x).chunk(2, dim=1)
            z = sample_latents(len(x), self.settings.latent, adversarial=False).to(self.device)
            x_hat = self._run_network(self.decoder, y, mean + z * (log_variance / 2).exp())
            loss = terms["kl"] = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / (2 * len(x))
        terms["reconstruction"] = (x_hat - x).square().sum() / (len(x) * self._x_scale**2)
        loss = loss + self.settings.beta * terms["reconstruction"]
        if self.forward_network is not None:
            with _freeze_network(self.forward_network):
                terms["forward"] = self._compute_forward_loss(x_hat, y)
            loss = loss + self.settings.alpha * terms["forward"]
        return loss, terms

    def _train_discriminator(self, real: Tensor, fake: Tensor, y: Tensor) -> Tensor:
        combined = torch.cat([real, fake])
        for _ in range(self.settings.discriminator_steps):
            real_logits, fake_logits = self._run_network(self.discriminator, y, combined).chunk(2)
            loss = (softplus(-real_logits) + softplus(fake_logits)).mean()
            self._step_optimizer("discriminator", loss)
        return loss

    def _compute_forward_loss(self, x: Tensor, y: Tensor) -> Tensor:
        assert self.forward_network is not None
        return (self._run_network(self.forward_network, x) - y).square().sum() / (len(y) * self._y_scale**2)

    def _run_network(self, network: nn.Module, *inputs: Tensor) -> Tensor:
        """Run `network` in bfloat16 if the CPU supports it. Weights and losses stay in float32."""
        with torch.autocast("cpu", torch.bfloat16, enabled=self._use_bfloat16):
            return network(*inputs).float()

    def _step_optimizer(self, name: str, loss: Tensor) -> None:
        self.optimizers[name].zero_grad()
        loss.backward()
        self.optimizers[name].step()

    def _initialize_network(self, network: nn.Module, spectral: bool = False) -> None:
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        for layer in layers:
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        for layer in layers if spectral else []:
            spectral_norm(layer)
        network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _create_adam(self, network: nn.Module, betas: tuple[float, float] = (0.9, 0.999)) -> torch.optim.Adam:
        return torch.optim.Adam(network.parameters(), self.settings.learning_rate, betas, fused=True)


@contextmanager
def _freeze_network(network: nn.Module) -> Iterator[None]:
    """Propagate gradients through `network` without updating its weights or batch statistics."""
    was_training = network.training
    network.eval().requires_grad_(False)
    try:
        yield
    finally:
        network.train(was_training).requires_grad_(True)
