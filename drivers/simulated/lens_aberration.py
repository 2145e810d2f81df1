"""A lens with distortion and field-dependent aberration."""

import numpy as np

from holo_lab.drivers.simulated.parameters import LensParameters

_FIELD_NODE_COUNT, _PUPIL_NODE_COUNT = 9, 24
_TOLERANCE = 2e-3
"""The RMS field error caused by truncating the decomposition."""


def _compute_chebyshev_nodes(axis: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` Chebyshev nodes over `axis`, and the matrix that interpolates from them to `axis`."""
    from scipy.interpolate import BarycentricInterpolator  # deferred: 0.25 s, which an ideal lens does not need

    nodes = axis[0] + (axis[-1] - axis[0]) * (1 - np.cos(np.linspace(0, np.pi, count))) / 2
    weights = (-1.0) ** np.arange(count) * np.r_[0.5, np.ones(count - 2), 0.5]
    return nodes, BarycentricInterpolator(nodes, np.eye(count), wi=weights)(axis).astype(np.complex64)


class AberratedLens:
    """A lens with the parameters `errors`. `illumination`, the field on the SLM, weights the decomposition."""

    def __init__(self, errors: LensParameters, illumination: np.ndarray) -> None:
        self.errors, shape = errors, illumination.shape
        (rows, self._to_rows), (columns, self._to_columns) = (
            _compute_chebyshev_nodes(np.arange(n), _PUPIL_NODE_COUNT) for n in shape
        )
        y, x = (
            (coordinates - (size - 1) / 2) / (min(shape) / 2)
            for coordinates, size in zip((rows, columns), shape, strict=True)
        )
        self._pupil = (x + 1j * y[:, None]).ravel()
        area = np.outer(np.gradient(rows), np.gradient(columns))
        self._pupil_weights = (
            np.abs(illumination[np.ix_(rows.astype(int), columns.astype(int))]) * np.sqrt(area)
        ).ravel()
        self._pupil_weights /= np.linalg.norm(self._pupil_weights)

    def remove_distortion(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sensor coordinates at which an ideal lens would image the points (`x`, `y`)."""
        errors = self.errors
        u, v = (x - errors.axis_xy[0]) / errors.radius_px, (y - errors.axis_xy[1]) / errors.radius_px
        stretch = errors.barrel * (u**2 + v**2) + errors.keystone_xy[0] * u + errors.keystone_xy[1] * v
        return x + stretch * u * errors.radius_px, y + stretch * v * errors.radius_px

    def compute_aberration(self, sensor_xy: np.ndarray, pupil: np.ndarray, px_per_cycle: np.ndarray) -> np.ndarray:
        """Return the phase in radians, of shape (positions, points).

        Args:
            sensor_xy: Sensor positions in pixels, of shape (positions, 2).
            pupil: SLM points x + iy in radii of its inscribed circle, of shape (points,).
            px_per_cycle: See `PointingParameters`.
        """
        errors = self.errors
        rotation = np.linalg.inv(px_per_cycle) * np.sqrt(abs(np.linalg.det(px_per_cycle)))
        field_height = ((sensor_xy - errors.axis_xy) / errors.radius_px @ rotation.T @ np.array([1, 1j]))[:, None]
        projection, r2 = field_height.conj() * pupil, np.abs(pupil) ** 2
        defocus = (
            errors.curvature_rad * np.abs(field_height) ** 2 + (field_height * complex(*errors.focal_tilt_xy_rad)).real
        )
        return (
            defocus * (r2 - 0.5)
            + errors.astigmatism_rad * (projection**2).real
            + errors.coma_rad * (r2 - 1) * projection.real
        )

    def decompose_aberration(
        self, cycles_y: np.ndarray, cycles_x: np.ndarray, px_per_cycle: np.ndarray, zero_order_xy: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return exp(i·aberration) as the terms (screen on the SLM, weight on the frequency grid) of a low-rank sum.

        `cycles_y` and `cycles_x` are the grid's axes in cycles per SLM pixel. See `PointingParameters` for the rest.
        """
        (nodes_y, to_y), (nodes_x, to_x) = (
            _compute_chebyshev_nodes(cycles_y, _FIELD_NODE_COUNT),
            _compute_chebyshev_nodes(cycles_x, _FIELD_NODE_COUNT),
        )
        positions_xy = np.stack(np.meshgrid(nodes_x, nodes_y), axis=-1).reshape(-1, 2) @ px_per_cycle.T + zero_order_xy
        exact = np.exp(1j * self.compute_aberration(positions_xy, self._pupil, px_per_cycle))
        weighted = exact * self._pupil_weights
        eigenvalues, eigenvectors = np.linalg.eigh(weighted @ weighted.conj().T)
        eigenvectors = eigenvectors[:, np.cumsum(eigenvalues) > _TOLERANCE**2 * len(positions_xy)].T
        return [
            (
                self._to_rows @ screen.reshape(_PUPIL_NODE_COUNT, -1).astype(np.complex64) @ self._to_columns.T,
                to_y @ eigenvector.reshape(_FIELD_NODE_COUNT, -1).astype(np.complex64) @ to_x.T,
            )
            for eigenvector, screen in zip(eigenvectors, eigenvectors.conj() @ exact, strict=True)
        ]
