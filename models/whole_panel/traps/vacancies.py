"""Waves that cancel the ghosts on removed traps. With its phases held, a regular array would refill its vacancies."""

from typing import Any, TypeVar, cast

import numpy as np

from holo_lab.models.numerics.transforms import ArrayOrTensor

_Basis = TypeVar("_Basis")


def add_vacancies(waves: _Basis, relative_amplitudes: np.ndarray) -> _Basis:
    """Return the basis `waves`, of some traps followed by vacancies, as a basis of the traps alone.

    Its sums include the vacancies' waves, whose `relative_amplitudes` are in units of the norm of the traps'.
    """
    return cast(_Basis, _WavesWithVacancies(waves, relative_amplitudes))


class _WavesWithVacancies:
    def __init__(self, waves: Any, relative_amplitudes: np.ndarray) -> None:
        self._waves, self._relative_amplitudes = waves, relative_amplitudes
        self._traps = slice(-len(relative_amplitudes))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._waves, name)

    def superpose_waves(self, amplitudes: np.ndarray) -> ArrayOrTensor:
        """Return the sum on the lattice of the traps' waves with these `amplitudes`, and of the vacancies' waves."""
        return self._waves.superpose_waves(
            np.append(amplitudes, self._relative_amplitudes * np.linalg.norm(amplitudes))
        )

    def compute_overlaps(self, field: ArrayOrTensor) -> np.ndarray:
        """Return the inner product of each trap's wave with a `field` on the lattice."""
        return self._waves.compute_overlaps(field)[self._traps]

    def compute_mode_overlaps(self, field: ArrayOrTensor, modes_y: np.ndarray, modes_x: np.ndarray) -> np.ndarray:
        """Return the traps' rows of the method of that name in `WaveBasis`."""
        return self._waves.compute_mode_overlaps(field, modes_y, modes_x)[self._traps]
