"""The whole-panel calibration: the wavefront from speckle, then the lens and the liquid crystal from probe spots."""

import logging
import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from holo_lab.calibration.common.drift_compensation import BEAM_BLOCKED_MESSAGE
from holo_lab.calibration.whole_panel import probes
from holo_lab.calibration.whole_panel.linearized_camera import LinearizedCamera
from holo_lab.calibration.whole_panel.peak_comparison import measure_peak_gain
from holo_lab.calibration.whole_panel.power_errors import measure_power_error_model
from holo_lab.calibration.whole_panel.records import PanelCalibration
from holo_lab.calibration.whole_panel.response_probe import measure_pixel_response, remove_response_from_efficiency
from holo_lab.calibration.whole_panel.speckle import capture_wide_speckle, compute_lit_mask, measure_pupil
from holo_lab.calibration.whole_panel.spot_measurement import SpotMeasurement, measure_spots
from holo_lab.calibration.whole_panel.switching_times import measure_slm_dynamics
from holo_lab.core.errors import BeamBlockedError, OpticalSignalError
from holo_lab.core.jobs import Job
from holo_lab.core.storage import get_timestamp
from holo_lab.core.worker.process import WorkerModule
from holo_lab.models.devices.pixel_response import PixelResponse
from holo_lab.models.whole_panel.fit.efficiency import SpotPowerSample, fit_efficiency
from holo_lab.models.whole_panel.fit.lens_aberration import refine_lens_aberration
from holo_lab.models.whole_panel.fit.pupil_fringes import fit_beam_fringes
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.traps.layout import compute_layout
from holo_lab.models.whole_panel.traps.refinement import solve_traps
from holo_lab.models.whole_panel.traps.state import TrapState
from holo_lab.models.whole_panel.traps.wgs import SpotSolution, SpotSolver
from holo_lab.models.whole_panel.twin import WholePanelTwin

if TYPE_CHECKING:
    from holo_lab.models.whole_panel.fit import field_of_view
else:
    field_of_view = WorkerModule("holo_lab.models.whole_panel.fit.field_of_view")

logger = logging.getLogger(__name__)

_CORNERS = np.array([[-1, -1], [1, -1], [-1, 1], [1, 1]])


def calibrate_whole_panel(
    camera: LinearizedCamera, initial: WholePanelTwin, current: WholePanelTwin, job: Job
) -> PanelCalibration:
    """Measure and validate a whole-panel twin.

    Args:
        camera: Shows the holograms and captures the frames.
        initial: The starting estimate, extrapolated from the aperture's twin.
        current: The twin in use. Its wavefront is kept unless the measured one gives higher peaks.
        job: For progress and cancellation.
    """
    bench, instrument = camera.bench, camera.instrument
    start_s, start_frame_count, start_busy_s = time.perf_counter(), bench.frame_count, bench.busy_s
    procedure = _WholePanelProcedure(camera, job)
    initial = replace(initial, flatness_levels=getattr(bench.slm, "flatness_levels", None))
    twin, wavefront_gain = procedure.measure_wavefront(
        initial.apply_drift(instrument.drift_xy), current.apply_drift(instrument.drift_xy)
    )
    twin, field_gain = procedure.measure_field_aberration(twin)
    twin = procedure.refine_twin(twin)
    power_error, position_error_px = procedure.validate_twin(twin)
    pixel_response = measure_pixel_response(camera, twin, job)
    if pixel_response and pixel_response.is_uneven:  # single frames show the camera's errors, not the twin's
        power_error = pixel_response.twin_rms
        twin = remove_response_from_efficiency(twin, pixel_response, camera.sensor_shape)
    error_model = measure_power_error_model(camera, twin, pixel_response or PixelResponse(), job)
    dynamics = measure_slm_dynamics(camera, twin, job.run_checkpoint)
    return PanelCalibration(
        created=get_timestamp(),
        mapping=instrument.geometry.encoder,
        exposure_s=instrument.readout.exposure_s,
        twin=twin.apply_drift(-instrument.drift_xy),
        frames=bench.frame_count - start_frame_count,
        seconds=time.perf_counter() - start_s - (bench.busy_s - start_busy_s),
        peak_gain=wavefront_gain * field_gain,
        power_error=power_error,
        position_error_px=position_error_px,
        error_model=error_model,
        pixel_response=pixel_response,
        dynamics=dynamics,
        notes=tuple(procedure.notes),
    )


class _WholePanelProcedure:
    """The stages of one calibration, which share a random generator and a list of notes."""

    def __init__(self, camera: LinearizedCamera, job: Job) -> None:
        self._camera, self._job, self._rng = camera, job, np.random.default_rng(0)
        self._start_frame_count = camera.bench.frame_count
        self._thresholds = camera.bench.settings.calibration
        self.notes: list[str] = []

    def measure_wavefront(self, initial: WholePanelTwin, current: WholePanelTwin) -> tuple[WholePanelTwin, float]:
        """Return the twin with the better of the measured and the `current` wavefront, and its peak gain."""
        fit = measure_pupil(self._camera, initial, self._report_stage)
        if is_poor_fit := fit.relative_residual > self._thresholds.max_speckle_residual:
            self._add_note(
                f"The wavefront fit leaves a relative residual of {fit.relative_residual:.2f} in the speckle, and "
                f"{self._thresholds.format_limit('max_speckle_residual')}. "
                "Check for vibration, or for stray light around the ROI."
            )
        self._report_stage("testing the wavefront")
        twin = fit.build_twin()
        if (gain := measure_peak_gain(self._camera, current, twin)) > 1:
            return twin, gain
        self._add_note(f"The measured wavefront gave {gain:.0%} of the previous peak, so the previous one is kept.")
        return replace(twin, beam=current.beam if is_poor_fit else twin.beam, wavefront_rad=current.wavefront_rad), 1.0

    def measure_field_aberration(self, twin: WholePanelTwin) -> tuple[WholePanelTwin, float]:
        """Return `twin` with the lens's distortion and, if it raises the peaks, its aberration; and the peak gain."""
        camera, panel = self._camera, SlmForwardModel(twin)
        self._report_stage("probing the field")
        xy = probes.create_jittered_grid(panel, 40, 2.5 * field_of_view.PATCH_LOBES, self._rng)
        spots = probes.select_measurable_probes(panel, xy, camera.sensor_shape)
        before = probes.measure_probe_spots(camera, panel, spots)
        is_detected = before.is_detected
        twin = replace(
            twin, field=field_of_view.fit_distortion(twin.field, spots.xy[is_detected], before.xy[is_detected])
        )
        panel, fit, frames = SlmForwardModel(twin), field_of_view.FieldAberrationFit(twin, panel.psf.lobe_px), []
        solver = SpotSolver(panel, spots)
        fill = 1.0 / np.quantile(before.relative_peak, 0.9)  # high, since the diversity phase lowers the peaks
        margin_px = 1.5 * field_of_view.PATCH_LOBES * panel.psf.lobe_px
        for seed, diversity in enumerate(fit.diversity):
            self._report_stage("probing the field")
            solver.reference_phase = panel.compute_reference_phase(solver.waves.reference_coefficients + diversity)
            frames.append(probes.capture_probe_frame(camera, solver, solver.superpose_gratings(seed), fill, margin_px))
        is_lit = compute_lit_mask(twin, frames[0].window)
        field = fit.fit_frames(
            spots.xy[is_detected],
            [(frame.intensity, is_lit & ~frame.is_saturated) for frame in frames],
            frames[0].window,
            camera.blur_px,
            lambda: self._report_stage("fitting the field"),
        )
        after = probes.measure_probe_spots(camera, SlmForwardModel(replace(twin, field=field)), spots)
        if (gain := float(after.relative_peak[is_detected].mean() / before.relative_peak[is_detected].mean())) > 1:
            return replace(twin, field=field), gain
        logger.info("Discarding the probes' fit of the aberration, which gave %.0f%% of the previous peak", 100 * gain)
        return replace(twin, field=replace(field, aberration_rad=twin.field.aberration_rad)), 1.0

    def refine_twin(self, twin: WholePanelTwin) -> WholePanelTwin:
        """Return `twin` with the beam's fine structure, a refined aberration, and the results of `measure_efficiency`.

        The beam's fit and the others need each other's results, so it is done coarsely first, and again at the end.
        """
        speckle = capture_wide_speckle(self._camera, SlmForwardModel(twin), self._report_stage)
        if not speckle.is_valid.any():
            return self.measure_efficiency(twin)
        report_progress = partial(self._report_stage, "fitting the wide speckle")
        coarse = fit_beam_fringes(speckle, twin, 3, report_progress)
        refined = self.measure_efficiency(refine_lens_aberration(speckle, coarse, report_progress))
        return fit_beam_fringes(speckle, refined.replace_pupil(twin.beam, twin.wavefront_rad), 10, report_progress)

    def measure_efficiency(self, twin: WholePanelTwin) -> WholePanelTwin:
        """Return `twin` with its crosstalk, response, efficiency and distortion fitted to arrays of probes."""
        panel, rng = SlmForwardModel(twin), self._rng
        arrays = [probes.create_jittered_grid(panel, 110, 7, rng) for _ in range(4)]
        arrays += [probes.create_harmonic_grid(panel, side_count, rng) for side_count in (6, 9)]
        arrays += [probes.create_cluster(panel, unit_xy, 6, 5.3) for unit_xy in (*_CORNERS, np.array([0.3, -0.2]))]
        samples, requested_xy, measured_xy, fill = [], [], [], 0.4
        for xy in arrays:
            self._report_stage("measuring efficiency")
            solver = SpotSolver(panel, probes.select_measurable_probes(panel, xy, self._camera.sensor_shape))
            amplitudes = solver.run_iterations(np.exp(2j * np.pi * rng.random(len(solver.spots))), 6)
            solution = solver.equalize_powers(amplitudes, solver.spots.weight, 0.05)
            sample, measurement, peak_ratio = self._measure_powers(solver, solution, fill)
            fill = 0.75 / peak_ratio
            if sample.is_valid.any():
                samples.append(sample)
                requested_xy.append(solver.spots.xy[sample.is_valid])
                measured_xy.append(measurement.xy[sample.is_valid])
        if not samples:
            raise OpticalSignalError(
                f"The probe spots saturated the camera in all {len(arrays)} frames. Lower the laser power, and "
                "calibrate again."
            )
        field = field_of_view.fit_distortion(twin.field, np.concatenate(requested_xy), np.concatenate(measured_xy))
        power_noise = self._camera.instrument.geometry.reference.power_noise
        return fit_efficiency(
            replace(twin, field=field),
            samples,
            power_noise,
            lambda: self._report_stage("fitting crosstalk and efficiency"),
        )

    def validate_twin(self, twin: WholePanelTwin) -> tuple[float, float]:
        """Return the rms relative power error, net of camera noise, and position error in pixels on held-out arrays."""
        panel, power_variances, position_variances = SlmForwardModel(twin), [], []
        for pitch_lobes, unit_xy in enumerate(([0.55, 0.6], [-0.8, -0.5], [0.7, -0.9]), 5):
            self._report_stage("validating")
            xy = probes.create_cluster(panel, np.array(unit_xy), 5, pitch_lobes)
            spots = probes.select_measurable_probes(panel, xy, self._camera.sensor_shape)
            traps = TrapState.from_spots(spots, np.ones(len(spots), bool), np.zeros(2))
            _, solver, solution = solve_traps(panel, traps, 0, self._job.run_checkpoint)
            sample, measurement, _ = self._measure_powers(solver, solution, 0.7)
            if (is_valid := sample.is_valid).any():
                noise_variance = np.mean((measurement.noise / measurement.power)[is_valid] ** 2)
                variance = np.log(sample.measured_fraction / solution.power[is_valid]).var() - noise_variance
                # An error below the estimate's own standard error cannot be told from zero.
                power_variances.append(max(variance, noise_variance * np.sqrt(2 / is_valid.sum())))
                position_variances.append(np.mean(np.sum((measurement.xy - solver.spots.xy)[is_valid] ** 2, axis=1)))
        error_px = float(np.sqrt(np.mean(position_variances))) if position_variances else np.inf
        if error_px > (limit_px := max(panel.psf.radius_px, self._thresholds.max_position_error_px)):
            cause = (
                f"the test spots' position error is {error_px:.1f} px rms, above the limit of {limit_px:.1f} px "
                "(max_position_error_px under [calibration] in bench.toml)"
                if position_variances
                else "no test spot could be measured"
            )
            raise OpticalSignalError(
                f"The whole-panel calibration failed validation: {cause}. Nothing was stored. "
                "Wait until the bench is stable, and calibrate again."
            )
        return float(np.sqrt(np.median(power_variances))), error_px

    def _measure_powers(
        self, solver: SpotSolver, solution: SpotSolution, fill: float
    ) -> tuple[SpotPowerSample, SpotMeasurement, float]:
        """Capture one frame. The last value returned is the brightest spot's measured / predicted peak."""
        camera, panel, spots, psf = self._camera, solver.panel, solver.spots, solver.panel.psf
        frame = probes.capture_probe_frame(camera, solver, solution, fill, 6 * psf.radius_px)
        radius_px = compute_layout(panel, spots, camera.sensor_shape, camera.blur_px).radius_px
        measurement = measure_spots(frame, spots.xy, radius_px, np.ones(len(spots), bool))
        fraction, is_saturated = (
            measurement.power / (psf.total_power * psf.main_lobe_fraction),
            measurement.is_saturated,
        )
        snr = measurement.power / measurement.noise
        is_valid = ~is_saturated & (snr > self._thresholds.min_power_snr) & (fraction > 0.3 * np.median(fraction))
        if not (is_valid | is_saturated).any():
            raise BeamBlockedError(
                f"The probe spots' best signal-to-noise ratio is {snr.max():.1f}, and "
                f"{self._thresholds.format_limit('min_power_snr')}. {BEAM_BLOCKED_MESSAGE}"
            )
        peak_ratio = measurement.peak_intensity / (solution.power.max() * psf.peak_intensity)
        sample = SpotPowerSample(
            solver=solver, steps=solution.steps, is_valid=is_valid, measured_fraction=fraction[is_valid]
        )
        return sample, measurement, peak_ratio * (2 if is_saturated.mean() > 0.1 else 1)

    def _add_note(self, note: str) -> None:
        logger.warning("%s", note)
        self.notes.append(note)

    def _report_stage(self, stage: str) -> None:
        self._job.report_progress(stage, frames=self._camera.bench.frame_count - self._start_frame_count)
