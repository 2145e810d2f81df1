"""Frames for the live view, and their snapshots."""

import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np

from holo_lab.app.workspace.paths import Workspace
from holo_lab.calibration.common.auto_exposure import SATURATED, ExposurePolicy, scale_exposure
from holo_lab.core.records import BenchIdentity, Readout, Roi
from holo_lab.core.storage import write_atomically
from holo_lab.drivers.bench import Bench
from holo_lab.drivers.protocols import WallClock

_SATURATED_FRACTION = 0.97
_EXPOSURE_POLICY = ExposurePolicy(
    target_fraction=0.75, min_fraction=0.5, max_fraction=0.92, saturation_divisor=5, max_step_factor=7.5
)


@dataclass(frozen=True, eq=False)
class LiveFrame:
    """A raw frame and its sensor window."""

    raw: np.ndarray
    window: Roi
    exposure_s: float | None = None
    """None for a frame that a job captured."""
    displayed_levels: np.ndarray | None = None
    """The displayed hologram, or None if the SLM had not settled."""

    def crop_raw(self, roi: Roi) -> np.ndarray | None:
        """Return the raw pixels of `roi`, in sensor coordinates, or None if the window does not contain it."""
        crop = Roi(roi.x - self.window.x, roi.y - self.window.y, roi.width, roi.height)
        return self.raw[crop.slices] if crop.is_within(self.raw.shape) else None

    def convert_to_counts(self, readout: Readout) -> np.ndarray | None:
        """Return `readout.roi` in counts above the dark level, or None if the window does not contain it."""
        raw = self.crop_raw(readout.roi)
        return None if raw is None else readout.convert_to_counts(raw)

    def remove_hot_pixels(self, readout: Readout | None) -> np.ndarray:
        """Return the raw frame with each known hot pixel replaced by its neighbour, since it resembles a trap."""
        if readout is None:
            return self.raw
        raw, xy = self.raw.copy(), readout.hot_pixel_xy - self.window[:2]
        x, y = xy[((xy >= 0) & (xy < self.window[2:])).all(axis=1)].T
        raw[y, x] = raw[y, np.abs(x - 1)]
        return raw

    def count_saturated_pixels(self, bench: BenchIdentity, readout: Readout | None) -> int:
        """Count saturated pixels, within the ROI if there is one: the zero order outside it is usually saturated."""
        if readout and (image := self.convert_to_counts(readout)) is not None:
            return int(np.count_nonzero(image >= readout.full_scale - 0.01)) * readout.is_saturated(image)
        is_saturated = self.remove_hot_pixels(readout) >= get_saturation_level(bench, readout)
        if readout is None:  # The hot pixels are not known yet, so pixels without a saturated neighbour count as hot.
            padded = np.pad(is_saturated, 1)
            is_saturated &= padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]
        return int(np.count_nonzero(is_saturated))


def get_saturation_level(bench: BenchIdentity, readout: Readout | None) -> int:
    """Return the lowest raw value that counts as saturated."""
    return int(np.ceil(readout.saturation_counts)) if readout else 2**bench.sensor_bits - 1


def capture_live_frame(bench: Bench, window: Roi | None, exposure_s: float, is_playing: bool = False) -> LiveFrame:
    """Capture `window`, by default the whole sensor, without waiting for settling.

    In virtual time it does wait, since no time passes otherwise, unless a sequence `is_playing` on that clock.
    """
    window = window or Roi.from_shape(bench.identity.sensor_shape)
    may_skip_settling = is_playing or isinstance(bench.clock, WallClock)
    is_unsettled = may_skip_settling and bench.clock.now() < bench.shown_at_s + bench.settle_s
    raw = bench.capture_frame(window, exposure_s, delay_s=0 if is_unsettled else None)
    return LiveFrame(
        raw=raw, window=window, exposure_s=exposure_s, displayed_levels=None if is_unsettled else bench.levels
    )


def compute_next_exposure(
    frame: LiveFrame, dark_counts: float, saturation_counts: float, excluded_square: tuple[float, float, float] | None
) -> float:
    """Return the exposure in seconds for the next frame of the live view.

    Args:
        frame: The latest frame.
        dark: The dark level in raw counts.
        top: The saturation level in raw counts.
        ignored: (x, y, half width) in sensor pixels of a square that may saturate.
    """
    assert frame.exposure_s
    filtered = np.minimum(frame.raw[:, 1:], frame.raw[:, :-1])  # removes isolated hot pixels
    if excluded_square:
        x, y, half_width = excluded_square[0] - frame.window.x, excluded_square[1] - frame.window.y, excluded_square[2]
        left, right, upper, lower = (
            max(round(edge), 0) for edge in (x - half_width, x + half_width, y - half_width, y + half_width)
        )
        filtered[upper:lower, left:right] = 0
    fraction = (float(filtered.max(initial=0)) - dark_counts) / (saturation_counts - dark_counts)
    return scale_exposure(frame.exposure_s, SATURATED if fraction > _SATURATED_FRACTION else fraction, _EXPOSURE_POLICY)


def save_snapshot(workspace: Workspace, frame: LiveFrame, bench: BenchIdentity) -> Path:
    """Save the raw frame as a TIFF, with its acquisition metadata in the description, and return the path."""
    import tifffile

    now = datetime.now().astimezone()
    path = workspace.results / "snapshots" / f"{now:%Y%m%d-%H%M%S-%f}.tif"
    metadata = {
        "taken": now.isoformat(timespec="milliseconds"),
        "simulated": bench.simulated,
        "bench": str(bench),
        "window": frame.window,
        "exposure_s": frame.exposure_s,
    }
    with write_atomically(path) as temporary:
        tifffile.imwrite(temporary, frame.raw, description=json.dumps(metadata), metadata=None)
    return path
