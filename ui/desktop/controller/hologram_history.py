"""The holograms that were on the panel, from which Undo restores one with its feedback and balancing."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from holo_lab.app.holograms.results import HologramResult
from holo_lab.app.lab import Lab

if TYPE_CHECKING:
    from holo_lab.models.whole_panel.traps.state import TrapState

MAX_HOLOGRAM_COUNT = 32
"""Each holds the gray levels of the whole panel."""


@dataclass(frozen=True, eq=False, kw_only=True)
class HologramSnapshot:
    """Displayed gray `levels`, with their `traps`, `f` and `result`, and the sample's Zernike terms at that time."""

    levels: np.ndarray
    traps: "TrapState | None"
    f: np.ndarray | None
    result: HologramResult | None
    sample_zernike_rad: Mapping[str, float] | None

    @classmethod
    def from_display(cls, lab: Lab) -> "HologramSnapshot | None":
        """Return the hologram on the SLM, or None while that is idle or disconnected."""
        content = lab.display.get_content()
        if content.levels is None or lab.display.is_idle:
            return None
        return cls(
            levels=content.levels,
            traps=content.traps,
            f=content.f,
            result=content.result,
            sample_zernike_rad=lab.panel.sample_zernike_rad if content.traps else None,
        )

    def has_other_details_than(self, other: "HologramSnapshot") -> bool:
        """Return whether this has traps, an f-matrix or a result that `other` lacks. They are compared by identity."""
        pairs = (self.traps, other.traps), (self.f, other.f), (self.result, other.result)
        return any(value is not None and value is not other_value for value, other_value in pairs)

    def restore_hologram(self, lab: Lab) -> HologramResult | None:
        """Show the hologram again, on the device thread, and return its result. Traps get the current sample terms."""
        if self.result:
            lab.display.show_result(self.result)
        else:
            lab.display.show_levels(self.levels, self.traps, self.f)
        if self.traps and self.traps.is_reachable.any() and lab.panel.sample_zernike_rad != self.sample_zernike_rad:
            return lab.panel.retouch()
        return self.result


class HistoryOwner(Protocol):
    """The part of the workspace's controller that a history reads."""

    lab: Lab

    @property
    def hologram_validity_key(self) -> object:
        """A value whose change makes earlier holograms invalid."""


class HologramHistory:
    """Maps the states of an undo stack, compared by identity, to the holograms that were displayed in them.

    A hologram is valid only for the connection and the calibration with which it was displayed.
    """

    def __init__(self, controller: HistoryOwner) -> None:
        self._controller = controller
        self._entries: deque[tuple[object, object, HologramSnapshot]] = deque(maxlen=MAX_HOLOGRAM_COUNT)

    def save_displayed(self, state: object) -> None:
        """Associate `state` with the traps or the result on the panel, if there is one."""
        snapshot = HologramSnapshot.from_display(self._controller.lab)
        if snapshot and (snapshot.traps or snapshot.result):
            self.discard_hologram(state)
            self._entries.append((state, self._controller.hologram_validity_key, snapshot))

    def find_hologram(self, state: object) -> HologramSnapshot | None:
        """Return the hologram of `state`, or None if there is no valid one."""
        for entry_state, validity_key, snapshot in self._entries:
            if entry_state is state and validity_key == self._controller.hologram_validity_key:
                return snapshot
        return None

    def discard_hologram(self, state: object) -> None:
        """Remove the hologram of `state`, if it has one."""
        self._entries = deque((entry for entry in self._entries if entry[0] is not state), MAX_HOLOGRAM_COUNT)
