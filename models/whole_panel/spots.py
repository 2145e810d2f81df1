"""A validated list of spots, and constructors for regular arrays."""

from dataclasses import astuple, dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from holo_lab.core.errors import InputError
from holo_lab.core.storage import Array, stored_record

MAX_SPOT_COUNT = 20_000
MAX_CHARGE = 100
MAX_DISTINCT_CHARGE_COUNT = 32
_MAX_COORDINATE = 1e7
_MAX_WEIGHT = 1e12
"""The solver's amplitudes have single precision."""
_MAX_WEIGHT_RATIO = 1e6


@stored_record()
@dataclass(frozen=True)
class Spots:
    """Spot positions, depths, weights and charges. Create them with `at`, `square`, `hexagonal` or `ring`."""

    xy: Array
    """(n, 2), in sensor pixels."""
    z: Array
    """(n,): defocus, in waves at the edge of the SLM's inscribed circle."""
    weight: Array
    """(n,): relative power."""
    charge: Array
    """(n,): the topological charge of a vortex, or 0."""

    def __len__(self) -> int:
        return len(self.xy)

    def __getitem__(self, index: np.ndarray) -> "Spots":
        return Spots(xy=self.xy[index], z=self.z[index], weight=self.weight[index], charge=self.charge[index])

    def __repr__(self) -> str:
        if not len(self):
            return "Spots(count=0)"
        columns = {"x": self.xy[:, 0], "y": self.xy[:, 1], "z": self.z, "weight": self.weight, "charge": self.charge}
        ranges = (
            f"{name}={values.min():g}" + (f"..{values.max():g}" if np.ptp(values) else "")
            for name, values in columns.items()
        )
        return f"Spots(count={len(self)}, {', '.join(ranges)})"

    def append_spots(self, other: "Spots") -> "Spots":
        """Return these spots followed by `other`, validated as by `at`."""
        return Spots.at(*(np.concatenate(pair) for pair in zip(astuple(self), astuple(other), strict=True)))

    def shift_positions(self, offset_xy: np.ndarray) -> "Spots":
        """Return a copy shifted by `offset_xy` sensor pixels, of shape (2,) or (n, 2)."""
        return replace(self, xy=self.xy + offset_xy)

    @classmethod
    def at(cls, xy: ArrayLike, z: ArrayLike = 0.0, weight: ArrayLike = 1.0, charge: ArrayLike = 0) -> "Spots":
        """Create spots at the given positions. `z`, `weight` and `charge` are scalars, or have one value per spot.

        Args:
            xy: Pairs (x, y), in sensor pixels.
            z: Defocus, in waves at the edge of the SLM's inscribed circle.
            weight: Relative power, above 0.
            charge: The integer topological charge of a vortex.
        """
        try:
            points = np.array(xy, float, ndmin=2)
            depths, weights, charges = (np.broadcast_to(np.array(v, float), len(points)) for v in (z, weight, charge))
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(
                "xy must be pairs of numbers (x, y), and z, weight and charge must be scalars or one value per spot."
            ) from error
        if points.ndim != 2 or points.shape[1] != 2:
            raise InputError(f"xy has shape {points.shape}. Give one or more pairs (x, y).")
        _check_spot_count(len(points))
        is_finite = (np.abs(points) < _MAX_COORDINATE).all(axis=1) & (np.abs(depths) < _MAX_COORDINATE)
        is_valid_charge = (np.abs(charges) <= MAX_CHARGE) & (charges == np.rint(charges))
        for is_invalid, requirement in (
            (~is_finite, "a finite position"),
            (~np.isfinite(weights) | ~(weights > 0), "a weight above 0"),
            ((weights > _MAX_WEIGHT) | (weights < 1 / _MAX_WEIGHT), "a weight of 1e-12 to 1e12; weights are relative"),
            (weights < weights.max() / _MAX_WEIGHT_RATIO, "at least a millionth of the largest weight"),
            (~is_valid_charge, f"an integer charge within ±{MAX_CHARGE}"),
        ):
            if is_invalid.any():
                x, y = points[is_invalid.argmax()]
                raise InputError(f"Spot {is_invalid.argmax() + 1}, at ({x:g}, {y:g}), needs {requirement}.")
        if (charge_count := len(np.unique(charges))) > MAX_DISTINCT_CHARGE_COUNT:
            raise InputError(
                f"The spots have {charge_count} distinct charges. Use at most {MAX_DISTINCT_CHARGE_COUNT}."
            )
        return cls(xy=points, z=depths.copy(), weight=weights.copy(), charge=charges.astype(np.int32))

    @classmethod
    def square(cls, columns: int, rows: int, pitch: float, centre_xy: ArrayLike, angle_deg: float = 0.0) -> "Spots":
        """Create a `columns` × `rows` square array in row-major order, rotated by `angle_deg`.

        `pitch` and `centre_xy` are in sensor pixels.
        """
        column, row = _compute_grid_indices(columns, rows)
        return _transform_points(column + 1j * row, pitch, centre_xy, angle_deg)

    @classmethod
    def hexagonal(cls, columns: int, rows: int, pitch: float, centre_xy: ArrayLike, angle_deg: float = 0.0) -> "Spots":
        """Create a hexagonal array, whose odd rows are shifted by half a `pitch`. The arguments are as for `square`."""
        column, row = _compute_grid_indices(columns, rows)
        return _transform_points(column + row % 2 / 2 + 1j * row * np.sqrt(3) / 2, pitch, centre_xy, angle_deg)

    @classmethod
    def ring(cls, count: int, radius: float, centre_xy: ArrayLike, angle_deg: float = 0.0) -> "Spots":
        """Create `count` spots on a circle, starting at `angle_deg`. `radius` and `centre_xy` are in sensor pixels."""
        _check_spot_count(count)
        return _transform_points(np.exp(2j * np.pi * np.arange(count) / count), radius, centre_xy, angle_deg)


def compute_spread(power: np.ndarray, weight: np.ndarray) -> float | None:
    """Return standard deviation / mean of `power` / `weight` over the finite powers, or None if it is undefined."""
    normalized = (power / weight)[np.isfinite(power)]
    return float(normalized.std() / normalized.mean()) if normalized.size and normalized.mean() > 0 else None


def _check_spot_count(count: int) -> None:
    if not 1 <= count <= MAX_SPOT_COUNT:
        raise InputError(f"The spot count is {count:,}. It must be 1 to {MAX_SPOT_COUNT:,}.")


def _compute_grid_indices(column_count: int, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    _check_spot_count(max(column_count, 0) * row_count)
    row, column = np.divmod(np.arange(column_count * row_count), column_count)
    return column, row


def _transform_points(points: np.ndarray, scale: float, centre_xy: ArrayLike, angle_deg: float) -> Spots:
    """Centre, scale and rotate `points`, which are given as x + iy."""
    if not 0 < scale < _MAX_COORDINATE:
        raise InputError(f"The array's pitch or radius is {scale:g}. Give a finite distance above 0.")
    points = (points - points.mean()) * scale * np.exp(1j * np.radians(angle_deg))
    return Spots.at(np.column_stack([points.real, points.imag]) + np.asarray(centre_xy))
