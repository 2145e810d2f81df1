"""The sequence of steps that calibrates the geometry of an unknown bench."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from holo_lab.calibration.common.detection import find_brightest_spot
from holo_lab.calibration.common.exposure import (
    find_exposure,
    measure_readout,
    measure_saturation_level,
)
from holo_lab.calibration.common.exposure_step import measure_exposure_step
from holo_lab.calibration.common.frame_cache import ResumableCapture
from holo_lab.calibration.common.records import BenchGeometry, DriftReference
from holo_lab.calibration.common.registration import create_reference_pattern, register_images
from holo_lab.calibration.common.stability_check import ReferenceFrame
from holo_lab.calibration.geometry.aperture_sizes import (
    ApertureSizes,
    compute_max_aperture_px,
    get_fixed_sizes,
    list_candidate_sizes,
)
from holo_lab.calibration.geometry.beam_centre import measure_beam
from holo_lab.calibration.geometry.focus import measure_focus
from holo_lab.calibration.geometry.phase_response import measure_phase_response
from holo_lab.calibration.geometry.roi_placement import RoiPlanner, select_roi_position
from holo_lab.calibration.geometry.settle_time import measure_settle_time
from holo_lab.calibration.geometry.spot_search import SpotSearch
from holo_lab.core.errors import OpticalSignalError
from holo_lab.core.idle_pattern import get_level_dtype
from holo_lab.core.records import Readout, Roi
from holo_lab.core.settings import PAPER_APERTURE_PX
from holo_lab.models.aperture.encoding import HologramEncoder, compute_grid_offsets_px
from holo_lab.models.devices.slm_response import PHASE_STEP_COUNT, SlmResponse
from holo_lab.models.devices.usable_field import UsableField

WORKING_PEAK_FRACTION = 0.75
_PROBE_PEAK_FRACTION = 0.22
"""Low enough for the brighter gratings of `measure_phase_response`."""
_REFERENCE_FRAME_COUNT = 4
_RESIZE_TOLERANCE = 1.25
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GeometryResult:
    """The result of `calibrate_geometry`. `beam_centre_xy` is in panel pixels."""

    encoder: HologramEncoder
    readout: Readout
    response: SlmResponse
    beam_centre_xy: tuple[float, float]
    reference_frame: ReferenceFrame
    usable_field: UsableField | None


@dataclass(frozen=True)
class _InitialGeometry:
    """The result of the search. One spot of `encoder` fills the camera's range at about `full_scale_exposure_s`."""

    encoder: HologramEncoder
    roi: Roi
    full_scale_exposure_s: float
    planner: RoiPlanner
    has_fixed_sizes: bool


def calibrate_geometry(
    capture: ResumableCapture,
    reduce_current: Callable[[], AbstractContextManager[object]],
    previous: BenchGeometry | None = None,
) -> GeometryResult:
    """Measure the usable field, place the ROI and the aperture, and measure the SLM's response and the readout.

    Args:
        capture: The source of frames.
        reduce_current: Returns a context with reduced laser current, for the probes whose positions are unknown.
        previous: An earlier geometry of this bench, whose sizes are kept unless the settings give others.
    """
    bench = capture.bench
    fixed_sizes = get_fixed_sizes(bench.settings.hologram, bench.identity, previous)
    with reduce_current():
        initial = _estimate_initial_encoder(capture, fixed_sizes)
    capture.stage = "setting the exposure"
    levels, roi = initial.encoder.encode_spot(np.zeros(2)), initial.roi
    saturation_level = measure_saturation_level(capture, levels, roi, initial.full_scale_exposure_s)
    bench.exposure_step_s = measure_exposure_step(capture, levels, roi, initial.full_scale_exposure_s, saturation_level)
    expected_exposure_s = _PROBE_PEAK_FRACTION * initial.full_scale_exposure_s
    exposure_s, frame = find_exposure(
        capture, levels, roi, expected_exposure_s, saturation_level, _PROBE_PEAK_FRACTION, tolerance=0.3
    )
    reference_frame = ReferenceFrame(levels=levels, window=roi, exposure_s=exposure_s, raw=frame)
    with reference_frame.diagnose_on_error(bench):
        if exposure_s > 3 * expected_exposure_s:  # a narrow or aberrated beam: the first frame may not have saturated
            saturation_level = measure_saturation_level(capture, levels, roi, exposure_s / _PROBE_PEAK_FRACTION)
        return _refine_geometry(capture, initial, reference_frame, saturation_level)


def _refine_geometry(
    capture: ResumableCapture, initial: _InitialGeometry, reference_frame: ReferenceFrame, saturation_level: float
) -> GeometryResult:
    """Run the steps that require a correctly exposed spot at the ROI's centre."""
    bench, levels, encoder = capture.bench, reference_frame.levels, initial.encoder
    roi, exposure_s, usable_field = initial.roi, reference_frame.exposure_s, initial.planner.usable_field
    defocus = measure_focus(capture, encoder, roi, reference_frame.raw, exposure_s, saturation_level)
    if defocus.curvature.any():
        encoder = defocus.apply_correction(encoder)
        levels = encoder.encode_spot(np.zeros(2))
        saturation_level = measure_saturation_level(capture, levels, roi, exposure_s / _PROBE_PEAK_FRACTION / 4)
        exposure_s, _ = find_exposure(
            capture, levels, roi, exposure_s / 3, saturation_level, _PROBE_PEAK_FRACTION, tolerance=0.3
        )
    if bench.settings.slm.settle_ms is None:
        capture.stage = "measuring the settle time"
        displaced_levels = encoder.encode_spot(np.array([0.2, 0.1]) * roi.width)
        bench.settle_s = capture.measure_scalar(
            "settle", lambda: measure_settle_time(bench, displaced_levels, levels, roi, exposure_s)
        )
    capture.stage = "measuring the phase response"
    response = measure_phase_response(capture, encoder, roi, exposure_s, saturation_level)
    encoder = replace(encoder, level_of_phase=response.compute_level_table(get_level_dtype(encoder.panel_bits)))
    capture.stage = "centring the aperture on the beam"
    beam_xy, beam_radius_px = measure_beam(
        capture, encoder, defocus, roi, usable_field, 2 * exposure_s, saturation_level
    )
    if not initial.has_fixed_sizes:
        encoder, roi = _fit_sizes_to_beam(capture, initial.planner, encoder, roi, beam_radius_px)
    encoder = defocus.move_aperture(encoder, Roi.from_centre(beam_xy, encoder.aperture.width, encoder.panel_shape))
    if defocus.curvature.any():  # the correction's coefficients depend on the aperture's size
        encoder = defocus.apply_correction(encoder)
    capture.stage = "measuring the grid"
    # Below the working level: until aberration is corrected, some patterns peak higher than a single spot does.
    exposure_s, _ = find_exposure(
        capture, encoder.encode_spot(np.zeros(2)), roi, 2 * exposure_s, saturation_level, 0.5, tolerance=0.3
    )
    encoder = _align_grid(capture, encoder, roi, exposure_s)
    return GeometryResult(
        encoder=encoder,
        readout=measure_readout(capture, encoder, roi, exposure_s, saturation_level),
        response=response,
        beam_centre_xy=tuple(beam_xy.tolist()),
        reference_frame=reference_frame,
        usable_field=usable_field,
    )


def measure_working_readout(
    capture: ResumableCapture, encoder: HologramEncoder, previous: Readout, brightness_ratio: float
) -> Readout:
    """Return the readout that puts the grid's brightest spot at `WORKING_PEAK_FRACTION` of the camera's range.

    `brightness_ratio` is that spot's expected peak with the `previous` readout, divided by the working peak.
    """
    capture.stage = "setting the working exposure"
    f = np.zeros(encoder.grid**2)
    f[np.hypot(*encoder.grid_cycles.T).argmin()] = 1
    levels = encoder.encode_gray_levels(f.reshape(encoder.grid, -1))
    roi, saturation_level = previous.roi, previous.saturation_counts
    exposure_s = previous.exposure_s / brightness_ratio
    exposure_s, _ = find_exposure(
        capture, levels, roi, exposure_s, saturation_level, WORKING_PEAK_FRACTION, tolerance=0.05
    )
    return measure_readout(capture, encoder, roi, exposure_s, saturation_level)


def verify_geometry(capture: ResumableCapture, encoder: HologramEncoder, readout: Readout) -> BenchGeometry:
    """Measure a drift reference, and verify `encoder` with a spot at a new position. Raises `OpticalSignalError`."""
    capture.stage = "verifying the geometry"
    f = create_reference_pattern(encoder.grid)
    levels = encoder.encode_gray_levels(f)
    frames = [capture.capture_frame(levels, readout.roi, readout.exposure_s) for _ in range(_REFERENCE_FRAME_COUNT)]
    images = readout.convert_to_counts(np.array(frames))
    mean = images.mean(axis=0)
    offset_xy = np.array([0.11, -0.17]) * encoder.roi_px
    spot_frame = capture.capture_frame(encoder.encode_spot(offset_xy), readout.roi, readout.exposure_s)
    spot = find_brightest_spot(spot_frame, readout.saturation_counts)
    registrations = [register_images(image, mean, encoder.spot_px) for image in images]
    power_ratios = [registration.power_ratio for registration in registrations]
    thresholds = capture.bench.settings.calibration
    power_change = 1 / max(min(power_ratios), 1e-3)
    if spot is None or spot.peak_counts < 0.03 * readout.full_scale or power_change > thresholds.max_power_change:
        cause = (
            f"by a factor of {power_change:.2f}, and {thresholds.format_limit('max_power_change')}"
            if power_change > thresholds.max_power_change
            else "while a test spot was shown"
        )
        raise OpticalSignalError(
            f"The calibration failed verification: the signal dropped out {cause}. "
            "Check that the beam is not blocked and the laser power is stable, and calibrate again."
        )
    error_px = np.hypot(*(spot.xy - offset_xy - (encoder.roi_px - 1) / 2))
    max_error_px = thresholds.max_position_error_px / 2 + 0.25 * max(encoder.spot_px, spot.width_px)
    if error_px > max_error_px or spot.is_saturated:
        position_failure = (
            f"is {error_px:.1f} px from its target position (limit {max_error_px:.1f} px, which "
            "max_position_error_px under [calibration] in bench.toml raises)"
        )
        raise OpticalSignalError(
            f"The calibration failed verification: a test spot "
            f"{'saturated the camera' if spot.is_saturated else position_failure}. "
            "The bench moved or changed during the calibration; let it stabilize, and calibrate again."
        )
    jitter_px = np.sqrt(np.var([registration.shift_xy for registration in registrations], axis=0, ddof=1).mean())
    reference = DriftReference(
        f=f, image=mean, jitter_px=float(jitter_px), power_noise=float(np.std(power_ratios, ddof=1))
    )
    bench = capture.bench
    return BenchGeometry(
        bench=bench.identity, encoder=encoder, readout=readout, settle_s=bench.settle_s, reference=reference
    )


def _estimate_initial_encoder(capture: ResumableCapture, fixed_sizes: ApertureSizes | None) -> _InitialGeometry:
    """Find the first order, and choose the ROI, and the sizes unless `fixed_sizes` gives them."""
    bench = capture.bench
    identity, settings = bench.identity, bench.settings.hologram
    search = SpotSearch(
        capture, fixed_sizes.aperture_px if fixed_sizes else min(PAPER_APERTURE_PX, *identity.panel_shape)
    )
    detection = search.find_first_order()
    planner = RoiPlanner(search, detection)
    candidates = [fixed_sizes] if fixed_sizes else list_candidate_sizes(identity, detection.px_per_cycle)
    with search.reference_frame.diagnose_on_error(bench):
        sizes, roi, detection = select_roi_position(search, planner, detection, candidates, settings.roi_xy)
    peak_counts = detection.spot.peak_counts * (sizes.aperture_px / search.patch_px) ** 4
    carrier_xy = detection.compute_grating_cycles(roi.centre_xy)
    sawtooth = np.arange(PHASE_STEP_COUNT) / PHASE_STEP_COUNT * search.depth * 2**identity.panel_bits
    panel_centre_xy = Roi.from_shape(identity.panel_shape).centre_xy
    encoder = HologramEncoder(
        panel_shape=identity.panel_shape,
        panel_bits=identity.panel_bits,
        aperture=Roi.from_centre(panel_centre_xy, sizes.aperture_px, identity.panel_shape),
        grid=settings.grid,
        roi_px=sizes.roi_px,
        carrier_xy=carrier_xy,
        px_per_cycle=detection.px_per_cycle,
        level_of_phase=sawtooth.astype(get_level_dtype(identity.panel_bits)),
        correction_rad=np.zeros((1, 1)),
        idle_axis=_select_idle_axis(carrier_xy),
    )
    return _InitialGeometry(
        encoder=encoder,
        roi=roi,
        full_scale_exposure_s=search.exposure_s * 2**identity.sensor_bits / peak_counts,
        planner=planner,
        has_fixed_sizes=fixed_sizes is not None,
    )


def _select_idle_axis(carrier_xy: np.ndarray) -> int:
    return int(abs(carrier_xy[1]) > abs(carrier_xy[0]) / 2)


def _fit_sizes_to_beam(
    capture: ResumableCapture, planner: RoiPlanner, encoder: HologramEncoder, roi: Roi, beam_radius_px: float
) -> tuple[HologramEncoder, Roi]:
    """Return a smaller aperture and a larger ROI if the beam underfills the aperture, and the arguments otherwise."""
    max_aperture_px = compute_max_aperture_px(encoder.px_per_cycle, beam_radius_px)
    if encoder.aperture.width < _RESIZE_TOLERANCE * max_aperture_px:
        return encoder, roi
    candidates = list_candidate_sizes(capture.bench.identity, encoder.px_per_cycle, max_aperture_px)
    larger = [sizes for sizes in candidates if sizes.roi_px > roi.width]
    sizes, new_roi = planner.select_roi([*larger, ApertureSizes(encoder.aperture.width, roi.width)])
    if sizes not in larger:
        return encoder, roi
    _logger.info("The beam's radius is %.0f px, so the sizes change to %s", beam_radius_px, sizes)
    encoder = encoder.shift_carrier(new_roi.centre_xy - roi.centre_xy)
    aperture = Roi.from_centre(encoder.aperture.centre_xy, sizes.aperture_px, encoder.panel_shape)
    idle_axis = _select_idle_axis(encoder.carrier_xy)
    return replace(encoder, aperture=aperture, roi_px=sizes.roi_px, idle_axis=idle_axis), new_roi


def _align_grid(capture: ResumableCapture, encoder: HologramEncoder, roi: Roi, exposure_s: float) -> HologramEncoder:
    """Return `encoder` refitted to the measured positions of spots at the grid's four corners."""
    identity, corner_px = capture.bench.identity, compute_grid_offsets_px(encoder.grid, encoder.roi_px)[-1]
    window = Roi.from_centre(roi.centre_xy, 2 * roi.width, identity.sensor_shape)
    search_px = round(roi.width / 3 + 3 * encoder.spot_px)
    target_offsets = corner_px * np.array([[-1, -1], [1, -1], [-1, 1], [1, 1]])
    measured_offsets = []
    for offset_xy in target_offsets:
        frame = capture.capture_frame(encoder.encode_spot(offset_xy), window, exposure_s)
        region = Roi.from_centre(roi.centre_xy + offset_xy - window[:2], search_px, frame.shape)
        spot = find_brightest_spot(frame[region.slices], 2**identity.sensor_bits)
        if spot is None:
            x, y = roi.centre_xy + offset_xy
            raise OpticalSignalError(
                f"No probe spot was detected at ({x:.0f}, {y:.0f}), a corner of the ROI. "
                "Check that the beam is not blocked, and that no stop or iris covers a part of the ROI."
            )
        measured_offsets.append(spot.xy + region[:2] + window[:2] - roi.centre_xy)
    design_matrix = np.column_stack([encoder.compute_grating_cycles(target_offsets) - encoder.carrier_xy, np.ones(4)])
    coefficients = np.linalg.lstsq(design_matrix, np.array(measured_offsets))[0]
    return replace(encoder, px_per_cycle=coefficients[:2].T).shift_carrier(-coefficients[2])
