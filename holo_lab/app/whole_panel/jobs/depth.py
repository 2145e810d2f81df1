"""Targets in several planes, and z-stacks."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from holo_lab.app.hardware.display import read_hologram_file
from holo_lab.app.holograms.arguments import WindowLike, convert_to_levels, convert_to_window
from holo_lab.app.holograms.cost import CostMeter
from holo_lab.app.holograms.methods import METHODS
from holo_lab.app.holograms.pipeline import TargetSource
from holo_lab.app.holograms.plots import render_plot_png
from holo_lab.app.holograms.request import DEFAULT_PLANES_FIDELITY, HologramRequest
from holo_lab.app.holograms.result_files import (
    HOLOGRAM_RESULT,
    find_spot_result,
    list_image_result_files,
    load_traps,
    read_result_metrics,
    write_result_files,
)
from holo_lab.app.holograms.results import HologramResult
from holo_lab.app.io.result_writer import ResultKind, ResultWriter, SequenceWriter
from holo_lab.app.whole_panel.beam_shaping import read_window_targets, validate_window
from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.app.whole_panel.fields.planes import PlanesResult, compute_planes_hologram
from holo_lab.app.whole_panel.fields.shaper import WindowOptics
from holo_lab.app.whole_panel.fields.z_stack import Z_STACK_FILES, ZStack
from holo_lab.app.whole_panel.jobs.fields import FieldJobs
from holo_lab.calibration.whole_panel.depth_scan import measure_planes, predict_planes
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.records import Roi
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.state import TrapState

Z_STACK_RESULT = ResultKind("z-stack", lambda _: ())
_MAX_TARGET_PLANE_COUNT, _MAX_VOXEL_COUNT = 16, 2e8
_DEFAULT_PLANE_COUNT, _DEFAULT_MARGIN_WAVES = 21, 2.0
_TRAP_MARGIN_RADII = 5
_MIN_POWER_RATIO = 0.3
"""Of the measured to the predicted power, and its inverse, outside which a z-stack gets a warning."""


class DepthJobs(FieldJobs):
    """The methods of `Lab.panel` for light outside the camera's plane. A depth is a trap's `z`, in waves."""

    def planes(
        self,
        targets: TargetSource,
        z: Sequence[float] | np.ndarray,
        out: str | Path | None = None,
        *,
        window: WindowLike | None = None,
        um: bool = False,
        fidelity: float = DEFAULT_PLANES_FIDELITY,
        invert: bool = False,
        feedback: int = 0,
        offline: bool = False,
        job: Job | None = None,
    ) -> PlanesResult:
        """Compute and measure one hologram for an image in each of several planes, and leave it on the panel.

        Args:
            targets: A stack (planes, height, width) of intensities, as for `Lab.propose`. Only their shapes count.
            z: The depth of each image.
            out: The output directory, which receives `000`.
            window: (x, y, width, height) in sensor px, which each image is scaled to fill. By default the ROI.
            um: `z` is in µm.
            fidelity: That of the amplitudes to keep. A lower one gives more light.
            invert: Read the targets as dark on a bright background.
            feedback: The maximum number of corrections from the camera, each from a frame of every plane.
            offline: Use no device.
            job: Reports progress, and can cancel.
        """
        lab_context, roi = self._lab_context, self._lab_context.calibration.geometry.readout.roi
        request = HologramRequest(
            METHODS["free"], feedback=feedback, offline=offline, fidelity=fidelity, shape_only=True, invert=invert
        )
        context, window = self.get_context(offline=True), roi if window is None else convert_to_window(window)
        validate_window(context, window)
        z_waves = _convert_depths(context, z, um)
        target_count, images = read_window_targets(targets, window, request)
        if target_count != len(z_waves) or target_count > _MAX_TARGET_PLANE_COUNT or len(set(z_waves)) < len(z_waves):
            raise InputError(
                f"There are {target_count} targets, and {len(set(z_waves))} different depths. "
                f"Give each target its own depth, and at most {_MAX_TARGET_PLANE_COUNT}."
            )
        file_names = list_image_result_files(False, request.uses_camera)
        writer = None if out is None else SequenceWriter(out, HOLOGRAM_RESULT, file_names, [targets], 1)
        optics, stack = self._open_optics(window, request), np.array([target.image for target in images])
        cost_meter = CostMeter(lab_context.session.connected_bench)
        result = compute_planes_hologram(optics, stack, tuple(z_waves.tolist()), request, job or Job())
        result = cost_meter.attach_cost(result)
        if not offline:
            lab_context.display.show_result(result)
        if writer:
            list(writer.write_each([result], partial(write_result_files, lab_context.session)))
        return result

    def z_stack(
        self,
        z: Sequence[float] | np.ndarray | None = None,
        out: str | Path | None = None,
        *,
        hologram: str | Path | np.ndarray | HologramResult | None = None,
        window: WindowLike | None = None,
        um: bool = False,
        measure: bool = False,
        job: Job | None = None,
    ) -> ZStack:
        """Predict a hologram's light at several depths and, with `measure`, image it with defocus added on the SLM.

        Measuring moves the light in the sample by each depth in turn. The panel is restored afterwards.

        Args:
            z: The depths. By default, 21 that extend 2 waves beyond the hologram's own.
            out: The output directory, for the TIFF stacks and `views.png`.
            hologram: A result, its directory, an image file or gray levels. By default, what the panel shows.
            window: (x, y, width, height) in sensor px. By default the result's, that around its traps, or the ROI.
            um: `z` is in µm.
            measure: Also capture a frame of each plane.
            job: Reports progress, and can cancel.
        """
        lab_context, job = self._lab_context, job or Job()
        readout = lab_context.calibration.geometry.readout
        context = self.get_context(offline=not measure and self._is_disconnected)
        levels, traps, metadata = self._read_hologram(hologram, context)
        window = convert_to_window(
            (metadata.get("window") or _find_trap_window(context, traps) or readout.roi) if window is None else window
        )
        validate_window(context, window)
        if z is None:
            depths = np.append(traps.requested.z if traps else metadata.get("z_waves", ()), 0.0)
            limits = depths.min() - _DEFAULT_MARGIN_WAVES, depths.max() + _DEFAULT_MARGIN_WAVES
            z, um = np.linspace(*limits, _DEFAULT_PLANE_COUNT), False
        z_waves = _convert_depths(context, z, um)
        if len(z_waves) * window.width * window.height > _MAX_VOXEL_COUNT:
            raise InputError(
                f"The z-stack has over {_MAX_VOXEL_COUNT:.0e} pixels. Use fewer planes or a smaller window."
            )
        writer = None if out is None else ResultWriter(out, Z_STACK_RESULT, Z_STACK_FILES, [hologram])
        bench = (
            lab_context.get_compensated_bench(remeasure_displayed=False) if measure else lab_context.compensated_bench
        )
        optics, steps = WindowOptics(context, readout, window, bench), context.decode_levels(levels)
        job.report_progress("predicting the planes")
        fields = optics.propagator.iter_plane_fields(steps, z_waves.tolist(), job.run_checkpoint)
        predicted = predict_planes(optics.propagator, fields).clip(0) * optics.usable_mask
        measured, notes = None, context.notes
        if measure:
            assert optics.camera is not None
            with lab_context.display.restore_on_exit():
                measured = measure_planes(optics.camera, optics.propagator, steps, z_waves.tolist(), predicted, job)
            if not _MIN_POWER_RATIO < (ratio := np.nansum(measured) / predicted.sum()) < 1 / _MIN_POWER_RATIO:
                notes += (f"The frames have {ratio:.0%} of the predicted power. Check the laser and the window.",)
            measured = np.where(np.isnan(measured), np.nan, optics.convert_to_counts(np.nan_to_num(measured)))
        stack = ZStack(
            window=window,
            z_waves=z_waves,
            z_um=z_waves / _compute_waves_per_um(context) if context.um_per_px else None,
            um_per_px=context.um_per_px,
            predicted=optics.convert_to_counts(predicted),
            measured=measured,
            notes=notes,
        )
        if writer:
            self._write_z_stack(stack, writer)
        return stack

    def save_z_stack(self, stack: ZStack, directory: str | Path) -> None:
        """Write `stack` into `directory`, as `z_stack` does."""
        self._write_z_stack(stack, ResultWriter(directory, Z_STACK_RESULT, Z_STACK_FILES))

    def _write_z_stack(self, stack: ZStack, writer: ResultWriter) -> None:
        with writer.open_transaction() as staging_directory:
            for name, content in stack.encode_tiff_files().items():
                (staging_directory / name).write_bytes(content)
            (staging_directory / "views.png").write_bytes(render_plot_png(stack))
            metadata = {"simulated": self._lab_context.simulated, **stack.to_metrics_dict()}
            (staging_directory / "z-stack.json").write_text(json.dumps(metadata, indent=1), "utf-8")

    def _read_hologram(
        self, hologram: str | Path | np.ndarray | HologramResult | None, context: WholePanelContext
    ) -> tuple[np.ndarray, TrapState | None, dict]:
        """Return the gray levels before the SLM's flatness correction, any traps, and any result's metrics."""
        lab_context, display, bits = self._lab_context, self._lab_context.display, context.panel.bits
        if hologram is None:
            if display.is_idle or (levels := display.levels) is None:
                raise InputError("The panel shows no hologram. Show one, or give one.")
            if lab_context.session.is_corrected(levels):
                levels = lab_context.session.remove_slm_correction(levels, bits)
            return levels, display.traps, display.result.to_metrics_dict() if display.result else {}
        if isinstance(hologram, HologramResult):
            return hologram.levels, hologram.get_traps(), hologram.to_metrics_dict()
        shape = context.panel.twin.shape
        if not isinstance(hologram, str | Path):
            if np.shape(hologram) != shape:
                raise InputError(f"The hologram has the shape {np.shape(hologram)}, but the panel has {shape}.")
            return convert_to_levels(hologram, bits), None, {}
        directory = find_spot_result(lab_context.workspace, hologram)
        path = directory or Path(hologram).expanduser()
        levels = lab_context.session.remove_slm_correction(read_hologram_file(path, shape, bits), bits)
        return levels, load_traps(directory) if directory else None, read_result_metrics(path)


def _compute_waves_per_um(context: WholePanelContext) -> float:
    return float(context.convert_from_um(Spots.at((0, 0), 1.0), lateral=False).z[0])


def _convert_depths(context: WholePanelContext, z: Sequence[float] | np.ndarray, um: bool) -> np.ndarray:
    """Return the depths `z` in waves. Raises `InputError` if the lens for one would alias on the panel."""
    depths, limit = np.asarray(z), context.panel.twin.radius_px / 4
    if depths.ndim != 1 or not depths.size or depths.dtype.kind not in "iuf":
        raise InputError(f"z is {z!r}. Give a list of depths.")
    z_waves = depths * (_compute_waves_per_um(context) if um else 1.0)
    if not (max_waves := np.abs(z_waves).max()) <= limit:
        raise InputError(f"z reaches {max_waves:.3g} waves. Give depths within ±{limit:.0f} waves.")
    return z_waves


def _find_trap_window(context: WholePanelContext, traps: TrapState | None) -> Roi | None:
    """Return the part of the sensor around the reachable `traps`, if there are any."""
    if traps is None or not traps.is_reachable.any() or context.sensor_shape is None:
        return None
    xy, margin_px = traps.requested.xy[traps.is_reachable], max(_TRAP_MARGIN_RADII * context.panel.psf.radius_px, 8)
    corners = np.array([xy.min(axis=0) - margin_px, xy.max(axis=0) + margin_px])
    low, high = np.clip(corners, 0, context.sensor_shape[::-1]).astype(int)
    return Roi(*low.tolist(), *(high - low).tolist())
