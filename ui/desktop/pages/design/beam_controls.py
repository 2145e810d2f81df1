"""The choice of a standard beam, and its parameters."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from PyQt6.QtCore import QSignalBlocker, pyqtSignal
from PyQt6.QtWidgets import QDoubleSpinBox, QWidget

from holo_lab.app.workspace.designs import DesignBeam
from holo_lab.core.records import Roi
from holo_lab.models.whole_panel.fields.beam_kinds import BEAM_KINDS, BEAM_PARAMETERS
from holo_lab.ui.desktop.widgets.factories import (
    create_combo_box,
    create_double_spin_box,
    create_form,
    create_row,
    set_fixed_step,
)
from holo_lab.ui.desktop.widgets.formatting import capitalize_first

_LABELS = {"p": "Radial index p", "l": "Winding l", "m": "Index m", "n": "Index n", "phase_rad": "Phase step"}
_MAX_VALUE = 10_000


class BeamControls(QWidget):
    """A form whose first row chooses between a drawing and a beam. The other rows are those of the beam."""

    edited = pyqtSignal(object)
    """Emitted with the new `DesignBeam`, or with None for a drawing."""

    def __init__(self) -> None:
        super().__init__()
        self._beam: DesignBeam | None = None
        self._default_center_xy = (0.0, 0.0)
        self.kind_combo = create_combo_box(
            ["Drawing or picture", *(capitalize_first(kind.description) for kind in BEAM_KINDS.values())],
            "For a beam, the phase is controlled as well as the intensity",
        )
        self.center_boxes = [
            set_fixed_step(create_double_spin_box(0, 0, 20_000, f"The beam's {axis} in sensor px", decimals=1), 1)
            for axis in "xy"
        ]
        self.parameter_boxes = {name: _create_parameter_box(name) for name in BEAM_PARAMETERS}
        self._center_row = create_row(*self.center_boxes)
        self._form = create_form(
            ("Kind", self.kind_combo),
            ("Centre", self._center_row),
            *((_LABELS.get(name, name.partition("_")[0].title()), box) for name, box in self.parameter_boxes.items()),
        )
        self._form.setContentsMargins(0, 0, 0, 0)
        self.setLayout(self._form)
        self.kind_combo.currentIndexChanged.connect(self._on_kind_changed)
        for box in self.center_boxes:
            box.valueChanged.connect(self._on_center_changed)
        for name, box in self.parameter_boxes.items():
            box.valueChanged.connect(partial(self._on_parameter_changed, name))

    def show_beam(self, beam: DesignBeam | None, window: Roi | None) -> None:
        """Show the rows of `beam`. A new beam starts at the center of `window`."""
        self._beam = beam
        if window:
            self._default_center_xy = (float(window.centre_xy[0]), float(window.centre_xy[1]))
        with QSignalBlocker(self.kind_combo):
            self.kind_combo.setCurrentIndex(1 + list(BEAM_KINDS).index(beam.kind) if beam else 0)
        self._form.setRowVisible(self._center_row, bool(beam))
        for name, box in self.parameter_boxes.items():
            self._form.setRowVisible(box, bool(beam and name in BEAM_KINDS[beam.kind].parameter_names))
        for box, value in zip(self.center_boxes, beam.center_xy if beam else (), strict=False):
            with QSignalBlocker(box):
                box.setValue(value)

    def show_parameters(self, parameters: Mapping[str, float]) -> None:
        """Show the values in use, including the bench's defaults for those that the user has not set."""
        for name, value in parameters.items():
            with QSignalBlocker(self.parameter_boxes[name]):
                self.parameter_boxes[name].setValue(value)

    def _on_kind_changed(self, index: int) -> None:
        center_xy = self._beam.center_xy if self._beam else self._default_center_xy
        self.edited.emit(DesignBeam(list(BEAM_KINDS)[index - 1], center_xy) if index else None)

    def _on_center_changed(self) -> None:
        if self._beam:
            self.edited.emit(
                replace(self._beam, center_xy=(self.center_boxes[0].value(), self.center_boxes[1].value()))
            )

    def _on_parameter_changed(self, name: str, value: float) -> None:
        if self._beam:
            self.edited.emit(replace(self._beam, parameters={**self._beam.parameters, name: value}))


def _create_parameter_box(name: str) -> QDoubleSpinBox:
    parameter = BEAM_PARAMETERS[name]
    tooltip = capitalize_first(parameter.description)
    if parameter.is_length:
        return create_double_spin_box(1, 0.1, _MAX_VALUE, tooltip, "px", 1)
    minimum, unit = 0 if name in ("p", "m", "n") else -_MAX_VALUE, {"phase_rad": "rad", "angle_deg": "°"}.get(name, "")
    decimals = 0 if parameter.value_type is int else 1
    return set_fixed_step(create_double_spin_box(0, minimum, _MAX_VALUE, tooltip, unit, decimals), 1)
