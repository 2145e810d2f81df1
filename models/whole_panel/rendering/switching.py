"""The arguments and results of `PixelKernels.render_switching`, which computes a step of a motion in one pass.

The kernel divides the SLM into cells of `cell_shape` pixels. It takes a field at their corners, the nodes, which it
interpolates bilinearly, and returns the outgoing field summed over each cell. Both are float32 (rows, 2, columns), with
the real and the imaginary part. There is one more node than there are cells along each axis.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from holo_lab.models.numerics.transforms import ArrayOrTensor


@dataclass(frozen=True)
class SwitchingModel:
    """What stays constant from one step to the next."""

    cell_shape: tuple[int, int]
    """The height is at most `fixed_point.MAX_SUM_LENGTH`, and the width is a power of two."""
    reference: ArrayOrTensor
    """int16 (rows, columns), in `fixed_point.CYCLE` units per 2π: the phase that the outgoing field is relative to."""
    amplitude: ArrayOrTensor
    """float32: the mean incident amplitude on the pixels of each cell."""
    crosstalk: np.ndarray
    """(2, 2), as in `WholePanelTwin`. Pixels beyond an edge repeat the last one."""
    max_phase: int
    """Half of the usable stroke, in the liquid crystal's units: at most `fixed_point.MAX_CRYSTAL_PHASE`."""


class NodeHologram(NamedTuple):
    """The hologram whose phase is the argument of the field `nodes`, plus `offset`, which is like a `reference`."""

    nodes: ArrayOrTensor
    offset: ArrayOrTensor


class SwitchingInterval(NamedTuple):
    """The time for which one hologram is displayed, for a liquid crystal that has not settled."""

    crystal_phase: ArrayOrTensor
    """Each pixel's phase at the start, from the previous `SwitchingResult`. It is not modified."""
    decays: np.ndarray
    """(2, 2): the remaining fraction of a change, by [time of the sample or of the end, rise or fall]."""


class SwitchingResult(NamedTuple):
    """The outgoing field's `sums` at the time of the sample, the `crystal_phase` at the end, and the grey `levels`."""

    sums: ArrayOrTensor
    crystal_phase: ArrayOrTensor
    levels: np.ndarray | None
