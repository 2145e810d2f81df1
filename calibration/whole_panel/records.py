"""The stored result of a whole-panel calibration."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from holo_lab.calibration.common.records import ApertureCalibration
from holo_lab.core.storage import stored_record
from holo_lab.models.aperture.encoding import HologramEncoder
from holo_lab.models.devices.pixel_response import PixelResponse
from holo_lab.models.devices.slm_dynamics import SlmDynamics
from holo_lab.models.whole_panel.traps.uncertainty import PowerErrorModel
from holo_lab.models.whole_panel.twin import WholePanelTwin

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@stored_record("PanelCalibration")
@dataclass(frozen=True)
class PanelCalibration:
    """A whole-panel twin, with the aperture calibration's geometry that it extends and its validation metrics."""

    created: str
    mapping: HologramEncoder
    exposure_s: float
    """`mapping` and `exposure_s` are those of the aperture calibration."""
    twin: WholePanelTwin
    frames: int
    seconds: float
    """Computing time, excluding the devices'."""
    peak_gain: float | None
    """The measured peak of test spots over the field, divided by their peak without the new correction."""
    power_error: float | None
    """The rms relative error of predicted spot powers, on held-out frames."""
    position_error_px: float | None
    """The rms error of spot positions, on held-out frames."""
    notes: tuple[str, ...] = ()
    name: str = ""
    dynamics: SlmDynamics | None = None
    """The liquid crystal's time constants. None if they were not measured."""
    error_model: PowerErrorModel | None = None
    """How the error of predicted powers depends on the arrangement of spots, if that was measured."""
    pixel_response: PixelResponse | None = None
    """How uneven the camera's response is, if that was measured."""
    shape_error: float | None = None
    """The NRMSE between a held-out flat top and its prediction, if that was measured."""

    def __repr__(self) -> str:
        metrics = {
            "peak_gain": self.peak_gain,
            "power_error": self.power_error,
            "position_error_px": self.position_error_px,
        }
        measured = ", ".join(f"{name}={None if value is None else round(value, 4)}" for name, value in metrics.items())
        return (
            f"PanelCalibration(name={self.name!r}, created={self.created!r}, shape={self.twin.shape}, "
            f"frames={self.frames},\n    {measured}, notes={self.notes!r})"
        )

    def plot(self) -> "Figure":
        """Return a figure of the beam's amplitude, the wrapped wavefront and the phase response."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(12, 3.4), layout="constrained")
        beam_axes, wavefront_axes, response_axes = figure.subplots(1, 3)
        beam, wrapped_rad = self.twin.beam / self.twin.beam.max(), self.twin.wavefront_rad % (2 * np.pi)
        for axes, image, title, limit, colormap in (
            (beam_axes, beam, "Relative beam amplitude", 1, "inferno"),
            (wavefront_axes, wrapped_rad, "Wavefront (rad)", 2 * np.pi, "twilight"),
        ):
            figure.colorbar(axes.imshow(image, cmap=colormap, vmin=0, vmax=limit, interpolation="nearest"), ax=axes)
            axes.set(title=title, xlabel="x (SLM px)", ylabel="y (SLM px)")
        response_axes.plot(self.twin.phase_rad)
        response_axes.set(title="Phase response", xlabel="Grey level", ylabel="Phase (rad)")
        return figure

    def is_extension_of(self, calibration: ApertureCalibration) -> bool:
        """Return whether `calibration` has this record's geometry and phase response, as it does after a refresh."""
        stored, current = self.mapping, calibration.geometry.encoder
        return (
            np.array_equal(stored.px_per_cycle, current.px_per_cycle)
            and stored.aperture == current.aperture
            and np.array_equal(stored.level_of_phase, current.level_of_phase)
        )

    def adapt_twin(self, calibration: ApertureCalibration) -> WholePanelTwin:
        """Return the twin, updated for the drift and the power change that a refresh has put into `calibration`."""
        geometry, field = calibration.geometry, self.twin.field
        carrier_xy = field.carrier_xy + _compute_net_carrier(geometry.encoder) - _compute_net_carrier(self.mapping)
        beam = self.twin.beam * np.float32(np.sqrt(self.exposure_s / geometry.readout.exposure_s))
        blur_px = calibration.twin.camera.blur_px if calibration.twin else 0.0
        return replace(self.twin, beam=beam, field=replace(field, carrier_xy=carrier_xy), blur_px=blur_px)


def _compute_net_carrier(encoder: HologramEncoder) -> np.ndarray:
    """Return the carrier plus the tilt of the aperture's wavefront correction, in cycles per pixel."""
    correction = np.pad(encoder.correction_rad, (0, 1))
    return encoder.carrier_xy + np.array([correction[0, 1], correction[1, 0]]) / (np.pi * encoder.aperture.width)
