"""Frames of known f-matrices, on which a twin is fitted and validated."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from holo_lab.core.records import Readout
from holo_lab.core.storage import Array, stored_record
from holo_lab.models.aperture.encoding import HologramEncoder


@stored_record(encoder="mapping")
@dataclass(frozen=True)
class FrameSet:
    """The raw frames (n, roi_px, roi_px) of the f-matrices `f` (n, grid, grid), with one encoder and one readout."""

    encoder: HologramEncoder
    readout: Readout
    f: Array
    raw: Array

    def __len__(self) -> int:
        return len(self.f)

    def __getitem__(self, index: slice | np.ndarray) -> Self:
        return replace(self, f=self.f[index], raw=self.raw[index])

    @property
    def images(self) -> np.ndarray:
        """The frames in counts above the dark level."""
        return self.readout.convert_to_counts(self.raw)

    def select_unsaturated(self) -> Self:
        """Return the set without its saturated frames."""
        return self[np.array([not self.readout.is_saturated(image) for image in self.images], bool)]
