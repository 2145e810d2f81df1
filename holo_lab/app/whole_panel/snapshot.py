"""The whole-panel geometry that a front end needs to draw its views."""

from dataclasses import dataclass

from holo_lab.core.records import Roi


@dataclass(frozen=True, kw_only=True)
class WholePanelSnapshot:
    """The geometry with which whole-panel holograms are computed.

    Attributes:
        extent: The sensor, in px. On a bench with no camera, the panel's reach in µm.
        zero_xy: The position of the zero order, in the units of `extent`.
        measured: Whether the calibration extends beyond the aperture.
    """

    extent: Roi
    zero_xy: tuple[float, float]
    spot_radius_px: float
    um_per_px: float | None
    has_camera: bool
    measured: bool
