"""The choice of the aperture's and the ROI's sizes, so that the grid's spots overlap as in Gladrow 2019."""

from dataclasses import dataclass

import numpy as np

from holo_lab.calibration.common.records import BenchGeometry
from holo_lab.core.errors import InputError
from holo_lab.core.records import BenchIdentity, Roi
from holo_lab.core.settings import PAPER_APERTURE_PX, PAPER_ROI_PX, HologramSettings

_PAPER_PX_PER_CYCLE = 3547.0
"""1064 nm × 250 mm / (20 µm × 3.75 µm). The paper's ROI is 5.6 diffraction limits wide."""
_PAPER_TOLERANCE = 1.15
_MIN_APERTURE_PX = 96
"""A smaller aperture's spot is dim against the stray light of the rest of the panel."""
_ROI_RANGE_PX = (32, 512)
_MIN_ROI_PX = 20
_MAX_APERTURE_BEAM_RADII = 1.9
"""A larger aperture gives an ROI that even the whole beam resolves poorly."""
_SHRINK_FACTOR = 1.25


@dataclass(frozen=True)
class ApertureSizes:
    """The sides of the aperture, in panel pixels, and of the ROI, in sensor pixels."""

    aperture_px: int
    roi_px: int


def get_fixed_sizes(
    settings: HologramSettings, identity: BenchIdentity, previous: BenchGeometry | None
) -> ApertureSizes | None:
    """Return the sizes that `settings` or the `previous` calibration of this bench fix, or None if they are free.

    Raises:
        InputError: They do not fit on the panel or on the sensor.
    """
    if previous is None and settings == HologramSettings():
        return None
    sizes = ApertureSizes(
        settings.aperture_px or (previous.encoder.aperture.width if previous else PAPER_APERTURE_PX),
        settings.roi_px or (previous.encoder.roi_px if previous else PAPER_ROI_PX),
    )
    if sizes.aperture_px > min(identity.panel_shape):
        raise InputError(
            f"bench.toml: aperture_px is {sizes.aperture_px}, more than the panel's "
            f"{min(identity.panel_shape)} px. Reduce it."
        )
    roi = Roi(*(settings.roi_xy or (0, 0)), sizes.roi_px, sizes.roi_px)
    if not roi.is_within(identity.sensor_shape):
        raise InputError(
            f"bench.toml: the ROI {list(roi)} does not fit on the sensor of "
            f"{identity.sensor_shape[1]}x{identity.sensor_shape[0]} px. Change roi_px or roi_xy."
        )
    return sizes


def compute_max_aperture_px(px_per_cycle: np.ndarray, beam_radius_px: float) -> float:
    """Return the largest useful aperture for a beam of this 1/e² radius, which depends on the coarser axis."""
    max_scale, min_scale = np.linalg.svd(px_per_cycle, compute_uv=False)
    return float(_MAX_APERTURE_BEAM_RADII * beam_radius_px * np.sqrt(min_scale / max_scale))


def list_candidate_sizes(
    identity: BenchIdentity, px_per_cycle: np.ndarray, max_aperture_px: float = np.inf
) -> list[ApertureSizes]:
    """Return sizes with the paper's overlap: the preferred ones, then smaller ROIs for a narrow usable field.

    Args:
        identity: The source of the panel's and the sensor's shapes.
        px_per_cycle: (2, 2) sensor displacement per change of the grating.
        max_aperture_px: A limit on the preferred aperture, from `compute_max_aperture_px`.
    """
    side_px, scale = min(identity.panel_shape), np.sqrt(abs(np.linalg.det(px_per_cycle))) / _PAPER_PX_PER_CYCLE
    if abs(np.log(scale)) < np.log(_PAPER_TOLERANCE):
        scale = 1.0
    size_product = scale * PAPER_APERTURE_PX * PAPER_ROI_PX
    aperture_px = max(size_product / PAPER_ROI_PX, _MIN_APERTURE_PX)
    aperture_px = min(aperture_px, max(0.4 * side_px, min(PAPER_APERTURE_PX, side_px / 2)), max_aperture_px)
    roi_px = min(np.clip(size_product / aperture_px, *_ROI_RANGE_PX), min(identity.sensor_shape) / 2.5)
    candidates: list[ApertureSizes] = []
    while not candidates or (roi_px >= _MIN_ROI_PX and candidates[-1].aperture_px < side_px - 1):
        aperture_px = np.clip(size_product / roi_px, 16, side_px)
        candidates.append(ApertureSizes(2 * int(aperture_px / 2 + 1e-6), 2 * round(roi_px / 2)))
        roi_px /= _SHRINK_FACTOR
    return candidates
