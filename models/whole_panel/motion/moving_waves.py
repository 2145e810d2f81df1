"""The waves of traps at one instant of a motion, in a frame that serves for many instants."""

import numpy as np

from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.traps.gridded_waves import GriddedWaveBasis
from holo_lab.models.whole_panel.traps.wave_frame import WaveFrame
from holo_lab.models.whole_panel.traps.waves import WaveBasis, select_indices


class MovingWaves:
    """The waves with the polynomials `phases` (n, 5, 5) and the `charges` (n,), each in the faster basis for it."""

    def __init__(self, frame: WaveFrame, phases: np.ndarray, charges: np.ndarray) -> None:
        self.frame, self.lattice, self._phases = frame, frame.lattice, phases
        self._parts: list[tuple[np.ndarray | slice, WaveBasis | GriddedWaveBasis]] = []
        is_charged, self._has_accurate_screens = charges != 0, True
        remaining: np.ndarray | slice | None = slice(None)
        if not is_charged.all():
            uncharged = select_indices(~is_charged)
            if gridded := GriddedWaveBasis.from_frame(frame, phases[uncharged]):
                self._parts.append((uncharged, gridded))
                remaining = select_indices(is_charged) if is_charged.any() else None
        if remaining is not None:
            basis = WaveBasis(frame, phases[remaining], charges[remaining])
            self._parts.append((remaining, basis))
            self._has_accurate_screens = basis.has_accurate_screens

    @property
    def fits_frame(self) -> bool:
        """False if the waves are too far from those for which `frame` was made."""
        return self._has_accurate_screens and self.frame.covers_frequencies(self._phases)

    def superpose_waves(self, amplitudes: np.ndarray) -> ArrayOrTensor:
        """Return the sum on the lattice of the waves with these complex `amplitudes` (n,)."""
        first, *others = (basis.superpose_waves(amplitudes[indices]) for indices, basis in self._parts)
        return sum(others, first)

    def compute_overlaps(self, field: ArrayOrTensor) -> np.ndarray:
        """Return the inner product (n,) of each wave with a `field` on the lattice."""
        overlaps = np.empty(len(self._phases), complex)
        for indices, basis in self._parts:
            overlaps[indices] = basis.compute_overlaps(field)
        return overlaps
