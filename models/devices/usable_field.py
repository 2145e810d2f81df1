"""The usable field: the part of the sensor that light from the SLM can reach."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from holo_lab.core.records import Roi
from holo_lab.core.storage import Array, stored_record


@stored_record()
@dataclass(frozen=True)
class UsableField:
    """The region that no iris, knife edge or zero-order block covers, as a signed distance map over the sensor.

    The sensor's edge is not a boundary: a position beyond it has the value of the nearest cell.

    Attributes:
        clearance_px: (rows, columns) distance from each cell's centre to the boundary, negative outside the field.
        cell_px: The side of a cell, in sensor pixels. The first cell starts at the sensor's first pixel.
    """

    clearance_px: Array
    cell_px: int

    @classmethod
    def from_mask(cls, is_usable: np.ndarray, cell_px: int) -> Self:
        """Return the field of the boolean (rows, columns) mask `is_usable`, whose cells have a side of `cell_px`."""
        if is_usable.all() or not is_usable.any():
            distance = np.where(is_usable, 1.0, -1.0) * np.hypot(*is_usable.shape)
        else:
            inside, outside = map(scipy.ndimage.distance_transform_edt, (is_usable, ~is_usable))
            distance = np.where(is_usable, inside - 0.5, 0.5 - outside)
        return cls(clearance_px=(distance * cell_px).astype(np.float32), cell_px=cell_px)

    @property
    def area_fraction(self) -> float:
        """The fraction of the sensor that is in the field."""
        return float(np.mean(self.clearance_px > 0))

    @property
    def bounding_box(self) -> Roi:
        """The smallest rectangle of sensor pixels that holds the field."""
        rows, columns = np.nonzero(self.clearance_px > 0)
        cells = columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1
        return Roi(*(int(count) * self.cell_px for count in cells))

    def compute_clearance(self, sensor_xy: np.ndarray) -> np.ndarray:
        """Return the distance (...) in pixels from `sensor_xy` (..., 2) to the boundary, negative outside the field."""
        indices = (np.reshape(sensor_xy, (-1, 2)).T[::-1] + 0.5) / self.cell_px - 0.5
        clearance_px = scipy.ndimage.map_coordinates(self.clearance_px, indices, order=1, mode="nearest")
        return clearance_px.reshape(np.shape(sensor_xy)[:-1])

    def contains_points(self, sensor_xy: np.ndarray, margin_px: float | np.ndarray = 0.0) -> np.ndarray:
        """Return whether each of `sensor_xy` (..., 2) is inside the field by more than `margin_px`."""
        return self.compute_clearance(sensor_xy) > margin_px

    def compute_half_width(self, sensor_xy: np.ndarray, px_per_unit: np.ndarray) -> np.ndarray:
        """Return the half-width (...) of the largest square inside the field about each of `sensor_xy` (..., 2).

        The square is in coordinates that `px_per_unit` (2, 2) maps to the sensor. The result is infinite with no stop.
        """
        is_boundary = (self.clearance_px < 0) & (self.clearance_px > -1.5 * self.cell_px)
        boundary_xy = (np.argwhere(is_boundary)[:, ::-1] + 0.5) * self.cell_px - 0.5
        to_units = np.linalg.inv(px_per_unit).T
        distance = scipy.spatial.KDTree(boundary_xy @ to_units).query(sensor_xy @ to_units, p=np.inf)[0]
        return np.where(self.contains_points(sensor_xy), distance, 0.0)

    def restrict_to(self, is_included: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Return the part of the field where `is_included`, a function of sensor positions (..., 2), is true."""
        cell_xy = (np.moveaxis(np.indices(self.clearance_px.shape)[::-1], 0, -1) + 0.5) * self.cell_px - 0.5
        return self.from_mask((self.clearance_px > 0) & is_included(cell_xy), self.cell_px)

    def compute_window_mask(self, window: Roi, margin_px: float = 0.0) -> np.ndarray:
        """Return whether each pixel of `window` is inside the field by more than `margin_px`, in its shape."""
        y, x = np.mgrid[window.slices]
        return self.contains_points(np.stack([x, y], axis=-1), margin_px)

    def contains_window(self, window: Roi, margin_px: float = 0.0) -> bool:
        """Return whether all of `window` is inside the field by more than `margin_px`."""
        return bool(self.compute_window_mask(window, margin_px).all())

    def compute_outlines(self) -> list[np.ndarray]:
        """Return the boundary as polylines (n, 2) of sensor (x, y). There are none if no stop covers the sensor."""
        from skimage.measure import find_contours  # slow to import

        return [(contour[:, ::-1] + 0.5) * self.cell_px - 0.5 for contour in find_contours(self.clearance_px, 0)]
