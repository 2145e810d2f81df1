"""Creation of a whole-panel calibration, by measurement or from imported files, and its metrics."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from holo_lab.app.context import LabContext
from holo_lab.app.diagnostics.recording import record_calibration
from holo_lab.app.whole_panel.context import WholePanelContext, estimate_initial_twin
from holo_lab.app.workspace.calibration_store import get_panel_frame_cache_directory, save_panel_calibration
from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.calibration.common.frame_cache import ResumableBench, ResumableCapture, run_resumably
from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.calibration.common.stability_check import check_bench_change
from holo_lab.calibration.whole_panel.linearized_camera import LinearizedCamera
from holo_lab.calibration.whole_panel.peak_comparison import measure_peak_gain
from holo_lab.calibration.whole_panel.records import PanelCalibration
from holo_lab.core.errors import OpticalSignalError
from holo_lab.core.jobs import Job
from holo_lab.core.storage import get_timestamp
from holo_lab.drivers.bench import Bench
from holo_lab.models.devices.pixel_response import PixelResponse
from holo_lab.models.whole_panel.twin import WholePanelTwin
from holo_lab.models.whole_panel.zernike import fit_zernike_terms

_MIN_LISTED_TERM_RAD = 0.02
_TILT_TERM_COUNT = 2


def measure_panel_calibration(
    bench: Bench, calibration: ApertureCalibration, current_twin: WholePanelTwin | None, cache_directory: Path, job: Job
) -> PanelCalibration:
    """Measure the whole panel. The result is not stored.

    Args:
        bench: The open devices.
        calibration: The aperture's calibration, from which the measurement starts. Its twin may be rejected.
        current_twin: The whole-panel twin to improve on. None means the one extrapolated from `calibration`.
        cache_directory: The frames of an interrupted run, and of this one.
        job: Reports progress, and can cancel.
    """
    from holo_lab.calibration.whole_panel.procedure import calibrate_whole_panel  # slow to import
    from holo_lab.calibration.whole_panel.shape_probe import measure_shape_error

    initial_twin = estimate_initial_twin(calibration)

    def run_procedure(capture: ResumableCapture) -> PanelCalibration:
        capture.stage = None
        compensated_bench = DriftCompensatedBench(bench, calibration.geometry)
        compensated_bench.bench = cast(Bench, ResumableBench(capture))
        compensated_bench.acquire_reference()
        camera_model = calibration.twin.camera if calibration.twin else None
        camera = LinearizedCamera(compensated_bench, camera_model)
        start_drift_xy, start_power = compensated_bench.drift_xy, compensated_bench.relative_power
        record = calibrate_whole_panel(camera, initial_twin, current_twin or initial_twin, job)
        camera, frame_count = (
            LinearizedCamera(compensated_bench, camera_model, record.pixel_response),
            capture.frame_count,
        )
        shape_error = measure_shape_error(camera, record.twin.apply_drift(compensated_bench.drift_xy), job)
        record = replace(record, shape_error=shape_error, frames=record.frames + capture.frame_count - frame_count)
        registration = compensated_bench.measure_reference()
        check_bench_change(registration.shift_xy, registration.power_ratio / start_power, bench.settings.calibration)
        # The positions are fitted to late frames, so they include most of any drift since the start.
        return replace(record, twin=record.twin.apply_drift(start_drift_xy - compensated_bench.drift_xy))

    return run_resumably(bench, job, cache_directory, run_procedure)


def recalibrate_whole_panel(context: LabContext, job: Job) -> PanelCalibration:
    """Measure the whole panel, and store it with the current calibration's aperture as a new calibration."""
    workspace, calibration = context.workspace, context.connect_calibrated_bench()
    bench, cache_directory = context.session.bench, get_panel_frame_cache_directory(workspace)
    current_twin = WholePanelContext.from_calibration(workspace, bench.settings, calibration).panel.twin
    with bench.show_idle_on_exit(), record_calibration(workspace, bench, job, cache_directory, includes_aperture=False):
        panel_calibration = measure_panel_calibration(bench, calibration, current_twin, cache_directory, job)
    panel_calibration = save_panel_calibration(workspace, calibration, panel_calibration)
    shutil.rmtree(cache_directory, ignore_errors=True)
    return panel_calibration


def import_best_twin(
    context: WholePanelContext,
    calibration: ApertureCalibration,
    twins_by_note: dict[str, WholePanelTwin],
    compensated_bench: DriftCompensatedBench | None,
) -> PanelCalibration:
    """Return a calibration of the candidate twin with the highest measured peak, or of the first one without a bench.

    Raises:
        OpticalSignalError: No candidate has a higher peak than the twin in use.
    """
    note, peak_gain, frame_count = next(iter(twins_by_note)), None, 0
    if compensated_bench:
        camera, drift_xy = LinearizedCamera(compensated_bench, context.camera), compensated_bench.drift_xy
        initial_frame_count = compensated_bench.bench.frame_count
        current_twin = context.panel.twin.apply_drift(drift_xy)
        peak_gain, note = max(
            (measure_peak_gain(camera, current_twin, twin.apply_drift(drift_xy)), note)
            for note, twin in twins_by_note.items()
        )
        frame_count = compensated_bench.bench.frame_count - initial_frame_count
        if peak_gain <= 1:
            raise OpticalSignalError(
                f"With this file, test spots reach {peak_gain:.0%} of their present peak, so it is not taken. "
                "To use it regardless, import it offline."
            )
    return PanelCalibration(
        dynamics=context.panel_calibration.dynamics if context.panel_calibration else None,
        created=get_timestamp(),
        mapping=calibration.geometry.encoder,
        exposure_s=calibration.geometry.readout.exposure_s,
        twin=twins_by_note[note],
        frames=frame_count,
        seconds=0.0,
        peak_gain=peak_gain,
        power_error=None,
        position_error_px=None,
        pixel_response=context.pixel_response,
        notes=(note,) if compensated_bench else (note, "It has not been tried on the camera."),
    )


def collect_calibration_metrics(context: WholePanelContext) -> dict[str, Any]:
    """Return the metrics of the twin in use under their `--json` keys. Those that were not measured are None."""
    twin, record = context.panel.twin, context.panel_calibration
    return {
        "name": record and record.name,
        "frames": record and record.frames,
        "seconds": record and record.seconds,
        "peak_gain": record and record.peak_gain,
        "power_error": record and record.power_error,
        "position_error_px": record and record.position_error_px,
        "shape_error": record and record.shape_error,
        "camera_response_error": context.pixel_response and context.pixel_response.camera_rms,
        "zernike_rad": fit_zernike_terms(twin.beam, twin.wavefront_rad),
        "zero_order_xy": twin.field.zero_order_xy.tolist(),
        "spot_radius_px": context.panel.psf.radius_px,
        "notes": record.notes if record else context.notes,
    }


def select_aberration_terms(metrics: dict[str, Any]) -> dict[str, float]:
    """Return the Zernike terms of `metrics`, in radians rms, without the tilts, which only displace the image."""
    return dict(list(metrics["zernike_rad"].items())[_TILT_TERM_COUNT:])


def format_calibration_summary(metrics: dict[str, Any]) -> str:
    """Return the result of `collect_calibration_metrics` as text, with a table of Zernike terms."""
    x, y = metrics["zero_order_xy"]
    lines = [
        f"Whole panel: a spot's radius is {metrics['spot_radius_px']:.1f} px; the zero order is at ({x:.0f}, {y:.0f})."
    ]
    if metrics["peak_gain"]:
        lines.append(
            f"Test spots peak {metrics['peak_gain']:.2f} times as high as before, after {metrics['frames']} frames."
        )
    if metrics["power_error"] is not None:
        lines.append(
            f"On held-out frames, powers are predicted to {metrics['power_error']:.1%} and positions to "
            f"{metrics['position_error_px']:.2f} px."
        )
    if metrics["shape_error"] is not None:
        lines.append(f"A held-out flat top is predicted to an NRMSE of {metrics['shape_error']:.3f}.")
    if PixelResponse(metrics["camera_response_error"] or 0.0).is_uneven:
        lines.append(
            f"The camera's uneven response changes a spot's reading by {metrics['camera_response_error']:.1%} rms. "
            "Feedback separates it from the light, which can take extra frames."
        )
    lines.append(f"Wavefront, in radians rms (Zernike terms from {_MIN_LISTED_TERM_RAD}):")
    terms = select_aberration_terms(metrics).items()
    lines += [f"  {name:16}{rms_rad:+7.2f}" for name, rms_rad in terms if abs(rms_rad) >= _MIN_LISTED_TERM_RAD]
    return "\n".join([*lines, *metrics["notes"]])
