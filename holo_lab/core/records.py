"""Small records that drivers, models and stored data share."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from holo_lab.core.storage import Array, stored_record

SIMULATED_DRIVER = "simulated"
NO_CAMERA_DRIVER = "none"


class Roi(NamedTuple):
    """A rectangle of pixels, on the sensor or on the panel."""

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def from_centre(cls, centre_xy: np.ndarray, size: int, shape: tuple[int, int]) -> "Roi":
        """Return the square of `size` pixels nearest to `centre_xy`, clipped to an array of `shape` (rows, columns)."""
        width, height = min(size, shape[1]), min(size, shape[0])
        x = np.clip(round(centre_xy[0] - (width - 1) / 2), 0, shape[1] - width)
        y = np.clip(round(centre_xy[1] - (height - 1) / 2), 0, shape[0] - height)
        return cls(int(x), int(y), width, height)

    @classmethod
    def from_shape(cls, shape: tuple[int, int]) -> "Roi":
        """Return the rectangle that covers an array of `shape` (rows, columns)."""
        return cls(0, 0, shape[1], shape[0])

    @property
    def shape(self) -> tuple[int, int]:
        """(rows, columns)."""
        return self.height, self.width

    @property
    def slices(self) -> tuple[slice, slice]:
        """The index of the rectangle in a (row, column) array."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    @property
    def centre_xy(self) -> np.ndarray:
        """The centre (x, y), with pixel centres at integers."""
        return np.array([self.x + (self.width - 1) / 2, self.y + (self.height - 1) / 2])

    def is_within(self, shape: tuple[int, int]) -> bool:
        """Return whether the rectangle is non-empty and inside an array of `shape` (rows, columns)."""
        return 0 <= self.x < self.x + self.width <= shape[1] and 0 <= self.y < self.y + self.height <= shape[0]


@stored_record()
@dataclass(frozen=True)
class BenchIdentity:
    """The identity of a bench. It excludes driver options: the reference measurement detects other changes."""

    slm_driver: str
    camera_driver: str
    panel_shape: tuple[int, int]
    panel_bits: int
    sensor_shape: tuple[int, int]
    sensor_bits: int
    wavelength_nm: float

    @property
    def simulated(self) -> bool:
        """Whether the frames come from the simulator."""
        return self.camera_driver == SIMULATED_DRIVER

    def __str__(self) -> str:
        camera = f"{self.camera_driver} camera {self.sensor_shape[1]}x{self.sensor_shape[0]} ({self.sensor_bits} bit)"
        return (
            f"{self.slm_driver} SLM {self.panel_shape[1]}x{self.panel_shape[0]} ({self.panel_bits} bit), "
            f"{'no camera' if self.camera_driver == NO_CAMERA_DRIVER else camera}, {self.wavelength_nm:g} nm"
        )


@stored_record("SlmCorrection")
@dataclass(frozen=True, kw_only=True)
class SlmCorrectionIdentity:
    """The correction between the bench and the SLM's driver, on which every measured phase depends.

    Attributes:
        two_pi_level: The value in bench.toml.
        flatness_sha256: The digest of the contents of `flatness_file`.
        flatness_reading: The `FlatnessReading` of that file.
    """

    two_pi_level: int | None
    flatness_sha256: str | None
    flatness_reading: str


@stored_record(saturation_counts="ceiling_counts", hot_pixel_xy="hot_xy")
@dataclass(frozen=True)
class Readout:
    """The camera settings of a calibration, and the conversion of raw frames to counts above the dark level."""

    roi: Roi
    exposure_s: float
    dark_counts: float
    dark_noise_counts: float
    saturation_counts: float
    """The lowest saturated raw value. It can be below the bit depth's maximum."""
    hot_pixel_xy: Array
    """(n, 2) sensor coordinates of hot pixels."""
    exposure_step_s: float = 0.0
    """See `Bench.exposure_step_s`."""

    @property
    def full_scale(self) -> float:
        """The maximum value of an image, in counts above the dark level."""
        return self.saturation_counts - self.dark_counts

    @cached_property
    def _hot_pixel_neighbours(self) -> list[tuple[int, int, np.ndarray, np.ndarray]]:
        """For each hot pixel in the ROI: its row, its column, and the rows and columns of its valid neighbours."""
        hot_pixels = {(y - self.roi.y, x - self.roi.x) for x, y in self.hot_pixel_xy.tolist()}
        entries = []
        for row, column in hot_pixels:
            if not Roi(column, row, 1, 1).is_within(self.roi.shape):
                continue
            neighbours = [
                (row + row_step, column + column_step) for row_step in (-1, 0, 1) for column_step in (-1, 0, 1)
            ]
            valid = [
                index
                for index in neighbours
                if index not in hot_pixels and Roi(index[1], index[0], 1, 1).is_within(self.roi.shape)
            ]
            if valid:
                rows, columns = np.array(valid).T
                entries.append((row, column, rows, columns))
        return entries

    def convert_to_counts(self, raw: np.ndarray) -> np.ndarray:
        """Return `raw` frames (..., height, width) as float32 counts above the dark level, hot pixels interpolated."""
        image = raw.astype(np.float32) - np.float32(self.dark_counts)
        for row, column, rows, columns in self._hot_pixel_neighbours:
            image[..., row, column] = image[..., rows, columns].mean(axis=-1)
        return image

    def is_saturated(self, image: np.ndarray) -> bool:
        """Return whether `image`, in counts, is clipped. A single pixel is ignored, as a hot pixel or a cosmic ray."""
        return int(np.count_nonzero(image >= self.full_scale - 0.01)) > 1
