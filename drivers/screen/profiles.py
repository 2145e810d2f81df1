"""The encoding of gray levels as pixel colours, for each manufacturer's controller."""

import re
from dataclasses import dataclass

import numpy as np

from holo_lab.core.errors import InputError


@dataclass(frozen=True)
class ScreenProfile:
    """The video format of one SLM controller."""

    bits: str
    """One word for each bit of a level, highest first: the colour channels that carry it, and at which bit."""
    active_widths: tuple[tuple[int, int], ...] = ()
    """(signal, panel) widths of models whose panel is narrower than its video signal."""


_GRAY_BITS = "RGB7 RGB6 RGB5 RGB4 RGB3 RGB2 RGB1 RGB0"
SCREEN_PROFILES = {
    "grey": ScreenProfile(_GRAY_BITS),
    "hamamatsu": ScreenProfile(_GRAY_BITS, active_widths=((800, 792), (1280, 1272))),
    "holoeye": ScreenProfile("G7 G6 G5 G4 G3 G2 G1 G0"),
    "meadowlark": ScreenProfile(_GRAY_BITS),
    "meadowlark-10bit": ScreenProfile("R7 R6 R5 R4 R3 R2 R1 R0 B1 B0"),
}


def create_gray_palette(bit_depth: int) -> np.ndarray:
    """Return a palette of 2**`bit_depth` colours that carries each level's top 8 bits in every channel."""
    return create_palette(_GRAY_BITS)[np.arange(2**bit_depth) * 256 >> bit_depth]


def create_palette(bits: str) -> np.ndarray:
    """Return the uint32 colour 0xFFRRGGBB of each level, for an encoding in the syntax of `ScreenProfile.bits`."""
    words = bits.upper().split()
    channel_bits = [(channel, word[-1]) for word in words for channel in word[:-1]]
    if not (
        1 <= len(words) <= 16
        and all(re.fullmatch("[RGB]+[0-7]", word) for word in words)
        and len(set(channel_bits)) == len(channel_bits)
    ):
        raise InputError(
            f'bench.toml: bits = "{bits}" cannot be used. Give up to 16 words, one for each bit of a level from the '
            f'highest down, with no colour bit twice, such as "{SCREEN_PROFILES["meadowlark-10bit"].bits}".'
        )
    levels = np.arange(2 ** len(words), dtype=np.uint32)
    colours = np.full_like(levels, 0xFF000000)
    for bit, word in enumerate(reversed(words)):
        for channel in word[:-1]:
            colours |= (levels >> bit & 1) << (8 * "BGR".index(channel) + int(word[-1]))
    return colours
