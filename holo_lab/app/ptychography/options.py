"""The names and defaults that front ends offer. Importing this module does not load numpy."""

from dataclasses import dataclass

from holo_lab.core.errors import InputError

METHODS = {
    "auto": "the default: needs no tuning, and calibrates the microscope",
    "ap": "alternating projections",
    "wirtinger": "Wirtinger flow",
    "ptychnet": "PtychNet; needs a trained ptychnet network",
    "cgan-fp": "cGAN-FP; needs a trained cgan-fp network",
    "dip": "deep image prior",
    "cdip": "conditional deep image prior, from random weights",
    "cdip-cgan": "conditional deep image prior, from cGAN-FP's weights",
}
DEFAULT_ITERATIONS = {"ap": 100, "wirtinger": 500, "dip": 1000, "cdip": 1000, "cdip-cgan": 1000}
NETWORK_KINDS = ("cgan-fp", "ptychnet")
PAPER_OVERLAPS_PERCENT = (0, 15, 40, 65)
DEFAULT_SCAN_STEPS, DEFAULT_SCAN_OVERLAP_PERCENT = 9, 65


def validate_range(name: str, value: float, minimum: float, maximum: float) -> None:
    """Raise an `InputError` that mentions `name` unless `minimum` ≤ `value` ≤ `maximum`."""
    if not minimum <= value <= maximum:
        raise InputError(f"The {name} cannot be {value}. Choose from {minimum:g} to {maximum:g}.")


@dataclass(frozen=True)
class NetworkTrainingSettings:
    """The settings of a training run. The field names are command-line flags and JSON keys."""

    steps: int = 6000
    """The number of training steps, with one simulated object each."""
    width: int = 16
    """The channel count of the first layer. The paper's networks have 64."""
    seed: int = 0

    def __post_init__(self) -> None:
        validate_range("number of steps", self.steps, 1, 10**7)
        validate_range("seed", self.seed, 0, 2**32 - 1)
        if self.width not in range(4, 129, 4):
            raise InputError(f"The width cannot be {self.width}. Choose a multiple of 4, up to 128.")
