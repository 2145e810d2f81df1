"""Placement of the ROI in the usable field: clear of stray orders, and at an angle with high efficiency."""

import logging
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from holo_lab.calibration.common.detection import estimate_background_level, remove_hot_pixels
from holo_lab.calibration.geometry.aperture_sizes import ApertureSizes
from holo_lab.calibration.geometry.spot_search import SpotDetection, SpotSearch
from holo_lab.core.errors import OpticalSignalError
from holo_lab.core.records import Roi
from holo_lab.models.aperture.encoding import GRID_SPAN_FRACTION
from holo_lab.models.devices.usable_field import UsableField
from holo_lab.models.whole_panel.twin import NYQUIST_CYCLES

_MAX_ATTEMPT_COUNT = 6
_MIN_RELATIVE_PEAK = 0.15
"""A spot below this fraction of the first probe's peak is a side lobe or another order."""
_PREFERRED_MARGIN_FACTOR = 1.25
_SENSOR_MARGIN_LOBES, _STOP_MARGIN_LOBES = 12, 25
"""The preferred distances from the ROI's centre, in diffraction limits of the whole panel."""
_logger = logging.getLogger(__name__)


def _estimate_leakage(cycles: np.ndarray, half_width_cycles: np.ndarray, aperture_px: int) -> np.ndarray:
    """Return the approximate amplitude of other diffraction orders in ROIs that are centred at `cycles` (..., 2).

    `half_width_cycles` (2,) is an ROI's extent. Each order of a square aperture has side lobes that decay as
    1/distance along the panel's axes.
    """

    def compute_side_lobe(distance: np.ndarray, half_width: np.ndarray) -> np.ndarray:
        clearance = np.abs(distance - np.rint(distance)) - half_width
        return 1 / (1 + np.pi * aperture_px * np.maximum(clearance, 0))

    zero_order = compute_side_lobe(cycles, half_width_cycles).prod(axis=-1)
    idle_line = compute_side_lobe(cycles[..., 1], half_width_cycles[1])
    leakage = 3 * zero_order + 0.3 * idle_line
    for order in (*range(-16, 0), *range(2, 17)):
        half_width = half_width_cycles * (1 + 0.3 * GRID_SPAN_FRACTION * abs(order))
        leakage += 0.2 / order**2 * compute_side_lobe((order - 1) * cycles, half_width).prod(axis=-1)
    return leakage


class RoiPlanner:
    """Ranks the ROI's positions on the sensor. It captures no frame.

    Args:
        search: The source of the static light and of the probes' size.
        detection: A probe of `search` at its current exposure.

    Attributes:
        usable_field: That of `search`, without the deflections beyond the SLM's Nyquist frequency.
    """

    def __init__(self, search: SpotSearch, detection: SpotDetection) -> None:
        self._detection, self._panel_side_px = detection, min(search.panel_shape)
        self._stray_counts = remove_hot_pixels(search.baseline) - estimate_background_level(search.baseline)
        self._counts_per_px4 = detection.spot.peak_counts / search.patch_px**4
        self._rejected_xy: list[np.ndarray] = []
        self.usable_field: UsableField | None = None
        if search.usable_field:
            self.usable_field = search.usable_field.restrict_to(
                lambda xy: np.abs(detection.compute_grating_cycles(xy)).max(axis=-1) < NYQUIST_CYCLES
            )

    def select_roi(self, candidates: Sequence[ApertureSizes]) -> tuple[ApertureSizes, Roi]:
        """Return the first of `candidates` that fits with a margin, else the first that fits, and its best ROI.

        Raises:
            OpticalSignalError: None fits in the usable field.
        """
        for margin_factor in (_PREFERRED_MARGIN_FACTOR, 1.0):
            for sizes in candidates:
                centres, cost = self._compute_costs(sizes, margin_factor)
                if np.isfinite(cost.min()):
                    return sizes, Roi.from_centre(centres[cost.argmin()], sizes.roi_px, self._stray_counts.shape)
        raise self.create_no_space_error(candidates[-1].roi_px)

    def reject_roi(self, roi: Roi) -> None:
        """Avoid the surroundings of `roi` from now on."""
        self._rejected_xy.append(roi.centre_xy)

    def create_no_space_error(self, roi_px: int) -> OpticalSignalError:
        """Return the error for an ROI of side `roi_px` that has no valid position."""
        field = self.usable_field
        if field and (width_px := 2 * field.clearance_px.max()) < 1.5 * (roi_px + 2 * field.cell_px):
            return OpticalSignalError(
                f"The usable field is {width_px:.0f} px wide, too narrow for an ROI of {roi_px} px square. "
                "Open the iris or move the stop, or reduce roi_px in bench.toml."
            )
        return OpticalSignalError(
            f"The sensor has no clear region for an ROI of {roi_px} px. "
            "Reduce roi_px in bench.toml, or move the camera so that more of its sensor is beside the zero order."
        )

    def _compute_costs(self, sizes: ApertureSizes, margin_factor: float) -> tuple[np.ndarray, np.ndarray]:
        """Return ROI centres (n, 2), and costs (n,) that are infinite unless `margin_factor` ROIs fit in the field."""
        shape, size, px_per_cycle = self._stray_counts.shape, sizes.roi_px, self._detection.px_per_cycle
        y, x = (np.linspace((size - 1) / 2, side - (size + 1) / 2, 61) for side in shape)
        centres = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
        cycles = self._detection.compute_grating_cycles(centres)
        half_width_cycles = size / 2 * np.abs(np.linalg.inv(px_per_cycle)).sum(axis=1)
        cost = _estimate_leakage(cycles, half_width_cycles, sizes.aperture_px) + (cycles**2).sum(axis=1)
        stray_counts = ndimage.uniform_filter(self._stray_counts, size)[tuple(centres.astype(int).T[::-1])]
        cost += 0.3 * np.sqrt(np.maximum(stray_counts, 0) / (self._counts_per_px4 * sizes.aperture_px**4))
        # Drift tracking needs a margin in pixels, and the beam's image and the speckle need one in deflection.
        margin_xy = np.minimum(centres, np.array(shape[::-1]) - centres)
        cost += 0.02 * np.maximum(2 - margin_xy.min(axis=1) / (size / 2), 0)
        cost += 0.1 * (margin_xy.min(axis=1) < 1.5 * self._detection.spot.width_px)
        margin_cycles = (margin_xy / np.abs(px_per_cycle).sum(axis=1)).min(axis=1)
        cost += 0.05 * np.maximum(1 - margin_cycles * self._panel_side_px / _SENSOR_MARGIN_LOBES, 0)
        for rejected_xy in self._rejected_xy:
            cost += np.hypot(*(centres - rejected_xy).T) < size
        is_valid = (np.abs(cycles) + half_width_cycles).max(axis=1) < NYQUIST_CYCLES
        if field := self.usable_field:
            is_valid &= field.compute_half_width(centres, np.eye(2)) > margin_factor * size / 2 + field.cell_px
            margin_cycles = field.compute_half_width(centres, px_per_cycle)
            cost += 0.08 * np.maximum(1 - margin_cycles * self._panel_side_px / _STOP_MARGIN_LOBES, 0)
        return centres, np.where(is_valid, cost, np.inf)


def select_roi_position(
    search: SpotSearch,
    planner: RoiPlanner,
    detection: SpotDetection,
    candidates: Sequence[ApertureSizes],
    roi_xy: tuple[int, int] | None,
) -> tuple[ApertureSizes, Roi, SpotDetection]:
    """Return one of the `candidates`, its ROI, and the detection of a probe at the ROI's centre.

    `roi_xy`, if given, fixes the ROI's first column and row. Raises `OpticalSignalError`.
    """
    min_peak_rate = _MIN_RELATIVE_PEAK * detection.spot.peak_counts / search.exposure_s
    for _ in range(_MAX_ATTEMPT_COUNT):
        if roi_xy:
            sizes, roi = candidates[0], Roi(*roi_xy, candidates[0].roi_px, candidates[0].roi_px)
        else:
            sizes, roi = planner.select_roi(candidates)
        if roi_xy and (field := planner.usable_field) and not field.contains_window(roi):
            raise OpticalSignalError(
                f"The ROI {list(roi)} is not inside the usable field, which lies within {list(field.bounding_box)}: "
                "it is behind a stop, or beyond the SLM's steering range. Change roi_xy in bench.toml, or remove it."
            )
        carrier_xy = detection.compute_grating_cycles(roi.centre_xy)
        spot = search.detect_spot(carrier_xy) if np.abs(carrier_xy).max() < NYQUIST_CYCLES else None
        if spot and spot.peak_counts / search.exposure_s > min_peak_rate:
            px_per_cycle, step_xy = detection.px_per_cycle, carrier_xy - detection.cycles_xy
            if np.hypot(*step_xy) > 4 / search.patch_px:  # a secant update: this step is longer than the search's
                px_per_cycle = px_per_cycle + np.outer(spot.xy - roi.centre_xy, step_xy) / (step_xy @ step_xy)
            detection = SpotDetection(carrier_xy, spot, px_per_cycle)
            if np.hypot(*(spot.xy - roi.centre_xy)) < max(sizes.roi_px / 8, spot.width_px / 3):
                return sizes, roi, detection
        elif roi_xy:
            break
        else:
            _logger.info("No probe spot was detected in the candidate ROI %s", list(roi))
            planner.reject_roi(roi)
    if roi_xy:
        raise OpticalSignalError(
            f"No probe spot was detected in the ROI at {roi_xy}: it is on the zero order or other stray "
            "light, behind a stop, or beyond the SLM's steering range. Change roi_xy in bench.toml, or remove it."
        )
    raise planner.create_no_space_error(sizes.roi_px)
