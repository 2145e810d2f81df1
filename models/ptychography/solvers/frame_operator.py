"""The operations of the default solver that involve every frame, on the CPU."""

from typing import Any

import numpy as np
import scipy.fft

from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.ptychography.forward_model import MicroscopeGradients, MicroscopeModel, to_sample, to_spectrum
from holo_lab.models.ptychography.solvers.classical import project_frames
from holo_lab.models.ptychography.solvers.loss import compute_amplitude_loss, compute_frame_errors
from holo_lab.models.whole_panel.array_backend import ArrayBackend


class FrameOperator:
    """Compares models with the amplitudes `measured` (frames, frame_px, frame_px) of a whole dataset.

    A model may have any subset of the frames. Arguments of the type `ArrayOrTensor` are on the device of `backend`.
    """

    backend = ArrayBackend()
    fft: Any = scipy.fft

    def __init__(self, measured: np.ndarray) -> None:
        self._measured = measured
        self._subset = np.arange(len(measured)), measured

    def get_measured(self, microscope: MicroscopeModel) -> np.ndarray:
        """Return the amplitudes of the frames of `microscope`."""
        if len(indices := microscope.frame_indices) == len(self._measured):
            return self._measured
        if not np.array_equal(indices, self._subset[0]):
            self._subset = indices, self._measured[indices]
        return self._subset[1]

    def to_spectrum(self, sample: ArrayOrTensor) -> ArrayOrTensor:
        """Return the centred spectrum of `sample`."""
        return to_spectrum(sample)

    def to_sample(self, spectrum: ArrayOrTensor) -> ArrayOrTensor:
        """Invert `to_spectrum`."""
        return to_sample(spectrum)

    def compute_coverage(self, microscope: MicroscopeModel, weights: np.ndarray) -> ArrayOrTensor:
        """Return `MicroscopeModel.compute_coverage` for `weights` (frames,)."""
        return microscope.compute_coverage(weights)

    def compute_loss(
        self, microscope: MicroscopeModel, spectrum: ArrayOrTensor, weights: np.ndarray, include_optics: bool
    ) -> tuple[np.ndarray, MicroscopeGradients]:
        """Return the frame errors and the gradients, as `compute_amplitude_loss` does."""
        return compute_amplitude_loss(microscope, spectrum, self.get_measured(microscope), weights, include_optics)

    def project_frames(
        self, microscope: MicroscopeModel, spectrum: np.ndarray, order: np.ndarray, steps: tuple[float, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the complex object and its frame errors after alternating projections, which may overwrite `spectrum`.

        There is one pass over the frames `order` for each of the relaxation factors `steps`.
        """
        measured = self.get_measured(microscope)
        for step in steps:
            project_frames(microscope, spectrum, measured, order, step)
        return to_sample(spectrum), compute_frame_errors(microscope, spectrum, measured)
