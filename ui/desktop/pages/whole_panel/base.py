"""The base class of the pages that design whole-panel holograms."""

from holo_lab.app.whole_panel.snapshot import WholePanelSnapshot
from holo_lab.core.errors import HoloLabError
from holo_lab.ui.desktop.controller.live_view import LiveViewSettings
from holo_lab.ui.desktop.controller.notifications import format_error_for_gui
from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.pages.base import Page
from holo_lab.ui.desktop.pages.whole_panel.sensor_view import SensorView
from holo_lab.ui.desktop.widgets.factories import create_button, create_label, create_row, wrap_layout

_APERTURE_ONLY_MESSAGE = "Only the aperture is calibrated, so the light will be blurred and uneven."


class WholePanelPage(Page):
    """A page with a sensor view, `canvas`. The whole-panel twin is loaded only while such a page is visible."""

    needs_calibration = True

    def __init__(self, controller: WorkspaceController, canvas: SensorView) -> None:
        super().__init__(controller)
        self.canvas = canvas
        self.panel: WholePanelSnapshot | None = None
        self.warning_label = create_label(role="warning")
        self.calibrate_button = create_button(
            "Calibrate the whole panel…", "", lambda: controller.page_requested.emit(PageId.WAVEFRONT)
        )
        self.banner = wrap_layout(create_row((self.warning_label, 1), self.calibrate_button))
        self.banner.setParent(self)
        self.banner.hide()
        canvas.view_changed.connect(self.update_live_view)

    def get_live_view_settings(self) -> LiveViewSettings:
        """Request the part of the sensor that the canvas shows."""
        return self.canvas.get_live_view_settings()

    def update_live_view(self) -> None:
        """Send the live view settings to the controller, if this page is visible."""
        if self.isVisible():
            self.controller.set_live_view(self.get_live_view_settings())

    def refresh_state(self) -> None:
        """Reload `panel` on the device thread, if this page is visible."""
        if self.isVisible():
            self.controller.submit_to_device_thread(
                lambda lab: lab.panel.read_snapshot(), self._set_snapshot, self._on_snapshot_error
            )

    def showEvent(self, event: object) -> None:
        if not self.controller.running_job:
            self.refresh_state()

    def on_tick(self) -> None:
        """Show the latest frame."""
        self.canvas.update_frame()

    def on_panel_loaded(self) -> None:
        """Called after `panel` has been reloaded. It is None if loading failed."""

    def _set_snapshot(self, panel: WholePanelSnapshot | None, error_message: str = "") -> None:
        self.panel = panel
        self.warning_label.setText(error_message or _APERTURE_ONLY_MESSAGE)
        self.banner.setVisible(self.needs_calibration and (not panel or (panel.has_camera and not panel.measured)))
        self.canvas.set_panel(panel)
        self.on_panel_loaded()

    def _on_snapshot_error(self, error: Exception) -> None:
        if not isinstance(error, HoloLabError):
            self.controller.show_error(error)
        self._set_snapshot(None, format_error_for_gui(error))
