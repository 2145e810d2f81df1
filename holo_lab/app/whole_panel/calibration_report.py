"""The report of the whole-panel twin in use, as structured data for a front end."""

from dataclasses import dataclass

import numpy as np

from holo_lab.app.aperture.calibration_report import format_upper_limit
from holo_lab.app.whole_panel.calibration import (
    collect_calibration_metrics,
    select_aberration_terms,
)
from holo_lab.app.whole_panel.service import WholePanelService
from holo_lab.calibration.common.plots import CalibrationPlot

_MIN_RELATIVE_INTENSITY, _FIELD_SAMPLE_COUNT = 0.01, 48
_ROWS = (
    ("power_error", "Held-out power error", "{:.1%}"),
    ("position_error_px", "Held-out position error", "{:.2f} px"),
    ("peak_gain", "Peak gain of test spots", "{:.2f}"),
    ("camera_response_error", "Camera non-uniformity", "{:.1%} rms"),
    ("spot_radius_px", "Spot radius", "{:.1f} px"),
    ("zero_order_xy", "Zero order", "{0[0]:.0f}, {0[1]:.0f}"),
    ("frames", "Frames", "{}"),
)


@dataclass(frozen=True)
class WholePanelReport:
    """The values, the wavefront terms and the plots of a whole-panel twin.

    Attributes:
        created: The calibration's creation time. None if the twin is extrapolated from the aperture.
        rows: The (quantity, value, limit) of each measured value.
        notes: The calibration's warnings and remarks.
        zernike_rad: The Zernike terms in radians rms, without the tilts.
    """

    created: str | None
    rows: list[tuple[str, str, str]]
    notes: tuple[str, ...]
    zernike_rad: dict[str, float]
    plots: list[CalibrationPlot]


def create_whole_panel_report(service: WholePanelService) -> WholePanelReport:
    """Return the report of the twin that `service` uses. No device is opened."""
    context = service.get_context(offline=True)
    metrics, twin = collect_calibration_metrics(context), context.panel.twin
    intensity = (twin.beam / twin.beam.max()) ** 2
    wavefront_rad = np.where(intensity > _MIN_RELATIVE_INTENSITY, np.angle(np.exp(1j * twin.wavefront_rad)), np.nan)
    x, y, width, height = twin.field.extent
    step_px = max(width, height) / _FIELD_SAMPLE_COUNT
    sensor_xy = np.dstack(np.meshgrid(np.arange(x, x + width, step_px), np.arange(y, y + height, step_px)))
    efficiency = np.where(twin.field.contains_points(sensor_xy), twin.field.compute_envelope(sensor_xy), np.nan)
    limit_px = round(max(metrics["spot_radius_px"], context.settings.calibration.max_position_error_px), 1)
    limits = {"position_error_px": format_upper_limit(metrics["position_error_px"] or 0, limit_px)}
    return WholePanelReport(
        created=context.panel_calibration.created if context.panel_calibration else None,
        rows=[
            (name, template.format(metrics[key]), limits.get(key, ""))
            for key, name, template in _ROWS
            if metrics[key] is not None
        ],
        notes=tuple(metrics["notes"]),
        zernike_rad=select_aberration_terms(metrics),
        plots=[
            CalibrationPlot("Beam on the SLM", intensity),
            CalibrationPlot("Wavefront, wrapped", wavefront_rad, signed=True, unit="rad"),
            CalibrationPlot("Efficiency over the sensor", efficiency / np.nanmax(efficiency)),
        ],
    )
