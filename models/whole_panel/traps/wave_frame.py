"""What the waves of a group of spots share: a reference phase, a lattice, and screens for their non-separable parts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial import chebyshev

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.lattice import OVERSAMPLING, PanelLattice
from holo_lab.models.whole_panel.twin import MONOMIAL_COUNT

CYCLES_PER_CHARGE = 3.0
_NODES = chebyshev.chebpts1(10)
_NODES_TO_CHEBYSHEV = np.linalg.inv(chebyshev.chebvander(_NODES, len(_NODES) - 1))
_MAX_TRUNCATION_LOSS = 0.003
"""The fraction of any spot's power that the low-rank approximation may lose."""
_MAX_SCREEN_COUNT = 12
_COARSE_POINT_COUNT = 8_000


@dataclass(frozen=True)
class _ScreenSet:
    """The screens of the spots of one charge. None stands for a uniform screen."""

    screens: list[ArrayOrTensor | None]
    node_values: np.ndarray | None = None
    """(screens, nodes): orthogonal under the beam's weight. None if the mixed terms are negligible."""
    truncation_loss: float = 0.0


class WaveFrame:
    """A frame that is accurate for waves with the polynomials `phases` (spots, 5, 5) and the `charges` (spots,).

    Args:
        panel: The forward model.
        phases: In radians, as from `WholePanelTwin.compute_focus_coefficients`.
        charges: The topological charges.
        is_coarse: Choose the lattice for iterating on it alone.
        cycles_per_charge: The bandwidth, in cycles across the SLM, that each unit of charge adds on either side.
        octave_divisions: As in `PanelLattice.select_spacing`.
    """

    def __init__(
        self,
        panel: SlmForwardModel,
        phases: np.ndarray,
        charges: np.ndarray,
        is_coarse: bool = False,
        cycles_per_charge: np.ndarray | float = CYCLES_PER_CHARGE,
        octave_divisions: int = 4,
    ) -> None:
        self.panel, twin = panel, panel.twin
        self.reference_coefficients = (phases.max(axis=0) + phases.min(axis=0)) / 2
        phases = phases - self.reference_coefficients
        vortex_cycles = np.max((charges != 0) * 12 + cycles_per_charge * np.abs(charges))
        self._margin_xy = 2 * (2 + vortex_cycles) / np.array(twin.shape[::-1])
        bandwidth_xy, oversampling = self._compute_bandwidth(phases), OVERSAMPLING
        if is_coarse:
            # A small beam illuminates few points, and its wide ghosts would alias onto the spots and displace them.
            beam_area_px = np.clip(30 * twin.beam_moments[1].prod(), twin.beam.size / 6, twin.beam.size)
            oversampling = np.clip(np.sqrt(_COARSE_POINT_COUNT / (bandwidth_xy.prod() * beam_area_px)), 1.3, 4)
        self.lattice, self.weight = panel.get_lattice(
            PanelLattice.select_spacing(twin.shape, bandwidth_xy * oversampling, octave_divisions)
        )
        self.charges: list[int] = np.unique(charges).tolist()
        self._screen_sets = {charge: self._create_screens(phases[charges == charge], charge) for charge in self.charges}

    @cached_property
    def reference_phase(self) -> ArrayOrTensor:
        """The phase on each pixel, in radians, that all waves are relative to."""
        return self.panel.compute_reference_phase(self.reference_coefficients)

    @cached_property
    def monomials(self) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """The monomials at the lattice points, on the device: (points, 5) along y, and (5, points) along x."""
        evaluate, to_device = self.panel.twin.evaluate_monomials, self.panel.backend.to_device
        return to_device(evaluate(self.lattice.y.positions)), to_device(evaluate(self.lattice.x.positions).T)

    def covers_frequencies(self, phases: np.ndarray) -> bool:
        """Return whether the lattice samples waves with the absolute `phases` (spots, 5, 5) densely enough."""
        spacing_xy = np.array([self.lattice.x.spacing_px, self.lattice.y.spacing_px])
        oversampling_xy = 1 / (spacing_xy * self._compute_bandwidth(phases - self.reference_coefficients))
        return bool(np.all((oversampling_xy > 0.95 * OVERSAMPLING) | (spacing_xy == 1)))

    def project_onto_screens(
        self, relative_phases: np.ndarray, charge: int
    ) -> tuple[list[tuple[np.ndarray | float, ArrayOrTensor | None]], bool]:
        """Return (coefficients, screen) pairs for the non-separable parts of waves, and whether they are accurate."""
        screen_set = self._screen_sets[charge]
        max_loss = 2 * max(_MAX_TRUNCATION_LOSS, screen_set.truncation_loss)
        if screen_set.node_values is None:
            mixed = relative_phases[:, 1:, 1:].reshape(len(relative_phases), -1)
            return [(1.0, screen_set.screens[0])], bool(np.vecdot(mixed @ self._mixed_gram, mixed).max() < max_loss)
        phase_rad = self._evaluate_mixed_terms(relative_phases)
        norms = np.abs(screen_set.node_values) ** 2 @ self._node_weights
        coefficients = compute_phasor(phase_rad) @ (screen_set.node_values.conj() * self._node_weights).T / norms
        loss = 1 - (np.abs(coefficients) ** 2 @ norms).min()
        return list(zip(coefficients.T, screen_set.screens, strict=True)), bool(loss < max_loss)

    def _compute_bandwidth(self, phases: np.ndarray) -> np.ndarray:
        """Return the range (x, y) of the waves' local frequencies, in cycles per pixel."""
        slopes_x, slopes_y = self._slope_matrices
        return 2 * np.array([np.abs(phases[:, 0] @ slopes_x).max(), np.abs(phases[:, :, 0] @ slopes_y).max()]) + (
            self._margin_xy
        )

    @cached_property
    def _slope_matrices(self) -> list[np.ndarray]:
        """For x and y, the map from coefficients to the local frequency at five positions across the SLM."""
        twin = self.panel.twin
        derivative = np.diag(np.arange(1, MONOMIAL_COUNT), -1) / (2 * np.pi * twin.radius_px)
        return [derivative @ twin.evaluate_monomials(np.linspace(-0.5, 0.5, 5) * size).T for size in twin.shape[::-1]]

    @cached_property
    def _node_weights(self) -> np.ndarray:
        twin, quadrature = self.panel.twin, np.sqrt(1 - _NODES**2)
        pixels = np.ix_(*(np.rint((_NODES + 1) * (size - 1) / 2).astype(int) for size in twin.shape))
        weight = (twin.beam[pixels] ** 2 * np.outer(quadrature, quadrature)).ravel()
        return (weight / weight.sum()).astype(np.float32)

    @cached_property
    def _mixed_monomials(self) -> np.ndarray:
        twin = self.panel.twin
        along_y, along_x = (twin.evaluate_monomials(_NODES * (size - 1) / 2)[:, 1:] for size in twin.shape)
        return np.kron(along_y, along_x).T.astype(np.float32)

    @cached_property
    def _mixed_gram(self) -> np.ndarray:
        """The quadratic form that gives the beam-weighted mean square of the mixed terms."""
        return (self._mixed_monomials * self._node_weights).astype(float) @ self._mixed_monomials.T

    def _evaluate_mixed_terms(self, phases: np.ndarray) -> np.ndarray:
        """Return the terms of `phases` that depend on both x and y, at the nodes: (spots, nodes), in radians."""
        return phases[:, 1:, 1:].reshape(len(phases), -1).astype(np.float32) @ self._mixed_monomials

    def _create_screens(self, phases: np.ndarray, charge: int) -> _ScreenSet:
        """Find the beam-weighted principal components of the mixed terms' phasors."""
        to_device, weights, vortex = self.panel.backend.to_device, self._node_weights, None
        if charge:
            y_px, x_px = self.lattice.y.positions, self.lattice.x.positions
            vortex = compute_phasor(self.panel.psf.vortex.compute_phase(charge, y_px, x_px))
        phase_rad = self._evaluate_mixed_terms(phases)
        if (phase_rad**2 @ weights).max() < _MAX_TRUNCATION_LOSS:
            return _ScreenSet([None if vortex is None else to_device(vortex)])
        exact = compute_phasor(phase_rad)
        components = _compute_principal_components(exact * np.sqrt(weights))
        loss = 1 - np.cumsum(np.abs(components) ** 2, axis=1).min(axis=0)
        rank = min(int(np.sum(loss > _MAX_TRUNCATION_LOSS)) + 1, len(loss))
        components = components[:, :rank]
        node_values = (components / np.linalg.norm(components, axis=0)).conj().T @ exact
        along_y, along_x = (
            (chebyshev.chebvander(2 * axis.positions / axis.size, len(_NODES) - 1) @ _NODES_TO_CHEBYSHEV).astype(
                np.complex64
            )
            for axis in (self.lattice.y, self.lattice.x)
        )
        screens = (along_y @ values.reshape(len(_NODES), -1) @ along_x.T for values in node_values)
        return _ScreenSet(
            [to_device(screen if vortex is None else screen * vortex) for screen in screens],
            node_values,
            float(loss[rank - 1]),
        )


def _compute_principal_components(matrix: np.ndarray) -> np.ndarray:
    """Return the first `_MAX_SCREEN_COUNT` columns of U·S, from the singular value decomposition of `matrix`."""
    if len(matrix) <= matrix.shape[1]:
        left_vectors, singular_values, _ = np.linalg.svd(matrix, full_matrices=False)
        return (left_vectors * singular_values)[:, :_MAX_SCREEN_COUNT]
    right_vectors = np.linalg.eigh(matrix.conj().T @ matrix)[1]  # several times faster for a tall matrix
    return matrix @ right_vectors[:, ::-1][:, :_MAX_SCREEN_COUNT]
