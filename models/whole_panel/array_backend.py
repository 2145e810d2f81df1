"""The solvers' array backend: torch on a CUDA GPU, otherwise numpy, which is faster on a CPU."""

from ctypes.util import find_library
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from holo_lab.models.numerics.phase import compute_phase, compute_phasor
from holo_lab.models.numerics.transforms import ArrayOrTensor
from holo_lab.models.whole_panel.rendering.kernels import PixelKernels
from holo_lab.models.whole_panel.rendering.loader import CPU_KERNEL_LOADER


def to_single_precision(array: np.ndarray) -> np.ndarray:
    """Return `array` as contiguous float32, or as complex64 if it is complex."""
    return np.ascontiguousarray(array, np.complex64 if np.iscomplexobj(array) else np.float32)


@dataclass(frozen=True)
class ArrayBackend:
    """An array namespace `xp` (numpy or torch) and its `device`. Solvers use only the API that both share."""

    xp: Any = np
    device: Any = "cpu"

    def to_device(self, array: np.ndarray) -> ArrayOrTensor:
        """Transfer `array` to the device, in single precision."""
        return self.xp.asarray(to_single_precision(array), device=self.device)

    def to_numpy(self, array: ArrayOrTensor) -> np.ndarray:
        """Transfer `array` from the device to host memory."""
        return array if self.xp is np else array.resolve_conj().cpu().numpy()

    def compute_angle(self, imaginary: ArrayOrTensor, real: ArrayOrTensor) -> ArrayOrTensor:
        """Return the argument of `real` + i·`imaginary`, in radians."""
        return (compute_phase if self.xp is np else self.xp.arctan2)(imaginary, real)

    def compute_phasor(self, phase_rad: ArrayOrTensor) -> ArrayOrTensor:
        """Return exp(i·`phase_rad`) in single precision, for `phase_rad` on the device."""
        return compute_phasor(phase_rad) if self.xp is np else self.xp.exp(1j * phase_rad)

    def make_contiguous(self, array: ArrayOrTensor) -> ArrayOrTensor:
        """Return the real `array` on the device as C-contiguous float32, without a copy if it is that already."""
        return np.ascontiguousarray(array, np.float32) if self.xp is np else array.float().contiguous()

    def get_kernels(self, image: ArrayOrTensor, pass_count: int = 1) -> PixelKernels:
        """Return the per-pixel kernels for one call on `image` that does the work of `pass_count` simple ones."""
        if self.xp is np:
            return CPU_KERNEL_LOADER.get_kernels(image.size * pass_count)
        from holo_lab.models.whole_panel.rendering.torch_kernels import TorchKernels

        return TorchKernels()


@cache
def select_array_backend() -> ArrayBackend:
    """Return the torch backend if a CUDA device is usable, otherwise the numpy backend."""
    if find_library("cuda") or find_library("nvcuda"):  # importing torch takes longer than most solves
        import torch

        from holo_lab.models.numerics.torch_backend import select_torch_device

        if select_torch_device().type == "cuda":
            return ArrayBackend(torch, select_torch_device())
    return ArrayBackend()
