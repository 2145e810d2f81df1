"""The manufacturer's flatness file and 2π level, applied between `Bench` and any SLM driver.

Calibration therefore sees a flat SLM whose full level range is one wave, and measures the residual error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from holo_lab.core.errors import InputError
from holo_lab.core.idle_pattern import get_level_dtype
from holo_lab.core.settings import SlmSettings
from holo_lab.drivers.bounding_box import find_changed_box
from holo_lab.drivers.flatness_file import FlatnessReading, match_panel_width, read_level_map
from holo_lab.drivers.protocols import Slm


@dataclass(frozen=True)
class FlatnessCorrection:
    """A per-pixel offset and a lookup table that convert ideal levels to the driver's gray levels."""

    flatness: np.ndarray
    """The offset, of shape (rows, columns), in ideal levels: the full range is one wave."""
    level_table: np.ndarray
    """The gray level for each ideal level."""
    assumes_full_range: bool = False
    """Whether `flatness` wraps at the top level only because neither the settings nor the file give another."""

    def correct_levels(self, levels: np.ndarray) -> np.ndarray:
        """Return the gray levels for ideal `levels` of the same shape as `flatness`."""
        return self.level_table[(levels + self.flatness) & (len(self.level_table) - 1)]

    def invert_levels(self, gray_levels: np.ndarray) -> np.ndarray:
        """Invert `correct_levels`, to within one gray level."""
        size = len(self.level_table)
        known_levels, first_indices, counts = np.unique(self.level_table, return_index=True, return_counts=True)
        table = np.rint(np.interp(np.arange(size), known_levels, first_indices + (counts - 1) / 2)).astype(int)
        return ((table[gray_levels] - self.flatness) & (size - 1)).astype(gray_levels.dtype)


def load_correction(
    settings: SlmSettings,
    shape: tuple[int, int],
    bits: int,
    directory: Path,
    reading: FlatnessReading = FlatnessReading.DETECTED_WRAP,
) -> FlatnessCorrection | None:
    """Return the correction that `settings` specifies, or None if it specifies none.

    Args:
        settings: The [slm] section.
        shape: The SLM's (rows, columns).
        bits: The SLM's bit depth.
        directory: The base of a relative `flatness_file`.
        reading: Which level of `flatness_file` is one wave.
    """
    if settings.flatness_file is None and settings.two_pi_level is None:
        return None
    max_level, dtype = 2**bits - 1, get_level_dtype(bits)
    two_pi_level = settings.two_pi_level or max_level
    if two_pi_level > max_level:
        raise InputError(
            f"bench.toml: two_pi_level is {two_pi_level}, but this panel's levels end at {max_level}. Lower it."
        )
    flatness = np.zeros(shape, dtype)
    gray_levels = np.arange(max_level + 1) * two_pi_level / max_level
    if settings.flatness_file is not None:
        path = directory / Path(settings.flatness_file).expanduser()
        level_map = read_level_map(path)
        file_levels, level_count = match_panel_width(level_map.levels, shape), level_map.level_count
        if file_levels.shape != shape:
            raise InputError(
                f"{path} is {file_levels.shape[1]}x{file_levels.shape[0]}, but the panel is {shape[1]}x{shape[0]}. "
                "Name this unit's own flatness file, or check the screen's resolution."
            )
        if level_count == 2**16 and level_map.levels.max() <= max_level:  # a 16-bit image of the panel's own levels
            level_count = max_level + 1
        wave_level = level_map.get_wave_level(reading, level_count)
        flatness[:] = file_levels * ((max_level + 1) / wave_level) + (0.5 if wave_level < level_count else 0)
        flatness &= max_level
        if settings.two_pi_level is None and wave_level > level_count / 4:  # the maker has scaled it to the 2π level
            gray_levels *= wave_level / level_count
    level_table = np.rint(gray_levels).astype(dtype)
    return FlatnessCorrection(flatness, level_table, settings.two_pi_level is None and level_table[-1] == max_level)


class CorrectedSlm:
    """An SLM driver wrapper that applies a `FlatnessCorrection` and delegates all other members."""

    def __init__(self, slm: Slm, load: Callable[[FlatnessReading], FlatnessCorrection | None]) -> None:
        self._slm, self._load = slm, load
        self.passthrough_levels: np.ndarray | None = None
        """An array that is forwarded unchanged, because a saved hologram is already corrected."""
        self.flatness_reading: FlatnessReading | None = None
        self.set_flatness_reading(FlatnessReading.DETECTED_WRAP)
        self.assumes_full_range = self._correction.assumes_full_range
        """That of the correction with which a new calibration is made."""

    def set_flatness_reading(self, reading: FlatnessReading) -> None:
        """Use `reading` from the next `show` on."""
        if reading != self.flatness_reading:
            correction = self._load(reading)
            assert correction is not None
            self._correction, self.flatness_reading = correction, reading
            self._input_levels = np.zeros_like(correction.flatness)
            self._output_levels = correction.correct_levels(self._input_levels)

    @property
    def flatness_levels(self) -> np.ndarray | None:
        """The offset (rows, columns) that is added to all levels before they wrap. None if it is zero."""
        return self._correction.flatness if self._correction.flatness.any() else None

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._slm, name)
        if name == "upload_sequence":  # it is optional, so it cannot be a method of this class
            return lambda holograms: member([self._correction.correct_levels(levels) for levels in holograms])
        return member

    def show(self, levels: np.ndarray) -> None:
        """Display the corrected form of `levels`, of shape (rows, columns)."""
        if levels is self.passthrough_levels:
            self._slm.show(levels)
            return
        if box := find_changed_box(self._input_levels, levels):  # a full update takes a tenth of a settle time
            self._input_levels[box] = levels[box]
            self._output_levels[box] = FlatnessCorrection(
                self._correction.flatness[box], self._correction.level_table
            ).correct_levels(levels[box])
        self._slm.show(self._output_levels.copy())


def wrap_with_correction(slm: Slm, settings: SlmSettings, directory: Path) -> Any:
    """Return `slm` in a `CorrectedSlm` if `settings` specifies a correction, otherwise unchanged."""
    load = partial(load_correction, settings, (slm.shape[0], slm.shape[1]), slm.bit_depth, directory)
    return CorrectedSlm(slm, load) if load() else slm
