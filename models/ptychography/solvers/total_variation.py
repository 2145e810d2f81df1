"""The prior on the object: amplitude and phase are each piecewise smooth."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from holo_lab.models.numerics.transforms import ArrayOrTensor


def _compute_differences(image: ArrayOrTensor, xp: Any) -> ArrayOrTensor:
    """Return (2, size, size): the periodic forward differences along the rows and along the columns."""
    steps = xp.empty((2, *image.shape), dtype=xp.float32, device=image.device)
    xp.subtract(image[1:], image[:-1], out=steps[0, :-1])
    xp.subtract(image.ravel()[1:], image.ravel()[:-1], out=steps[1].ravel()[:-1])
    steps[0, -1], steps[1, :, -1] = image[0] - image[-1], image[:, 0] - image[:, -1]
    return steps


def _apply_difference_adjoint(steps: ArrayOrTensor, xp: Any) -> ArrayOrTensor:
    image = xp.roll(steps[1], 1, 1)
    image[1:] += steps[0, :-1]
    image[0] += steps[0, -1]
    image -= steps[0]
    image -= steps[1]
    return image


@dataclass(frozen=True, kw_only=True)
class TotalVariationPrior:
    """Smoothed total variation. Amplitude and phase are separate terms, so their edges are independent."""

    amplitude_weight: float
    phase_weight: float
    amplitude_smoothing: float
    phase_smoothing: float
    """Differences between pixels below the smoothing value are penalized quadratically."""
    wrap_phase: bool = True
    """Whether a phase step of 2π has no penalty. If False, no vortex can form."""
    reference_phase: ArrayOrTensor | None = None
    reference_amplitude: ArrayOrTensor | None = None
    """The references are subtracted before the penalty is computed."""
    unmeasured_weight: float = 0.0
    """The weight of the object's energy at frequencies that no frame measures. `refine_fit` applies it."""

    def __call__(
        self, amplitude: ArrayOrTensor, phase: ArrayOrTensor, xp: Any = np
    ) -> tuple[ArrayOrTensor, ArrayOrTensor, ArrayOrTensor]:
        """Return the mean penalty per pixel, and its gradients with respect to `amplitude` and `phase` (radians).

        The images and the references belong to the namespace `xp`, numpy or torch.
        """
        amplitude_steps, phase_steps = (
            _compute_differences(image if reference is None else image - reference, xp)
            for image, reference in ((amplitude, self.reference_amplitude), (phase, self.reference_phase))
        )
        if self.wrap_phase:
            turns = phase_steps * (0.5 / np.pi)
            phase_steps -= xp.multiply(xp.round(turns, out=turns), 2 * np.pi, out=turns)
        penalty, gradients = 0.0, []
        for steps, weight, smoothing in (
            (amplitude_steps, self.amplitude_weight, self.amplitude_smoothing),
            (phase_steps, self.phase_weight, self.phase_smoothing),
        ):
            norm = steps[0] * steps[0]
            norm += steps[1] * steps[1]
            norm += smoothing**2
            xp.sqrt(norm, out=norm)
            penalty += weight * (norm.sum(1).sum(dtype=xp.float64) / len(norm) ** 2 - smoothing)
            steps /= norm
            gradients.append(_apply_difference_adjoint(steps, xp))
            gradients[-1] *= weight / len(norm) ** 2
        return penalty, gradients[0], gradients[1]
