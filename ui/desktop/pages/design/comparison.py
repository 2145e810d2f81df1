"""Target, prediction, measurement and difference, on one colour scale."""

from typing import TYPE_CHECKING, cast

import numpy as np
from PyQt6.QtWidgets import QGridLayout, QWidget

from holo_lab.app.holograms.results import ImageResult
from holo_lab.core.records import Readout, Roi
from holo_lab.models.numerics.metrics import compute_intensity_error, compute_nrmse
from holo_lab.ui.desktop.widgets.image_view import ImageView

if TYPE_CHECKING:
    from holo_lab.app.whole_panel.fields.result import FieldResult

_FIELD_CAPTION = "hue is phase"
_NRMSE_TOOLTIP = (
    "NRMSE is the norm of the difference from the target, over the target's: 0 is perfect, and 1 a dark frame."
)


class ComparisonView(QWidget):
    """Images of target, prediction, measurement and difference. For a field, three are complex."""

    def __init__(self) -> None:
        super().__init__()
        self.target_view = ImageView("Target", "The target, in camera counts above the dark level.", "Draw something")
        self.predicted_view = ImageView("Prediction", f"The twin's prediction, without camera noise. {_NRMSE_TOOLTIP}")
        self.measured_view = ImageView("Measurement", f"The camera image. {_NRMSE_TOOLTIP}", "Not on the SLM")
        self.difference_view = ImageView(
            "Difference",
            "Measurement − target: red is too bright, blue too dim. The intensity error is the paper's E_I.",
        )
        self.measured_nrmse: float | None = None
        grid = QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setHorizontalSpacing(14)
        self._views = self.target_view, self.predicted_view, self.measured_view, self.difference_view
        for index, view in enumerate(self._views):
            view.value_unit, view.length_unit = "counts", "px" * (view is self.target_view)
            grid.addWidget(view, *divmod(index, 2))

    def set_geometry(self, window: Roi | None, um_per_px: float | None) -> None:
        """Set the sensor `window` of the images, for their read-outs, and the scale of the scale bar."""
        for view in self._views:
            view.origin_xy, view.um_per_unit = (window.x, window.y) if window else (0, 0), um_per_px

    def show_target(self, image: np.ndarray | None) -> None:
        """Show only the target `image`, for a design that has no result."""
        self.target_view.value_unit = ""
        if image is not None and np.iscomplexobj(image):
            self.target_view.show_complex(image, _FIELD_CAPTION)
        else:
            self.target_view.show_image(image)
        self.predicted_view.show_image(None)
        self.clear_measurement()

    def show_result(self, result: ImageResult) -> None:
        """Show the target and the prediction of `result`."""
        max_counts, predicted = _get_color_scale_maximum(result), result.predicted
        self.target_view.value_unit = "counts"
        if field_result := _get_field_result(result):
            self.target_view.show_complex(field_result.target_field, _FIELD_CAPTION)
            self.predicted_view.show_complex(
                field_result.predicted_field, _format_fidelity(field_result.predicted_fidelity)
            )
            return
        self.target_view.show_image(
            result.target, caption=f"peak {result.target.max():.0f} counts", max_value=max_counts
        )
        caption = "" if predicted is None else f"NRMSE {compute_nrmse(predicted, result.target):.3f}"
        self.predicted_view.show_image(predicted, caption=caption, max_value=max_counts)

    def show_measurement(self, result: ImageResult, image: np.ndarray, readout: Readout, may_clip: bool = True) -> None:
        """Show the measured `image`, in counts above the dark level, and its difference from the target.

        Args:
            result: The result whose hologram was measured.
            image: An image of the target's shape.
            readout: The source of the saturation level and the full scale.
            may_clip: False if `image` was captured at another exposure and rescaled, so that it can exceed that level.
        """
        max_counts, target = _get_color_scale_maximum(result), result.target
        self.measured_nrmse = float(compute_nrmse(image, target))
        is_saturated = may_clip and readout.is_saturated(image)
        caption = "SATURATED: lower the power" if is_saturated else f"NRMSE {self.measured_nrmse:.3f}"
        if (field_result := _get_field_result(result)) and field_result.measured_field is not None:
            self.measured_view.show_complex(
                field_result.measured_field, _format_fidelity(field_result.measured_fidelity)
            )
        else:
            self.measured_view.show_image(image, caption=caption, max_value=max_counts)
        caption = f"intensity error {100 * compute_intensity_error(image, target, readout.full_scale):.2f}%"
        self.difference_view.show_image(image - target, signed=True, caption=caption, max_value=max_counts / 2)

    def clear_measurement(self, image: np.ndarray | None = None) -> None:
        """Remove the measurement. `image` is a frame to show instead, captured before the panel had settled."""
        self.measured_nrmse = None
        self.measured_view.show_image(image, caption="" if image is None else "the SLM is settling")
        self.difference_view.show_image(None)


def _format_fidelity(fidelity: float | None) -> str:
    return "fidelity withheld" if fidelity is None else f"fidelity {fidelity:.4f}"


def _get_field_result(result: ImageResult) -> "FieldResult | None":
    """Return `result` if it has fields. Importing their class would lengthen the start."""
    return cast("FieldResult", result) if hasattr(result, "target_field") else None


def _get_color_scale_maximum(result: ImageResult) -> float:
    return 1.1 * float(result.target.max())
