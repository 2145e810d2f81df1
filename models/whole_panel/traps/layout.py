"""Classification of spots: which the SLM can address, which the camera can measure, and why the others fail."""

from dataclasses import dataclass

import numpy as np
import scipy

from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.psf import PointSpreadFunction
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.twin import NYQUIST_CYCLES

_MAX_LISTED_SPOT_COUNT = 5
_MIN_SEPARATION_RADII = 1.3
_PLANE_HALF_WIDTH_WAVES, _MAX_PLANE_COUNT = 0.1, 32


@dataclass(frozen=True)
class SpotLayout:
    """The predicted geometry of spots on the sensor. Every array has one entry per spot."""

    is_reachable: np.ndarray
    is_measurable: np.ndarray
    is_blocked: np.ndarray
    """Outside the usable field, as behind an iris."""
    is_on_zero_order: np.ndarray
    plane_z: np.ndarray
    """The depth in waves of the frame that measures each spot, in which the next four arrays hold."""
    centroid_xy: np.ndarray
    """In sensor pixels. It shifts with defocus when the beam is off the SLM's centre."""
    radius_px: np.ndarray
    relative_peak: np.ndarray
    """The peak intensity over that of a focused spot of the same power."""
    is_focused: np.ndarray
    """In focus and not a vortex, so that its centroid can be measured."""
    extent_px: np.ndarray
    """The radius of the spot's light in the camera's own plane."""
    problems: tuple[str, ...]
    """Messages about spots that cannot be produced as requested."""
    notes: tuple[str, ...]
    """Messages about spots that are produced correctly but cannot be measured."""


def compute_layout(
    panel: SlmForwardModel,
    spots: Spots,
    sensor_shape: tuple[int, int] | None,
    blur_px: float = 0.0,
    may_refocus: bool = False,
) -> SpotLayout:
    """Classify `spots` for a camera of `sensor_shape` (rows, columns) and `blur_px`. None means no camera.

    With `may_refocus`, spots at different depths are measured in separate frames, each in its own plane.
    """
    twin, psf = panel.twin, panel.psf
    slope_per_px = 2 * spots.z[:, None] / twin.radius_px**2
    centre_xy, width_xy = twin.beam_moments
    mean_cycles = twin.field.sensor_xy_to_frequency(spots.xy) + slope_per_px * centre_xy
    is_reachable = (np.abs(mean_cycles) + np.abs(slope_per_px) * width_xy).max(axis=1) < NYQUIST_CYCLES
    plane_z = _assign_planes(spots.z) if may_refocus else np.zeros(len(spots))
    centroid_xy = (
        spots.xy + 2 * (spots.z - plane_z)[:, None] / twin.radius_px**2 * centre_xy @ twin.field.px_per_cycle.T
    )

    def compute_discs(z_waves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Depths are quantised logarithmically, so that many spots share few cached discs.
        depths = np.expm1(np.round(np.log1p(np.abs(z_waves)) * 16) / 16)
        disc_px, peak = np.array([psf.get_disc(*key) for key in zip(depths, np.abs(spots.charge), strict=True)]).T
        return np.hypot(disc_px, max(2 * blur_px, 1.0) if sensor_shape else 0), peak

    radius_px, peak = compute_discs(spots.z - plane_z)
    is_focused = peak > 0.7

    is_off_sensor, is_truncated = np.zeros(len(spots), bool), np.ones(len(spots), bool)
    if sensor_shape:
        sensor_size_xy = np.array(sensor_shape[::-1])
        is_off_sensor = ((spots.xy < -0.5) | (spots.xy > sensor_size_xy - 0.5)).any(axis=1)
        is_truncated = np.minimum(centroid_xy, sensor_size_xy - 1 - centroid_xy).min(axis=1) < 0.8 * radius_px
    is_on_zero_order = panel.is_on_zero_order(spots.xy)
    is_blocked = is_reachable & ~twin.field.contains_points(spots.xy)
    min_separation_px = _MIN_SEPARATION_RADII * psf.radius_px
    is_merged = find_merged_spots(psf, spots)

    # The light of other planes is part of a spot's lobe, so only spots in one frame can overlap.
    positions = np.column_stack([centroid_xy, 1e9 * plane_z])
    distance, neighbour = scipy.spatial.KDTree(positions).query(positions, min(9, len(spots) + 1))
    index = np.arange(len(spots))[:, None]
    is_pair = np.isfinite(distance) & (neighbour != index)
    neighbour = np.where(is_pair, neighbour, index)
    discs_overlap = distance < 0.8 * (radius_px[index] + radius_px[neighbour])
    interferes = ~(is_focused[index] & is_focused[neighbour]) & discs_overlap & (peak[neighbour] > 0.03 * peak[index])
    is_overlapped = (is_pair & (interferes | (distance < min_separation_px))).any(axis=1)
    is_valid = is_reachable & ~(is_off_sensor | is_blocked | is_on_zero_order | is_merged)
    is_measurable = is_valid & ~(is_truncated | is_overlapped)
    if (gaps_px := distance[is_pair & (is_measurable & is_focused)[index] & is_focused[neighbour]]).size:
        radius_px[is_focused] = np.minimum(radius_px[is_focused], gaps_px.min() / 2)

    def format_messages(*cases: tuple[np.ndarray, str]) -> tuple[str, ...]:
        return tuple(f"{reason}: {describe_spots(spots, mask)}." for mask, reason in cases if mask.any())

    zero_x, zero_y = twin.field.zero_order_xy
    return SpotLayout(
        is_reachable=is_reachable,
        is_measurable=is_measurable,
        is_blocked=is_blocked,
        is_on_zero_order=is_on_zero_order,
        plane_z=plane_z,
        extent_px=compute_discs(spots.z)[0] if plane_z.any() else radius_px,
        centroid_xy=centroid_xy,
        radius_px=radius_px,
        relative_peak=peak,
        is_focused=is_focused,
        problems=format_messages(
            (~is_reachable, "Beyond the SLM's addressable field, so omitted"),
            (is_blocked, "Outside the usable field, where the calibration found no light"),
            (is_reachable & is_off_sensor, "Outside the sensor, so not measured"),
            (is_reachable & is_on_zero_order, f"On the zero order at ({zero_x:.0f}, {zero_y:.0f}), which interferes"),
            (is_reachable & is_merged, f"Within {min_separation_px:.2g} px of another spot, so not resolved"),
        ),
        notes=format_messages(
            (is_valid & is_truncated & bool(sensor_shape), "Truncated by the sensor's edge, so not measured"),
            (is_valid & ~is_truncated & is_overlapped, "Overlapping other spots on the sensor, so not measured"),
        ),
    )


def _assign_planes(z_waves: np.ndarray) -> np.ndarray:
    """Return the depth of a plane in which each spot is in focus, or zeros if that takes too many planes."""
    plane_z, is_assigned = np.zeros(len(z_waves)), np.abs(z_waves) <= _PLANE_HALF_WIDTH_WAVES
    for _ in range(_MAX_PLANE_COUNT):
        if is_assigned.all():
            break
        is_member = ~is_assigned & (z_waves <= z_waves[~is_assigned].min() + 2 * _PLANE_HALF_WIDTH_WAVES)
        plane_z[is_member] = (z_waves[is_member].min() + z_waves[is_member].max()) / 2
        is_assigned |= is_member
    return plane_z if is_assigned.all() else np.zeros(len(z_waves))


def compute_separation_coordinates(psf: PointSpreadFunction, spots: Spots) -> np.ndarray:
    """Return coordinates (n, 4) in sensor pixels, in which depth and charge separate spots as lateral distance does."""
    return np.column_stack([spots.xy, 2 * psf.radius_px * spots.z, 2 * psf.radius_px * spots.charge])


def _compute_gaps_px(psf: PointSpreadFunction, spots: Spots) -> np.ndarray:
    """Return each spot's distance (n,) from its nearest neighbour, in `compute_separation_coordinates`."""
    coordinates = compute_separation_coordinates(psf, spots)
    return scipy.spatial.KDTree(coordinates).query(coordinates, 2)[0][:, 1]


def find_merged_spots(psf: PointSpreadFunction, spots: Spots) -> np.ndarray:
    """Return which of `spots` are too close to another to be resolved."""
    return _compute_gaps_px(psf, spots) < _MIN_SEPARATION_RADII * psf.radius_px


def count_coincident_spots(psf: PointSpreadFunction, spots: Spots) -> np.ndarray:
    """Return the fractional number (n,) of spots that share each spot's main lobe, itself included."""
    coordinates = compute_separation_coordinates(psf, spots) / (_MIN_SEPARATION_RADII * psf.radius_px)
    distance = scipy.spatial.KDTree(coordinates).query(coordinates, 16, distance_upper_bound=1)[0]
    return np.maximum(1 - distance**2, 0).sum(axis=1)


def compute_lobe_radius_px(psf: PointSpreadFunction, spots: Spots) -> float:
    """Return the radius within which a spot's power is summed: its main lobe's, or half the smallest resolved gap."""
    gaps_px = _compute_gaps_px(psf, spots)
    return float(np.min(gaps_px[gaps_px >= _MIN_SEPARATION_RADII * psf.radius_px] / 2, initial=psf.radius_px))


def describe_spots(spots: Spots, mask: np.ndarray) -> str:
    """List the first few `spots` that the boolean `mask` selects, by position and by number counted from 1."""
    indices = np.flatnonzero(mask)
    listed = indices[:_MAX_LISTED_SPOT_COUNT]
    text = ", ".join(f"spot {i + 1} at ({spots.xy[i, 0]:g}, {spots.xy[i, 1]:g})" for i in listed)
    return text + (f" and {len(indices) - len(listed)} more" if len(indices) > len(listed) else "")
