"""The separable linear operators of a window, in time that grows with its area.

A small axis is a dense matrix product. A large one uses FFTs or banded products, except on a GPU.
"""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import scipy

from holo_lab.models.numerics.phase import compute_phasor
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.array_backend import ArrayBackend
from holo_lab.models.whole_panel.frequency_grid import SpatialFrequencyGrid, apply_cosine_blur
from holo_lab.models.whole_panel.lattice import BandedMatrix, PanelLattice

AxisOperator = Callable[[ArrayOrTensor], ArrayOrTensor]
"""A linear map along one of the last two axes of an array."""

_CHIRP_Z_COST = 13
"""The multiplications of a dense product that take as long as one unit of n·log2(n) of a chirp-z transform."""
_MAX_DENSE_SIZE = 250
"""Of an axis of a blur or an interpolation."""
CPU_BACKEND = ArrayBackend()


class FourierTransform:
    """The far field on `grid` of fields (..., rows, columns) that are sampled at the equally spaced `y_px` × `x_px`.

    Args:
        grid: The frequencies.
        y_px: The rows' positions on the SLM.
        x_px: The columns' positions on the SLM.
        backend: Holds the fields.
        factors_yx: Complex factors on the rows and on the columns of a field, such as a lens.
    """

    def __init__(
        self,
        grid: SpatialFrequencyGrid,
        y_px: np.ndarray,
        x_px: np.ndarray,
        backend: ArrayBackend = CPU_BACKEND,
        factors_yx: tuple[np.ndarray | float, np.ndarray | float] = (1.0, 1.0),
    ) -> None:
        self.centre_xy = np.array([x_px[0] + x_px[-1], y_px[0] + y_px[-1]]) / 2
        """The position of the central sample."""
        self._backend, self._axes = backend, ((-2, y_px, grid.y, factors_yx[0]), (-1, x_px, grid.x, factors_yx[1]))
        self._forward = [
            _create_fourier_operator(backend, axis, x, k, factor, 1.0) for axis, x, k, factor in self._axes
        ]

    def apply_forward(self, field: ArrayOrTensor) -> ArrayOrTensor:
        """Return Σ field(x) · exp(−2πi k·x) for each frequency k."""
        return self._forward[1](self._forward[0](field))

    def apply_adjoint(self, far_field: ArrayOrTensor) -> ArrayOrTensor:
        """Apply the conjugate transpose of `apply_forward`."""
        return self._adjoint[0](self._adjoint[1](far_field))

    @cached_property
    def _adjoint(self) -> list[AxisOperator]:
        return [
            _create_fourier_operator(self._backend, axis, -k, x, 1.0, np.conj(factor))
            for axis, x, k, factor in self._axes
        ]


class GaussianBlur:
    """A self-adjoint blur of `sigma_px` sensor pixels, for real arrays (..., rows, columns) on `grid`."""

    def __init__(self, grid: SpatialFrequencyGrid, sigma_px: float, backend: ArrayBackend = CPU_BACKEND) -> None:
        self._operators: list[AxisOperator] = []
        for axis, size, sigma in zip((-2, -1), grid.shape, grid.convert_to_cells(sigma_px), strict=True):
            if backend.xp is np and size > _MAX_DENSE_SIZE:
                length = scipy.fft.next_fast_len(size, real=True)
                self._operators.append(partial(apply_cosine_blur, sigma=sigma, axis=axis, length=length))
            else:
                matrix = apply_cosine_blur(np.eye(size, dtype=np.float32), sigma, -2, size)
                self._operators.append(_create_dense_operator(backend, axis, matrix))

    def apply_blur(self, values: ArrayOrTensor) -> ArrayOrTensor:
        """Return the blurred `values`."""
        return self._operators[1](self._operators[0](values))


class LatticeResampler:
    """The interpolation of real arrays (rows, columns) from the lattice `source` to the lattice `destination`."""

    def __init__(self, source: PanelLattice, destination: PanelLattice, backend: ArrayBackend) -> None:
        matrices = source.y.build_resampling_matrix(destination.y), source.x.build_resampling_matrix(destination.x)
        is_dense = max(destination.shape) <= _MAX_DENSE_SIZE
        convert_matrix = backend.to_device if is_dense else partial(BandedMatrix, backend=backend)
        self._forward = [convert_matrix(matrix) for matrix in matrices]
        self._adjoint = [convert_matrix(matrix.T) for matrix in matrices]

    def apply_forward(self, values: ArrayOrTensor) -> ArrayOrTensor:
        """Return `values` on the destination."""
        return self._forward[0] @ (self._forward[1] @ values.T).T

    def apply_adjoint(self, values: ArrayOrTensor) -> ArrayOrTensor:
        """Apply the transpose of `apply_forward`."""
        return (self._adjoint[1] @ (self._adjoint[0] @ values).T).T


def _create_dense_operator(backend: ArrayBackend, axis: int, matrix: np.ndarray) -> AxisOperator:
    """Return the product with `matrix` (outputs, inputs) along `axis`, which is -2 or -1."""
    operand = backend.to_device(matrix if axis == -2 else matrix.T)
    return (lambda values: operand @ values) if axis == -2 else (lambda values: values @ operand)


def _create_fourier_operator(
    backend: ArrayBackend,
    axis: int,
    inputs: np.ndarray,
    outputs: np.ndarray,
    input_factor: np.ndarray | float,
    output_factor: np.ndarray | float,
) -> AxisOperator:
    """Return the matrix `output_factor` · exp(−2πi · `outputs` ⊗ `inputs`) · `input_factor`, along `axis`.

    Both coordinates are equally spaced. The fast path is the chirp-z transform of Bluestein (1970).
    """
    input_count, output_count = len(inputs), len(outputs)
    length = scipy.fft.next_fast_len(input_count + output_count - 1, real=True)
    if backend.xp is not np or input_count * output_count < _CHIRP_Z_COST * length * np.log2(length):
        matrix = _convert_cycles(-np.outer(outputs, inputs)) * input_factor
        return _create_dense_operator(backend, axis, matrix * np.reshape(output_factor, (-1, 1)))
    # With indices j and k, 2·j·k = j² + k² − (k − j)², which makes the sum a convolution.
    rate = (inputs[-1] - inputs[0]) / (input_count - 1) * (outputs[-1] - outputs[0]) / (output_count - 1) / 2
    factors = (
        input_factor * _convert_cycles(-outputs[0] * (inputs - inputs[0]) - rate * np.arange(input_count) ** 2),
        scipy.fft.fft(_convert_cycles(rate * np.arange(1 - input_count, output_count) ** 2), length),
        output_factor * _convert_cycles(-outputs * inputs[0] - rate * np.arange(output_count) ** 2),
    )
    before, kernel, after = (backend.to_device(factor[:, None] if axis == -2 else factor) for factor in factors)
    valid = (..., slice(input_count - 1, input_count - 1 + output_count), *[slice(None)] * (-1 - axis))

    def apply_chirp_z(values: np.ndarray) -> np.ndarray:
        spectrum = scipy.fft.fft(values * before, length, axis, overwrite_x=True)
        spectrum *= kernel
        return scipy.fft.ifft(spectrum, axis=axis, overwrite_x=True)[valid] * after

    return apply_chirp_z


def _convert_cycles(cycles: np.ndarray) -> np.ndarray:
    """Return exp(2πi · `cycles`). Whole cycles are removed first, as single precision cannot resolve many of them."""
    return compute_phasor(2 * np.pi * (cycles - np.rint(cycles)))
