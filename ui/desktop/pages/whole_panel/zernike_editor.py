"""An editor for a sum of Zernike terms."""

from collections.abc import Mapping

from PyQt6.QtCore import QSignalBlocker, pyqtSignal
from PyQt6.QtWidgets import QWidget

from holo_lab.models.whole_panel.zernike import ZERNIKE_NAMES, get_noll_index
from holo_lab.ui.desktop.widgets.factories import (
    create_button,
    create_column,
    create_combo_box,
    create_double_spin_box,
    create_label,
    create_row,
    set_fixed_step,
)


class ZernikeEditor(QWidget):
    """Edits `terms_rad`, the non-zero coefficients in radians rms by name, one term at a time."""

    edited = pyqtSignal()

    def __init__(self) -> None:
        super().__init__()
        self.terms_rad: dict[str, float] = {}
        self.term_combo = create_combo_box(ZERNIKE_NAMES[1:], "In Noll's order, over the panel's inscribed circle")
        self.term_combo.setCurrentText("defocus")
        self.coefficient_box = set_fixed_step(
            create_double_spin_box(0, -1000, 1000, "This term's coefficient, in radians rms", "rad", 3), 0.05
        )
        self.summary_label = create_label(role="dim")
        self.reset_button = create_button("Zero all", "Set every term to 0", lambda: self._set_terms({}))
        self.setLayout(
            create_column(
                create_row((self.term_combo, 1), (self.coefficient_box, 1)),
                create_row((self.summary_label, 1), self.reset_button),
            )
        )
        self.term_combo.currentTextChanged.connect(self._update_widgets)
        self.coefficient_box.valueChanged.connect(
            lambda coefficient_rad: self._set_terms(self.terms_rad | {self.term_combo.currentText(): coefficient_rad})
        )
        self._update_widgets()

    def load_terms(self, terms_rad: Mapping[str, float]) -> None:
        """Show `terms_rad` without emitting `edited`. Coefficients of aliases of one term are added."""
        sums_rad: dict[str, float] = {}
        for name, coefficient_rad in terms_rad.items():
            canonical_name = ZERNIKE_NAMES[get_noll_index(name) - 1]
            sums_rad[canonical_name] = sums_rad.get(canonical_name, 0) + coefficient_rad
        self.terms_rad = {name: coefficient_rad for name, coefficient_rad in sums_rad.items() if coefficient_rad}
        self._update_widgets()

    def _set_terms(self, terms_rad: Mapping[str, float]) -> None:
        self.load_terms(terms_rad)
        self.edited.emit()

    def _update_widgets(self) -> None:
        with QSignalBlocker(self.coefficient_box):
            self.coefficient_box.setValue(self.terms_rad.get(self.term_combo.currentText(), 0))
        self.summary_label.setText(
            ", ".join(f"{name} {coefficient_rad:+g}" for name, coefficient_rad in self.terms_rad.items())
            or "All are 0."
        )
