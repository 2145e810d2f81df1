"""The liquid crystal's dynamics and crosstalk: converts gray levels to the field that leaves the SLM."""

from collections import deque

import numpy as np

from holo_lab.drivers.bounding_box import find_changed_box
from holo_lab.drivers.simulated.parameters import PanelParameters

Box = tuple[slice, slice]
_CROSSTALK_RADIUS_PX = 2


def merge_boxes(first: Box | None, second: Box | None) -> Box | None:
    """Return the bounding box of two boxes, either of which may be None."""
    if first is None or second is None:
        return first or second
    rows, columns = (slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return rows, columns


class LiquidCrystalModel:
    """The phase of each pixel over time. For speed, only the box in which levels changed is updated."""

    def __init__(self, panel: PanelParameters) -> None:
        self._panel = panel
        self._levels = np.zeros(panel.illumination.shape, np.uint16)
        self._target_phase = panel.response_rad[self._levels] * panel.stroke_map
        self._phase = self._target_phase.copy()
        self._unsettled_box: Box | None = None
        self._changed_box: Box | None = None
        self._pending_writes: deque[tuple[float, Box, np.ndarray]] = deque()
        self._time_s = 0.0
        taps = np.exp(-0.5 * (np.arange(_CROSSTALK_RADIUS_PX + 1) / panel.crosstalk_xy_px[::-1, None]) ** 2)
        self._taps = (taps / (2 * taps.sum(axis=1, keepdims=True) - 1)).astype(np.float32)

    def write_levels(self, levels: np.ndarray, now_s: float) -> None:
        """Start the transition to `levels`, of shape (rows, columns), one latency after `now_s`.

        Until then the liquid crystal continues towards the previous levels.
        """
        self._advance_time(now_s)
        if box := find_changed_box(self._levels, levels):
            self._levels[box] = levels[box]
            start_s = now_s + self._panel.latency_s
            if self._pending_writes and self._pending_writes[-1][0] == start_s:  # bounds the queue on a virtual clock
                box = merge_boxes(self._pending_writes.pop()[1], box) or box
            target_phase = self._panel.response_rad.take(levels[box]) * self._panel.stroke_map[box]
            self._pending_writes.append((start_s, box, target_phase))

    def pop_changed_box(self, now_s: float) -> Box | None:
        """Advance to `now_s`, and return the box in which the field has changed since the last call, or None."""
        self._advance_time(now_s)
        changed, self._changed_box = self._changed_box, None
        return changed and self._expand_box(changed)

    def compute_field(self, box: Box, flicker: float) -> np.ndarray:
        """Return the complex field within `box`. `flicker` is the relative error of the phase."""
        expanded_box = self._expand_box(box)
        phase = self._phase[expanded_box] * np.float32(1 + flicker)
        for taps in self._taps:  # crosstalk, down the rows and then, transposed, along them
            smoothed = phase.copy()
            for step in range(1, _CROSSTALK_RADIUS_PX + 1):
                coupling = taps[step] * (phase[step:] - phase[:-step])
                smoothed[:-step] += coupling
                smoothed[step:] -= coupling
            phase = np.ascontiguousarray(smoothed.T)
        phase = phase[tuple(slice(b.start - w.start, b.stop - w.start) for b, w in zip(box, expanded_box, strict=True))]
        field = np.empty(phase.shape, np.complex64)
        field.real, field.imag = np.cos(phase), np.sin(phase)
        field *= np.float32(np.sqrt(1 - abs(self._panel.unmodulated) ** 2))
        field += self._panel.unmodulated
        field *= self._panel.illumination[box]
        return field

    def _expand_box(self, box: Box) -> Box:
        shape: tuple[int, ...] = self._levels.shape
        rows, columns = (
            slice(max(side.start - _CROSSTALK_RADIUS_PX, 0), min(side.stop + _CROSSTALK_RADIUS_PX, size))
            for side, size in zip(box, shape, strict=True)
        )
        return rows, columns

    def _advance_time(self, now_s: float) -> None:
        while self._pending_writes and self._pending_writes[0][0] <= now_s:
            start_s, box, target_phase = self._pending_writes.popleft()
            self._relax_phase(start_s)
            self._target_phase[box] = target_phase
            self._unsettled_box, self._time_s = merge_boxes(self._unsettled_box, box), max(start_s, self._time_s)
        self._relax_phase(now_s)

    def _relax_phase(self, now_s: float) -> None:
        elapsed_s, box = now_s - self._time_s, self._unsettled_box
        if box is None or elapsed_s <= 0:
            return
        residual_rad = self._phase[box] - self._target_phase[box]
        rise, fall = (np.float32(np.exp(-elapsed_s / tau)) for tau in (self._panel.rise_s, self._panel.fall_s))
        residual_rad = rise * residual_rad + (fall - rise) * np.maximum(residual_rad, 0)
        self._changed_box, self._time_s = merge_boxes(self._changed_box, box), now_s
        is_unsettled = np.abs(residual_rad) > 1e-3
        self._phase[box] = self._target_phase[box] + residual_rad * is_unsettled
        rows, columns = np.flatnonzero(is_unsettled.any(axis=1)), np.flatnonzero(is_unsettled.any(axis=0))
        top, side = box[0].start, box[1].start
        self._unsettled_box = None
        if rows.size:
            self._unsettled_box = (
                slice(top + rows[0], top + rows[-1] + 1),
                slice(side + columns[0], side + columns[-1] + 1),
            )
