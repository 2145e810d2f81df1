"""A basis of one wave per spot: superposition on a lattice, and its adjoint.

A grating, a lens and most of an aberration are separable in x and y, so the sum of all waves is one matrix product.
The non-separable remainder, a vortex and the aberration's mixed terms, is a few screens that the spots share.
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.wave_frame import WaveFrame
from holo_lab.models.whole_panel.twin import WholePanelTwin


@dataclass(frozen=True)
class _ScreenTerm:
    """One screen, and its coefficient for each of the spots that use it. None stands for a uniform screen."""

    spot_indices: np.ndarray | slice
    coefficients: np.ndarray | float
    screen: ArrayOrTensor | None


def add_tilt(twin: WholePanelTwin, phases: np.ndarray, tilt_xy: np.ndarray) -> np.ndarray:
    """Return the polynomials `phases` (spots, 5, 5) plus `tilt_xy`, in cycles per pixel about the beam's centre."""
    tilted = phases.copy()
    tilted[:, 0, 1] += 2 * np.pi * twin.radius_px * tilt_xy[:, 0]
    tilted[:, 1, 0] += 2 * np.pi * twin.radius_px * tilt_xy[:, 1]
    tilted[:, 0, 0] -= 2 * np.pi * tilt_xy @ twin.beam_moments[0]
    return tilted


class WaveBasis:
    """The waves with the polynomials `phases` (spots, 5, 5) and the `charges` (spots,), on the lattice of `frame`.

    `tilt_xy` (spots, 2), in cycles per pixel, applies in `superpose_waves` but not in `compute_overlaps`.

    Attributes:
        reference_coefficients: The polynomial that the waves' phases are relative to.
        has_accurate_screens: False if the waves are too far from those for which `frame` was made.
        cost: Proportional to the run time of `superpose_waves`.
    """

    def __init__(
        self, frame: WaveFrame, phases: np.ndarray, charges: np.ndarray, tilt_xy: np.ndarray | None = None
    ) -> None:
        self.frame, self._panel, self.lattice, self.weight = frame, frame.panel, frame.lattice, frame.weight
        self.reference_coefficients = frame.reference_coefficients
        phases = phases - self.reference_coefficients
        self._along_y, self._along_x = self._tilted_factors = self._compute_factors(phases)
        if tilt_xy is not None and tilt_xy.any():
            self._tilted_factors = self._compute_factors(add_tilt(self._panel.twin, phases, tilt_xy))
        self._terms, self.has_accurate_screens = [], True
        for charge in sorted(set(charges.tolist())):
            indices = select_indices(charges == charge)
            pairs, is_accurate = frame.project_onto_screens(phases[indices], charge)
            self._terms += [_ScreenTerm(indices, coefficients, screen) for coefficients, screen in pairs]
            self.has_accurate_screens &= is_accurate
        self.cost = prod(self.lattice.shape) * (len(phases) + 30 * len(self._terms))

    def superpose_waves(self, amplitudes: np.ndarray) -> ArrayOrTensor:
        """Return the sum on the lattice of the waves with these complex `amplitudes` (spots,)."""
        total: ArrayOrTensor = None
        along_y, along_x = self._tilted_factors
        for term in self._terms:
            weights = self._panel.backend.to_device(amplitudes[term.spot_indices] * term.coefficients)
            partial_sum = (along_y[:, term.spot_indices] * weights) @ along_x[term.spot_indices]
            if term.screen is not None:
                partial_sum *= term.screen
            total = partial_sum if total is None else total + partial_sum
        return total

    def compute_overlaps(self, field: ArrayOrTensor) -> np.ndarray:
        """Return the inner product (spots,) of each untilted wave with a `field` on the lattice."""
        overlaps, conjugate = np.zeros(len(self._along_x), complex), field.conj()
        for term in self._terms:
            indices, screened = term.spot_indices, conjugate if term.screen is None else conjugate * term.screen
            products = ((screened @ self._along_x[indices].T) * self._along_y[:, indices]).sum(0)
            overlaps[indices] += self._panel.backend.to_numpy(products) * term.coefficients
        return overlaps.conj()

    def compute_mode_overlaps(self, field: ArrayOrTensor, modes_y: np.ndarray, modes_x: np.ndarray) -> np.ndarray:
        """Return `compute_overlaps` (spots, y modes, x modes) of `field` times each product of real modes.

        `modes_y` and `modes_x` have shape (lattice points along the axis, modes).
        """
        backend, conjugate = self._panel.backend, field.conj()
        overlaps = np.zeros((len(self._along_x), modes_y.shape[1], modes_x.shape[1]), np.complex64)
        along_y = backend.to_device(modes_y.T.astype(np.complex64))
        for term in self._terms:
            indices, screened = term.spot_indices, conjugate if term.screen is None else conjugate * term.screen
            for index, mode in enumerate(backend.to_device(modes_x.T)):
                products = along_y @ (((screened * mode) @ self._along_x[indices].T) * self._along_y[:, indices])
                overlaps[indices, :, index] += (backend.to_numpy(products) * term.coefficients).T
        return overlaps.conj()

    def _compute_factors(self, phases: np.ndarray) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Return the separable parts of the waves: (points, spots) along y, and (spots, points) along x."""
        backend, (monomials_y, monomials_x) = self._panel.backend, self.frame.monomials
        return (
            backend.compute_phasor(monomials_y @ backend.to_device(phases[:, :, 0].T)),
            backend.compute_phasor(backend.to_device(phases[:, 0, 1:]) @ monomials_x[1:]),
        )


class SpotWaveBasis(WaveBasis):
    """The waves of `spots`, in a frame of their own.

    With `is_coarse` the basis is for iterating on the lattice alone. It omits the lens's aberration, which only warps
    the hologram, and oversamples further where that is cheap, so that ghosts do not alias onto the spots.
    """

    def __init__(
        self, panel: SlmForwardModel, spots: Spots, tilt_xy: np.ndarray | None, is_coarse: bool = False
    ) -> None:
        phases = panel.twin.compute_focus_coefficients(spots.xy, spots.z)
        if is_coarse:
            phases += panel.twin.field.compute_aberration(spots.xy)
        super().__init__(WaveFrame(panel, phases, spots.charge, is_coarse), phases, spots.charge, tilt_xy)


def select_indices(mask: np.ndarray) -> np.ndarray | slice:
    """Return the indices of `mask` as a slice if they are consecutive, which avoids a copy in each product."""
    (indices,) = mask.nonzero()
    return slice(indices[0], indices[-1] + 1) if indices[-1] - indices[0] < len(indices) else indices
