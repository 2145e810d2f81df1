"""Score a candidate geometry by a quick fit to a small part of the frames, of which some are left out."""

from dataclasses import replace
from itertools import product

import numpy as np

from holo_lab.models.ptychography.forward_model import MicroscopeModel
from holo_lab.models.ptychography.geometry import ScanGeometry
from holo_lab.models.ptychography.solvers.automatic import LOW_ORDER_PARAMETERS, AutomaticSolver
from holo_lab.models.ptychography.solvers.holdout import select_holdout_frames

_CROP_PX, _MAX_FRAME_COUNT, _HOLDOUT_STRIDE, _ITERATION_COUNT = 48, 37, 4, 12


class GeometryProbe:
    """Compares geometries on the same crop of the same frames.

    Args:
        reference: The geometry by which the innermost frames and the left-out ones are selected.
        measured: Amplitudes (frames, size, size).
    """

    def __init__(self, reference: ScanGeometry, measured: np.ndarray) -> None:
        self._frame_indices = np.sort(np.argsort(reference.off_axis_radii.round(6), kind="stable")[:_MAX_FRAME_COUNT])
        self._holdout = select_holdout_frames(reference.select_frames(self._frame_indices), _HOLDOUT_STRIDE)
        inner, size_px = measured[self._frame_indices], min(_CROP_PX, measured.shape[-1])
        # The frames differ from each other where the sample has detail.
        contrast = np.std(inner - inner.mean(axis=(1, 2), keepdims=True), axis=0)
        starts = np.linspace(0, len(contrast) - size_px, 5).astype(int)
        crops = [np.s_[..., top : top + size_px, left : left + size_px] for top, left in product(starts, starts)]
        crop = max(crops, key=lambda crop: contrast[crop].sum())
        self._solver = AutomaticSolver(np.ascontiguousarray(inner[crop]), lambda *_: None)

    def score_scan(self, scan: ScanGeometry) -> float:
        """Return the fraction of the left-out frames' contrast that `scan`, with a fitted pupil, does not predict."""
        solver = self._solver
        model = MicroscopeModel.create_ideal(scan.select_frames(self._frame_indices), solver.measured.shape[-1], True)
        training = model.select_frames(np.setdiff1d(model.frame_indices, self._holdout))
        fit = solver.add_frames(solver.fit_bright_field(training, iteration_count=_ITERATION_COUNT), training, np.inf)
        fit = solver.run_iterations("probe", fit, replace(LOW_ORDER_PARAMETERS, background=True), _ITERATION_COUNT)
        return solver.score_left_out_frames(fit, model, self._holdout).unexplained_fraction
