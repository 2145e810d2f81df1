"""The switch for remote control, and the log of the clients' commands."""

import time
from collections import deque
from datetime import datetime

from holo_lab.app.lab import Lab
from holo_lab.core.jobs import Job
from holo_lab.ui.desktop.controller.notifications import format_error_for_gui
from holo_lab.ui.desktop.pages.traps.tools import TrapTool, TrapToolHost
from holo_lab.ui.desktop.widgets.factories import (
    create_check_box,
    create_column,
    create_form,
    create_label,
    create_spin_box,
    create_text_view,
)

_MAX_LOG_LINE_COUNT = 500
_MIN_FRAME_INTERVAL_S = 0.2
"""The time from the end of one live frame to the next, which bounds the frames' cost to a busy client."""


def _describe_display(lab: Lab) -> str:
    if traps := lab.display.traps:
        return f"→ {len(traps.requested):,} trap{'s' * (len(traps.requested) != 1)}"
    return "→ idle pattern" if lab.display.is_idle else ""


class RemoteTool(TrapTool):
    """Runs the remote control server as a job."""

    title = "Remote"

    def __init__(self, page: TrapToolHost) -> None:
        super().__init__(page)
        self.enable_check_box = create_check_box(
            "Remote control", "JSON over HTTP, from this computer only. It cannot reach the laser."
        )
        self.port_box = create_spin_box(8765, 0, 65_535, "On 127.0.0.1", special_value_text="any free one")
        self.live_view_check_box = create_check_box(
            "Live view between commands", "A command may then wait for one frame", True
        )
        self.state_label = create_label(role="dim")
        self.url = self._details = ""
        self.log_view = create_text_view("A client's commands appear here.")
        self.log_view.setMaximumBlockCount(_MAX_LOG_LINE_COUNT)
        self._pending_lines: deque[str] = deque(maxlen=_MAX_LOG_LINE_COUNT)
        port_form = create_form(("Port", self.port_box))
        layout = create_column(
            self.enable_check_box, port_form, self.live_view_check_box, self.state_label, (self.log_view, 1)
        )
        layout.setContentsMargins(9, 9, 9, 6)
        self.setLayout(layout)
        self._controller.ticked.connect(self._append_pending_lines)
        self.enable_check_box.clicked.connect(self._toggle_server)
        self._controller.state_changed.connect(self._update_widgets)
        self._update_widgets()

    @property
    def is_running(self) -> bool:
        """Whether the server is the running job."""
        return self._controller.is_running_job_of(self)

    def _toggle_server(self) -> None:
        controller, port, polls_frames = self._controller, self.port_box.value(), self.live_view_check_box.isChecked()

        def run_server(lab: Lab, job: Job) -> None:
            from holo_lab.ui.remote.server import RemoteServer

            frame_due_s = 0.0

            def poll_frame() -> None:
                nonlocal frame_due_s
                if polls_frames and time.monotonic() >= frame_due_s:
                    controller.live_view.poll_frame(controller.snapshot.geometry)
                    frame_due_s = time.monotonic() + _MIN_FRAME_INTERVAL_S

            def on_idle() -> None:
                job.publish_progress(f"listening at {server.url}")
                poll_frame()

            def on_command(name: str, error: Exception | None) -> None:
                outcome = f"refused: {format_error_for_gui(error)}" if error else _describe_display(lab)
                self._pending_lines.append(f"{datetime.now():%H:%M:%S}  {name}  {outcome}")
                poll_frame()

            with RemoteServer(lab, port) as server:
                warning = lab.panel.check_drift() or ""
                self.url, self._details = server.url, f"The token is in {server.token_file}. {warning}"
                job.publish_progress(f"listening at {server.url}")
                server.process_commands(job, on_idle, on_command)

        if self.is_running:
            controller.cancel_job()
        else:
            controller.start_job(
                self.enable_check_box.text(),
                run_server,
                self._on_server_stopped,
                on_progress=lambda _: self._update_widgets(),
                requires_bench=True,
                owner=self,
            )
        self._update_widgets()

    def _append_pending_lines(self) -> None:
        if lines := [self._pending_lines.popleft() for _ in range(len(self._pending_lines))]:
            self.log_view.appendPlainText("\n".join(lines))

    def _on_server_stopped(self, _: None) -> None:
        self._page.sync_from_panel()
        self._controller.show_message("Remote control is off. The hologram stays up.")

    def _update_widgets(self) -> None:
        self.url = self.url if self.is_running else ""
        self.enable_check_box.setChecked(self.is_running)
        self.enable_check_box.setEnabled(self.is_running or not self._controller.running_job)
        for widget in (self.port_box, self.live_view_check_box):
            widget.setEnabled(not self._controller.running_job)
        description = "Lets holo_lab.RemoteClient, labscript or LabVIEW set the traps. It is off at every start."
        self.state_label.setText(f"Listening at {self.url}. {self._details}" if self.url else description)
