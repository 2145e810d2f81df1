"""The report of an aperture calibration, as text and as a PNG file."""

import io

import numpy as np

from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.core.settings import CalibrationThresholds
from holo_lab.core.worker.process import run_in_worker


def format_calibration_summary(calibration: ApertureCalibration) -> str:
    """Return the calibration's status line, followed by `format_calibration_details`."""
    return f"{calibration.status_text}\n{format_calibration_details(calibration)}"


def format_calibration_details(calibration: ApertureCalibration) -> str:
    """Return the measured values, in one line for each subject."""
    geometry, validation, twin = calibration.geometry, calibration.validation, calibration.twin
    encoder, readout = geometry.encoder, geometry.readout
    rotation_deg, is_mirrored = _compute_camera_orientation(calibration)
    lines = [
        f"NRMSE on held-out frames {validation.nrmse:.3f}, noise floor {validation.noise_floor_nrmse:.3f}, "
        f"model error {validation.model_error:.3f}. {calibration.frame_count} frames.",
        f"ROI {list(readout.roi)}, exposure {readout.exposure_s * 1e3:.3g} ms, dark level {readout.dark_counts:.1f}, "
        f"saturation at {readout.saturation_counts:.0f}, {len(readout.hot_pixel_xy)} hot pixels.",
        f"Camera rotated by {rotation_deg:.1f} degrees{', mirrored' * is_mirrored}; "
        f"diffraction limit {encoder.spot_px:.1f} px. Aperture {list(encoder.aperture)}; "
        f"settle time {geometry.settle_s * 1e3:.0f} ms.",
    ]
    if (field := geometry.usable_field) and field.area_fraction < 1:
        lines.append(f"Light can land on {field.area_fraction:.0%} of the sensor, within {list(field.bounding_box)}.")
    if response := calibration.response:
        lines.append(f"Stroke {response.phase_rad[-1] / np.pi:.2f} pi, crosstalk {response.crosstalk_px:.2f} px.")
    if twin:
        lines.append(
            f"Strehl ratio in the aperture {twin.compute_strehl_ratio(encoder):.2f}, "
            f"camera gamma {twin.camera.gamma:.2f}, jitter {twin.jitter_px:.2f} px, power noise {twin.power_noise:.1%}."
        )
    return "\n".join(lines)


def list_calibration_rows(
    calibration: ApertureCalibration, thresholds: CalibrationThresholds
) -> list[tuple[str, str, str]]:
    """Return the (quantity, value, limit) of each measured value. Only those that can reject a twin have a limit."""
    geometry, validation, twin = calibration.geometry, calibration.validation, calibration.twin
    encoder, readout = geometry.encoder, geometry.readout
    rotation_deg, is_mirrored = _compute_camera_orientation(calibration)
    values = {
        "Held-out NRMSE": f"{validation.nrmse:.3f}",
        "Diffraction limit": f"{encoder.spot_px:.1f} px",
    }
    if twin:
        values |= {
            "Strehl ratio": f"{twin.compute_strehl_ratio(encoder):.2f}",
            "Pointing jitter": f"{twin.jitter_px:.2f} px",
            "Power noise": f"{twin.power_noise:.1%}",
            "Camera gamma": f"{twin.camera.gamma:.2f}",
        }
    if response := calibration.response:
        values["Phase range"] = f"{response.phase_rad[-1] / np.pi:.2f} π"
        values["Pixel crosstalk"] = f"{response.crosstalk_px:.2f} px"
    values |= {
        "Settling time": f"{geometry.settle_s * 1e3:.0f} ms",
        "Camera rotation": f"{rotation_deg:.1f}°{', mirrored' * is_mirrored}",
        "Exposure": f"{readout.exposure_s * 1e3:.3g} ms",
        "Dark level": f"{readout.dark_counts:.1f} counts",
        "Saturation": f"{readout.saturation_counts:.0f} counts",
        "Hot pixels": str(len(readout.hot_pixel_xy)),
        "ROI": "{2}×{3} at {0}, {1}".format(*readout.roi),
        "Aperture": "{2}×{3} at {0}, {1}".format(*encoder.aperture),
        "Frames": str(calibration.frame_count),
    }
    checked_values = (
        ("Model error", validation.model_error, thresholds.max_model_error),
        ("Noise floor", validation.noise_floor_nrmse, thresholds.max_noise_floor),
    )
    return [
        *((name, f"{value:.3f}", format_upper_limit(value, limit)) for name, value, limit in checked_values),
        *((name, value, "") for name, value in values.items()),
    ]


def format_upper_limit(value: float, limit: float) -> str:
    """Return `limit` with a mark that says whether `value` is within it."""
    return f"≤ {limit:g} {'✓' if value <= limit else '✗'}"


def _compute_camera_orientation(calibration: ApertureCalibration) -> tuple[float, bool]:
    """Return the camera's rotation in degrees, and whether its image is mirrored."""
    (xx, xy), (yx, yy) = calibration.geometry.encoder.px_per_cycle
    return float(np.degrees(np.arctan2(-xy, yy))), bool(xx * yy < xy * yx)


@run_in_worker
def render_calibration_png(calibration: ApertureCalibration) -> bytes:
    """Return `calibration.plot()` as the contents of a PNG file."""
    buffer = io.BytesIO()
    calibration.plot().savefig(buffer, format="png", dpi=90)
    return buffer.getvalue()
