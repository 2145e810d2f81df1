"""From a complex target in a sensor window to a measured hologram."""

import logging

import numpy as np

from holo_lab.app.holograms.request import HologramRequest
from holo_lab.app.whole_panel.beam_shaping import MAX_BLOCKED_FRACTION, contains_zero_order, describe_shape_error
from holo_lab.app.whole_panel.context import WholePanelContext
from holo_lab.app.whole_panel.fields.beam_arrays import BeamArray
from holo_lab.app.whole_panel.fields.result import FieldResult
from holo_lab.calibration.common.drift_compensation import DriftCompensatedBench
from holo_lab.calibration.whole_panel.field_feedback import correct_field
from holo_lab.calibration.whole_panel.linearized_camera import LinearizedCamera, intensity_to_counts
from holo_lab.core.errors import InputError
from holo_lab.core.jobs import Job
from holo_lab.core.records import Readout, Roi
from holo_lab.models.aperture.feasibility import InfeasibilityCause, InfeasibilityReport
from holo_lab.models.numerics.metrics import compute_intensity_error, compute_nrmse, fit_brightness_scale
from holo_lab.models.numerics.transforms import compute_intensity
from holo_lab.models.whole_panel.fields.efficient_size import find_efficient_size
from holo_lab.models.whole_panel.fields.phase_tilt import compute_tilted_fidelities
from holo_lab.models.whole_panel.fields.propagator import FieldPropagator, compute_fidelity
from holo_lab.models.whole_panel.fields.solver import FieldSolver
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.shaping.propagator import compute_spot_fwhm

_FIDELITY_TOLERANCE = 0.01
"""A field is met if its fidelity is within this of the requested one."""
_LOW_EFFICIENCY, _MIN_EFFICIENCY_GAIN = 0.35, 1.25
"""A field below the first is offered another size, if that multiplies its light by the second."""
_MAX_TILT_LOSS = 0.004
"""The fidelities are withheld if an undetermined tilt of the phase could lower them by more."""
_UNMEASURED_NOTE = (
    "The phase could not be measured: the frames are saturated, or no field explains them. "
    "The bench may have changed since its calibration."
)
_logger = logging.getLogger(__name__)


class WindowOptics:
    """The twin for one `window`, at the drift and power that `bench` has now. With no `bench`, nothing is measured.

    Attributes:
        propagator: The window's forward model.
        camera: Shows holograms and captures frames. None with no `bench`.
        usable_mask: Where light can land in the window.
    """

    def __init__(
        self, context: WholePanelContext, readout: Readout, window: Roi, bench: DriftCompensatedBench | None
    ) -> None:
        self.context, self.window, self.full_scale = context, window, readout.full_scale
        panel = SlmForwardModel(context.panel.twin.apply_drift(bench.drift_xy)) if bench else context.panel
        self.propagator = FieldPropagator(panel, window, context.blur_px)
        self.camera = LinearizedCamera(bench, context.camera, context.pixel_response) if bench else None
        usable_field = panel.twin.field.usable_field
        self.usable_mask = usable_field.compute_window_mask(window) if usable_field else np.ones(window.shape, bool)
        self._exposure_s = readout.exposure_s * (bench.relative_power if bench else 1.0)

    def convert_to_counts(self, intensity: np.ndarray) -> np.ndarray:
        """Convert `intensity` to counts at the calibration's exposure."""
        return intensity_to_counts(self.context.camera, self.full_scale, intensity * self._exposure_s)

    def describe_obstruction(self, target_intensity: np.ndarray) -> str | None:
        """Return why no hologram can make `target_intensity` (..., rows, columns) in this window, if that is so."""
        blocked_fraction = float(target_intensity[..., ~self.usable_mask].sum() / target_intensity.sum())
        if blocked_fraction > MAX_BLOCKED_FRACTION:
            return f"the window {tuple(self.window)} puts {blocked_fraction:.0%} of its light outside the usable field"
        if contains_zero_order(self.propagator.panel, self.window):
            x, y = self.propagator.panel.twin.field.zero_order_xy
            return f"the zero order, at ({x:.0f}, {y:.0f}), lies in the window"
        return None


def compute_field_hologram(
    optics: WindowOptics, target: np.ndarray, request: HologramRequest, job: Job, beams: BeamArray | None = None
) -> FieldResult:
    """Return the result for the complex `target`, which has the shape of the window, and is that of any `beams`."""
    propagator, context, window = optics.propagator, optics.context, optics.window
    grid_target = propagator.resample_from_window(target.real) + 1j * propagator.resample_from_window(target.imag)
    if not np.abs(grid_target[propagator.window_mask]).max() > 1e-6:
        raise InputError("The target has no bright part as wide as a spot. Enlarge its features.")
    solver = FieldSolver(propagator, grid_target[None], check_cancelled=job.run_checkpoint)
    state, notes, target_intensity = solver.solve_field(request.fidelity), context.notes, compute_intensity(target)
    obstruction, measurement = optics.describe_obstruction(target_intensity), None
    if optics.camera and request.measure and not obstruction:
        measurement = correct_field(optics.camera, solver, state, grid_target, request.feedback, job)
        state = measurement.state
        if measurement.field is None:
            notes += (_UNMEASURED_NOTE,)

    def convert_to_window(grid_field: np.ndarray) -> np.ndarray:
        field = propagator.resample_to_window(grid_field) * optics.usable_mask
        gain = np.exp(1j * np.angle(np.vdot(field, target))) * np.linalg.norm(target) / (np.linalg.norm(field) or 1)
        return (field * gain).astype(np.complex64)

    expected_field = (state.fields + state.model_error)[0]
    predicted_field, intensity = convert_to_window(expected_field), propagator.convert_to_image(expected_field)
    intensity *= optics.usable_mask
    measured_field = convert_to_window(measurement.field) if measurement and measurement.field is not None else None
    predicted_fidelity = compute_fidelity(predicted_field, target)
    measured_fidelity = None if measured_field is None else compute_fidelity(measured_field, target)
    predicted = optics.convert_to_counts(intensity)
    measured = optics.convert_to_counts(measurement.intensity) if measurement else None
    scale = fit_brightness_scale(measurement.intensity if measurement else intensity, target_intensity)
    target_counts = optics.convert_to_counts(target_intensity * scale)
    expected_counts = optics.convert_to_counts(target_intensity * fit_brightness_scale(intensity, target_intensity))
    predicted_nrmse = float(compute_nrmse(predicted, expected_counts))
    efficiency = float(intensity.sum() / propagator.panel.psf.total_power)
    mask = propagator.window_mask
    stray_error = 1 - compute_fidelity(expected_field[mask], grid_target[mask]) - state.max_error
    cause = _diagnose_shortfall(
        optics, obstruction, stray_error, predicted_fidelity, measured_fidelity, request.fidelity
    )
    is_too_fine, efficient_size = bool(cause and cause[0] is InfeasibilityCause.TOO_FINE), None
    if not obstruction and (is_too_fine or efficiency < _LOW_EFFICIENCY):
        size = find_efficient_size(propagator, grid_target, request.fidelity, solver.carrier_efficiency)
        if size and (size.magnification > 1 if is_too_fine else size.efficiency > _MIN_EFFICIENCY_GAIN * efficiency):
            efficient_size = size
    shortfall = cause and InfeasibilityReport(
        causes=(cause[0],),
        message=cause[1],
        light_wanted=1.0,
        offered_peak=float(target_counts.max()),
        offered_nrmse=predicted_nrmse,
        too_fine=1 - predicted_fidelity if is_too_fine else 0.0,
    )
    known_field = expected_field if measurement is None or measurement.field is None else measurement.field
    tilted = compute_tilted_fidelities(propagator, known_field, grid_target)
    tilt_loss, fidelity_up_to_tilt = float(tilted[1, 1] - tilted.min()), None
    if is_withheld := tilt_loss > _MAX_TILT_LOSS:
        fidelity_up_to_tilt = predicted_fidelity if measured_fidelity is None else measured_fidelity
        _logger.info("Withholding the fidelity: a tilt could lower it by %.4f, above %g", tilt_loss, _MAX_TILT_LOSS)
        notes += (
            "The fidelity is withheld: the field is so wide that the error of the beam's calibrated centre could tilt "
            f"its phase enough to lower it by {tilt_loss:.3f}. No frame shows that tilt, which changes no intensity.",
        )
    field_model = propagator.panel.twin.field
    carrier = field_model.sensor_xy_to_frequency(window.centre_xy)
    return FieldResult(
        method=request.method.name,
        levels=context.encode_levels(state.steps),
        panel_bits=context.panel.bits,
        window=window,
        target=target_counts,
        predicted=predicted,
        measured=measured,
        reachable=shortfall is None,
        shortfall=shortfall,
        predicted_nrmse=predicted_nrmse,
        measured_nrmse=None if measured is None else float(compute_nrmse(measured, target_counts)),
        measured_e_i=None
        if measured is None
        else float(compute_intensity_error(measured, target_counts, optics.full_scale)),
        efficiency=efficiency,
        notes=notes,
        target_field=target,
        predicted_field=predicted_field,
        measured_field=measured_field,
        predicted_fidelity=None if is_withheld else predicted_fidelity,
        measured_fidelity=None if is_withheld else measured_fidelity,
        fidelity_up_to_tilt=fidelity_up_to_tilt,
        power_fractions=solver.compute_power_fractions(state, efficiency),
        dump_xy=field_model.frequency_to_sensor_xy(carrier + solver.modulator.cycles_xy),
        requested_fidelity=request.fidelity,
        efficient_size=efficient_size,
        beams=beams,
    )


def _diagnose_shortfall(
    optics: WindowOptics,
    obstruction: str | None,
    stray_error: float,
    predicted: float,
    measured: float | None,
    requested: float,
) -> tuple[InfeasibilityCause, str] | None:
    """Return the cause and the message, unless the `predicted` and `measured` fidelities meet the `requested` one.

    `stray_error` is the fidelity that the hologram loses against the smooth pupil field that it encodes.
    """
    minimum = requested - _FIDELITY_TOLERANCE
    if obstruction:
        return InfeasibilityCause.OUT_OF_AREA, f"Out of reach: {obstruction}."
    if predicted < minimum and stray_error > _FIDELITY_TOLERANCE / 2:
        return InfeasibilityCause.UNREACHABLE_SHAPE, (
            f"Out of reach: its fidelity is {predicted:.3f}, as the window collects the light that the SLM's pixels "
            "scatter. Make the window smaller, or move it away from the zero order."
        )
    if predicted < minimum:
        fwhm_px = compute_spot_fwhm(optics.propagator.panel.twin, 0.0).max()
        return InfeasibilityCause.TOO_FINE, (
            f"Out of reach: its fidelity is {predicted:.3f}, as neither amplitude nor phase can change within a spot "
            f"of {fwhm_px:.1f} px. Enlarge it, or soften its edges."
        )
    if measured is not None and measured < minimum:
        _logger.warning("The measured fidelity is %.4f, below %.4f", measured, minimum)
        return InfeasibilityCause.MODEL_ERROR, (
            f"The twin meets the target, but the measured fidelity is {measured:.3f}. Add feedback, or calibrate again."
        )
    shape_error = (record.shape_error or 0.0) if (record := optics.context.panel_calibration) else 0.0
    if measured is None and predicted - shape_error**2 / 2 < minimum:  # half of a field's error changes its intensity
        return InfeasibilityCause.MODEL_ERROR, describe_shape_error(shape_error)
    return None
