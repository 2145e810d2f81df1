"""The registry of hologram methods."""

from dataclasses import dataclass
from enum import Enum, auto

from holo_lab.core.errors import InputError


class MethodFamily(Enum):
    """What a method takes, and which part of the panel it modulates."""

    APERTURE = auto()
    """A target image in the ROI, to an f-matrix on the aperture."""
    BEAM_SHAPING = auto()
    """A target image in any window of the sensor, to a phase for every pixel."""
    SPOTS = auto()
    """A list of spots, to a phase for every pixel."""


IMAGE_FAMILIES = (MethodFamily.APERTURE, MethodFamily.BEAM_SHAPING)
AUTO_METHOD = "auto"
"""The default for target images. It is resolved to a method of the registry before a request is made."""
_GLADROW_SAMPLE_COUNT = 5


@dataclass(frozen=True)
class HologramMethod:
    """One entry of the registry.

    Attributes:
        name: The value of the `method` argument that selects it.
        family: The kind of input and output.
        description: One line for a user.
        supports_feedback: Whether the camera can correct its result.
        hologram_count: How many holograms it computes for a target. None if `solutions` sets the number.
        is_sampler: Whether it draws random f-matrices without the twin, as the methods of Gladrow 2019 do.
    """

    name: str
    family: MethodFamily
    description: str
    supports_feedback: bool = True
    hologram_count: int | None = 1
    is_sampler: bool = False


def _define_sampler(name: str, description: str) -> HologramMethod:
    return HologramMethod(
        name, MethodFamily.APERTURE, description, hologram_count=_GLADROW_SAMPLE_COUNT, is_sampler=True
    )


METHODS = {
    method.name: method
    for method in (
        HologramMethod("twin", MethodFamily.APERTURE, "optimisation through the twin", hologram_count=None),
        HologramMethod("fast", MethodFamily.APERTURE, "a short optimisation, for interactive use"),
        _define_sampler("cvae", "the conditional variational autoencoder of Gladrow 2019"),
        _define_sampler("cgan", "the conditional GAN of Gladrow 2019"),
        _define_sampler("cvae-forward", "the cVAE of Gladrow 2019, with a forward loss"),
        _define_sampler("expert", "the rule-based baseline of Gladrow 2019"),
        HologramMethod("free", MethodFamily.BEAM_SHAPING, "optimisation of every pixel through the twin"),
        HologramMethod("gs", MethodFamily.BEAM_SHAPING, "the Gerchberg-Saxton baseline", supports_feedback=False),
        HologramMethod("mraf", MethodFamily.BEAM_SHAPING, "the MRAF baseline", supports_feedback=False),
        HologramMethod("wgs", MethodFamily.SPOTS, "weighted Gerchberg-Saxton, for uniform spots"),
        HologramMethod("gratings", MethodFamily.SPOTS, "a superposition of gratings: immediate, but non-uniform"),
    )
}


def list_methods(*families: MethodFamily) -> list[str]:
    """Return the names of the methods in `families`, in the registry's order."""
    return [name for name, method in METHODS.items() if method.family in families]


def get_method(name: str, *families: MethodFamily, allow_auto: bool = False) -> HologramMethod:
    """Return the method called `name`. Raises `InputError` unless it is in one of `families`.

    `allow_auto` lists "auto" among the choices in that error.
    """
    if name not in (names := list_methods(*families)):
        raise InputError(f'There is no method "{name}". Choose from {", ".join([AUTO_METHOD] * allow_auto + names)}.')
    return METHODS[name]
