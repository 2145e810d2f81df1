"""The bar at the top of the window, with the state of the devices and of the calibration."""

import time

from PyQt6.QtWidgets import QFrame

from holo_lab.app.workspace.builtin_calibration import is_builtin_calibration
from holo_lab.drivers.options import is_simulated
from holo_lab.ui.desktop.controller.notifications import format_error_for_gui
from holo_lab.ui.desktop.controller.workspace_controller import WorkspaceController
from holo_lab.ui.desktop.shell.laser_indicator import LaserIndicator
from holo_lab.ui.desktop.widgets.factories import create_button, create_label, create_row, set_label
from holo_lab.ui.desktop.widgets.formatting import format_age, format_timestamp

_UPDATE_INTERVAL_S = 0.25
_MAX_POWER_DEVIATION = 0.2


class StatusBar(QFrame):
    """Shows the bench type, each device, the calibration's age, drift, saturation and the laser."""

    def __init__(self, controller: WorkspaceController) -> None:
        super().__init__()
        self._controller, self._update_due_s = controller, 0.0
        self.bench_type_label = create_label(role="badge", wrap=False)
        labels = [create_label(wrap=False) for _ in range(5)]
        self.slm_label, self.camera_label, self.calibration_label, self.drift_label, self.saturation_label = labels
        for label in labels:
            label.setMinimumWidth(30)  # A narrow window truncates these labels, never the laser's button.
        self.connect_button = create_button(
            "Connect", "Open the SLM and the camera. No laser is turned on.", controller.connect_bench
        )
        self.laser_indicator = LaserIndicator(controller)
        layout = create_row(
            self.bench_type_label, *labels[:2], self.connect_button, *labels[2:], None, self.laser_indicator
        )
        layout.setContentsMargins(10, 5, 10, 5)
        layout.setSpacing(16)
        self.setLayout(layout)
        self.setProperty("role", "strip")
        controller.ticked.connect(self._on_tick)
        controller.state_changed.connect(self._update_labels)

    def _on_tick(self) -> None:
        if time.monotonic() >= self._update_due_s:
            self._update_due_s = time.monotonic() + _UPDATE_INTERVAL_S
            self._update_labels()

    def _update_labels(self) -> None:
        self._update_devices()
        self._update_calibration()
        self._update_drift()
        self._update_saturation()

    def _update_devices(self) -> None:
        controller = self._controller
        bench, settings, error = controller.bench, controller.snapshot.settings, controller.live_view_error
        has_simulated_camera = settings and is_simulated(settings.camera)
        self.bench_type_label.setText("SIMULATED" if has_simulated_camera else "REAL BENCH" if settings else "NO BENCH")
        self.connect_button.setVisible(not controller.running_job and bool(error or not bench))
        for label, device, section in (
            (self.slm_label, "SLM", settings and settings.slm),
            (self.camera_label, "Camera", settings and settings.camera),
        ):
            driver = f"{device}: {section.driver.rpartition(':')[2][:16]}" if section else device
            if error:
                set_label(label, f"● {driver}, stopped", "error", format_error_for_gui(error))
            elif bench:
                set_label(label, f"● {driver}", "good", f"Connected: {bench.identity}")
            else:
                set_label(label, f"○ {driver}", "dim", "Not connected")

    def _update_calibration(self) -> None:
        label, calibration = self.calibration_label, self._controller.snapshot.calibration
        if calibration is None:
            set_label(label, "Not calibrated", "warning", self._controller.calibration_error_text)
        elif is_builtin_calibration(calibration):
            set_label(label, "Calibration: built in", "", "The simulated bench comes calibrated.")
        else:
            text = f"Calibrated {format_age(calibration.created)}{'' if calibration.twin else ', no twin'}"
            set_label(label, text, "" if calibration.twin else "warning", format_timestamp(calibration.created))

    def _update_drift(self) -> None:
        if error := self._controller.live_view.drift_error:
            set_label(self.drift_label, "Light not as expected", "warning", format_error_for_gui(error))
        elif drift := self._controller.drift:
            x_px, y_px, power = drift
            set_label(
                self.drift_label,
                f"Drift {abs(complex(x_px, y_px)):.1f} px, power {power:.0%}",
                "" if abs(power - 1) < _MAX_POWER_DEVIATION else "warning",
                f"Since the calibration: x {x_px:+.2f} px, y {y_px:+.2f} px. Each new hologram compensates for it.",
            )
        else:
            set_label(self.drift_label, "Drift –", "dim", "Drift is measured when a hologram is first shown.")

    def _update_saturation(self) -> None:
        label, bench, geometry = self.saturation_label, self._controller.bench, self._controller.snapshot.geometry
        if bench and (frame := self._controller.frame):
            pixel_count = frame.count_saturated_pixels(bench.identity, geometry.readout if geometry else None)
            text, role = (f"{pixel_count:,} px saturated", "error") if pixel_count else ("Not saturated", "")
            set_label(label, text, role, "In the ROI; before a calibration, on the sensor, without isolated pixels.")
        else:
            set_label(label, "Saturation –", "dim", "There is no frame yet.")
