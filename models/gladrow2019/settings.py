"""Hyperparameters of the generative models."""

import math
from dataclasses import dataclass

from holo_lab.core.errors import InputError

_VALID_RANGES = {
    "epochs": (1, 10_000),
    "batch_size": (2, 10_000),
    "learning_rate": (1e-9, math.inf),
    "latent": (1, 1024),
    "discriminator_steps": (1, 100),
    "alpha": (0, math.inf),
    "beta": (0, math.inf),
    "seed": (0, 2**32 - 1),
}


@dataclass(frozen=True)
class GenerativeTrainingSettings:
    """Hyperparameters. The defaults are those of Table 2, with the β of section 3.1 and the α of section 3.2.

    The field names are public keyword arguments, and are stored with each model.
    """

    epochs: int = 20
    batch_size: int = 100
    learning_rate: float = 1e-4
    latent: int = 16
    """The length of a latent vector."""
    discriminator_steps: int = 5
    alpha: float = 1.0
    """The weight of the forward loss in Eq. 4."""
    beta: float = 1.0
    """The weight of the reconstruction loss in Eqs. 2 and 3."""
    seed: int = 42

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in _VALID_RANGES.items():
            value, is_integer = getattr(self, name), isinstance(getattr(GenerativeTrainingSettings, name), int)
            if not (
                isinstance(value, int if is_integer else int | float)
                and minimum <= value <= maximum
                and value < math.inf
            ):
                expected = (
                    f"an integer from {minimum} to {maximum}"
                    if is_integer
                    else f"a finite number of at least {minimum:g}"
                )
                raise InputError(f"The setting {name} must be {expected}, not {value}.")
