"""The bundled network, a prior for scans of low overlap.

Its input is the frames of a reference scan of 0% or 15% overlap, which are simulated from an object that fits the
measured frames of any scan.
It runs at the frames' resolution and predicts the phase gradient, which is local; an FFT integrates it.
`python -m benchmarks.ptychography_weights` trains it.
"""

from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import fft, nn
from torch.nn import functional

from holo_lab.models.ptychography.forward_model import MicroscopeModel, crop_or_pad_centred, to_sample, to_spectrum
from holo_lab.models.ptychography.solvers.boundary_models import PeriodicMicroscope
from holo_lab.models.ptychography.synthetic_objects import SPARSE_SCANS

ESTIMATOR_WEIGHTS_PATH = Path(__file__).with_name("estimator.safetensors")
_CHANNEL_COUNTS, _UPSAMPLING = (48, 80, 96, 96), 4
_FRAME_COUNTS = [scan.frame_count for scan in SPARSE_SCANS]


class _MatrixConvolution(nn.Module):
    """A convolution whose weight is stored as a matrix, as the Muon optimizer requires."""

    def __init__(self, in_channels: int, out_channels: int, kernel_px: int = 3, gain: float = 1.0) -> None:
        super().__init__()
        self.kernel_px, fan_in = kernel_px, kernel_px * kernel_px * in_channels
        self.weight = nn.Parameter(torch.randn(out_channels, fan_in) * gain / fan_in**0.5)
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kernel = self.weight.view(len(self.weight), self.kernel_px, self.kernel_px, -1).permute(0, 3, 1, 2)
        return functional.conv2d(x, kernel, self.bias, padding=self.kernel_px // 2)


class _ResidualBlock(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(_MatrixConvolution(width, width), nn.SiLU(), _MatrixConvolution(width, width, gain=0.3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class SparseScanEstimator(nn.Module):
    """A U-Net with one group of input channels for each of `SPARSE_SCANS`."""

    def __init__(self) -> None:
        super().__init__()
        width, stages = _CHANNEL_COUNTS[0], list(pairwise(_CHANNEL_COUNTS))
        self.first = nn.Sequential(_MatrixConvolution(sum(_FRAME_COUNTS) + 1, width), _ResidualBlock(width))
        self.down = nn.ModuleList(
            nn.Sequential(nn.PixelUnshuffle(2), _MatrixConvolution(4 * fine, coarse, 1), _ResidualBlock(coarse))
            for fine, coarse in stages
        )
        self.up = nn.ModuleList(
            nn.Sequential(_MatrixConvolution(coarse, 4 * fine, 1, 0.5), nn.PixelShuffle(2)) for fine, coarse in stages
        )
        self.merge = nn.ModuleList(_ResidualBlock(fine) for fine, _ in stages)
        self.last = _MatrixConvolution(width, 2 * _UPSAMPLING**2 + 2, gain=0.0)

    def forward(self, measured: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Map amplitudes (batch, frames in raster order, size, size) to the object's amplitude and phase / 2π."""
        size, total_amplitude = measured.shape[-1], measured.square().sum(1, keepdim=True).sqrt()
        scale = total_amplitude.square().mean((2, 3), keepdim=True).sqrt()
        first_channel = sum(_FRAME_COUNTS[: _FRAME_COUNTS.index(measured.shape[1])])
        # Each frame's fraction of the total depends on the phase, and not on the object's amplitude.
        fractions = 4 * measured / (total_amplitude + 0.02 * scale)
        padding = first_channel, sum(_FRAME_COUNTS) - first_channel - measured.shape[1]
        fractions = functional.pad(fractions, (0, 0, 0, 0, *padding))
        x = functional.pad(torch.cat([fractions, 3 * total_amplitude / scale - 3], 1), (0, -size % 8) * 2)
        skips = [x := self.first(x.contiguous(memory_format=torch.channels_last))]
        skips += [x := layer(x) for layer in self.down]
        for level in reversed(range(len(self.up))):
            x = self.merge[level](self.up[level](x) + skips[level])
        output = self.last(x)[..., :size, :size].float()
        amplitude, phase = functional.pixel_shuffle(0.05 * output[:, 2:], _UPSAMPLING).unbind(1)
        return (
            _upsample_from_spectrum(fft.fft2(total_amplitude[:, 0])) + scale[:, 0] * amplitude,
            _upsample_from_spectrum(_integrate_gradient(0.05 * output[:, :2])) + phase / 2,
        )


def _integrate_gradient(gradient: torch.Tensor) -> torch.Tensor:
    """Return the spectrum of the image whose row and column differences best fit `gradient` (batch, 2, size, size)."""
    difference = torch.exp(2j * np.pi * fft.fftfreq(gradient.shape[-1], device=gradient.device)) - 1
    transfer = torch.stack(torch.meshgrid(difference, difference, indexing="ij"))
    return (fft.fft2(gradient) * transfer.conj()).sum(1) / (transfer.abs().square().sum(0) + 1e-9)


def _upsample_from_spectrum(spectrum: torch.Tensor) -> torch.Tensor:
    size = spectrum.shape[-1]
    before = size * _UPSAMPLING // 2 - size // 2
    padded = functional.pad(fft.fftshift(spectrum, (-2, -1)), (before, size * (_UPSAMPLING - 1) - before) * 2)
    return fft.ifft2(fft.ifftshift(padded, (-2, -1))).real * _UPSAMPLING**2


@cache
def _load_network() -> SparseScanEstimator:
    network = SparseScanEstimator()
    network.load_state_dict(load_file(ESTIMATOR_WEIGHTS_PATH))
    return network


def estimate_from_spectrum(microscope: MicroscopeModel, spectrum: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the amplitude and the unwrapped phase in radians, each of the shape of `spectrum`.

    `spectrum` must fit the frames. The reference scan has the nearer overlap, and the pupil of `microscope`.
    """
    scan = min(SPARSE_SCANS, key=lambda scan: abs(scan.overlap - microscope.scan.overlap))
    reference = PeriodicMicroscope.create_ideal(scan, 2 * round(microscope.scan.pupil_radius * microscope.grid_px))
    images = estimate_object(reference.predict_amplitudes(crop_or_pad_centred(spectrum, reference.object_px)))
    amplitude, phase = (to_sample(crop_or_pad_centred(to_spectrum(image), len(spectrum))).real for image in images)
    return amplitude, phase


def estimate_object(measured: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the amplitude and the unwrapped phase in radians, averaged over the eight symmetries of the square.

    `measured` holds amplitudes (frames in raster order, size, size). The outputs are four times as wide.
    """
    network, mean = _load_network(), torch.zeros(())
    step_count, size = round(len(measured) ** 0.5), measured.shape[-1]
    grid = torch.from_numpy(measured).view(step_count, step_count, size, size)
    for is_transposed, *flips in np.ndindex(2, 2, 2):
        axes = [axis for axis, is_flipped in zip((-2, -1), flips, strict=True) if is_flipped]
        frames = _flip_about_origin(grid.flip([axis + 2 for axis in axes]), axes)
        frames = frames.permute(1, 0, 3, 2) if is_transposed else frames
        with torch.no_grad():
            estimate = torch.cat(network(frames.reshape(1, -1, size, size)))
        mean = mean + _flip_about_origin(estimate.mT if is_transposed else estimate, axes) / 8
    return mean[0].numpy(), 2 * np.float32(np.pi) * mean[1].numpy()


def _flip_about_origin(images: torch.Tensor, axes: list[int]) -> torch.Tensor:
    """The origin is the first pixel, at which a frame and its object coincide."""
    return images.flip(axes).roll([1] * len(axes), axes) if axes else images
