"""Reconstruction by a trained network or by a deep image prior, from amplitudes (frames, frame_px, frame_px)."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import nn

from holo_lab.models.numerics.torch_backend import select_torch_device
from holo_lab.models.ptychography.forward_model import MicroscopeModel, to_sample, to_spectrum
from holo_lab.models.ptychography.learned.networks import prepare_network_input, to_complex_sample
from holo_lab.models.ptychography.learned.training import build_network
from holo_lab.models.ptychography.solvers.loss import compute_amplitude_loss, sum_squares_per_frame

NetworkWeights = Mapping[str, np.ndarray]


def _load_network(kind: str, microscope: MicroscopeModel, width: int, weights: NetworkWeights | None) -> nn.Module:
    network = build_network(kind, microscope, width)
    if weights:
        network.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    return network


def _prepare_inputs(microscope: MicroscopeModel, measured: np.ndarray) -> torch.Tensor:
    return prepare_network_input(torch.from_numpy(measured**2)[None].to(select_torch_device()), microscope.object_px)


def iter_network_prediction(
    microscope: MicroscopeModel, measured: np.ndarray, kind: str, width: int, weights: NetworkWeights
) -> Iterator[np.ndarray]:
    """Yield one spectrum: the output of the trained network of `kind` and `width`, scaled to the frames' power."""
    with torch.no_grad():
        images = _load_network(kind, microscope, width, weights)(_prepare_inputs(microscope, measured)).relu()
    spectrum = to_spectrum(to_complex_sample(images[0].cpu().numpy()))
    predicted_power = sum_squares_per_frame(microscope.predict_amplitudes(spectrum)).sum()
    yield spectrum * float(np.sqrt(sum_squares_per_frame(measured).sum() / (predicted_power + 1e-20)))


def iter_deep_image_prior(
    microscope: MicroscopeModel,
    measured: np.ndarray,
    is_conditional: bool,
    width: int,
    weights: NetworkWeights | None = None,
) -> Iterator[np.ndarray]:
    """Yield the spectrum before each gradient step on a U-Net's weights (Boominathan 2018, Eq. 2).

    Args:
        microscope: The forward model.
        measured: The frames' amplitudes.
        is_conditional: Whether the network's input is the frames, instead of noise.
        width: The channel count of the first layer.
        weights: Initial weights from cGAN-FP, or None for random ones.
    """
    torch.manual_seed(0)
    network, inputs = _load_network("cgan-fp", microscope, width, weights), _prepare_inputs(microscope, measured)
    inputs = inputs if is_conditional else torch.rand_like(inputs)
    optimizer = torch.optim.Adam(network.parameters(), 2e-3, (0.9, 0.99), fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    # The sigmoid's range must include the largest amplitude that is consistent with the frames.
    centre = microscope.object_px // 2
    coverage = max(1.0, float(microscope.compute_coverage(microscope.gain)[centre, centre]))
    max_amplitude = 1.1 * float(np.sqrt((measured**2).sum(axis=0).max() / coverage))
    while True:
        # This sigmoid matches cGAN-FP's ReLU in value and slope at 0.5, so cGAN-FP's weights are a valid start.
        intensity, phase = torch.sigmoid(4 * network(inputs)[0] - 2)
        sample = torch.polar(max_amplitude * (intensity + 1e-6).sqrt(), 2 * np.pi * phase)
        spectrum = to_spectrum(sample.detach().cpu().numpy())
        yield spectrum
        _, gradients = compute_amplitude_loss(microscope, spectrum, measured)
        sample_gradient = to_sample(gradients.spectrum) / microscope.object_px**2
        optimizer.zero_grad()
        sample.backward(torch.from_numpy(sample_gradient).to(sample.device))
        optimizer.step()
        scheduler.step()
