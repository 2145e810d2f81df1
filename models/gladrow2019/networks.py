"""The four networks of Figs. 15 to 18, for any grid. x is an encoded f-matrix and y an encoded image."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from holo_lab.models.gladrow2019.encoding import get_image_side_px
from holo_lab.models.gladrow2019.trainer import ConditionalNetwork

_HIDDEN_SIZE, _CHANNEL_COUNT, _DROPOUT_RATE = 512, 32, 0.1
_PAPER_ROI_PX = 100


def _add_norm_and_relu(layer: nn.Conv2d | nn.Linear, gain: float = 1.0) -> nn.Sequential:
    norm = nn.BatchNorm2d(layer.out_channels) if isinstance(layer, nn.Conv2d) else nn.BatchNorm1d(layer.out_features)
    nn.init.constant_(norm.weight, gain)
    return nn.Sequential(layer, norm, nn.ReLU(inplace=True))


def _create_padded_conv(channels_in: int, channels_out: int) -> nn.Conv2d:
    return nn.Conv2d(channels_in, channels_out, 3, padding=1)


def decode_f_components(x: Tensor) -> Tensor:
    """Decode `x` (n, 3, grid, grid) to the real and imaginary parts of f, (n, 2, grid, grid)."""
    amplitude, direction = x[:, :1].relu(), x[:, 1:]
    return amplitude * direction * (direction.square().sum(1, keepdim=True) + 1e-4).rsqrt()


def decode_f(x: Tensor) -> np.ndarray:
    """Decode `x` (n, 3, grid, grid) to complex f-matrices (n, grid, grid)."""
    return torch.complex(*decode_f_components(x).unbind(1)).numpy()


class _DecoderHead(nn.Module):
    """The part of the decoder that follows the image's convolutions."""

    def __init__(self, grid: int, latent_size: int) -> None:
        super().__init__()
        self.dense = nn.Sequential(
            _add_norm_and_relu(nn.Linear(8 * grid**2 + latent_size, _HIDDEN_SIZE)),
            nn.Dropout(_DROPOUT_RATE),
            _add_norm_and_relu(nn.Linear(_HIDDEN_SIZE, 8 * grid**2)),
            nn.Unflatten(1, (grid, grid, 8)),
        )
        # Most of f is zero. Starting near zero saves thousands of steps at the paper's learning rate.
        self.local = nn.Sequential(
            _add_norm_and_relu(_create_padded_conv(16, _CHANNEL_COUNT), gain=0.15),
            _create_padded_conv(_CHANNEL_COUNT, 3),
        )

    def forward(self, features: Tensor, z: Tensor) -> Tensor:
        mixed = self.dense(torch.cat([features.permute(0, 2, 3, 1).flatten(1), z.to(features.dtype)], 1))
        return self.local(torch.cat([mixed.permute(0, 3, 1, 2), features], 1))


class _DiscriminatorHead(nn.Module):
    """The part of the discriminator that follows the image's convolutions."""

    def __init__(self, grid: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            _create_padded_conv(16, 16),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Flatten(),
            nn.Linear(16 * grid**2, 64),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Linear(64, 1),
        )

    def forward(self, features: Tensor, x: Tensor) -> Tensor:
        return self.layers(torch.cat([features, x.to(features.dtype)], 1))


class _ForwardNetwork(nn.Module):
    """A dense branch for long-range effects, followed by convolutions.

    The first convolution's output is squared, which learns interference in far fewer steps than a ReLU.
    """

    def __init__(self, grid: int) -> None:
        super().__init__()
        self.global_branch = nn.Sequential(
            nn.Flatten(),
            nn.Linear(2 * grid**2, _HIDDEN_SIZE, bias=False),
            nn.BatchNorm1d(_HIDDEN_SIZE),
            nn.Tanh(),
            nn.Linear(_HIDDEN_SIZE, 2 * grid**2, bias=False),
            nn.Unflatten(1, (2, grid, grid)),
        )
        self.local_branch = nn.Conv2d(4, _CHANNEL_COUNT, 5, padding=3)
        self.upsampler = nn.Sequential(
            nn.BatchNorm2d(_CHANNEL_COUNT),
            _add_norm_and_relu(_create_padded_conv(_CHANNEL_COUNT, _CHANNEL_COUNT)),
            nn.Conv2d(_CHANNEL_COUNT, 9, 3, padding=2),
            nn.PixelShuffle(3),
        )
        self.gain = nn.Parameter(torch.tensor([0.1]))

    def forward(self, x: Tensor) -> Tensor:
        f = decode_f_components(x)
        f = f * (f.square().sum((1, 2, 3), keepdim=True) + 1e-6).rsqrt()
        power = self.local_branch(torch.cat([f, 0.1 * self.global_branch(f)], 1)).square()
        return self.gain * self.upsampler(power / (power.mean((1, 2, 3), keepdim=True) + 1e-8))[..., 2:-2, 2:-2]


@dataclass(frozen=True)
class HologramNetworkFactory:
    """Creates the paper's networks for f-matrices of `grid` by `grid` elements."""

    grid: int

    @property
    def error_scales(self) -> tuple[float, float]:
        """0.1 of the largest element of f, and 0.1 of full scale as summed over the paper's 100×100 pixels.

        With scales of 1 and β = 1, the cVAE ignores its latent vector and all its samples are equal.
        """
        return 0.1, 0.1 * get_image_side_px(self.grid) / _PAPER_ROI_PX

    def create_encoder(self, latent_size: int) -> nn.Module:
        """Return the cVAE's encoder, from x to the mean and log variance, (n, 2 · latent_size)."""
        return nn.Sequential(
            nn.Flatten(),
            _add_norm_and_relu(nn.Linear(3 * self.grid**2, 256)),
            _add_norm_and_relu(nn.Linear(256, 256)),
            nn.Linear(256, 2 * latent_size),
        )

    def create_decoder(self, latent_size: int) -> ConditionalNetwork:
        """Return the decoder, from y and z (n, latent_size) to x."""
        condition_encoder = nn.Sequential(
            _add_norm_and_relu(nn.Conv2d(1, _CHANNEL_COUNT, 5, stride=3)),
            _add_norm_and_relu(nn.Conv2d(_CHANNEL_COUNT, _CHANNEL_COUNT, 3)),
            _add_norm_and_relu(_create_padded_conv(_CHANNEL_COUNT, 8)),
        )
        return ConditionalNetwork(condition_encoder, _DecoderHead(self.grid, latent_size))

    def create_discriminator(self) -> ConditionalNetwork:
        """Return the cGAN's discriminator, from y and x to logits (n, 1)."""
        return ConditionalNetwork(
            nn.Sequential(nn.Conv2d(1, 13, 11, stride=3), nn.LeakyReLU(0.2)), _DiscriminatorHead(self.grid)
        )

    def create_forward_network(self) -> nn.Module:
        """Return the forward network, from x to y."""
        return _ForwardNetwork(self.grid)
