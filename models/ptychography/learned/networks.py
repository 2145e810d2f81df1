"""The networks of Boominathan 2018. Each generator maps frames to (intensity, phase / 2π), both from 0 to 1."""

from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional

_WIDTH_MULTIPLIERS = (1, 2, 4, 8, 8, 8, 8, 8)


def prepare_network_input(intensities: torch.Tensor, object_px: int) -> torch.Tensor:
    """Scale each frame of `intensities` (batch, frames, size, size) to 0–1, and resize it to `object_px`."""
    low, high = intensities.amin((2, 3), keepdim=True), intensities.amax((2, 3), keepdim=True)
    scaled = ((intensities - low) / (high - low + 1e-20)).contiguous(memory_format=torch.channels_last)
    return functional.interpolate(scaled, (object_px, object_px), mode="bilinear")


def to_complex_sample(images: np.ndarray) -> np.ndarray:
    """Return the complex object whose intensity and phase / 2π are `images` (2, size, size)."""
    return (np.sqrt(images[0]) * np.exp(2j * np.pi * images[1])).astype(np.complex64)


def _create_normalized_block(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    # A deep image prior has a batch of one object, so the statistics are per object.
    return nn.Sequential(layer, nn.GroupNorm(min(4, layer.out_channels), layer.out_channels), nn.LeakyReLU(0.2))


class UNet(nn.Module):
    """The pix2pix generator, without its final activation. `width` is the first layer's channels; pix2pix has 64."""

    def __init__(self, frame_count: int, object_px: int, width: int) -> None:
        super().__init__()
        widths = [width * multiplier for multiplier in _WIDTH_MULTIPLIERS[: object_px.bit_length() - 2]]
        first = nn.Sequential(nn.Conv2d(frame_count, width, 4, 2, 1), nn.LeakyReLU(0.2))
        stages = list(pairwise(widths))
        self.down = nn.ModuleList(
            [first, *(_create_normalized_block(nn.Conv2d(fine, coarse, 4, 2, 1)) for fine, coarse in stages)]
        )
        self.up = nn.ModuleList(
            _create_normalized_block(nn.ConvTranspose2d(coarse * (2 if level else 1), fine, 4, 2, 1))
            for level, (fine, coarse) in enumerate(reversed(stages))
        )
        self.last = nn.ConvTranspose2d(2 * width, 2, 4, 2, 1)
        self.last.weight.data *= 0.1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Map (batch, frames, size, size) to (batch, 2, size, size)."""
        size = x.shape[-1]
        if padding := -size % 2 ** len(self.down):
            x = functional.pad(x, (0, padding, 0, padding), "reflect")
        skips = [x := layer(x) for layer in self.down]
        for layer, skip in zip(self.up, skips[-2::-1], strict=True):
            x = torch.cat([layer(x), skip], 1)
        return self.last(x)[..., :size, :size] + 0.5


class PatchDiscriminator(nn.Module):
    """The pix2pix discriminator, which classifies patches of an object conditioned on the frames."""

    def __init__(self, frame_count: int, width: int) -> None:
        super().__init__()
        # The first convolution is split, so that its costly part, over the frames, serves real and generated objects.
        self.condition_layer = nn.Conv2d(frame_count, width, 4, 2, 1)
        self.image_layer = nn.Conv2d(2, width, 4, 2, 1, bias=False)
        self.classifier = nn.Sequential(
            nn.LeakyReLU(0.2),
            _create_normalized_block(nn.Conv2d(width, 2 * width, 4, 2, 1)),
            _create_normalized_block(nn.Conv2d(2 * width, 4 * width, 4, 2, 1)),
            _create_normalized_block(nn.Conv2d(4 * width, 8 * width, 4, 1, 1)),
            nn.Conv2d(8 * width, 1, 4, 1, 1),
        )

    def forward(self, condition: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        """Return patch logits for `images` (batch, 2, size, size). `condition` is the output of `condition_layer`."""
        return self.classifier(condition + self.image_layer(images))


class PtychNet(nn.Module):
    """Two separate three-layer networks, for the intensity and for the phase. The original has `width` 64."""

    BORDER_PX = 8
    """The radius of the receptive field. Outputs within this distance of the edge are unreliable."""

    def __init__(self, frame_count: int, width: int) -> None:
        super().__init__()
        self.pair = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(frame_count, width, 9, padding=4),
                nn.ReLU(),
                nn.Conv2d(width, width // 2, 5, padding=2),
                nn.ReLU(),
                nn.Conv2d(width // 2, 1, 5, padding=2),
            )
            for _ in range(2)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Map (batch, frames, size, size) to (batch, 2, size, size)."""
        x = x - 0.2  # subtracting the approximate mean speeds up training
        return torch.cat([network(x) for network in self.pair], 1) + 0.5
