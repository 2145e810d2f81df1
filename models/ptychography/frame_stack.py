"""A stack of frames that may exceed the available memory."""

import mmap
import tempfile
import weakref
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np

from holo_lab.core.errors import InputError, StorageError

_MAX_IN_MEMORY_BYTES = 2**28


class FrameStack:
    """Validated intensity frames, with negative values clipped to zero. 8-bit and 16-bit counts keep their type.

    Args:
        images: Real (rows, columns) arrays of one shape.
        spool_directory: Where a large stack is buffered, in an unnamed temporary file.

    Attributes:
        count: The number of frames.
        shape: A frame's (rows, columns).
        mean_intensities: (count,) the mean of each frame.
        saturated_frame_count: The number of frames that are clipped at the stack's maximum.
    """

    def __init__(self, images: Iterable[np.ndarray], spool_directory: Path | None = None) -> None:
        self.shape = (0, 0)
        self._images: list[np.ndarray] = []
        self._file: IO[bytes] | None = None
        self._dtypes: list[np.dtype] = []
        means, peaks, peak_fractions = [], [], []
        for frame_number, image in enumerate(images, 1):
            image = self._convert_frame(image, frame_number)
            means.append(image.sum(axis=1, dtype=np.float32).sum(dtype=float) / image.size)
            peaks.append(float(image.max()))
            peak_fractions.append(np.count_nonzero(image == image.dtype.type(peaks[-1])) / image.size)
            try:
                self._store_frame(image, spool_directory)
            except OSError as error:
                raise StorageError(
                    f"Cannot buffer the frames in {spool_directory}: {error.strerror}. Free disk space."
                ) from error
        if not any(means):
            raise InputError("There is no light in any frame. Check that the right file or variable was given.")
        self.count, self.mean_intensities, max_peak = len(means), np.array(means), max(peaks)
        self.saturated_frame_count = sum(
            peak == max_peak and 0.005 < fraction < 1 for peak, fraction in zip(peaks, peak_fractions, strict=True)
        )

    def __repr__(self) -> str:
        return f"FrameStack(count={self.count}, shape={self.shape})"

    def _convert_frame(self, image: np.ndarray, frame_number: int) -> np.ndarray:
        name = f"Frame {frame_number}"
        if image.ndim != 2 or image.dtype.kind not in "uif":
            raise InputError(f"{name} is {image.dtype} of shape {image.shape}. Give a real two-dimensional array.")
        if frame_number > 1 and image.shape != self.shape:
            raise InputError(f"{name} has shape {image.shape}, but frame 1 has {self.shape}. Crop them to one shape.")
        self.shape = image.shape
        if image.dtype in (np.uint8, np.uint16):
            return np.array(image, order="C")
        if not np.isfinite(image := np.ascontiguousarray(image, np.float32)).all():
            raise InputError(f"{name} contains NaN or infinite values. Replace them, or remove the frame.")
        return np.maximum(image, 0)

    def _store_frame(self, image: np.ndarray, spool_directory: Path | None) -> None:
        self._images.append(image)
        self._dtypes.append(image.dtype)
        if self._file is None and len(self._images) * image.nbytes > _MAX_IN_MEMORY_BYTES:
            self._file = tempfile.TemporaryFile(dir=spool_directory)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        if self._file:
            self._file.writelines(pending.data for pending in self._images)
            self._file.flush()
            self._images.clear()

    def _map_images(self) -> list[np.ndarray]:
        """Return every frame. A file is mapped anew for each call, so that its pages do not stay resident."""
        if self._file is None:
            return self._images
        buffer = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        offsets = accumulate((dtype.itemsize * self.shape[0] * self.shape[1] for dtype in self._dtypes), initial=0)
        return [
            np.ndarray(self.shape, dtype, buffer, offset) for dtype, offset in zip(self._dtypes, offsets, strict=False)
        ]

    def read_image(self, index: int) -> np.ndarray:
        """Return the intensities of frame `index`, as float32."""
        return self._map_images()[index].astype(np.float32)

    @property
    def amplitude_scale(self) -> float:
        """The divisor of `read_amplitudes`: the square root of the brightest frame's mean intensity."""
        return float(np.sqrt(self.mean_intensities.max()))

    def read_amplitudes(self, corner: tuple[int, int], size_px: int) -> np.ndarray:
        """Return the normalized amplitudes (count, size_px, size_px) of the tile at `corner`, (row, column)."""
        window = tuple(slice(start, start + size_px) for start in corner)
        stack = np.array([image[window] for image in self._map_images()], np.float32)
        np.sqrt(stack, out=stack)
        stack /= np.float32(self.amplitude_scale)
        return stack
