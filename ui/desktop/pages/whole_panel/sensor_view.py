"""The live image of any part of the sensor. Only the visible part is read from the camera."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from PyQt6.QtCore import QPointF, Qt
from PyQt6.QtGui import QColor, QPainter, QPen
from PyQt6.QtWidgets import QLayout

from holo_lab.app.hardware.live_view import LiveFrame, compute_next_exposure, get_saturation_level
from holo_lab.app.whole_panel.snapshot import WholePanelSnapshot
from holo_lab.core.records import Roi
from holo_lab.models.devices.usable_field import UsableField
from holo_lab.ui.desktop.controller.live_view import LiveViewSettings
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.widgets.camera_rendering import DisplayLevels
from holo_lab.ui.desktop.widgets.factories import create_button, create_double_spin_box, create_label, create_row
from holo_lab.ui.desktop.widgets.image_view import ImageView

MARKER_COLOR, SELECTION_COLOR, GUIDE_COLOR = QColor("#59c8ff"), QColor("white"), QColor(255, 255, 255, 120)
_FRAME_PERIOD_S = 1 / 20
_MAX_AUTO_EXPOSURE_S = 0.03
"""The limit of the automatic exposure, unless the calibration's exposure is longer."""
_INITIAL_SPAN_ROI_WIDTHS = 3
_ZERO_ORDER_MASK_SPOT_RADII = 6
_MIN_WHITE_FRACTION, _WHITE_STEPS_PER_OCTAVE = 1 / 16, 3


class SensorView(ImageView):
    """A live view in sensor pixels, with automatic exposure and a marker on the zero order.

    Args:
        controller: The source of the frames.
        zero_order_may_clip: Exclude the zero order from the automatic exposure, so that it may saturate.
    """

    def __init__(self, controller: WorkspaceController, zero_order_may_clip: bool = True) -> None:
        super().__init__(fill_widget=True)
        self._controller, self._zero_order_may_clip = controller, zero_order_may_clip
        self.panel: WholePanelSnapshot | None = None
        self.frame: LiveFrame | None = None
        self._auto_exposure_s: float | None = None
        self.exposure_box = create_double_spin_box(
            0, 0, 10_000, "For this view only, in ms. Jobs set their own exposure.", "ms", 3, "automatic"
        )
        self.exposure_box.setMaximumWidth(18 * self.fontMetrics().averageCharWidth())
        self.whole_sensor_button = create_button(
            "Whole sensor", "Zoom out. A smaller view has a higher frame rate.", self.fit_view, "tool"
        )
        self.exposure_box.valueChanged.connect(self.view_changed)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setMinimumSize(240, 220)
        self.length_unit = "px"

    @cached_property
    def controls(self) -> QLayout:
        """A row of `whole_sensor_button` and `exposure_box`."""
        return create_row(self.whole_sensor_button, create_label("Exposure", wrap=False), self.exposure_box)

    def set_panel(self, panel: WholePanelSnapshot | None) -> None:
        """Take the extent from `panel`, or else from the connected camera. A new extent zooms to the ROI."""
        bench, geometry = self._controller.bench, self._controller.snapshot.geometry
        extent = panel.extent if panel else Roi.from_shape(bench.identity.sensor_shape) if bench else None
        self.panel, previous_extent = panel, self.extent
        self.length_unit = "px" if self._has_camera else "µm"
        self.um_per_unit = panel.um_per_px if panel and self._has_camera else None
        self.set_extent(extent)
        if extent != previous_extent and geometry:
            roi = geometry.readout.roi
            self.set_view(roi.centre_xy, np.full(2, _INITIAL_SPAN_ROI_WIDTHS * roi.width))
        self.update()

    def get_live_view_settings(self) -> LiveViewSettings:
        """Return the visible window and the exposure with which to capture it."""
        if not (self.extent and self._has_camera):
            return LiveViewSettings()
        exposure_s = self.exposure_box.value() / 1e3 or self._auto_exposure_s
        return LiveViewSettings(period_s=_FRAME_PERIOD_S, exposure_s=exposure_s, window=self.get_visible_window())

    def get_metered_window(self) -> Roi | None:
        """Return the window whose light sets the exposure and the color scale. None is the frame, at full scale."""
        return None

    def update_frame(self) -> None:
        """Show the controller's latest frame if it is new, and adjust the automatic exposure to it."""
        bench, geometry = self._controller.bench, self._controller.snapshot.geometry
        frame = self._controller.frame if bench and self._has_camera else None
        if frame is self.frame:
            return
        self.frame = frame
        if not (frame and bench):
            self.show_image(None)
            return
        if not self.extent:  # The running job has connected the bench.
            self.set_panel(self.panel)
        readout = geometry.readout if geometry else None
        dark_counts = readout.dark_counts if readout else 0.0
        saturation_counts = get_saturation_level(bench.identity, readout)
        frame = replace(frame, raw=frame.remove_hot_pixels(readout))
        metered_frame, white_counts = frame, float(saturation_counts)
        if (window := self.get_metered_window()) and (raw := frame.crop_raw(window)) is not None:
            metered_frame = replace(frame, raw=raw, window=window)
            white_counts = _compute_white_counts(float(raw.max()), dark_counts, saturation_counts)
        levels = DisplayLevels(black_counts=dark_counts, white_counts=white_counts, saturation_counts=saturation_counts)
        self.show_raw_frame(frame.raw, frame.window, levels)
        if frame.exposure_s and not self.exposure_box.value() and self._auto_exposure_s in (None, frame.exposure_s):
            min_exposure_s, max_exposure_s = bench.exposure_range_s
            max_exposure_s = min(max_exposure_s, max(_MAX_AUTO_EXPOSURE_S, readout.exposure_s if readout else 0))
            exposure_s = compute_next_exposure(metered_frame, dark_counts, saturation_counts, self._get_masked_disk())
            self._set_auto_exposure(float(np.clip(exposure_s, min_exposure_s, max_exposure_s)))

    def request_repaint(self) -> None:
        """Repaint after any hologram that the move has requested."""
        self._controller.view_updates.request_repaint(self)

    def paint_overlay(self, painter: QPainter) -> None:
        """Outline the usable field, and mark the zero order."""
        self.paint_usable_field(painter, self._get_usable_field())
        if self.panel:
            center, radius = self.map_to_widget(self.panel.zero_xy), max(2 * self.panel.spot_radius_px * self.scale, 7)
            painter.setPen(QPen(GUIDE_COLOR, 1, Qt.PenStyle.DashLine))
            painter.drawEllipse(center, radius, radius)
            painter.drawText(center + QPointF(radius + 4, -radius), "zero order")

    def get_caption(self) -> str:
        """Return the frame's source and exposure, and the position and the counts under the pointer."""
        frame, panel, pointer_xy = self.frame, self.panel, self.pointer_xy
        if not self._has_camera:
            text = "No camera is calibrated, so positions are in µm."
        elif frame:
            text = f"Live camera, {frame.exposure_s * 1e3:.3g} ms." if frame.exposure_s else "The job's frame."
        else:
            text = "There are no frames." if self._controller.bench else "Connect the bench to see the camera here."
        if pointer_xy is None:
            return f"{text} Scroll to zoom; Ctrl-drag pans."
        text += f" x {pointer_xy[0]:.1f}, y {pointer_xy[1]:.1f}"
        if (usable_field := self._get_usable_field()) and not usable_field.contains_points(pointer_xy):
            text += ", outside the usable field"
        if panel and panel.has_camera and panel.um_per_px:
            text += " ({:.2f}, {:.2f} µm)".format(*(pointer_xy - panel.zero_xy) * panel.um_per_px)
        if frame and (pixel := frame.crop_raw(Roi(round(pointer_xy[0]), round(pointer_xy[1]), 1, 1))) is not None:
            text += f": {pixel.item():g} counts"
        return text

    @property
    def _has_camera(self) -> bool:
        return self.panel is None or self.panel.has_camera

    def _get_usable_field(self) -> UsableField | None:
        geometry = self._controller.snapshot.geometry
        return geometry.usable_field if geometry and self._has_camera else None

    def _get_masked_disk(self) -> tuple[float, float, float] | None:
        """Return (x, y, radius), in sensor pixels, of the disk that the automatic exposure ignores."""
        if not (self.panel and self._zero_order_may_clip):
            return None
        return (*self.panel.zero_xy, _ZERO_ORDER_MASK_SPOT_RADII * self.panel.spot_radius_px)

    def _set_auto_exposure(self, exposure_s: float) -> None:
        if exposure_s != self._auto_exposure_s:
            self._auto_exposure_s = exposure_s
            self.view_changed.emit()


def _compute_white_counts(peak_counts: float, dark_counts: float, saturation_counts: float) -> float:
    """Return the top of the color scale for `peak_counts`, in steps, so that noise does not make the image flicker."""
    fraction = np.clip((peak_counts - dark_counts) / (saturation_counts - dark_counts), _MIN_WHITE_FRACTION, 1)
    octaves = np.ceil(np.log2(fraction) * _WHITE_STEPS_PER_OCTAVE) / _WHITE_STEPS_PER_OCTAVE
    return float(dark_counts + (saturation_counts - dark_counts) * 2**octaves)
