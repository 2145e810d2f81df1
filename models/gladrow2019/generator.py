"""Inference with a trained decoder, as in Fig. 1b."""

from collections.abc import Mapping

import numpy as np
import torch

from holo_lab.models.gladrow2019.encoding import encode_image
from holo_lab.models.gladrow2019.networks import HologramNetworkFactory, decode_f
from holo_lab.models.gladrow2019.trainer import sample_latents
from holo_lab.models.gladrow2019.weight_keys import convert_to_module_key


class HologramGenerator:
    """A trained decoder that samples f-matrices for a target.

    Args:
        weights: The decoder's weights, by stored key.
        grid: The side of an f-matrix.
        latent_size: The length of a latent vector.
        adversarial: Whether the decoder is from a cGAN, which determines the latent distribution.
        full_scale: The camera's full scale, in counts.
    """

    def __init__(
        self, weights: Mapping[str, np.ndarray], grid: int, latent_size: int, adversarial: bool, full_scale: float
    ) -> None:
        self._grid, self.latent_size, self._adversarial, self._full_scale = grid, latent_size, adversarial, full_scale
        self._decoder = HologramNetworkFactory(grid).create_decoder(latent_size).eval()
        self._decoder.load_state_dict(
            {convert_to_module_key(key): torch.tensor(array) for key, array in weights.items()}
        )

    def __call__(self, target: np.ndarray, count: int, seed: int) -> np.ndarray:
        """Return (count, grid, grid) f-matrices for `target` (rows, columns) in counts, reproducibly for `seed`."""
        return self.decode_latents(target, self._sample_latents(count, seed))

    @torch.no_grad()
    def decode_latents(self, target: np.ndarray, latents: np.ndarray) -> np.ndarray:
        """Return the f-matrices (n, grid, grid) of `latents` (n, latent_size) for the image `target` in counts."""
        y = torch.from_numpy(encode_image(target[None], self._full_scale, self._grid))
        return decode_f(self._decoder(y, torch.tensor(latents, dtype=torch.float32)))

    def interpolate_latent(self, position: float) -> np.ndarray:
        """Return the vector (latent_size,) at `position` on a continuous path through the vectors of seeds 0, 1, 2...

        Every point of the path has the distribution that the decoder was trained on.
        """
        seed, fraction = divmod(position, 1)
        ends = torch.from_numpy(np.concatenate([self._sample_latents(1, int(seed) + step) for step in (0, 1)]))
        start, end = torch.special.ndtri(ends.clamp(1e-6, 1 - 1e-6)) if self._adversarial else ends
        normal = start * np.cos(fraction * np.pi / 2) + end * np.sin(fraction * np.pi / 2)
        return (torch.special.ndtr(normal) if self._adversarial else normal).numpy()

    def _sample_latents(self, count: int, seed: int) -> np.ndarray:
        generator = torch.Generator().manual_seed(int(seed))
        return sample_latents(count, self.latent_size, self._adversarial, generator).numpy()
