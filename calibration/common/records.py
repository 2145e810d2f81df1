"""The stored results of an aperture calibration."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from holo_lab.calibration.common.plots import CalibrationPlot, create_figure
from holo_lab.core.records import BenchIdentity, Readout, SlmCorrectionIdentity
from holo_lab.core.storage import Array, stored_record
from holo_lab.models.aperture.encoding import HologramEncoder
from holo_lab.models.aperture.frame_set import FrameSet
from holo_lab.models.aperture.twin import ApertureTwin
from holo_lab.models.devices.slm_response import SlmResponse
from holo_lab.models.devices.usable_field import UsableField

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@stored_record()
@dataclass(frozen=True)
class DriftReference:
    """A fixed f-matrix and its image in counts, against which drift and power are measured.

    Attributes:
        jitter_px: The frame-to-frame pointing noise, rms on each axis.
        power_noise: The frame-to-frame relative power noise, rms.
    """

    f: Array
    image: Array
    jitter_px: float
    power_noise: float


@stored_record(encoder="mapping")
@dataclass(frozen=True)
class BenchGeometry:
    """All that is needed to measure the image of an f-matrix on one bench. Every data set stores a copy.

    Attributes:
        usable_field: Where light can land on the sensor. None if the calibration did not measure it.
    """

    bench: BenchIdentity
    encoder: HologramEncoder
    readout: Readout
    settle_s: float
    reference: DriftReference
    usable_field: UsableField | None = None
    slm_correction: SlmCorrectionIdentity | None = None
    """None in format 1. The calibration job sets it."""


@stored_record(noise_floor_nrmse="floor", rejection_reason="refusal")
@dataclass(frozen=True)
class ValidationResult:
    """How well a twin predicts held-out frames.

    Attributes:
        nrmse: The mean NRMSE of the predictions.
        noise_floor_nrmse: The NRMSE between two frames of one hologram. A perfect twin scores 0.71 of it.
        model_error: The part of `nrmse` that noise does not explain.
        rejection_reason: The likely cause, if the twin is rejected.
        measured: The held-out image with the largest error, in counts.
        predicted: The twin's prediction of `measured`.
    """

    nrmse: float
    noise_floor_nrmse: float
    model_error: float
    rejection_reason: str | None
    measured: Array
    predicted: Array


@stored_record("Calibration", frame_count="frames", validation="verdict")
@dataclass(frozen=True)
class ApertureCalibration:
    """The geometry of a bench and the twin of its aperture.

    Attributes:
        created: The time of creation, in ISO 8601 format.
        twin: None if it was rejected; `geometry` then still serves the methods of Gladrow 2019.
        response: The SLM's phase response. None if the twin was fitted from a data set.
        beam_centre_xy: The beam's centre in panel pixels. None if the twin was fitted from a data set.
        in_use: False if the twin was rejected while the previous calibration was still valid.
        name: The name of its directory in the workspace.
    """

    created: str
    geometry: BenchGeometry
    frame_count: int
    twin: ApertureTwin | None
    validation: ValidationResult
    response: SlmResponse | None = None
    beam_centre_xy: tuple[float, float] | None = None
    in_use: bool = True
    name: str = ""

    def __repr__(self) -> str:
        validation, readout = self.validation, self.geometry.readout
        return (
            f"<ApertureCalibration {self.name!r}, created {self.created} from {self.frame_count} frames\n"
            f" {self.geometry.bench}\n"
            f" aperture {list(self.geometry.encoder.aperture)}, ROI {list(readout.roi)}, "
            f"exposure {readout.exposure_s * 1e3:.3g} ms\n"
            f" twin {'accepted' if self.twin else 'rejected'}: NRMSE {validation.nrmse:.3f}, "
            f"noise floor {validation.noise_floor_nrmse:.3f}>"
        )

    @property
    def status_text(self) -> str:
        """One line that states whether the twin was accepted, or why it was rejected."""
        reason = self.validation.rejection_reason
        return f"The twin was refused: {reason}" if reason else "The twin explains this bench."

    def create_plots(self) -> list[CalibrationPlot]:
        """Return the beam, the wavefront and the phase response, where measured, and the worst held-out frame."""
        plots = []
        if twin := self.twin:
            intensity = np.abs(twin.pupil_image) ** 2
            wavefront = np.where(intensity > 0.02 * intensity.max(), twin.compute_wavefront_image(), np.nan)
            plots.append(CalibrationPlot("Beam in the aperture", intensity / intensity.max()))
            plots.append(CalibrationPlot("Wavefront", wavefront - np.nanmean(wavefront), signed=True, unit="rad"))
        if self.response:
            plots.append(CalibrationPlot("Phase response", self.response.phase_rad / np.pi, unit="π rad"))
        measured, predicted = self.validation.measured, self.validation.predicted
        plots.append(CalibrationPlot("Worst held-out frame", measured, unit="counts"))
        plots.append(CalibrationPlot("Its residual", measured - predicted, signed=True, unit="counts"))
        return plots

    def plot(self) -> "Figure":
        """Return a matplotlib figure of `create_plots`, and of the usable field with the ROI."""
        prefix = "Simulated bench. " if self.geometry.bench.simulated else ""
        plots = self.create_plots()
        if field := self.geometry.usable_field:
            x, y, width, height = self.geometry.readout.roi
            roi_xy = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * (width, height) + (x - 0.5, y - 0.5)
            row_count, column_count = field.clearance_px.shape
            plots.append(
                CalibrationPlot(
                    "Usable field on the sensor",
                    (field.clearance_px > 0).astype(float),
                    outlines={"boundary": field.compute_outlines(), "ROI": [roi_xy]},
                    size_xy=(column_count * field.cell_px, row_count * field.cell_px),
                )
            )
        return create_figure(prefix + self.status_text, plots)


@stored_record("Evidence")
@dataclass(frozen=True)
class CalibrationFrames:
    """A calibration with its frames, from which the twin can be fitted again without the bench.

    Attributes:
        fitted: The frames that the twin was fitted to.
        held_out: The frames that it was validated on.
        repeats: The first holograms of `held_out` again, each captured after a different hologram than before.
    """

    calibration: ApertureCalibration
    fitted: tuple[FrameSet, ...]
    held_out: FrameSet
    repeats: FrameSet | None
