"""Supervised training of cGAN-FP and PtychNet, on frames that the forward model simulates on demand."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from holo_lab.core.jobs import Job
from holo_lab.models.numerics.torch_backend import select_torch_device
from holo_lab.models.ptychography.forward_model import MicroscopeModel, to_spectrum
from holo_lab.models.ptychography.learned.networks import (
    PatchDiscriminator,
    PtychNet,
    UNet,
    prepare_network_input,
    to_complex_sample,
)
from holo_lab.models.ptychography.synthetic_objects import generate_training_object

_L2_WEIGHT = 1000.0
"""Relative to the adversarial loss. The paper gives none; pix2pix weights L1, ten times larger than L2 here, by 100."""
_PATCH_PX, _PATCH_COUNT = 48, 4
TrainingBatch = tuple[torch.Tensor, torch.Tensor]
"""A network's input, and the true intensity and phase."""
ModuleT = TypeVar("ModuleT", bound=nn.Module)


def build_network(kind: str, microscope: MicroscopeModel, width: int) -> nn.Module:
    """Return an untrained "ptychnet" or "cgan-fp" for `microscope`, with `width` channels in its first layer."""
    frame_count = microscope.scan.frame_count
    network = PtychNet(frame_count, width) if kind == "ptychnet" else UNet(frame_count, microscope.object_px, width)
    return _move_to_device(network)


def _move_to_device(network: ModuleT) -> ModuleT:
    return network.to(select_torch_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]


def train_network(
    kind: str,
    microscope: MicroscopeModel,
    photographs: Sequence[np.ndarray],
    step_count: int,
    width: int,
    seed: int,
    job: Job,
) -> dict[str, np.ndarray]:
    """Train the network of `build_network` and return its state dictionary.

    Each of the `step_count` steps uses one object, generated from the greyscale `photographs`.
    """
    torch.manual_seed(seed)
    rng, network = np.random.default_rng(seed), build_network(kind, microscope, width)
    optimizer = torch.optim.Adam(network.parameters(), 5e-4 if kind == "ptychnet" else 1e-3, (0.8, 0.99), fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / 30, 2 - 2 * step / step_count)
    )
    batches = _iter_training_batches(microscope, photographs, rng)
    if kind == "ptychnet":
        losses = _iter_patch_losses(network, batches, rng)
    else:
        discriminator = _move_to_device(PatchDiscriminator(microscope.scan.frame_count, width))
        losses = _iter_adversarial_losses(network, discriminator, batches)
    for step, (loss, l2) in zip(range(step_count), losses, strict=False):
        optimizer.zero_grad()
        loss.backward(inputs=list(network.parameters()))
        nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        job.report_progress(f"training {kind}", step + 1, step_count, l2=l2)
    return {name: values.cpu().contiguous().numpy() for name, values in network.state_dict().items()}


def _iter_training_batches(
    microscope: MicroscopeModel, photographs: Sequence[np.ndarray], rng: np.random.Generator
) -> Iterator[TrainingBatch]:
    device = select_torch_device()
    while True:
        truth = generate_training_object(photographs, microscope.object_px, rng)
        frames = torch.from_numpy(microscope.predict_amplitudes(to_spectrum(to_complex_sample(truth))) ** 2)
        inputs = prepare_network_input(frames[None].to(device), microscope.object_px)
        yield inputs, torch.from_numpy(truth)[None].to(device)


def _iter_patch_losses(
    network: nn.Module, batches: Iterator[TrainingBatch], rng: np.random.Generator
) -> Iterator[tuple[torch.Tensor, float]]:
    inner = slice(PtychNet.BORDER_PX, -PtychNet.BORDER_PX)
    for batch in batches:
        corners = rng.integers(max(1, batch[0].shape[-1] - _PATCH_PX + 1), size=(_PATCH_COUNT, 2))
        inputs, truth = (
            torch.cat([images[..., y : y + _PATCH_PX, x : x + _PATCH_PX] for y, x in corners]) for images in batch
        )
        loss = functional.mse_loss(network(inputs)[..., inner, inner], truth[..., inner, inner])
        yield loss, loss.item()


def _iter_adversarial_losses(
    generator: nn.Module, discriminator: PatchDiscriminator, batches: Iterator[TrainingBatch]
) -> Iterator[tuple[torch.Tensor, float]]:
    """Yield the generator's loss and its L2 term, after one discriminator step on the same batch."""
    optimizer = torch.optim.Adam(discriminator.parameters(), 2e-4, (0.5, 0.999), fused=True)
    for inputs, truth in batches:
        generated, condition = generator(inputs).relu(), discriminator.condition_layer(inputs)
        real_logits, fake_logits = discriminator(condition, torch.cat([truth, generated.detach()]))
        optimizer.zero_grad()
        (functional.softplus(-real_logits).mean() + functional.softplus(fake_logits).mean()).backward()
        optimizer.step()
        adversarial_loss = functional.softplus(-discriminator(condition.detach(), generated)).mean()
        l2 = functional.mse_loss(generated, truth)
        yield l2 + adversarial_loss / _L2_WEIGHT, l2.item()
