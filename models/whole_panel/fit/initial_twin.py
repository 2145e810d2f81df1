"""Initial estimates of the whole-panel twin, before anything outside the aperture has been measured."""

from dataclasses import replace

import numpy as np

from holo_lab.core.records import Readout, Roi
from holo_lab.models.aperture.encoding import HologramEncoder
from holo_lab.models.aperture.twin import ApertureTwin
from holo_lab.models.devices.slm_response import SlmResponse, compute_crosstalk_fractions
from holo_lab.models.devices.usable_field import UsableField
from holo_lab.models.whole_panel.forward_model import SlmForwardModel
from holo_lab.models.whole_panel.lattice import compute_pixel_positions
from holo_lab.models.whole_panel.spots import Spots
from holo_lab.models.whole_panel.traps.wgs import SpotSolver
from holo_lab.models.whole_panel.twin import MONOMIAL_COUNT, NYQUIST_CYCLES, FieldOfViewModel, WholePanelTwin
from holo_lab.models.whole_panel.zernike import compute_unit_axes, fit_phase

_WAVEFRONT_PRIOR_RAD = (0, 30, 10, 1, 0.3)
"""The prior standard deviation of a wavefront's terms of each degree, at the edge of the inscribed circle."""
_REFERENCE_PEAK_FRACTION = 0.75
"""The fraction of full scale at which the aperture calibration exposes its reference spot."""


def create_nominal_twin(shape: tuple[int, int], bits: int, field: FieldOfViewModel) -> WholePanelTwin:
    """Create a twin with a flat wavefront, a Gaussian beam that fills the SLM, and a linear response over 2π.

    The SLM has `shape` (rows, columns) and 2^`bits` grey levels, and `field` is the model of the lens.
    """
    x, y = compute_unit_axes(shape)
    beam = np.exp(-(x**2 + y**2) / 1.5).astype(np.float32)
    return WholePanelTwin(
        beam=beam / beam.sum(),
        wavefront_rad=np.zeros(shape, np.float32),
        phase_rad=(2 * np.pi * np.arange(2**bits) / 2**bits).astype(np.float32),
        crosstalk=np.zeros((2, 2)),
        field=field,
    )


def extrapolate_aperture_twin(
    encoder: HologramEncoder,
    readout: Readout,
    sensor_shape: tuple[int, int],
    response: SlmResponse | None,
    aperture_twin: ApertureTwin | None,
    usable_field: UsableField | None,
) -> WholePanelTwin:
    """Extrapolate an aperture calibration to the whole SLM.

    Args:
        encoder: The calibrated geometry and grey-level table.
        readout: The calibrated ROI and exposure.
        sensor_shape: The camera's (rows, columns).
        response: The measured phase response; with None the encoder's table is inverted.
        aperture_twin: The source of the beam and the wavefront; with None they are nominal.
        usable_field: Where light can land, if it was measured.
    """
    origin_xy, aperture = readout.roi.centre_xy, encoder.aperture
    zero_order_xy = origin_xy - encoder.px_per_cycle @ encoder.carrier_xy
    half_extent_xy = NYQUIST_CYCLES * np.abs(encoder.px_per_cycle).sum(axis=1)
    low = np.maximum(zero_order_xy - half_extent_xy, 0).astype(int)
    high = np.minimum(zero_order_xy + half_extent_xy, sensor_shape[::-1]).astype(int)
    if usable_field and usable_field.area_fraction < 1:
        box = usable_field.bounding_box
        low, high = np.maximum(low, box[:2]), np.minimum(high, np.add(box[:2], box[2:]))
    extent = Roi(*low.tolist(), *(high - low).tolist())
    field = FieldOfViewModel.create_ideal(origin_xy, encoder.carrier_xy, encoder.px_per_cycle, extent)
    twin = create_nominal_twin(encoder.panel_shape, encoder.panel_bits, replace(field, usable_field=usable_field))
    if response:
        fractions = compute_crosstalk_fractions(response.crosstalk_px)
        twin = replace(twin, phase_rad=response.phase_rad, crosstalk=np.array([fractions, fractions]))
    else:
        twin = replace(twin, phase_rad=invert_lookup_table(encoder.level_of_phase, encoder.panel_bits))
    amplitude = np.sqrt(_REFERENCE_PEAK_FRACTION)
    if aperture_twin:
        twin = replace(twin, blur_px=aperture_twin.camera.blur_px)
        twin = _extrapolate_pupil(twin, aperture_twin.pupil_image, aperture)
        amplitude = float(np.abs(aperture_twin.pupil_image).mean())
    spot = SpotSolver(SlmForwardModel(twin), Spots.at(origin_xy)).superpose_gratings()
    scale = amplitude / twin.beam[aperture.slices].sum() / np.sqrt(readout.exposure_s * spot.power[0])
    return replace(twin, beam=twin.beam * np.float32(scale))


def invert_lookup_table(level_of_phase: np.ndarray, bits: int) -> np.ndarray:
    """Return the phase in radians of all 2^`bits` grey levels, from `level_of_phase` at equal steps over 2π."""
    levels, index, counts = np.unique(level_of_phase, return_inverse=True, return_counts=True)
    cycles = np.bincount(index, np.arange(len(index))) / counts / len(index)
    phase_rad = 2 * np.pi * np.abs(np.interp(np.arange(2**bits), levels, cycles - cycles[0]))
    excess = np.arange(2**bits) - np.clip(np.arange(2**bits), levels[0], levels[-1])
    phase_rad += 1e-6 * excess  # keeps the response strictly monotonic over the unused levels
    return (phase_rad - phase_rad[0]).astype(np.float32)


def _extrapolate_pupil(twin: WholePanelTwin, pupil: np.ndarray, aperture: Roi) -> WholePanelTwin:
    """Fit a circular Gaussian beam and a low-order wavefront to the complex `pupil` within `aperture`."""
    centre_xy = aperture.centre_xy - Roi.from_shape(twin.shape).centre_xy
    offsets_px = compute_pixel_positions(len(pupil)) * aperture.width / len(pupil)
    degree = np.add.outer(np.arange(MONOMIAL_COUNT), np.arange(MONOMIAL_COUNT))
    is_used = (degree > 0) & (degree < MONOMIAL_COUNT)
    monomials = np.eye(MONOMIAL_COUNT**2).reshape(-1, MONOMIAL_COUNT, MONOMIAL_COUNT)[is_used.ravel()]
    terms = np.moveaxis(twin.evaluate_polynomial(monomials, offsets_px, offsets_px), 0, -1)
    coefficients = np.zeros((MONOMIAL_COUNT, MONOMIAL_COUNT))
    coefficients[is_used] = fit_phase(pupil, terms, np.array(_WAVEFRONT_PRIOR_RAD)[degree[is_used]], 0.02)
    y, x = (compute_pixel_positions(size) - centre for size, centre in zip(twin.shape, centre_xy[::-1], strict=True))

    squared_radius = np.add.outer(offsets_px**2, offsets_px**2).ravel() / twin.radius_px**2
    amplitude = np.abs(pupil).ravel()
    decay = max(-np.polyfit(squared_radius, np.log(amplitude + 1e-6), 1, w=amplitude)[0], 0.1)
    beam = np.exp(-decay * np.add.outer(y**2, x**2) / twin.radius_px**2).astype(np.float32)
    return replace(twin, beam=beam, wavefront_rad=twin.evaluate_polynomial(coefficients, y, x))
