"""The result for a complex target."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from holo_lab.app.holograms.plots import plot_fields
from holo_lab.app.holograms.results import format_estimates
from holo_lab.app.whole_panel.beam_shaping import BeamShapingResult
from holo_lab.app.whole_panel.fields.beam_arrays import BeamArray
from holo_lab.models.whole_panel.fields.beam_kinds import BEAM_PARAMETERS
from holo_lab.models.whole_panel.fields.efficient_size import EfficientSize

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIELD_FILES = ("target_field.npy", "predicted_field.npy", "measured_field.npy")
_VERY_LOW_EFFICIENCY = 0.08
_LOW_EFFICIENCY_REMARK = (
    "A field's light falls with its area. Make it smaller, or if its phase does not matter, propose its intensity."
)


@dataclass(frozen=True, kw_only=True, repr=False)
class FieldResult(BeamShapingResult):
    """The result for a complex target. Its fields have the shape of `window`, and the target's scale and global phase.

    Attributes:
        target_field: The target, with a peak modulus of 1.
        predicted_field: The twin's field, plus the error that feedback has measured.
        measured_field: The field retrieved from the camera's frames, if it was measured.
        predicted_fidelity: The fidelity of `predicted_field`. None for a field so wide that an undetermined tilt of its
            phase could lower it by over 0.004.
        measured_fidelity: The fidelity of `measured_field`. None for such a field too.
        fidelity_up_to_tilt: For such a field, the fidelity without that tilt: measured, or else predicted.
        power_fractions: Where the modulated beam goes: into the `window`, its `surroundings`, the `dump` of the
            amplitude modulation, and the zero order and `other` orders.
        dump_xy: The sensor position of the dump's brightest order, a defocused patch, in px.
        requested_fidelity: The fidelity that the solver was to keep.
        efficient_size: The size at which the field would get much more light, or meet its fidelity, if there is one.
        beams: The standard beams that make up the target, if it is made of them.
    """

    target_field: np.ndarray
    predicted_field: np.ndarray
    measured_field: np.ndarray | None
    predicted_fidelity: float | None
    measured_fidelity: float | None
    fidelity_up_to_tilt: float | None
    power_fractions: dict[str, float]
    dump_xy: np.ndarray
    requested_fidelity: float
    efficient_size: EfficientSize | None
    beams: BeamArray | None

    def list_remarks(self) -> list[str]:
        """Return the shortfall's message, the notes, and where the rest of the light goes, as sentences."""
        fractions, (x, y) = self.power_fractions, self.dump_xy
        return [
            *super().list_remarks(),
            f"Of the light, {fractions['surroundings']:.0%} lands around the window, {fractions['dump']:.0%} "
            f"is dumped, mostly near ({x:.0f}, {y:.0f}), and {fractions['other']:.0%} is in other orders.",
            *self._describe_efficient_size(),
        ]

    def summary(self) -> str:
        """Return the fidelity and any warnings, as a few lines of text."""
        fidelities = format_estimates(self.predicted_fidelity, self.measured_fidelity, ".4f")
        if self.fidelity_up_to_tilt is not None:
            source = "predicted" if self.measured_field is None else "measured"
            fidelities = f"{self.fidelity_up_to_tilt:.4f} {source}, up to a tilt of the phase"
        heading = f"{self.method}  fidelity {fidelities}  frames {self.frames}  {self.seconds:.2f} s"
        return "\n".join([heading, *self.list_remarks()])

    def plot(self) -> "Figure":
        """Return a matplotlib figure of the hologram, and of the target, predicted and measured fields."""
        return plot_fields(self.summary().splitlines()[0], self.levels, self.window, self._get_fields())

    def to_metrics_dict(self) -> dict[str, Any]:
        """Return the metrics under their JSON keys."""
        return super().to_metrics_dict() | {
            "predicted_fidelity": self.predicted_fidelity,
            "measured_fidelity": self.measured_fidelity,
            "fidelity_up_to_tilt": self.fidelity_up_to_tilt,
            "power_fractions": self.power_fractions,
            "dump_xy": self.dump_xy.tolist(),
            "requested_fidelity": self.requested_fidelity,
            "efficient_size": asdict(self.efficient_size) if self.efficient_size else None,
            "beams": self.beams.to_metrics_dict() if self.beams else None,
        }

    def get_data_files(self) -> dict[str, np.ndarray | bytes]:
        """Return the images and the fields, by file name."""
        return super().get_data_files() | {f"{name}_field.npy": field for name, field in self._get_fields().items()}

    def _describe_efficient_size(self) -> list[str]:
        if not (size := self.efficient_size):
            return [_LOW_EFFICIENCY_REMARK] if self.reachable and self.efficiency < _VERY_LOW_EFFICIENCY else []
        parameters = self.beams.beam.parameters if self.beams else {}
        lengths = ", ".join(
            f"{name} {value * size.magnification:.3g} px"
            for name, value in parameters.items()
            if BEAM_PARAMETERS[name].is_length
        )
        return [
            f"At {size.magnification:.2g} times this size{f' ({lengths})' if lengths else ''}, it would get "
            f"{size.efficiency:.0%} or more of the light at a fidelity of {self.requested_fidelity:g}."
        ]

    def _get_fields(self) -> dict[str, np.ndarray]:
        fields = {"target": self.target_field, "predicted": self.predicted_field, "measured": self.measured_field}
        return {name: field for name, field in fields.items() if field is not None}
