"""The window of the object's spectrum that each frame measures.

Vectors are (row, column). Spatial frequencies are in cycles per frame pixel.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.spatial import KDTree

from holo_lab.core.errors import InputError

BRIGHT_FIELD_MAX_RADII = 1.05
"""The largest window offset, in pupil radii, at which unscattered light may reach the camera."""
MAX_SOURCE_COUNT = 4096
_MAX_OBJECT_PIXEL_COUNT, _MAX_UPSAMPLING = 2**28, 32


class LedArrayPose(NamedTuple):
    """The offset, rotation and height of an LED array, relative to its nominal geometry."""

    row_m: float = 0.0
    column_m: float = 0.0
    rotation_rad: float = 0.0
    """From the column axis towards the row axis."""
    height_ratio: float = 1.0


@dataclass(frozen=True, kw_only=True, repr=False)
class ScanGeometry:
    """The illumination of every frame. A source is one LED in one frame.

    A scanned aperture is represented by the LEDs that would give the same frames.
    """

    positions_m: np.ndarray
    """(sources, 2) from the optical axis."""
    height_m: float
    wavelength_m: float
    pixel_m: float
    """The size of a frame pixel at the sample."""
    na: float | None
    """The objective's numerical aperture, or None if it must be measured."""
    source_frame_index: np.ndarray
    """(sources,) the frame that each source illuminates, in ascending order."""

    def __repr__(self) -> str:
        return (
            f"ScanGeometry({len(self.positions_m)} LEDs in {self.frame_count} frames, na={self.na}, "
            f"wavelength_m={self.wavelength_m:g}, pixel_m={self.pixel_m:g}, height_m={self.height_m:g})"
        )

    @classmethod
    def from_apertures(
        cls, centres: np.ndarray, radius: float, wavelength_m: float = 5e-7, pixel_m: float = 5e-6
    ) -> "ScanGeometry":
        """Return the geometry of a circular aperture of `radius` at `centres` (frames, 2), in cycles per pixel."""
        sines, height_m = centres * wavelength_m / pixel_m, 0.1
        return cls(
            positions_m=height_m * sines / np.sqrt(1 - (sines**2).sum(axis=1, keepdims=True)),
            height_m=height_m,
            wavelength_m=wavelength_m,
            pixel_m=pixel_m,
            na=radius * wavelength_m / pixel_m,
            source_frame_index=np.arange(len(centres)),
        )

    @property
    def frame_count(self) -> int:
        """The number of frames."""
        return int(self.source_frame_index[-1]) + 1

    @property
    def source_count(self) -> int:
        """The number of LEDs, summed over all frames."""
        return len(self.source_frame_index)

    @property
    def is_multiplexed(self) -> bool:
        """Whether any frame has more than one LED."""
        return self.source_count > self.frame_count

    @property
    def pupil_radius(self) -> float:
        """The pupil's radius in cycles per pixel. Requires `na`."""
        assert self.na is not None
        return self.na * self.pixel_m / self.wavelength_m

    @property
    def window_centres(self) -> np.ndarray:
        """(sources, 2) the centre of each window: +position / (distance · wavelength), in cycles per pixel."""
        distance_m = np.sqrt((self.positions_m**2).sum(axis=1, keepdims=True) + self.height_m**2)
        return self.positions_m / distance_m * (self.pixel_m / self.wavelength_m)

    @property
    def off_axis_radii(self) -> np.ndarray:
        """(frames,) the offset of each frame's innermost window, in pupil radii. Below 1 is bright field."""
        first_sources = np.searchsorted(self.source_frame_index, np.arange(self.frame_count))
        return np.minimum.reduceat(np.hypot(*self.window_centres.T), first_sources) / self.pupil_radius

    @property
    def metres_per_cycle(self) -> float:
        """The displacement of a paraxial LED that shifts its window by one cycle per pixel."""
        return self.height_m * self.wavelength_m / self.pixel_m

    @property
    def overlap(self) -> float:
        """The median fraction of a window's area that overlaps its nearest neighbour."""
        centres = np.unique(self.window_centres, axis=0)
        if len(centres) < 2:
            return 0.0
        spacing = float(np.median(KDTree(centres).query(centres, 2)[0][:, 1]))
        return compute_overlap_fraction(spacing / (2 * self.pupil_radius))

    @property
    def upsampling(self) -> int:
        """The smallest even ratio of object pixels to frame pixels whose spectrum contains every window."""
        return 2 * max(1, int(np.ceil(np.abs(self.window_centres).max() + self.pupil_radius - 0.02)))

    def validate_geometry(self, shape: tuple[int, ...]) -> None:
        """Raise `InputError` unless a stack of `shape` (frames, rows, columns) can be reconstructed."""
        frame_count, frame_px = shape[0], min(shape[1:])
        if self.frame_count != frame_count:
            raise InputError(
                f"There are {frame_count} frames, but LEDs for {self.frame_count}. "
                "Check the list of LEDs, and that the stack is complete."
            )
        if frame_px < 16 or self.source_count > MAX_SOURCE_COUNT:
            raise InputError(
                f"Cannot use {self.source_count} LEDs and frames of shape {shape[1:]}. "
                f"Give at most {MAX_SOURCE_COUNT} LEDs, and frames of at least 16 pixels a side."
            )
        # Most failures below come from a length in the wrong unit.
        units_hint = "Check the units of the wavelength, the pixel size, and the LED positions and height."
        if self.na and not 2 / frame_px <= self.pupil_radius <= 1.5:
            raise InputError(
                f"The pupil would be {2 * self.pupil_radius * frame_px:.3g} pixels wide in a frame of {frame_px}; "
                f"the valid range is 4 to {3 * frame_px}. {units_hint}"
            )
        if frame_count > 1 and np.ptp(self.window_centres, axis=0).max() * frame_px < 1:
            raise InputError(f"All LEDs illuminate the sample from the same direction. {units_hint}")
        upsampling = (self if self.na else self.with_pupil_radius(0.1)).upsampling
        if upsampling > _MAX_UPSAMPLING or upsampling**2 * shape[1] * shape[2] > _MAX_OBJECT_PIXEL_COUNT:
            raise InputError(
                f"The object would be {upsampling} times as wide as frames of shape {shape[1:]}; the limits are "
                f"{_MAX_UPSAMPLING} times, and 16384² pixels. Crop the frames. {units_hint}"
            )
        if self.na and (min_radii := self.off_axis_radii.min()) > 1.5:
            raise InputError(
                f"No LED is in the bright field: the nearest is {min_radii:.1f} pupil radii off axis, and the limit "
                f"is 1.5. Give the LED positions relative to the optical axis. {units_hint}"
            )

    def refract_through_slide(self, thickness_m: float, refractive_index: float) -> "ScanGeometry":
        """Return the apparent LED positions through a slide whose underside is `height_m` from the LEDs."""
        true_m = apparent_m = np.hypot(*self.positions_m.T)
        for _ in range(8):
            denominator = np.sqrt((refractive_index**2 - 1) * apparent_m**2 + (refractive_index * self.height_m) ** 2)
            scale = self.height_m / (self.height_m + thickness_m * self.height_m / denominator)
            apparent_m = true_m * scale
        return replace(self, positions_m=self.positions_m * scale[:, None])

    def with_pupil_radius(self, radius: float) -> "ScanGeometry":
        """Return a copy whose NA gives a pupil of `radius` cycles per pixel."""
        return replace(self, na=radius * self.wavelength_m / self.pixel_m)

    def apply_pose(self, pose: LedArrayPose) -> "ScanGeometry":
        """Return a copy with the LED array rotated about the axis, then shifted and raised, by `pose`."""
        rotated = (self.positions_m[:, 1] + 1j * self.positions_m[:, 0]) * np.exp(1j * pose.rotation_rad)
        positions_m = np.stack([rotated.imag + pose.row_m, rotated.real + pose.column_m], axis=1)
        return replace(self, positions_m=positions_m, height_m=self.height_m * pose.height_ratio)

    def compute_pose_from(self, nominal: "ScanGeometry") -> LedArrayPose:
        """Return the least-squares pose that transforms `nominal` into this geometry."""
        before, after = (scan.positions_m @ [1j, 1] for scan in (nominal, self))
        rotation = np.exp(1j * np.angle(np.vdot(before - before.mean(), after - after.mean())))
        offset = after.mean() - rotation * before.mean()
        return LedArrayPose(
            row_m=float(offset.imag),
            column_m=float(offset.real),
            rotation_rad=float(np.angle(rotation)),
            height_ratio=self.height_m / nominal.height_m,
        )

    def select_frames(self, frame_indices: np.ndarray) -> "ScanGeometry":
        """Return the geometry of the frames `frame_indices`, which must ascend."""
        is_selected = np.isin(self.source_frame_index, frame_indices)
        return replace(
            self,
            positions_m=self.positions_m[is_selected],
            source_frame_index=np.searchsorted(frame_indices, self.source_frame_index[is_selected]),
        )

    def count_covering_windows(self, size: int, upsampling: int | None = None) -> np.ndarray:
        """Return the number of windows at each point of the object's spectrum, on a centred (size, size) grid."""
        axis = (np.arange(size) - size // 2) * (upsampling or self.upsampling) / size
        masks = [(axis[:, None] - y) ** 2 + (axis - x) ** 2 <= self.pupil_radius**2 for y, x in self.window_centres]
        return np.sum(masks, axis=0)


def compute_step_for_overlap(overlap: float) -> float:
    """Return the distance, in diameters, at which two discs overlap by the area fraction `overlap`."""
    return brentq(lambda step: compute_overlap_fraction(step) - overlap, 0, 1)


def compute_overlap_fraction(step: float) -> float:
    """Return the area fraction by which two discs overlap when they are `step` diameters apart."""
    step = min(step, 1.0)
    return float(2 / np.pi * (np.arccos(step) - step * np.sqrt(1 - step**2)))
